"""/v1/messages, Anthropic's protocol."""

import dataclasses
import time
import uuid
from typing import Any

import deepseek_recipe as recipe

from dsv4jax.server.chat_format.parser import EventReply, ReplyParser
from dsv4jax.server.chat_format.prompt import EFFORT_NAMES, ChatFormat, Prompt, Turn, check_parts
from dsv4jax.server.wire.constraints import read_constraint
from dsv4jax.server.wire.fields import Fields
from dsv4jax.server.wire.options import read_sampling, read_stop
from dsv4jax.server.wire.reply import PreparedRequest

_BLOCKS = ("text", "thinking", "tool_use", "tool_result")
_KEEP_EVERYTHING = [{}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}]


def prepare(fields: Fields, chat: ChatFormat) -> PreparedRequest:
    stream = fields.take("stream", bool, default=False)
    max_tokens = fields.integer("max_tokens", 1)
    if max_tokens is None:
        raise fields.error("max_tokens", "is required")
    params = read_sampling(fields)
    prompt, turn = _read_prompt(fields, chat)
    # Clients must send a limit, and agents send a large one; in this protocol the context just ends the reply sooner.
    chat.vocabulary.check_length("messages", len(prompt.ids), None)
    max_tokens = min(max_tokens, chat.vocabulary.max_context - len(prompt.ids))
    params = dataclasses.replace(params, max_tokens=max_tokens, grammar=chat.grammar(prompt, turn, max_tokens))
    name = f"msg_{uuid.uuid4().hex}"
    parser = ReplyParser(chat, prompt, params, recipe.MessagesRequest.chunk_generator(prompt.request, name, chat.model))
    whole = recipe.MessagesResponse(name, chat.model, int(time.time()), len(prompt.ids), 0)
    return PreparedRequest([(prompt.ids, params)], EventReply(parser, whole, stream), stream, watch=bool(turn.stop))


def count_tokens(fields: Fields, chat: ChatFormat) -> dict[str, Any]:
    fields.ignore("metadata")
    return {"input_tokens": len(_read_prompt(fields, chat)[0].ids)}


def _read_prompt(fields: Fields, chat: ChatFormat) -> tuple[Prompt, Turn]:
    messages, system = fields.items("messages", dict), fields.take("system", str, list)
    if not messages:
        raise fields.error("messages", "must hold at least one message")
    check_parts("system", system, ("text",))
    for index, message in enumerate(messages):
        check_parts(f"messages[{index}].content", message.get("content"), _BLOCKS)

    output = fields.child("output_config")
    answer_format = output.child("format") if "format" in output.given else fields.child("output_format")
    turn = Turn(
        effort=output.choice("effort", EFFORT_NAMES),
        constraint=read_constraint(fields, answer_format),
        continues=messages[-1].get("role") == "assistant",
        stop=read_stop(fields, "stop_sequences"),
    )
    output.finish()
    turn.read_thinking(fields)
    if turn.continues and turn.thinking is None:
        turn.thinking = False  # or the reply would open with an empty thinking block
    _read_tool_choice(fields.child("tool_choice"), turn)
    tools = turn.take_strict(fields.items("tools", dict))
    body = {"messages": messages, "system": system, "tools": tools, "max_tokens": 1}
    fields.ignore("cache_control")  # every prefix is cached
    fields.only(context_management=_KEEP_EVERYTHING)
    fields.finish()
    return chat.prompt(recipe.MessagesRequest, body, turn), turn


def _read_tool_choice(fields: Fields, turn: Turn) -> None:
    kind = fields.choice("type", ("auto", "none", "any", "tool"), "auto")
    turn.tool_choice = "required" if kind in ("any", "tool") else kind
    turn.tool_name = fields.require("name", str) if kind == "tool" else None
    turn.parallel_calls = not fields.take("disable_parallel_tool_use", bool)
    fields.finish()
