"""The Pallas Mosaic GPU kernel, for every weight format.

It computes `w @ x.T`: weights are the tensor cores' 64-row operand and are decoded in registers, and tokens are the
narrow operand, 8 to 256 wide. Blocks are persistent. One thread of the last warpgroup streams weights and activations
through a ring of stages, running ahead across jobs; the other warpgroups decode, multiply and store.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import Gpu
from pallas_kernels.gemm import fragments, ptx
from pallas_kernels.gemm.ptx import Ref, Scalar
from pallas_kernels.gemm.tiles import NVFP4_GAIN, TILE
from pallas_kernels.gemm.tuning import Config, Problem
from pallas_kernels.gemm.weights import Weight


class _Job(NamedTuple):
    """One block of the result."""

    group: Scalar
    first_row: Scalar
    end_row: Scalar
    column_block: Scalar


class _Kernel:
    """The kernel's body, with the references and scalars that its phases share."""

    def __init__(self, problem: Problem, config: Config, blocks: int, swiglu_limit: float | None, **refs: Ref) -> None:
        self.problem, self.config, self.blocks, self.swiglu_limit = problem, config, blocks, swiglu_limit
        self.x_gmem, self.w_gmem, self.out_gmem = refs["x_gmem"], refs["w_gmem"], refs["out_gmem"]
        self.x_smem, self.w_smem, self.barriers = refs["x_smem"], refs["w_smem"], refs["barriers"]
        self.factor_gmem, self.inbox_smem = refs.get("factor_gmem"), refs.get("inbox_smem")
        self.depth = config.block_k // TILE  # tiles of K in a stage
        self.steps = problem.k // (config.block_k * config.splits)
        self.column_blocks = problem.column_blocks(config)
        self.thread, self.warpgroup = ptx.thread_index(), lax.axis_index("warpgroup")
        self.team, self.slice = lax.rem(self.warpgroup, config.warpgroups), lax.div(self.warpgroup, config.warpgroups)
        self.consumers = config.warpgroups * config.slices
        self.slices_smem = refs.get("slices_smem")
        self.split = lax.axis_index("split") if config.splits > 1 else jnp.int32(0)
        if "early" in config.flags:
            plgpu.griddepcontrol_launch_dependents()
        if "pdl" in config.flags:
            self.init_barriers()
            if "prefetch" in config.flags and not problem.ragged and problem.format != "dense":
                self.prefetch(refs["layer_gmem"][0])
            plgpu.griddepcontrol_wait()
        self.layer = refs["layer_gmem"][0]
        if problem.ragged:
            self.read_sizes(refs["sizes_gmem"])
        if "pdl" not in config.flags:
            self.init_barriers()

    def prefetch(self, layer):
        @pl.when((self.warpgroup < self.config.warpgroups) & (self.thread == 0))
        def _():
            job = self.job(lax.axis_index("block"))
            matrix = jnp.clip(layer, 0, self.w_gmem.shape[0] // self.problem.groups - 1) * self.problem.groups + job.group
            for i in range(self.config.tiles):
                src = self.w_gmem.at[matrix, self.tile_index(job, self.warpgroup, i), self.split * self.steps * self.depth]
                ptx.prefetch_bytes(src, min(self.steps, self.config.stages) * self.depth * self.w_gmem.shape[-1] * 4)

    def full(self, slot: Scalar) -> Ref:
        return self.barriers.at[slot]

    def empty(self, slot: Scalar) -> Ref:
        return self.barriers.at[self.config.stages + slot]

    def delivered(self) -> Ref:
        return self.barriers.at[2 * self.config.stages + self.warpgroup]

    def init_barriers(self) -> None:
        stages, warpgroups = self.config.stages, self.consumers

        @pl.when((self.warpgroup == 0) & (self.thread < self.barriers.shape[0]))
        def _() -> None:
            frees_a_stage = (self.thread >= stages) & (self.thread < 2 * stages)
            ptx.init_barrier(self.barriers.at[self.thread], jnp.where(frees_a_stage, 4 * warpgroups, 1))

        ptx.publish_barriers(to_cluster=self.config.splits > 1)

    def read_sizes(self, sizes_gmem: Ref) -> None:
        """Each lane of a warp keeps the sizes of a run of groups."""
        groups = self.problem.groups
        run = pl.cdiv(groups, 32)
        indices = [(self.thread & 31) * run + i for i in range(run)]
        self.sizes = [jnp.where(g < groups, sizes_gmem[jnp.minimum(g, groups - 1)], 0) for g in indices]

    def row_blocks(self, size: Scalar) -> Scalar:
        return lax.div(size + (self.config.block_rows - 1), self.config.block_rows)

    def job(self, index: Scalar) -> _Job:
        block_rows, columns = self.config.block_rows, self.column_blocks
        if not self.problem.ragged:
            rows = pl.cdiv(self.problem.rows, block_rows)
            group, index = lax.div(index, rows * columns), lax.rem(index, rows * columns)
            # The shorter side runs fastest, so that the blocks in flight share what they read through L2.
            if rows <= columns:
                row, column = lax.rem(index, rows), lax.div(index, rows)
            else:
                row, column = lax.div(index, columns), lax.rem(index, columns)
            return _Job(group, row * block_rows, jnp.int32(self.problem.rows), column)
        row, column = lax.div(index, columns), lax.rem(index, columns)
        counts = [self.row_blocks(size) for size in self.sizes]
        total = functools.reduce(lax.add, counts)
        start = ptx.warp_cumsum(total) - total
        group = first_row = end_row = jnp.int32(0)
        for size, count in zip(self.sizes, counts, strict=True):
            is_past, has_begun = start + count <= row, start <= row
            group += is_past.astype(jnp.int32)
            first_row += jnp.where(is_past, size, jnp.where(has_begun, (row - start) * block_rows, 0))
            end_row += jnp.where(has_begun, size, 0)
            start += count
        return _Job(ptx.warp_sum(group), ptx.warp_sum(first_row), ptx.warp_sum(end_row), column)

    def for_each_job(self, run) -> None:
        """Calls `run(job, first_step)` on this block's jobs. Steps count on from one job to the next."""
        if self.problem.ragged:
            rows = ptx.warp_sum(functools.reduce(lax.add, map(self.row_blocks, self.sizes)))
        else:
            rows = self.problem.groups * pl.cdiv(self.problem.rows, self.config.block_rows)
        block = lax.axis_index("block")

        @pl.loop(0, lax.div(rows * self.column_blocks + (self.blocks - 1) - block, self.blocks))
        def _(i: Scalar) -> None:
            run(self.job(block + i * self.blocks), i)

    def tile_index(self, job: _Job, warpgroup: Scalar | int, i: int) -> Scalar:
        """Which 64 rows of the matrix are a warpgroup's i-th. Past the end, the last are computed again."""
        unit, tiles = job.column_block * self.config.warpgroups + warpgroup, self.problem.n // TILE
        if self.swiglu_limit is not None:
            return jnp.minimum(unit, tiles // 2 - 1) + i * (tiles // 2)
        return jnp.minimum(unit * self.config.tiles + i, tiles - 1)

    def ring(self, step: Scalar) -> tuple[Scalar, Scalar]:
        return lax.rem(step, self.config.stages), lax.div(step, self.config.stages) & 1

    def load(self, job: _Job, turn: Scalar) -> None:
        problem, config, depth = self.problem, self.config, self.depth
        matrix = self.layer * problem.groups + job.group
        run_bytes = depth * problem.tile_bytes
        zero = jnp.int32(0)

        def step(k: Scalar) -> None:
            slot, parity = self.ring(turn * self.steps + k)
            first_k, full = (self.split * self.steps + k) * depth, self.full(slot)
            ptx.wait(self.empty(slot), parity ^ 1)
            ptx.arrive_expecting(full, problem.stage_bytes(config))
            for warpgroup in range(config.warpgroups):
                for i in range(config.tiles):
                    tile, dst = self.tile_index(job, warpgroup, i), self.w_smem.at[slot, warpgroup * config.tiles + i]
                    if problem.format == "dense":
                        # Rows land in the order of a packed tile: of each 16, the even ones and then the odd ones.
                        starts = ((matrix * (problem.n // TILE) + tile) * 4, zero, zero, first_k)
                        ptx.copy_box(self.w_gmem, starts, (4, 8, 2, depth, TILE), (3, 0, 2, 1, 4), dst, full)
                    else:
                        src = self.w_gmem.at[matrix, tile, first_k]
                        ptx.copy_bytes(src, dst, run_bytes, full, read_once="evict" in config.flags)
            starts = (job.first_row, first_k if problem.ragged else job.group * (problem.k // TILE) + first_k)
            ptx.copy_box(self.x_gmem, starts, (config.block_rows, depth, TILE), (1, 0, 2), self.x_smem.at[slot], full)

        pl.when(ptx.elect())(lambda: pl.loop(0, self.steps)(step))

    def multiply(self, first_step: Scalar, *accumulators: Ref) -> list[Array]:
        is_first_lane = (self.thread & 31) == 0
        late = "late" in self.config.flags

        @pl.loop(0, self.steps)
        def _(k: Scalar) -> None:
            slot, parity = self.ring(first_step + k)
            ptx.wait(self.full(slot), parity)
            depth = self.depth // self.config.slices
            for j in range(0 if "nomath" in self.config.flags else depth):
                for i, accumulator in enumerate(accumulators):
                    w = self.w_smem.at[slot, self.team * self.config.tiles + i, self.slice * depth + j]
                    if self.problem.format != "dense":
                        w = fragments.decode(self.problem.format, w, self.thread)
                    if "ahead" in self.config.flags and i + j:
                        plgpu.wgmma_wait(1)
                    plgpu.wgmma(accumulator, w, self.x_smem.at[slot, self.slice * depth + j].T)
                    if "ahead" not in self.config.flags:
                        plgpu.wgmma_wait(1)  # this product runs on while the next tile is decoded
                    if late and i == j == 0:
                        ptx.arrive(self.empty(self.ring(first_step + k + self.config.stages - 1)[0]), is_first_lane & (k > 0))
            if not late:
                plgpu.wgmma_wait(0)
                ptx.arrive(self.empty(slot), is_first_lane)

        results = [accumulator[...] for accumulator in accumulators]
        if late:
            ptx.arrive(self.empty(self.ring(first_step + self.steps - 1)[0]), is_first_lane)
        return results

    def compute(self, job: _Job, turn: Scalar) -> None:
        config = self.config
        tiles = [self.tile_index(job, self.team, i) for i in range(config.tiles)]
        factors = []
        if self.factor_gmem is not None:
            factors = [self.factor_gmem[self.layer * self.problem.groups + job.group, tile >> 1] for tile in tiles]
        accumulators = [plgpu.ACC((TILE, config.block_rows), jnp.float32)] * config.tiles
        results = pl.run_scoped(functools.partial(self.multiply, turn * self.steps), *accumulators)
        if config.slices == 1:
            self.finish(job, tiles, results, factors)
            return

        def place(i: int, sender: Scalar | int) -> Ref:
            # Jobs alternate between two buffers, so one barrier a job keeps writers off what is still being read.
            return self.slices_smem.at[turn & 1, sender - 1, self.team, i, :, self.thread]

        @pl.when(self.slice > 0)
        def _() -> None:
            for i, result in enumerate(results):
                fragments.put(result, place(i, self.slice))

        ptx.sync(self.consumers)

        @pl.when(self.slice == 0)
        def _() -> None:
            sums = [sum((fragments.receive(place(i, s)) for s in range(1, config.slices)), r) for i, r in enumerate(results)]
            self.finish(job, tiles, sums, factors)

    def finish(self, job: _Job, tiles: list[Scalar], results: list[Array], factors: list[Scalar]) -> None:
        config = self.config
        if config.splits == 1:
            self.store(job, tiles, results, factors)
            return

        # Each block of the cluster sums, in a fixed order, what one run of threads holds in all of them.
        share = 128 // config.splits
        owner, place = lax.div(self.thread, share), lax.rem(self.thread, share)

        def inbox(i: int, sender: Scalar | int) -> Ref:
            return self.inbox_smem.at[self.warpgroup, i, :, sender * share + place]

        pl.when(self.thread == 0)(lambda: ptx.arrive_expecting(self.delivered(), 4 * sum(r.size for r in results)))
        ptx.await_cluster()
        for i, result in enumerate(results):
            fragments.send(result, inbox(i, self.split), self.delivered(), owner)

        @pl.when(owner == self.split)
        def _() -> None:
            ptx.wait(self.delivered(), jnp.int32(0), scope="cluster")
            parts = [[fragments.receive(inbox(i, s)) for s in range(config.splits)] for i in range(config.tiles)]
            self.store(job, tiles, [functools.reduce(lax.add, p) for p in parts], factors)

    def store(self, job: _Job, tiles: list[Scalar], results: list[Array], factors: list[Scalar]) -> None:
        if factors:
            gain = NVFP4_GAIN if self.problem.format == "nvfp4" else 1.0
            results = [result * (factor * gain) for result, factor in zip(results, factors, strict=True)]
        if (limit := self.swiglu_limit) is not None:
            gate, up = jnp.minimum(results[0], limit), jnp.clip(results[1], -limit, limit)
            results = [gate * up / (1 + jnp.exp(-gate))]
        row = job.first_row + 2 * (self.thread & 3)
        first_column = 2 * (self.thread >> 2) + (0 if self.problem.ragged else job.group * self.problem.width)
        for tile, result in zip(tiles, results, strict=False):
            corner = self.out_gmem.at[row, first_column + tile * TILE]
            fragments.store_transposed(result, corner, self.out_gmem.shape[1], job.end_row - row)

    def run(self) -> None:
        config = self.config
        # Wide accumulators need more registers than an even share.
        trade_registers = self.consumers == 2 and config.tiles * config.block_rows > 128

        @pl.when(self.warpgroup == self.consumers)
        def _() -> None:
            if trade_registers:
                plgpu.set_max_registers(40, action="decrease")
            pl.when(self.thread < 32)(lambda: self.for_each_job(self.load))

        @pl.when(self.warpgroup < self.consumers)
        def _() -> None:
            if trade_registers:
                plgpu.set_max_registers(232, action="increase")
            self.for_each_job(self.compute)


@functools.partial(jax.jit, static_argnames=("problem", "config", "gpu", "swiglu_limit", "out_dtype"))
def product(
    x: Float[Array, "rows inputs"],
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
    """A ragged product, or without `group_sizes` a batched one whose groups lie side by side in x and the result."""
    depth, tiles = config.block_k // TILE, config.warpgroups * config.tiles
    inputs = {"x_gmem": x.reshape(problem.rows, -1, TILE), "layer_gmem": layer.reshape(1)}
    scratch = {
        "x_smem": plgpu.SMEM((config.stages, depth, config.block_rows, TILE), x.dtype, transforms=ptx.SWIZZLED),
        "barriers": plgpu.SMEM((2 * config.stages + config.warpgroups, 2), jnp.int32),
    }
    if w.factor is None:
        inputs["w_gmem"] = w.values.reshape(-1, 8, 2, problem.k // TILE, TILE)
        scratch["w_smem"] = plgpu.SMEM((config.stages, tiles, depth, TILE, TILE), x.dtype, transforms=ptx.SWIZZLED)
    else:
        inputs["w_gmem"] = w.values.reshape(-1, *w.values.shape[-3:])
        inputs["factor_gmem"] = w.factor.reshape(-1, w.factor.shape[-1])
        scratch["w_smem"] = plgpu.SMEM((config.stages, tiles, depth, w.values.shape[-1]), jnp.uint32)
    if group_sizes is not None:
        inputs["sizes_gmem"] = group_sizes
    if config.slices > 1:
        partials = (2, config.slices - 1, config.warpgroups, config.tiles, config.block_rows // 8, 128, 4)
        scratch["slices_smem"] = plgpu.SMEM(partials, jnp.float32)
    blocks, cluster = problem.most_jobs(config), {}
    if config.splits == 1:
        blocks = min(blocks, gpu.sm_count * config.blocks_per_sm)
    else:  # a cluster takes one job only, so its inbox is never reused
        cluster = {"cluster": (config.splits,), "cluster_names": ("split",)}
        inbox = (config.warpgroups, config.tiles, config.block_rows // 8, 128, 4)
        scratch["inbox_smem"] = plgpu.SMEM(inbox, jnp.float32)

    def body(*arrays: Ref, **buffers: Ref) -> None:
        refs = dict(zip([*inputs, "out_gmem"], arrays, strict=True))
        _Kernel(problem, config, blocks, swiglu_limit, **refs, **buffers).run()

    fragments.EXPERIMENT = set(config.flags)
    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((problem.rows, problem.width * (1 if problem.ragged else problem.groups)), out_dtype),
        scratch_types=scratch,
        grid=(blocks,),
        grid_names=("block",),
        num_threads=config.warpgroups * config.slices + 1,
        thread_name="warpgroup",
        kernel_name=f"gemm_{problem.format}_{problem.n}x{problem.k}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=True,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=0,
        ),
        **cluster,
    )(*inputs.values())
