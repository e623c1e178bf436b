"""Checks a node before it serves: the kernels, the exchange between GPUs, and a checkpoint's answers.

python -m dsv4jax.check --mesh 8 --model deepseek-ai/DeepSeek-V4-Flash
"""

import contextlib

from absl import app, flags

from dsv4jax.check import answers, exchange, kernels
from dsv4jax.check.outcome import Outcome
from dsv4jax.checkpoint.load import PRESETS, read_config
from dsv4jax.cli import flags as engine_flags
from dsv4jax.cli.command import command
from dsv4jax.parallel.mesh import make_mesh

flags.adopt_module_key_flags(engine_flags)
_CHECKS = ("kernels", "exchange", "answers")
_ONLY = flags.DEFINE_multi_enum("only", list(_CHECKS), _CHECKS, "Which checks to run; repeatable.")
_RECALL_WORDS = flags.DEFINE_integer(
    "recall_words", None, "Between a fact and its question. By default 16,000, or for nano 560.", lower_bound=1
)


@command
def main() -> int:
    backend, failed = engine_flags.start_from_flags(), 0

    def report(outcome: Outcome) -> None:
        nonlocal failed
        failed += outcome.passed is False
        word = {True: "ok", False: "FAILED", None: "skipped"}[outcome.passed]
        print(f"{word:8}{outcome.name}: {outcome.detail}", flush=True)

    source = engine_flags.MODEL.value
    if "kernels" in _ONLY.value:
        for outcome in kernels.check(backend):
            report(outcome)
    if "exchange" in _ONLY.value:
        for outcome in exchange.check(make_mesh(engine_flags.MESH.value, PRESETS.get(source) or read_config(source))):
            report(outcome)
    if "answers" in _ONLY.value:
        engine, words = engine_flags.engine_from_flags(), _RECALL_WORDS.value or (560 if source == "nano" else 16_000)
        if engine_flags.HOST_INDEX.value:
            engine.follow()
        else:
            with contextlib.closing(engine):
                for outcome in answers.check(engine, words, knows_facts=source != "nano"):
                    report(outcome)
    return 2 if failed else 0


if __name__ == "__main__":
    app.run(main)
