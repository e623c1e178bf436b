"""Times the engine's step on one rank of eight, against its floor: `python -m bench.step`."""

import json
import logging
import re
from pathlib import Path

from absl import app, flags

from bench import rank, trace
from bench.timing import RESULTS, Row, write_results
from dsv4jax.config import FLASH
from dsv4jax.engine.runner import DeviceRunner
from dsv4jax.engine.sizing import plan_limits
from dsv4jax.model.model import Model

ALL = [*(f"decode/C={c}" for c in (8, 32, 80, 256, 1024)), "decode/C=8/context=1M", "prefill/T=4096"]
CASES = flags.DEFINE_list("cases", ALL, "C counts the requests on a node of eight GPUs.")
BACKEND = flags.DEFINE_enum("backend", "pallas", ["pallas", "triton", "xla"], "Cases on others get it as a suffix.")
OVERRIDES = flags.DEFINE_string("config_overrides", "{}", "JSON: fields of Flash's config to replace.")
FOLDER = flags.DEFINE_string("results", str(RESULTS), "The folder for step.json.")

CONTEXT, LONG_CONTEXT = 8192, 2**20 - 256


def parse(case: str) -> tuple[int, int, int]:
    """Requests on this rank, their context, and the tokens of each in a step."""
    if match := re.fullmatch(r"decode/C=(\d+)(/context=1M)?", case):
        return -(-int(match[1]) // rank.RANKS), LONG_CONTEXT if match[2] else CONTEXT, 1
    if match := re.fullmatch(r"prefill/T=(\d+)", case):
        return 1, max(CONTEXT - int(match[1]), 0), int(match[1])
    raise app.UsageError(f"{case} is not a case; they look like {', '.join(ALL)}")


def measure(case: str, runner: DeviceRunner, model: Model) -> Row:
    requests, context, tokens = parse(case)
    work = rank.Workload(runner, model.config, requests, context, tokens)
    steps = max(2, round(0.3 / work.run(2)))
    seconds = sorted(work.run(steps) for _ in range(3))[1]
    touched = work.experts_touched(min(steps, 8))
    floor, kernels = work.floor(model, touched), trace.trace(lambda: work.run(2))
    print(
        f"{case:24} {seconds * 1e3:8.2f} ms, {seconds / floor:5.2f} x its floor of {floor * 1e3:6.2f} ms;"
        f" {requests * tokens / seconds:6.0f} tokens/s, {touched:4.1f} experts a layer, {len(kernels) // 2} kernels"
    )
    return {
        "case": case if BACKEND.value == "pallas" else f"{case}/{BACKEND.value}",
        "us": round(seconds * 1e6, 1),
        "floor_us": round(floor * 1e6, 1),
        "experts_touched": round(touched, 1),
        "kernels": len(kernels) // 2,
        "profile": dict(list(trace.by_name(kernels, 2).items())[:24]),
    }


def main(_: list[str]) -> None:
    logging.getLogger("jax").setLevel(logging.WARNING)
    shapes = [parse(case) for case in CASES.value]
    model = rank.make_model(FLASH.override(json.loads(OVERRIDES.value)), BACKEND.value)
    cached = max(requests * (context + tokens + 512) for requests, context, tokens in shapes)
    slots, chunk = max(128, *(shape[0] for shape in shapes)), max(shape[0] * shape[2] for shape in shapes)
    limits = plan_limits(model.setup, slots, None, max(chunk, slots), cached)
    runner = DeviceRunner(model, limits)
    runner.run.compile_all({("step", runner.bucket(n * tokens)) for n, _, tokens in shapes}, progress=True)
    rank.fill_cache(runner, model.config)
    print("One rank of eight, with random weights. The exchange between GPUs is left out.")
    for case in CASES.value:
        write_results("step", [measure(case, runner, model)], folder=Path(FOLDER.value), merge=True)


if __name__ == "__main__":
    app.run(main)
