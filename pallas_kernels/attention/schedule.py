"""A stream-K schedule for attention, computed on the device from the tokens' key counts.

A worker is a set of persistent blocks that covers all heads. Giving each worker whole tokens leaves SMs idle in the
last wave, and leaves one long token to one SM. Stream-K instead numbers the key tiles of all tokens consecutively, and
gives each worker an equal span of those numbers:

    tiles     | token 0       | token 1 | token 2           |
    spans     | worker 0  | worker 1  | worker 2  | worker 3|

A token that crosses the end of a span is split. Each of its workers writes a partial result, and `merge` joins them.
When tokens are of equal length, only the last wave is split, and the waves before it go out as whole tokens.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

TOKEN_COST = 1  # loading a query and storing its result takes about as long as this many tiles
_ALIGNED_SLACK = 2  # extra tiles that a worker may take, if that keeps it to a single token


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """Which key tiles each worker attends to, and which partial results must be merged.

    Attributes:
        shares: Each worker's span, in five columns: its first token; its first tile of that token; its last token; the
            tile of that token before which it stops; and the worker at which its first token begins. A last token
            before the first means an empty span. Worker w writes its part of a token that begins at worker v to slot
            v + w of the partial results, so a token's slots are consecutive and no two parts collide.
        merges: The tokens that may be split, in three columns: the token, its first slot, and its number of parts.
            That number is 0 if there is nothing to merge.
        made_for: The tokens, window, key block and workers of the calls that may use this schedule.
        whole: How many of the first tokens go out whole. Worker w takes tokens w, w + workers, ... before its span.
    """

    shares: Int32[Array, "workers 5"]
    merges: Int32[Array, "cuts 3"]
    made_for: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    whole: int = dataclasses.field(default=0, metadata={"static": True})


def count_tiles(counts: Int32[Array, "*tokens"], window: int, key_block: int) -> Int32[Array, "*tokens"]:
    """Returns each token's key tiles: those of the whole window, and as many as its `counts` compressed keys fill."""
    return _cdiv(window, key_block) + jax.lax.div(counts + (key_block - 1), key_block)


def _cdiv[T: (int, Array)](a: T, b: T | int) -> T:
    return (a + b - 1) // b


@functools.partial(jax.jit, static_argnames=("window", "key_block", "workers", "splits", "whole"))
def partition(
    counts: Int32[Array, "tokens"], *, window: int, key_block: int, workers: int, splits: int, whole: int = 0
) -> Schedule:
    """Divides the tokens' key tiles evenly among the workers.

    Args:
        counts: Each token's compressed keys.
        window: The width of the window's list of indices.
        key_block: The keys in a tile.
        workers: The workers that run at once.
        splits: No token is split into more than `splits + 1` parts.
        whole: How many of the first tokens go out whole. It is a multiple of `workers`, and less than `len(counts)`.
    """
    tokens = len(counts) - whole
    tiles = count_tiles(counts[whole:], window, key_block)
    min_span = _cdiv(tiles.max(), splits)
    span = jnp.maximum(_cdiv((tiles + TOKEN_COST).sum(), workers), min_span)
    costs = tiles + TOKEN_COST
    lead = jnp.int32(TOKEN_COST)  # the positions before a token's tiles that stand for its fixed cost
    if tokens <= workers:
        # Padding each token to whole spans makes for fewer parts. Take the shortest span at which that fits.
        trial_spans = jnp.maximum(span + jnp.arange(-TOKEN_COST - 1, _ALIGNED_SLACK + 1), min_span)
        fits = _cdiv(tiles, trial_spans[:, None]).sum(1) <= workers
        aligned = fits.any()
        aligned_span = jnp.where(fits, trial_spans, trial_spans[-1]).min()
        costs = jnp.where(aligned, _cdiv(tiles, aligned_span) * aligned_span, costs)
        span = jnp.where(aligned, aligned_span, span)
        lead = jnp.where(aligned, 0, lead)

    # Token t's tiles have the positions from begin[t] up to end[t].
    begin = jnp.cumsum(costs) - costs + lead
    end = begin + tiles
    span_begin = jnp.arange(workers) * span
    first = (end <= span_begin[:, None]).sum(1)
    last = (begin < span_begin[:, None] + span).sum(1) - 1
    first_begin = begin[jnp.minimum(first, tokens - 1)]
    last_begin = begin[jnp.maximum(last, 0)]
    # An idle worker's empty range lies at the end, so that its last token is never one of those that go out whole.
    first_token = whole + jnp.where(last < first, tokens, first)
    last_token = whole + jnp.where(last < first, tokens - 1, last)
    first_tile = jnp.maximum(span_begin - first_begin, 0)
    stop_tile = span_begin + span - last_begin
    shares = jnp.stack([first_token, first_tile, last_token, stop_tile, first_begin // span], 1)

    # The end of a span splits at most one token, so only the tokens at which workers stop can need a merge.
    maybe_split = jnp.arange(tokens) if tokens <= workers else jnp.maximum(last, 0)
    first_worker = begin[maybe_split] // span
    parts = (end[maybe_split] - 1) // span - first_worker + 1
    parts = jnp.where(parts > 1, parts, 0)
    if tokens > workers:  # several workers may stop in one token, which must be merged only once
        parts = jnp.where(first_worker == jnp.arange(workers), parts, 0)
    merges = jnp.stack([whole + maybe_split, 2 * first_worker, parts], 1)
    return Schedule(shares, merges, made_for=(len(counts), window, key_block, workers), whole=whole)
