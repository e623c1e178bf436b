"""Works out how many requests a deployment would hold and how fast it would run them, with no device."""

import bisect
import dataclasses

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from dsv4jax.config.units import PAGE_TOKENS, cdiv
from dsv4jax.cost import CostModel
from dsv4jax.engine.contract import pages_for
from dsv4jax.engine.runner.sizing import GPU_CHUNK, MEMORY_SHARE, plan_limits
from dsv4jax.model.context import ModelContext
from dsv4jax.parallel.mesh import DEVICES, check_divides, tensor_sizes
from dsv4jax.parallel.topology import Topology
from pallas_kernels.backend import Backend

_MAX_SLOTS = GPU_CHUNK  # a step takes no more tokens than this on a DP rank


@dataclasses.dataclass(frozen=True)
class Forecast:
    """The predicted times of a deployment at one batch size."""

    batch: int  # requests on the whole mesh
    step_s: float  # of a decode step
    exchange_s: float  # the part of that step in collectives, or waiting for the slowest device
    roofline_s: float  # the bound on that step
    prompt_token_s: float  # of the whole mesh's time, to prefill one token


def largest_batch(costs: CostModel, context: int) -> int:
    """Returns how many requests of `context` tokens the mesh holds at once, which is 0 if the model does not fit."""
    check_divides(costs.config, costs.dp_size, costs.tp_size)
    positions = costs.config.max_position_embeddings
    if context > positions:
        raise ValueError(f"the context {context} exceeds the model's {positions} positions")
    # The index of the first count that does not fit is the last count that does.
    slots = bisect.bisect_left(range(1, _MAX_SLOTS + 1), True, key=lambda count: not _fits(costs, context, count))
    return costs.dp_size * slots


def forecast(costs: CostModel, batch: int, context: int, prompt_tokens: int) -> Forecast:
    """Predicts the decode step, and the cost of prefill in full chunks.

    Args:
        costs: The model and the mesh.
        batch: How many requests run at once on the whole mesh.
        context: The tokens of one request, prompt and output together.
        prompt_tokens: The tokens of its prompt.
    """
    # The busiest DP rank sets the pace, but the experts see the tokens of all.
    mean_requests = batch / costs.dp_size
    decode = costs.step(cdiv(batch, costs.dp_size), context, touched=costs.touched(mean_requests))
    decode_s = costs.seconds(decode)
    waiting_s = costs.straggling(mean_requests)

    chunk = min(prompt_tokens, GPU_CHUNK)
    mean_context = (prompt_tokens - chunk) // 2
    prefill = costs.step(GPU_CHUNK / chunk, mean_context, chunk)
    prefill_s = sum(costs.seconds(prefill).values()) + costs.straggling(GPU_CHUNK)
    return Forecast(
        batch=batch,
        step_s=sum(decode_s.values()) + waiting_s,
        exchange_s=decode_s["exchange"] + waiting_s,
        roofline_s=costs.roofline(*decode.values()),
        prompt_token_s=prefill_s / (GPU_CHUNK * costs.dp_size),
    )


def recommend(costs: CostModel, batch: int, context: int) -> str | None:
    """Returns the mesh of the same devices with the quickest decode step that holds the batch, or None if none does."""
    layouts = [
        CostModel(costs.config, costs.hardware, costs.devices, weight_format=costs.weight_format, tp_size=tp_size)
        for tp_size in tensor_sizes(costs.config)
        if costs.devices % tp_size == 0
    ]
    layouts.sort(key=lambda layout: forecast(layout, batch, context, prompt_tokens=context).step_s)
    for layout in layouts:
        if _fits(layout, context, cdiv(batch, layout.dp_size)):
            return f"{layout.dp_size}x{layout.tp_size}"
    return None


def _fits(costs: CostModel, context: int, slots: int) -> bool:
    """Says whether each DP rank has room for `slots` requests of `context` tokens, by the engine's own sizing."""
    setup = ModelContext(
        config=costs.config,
        mesh=AbstractMesh((costs.dp_size, costs.tp_size), DEVICES),  # type: ignore[arg-type]
        topology=Topology(costs.devices, costs.config.n_routed_experts // costs.devices, costs.tp_size),
        dtype=jnp.dtype(jnp.bfloat16),
        quantize_cache=True,
        backend=Backend("triton"),
    )
    free_bytes = int(MEMORY_SHARE * costs.hardware.memory_bytes - costs.weight_bytes())
    if free_bytes <= 0:
        return False
    try:
        plan_limits(
            setup,
            max_batch_size=slots * costs.dp_size,
            max_context=context,
            chunk_size=None,
            cache_tokens=slots * pages_for(context) * PAGE_TOKENS,
            free_bytes=free_bytes,
        )
    except ValueError:
        return False
    return True
