"""Chooses how many tokens to draft, from the load and from how many drafts have been accepted."""

import functools
from collections.abc import Callable

_HOPE = 0.7  # the acceptance assumed at first
_MEMORY = 200  # guesses, at each depth
_PATIENCE = 2000  # steps in which a depth that goes untried drifts back to `_HOPE`, so that it gets another chance
_MARGIN = 1.03  # the least predicted gain worth drafting for


class DraftLength:
    """`seconds(requests, drafts)` predicts a step in which each of a device's requests checks that many drafts."""

    def __init__(self, most: int, seconds: Callable[[int, int], float]):
        self._seconds = functools.cache(seconds)
        self._rates = [_HOPE] * most  # the chance that a guess is right, if those before it are

    def choose(self, requests: int, most: int) -> int:
        """Called once a step."""
        best, best_speed, chance, tokens = 0, _MARGIN / self._seconds(requests, 0), 1.0, 1.0
        for drafts, rate in enumerate(self._rates[:most], 1):
            chance *= rate
            tokens += chance
            if (speed := tokens / self._seconds(requests, drafts)) > best_speed:
                best, best_speed = drafts, speed
        for depth in range(best, len(self._rates)):
            self._rates[depth] += (_HOPE - self._rates[depth]) / _PATIENCE
        return best

    def record(self, depth: int, accepted: bool) -> None:
        """Takes a guess whose predecessors were accepted. The first has depth 1."""
        self._rates[depth - 1] += (accepted - self._rates[depth - 1]) / _MEMORY
