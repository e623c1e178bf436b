"""Totals of the counts that the devices keep of their tokens' routing."""

import threading

import jax
import numpy as np
from jaxtyping import Int64

_STEPS_BETWEEN_READS = 4096  # too few for a 32-bit count to go all the way round


class ExpertCounters:
    """Each step leaves a copy of its running counts on the devices. It is fetched only when someone asks."""

    def __init__(self, shape: tuple[int, ...], devices: int):
        self._lock = threading.Lock()
        self._latest: jax.Array | None = None
        self._seen = np.zeros(shape, np.uint32).reshape(devices, -1, shape[1])
        self._totals = np.zeros(self._seen.shape[1:], np.int64)
        self._steps = 0

    def note(self, counts: jax.Array) -> None:
        """Takes those of a step that has ended, so that reading them never waits for a device."""
        self._latest, self._steps = counts, self._steps + 1
        if self._steps % _STEPS_BETWEEN_READS == 0:
            self.read()

    def read(self) -> Int64[np.ndarray, "layers experts+devices"]:
        """The choices of each expert, and then the rows that each device has computed."""
        with self._lock:
            if self._latest is not None:
                counts = np.array(self._latest).reshape(self._seen.shape)
                self._totals += (counts - self._seen).sum(0, dtype=np.int64)
                self._seen = counts
            return self._totals.copy()
