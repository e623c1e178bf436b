"""Metrics under vLLM's names and labels, for the dashboards, autoscalers and gateways that read those."""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.engine.request import Stats

# These include vLLM's bounds, so that a query for one `le` still matches, and add shorter ones.
_PER_TOKEN_S = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
_FIRST_TOKEN_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_REQUEST_S = (
    0.01,
    0.03,
    0.1,
    0.3,
    0.5,
    0.8,
    1,
    1.5,
    2,
    2.5,
    5,
    10,
    15,
    20,
    30,
    40,
    50,
    60,
    120,
    240,
    480,
    960,
    1920,
    7680,
)
_TOKENS = tuple(step * 10**power for power in range(7) for step in (1, 2, 5))
_CHOICES = (1, 2, 5, 10, 20)
_LABELS = ("model_name", "engine")


@dataclasses.dataclass(frozen=True)
class FinishedSequence:
    """The counts and times of one choice that has ended."""

    finish_reason: str
    prompt_tokens: int
    output_tokens: int
    max_tokens: int | None
    total_s: float  # since the request arrived
    queue_s: float  # from submission to admission
    prefill_s: float  # from admission to the first token
    decode_s: float  # from the first token to the last
    per_token_s: float | None  # None if all its tokens came at once


class _Histogram:
    """A histogram that only the event loop touches. The library's takes locks, which is too slow for every token."""

    def __init__(self, meaning: str, bounds: Sequence[float]) -> None:
        self._meaning = meaning
        self._bounds = [float(bound) for bound in bounds]
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def family(self, name: str, label_values: Sequence[str]) -> Metric:
        family = HistogramMetricFamily(name, self._meaning, labels=_LABELS)
        bounds = [*map(str, self._bounds), "+Inf"]
        buckets = list(zip(bounds, itertools.accumulate(self._counts), strict=True))
        family.add_metric(label_values, buckets, self._sum)
        return family


class VllmMetrics(Collector):
    """Reports nothing until `watch` has named the model. As in vLLM, each choice counts as one request."""

    def __init__(self) -> None:
        self.first_token = _Histogram("From a request's arrival to the first token of each choice", _FIRST_TOKEN_S)
        self.inter_token = _Histogram("Time for each token after the first; a step's tokens share it", _PER_TOKEN_S)
        self._per_token = _Histogram("Mean time between the tokens of each choice", _PER_TOKEN_S)
        self._total = _Histogram("From a request's arrival to the end of each choice", _REQUEST_S)
        self._queue = _Histogram("From submission to the first admission", _REQUEST_S)
        self._prefill = _Histogram("From the first admission to the first token", _REQUEST_S)
        self._decode = _Histogram("From the first token to the last", _REQUEST_S)
        self._inference = _Histogram("From the first admission to the last token", _REQUEST_S)
        self._prompt_tokens = _Histogram("Length of each choice's prompt", _TOKENS)
        self._output_tokens = _Histogram("Length of each choice's output", _TOKENS)
        self._longest_output = _Histogram("Length of each request's longest output", _TOKENS)
        self._max_tokens = _Histogram("The max_tokens of each choice that has one", _TOKENS)
        self._choices = _Histogram("Choices in each request", _CHOICES)
        self._finish_reasons = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self._stats: Callable[[], Stats] | None = None
        self._label_values = ("", "0")

    def watch(self, stats: Callable[[], Stats], model_name: str) -> None:
        self._label_values = (model_name, "0")
        self._stats = stats

    def count_unfinished(self, reason: str) -> None:
        """Counts a choice that was aborted or failed. Its times would only distort the histograms."""
        self._finish_reasons[reason] += 1

    def observe_sequence(self, sequence: FinishedSequence) -> None:
        self._finish_reasons[sequence.finish_reason] += 1
        self._total.observe(sequence.total_s)
        self._queue.observe(sequence.queue_s)
        self._prefill.observe(sequence.prefill_s)
        self._decode.observe(sequence.decode_s)
        self._inference.observe(sequence.prefill_s + sequence.decode_s)
        self._prompt_tokens.observe(sequence.prompt_tokens)
        self._output_tokens.observe(sequence.output_tokens)
        if sequence.per_token_s is not None:
            self._per_token.observe(sequence.per_token_s)
        if sequence.max_tokens is not None:
            self._max_tokens.observe(sequence.max_tokens)

    def observe_request(self, choices: int, longest_output: int) -> None:
        self._choices.observe(choices)
        self._longest_output.observe(longest_output)

    def collect(self) -> Iterator[Metric]:
        if self._stats is None:
            return
        yield from self._engine_families(self._stats())
        histograms = {
            "time_to_first_token_seconds": self.first_token,
            "inter_token_latency_seconds": self.inter_token,
            "time_per_output_token_seconds": self.inter_token,  # its older name, which dashboards still read
            "request_time_per_output_token_seconds": self._per_token,
            "e2e_request_latency_seconds": self._total,
            "request_queue_time_seconds": self._queue,
            "request_prefill_time_seconds": self._prefill,
            "request_decode_time_seconds": self._decode,
            "request_inference_time_seconds": self._inference,
            "request_prompt_tokens": self._prompt_tokens,
            "request_generation_tokens": self._output_tokens,
            "request_max_num_generation_tokens": self._longest_output,
            "request_params_max_tokens": self._max_tokens,
            "request_params_n": self._choices,
        }
        for name, histogram in histograms.items():
            yield histogram.family(f"vllm:{name}", self._label_values)
        ended = CounterMetricFamily("vllm:request_success", "Choices that ended", labels=[*_LABELS, "finished_reason"])
        for reason, count in self._finish_reasons.items():
            ended.add_metric([*self._label_values, reason], count)
        yield ended

    def _engine_families(self, stats: Stats) -> Iterator[Metric]:
        usage = stats.pages_held / stats.pages
        gauges = (
            ("num_requests_running", stats.running, "Sequences that hold a slot"),
            ("num_requests_waiting", stats.waiting, "Sequences in the queue"),
            ("kv_cache_usage_perc", usage, "Share of the KV cache that running sequences hold, from 0 to 1"),
            ("gpu_cache_usage_perc", usage, "The older name of kv_cache_usage_perc"),
        )
        counters = (
            ("prompt_tokens", stats.prompt_tokens_total, "Prompt tokens admitted"),
            ("generation_tokens", stats.generated_tokens_total, "Tokens generated"),
            ("prefix_cache_queries", stats.prompt_tokens_total, "Prompt tokens that the prefix cache could have held"),
            ("prefix_cache_hits", stats.cached_tokens_total, "Prompt tokens served from the prefix cache"),
            ("num_preemptions", stats.preemptions_total, "Sequences sent back to the queue for want of pages"),
            ("spec_decode_num_draft_tokens", stats.draft_tokens_total, "Draft tokens verified"),
            ("spec_decode_num_accepted_tokens", stats.accepted_tokens_total, "Draft tokens accepted"),
        )
        for kind, rows in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, value, meaning in rows:
                family = kind(f"vllm:{name}", meaning, labels=_LABELS)
                family.add_metric(self._label_values, value)
                yield family
        labels = {"block_size": str(PAGE_TOKENS), "num_gpu_blocks": str(stats.pages), "engine": "0"}
        cache = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's pages, as labels", labels=list(labels))
        cache.add_metric(list(labels.values()), 1)
        yield cache
