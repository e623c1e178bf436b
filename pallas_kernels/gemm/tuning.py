"""How a matrix product is cut into tiles."""

import dataclasses

from pallas_kernels.gemm.tiles import CODE_WORDS, SCALE_WORDS, TILE


@dataclasses.dataclass(frozen=True)
class Config:
    """The tiling of one kernel launch."""

    block_rows: int = 8
    block_k: int = 256
    stages: int = 4
    warpgroups: int = 1
    tiles: int = 2
    splits: int = 1
    blocks_per_sm: int = 1
    slices: int = 1
    flags: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Problem:
    format: str
    rows: int
    groups: int
    n: int
    k: int
    ragged: bool = False
    swiglu: bool = False
    fill: float = 1.0

    @property
    def width(self) -> int:
        return self.n // 2 if self.swiglu else self.n

    @property
    def tile_bytes(self) -> int:
        return 2 * TILE * TILE if self.format == "dense" else 4 * (CODE_WORDS[self.format] + SCALE_WORDS[self.format])

    def column_blocks(self, config: Config) -> int:
        return -(-self.n // (TILE * config.tiles * config.warpgroups))

    def most_jobs(self, config: Config) -> int:
        if self.ragged:
            row_blocks = min(self.rows, self.groups + (self.rows - self.groups) // config.block_rows)
        else:
            row_blocks = self.groups * -(-self.rows // config.block_rows)
        return row_blocks * self.column_blocks(config)

    def stage_bytes(self, config: Config) -> int:
        return config.block_k // TILE * (config.warpgroups * config.tiles * self.tile_bytes + config.block_rows * 128)


def plan_hopper(problem, gpu):
    mean = problem.rows * problem.fill / problem.groups if problem.ragged else problem.rows
    rows = min(problem.rows, 2 * mean + 6) if problem.ragged else mean
    block_rows = min(128, 8 * -int(-rows // 8))
    tiles = 2 if problem.swiglu or block_rows == 128 else 1
    block_k = 256 if problem.k % 256 == 0 and block_rows <= 32 and problem.format != "dense" else 128
    config = Config(block_rows, block_k, 2, 2 if block_rows == 128 else 1, tiles)
    jobs = problem.most_jobs(config)
    splits = next(s for s in (4, 2, 1) if s == 1 or (block_rows < 128 and jobs * s <= gpu.sm_count and problem.k % (s * block_k) == 0))
    per_sm = 2 if block_rows <= 32 and problem.stage_bytes(config) < 45000 else 1
    stages = min(8, (190 * 1024 // per_sm) // problem.stage_bytes(config))
    return dataclasses.replace(config, stages=max(stages, 2), splits=splits, blocks_per_sm=per_sm)


def plan_triton(problem, gpu):
    mean = problem.rows * problem.fill / problem.groups if problem.ragged else problem.rows
    rows = min(problem.rows, 2 * mean + 4) if problem.ragged else mean
    block_rows = next((b for b in (16, 32, 64) if rows <= b), 128)
    block_k = 128 if block_rows <= 32 and problem.format != "dense" else 64
    return Config(block_rows, block_k, 3, 1, 2 if problem.swiglu else 1, blocks_per_sm=8)
