"""The keys that each token attends to."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.pools import LatentPool, Layer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Keys:
    """The KV cache rows that each token attends to, in one layer of one pool.

    Attributes:
        pool: The pool that holds the rows.
        layer: The pool's layer.
        indices: Each token's rows. An index of -1 names no key, and may stand anywhere.
        counts: How much of each token's list is in use. Every index at or past the count must be -1. The work on
            compressed keys follows the counts, so their `indices` can be as wide as the longest context at no cost.
    """

    pool: LatentPool
    layer: Layer
    indices: Int32[Array, "tokens keys"]
    counts: Int32[Array, "tokens"]

    def expanded(self) -> "Keys":
        """Returns the same keys in a bf16 copy of their layer of a packed pool."""
        assert self.pool.scales is not None
        rows = self.pool.decode(self.pool.data[self.layer], self.pool.scales[self.layer]).astype(jnp.bfloat16)
        return Keys(LatentPool(rows[None], rotary=self.pool.rotary), 0, self.indices, self.counts)
