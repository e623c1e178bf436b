"""Profiles the decode step, and says what limits the deployment. It takes the server's flags, and its devices.

python -m dsv4jax.diagnose --model deepseek-ai/DeepSeek-V4-Flash --mesh 8 --output diagnosis
"""

import importlib.util
from pathlib import Path

from absl import flags

from dsv4jax.checkpoint.safetensors import read_json
from dsv4jax.cli import flags as engine_flags
from dsv4jax.cli.command import command, run
from dsv4jax.diagnose import report
from dsv4jax.diagnose.measure import measure
from dsv4jax.diagnose.one_rank import one_rank
from dsv4jax.diagnose.profile import Profile
from dsv4jax.diagnose.verdict import judge
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.model.model import Model
from dsv4jax.parallel.placement import Placement

flags.adopt_module_key_flags(engine_flags)
_BATCHES = flags.DEFINE_list("batches", None, "The batch sizes to profile. The default is a range up to the most.")
_BATCH = flags.DEFINE_integer(
    "batch", None, "The batch size to judge. The default is the largest profiled.", lower_bound=1
)
_CONTEXT = flags.DEFINE_integer(
    "context", None, "The tokens of each request. The default is 8192, if they fit.", lower_bound=1
)
_GPU_PRICE = flags.DEFINE_float("gpu_price", 2.0, "The price of one GPU for one hour.", lower_bound=0)
_ONE_RANK_OF = flags.DEFINE_integer(
    "one_rank_of", None, "Run one of this many ranks, with random weights and no exchange.", lower_bound=2
)
_FROM_JSON = flags.DEFINE_string("from_json", None, "Judge the profile of an earlier run, and measure nothing.")
_OUTPUT = flags.DEFINE_string("output", None, "Write <output>.json and <output>.html.")


def _model() -> Model:
    if _ONE_RANK_OF.value is None:
        return engine_flags.model_from_flags()
    config = engine_flags.config_from_flags().override({"num_nextn_predict_layers": 0})
    backend = engine_flags.start_from_flags()
    return one_rank(
        config,
        _ONE_RANK_OF.value,
        backend,
        exchange=engine_flags.EXCHANGE.value,
        engram_tables=engine_flags.ENGRAM_TABLES.value,
        activations=engine_flags.activations_from_flags(backend),
    )


def _batches() -> list[int] | None:
    if not _BATCHES.value:
        return None
    if not all(size.strip().isdecimal() for size in _BATCHES.value):
        raise ValueError(f"--batches must be whole numbers, not {','.join(_BATCHES.value)}")
    return [int(size) for size in _BATCHES.value]


def _measure() -> Profile:
    batches = _batches()
    traffic = Placement.load(engine_flags.PLACEMENT.value) if engine_flags.PLACEMENT.value else None
    model = _model()
    limits = engine_flags.limits_from_flags(model)
    runner = DeviceRunner(model, limits, graph_collectives=engine_flags.GRAPH_COLLECTIVES.value)
    return measure(runner, engine_flags.MODEL.value, batches=batches, context=_CONTEXT.value, traffic=traffic)


def _read(file: Path) -> Profile:
    saved = read_json(file)
    try:
        return Profile.from_json(saved.get("profile"))
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def _check_output(stem: str) -> None:
    """Refuses, before minutes of measuring, an `--output` that could not be written."""
    folder = Path(f"{stem}.json").parent
    if not folder.is_dir():
        raise ValueError(f"--output: {folder} is not a folder")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--output needs matplotlib: install the plot extra")


@command
def main() -> None:
    engine_flags.refuse_several_hosts()
    if _OUTPUT.value:
        _check_output(_OUTPUT.value)
    profile = _read(Path(_FROM_JSON.value)) if _FROM_JSON.value else _measure()
    verdict = judge(profile, _BATCH.value or profile.points[-1].batch, _GPU_PRICE.value)
    report.show(profile, verdict, _GPU_PRICE.value)  # first, so that a failed write does not lose the measurements
    if _OUTPUT.value:
        report.save(_OUTPUT.value, profile, verdict, gpu_price=_GPU_PRICE.value)


if __name__ == "__main__":
    run(main)
