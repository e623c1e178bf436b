"""What a deployment would hold and how fast it would run, with no device."""

import bisect
import dataclasses

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from dsv4jax.cache.units import PAGE_TOKENS
from dsv4jax.cost import CostModel, Step
from dsv4jax.engine.pages import pages_for
from dsv4jax.engine.sizing import GPU_CHUNK, MEMORY_SHARE, plan_limits
from dsv4jax.model.parts import Setup
from dsv4jax.parallel.exchange import Exchange
from dsv4jax.parallel.mesh import EXPERT, check_divides
from pallas_kernels.backend import Backend

_MOST_SLOTS = GPU_CHUNK  # a step takes no more tokens on a device


@dataclasses.dataclass(frozen=True)
class Forecast:
    batch: int
    step_s: float
    exchange_s: float  # of the step, with the wait for the slowest device
    floor_s: float
    prompt_token_s: float  # of the whole mesh's time


def largest_batch(costs: CostModel, context: int, quantize_cache: bool = True) -> int:
    """Requests of `context` tokens that the mesh holds at once, by the engine's own sizing. 0 if not even one."""
    config, devices = costs.config, costs.devices
    check_divides(config, devices)
    if context > config.max_position_embeddings:
        raise ValueError(f"the context {context} exceeds the model's {config.max_position_embeddings} positions")
    mesh, exchange = AbstractMesh((devices,), (EXPERT,)), Exchange(devices, config.n_routed_experts // devices)
    backend = Backend("triton" if quantize_cache else "xla")
    setup = Setup(config, mesh, exchange, jnp.dtype(jnp.bfloat16), quantize_cache, backend)  # type: ignore[arg-type]
    free = int(MEMORY_SHARE * costs.hardware.memory_bytes - costs.weight_bytes())

    def overflows(slots: int) -> bool:
        try:
            plan_limits(setup, slots * devices, context, None, slots * pages_for(context) * PAGE_TOKENS, 0, free)
        except ValueError:
            return True
        return False

    return devices * bisect.bisect_left(range(1, _MOST_SLOTS + 1), True, key=overflows) if free > 0 else 0


def forecast(costs: CostModel, batch: int, context: int, prompt_tokens: int) -> Forecast:
    def seconds(step: Step, tokens: float) -> tuple[float, float]:
        parts, waiting = costs.seconds(step), costs.straggling(tokens)
        return sum(parts.values()) + waiting, parts["exchange"] + waiting

    requests, chunk = -(-batch // costs.devices), min(prompt_tokens, GPU_CHUNK)
    decode = costs.step(requests, context, touched=costs.touched(batch / costs.devices))
    prefill_s, _ = seconds(costs.step(GPU_CHUNK / chunk, (prompt_tokens - chunk) // 2, chunk), GPU_CHUNK)
    step_s, exchange_s = seconds(decode, batch / costs.devices)
    return Forecast(batch, step_s, exchange_s, costs.floor(*decode.values()), prefill_s / GPU_CHUNK / costs.devices)
