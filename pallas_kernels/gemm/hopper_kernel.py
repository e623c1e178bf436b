"""The body of the Hopper GEMM kernel, whose design `hopper` describes.

The producer runs `load` on each of the block's work tiles. The consumers run `compute`, which is `mainloop`, then the
split-K reductions if there are any, and then `epilogue`. A wave is one work tile for every block, so `wave` counts the
work tiles that this block has been through. A step is one stage's worth of K, and steps count on across work tiles.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import overlap
from pallas_kernels.gemm import fragments, ptx
from pallas_kernels.gemm.problem import Config, Problem
from pallas_kernels.gemm.ptx import Ref, Scalar
from pallas_kernels.gemm.schedule import BatchedScheduler, GroupedScheduler, WorkTile
from pallas_kernels.gemm.tiles import NVFP4_GAIN, TILE

_PRODUCER_REGISTERS = 40
_CONSUMER_REGISTERS = 232

# What becomes of a work tile's accumulators. A reduction calls the next in line only in the threads that hold the sum.
type _Continuation = Callable[[list[Array]], None]


class Refs(NamedTuple):
    """The kernel's global and shared memory."""

    x_gmem: Ref
    w_gmem: Ref
    layer_gmem: Ref
    out_gmem: Ref
    x_smem: Ref
    w_smem: Ref
    barriers: Ref  # a full barrier for each stage, an empty one for each, then two for each warpgroup along N
    factor_gmem: Ref = None  # of packed weights
    sizes_gmem: Ref = None  # of a grouped GEMM
    slices_smem: Ref = None  # partial sums from the block's other warpgroups
    splits_smem: Ref = None  # partial sums from the cluster's blocks
    padding_smem: Ref = None  # keeps a second block off the SM


