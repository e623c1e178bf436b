"""The FP8 GEMM for Hopper, in Pallas Mosaic GPU.

It has the structure of `gemm.hopper`: swapped operands, persistent blocks, a producer thread and consumer warpgroups.
It reads the same packed tiles, and turns them into E4M3 codes in registers. Three things differ.

Scales never take a second accumulator, so one wgmma can be 256 rows of x wide. MXFP4's are folded into the codes. For
FP8 weights the accumulator counts in units of the current block's scale, and is rescaled in place when that changes;
meanwhile the other warpgroup keeps the tensor cores busy. The epilogue applies the scales of x.

The tensor cores consume x twice as fast as in bf16. So the blocks of a cluster work on the same rows, and each copies
a share of them to all.

Results leave through shared memory by TMA, while the next work tile's mainloop runs.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from pallas_kernels.backend import Gpu
from pallas_kernels.gemm import ptx
from pallas_kernels.gemm.fp8 import fragments
from pallas_kernels.gemm.fp8.layout import BLOCK_K, MXFP4_GAIN, Tiling, row_words
from pallas_kernels.gemm.fragments import WGMMA, store_transposed
from pallas_kernels.gemm.problem import Problem
from pallas_kernels.gemm.ptx import SWIZZLED, Ref, Scalar
from pallas_kernels.gemm.schedule import BatchedScheduler, GroupedScheduler, WorkTile
from pallas_kernels.gemm.tiles import CODE_WORDS, TILE
from pallas_kernels.gemm.weights import Weight

_DEPTH = BLOCK_K // TILE  # weight tiles along K in a stage
_SCALE_COLUMNS = {"fp8": 128, "fp8_32": 32}  # that share a scale which the accumulator has to follow
_BOX_ROWS = 32  # of results in one TMA copy
# A scale counts as at least this share of the largest before it. That is far below float32's precision, and keeps the
# accumulator finite where a block of zeros has a scale of 0.
_NEGLIGIBLE = 2.0**-60
_REGISTERS = {2: (40, 232), 3: (32, 160)}  # of a producer's and a consumer's thread, by the consumer warpgroups


class Refs(NamedTuple):
    """The kernel's global and shared memory."""

    x_gmem: Ref
    w_gmem: Ref
    factor_gmem: Ref
    layer_gmem: Ref
    out_gmem: Ref
    x_smem: Ref
    w_smem: Ref  # each stage's tiles, and then its two barriers, for which there is no room of their own
    scales_smem: Ref  # those of the work tile's rows of x, for each warpgroup
    sizes_gmem: Ref = None  # of a grouped GEMM
    out_smem: Ref = None


