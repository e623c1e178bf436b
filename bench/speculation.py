"""Times a round of drafting and checking on one rank of eight: `python -m bench.speculation`.

It runs the plain step beside each. Random weights say nothing about acceptance, so it reports the break-even rate.
"""

import dataclasses
import gc
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from absl import app, flags

from bench import step
from bench.step_cases import CONFIGS, CONTEXT, RANKS
from bench.timing import Row, write_results
from dsv4jax.cost import CostModel
from dsv4jax.diagnose import trace
from dsv4jax.diagnose.one_rank import one_rank
from dsv4jax.diagnose.workload import Workload, fill_cache
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.engine.runner.sizing import plan_limits

ROUNDS = flags.DEFINE_list("rounds", "mtp3/C=8,mtp0/C=8,dspark5/C=8", "The drafter, its drafts, and the requests.")


def parse(case: str) -> tuple[str, int, int]:
    if not (match := re.fullmatch(r"(mtp|dspark)(\d)/C=(\d+)", case)):
        raise app.UsageError(f"{case} is not a round; they look like mtp3/C=8")
    return match[1], int(match[2]), -(-int(match[3]) // RANKS)


def break_even(drafts: int, slowdown: float) -> float | None:
    """The chance of each guess at which a round makes tokens as fast as plain steps do."""
    rates = np.linspace(0, 1, 1001)
    enough = rates[(rates[:, None] ** np.arange(1 + drafts)).sum(1) >= slowdown]
    return round(float(enough[0]), 3) if len(enough) else None


def measure(case: str, runner: DeviceRunner, plain_seconds: float) -> Row:
    (_, drafts, requests), costs = parse(case), CostModel.of(runner.executor.model)
    work = Workload(runner, requests, CONTEXT, drafts=drafts)
    work.run(1)
    seconds, touched, kernels = work.seconds(), work.experts_touched(), trace.trace(lambda: work.run(2))
    floor = costs.floor(*costs.round(requests, CONTEXT, drafts, touched=touched).values())
    print(f"{case}: {seconds * 1e3:.2f} ms, {seconds / floor:.2f} x its floor; plain {plain_seconds * 1e3:.2f} ms")
    return {
        "case": case,
        "us": round(seconds * 1e6, 1),
        "floor_us": round(floor * 1e6, 1),
        "peer": "the plain step",
        "peer_us": round(plain_seconds * 1e6, 1),
        "break_even_acceptance": break_even(drafts, seconds / plain_seconds),
        "experts_touched": round(touched, 1),
        "kernels": len(kernels) // 2,
        "parts_us": {part: round(us / 2, 1) for part, us in trace.by_part(kernels, {}).items()},
    }


def run(drafter: str, cases: list[str]) -> Iterator[Row]:
    model = one_rank(CONFIGS[drafter], RANKS, step.BACKEND.value)
    limits = plan_limits(model.setup, 128, None, 128, 2**18, max(1, *(parse(case)[1] for case in cases)))
    fill_cache(plain := DeviceRunner(model, dataclasses.replace(limits, draft_tokens=0)))
    fill_cache(drafting := DeviceRunner(model, limits))
    for case in cases:
        yield measure(case, drafting, Workload(plain, parse(case)[2], CONTEXT).seconds())


def main(_: list[str]) -> None:
    for drafter, cases in itertools.groupby(ROUNDS.value, lambda case: parse(case)[0]):
        gc.collect()  # a GPU may not hold the last model beside the next
        for row in run(drafter, list(cases)):
            write_results("speculation", [row], folder=Path(step.FOLDER.value), merge=True)


if __name__ == "__main__":
    app.run(main)
