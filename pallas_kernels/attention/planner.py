"""The attention planner, which chooses a kernel's config from the shapes and the GPU.

Its main decision is whether to split tokens across blocks, as flash-decoding does. Splitting fills the SMs that the
last wave of whole tokens would leave idle, but it costs a second launch to merge the partial results. The planner
weighs the two with a cost model whose unit is the time that one block takes to attend to one key. On Hopper, a small
batch is split over clusters of blocks instead, which need no second launch.

Everything here is a pure function of static values, and runs while a step is traced.
"""

import dataclasses
import math
from typing import Literal, NamedTuple

from pallas_kernels.attention.schedule import TOKEN_COST
from pallas_kernels.backend import Gpu

type Kernel = Literal["pallas", "triton"]

MAX_SPLITS = 64  # past this, reading the partial results back costs more than the shorter spans save

# What splitting costs each kernel on an H100, in keys. It costs more when blocks straddle tokens, because nearly every
# result is then written, read and written again.
_SPLIT_COST = {"pallas": 128, "triton": 128}
_STRADDLING_SPLIT_COST = {"pallas": 384, "triton": 192}
# How many reads of packed rows repay expanding one row to bf16, and how many repay the launches that do it.
_READS_TO_EXPAND = 64
_READS_TO_LAUNCH = 2**19
_REGISTERS_PER_SM = 65536
_TRITON_BLOCKS = ((64, 64), (64, 32), (32, 32), (16, 32), (16, 16))  # heads and keys, the largest first


@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """How a kernel tiles its work. The Pallas kernel takes any `splits`, and only the defaults of the other fields.

    Tuning tables store these fields by name.

    Attributes:
        splits: 1 keeps each token in one block. More lets a schedule split the longest into about this many parts.
        head_block: The heads that a block attends for.
        key_block: The keys in a tile, which is one step of the online softmax.
        warps: The warps of a block.
        stages: The depth of the pipeline that loads tiles.
    """

    splits: int = 1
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
    """The sizes of an attention call that its config depends on. Tuning tables store these fields by name.

    Attributes:
        tokens: The query tokens.
        heads: The heads of each.
        width: The channels of a head.
        window: The most keys that a token can have in the sliding window.
        compressed: The most compressed keys that it can have.
    """

    tokens: int
    heads: int = 64
    width: int = 512
    window: int = 128
    compressed: int = 512

    @property
    def unequal(self) -> bool:
        """Whether tokens' key counts are likely to differ: a very wide list is sized for the longest context."""
        return self.compressed > 8 * self.window

    def in_full_waves(self, workers: int) -> int:
        """Returns how many tokens a schedule leaves whole: all but the last wave, or none if their lengths differ."""
        return 0 if self.unequal else (self.tokens - 1) // workers * workers


@dataclasses.dataclass(frozen=True)
class Occupancy:
    """How a config fills the GPU when every token has all its keys."""

    blocks_per_sm: int
    warps_per_sm: int
    workers: int  # sets of blocks that run at once, each covering all heads
    keys_per_worker: int  # the busiest worker's load
    wave_fill: float  # the share of the workers' time that is not idle


class Blocks(NamedTuple):
    """How the Hopper kernel divides a token among blocks."""

    heads: int  # of each block
    parts: int  # the blocks of a cluster, which share the token's keys; 1 leaves any splitting to a schedule


def hopper_blocks(config: AttentionConfig, shape: Shape, gpu: Gpu) -> Blocks:
    """Returns the clusters that leave a block the fewest tiles, among those that all run at once.

    Distributed shared memory is slow, so spare SMs go to smaller blocks of heads, whose results are quicker to merge.
    A cluster's size is fixed when the step is compiled, so tokens of unequal lengths are left to a schedule.
    """
    most_heads = min(config.head_block, 8 * math.ceil(shape.heads / 8))
    tiles = math.ceil(shape.window / config.key_block) + math.ceil(shape.compressed / config.key_block)
    most_parts = 1 if shape.unequal else min(config.splits, 16 if gpu.sm_count >= 128 else 8)
    for parts in sorted({math.ceil(tiles / span) for span in range(1, tiles)}, reverse=True):
        # A cluster lies within one GPC, and a GPC has 18 SMs less a pair or so that is disabled.
        resident = gpu.sm_count // 2 if parts == 2 else gpu.sm_count // 18 * (16 // parts)
        for heads in (16, 32, most_heads):
            fits = shape.tokens * math.ceil(shape.heads / heads) <= resident
            if fits and parts <= most_parts and most_heads % heads == 0:
                return Blocks(heads, parts)
    return Blocks(most_heads, parts=1)


def shared_memory(config: AttentionConfig, width: int) -> int:
    """Returns an upper bound on the bytes of shared memory that a Triton block takes."""
    query = 2 * width * config.head_block
    bf16_tile = 2 * width * config.key_block
    probabilities = 4 * config.head_block * config.key_block
    packed_tiles = (config.stages - 1) * config.key_block * (width + 96)
    return query + bf16_tile + probabilities + packed_tiles


