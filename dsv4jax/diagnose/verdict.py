"""From a profile to what limits the deployment, and what would help."""

import dataclasses
from typing import Literal

import numpy as np

from dsv4jax import cost
from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.diagnose.profile import Point, Profile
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
_FAULT_GAIN = 0.03  # a fault that costs less is not called the limit
_REACHABLE = 0.9  # of a floor's speed: the best that our large kernels do
_CEILING_GAIN = 0.1  # kernel tuning is spent when it all together would gain less
_LEAST_GAIN = 0.005


@dataclasses.dataclass(frozen=True)
class Part:
    ms: float
    fixed_ms: float  # these two describe the line through the nearest batch sizes
    per_request_ms: float
    floor_ms: float | None


@dataclasses.dataclass(frozen=True)
class Lever:
    cause: str
    kind: Literal["algorithmic", "kernel-level"]
    gain: float  # predicted, as a share of today's tokens a second
    action: str
    is_fault: bool = False  # the deployment falls short of what it was set up to do


@dataclasses.dataclass(frozen=True)
class Verdict:
    batch: int  # the one wanted, or as much of it as the cache holds
    step_ms: float
    parts: dict[str, Part]
    attention: dict[str, float] | None
    token_imbalance: float  # the busiest device over the mean, in the average layer
    cache_requests: int
    tokens_per_s_per_gpu: float
    price_per_million_tokens: float
    limit: str  # a fault's cause, or else the largest part
    kernels_at_ceiling: bool | None  # None on a device whose limits are not known
    levers: list[Lever]


def judge(profile: Profile, wanted: int, gpu_price: float) -> Verdict:
    """`wanted` requests run at once, and `gpu_price` is for one GPU and one hour."""
    capacity = profile.cache_tokens // (pages_for(profile.context) * PAGE_TOKENS)
    batch, costs = min(wanted, capacity), profile.cost_model()
    nearest = min(profile.points, key=lambda point: abs(np.log(point.batch / batch)))
    touched = float(np.interp(batch, [p.batch for p in profile.points], [p.experts_touched for p in profile.points]))
    work = costs.step(batch / costs.groups, profile.context, touched=touched) if costs else {}
    parts = {
        name: Part(
            *_line(profile.points, name, batch), 1e3 * costs.floor(work.get(name, cost.Work())) if costs else None
        )
        for name in nearest.parts_ms
    }
    step = sum(part.ms for part in parts.values())

    def saving(ms: float) -> float:
        return ms / (step - ms)

    def growing(size: int) -> float:
        return size / batch * step / sum(_line(profile.points, name, size)[0] for name in parts) - 1

    now, planned = _imbalances(profile, batch)
    balanced = saving(parts["experts"].ms * max(1 - planned[0] / now[0], 0))
    move = f"Move experts with --rebalance_every_s: the busiest device has {now[1]:.2f}x the mean of the tokens"
    levers = [Lever("skewed routing", "algorithmic", balanced, move, is_fault=True)]
    if batch < wanted:
        room = f"Give the cache room for {wanted} requests: it holds {capacity} of {profile.context} tokens"
        levers.append(Lever("a starved cache", "algorithmic", growing(wanted), room, is_fault=True))
    elif (larger := min(2 * batch, capacity)) > batch:
        levers.append(Lever("fixed costs", "algorithmic", growing(larger), f"Run {larger} requests at once"))
    if fit := nearest.attention:
        split = f"Change attention's split count from {fit['splits']}: its waves are {fit['wave_fill']:.0%} full"
        gain = saving(parts["attention"].ms * (1 - 1 / fit["over_best"]))
        levers.append(Lever("a bad split count", "kernel-level", gain, split, is_fault=True))
    if (shrink := cost.BYTES_PER_WEIGHT["mxfp4"] / cost.BYTES_PER_WEIGHT[profile.weight_format]) < 0.9:
        gain = saving((parts["experts"].floor_ms or 0) * (1 - shrink))
        levers.append(Lever("precision", "algorithmic", gain, "Convert the experts to FP4, and run the quality gate"))
    drafts_in_flight = {
        name: max(p.ms - p.floor_ms / _REACHABLE, 0) for name, p in parts.items() if p.floor_ms is not None
    }
    drafts_in_flight.pop("exchange", None)  # it has no measured floor, and it includes the wait for the slowest device
    for name, ms in drafts_in_flight.items():
        action = "Close the gaps between kernels" if name == "idle" else f"Bring {PART_NAMES[name]} to the floor"
        levers.append(Lever(name, "kernel-level", saving(ms), action))

    levers = sorted((lever for lever in levers if lever.gain >= _LEAST_GAIN), key=lambda lever: -lever.gain)
    faults = [lever.cause for lever in levers if lever.is_fault and lever.gain >= _FAULT_GAIN]
    speed = 1e3 * batch / step / profile.devices
    return Verdict(
        batch,
        step,
        parts,
        nearest.attention,
        float(now[1]),
        capacity,
        speed,
        gpu_price / 3600 / speed * 1e6,
        faults[0] if faults else max(parts, key=lambda name: parts[name].ms),
        saving(sum(drafts_in_flight.values())) < _CEILING_GAIN if costs else None,
        levers,
    )


def _line(points: list[Point], part: str, batch: int) -> tuple[float, float, float]:
    """The time at `batch`, and the intercept and slope that give it. Expert reads level off, so no one line fits."""
    upper = min(max(sum(point.batch < batch for point in points), 1), len(points) - 1)
    a, b = points[upper - 1], points[upper]
    slope = (b.parts_ms[part] - a.parts_ms[part]) / (b.batch - a.batch)
    fixed = a.parts_ms[part] - slope * a.batch
    least = min(a.parts_ms[part], b.parts_ms[part]) / 2  # noise must not extrapolate to nothing
    return max(fixed + slope * batch, least), fixed, slope


def _imbalances(profile: Profile, batch: int) -> tuple[np.ndarray, np.ndarray]:
    """Decode cost and tokens of the busiest device, as placed and as a plan would place them."""
    current, counts, k = (
        Placement(np.array(profile.placement)),
        np.array(profile.counts),
        profile.config["num_experts_per_tok"],
    )
    planned = plan_placement(counts, profile.devices, current.experts.shape[2], k, batch)
    return imbalance(current, counts, k, batch).mean(0), imbalance(planned, counts, k, batch).mean(0)
