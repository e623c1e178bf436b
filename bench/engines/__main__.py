"""Merges the drivers' runs into engines.json: `python -m bench.engines --runs runs.jsonl`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, flags

from bench.timing import RESULTS

_RUNS = flags.DEFINE_string("runs", None, "The JSON Lines file that the drivers added to.", required=True)
_FOLDER = flags.DEFINE_string("results", str(RESULTS), "The folder for engines.json.")


def merge(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Sets each of our figures beside that of vLLM's quickest setting. An engine's last run counts."""
    peers = {run["engine"]: run for run in runs}
    ours = peers.pop("dsv4jax", None)
    if ours is None or not peers:
        raise app.UsageError("the file needs a run of dsv4jax and at least one of vLLM")
    if others := {run["device"] for run in peers.values()} - {ours["device"]}:
        raise app.UsageError(f"dsv4jax ran on {ours['device']}, but vLLM on {', '.join(others)}")
    rows = []
    for case, figures in ours["cases"].items():
        theirs = {name: run["cases"][case] for name, run in peers.items()}
        best = min(theirs, key=lambda name: theirs[name]["us"])
        rows.append(
            {"case": case, **figures, "floor_us": None, "peer": best, "peer_us": theirs[best]["us"], "peers": theirs}
        )
    versions = {name: version for run in (ours, *peers.values()) for name, version in run["versions"].items()}
    return {"device": ours["device"], "versions": versions, "command": "python -m bench.engines", "rows": rows}


def main(_: list[str]) -> None:
    runs = [json.loads(line) for line in Path(_RUNS.value).read_text().splitlines()]
    (Path(_FOLDER.value) / "engines.json").write_text(json.dumps(merge(runs), indent=1) + "\n")


if __name__ == "__main__":
    app.run(main)
