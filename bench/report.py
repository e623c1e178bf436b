"""Rewrites the docs' generated tables and plots from bench/results: `python -m bench.report`."""

import itertools
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from absl import app

from bench.fit import predicted
from bench.gemm_cases import PROJECTIONS
from bench.step_cases import CONTEXT, FITTED, RANKS
from bench.timing import Row
from dsv4jax.config import PRO
from dsv4jax.cost import GPUS, CostModel
from dsv4jax.diagnose.profile import Profile
from dsv4jax.diagnose.report import plot as plot_profile
from dsv4jax.parallel.mesh import parse_mesh
from dsv4jax.plan.capacity import largest_batch

ROOT = Path(__file__).parents[1]
_GPU_PRICE = 2.0  # for an hour, as `plan` has by default


def read(script: str, key: str = "rows") -> dict[str, Row]:
    return {row["case"]: row for row in json.loads((ROOT / f"bench/results/{script}.json").read_text())[key]}


def table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in (header, rule, *rows))


def _against_roofline(row: Row) -> list[str]:
    return [f"{row['us'] / 1e3:.2f}", f"{row['floor_us'] / 1e3:.2f}", f"{row['us'] / row['floor_us']:.2f}x"]


def _optional_us(us: float | None) -> str:
    return f"{us:.1f}" if us else ""


def engines() -> str:
    """Our times beside each of vLLM's settings."""
    rows = read("engines")
    settings = list(next(iter(rows.values()))["peers"])

    def cells(case: str, row: Row) -> list[str]:
        times = [row["us"], *(row["peers"][setting]["us"] for setting in settings)]
        return [f"`{case}`", *(f"{us / 1e3:.2f}" for us in times), f"{row['peer_us'] / row['us']:.2f}x"]

    header = ["Case", "dsv4jax, ms", *(f"{setting}, ms" for setting in settings), "Speed over vLLM's best"]
    return table(header, itertools.starmap(cells, rows.items()))


def headline() -> str:
    """The README's comparison with vLLM's quickest setting."""

    def cells(case: str, row: Row) -> list[str]:
        size = int(re.findall(r"\d+", case)[0])
        times = (row["us"], row["peer_us"])
        if case.startswith("decode"):
            name = f"Decode at batch {size}"
            figures = [f"{us / 1e3:.2f} ms a token" for us in times]
        else:
            name = f"Prefill of {size:,} tokens"
            figures = [f"{size * 1e6 / us:,.0f} tokens/s" for us in times]
        return [name, *figures, f"{row['peer_us'] / row['us']:.2f}x"]

    return table(["Case", "dsv4jax", "vLLM's best", "Speed-up"], itertools.starmap(cells, read("engines").items()))


def step() -> str:
    rows = {case: row for case, row in read("step").items() if not case.startswith("v41/")}

    def cells(case: str, row: Row) -> list[str]:
        error = f"{1e6 * predicted(case).step_s / row['us'] - 1:+z.0%}"
        if case not in FITTED:
            error += " *"
        xla = f"{rows[f'{case}/xla']['us'] / 1e3:.0f}" if f"{case}/xla" in rows else ""
        return [f"`{case}`", *_against_roofline(row), row["experts_touched"], f"{row['kernels']:,}", xla, error]

    header = ["Case", "Step, ms", "Roofline, ms", "Over it", "Experts", "Kernels", "XLA backend, ms", "Prediction"]
    return table(header, (cells(case, row) for case, row in rows.items() if not case.endswith(("/xla", "/triton"))))


def v41() -> str:
    rows = read("step")

    def cells(case: str, row: Row) -> list[str]:
        host = f"{rows[f'{case}/host']['us'] / 1e3:.2f}" if f"{case}/host" in rows else ""
        return [f"`{case}`", *_against_roofline(row), row["experts_touched"], f"{row['kernels']:,}", host]

    header = ["Case", "Step, ms", "Roofline, ms", "Over it", "Experts", "Kernels", "With tables on the host, ms"]
    steps = (case for case in rows if re.fullmatch(r"v41/(decode|prefill)/[^/]+(/fp8)?", case))
    return table(header, (cells(case, rows[case]) for case in steps))


