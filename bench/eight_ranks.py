"""Serves Flash's shape from `--mesh 8` on a single GPU, and checks its answers: `python -m bench.eight_ranks`.

It writes a seeded checkpoint with all 256 experts, MTP and as many layers as fit, and serves it as eight processes.
Concurrent chats, a tool call and an 8K prompt go over HTTP, with drafting off and then on.
A server of one rank then scores the same tokens, and the logprobs must agree within the drift of bf16.
"""

import contextlib
import dataclasses
import json
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
from absl import app, flags
from tokenizers import Tokenizer

from bench import ranks, seeded_checkpoint
from bench.timing import RESULTS, Row, write_results
from dsv4jax.config import FLASH, Config

_TOKENIZER = flags.DEFINE_string("tokenizer", None, "The release's tokenizer.json. By default it is downloaded.")
_WORK = flags.DEFINE_string("work_dir", None, "Keeps the checkpoint and the logs. By default a temporary folder.")
_OVERRIDES = flags.DEFINE_string("config_overrides", "{}", "JSON: fields of Flash's config to replace.")
_RANKS = flags.DEFINE_integer("ranks", 8, "Processes that share the GPU.", lower_bound=2)
_BACKEND = flags.DEFINE_enum("backend", "pallas", ["pallas", "triton", "xla"], "Use triton on any GPU but Hopper.")
_LONG_TOKENS = flags.DEFINE_integer("long_prompt_tokens", 8192, "Of the long prompt.", lower_bound=2)
_FOLDER = flags.DEFINE_string("results", str(RESULTS), "The folder for eight_ranks.json.")

# DeepSeek's own program, at these widths, gives logits in bf16 that are 1.7% from its logits in float32.
# The golden tests allow 1.5 times that, and half of all normal errors lie within 0.6745 deviations.
MAX_MEDIAN_ERROR = 1.5 * 0.017 * seeded_checkpoint.LOGIT_DEVIATION * 0.6745

_CHATS = 16  # two for each rank
_OUTPUT_TOKENS = 32
_CHUNK_SIZE = 512
_BYTES_BESIDE_WEIGHTS = 2.3e9  # of one rank: the KV cache, and the temporaries of loading and of a step
_TOOL = {
    "name": "get_weather",
    "strict": True,
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}, "hourly": {"type": "boolean"}},
        "required": ["city", "hourly"],
        "additionalProperties": False,
    },
}


@dataclasses.dataclass(frozen=True)
class Answer:
    """What the ranks computed for one request."""

    kind: str
    tokens: list[int]  # the prompt, and then the output
    logprobs: dict[int, float]  # by position in `tokens`


def largest_config(overrides: dict[str, Any], rank_count: int) -> Config:
    """Returns Flash with MTP, cut to the layers that fit if all ranks share this machine's first GPU."""
    config = FLASH.override({"num_nextn_predict_layers": 1, **overrides})
    if "num_hidden_layers" in overrides:
        return config
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    gpu_bytes = int(subprocess.check_output(query)) * 2**20
    room = gpu_bytes * ranks.MEMORY_SHARE / rank_count - _BYTES_BESIDE_WEIGHTS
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


def chat(client: ranks.Client, tokenizer: Tokenizer, index: int) -> Answer:
    text = f"Question {index}: " + "why does the tide turn twice a day? " * (1 + 3 * index)
    body = {
        "messages": [{"role": "user", "content": text}],
        "reasoning_effort": "none",
        # The drafter shares the sampler's noise, so at a high temperature even a random one has drafts accepted.
        "temperature": (0, 1, 16)[index % 3],
        "seed": index,
        "max_tokens": _OUTPUT_TOKENS,
        "ignore_eos": True,
        "logprobs": True,
        "return_token_ids": True,
    }
    reply = client.post("/v1/chat/completions", body)
    (choice,) = reply["choices"]
    prompt = reply["prompt_token_ids"]
    # A reply leaves out the markers that random weights sometimes say, so entries are matched to tokens by their text.
    output = enumerate(choice["token_ids"], len(prompt))
    logprobs = {}
    for entry in choice["logprobs"]["content"]:
        position = next(position for position, token in output if tokenizer.decode([token]) == entry["token"])
        logprobs[position] = entry["logprob"]
    return Answer("chat", prompt + choice["token_ids"], logprobs)


