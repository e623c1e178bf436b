"""A diagnosis as text, and as one HTML file."""

import base64
import html
import io
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dsv4jax.diagnose.profile import Profile
from dsv4jax.diagnose.verdict import PART_NAMES, Verdict

_STYLE = """body { font: 15px/1.5 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse } th, td { padding: .25em .8em; border-bottom: 1px solid #ddd; text-align: left }
th, td:not(:last-child) { white-space: nowrap }
.number { text-align: right; font-variant-numeric: tabular-nums } img { max-width: 100% }"""


class _Section(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    numbers: range = range(0)  # the columns to align right


def _summary(profile: Profile, verdict: Verdict) -> list[str]:
    part = PART_NAMES.get(verdict.limit)
    limit = f"{part}, its largest part; no fault was found" if part else verdict.limit
    ceiling = {
        True: "Kernel tuning has hit its ceiling.",
        False: "Kernel tuning has not hit its ceiling.",
        None: "This device's limits are not known, so the kernels are not judged.",
    }[verdict.kernels_at_ceiling]
    rank = " One rank ran alone, with random weights, so the exchange is left out." if profile.one_rank else ""
    return [
        f"{profile.model} on {profile.devices} x {profile.device_kind}, {profile.backend} backend, "
        f"{profile.context:,} tokens of context.{rank}",
        f"At {verdict.batch} requests the deployment is limited by {limit}. {ceiling}",
    ]


def _sections(profile: Profile, verdict: Verdict, gpu_price: float) -> list[_Section]:
    names, fit = list(verdict.parts), verdict.attention
    levers = [[f"{lever.gain:+.0%}", lever.kind, lever.action] for lever in verdict.levers]
    parts = [
        [name, f"{p.ms:.2f}", f"{p.fixed_ms:.2f}", f"{1e3 * p.per_request_ms:.1f}"]
        + ([f"{p.floor_ms:.2f}", f"{p.ms / p.floor_ms:.1f}x"] if p.floor_ms else ["", ""])
        for name, p in verdict.parts.items()
    ]
    points = [[str(p.batch), *(f"{ms:.2f}" for ms in (p.step_ms, *p.parts_ms.values()))] for p in profile.points]
    occupancy = "blocks an SM: {blocks_per_sm}; warps an SM: {warps_per_sm}; waves {wave_fill:.0%} full"
    source = "recorded traffic" if profile.counts_from_traffic else "synthetic requests"
    figures = [
        ["Step", f"{verdict.step_ms:.2f} ms"],
        ["Throughput", f"{verdict.tokens_per_s_per_gpu:,.0f} tokens/s a GPU"],
        ["Cost", f"{verdict.price_per_million_tokens:.3f} a million output tokens, at {gpu_price:.2f} a GPU-hour"],
        ["Attention", occupancy.format(**fit) if fit else "no GPU kernel"],
        ["Expert imbalance", f"the busiest device has {verdict.token_imbalance:.2f}x the mean, on {source}"],
        ["Cache headroom", f"{verdict.cache_requests - verdict.batch:,} more requests of this length"],
    ]
    columns = ["Part", "Time, ms", "Fixed, ms", "Added request, us", "Floor, ms", "Over floor"]
    return [
        _Section("Levers", ["Predicted gain", "Kind", "What to do"], levers, range(1)),
        _Section(f"At {verdict.batch} requests", ["Figure", "Value"], figures),
        _Section("Parts of the step", columns, parts, range(1, 6)),
        _Section("Time by batch, ms", ["Requests", "Step", *names], points, range(2 + len(names))),
    ]


def show(profile: Profile, verdict: Verdict, gpu_price: float) -> None:
    console = Console(width=110)
    for line in _summary(profile, verdict):
        console.print(Text(line))
    for section in _sections(profile, verdict, gpu_price):
        table = Table(title=f"\n{section.title}", title_justify="left", box=None)
        for index, name in enumerate(section.header):
            table.add_column(name, justify="right" if index in section.numbers else "left")
        for row in section.rows:
            table.add_row(*map(Text, row))
        console.print(table)


def to_html(profile: Profile, verdict: Verdict, gpu_price: float) -> str:
    def cells(tag: str, row: list[str], numbers: range) -> str:
        styles = (' class="number"' * (index in numbers) for index in range(len(row)))
        return (
            f"<tr>{''.join(f'<{tag}{s}>{html.escape(text)}</{tag}>' for s, text in zip(styles, row, strict=True))}</tr>"
        )

    page = ["<!doctype html>", '<html lang="en"><meta charset="utf-8"><title>dsv4jax diagnosis</title>']
    page += [f"<style>{_STYLE}</style>", "<h1>dsv4jax diagnosis</h1>"]
    page += [f"<p>{html.escape(line)}</p>" for line in _summary(profile, verdict)]
    for title, header, rows, numbers in _sections(profile, verdict, gpu_price):
        page += [f"<h2>{title}</h2><table>", cells("th", header, numbers)]
        page += [*(cells("td", row, numbers) for row in rows), "</table>"]
    picture = base64.b64encode(plot(profile)).decode()
    alt = "The step's parts stacked against the batch, and a heat map of each expert's load"
    return "\n".join([*page, f'<p><img alt="{alt}" src="data:image/png;base64,{picture}"></p></html>\n'])


def plot(profile: Profile) -> bytes:
    """A PNG."""
    from matplotlib.figure import Figure

    figure, batches = Figure(figsize=(9, 7.5), layout="constrained"), [point.batch for point in profile.points]
    stack, heat = figure.subplots(2, height_ratios=(3, 2))
    names = list(profile.points[0].parts_ms)
    stack.stackplot(batches, [[point.parts_ms[name] for point in profile.points] for name in names], labels=names)
    stack.set(xscale="log", xlabel="Requests", ylabel="Decode step, ms", xlim=(batches[0], batches[-1]))
    stack.set_xticks(batches, map(str, batches))
    stack.minorticks_off()
    stack.legend(loc="upper left", bbox_to_anchor=(1, 1), reverse=True, frameon=False)
    counts = np.array(profile.counts)
    loads = counts / np.maximum(counts.mean(1, keepdims=True), 1e-9)
    image = heat.imshow(loads, aspect="auto", interpolation="nearest", vmin=0, vmax=max(np.quantile(loads, 0.995), 2))
    heat.set(xlabel="Expert", ylabel="Layer")
    figure.colorbar(image, label="Tokens over the layer's mean")
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=100)
    return buffer.getvalue()
