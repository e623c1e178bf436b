"""Warp-level operations, mbarriers and TMA copies for the Hopper GEMM, as inline PTX.

Pallas programs a warpgroup as a single thread. The GEMM needs finer control: one elected thread issues all the copies,
and each warp releases a stage on its own.

Scalars here belong to one CUDA thread and may differ between threads, which lane lowering allows. Barriers are plain
shared memory because Pallas's own expect all 128 threads to arrive for every copy.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm

from pallas_kernels.mosaic_types import READ_ONLY, SWIZZLED, operand

# Mosaic starts ptxas to ask its version at every branch that it lowers: 200 processes for each size of step.
_compiler: Any = getattr(getattr(mgpu.fragmented_array, "mgpu_lib", None), "_mosaic_gpu_ext", None)
if hasattr(_compiler, "_get_ptxas_isa_version"):
    _compiler._get_ptxas_isa_version = functools.cache(_compiler._get_ptxas_isa_version)

type Ref = Any
type Scalar = jax.Array

SCALAR = plgpu.Layout.WG_SPLAT(())


def int32() -> ir.Type:
    """Returns MLIR's 32-bit integer type, which exists only while a kernel is lowered."""
    return ir.IntegerType.get_signless(32)


def _run(text: str, *args: Ref | Scalar, returns: bool = False) -> Any:
    """Runs PTX whose operands $0, $1, ... are the int32 result, if it `returns` one, and then `args`."""
    arg_types = [SCALAR if isinstance(a, jax.Array) else READ_ONLY for a in args]
    result = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), SCALAR) if returns else None

    @plgpu.inline_mgpu(arg_types=arg_types, return_type=result)
    def run(_: mgpu.LaunchContext, *values: Any) -> mgpu.FragmentedArray | None:
        types = int32() if returns else ()
        out: Any = mgpu.utils.inline_ptx(
            text, *map(operand, values), result_types=types, has_side_effects=True, convergent=True
        )
        return mgpu.FragmentedArray.splat(out, (), is_signed=True) if returns else None

    return run(*args)


def divide(x: Scalar, divisor: int) -> tuple[Scalar, Scalar]:
    """Returns `divmod(x, divisor)` for an x that is not negative, which spares the corrections for the sign."""
    return lax.div(x, divisor), lax.rem(x, divisor)


def thread_index() -> Scalar:
    """Returns the thread's index in its warpgroup."""
    return _run("mov.u32 $0, %tid.x;", returns=True) & 127


def elect() -> Scalar:
    """Returns True in one thread of the warp."""
    return _run("{ .reg .pred p; elect.sync _|p, -1; selp.b32 $0, 1, 0, p; }", returns=True) != 0


def warp_sum(x: Scalar) -> Scalar:
    """Returns the sum of `x` over the warp's lanes."""
    return _run("redux.sync.add.s32 $0, $1, -1;", x, returns=True)


def warp_cumsum(x: Scalar) -> Scalar:
    """Returns the sum of `x` over this lane and those before it."""
    steps = "".join(f"shfl.sync.up.b32 t|p, $0, {1 << i}, 0, -1; @p add.s32 $0, $0, t; " for i in range(5))
    return _run(f"{{ .reg .pred p; .reg .b32 t; mov.b32 $0, $1; {steps}}}", x, returns=True)


def init_barrier(barrier: Ref, arrivals: Scalar) -> None:
    """Makes `barrier` an mbarrier whose phase completes after this many arrivals."""
    _run("mbarrier.init.shared::cta.b64 [$0], $1;", barrier, arrivals)


def publish_barriers(*, to_cluster: bool) -> None:
    """Makes new barriers visible to the block and its copies; to other blocks once they `await_cluster`."""
    cluster = "barrier.cluster.arrive.relaxed.aligned;" if to_cluster else ""
    _run(f"fence.mbarrier_init.release.cluster; bar.sync 0; {cluster}")


def sync(warpgroups: int) -> None:
    """Waits on a named barrier until that many warpgroups have reached it."""
    _run(f"bar.sync 1, {128 * warpgroups};")


def sync_warpgroup(warpgroup: Scalar) -> None:
    """Waits on a named barrier of the warpgroup's own until all its threads have reached it."""
    _run("bar.sync $0, 128;", warpgroup + 2)


def await_cluster() -> None:
    """Waits until every block of the cluster has published its barriers."""
    _run("barrier.cluster.wait.aligned;")


def arrive(barrier: Ref, when: Scalar) -> None:
    """Arrives at `barrier` from each thread in which `when` is true."""
    text = "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p mbarrier.arrive.shared::cta.b64 _, [$0]; }"
    _run(text, barrier, when.astype(jnp.int32))


def arrive_in_block(barrier: Ref, *, block: Scalar, when: Scalar) -> None:
    """Does what `arrive` does, at the barrier of the same address in a `block` of the cluster."""
    text = """{ .reg .pred p; .reg .b32 remote; setp.ne.b32 p, $2, 0; mapa.shared::cluster.u32 remote, $0, $1;
        @p mbarrier.arrive.shared::cluster.b64 _, [remote]; }"""
    _run(text, barrier, block, when.astype(jnp.int32))


