"""Which configs a kernel accepts, and which it gets by default. Pure functions of the problem and the GPU."""

import dataclasses
import functools
import itertools
import math

from pallas_kernels.backend import Gpu, Implementation
from pallas_kernels.gemm.problem import Config, Problem
from pallas_kernels.gemm.tiles import TILE

# What it takes to keep an H100's memory busy. More only lengthens the queues, so that blocks finish further apart.
_WEIGHT_BYTES_IN_FLIGHT_PER_SM = 70_000


@functools.cache
def plan(kernel: Implementation, problem: Problem, gpu: Gpu) -> Config:
    return candidates(kernel, problem, gpu)[0]


def candidates(kernel: Implementation, problem: Problem, gpu: Gpu) -> list[Config]:
    """The configs worth timing, the most promising first."""
    if kernel == "pallas":
        configs = sorted(_hopper_configs(problem, gpu), key=lambda config: _hopper_clocks(problem, config, gpu))
    else:
        configs = _triton_configs(problem, gpu)
    return [config for config in dict.fromkeys(configs) if obstacle(kernel, problem, config, gpu) is None]


def obstacle(kernel: Implementation, problem: Problem, config: Config, gpu: Gpu) -> str | None:
    """Why the kernel cannot run this config, if it cannot."""
    if min(dataclasses.astuple(config)) < 1:
        return "every field must be positive"
    is_packed = problem.format != "dense"
    rules = {
        "tiles must be 1 or 2, and 2 for SwiGLU": config.tiles == 2 or (config.tiles == 1 and not problem.swiglu),
        f"block_k must be a multiple of {TILE} * slices": config.block_k % (TILE * config.slices) == 0,
        f"block_k * splits must divide K = {problem.k}": problem.k % (config.block_k * config.splits) == 0
        or (kernel == "triton" and not is_packed),
    }
    if kernel == "pallas":
        needed, room = _hopper_shared_memory(problem, config, gpu), gpu.shared_memory
        # Registers per thread: 255, 232, 128 and 96 with one to four working warpgroups.
        widest = {1: 256, 2: 256, 3: 128, 4: 64}.get(config.warpgroups * config.slices, 0)
        rules |= {
            "block_rows must be a multiple of 8": config.block_rows % 8 == 0,
            "splits must be 1, 2, 4 or 8, and stages at most 32": config.splits in (1, 2, 4, 8) and config.stages <= 32,
            "the accumulators must fit in registers": config.tiles * config.block_rows <= widest,
            f"it needs {needed} bytes of shared memory, and there are {room}": needed <= room,
        }
    else:
        sides = (config.block_rows, config.block_k, config.warpgroups)
        rules |= {
            "block_rows, block_k and warpgroups must be powers of two": all(side.bit_count() == 1 for side in sides),
            "block_rows must be at least 16, and slices 1": config.block_rows >= 16 and config.slices == 1,
            f"a job's weight rows must divide N = {problem.n}": not is_packed
            or problem.n % (TILE * config.tiles * config.warpgroups) == 0,
        }
    return next((rule for rule, holds in rules.items() if not holds), None)


def wave_fill(problem: Problem, config: Config, gpu: Gpu) -> float:
    """The share of SMs with a job to do, averaged over the waves of an expected launch."""
    blocks = _expected_row_blocks(problem, config.block_rows)[1] * problem.column_blocks(config) * config.splits
    return blocks / (math.ceil(blocks / gpu.sm_count) * gpu.sm_count)


def _hopper_shared_memory(problem: Problem, config: Config, gpu: Gpu) -> int:
    partial_sum = 4 * TILE * config.block_rows * config.tiles * config.warpgroups
    partial_sums = problem.sum_buffers(config, gpu) * (config.slices - 1 + (config.splits > 1))
    return config.stages * problem.stage_bytes(config) + partial_sums * partial_sum + 2048  # barriers and alignment


