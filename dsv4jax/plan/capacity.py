"""Works out how many requests a deployment would hold, by the engine's own sizing and with no device."""

import bisect
import dataclasses
import functools

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from dsv4jax.checkpoint.tables import SHARE_FOR_WEIGHTS
from dsv4jax.config.units import cdiv
from dsv4jax.cost import CostModel
from dsv4jax.engine.contract import Limits, pages_for
from dsv4jax.engine.runner.sizing import GPU_CHUNK, MEMORY_SHARE, plan_limits
from dsv4jax.model.context import ModelContext
from dsv4jax.parallel.mesh import DEVICES, check_divides
from dsv4jax.parallel.topology import Topology
from pallas_kernels.backend import Backend

_MAX_SLOTS = GPU_CHUNK  # a step takes no more tokens than this on a DP rank
_AMPLE_BYTES = 2**50


def planning_context(costs: CostModel) -> ModelContext:
    """Returns the context that the model would have on the mesh. It has no devices, so it serves only for sizing."""
    return ModelContext(
        config=costs.config,
        mesh=AbstractMesh((costs.dp_size, costs.tp_size), DEVICES),  # type: ignore[arg-type]
        topology=Topology(costs.devices, costs.config.n_routed_experts // costs.devices, costs.tp_size),
        dtype=jnp.dtype(jnp.bfloat16),
        quantize_cache=True,
        backend=Backend("triton"),
        dispatcher=costs.dispatcher,
    )


def with_tables(costs: CostModel, wanted: str) -> CostModel:
    """Returns the cost model with Engram's tables where `load(engram_tables=wanted)` would put them."""
    on_devices = dataclasses.replace(costs, engram_tables="devices")
    is_crowded = on_devices.weight_bytes() > SHARE_FOR_WEIGHTS * MEMORY_SHARE * costs.hardware.memory_bytes
    if wanted == "host" or (wanted == "auto" and is_crowded):
        return dataclasses.replace(costs, engram_tables="host")
    return on_devices


def largest_batch(costs: CostModel, context: int, *, context_parallel: bool | None = None) -> int:
    """Returns how many requests of `context` tokens the mesh can run at once, which is 0 if the model does not fit."""
    check_divides(costs.config, costs.dp_size, costs.tp_size)
    # What the engine refuses even with ample memory is an error, and not a matter of capacity.
    _plan(costs, _AMPLE_BYTES, batch=1, context=context, context_parallel=context_parallel)

    def is_too_many(slots: int) -> bool:
        batch = slots * costs.dp_size
        return not _holds(_limits(costs, batch, context, context_parallel), batch, context)

    # The index of the first count that does not fit is the last count that does.
    return costs.dp_size * bisect.bisect_left(range(1, _MAX_SLOTS + 1), True, key=is_too_many)


def default_limits(costs: CostModel, *, context_parallel: bool | None = None) -> Limits | None:
    """Returns the sizes of a server that is given none, or None if it would not start."""
    return _limits(costs, None, None, context_parallel)


def cached_requests(limits: Limits, context: int) -> int:
    """Returns how many requests of `context` tokens the KV cache holds, which is the figure that `diagnose` gives."""
    return limits.dp_size * limits.pages // pages_for(context)


def limits_for(costs: CostModel, batch: int, context: int, *, context_parallel: bool | None = None) -> Limits | None:
    """Returns the default sizes if they run the batch, or else sizes made for it, or None if it does not fit."""
    limits = default_limits(costs, context_parallel=context_parallel)
    if not _holds(limits, batch, context):
        limits = _limits(costs, batch, context, context_parallel)
    return limits if _holds(limits, batch, context) else None


def _holds(limits: Limits | None, batch: int, context: int) -> bool:
    if limits is None or context > limits.max_context:
        return False
    return cdiv(batch, limits.dp_size) <= min(limits.slots, limits.pages // pages_for(context), _MAX_SLOTS)


@functools.cache
def _limits(costs: CostModel, batch: int | None, context: int | None, context_parallel: bool | None) -> Limits | None:
    """Returns the engine's sizes for this `max_batch_size` and `max_context`, or None if the memory is too small."""
    free_bytes = int(MEMORY_SHARE * costs.hardware.memory_bytes - costs.weight_bytes())
    if free_bytes <= 0:
        return None
    try:
        return _plan(costs, free_bytes, batch=batch, context=context, context_parallel=context_parallel)
    except ValueError:
        return None


def _plan(
    costs: CostModel, free_bytes: int, *, batch: int | None, context: int | None, context_parallel: bool | None
) -> Limits:
    return plan_limits(
        planning_context(costs),
        max_batch_size=batch,
        max_context=context,
        chunk_size=None,
        cache_tokens=None,
        free_bytes=free_bytes,
        context_parallel=context_parallel,
        prefill_skipping=True,
    )
