"""A step's tokens, the block tables that they extend, and the sliding-window rows that they read and write."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int32

from dsv4jax.cache.cache import Cache
from dsv4jax.config import Config
from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS


class Batch(NamedTuple):
    """One DP rank's tokens in a step, as a flat list. A request's tokens are adjacent, at consecutive positions.

    Attributes:
        tokens: The token ids.
        positions: Each token's position in its request. -1 marks padding, whose other fields mean nothing.
        slots: The request slot that the token belongs to.
        pages: The page that holds the token's position.
        window_blocks: The window block that holds the token's position.
    """

    tokens: Int32[Array, "tokens"]
    positions: Int32[Array, "tokens"]
    slots: Int32[Array, "tokens"]
    pages: Int32[Array, "tokens"]
    window_blocks: Int32[Array, "tokens"]


def extend_block_tables(cache: Cache, batch: Batch, owners: Int32[Array, "tokens"]) -> Cache:
    """Enters the batch's pages and window blocks in the tables of `owners`. An owner out of range writes nothing."""

    def extend(table: Array, tokens_per_entry: int, ids: Array) -> Array:
        return table.at[owners, batch.positions // tokens_per_entry].set(ids, mode="drop")

    return dataclasses.replace(
        cache,
        page_table=extend(cache.page_table, PAGE_TOKENS, batch.pages),
        window_table=extend(cache.window_table, WINDOW_BLOCK_TOKENS, batch.window_blocks),
    )


def window_writes(batch: Batch) -> Int32[Array, "tokens"]:
    """Returns the row of the window pool that receives each token's key, or -1 for padding."""
    return jnp.where(batch.positions >= 0, _window_row(batch.window_blocks, batch.positions), -1)


def window_reads(
    config: Config,
    table: Int32[Array, "slots blocks"],
    *,
    slots: Int32[Array, "tokens"],
    positions: Int32[Array, "tokens"],
) -> tuple[Int32[Array, "tokens window"], Int32[Array, "tokens window"]]:
    """Returns the positions in each token's sliding window, and their rows of the window pool.

    A token near the start of its request has a window that reaches past itself. Those positions have the row -1.
    """
    first = jnp.maximum(positions + 1 - config.sliding_window, 0)
    key_positions = first[:, None] + jnp.arange(config.sliding_window)
    blocks = table[slots[:, None], key_positions // WINDOW_BLOCK_TOKENS]
    rows = _window_row(blocks, key_positions)
    return key_positions, jnp.where(key_positions <= positions[:, None], rows, -1)


def write_token_ids(cache: Cache, batch: Batch) -> Cache:
    """Returns the cache with the batch's ids at their rows of the window pool."""
    assert cache.token_ids is not None
    writes = window_writes(batch)
    writes = jnp.where(writes < 0, cache.token_ids.shape[1], writes)
    return dataclasses.replace(cache, token_ids=cache.token_ids.at[0, writes, 0].set(batch.tokens, mode="drop"))


def read_ngrams(config: Config, cache: Cache, batch: Batch) -> Int32[Array, "tokens n"]:
    """Returns each token's id and those of the tokens before it, latest first.

    The cache must already hold the batch's ids, and its tables the batch's window blocks.
    """
    assert config.engram is not None and cache.token_ids is not None
    positions = batch.positions[:, None] - jnp.arange(config.engram.max_ngram_size)
    blocks = cache.window_table[batch.slots[:, None], positions // WINDOW_BLOCK_TOKENS]
    token_ids = cache.token_ids[0, _window_row(blocks, positions), 0]
    return jnp.where(positions < 0, config.engram.pad_token_id, token_ids)


def _window_row(blocks: Array, positions: Array) -> Array:
    return blocks * WINDOW_BLOCK_TOKENS + positions % WINDOW_BLOCK_TOKENS
