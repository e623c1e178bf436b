"""Times a round of drafting and verifying on one rank of eight: `python -m bench.speculation`.

It runs the plain step beside each. Random weights say nothing about acceptance, so it reports the break-even rate.
"""

import dataclasses
import gc
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import app, flags

from bench import step
from bench.step_cases import CONFIGS, CONTEXT, RANKS
from bench.timing import Row, write_results
from dsv4jax.config.units import cdiv
from dsv4jax.cost import CostModel
from dsv4jax.diagnose import trace
from dsv4jax.diagnose.one_rank import one_rank
from dsv4jax.diagnose.workload import Workload, fill_cache
from dsv4jax.engine.runner.programs import ProgramKey
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.engine.runner.sizing import plan_limits

ROUNDS = flags.DEFINE_list(
    "rounds", "mtp3/C=8,mtp0/C=8,dspark5/C=8", "Each names a drafter, its draft tokens, and the node's requests."
)


class Round(NamedTuple):
    """What one rank runs in a round."""

    drafter: str
    draft_tokens: int
    requests: int


def parse(case: str) -> Round:
    """Returns the round that a case's name stands for."""
    match = re.fullmatch(r"(mtp|dspark)(\d)/C=(\d+)", case)
    if not match:
        raise app.UsageError(f"{case} is not a round; they look like mtp3/C=8")
    return Round(drafter=match[1], draft_tokens=int(match[2]), requests=cdiv(int(match[3]), RANKS))


def break_even(draft_tokens: int, slowdown: float) -> float | None:
    """Returns the acceptance rate at which a round makes tokens as fast as plain steps do, or None if none does."""
    rates = np.linspace(0, 1, 1001)
    expected_tokens = (rates[:, None] ** np.arange(1 + draft_tokens)).sum(1)
    enough = rates[expected_tokens >= slowdown]
    return round(float(enough[0]), 3) if len(enough) else None


def measure(case: str, runner: DeviceRunner, plain_seconds: float) -> Row:
    """Times one round, prints it, and returns its row of the results."""
    _, draft_tokens, requests = parse(case)
    workload = Workload(runner, requests, CONTEXT, drafts=draft_tokens)
    workload.run(runner.warm_up_runs)
    seconds = workload.seconds()
    touched = workload.experts_touched()
    kernels = trace.trace(lambda: workload.run(step.TRACED_STEPS))
    costs = CostModel.of(runner.executor.model)
    roofline = costs.roofline(*costs.round(requests, CONTEXT, draft_tokens, touched=touched).values())
    print(f"{case}: {seconds * 1e3:.2f} ms, {seconds / roofline:.2f} x its roofline; plain {plain_seconds * 1e3:.2f}")
    return {
        "case": case,
        "us": round(seconds * 1e6, 1),
        "floor_us": round(roofline * 1e6, 1),
        "peer": "the plain step",
        "peer_us": round(plain_seconds * 1e6, 1),
        "break_even_acceptance": break_even(draft_tokens, seconds / plain_seconds),
        "experts_touched": round(touched, 1),
        **step.kernel_counts(kernels),
    }


def programs(runner: DeviceRunner, shape: Round) -> Iterator[ProgramKey]:
    """Yields the programs that a round's workload launches. Its first step has no draft tokens."""
    yield "set_tables"
    first = runner.bucket(shape.requests)
    if runner.proposer is None:
        yield ("step", first)
        return
    verifying = runner.bucket(shape.requests * (1 + shape.draft_tokens))
    yield from itertools.product(("step", "commit"), (first, verifying))
    if shape.draft_tokens:
        bucket = min(size for size in runner.proposer.buckets if size >= shape.requests)
        is_full = shape.draft_tokens == runner.limits.draft_tokens
        yield ("draft", bucket, runner.proposer.full_passes if is_full else 1)


def run(drafter: str, cases: list[str]) -> Iterator[Row]:
    """Yields the row of each case, all of which use this drafter."""
    model = one_rank(CONFIGS[drafter], RANKS, step.BACKEND.value, abstract=step.COMPILE_ONLY.value)
    limits = plan_limits(
        model.setup,
        max_batch_size=step.SLOTS,
        max_context=None,
        chunk_size=step.SLOTS,
        cache_tokens=2**18,
        draft_tokens=max(1, *(parse(case).draft_tokens for case in cases)),
    )
    plain = DeviceRunner(model, dataclasses.replace(limits, draft_tokens=0))
    drafting = DeviceRunner(model, limits)
    for runner in (plain, drafting):
        keys = {key for case in cases for key in programs(runner, parse(case))}
        runner.executor.compile_all(keys, progress=True, cache_dir=step.cache_dir())
    if step.COMPILE_ONLY.value:
        return
    fill_cache(plain)
    fill_cache(drafting)
    for case in cases:
        plain_seconds = Workload(plain, parse(case).requests, CONTEXT).seconds()
        yield measure(case, drafting, plain_seconds)


def main(_: list[str]) -> None:
    for drafter, cases in itertools.groupby(ROUNDS.value, lambda case: parse(case).drafter):
        gc.collect()  # a GPU may not hold the last model beside the next
        for row in run(drafter, list(cases)):
            write_results("speculation", [row], folder=Path(step.FOLDER.value), merge=True)


if __name__ == "__main__":
    app.run(main)
