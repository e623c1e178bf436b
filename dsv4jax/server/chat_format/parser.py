"""Feeds one sequence's results to deepseek-recipe's reply parser."""

import json
from collections.abc import Sequence
from typing import Any

import deepseek_recipe as recipe

from dsv4jax.engine.request import Result, SamplingParams
from dsv4jax.server import sse
from dsv4jax.server.chat_format.prompt import ChatFormat, Prompt
from dsv4jax.server.chat_format.tool_calls import CallWatcher, Token
from dsv4jax.server.wire import logprobs

_Chunk = recipe.InferenceChunk


class ReplyParser:
    def __init__(self, chat: ChatFormat, prompt: Prompt, params: SamplingParams, generator: Any) -> None:
        self.cached_tokens = 0
        self.token_ids: list[int] = []  # up to the end of the reply, which a stop string may bring forward
        self._chat, self._params = chat, params
        self._prompt_tokens = len(prompt.ids)
        self._processor = recipe.StreamProcessor(generator, prompt.parsing, chat.tokenizer)
        self._calls = CallWatcher(chat.vocabulary.tokenizer, chat.markers.dsml, prompt.tools)
        self._has_stop_strings = bool(prompt.parsing.stop_sequences)
        self._started = False

    @property
    def finished(self) -> bool:
        return self._processor.finished

    def feed(self, result: Result) -> list[Any]:
        """Returns the protocol's events."""
        events = []
        if not self._started:
            self._started, self.cached_tokens = True, result.cached_tokens
            usage = recipe.PromptUsage(prompt_tokens=self._prompt_tokens, prompt_cache_hit_tokens=result.cached_tokens)
            events += self._processor.push(_Chunk.ready(prompt_usage=usage))
        tokens: list[Token] = [(token, None) for token in result.token_ids]
        if self._params.logprobs is not None:
            tokens = [(token, (value, list(top.items()))) for token, value, top in logprobs.scored_output(result)]
        stop_token = result.finish_reason == "stop" and tokens and tokens[-1][0] in self._params.stop_token_ids
        events += self._parse(tokens[:-1] if stop_token else tokens)
        if result.finish_reason and not self.finished:
            self.token_ids += result.token_ids[-1:] if stop_token else []
            events += self._push(self._calls.release())
            # The package would report a call that the model broke off as complete, with half its arguments.
            complete = result.finish_reason == "stop" and not self._calls.in_call()
            reasons = recipe.InferenceFinishReason
            if not self.finished:
                events += self._processor.push(_Chunk.finish(reasons.Stop if complete else reasons.Length))
        return events

    def _parse(self, tokens: Sequence[Token]) -> list[Any]:
        chat, ids = self._chat, [token for token, _ in tokens]
        # The package drops a whole chunk if the reply ends inside its last character, and does not say where in a
        # chunk it met a stop string. So only plain text goes in runs.
        one_by_one = self._has_stop_strings or self._calls.active or chat.markers.dsml in ids
        if not one_by_one and chat.partial_ids.isdisjoint(ids) and chat.special_ids.isdisjoint(ids):
            self.token_ids += ids
            return self._push(tokens)
        events = []
        for token in tokens:
            self.token_ids.append(token[0])
            if token[0] not in chat.special_ids:
                events += self._push(self._calls.push(token))
            if self.finished:
                break
        return events

    def _push(self, piece: Sequence[Token] | str) -> list[Any]:
        if not piece:
            return []
        if isinstance(piece, str):
            return self._processor.push(_Chunk.text(piece))
        scores = None if self._params.logprobs is None else [score for _, score in piece]
        return self._processor.push(_Chunk.tokens([token for token, _ in piece], scores))


class EventReply:
    """A reply in the Responses or Messages protocol, which have one choice and named events."""

    def __init__(self, parser: ReplyParser, whole: recipe.ResponsesResponse | recipe.MessagesResponse, stream: bool):
        self._parser, self._whole, self._stream = parser, whole, stream

    def feed(self, index: int, result: Result) -> str:
        events = self._parser.feed(result)
        if not self._stream:
            for event in events:
                self._whole.accumulate(event)
            return ""
        payloads = [json.loads(event.to_json()) for event in events]
        if self._parser.finished:
            for payload in payloads:
                if payload["type"] in ("message_delta", "response.completed", "response.incomplete"):
                    self._recount(payload.get("response", payload))
        return "".join(sse.event(payload, payload["type"]) for payload in payloads)

    def finished(self, index: int) -> bool:
        return self._parser.finished

    def last_events(self) -> str:
        return ""

    def body(self) -> dict[str, Any]:
        return self._recount(json.loads(self._whole.to_json()))

    def _recount(self, holder: dict[str, Any]) -> dict[str, Any]:
        """The package counts only the tokens that became text."""
        usage = holder["usage"]
        usage["output_tokens"] = len(self._parser.token_ids)
        if "total_tokens" in usage:
            usage["total_tokens"] = usage["input_tokens"] + usage["output_tokens"]
        return holder
