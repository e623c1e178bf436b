"""Chooses how many tokens each rank may take in a step that has prefill.

Every rank is padded to the busiest rank's bucket, so one size serves the whole node.
"""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Sequence

from dsv4jax.config.units import WINDOW_BLOCK_TOKENS, cdiv
from dsv4jax.engine.contract import Limits

# What one more step costs, in tokens of padding on each rank. Alone, it reads all the weights once more for nothing.
# Beside decodes it costs far less, since they get a token from it.
_STEP_TOKENS_ALONE = 256
_STEP_TOKENS_BESIDE_DECODES = 16
_CONTEXT_ROUNDING = 4096  # so that few predictions of a step's time are needed


@dataclasses.dataclass(frozen=True)
class PrefillDelay:
    """A bound on how long a step with prefill takes while some request is waiting for its next token.

    Attributes:
        max_seconds: The bound.
        predicted_seconds: Maps the tokens that each rank prefills, and the length of their context, to a step's time.
    """

    max_seconds: float
    predicted_seconds: Callable[[int, int], float]


class StepSizer:
    """Picks the bucket that the next step should fill.

    Args:
        limits: The buckets. If it names none, a step may always take the whole chunk.
        delay: Keeps steps short while requests decode.
    """

    def __init__(self, limits: Limits, delay: PrefillDelay | None):
        buckets = limits.context_parallel_buckets or limits.token_buckets
        self._buckets = [*(size for size in buckets if size < limits.chunk_size), limits.chunk_size]
        self._unit = WINDOW_BLOCK_TOKENS if limits.context_parallel_buckets else 1
        self._delay = delay and PrefillDelay(delay.max_seconds, functools.cache(delay.predicted_seconds))

    def choose(self, *, prefill_tokens: int, decodes: int, context: int) -> int:
        """Returns the most tokens that a rank should take.

        Args:
            prefill_tokens: How many tokens the busiest rank has yet to prefill.
            decodes: The most requests that any rank is decoding.
            context: The most tokens that any prefill has behind it.
        """
        # However tight the bound on the delay, prefill goes on by a window block a step.
        sizes = [size for size in self._buckets if size >= decodes + WINDOW_BLOCK_TOKENS]
        if not sizes:
            return self._buckets[-1]
        if self._delay is not None and decodes:
            context = cdiv(context, _CONTEXT_ROUNDING) * _CONTEXT_ROUNDING
            while len(sizes) > 1 and self._delay.predicted_seconds(sizes[-1], context) > self._delay.max_seconds:
                sizes.pop()

        rooms = [(size - decodes) // self._unit * self._unit for size in sizes]
        if prefill_tokens >= rooms[-1]:
            return sizes[-1]
        overhead = _STEP_TOKENS_BESIDE_DECODES if decodes else _STEP_TOKENS_ALONE
        _, first = _cheapest_steps(prefill_tokens, rooms=rooms, costs=[size + overhead for size in sizes])
        return sizes[first]


def _cheapest_steps(tokens: int, *, rooms: Sequence[int], costs: Sequence[int]) -> tuple[int, int]:
    """Returns the cost of prefilling `tokens`, and the index of the bucket to begin with.

    The choice is between one bucket that holds them all, and filling the next smaller one and leaving a rest.
    """
    fitting = bisect.bisect_left(rooms, tokens)
    if fitting == 0:
        return costs[0], 0
    smaller = fitting - 1
    full_steps = (tokens - 1) // rooms[smaller]
    rest, _ = _cheapest_steps(tokens - full_steps * rooms[smaller], rooms=rooms, costs=costs)
    in_parts = full_steps * costs[smaller] + rest
    return (in_parts, smaller) if in_parts < costs[fitting] else (costs[fitting], fitting)
