"""The reply of /v1/responses, whole or as events."""

import dataclasses
import json
import sys
import time
import uuid
from collections.abc import Mapping
from typing import Any

from dsv4jax.engine.request import Result, SamplingParams
from dsv4jax.server import large_json, sse
from dsv4jax.server.chat_format import events
from dsv4jax.server.chat_format.conversation import Tool, freeform_input
from dsv4jax.server.chat_format.parser import ReplyParser
from dsv4jax.server.chat_format.prompt import ChatFormat, Prompt
from dsv4jax.server.routes.one_choice import OneChoiceReply
from dsv4jax.server.routes.responses import memory
from dsv4jax.server.routes.responses.schema import ResponsesRequest
from dsv4jax.server.wire import logprobs

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
_CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call", "tool_search": "tool_search_call"}
# The stem of the names of an item's `.delta` and `.done` events.
_TEXT_EVENTS = {
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}


@dataclasses.dataclass
class _Item:
    """An output item. `fields` is what the protocol shows of it, apart from its text."""

    fields: dict[str, Any]
    pieces: list[str] = dataclasses.field(default_factory=list)
    scores: list[logprobs.Scored] = dataclasses.field(default_factory=list)
    text: str = ""  # once it is closed

    @property
    def type(self) -> str:
        return self.fields["type"]


