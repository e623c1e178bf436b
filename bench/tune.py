"""Times each kernel's candidate configs on this GPU, and writes the fastest correct ones to a tuning table.

python -m bench.tune --output my_table.json
"""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

from bench import attention_cases, gemm_cases, timing
from pallas_kernels import tuning
from pallas_kernels.attention import planner
from pallas_kernels.backend import Backend, Gpu, resolve
from pallas_kernels.gemm import planner as gemm_planner
from pallas_kernels.tuning import MAX_RELATIVE_ERROR

_OUTPUT = flags.DEFINE_string("output", str(tuning.SHIPPED), "The table to add to.")
_BACKEND = flags.DEFINE_enum("backend", "auto", ["auto", "pallas", "triton"], "Whose kernels to tune.")
_TOKENS = flags.DEFINE_list("tokens", "1,4,8,16,32,64,128,256", "Tokens in a step.")
_HEADS = flags.DEFINE_integer("heads", 64, "Attention heads on one device.")
_KEYS = flags.DEFINE_integer("keys", 512, "Compressed keys per token: the indexer's top-k.")
_OPS = flags.DEFINE_multi_enum("op", ["attention", "gemm"], ["attention", "gemm"], "What to tune.")
_MODEL = flags.DEFINE_enum("model", "flash", ["flash", "flash-4.1"], "Whose GEMMs to tune.")
_CANDIDATES = flags.DEFINE_integer("gemm_candidates", 4, "Configs to try per GEMM, the most promising first.")


@dataclasses.dataclass(frozen=True)
class Trial:
    """One compiled config. `shape` and `config` are the dataclasses that the op gives `tuning.look_up`."""

    op: str
    shape: Any
    config: Any
    occupancy: str
    error: float
    timer: timing.Timer


def attention_trials(backend: Backend, gpu: Gpu, tokens: Sequence[int], heads: int, keys: int) -> Iterator[Trial]:
    """Compiles and checks every candidate config of attention, at each number of tokens."""
    kernel: planner.Kernel = "pallas" if backend.name == "pallas" else "triton"
    for count in tokens:
        case = attention_cases.Case("", count, compressed=keys, heads=heads)
        for config in planner.candidates(kernel, case.shape, gpu):
            fit = planner.occupancy(kernel, config, case.shape, gpu)
            occupancy = f"{fit.blocks_per_sm} blocks/SM, {fit.warps_per_sm} warps/SM, wave fill {fit.wave_fill:.0%}"
            yield Trial("attention", case.shape, config, occupancy, *attention_cases.prepare(case, backend, config))


def gemm_trials(backend: Backend, gpu: Gpu, cases: Sequence[gemm_cases.Case], count: int) -> Iterator[Trial]:
    """Compiles and checks the planner's first `count` configs for each case."""
    for case in cases:
        (problem,) = case.problems
        for config in gemm_planner.candidates(backend.name, problem, gpu)[:count]:
            blocks = problem.grid(config, gpu) * config.splits
            warps = 4 * (config.warpgroups * config.slices + (backend.name == "pallas"))
            occupancy = f"{blocks / gpu.sm_count:.2f} blocks/SM, {warps * blocks / gpu.sm_count:.0f} warps/SM"
            occupancy += f", wave fill {gemm_planner.wave_fill(problem, config, gpu):.0%}"
            yield Trial("gemm", problem, config, occupancy, *gemm_cases.prepare(case, backend, config))


def fastest(trials: Sequence[Trial], seconds: Sequence[float], kernel: str, gpu: Gpu) -> list[tuning.Entry]:
    """Prints every trial, and keeps the fastest of each shape among those that match the reference."""
    best: dict[str, tuning.Entry] = {}
    for trial, time in zip(trials, seconds, strict=True):
        entry = tuning.Entry(
            gpu=tuning.gpu_name(gpu),
            op=trial.op,
            kernel=kernel,
            shape=dataclasses.asdict(trial.shape),
            config=dataclasses.asdict(trial.config),
            us=round(1e6 * time, 2),
        )
        correct = trial.error <= MAX_RELATIVE_ERROR
        verdict = f"{entry.us:.2f} us, error {trial.error:.1e}" + ("" if correct else ": DISCARDED")
        print(f"{kernel} {trial.shape} {trial.config}: {trial.occupancy}; {verdict}")
        if correct and (entry.key not in best or entry.us < best[entry.key].us):
            best[entry.key] = entry
    return list(best.values())


def main(_: Sequence[str]) -> None:
    backend = resolve(_BACKEND.value)
    if backend.gpu is None:
        raise app.UsageError("tuning needs an NVIDIA GPU")
    output = Path(_OUTPUT.value)
    try:
        tuning.save(output, [])  # a table that cannot be read or written fails now, and not after the sweep
    except (OSError, ValueError) as error:
        raise app.UsageError(f"--output: {error}") from error
    tokens = [int(count) for count in _TOKENS.value]
    trials: list[Trial] = []
    if "attention" in _OPS.value:
        trials += attention_trials(backend, backend.gpu, tokens, heads=_HEADS.value, keys=_KEYS.value)
    if "gemm" in _OPS.value:
        cases = [case for count in tokens for case in gemm_cases.step_cases(count, v41=_MODEL.value == "flash-4.1")]
        trials += gemm_trials(backend, backend.gpu, cases, count=_CANDIDATES.value)
    seconds = timing.device_seconds([trial.timer for trial in trials])
    tuning.save(output, fastest(trials, seconds, backend.name, backend.gpu))


if __name__ == "__main__":
    app.run(main)
