"""Chooses how many tokens to draft, from the load and from how many draft tokens have been accepted."""

import functools
from collections.abc import Callable

_PRIOR_RATE = 0.7  # the acceptance rate that is assumed at first
_AVERAGED_DRAFTS = 200  # the span of the running mean at each depth
_RETRY_STEPS = 2000  # a depth that goes untried drifts back to the prior over this many, and so gets another chance
_MIN_SPEEDUP = 1.03  # the least predicted gain that is worth drafting for


class DraftLength:
    """Picks the draft length with the most expected tokens a second.

    Args:
        most: The longest draft.
        seconds: Given a rank's number of requests and a draft length, predicts the time of a step.
    """

    def __init__(self, most: int, seconds: Callable[[int, int], float]):
        self._seconds = functools.cache(seconds)
        # For each depth, the chance that a draft token is accepted if those before it are.
        self._rates = [_PRIOR_RATE] * most

    def choose(self, requests: int, most: int) -> int:
        """Returns a length of at most `most`, for a rank with this many requests. It is called once a step."""
        best_length = 0
        best_speed = _MIN_SPEEDUP / self._seconds(requests, 0)
        chance_of_all = 1.0
        expected_tokens = 1.0
        for length, rate in enumerate(self._rates[:most], 1):
            chance_of_all *= rate
            expected_tokens += chance_of_all
            speed = expected_tokens / self._seconds(requests, length)
            if speed > best_speed:
                best_length = length
                best_speed = speed
        for untried in range(best_length, len(self._rates)):
            self._rates[untried] += (_PRIOR_RATE - self._rates[untried]) / _RETRY_STEPS
        return best_length

    def record(self, depth: int, accepted: bool) -> None:
        """Takes the fate of a draft token whose predecessors were accepted. The first has depth 1."""
        self._rates[depth - 1] += (accepted - self._rates[depth - 1]) / _AVERAGED_DRAFTS