def tool_call(client: ranks.Client) -> Answer:
    """Random weights know no tools, so a grammar shapes the call. A call has no logprobs, so its prompt's count."""
    body = {
        "messages": [{"role": "user", "content": "What is the weather in Oslo?"}],
        "tools": [{"type": "function", "function": _TOOL}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "temperature": 0,
        "max_tokens": 400,
        "prompt_logprobs": 0,
        "return_token_ids": True,
    }
    reply = client.post("/v1/chat/completions", body)
    (choice,) = reply["choices"]
    (call,) = choice["message"]["tool_calls"]
    if choice["finish_reason"] != "tool_calls" or json.loads(call["function"]["arguments"]).keys() != {
        "city",
        "hourly",
    }:
        raise AssertionError(f"the tool call is not whole: {choice}")
    prompt = reply["prompt_token_ids"]
    logprobs = {i: reply["prompt_logprobs"][i][str(prompt[i])]["logprob"] for i in range(1, len(prompt))}
    return Answer("tool_call", prompt, logprobs)


def long_prompt(client: ranks.Client, length: int) -> Answer:
    prompt = np.random.default_rng(0).integers(3, 128000, length).tolist()
    choice = complete(client, prompt, max_tokens=_OUTPUT_TOKENS)
    logprobs = dict(enumerate(choice["logprobs"]["token_logprobs"][1:], 1))
    return Answer("long_prompt", prompt + choice["token_ids"], logprobs)


def complete(client: ranks.Client, prompt: list[int], max_tokens: int) -> dict[str, Any]:
    """Returns the choice, with the logprobs of the prompt and of the output."""
    options = {"echo": True, "logprobs": 0, "ignore_eos": True, "return_token_ids": True, "temperature": 0}
    return client.post("/v1/completions", {"prompt": prompt, "max_tokens": max_tokens, **options})["choices"][0]


def ask(client: ranks.Client, tokenizer: Tokenizer, long_tokens: int) -> list[Answer]:
    """Sends every request at once."""
    with ThreadPoolExecutor(_CHATS + 2) as pool:
        futures = [pool.submit(long_prompt, client, long_tokens), pool.submit(tool_call, client)]
        futures += [pool.submit(chat, client, tokenizer, index) for index in range(_CHATS)]
        return [future.result() for future in futures]


def check_counters(client: ranks.Client, drafting: bool) -> dict[str, int]:
    """Returns the server's counts of draft tokens, having checked that it drafted as told and compiled nothing."""
    counts = {name: client.counter(f"dsv4jax_{name}_total") for name in ("draft_tokens", "accepted_draft_tokens")}
    if drafting != (counts["accepted_draft_tokens"] > 0):
        raise AssertionError(f"drafting is {'on' if drafting else 'off'}, but the server counted {counts}")
    if compilations := client.counter("dsv4jax_compilations_after_warm_up_total"):
        raise AssertionError(f"{compilations} programs were compiled after warm-up")
    return counts


def errors(one_rank: ranks.Client, answer: Answer) -> np.ndarray:
    """Returns how far each logprob is from the one that a single rank gives to the same token."""
    expected = complete(one_rank, answer.tokens, max_tokens=0)["logprobs"]["token_logprobs"]
    return np.abs([logprob - expected[position] for position, logprob in answer.logprobs.items()])


def compare(one_rank: ranks.Client, answers: list[Answer]) -> Iterator[tuple[str, Row]]:
    for kind in sorted({answer.kind for answer in answers}):
        each = [errors(one_rank, answer) for answer in answers if answer.kind == kind]
        joined = np.concatenate(each)
        median = float(np.median(joined))
        worst = float(np.max([np.median(request) for request in each]))  # one wrong rank would not move the median
        yield (
            kind,
            {
                "us": None,
                "tokens": len(joined),
                "median_error": round(median, 4),
                "worst_request_median_error": round(worst, 4),
                "max_median_error": round(MAX_MEDIAN_ERROR, 4),
                "passed": median <= MAX_MEDIAN_ERROR and worst <= 2 * MAX_MEDIAN_ERROR,
            },
        )


def run(work: Path) -> list[Row]:
    config = largest_config(json.loads(_OVERRIDES.value), _RANKS.value)
    checkpoint = work / "checkpoint"
    if not (checkpoint / "config.json").exists():
        tokenizer = _TOKENIZER.value or huggingface_hub.hf_hub_download(
            "deepseek-ai/DeepSeek-V4-Flash", "tokenizer.json"
        )
        print(f"Writing {config.num_hidden_layers} layers and MTP to {checkpoint}", flush=True)
        seeded_checkpoint.write(config, checkpoint, Path(tokenizer))
    context = max(_LONG_TOKENS.value + 2 * _OUTPUT_TOKENS, 2048)
    common = [
        f"--model={checkpoint}",
        f"--backend={_BACKEND.value}",
        f"--max_context={context}",
        f"--cache_tokens={2 * context}",
        f"--chunk_size={_CHUNK_SIZE}",
        f"--compilation_cache_dir={work / 'programs'}",
    ]
    # Every rank compiles on this one machine, so there are only two sizes of step.
    sharded = [f"--mesh={_RANKS.value}", f"--max_batch_size={4 * _RANKS.value}", "--token_buckets=16"]
    runs = {}
    for name, draft_tokens in (("plain", 0), ("drafting", 3)):
        print(f"Serving as {_RANKS.value} ranks: {name}", flush=True)
        with ranks.serving(_RANKS.value, [*common, *sharded, f"--draft_tokens={draft_tokens}"], work / name) as client:
            answers = ask(client, Tokenizer.from_file(str(checkpoint / "tokenizer.json")), _LONG_TOKENS.value)
            runs[name] = answers, check_counters(client, drafting=draft_tokens > 0)

    print("Scoring the same tokens on one rank", flush=True)
    alone = ["--draft_tokens=0", "--max_batch_size=4", f"--token_buckets={_CHUNK_SIZE}"]
    with ranks.serving(1, [*common, *alone], work / "one_rank") as client:
        return [
            {"case": f"{name}/{kind}", "layers": config.num_hidden_layers, **row, **counts}
            for name, (answers, counts) in runs.items()
            for kind, row in compare(client, answers)
        ]


def main(_: list[str]) -> int:
    with contextlib.nullcontext(_WORK.value) if _WORK.value else tempfile.TemporaryDirectory() as work:
        rows = run(Path(work))
    for row in rows:
        figures = f"{row['tokens']} logprobs, median error {row['median_error']}, at most {row['max_median_error']}"
        print(f"{'ok' if row['passed'] else 'FAILED':8}{row['case']}: {figures}")
    write_results("eight_ranks", rows, folder=Path(_FOLDER.value))
    return 0 if all(row["passed"] for row in rows) else 2


if __name__ == "__main__":
    app.run(main)
