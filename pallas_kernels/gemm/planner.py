"""The GEMM planner: which configs a kernel accepts, and which it gets when no tuning table has the shape.

For the Hopper kernel, the planner lists every tiling, gives each a pipeline that fits in shared memory, and ranks them
by a cost model. For the Triton kernel it follows a few rules. Everything here is a pure function of the problem and the
GPU, and runs while a step is traced.
"""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

from pallas_kernels.backend import Gpu, Implementation
from pallas_kernels.gemm.problem import Config, Problem
from pallas_kernels.gemm.tiles import FP8_FORMATS, TILE

# What it takes to keep an H100's memory busy. Twice as much costs 3%: the queues lengthen, and blocks finish apart.
_WEIGHT_BYTES_IN_FLIGHT_PER_SM = 70_000
_WEIGHT_BYTES_PER_STAGE = 19_000
_HBM_BYTES_PER_CLOCK_PER_SM = 14.3
_MAX_STAGES = 8
# The most accumulator columns that a warpgroup can hold, by the block's consumer warpgroups. With one to four of those,
# a thread has 255, 232, 128 and 96 registers.
_MAX_ACCUMULATOR_COLUMNS = {1: 256, 2: 256, 3: 128, 4: 64}
_WARPGROUPS_AND_SLICES = ((1, 1), (1, 2), (1, 4), (2, 1), (2, 2))


class _ExpectedLoad(NamedTuple):
    active_groups: float  # those that have rows, and whose weights must so be read
    row_blocks: float  # over all groups


@functools.cache
def plan(kernel: Implementation, problem: Problem, gpu: Gpu) -> Config:
    """Returns the config that is expected to be fastest."""
    return candidates(kernel, problem, gpu)[0]


def candidates(kernel: Implementation, problem: Problem, gpu: Gpu) -> list[Config]:
    """Returns the configs worth timing, the most promising first."""
    if kernel == "pallas":
        configs = sorted(_hopper_configs(problem, gpu), key=lambda config: _hopper_clocks(problem, config, gpu))
    else:
        configs = _triton_configs(problem, gpu)
    return [config for config in dict.fromkeys(configs) if rejection_reason(kernel, problem, config, gpu) is None]


def unsupported_reason(kernel: Implementation, problem: Problem, config: Config, gpu: Gpu) -> str | None:
    """Says why the kernel cannot be built with this config, or returns None if it can."""
    if min(dataclasses.astuple(config)) < 1:
        return "every field must be positive"
    if config.tiles not in (1, 2) or (problem.swiglu and config.tiles != 2):
        return "tiles must be 1 or 2, and 2 for SwiGLU"
    if config.block_k % (TILE * config.slices):
        return f"block_k must be a multiple of {TILE} * slices"
    masks_edges = kernel == "triton" and problem.format == "dense"
    if problem.k % (config.block_k * config.splits) and not masks_edges:
        return f"block_k * splits must divide K = {problem.k}"

    if kernel == "pallas":
        if config.block_rows % 8:
            return "block_rows must be a multiple of 8"
        if config.splits not in (1, 2, 4, 8) or config.stages > 32:
            return "splits must be 1, 2, 4 or 8, and stages at most 32"
        if config.tiles * config.block_rows > _MAX_ACCUMULATOR_COLUMNS.get(config.warpgroups * config.slices, 0):
            return "the accumulators must fit in registers"
        needed = hopper_shared_memory(problem, config, gpu)
        if needed > gpu.shared_memory:
            return f"it needs {needed} bytes of shared memory, and there are {gpu.shared_memory}"
    else:
        if any(size.bit_count() != 1 for size in (config.block_rows, config.block_k, config.warpgroups)):
            return "block_rows, block_k and warpgroups must be powers of two"
        if config.block_rows < 16 or config.slices != 1:
            return "block_rows must be at least 16, and slices 1"
        if problem.n % (TILE * config.tiles * config.warpgroups) and not masks_edges:
            return f"a work tile's weight rows must divide N = {problem.n}"
    return None


def rejection_reason(kernel: Implementation, problem: Problem, config: Config, gpu: Gpu) -> str | None:
    """Says why a candidate or a tuning table's config must not be used: it is unsupported, or may not fit."""
    reason = unsupported_reason(kernel, problem, config, gpu)
    if reason is None and kernel == "triton":
        needed = _triton_shared_memory(problem, config)
        if needed > gpu.shared_memory:
            return f"it may need {needed} bytes of shared memory, and there are {gpu.shared_memory}"
    return reason


def wave_fill(problem: Problem, config: Config, gpu: Gpu) -> float:
    """Returns the share of SMs that have work, averaged over the waves of an expected launch."""
    blocks = _expected_load(problem, config.block_rows).row_blocks * problem.column_blocks(config) * config.splits
    return blocks / (math.ceil(blocks / gpu.sm_count) * gpu.sm_count)


