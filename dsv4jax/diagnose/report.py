"""Shows a diagnosis as text, and saves it as JSON and as one HTML file."""

import base64
import html
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dsv4jax.diagnose.profile import PARTS, Profile
from dsv4jax.diagnose.verdict import PART_NAMES, Verdict

_STYLE = """body { font: 15px/1.5 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse } th, td { padding: .25em .8em; border-bottom: 1px solid #ddd; text-align: left }
th, td:not(:last-child) { white-space: nowrap }
.number { text-align: right; font-variant-numeric: tabular-nums } img { max-width: 100% }"""
_PLOT_DESCRIPTION = "The step's parts stacked against the batch, and a heat map of each expert's load"
_CEILING_SENTENCES = {
    True: "Kernel tuning has hit its ceiling.",
    False: "Kernel tuning has not hit its ceiling.",
    None: "This device's rates are not known, so the kernels are not judged.",
}


class _Section(NamedTuple):
    """One table of the report."""

    title: str
    header: list[str]
    rows: list[list[str]]
    number_columns: range = range(0)  # they are aligned to the right


def show(profile: Profile, verdict: Verdict, gpu_price: float) -> None:
    """Prints the report. `gpu_price` is the one with which the verdict was judged."""
    console = Console(width=110)
    for line in _summary(profile, verdict):
        console.print(Text(line))
    for section in _sections(profile, verdict, gpu_price):
        table = Table(title=f"\n{section.title}", title_justify="left", box=None)
        for index, name in enumerate(section.header):
            table.add_column(name, justify="right" if index in section.number_columns else "left")
        for row in section.rows:
            table.add_row(*map(Text, row))
        console.print(table)


def save(stem: str, profile: Profile, verdict: Verdict, *, gpu_price: float) -> None:
    """Writes `<stem>.json` and `<stem>.html`. If either cannot be written, any earlier pair is left as it was."""
    both = {"verdict": verdict.to_json(), "profile": profile.to_json()}
    page = to_html(profile, verdict, gpu_price)
    _replace_files({Path(f"{stem}.json"): json.dumps(both) + "\n", Path(f"{stem}.html"): page})


def to_html(profile: Profile, verdict: Verdict, gpu_price: float) -> str:
    """Returns the report as a page that needs no other file."""
    page = [
        "<!doctype html>",
        '<html lang="en"><meta charset="utf-8"><title>dsv4jax diagnosis</title>',
        f"<style>{_STYLE}</style>",
        "<h1>dsv4jax diagnosis</h1>",
    ]
    page += [f"<p>{html.escape(line)}</p>" for line in _summary(profile, verdict)]
    for section in _sections(profile, verdict, gpu_price):
        page.append(f"<h2>{section.title}</h2><table>")
        page.append(_html_row("th", section.header, section.number_columns))
        page += [_html_row("td", row, section.number_columns) for row in section.rows]
        page.append("</table>")
    picture = base64.b64encode(plot(profile)).decode()
    page.append(f'<p><img alt="{_PLOT_DESCRIPTION}" src="data:image/png;base64,{picture}"></p></html>\n')
    return "\n".join(page)


def plot(profile: Profile) -> bytes:
    """Returns a PNG of the step's parts against the batch size, above a heat map of the experts' load."""
    from matplotlib.figure import Figure  # only the plot extra installs it

    figure = Figure(figsize=(9, 7.5), layout="constrained")
    step_axes, load_axes = figure.subplots(2, height_ratios=(3, 2))

    batches = [point.batch for point in profile.points]
    step_axes.stackplot(batches, [[point.parts_ms[name] for point in profile.points] for name in PARTS], labels=PARTS)
    step_axes.set(xscale="log", xlabel="Requests", ylabel="Decode step, ms", xlim=(batches[0], batches[-1]))
    step_axes.set_xticks(batches, map(str, batches))
    step_axes.minorticks_off()
    step_axes.legend(loc="upper left", bbox_to_anchor=(1, 1), reverse=True, frameon=False)

    counts = np.array(profile.counts)
    loads = counts / np.maximum(counts.mean(axis=1, keepdims=True), 1e-9)
    brightest = max(np.quantile(loads, 0.995), 2)  # so that one busy expert does not darken all the others
    image = load_axes.imshow(loads, aspect="auto", interpolation="nearest", vmin=0, vmax=brightest)
    load_axes.set(xlabel="Expert", ylabel="Layer")
    figure.colorbar(image, label="Tokens over the layer's mean")

    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=100)
    return png.getvalue()