def skipping() -> str:
    def cells(case: str, row: Row) -> list[str]:
        times = (f"{row[column] / 1e3:,.0f}" for column in ("us", "peer_us"))
        return [f"`{case}`", *times, f"{row['peer_us'] / row['us']:.2f}x"]

    rows = (cells(case, row) for case, row in read("step").items() if case.startswith("v41/prompt/"))
    return table(["Case", "With skipping, ms", "Without, ms", "Speed-up"], rows)


def loading() -> str:
    def cells(case: str, row: Row) -> list[str]:
        figures = (row["us"] / 1e6, row["gb_per_s"], row["peak_rss_gb"], row["device_scratch_gb"])
        return [f"`{case}`", *(f"{figure:.1f}" for figure in figures)]

    header = ["Case", "Time, s", "GB/s", "Peak host memory, GB", "GPU memory for packing, GB"]
    return table(header, (cells(case, row) for case, row in read("loading").items() if case.startswith("load/")))


def rollouts() -> str:
    def cells(case: str, row: Row) -> list[str]:
        gaps = (f"{row[column]:.4f}" for column in ("mean_gap", "p99_gap", "max_gap"))
        shares = (f"{row[column]:.1%}" for column in ("other_experts", "other_selections"))
        return [f"`{case}`", *gaps, f"{row['kl']:.1e}", *shares]

    header = ["Case", "Mean gap", "99th percentile", "Largest", "KL", "Other experts", "Other selections"]
    return table(header, (cells(case, row) for case, row in read("rollouts").items()))


def eight_ranks() -> str:
    def cells(case: str, row: Row) -> list[str]:
        errors = (row[column] for column in ("median_error", "worst_request_median_error", "max_median_error"))
        return [f"`{case}`", f"{row['tokens']:,}", *(f"{error:.3f}" for error in errors)]

    header = ["Case", "Logprobs", "Median error", "The worst request's median", "Limit"]
    return table(header, itertools.starmap(cells, read("eight_ranks").items()))


def node_headline() -> str:
    """The README's part of the node's replay."""

    def cells(case: str, row: Row) -> list[str]:
        peer = f"{row['peer_us'] / 1e3:.1f} ms" if row["peer_us"] else ""
        return [case.partition("=")[2], f"{row['us'] / 1e3:.1f} ms", f"{row['first_token_us'] / 1e3:.0f} ms", peer]

    rows = (cells(case, row) for case, row in read("node").items() if re.fullmatch(r"replay/C=\d+", case))
    return table(["Requests at once", "A token, estimated", "First token, estimated", "A token in SGLang"], rows)


def served() -> str:
    def cells(case: str, row: Row) -> list[object]:
        if case.startswith("start/"):
            return [f"`{case}`", f"{row['us'] / 1e6:.1f} s, {row['loading_us'] / 1e6:.1f} of them loading", "", ""]
        return [f"`{case}`", f"{row['us'] / 1e3:.2f} ms a token", row["completed"], row["compilations_after_warm_up"]]

    header = ["Case", "Time", "Completed", "Compilations after warm-up"]
    return table(header, itertools.starmap(cells, read("served").items()))


def node() -> str:
    """The replay of a node, with and without context-parallel prefill."""

    def cells(case: str, row: Row) -> list[str]:
        times = (f"{row[column] / 1e3:,.0f}" for column in ("first_token_us", "longest_token_us"))
        peer = f"{row['peer_us'] / 1e3:.1f}" if row["peer_us"] else ""
        return [f"`{case}`", f"{row['us'] / 1e3:.1f}", *times, f"{row['real_share']:.0%}", peer]

    header = ["Case", "Token, ms", "First token, ms", "Longest token, ms", "Real share", "SGLang's token, ms"]
    return table(header, (cells(case, row) for case, row in read("node").items() if case.startswith("replay/")))


