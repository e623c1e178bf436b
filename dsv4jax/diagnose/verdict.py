"""Judges a profile: what limits the deployment, and what would help. An alias is a field's key in the saved JSON."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pydantic
from pydantic import Field

from dsv4jax import cost
from dsv4jax.config import Config
from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.diagnose.profile import PARTS, AttentionFit, Point, Profile
from dsv4jax.engine.contract import pages_for
from dsv4jax.parallel.balance import imbalance, plan_placement
from dsv4jax.parallel.placement import Placement

PART_NAMES = {
    "attention": "attention",
    "indexer": "the indexer",
    "experts": "the experts",
    "dense": "the dense projections",
    "exchange": "the exchange",
    "rest": "the small kernels",
    "idle": "idle time",
}
_MIN_LISTED_GAIN = 0.005
_MIN_FAULT_GAIN = 0.03  # a fault that costs less is not called the limit
_REACHABLE_SHARE = 0.9  # of the roofline's speed: the best that our large kernels do
_MIN_TUNING_GAIN = 0.1  # kernel tuning has hit its ceiling when all of it together would gain less


@dataclasses.dataclass(frozen=True)
class Part:
    """One part of the step, at the batch size that is judged."""

    ms: float
    fixed_ms: float  # this and the next describe the line through the two nearest batch sizes
    per_request_ms: float
    roofline_ms: Annotated[float | None, Field(alias="floor_ms")]  # None on a device whose rates are not known


@dataclasses.dataclass(frozen=True)
class Recommendation:
    """A change that is predicted to raise the throughput."""

    cause: str
    kind: Literal["algorithmic", "kernel-level"]
    gain: float  # as a share of today's tokens a second
    action: str
    is_fault: bool = False  # the deployment falls short of what it was set up to do


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a profile says about one batch size."""

    batch: int  # the one asked for, or as much of it as the KV cache holds
    step_ms: float
    parts: dict[str, Part]
    attention: AttentionFit | None
    token_imbalance: float  # the busiest device's tokens over the mean, in the average layer
    cache_requests: int  # how many requests of the profile's context the KV cache holds
    tokens_per_s_per_gpu: float
    price_per_million_tokens: float
    limit: str  # a fault's cause, or else the largest part
    kernels_at_ceiling: bool | None  # None on a device whose rates are not known
    recommendations: Annotated[list[Recommendation], Field(alias="levers")]  # the largest gain first

    def to_json(self) -> dict[str, Any]:
        """Returns the verdict as `--output` saves it."""
        return pydantic.TypeAdapter(type(self)).dump_python(self, mode="json", by_alias=True)


class _Imbalance(NamedTuple):
    """The busiest device over a perfect split, in the average layer."""

    decode_cost: float
    tokens: float


def judge(profile: Profile, wanted: int, gpu_price: float) -> Verdict:
    """Returns the verdict on a profile.

    Args:
        profile: The measurements.
        wanted: How many requests should run at once. It need not be one of the measured sizes.
        gpu_price: The price of one GPU for one hour.
    """
    capacity = profile.cache_tokens // (pages_for(profile.context) * PAGE_TOKENS)
    if not capacity:
        raise ValueError(f"a KV cache of {profile.cache_tokens} tokens holds no request of {profile.context}")
    batch = min(wanted, capacity)
    parts = _parts(profile, batch)
    step_ms = sum(part.ms for part in parts.values())
    fit = min(profile.points, key=lambda point: abs(math.log(point.batch / batch))).attention
    placed, planned = _imbalances(profile, batch)
    excess_ms = _time_over_roofline(parts)

    candidates = [
        _rebalancing(parts["experts"], step_ms, placed=placed, planned=planned),
        *_larger_batch(profile, wanted, capacity),
        *_default_split_count(parts["attention"], step_ms, fit),
        *_smaller_experts(parts["experts"], step_ms, profile),
        *_kernel_tuning(excess_ms, step_ms),
    ]
    recommendations = [candidate for candidate in candidates if candidate.gain >= _MIN_LISTED_GAIN]
    recommendations.sort(key=lambda recommendation: -recommendation.gain)
    faults = [found.cause for found in recommendations if found.is_fault and found.gain >= _MIN_FAULT_GAIN]
    tokens_per_s_per_gpu = 1e3 * batch / step_ms / profile.devices
    return Verdict(
        batch=batch,
        step_ms=step_ms,
        parts=parts,
        attention=fit,
        token_imbalance=placed.tokens,
        cache_requests=capacity,
        tokens_per_s_per_gpu=tokens_per_s_per_gpu,
        price_per_million_tokens=1e6 * gpu_price / 3600 / tokens_per_s_per_gpu,
        limit=faults[0] if faults else max(parts, key=lambda name: parts[name].ms),
        kernels_at_ceiling=_gain(sum(excess_ms.values()), step_ms) < _MIN_TUNING_GAIN if excess_ms else None,
        recommendations=recommendations,
    )


def _parts(profile: Profile, batch: int) -> dict[str, Part]:
    parts = {name: _interpolate(profile.points, name, batch) for name in PARTS}
    costs = profile.cost_model()
    if costs is None:
        return parts
    batches = [point.batch for point in profile.points]
    touched = float(np.interp(batch, batches, [point.experts_touched for point in profile.points]))
    work = costs.step(batch / costs.dp_size, profile.context, touched=touched) | {"idle": cost.Work()}
    return {name: dataclasses.replace(parts[name], roofline_ms=1e3 * costs.roofline(work[name])) for name in PARTS}


