"""Compares settings of a model on your text, and fails if one strays too far from the baseline.

python -m dsv4jax.quality --text notes.txt --baseline '{"quantize_cache": false}' --candidate '{"quantize_cache": true}'
"""

import json
import logging
import sys
from pathlib import Path
from typing import Any

from absl import app, flags

from dsv4jax.checkpoint.load import load
from dsv4jax.cli.command import command
from dsv4jax.model.model import Model
from dsv4jax.quality import metrics

_MODEL = flags.DEFINE_string("model", "nano", "The `source` of each setting that names none.")
_BASELINE = flags.DEFINE_string("baseline", "{}", "A JSON object of dsv4jax.load's arguments.")
_CANDIDATE = flags.DEFINE_multi_string("candidate", None, "The same, to compare with it. Repeatable.", required=True)
_TEXT = flags.DEFINE_multi_string("text", [], "A UTF-8 text file. Repeatable.")
_PROMPTS = flags.DEFINE_multi_string("prompts", [], "A JSON Lines file of strings or token-id lists. Repeatable.")
_LENGTH = flags.DEFINE_integer("length", 4096, "Longer inputs are cut into sequences this long.", lower_bound=2)
_MAX_TOKENS = flags.DEFINE_integer("max_tokens", 8192, "How much of the input to use.", lower_bound=2)
_THRESHOLDS = {
    name: flags.DEFINE_float(name, default, "A candidate past this fails.")
    for name, default in vars(metrics.Thresholds()).items()
}


def _load(setting: dict[str, Any]) -> Model:
    return load(**{"source": _MODEL.value, **setting})


def _run() -> list[str]:
    """Prints a Markdown table, a row at a time, and returns the breaches."""
    first, *candidates = map(metrics.parse_setting, (_BASELINE.value, *_CANDIDATE.value))
    thresholds = metrics.Thresholds(**{name: flag.value for name, flag in _THRESHOLDS.items()})
    documents: list[metrics.Document] = [metrics.read_text(Path(file)) for file in _TEXT.value]
    documents += [prompt for file in _PROMPTS.value for prompt in metrics.read_prompts(Path(file))]
    if not documents:
        raise ValueError("there is no input: give --text or --prompts")
    baseline = metrics.Baseline(_load(first), documents, _LENGTH.value, _MAX_TOKENS.value)
    print(f"| Setting, on {baseline.tokens} tokens | Perplexity | Ratio | KL | Top-1 | Experts | Gate |")
    print("|---|--:|--:|--:|--:|--:|---|")
    print(f"| `{json.dumps(first)}` | {baseline.perplexity:.4g} | | | | | baseline |", flush=True)
    breaches = []
    for setting in candidates:
        name, f = json.dumps(setting), baseline.compare(_load(setting))
        found = thresholds.breaches(f)
        experts = "" if f.expert_agreement is None else f"{f.expert_agreement:.1%}"
        cells = f"{f.perplexity:.4g} | {f.perplexity_ratio:.4f} | {f.kl:.2e} | {f.top1_agreement:.1%} | {experts}"
        print(f"| `{name}` | {cells} | {'fail' if found else 'pass'} |", flush=True)
        breaches += [f"{name}: {breach}" for breach in found]
    return breaches


@command
def main() -> int:
    logging.getLogger("absl").setLevel(logging.WARNING)  # Orbax narrates every array
    breaches = _run()
    for breach in breaches:
        print(f"Failed: {breach}", file=sys.stderr)
    return 2 if breaches else 0


if __name__ == "__main__":
    app.run(main)