def _expected_load(problem: Problem, block_rows: int) -> _ExpectedLoad:
    """Models the groups' sizes as Poisson counts whose means differ by a quarter, as experts' popularities do."""
    if not problem.ragged:
        return _ExpectedLoad(problem.groups, problem.groups * math.ceil(problem.rows / block_rows))
    mean = problem.rows_per_group
    spread = math.sqrt(2 * (mean + (mean / 4) ** 2))  # the standard deviation times sqrt(2), as erfc takes it
    chance_of_rows = -math.expm1(-mean)
    # A group takes one more block for each multiple of `block_rows` that its size passes.
    multiples = range(block_rows, min(problem.rows, int(mean + 4 * spread) + 1), block_rows)
    further_blocks = sum(math.erfc((multiple + 0.5 - mean) / spread) / 2 for multiple in multiples)
    return _ExpectedLoad(problem.groups * chance_of_rows, problem.groups * (chance_of_rows + further_blocks))


def hopper_shared_memory(problem: Problem, config: Config, gpu: Gpu) -> int:
    """Returns the bytes of shared memory that a block of the Hopper kernel needs, at most 2 KB too many."""
    partial_sum_bytes = 4 * TILE * config.block_rows * config.tiles * config.warpgroups
    partial_sums = problem.sum_buffers(config, gpu) * (config.slices - 1 + (config.splits > 1))
    barriers_and_alignment = 2048
    return config.stages * problem.stage_bytes(config) + partial_sums * partial_sum_bytes + barriers_and_alignment


def _hopper_block_rows(problem: Problem) -> list[int]:
    """Returns the values of `block_rows` to consider. The N of a wgmma is any multiple of 8."""

    def round_up(rows: float) -> int:
        return 8 * math.ceil(rows / 8)

    if problem.ragged:
        # Blocks of 8 rows are at most 4% faster than blocks of 16, and a popular expert would be read twice.
        fewest = 8 if problem.rows_per_group < 0.5 else 16
        return sorted({min(rows, round_up(problem.rows)) for rows in (fewest, 24, 32, 48, 64, 96, 128)})
    # For each number of blocks, take the smallest that cover the rows.
    block_counts = {math.ceil(problem.rows / rows) for rows in range(32, 257, 8)}
    return sorted({round_up(problem.rows / count) for count in block_counts})


def _hopper_configs(problem: Problem, gpu: Gpu) -> list[Config]:
    """Returns each shape of work tile with each way to split its K, wherever a pipeline fits."""
    configs = []
    tilings = itertools.product(_hopper_block_rows(problem), _WARPGROUPS_AND_SLICES, (2, 1), (1, 2, 4, 8))
    for rows, (warpgroups, slices), tiles, splits in tilings:
        tiling = Config(rows, warpgroups=warpgroups, tiles=tiles, splits=splits, slices=slices)
        config = _with_pipeline(problem, tiling, gpu)
        if config is not None:
            configs.append(config)
    return configs


def _with_pipeline(problem: Problem, config: Config, gpu: Gpu) -> Config | None:
    """Returns `config` with its `block_k` and `stages` chosen, or None if not even three short stages fit."""
    is_memory_bound = config.block_rows <= 32
    weight_bytes_per_column = config.warpgroups * config.tiles * problem.tile_bytes / TILE
    # A stage holds about 18 KB of weights, or more if it takes that to repay the stage's barriers.
    max_block_k = max(_WEIGHT_BYTES_PER_STAGE / weight_bytes_per_column, 256 if is_memory_bound else 128)
    for block_k in (512, 256, 128, 64):
        config = dataclasses.replace(config, block_k=block_k, stages=3)
        if block_k <= max_block_k and unsupported_reason("pallas", problem, config, gpu) is None:
            break
    else:
        return None

    grid = problem.grid(config, gpu)
    spare_bytes = gpu.shared_memory - hopper_shared_memory(problem, config, gpu)
    stages_that_fit = config.stages + spare_bytes // problem.stage_bytes(config)
    stages_wanted = _MAX_STAGES
    if is_memory_bound:
        bytes_in_flight = _WEIGHT_BYTES_IN_FLIGHT_PER_SM * gpu.sm_count / (grid * config.splits)
        stages_wanted = max(2, round(bytes_in_flight / (weight_bytes_per_column * block_k)))
    steps_of_a_block = problem.k // (block_k * config.splits) * math.ceil(problem.max_work_tiles(config) / grid)
    return dataclasses.replace(config, stages=min(stages_that_fit, stages_wanted, steps_of_a_block, _MAX_STAGES))


