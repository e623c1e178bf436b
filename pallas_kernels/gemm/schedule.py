"""The Hopper kernel's tile schedulers, which map a work tile's number to its group, rows and columns.

Block b takes work tiles b, b + grid, b + 2 grid and so on. Every warp computes the mapping for itself from the group
sizes, so a grouped GEMM needs no launch to prepare its metadata, and its warps need not communicate.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gemm import ptx
from pallas_kernels.gemm.problem import Config, Problem
from pallas_kernels.gemm.ptx import Ref, Scalar


class WorkTile(NamedTuple):
    """A block of the output."""

    group: Scalar
    first_row: Scalar
    end_row: Scalar  # the end of the group's rows, which may lie beyond this work tile
    column_block: Scalar


class BatchedScheduler:
    """The work tiles of a plain or batched GEMM, in which every group multiplies all rows."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.rows = problem.rows
        self.groups = problem.groups
        self.block_rows = config.block_rows
        self.row_blocks = pl.cdiv(problem.rows, config.block_rows)
        self.column_blocks = problem.column_blocks(config)

    def count(self) -> Scalar | int:
        """Returns the number of work tiles."""
        return self.groups * self.row_blocks * self.column_blocks

    def work_tile(self, index: Scalar) -> WorkTile:
        """Returns work tile number `index`."""
        group, index = ptx.divide(index, self.row_blocks * self.column_blocks)
        # The shorter side runs fastest, so that the work tiles in flight share what they read through the L2 cache.
        if self.row_blocks <= self.column_blocks:
            column_block, row_block = ptx.divide(index, self.row_blocks)
        else:
            row_block, column_block = ptx.divide(index, self.column_blocks)
        return WorkTile(group, row_block * self.block_rows, end_row=jnp.int32(self.rows), column_block=column_block)


class GroupedScheduler:
    """The work tiles of a grouped GEMM, in which each group has its own rows and an empty one has no work tile.

    Each of a warp's 32 lanes keeps the sizes of a run of groups in registers, and the warp searches them together.
    """

    def __init__(self, problem: Problem, config: Config, *, sizes_gmem: Ref, lane: Scalar) -> None:
        self.block_rows = config.block_rows
        self.column_blocks = problem.column_blocks(config)
        groups_per_lane = pl.cdiv(problem.groups, 32)
        groups = [lane * groups_per_lane + i for i in range(groups_per_lane)]
        last = problem.groups - 1
        self.sizes = [jnp.where(group < problem.groups, sizes_gmem[jnp.minimum(group, last)], 0) for group in groups]

    def _row_blocks(self) -> list[Scalar]:
        return [lax.div(size + (self.block_rows - 1), self.block_rows) for size in self.sizes]

    def count(self) -> Scalar | int:
        """Returns the number of work tiles."""
        return ptx.warp_sum(functools.reduce(lax.add, self._row_blocks())) * self.column_blocks

    def work_tile(self, index: Scalar) -> WorkTile:
        """Returns work tile number `index`."""
        row_block, column_block = ptx.divide(index, self.column_blocks)
        counts = self._row_blocks()
        lane_total = functools.reduce(lax.add, counts)
        first_block = ptx.warp_cumsum(lane_total) - lane_total
        # Each lane adds up what its own groups contribute to each field, and the warp then sums over its lanes.
        group = first_row = end_row = jnp.int32(0)
        for size, count in zip(self.sizes, counts, strict=True):
            is_before = first_block + count <= row_block
            has_begun = first_block <= row_block
            group += is_before.astype(jnp.int32)
            rows_into_group = jnp.where(has_begun, (row_block - first_block) * self.block_rows, 0)
            first_row += jnp.where(is_before, size, rows_into_group)
            end_row += jnp.where(has_begun, size, 0)
            first_block += count
        return WorkTile(
            group=ptx.warp_sum(group),
            first_row=ptx.warp_sum(first_row),
            end_row=ptx.warp_sum(end_row),
            column_block=column_block,
        )
