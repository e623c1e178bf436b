"""A step's tokens, and the cache rows that they read and write. Worked out once a step, for all layers."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from dsv4jax.cache.cache import Cache, carried_rows, ring_rows
from dsv4jax.config import SPARSE_RATIO, Config
from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.model.rope import rotation_at
from pallas_kernels.attention import Schedule, make_schedule
from pallas_kernels.backend import Backend
from pallas_kernels.compressor import Groups
from pallas_kernels.indexer import Candidates
from pallas_kernels.rotary import Rotation


class Batch(NamedTuple):
    """A flat list of tokens. Those of one request are adjacent, and their positions consecutive."""

    tokens: Int32[Array, "tokens"]
    positions: Int32[Array, "tokens"]  # -1 marks padding, whose other fields mean nothing
    slots: Int32[Array, "tokens"]
    pages: Int32[Array, "tokens"]  # the page that holds the token's position
    window_blocks: Int32[Array, "tokens"]


class CompressedMetadata(NamedTuple):
    rotation: Rotation
    groups: Groups
    state_rows: Int32[Array, "tokens"]  # where a token's compressor state goes, or -1 if no later step needs it
    candidates: Candidates
    all_rows: Int32[Array, "tokens entries"] | None  # every visible entry, for a layer without an indexer
    counts: Int32[Array, "tokens"]  # of the entries that a token reads
    most: int  # entries that any token could read
    schedule: Schedule | None  # of attention's work


class AttentionMetadata(NamedTuple):
    token_ids: Int32[Array, "tokens"]  # -1 for padding
    rotation: Rotation  # of the layers that do not compress
    window_writes: Int32[Array, "tokens"]
    window_reads: Int32[Array, "tokens window"]
    window_counts: Int32[Array, "tokens"]
    compressed: dict[int, CompressedMetadata]  # by ratio


def address(
    config: Config, batch: Batch, cache: Cache, backend: Backend, heads: int
) -> tuple[AttentionMetadata, Cache]:
    """Enters the batch's pages and window blocks in the cache's tables, and finds its rows, for this many `heads`."""
    positions, live = batch.positions, batch.positions >= 0
    owners = jnp.where(live, batch.slots, len(cache.page_table))  # out of range, so that padding writes nothing

    def enter(table: Array, unit: int, ids: Array) -> Array:
        return table.at[owners, positions // unit].set(ids, mode="drop")

    cache = dataclasses.replace(
        cache,
        page_table=enter(cache.page_table, PAGE_TOKENS, batch.pages),
        window_table=enter(cache.window_table, WINDOW_BLOCK_TOKENS, batch.window_blocks),
    )
    batch = batch._replace(slots=jnp.where(live, batch.slots, 0))
    addresses = AttentionMetadata(
        token_ids=jnp.where(live, batch.tokens, -1),
        rotation=rotation_at(config, positions, compressed=False),
        window_writes=window_writes(batch),
        window_reads=window_reads(config, cache.window_table, batch.slots, positions)[1],
        window_counts=jnp.minimum(positions + 1, config.sliding_window),
        compressed={
            ratio: _compressed(config, ratio, batch, owners, cache, backend, heads) for ratio in cache.compressed
        },
    )
    return addresses, cache


def window_writes(batch: Batch) -> Int32[Array, "tokens"]:
    return jnp.where(batch.positions >= 0, _window_row(batch.window_blocks, batch.positions), -1)


def window_reads(
    config: Config,
    table: Int32[Array, "slots blocks"],
    slots: Int32[Array, "tokens"],
    positions: Int32[Array, "tokens"],
) -> tuple[Int32[Array, "tokens window"], Int32[Array, "tokens window"]]:
    """The positions in each token's window, and their rows: -1 for those that lie ahead of it."""
    seen = jnp.maximum(positions + 1 - config.sliding_window, 0)[:, None] + jnp.arange(config.sliding_window)
    rows = _window_row(table[slots[:, None], seen // WINDOW_BLOCK_TOKENS], seen)
    return seen, jnp.where(seen <= positions[:, None], rows, -1)


def _window_row(blocks: Array, positions: Array) -> Array:
    return blocks * WINDOW_BLOCK_TOKENS + positions % WINDOW_BLOCK_TOKENS


def _compressed(
    config: Config, ratio: int, batch: Batch, owners: Array, cache: Cache, backend: Backend, heads: int
) -> CompressedMetadata:
    positions, tokens, slots = batch.positions, len(batch.positions), len(cache.page_table)
    ring, carried, page_rows = ring_rows(config, ratio), carried_rows(config, ratio), PAGE_TOKENS // ratio

    def state_row(slot: Array, position: Array) -> Array:
        # State that crosses a block's end lives in the block, so a prefix hit has nothing to restore.
        past_end = position % WINDOW_BLOCK_TOKENS - (WINDOW_BLOCK_TOKENS - carried)
        in_block = slots * ring + cache.window_table[slot, position // WINDOW_BLOCK_TOKENS] * carried + past_end
        return jnp.where(past_end >= 0, in_block, slot * ring + position % ring)

    def in_step(token: Array, shift: Array | int) -> Array:
        """Whether the token `shift` places after `token` belongs to the same request."""
        other = token + shift
        return (other >= 0) & (other < tokens) & (owners[jnp.clip(other, 0, tokens - 1)] == owners[token])

    # A request finishes at most one group more than its share of the step's tokens.
    finishes, bound = (positions >= 0) & ((positions + 1) % ratio == 0), tokens // ratio + slots
    last = jnp.nonzero(finishes, size=bound, fill_value=-1)[0] if bound < tokens else jnp.arange(tokens)
    real, ends, back = (last >= 0) & finishes[last], positions[last], jnp.arange(1 - config.span(ratio), 1)
    members = ends[:, None] + back
    exists, new = real[:, None] & (members >= 0), in_step(last[:, None], back)
    groups = Groups(
        tokens=jnp.where(exists & new, last[:, None] + back, -1),
        stored=jnp.where(exists & ~new, state_row(batch.slots[last, None], members), -1),
        rows=jnp.where(real, batch.pages[last] * page_rows + ends // ratio % page_rows, -1),
        rotation=rotation_at(config, ends + 1 - ratio, compressed=True),
    )

    rows = state_row(batch.slots, positions)
    overtaken = in_step(jnp.arange(tokens), ring) & (rows < slots * ring)
    candidates = Candidates(cache.page_table, batch.slots, (positions + 1) // ratio, page_rows)
    most = min(candidates.capacity, config.index_topk) if ratio == SPARSE_RATIO else candidates.capacity
    counts = jnp.minimum(candidates.counts, most)
    return CompressedMetadata(
        rotation=rotation_at(config, positions, compressed=True),
        groups=groups,
        state_rows=jnp.where((positions >= 0) & ~overtaken, rows, -1),
        candidates=candidates,
        all_rows=None if ratio == SPARSE_RATIO else candidates.rows(jnp.arange(most)),
        counts=counts,
        most=most,
        schedule=make_schedule(
            counts,
            heads=heads,
            width=config.head_dim,
            window=config.sliding_window,
            compressed=most,
            rotary=config.qk_rope_head_dim,
            backend=backend,
        ),
    )
