"""Predicts what a load needs of separate prefill and decode instances, and whether that is less than together.

The two arrangements are compared at one time per token. No prompt interrupts a decode instance, so it can run more
requests in that time.
"""

import bisect
import dataclasses
import math

from dsv4jax.config.units import PAGE_TOKENS, cdiv
from dsv4jax.cost import CostModel, Load
from dsv4jax.engine.buckets import token_buckets
from dsv4jax.engine.runner.sizing import GPU_CHUNK
from dsv4jax.plan.forecast import Scenario, forecast

_PROMPTS_PER_RANK = 2  # enough to keep a prefill instance busy
_MOST_INSTANCES = 1000


@dataclasses.dataclass(frozen=True)
class Disaggregated:
    """A deployment of both kinds of instance. Each cost is the time of a whole instance, for one request."""

    token_s: float  # the time per token of the mixed instance that it has to match
    decode_batch: int  # the requests that a decode instance runs at once within that time
    prefill_cost_s: float
    decode_cost_s: float
    together_cost_s: float  # on the mixed instance

    def instances(self, requests_per_s: float) -> tuple[int, int]:
        """Returns how many prefill instances and how many decode instances serve this rate."""
        return math.ceil(requests_per_s * self.prefill_cost_s), math.ceil(requests_per_s * self.decode_cost_s)

    def saves_at(self, requests_per_s: float) -> bool:
        """Tells whether those are fewer than the mixed instances that serve it."""
        return sum(self.instances(requests_per_s)) < math.ceil(requests_per_s * self.together_cost_s)

    def saves_from(self) -> float | None:
        """Returns the lowest rate at which separating saves an instance, or None if not even a large fleet gains."""
        just_too_much = ((count + 1e-6) / self.together_cost_s for count in range(1, _MOST_INSTANCES))
        return next(filter(self.saves_at, just_too_much), None)


def disaggregate(costs: CostModel, batch: int, scenario: Scenario, *, capacity: int) -> Disaggregated:
    """Sizes both kinds of instance for the time per token of a mixed one.

    Args:
        costs: The mesh, which is the same for every instance.
        batch: The requests that the mixed instance runs at once.
        scenario: The requests. They have at least two output tokens.
        capacity: The most requests that fit on the mesh, which is at least `batch`.
    """
    together = forecast(costs, batch, scenario)
    only_prompts = dataclasses.replace(scenario, output_tokens=1, max_prefill_delay_ms=None)
    prefill = forecast(costs, min(_PROMPTS_PER_RANK * costs.dp_size, capacity), only_prompts)
    assert together is not None and prefill is not None

    def is_too_slow(requests: int) -> bool:
        return _token_seconds(costs, requests, scenario) > together.mixed.token_s

    decode_batch = batch + bisect.bisect_left(range(batch + 1, capacity + 1), True, key=is_too_slow)
    return Disaggregated(
        token_s=together.mixed.token_s,
        decode_batch=decode_batch,
        prefill_cost_s=prefill.request_cost_s,
        decode_cost_s=scenario.output_tokens * _token_seconds(costs, decode_batch, scenario) / decode_batch,
        together_cost_s=together.request_cost_s,
    )


def _token_seconds(costs: CostModel, batch: int, scenario: Scenario) -> float:
    """Returns a decode instance's mean step. It prefills only the prompts that are too short to be moved."""
    decodes = cdiv(batch, costs.dp_size)
    arrivals = batch / scenario.output_tokens if scenario.prompt_tokens <= PAGE_TOKENS else 0  # of those, in each step

    def step_seconds(prompts: int) -> float:
        prefill_tokens = min(cdiv(prompts, costs.dp_size), decodes) * scenario.prompt_tokens
        load = Load(
            bucket=_bucket(decodes + prefill_tokens),
            sample_rows=_bucket(decodes),
            mean_tokens=(batch + prompts * scenario.prompt_tokens) / costs.dp_size,
            decodes=decodes,
            decode_context=scenario.prompt_tokens + scenario.output_tokens // 2,
            prefill_tokens=prefill_tokens,
        )
        return costs.mixed_seconds(load)

    fewer = math.floor(arrivals)
    return (fewer + 1 - arrivals) * step_seconds(fewer) + (arrivals - fewer) * step_seconds(fewer + 1)


def _bucket(tokens: int) -> int:
    return next((size for size in token_buckets(GPU_CHUNK, on_gpu=True) if size >= tokens), tokens)
