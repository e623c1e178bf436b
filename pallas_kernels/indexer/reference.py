"""The indexer in plain JAX, and the description of what each token may select."""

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
    """The compressed entries that each token may select, in a paged pool.

    Attributes:
        pages: Each request's page table.
        owners: Each token's request, as a row of `pages`.
        counts: How many of its request's first entries each token can see.
        page_rows: The entries in a page.
    """

    pages: Int32[Array, "requests pages"]
    owners: Int32[Array, "tokens"]
    counts: Int32[Array, "tokens"]
    page_rows: int = dataclasses.field(metadata={"static": True})

    @property
    def capacity(self) -> int:
        """The most entries that a request can have."""
        return self.pages.shape[1] * self.page_rows

    def rows(self, entries: Int32[Array, "n"]) -> Int32[Array, "tokens n"]:
        """Returns each token's pool rows for these entries, or -1 for those that it cannot see."""
        rows = self.pages[self.owners[:, None], entries // self.page_rows] * self.page_rows + entries % self.page_rows
        return jnp.where(entries < self.counts[:, None], rows, -1)


def prepare_queries(q: Array, rotation: Array, pool: IndexPool) -> Array:
    """Rotates the queries, and quantises them as the pool's keys are."""
    q = rotate(q, rotation)
    # Without rounding, the transform of the queries would only cancel that of the keys.
    return pool.round(hadamard(q)) if pool.quantized else q


def score(q: Array, head_weights: Array, pool: IndexPool, layer: Layer, rows: Array) -> Array:
    """Returns each token's scores for its `rows` of the pool, and -inf for a row of -1."""
    keys = pool.read(layer, rows, q.dtype)
    logits = jnp.einsum("thd,tkd->thk", q, keys, precision="highest", preferred_element_type=jnp.float32)
    return jnp.where(rows >= 0, (jax.nn.relu(logits) * head_weights[:, :, None]).sum(1), -jnp.inf)


def select_entries(
    q: Array, head_weights: Array, rotation: Array, pool: IndexPool, layer: Layer, candidates: Candidates, *, top_k: int
) -> Array:
    """Computes `indexer.select_entries`, keeping a running top k so that its memory does not grow with the context."""
    q, head_weights, pool = lax.stop_gradient((prepare_queries(q, rotation, pool), head_weights, pool))
    tile = min(TILE, candidates.capacity)

    def add_tile(i: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        best_scores, best_rows = best
        rows = candidates.rows(i * tile + jnp.arange(tile))
        scores = score(q, head_weights, pool, layer=layer, rows=rows)
        best_scores, kept = lax.top_k(jnp.concatenate([best_scores, scores], 1), top_k)
        return best_scores, jnp.take_along_axis(jnp.concatenate([best_rows, rows], 1), kept, 1)

    no_scores = jnp.full((len(q), top_k), -jnp.inf)
    no_rows = jnp.full((len(q), top_k), -1)
    tiles = -(-candidates.counts.max() // tile)  # rounded up
    _, rows = lax.fori_loop(0, tiles, add_tile, (no_scores, no_rows))
    return rows
