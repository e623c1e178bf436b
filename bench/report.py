"""Rewrites the docs' generated tables and plots from bench/results: `python -m bench.report`."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from absl import app

from bench.step_cases import RANKS, parse
from dsv4jax.config import FLASH
from dsv4jax.cost import GPUS, CostModel

ROOT = Path(__file__).parents[1]

type Rows = dict[str, dict[str, Any]]


def read(script: str, key: str = "rows") -> Rows:
    return {row["case"]: row for row in json.loads((ROOT / f"bench/results/{script}.json").read_text())[key]}


def table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in (header, rule, *rows))


def predicted_us(case: str) -> float:
    costs = CostModel(FLASH, GPUS["H100"], RANKS, exchanges=False)
    return 1e6 * sum(costs.seconds(costs.step(*parse(case))).values())


def step() -> str:
    def cells(case: str, row: dict[str, Any]) -> list[str]:
        times = (f"{row[key] / 1e3:.2f}" for key in ("us", "floor_us"))
        error = f"{predicted_us(case) / row['us'] - 1:+.0%}{' *' * row['held_out']}"
        return [f"`{case}`", *times, f"{row['us'] / row['floor_us']:.2f}x", error]

    rows = (cells(case, row) for case, row in read("step").items() if not case.endswith(("/xla", "/triton")))
    return table(["Case", "Step, ms", "Floor, ms", "Over floor", "Prediction's error"], rows)


def attention() -> str:
    rows = read("kernels")

    def cells(case: str) -> list[str]:
        row, triton = rows[case], rows[f"triton/{case}"]
        times = (f"{us:.1f}" for us in (row["floor_us"], row["us"], row["peer_us"], triton["us"]))
        return [f"`{case}`", *times, f"{row['peer_us'] / row['us']:.2f}x"]

    header = ["Case", "Floor, us", "Pallas, us", "FlashMLA, us", "Triton, us", "Pallas's speed over FlashMLA"]
    return table(header, (cells(case) for case in rows if "attention" in case and f"triton/{case}" in rows))


def balance(*keys: str) -> str:
    rows = (row for key in keys for row in read("balance", key).values())
    columns = ("before", "after", "decode_cost_before", "decode_cost_after")
    cells = ([f"`{row['case']}`", *(f"{row[column]:.2f}" for column in columns)] for row in rows)
    return table(["Case", "Load before", "Load after", "Decode cost before", "Decode cost after"], cells)


TABLES: dict[str, Callable[[], str]] = {
    "step": step,
    "attention": attention,
    "placement": lambda: balance("rows", "variations"),
    "admission": lambda: balance("admission"),
}


def render(page: str) -> str:
    """Fills what lies between `<!-- name -->` and `<!-- end -->`."""
    return re.sub(
        r"(?s)<!-- (\w+) -->\n.*?<!-- end -->", lambda m: f"<!-- {m[1]} -->\n{TABLES[m[1]]()}<!-- end -->", page
    )


def plot(name: str, script: str, pattern: str, lines: dict[str, str], unit_us: float, **settings: str) -> None:
    """Draws the `lines`, by column and label, against the number in the cases that match `pattern`."""
    from matplotlib.figure import Figure

    rows = {int(m[1]): row for case, row in read(script).items() if (m := re.fullmatch(pattern, case))}
    sizes, figure = sorted(rows), Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for column, label in lines.items():
        axes.plot(sizes, [rows[n][column] / unit_us for n in sizes], ".--" if "floor" in column else "o-", label=label)
    axes.set(ylim=(0, None), **settings)
    if axes.get_xscale() == "log":
        axes.set_xticks(sizes, map(str, sizes))
        axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(ROOT / f"docs/images/{name}.png", dpi=110)


def main(_: list[str]) -> None:
    for page in (ROOT / "docs").glob("*.md"):
        page.write_text(render(page.read_text("utf-8")), "utf-8")
    plot(
        "step", "step", r"decode/C=(\d+)", {"us": "dsv4jax", "floor_us": "floor: each needed byte read once"}, 1e3,
        title="V4-Flash on one H100 of eight, without the exchange", xscale="log",
        xlabel="Requests on a node of 8 GPUs, at 8K context", ylabel="Decode step, ms",
    )  # fmt: skip
    plot(
        "attention", "kernels", r"attention/T=(\d+)", {"us": "dsv4jax", "peer_us": "FlashMLA", "floor_us": "floor"}, 1,
        title="Sparse attention on an H100, 640 keys a token", xlabel="Tokens", ylabel="Time, us",
    )  # fmt: skip


if __name__ == "__main__":
    app.run(main)
