"""Measures a deployment's decode step at several batch sizes."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from dsv4jax import cost
from dsv4jax.config import SPARSE_RATIO, Config
from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.diagnose import trace
from dsv4jax.diagnose.workload import HEADROOM, Workload, fill_cache
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.parallel.placement import Placement
from pallas_kernels import attention
from pallas_kernels.backend import Backend
from pallas_kernels.gemm import Format

VERSION = 1
_TRACED_STEPS = 4


@dataclasses.dataclass(frozen=True)
class Point:
    batch: int  # requests on all devices
    step_ms: float
    parts_ms: dict[str, float]  # they add up to the step
    experts_touched: float
    attention: dict[str, float] | None  # from `attention_fit`


@dataclasses.dataclass(frozen=True)
class Profile:
    model: str
    config: dict[str, Any]  # as in config.json
    weight_format: Format
    device_kind: str
    backend: str
    devices: int
    one_rank: bool  # only one of the devices ran, with no exchange
    context: int
    cache_tokens: int  # over all devices
    points: list[Point]
    placement: list[Any]  # as `Placement.experts`
    counts: list[list[int]]  # by layer and expert
    counts_from_traffic: bool  # or else from the synthetic requests
    tensor: int = 1
    version: int = VERSION

    @classmethod
    def from_json(cls, raw: Any) -> Self:
        try:
            if raw["version"] != VERSION:
                raise ValueError(f"the profile has version {raw['version']!r}, and this dsv4jax reads {VERSION}")
            return cls(**raw | {"points": [Point(**point) for point in raw["points"]]})
        except (KeyError, TypeError) as error:
            raise ValueError(f"not a profile: {error!r}") from None

    def cost_model(self) -> cost.CostModel | None:
        """None on a device whose limits are not known."""
        if (hardware := cost.find_hardware(self.device_kind)) is None:
            return None
        return cost.CostModel(
            Config.from_json(self.config), hardware, self.devices, self.weight_format, not self.one_rank, self.tensor
        )


def attention_fit(
    config: Config, backend: Backend, tokens: int, context: int, tensor: int = 1
) -> dict[str, float] | None:
    """How attention's config fills the GPU in a layer with an indexer, and its modelled time over the best one's."""
    if backend.name == "xla":
        return None
    keys = min(context // SPARSE_RATIO, config.index_topk)
    shape = attention.Shape(tokens, config.num_attention_heads // tensor, config.head_dim, config.sliding_window, keys)
    chosen, fit, over_best = attention.describe(shape, backend, config.qk_rope_head_dim)
    occupancy = {name: getattr(fit, name) for name in ("blocks_per_sm", "warps_per_sm", "wave_fill")}
    return {"splits": chosen.splits, **occupancy, "over_best": over_best}


def measure_point(runner: DeviceRunner, requests: int, context: int) -> Point:
    setup, work = runner.executor.model.setup, Workload(runner, requests, context)
    step_ms, touched = 1e3 * work.seconds(), work.experts_touched()
    scopes = trace.scopes_of(runner.executor.text(("step", runner.bucket(requests))))
    busy = trace.by_part(trace.trace(lambda: work.run(_TRACED_STEPS)), scopes)
    # Tracing widens the gaps between kernels, so idle time is what the untraced step leaves over.
    parts = {part: busy[part] / 1e3 / _TRACED_STEPS for part in cost.PARTS}
    scale = min(step_ms / sum(parts.values()), 1)
    parts = {part: scale * ms for part, ms in parts.items()}
    parts["idle"] = max(step_ms - sum(parts.values()), 0)
    fit = attention_fit(setup.config, setup.backend, runner.bucket(requests), context, setup.topology.tp_size)
    return Point(requests * setup.topology.dp_size, step_ms, parts, touched, fit)


def measure(
    runner: DeviceRunner, name: str, batches: Sequence[int], context: int, traffic: Placement | None
) -> Profile:
    """Overwrites the runner's cache. The counts of `traffic`, if it has any, stand in for the synthetic requests'."""
    model, limits = runner.executor.model, runner.limits
    setup, devices = model.setup, model.setup.topology.dp_size
    requests = sorted({-(-batch // devices) for batch in batches})
    if len(requests) < 2 or not 1 <= requests[0] <= requests[-1] <= min(limits.slots, limits.chunk_size):
        most = devices * min(limits.slots, limits.chunk_size)
        raise ValueError(f"batches must be two or more sizes from {devices} to {most}, not {list(batches)}")
    if not 0 < context <= limits.max_context - HEADROOM:
        raise ValueError(f"the context must be from 1 to {limits.max_context - HEADROOM}, not {context}")
    runner.executor.compile_all({("step", runner.bucket(count)) for count in requests}, progress=True)
    fill_cache(runner)
    points = [measure_point(runner, count, context) for count in requests]
    counts: np.ndarray = runner.expert_counters.read()[:, : setup.config.n_routed_experts]
    if from_traffic := traffic is not None and traffic.counts is not None:
        counts = traffic.counts  # type: ignore[union-attr, assignment]
    return Profile(
        name,
        setup.config.to_json(),
        model.ffn.w13.stack.format,
        setup.mesh.devices.flat[0].device_kind,
        setup.backend.name,
        setup.topology.devices,
        setup.topology.devices > setup.mesh.size,
        context,
        devices * limits.pages * PAGE_TOKENS,
        points,
        model.ffn.placement.experts.tolist(),
        counts.tolist(),
        from_traffic,
        setup.topology.tp_size,
    )
