"""The workload that both drivers run, and the JSON lines that they report. It imports neither engine.

Prefill is one prompt alone, from its submission to its first token.
For decode, the largest batch is prefilled once and timed, and then cut down to each smaller batch in turn.
Sampling is at temperature 1 with no top-k or top-p, and ignores the end of sequence.
"""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int

OUTPUT_TOKENS = 1024  # more than any request makes before the run ends
SETTLE_STEPS = 12  # left out after the batch changes
PREFILL_RUNS = 4  # the first compiles or loads kernels, and is left out
ROUTING_STEPS = 9  # in which the experts touched are counted, after the timed steps

_LAST_PLAIN_TOKEN = 128000  # the ids from here on are markers


def argument_parser(description: str | None, chunk_size: int) -> argparse.ArgumentParser:
    """Returns the flags that both drivers take."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runs", type=Path, required=True, help="A JSON Lines file that the figures are added to.")
    parser.add_argument("--layers", type=int, default=43)
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--prompt_tokens", type=int, default=8192)
    parser.add_argument("--batches", type=_falling_integers, default="1,8,32,64")
    parser.add_argument("--steps", type=int, default=100, help="Decode steps to time at each batch size.")
    parser.add_argument("--chunk_size", type=int, default=chunk_size, help="Most prompt tokens in one step.")
    return parser


def _falling_integers(text: str) -> list[int]:
    return sorted(map(int, text.split(",")), reverse=True)


def prompt(index: int, length: int) -> list[int]:
    """Returns the random token ids of one request."""
    return np.random.default_rng(index).integers(3, _LAST_PLAIN_TOKEN, length).tolist()


class Report:
    """Collects one engine's figures, and writes them only once the run is known to be sound."""

    def __init__(self, args: argparse.Namespace, engine: str, device: str, versions: dict[str, str]):
        self._args = args
        self._run: dict[str, Any] = {"engine": engine, "device": device, "versions": versions, "cases": {}}

    def prefill(self, seconds: Sequence[float]) -> None:
        """Takes the time to the first token of each of the `PREFILL_RUNS`."""
        median = float(np.median(seconds[1:]))
        self._add(f"prefill/{self._args.prompt_tokens}", us=round(median * 1e6, 1), chunk_size=self._args.chunk_size)

    def decode(
        self, batch: int, stamps: Sequence[float], rows: Int[np.ndarray, "steps layers experts"], k: int
    ) -> None:
        """Takes the clock after each timed step, and how many rows each expert had in some later steps."""
        experts = rows.shape[-1]
        self._add(
            f"decode/B={batch}",
            us=round(float(np.diff(stamps).mean()) * 1e6, 1),
            experts_touched=round(float((rows > 0).sum(-1).mean()), 1),
            experts_touched_if_even=round(experts * (1 - (1 - k / experts) ** batch), 1),
        )

    def finish(self, logit: float) -> None:
        """Takes a value that is finite only if the last step's logits were. NaN routes unevenly, and so runs fast."""
        if not math.isfinite(logit):
            raise ArithmeticError("the logits are not finite, so the times mean nothing")
        with self._args.runs.open("a") as file:
            print(json.dumps(self._run), file=file)

    def _add(self, case: str, **figures: float) -> None:
        self._run["cases"][case] = figures
        print(self._run["engine"], case, figures, flush=True)
