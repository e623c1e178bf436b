"""Serves Flash's shape from `--mesh 8` on a single GPU, and checks its answers: `python -m bench.eight_ranks`.

It writes a seeded checkpoint with all 256 experts, MTP and as many layers as fit, and serves it as eight processes.
Concurrent chats, a tool call and an 8K prompt go over HTTP, with drafting off and then on.
A server of one rank then scores the same tokens, and the logprobs must agree within the drift of bf16.
"""

import contextlib
import functools
import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
from absl import app, flags
from tokenizers import Tokenizer

from bench import agreement, ranks, seeded_checkpoint
from bench.timing import RESULTS, Row, write_results
from dsv4jax.config import FLASH, Config

_TOKENIZER = flags.DEFINE_string("tokenizer", None, "The release's tokenizer.json. By default it is downloaded.")
_WORK = flags.DEFINE_string("work_dir", None, "Keeps the checkpoint and the logs. By default a temporary folder.")
_OVERRIDES = flags.DEFINE_string("config_overrides", "{}", "JSON: fields of Flash's config to replace.")
_RANKS = flags.DEFINE_integer("ranks", 8, "Processes that share the GPU.", lower_bound=2)
_BACKEND = flags.DEFINE_enum("backend", "pallas", ["pallas", "triton", "xla"], "Use triton on any GPU but Hopper.")
_DRAFT_TOKENS = flags.DEFINE_multi_integer("draft_tokens", [0, 3], "One server runs for each.", lower_bound=0)
_MEMORY_SHARE = flags.DEFINE_float("memory_share", ranks.MEMORY_SHARE, "Of the GPU, for all ranks' arrays.", 0, 1)
_LONG_TOKENS = flags.DEFINE_integer("long_prompt_tokens", 8192, "Of the long prompt.", lower_bound=2)
_FOLDER = flags.DEFINE_string("results", str(RESULTS), "The folder for eight_ranks.json.")

_CHUNK_SIZE = 512
_BYTES_BESIDE_WEIGHTS = 2.3e9  # of one rank: the KV cache, and the temporaries of loading and of a step


def largest_config(overrides: dict[str, Any], rank_count: int) -> Config:
    """Returns Flash with MTP, cut to the layers that fit if all ranks share this machine's first GPU."""
    config = FLASH.override({"num_nextn_predict_layers": 1, **overrides})
    if "num_hidden_layers" in overrides:
        return config
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    gpu_bytes = int(subprocess.check_output(query)) * 2**20
    room = gpu_bytes * _MEMORY_SHARE.value / rank_count - _BYTES_BESIDE_WEIGHTS
    fitting = None
    for layers in range(4, config.num_hidden_layers + 1):  # four have every kind of attention and router
        cut = config.override({"num_hidden_layers": layers})
        held = (t.nbytes / (rank_count if ".experts." in t.name else 1) for t in seeded_checkpoint.tensors(cut))
        if sum(held) > room:
            break
        fitting = cut
    if fitting is None:
        raise app.UsageError(f"{rank_count} ranks of four layers do not fit in {gpu_bytes / 1e9:.0f} GB: lower --ranks")
    return fitting


def run(work: Path) -> list[Row]:
    config = largest_config(json.loads(_OVERRIDES.value), _RANKS.value)
    checkpoint = work / "checkpoint"
    if not (checkpoint / "config.json").exists():
        tokenizer = _TOKENIZER.value or huggingface_hub.hf_hub_download(
            "deepseek-ai/DeepSeek-V4-Flash", "tokenizer.json"
        )
        print(f"Writing {config.num_hidden_layers} layers and MTP to {checkpoint}", flush=True)
        seeded_checkpoint.write(config, checkpoint, Path(tokenizer))
    context = max(_LONG_TOKENS.value + 2 * agreement.OUTPUT_TOKENS, 2048)
    common = [
        f"--model={checkpoint}",
        f"--backend={_BACKEND.value}",
        "--activations=bf16",  # FP8 rounds only in large steps, which the two servers would form differently
        f"--max_context={context}",
        f"--cache_tokens={2 * context}",
        f"--chunk_size={_CHUNK_SIZE}",
        f"--compilation_cache_dir={work / 'programs'}",
    ]
    # Every rank compiles on this one machine, so there are only two sizes of step.
    sharded = [f"--mesh={_RANKS.value}", f"--max_batch_size={4 * _RANKS.value}", "--token_buckets=16"]
    serving = functools.partial(ranks.serving, memory_share=_MEMORY_SHARE.value)
    runs = {}
    for draft_tokens in _DRAFT_TOKENS.value:
        name = f"draft_tokens={draft_tokens}"
        print(f"Serving as {_RANKS.value} ranks: {name}", flush=True)
        with serving(_RANKS.value, [*common, *sharded, f"--{name}"], work / name) as client:
            answers = agreement.ask(client, Tokenizer.from_file(str(checkpoint / "tokenizer.json")), _LONG_TOKENS.value)
            runs[name] = answers, agreement.check_counters(client, drafting=draft_tokens > 0)

    print("Scoring the same tokens on one rank", flush=True)
    alone = ["--draft_tokens=0", "--max_batch_size=4", f"--token_buckets={_CHUNK_SIZE}"]
    with serving(1, [*common, *alone], work / "one_rank") as client:
        return [
            {"case": f"{name}/{kind}", "layers": config.num_hidden_layers, **row, **counts}
            for name, (answers, counts) in runs.items()
            for kind, row in agreement.compare(client, answers)
        ]


def main(_: list[str]) -> int:
    with contextlib.nullcontext(_WORK.value) if _WORK.value else tempfile.TemporaryDirectory() as work:
        rows = run(Path(work))
    for row in rows:
        figures = f"{row['tokens']} logprobs, median error {row['median_error']}, at most {row['max_median_error']}"
        print(f"{'ok' if row['passed'] else 'FAILED':8}{row['case']}: {figures}")
    write_results("eight_ranks", rows, folder=Path(_FOLDER.value), merge=True)
    return 0 if all(row["passed"] for row in rows) else 2


if __name__ == "__main__":
    app.run(main)
