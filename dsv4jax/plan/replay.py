"""Replays traffic through the engine's own scheduler, with a clock in place of the devices.

The loop is closed: each client sends its next request when its last one ends. As in the engine, a step is planned
before the one before it is read. Nothing is drafted, and no two prompts share a prefix.
"""

import bisect
import dataclasses
import functools
import random
from array import array
from collections.abc import Callable, Container
from typing import NamedTuple

from dsv4jax.cost import Load
from dsv4jax.engine.buckets import choose_bucket, plain_buckets
from dsv4jax.engine.contract import Limits
from dsv4jax.engine.request import SamplingParams
from dsv4jax.engine.scheduler import Scheduler
from dsv4jax.engine.scheduler.batch import Step
from dsv4jax.engine.scheduler.state import RequestState
from dsv4jax.engine.scheduler.step_size import PrefillDelay

_CONTEXT_ROUNDING = 128  # so that few different steps have to be priced


class Traffic(NamedTuple):
    """The clients of a replay. Each length is drawn evenly from its two bounds, which are included."""

    clients: int
    prompt_tokens: tuple[int, int]
    output_tokens: tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Replayed:
    """The means over a stretch of steady traffic."""

    first_token_s: float  # from a request's arrival to its first token
    token_s: float  # between its later tokens, or 0 if it has none
    longest_token_s: float  # the longest step that a decoding request waited for
    real_share: float  # of the tokens in steps with prefill, over all ranks; the rest is padding
    # These two divide the whole mesh's time. A step's decodes are charged what they would take alone.
    output_token_cost_s: float
    prompt_cost_s: float


def replay(
    limits: Limits,
    traffic: Traffic,
    step_seconds: Callable[[Load], float],
    *,
    requests: int,
    prefill_delay: PrefillDelay | None = None,
) -> Replayed:
    """Runs the traffic until it is steady, and returns its times. The result depends only on the arguments.

    Args:
        limits: The engine's sizes, as `plan_limits` gives them for a GPU.
        traffic: The clients.
        step_seconds: The time of a step.
        requests: How many requests the means are taken over. At least as many run before them.
        prefill_delay: The scheduler's bound on steps with prefill.
    """
    longest = traffic.prompt_tokens[1] + traffic.output_tokens[1]
    if longest > limits.max_context:
        raise ValueError(f"a request may have {longest} tokens, and max_context is {limits.max_context}")
    node = _Node(limits, traffic, functools.cache(step_seconds), prefill_delay)
    node.run(requests)
    while True:  # A node that is too slow for its clients takes a while to build up its queue.
        backlog = len(node.awaiting_first_token)
        totals = node.run(requests)
        if len(node.awaiting_first_token) <= backlog:
            break

    # By Little's law, a mean wait is all the time spent waiting, over the number of waits that have ended.
    return Replayed(
        first_token_s=totals.first_token_wait_s / totals.first_tokens,
        token_s=totals.token_wait_s / max(totals.later_tokens, 1),
        longest_token_s=totals.longest_token_s,
        real_share=totals.real_tokens / totals.padded_tokens if totals.padded_tokens else 1,
        output_token_cost_s=totals.decode_s / max(totals.later_tokens, 1),
        prompt_cost_s=totals.prefill_s / totals.first_tokens,
    )


class Planned(NamedTuple):
    """A step that has been launched and not yet read."""

    load: Load
    sampling: list[RequestState]  # the requests that get a token from it
    decodes: int  # how many of those have had one before


@dataclasses.dataclass
class Totals:
    """Sums over the steps of one stretch."""

    first_tokens: int = 0
    later_tokens: int = 0
    first_token_wait_s: float = 0
    token_wait_s: float = 0
    longest_token_s: float = 0
    decode_s: float = 0
    prefill_s: float = 0
    real_tokens: float = 0
    padded_tokens: int = 0

    def add_cost(
        self, step: Planned, limits: Limits, step_seconds: Callable[[Load], float], *, repeats: int = 1
    ) -> None:
        """Divides a step's time between its decodes, which are charged what they would take alone, and its prefill."""
        load = step.load
        seconds = step_seconds(load)
        if not load.prefill_tokens:
            self.decode_s += repeats * seconds
            return
        decode_s = min(step_seconds(_decodes_alone(step, limits)), seconds) if step.decodes else 0
        self.decode_s += decode_s
        self.prefill_s += seconds - decode_s
        self.real_tokens += load.mean_tokens
        self.padded_tokens += load.bucket


