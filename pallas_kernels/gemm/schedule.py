"""Which block of the result each job of the Hopper kernel is. Every warp works this out for itself."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gemm import ptx
from pallas_kernels.gemm.problem import Config, Problem
from pallas_kernels.gemm.ptx import Ref, Scalar


class Job(NamedTuple):
    group: Scalar
    first_row: Scalar
    end_row: Scalar  # of the group, which may lie beyond this job's rows
    column_block: Scalar


class Batched:
    """Every group multiplies all rows."""

    def __init__(self, problem: Problem, config: Config) -> None:
        self.rows, self.block_rows = problem.rows, config.block_rows
        self.row_blocks, self.column_blocks = pl.cdiv(self.rows, self.block_rows), problem.column_blocks(config)
        self.groups = problem.groups

    def count(self) -> Scalar | int:
        return self.groups * self.row_blocks * self.column_blocks

    def job(self, index: Scalar) -> Job:
        group, index = ptx.divide(index, self.row_blocks * self.column_blocks)
        # The shorter side runs fastest, so that the jobs in flight share what they read through the L2 cache.
        if self.row_blocks <= self.column_blocks:
            column, row = ptx.divide(index, self.row_blocks)
        else:
            row, column = ptx.divide(index, self.column_blocks)
        return Job(group, row * self.block_rows, jnp.int32(self.rows), column)


class Ragged:
    """Each group has rows of its own, and an empty one has no job. A lane keeps the sizes of a run of groups."""

    def __init__(self, problem: Problem, config: Config, sizes_gmem: Ref, lane: Scalar) -> None:
        self.block_rows, self.column_blocks = config.block_rows, problem.column_blocks(config)
        run = pl.cdiv(problem.groups, 32)
        groups = [lane * run + i for i in range(run)]
        self.sizes = [jnp.where(g < problem.groups, sizes_gmem[jnp.minimum(g, problem.groups - 1)], 0) for g in groups]

    def row_blocks(self) -> list[Scalar]:
        return [lax.div(size + (self.block_rows - 1), self.block_rows) for size in self.sizes]

    def count(self) -> Scalar | int:
        return ptx.warp_sum(functools.reduce(lax.add, self.row_blocks())) * self.column_blocks

    def job(self, index: Scalar) -> Job:
        row, column = ptx.divide(index, self.column_blocks)
        counts = self.row_blocks()
        total = functools.reduce(lax.add, counts)
        start = ptx.warp_cumsum(total) - total
        group = first_row = end_row = jnp.int32(0)
        for size, count in zip(self.sizes, counts, strict=True):
            is_past, has_begun = start + count <= row, start <= row
            group += is_past.astype(jnp.int32)
            first_row += jnp.where(is_past, size, jnp.where(has_begun, (row - start) * self.block_rows, 0))
            end_row += jnp.where(has_begun, size, 0)
            start += count
        return Job(ptx.warp_sum(group), ptx.warp_sum(first_row), ptx.warp_sum(end_row), column)