class ResponsesReply(OneChoiceReply):
    """Renders the parser's events as output items. `given` is the request as it came, which a response repeats."""

    def __init__(
        self,
        request: ResponsesRequest,
        *,
        given: Mapping[str, Any],
        chat: ChatFormat,
        prompt: Prompt,
        params: SamplingParams,
    ) -> None:
        super().__init__(ReplyParser(chat, prompt, params))
        self._request = request
        self._vocabulary = chat.vocabulary
        self._prompt = prompt
        self._settings = _settings(request, given, chat.model)
        # These can be megabytes, and three events repeat them. They are encoded once, here, off the event loop.
        self._settings_json = "".join(large_json.pieces(self._settings))[1:-1] if request.stream else ""
        self._items: list[_Item] = []
        self._open: _Item | None = None
        self._sequence_number = 0

    def feed(self, index: int, result: Result) -> str:
        if not self._started:
            self._started = True
            self._send_response("response.created")
            self._send_response("response.in_progress")
        for event in self._parser.feed(result):
            self._add(event)
        self._parser.reasoning_scores.clear()
        if self._parser.finished:
            self._close_item("incomplete" if self._parser.finish_reason == "length" else "completed")
            self._send_response(f"response.{self._status}")
        return self._take_unsent()

    def body(self) -> dict[str, Any]:
        return self._settings | self._outcome()

    @property
    def _status(self) -> str:
        if not self._parser.finished:
            return "in_progress"
        return "incomplete" if self._parser.finish_reason == "length" else "completed"

    def _add(self, event: events.Event) -> None:
        match event:
            case events.Reasoning(text):
                self._extend(self._text_item("reasoning", summary=[]), text)
            case events.Content(text):
                self._extend(self._text_item("message", role="assistant", phase="final_answer"), text)
            case events.CallStart(name):
                self._start_call(self._prompt.tools.get(name) or Tool(name))
            case events.Arguments(text):
                self._extend(self._items[-1], text)
            case events.CallEnd():
                self._close_item("completed")

    def _text_item(self, kind: str, **fields: Any) -> _Item:
        if self._open is not None and self._open.type == kind:
            return self._open
        item = self._open_item(kind, content=[], **fields)
        self._send_about(item, "response.content_part.added", content_index=0, part=self._part(item))
        return item

    def _start_call(self, tool: Tool) -> None:
        if self._open is not None and self._open.type == "message":
            self._open.fields["phase"] = "commentary"
        fields: dict[str, Any] = {"call_id": f"call_{uuid.uuid4().hex[:24]}"}
        if tool.kind == "tool_search":
            fields |= {"execution": "client", "arguments": {}}
        else:
            fields |= {"name": tool.name, "input" if tool.kind == "custom" else "arguments": ""}
        if tool.namespace is not None:
            fields["namespace"], fields["name"] = tool.namespace
        self._open_item(_CALL_TYPES[tool.kind], **fields)

    def _open_item(self, kind: str, **fields: Any) -> _Item:
        self._close_item("incomplete" if self._open is not None and "call_id" in self._open.fields else "completed")
        item_id = f"{_ID_PREFIXES[kind]}_{uuid.uuid4().hex}"
        self._open = _Item({"type": kind, "id": item_id, "status": "in_progress", **fields})
        self._items.append(self._open)
        self._send("response.output_item.added", output_index=len(self._items) - 1, item=self._open.fields)
        return self._open

    def _extend(self, item: _Item, text: str) -> None:
        item.pieces.append(text)
        fields: dict[str, Any] = {"content_index": 0} if "content" in item.fields else {}
        if item.type == "message":
            scores = self._parser.content_scores
            if self._request.stream:
                fields["logprobs"] = logprobs.chat_logprobs(scores, self._vocabulary)
            item.scores += scores
            scores.clear()
        if item.type in ("reasoning", "message", "function_call"):  # the other calls are known only once they are whole
            self._send_about(item, f"{_TEXT_EVENTS[item.type]}.delta", delta=text, **fields)

    def _close_item(self, status: str) -> None:
        item = self._open
        if item is None:
            return
        self._open = None
        item.fields["status"] = status
        item.text = "".join(item.pieces)
        item.pieces.clear()
        if "content" in item.fields:
            scores: dict[str, Any] = {"logprobs": []} if item.type == "message" else {}
            self._send_about(item, f"{_TEXT_EVENTS[item.type]}.done", content_index=0, text=item.text, **scores)
            self._send_about(item, "response.content_part.done", content_index=0, part=self._part(item))
        else:
            self._close_call(item)
        whole = self._whole_item(item)
        self._send("response.output_item.done", output_index=len(self._items) - 1, item=whole)
        if self._request.store:
            memory.recent_items.add(whole | {"encrypted_content": None}, sys.getsizeof(item.text))

    def _close_call(self, item: _Item) -> None:
        is_whole = item.fields["status"] == "completed"
        if item.type == "function_call":
            item.fields["arguments"] = item.text
            name = item.fields["name"]
            self._send_about(item, f"{_TEXT_EVENTS[item.type]}.done", name=name, arguments=item.text)
        elif item.type == "custom_tool_call" and is_whole:
            item.fields["input"] = freeform_input(item.text)
            self._send_about(item, f"{_TEXT_EVENTS[item.type]}.delta", delta=item.fields["input"])
            self._send_about(item, f"{_TEXT_EVENTS[item.type]}.done", input=item.fields["input"])
        elif is_whole:
            item.fields["arguments"] = json.loads(item.text)

    def _part(self, item: _Item, with_scores: bool = False) -> dict[str, Any]:
        if item.type == "reasoning":
            return {"type": "reasoning_text", "text": item.text}
        scores = logprobs.chat_logprobs(item.scores, self._vocabulary) if with_scores else []
        return {"type": "output_text", "annotations": [], "logprobs": scores, "text": item.text}

    def _whole_item(self, item: _Item, with_scores: bool = False) -> dict[str, Any]:
        if "content" not in item.fields:
            return item.fields
        whole = item.fields | {"content": [self._part(item, with_scores)]}
        if item.type == "reasoning":
            sealed = "reasoning.encrypted_content" in self._request.include
            whole["encrypted_content"] = memory.seal(item.text) if sealed else None
        return whole

    def _outcome(self) -> dict[str, Any]:
        parser = self._parser
        input_tokens = len(self._prompt.ids)
        usage = {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": parser.cached_tokens},
            "output_tokens": len(parser.token_ids),
            "output_tokens_details": {"reasoning_tokens": parser.reasoning_tokens},
            "total_tokens": input_tokens + len(parser.token_ids),
        }
        return {
            "status": self._status,
            "completed_at": int(time.time()) if self._status == "completed" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            "output": [self._whole_item(item, with_scores=True) for item in self._items],
            "usage": usage if parser.finished else None,
        }

    def _send_response(self, kind: str) -> None:
        if self._request.stream:
            head = sse.to_json({"type": kind, "sequence_number": self._sequence_number})[:-1]
            outcome = sse.to_json(self._outcome())[1:]
            self._unsent.append(f'event: {kind}\ndata: {head},"response":{{{self._settings_json},{outcome}}}\n\n')
            self._sequence_number += 1

    def _send_about(self, item: _Item, kind: str, **fields: Any) -> None:
        self._send(kind, item_id=item.fields["id"], output_index=len(self._items) - 1, **fields)

    def _send(self, kind: str, **fields: Any) -> None:
        if self._request.stream:
            self._unsent.append(sse.event({"type": kind, **fields, "sequence_number": self._sequence_number}, kind))
            self._sequence_number += 1


def _settings(request: ResponsesRequest, given: Mapping[str, Any], model: str) -> dict[str, Any]:
    """Returns the fields of a response that do not depend on what the model writes."""
    text = given.get("text", {})
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "instructions": request.instructions,
        "max_output_tokens": request.max_output_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_logprobs": request.top_logprobs,
        "frequency_penalty": request.frequency_penalty,
        "presence_penalty": request.presence_penalty,
        "reasoning": {"effort": request.reasoning.effort, "summary": request.reasoning.summary},
        "text": {"format": text.get("format") or {"type": "text"}, "verbosity": request.text.verbosity},
        "tools": given.get("tools", []),
        "tool_choice": given.get("tool_choice", "auto"),
        "parallel_tool_calls": request.parallel_tool_calls,
        "metadata": request.metadata or {},
        "user": request.user,
        "prompt_cache_key": request.prompt_cache_key,
        "prompt_cache_retention": request.prompt_cache_retention,
        "safety_identifier": request.safety_identifier,
        "background": False,
        "store": False,  # a response cannot be retrieved or continued by its id
        "service_tier": "default",
        "truncation": "disabled",
        "content_filters": None,
        "error": None,
        "max_tool_calls": None,
        "moderation": None,
        "previous_response_id": None,
    }