def _summary(profile: Profile, verdict: Verdict) -> list[str]:
    deployment = (
        f"{profile.model} on {profile.devices} x {profile.device_kind}, {profile.backend} backend, "
        f"{profile.context:,} tokens of context."
    )
    if profile.one_rank:
        deployment += " One rank ran alone, with random weights, so the exchange is left out."
    limit = verdict.limit
    if limit in PART_NAMES:
        limit = f"{PART_NAMES[limit]}, its largest part; no fault was found"
    ceiling = _CEILING_SENTENCES[verdict.kernels_at_ceiling]
    return [deployment, f"At {verdict.batch} requests the deployment is limited by {limit}. {ceiling}"]


def _sections(profile: Profile, verdict: Verdict, gpu_price: float) -> list[_Section]:
    return [_recommendations(verdict), _figures(profile, verdict, gpu_price), _parts(verdict), _points(profile)]


def _recommendations(verdict: Verdict) -> _Section:
    rows = [[f"{found.gain:+.0%}", found.kind, found.action] for found in verdict.recommendations]
    return _Section("Recommendations", ["Predicted gain", "Kind", "What to do"], rows, number_columns=range(1))


def _figures(profile: Profile, verdict: Verdict, gpu_price: float) -> _Section:
    fit = verdict.attention
    if fit is None:
        occupancy = "not modelled for this backend and model"
    else:
        occupancy = (
            f"blocks an SM: {fit.blocks_per_sm}; warps an SM: {fit.warps_per_sm}; waves {fit.wave_fill:.0%} full"
        )
    source = "recorded traffic" if profile.counts_from_traffic else "synthetic requests"
    rows = [
        ["Step", f"{verdict.step_ms:.2f} ms"],
        ["Throughput", f"{verdict.tokens_per_s_per_gpu:,.0f} tokens/s a GPU"],
        ["Cost", f"{verdict.price_per_million_tokens:.3f} a million output tokens, at {gpu_price:.2f} a GPU-hour"],
        ["Attention", occupancy],
        ["Expert imbalance", f"the busiest device has {verdict.token_imbalance:.2f}x the mean, on {source}"],
        ["KV cache headroom", f"{verdict.cache_requests - verdict.batch:,} more requests of this length"],
    ]
    return _Section(f"At {verdict.batch} requests", ["Figure", "Value"], rows)


def _parts(verdict: Verdict) -> _Section:
    rows = []
    for name, part in verdict.parts.items():
        roofline = [f"{part.roofline_ms:.2f}", f"{part.ms / part.roofline_ms:.1f}x"] if part.roofline_ms else ["", ""]
        rows.append([name, f"{part.ms:.2f}", f"{part.fixed_ms:.2f}", f"{1e3 * part.per_request_ms:.1f}", *roofline])
    header = ["Part", "Time, ms", "Fixed, ms", "Added request, us", "Roofline, ms", "Over roofline"]
    return _Section("Parts of the step", header, rows, number_columns=range(1, len(header)))


def _points(profile: Profile) -> _Section:
    rows = [
        [str(point.batch), f"{point.step_ms:.2f}", *(f"{point.parts_ms[name]:.2f}" for name in PARTS)]
        for point in profile.points
    ]
    header = ["Requests", "Step", *PARTS]
    return _Section("Time by batch, ms", header, rows, number_columns=range(len(header)))


def _html_row(tag: str, texts: list[str], number_columns: range) -> str:
    cells = []
    for index, text in enumerate(texts):
        style = ' class="number"' if index in number_columns else ""
        cells.append(f"<{tag}{style}>{html.escape(text)}</{tag}>")
    return f"<tr>{''.join(cells)}</tr>"


def _replace_files(texts: Mapping[Path, str]) -> None:
    """Writes every text beside its file first, and moves them into place only once all are whole."""
    partials = {file: file.with_name(f"{file.name}.partial") for file in texts}
    try:
        for file, text in texts.items():
            partials[file].write_text(text, "utf-8")
        for file, partial in partials.items():
            partial.replace(file)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from None
    finally:
        for partial in partials.values():
            partial.unlink(missing_ok=True)
