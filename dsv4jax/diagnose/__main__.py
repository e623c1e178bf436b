"""Profiles the decode step, and says what limits the deployment. It takes the server's flags, and its devices.

python -m dsv4jax.diagnose --model deepseek-ai/DeepSeek-V4-Flash --mesh 8 --output diagnosis
"""

import dataclasses
import importlib.util
import json
from pathlib import Path

from absl import app, flags

from dsv4jax.checkpoint.safetensors import read_json
from dsv4jax.cli import flags as engine_flags
from dsv4jax.cli.command import command
from dsv4jax.diagnose import report
from dsv4jax.diagnose.profile import Profile, measure
from dsv4jax.diagnose.verdict import judge
from dsv4jax.diagnose.workload import HEADROOM
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.parallel.placement import Placement

flags.adopt_module_key_flags(engine_flags)
_BATCHES = flags.DEFINE_list("batches", None, "Requests at once, to profile. By default, a range up to the most.")
_BATCH = flags.DEFINE_integer("batch", None, "Requests at once, to judge. By default the most profiled.", lower_bound=1)
_CONTEXT = flags.DEFINE_integer("context", None, "Tokens of each request. By default 8192, if they fit.", lower_bound=1)
_GPU_PRICE = flags.DEFINE_float("gpu_price", 2.0, "Of one GPU for one hour.", lower_bound=0)
_ONE_RANK_OF = flags.DEFINE_integer("one_rank_of", None, "Run one of this many ranks, with random weights.", 2)
_FROM_JSON = flags.DEFINE_string("from_json", None, "Judge the profile of an earlier run, and measure nothing.")
_OUTPUT = flags.DEFINE_string("output", None, "Writes <output>.json and <output>.html.")


def _profile() -> Profile:
    if _FROM_JSON.value:
        return Profile.from_json(read_json(Path(_FROM_JSON.value)).get("profile"))
    if not all(size.strip().isdecimal() for size in _BATCHES.value or ()):
        raise ValueError(f"--batches must be whole numbers, not {','.join(_BATCHES.value or ())}")
    traffic = Placement.load(engine_flags.PLACEMENT.value) if engine_flags.PLACEMENT.value else None
    model = engine_flags.model_from_flags(_ONE_RANK_OF.value)
    limits, devices = engine_flags.limits_from_flags(model), model.setup.topology.dp_size
    most = min(limits.slots, limits.chunk_size)
    batches = [int(size) for size in _BATCHES.value or ()] or [devices * n for n in (1, 4, 10, 32, most) if n <= most]
    context = _CONTEXT.value or min(8192, limits.max_context - HEADROOM)
    return measure(DeviceRunner(model, limits), engine_flags.MODEL.value, batches, context, traffic)


@command
def main() -> None:
    engine_flags.refuse_several_hosts()
    if _OUTPUT.value and not (folder := Path(_OUTPUT.value).parent).is_dir():
        raise ValueError(f"--output: {folder} is not a folder")
    if _OUTPUT.value and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--output needs matplotlib: install the plot extra")
    profile = _profile()
    verdict = judge(profile, _BATCH.value or profile.points[-1].batch, _GPU_PRICE.value)
    if _OUTPUT.value:
        both = {"verdict": dataclasses.asdict(verdict), "profile": dataclasses.asdict(profile)}
        Path(f"{_OUTPUT.value}.json").write_text(json.dumps(both) + "\n")
        Path(f"{_OUTPUT.value}.html").write_text(report.to_html(profile, verdict, _GPU_PRICE.value), "utf-8")
    report.show(profile, verdict, _GPU_PRICE.value)


if __name__ == "__main__":
    app.run(main)
