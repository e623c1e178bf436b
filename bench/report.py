"""Rewrites the docs' generated tables and plots from bench/results: `python -m bench.report`."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from absl import app

from bench.gemm_cases import PROJECTIONS
from bench.step_cases import CONTEXT, RANKS, parse
from dsv4jax.config import FLASH, PRO
from dsv4jax.cost import GPUS, CostModel
from dsv4jax.diagnose.profile import Profile
from dsv4jax.diagnose.report import plot as plot_profile
from dsv4jax.parallel.mesh import parse_mesh
from dsv4jax.plan.capacity import largest_batch

ROOT = Path(__file__).parents[1]

type Rows = dict[str, dict[str, Any]]


def read(script: str, key: str = "rows") -> Rows:
    return {row["case"]: row for row in json.loads((ROOT / f"bench/results/{script}.json").read_text())[key]}


def table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in (header, rule, *rows))


def predicted_us(case: str) -> float:
    tensor = RANKS if case.endswith("/1x8") else 1
    costs = CostModel(FLASH, GPUS["H100"], RANKS, exchanges=False, tensor=tensor)
    return 1e6 * sum(costs.seconds(costs.step(*parse(case.removesuffix("/1x8"), tensor))).values())


def _against_floor(row: dict[str, Any]) -> list[str]:
    return [f"{row['us'] / 1e3:.2f}", f"{row['floor_us'] / 1e3:.2f}", f"{row['us'] / row['floor_us']:.2f}x"]


def step() -> str:
    rows = read("step")

    def cells(case: str, row: dict[str, Any]) -> list[str]:
        error = f"{predicted_us(case) / row['us'] - 1:+z.0%}{' *' * row['held_out']}"
        xla = f"{rows[f'{case}/xla']['us'] / 1e3:.0f}" if f"{case}/xla" in rows else ""
        return [f"`{case}`", *_against_floor(row), row["experts_touched"], f"{row['kernels']:,}", xla, error]

    header = ["Case", "Step, ms", "Floor, ms", "Over floor", "Experts", "Kernels", "XLA backend, ms", "Prediction"]
    return table(header, (cells(case, row) for case, row in rows.items() if not case.endswith(("/xla", "/triton"))))


def served() -> str:
    def cells(case: str, row: dict[str, Any]) -> list[object]:
        if row["peer_us"] is None:
            return [f"`{case}`", f"{row['us'] / 1e6:.1f} s", "", "", ""]
        times = (f"{row[key] / 1e3:.2f} ms" for key in ("us", "peer_us"))
        return [f"`{case}`", *times, row["completed"], row["compilations_after_warm_up"]]

    header = ["Case", "Time", "The bare step", "Completed", "Compilations after warm-up"]
    return table(header, (cells(case, row) for case, row in read("served").items()))


def speculation() -> str:
    def cells(case: str, row: dict[str, Any]) -> list[str]:
        rate = row["break_even_acceptance"]
        return [f"`{case}`", *_against_floor(row), f"{row['peer_us'] / 1e3:.2f}", f"{rate:.0%}" if rate else ""]

    header = ["Case", "Round, ms", "Floor, ms", "Over floor", "Plain step, ms", "Break-even acceptance"]
    return table(header, (cells(case, row) for case, row in read("speculation").items()))


def experts() -> str:
    def cells(case: str, row: dict[str, Any]) -> list[object]:
        floor, ours, peer = (f"{row[key]:.1f}" if row[key] else "" for key in ("floor_us", "us", "peer_us"))
        spread, share = " to ".join(f"{us:.0f}" for us in row["range_us"]), f"{row['floor_us'] / row['us']:.1%}"
        return [f"`{case}`", row.get("experts_touched", "all"), floor, ours, spread, peer, share]

    rows = (cells(case, row) for case, row in read("kernels").items() if re.search(r"fp[48]/", case))
    header = ["Case", "Experts touched", "Floor, us", "Time, us", "Range, us", "Humming, us", "Share of the limit"]
    return table(header, rows)


def projections() -> str:
    rows, tokens = read("kernels"), (10, 128, 4096)

    def cells(name: str, format: str, groups: int, n: int, k: int) -> list[str]:
        few, *_, many = timed = [rows[f"{name}/T={count}"] for count in tokens]
        weights = f"{'bf16' if format == 'dense' else 'FP8'} {f'{groups} x ' * (groups > 1)}{n} x {k}"
        rate = 2 * tokens[-1] * groups * n * k / many["us"] / 1e6
        return [f"`{name}`", weights, f"{few['floor_us']:.1f}", *(f"{row['us']:.1f}" for row in timed), f"{rate:.0f}"]

    header = ["Case", "Weights", "Time to read them", *(f"T = {count}" for count in tokens), "TFLOP/s at 4096"]
    return table(header, (cells(name, *shape) for name, shape in PROJECTIONS.items()))


def attention() -> str:
    rows = read("kernels")

    def cells(case: str) -> list[str]:
        row, triton = rows[case], rows.get(f"triton/{case}", {})
        times = (f"{us:.1f}" if us else "" for us in (row["floor_us"], row["us"], row["peer_us"], triton.get("us")))
        return [f"`{case}`", *times, f"{row['peer_us'] / row['us']:.2f}x"]

    # The batches that only the plot shows have no Triton case.
    shown = (case for case in rows if case.startswith("attention_") or f"triton/{case}" in rows)
    header = ["Case", "Floor, us", "Pallas, us", "FlashMLA, us", "Triton, us", "Pallas's speed over FlashMLA"]
    return table(header, (cells(case) for case in shown if rows[case]["peer"] == "FlashMLA"))


def pro() -> str:
    def cells(mesh: str) -> list[str]:
        groups, tensor = parse_mesh(mesh)
        costs = CostModel(PRO, GPUS["H100"], groups * tensor, tensor=tensor)
        return [f"`{mesh}`", f"{costs.weight_bytes() / 1e9:.1f}", f"{largest_batch(costs, CONTEXT):,}"]

    header = ["Mesh of H100s", "Weights on each, GB", "Requests of 8K tokens that fit"]
    return table(header, map(cells, ("8x1", "1x8", "16x1", "2x8", "32x1", "4x8")))


def balance(*keys: str) -> str:
    rows = (row for key in keys for row in read("balance", key).values())
    columns = ("before", "after", "decode_cost_before", "decode_cost_after")
    cells = ([f"`{row['case']}`", *(f"{row[column]:.2f}" for column in columns)] for row in rows)
    return table(["Case", "Load before", "Load after", "Decode cost before", "Decode cost after"], cells)


TABLES: dict[str, Callable[[], str]] = {
    "step": step,
    "served": served,
    "speculation": speculation,
    "attention": attention,
    "experts": experts,
    "projections": projections,
    "pro": pro,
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
    for page in (ROOT / "docs").rglob("*.md"):
        page.write_text(render(page.read_text("utf-8")), "utf-8")
    profile = Profile.from_json(json.loads((ROOT / "docs/diagnosis.json").read_text())["profile"])
    (ROOT / "docs/images/diagnosis.png").write_bytes(plot_profile(profile))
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