def node_prompt() -> str:
    rows = (row for case, row in read("node").items() if case.startswith("prompt/"))
    cells = ([f"`{row['case']}`", f"{row['us'] / 1e3:.1f}", f"{row['first_token_us'] / 1e3:.1f}"] for row in rows)
    return table(["Case", "Without the exchange, ms", "With it, ms"], cells)


def node_plan() -> str:
    rows = (row for case, row in read("node").items() if re.fullmatch(r"replay/C=\d+", case))
    columns = ("us", "planned_us", "first_token_us", "planned_first_token_us")
    cells = ([f"`{row['case']}`", *(f"{row[column] / 1e3:.1f}" for column in columns)] for row in rows)
    return table(["Case", "Token, ms", "By `plan`", "First token, ms", "By `plan`"], cells)


def node_steps() -> str:
    parts = ("attention", "indexer", "experts", "dense", "rest", "idle")

    def cells(case: str, row: Row) -> list[str]:
        times = (row["us"], *(row["parts_us"][part] for part in parts))
        return [f"`{case}`", *(f"{us / 1e3:.1f}" for us in times)]

    rows = (cells(case, row) for case, row in read("node").items() if case.startswith("step/"))
    return table(["Case", "Step, ms", *map(str.capitalize, parts)], rows)


def agents() -> str:
    def cells(case: str, row: Row) -> list[str]:
        shares = (f"{row[column]:.1%}" for column in ("hit_rate", "restored_share"))
        times = (f"{row[column] / 1e3:,.0f}" for column in ("prefill_us", "first_token_us", "token_us"))
        price = 1000 * RANKS * _GPU_PRICE / 3600 * row["us"] / 1e6
        return [f"`{case}`", *shares, *times, f"{1e6 / row['us']:.1f}", f"{price:.2f}"]

    header = ["Case", "Hit rate", "From the host", "Prefill, ms", "First token, ms", "Token, ms", "Turns/s", "Price"]
    return table(header, itertools.starmap(cells, read("agents").items()))


def restore() -> str:
    def cells(case: str, row: Row) -> list[str]:
        times = (f"{row[column] / 1e3:,.0f}" for column in ("us", "floor_us", "peer_us"))
        return [f"`{case}`", *times, f"{row['peer_us'] / row['us']:.0f}x"]

    rows = (cells(case, row) for case, row in read("transfer").items() if case.startswith("restore/"))
    return table(["Case", "First token, ms", "Still on the rank, ms", "Recomputed, ms", "Sooner by"], rows)


def spill() -> str:
    def cells(case: str, row: Row) -> list[str]:
        times = (f"{row[column] / 1e3:.2f}" for column in ("us", "peer_us"))
        return [f"`{case}`", *times, f"{row['us'] / row['peer_us'] - 1:.1%}"]

    rows = (cells(case, row) for case, row in read("transfer").items() if case.startswith("spill"))
    return table(["Case", "Decode step, ms", "With no spill, ms", "Slower by"], rows)


def handover() -> str:
    columns = {
        "us": "Added, ms",
        "alone_us": "One server's first token, ms",
        "export_us": "Export, ms",
        "decode_us": "Decode server, ms",
        "pull_us": "Its pull, ms",
    }
    cases = {case: row for case, row in read("transfer").items() if case.startswith("handover/")}
    rows = ([f"`{case}`", *(f"{row[column] / 1e3:.1f}" for column in columns)] for case, row in cases.items())
    return table(["Case", *columns.values()], rows)


