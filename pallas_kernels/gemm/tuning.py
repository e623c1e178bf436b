"""How a matrix product is cut into tiles."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Config:
    """The tiling of one kernel launch."""

    block_rows: int
