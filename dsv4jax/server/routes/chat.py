"""/v1/chat/completions."""

import dataclasses
import json
import time
import uuid
from collections.abc import Sequence
from typing import Any

import deepseek_recipe as recipe

from dsv4jax.engine.request import MAX_TOP_LOGPROBS, Result, SamplingParams
from dsv4jax.server import sse
from dsv4jax.server.chat_format.parser import ReplyParser
from dsv4jax.server.chat_format.prompt import EFFORT_NAMES, ChatFormat, Prompt, Turn, check_parts
from dsv4jax.server.wire import logprobs
from dsv4jax.server.wire.constraints import read_constraint
from dsv4jax.server.wire.fields import Fields
from dsv4jax.server.wire.limits import MAX_N
from dsv4jax.server.wire.options import fan_out, read_sampling, read_stop
from dsv4jax.server.wire.reply import PreparedRequest, Streaming, usage


def prepare(fields: Fields, chat: ChatFormat) -> PreparedRequest:
    streaming = Streaming.read(fields)
    n = fields.integer("n", 1, MAX_N, default=1)
    top = fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS, default=0)
    scored = fields.take("logprobs", bool, default=False)
    if top and not scored:
        raise fields.error("top_logprobs", "needs 'logprobs' to be true")
    params = read_sampling(
        fields,
        max_tokens=fields.integer("max_completion_tokens", 1, default=fields.integer("max_tokens", 1)),
        logprobs=top if scored else None,
        prompt_logprobs=fields.integer("prompt_logprobs", 0, MAX_TOP_LOGPROBS),
    )
    token_ids = fields.take("return_token_ids", bool, default=False)
    fields.only(
        best_of=[n],
        echo=[False],
        modalities=[["text"]],
        verbosity=["medium"],
        include_reasoning=[True],
        separate_reasoning=[True],
        stream_reasoning=[True],
        return_tokens_as_token_ids=[False],
    )
    prompt, turn = read_prompt(fields, chat, {"logprobs": True, "top_logprobs": top} if scored else {})
    chat.vocabulary.check_length("messages", len(prompt.ids), params.max_tokens)
    params = dataclasses.replace(params, grammar=chat.grammar(prompt, turn, params.max_tokens))
    reply = _Reply(chat, prompt, params, n, streaming, token_ids)
    return PreparedRequest(
        [(prompt.ids, each) for each in fan_out(params, n)], reply, streaming.on, watch=bool(turn.stop)
    )


def read_prompt(fields: Fields, chat: ChatFormat, body: dict[str, Any]) -> tuple[Prompt, Turn]:
    """Takes the fields that shape the prompt, and refuses any that are then left."""
    turn = Turn(
        effort=fields.choice("reasoning_effort", EFFORT_NAMES),
        constraint=read_constraint(fields, fields.child("response_format")),
        continues=fields.take("continue_final_message", bool, default=False),
        stop=read_stop(fields),
    )
    turn.read_thinking(fields)
    turn.read_openai_tool_choice(fields)
    fields.only(add_generation_prompt=[not turn.continues])
    fields.take("add_special_tokens", bool)  # V4's tokenizer adds none either way
    messages = [_normalize(index, message) for index, message in enumerate(fields.items("messages", dict))]
    if not messages:
        raise fields.error("messages", "must hold at least one message")
    tools = turn.take_strict([_normalize_tool(tool) for tool in fields.items("tools", dict)])
    fields.finish()
    return chat.prompt(recipe.ChatCompletionRequest, body | {"messages": messages, "tools": tools}, turn), turn


def _normalize(index: int, message: dict[str, Any]) -> dict[str, Any]:
    """Rewrites what other servers accept into what the package does."""
    check_parts(f"messages[{index}].content", message.get("content"), ("text",))
    message = {name: value for name, value in message.items() if value is not None}
    if message.get("role") == "developer":
        message["role"] = "system"
    if message.get("role") == "assistant":
        message.setdefault("content", "")
        if "reasoning" in message:
            message.setdefault("reasoning_content", message.pop("reasoning"))
        calls = message.pop("tool_calls", None)
        if calls:
            message["tool_calls"] = [_normalize_call(call) for call in calls] if isinstance(calls, list) else calls
    return message