def describe(
    step: Step, limits: Limits, *, awaiting_first_token: Container[RequestState], decode_context: int
) -> Planned:
    """Finds the busiest rank's load. The most decodes and the longest prefill count as if one rank had both."""
    decodes = [0] * limits.dp_size
    prefill_tokens = [0] * limits.dp_size
    start_sums = [0] * limits.dp_size
    sampling = []
    for request, span in zip(step.requests, step.spans, strict=True):
        if span.tokens and (request in awaiting_first_token or span.length > 1):
            prefill_tokens[span.dp_rank] += span.length
            start_sums[span.dp_rank] += span.length * span.start
        else:
            decodes[span.dp_rank] += 1
        if span.sample:
            sampling.append(request)

    bucket = choose_bucket(limits, _buckets(limits), step.spans)
    tokens, start_sum = max(zip(prefill_tokens, start_sums, strict=True))
    load = Load(
        bucket=bucket.tokens,
        sample_rows=min(bucket.tokens, limits.rows),
        mean_tokens=(sum(decodes) + sum(prefill_tokens)) / limits.dp_size,
        decodes=max(decodes),
        decode_context=decode_context,
        prefill_tokens=tokens,
        prefill_context=start_sum // max(tokens, 1) // _CONTEXT_ROUNDING * _CONTEXT_ROUNDING,
        context_parallel=bucket.context_parallel,
        skipping=bucket.skipping,
    )
    return Planned(load, sampling, decodes=sum(decodes))


def _decodes_alone(step: Planned, limits: Limits) -> Load:
    """Returns the load that the step would have without its prefill."""
    buckets = _buckets(limits)
    bucket = buckets[bisect.bisect_left(buckets, step.load.decodes)]
    return Load(
        bucket=bucket,
        sample_rows=min(bucket, limits.rows),
        mean_tokens=step.decodes / limits.dp_size,
        decodes=step.load.decodes,
        decode_context=step.load.decode_context,
    )


@functools.cache
def _buckets(limits: Limits) -> list[int]:
    return plain_buckets(limits, on_gpu=True)


class _Node:
    """The scheduler and its clients."""

    def __init__(
        self, limits: Limits, traffic: Traffic, step_seconds: Callable[[Load], float], delay: PrefillDelay | None
    ):
        self.awaiting_first_token: set[RequestState] = set()
        self._limits = limits
        self._traffic = traffic
        self._step_seconds = step_seconds
        self._scheduler = Scheduler(limits, prefix_cache=False, prefill_delay=delay)
        self._rng = random.Random(0)
        self._params = SamplingParams()
        self._unread: Planned | None = None
        # Every decode is priced at the context that a request has halfway through its output.
        self._decode_context = sum(traffic.prompt_tokens) // 2 + sum(traffic.output_tokens) // 4

        # The clients begin at evenly spread points of a reply, so the replay need not wait for them to drift apart.
        for client in range(traffic.clients):
            share_left = (client + self._rng.random()) / traffic.clients
            self._add(prompt_tokens=1, output_tokens=1 + int(share_left * self._rng.randint(*traffic.output_tokens)))

    def run(self, requests: int) -> Totals:
        """Steps until this many more requests have had their first token."""
        totals = Totals()
        while totals.first_tokens < requests:
            previous = self._unread
            step = self._scheduler.plan()
            self._unread = self._describe(step) if step.spans else None
            if previous is not None:
                self._charge(previous, totals, repeats=1 + self._skip_ahead(previous))
                self._read(previous, totals)
        return totals

    def _add(self, *, prompt_tokens: int, output_tokens: int) -> RequestState:
        request = RequestState(
            tokens=array("i", [0]) * prompt_tokens,
            prompt_length=prompt_tokens,
            max_length=prompt_tokens + output_tokens,
            params=self._params,
            seed=0,
        )
        self._scheduler.add(request)
        return request

    def _describe(self, step: Step) -> Planned:
        return describe(
            step, self._limits, awaiting_first_token=self.awaiting_first_token, decode_context=self._decode_context
        )

    def _skip_ahead(self, step: Planned) -> int:
        """If every client is decoding, skips the like steps before the next reply ends, and returns their number."""
        if self._unread is None or not step.decodes == self._unread.decodes == self._traffic.clients:
            return 0
        tokens_left = min(request.max_length - len(request.tokens) for request in step.sampling)
        skipped = max(tokens_left - 3, 0)  # two steps are in flight, and the scheduler has to see the last
        for request in step.sampling:
            request.max_length -= skipped
        return skipped

    def _charge(self, step: Planned, totals: Totals, *, repeats: int) -> None:
        seconds = self._step_seconds(step.load)
        awaiting = len(self.awaiting_first_token)
        totals.first_token_wait_s += repeats * seconds * awaiting
        totals.token_wait_s += repeats * seconds * (self._traffic.clients - awaiting)
        totals.later_tokens += repeats * step.decodes
        if step.decodes:
            totals.longest_token_s = max(totals.longest_token_s, seconds)
        totals.add_cost(step, self._limits, self._step_seconds, repeats=repeats)

    def _read(self, step: Planned, totals: Totals) -> None:
        """Hands out the step's tokens, and sends a new request for each that ends."""
        for request in step.sampling:
            self._scheduler.record_token(request, 0)
            if request in self.awaiting_first_token:
                self.awaiting_first_token.remove(request)
                totals.first_tokens += 1
            if len(request.tokens) == request.max_length:
                self._scheduler.remove(request)
                successor = self._add(
                    prompt_tokens=self._rng.randint(*self._traffic.prompt_tokens),
                    output_tokens=self._rng.randint(*self._traffic.output_tokens),
                )
                self.awaiting_first_token.add(successor)
