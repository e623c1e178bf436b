"""The shape of a GEMM, and how a launch tiles it.

Two kinds of tile occur in this package. A weight tile, or just a tile, is 64 x 64 weights: the unit of storage and of
one step of the tensor cores. A work tile, as in CUTLASS, is the block of the output that one thread block computes at a
time. Both kernels are persistent: a fixed number of blocks loop over the work tiles.

Tuning tables store the fields of both dataclasses by name.
"""

import dataclasses
import math

from pallas_kernels.backend import Gpu
from pallas_kernels.gemm.tiles import CODE_WORDS, SCALE_WORDS, TILE


@dataclasses.dataclass(frozen=True)
class Config:
    """How a kernel tiles a GEMM. A work tile is `block_rows` rows of x by `64 * tiles * warpgroups` weight rows.

    Attributes:
        block_rows: The rows of x in a work tile.
        block_k: The columns of K in one stage of the pipeline.
        stages: The depth of the pipeline.
        warpgroups: The warpgroups that lie side by side along N.
        tiles: The tiles along N that each warpgroup computes. SwiGLU needs 2, for the gate and the up projection.
        splits: Split-K across blocks: how many blocks share a work tile's K.
        slices: Split-K within a block, or sliced-K: how many warpgroups share a stage's K. Only the Hopper kernel.
        blocks_per_sm: The size of the persistent grid.
    """

    block_rows: int
    block_k: int = 128
    stages: int = 3
    warpgroups: int = 1
    tiles: int = 2
    splits: int = 1
    slices: int = 1
    blocks_per_sm: int = 1


@dataclasses.dataclass(frozen=True)
class Problem:
    """The sizes of a GEMM that its config depends on.

    Attributes:
        format: The weights' format.
        rows: The rows of x.
        groups: The weight matrices in a layer.
        n: The rows of each matrix.
        k: Its columns.
        ragged: Whether it is a grouped GEMM, in which a row of x meets one matrix. In a batched one it meets all.
        swiglu: Whether the epilogue applies SwiGLU.
        fill: The share of the rows that a grouped GEMM expects to be in a group.
        itemsize: The bytes of an element of x, and of a dense weight.
    """

    format: str
    rows: int
    groups: int
    n: int
    k: int
    ragged: bool = False
    swiglu: bool = False
    fill: float = 1.0
    itemsize: int = 2

    @property
    def width(self) -> int:
        """The results for one row of x and one matrix."""
        return self.n // 2 if self.swiglu else self.n

    @property
    def rows_per_group(self) -> float:
        """The rows of x that each matrix is expected to meet."""
        return self.rows * self.fill / self.groups if self.ragged else self.rows

    @property
    def tile_bytes(self) -> int:
        """The bytes of a weight tile, with its scales."""
        if self.format == "dense":
            return self.itemsize * TILE * TILE
        return 4 * (CODE_WORDS[self.format] + SCALE_WORDS[self.format])

    def column_blocks(self, config: Config) -> int:
        """Returns the work tiles along N."""
        return math.ceil(self.n / (TILE * config.tiles * config.warpgroups))

    def max_work_tiles(self, config: Config) -> int:
        """Returns the most work tiles that a launch can have, whatever the groups' sizes."""
        if self.ragged:
            row_blocks = min(self.rows, self.groups + max(self.rows - self.groups, 0) // config.block_rows)
        else:
            row_blocks = self.groups * math.ceil(self.rows / config.block_rows)
        return row_blocks * self.column_blocks(config)

    def grid(self, config: Config, gpu: Gpu) -> int:
        """Returns how many work tiles are in progress at once, on `config.splits` blocks each."""
        # A cluster's blocks must lie in one GPC, and clusters of more than 2 leave some of each GPC's SMs unused.
        sms = gpu.sm_count if config.splits <= 2 else gpu.sm_count * 9 // 10
        return max(1, min(self.max_work_tiles(config), sms * config.blocks_per_sm // config.splits))

    def stage_bytes(self, config: Config) -> int:
        """Returns the bytes of weights and activations in one stage of the pipeline."""
        x_bytes = config.block_rows * TILE * self.itemsize
        return config.block_k // TILE * (config.warpgroups * config.tiles * self.tile_bytes + x_bytes)

    def sum_buffers(self, config: Config, gpu: Gpu) -> int:
        """Returns the Hopper kernel's buffers for split-K sums: two in turn, if a block can get a second work tile."""
        return 1 if self.max_work_tiles(config) <= self.grid(config, gpu) else 2
