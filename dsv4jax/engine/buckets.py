"""The sizes that steps are padded to. The runner compiles a program for each, and the scheduler tries to fill them."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from dsv4jax.config.units import WINDOW_BLOCK_TOKENS, cdiv
from dsv4jax.engine.contract import Limits, Span

# Slices of a prompt are whole window blocks, so a bucket of a round size would lose a block to a single decode.
_MAX_ROOM_FOR_DECODES = 32
_MMA_ROWS = 16  # buckets stay multiples of a tensor core's tile


class Bucket(NamedTuple):
    """A compiled step.

    Attributes:
        tokens: Its tokens on each DP rank.
        context_parallel: Whether the ranks can exchange KV cache rows in its layers.
        skipping: Whether the model's upper layers take only `Limits.rows` of those tokens.
    """

    tokens: int
    context_parallel: bool = False
    skipping: bool = False


def token_buckets(largest: int, on_gpu: bool, chosen: Sequence[int] = ()) -> list[int]:
    """Returns the sizes that a step is padded to: `largest`, and the smaller of those `chosen` or else the defaults.

    On a CPU the defaults are few, since compiling costs more than padding.
    """
    if chosen:
        return [*(size for size in chosen if size < largest), largest]
    size = 1 if on_gpu else 8
    growth = 2 if on_gpu else 8
    buckets = []
    while size < largest:
        buckets.append(size)
        size *= growth
    return [*buckets, largest]


def context_parallel_buckets(chunk_size: int, on_gpu: bool, chosen: Sequence[int] = (), *, slots: int) -> list[int]:
    """Returns the sizes of the steps that can split a prompt: the large `token_buckets`, with room for decodes."""
    sizes = [size for size in token_buckets(chunk_size, on_gpu, chosen) if size >= WINDOW_BLOCK_TOKENS]
    if chosen:
        return sizes
    room_for_decodes = min(cdiv(slots, _MMA_ROWS) * _MMA_ROWS, _MAX_ROOM_FOR_DECODES)
    return sorted({min(size + room_for_decodes, chunk_size) for size in sizes})


def plain_buckets(limits: Limits, on_gpu: bool) -> list[int]:
    """Returns the sizes of the steps that split no prompt.

    A context-parallel step can also run prompts that are not split. It therefore replaces the plain steps that only
    prefill would need, and an engine has hardly more programs to compile.
    """
    sizes = token_buckets(limits.chunk_size, on_gpu, limits.token_buckets)
    if not limits.context_parallel_buckets:
        return sizes
    for_decode = bisect.bisect_left(sizes, limits.rows) + 1
    for_short_prompts = bisect.bisect_left(sizes, limits.context_parallel_buckets[0])
    return sizes[: max(for_decode, for_short_prompts)]


def choose_bucket(limits: Limits, plain: Sequence[int], spans: Sequence[Span]) -> Bucket:
    """Returns the smallest step that holds the busiest rank's spans, given the `plain_buckets`."""
    tokens_by_rank = [0] * limits.dp_size
    is_split = False
    for span in spans:
        tokens_by_rank[span.dp_rank] += span.length
        if span.transfers is not None:
            is_split = True
    tokens = max(tokens_by_rank)
    context_parallel = is_split or tokens > plain[-1]
    sizes = limits.context_parallel_buckets if context_parallel else plain
    size = sizes[bisect.bisect_left(sizes, tokens)]
    return Bucket(size, context_parallel, skipping=size == limits.chunk_size and _can_skip(limits, spans))


def _can_skip(limits: Limits, spans: Sequence[Span]) -> bool:
    """Tells whether the spans that need the upper layers are few enough for a skipping step, and are not split."""
    if not limits.upper_reach:
        return False
    tokens_by_rank = [0] * limits.dp_size
    for span in spans:
        if not span.may_skip:
            if span.owner or span.transfers:
                return False
            tokens_by_rank[span.dp_rank] += span.length
    return max(tokens_by_rank) <= limits.rows
