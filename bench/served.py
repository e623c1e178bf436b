"""Starts the server on Flash at full depth and width, with 32 experts and random weights: `python -m bench.served`.

Reports the start-up time, cold and warm, and the time per token over HTTP beside that of the bare step.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from absl import app, flags

from bench.timing import RESULTS, Row, write_results

FOLDER = flags.DEFINE_string("results", str(RESULTS), "The folder for served.json.")
OVERRIDES = flags.DEFINE_string("config_overrides", '{"n_routed_experts": 32}', "JSON: fields of Flash's config.")
STREAMS = flags.DEFINE_list("streams", "32,64", "Concurrent streamed requests; one run for each.")
PROMPT_TOKENS, OUTPUT_TOKENS = 64, 256


@contextlib.contextmanager
def started(module: str, cache: str, *more: str) -> Iterator[tuple[subprocess.Popen[str], str, float]]:
    """Yields the process once it is ready, the rest of the line that says so, and the seconds, weights aside."""
    command = [sys.executable, "-m", module, "--model=flash", "--random_weights", "--port=0", *more]
    command += [f"--config_overrides={OVERRIDES.value}", f"--compilation_cache_dir={cache}"]
    command += [f"--max_batch_size={max(map(int, STREAMS.value))}", "--cache_tokens=65536"]
    start, log = time.perf_counter(), ""
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    try:
        for line in process.stderr or ():
            log += line
            if "Ready" in line:
                break
        else:
            raise RuntimeError(f"{module} did not start:\n{log}")
        weights_s = float(re.findall(r"Loading weights took ([\d.]+)", log)[0])
        seconds = time.perf_counter() - start - weights_s
        print(f"{log}Ready after {seconds:.0f} s, and {weights_s:.0f} s to make the weights", flush=True)
        yield process, line.partition("Ready")[2], seconds
    finally:
        process.kill()
        process.wait()


def load(url: str, folder: str) -> list[Row]:
    output = Path(folder) / "load.json"
    options = {
        "url": url, "concurrency": ",".join(STREAMS.value), "rounds": 1, "output": output,
        "prompt_tokens": PROMPT_TOKENS, "output_tokens": OUTPUT_TOKENS,
    }  # fmt: skip
    subprocess.run([sys.executable, "-m", "bench.load", *(f"--{k}={v}" for k, v in options.items())], check=True)
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        (compilations,) = re.findall(r"(?m)^dsv4jax_compilations_after_warm_up_total (\d+)", reply.read().decode())
    return [
        {
            "case": f"served/streams={run['concurrency']}",
            "us": round(run["per_token_ms"]["p50"] * 1e3, 1),
            "completed": run["completed"],
            "compilations_after_warm_up": int(compilations),
        }
        for run in json.loads(output.read_text())["rows"]
    ]


def bare(process: subprocess.Popen[str]) -> list[float]:
    """At the context of the middle of a run."""
    out, log = process.communicate(
        json.dumps([[int(n), PROMPT_TOKENS + OUTPUT_TOKENS // 2 - 64] for n in STREAMS.value])
    )
    if process.returncode:
        raise RuntimeError(f"the bare steps failed:\n{log}")
    return json.loads(out)


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as cache:
        with started("dsv4jax.serve", cache) as (_server, line, cold):
            runs = load(line.split()[-1], cache)
        print(*runs, sep="\n", flush=True)
        with started("bench.bare", cache) as (process, _line, warm):
            steps = bare(process)
    rows: list[Row] = [{"case": "start/cold", "us": round(cold * 1e6)}, {"case": "start/warm", "us": round(warm * 1e6)}]
    rows += [run | {"peer": "the bare step", "peer_us": round(s * 1e6, 1)} for run, s in zip(runs, steps, strict=True)]
    print(*rows, sep="\n", flush=True)
    write_results("served", rows, folder=Path(FOLDER.value))


if __name__ == "__main__":
    app.run(main)
