"""The GEMM for Hopper, in Pallas Mosaic GPU: the kernel's design and its launch. It takes every weight format.

The operands are swapped: the kernel computes `w @ x.T`. A wgmma has an M of 64 and any N from 8 to 256, and only its
first operand may come from registers. So the weights go first, where they can be dequantised in registers, and a decode
step's few rows of x make a narrow N and waste no work on padding.

The kernel is persistent and warp-specialised. One producer thread streams weights and activations by TMA into a
circular buffer of stages, and runs ahead from one work tile into the next. Up to four consumer warpgroups dequantise,
multiply and store. SwiGLU is fused into the epilogue.

When there are too few work tiles to fill the GPU, it uses split-K at two levels. `Config.slices` warpgroups of a block
add their partial sums through shared memory, and `Config.splits` blocks of a cluster add theirs through distributed
shared memory. Both add in a fixed order and without atomics, so results are deterministic.

`hopper_kernel` has the body, `schedule` the tile schedulers, and `fragments` and `ptx` the routines written in PTX.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import overlap
from pallas_kernels.backend import Gpu
from pallas_kernels.gemm import planner
from pallas_kernels.gemm.hopper_kernel import GemmKernel, Refs
from pallas_kernels.gemm.problem import Config, Problem
from pallas_kernels.gemm.ptx import SWIZZLED, Ref
from pallas_kernels.gemm.tiles import TILE
from pallas_kernels.gemm.weights import Weight

_LARGE_BYTES = 12 * 10**6  # of weights, from which a GEMM wants an SM for each of its blocks


def _scratch_types(problem: Problem, config: Config, gpu: Gpu) -> dict[str, Any]:
    """Returns the shared memory fields of `Refs`. The planner's estimate of their size must follow any change."""
    depth = config.block_k // TILE
    x_shape = (config.stages, depth, config.block_rows, TILE)
    scratch = {
        "x_smem": plgpu.SMEM(x_shape, jnp.bfloat16, transforms=SWIZZLED),
        "barriers": plgpu.SMEM((2 * (config.stages + config.warpgroups), 2), jnp.int32),
    }
    weight_tiles = (config.stages, config.warpgroups, config.tiles, depth)
    if problem.format == "dense":
        scratch["w_smem"] = plgpu.SMEM((*weight_tiles, TILE, TILE), jnp.bfloat16, transforms=SWIZZLED)
    else:
        scratch["w_smem"] = plgpu.SMEM((*weight_tiles, problem.tile_bytes // 4), jnp.uint32)
    buffers = problem.sum_buffers(config, gpu)
    # Each of a warpgroup's 128 threads holds 4 sums for every 8 rows of x.
    partial_sum = (config.warpgroups, config.tiles, config.block_rows // 8, 128, 4)
    if config.slices > 1:
        scratch["slices_smem"] = plgpu.SMEM((buffers, config.slices - 1, *partial_sum), jnp.float32)
    if config.splits > 1:
        scratch["splits_smem"] = plgpu.SMEM((buffers, *partial_sum), jnp.float32)
    # A kernel that starts early finds some SMs taken, and would get two blocks on others, which then finish last.
    missing = gpu.shared_memory // 2 + 4096 - planner.hopper_shared_memory(problem, config, gpu)
    is_large = problem.groups * problem.n * problem.k // TILE**2 * problem.tile_bytes >= _LARGE_BYTES
    if overlap.is_enabled() and is_large and config.blocks_per_sm == 1 and missing > 0:
        scratch["padding_smem"] = plgpu.SMEM((missing,), jnp.uint8)
    return scratch


@functools.partial(jax.jit, static_argnames=("problem", "config", "gpu", "swiglu_limit", "out_dtype"))
def launch_gemm(
    x: Float[Array, "rows ..."],
    w: Weight,
    layer: Int[Array, ""],
    group_sizes: Int[Array, " G"] | None,
    *,
    problem: Problem,
    config: Config,
    gpu: Gpu,
    swiglu_limit: float | None,
    out_dtype: DTypeLike,
) -> Float[Array, "rows outputs"]:
    """Runs a grouped GEMM, or without `group_sizes` a batched one whose groups lie side by side in x and the result."""
    inputs = {"x_gmem": x.reshape(problem.rows, -1, TILE), "layer_gmem": layer.reshape(1)}
    if w.factor is None:
        inputs["w_gmem"] = w.values.reshape(-1, 8, 2, problem.k // TILE, TILE)
    else:
        inputs["w_gmem"] = w.values.reshape(-1, *w.values.shape[-3:])
        inputs["factor_gmem"] = w.factor.reshape(-1, w.factor.shape[-1])
    if group_sizes is not None:
        inputs["sizes_gmem"] = group_sizes
    grid = problem.grid(config, gpu)
    if not problem.ragged:  # as few blocks as take no more waves, which leaves SMs to the small kernels beside it
        work_tiles = problem.max_work_tiles(config)
        grid = pl.cdiv(work_tiles, pl.cdiv(work_tiles, grid))
    out_columns = problem.width * (1 if problem.ragged else problem.groups)

    def body(*arrays: Ref, **scratch: Ref) -> None:
        refs = Refs(**dict(zip([*inputs, "out_gmem"], arrays, strict=True)), **scratch)
        GemmKernel(problem, config, refs, grid=grid, swiglu_limit=swiglu_limit).run()

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((problem.rows, out_columns), out_dtype),
        scratch_types=_scratch_types(problem, config, gpu),
        grid=(grid,),
        grid_names=("block",),
        cluster=(config.splits,) if config.splits > 1 else (),
        cluster_names=("split",) if config.splits > 1 else (),
        num_threads=config.warpgroups * config.slices + 1,  # the consumers and the producer
        thread_name="warpgroup",
        kernel_name=f"{'grouped' if problem.ragged else 'gemm'}_{problem.format}_{problem.n}x{problem.k}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=True,
            unsafe_no_auto_barriers=True,  # they would stall on the threads that skip a branch
            reduction_scratch_bytes=0,
        ),
    )(*inputs.values())
