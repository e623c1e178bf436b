"""Mixed requests over HTTP, and how well their logprobs agree with another server's for the same tokens."""

import dataclasses
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from bench import ranks, seeded_checkpoint
from bench.timing import Row

# DeepSeek's own program, at these widths, gives logits in bf16 that are 1.7% from its logits in float32.
# The golden tests allow 1.5 times that, and half of all normal errors lie within 0.6745 deviations.
MAX_MEDIAN_ERROR = 1.5 * 0.017 * seeded_checkpoint.LOGIT_DEVIATION * 0.6745

_CHATS = 16  # two for each rank
OUTPUT_TOKENS = 32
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


def chat(client: ranks.Client, tokenizer: Tokenizer, index: int) -> Answer:
    text = f"Question {index}: " + "why does the tide turn twice a day? " * (1 + 3 * index)
    body = {
        "messages": [{"role": "user", "content": text}],
        "reasoning_effort": "none",
        # The drafter shares the sampler's noise, so at a high temperature even a random one has drafts accepted.
        "temperature": (0, 1, 16)[index % 3],
        "seed": index,
        "max_tokens": OUTPUT_TOKENS,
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
    choice = complete(client, prompt, max_tokens=OUTPUT_TOKENS)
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