def arrive_expecting(barrier: Ref, n_bytes: int) -> None:
    """Arrives at `barrier`, and makes its phase also wait for `n_bytes` of asynchronous copies."""
    _run(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {n_bytes};", barrier)


def wait(barrier: Ref, parity: Scalar, scope: str = "cta") -> None:
    """Waits for the phase of this parity to end. On a new barrier, parity 1 passes."""
    attempt = f"mbarrier.try_wait.parity.acquire.{scope}.shared::cta.b64 p, [$0], $1;"
    _run(f"{{ .reg .pred p; again: {attempt} @!p bra again; }}", barrier, parity)


def copy_bytes(src_gmem: Ref, dst_smem: Ref, *, n_bytes: int, barrier: Ref, read_once: bool) -> None:
    """Starts a contiguous TMA copy. Data that is `read_once` is the first to leave the L2 cache."""
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
    policy = _policy(read_once=read_once)
    _run(f"{{ {policy} {copy} [$1], [$0], {n_bytes}, [$2], policy; }}", src_gmem, dst_smem, barrier)


def _policy(*, read_once: bool) -> str:
    """Returns PTX that sets `policy`. Data that is `read_once` is the first to leave the L2 cache."""
    priority = "evict_first" if read_once else "evict_normal"
    return f".reg .b64 policy; createpolicy.fractional.L2::{priority}.b64 policy, 1.0;"


def copy_box(
    src_gmem: Ref,
    dst_smem: Ref,
    *,
    starts: tuple[Scalar, ...],
    box: tuple[int, ...],
    order: tuple[int, ...],
    barrier: Ref,
    read_once: bool = False,
) -> None:
    """Starts a TMA copy of a box of bf16 rows, 64 wide, into wgmma's swizzled layout.

    Unlike a tiled Pallas copy it may start at any row, as a group of a grouped GEMM does.

    Args:
        src_gmem: The array to copy from. Any part of the box that lies outside it reads as zeros.
        dst_smem: Where the box goes.
        starts: The box's first index on each axis but the last.
        box: Its size on each axis.
        order: The order of those axes in shared memory.
        barrier: Counts the bytes as they arrive.
    """

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, (SCALAR,) * len(starts), plgpu.RefType(SWIZZLED), plgpu.RefType()))
    def run(ctx: mgpu.LaunchContext, src: ir.Value, starts: Any, dst: ir.Value, barrier: ir.Value) -> None:
        if read_once:  # `async_copy` takes no cache policy
            shape = tuple(box[axis] for axis in order)
            descriptor = ctx._get_tma_desc(src, (mgpu.TransposeTransform(order),), None, shape, 128, None)
            corner = ", ".join(f"${3 + axis}" if axis < len(starts) else "0" for axis in order[::-1])
            copy = (
                f"cp.async.bulk.tensor.{len(box)}d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
            )
            text = f"{{ {_policy(read_once=True)} {copy} [$0], [$1, {{{corner}}}], [$2], policy; }}"
            address = llvm.ptrtoint(ir.IntegerType.get_signless(64), descriptor)
            mgpu.utils.inline_ptx(text, operand(dst), address, operand(barrier), *map(operand, starts))
            return
        zero = mgpu.c(0, int32())
        indices = (arith.index_cast(ir.IndexType.get(), operand(start)) for start in starts)
        ctx.async_copy(
            src_ref=src,
            dst_ref=mgpu.memref_reshape(dst, tuple(box[axis] for axis in order)),
            gmem_slice=tuple(mgpu.ds(i, size) for i, size in zip(indices, box, strict=False)),
            gmem_transform=mgpu.TransposeTransform(order),
            barrier=mgpu.BarrierRef(mgpu.utils.memref_ptr(barrier), zero, zero, 1),
            swizzle=128,
            arrive=False,
            predicate=None,
        )

    run(src_gmem, starts, dst_smem, barrier)


def load_rows(src_gmem: Ref, dst_smem: Ref, corner: tuple[Scalar, Scalar], *, barrier: Ref, multicast: bool) -> None:
    """Does what `copy_box` does for a matrix. With `multicast`, each block of the cluster copies a share to all."""
    shape = dst_smem.shape

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, plgpu.RefType(SWIZZLED), (SCALAR, SCALAR), plgpu.RefType()))
    def run(ctx: mgpu.LaunchContext, src: ir.Value, dst: ir.Value, corner: Any, barrier: ir.Value) -> None:
        zero = mgpu.c(0, int32())
        ctx.async_copy(
            src_ref=src,
            dst_ref=mgpu.memref_reshape(dst, shape),
            gmem_slice=_window(corner, shape),
            barrier=mgpu.BarrierRef(mgpu.utils.memref_ptr(barrier), zero, zero, 1),
            swizzle=128,
            arrive=False,
            collective=gpu.Dimension.x if multicast else None,
            predicate=None,
        )

    run(src_gmem, dst_smem, corner, barrier)


def store_rows(src_smem: Ref, dst_gmem: Ref, corner: tuple[Scalar, Scalar]) -> None:
    """Starts a TMA copy of swizzled bf16 rows, 64 wide, into a matrix. Rows past the matrix's end are dropped."""
    shape = src_smem.shape

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(SWIZZLED), plgpu.RefType(), (SCALAR, SCALAR)))
    def run(ctx: mgpu.LaunchContext, src: ir.Value, dst: ir.Value, corner: Any) -> None:
        src = mgpu.memref_reshape(src, shape)
        ctx.async_copy(src_ref=src, dst_ref=dst, gmem_slice=_window(corner, shape), swizzle=128, predicate=None)

    run(src_smem, dst_gmem, corner)


def publish_to_tma() -> None:
    """Makes this thread's writes to shared memory visible to the copies that start after the next barrier."""
    _run("fence.proxy.async.shared::cta;")


def await_stores() -> None:
    """Waits until this thread's `store_rows` have read their shared memory."""
    _run("cp.async.bulk.wait_group.read 0;")


def _window(corner: Any, shape: tuple[int, ...]) -> tuple[Any, ...]:
    starts = (arith.index_cast(ir.IndexType.get(), operand(start)) for start in corner)
    return tuple(mgpu.ds(start, size) for start, size in zip(starts, shape, strict=True))
