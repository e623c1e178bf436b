"""Predicts a deployment's times under mixed traffic, and finds the mesh that serves a request most cheaply."""

import dataclasses
import functools

from dsv4jax.config.units import cdiv
from dsv4jax.cost import CostModel
from dsv4jax.engine.scheduler.step_size import PrefillDelay
from dsv4jax.parallel.mesh import tensor_sizes
from dsv4jax.plan.capacity import limits_for, with_tables
from dsv4jax.plan.replay import Replayed, Traffic, replay

# A replay takes its means over this many requests, but over fewer if they are long, so that planning stays quick.
_REPLAYED_REQUESTS = 32
_REPLAYED_PROMPT_TOKENS = 2**19
_FEWEST_REPLAYED_REQUESTS = 2


@dataclasses.dataclass(frozen=True)
class Scenario:
    """The requests that a deployment serves, and the server's flags that bear on its speed."""

    prompt_tokens: int
    output_tokens: int
    context_parallel: bool | None = None
    max_prefill_delay_ms: float | None = None
    engram_tables: str = "auto"

    @property
    def context(self) -> int:
        """The tokens of one request, prompt and output together."""
        return self.prompt_tokens + self.output_tokens


@dataclasses.dataclass(frozen=True)
class Forecast:
    """The predicted times of a deployment with some number of clients."""

    mixed: Replayed  # with prompts arriving as replies end
    request_cost_s: float  # of the whole mesh's time, for one request
    step_s: float  # of a decode step with no prefill, at the full context
    exchange_s: float  # the part of that step in collectives, or waiting for the slowest device
    roofline_s: float  # the bound on that step


@functools.cache
def forecast(costs: CostModel, batch: int, scenario: Scenario) -> Forecast | None:
    """Predicts the times with `batch` requests at once on the whole mesh, or returns None if they do not fit."""
    limits = limits_for(costs, batch, scenario.context, context_parallel=scenario.context_parallel)
    if limits is None:
        return None
    delay = None
    if scenario.max_prefill_delay_ms is not None:
        delay = PrefillDelay(scenario.max_prefill_delay_ms / 1000, costs.prefill_seconds)
    traffic = Traffic(batch, prompt_tokens=(scenario.prompt_tokens,) * 2, output_tokens=(scenario.output_tokens,) * 2)
    requests = min(batch, _REPLAYED_REQUESTS, _REPLAYED_PROMPT_TOKENS // scenario.prompt_tokens)
    mixed = replay(
        limits, traffic, costs.mixed_seconds, requests=max(requests, _FEWEST_REPLAYED_REQUESTS), prefill_delay=delay
    )

    # The busiest DP rank sets the pace, but the experts see the tokens of all.
    mean_requests = batch / costs.dp_size
    decode = costs.step(cdiv(batch, costs.dp_size), scenario.context, touched=costs.touched(mean_requests))
    decode_s = costs.seconds(decode)
    waiting_s = costs.straggling(mean_requests)
    return Forecast(
        mixed=mixed,
        request_cost_s=mixed.prompt_cost_s + (scenario.output_tokens - 1) * mixed.output_token_cost_s,
        step_s=sum(decode_s.values()) + waiting_s,
        exchange_s=decode_s["exchange"] + waiting_s,
        roofline_s=costs.roofline(*decode.values()),
    )


def recommend(costs: CostModel, batch: int, scenario: Scenario) -> str | None:
    """Returns the mesh of the same devices on which a whole request costs least, or None if none holds the batch."""
    cost_by_mesh = {}
    for tp_size in tensor_sizes(costs.config):
        if costs.devices % tp_size == 0:
            layout = with_tables(dataclasses.replace(costs, tp_size=tp_size), scenario.engram_tables)
            if times := forecast(layout, batch, scenario):
                cost_by_mesh[f"{layout.dp_size}x{tp_size}"] = times.request_cost_s
    return min(cost_by_mesh, key=cost_by_mesh.__getitem__, default=None)
