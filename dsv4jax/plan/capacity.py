"""What a deployment would hold and how fast it would run, with no device."""

import bisect
import dataclasses

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.cost import CostModel, Step
from dsv4jax.engine.contract import pages_for
from dsv4jax.engine.runner.sizing import GPU_CHUNK, MEMORY_SHARE, plan_limits
from dsv4jax.model.parts import ModelContext
from dsv4jax.parallel.mesh import DEVICES, check_divides, tensor_sizes
from dsv4jax.parallel.topology import Topology
from pallas_kernels.backend import Backend

_MOST_SLOTS = GPU_CHUNK  # a step takes no more tokens on a device


@dataclasses.dataclass(frozen=True)
class Forecast:
    batch: int
    step_s: float
    exchange_s: float  # of the step, with the wait for the slowest device
    floor_s: float
    prompt_token_s: float  # of the whole mesh's time


def _holds(costs: CostModel, context: int, slots: int) -> bool:
    """Whether each group has room for this many requests, by the engine's own sizing."""
    config, mesh = costs.config, AbstractMesh((costs.groups, costs.tensor), DEVICES)
    topology = Topology(costs.devices, config.n_routed_experts // costs.devices, costs.tensor)
    setup = ModelContext(config, mesh, topology, jnp.dtype(jnp.bfloat16), True, Backend("triton"))  # type: ignore[arg-type]
    free = max(int(MEMORY_SHARE * costs.hardware.memory_bytes - costs.weight_bytes()), 1)
    try:
        plan_limits(setup, slots * costs.groups, context, None, slots * pages_for(context) * PAGE_TOKENS, 0, free)
    except ValueError:
        return False
    return True


def largest_batch(costs: CostModel, context: int) -> int:
    """Requests of `context` tokens that the mesh holds at once. 0 if not even one."""
    check_divides(costs.config, costs.groups, costs.tensor)
    if context > (most := costs.config.max_position_embeddings):
        raise ValueError(f"the context {context} exceeds the model's {most} positions")
    slots = bisect.bisect_left(range(1, _MOST_SLOTS + 1), True, key=lambda n: not _holds(costs, context, n))
    return costs.groups * slots


def forecast(costs: CostModel, batch: int, context: int, prompt_tokens: int) -> Forecast:
    def seconds(step: Step, tokens: float) -> tuple[float, float]:
        parts, waiting = costs.seconds(step), costs.straggling(tokens)
        return sum(parts.values()) + waiting, parts["exchange"] + waiting

    requests, chunk = -(-batch // costs.groups), min(prompt_tokens, GPU_CHUNK)
    decode = costs.step(requests, context, touched=costs.touched(batch / costs.groups))
    prefill_s, _ = seconds(costs.step(GPU_CHUNK / chunk, (prompt_tokens - chunk) // 2, chunk), GPU_CHUNK)
    step_s, exchange_s = seconds(decode, batch / costs.groups)
    return Forecast(batch, step_s, exchange_s, costs.floor(*decode.values()), prefill_s / GPU_CHUNK / costs.groups)


def recommend(costs: CostModel, batch: int, context: int) -> str | None:
    """The layout of the same devices with the quickest decode step, among those that hold the batch."""
    sizes = (tensor for tensor in tensor_sizes(costs.config) if costs.devices % tensor == 0)
    layouts = [dataclasses.replace(costs, tensor=tensor) for tensor in sizes]
    layouts.sort(key=lambda layout: forecast(layout, batch, context, context).step_s)
    return next((f"{c.groups}x{c.tensor}" for c in layouts if _holds(c, context, -(-batch // c.groups))), None)
