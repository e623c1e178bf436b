"""Starts the server on Flash at full depth and width, with 32 experts and random weights: `python -m bench.served`.

Reports the start-up time, cold and warm, and the time per token over HTTP beside that of the bare step.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from absl import app, flags

import dsv4jax
from bench.timing import RESULTS, Row, write_results
from dsv4jax.diagnosis.workload import Workload, fill_cache

FOLDER = flags.DEFINE_string("results", str(RESULTS), "The folder for served.json.")
OVERRIDES = flags.DEFINE_string("config_overrides", '{"n_routed_experts": 32}', "JSON: fields of Flash's config.")
CACHE_TOKENS = flags.DEFINE_integer("cache_tokens", 2**20, "Size of the cache.")
STREAMS = flags.DEFINE_list("streams", "32,64", "Concurrent streamed requests; one run for each.")
PROMPT_TOKENS, OUTPUT_TOKENS = 64, 256


class Server:
    """`python -m dsv4jax.serve` on loopback, from its start until it is ready."""

    def __init__(self, cache: str):
        command = [sys.executable, "-m", "dsv4jax.serve", "--model=flash", "--random_weights", "--port=0"]
        command += [f"--config_overrides={OVERRIDES.value}", f"--cache_tokens={CACHE_TOKENS.value}"]
        start, log = time.perf_counter(), ""
        self.process = subprocess.Popen(
            [*command, f"--compilation_cache_dir={cache}"], stderr=subprocess.PIPE, text=True
        )
        assert self.process.stderr
        for line in self.process.stderr:
            log += line
            if ready := re.search(r"Ready: .* on (http://\S+)", line):
                self.url = ready[1]
                break
        else:
            raise RuntimeError(f"the server did not start:\n{log}")
        self.weights_s = float(re.findall(r"Loading weights took ([\d.]+)", log)[0])
        self.start_s = time.perf_counter() - start - self.weights_s
        print(f"Ready after {self.start_s:.0f} s, and {self.weights_s:.0f} s to make the weights", flush=True)

    def load(self, folder: str) -> list[Row]:
        output = Path(folder) / "load.json"
        options = {
            "url": self.url, "concurrency": ",".join(STREAMS.value), "rounds": 1, "output": output,
            "prompt_tokens": PROMPT_TOKENS, "output_tokens": OUTPUT_TOKENS,
        }  # fmt: skip
        subprocess.run([sys.executable, "-m", "bench.load", *(f"--{k}={v}" for k, v in options.items())], check=True)
        return json.loads(output.read_text())["rows"]

    def compilations(self) -> int:
        with urllib.request.urlopen(f"{self.url}/metrics") as reply:
            return int(
                float(re.findall(r"(?m)^dsv4jax_compilations_after_warm_up_total (\S+)", reply.read().decode())[0])
            )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.communicate()


def bare_steps(cache: str) -> dict[int, float]:
    """Seconds per step of the server's own programs, at the context of the middle of a run."""
    model = dsv4jax.load("flash", random_weights=True, config_overrides=json.loads(OVERRIDES.value))
    engine = dsv4jax.Engine(model, cache_tokens=CACHE_TOKENS.value)
    engine.warm_up(cache_dir=Path(cache) / "programs")
    runner, seconds = engine._runner, {}
    fill_cache(runner)
    for streams in map(int, STREAMS.value):
        work = Workload(runner, streams, PROMPT_TOKENS + OUTPUT_TOKENS // 2 - 64)
        seconds[streams] = sorted(work.run(30) for _ in range(3))[1]
    return seconds


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as cache:
        with Server(cache) as server:
            rows = [{"case": "start/cold", "us": round(server.start_s * 1e6)}]
        with Server(cache) as server:
            rows.append({"case": "start/warm", "us": round(server.start_s * 1e6)})
            runs, compilations = server.load(cache), server.compilations()
        bare = bare_steps(cache)
    for run in runs:
        streams, per_token = run["concurrency"], run["per_token_ms"]["p50"] * 1e3
        rows.append(
            {
                "case": f"served/streams={streams}",
                "us": round(per_token, 1),
                "peer": "the bare step",
                "peer_us": round(bare[streams] * 1e6, 1),
                "completed": run["completed"],
                "compilations_after_warm_up": compilations,
            }
        )
        print(rows[-1])
    write_results("served", rows, folder=Path(FOLDER.value))


if __name__ == "__main__":
    app.run(main)