def speculation() -> str:
    def cells(case: str, row: Row) -> list[str]:
        rate = row["break_even_acceptance"]
        return [f"`{case}`", *_against_roofline(row), f"{row['peer_us'] / 1e3:.2f}", f"{rate:.0%}" if rate else ""]

    header = ["Case", "Round, ms", "Roofline, ms", "Over it", "Plain step, ms", "Break-even acceptance"]
    return table(header, itertools.starmap(cells, read("speculation").items()))


def experts() -> str:
    def cells(case: str, row: Row) -> list[object]:
        return [
            f"`{case}`",
            row.get("experts_touched", "all"),
            _optional_us(row["floor_us"]),
            _optional_us(row["us"]),
            " to ".join(f"{us:.0f}" for us in row["range_us"]),
            _optional_us(row["peer_us"]),
            f"{row['floor_us'] / row['us']:.1%}",
        ]

    header = ["Case", "Experts touched", "Roofline, us", "Time, us", "Range, us", "Humming, us", "Share of the limit"]
    return table(header, (cells(case, row) for case, row in read("kernels").items() if re.search(r"fp[48]/", case)))


def projections() -> str:
    rows = read("kernels")
    tokens = (10, 128, 4096)

    def cells(name: str, format: str, groups: int, n: int, k: int) -> list[str]:
        timed = [rows[f"{name}/T={count}"] for count in tokens]
        weights = f"{'bf16' if format == 'dense' else 'FP8'} {f'{groups} x ' * (groups > 1)}{n} x {k}"
        tflops = 2 * tokens[-1] * groups * n * k / timed[-1]["us"] / 1e6
        times = [timed[0]["floor_us"], *(row["us"] for row in timed)]
        return [f"`{name}`", weights, *(f"{us:.1f}" for us in times), f"{tflops:.0f}"]

    header = ["Case", "Weights", "Time to read them", *(f"T = {count}" for count in tokens), "TFLOP/s at 4096"]
    return table(header, (cells(name, *shape) for name, shape in PROJECTIONS.items()))


def fp8_gemms() -> str:
    def cells(case: str, row: Row) -> list[str]:
        times = (row["floor_us"], row["us"], row["peer_us"])
        return [f"`{case}`", *map(_optional_us, times), f"{row['peer_us'] / row['us']:.2f}x"]

    header = ["Case", "Roofline, us", "Ours, us", "DeepGEMM, us", "Our speed over DeepGEMM"]
    return table(header, (cells(case, row) for case, row in read("kernels").items() if case.startswith("a8/")))


def train() -> str:
    def cells(case: str, row: Row) -> list[object]:
        times = (f"{row[column] / 1e3:,.0f}" for column in ("peer_us", "us"))
        return [f"`{case}`", *times, f"{row['us'] / row['peer_us']:.1f}x", row["peak_gb"]]

    header = ["Case", "Forward pass, ms", "Loss and gradient, ms", "Over the forward pass", "Memory with weights, GB"]
    return table(header, (cells(case, row) for case, row in read("train").items()))


def attention() -> str:
    rows = read("kernels")

    def cells(case: str) -> list[str]:
        row = rows[case]
        times = (row["floor_us"], row["us"], row["peer_us"], rows.get(f"triton/{case}", {}).get("us"))
        return [f"`{case}`", *map(_optional_us, times), f"{row['peer_us'] / row['us']:.2f}x"]

    # The batches that only the plot shows have no Triton case.
    shown = (case for case in rows if case.startswith("attention_") or f"triton/{case}" in rows)
    header = ["Case", "Roofline, us", "Pallas, us", "FlashMLA, us", "Triton, us", "Pallas's speed over FlashMLA"]
    return table(header, (cells(case) for case in shown if rows[case]["peer"] == "FlashMLA"))


