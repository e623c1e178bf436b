"""Times the engine's step on one rank of eight, against its floor: `python -m bench.step`."""

import json
import logging
from pathlib import Path

from absl import app, flags

from bench.step_cases import ALL, FITTED, RANKS, parse
from bench.timing import RESULTS, Row, write_results
from dsv4jax import cost
from dsv4jax.config import FLASH
from dsv4jax.diagnose import trace
from dsv4jax.diagnose.one_rank import one_rank
from dsv4jax.diagnose.workload import HEADROOM, Workload, fill_cache
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.engine.runner.sizing import plan_limits

CASES = flags.DEFINE_list("cases", ALL, "C counts the requests on a node of eight GPUs.")
BACKEND = flags.DEFINE_enum("backend", "pallas", ["pallas", "triton", "xla"], "Cases on others get it as a suffix.")
TENSOR = flags.DEFINE_enum("tensor", "1", list("1248"), "The tensor axis. With 8, the cases get the suffix /1x8.")
OVERRIDES = flags.DEFINE_string("config_overrides", "{}", "JSON: fields of Flash's config to replace.")
FOLDER = flags.DEFINE_string("results", str(RESULTS), "The folder for the results.")


def measure(case: str, runner: DeviceRunner) -> Row:
    costs, backend = cost.CostModel.of(runner.executor.model), runner.executor.model.setup.backend.name
    requests, context, tokens = parse(case, costs.tensor)
    case += f"/{costs.groups}x{costs.tensor}" * (costs.tensor > 1) + f"/{backend}" * (backend != "pallas")
    work = Workload(runner, requests, context, tokens)
    seconds, touched, kernels = work.seconds(), work.experts_touched(), trace.trace(lambda: work.run(2))
    floor = costs.floor(*costs.step(requests, context, tokens, touched=touched).values())
    print(
        f"{case:24} {seconds * 1e3:8.2f} ms, {seconds / floor:5.2f} x its floor of {floor * 1e3:6.2f} ms;"
        f" {requests * tokens / seconds:6.0f} tokens/s, {touched:4.1f} experts a layer, {len(kernels) // 2} kernels"
    )
    return {
        "case": case,
        "us": round(seconds * 1e6, 1),
        "floor_us": round(floor * 1e6, 1),
        "held_out": case not in FITTED,
        "experts_touched": round(touched, 1),
        "kernels": len(kernels) // 2,
        "parts_us": {part: round(us / 2, 1) for part, us in trace.by_part(kernels, {}).items()},
        "profile": dict(list(trace.by_name(kernels, 2).items())[:24]),
    }


def main(_: list[str]) -> None:
    logging.getLogger("jax").setLevel(logging.WARNING)
    shapes = [parse(case, int(TENSOR.value)) for case in CASES.value]
    model = one_rank(FLASH.override(json.loads(OVERRIDES.value)), RANKS, BACKEND.value, int(TENSOR.value))
    cached = max(requests * (context + tokens + HEADROOM + 256) for requests, context, tokens in shapes)
    slots, chunk = max(128, *(shape[0] for shape in shapes)), max(shape[0] * shape[2] for shape in shapes)
    runner = DeviceRunner(model, plan_limits(model.setup, slots, None, max(chunk, slots), cached))
    runner.executor.compile_all({("step", runner.bucket(n * tokens)) for n, _, tokens in shapes}, progress=True)
    fill_cache(runner)
    print("One rank of eight, with random weights. The exchange between GPUs is left out.")
    for case in CASES.value:
        write_results("step", [measure(case, runner)], folder=Path(FOLDER.value), merge=True)


if __name__ == "__main__":
    app.run(main)
