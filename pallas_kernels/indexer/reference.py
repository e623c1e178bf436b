import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int32

from pallas_kernels.pools import IndexPool, Layer
from pallas_kernels.rotary import hadamard, rotate

TILE = 256  # entries scored at a time


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Candidates:
    """Token t may pick among the first `counts[t]` entries of request `owners[t]`."""

    pages: Int32[Array, "requests pages"]
    owners: Int32[Array, "tokens"]
    counts: Int32[Array, "tokens"]
    page_rows: int = dataclasses.field(metadata={"static": True})

    @property
    def capacity(self) -> int:
        return self.pages.shape[1] * self.page_rows

    def rows(self, entries: Int32[Array, "n"]) -> Int32[Array, "tokens n"]:
        """Where each token finds these entries in the pool, or -1 if it cannot see them."""
        rows = self.pages[self.owners[:, None], entries // self.page_rows] * self.page_rows + entries % self.page_rows
        return jnp.where(entries < self.counts[:, None], rows, -1)


def prepare_queries(q: Array, rotation: Array, pool: IndexPool) -> Array:
    q = rotate(q, rotation)
    # Without rounding, the transform of the queries would only cancel that of the keys.
    return pool.round(hadamard(q)) if pool.quantized else q


def score(q: Array, head_weights: Array, pool: IndexPool, layer: Layer, rows: Array) -> Array:
    keys = pool.read(layer, rows, q.dtype)
    products = jnp.einsum("thd,tkd->thk", q, keys, precision="highest", preferred_element_type=jnp.float32)
    return jnp.where(rows >= 0, (jax.nn.relu(products) * head_weights[:, :, None]).sum(1), -jnp.inf)


def select_entries(
    q: Array, head_weights: Array, rotation: Array, pool: IndexPool, layer: Layer, candidates: Candidates, top_k: int
) -> Array:
    q, head_weights, pool = lax.stop_gradient((prepare_queries(q, rotation, pool), head_weights, pool))
    tile = min(TILE, candidates.capacity)

    def merge(i: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        rows = candidates.rows(i * tile + jnp.arange(tile))
        scores, kept = lax.top_k(jnp.concatenate([best[0], score(q, head_weights, pool, layer, rows)], 1), top_k)
        return scores, jnp.take_along_axis(jnp.concatenate([best[1], rows], 1), kept, 1)

    nothing = jnp.full((len(q), top_k), -jnp.inf), jnp.full((len(q), top_k), -1)
    return lax.fori_loop(0, -(-candidates.counts.max() // tile), merge, nothing)[1]
