"""The measured steps that `bench.node` replays with: timing them on one rank, and pricing any other step from them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bench.timing import Row
from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.cost import PARTS, CostModel, Load
from dsv4jax.diagnose import trace
from dsv4jax.diagnose.measure import split_step
from dsv4jax.diagnose.workload import HEADROOM, Workload, fill_cache
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.engine.runner.sizing import plan_limits
from dsv4jax.model.model import Model

_DECODES_BESIDE_PREFILL = 8  # as with 64 requests on the node
_TIMED_SECONDS = 0.4
_TRACED_STEPS = 2


def loads_to_measure(buckets: Sequence[int], *, slots: int, context: int) -> Iterator[Load]:
    """Yields two mixes for each bucket: few and many decodes, or else prefill at the start and the end of a prompt."""
    for smaller, bucket in zip([0, *buckets], buckets, strict=False):
        full = Load(bucket, sample_rows=min(bucket, slots), mean_tokens=bucket, decode_context=context)
        if bucket <= slots:
            for decodes in sorted({smaller + 1, bucket}):
                yield full._replace(decodes=decodes, mean_tokens=decodes)
        else:
            decodes = min(_DECODES_BESIDE_PREFILL, slots - 1)
            for start in sorted({0, max(context - bucket, 0)}):
                yield full._replace(decodes=decodes, prefill_tokens=bucket - decodes, prefill_context=start)


def measure(model: Model, buckets: Sequence[int], *, slots: int, context: int) -> Iterator[Row]:
    """Times the step of each bucket on one rank, and yields a row of the results for each mix."""
    limits = plan_limits(
        model.setup,
        max_batch_size=slots,
        max_context=None,
        chunk_size=buckets[-1],
        cache_tokens=slots * (max(context, buckets[-1]) + HEADROOM + PAGE_TOKENS),
        token_buckets=buckets,
    )
    runner = DeviceRunner(model, limits)
    runner.executor.compile_all({("step", bucket) for bucket in buckets}, progress=True)
    fill_cache(runner)
    for load in loads_to_measure(buckets, slots=slots, context=context):
        yield _measure_load(runner, load)


def _measure_load(runner: DeviceRunner, load: Load) -> Row:
    if load.prefill_tokens:
        decodes = (load.decodes, load.decode_context)
        workload = Workload(runner, 1, load.prefill_context, tokens=load.prefill_tokens, decodes_beside=decodes)
    else:
        workload = Workload(runner, load.decodes, load.decode_context)
    workload.run(runner.warm_up_runs)
    step_us = 1e6 * workload.run(max(3, round(_TIMED_SECONDS / workload.run(1))))
    kernels = trace.trace(lambda: workload.run(_TRACED_STEPS))
    traced_us = trace.by_part(kernels, trace.scopes_of(runner.executor.text(("step", load.bucket))))
    parts_us = split_step(step_us, {part: us / _TRACED_STEPS for part, us in traced_us.items()})
    mix = f"decodes={load.decodes}/prefill={load.prefill_tokens}/context={load.prefill_context}"
    return {
        "case": f"step/bucket={load.bucket}/{mix}",
        "us": round(step_us, 1),
        "load": load._asdict(),
        "parts_us": {part: round(us, 1) for part, us in parts_us.items()},
    }


class _Point(NamedTuple):
    """A measured step. Both sets of times are by part."""

    bucket: int
    measured_s: dict[str, float]
    modelled_s: dict[str, float]


class MeasuredSteps:
    """The busiest rank's time for any step of a replay.

    Each part takes its time from the nearest mix in the smallest measured bucket that holds the step, and the cost
    model scales it to the step's own mix. The experts work for all ranks, so theirs may come from any bucket.

    Args:
        rows: What `measure` yielded.
        costs: The cost model of the whole node.
    """

    def __init__(self, rows: Sequence[Row], costs: CostModel):
        self._node = costs
        self._alone = dataclasses.replace(costs, exchanges=False)
        self._points = []
        for row in rows:
            load = Load(**row["load"])
            measured_s = {part: us / 1e6 for part, us in row["parts_us"].items()}
            self._points.append(_Point(load.bucket, measured_s, self._modelled(load)))

    def without_exchange(self, load: Load) -> float:
        """Returns the seconds of the step if nothing had to travel between the GPUs."""
        bucket = min((point.bucket for point in self._points if point.bucket >= load.bucket), default=None)
        if bucket is None:
            raise ValueError(f"no step of {load.bucket} tokens has been measured; run python -m bench.node --measure")
        same_bucket = [point for point in self._points if point.bucket == bucket]
        modelled_s = self._modelled(load)
        seconds = 0.0
        for part in (*PARTS, "idle"):
            wanted_s = modelled_s.get(part, 0)
            points = self._points if part == "experts" else same_bucket
            nearest = min(points, key=lambda point: abs(point.modelled_s.get(part, 0) - wanted_s))
            scale = wanted_s / nearest.modelled_s[part] if wanted_s else 1  # the model has no idle time
            seconds += scale * nearest.measured_s[part]
        return seconds

    def with_exchange(self, load: Load) -> float:
        """Returns that time, and the cost model's for the collectives and for the wait on the slowest device."""
        return self.without_exchange(load) + self._node.mixed_seconds(load) - self._alone.mixed_seconds(load)

    def _modelled(self, load: Load) -> dict[str, float]:
        return self._alone.seconds(self._alone.mixed_step(load))
