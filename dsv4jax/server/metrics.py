"""Prometheus metrics, in a registry of their own."""

from collections.abc import Callable, Iterator

import numpy as np
import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from dsv4jax.engine.request import Stats

_SECONDS = tuple(step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6))


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        buckets = [round(bound, 4) for bound in _SECONDS]
        self.first_token = prometheus.Histogram(
            "dsv4jax_time_to_first_token_seconds",
            "From a request's arrival to the first token of each choice",
            buckets=buckets,
            registry=registry,
        )
        self.per_token = prometheus.Histogram(
            "dsv4jax_time_per_output_token_seconds",
            "Mean time between the tokens of each finished choice",
            buckets=buckets,
            registry=registry,
        )
        self.requests = prometheus.Counter(
            "dsv4jax_requests",
            "Requests by outcome: 499 if the client left, and the error's status if a stream ended with one",
            ["path", "status"],
            registry=registry,
        )
        self.compilations = prometheus.Counter(
            "dsv4jax_compilations_after_warm_up", "XLA compilations since the server became ready", registry=registry
        )

    def watch(self, stats: Callable[[], Stats]) -> None:
        self._registry.register(_EngineCollector(stats))

    def watch_devices(self, loads: Callable[[], np.ndarray]) -> None:
        self._registry.register(_DeviceCollector(loads))

    def render(self) -> bytes:
        return prometheus.generate_latest(self._registry)


class _DeviceCollector(Collector):
    def __init__(self, loads: Callable[[], np.ndarray]) -> None:
        self._loads = loads

    def collect(self) -> Iterator[Metric]:
        meaning = "Rows that each device's routed experts have computed"
        family = CounterMetricFamily("dsv4jax_expert_rows", meaning, labels=["layer", "device"])
        for (layer, device), rows in np.ndenumerate(self._loads()):
            family.add_metric([str(layer), str(device)], rows)
        yield family


class _EngineCollector(Collector):
    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats()
        for name, value, meaning in (
            ("requests_running", stats.running, "Sequences that hold a slot"),
            ("requests_waiting", stats.waiting, "Sequences in the queue"),
            ("cache_pages", stats.pages, "Pages in the cache, over all devices"),
            ("cache_pages_held", stats.pages_held, "Pages held by running sequences"),
            ("cache_pages_cached", stats.pages_cached, "Pages kept only for the prefix cache"),
            ("cache_usage_ratio", stats.pages_held / stats.pages, "Share of the pages held by running sequences"),
        ):
            yield GaugeMetricFamily(f"dsv4jax_{name}", meaning, value)
        for name, value, meaning in (
            ("steps", stats.steps_total, "Steps run"),
            ("prompt_tokens", stats.prompt_tokens_total, "Prompt tokens admitted"),
            ("prefix_cache_hit_tokens", stats.cached_tokens_total, "Prompt tokens served from the prefix cache"),
            ("generation_tokens", stats.generated_tokens_total, "Tokens generated"),
            ("preemptions", stats.preemptions_total, "Sequences sent back to the queue for want of pages"),
            ("draft_tokens", stats.draft_tokens_total, "Guesses of the drafter that were checked"),
            ("accepted_draft_tokens", stats.accepted_tokens_total, "Guesses of the drafter that were accepted"),
        ):
            yield CounterMetricFamily(f"dsv4jax_{name}", meaning, value)