def _normalize_call(call: Any) -> Any:
    match call:
        case {"function": {"arguments": "" | None | dict() as arguments} as function}:
            return call | {"function": function | {"arguments": json.dumps(arguments or {}, ensure_ascii=False)}}
    return call


def _normalize_tool(tool: dict[str, Any]) -> dict[str, Any]:
    match tool:
        case {"function": {"parameters": dict(schema)} as function} if "type" not in schema:
            return tool | {"function": function | {"parameters": {"type": "object", "properties": {}} | schema}}
    return tool


class _Reply:
    def __init__(
        self, chat: ChatFormat, prompt: Prompt, params: SamplingParams, n: int, streaming: Streaming, token_ids: bool
    ) -> None:
        self._chat, self._prompt, self._params = chat, prompt, params
        self._streaming, self._token_ids = streaming, token_ids
        name, created = f"chatcmpl-{uuid.uuid4().hex}", int(time.time())
        kind = "chat.completion.chunk" if streaming.on else "chat.completion"
        self._head = {"id": name, "object": kind, "created": created, "model": chat.model}
        self._parsers = [
            ReplyParser(
                chat, prompt, params, recipe.ChatCompletionRequest.chunk_generator(prompt.request, name, chat.model)
            )
            for _ in range(n)
        ]
        self._wholes = [recipe.ChatCompletionResponse(name, chat.model, created, 0, 0) for _ in range(n)]
        self._reasoning_tokens = 0
        self._about_prompt: dict[str, Any] | None = None

    def feed(self, index: int, result: Result) -> str:
        extras: dict[str, Any] = {}
        if self._about_prompt is None:
            extras = self._about_prompt = self._describe_prompt(result)
        parser = self._parsers[index]
        seen = len(parser.token_ids)
        events = parser.feed(result)
        if not self._streaming.on:
            for event in events:
                self._wholes[index].accumulate(event)
            return ""
        choices = [self._choice(index, event.to_json(), "delta") for event in events]
        if self._token_ids:
            choices = choices or [{"index": index, "delta": {}, "logprobs": None, "finish_reason": None}]
            choices[-1]["token_ids"] = parser.token_ids[seen:]
        running = self._usage() if self._streaming.running_usage else None
        chunks = [{**self._head, "choices": [choice], "usage": running} for choice in choices]
        if extras:
            chunks[0] |= extras
        return "".join(map(sse.event, chunks))

    def finished(self, index: int) -> bool:
        return self._parsers[index].finished

    def last_events(self) -> str:
        if not self._streaming.final_usage:
            return sse.DONE
        return sse.event({**self._head, "choices": [], "usage": self._usage()}) + sse.DONE

    def body(self) -> dict[str, Any]:
        choices = [self._choice(index, whole.to_json(), "message") for index, whole in enumerate(self._wholes)]
        if self._token_ids:
            for choice, parser in zip(choices, self._parsers, strict=True):
                choice["token_ids"] = parser.token_ids
        return {**self._head, "choices": choices, "usage": self._usage(), **(self._about_prompt or {})}

    def _choice(self, index: int, text: str, key: str) -> dict[str, Any]:
        payload = json.loads(text)
        if details := (payload.get("usage") or {}).get("completion_tokens_details"):
            self._reasoning_tokens += details["reasoning_tokens"]
        (choice,) = payload["choices"]
        choice["index"] = index
        if (reasoning := choice[key].get("reasoning_content")) is not None:
            choice[key]["reasoning"] = reasoning  # vLLM's name for it
        return choice

    def _describe_prompt(self, result: Result) -> dict[str, Any]:
        ids: Sequence[int] = self._prompt.ids
        about: dict[str, Any] = {"prompt_token_ids": ids} if self._token_ids else {}
        if (count := self._params.prompt_logprobs) is not None:
            scored = logprobs.scored_prompt(ids, result)
            about["prompt_logprobs"] = logprobs.prompt_logprobs(scored, count, self._chat.vocabulary.pieces)
        return about

    def _usage(self) -> dict[str, Any]:
        output_tokens = sum(len(parser.token_ids) for parser in self._parsers)
        counts = usage(len(self._prompt.ids), self._parsers[0].cached_tokens, output_tokens)
        return counts | {"completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens}}
