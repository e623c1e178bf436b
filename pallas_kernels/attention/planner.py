"""Chooses a kernel's config from the shapes and the GPU. Pure functions of static values."""

import dataclasses
import math
from typing import Literal

from pallas_kernels.attention.schedule import TOKEN_COST
from pallas_kernels.backend import Gpu

type Kernel = Literal["pallas", "triton"]

MAX_SPLITS = 64  # past this, reading the parts back costs more than the shorter stretches save
# What cutting tokens costs each kernel on an H100, in keys that a block could have attended to instead: when each block
# keeps to one token, and when blocks straddle tokens, so that nearly every result is written, read and written again.
_CUT_KEYS = {"pallas": (128, 384), "triton": (128, 192)}
_READS_TO_EXPAND, _READS_TO_LAUNCH = 64, 2**19  # that pay for expanding one row, and for the launches that do it
_REGISTERS_PER_SM = 65536


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """How a kernel cuts up its work. The Pallas kernel takes any `splits`, and only the defaults of the rest."""

    splits: int = 1  # 1 keeps tokens whole; more lets a schedule cut the longest into about this many parts
    head_block: int = 64
    key_block: int = 64
    warps: int = 16
    stages: int = 2

    def __post_init__(self) -> None:
        if self.splits < 1 or self.stages < 1:
            raise ValueError(f"splits and stages must be positive: {self}")
        if any(n.bit_count() != 1 for n in (self.head_block, self.key_block, self.warps)) or self.warps < 1:
            raise ValueError(f"head_block, key_block and warps must be powers of two: {self}")
        if min(self.head_block, self.key_block) < 16:
            raise ValueError(f"head_block and key_block must be at least 16: {self}")


@dataclasses.dataclass(frozen=True)
class Shape:
    """What a plan depends on. `compressed` is the most compressed keys that a token can have."""

    tokens: int
    heads: int = 64
    width: int = 512
    window: int = 128
    compressed: int = 512

    @property
    def unequal(self) -> bool:
        """A list many times the window is sized for the longest context, so real counts differ."""
        return self.compressed > 8 * self.window

    def in_full_waves(self, workers: int) -> int:
        """How many tokens a schedule leaves whole: all but the last wave, unless their lengths differ."""
        return 0 if self.unequal else (self.tokens - 1) // workers * workers


@dataclasses.dataclass(frozen=True)
class Occupancy:
    """How a config fills the GPU when every token has all its keys."""

    blocks_per_sm: int
    warps_per_sm: int
    workers: int  # sets of blocks that run at once, each covering all heads
    keys_per_worker: int  # of the busiest
    wave_fill: float  # the share of the workers' time that is not idle


def shared_memory(config: AttentionConfig, width: int) -> int:
    """An upper bound in bytes for a Triton block: the query, a tile in bf16, the weights and the packed stages."""
    packed = (config.stages - 1) * config.key_block * (width + 96)
    return 2 * width * (config.head_block + config.key_block) + 4 * config.head_block * config.key_block + packed


def occupancy(kernel: Kernel, config: AttentionConfig, shape: Shape, gpu: Gpu) -> Occupancy:
    blocks = 1
    if kernel == "triton":  # whose threads take up to 255 registers
        by_registers = _REGISTERS_PER_SM // (256 * 32 * config.warps)
        blocks = max(1, min(by_registers, gpu.shared_memory // shared_memory(config, shape.width)))
    workers = max(1, blocks * gpu.sm_count // math.ceil(shape.heads / config.head_block))
    tiles = math.ceil(shape.window / config.key_block) + math.ceil(shape.compressed / config.key_block)
    cost = tiles + TOKEN_COST
    busiest = math.ceil(shape.tokens / workers) * cost
    if config.splits > 1:
        whole = shape.in_full_waves(workers)
        stretch = max(math.ceil((shape.tokens - whole) * cost / workers), math.ceil(tiles / config.splits))
        busiest = min(busiest, whole // workers * cost + stretch)
    fill = shape.tokens * cost / (busiest * workers)
    return Occupancy(blocks, blocks * config.warps, workers, busiest * config.key_block, min(fill, 1.0))


def candidates(kernel: Kernel, shape: Shape, gpu: Gpu) -> list[AttentionConfig]:
    """The configs worth timing, with the largest blocks first.

    A Triton block has 8 warps: one this size has its SM to itself, and 4 could not hide the gather's latency.
    """
    blocks = [AttentionConfig()]
    if kernel == "triton":
        most_heads = 64 if gpu.compute_capability == 90 else 32  # without wgmma, the query takes registers too
        sizes = ((64, 64), (64, 32), (32, 32), (16, 32), (16, 16))
        blocks = [AttentionConfig(1, heads, keys, 8, 2) for heads, keys in sizes if heads <= most_heads]
        blocks = [c for c in blocks if c.head_block < 2 * max(shape.heads, 16)]
        blocks = [c for c in blocks if shared_memory(c, shape.width) <= gpu.shared_memory][:2]
    return [dataclasses.replace(config, splits=splits) for config in blocks for splits in (1, MAX_SPLITS)]


def cost(kernel: Kernel, config: AttentionConfig, shape: Shape, gpu: Gpu) -> int:
    """The modelled time, in keys that the busiest block could have attended to."""
    fit = occupancy(kernel, config, shape, gpu)
    straddling = 2 * (shape.tokens - shape.in_full_waves(fit.workers)) > fit.workers
    return fit.keys_per_worker + _CUT_KEYS[kernel][straddling] * (config.splits > 1)


def rows_are_shared(shape: Shape, rows: int) -> bool:
    """Whether tokens read a layer's `rows` so often that expanding each to bf16 once beats doing so at every read."""
    keys = shape.window + (0 if shape.unequal else shape.compressed)  # a list for the longest context is mostly empty
    return shape.tokens * keys >= _READS_TO_EXPAND * rows + _READS_TO_LAUNCH


def choose(kernel: Kernel, shape: Shape, gpu: Gpu) -> AttentionConfig:
    """Keeps tokens whole unless the idle part of the last wave, or unequal lengths, can cost more than a merge."""
    whole, cut = candidates(kernel, shape, gpu)[:2]
    return cut if shape.unequal or cost(kernel, cut, shape, gpu) < cost(kernel, whole, shape, gpu) else whole
