"""/v1/completions, as vLLM serves it."""

import dataclasses
import time
import uuid
from collections.abc import Sequence
from typing import Any

from dsv4jax.engine.request import MAX_TOP_LOGPROBS, Result
from dsv4jax.server import sse
from dsv4jax.server.wire import logprobs
from dsv4jax.server.wire.constraints import read_constraint
from dsv4jax.server.wire.fields import Fields
from dsv4jax.server.wire.limits import MAX_CHOICES, MAX_N
from dsv4jax.server.wire.options import fan_out, read_sampling, read_stop
from dsv4jax.server.wire.reply import PreparedRequest, Streaming, usage
from dsv4jax.server.wire.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class _Options:
    streaming: Streaming
    n: int
    logprobs: int | None
    prompt_logprobs: int | None
    token_ids: bool
    pieces: Sequence[str]


@dataclasses.dataclass
class _Choice:
    prompt: Sequence[int]
    echo: str | None
    whole: Result = dataclasses.field(default_factory=Result)  # if not streamed
    started: bool = False
    finished: bool = False
    cached_tokens: int = 0
    output_tokens: int = 0
    text_offset: int = 0


def prepare(fields: Fields, model: str, vocabulary: Vocabulary) -> PreparedRequest:
    options = _Options(
        streaming=Streaming.read(fields),
        n=fields.integer("n", 1, MAX_N, default=1),
        logprobs=fields.integer("logprobs", 0, MAX_TOP_LOGPROBS),
        prompt_logprobs=fields.integer("prompt_logprobs", 0, MAX_TOP_LOGPROBS),
        token_ids=fields.take("return_token_ids", bool, default=False),
        pieces=() if fields.take("return_tokens_as_token_ids", bool) else vocabulary.pieces,
    )
    echo = fields.take("echo", bool, default=False)
    prompt_counts = [
        count for count in (options.prompt_logprobs, options.logprobs if echo else None) if count is not None
    ]
    constraint = read_constraint(fields, fields.child("response_format"))
    params = read_sampling(
        fields,
        max_tokens=fields.integer("max_tokens", 0, default=16),
        stop=read_stop(fields),
        logprobs=options.logprobs,
        prompt_logprobs=max(prompt_counts, default=None),
        grammar=constraint.grammar if constraint else None,
    )
    prompts = _read_prompts(fields, options.n)
    fields.only(best_of=[options.n], suffix=[""])
    fields.take("add_special_tokens", bool)  # V4's tokenizer adds none either way
    fields.finish()

    choices, sequences = [], []
    for prompt in prompts:
        ids = _encode(prompt, vocabulary, params.max_tokens)
        text = None
        if echo:
            text = prompt if isinstance(prompt, str) else vocabulary.decode(ids) if vocabulary.pieces else ""
        for choice_params in fan_out(params, options.n):
            choices.append(_Choice(ids, text))
            sequences.append((ids, choice_params))
    return PreparedRequest(sequences, _Reply(model, options, choices), options.streaming.on)


def _read_prompts(fields: Fields, n: int) -> list[str | list[Any]]:
    prompt = fields.require("prompt", str, list)
    if isinstance(prompt, str) or not prompt or not isinstance(prompt[0], str | list):
        return [prompt]
    if len(prompt) * n > MAX_CHOICES:
        raise fields.error("prompt", f"has {len(prompt)} prompts with n = {n}; the limit is {MAX_CHOICES} choices")
    if not all(isinstance(one, str | list) for one in prompt):
        raise fields.error("prompt", "must be a string, an array of token ids, or an array of either")
    return prompt


def _encode(prompt: str | list[Any], vocabulary: Vocabulary, max_tokens: int | None) -> list[int]:
    if isinstance(prompt, str):
        vocabulary.check_characters("prompt", len(prompt))
        prompt = vocabulary.encode(prompt)
    vocabulary.check_length("prompt", len(prompt), max_tokens)
    vocabulary.check_ids("prompt", prompt)
    return prompt


class _Reply:
    def __init__(self, model: str, options: _Options, choices: Sequence[_Choice]) -> None:
        self._options, self._choices = options, choices
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def feed(self, index: int, result: Result) -> str:
        choice = self._choices[index]
        first, choice.started = not choice.started, True
        choice.finished = result.finish_reason is not None
        choice.output_tokens += len(result.token_ids)
        if first:
            choice.cached_tokens = result.cached_tokens
        if self._options.streaming.on:
            running = self._usage() if self._options.streaming.running_usage else None
            return sse.event({**self._head, "choices": [self._render(index, result, first)], "usage": running})
        choice.whole.extend(result)
        return ""

    def finished(self, index: int) -> bool:
        return self._choices[index].finished

    def last_events(self) -> str:
        if not self._options.streaming.final_usage:
            return sse.DONE
        return sse.event({**self._head, "choices": [], "usage": self._usage()}) + sse.DONE

    def body(self) -> dict[str, Any]:
        choices = [self._render(i, choice.whole, first=True) for i, choice in enumerate(self._choices)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def _render(self, index: int, result: Result, first: bool) -> dict[str, Any]:
        choice, options = self._choices[index], self._options
        echo = choice.echo if first else None
        out: dict[str, Any] = {
            "index": index,
            "text": (echo or "") + result.text,
            "logprobs": None,
            "finish_reason": result.finish_reason,
        }
        if options.logprobs is not None:
            scored = [] if echo is None else logprobs.scored_prompt(choice.prompt, result)
            scored += logprobs.scored_output(result)
            out["logprobs"] = logprobs.completion_logprobs(scored, options.logprobs, options.pieces, choice.text_offset)
            choice.text_offset += sum(map(len, out["logprobs"]["tokens"]))
        if first and options.prompt_logprobs is not None:
            scored = logprobs.scored_prompt(choice.prompt, result)
            out["prompt_logprobs"] = logprobs.prompt_logprobs(scored, options.prompt_logprobs, options.pieces)
        if options.token_ids:
            out["token_ids"] = result.token_ids
            if first:
                out["prompt_token_ids"] = choice.prompt
        return out

    def _usage(self) -> dict[str, Any]:
        once_per_prompt = self._choices[:: self._options.n]
        return usage(
            sum(len(choice.prompt) for choice in once_per_prompt),
            sum(choice.cached_tokens for choice in once_per_prompt),
            sum(choice.output_tokens for choice in self._choices),
        )
