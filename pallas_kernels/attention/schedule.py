"""Deals the tokens' key tiles out evenly to a fixed number of workers, on the device.

Lay every token's tiles end to end, and give each worker an equal stretch. A token that a boundary cuts leaves one
partial result per worker, and a merge joins them. Tokens of equal length first go out whole, in full waves.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

TOKEN_COST = 1  # loading a query and storing its result takes about as long as this many tiles
_ALIGNED_SLACK = 2  # tiles that a worker may take on top, if that keeps it to a single token


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """Who attends to which tiles.

    Worker w begins with every `workers`-th token from w, up to `whole`, and then takes its row of `shares`.
    A row of `shares` is a worker's first token, its first tile there, its last token, the tile before which it stops
    there, and the worker at which its first token begins. A last token before the first means no work.
    Worker w leaves its part of a token that begins at worker v in slot v + w.
    A row of `merges` is a token, its first slot and its number of parts. That is 0 for a token left whole.
    """

    shares: Int32[Array, "workers 5"]
    merges: Int32[Array, "cuts 3"]
    made_for: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # tokens, window, key block, workers
    whole: int = dataclasses.field(default=0, metadata={"static": True})


def count_tiles(counts: Int32[Array, "*tokens"], window: int, key_block: int) -> Int32[Array, "*tokens"]:
    """A token's tiles: the whole window, then as many as its `counts` compressed keys fill."""
    return -(-window // key_block) + jax.lax.div(counts + (key_block - 1), key_block)


def _ceil_div(a: Array, b: Array | int) -> Array:
    return (a + b - 1) // b


@functools.partial(jax.jit, static_argnames=("window", "key_block", "workers", "splits", "whole"))
def deal(
    counts: Int32[Array, "tokens"], *, window: int, key_block: int, workers: int, splits: int, whole: int = 0
) -> Schedule:
    """Cuts no token into more than `splits` + 1 parts. `whole` is a multiple of `workers`, and leaves some tokens."""
    tokens, tiles = len(counts) - whole, count_tiles(counts[whole:], window, key_block)
    shortest = _ceil_div(tiles.max(), splits)
    stretch = jnp.maximum(_ceil_div((tiles + TOKEN_COST).sum(), workers), shortest)
    costs, lead = tiles + TOKEN_COST, jnp.int32(TOKEN_COST)
    if tokens <= workers:
        # Padding each token to whole stretches makes for fewer parts. Take the shortest stretch at which that fits.
        sizes = jnp.maximum(stretch + jnp.arange(-TOKEN_COST - 1, _ALIGNED_SLACK + 1), shortest)
        fits = _ceil_div(tiles, sizes[:, None]).sum(1) <= workers
        aligned, size = fits.any(), jnp.where(fits, sizes, sizes[-1]).min()
        costs = jnp.where(aligned, _ceil_div(tiles, size) * size, costs)
        stretch, lead = jnp.where(aligned, size, stretch), jnp.where(aligned, 0, lead)
    # On the common line, token t's tiles are the positions from begin[t] up to end[t].
    begin = jnp.cumsum(costs) - costs + lead
    end = begin + tiles
    low = jnp.arange(workers) * stretch
    first = (end <= low[:, None]).sum(1)
    last = (begin < low[:, None] + stretch).sum(1) - 1
    first_begin, last_begin = begin[jnp.minimum(first, tokens - 1)], begin[jnp.maximum(last, 0)]
    # An idle worker's empty range lies at the end, so that its last token is never one of those that go out whole.
    first_token, last_token = (whole + jnp.where(last < first, tokens - i, t) for i, t in enumerate((first, last)))
    first_tile, stop_tile = jnp.maximum(low - first_begin, 0), low + stretch - last_begin
    shares = jnp.stack([first_token, first_tile, last_token, stop_tile, first_begin // stretch], 1)

    # Each boundary cuts at most one token, so only the tokens at which workers stop can need a merge.
    cut = jnp.arange(tokens) if tokens <= workers else jnp.maximum(last, 0)
    owner = begin[cut] // stretch
    parts = (end[cut] - 1) // stretch - owner + 1
    parts = jnp.where(parts > 1, parts, 0)
    if tokens > workers:
        parts = jnp.where(owner == jnp.arange(workers), parts, 0)
    return Schedule(
        shares, jnp.stack([whole + cut, 2 * owner, parts], 1), (len(counts), window, key_block, workers), whole
    )
