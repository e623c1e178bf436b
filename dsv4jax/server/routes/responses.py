"""/v1/responses. Nothing is stored, so each request carries its whole conversation."""

import dataclasses
import reprlib
import time
import uuid
from typing import Any

import deepseek_recipe as recipe

from dsv4jax.engine.request import MAX_TOP_LOGPROBS
from dsv4jax.server.chat_format.parser import EventReply, ReplyParser
from dsv4jax.server.chat_format.prompt import EFFORT_NAMES, ChatFormat, Turn, check_parts, refusal
from dsv4jax.server.errors import invalid
from dsv4jax.server.wire.constraints import read_constraint
from dsv4jax.server.wire.fields import Fields
from dsv4jax.server.wire.options import read_sampling, read_stop
from dsv4jax.server.wire.reply import PreparedRequest

_ITEMS = (
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)
_PARTS = ("input_text", "output_text", "reasoning_text")
_TOOLS = ("function", "custom", "namespace")
_LOGPROBS = "message.output_text.logprobs"


def prepare(fields: Fields, chat: ChatFormat) -> PreparedRequest:
    stream = fields.take("stream", bool, default=False)
    include = fields.items("include", str)
    if unknown := set(include) - {_LOGPROBS, "reasoning.encrypted_content"}:
        raise fields.error("include", f"asks for {reprlib.repr(min(unknown))}, which is not supported")
    top = fields.integer("top_logprobs", 0, MAX_TOP_LOGPROBS, default=0)
    params = read_sampling(
        fields,
        max_tokens=fields.integer("max_output_tokens", 1),
        logprobs=top if top or _LOGPROBS in include else None,
    )
    turn = _read_turn(fields)
    body = {
        "input": _read_input(fields),
        "instructions": fields.take("instructions", str),
        "tools": turn.take_strict(_read_tools(fields)),
    }
    if params.logprobs is not None:
        body["top_logprobs"] = top
    fields.ignore("client_metadata")
    fields.only(background=[False], truncation=["disabled"], stream_options=[{}, {"include_obfuscation": False}])
    fields.finish()

    prompt = chat.prompt(recipe.ResponsesRequest, body, turn, "input")
    chat.vocabulary.check_length("input", len(prompt.ids), params.max_tokens)
    params = dataclasses.replace(params, grammar=chat.grammar(prompt, turn, params.max_tokens))
    name = f"resp_{uuid.uuid4().hex}"
    try:
        bare = {"model": chat.model, "input": ""}
        echo = recipe.ResponsesRequest(fields.given | bare).echo()
        namespaces = recipe.ResponsesRequest(bare | {"tools": body["tools"]}).namespace_tool_map(chat.options)
    except (recipe.ConversionError, ValueError) as error:
        raise refusal(error) from None
    generator = recipe.ResponsesRequest.chunk_generator(prompt.request, name, chat.model)
    generator = generator.with_echo(echo).with_namespace_tool_map(namespaces)
    whole = recipe.ResponsesResponse(name, chat.model, int(time.time()), len(prompt.ids), 0)
    reply = EventReply(ReplyParser(chat, prompt, params, generator), whole, stream)
    return PreparedRequest([(prompt.ids, params)], reply, stream, watch=bool(turn.stop))


def _read_turn(fields: Fields) -> Turn:
    reasoning, text = fields.child("reasoning"), fields.child("text")
    turn = Turn(
        effort=reasoning.choice("effort", EFFORT_NAMES),
        constraint=read_constraint(fields, text.child("format")),
        stop=read_stop(fields),
    )
    turn.read_thinking(fields)
    turn.read_openai_tool_choice(fields)
    reasoning.only(summary=["auto"])  # the reasoning itself is returned
    reasoning.finish()
    text.only(verbosity=["medium"])
    text.finish()
    return turn


def _read_input(fields: Fields) -> str | list[dict[str, Any]]:
    if not fields.given.get("input"):
        raise fields.error("input", "is required, and may not be empty")
    if isinstance(fields.given["input"], str):
        return fields.take("input", str)
    items = fields.items("input", dict)
    for index, item in enumerate(items):
        if (kind := item.get("type") or "message") not in _ITEMS:
            raise invalid(f"input[{index}]", f"has the type {reprlib.repr(kind)}, which is not supported")
        for key in ("content", "output"):
            check_parts(f"input[{index}].{key}", item.get(key), _PARTS)
    return [item | {"role": "system"} if item.get("role") == "developer" else item for item in items]


def _read_tools(fields: Fields) -> list[dict[str, Any]]:
    tools = fields.items("tools", dict)
    for index, tool in enumerate(tools):
        if tool.get("type") not in _TOOLS:
            raise invalid(f"tools[{index}]", f"has the type {reprlib.repr(tool.get('type'))}; the server runs no tools")
    return tools