class Fp8Kernel:
    """The refs and the per-thread scalars that the kernel's phases share. It exists only while the kernel is traced."""

    def __init__(self, problem: Problem, tiling: Tiling, refs: Refs, *, grid: int) -> None:
        self.problem = problem
        self.tiling = tiling
        self.refs = refs
        self.grid = grid
        self.steps = problem.k // BLOCK_K  # in a work tile

        self.thread = ptx.thread_index()
        self.warpgroup = lax.axis_index("warpgroup")
        self.cluster_rank = lax.axis_index("cluster") if tiling.cluster > 1 else jnp.int32(0)
        self.first_matrix = refs.layer_gmem[0] * problem.groups
        self.scheduler = (
            GroupedScheduler(problem, tiling.config, sizes_gmem=refs.sizes_gmem, lane=self.thread & 31)
            if problem.ragged
            else BatchedScheduler(problem, tiling.config)
        )

    def run(self) -> None:
        """Traces the whole kernel. The last warpgroup is the producer, and only its first warp has anything to do."""
        tiling = self.tiling
        producer_registers, consumer_registers = _REGISTERS[tiling.warpgroups]

        @pl.when((self.warpgroup == 0) & (self.thread < tiling.stages))
        def _() -> None:
            ptx.init_barrier(self.full_barrier(self.thread), jnp.int32(1))
            ptx.init_barrier(self.empty_barrier(self.thread), jnp.int32(4 * tiling.warpgroups * tiling.cluster))

        ptx.publish_barriers(to_cluster=tiling.cluster > 1)
        if tiling.cluster > 1:
            ptx.await_cluster()

        @pl.when(self.warpgroup == tiling.warpgroups)
        def _() -> None:
            plgpu.set_max_registers(producer_registers, action="decrease")

            @pl.when(self.thread < 32)
            def _() -> None:
                waves = self.for_each_work_tile(self.load)
                if tiling.cluster > 1:  # the block must outlive the other blocks' arrivals at its barriers
                    pl.loop(0, tiling.stages)(lambda i: self.await_empty(waves * self.steps + i))

        @pl.when(self.warpgroup < tiling.warpgroups)
        def _() -> None:
            plgpu.set_max_registers(consumer_registers, action="increase")
            self.for_each_work_tile(self.compute)
            ptx.await_stores()

    def weight_tile(self, stage: Scalar, warpgroup: Scalar | int, depth: int) -> Ref:
        """Returns one of a warpgroup's packed tiles in a stage."""
        words = self.problem.tile_bytes // 4
        return self.refs.w_smem.at[stage, pl.ds((warpgroup * _DEPTH + depth) * words, words)]

    def full_barrier(self, stage: Scalar) -> Ref:
        """Returns the barrier that completes when TMA has filled `stage`."""
        return self.refs.w_smem.at[stage, self.refs.w_smem.shape[1] - 4]

    def empty_barrier(self, stage: Scalar) -> Ref:
        """Returns the barrier that completes when every consumer warp of the cluster is done with `stage`."""
        return self.refs.w_smem.at[stage, self.refs.w_smem.shape[1] - 2]

    def for_each_work_tile(self, body: Callable[[WorkTile, Scalar], None]) -> Scalar:
        """Calls `body(work_tile, wave)` in a loop over this cluster's work tiles, and returns their number."""
        block = lax.axis_index("block")
        waves = lax.div(self.scheduler.count() + (self.grid - 1) - block, self.grid)

        @pl.loop(0, waves)
        def _(wave: Scalar) -> None:
            work = self.scheduler.work_tile(block + wave * self.grid)
            body(self.even_share(work) if self.problem.ragged else work, wave)

        return waves

    def even_share(self, work: WorkTile) -> WorkTile:
        """Spreads a group's rows evenly over its work tiles, since a very narrow one would wait for its weights."""
        block_rows = self.tiling.block_rows
        size = self.refs.sizes_gmem[work.group]
        start = work.end_row - size
        count = lax.div(size + (block_rows - 1), block_rows)
        share = 8 * lax.div(size + 8 * count - 1, 8 * count)
        first_row = start + lax.div(work.first_row - start, block_rows) * share
        return work._replace(first_row=first_row, end_row=jnp.minimum(first_row + share, work.end_row))

    def await_empty(self, step: Scalar) -> None:
        """Waits until every consumer warp of the cluster is done with what the stage of `step` held before."""
        lap, stage = ptx.divide(step, self.tiling.stages)
        ptx.wait(self.empty_barrier(stage), (lap & 1) ^ 1)

    def release(self, step: Scalar, when: Scalar | bool = True) -> None:
        """Tells every block of the cluster that this warp is done with the stage of `step`, which may be -1."""
        stages = self.tiling.stages
        barrier = self.empty_barrier(lax.rem(step + stages, stages))
        lane = self.thread & 31
        if self.tiling.cluster == 1:
            ptx.arrive(barrier, (lane == 0) & when)
        else:
            cluster = self.tiling.cluster
            ptx.arrive_in_block(barrier, block=lane & (cluster - 1), when=(lane < cluster) & when)

    def tile_index(self, work: WorkTile, warpgroup: Scalar | int) -> Scalar:
        """Returns which 64 rows of the matrix are a warpgroup's. Past the end, the last are computed again."""
        block = work.column_block * self.tiling.cluster + self.cluster_rank
        return jnp.minimum(block * self.tiling.warpgroups + warpgroup, self.problem.n // TILE - 1)

    def first_word(self, work: WorkTile) -> Scalar | int:
        """Returns where the group's inputs begin in a row of x."""
        return 0 if self.problem.ragged else work.group * row_words(self.problem.k)

    def load(self, work: WorkTile, wave: Scalar) -> None:
        """The producer: issues the TMA copies for each step of a work tile, as soon as the step's stage is empty."""
        tiling, refs = self.tiling, self.refs
        weight_bytes = _DEPTH * self.problem.tile_bytes

        def load_step(width: int, k: Scalar) -> None:
            stage = lax.rem(wave * self.steps + k, tiling.stages)
            full = self.full_barrier(stage)
            self.await_empty(wave * self.steps + k)
            ptx.arrive_expecting(full, tiling.warpgroups * weight_bytes + width * BLOCK_K)
            for warpgroup in range(tiling.warpgroups):
                w_gmem = refs.w_gmem.at[self.first_matrix + work.group, self.tile_index(work, warpgroup), k * _DEPTH]
                w_smem = self.weight_tile(stage, warpgroup, 0)
                ptx.copy_bytes(w_gmem, w_smem, n_bytes=weight_bytes, barrier=full, read_once=False)
            corner = (work.first_row, self.first_word(work) + k * (BLOCK_K // 2))
            x_smem = refs.x_smem.at[stage, :width]
            ptx.load_rows(refs.x_gmem, x_smem, corner, barrier=full, multicast=tiling.cluster > 1)

        @pl.when(ptx.elect())
        def _() -> None:
            self.with_width(work, lambda width: pl.loop(0, self.steps)(functools.partial(load_step, width)))

    def with_width(self, work: WorkTile, body: Callable[[int], None]) -> None:
        """Calls `body` with the narrowest of the tiling's widths that covers the work tile's rows."""
        widths = (*self.tiling.narrow_rows, self.tiling.block_rows)
        count = jnp.minimum(work.end_row - work.first_row, self.tiling.block_rows)
        for narrower, width in zip((0, *widths), widths, strict=False):
            pl.when((count > narrower) & (count <= width))(functools.partial(body, width))

    def compute(self, work: WorkTile, wave: Scalar) -> None:
        """A consumer: computes and stores its part of a work tile."""
        refs = self.refs
        tile = self.tile_index(work, self.warpgroup)
        # The scales and the factor are loaded first, so that the mainloop hides their latency.
        rows = [jnp.minimum(work.first_row + i + self.thread, self.problem.rows - 1) for i in (0, 128)]
        scales = [refs.x_gmem[row, self.first_word(work) + self.problem.k // 2] for row in rows]

        def compute_rows(width: int) -> None:
            # If the widths shared this load, the compiler would wait for it before it branches.
            factor = refs.factor_gmem[self.first_matrix + work.group, tile >> 1]
            acc, unit = self.mainloop(wave * self.steps, width)
            # The rows' scales take what is a power of two and the same in every warp, and the accumulator the rest.
            if self.problem.format == "mxfp4":
                multiplier = factor * MXFP4_GAIN
            elif self.problem.format == "fp8_32":
                multiplier = factor
                acc = fragments.rescale(acc, unit)
            else:  # these tiles hold their true scales
                exponent = lax.bitcast_convert_type(unit, jnp.int32) & 0x7F800000
                multiplier = lax.bitcast_convert_type(exponent, jnp.float32)
                acc = fragments.rescale(acc, unit / multiplier)
            for i, scale in enumerate(scales):
                scale = scale.astype(jnp.float32) * multiplier
                refs.scales_smem[self.warpgroup, 128 * i + self.thread] = scale.astype(jnp.bfloat16)
            self.sync_when_stored()
            self.store(acc, work, column=tile * TILE + (0 if self.problem.ragged else work.group * self.problem.n))

        self.with_width(work, compute_rows)

    def mainloop(self, first_step: Scalar, width: int) -> tuple[Array, Scalar]:
        """Multiplies this warpgroup's tiles of every step. Returns the accumulator, and the unit that it counts in."""
        refs, format = self.refs, self.problem.format

        def step(k: Scalar, carry: tuple[Array, Scalar, Scalar]) -> tuple[Array, Scalar, Scalar]:
            acc, unit, floor = carry
            lap, stage = ptx.divide(first_step + k, self.tiling.stages)
            ptx.wait(self.full_barrier(stage), lap & 1)
            tiles = [self.weight_tile(stage, self.warpgroup, j) for j in range(_DEPTH)]
            ratios = {}
            for first_k in range(0, BLOCK_K, _SCALE_COLUMNS[format]) if format in _SCALE_COLUMNS else ():
                scale = self.weight_scale(tiles[first_k // TILE], half=first_k % TILE // 32)
                floor = jnp.maximum(floor, jnp.abs(scale) * _NEGLIGIBLE)
                scale = jnp.where(jnp.abs(scale) < floor, floor, scale)
                ratios[first_k] = jnp.where((scale == unit) | (k == 0) & (first_k == 0), 1.0, unit / scale)
                unit = scale
            for j, tile_smem in enumerate(tiles):
                for half, weights in enumerate(fragments.unpack(format, tile_smem, self.thread)):
                    first_k = TILE * j + 32 * half
                    if format == "fp8_32":
                        acc = fragments.rescale(fragments.wait(acc, in_flight=0), ratios[first_k])
                    elif first_k in ratios:
                        acc = fragments.rescale(acc, ratios[first_k], running=True)
                    acc = fragments.multiply(acc, weights, refs.x_smem.at[stage], first_k=first_k)
                    if first_k == 0 and format == "fp8_32":
                        self.release(first_step + k - 1, when=k > 0)
                if format != "fp8_32":  # this frees the registers of the tile before, for the next one
                    acc = fragments.wait(acc, in_flight=2)
                if j == 0 and format != "fp8_32":
                    self.release(first_step + k - 1, when=k > 0)
            return acc, unit, floor

        zeros = plgpu.layout_cast(jnp.zeros((TILE, width), jnp.float32), WGMMA)
        smallest = jnp.float32(2.0**-120)
        acc, unit, _ = lax.fori_loop(0, self.steps, step, (zeros, smallest, smallest))
        acc = fragments.wait(acc, in_flight=0)
        self.release(first_step + self.steps - 1)
        return acc, unit

    def weight_scale(self, tile_smem: Ref, half: int) -> Scalar:
        """Returns the scale of this thread's FP8 weights in one half of a tile's columns."""
        first = CODE_WORDS[self.problem.format]
        if self.problem.format == "fp8":
            return lax.bitcast_convert_type(tile_smem[first + 1], jnp.float32)
        multiplier = tile_smem[first + 2 * (self.thread >> 6) + half] << 16
        return lax.bitcast_convert_type(multiplier, jnp.float32) * 2.0**-120

    def sync_when_stored(self) -> None:
        """Waits for the warpgroup's threads, and until TMA has read what they last put in `out_smem`."""
        ptx.await_stores()
        ptx.sync_warpgroup(self.warpgroup)

    def store(self, result: Array, work: WorkTile, *, column: Scalar) -> None:
        """Scales float32[64, rows] and writes it out: through `out_smem` if there is one, or else from registers."""
        refs, tiling = self.refs, self.tiling
        first_scale = refs.scales_smem.at[self.warpgroup, 2 * (self.thread & 3)]
        if refs.out_smem is None:
            result = fragments.scale_columns(result, first_scale)
            row = work.first_row + 2 * (self.thread & 3)
            corner = refs.out_gmem.at[row, column + 2 * (self.thread >> 2)]
            store_transposed(result, corner, row_length=refs.out_gmem.shape[1], rows=work.end_row - row)
            ptx.sync_warpgroup(self.warpgroup)  # every thread has read its scales before the next are written
            return
        for first in range(0, result.shape[1], tiling.store_rows):
            if first:
                self.sync_when_stored()
            tokens = range(first, min(first + tiling.store_rows, result.shape[1]))
            out_smem = refs.out_smem.at[self.warpgroup, 0]
            fragments.stage_transposed(result, out_smem, first_scale, thread=self.thread, tokens=tokens)
            ptx.publish_to_tma()
            ptx.sync_warpgroup(self.warpgroup)
            first_row = work.first_row + first
            self.copy_out(first_row, column, rows=jnp.clip(work.end_row - first_row, 0, len(tokens)))

    def copy_out(self, first_row: Scalar, column: Scalar, *, rows: Scalar) -> None:
        """Copies rows from `out_smem`. TMA takes whole boxes, and cannot stop at a group's end: threads do the rest."""
        out_smem, out_gmem = self.refs.out_smem, self.refs.out_gmem
        boxes = lax.div(rows, _BOX_ROWS)
        for first_box in range(0, out_smem.shape[1], 4):
            box = first_box + (self.thread >> 5)
            corner = (first_row + box * _BOX_ROWS, column)
            store = functools.partial(ptx.store_rows, out_smem.at[self.warpgroup, box], out_gmem, corner)
            pl.when((box < boxes) & ((self.thread & 31) == 0))(store)
        if self.problem.ragged or self.problem.rows % _BOX_ROWS or self.tiling.block_rows % _BOX_ROWS:
            piece = self.thread & 7
            for first in range(0, _BOX_ROWS, 16):
                row = boxes * _BOX_ROWS + first + (self.thread >> 3)
                target = out_gmem.at[first_row + row, column + 8 * piece]
                fragments.store_piece(out_smem.at[self.warpgroup, 0], target, row=row, piece=piece, when=row < rows)


def _scratch_types(problem: Problem, tiling: Tiling, out_dtype: DTypeLike) -> dict[str, Any]:
    """Returns the shared memory fields of `Refs`."""
    stages, warpgroups = tiling.stages, tiling.warpgroups
    scratch = {
        "x_smem": plgpu.SMEM((stages, tiling.block_rows, BLOCK_K // 2), jnp.bfloat16, transforms=SWIZZLED),
        "w_smem": plgpu.SMEM((stages, warpgroups * _DEPTH * problem.tile_bytes // 4 + 4), jnp.uint32),
        "scales_smem": plgpu.SMEM((warpgroups, 256), jnp.bfloat16),
    }
    if tiling.store_rows and out_dtype == jnp.bfloat16:
        boxes = (warpgroups, tiling.store_rows // _BOX_ROWS, _BOX_ROWS, TILE)
        scratch["out_smem"] = plgpu.SMEM(boxes, jnp.bfloat16, transforms=SWIZZLED)
    return scratch


@functools.partial(jax.jit, static_argnames=("problem", "tiling", "gpu", "out_dtype"))
def launch_gemm(
    x: Float[Array, "rows ..."],
    w: Weight,
    layer: Int[Array, ""],
    group_sizes: Int[Array, " G"] | None,
    *,
    problem: Problem,
    tiling: Tiling,
    gpu: Gpu,
    out_dtype: DTypeLike,
) -> Float[Array, "rows outputs"]:
    """Runs a grouped GEMM, or without `group_sizes` a batched one whose groups lie side by side in x and the result."""
    assert w.factor is not None
    inputs = {
        "x_gmem": x.reshape(problem.rows, -1),
        "w_gmem": w.values.reshape(-1, *w.values.shape[-3:]),
        "factor_gmem": w.factor.reshape(-1, w.factor.shape[-1]),
        "layer_gmem": layer.reshape(1),
    }
    if group_sizes is not None:
        inputs["sizes_gmem"] = group_sizes
    grid = min(problem.max_work_tiles(tiling.config), gpu.sm_count // tiling.cluster)

    def body(*arrays: Ref, **scratch: Ref) -> None:
        refs = Refs(**dict(zip([*inputs, "out_gmem"], arrays, strict=True)), **scratch)
        Fp8Kernel(problem, tiling, refs, grid=grid).run()

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((problem.rows, problem.n * (1 if problem.ragged else problem.groups)), out_dtype),
        scratch_types=_scratch_types(problem, tiling, out_dtype),
        grid=(grid,),
        grid_names=("block",),
        cluster=(tiling.cluster,) if tiling.cluster > 1 else (),
        cluster_names=("cluster",) if tiling.cluster > 1 else (),
        num_threads=tiling.warpgroups + 1,  # the consumers and the producer
        thread_name="warpgroup",
        kernel_name=f"{'grouped' if problem.ragged else 'gemm'}_{problem.format}_a8_{problem.n}x{problem.k}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=True,
            unsafe_no_auto_barriers=True,  # they would stall on the threads that skip a branch
            reduction_scratch_bytes=0,
        ),
    )(*inputs.values())