def pro() -> str:
    def cells(mesh: str) -> list[str]:
        dp_size, tp_size = parse_mesh(mesh)
        costs = CostModel(PRO, GPUS["H100"], dp_size * tp_size, tp_size=tp_size)
        return [f"`{mesh}`", f"{costs.weight_bytes() / 1e9:.1f}", f"{largest_batch(costs, CONTEXT):,}"]

    header = ["Mesh of H100s", "Weights on each, GB", "Requests of 8K tokens that fit"]
    return table(header, map(cells, ("8x1", "1x8", "16x1", "2x8", "32x1", "4x8")))


def balance(*keys: str) -> str:
    rows = (row for key in keys for row in read("balance", key).values())
    columns = ("before", "after", "decode_cost_before", "decode_cost_after")
    cells = ([f"`{row['case']}`", *(f"{row[column]:.2f}" for column in columns)] for row in rows)
    return table(["Case", "Load before", "Load after", "Decode cost before", "Decode cost after"], cells)


TABLES: dict[str, Callable[[], str]] = {
    "headline": headline,
    "engines": engines,
    "step": step,
    "v41": v41,
    "skipping": skipping,
    "loading": loading,
    "eight_ranks": eight_ranks,
    "node_headline": node_headline,
    "served": served,
    "rollouts": rollouts,
    "node": node,
    "node_prompt": node_prompt,
    "node_plan": node_plan,
    "node_steps": node_steps,
    "agents": agents,
    "restore": restore,
    "spill": spill,
    "handover": handover,
    "speculation": speculation,
    "attention": attention,
    "experts": experts,
    "projections": projections,
    "fp8_gemms": fp8_gemms,
    "train": train,
    "pro": pro,
    "placement": lambda: balance("rows", "variations"),
    "admission": lambda: balance("admission"),
}


def render(page: str) -> str:
    """Fills what lies between `<!-- name -->` and `<!-- end -->`."""
    return re.sub(
        r"(?s)<!-- (\w+) -->\n.*?<!-- end -->", lambda m: f"<!-- {m[1]} -->\n{TABLES[m[1]]()}<!-- end -->", page
    )


def pages() -> list[Path]:
    """Returns the pages that may hold a generated table."""
    return [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def plot(name: str, *, script: str, pattern: str, lines: dict[str, str], unit_us: float, **settings: str) -> None:
    """Draws the `lines`, by column and label, against the number in the cases that match `pattern`."""
    from matplotlib.figure import Figure

    matches = ((re.fullmatch(pattern, case), row) for case, row in read(script).items())
    rows = {int(match[1]): row for match, row in matches if match}
    sizes = sorted(rows)
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for column, label in lines.items():
        style = ".--" if column == "floor_us" else "o-"
        axes.plot(sizes, [rows[size][column] / unit_us for size in sizes], style, label=label)
    axes.set(ylim=(0, None), **settings)
    if axes.get_xscale() == "log":
        axes.set_xticks(sizes, map(str, sizes))
        axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(ROOT / f"docs/images/{name}.png", dpi=110)


def main(_: list[str]) -> None:
    for page in pages():
        page.write_text(render(page.read_text("utf-8")), "utf-8")
    profile = Profile.from_json(json.loads((ROOT / "docs/diagnosis.json").read_text())["profile"])
    (ROOT / "docs/images/diagnosis.png").write_bytes(plot_profile(profile))
    plot(
        "step",
        script="step",
        pattern=r"decode/C=(\d+)",
        lines={"us": "dsv4jax", "floor_us": "roofline: each needed byte read once"},
        unit_us=1e3,
        title="V4-Flash on one H100 of eight, without the exchange",
        xscale="log",
        xlabel="Requests on a node of 8 GPUs, at 8K context",
        ylabel="Decode step, ms",
    )
    plot(
        "attention",
        script="kernels",
        pattern=r"attention/T=(\d+)",
        lines={"us": "dsv4jax", "peer_us": "FlashMLA", "floor_us": "roofline"},
        unit_us=1,
        title="Sparse attention on an H100, 640 keys a token",
        xlabel="Tokens",
        ylabel="Time, us",
    )


if __name__ == "__main__":
    app.run(main)
