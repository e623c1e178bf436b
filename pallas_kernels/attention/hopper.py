"""Sparse attention for Hopper, in Pallas Mosaic GPU: the kernel's design and its launch.

The kernel is flash attention with the heads in the place of the queries. All heads of a token share their keys, so a
block takes 64 heads of one token as the M dimension of its wgmma instructions, and runs an online softmax over tiles of
64 keys. Blocks are persistent: each walks through its share of a stream-K `Schedule`, and its pipeline runs on from one
token into the next. A small batch has no schedule: a cluster of blocks shares each token, and merges the parts itself.

It is warp-specialised. Four warpgroups pass tiles along through two stages of shared memory, so that the tensor cores
work on one tile while another is fetched or goes through the softmax:

    gather       packed KV cache rows      ->  a bf16 tile K
    softmax      S = Q K^T                 ->  P = exp(S - row_max), and the factor that rescales earlier sums
    accumulate   O = O * rescale + P K     (two warpgroups with 256 channels each, since O fills their registers)

Queries arrive and results leave by TMA. Keys cannot, because Hopper's TMA has no gather.

`hopper_warpgroups` has the three roles, `hopper_refs` the memory that they share, and `hopper_traversal` their walk
through the schedule. `hopper_gather`, `hopper_gather_v41`, `hopper_merge` and `hopper_ptx` hold the routines in PTX.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels import overlap
from pallas_kernels.attention import hopper_warpgroups as warpgroups
from pallas_kernels.attention.hopper_ptx import Ref
from pallas_kernels.attention.hopper_refs import HEADS, TILE, WIDTH, Inputs, KeyRefs, Outputs, Shared
from pallas_kernels.attention.hopper_traversal import Share
from pallas_kernels.attention.keys import Keys
from pallas_kernels.attention.schedule import Schedule
from pallas_kernels.rotary import Rotation

# Registers per thread. Each starts with 128, and the softmax keeps those. The gather gives the accumulators theirs.
_GATHER_REGISTERS = 64
_ACCUMULATE_REGISTERS = 160


def _key_operands(keys: Keys) -> KeyRefs:
    layer = jnp.asarray(keys.layer, jnp.int32).reshape(1)
    return KeyRefs(data=keys.pool.data, scales=keys.pool.scales, layer=layer, indices=keys.indices)


@functools.partial(jax.jit, static_argnames=("workers", "eps", "head_block", "parts"))
def attend(
    q: BFloat16[Array, "tokens heads 512"],
    window: Keys,
    compressed: Keys | None,
    sinks: Float32[Array, "layers heads"],
    rotation: Rotation | None,
    schedule: Schedule | None,
    *,
    workers: int,
    eps: float | None,
    head_block: int = HEADS,
    parts: int = 1,
) -> tuple[Array, ...]:
    """Launches the kernel on `workers` blocks for every `head_block` heads, which is a multiple of 8 up to 64.

    With several `parts`, each worker is a cluster of so many blocks that takes one token, and there is no schedule.
    An `eps` of None leaves out the queries' norm.

    Returns:
        The output. With a schedule, the tokens that it splits are left unwritten there, and two more arrays follow:
        their partial outputs, and the base-2 log-sum-exp of each.
    """
    tokens, heads, _ = q.shape
    compressed_operands = None if compressed is None else _key_operands(compressed)
    operands, structure = jax.tree.flatten(
        Inputs(
            q=q,
            window=_key_operands(window),
            compressed=compressed_operands,
            counts=None if compressed is None else compressed.counts,
            sinks=sinks,
            rotation=rotation,
            shares=None if schedule is None else schedule.shares,
        )
    )
    out_types = [jax.ShapeDtypeStruct(q.shape, q.dtype)]
    if schedule is not None:
        out_types.append(jax.ShapeDtypeStruct((2 * workers, heads, WIDTH), q.dtype))
        out_types.append(jax.ShapeDtypeStruct((2 * workers, heads), jnp.float32))
    first_scratch = len(operands) + len(out_types)

    def sparse_attention(*refs: Ref) -> None:  # traces show the kernel under this function's name
        inputs = jax.tree.unflatten(structure, refs[: len(operands)])
        outputs = Outputs(*refs[len(operands) : first_scratch])
        shared = Shared(*refs[first_scratch:])
        role = lax.axis_index("role")
        if overlap.is_enabled():
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()

        def load_share() -> Share:
            return Share.load(
                inputs.shares,
                inputs.counts,
                tokens=tokens,
                window=window.indices.shape[1],
                key_block=TILE,
                workers=workers,
                whole=0 if schedule is None else schedule.whole,
                parts=parts,
            )

        @pl.when(role == 0)
        def _() -> None:
            plgpu.set_max_registers(_GATHER_REGISTERS, action="decrease")
            warpgroups.gather_tiles(inputs, shared, load_share(), window_format=window.pool.format)

        @pl.when(role == 1)
        def _() -> None:
            warpgroups.softmax(inputs, shared, load_share(), outputs=outputs, heads=head_block, eps=eps)

        @pl.when(role >= 2)
        def _() -> None:
            plgpu.set_max_registers(_ACCUMULATE_REGISTERS, action="increase")
            warpgroups.accumulate(inputs, shared, load_share(), outputs=outputs, heads=head_block, half=role - 2)

    return plgpu.kernel(
        sparse_attention,
        out_type=tuple(out_types),
        scratch_types=list(Shared.scratch_types()),
        grid=(workers, heads // head_block),
        grid_names=("worker", "head_block"),
        cluster=(parts,) if parts > 1 else (),
        cluster_names=("part",) if parts > 1 else (),
        num_threads=4,
        thread_name="role",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=0,
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )(*operands)