def _hopper_work_tile_clocks(problem: Problem, config: Config) -> float:
    """Models the clocks that a block spends on one work tile if HBM keeps up. The constants are an H100's."""
    rows = config.block_rows
    tiles_along_n = config.tiles * config.warpgroups
    tiles_along_k = problem.k // TILE // config.splits

    # Several resources bound the clocks for one weight tile. They overlap imperfectly, hence a norm and not a maximum.
    tensor_cores = 2.06 * rows
    copies = (problem.tile_bytes + 2 * TILE * rows / tiles_along_n) / 110
    bounds = [tensor_cores, copies]
    if problem.format == "dense":
        bounds.append(165)
    else:
        dequantising_throughput = (145 if problem.format in FP8_FORMATS else 115) + 0.6 * rows
        dequantising_latency = (165 + 0.5 * rows) / (config.warpgroups * config.slices)
        bounds += [dequantising_throughput, dequantising_latency]
    tile_clocks = sum(bound**4 for bound in bounds) ** 0.25
    mainloop = tiles_along_k * tiles_along_n * tile_clocks + 30 * tiles_along_k * TILE / config.block_k

    results = rows * tiles_along_n
    epilogue = 120 + 7 * results + (config.slices - 1) * (20 + 6 * results)
    if config.splits > 1:
        epilogue += 340 + 12 * results
    return mainloop + epilogue


def _hopper_clocks(problem: Problem, config: Config, gpu: Gpu) -> float:
    """Models the launch's duration, less its fixed cost: each wave takes the longer of its compute and its reads."""
    load = _expected_load(problem, config.block_rows)
    work_tiles = load.row_blocks * problem.column_blocks(config)
    grid = problem.grid(config, gpu)
    compute = _hopper_work_tile_clocks(problem, config)
    weight_bytes = load.active_groups * problem.n * problem.k / TILE**2 * problem.tile_bytes
    read = weight_bytes / (_HBM_BYTES_PER_CLOCK_PER_SM * gpu.sm_count) / work_tiles

    def duration(count: float) -> float:
        full_waves, last_wave = divmod(count, grid)
        clocks = full_waves * max(compute, read * grid)
        if last_wave > 0:
            clocks += max(compute, read * last_wave)
        return clocks + compute * (0.02 + 0.17 * math.ceil(count / grid))  # reads never hide all of the compute

    # A grouped GEMM's work tiles vary from step to step, so no config should win by just fitting the mean in a wave.
    variations = (0.8, 0.9, 1.0, 1.1, 1.2) if problem.ragged else (1.0,)
    penalty = 1.0
    if config.warpgroups * config.slices > 2:  # such a block takes all registers, and keeps other kernels off its SM
        penalty *= 1.02
    if config.splits == 8 and work_tiles > grid:  # clusters of 8 fit badly once there are many
        penalty *= 1.1
    return penalty * sum(duration(work_tiles * variation) for variation in variations) / len(variations)


def _triton_shared_memory(problem: Problem, config: Config) -> int:
    """Returns an upper bound on the bytes of shared memory that a Triton block takes."""
    pipeline = config.stages * problem.stage_bytes(config)
    if problem.format == "dense":
        return pipeline
    # Unless the weights reach the tensor cores straight from registers, one dequantised block passes through.
    return pipeline + 2 * TILE * config.tiles * config.warpgroups * config.block_k


def _triton_configs(problem: Problem, gpu: Gpu) -> list[Config]:
    """Returns small blocks, many to an SM, for few rows; and two warpgroups on a square tile for many rows."""
    mean_rows = problem.rows_per_group
    likely_rows = min(problem.rows, 1.5 * mean_rows + 4) if problem.ragged else mean_rows
    max_rows = 128 if problem.itemsize == 2 else 32  # float32 runs without the tensor cores
    rows = min((size for size in (16, 32, 64) if likely_rows <= size <= max_rows), default=max_rows)
    tiles = 2 if problem.swiglu else 1
    warpgroups = 2 if rows == 128 and problem.n % (2 * TILE * tiles) == 0 else 1
    config = Config(rows, warpgroups=warpgroups, tiles=tiles, blocks_per_sm=16)
    if warpgroups == 2 and tiles == 1 and mean_rows >= 1024 and gpu.compute_capability == 90:
        config = dataclasses.replace(config, block_rows=256, blocks_per_sm=1)  # dequantises each weight half as often

    # Split K until there are enough blocks to fill the GPU.
    work_tiles = _expected_load(problem, config.block_rows).row_blocks * problem.column_blocks(config)
    enough_blocks = gpu.sm_count * (1 if rows <= 32 else 0.5)
    splits = 1
    while not problem.ragged and splits < 16 and work_tiles * splits < enough_blocks and not problem.k % (512 * splits):
        splits *= 2

    block_k = 128 if rows <= 32 and problem.format != "dense" else 64
    variants = itertools.product((block_k, 2 * block_k), (splits, 2 * splits, 1), (4, 3, 2))
    return [dataclasses.replace(config, block_k=k, splits=parts, stages=stages) for k, parts, stages in variants]
