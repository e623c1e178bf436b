"""The `AdmissionOrder` of `--admission routing`, which tries to keep the devices' expert loads level."""

import weakref
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float, Int

from dsv4jax.engine.scheduler.state import RequestState
from dsv4jax.parallel.placement import Placement

MAX_OVERTAKES = 32  # then a request is next, whatever its routing
_CANDIDATES = 16
_SAMPLE_TOKENS = 256

# Maps a request's tokens to the load that it will put on each layer and device.
type LoadEstimator = Callable[[Sequence[int]], np.ndarray]


def hash_load_estimator(table: Int[np.ndarray, "hash_layers vocabulary k"], placement: Placement) -> LoadEstimator:
    """Returns an estimator for the hash layers, the only ones whose routing is known before a request runs.

    It takes a request's output to resemble the end of its prompt.

    Args:
        table: The experts of each token in each hash layer.
        placement: Which device holds which experts.
    """
    hash_placement = Placement(placement.experts[: len(table)])
    num_experts = placement.copies.shape[1]

    def estimate_load(tokens: Sequence[int]) -> Float[np.ndarray, "hash_layers devices"]:
        recent = np.asarray(tokens[-_SAMPLE_TOKENS:])
        counts = np.stack([np.bincount(ids.ravel(), minlength=num_experts) for ids in table[:, recent]])
        return hash_placement.spread(counts / len(recent)).sum(2)

    return estimate_load


class RoutingAwareOrder:
    """Of the oldest few waiting requests, picks the one that best evens out the load of those that are running.

    Attributes:
        estimate_load: The estimator, which the engine replaces when experts move.
    """

    def __init__(self, estimate_load: LoadEstimator):
        self.estimate_load = estimate_load
        self._running_load: np.ndarray | float = 0.0
        # A request keeps its first estimate, so that `on_release` takes away just what `on_admit` added.
        self._loads: weakref.WeakKeyDictionary[RequestState, np.ndarray] = weakref.WeakKeyDictionary()

    def pick(self, waiting: Sequence[RequestState]) -> int:
        if waiting[0].times_overtaken >= MAX_OVERTAKES:  # no other can have been overtaken more often
            return 0
        unevenness = [np.square(self._running_load + self._load(request)).sum() for request in waiting[:_CANDIDATES]]
        return int(np.argmin(unevenness))

    def on_admit(self, request: RequestState) -> None:
        self._running_load = self._running_load + self._load(request)

    def on_release(self, request: RequestState) -> None:
        self._running_load = self._running_load - self._load(request)

    def _load(self, request: RequestState) -> np.ndarray:
        if request not in self._loads:
            self._loads[request] = self.estimate_load(request.tokens)
        return self._loads[request]
