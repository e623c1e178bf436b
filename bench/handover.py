"""Times a handover between a prefill server and a decode server that share one GPU: `python -m bench.handover`.

The case is what the handover adds to the first token. That is the prefill server's reply and then the decode server's
first token, less the first token of a server that does both. No router stands between them.

Each server has Flash's 43 layers at their real widths, with the 32 experts that one rank of eight holds. Each compiles
one step: a whole chunk for the prefill server, and a rank's decodes for the decode server.
"""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags

import dsv4jax
from bench.ranks import Client, await_ready
from bench.timing import RESULTS, Row, write_results
from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.engine.runner.executor import Executor
from dsv4jax.engine.runner.sizing import plan_limits

_SLOTS = 16
CHUNKS = {"prefill": 4096, "decode": _SLOTS}  # the tokens in each server's one step
_MEMORY_SHARE = 0.48
_FREE_BYTES = 10**10  # about what that leaves beside the weights; the limits do not depend on it
_UNTIMED = 1

FOLDER = flags.DEFINE_string("results", str(RESULTS), "The folder for transfer.json.")
TOKENS = flags.DEFINE_integer("tokens", 8192, "The prompt's length.", lower_bound=PAGE_TOKENS + 1)
REPEATS = flags.DEFINE_integer("repeats", 5, "Handovers that are timed, after one that is not.", lower_bound=1)
OVERRIDES = flags.DEFINE_string("config_overrides", '{"n_routed_experts": 32}', "JSON: fields of Flash's config.")
CACHE_DIR = flags.DEFINE_string("compilation_cache_dir", "~/.cache/dsv4jax", "Where compiled programs are kept.")
COMPILE_ONLY = flags.DEFINE_enum(
    "compile_only", None, list(CHUNKS), "Only puts this server's programs in that folder, with no memory for weights."
)


def sizes(role: str) -> dict[str, Any]:
    """Returns the arguments of a server's engine, which are also its flags."""
    context = TOKENS.value + PAGE_TOKENS
    return {"max_batch_size": _SLOTS, "max_context": context, "chunk_size": CHUNKS[role], "cache_tokens": 2 * context}


def compile_ahead(role: str) -> None:
    """Compiles what a server would compile on its first start, from the shapes of its weights."""
    load = functools.partial(dsv4jax.load, "flash", random_weights=True, config_overrides=json.loads(OVERRIDES.value))
    model = jax.eval_shape(load)
    limits = plan_limits(
        model.setup,
        **sizes(role),
        free_bytes=_FREE_BYTES,
        token_buckets=[CHUNKS[role]],
        moves_cache=True,
    )
    executor = Executor(model, limits, record_experts=False, graph_collectives=True)
    executor.compile_all(executor.programs, progress=True, cache_dir=Path(CACHE_DIR.value).expanduser() / "programs")


@contextlib.contextmanager
def servers() -> Iterator[list[Client]]:
    """Starts a server for each role, side by side."""
    command = [sys.executable, "-m", "dsv4jax.serve", "--model=flash", "--random_weights", "--port=0"]
    command += [
        f"--config_overrides={OVERRIDES.value}",
        f"--compilation_cache_dir={Path(CACHE_DIR.value).expanduser()}",
    ]
    command += [f"--gpu_memory_utilization={_MEMORY_SHARE}", "--request_log=off", "--activations=bf16"]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        processes = {}
        for role in CHUNKS:
            log = folder / role
            file = stack.enter_context(log.open("w"))
            own = sizes(role) | {"token_buckets": CHUNKS[role], "kv_role": role}
            arguments = [f"--{name}={value}" for name, value in own.items()]
            processes[log] = subprocess.Popen([*command, *arguments], env=environment, stderr=file)
            stack.callback(lambda log=log: print(log.read_text(), file=sys.stderr))  # type: ignore[misc]
            stack.enter_context(processes[log])
            stack.callback(processes[log].kill)
        yield [Client(await_ready([process], log)) for log, process in processes.items()]


def pull_seconds(decode: Client) -> float:
    with urllib.request.urlopen(f"{decode.url}/metrics") as reply:
        (value,) = re.findall(r"(?m)^dsv4jax_kv_transfer_seconds_sum (\S+)$", reply.read().decode())
    return float(value)


def time_once(prefill: Client, decode: Client, seed: int) -> dict[str, float]:
    """Returns the seconds of each part, for a prompt that neither server has seen."""
    prompt = np.random.default_rng(seed).integers(2, 256, TOKENS.value).tolist()

    def first_token(server: Client, **fields: Any) -> tuple[float, Any]:
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0}
        start = time.perf_counter()
        reply = server.post("/v1/completions", body | fields)
        return time.perf_counter() - start, reply

    alone_s, alone = first_token(prefill, cache_salt="alone")
    pulled_before_s = pull_seconds(decode)
    prefill_s, offered = first_token(prefill, kv_transfer_params={"do_remote_decode": True})
    decode_s, moved = first_token(decode, kv_transfer_params=offered["kv_transfer_params"])
    cached_tokens = moved["usage"]["prompt_tokens_details"]["cached_tokens"]
    if cached_tokens != TOKENS.value - 1:
        raise RuntimeError(f"only {cached_tokens} tokens moved")
    logprobs = [reply["choices"][0]["logprobs"]["token_logprobs"][0] for reply in (moved, alone)]
    return {
        "us": prefill_s + decode_s - alone_s,
        "alone_us": alone_s,
        "export_us": prefill_s - alone_s,
        "pull_us": pull_seconds(decode) - pulled_before_s,
        "decode_us": decode_s,
        "logprob_error": abs(logprobs[0] - logprobs[1]),
    }


def main(_: list[str]) -> None:
    if COMPILE_ONLY.value:
        compile_ahead(COMPILE_ONLY.value)
        return
    with servers() as (prefill, decode):
        runs = []
        for seed in range(_UNTIMED + REPEATS.value):
            runs.append(time_once(prefill, decode, seed))
            print({name: round(1e6 * value) for name, value in runs[-1].items() if name.endswith("us")}, flush=True)
    del runs[:_UNTIMED]
    row: Row = {"case": f"handover/T={TOKENS.value}"}
    row |= {name: round(1e6 * float(np.median([run[name] for run in runs]))) for name in runs[0] if name.endswith("us")}
    row |= {
        "max_us": round(1e6 * max(run["us"] for run in runs)),
        "logprob_error": max(run["logprob_error"] for run in runs),
    }
    print(json.dumps(row), flush=True)
    write_results("handover", [row], folder=Path(FOLDER.value), merge=True, name="transfer")


if __name__ == "__main__":
    app.run(main)
