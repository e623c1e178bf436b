"""Sparse attention for Hopper, in Pallas Mosaic GPU: the kernel's design and its launch.

The kernel is flash attention with the heads in the place of the queries. All heads of a token share their keys, so a
block takes 64 heads of one token as the M dimension of its wgmma instructions, and runs an online softmax over tiles of
64 keys. Blocks are persistent: each walks through its share of a stream-K `Schedule`, and its pipeline runs on from one
token into the next.

It is warp-specialised. Four warpgroups pass tiles along through two stages of shared memory, so that the tensor cores
work on one tile while another is fetched or goes through the softmax:

    gather       packed KV cache rows      ->  a bf16 tile K
    softmax      S = Q K^T                 ->  P = exp(S - row_max), and the factor that rescales earlier sums
    accumulate   O = O * rescale + P K     (two warpgroups with 256 channels each, since O fills their registers)

Queries arrive and results leave by TMA. Keys cannot, because Hopper's TMA has no gather.

`hopper_warpgroups` has the three roles, `hopper_refs` the memory that they share, and `hopper_traversal` their walk
through the schedule. `hopper_gather`, `hopper_gather_v41` and `hopper_ptx` hold the routines written in PTX.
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
from pallas_kernels.attention.hopper_refs import ALLOCATION_ORDER, HEADS, TILE, WIDTH, Inputs, KeyRefs, Outputs, Shared
from pallas_kernels.attention.hopper_traversal import Share
from pallas_kernels.attention.keys import Keys
from pallas_kernels.attention.schedule import Schedule
from pallas_kernels.rotary import Rotation

# Registers per thread. One thread of each of the four warpgroups may have 512 between them.
_GATHER_REGISTERS = 112
_SOFTMAX_REGISTERS = 80
_ACCUMULATE_REGISTERS = 160


def _key_operands(keys: Keys) -> KeyRefs:
    layer = jnp.asarray(keys.layer, jnp.int32).reshape(1)
    return KeyRefs(data=keys.pool.data, scales=keys.pool.scales, layer=layer, indices=keys.indices)


@functools.partial(jax.jit, static_argnames=("workers", "eps"))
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
) -> tuple[Array, ...]:
    """Launches the kernel on `workers` blocks for every 64 heads. The heads must be a multiple of 64.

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
        shared = Shared(**dict(zip(ALLOCATION_ORDER, refs[first_scratch:], strict=True)))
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
            )

        @pl.when(role == 0)
        def _() -> None:
            plgpu.set_max_registers(_GATHER_REGISTERS, action="decrease")
            warpgroups.gather_tiles(inputs, shared, load_share(), window_format=window.pool.format)

        @pl.when(role == 1)
        def _() -> None:
            plgpu.set_max_registers(_SOFTMAX_REGISTERS, action="decrease")
            warpgroups.softmax(inputs, shared, load_share(), outputs=outputs, eps=eps)

        @pl.when(role >= 2)
        def _() -> None:
            plgpu.set_max_registers(_ACCUMULATE_REGISTERS, action="increase")
            warpgroups.accumulate(inputs, shared, load_share(), outputs=outputs, half=role - 2)

    scratch = Shared.scratch_types()
    return plgpu.kernel(
        sparse_attention,
        out_type=tuple(out_types),
        scratch_types=[getattr(scratch, name) for name in ALLOCATION_ORDER],
        grid=(workers, heads // HEADS),
        grid_names=("worker", "head_block"),
        num_threads=4,
        thread_name="role",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            reduction_scratch_bytes=0,
            unsafe_no_auto_barriers=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )(*operands)
