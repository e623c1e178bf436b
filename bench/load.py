"""Loads any OpenAI endpoint with streamed requests at several concurrencies, and reports throughput and latency.

python bench/load.py --url http://127.0.0.1:8000 --concurrency 1,8,32 --output load.json --plot load.png

Prompts are random, so none hits a prefix cache: token ids for /v1/completions, which needs no tokenizer, and
words for /v1/chat/completions. Needs only aiohttp, NumPy and absl, and matplotlib for the plot.
"""

import asyncio
import collections
import dataclasses
import json
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from absl import app, flags

_URL = flags.DEFINE_string("url", "http://127.0.0.1:8000", "The server, with or without /v1. $OPENAI_API_KEY is sent.")
_MODEL = flags.DEFINE_string("served_model", None, "The default is the first model that the server lists.")
_CHAT = flags.DEFINE_bool("chat", False, "Use /v1/chat/completions.")
_CONCURRENCY = flags.DEFINE_list("concurrency", "1,4,16,64", "Requests open at once; one run for each.")
_ROUNDS = flags.DEFINE_integer("rounds", 4, "Requests that each client sends, one after another.", lower_bound=1)
_PROMPT_TOKENS = flags.DEFINE_integer("prompt_tokens", 128, "Token ids in a prompt; words with --chat.", lower_bound=1)
_OUTPUT_TOKENS = flags.DEFINE_integer("output_tokens", 128, "Tokens to generate.", lower_bound=1)
_VOCAB_SIZE = flags.DEFINE_integer("vocab_size", 256, "Prompt ids are drawn from 2 up to this.", lower_bound=3)
_IGNORE_EOS = flags.DEFINE_bool("ignore_eos", True, "Send `ignore_eos`, so that every reply has its full length.")
_TEMPERATURE = flags.DEFINE_float("temperature", 1.0, "Sampling temperature.")
_SEED = flags.DEFINE_integer("seed", None, "Seed of the prompts. A repeated one may hit the server's prefix cache.")
_TIMEOUT_S = flags.DEFINE_float("timeout_s", 600, "A request that is silent for this long has failed.")
_OUTPUT = flags.DEFINE_string("output", None, "A JSON file for the results.")
_PLOT = flags.DEFINE_string("plot", None, "An image file for throughput against latency.")

flags.register_validator(
    _CONCURRENCY, lambda values: values and all(v.isdecimal() and int(v) for v in values), "must be positive integers"
)

_PERCENTILES = (50, 90, 99)


class Failure(Exception):
    """A request did not get a whole reply."""


@dataclasses.dataclass(frozen=True)
class Timing:
    """The times and token counts of one request."""

    first_s: float  # from sending to the first output
    total_s: float  # to the last
    gaps_s: list[float]  # between chunks, which may hold several tokens each
    prompt_tokens: int
    output_tokens: int


