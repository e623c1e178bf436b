"""The keys that each token attends to."""

import dataclasses

import jax
from jaxtyping import Array, Int32

from pallas_kernels.pools import LatentPool, Layer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Keys:
    """Rows of one layer of a pool, listed per token.

    An index of -1 names no key, and may stand anywhere. Every index at or past a token's count must be -1. The work
    on compressed keys follows `counts`, so their `indices` can be as wide as the longest context at no cost.
    """

    pool: LatentPool
    layer: Layer
    indices: Int32[Array, "tokens keys"]
    counts: Int32[Array, "tokens"]
