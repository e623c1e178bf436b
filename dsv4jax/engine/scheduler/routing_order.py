"""An order of admission that keeps the devices' expert loads level."""

from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from dsv4jax.engine.scheduler.sequence import Job
from dsv4jax.parallel.placement import Placement

MAX_OVERTAKES = 32  # then a request is next, whatever its routing
_CANDIDATES = 16
_SAMPLE_TOKENS = 256

type LoadEstimator = Callable[
    [Sequence[int]], np.ndarray
]  # from a request's tokens to the load on each layer and device


def hash_forecast(table: Int[np.ndarray, "hash_layers vocabulary k"], placement: Placement) -> LoadEstimator:
    """Only the hash layers' routing is known before a request runs. Its output is taken to resemble its prompt."""
    own, experts = Placement(placement.experts[: len(table)]), placement.copies.shape[1]

    def forecast(tokens: Sequence[int]) -> Float[np.ndarray, "hash_layers devices"]:
        recent = np.asarray(tokens[-_SAMPLE_TOKENS:])
        counts = np.stack([np.bincount(ids.ravel(), minlength=experts) for ids in table[:, recent]])
        return own.spread(counts / len(recent)).sum(2)

    return forecast


class RoutingAwareOrder:
    """Of the oldest few requests, picks the one that best evens out the load of those running."""

    def __init__(self, forecast: LoadEstimator):
        self.forecast = forecast
        self._running: np.ndarray | float = 0.0

    def pick(self, waiting: Sequence[Job]) -> int:
        if waiting[0].overtaken >= MAX_OVERTAKES:  # no other can have been overtaken more often
            return 0
        return int(np.argmin([np.square(self._running + self._load(job)).sum() for job in waiting[:_CANDIDATES]]))

    def enter(self, job: Job) -> None:
        self._running = self._running + self._load(job)

    def leave(self, job: Job) -> None:
        self._running = self._running - self._load(job)

    def _load(self, job: Job) -> np.ndarray:
        if job.load is None:
            job.load = self.forecast(job.tokens)
        return job.load
