"""Rewrites the tables of docs/performance.md, and its plot, from bench/results: `python -m bench.report`."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from absl import app

ROOT = Path(__file__).parents[1]
PAGE, PLOT = ROOT / "docs/performance.md", ROOT / "docs/images/step.png"
PROFILED = ("decode/C=8", "decode/C=80", "decode/C=1024", "prefill/T=4096")
# The first pattern found in a kernel's name gives its part of the step.
PARTS = {
    "Routed experts": "mxfp4|dispatch|combine",
    "Dense projections and head": "gemm",
    "Attention": "attention",
    "Indexer": "indexer",
    "mHC": "mhc",
    "Compressor and window write": "compress|window",
    "Router, sampling and other": "",
}


def read(script: str) -> dict[str, dict[str, Any]]:
    return {row["case"]: row for row in json.loads((ROOT / f"bench/results/{script}.json").read_text())["rows"]}


def table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in (header, rule, *rows))


def step() -> str:
    rows = read("step")
    return table(
        ["Case", "Step, ms", "Floor, ms", "Over floor", "XLA backend, ms", "Experts touched", "Kernels"],
        (
            [
                f"`{case}`",
                f"{row['us'] / 1e3:.2f}",
                f"{row['floor_us'] / 1e3:.2f}",
                f"{row['us'] / row['floor_us']:.2f}x",
                f"{baseline['us'] / 1e3:.1f}" if (baseline := rows.get(f"{case}/xla")) else "not run",
                row["experts_touched"],
                row["kernels"],
            ]
            for case, row in rows.items()
            if not case.endswith(("/xla", "/triton"))
        ),
    )


def profile() -> str:
    rows = read("step")
    totals = {part: dict.fromkeys(PROFILED, 0.0) for part in PARTS}
    for case in PROFILED:
        for kernel, (_, us) in rows[case]["profile"].items():
            totals[next(part for part, pattern in PARTS.items() if re.search(pattern, kernel))][case] += us
    cells = ([part, *(f"{us / 1e3:.2f}" for us in times.values())] for part, times in totals.items())
    return table(["Kernel time, ms", *(f"`{case}`" for case in PROFILED)], cells)


def served() -> str:
    def cells(case: str, row: dict[str, Any]) -> list[str]:
        if not row["peer_us"]:
            return [f"`{case}`", f"{row['us'] / 1e6:.0f} s", "", ""]
        times = (f"{row[key] / 1e3:.2f} ms" for key in ("us", "peer_us"))
        return [f"`{case}`", *times, f"{row['us'] / row['peer_us']:.2f}x"]

    return table(["Case", "Time", "Bare step", "Ratio"], (cells(*item) for item in read("served").items()))


def kernels() -> str:
    def cells(case: str, row: dict[str, Any]) -> list[str]:
        peer = [row["peer"], f"{row['peer_us']:.1f}", f"{row['peer_us'] / row['us']:.2f}x"] if row["peer_us"] else []
        return [f"`{case}`", f"{row['us']:.1f}", f"{row['floor_us'] / row['us']:.0%}", *(peer or [""] * 3)]

    header = ["Case", "Time, us", "Share of the limit", "Peer", "Peer, us", "Speed over peer"]
    return table(header, (cells(*item) for item in read("kernels").items()))


TABLES: dict[str, Callable[[], str]] = {"step": step, "profile": profile, "served": served, "kernels": kernels}


def render(page: str) -> str:
    """Fills what lies between `<!-- name -->` and `<!-- end -->`."""
    return re.sub(
        r"(?s)<!-- (\w+) -->\n.*?<!-- end -->", lambda m: f"<!-- {m[1]} -->\n{TABLES[m[1]]()}<!-- end -->", page
    )


def plot() -> None:
    from matplotlib.figure import Figure

    rows = {int(m[1]): row for case, row in read("step").items() if (m := re.fullmatch(r"decode/C=(\d+)", case))}
    requests, figure = sorted(rows), Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for key, style, label in (("us", "o-", "dsv4jax"), ("floor_us", ".--", "floor: each needed byte read once")):
        axes.plot(requests, [rows[c][key] / 1e3 for c in requests], style, label=label)
    for c in requests:
        time = rows[c]["us"] / 1e3
        axes.annotate(f"{time:.1f}", (c, time), xytext=(0, 6), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="Requests on a node of 8 GPUs, at 8K context", ylabel="Decode step, ms")
    axes.set(ylim=(0, 1.15 * axes.get_ylim()[1]), title="V4-Flash on one H100 of eight, without the exchange")
    axes.set_xticks(requests, map(str, requests))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=110)


def main(_: list[str]) -> None:
    PAGE.write_text(render(PAGE.read_text("utf-8")), "utf-8")
    plot()


if __name__ == "__main__":
    app.run(main)