class GemmKernel:
    """The refs and the per-thread scalars that the kernel's phases share. It exists only while the kernel is traced."""

    def __init__(self, problem: Problem, config: Config, refs: Refs, *, grid: int, swiglu_limit: float | None) -> None:
        self.problem = problem
        self.config = config
        self.refs = refs
        self.grid = grid
        self.swiglu_limit = swiglu_limit
        self.depth = config.block_k // TILE  # weight tiles along K in a stage
        self.steps = problem.k // (config.block_k * config.splits)  # in a work tile
        self.consumers = config.warpgroups * config.slices

        self.thread = ptx.thread_index()
        self.warpgroup = lax.axis_index("warpgroup")
        # A consumer's position in the block: its slice of K, and which warpgroup it is along N.
        self.k_slice, self.n_index = ptx.divide(self.warpgroup, config.warpgroups)
        self.split = lax.axis_index("split") if config.splits > 1 else jnp.int32(0)
        # The barriers are set up during the wait for the kernels before, or else while the first loads are in flight.
        if overlap.is_enabled():
            self.init_barriers()
            plgpu.griddepcontrol_wait()
        self.first_matrix = refs.layer_gmem[0] * problem.groups
        self.scheduler = (
            GroupedScheduler(problem, config, sizes_gmem=refs.sizes_gmem, lane=self.thread & 31)
            if problem.ragged
            else BatchedScheduler(problem, config)
        )
        if not overlap.is_enabled():
            self.init_barriers()

    def run(self) -> None:
        """Traces the roles. The last warpgroup is the producer, and only its first warp has anything to do."""
        # Wide accumulators need more than an even share of the registers.
        reallocate_registers = self.consumers == 2 and self.config.tiles * self.config.block_rows > 128

        @pl.when(self.warpgroup == self.consumers)
        def _() -> None:
            if reallocate_registers:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")

            @pl.when(self.thread < 32)
            def _() -> None:
                self.for_each_work_tile(self.load)
                if overlap.is_enabled():  # any sooner, the next kernel would only hold SMs that another branch needs
                    plgpu.griddepcontrol_launch_dependents()

        @pl.when(self.warpgroup < self.consumers)
        def _() -> None:
            if reallocate_registers:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            if self.config.splits > 1:
                ptx.await_cluster()
            self.for_each_work_tile(self.compute)

    def full_barrier(self, stage: Scalar) -> Ref:
        """Returns the barrier that completes when TMA has filled `stage`."""
        return self.refs.barriers.at[stage]

    def empty_barrier(self, stage: Scalar) -> Ref:
        """Returns the barrier that completes when every consumer warp is done with `stage`."""
        return self.refs.barriers.at[self.config.stages + stage]

    def splits_barrier(self, wave: Scalar) -> Ref:
        """Returns the barrier that completes when the cluster's partial sums for this warpgroup have arrived."""
        return self.refs.barriers.at[2 * (self.config.stages + self.n_index) + (wave & 1)]

    def init_barriers(self) -> None:
        """Sets up the barriers, with one thread for each."""
        stages = self.config.stages

        @pl.when((self.warpgroup == 0) & (self.thread < self.refs.barriers.shape[0]))
        def _() -> None:
            is_empty_barrier = (self.thread >= stages) & (self.thread < 2 * stages)
            barrier = self.refs.barriers.at[self.thread]
            ptx.init_barrier(barrier, arrivals=jnp.where(is_empty_barrier, 4 * self.consumers, 1))

        ptx.publish_barriers(to_cluster=self.config.splits > 1)

    def for_each_work_tile(self, body: Callable[[WorkTile, Scalar], None]) -> None:
        """Calls `body(work_tile, wave)` in a loop over this block's work tiles."""
        block = lax.axis_index("block")
        waves = lax.div(self.scheduler.count() + (self.grid - 1) - block, self.grid)

        @pl.loop(0, waves)
        def _(wave: Scalar) -> None:
            body(self.scheduler.work_tile(block + wave * self.grid), wave)

    def stage_and_phase(self, step: Scalar) -> tuple[Scalar, Scalar]:
        """Returns the stage that a step uses, and the parity of its barriers' phase."""
        lap, stage = ptx.divide(step, self.config.stages)
        return stage, lap & 1

    def tile_index(self, work: WorkTile, n_index: Scalar | int, i: int) -> Scalar:
        """Returns which 64 rows of the matrix are a warpgroup's i-th. Past the end, the last are computed again."""
        position = work.column_block * self.config.warpgroups + n_index
        tiles = self.problem.n // TILE
        if self.problem.swiglu:  # a tile of the gate, and the matching one of the up projection
            return jnp.minimum(position, tiles // 2 - 1) + i * (tiles // 2)
        return jnp.minimum(position * self.config.tiles + i, tiles - 1)

    def load(self, work: WorkTile, wave: Scalar) -> None:
        """The producer: issues the TMA copies for each step of a work tile, as soon as the step's stage is empty."""
        problem, config, refs = self.problem, self.config, self.refs
        matrix = self.first_matrix + work.group
        zero = jnp.int32(0)
        weights_are_read_once = problem.rows_per_group <= config.block_rows

        def load_step(k: Scalar) -> None:
            stage, phase = self.stage_and_phase(wave * self.steps + k)
            first_k_tile = (self.split * self.steps + k) * self.depth
            full = self.full_barrier(stage)
            ptx.wait(self.empty_barrier(stage), phase ^ 1)
            ptx.arrive_expecting(full, problem.stage_bytes(config))
            for n_index, i in itertools.product(range(config.warpgroups), range(config.tiles)):
                tile = self.tile_index(work, n_index, i)
                w_smem = refs.w_smem.at[stage, n_index, i]
                if problem.format == "dense":
                    # Rows land in the order of a packed tile: of each 16, the even ones and then the odd ones.
                    ptx.copy_box(
                        refs.w_gmem,
                        w_smem,
                        starts=((matrix * (problem.n // TILE) + tile) * 4, zero, zero, first_k_tile),
                        box=(4, 8, 2, self.depth, TILE),
                        order=(3, 0, 2, 1, 4),
                        barrier=full,
                        read_once=weights_are_read_once,
                    )
                else:
                    ptx.copy_bytes(
                        refs.w_gmem.at[matrix, tile, first_k_tile],
                        w_smem,
                        n_bytes=self.depth * problem.tile_bytes,
                        barrier=full,
                        read_once=weights_are_read_once,
                    )
            x_tile = first_k_tile if problem.ragged else work.group * (problem.k // TILE) + first_k_tile
            ptx.copy_box(
                refs.x_gmem,
                refs.x_smem.at[stage],
                starts=(work.first_row, x_tile),
                box=(config.block_rows, self.depth, TILE),
                order=(1, 0, 2),
                barrier=full,
            )

        @pl.when(ptx.elect())
        def _() -> None:
            pl.loop(0, self.steps)(load_step)

    def compute(self, work: WorkTile, wave: Scalar) -> None:
        """A consumer: computes and stores its part of a work tile."""
        config = self.config
        tiles = [self.tile_index(work, self.n_index, i) for i in range(config.tiles)]
        factors = []
        if self.refs.factor_gmem is not None:  # loaded now, so that the mainloop hides the latency
            factors = [self.refs.factor_gmem[self.first_matrix + work.group, tile >> 1] for tile in tiles]
        acc_types = [plgpu.ACC((TILE, config.block_rows), jnp.float32)] * config.tiles
        accs = pl.run_scoped(functools.partial(self.mainloop, wave * self.steps), *acc_types)

        # Built from the last step to the first.
        finish: _Continuation = functools.partial(self.epilogue, work=work, tiles=tiles, factors=factors)
        if config.splits > 1:
            finish = functools.partial(self.reduce_splits, wave=wave, then=finish)
        if config.splits > 1 or config.slices > 1:
            finish = functools.partial(self.reduce_slices, wave=wave, then=finish)
        finish(accs)

    def mainloop(self, first_step: Scalar, *acc_refs: Ref) -> list[Array]:
        """Dequantises and multiplies this warpgroup's tiles of every step, and returns the accumulators."""
        config, refs = self.config, self.refs
        depth = self.depth // config.slices
        wgmmas = list(itertools.product(range(depth), range(config.tiles)))
        # Wide wgmmas keep the tensor cores busy across stages, and so release each stage during the next. That takes
        # two wgmmas a stage: a lone one's weights would be dequantised into the registers that the last still reads.
        overlap_stages = config.block_rows >= 64 and config.stages > 2 and len(wgmmas) > 1
        is_first_lane = (self.thread & 31) == 0

        def release(step: Scalar, when: Scalar) -> None:
            stage, _ = self.stage_and_phase(step + config.stages)  # the step may be -1
            ptx.arrive(self.empty_barrier(stage), when)

        @pl.loop(0, self.steps)
        def _(k: Scalar) -> None:
            stage, phase = self.stage_and_phase(first_step + k)
            ptx.wait(self.full_barrier(stage), phase)
            for j, i in wgmmas:
                is_first = i == j == 0
                w = refs.w_smem.at[stage, self.n_index, i, self.k_slice * depth + j]
                if self.problem.format != "dense":
                    w = fragments.dequantize(self.problem.format, w, self.thread)
                if not overlap_stages and not is_first:
                    plgpu.wgmma_wait(1)  # waiting only now lets the dequantisation overlap the previous wgmma
                plgpu.wgmma(acc_refs[i], w, refs.x_smem.at[stage, self.k_slice * depth + j].T)
                if overlap_stages:
                    plgpu.wgmma_wait(1)
                    if is_first:
                        release(first_step + k - 1, is_first_lane & (k > 0))
            if not overlap_stages:
                plgpu.wgmma_wait(0)
                ptx.arrive(self.empty_barrier(stage), is_first_lane)

        accs = [acc_ref[...] for acc_ref in acc_refs]
        if overlap_stages:
            release(first_step + self.steps - 1, is_first_lane)
        return accs

    def reduce_slices(self, accs: list[Array], *, wave: Scalar, then: _Continuation) -> None:
        """Sums the accumulators of the block's K slices into those of slice 0.

        Waves alternate between two buffers, so the one barrier here keeps writers off sums that are still unread. That
        includes the writers of `reduce_splits`, which is why this runs for split-K even with a single slice.
        """

        def buffer(i: int, sender: Scalar | int) -> Ref:
            return self.refs.slices_smem.at[wave & 1, sender - 1, self.n_index, i, :, self.thread]

        if self.config.slices > 1:

            @pl.when(self.k_slice > 0)
            def _() -> None:
                for i, acc in enumerate(accs):
                    fragments.send(acc, buffer(i, self.k_slice))

        ptx.sync(self.consumers)

        @pl.when(self.k_slice == 0)
        def _() -> None:
            sums = list(accs)
            for i, sender in itertools.product(range(len(sums)), range(1, self.config.slices)):
                sums[i] += fragments.receive(buffer(i, sender))
            then(sums)

    def reduce_splits(self, accs: list[Array], *, wave: Scalar, then: _Continuation) -> None:
        """Reduce-scatters the accumulators over the cluster: each block sums those of one run of the 128 threads."""
        splits = self.config.splits
        threads_per_block = 128 // splits
        barrier = self.splits_barrier(wave)
        owner, index = ptx.divide(self.thread, threads_per_block)

        def buffer(i: int, sender: Scalar | int) -> Ref:
            return self.refs.splits_smem.at[wave & 1, self.n_index, i, :, sender * threads_per_block + index]

        pl.when(self.thread == 0)(lambda: ptx.arrive_expecting(barrier, 4 * sum(acc.size for acc in accs)))
        for i, acc in enumerate(accs):
            fragments.send_to_block(acc, buffer(i, self.split), barrier=barrier, block=owner)

        @pl.when(owner == self.split)
        def _() -> None:
            ptx.wait(barrier, (wave >> 1) & 1, scope="cluster")
            partials = [[fragments.receive(buffer(i, sender)) for sender in range(splits)] for i in range(len(accs))]
            then([functools.reduce(lax.add, of_one_tile) for of_one_tile in partials])

    def epilogue(self, accs: list[Array], *, work: WorkTile, tiles: list[Scalar], factors: list[Scalar]) -> None:
        """Applies the weights' factors and SwiGLU, and stores the results straight from registers."""
        if factors:
            gain = NVFP4_GAIN if self.problem.format == "nvfp4" else 1.0
            accs = [acc * (factor * gain) for acc, factor in zip(accs, factors, strict=True)]
        if self.swiglu_limit is not None:
            gate = jnp.minimum(accs[0], self.swiglu_limit)
            up = jnp.clip(accs[1], -self.swiglu_limit, self.swiglu_limit)
            accs = [gate * up / (1 + jnp.exp(-gate))]
        out = self.refs.out_gmem
        row = work.first_row + 2 * (self.thread & 3)
        column = 2 * (self.thread >> 2) + (0 if self.problem.ragged else work.group * self.problem.width)
        for tile, acc in zip(tiles, accs, strict=False):  # SwiGLU's one result has the gate's columns
            corner = out.at[row, column + tile * TILE]
            fragments.store_transposed(acc, corner, row_length=out.shape[1], rows=work.end_row - row)
