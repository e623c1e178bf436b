"""Times the engine's step on one rank of eight, against its roofline bound: `python -m bench.step`."""

import json
import logging
from pathlib import Path

from absl import app, flags

from bench.step_cases import ALL, FITTED, RANKS, parse
from bench.timing import RESULTS, Row, write_results
from dsv4jax import cost
from dsv4jax.config import FLASH
from dsv4jax.config.units import PAGE_TOKENS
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

SLOTS = 128  # as a server has by default
TRACED_STEPS = 2


def kernel_counts(kernels: list[trace.Kernel]) -> Row:
    """Returns the kernels of one step and its time by part, from a trace of `TRACED_STEPS` steps."""
    return {
        "kernels": len(kernels) // TRACED_STEPS,
        "parts_us": {part: round(us / TRACED_STEPS, 1) for part, us in trace.by_part(kernels, {}).items()},
    }


def measure(case: str, runner: DeviceRunner) -> Row:
    """Times one case, prints it, and returns its row of the results."""
    model = runner.executor.model
    topology = model.setup.topology
    requests, context, tokens = parse(case, topology.tp_size)
    if topology.tp_size > 1:
        case += f"/{topology.dp_size}x{topology.tp_size}"
    if model.setup.backend.name != "pallas":
        case += f"/{model.setup.backend.name}"

    workload = Workload(runner, requests, context, tokens=tokens)
    seconds = workload.seconds()
    touched = workload.experts_touched()
    kernels = trace.trace(lambda: workload.run(TRACED_STEPS))
    costs = cost.CostModel.of(model)
    roofline = costs.roofline(*costs.step(requests, context, tokens, touched=touched).values())
    print(
        f"{case:24} {seconds * 1e3:8.2f} ms, {seconds / roofline:5.2f} x its roofline of {roofline * 1e3:6.2f} ms;"
        f" {requests * tokens / seconds:6.0f} tokens/s, {touched:4.1f} experts a layer,"
        f" {len(kernels) // TRACED_STEPS} kernels"
    )
    return {
        "case": case,
        "us": round(seconds * 1e6, 1),
        "floor_us": round(roofline * 1e6, 1),
        "held_out": case not in FITTED,
        "experts_touched": round(touched, 1),
        **kernel_counts(kernels),
        "profile": dict(list(trace.by_name(kernels, TRACED_STEPS).items())[:24]),
    }


def main(_: list[str]) -> None:
    logging.getLogger("jax").setLevel(logging.WARNING)
    tensor = int(TENSOR.value)
    shapes = [parse(case, tensor) for case in CASES.value]
    model = one_rank(FLASH.override(json.loads(OVERRIDES.value)), RANKS, BACKEND.value, tensor)

    slots = max(SLOTS, *(requests for requests, _, _ in shapes))
    step_sizes = [requests * tokens for requests, _, tokens in shapes]
    limits = plan_limits(
        model.setup,
        max_batch_size=slots,
        max_context=None,
        chunk_size=max(slots, *step_sizes),
        cache_tokens=max(
            requests * (context + tokens + HEADROOM + PAGE_TOKENS) for requests, context, tokens in shapes
        ),
    )
    runner = DeviceRunner(model, limits)
    runner.executor.compile_all({("step", runner.bucket(size)) for size in step_sizes}, progress=True)
    fill_cache(runner)
    print("One rank of eight, with random weights. The exchange between GPUs is left out.")
    for case in CASES.value:
        write_results("step", [measure(case, runner)], folder=Path(FOLDER.value), merge=True)


if __name__ == "__main__":
    app.run(main)
