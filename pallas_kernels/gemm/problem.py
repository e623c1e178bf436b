"""The shape of a matrix product, and how a launch cuts it up."""

import dataclasses

from pallas_kernels.backend import Gpu
from pallas_kernels.gemm.tiles import CODE_WORDS, SCALE_WORDS, TILE


@dataclasses.dataclass(frozen=True)
class Config:
    """A job is `block_rows` rows of x times `64 * tiles * warpgroups` rows of one matrix."""

    block_rows: int
    block_k: int = 128  # columns in one stage of the pipeline
    stages: int = 3
    warpgroups: int = 1  # side by side along N
    tiles: int = 2  # of 64 weight rows, per warpgroup; SwiGLU needs 2, for gate and up
    splits: int = 1  # blocks that share a job's K
    slices: int = 1  # warpgroups of a block that share a stage's K; Hopper kernel only
    blocks_per_sm: int = 1  # the grid's size; each block takes jobs until none is left


@dataclasses.dataclass(frozen=True)
class Problem:
    """`rows` rows of x times matrices of [n, k]: all rows by each of `groups`, or if `ragged` each row by one."""

    format: str
    rows: int
    groups: int
    n: int
    k: int
    ragged: bool = False
    swiglu: bool = False
    fill: float = 1.0
    itemsize: int = 2  # of x and of dense weights

    @property
    def width(self) -> int:
        """Results for one row and one matrix."""
        return self.n // 2 if self.swiglu else self.n

    @property
    def rows_per_group(self) -> float:
        """The expected number."""
        return self.rows * self.fill / self.groups if self.ragged else self.rows

    @property
    def tile_bytes(self) -> int:
        if self.format == "dense":
            return self.itemsize * TILE * TILE
        return 4 * (CODE_WORDS[self.format] + SCALE_WORDS[self.format])

    def column_blocks(self, config: Config) -> int:
        return -(-self.n // (TILE * config.tiles * config.warpgroups))

    def most_jobs(self, config: Config) -> int:
        if self.ragged:
            row_blocks = min(self.rows, self.groups + max(self.rows - self.groups, 0) // config.block_rows)
        else:
            row_blocks = self.groups * -(-self.rows // config.block_rows)
        return row_blocks * self.column_blocks(config)

    def grid(self, config: Config, gpu: Gpu) -> int:
        """How many jobs run at once, on `config.splits` blocks each."""
        # A cluster's blocks must lie in one group of SMs, and clusters above 2 leave some of each group over.
        sms = gpu.sm_count if config.splits <= 2 else gpu.sm_count * 9 // 10
        return max(1, min(self.most_jobs(config), sms * config.blocks_per_sm // config.splits))

    def stage_bytes(self, config: Config) -> int:
        x_bytes = config.block_rows * TILE * self.itemsize
        return config.block_k // TILE * (config.warpgroups * config.tiles * self.tile_bytes + x_bytes)

    def sum_buffers(self, config: Config, gpu: Gpu) -> int:
        """The Hopper kernel's partial sums alternate between two buffers if a block can have a second job."""
        return 1 if self.most_jobs(config) <= self.grid(config, gpu) else 2
