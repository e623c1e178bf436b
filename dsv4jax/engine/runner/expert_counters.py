"""Totals of the counts that the devices keep of their tokens' routing."""

import threading

import jax
import numpy as np
from jaxtyping import Int64, UInt32

_STEPS_BETWEEN_READS = 4096  # too few for a 32-bit count to go all the way round


class ExpertCounters:
    """Each step leaves a copy of its running counts on the devices, which is fetched only when someone asks.

    Args:
        shape: The global shape of `State.expert_counts`.
        dp_size: The number of DP ranks, each of which counts its own tokens.
    """

    def __init__(self, shape: tuple[int, ...], dp_size: int):
        self._lock = threading.Lock()
        self._latest: jax.Array | None = None
        self._last_read = np.zeros(shape, np.uint32).reshape(dp_size, -1, shape[1])
        self._totals = np.zeros(self._last_read.shape[1:], np.int64)
        self._steps = 0

    def update(self, counts: UInt32[jax.Array, "ranks*layers experts+devices"]) -> None:
        """Takes the counts of a step that has ended, so that `read` never waits for a device."""
        self._latest = counts
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_READS == 0:
            self.read()

    def read(self) -> Int64[np.ndarray, "layers experts+devices"]:
        """Returns, for each layer, how often each expert was chosen, and then the rows that each device computed."""
        with self._lock:
            if self._latest is not None:
                counts = np.array(self._latest).reshape(self._last_read.shape)
                # The unsigned difference is right even if a count has wrapped round.
                self._totals += (counts - self._last_read).sum(0, dtype=np.int64)
                self._last_read = counts
            return self._totals.copy()