def _interpolate(points: list[Point], name: str, batch: int) -> Part:
    """Returns a part's time on the line through the nearest two points. Expert reads level off, so no one line fits."""
    smaller_points = sum(point.batch < batch for point in points)
    upper_index = min(max(smaller_points, 1), len(points) - 1)
    lower, upper = points[upper_index - 1 : upper_index + 1]
    per_request_ms = (upper.parts_ms[name] - lower.parts_ms[name]) / (upper.batch - lower.batch)
    fixed_ms = lower.parts_ms[name] - per_request_ms * lower.batch
    least_ms = min(lower.parts_ms[name], upper.parts_ms[name]) / 2  # noise must not extrapolate to nothing
    ms = max(fixed_ms + per_request_ms * batch, least_ms)
    return Part(ms=ms, fixed_ms=fixed_ms, per_request_ms=per_request_ms, roofline_ms=None)


def _imbalances(profile: Profile, batch: int) -> tuple[_Imbalance, _Imbalance]:
    """Returns the imbalance of the profile's placement, and that of the placement which a plan would give."""
    current = Placement(np.array(profile.placement))
    counts = np.array(profile.counts)
    top_k = Config.from_json(profile.config).num_experts_per_tok
    expert_slots = current.experts.shape[2]
    planned = plan_placement(counts, profile.devices, expert_slots, top_k, batch)

    def of(placement: Placement) -> _Imbalance:
        return _Imbalance(*imbalance(placement, counts, top_k, batch).mean(axis=0).tolist())

    return of(current), of(planned)


def _time_over_roofline(parts: dict[str, Part]) -> dict[str, float]:
    """Returns the milliseconds that each part would save at the best speed within reach, if its roofline is known."""
    return {
        name: max(part.ms - part.roofline_ms / _REACHABLE_SHARE, 0)
        for name, part in parts.items()
        # The exchange has no measured bound, and its time includes the wait for the slowest device.
        if part.roofline_ms is not None and name != "exchange"
    }


def _gain(saved_ms: float, step_ms: float) -> float:
    """Returns the rise in throughput, as a share, from a step that is `saved_ms` shorter."""
    return saved_ms / (step_ms - saved_ms)


def _rebalancing(experts: Part, step_ms: float, *, placed: _Imbalance, planned: _Imbalance) -> Recommendation:
    saved_ms = experts.ms * max(1 - planned.decode_cost / placed.decode_cost, 0)
    busiest = f"the busiest device has {placed.tokens:.2f}x the mean of the tokens"
    return Recommendation(
        cause="skewed routing",
        kind="algorithmic",
        gain=_gain(saved_ms, step_ms),
        action=f"Move experts with --rebalance_every_s: {busiest}",
        is_fault=True,
    )


def _larger_batch(profile: Profile, wanted: int, capacity: int) -> Iterator[Recommendation]:
    def throughput(batch: int) -> float:
        return batch / sum(_interpolate(profile.points, name, batch).ms for name in PARTS)

    if capacity < wanted:
        yield Recommendation(
            cause="a starved cache",
            kind="algorithmic",
            gain=throughput(wanted) / throughput(capacity) - 1,
            action=f"Give the KV cache room for {wanted} requests: it holds {capacity} of {profile.context} tokens",
            is_fault=True,
        )
    elif capacity > wanted:
        larger = min(2 * wanted, capacity)
        gain = throughput(larger) / throughput(wanted) - 1
        yield Recommendation(
            cause="fixed costs", kind="algorithmic", gain=gain, action=f"Run {larger} requests at once"
        )


def _default_split_count(attention: Part, step_ms: float, fit: AttentionFit | None) -> Iterator[Recommendation]:
    """Compares `--tuning_table`'s config with the default. It cannot find fault with the default itself."""
    if fit is not None:
        slower = f"its split count of {fit.splits} is modelled at {fit.over_default:.2f}x the default's time"
        yield Recommendation(
            cause="a bad split count",
            kind="kernel-level",
            gain=_gain(attention.ms * (1 - 1 / fit.over_default), step_ms),
            action=f"Remove attention's entry from --tuning_table: {slower}",
            is_fault=True,
        )


def _smaller_experts(experts: Part, step_ms: float, profile: Profile) -> Iterator[Recommendation]:
    if profile.weight_format in ("dense", "fp8") and experts.roofline_ms is not None:
        size_ratio = cost.BYTES_PER_WEIGHT["mxfp4"] / cost.BYTES_PER_WEIGHT[profile.weight_format]
        gain = _gain(experts.roofline_ms * (1 - size_ratio), step_ms)
        action = "Convert the experts to FP4, and run the quality gate"
        yield Recommendation(cause="precision", kind="algorithmic", gain=gain, action=action)


def _kernel_tuning(excess_ms: dict[str, float], step_ms: float) -> Iterator[Recommendation]:
    for name, saved_ms in excess_ms.items():
        action = "Close the gaps between kernels" if name == "idle" else f"Bring {PART_NAMES[name]} to the roofline"
        yield Recommendation(cause=name, kind="kernel-level", gain=_gain(saved_ms, step_ms), action=action)