def _hopper_configs(problem: Problem, gpu: Gpu) -> list[Config]:
    """Each shape of job and each way to share one."""
    if problem.ragged:  # 8 rows are hardly faster than 16, and a popular expert would be read twice
        lowest = 8 if problem.rows_per_group < 0.5 else 16
        heights = {min(rows, 8 * -(-problem.rows // 8)) for rows in (lowest, 24, 32, 48, 64, 96, 128)}
    else:  # the lowest blocks that cover the rows in a given number
        heights = {8 * -(-problem.rows // (8 * -(-problem.rows // rows))) for rows in range(32, 257, 8)}
    teams = ((1, 1), (1, 2), (1, 4), (2, 1), (2, 2))
    shapes = itertools.product(sorted(heights), teams, (2, 1), (1, 2, 4, 8))
    configs = (
        _with_pipeline(problem, Config(rows, warpgroups=warpgroups, tiles=tiles, splits=splits, slices=slices), gpu)
        for rows, (warpgroups, slices), tiles, splits in shapes
    )
    return [config for config in configs if config]


def _with_pipeline(problem: Problem, config: Config, gpu: Gpu) -> Config | None:
    """Gives a config stages of about 18 KB of weights, or of enough columns to repay their barriers, as fit."""
    is_narrow = config.block_rows <= 32
    weights_per_column = config.warpgroups * config.tiles * problem.tile_bytes / TILE
    longest = max(19_000 / weights_per_column, 256 if is_narrow else 128)
    for block_k in (length for length in (512, 256, 128, 64) if length <= longest):
        config = dataclasses.replace(config, block_k=block_k, stages=3)
        if obstacle("pallas", problem, config, gpu) is None:
            spare = (gpu.shared_memory - _hopper_shared_memory(problem, config, gpu)) // problem.stage_bytes(config)
            share = _WEIGHT_BYTES_IN_FLIGHT_PER_SM * gpu.sm_count / (problem.grid(config, gpu) * config.splits)
            wanted = max(2, round(share / (weights_per_column * block_k))) if is_narrow else 8
            steps = problem.k // (block_k * config.splits) * -(-problem.most_jobs(config) // problem.grid(config, gpu))
            return dataclasses.replace(config, stages=min(3 + spare, wanted, steps, 8))
    return None


def _expected_row_blocks(problem: Problem, block_rows: int) -> tuple[float, float]:
    """Groups that have rows, and blocks of rows in all. Groups differ by chance, and by a quarter in popularity."""
    mean = problem.rows_per_group
    if not problem.ragged:
        return problem.groups, problem.groups * -(-problem.rows // block_rows)
    spread = math.sqrt(2 * (mean + (mean / 4) ** 2))
    edges = range(block_rows, min(problem.rows, int(mean + 4 * spread) + 1), block_rows)
    used = -math.expm1(-mean)
    return problem.groups * used, problem.groups * (used + sum(math.erfc((e + 0.5 - mean) / spread) / 2 for e in edges))


def _hopper_clocks(problem: Problem, config: Config, gpu: Gpu) -> float:
    """A model of the launch's duration, less its fixed cost. The constants are fitted to timings of an H100."""
    rows, job_tiles = config.block_rows, config.tiles * config.warpgroups
    # What bounds the clocks for one 64 x 64 tile. They overlap imperfectly, hence a norm in place of the maximum.
    bounds = [2.06 * rows, (problem.tile_bytes + 2 * TILE * rows / job_tiles) / 110]  # tensor cores, copies
    if problem.format == "dense":
        bounds.append(165)
    else:  # decoding, by all warpgroups and by one alone
        bounds.append((145 if problem.format == "fp8" else 115) + 0.6 * rows)
        bounds.append((165 + 0.5 * rows) / (config.warpgroups * config.slices))
    depth, results = problem.k // TILE // config.splits, rows * job_tiles
    job = depth * job_tiles * sum(bound**4 for bound in bounds) ** 0.25 + 30 * depth * TILE / config.block_k
    job += 120 + 7 * results + (config.slices - 1) * (20 + 6 * results) + (config.splits > 1) * (340 + 12 * results)

    groups, row_blocks = _expected_row_blocks(problem, rows)
    jobs, grid = row_blocks * problem.column_blocks(config), problem.grid(config, gpu)
    reading = groups * problem.n * problem.k / TILE**2 * problem.tile_bytes / (14.3 * gpu.sm_count) / jobs

    def duration(jobs: float) -> float:
        waves, rest = divmod(jobs, grid)
        longer = waves * max(job, reading * grid) + (rest > 0) * max(job, reading * rest)
        return longer + job * (0.02 + 0.17 * math.ceil(jobs / grid))  # memory never hides all of the arithmetic

    shares = (0.8, 0.9, 1.0, 1.1, 1.2) if problem.ragged else (1.0,)
    # A block with four working warpgroups takes all registers, and keeps concurrent kernels off its SM.
    crowding = 1.02 if config.warpgroups * config.slices > 2 else 1.0
    # Clusters of 8 fit badly once there are many.
    crowding *= 1.1 if config.splits == 8 and jobs > grid else 1.0
    return crowding * sum(duration(jobs * share) for share in shares) / len(shares)


def _triton_configs(problem: Problem, gpu: Gpu) -> list[Config]:
    """Small blocks, many to an SM, while rows are few; two warpgroups on a square tile once they are many."""
    mean = problem.rows_per_group
    expected = min(problem.rows, 1.5 * mean + 4) if problem.ragged else mean
    tallest = 128 if problem.itemsize == 2 else 32  # float32 runs without the tensor cores
    rows = next((rows for rows in (16, 32, 64) if expected <= rows <= tallest), tallest)
    tiles = 2 if problem.swiglu else 1
    warpgroups = 2 if rows == 128 and problem.n % (2 * TILE * tiles) == 0 else 1
    block_k = 128 if rows <= 32 and problem.format != "dense" else 64
    config = Config(rows, block_k, 4, warpgroups, tiles, blocks_per_sm=16)
    if warpgroups == 2 and tiles == 1 and mean >= 1024 and gpu.compute_capability == 90:
        config = dataclasses.replace(config, block_rows=256, blocks_per_sm=1)  # decodes each weight half as often

    jobs = _expected_row_blocks(problem, config.block_rows)[1] * problem.column_blocks(config)
    splits = 1
    while (
        not problem.ragged
        and splits < 16
        and jobs * splits < gpu.sm_count * (1 if rows <= 32 else 0.5)
        and problem.k % (512 * splits) == 0
    ):
        splits *= 2
    configs = [
        dataclasses.replace(config, block_k=k, stages=stages, splits=s)
        for k, s, stages in itertools.product((block_k, 2 * block_k), (splits, 2 * splits, 1), (4, 3, 2))
    ]
    # Unless the weights reach the tensor cores straight from their registers, one decoded block passes through.
    staging = 2 * TILE * tiles * warpgroups * (problem.format != "dense")
    return [c for c in configs if c.stages * problem.stage_bytes(c) + staging * c.block_k <= gpu.shared_memory]
