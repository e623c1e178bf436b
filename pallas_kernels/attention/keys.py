"""The keys that each token attends to."""

import dataclasses

import jax
import jax.numpy as jnp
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

    def expanded(self) -> "Keys":
        """The same keys, in a bf16 copy of their layer of a packed pool."""
        assert self.pool.scales is not None
        rows = self.pool.decode(self.pool.data[self.layer], self.pool.scales[self.layer]).astype(jnp.bfloat16)
        return Keys(LatentPool(rows[None], rotary=self.pool.rotary), 0, self.indices, self.counts)