def _body(model: str, rng: np.random.Generator) -> dict[str, Any]:
    body = {
        "model": model,
        "max_tokens": _OUTPUT_TOKENS.value,
        "temperature": _TEMPERATURE.value,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if _IGNORE_EOS.value:
        body["ignore_eos"] = True
    if _CHAT.value:
        words = " ".join(map(str, rng.integers(0, 1000, _PROMPT_TOKENS.value)))
        return body | {"messages": [{"role": "user", "content": words}]}
    return body | {"prompt": rng.integers(2, _VOCAB_SIZE.value, _PROMPT_TOKENS.value).tolist()}


def _has_output(choice: dict[str, Any]) -> bool:
    """A chat stream may open with a bare role. A completion chunk counts even without text, which needs a tokenizer."""
    return "delta" not in choice or any(value for key, value in choice["delta"].items() if key != "role")


async def _request(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Timing:
    start = time.perf_counter()
    usage = None
    finished = False
    arrivals: list[float] = []
    async with session.post(url, json=body) as response:
        if response.status != 200:
            raise Failure(f"{response.status}: {(await response.text())[:300]}")
        async for line in response.content:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            chunk = json.loads(line[5:])
            if "error" in chunk:
                raise Failure(str(chunk["error"])[:300])
            usage = chunk.get("usage") or usage
            for choice in chunk.get("choices") or ():
                finished |= bool(choice.get("finish_reason"))
                if _has_output(choice) or (finished and not arrivals):
                    arrivals.append(time.perf_counter() - start)
    if not finished or usage is None:
        raise Failure("the stream ended without a finish reason or without usage")
    return Timing(
        first_s=arrivals[0],
        total_s=arrivals[-1],
        gaps_s=np.diff(arrivals).tolist(),
        prompt_tokens=usage["prompt_tokens"],
        output_tokens=usage["completion_tokens"],
    )


def _milliseconds(seconds: list[float]) -> dict[str, float] | None:
    return {f"p{p}": round(1e3 * float(np.percentile(seconds, p)), 3) for p in _PERCENTILES} if seconds else None


def summarize(timings: list[Timing], wall_s: float) -> dict[str, Any]:
    """Returns the throughput and the latency percentiles of requests that together took `wall_s`."""
    per_token = [(t.total_s - t.first_s) / (t.output_tokens - 1) for t in timings if t.output_tokens > 1]
    return {
        "completed": len(timings),
        "wall_s": round(wall_s, 3),
        "requests_per_s": round(len(timings) / wall_s, 3),
        "prompt_tokens_per_s": round(sum(t.prompt_tokens for t in timings) / wall_s, 1),
        "output_tokens_per_s": round(sum(t.output_tokens for t in timings) / wall_s, 1),
        "first_token_ms": _milliseconds([t.first_s for t in timings]),
        "per_token_ms": _milliseconds(per_token),
        "chunk_gap_ms": _milliseconds([gap for t in timings for gap in t.gaps_s]),
        "request_ms": _milliseconds([t.total_s for t in timings]),
    }


async def _run(session: aiohttp.ClientSession, url: str, bodies: list[list[dict[str, Any]]]) -> dict[str, Any]:
    timings: list[Timing] = []
    errors: collections.Counter[str] = collections.Counter()

    async def client(own: list[dict[str, Any]]) -> None:
        for body in own:
            try:
                timings.append(await _request(session, url, body))
            except (Failure, aiohttp.ClientError, TimeoutError, ValueError) as error:
                errors[str(error) or type(error).__name__] += 1

    start = time.perf_counter()
    await asyncio.gather(*map(client, bodies))
    summary = summarize(timings, time.perf_counter() - start)
    return {"concurrency": len(bodies), **summary, "failed": errors.total(), "errors": dict(errors)}


async def _sweep() -> tuple[str, list[dict[str, Any]]]:
    base = _URL.value.rstrip("/").removesuffix("/v1") + "/v1"
    key = os.environ.get("OPENAI_API_KEY")
    rng = np.random.default_rng(_SEED.value)
    rows = []
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=_TIMEOUT_S.value, sock_connect=_TIMEOUT_S.value),
        headers={"Authorization": f"Bearer {key}"} if key else None,
    ) as session:
        model = _MODEL.value
        if model is None:
            async with session.get(f"{base}/models", raise_for_status=True) as response:
                model = (await response.json())["data"][0]["id"]
        url = f"{base}/chat/completions" if _CHAT.value else f"{base}/completions"
        print(f"{'clients':>7} {'done':>6} {'failed':>6} {'tokens/s':>9}", end="")
        print(*(f"{name + ', ms p50/p90/p99':>30}" for name in ("first token", "per token", "request")), sep="")
        for clients in map(int, _CONCURRENCY.value):
            bodies = [[_body(model, rng) for _ in range(_ROUNDS.value)] for _ in range(clients)]
            rows.append(await _run(session, url, bodies))
            _print(rows[-1])
    return model, rows


def _print(row: dict[str, Any]) -> None:
    line = f"{row['concurrency']:7} {row['completed']:6} {row['failed']:6} {row['output_tokens_per_s']:9.1f}"
    for key in ("first_token_ms", "per_token_ms", "request_ms"):
        percentiles = " / ".join(f"{value:.1f}" for value in row[key].values()) if row[key] else "-"
        line += f"{percentiles:>30}"
    errors = [f"  {count} x {error}" for error, count in row["errors"].items()]
    print(line, *errors, sep="\n", flush=True)


def _plot(model: str, rows: list[dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = {"per_token_ms": "Time per output token, ms", "first_token_ms": "Time to first token, ms"}
    for axes, (key, label) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        shown = [row for row in rows if row[key]]
        throughput = [row["output_tokens_per_s"] for row in shown]
        for percentile, style in (("p50", "o-"), ("p99", ".--")):
            axes.plot([row[key][percentile] for row in shown], throughput, style, label=percentile)
        for row, y in zip(shown, throughput, strict=True):
            axes.annotate(row["concurrency"], (row[key]["p50"], y), xytext=(-6, 6), textcoords="offset points")
        axes.set(xlabel=label, xlim=(0, None))
        axes.grid(alpha=0.3)
    figure.axes[0].set(ylabel="Output tokens/s", ylim=(0, 1.1 * figure.axes[0].get_ylim()[1]))
    figure.axes[0].legend()
    figure.suptitle(f"{model}: {_PROMPT_TOKENS.value} in, {_OUTPUT_TOKENS.value} out; points show the concurrency")
    figure.savefig(path, dpi=120)


def main(argv: list[str]) -> int:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}")
    try:
        model, rows = asyncio.run(_sweep())
    except aiohttp.ClientError as error:
        sys.exit(f"Error: cannot list the models at {_URL.value}: {error}")
    if _OUTPUT.value:
        command = shlex.join(["python", "bench/load.py", *sys.argv[1:]])
        Path(_OUTPUT.value).write_text(json.dumps({"model": model, "command": command, "rows": rows}, indent=1) + "\n")
    if _PLOT.value:
        _plot(model, rows, _PLOT.value)
    return int(any(row["failed"] for row in rows))


if __name__ == "__main__":
    app.run(main)
