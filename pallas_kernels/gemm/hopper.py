"""The Pallas Mosaic GPU kernel, for every weight format.

It computes `w @ x.T`: weights are the tensor cores' 64-row operand and are decoded in registers, and rows of x are the
other operand, 8 to 256 wide. Blocks are persistent. One thread of the last warpgroup streams weights and activations
through a ring of stages, running ahead across jobs; the other warpgroups decode, multiply and store.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import Gpu
from pallas_kernels.gemm import fragments, ptx, schedule
from pallas_kernels.gemm.problem import Config, Problem
from pallas_kernels.gemm.ptx import Ref, Scalar
from pallas_kernels.gemm.schedule import Job
from pallas_kernels.gemm.tiles import NVFP4_GAIN, TILE
from pallas_kernels.gemm.weights import Weight


class _Kernel:
    """The kernel's body, with the references and scalars that its phases share."""

    def __init__(self, problem: Problem, config: Config, grid: int, limit: float | None, refs: dict[str, Ref]) -> None:
        self.problem, self.config, self.grid, self.limit = problem, config, grid, limit
        self.x_gmem, self.w_gmem, self.out_gmem = refs["x_gmem"], refs["w_gmem"], refs["out_gmem"]
        self.x_smem, self.w_smem, self.barriers = refs["x_smem"], refs["w_smem"], refs["barriers"]
        self.factor_gmem: Ref = refs.get("factor_gmem")
        self.slices_smem: Ref = refs.get("slices_smem")
        self.splits_smem: Ref = refs.get("splits_smem")
        self.depth = config.block_k // TILE  # tiles of K in a stage
        self.steps = problem.k // (config.block_k * config.splits)
        self.workers = config.warpgroups * config.slices

        self.thread, self.warpgroup = ptx.thread_index(), lax.axis_index("warpgroup")
        self.slice, self.team = ptx.divide(self.warpgroup, config.warpgroups)
        self.split = lax.axis_index("split") if config.splits > 1 else jnp.int32(0)
        # These loads are under way while the barriers are set up.
        self.first_matrix = refs["layer_gmem"][0] * problem.groups
        self.jobs = (
            schedule.Ragged(problem, config, refs["sizes_gmem"], self.thread & 31)
            if problem.ragged
            else schedule.Batched(problem, config)
        )

    def run(self) -> None:
        self.init_barriers()
        # Wide accumulators need more than an even share of the registers.
        trade_registers = self.workers == 2 and self.config.tiles * self.config.block_rows > 128

        @pl.when(self.warpgroup == self.workers)
        def _() -> None:
            if trade_registers:
                plgpu.set_max_registers(40, action="decrease")
            pl.when(self.thread < 32)(lambda: self.for_each_job(self.load))

        @pl.when(self.warpgroup < self.workers)
        def _() -> None:
            if trade_registers:
                plgpu.set_max_registers(232, action="increase")
            if self.config.splits > 1:
                ptx.await_cluster()
            self.for_each_job(self.compute)

    def filled(self, slot: Scalar) -> Ref:
        return self.barriers.at[slot]

    def freed(self, slot: Scalar) -> Ref:
        return self.barriers.at[self.config.stages + slot]

    def delivered(self, turn: Scalar) -> Ref:
        return self.barriers.at[2 * (self.config.stages + self.team) + (turn & 1)]

    def init_barriers(self) -> None:
        stages = self.config.stages

        @pl.when((self.warpgroup == 0) & (self.thread < self.barriers.shape[0]))
        def _() -> None:
            frees_a_stage = (self.thread >= stages) & (self.thread < 2 * stages)  # one arrival from each working warp
            ptx.init_barrier(self.barriers.at[self.thread], jnp.where(frees_a_stage, 4 * self.workers, 1))

        ptx.publish_barriers(to_cluster=self.config.splits > 1)

    def for_each_job(self, work: Callable[[Job, Scalar], None]) -> None:
        block = lax.axis_index("block")
        turns = lax.div(self.jobs.count() + (self.grid - 1) - block, self.grid)
        pl.loop(0, turns)(lambda turn: work(self.jobs.job(block + turn * self.grid), turn))

    def ring(self, step: Scalar) -> tuple[Scalar, Scalar]:
        """A step's stage and the parity of its barriers. Steps count on from one job to the next."""
        lap, slot = ptx.divide(step, self.config.stages)
        return slot, lap & 1

    def tile_index(self, job: Job, team: Scalar | int, i: int) -> Scalar:
        """Which 64 rows of the matrix are a team's i-th. Past the end, the last are computed again."""
        unit, tiles = job.column_block * self.config.warpgroups + team, self.problem.n // TILE
        if self.problem.swiglu:
            return jnp.minimum(unit, tiles // 2 - 1) + i * (tiles // 2)
        return jnp.minimum(unit * self.config.tiles + i, tiles - 1)

    def load(self, job: Job, turn: Scalar) -> None:
        problem, config, depth = self.problem, self.config, self.depth
        matrix, zero = self.first_matrix + job.group, jnp.int32(0)
        read_once = problem.rows_per_group <= config.block_rows

        def step(k: Scalar) -> None:
            slot, parity = self.ring(turn * self.steps + k)
            first_k, filled = (self.split * self.steps + k) * depth, self.filled(slot)
            ptx.wait(self.freed(slot), parity ^ 1)
            ptx.arrive_expecting(filled, problem.stage_bytes(config))
            for team, i in itertools.product(range(config.warpgroups), range(config.tiles)):
                tile, dst = self.tile_index(job, team, i), self.w_smem.at[slot, team, i]
                if problem.format == "dense":
                    # Rows land in the order of a packed tile: of each 16, the even ones and then the odd ones.
                    corner = ((matrix * (problem.n // TILE) + tile) * 4, zero, zero, first_k)
                    ptx.copy_box(self.w_gmem, corner, (4, 8, 2, depth, TILE), (3, 0, 2, 1, 4), dst, filled)
                else:
                    src = self.w_gmem.at[matrix, tile, first_k]
                    ptx.copy_bytes(src, dst, depth * problem.tile_bytes, filled, read_once=read_once)
            column = first_k if problem.ragged else job.group * (problem.k // TILE) + first_k
            box = (config.block_rows, depth, TILE)
            ptx.copy_box(self.x_gmem, (job.first_row, column), box, (1, 0, 2), self.x_smem.at[slot], filled)

        pl.when(ptx.elect())(lambda: pl.loop(0, self.steps)(step))

    def compute(self, job: Job, turn: Scalar) -> None:
        config = self.config
        tiles = [self.tile_index(job, self.team, i) for i in range(config.tiles)]
        is_packed = self.factor_gmem is not None
        factors = [self.factor_gmem[self.first_matrix + job.group, tile >> 1] for tile in tiles if is_packed]
        accumulators = [plgpu.ACC((TILE, config.block_rows), jnp.float32)] * config.tiles
        results = pl.run_scoped(functools.partial(self.multiply, turn * self.steps), *accumulators)
        finish: Callable[[list[Array]], None] = functools.partial(self.store, job, tiles, factors)
        if config.splits > 1:
            finish = functools.partial(self.sum_splits, turn, finish)
        if config.splits > 1 or config.slices > 1:
            finish = functools.partial(self.sum_slices, turn, finish)
        finish(results)

    def multiply(self, first_step: Scalar, *accumulators: Ref) -> list[Array]:
        config, depth = self.config, self.depth // self.config.slices
        products = list(itertools.product(range(depth), range(config.tiles)))
        # Wide products keep the tensor cores busy across stages, and so free each stage during the next. That takes
        # two products a stage: a lone one would be decoded into the registers that its predecessor still reads.
        overlap = config.block_rows >= 64 and config.stages > 2 and len(products) > 1
        is_first_lane = (self.thread & 31) == 0

        def free(step: Scalar, when: Scalar) -> None:
            ptx.arrive(self.freed(self.ring(step + config.stages)[0]), when)

        @pl.loop(0, self.steps)
        def _(k: Scalar) -> None:
            slot, parity = self.ring(first_step + k)
            ptx.wait(self.filled(slot), parity)
            for j, i in products:
                w = self.w_smem.at[slot, self.team, i, self.slice * depth + j]
                if self.problem.format != "dense":
                    w = fragments.decode(self.problem.format, w, self.thread)
                if not overlap and i + j:  # waiting only now lets decoding mingle with the last product's instructions
                    plgpu.wgmma_wait(1)
                plgpu.wgmma(accumulators[i], w, self.x_smem.at[slot, self.slice * depth + j].T)
                if overlap:
                    plgpu.wgmma_wait(1)
                    if i + j == 0:
                        free(first_step + k - 1, is_first_lane & (k > 0))
            if not overlap:
                plgpu.wgmma_wait(0)
                ptx.arrive(self.freed(slot), is_first_lane)

        results = [accumulator[...] for accumulator in accumulators]
        if overlap:
            free(first_step + self.steps - 1, is_first_lane)
        return results

    def sum_slices(self, turn: Scalar, then: Callable[[list[Array]], None], results: list[Array]) -> None:
        """Jobs alternate between two buffers, so one barrier keeps writers, of the cluster too, off unread sums."""

        def place(i: int, sender: Scalar | int) -> Ref:
            return self.slices_smem.at[turn & 1, sender - 1, self.team, i, :, self.thread]

        def send() -> None:
            for i, result in enumerate(results):
                fragments.send(result, place(i, self.slice))

        if self.config.slices > 1:
            pl.when(self.slice > 0)(send)
        ptx.sync(self.workers)

        @pl.when(self.slice == 0)
        def _() -> None:
            others = range(1, self.config.slices)
            then([sum((fragments.receive(place(i, s)) for s in others), own) for i, own in enumerate(results)])

    def sum_splits(self, turn: Scalar, then: Callable[[list[Array]], None], results: list[Array]) -> None:
        """Each block of the cluster sums, in a fixed order, what one run of threads holds in all of them."""
        splits, delivered = self.config.splits, self.delivered(turn)
        owner, index = ptx.divide(self.thread, 128 // splits)

        def place(i: int, sender: Scalar | int) -> Ref:
            return self.splits_smem.at[turn & 1, self.team, i, :, sender * (128 // splits) + index]

        pl.when(self.thread == 0)(lambda: ptx.arrive_expecting(delivered, 4 * sum(r.size for r in results)))
        for i, result in enumerate(results):
            fragments.send_to_block(result, place(i, self.split), delivered, owner)

        @pl.when(owner == self.split)
        def _() -> None:
            ptx.wait(delivered, (turn >> 1) & 1, scope="cluster")
            parts = [[fragments.receive(place(i, s)) for s in range(splits)] for i in range(len(results))]
            then([functools.reduce(lax.add, tile) for tile in parts])

    def store(self, job: Job, tiles: list[Scalar], factors: list[Scalar], results: list[Array]) -> None:
        if factors:
            gain = NVFP4_GAIN if self.problem.format == "nvfp4" else 1.0
            results = [result * (factor * gain) for result, factor in zip(results, factors, strict=True)]
        if self.limit is not None:
            gate, up = jnp.minimum(results[0], self.limit), jnp.clip(results[1], -self.limit, self.limit)
            results = [gate * up / (1 + jnp.exp(-gate))]
        row = job.first_row + 2 * (self.thread & 3)
        column = 2 * (self.thread >> 2) + (0 if self.problem.ragged else job.group * self.problem.width)
        for tile, result in zip(tiles, results, strict=False):
            corner = self.out_gmem.at[row, column + tile * TILE]
            fragments.store_transposed(result, corner, self.out_gmem.shape[1], job.end_row - row)


def _scratch(problem: Problem, config: Config, gpu: Gpu) -> dict[str, Any]:
    depth, owners = config.block_k // TILE, (config.warpgroups, config.tiles)
    scratch = {
        "x_smem": plgpu.SMEM((config.stages, depth, config.block_rows, TILE), jnp.bfloat16, transforms=ptx.SWIZZLED),
        "barriers": plgpu.SMEM((2 * (config.stages + config.warpgroups), 2), jnp.int32),
    }
    if problem.format == "dense":
        tile = (TILE, TILE)
        scratch["w_smem"] = plgpu.SMEM((config.stages, *owners, depth, *tile), jnp.bfloat16, transforms=ptx.SWIZZLED)
    else:
        scratch["w_smem"] = plgpu.SMEM((config.stages, *owners, depth, problem.tile_bytes // 4), jnp.uint32)
    buffers, sums = problem.sum_buffers(config, gpu), (*owners, config.block_rows // 8, 128, 4)
    if config.slices > 1:
        scratch["slices_smem"] = plgpu.SMEM((buffers, config.slices - 1, *sums), jnp.float32)
    if config.splits > 1:
        scratch["splits_smem"] = plgpu.SMEM((buffers, *sums), jnp.float32)
    return scratch


@functools.partial(jax.jit, static_argnames=("problem", "config", "gpu", "swiglu_limit", "out_dtype"))
def product(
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
    """A ragged product, or without `group_sizes` a batched one whose groups lie side by side in x and the result."""
    inputs = {"x_gmem": x.reshape(problem.rows, -1, TILE), "layer_gmem": layer.reshape(1)}
    if w.factor is None:
        inputs["w_gmem"] = w.values.reshape(-1, 8, 2, problem.k // TILE, TILE)
    else:
        inputs["w_gmem"] = w.values.reshape(-1, *w.values.shape[-3:])
        inputs["factor_gmem"] = w.factor.reshape(-1, w.factor.shape[-1])
    if group_sizes is not None:
        inputs["sizes_gmem"] = group_sizes
    grid, outputs = problem.grid(config, gpu), problem.width * (1 if problem.ragged else problem.groups)

    def body(*arrays: Ref, **scratch: Ref) -> None:
        refs = dict(zip([*inputs, "out_gmem"], arrays, strict=True)) | scratch
        _Kernel(problem, config, grid, swiglu_limit, refs).run()

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((problem.rows, outputs), out_dtype),
        scratch_types=_scratch(problem, config, gpu),
        grid=(grid,),
        grid_names=("block",),
        cluster=(config.splits,) if config.splits > 1 else (),
        cluster_names=("split",) if config.splits > 1 else (),
        num_threads=config.warpgroups * config.slices + 1,
        thread_name="warpgroup",
        kernel_name=f"{'grouped' if problem.ragged else 'gemm'}_{problem.format}_{problem.n}x{problem.k}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=True,
            unsafe_no_auto_barriers=True,  # they would stall on the threads that skip a branch
            reduction_scratch_bytes=0,
        ),
    )(*inputs.values())