def unsupported_reason(kernel: Kernel, config: AttentionConfig) -> str | None:
    """Says why the kernel cannot be built with this config, or returns None if it can."""
    if kernel == "pallas" and config != AttentionConfig(splits=config.splits):
        return f"the Pallas kernel has the blocks, warps and stages of {AttentionConfig()}"
    if config.warps > 32:
        return "a block has at most 32 warps"
    return None


def rejection_reason(kernel: Kernel, config: AttentionConfig, shape: Shape, gpu: Gpu) -> str | None:
    """Says why a tuning table's config must not be used: it is unsupported, or may not fit in shared memory."""
    needed = shared_memory(config, shape.width)
    if kernel == "triton" and needed > gpu.shared_memory:
        return f"it may need {needed} bytes of shared memory, and there are {gpu.shared_memory}"
    return unsupported_reason(kernel, config)


def occupancy(kernel: Kernel, config: AttentionConfig, shape: Shape, gpu: Gpu) -> Occupancy:
    """Returns how `config` fills the GPU. Clusters are modelled as the stream-K schedule that they replace."""
    blocks_per_sm = 1
    if kernel == "triton":
        by_registers = _REGISTERS_PER_SM // (256 * 32 * config.warps)  # a Triton thread takes up to 255 registers
        by_shared_memory = gpu.shared_memory // shared_memory(config, shape.width)
        blocks_per_sm = max(1, min(by_registers, by_shared_memory))
    head_blocks = math.ceil(shape.heads / config.head_block)
    workers = max(1, blocks_per_sm * gpu.sm_count // head_blocks)

    # Loads are counted in tiles.
    tiles = math.ceil(shape.window / config.key_block) + math.ceil(shape.compressed / config.key_block)
    token_load = tiles + TOKEN_COST
    max_load = math.ceil(shape.tokens / workers) * token_load
    if config.splits > 1:
        whole = shape.in_full_waves(workers)
        even_span = math.ceil((shape.tokens - whole) * token_load / workers)
        span = max(even_span, math.ceil(tiles / config.splits))
        max_load = min(max_load, whole // workers * token_load + span)
    return Occupancy(
        blocks_per_sm=blocks_per_sm,
        warps_per_sm=blocks_per_sm * config.warps,
        workers=workers,
        keys_per_worker=max_load * config.key_block,
        wave_fill=min(shape.tokens * token_load / (max_load * workers), 1.0),
    )


def candidates(kernel: Kernel, shape: Shape, gpu: Gpu) -> list[AttentionConfig]:
    """Returns the configs worth timing, with the largest blocks first, each without splitting and then with it."""
    blocks = [AttentionConfig()] if kernel == "pallas" else _triton_blocks(shape, gpu)[:2]
    return [dataclasses.replace(config, splits=splits) for config in blocks for splits in (1, MAX_SPLITS)]


def _triton_blocks(shape: Shape, gpu: Gpu) -> list[AttentionConfig]:
    max_heads = 64 if gpu.compute_capability == 90 else 32  # without wgmma, the query takes registers too
    blocks = []
    for heads, keys in _TRITON_BLOCKS:
        # A block of this size has its SM to itself, and 4 warps could not hide the gather's latency.
        config = AttentionConfig(head_block=heads, key_block=keys, warps=8, stages=2)
        is_mostly_padding = heads >= 2 * max(shape.heads, 16)
        if heads <= max_heads and not is_mostly_padding and shared_memory(config, shape.width) <= gpu.shared_memory:
            blocks.append(config)
    return blocks


def cost(kernel: Kernel, config: AttentionConfig, shape: Shape, gpu: Gpu) -> int:
    """Returns the call's modelled time, in keys that the busiest block could have attended to."""
    fit = occupancy(kernel, config, shape, gpu)
    if config.splits == 1:
        return fit.keys_per_worker
    last_wave_tokens = shape.tokens - shape.in_full_waves(fit.workers)
    blocks_straddle_tokens = 2 * last_wave_tokens > fit.workers
    split_cost = _STRADDLING_SPLIT_COST if blocks_straddle_tokens else _SPLIT_COST
    return fit.keys_per_worker + split_cost[kernel]


def rows_are_shared(shape: Shape, rows: int) -> bool:
    """Says whether tokens read a layer's `rows` so often that expanding each to bf16 once beats doing so per read."""
    keys = shape.window + (0 if shape.unequal else shape.compressed)  # a list for the longest context is mostly empty
    return shape.tokens * keys >= _READS_TO_EXPAND * rows + _READS_TO_LAUNCH


def choose(kernel: Kernel, shape: Shape, gpu: Gpu) -> AttentionConfig:
    """Keeps tokens whole unless the idle part of the last wave, or unequal lengths, can cost more than a merge."""
    whole, split = candidates(kernel, shape, gpu)[:2]
    if shape.unequal or cost(kernel, split, shape, gpu) < cost(kernel, whole, shape, gpu):
        return split
    return whole
