"""The indexer in plain JAX, and the description of what each token may select."""

import dataclasses
import math
from typing import NamedTuple, Self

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

    def within(self, blocks: Int32[Array, "tokens top_blocks"], block_size: int) -> "Candidates":
        """Returns only the entries in each token's `blocks`, as a page table for each token whose pages are blocks.

        The blocks rise and end in the newest, so those of their entries that the token can see still come first.
        """
        tokens, top_blocks = blocks.shape
        page_rows = math.gcd(self.page_rows, block_size)  # a block that could straddle two pages becomes several
        starts = jnp.maximum(blocks, 0)[:, :, None] * block_size + jnp.arange(0, block_size, page_rows)
        starts = starts.reshape(tokens, -1)
        rows = self.pages[self.owners[:, None], starts // self.page_rows] * self.page_rows + starts % self.page_rows
        in_newest = (self.counts - 1) % block_size + 1
        counts = jnp.minimum(self.counts, (top_blocks - 1) * block_size + in_newest)
        return Candidates(rows // page_rows, jnp.arange(tokens), counts, page_rows)


def prepare_queries(q: Array, rotation: Array, pool: IndexPool) -> Array:
    """Rotates the queries, and quantises them as the pool's keys are."""
    q = rotate(q, rotation)
    # Without rounding, the transform of the queries would only cancel that of the keys.
    return pool.round(hadamard(q) if pool.quantized and pool.hadamard else q)


def score(q: Array, head_weights: Array, pool: IndexPool, layer: Layer, rows: Array) -> Array:
    """Returns each token's scores for its `rows` of the pool, and -inf for a row of -1."""
    keys = pool.read(layer, rows, q.dtype)
    logits = jnp.einsum("thd,tkd->thk", q, keys, precision="highest", preferred_element_type=jnp.float32)
    return jnp.where(rows >= 0, (jax.nn.relu(logits) * head_weights[:, :, None]).sum(1), -jnp.inf)


class _Best(NamedTuple):
    """Each token's running top k, which keeps the memory from growing with the context."""

    scores: Array
    ids: Array

    @classmethod
    def empty(cls, tokens: int, k: int) -> Self:
        return cls(jnp.full((tokens, k), -jnp.inf), jnp.full((tokens, k), -1))

    def add(self, scores: Array, ids: Array) -> Self:
        scores, kept = lax.top_k(jnp.concatenate([self.scores, scores], 1), self.scores.shape[1])
        return self._replace(scores=scores, ids=jnp.take_along_axis(jnp.concatenate([self.ids, ids], 1), kept, 1))


def select_entries(
    q: Array, head_weights: Array, rotation: Array, pool: IndexPool, layer: Layer, candidates: Candidates, *, top_k: int
) -> Array:
    """Computes `indexer.select_entries`."""
    q, head_weights, pool = lax.stop_gradient((prepare_queries(q, rotation, pool), head_weights, pool))
    tile = min(TILE, candidates.capacity)

    def add_tile(i: Array, best: _Best) -> _Best:
        rows = candidates.rows(i * tile + jnp.arange(tile))
        return best.add(score(q, head_weights, pool, layer=layer, rows=rows), rows)

    nothing = _Best.empty(len(q), top_k)
    tiles = -(-candidates.counts.max() // tile)  # rounded up
    return lax.fori_loop(0, tiles, add_tile, nothing).ids


def select_entries_and_blocks(
    q: Array,
    head_weights: Array,
    rotation: Array,
    pool: IndexPool,
    layer: Layer,
    candidates: Candidates,
    *,
    top_k: int,
    top_blocks: int,
    block_size: int,
) -> tuple[Array, Array]:
    """Computes `indexer.select_entries_and_blocks`."""
    q, head_weights, pool = lax.stop_gradient((prepare_queries(q, rotation, pool), head_weights, pool))
    tokens = len(q)
    tile_blocks = -(-min(TILE, candidates.capacity) // block_size)  # rounded up
    tile = tile_blocks * block_size
    newest = (candidates.counts[:, None] - 1) // block_size

    def add_tile(i: Array, best: tuple[_Best, _Best]) -> tuple[_Best, _Best]:
        best_rows, best_blocks = best
        rows = candidates.rows(i * tile + jnp.arange(tile))
        scores = score(q, head_weights, pool, layer=layer, rows=rows)
        blocks = i * tile_blocks + jnp.arange(tile_blocks)
        maxima = jnp.where(blocks == newest, jnp.inf, scores.reshape(tokens, tile_blocks, block_size).max(-1))
        return best_rows.add(scores, rows), best_blocks.add(maxima, jnp.where(blocks <= newest, blocks, -1))

    nothing = (_Best.empty(tokens, top_k), _Best.empty(tokens, top_blocks))
    best_rows, best_blocks = lax.fori_loop(0, -(-candidates.counts.max() // tile), add_tile, nothing)
    return best_rows.ids, jnp.sort(best_blocks.ids.astype(jnp.uint32), axis=1).astype(jnp.int32)  # unsigned, -1 is last
