"""The reply of /v1/messages, whole or as events."""

import dataclasses
import json
import uuid
from typing import Any

from dsv4jax.engine.request import Result, SamplingParams
from dsv4jax.server import sse
from dsv4jax.server.chat_format import events
from dsv4jax.server.chat_format.parser import ReplyParser
from dsv4jax.server.chat_format.prompt import ChatFormat, Prompt
from dsv4jax.server.routes.one_choice import OneChoiceReply

_STOP_REASONS = {None: None, "stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
# For each type of block: the type of its deltas, and the key of their text.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


@dataclasses.dataclass
class _Block:
    start: dict[str, Any]  # the block while it is still empty
    pieces: list[str] = dataclasses.field(default_factory=list)
    is_whole_call: bool = False

    @property
    def type(self) -> str:
        return self.start["type"]


class MessagesReply(OneChoiceReply):
    """Renders the parser's events as content blocks."""

    def __init__(self, chat: ChatFormat, prompt: Prompt, params: SamplingParams, *, stream: bool) -> None:
        super().__init__(ReplyParser(chat, prompt, params))
        self._id = f"msg_{uuid.uuid4().hex}"
        self._model = chat.model
        self._prompt_tokens = len(prompt.ids)
        self._stream = stream
        self._blocks: list[_Block] = []
        self._open: _Block | None = None

    def feed(self, index: int, result: Result) -> str:
        found = self._parser.feed(result)
        if not self._started:
            self._started = True
            self._send("message_start", message=self._message([]) | {"usage": self._usage(output_tokens=0)})
        for event in found:
            self._add(event)
        if self._parser.finished:
            self._close_block()
            self._send("message_delta", delta=self._ending(), usage=self._usage(len(self._parser.token_ids)))
            self._send("message_stop")
        return self._take_unsent()

    def body(self) -> dict[str, Any]:
        content = [self._whole_block(block) for block in self._blocks]
        return self._message(content) | self._ending() | {"usage": self._usage(len(self._parser.token_ids))}

    def _add(self, event: events.Event) -> None:
        match event:
            case events.Reasoning(text):
                self._extend(self._block_like({"type": "thinking", "thinking": "", "signature": ""}), text)
            case events.Content(text):
                self._extend(self._block_like({"type": "text", "text": ""}), text)
            case events.CallStart(name):
                call_id = f"toolu_{uuid.uuid4().hex[:24]}"
                self._open_block({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case events.Arguments(text):
                self._extend(self._blocks[-1], text)
            case events.CallEnd():
                self._blocks[-1].is_whole_call = True
                self._close_block()

    def _block_like(self, start: dict[str, Any]) -> _Block:
        if self._open is not None and self._open.type == start["type"]:
            return self._open
        return self._open_block(start)

    def _open_block(self, start: dict[str, Any]) -> _Block:
        self._close_block()
        self._open = _Block(start)
        self._blocks.append(self._open)
        self._send("content_block_start", index=len(self._blocks) - 1, content_block=start)
        return self._open

    def _extend(self, block: _Block, text: str) -> None:
        if self._stream:
            kind, key = _DELTAS[block.type]
            self._send("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, key: text})
        else:
            block.pieces.append(text)

    def _close_block(self) -> None:
        if self._open is None:
            return
        index = len(self._blocks) - 1
        if self._open.type == "thinking":  # clients send back only reasoning that is signed; nothing checks it
            self._send("content_block_delta", index=index, delta={"type": "signature_delta", "signature": self._id})
        self._send("content_block_stop", index=index)
        self._open = None

    def _whole_block(self, block: _Block) -> dict[str, Any]:
        text = "".join(block.pieces)
        if block.type == "thinking":
            return block.start | {"thinking": text, "signature": self._id}
        if block.type == "text":
            return block.start | {"text": text}
        return block.start | {"input": json.loads(text) if block.is_whole_call else {}}

    def _send(self, kind: str, **fields: Any) -> None:
        if self._stream:
            self._unsent.append(sse.event({"type": kind, **fields}, kind))

    def _message(self, content: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def _ending(self) -> dict[str, Any]:
        parser = self._parser
        if parser.finish_reason == "stop" and parser.stop_string is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": parser.stop_string}
        return {"stop_reason": _STOP_REASONS[parser.finish_reason], "stop_sequence": None}

    def _usage(self, output_tokens: int) -> dict[str, Any]:
        return {
            "input_tokens": self._prompt_tokens - self._parser.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": self._parser.cached_tokens,
            "output_tokens": output_tokens,
            "service_tier": "standard",
        }
