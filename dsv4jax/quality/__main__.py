"""Compares settings of a model on your text, and fails if one strays too far from the baseline.

python -m dsv4jax.quality --text notes.txt --baseline '{"quantize_cache": false}' --candidate '{"quantize_cache": true}'
"""

import dataclasses
import gc
import json
import logging
import sys
from pathlib import Path
from typing import Any

import jax
from absl import flags

from dsv4jax.checkpoint.hub import resolve_revision
from dsv4jax.checkpoint.load import load
from dsv4jax.cli.command import command, run
from dsv4jax.quality import inputs
from dsv4jax.quality.metrics import Baseline, Figures, Thresholds

_FAILED = 2

_MODEL = flags.DEFINE_string("model", "nano", "The `source` of each setting that names none.")
_REVISION = flags.DEFINE_string("revision", None, "The branch, tag or commit of --model, if it is a Hugging Face id.")
_BASELINE = flags.DEFINE_string("baseline", "{}", "A JSON object of dsv4jax.load's arguments.")
_CANDIDATE = flags.DEFINE_multi_string("candidate", None, "Another such object, to compare. Repeatable.", required=True)
_TEXT = flags.DEFINE_multi_string("text", [], "A UTF-8 text file. Repeatable.")
_PROMPTS = flags.DEFINE_multi_string("prompts", [], "A JSON Lines file of strings or token-id lists. Repeatable.")
_LENGTH = flags.DEFINE_integer("length", 4096, "Longer inputs are cut into sequences this long.", lower_bound=2)
_MAX_TOKENS = flags.DEFINE_integer("max_tokens", 8192, "How many tokens of the input to use.", lower_bound=2)
_THRESHOLDS = {
    name: flags.DEFINE_float(name, default, "A candidate past this fails.")
    for name, default in dataclasses.asdict(Thresholds()).items()
}


def _documents() -> list[inputs.Document]:
    documents: list[inputs.Document] = [inputs.read_text(Path(file)) for file in _TEXT.value]
    for file in _PROMPTS.value:
        documents += inputs.read_prompts(Path(file))
    if not documents:
        raise ValueError("there is no input: give --text or --prompts")
    return documents


def _print_row(setting: dict[str, Any], cells: list[str]) -> None:
    name = json.dumps(setting).replace("|", r"\|")
    print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


def _cells(figures: Figures) -> list[str]:
    return [
        f"{figures.perplexity:.4g}",
        f"{figures.perplexity_ratio:.4f}",
        f"{figures.kl:.2e}",
        f"{figures.top1_agreement:.1%}",
        "" if figures.expert_agreement is None else f"{figures.expert_agreement:.1%}",
    ]


@command
def main() -> int:
    logging.getLogger("absl").setLevel(logging.WARNING)  # Orbax narrates every array
    baseline_setting = inputs.parse_setting(_BASELINE.value)
    candidates = [inputs.parse_setting(text) for text in _CANDIDATE.value]
    thresholds = Thresholds(**{name: flag.value for name, flag in _THRESHOLDS.items()})
    documents = _documents()
    # Resolved once, so that every setting gets the same commit even if the branch moves meanwhile.
    default_source = {"source": _MODEL.value, "revision": resolve_revision(_MODEL.value, _REVISION.value)}

    def arguments(setting: dict[str, Any]) -> dict[str, Any]:
        return setting if "source" in setting else default_source | setting

    # No name holds a model, so each is freed before the next is loaded.
    baseline = Baseline(
        load(**arguments(baseline_setting)), documents, length=_LENGTH.value, max_tokens=_MAX_TOKENS.value
    )
    print(f"| Setting, on {baseline.tokens} tokens | Perplexity | Ratio | KL | Top-1 | Experts | Gate |")
    print("|---|--:|--:|--:|--:|--:|---|")
    _print_row(baseline_setting, [f"{baseline.perplexity:.4g}", "", "", "", "", "baseline"])
    failures = []
    for setting in candidates:
        jax.clear_caches()  # The last model's programs would keep its Engram tables in host memory.
        gc.collect()
        figures = baseline.compare(load(**arguments(setting)))
        breaches = thresholds.breaches(figures)
        _print_row(setting, [*_cells(figures), "fail" if breaches else "pass"])
        failures += [f"Failed: {json.dumps(setting)}: {breach}" for breach in breaches]
    for failure in failures:
        print(failure, file=sys.stderr)
    return _FAILED if failures else 0


if __name__ == "__main__":
    run(main)
