"""Parses one sequence's tokens into reasoning, an answer and tool calls.

deepseek-recipe has a parser too. It is not used, because it trusts the markup: a missing closing tag costs it an
argument, and a tag that is only mentioned costs it the answer.
"""

import codecs
import collections
from collections.abc import Sequence
from typing import Literal

from dsv4jax.engine.request import Result, SamplingParams
from dsv4jax.server.chat_format.block import CallBlock, Ending, Verdict
from dsv4jax.server.chat_format.events import CallStart, Content, Event, Reasoning
from dsv4jax.server.chat_format.markup import MARKER, Lexeme, Lexer, Tag
from dsv4jax.server.chat_format.prompt import ChatFormat, Prompt
from dsv4jax.server.chat_format.text import Paragraphs, StopStrings
from dsv4jax.server.wire import logprobs

type FinishReason = Literal["stop", "length", "tool_calls"]


class ReplyParser:
    """Parses one choice. How its tokens are grouped into results changes only where its text is split.

    Attributes:
        token_ids: The tokens up to the end of the reply, which a stop string may bring forward.
        reasoning_tokens: How many of them are reasoning.
        cached_tokens: How many prompt tokens came from the prefix cache.
        reasoning_scores: The scores of the reasoning's tokens, if the request wants them, until the reader takes them.
        content_scores: The same for the answer's tokens.
        finish_reason: None until the reply has ended.
        stop_string: The stop string that ended it, if one did.
    """

    def __init__(self, chat: ChatFormat, prompt: Prompt, params: SamplingParams) -> None:
        self.token_ids: list[int] = []
        self.reasoning_tokens = 0
        self.cached_tokens = 0
        self.reasoning_scores: list[logprobs.Scored] = []
        self.content_scores: list[logprobs.Scored] = []
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self._chat = chat
        self._prompt = prompt
        self._params = params
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._lexer = Lexer(chat.variant.tags) if prompt.tools else None
        self._stops = StopStrings(prompt.turn.stop, params.include_stop_str_in_output) if prompt.turn.stop else None
        self._markers = {chat.markers.dsml, chat.markers.think_end, chat.think_start_id}
        self._skipped = chat.special_ids if params.skip_special_tokens else set()
        self._in_reasoning = prompt.in_reasoning
        self._paragraphs = self._new_paragraphs(trims_start=prompt.in_reasoning and prompt.turn.start == "new")
        self._block: CallBlock | None = None
        self._draft: list[Event] = []
        self._has_calls = False
        self._unfinished_call = False
        self._events: list[Event] = []

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    def feed(self, result: Result) -> list[Event]:
        """Takes what the sequence has gained, and returns the events that are now certain."""
        self.cached_tokens += result.cached_tokens
        tokens = result.token_ids
        hides_last = result.finish_reason == "stop" and bool(tokens) and self._is_hidden_stop_token(tokens[-1])
        shown = tokens[:-1] if hides_last else tokens
        if self._stops is None and self._params.logprobs is None and self._markers.isdisjoint(shown):
            self._push_text(shown)
        else:
            scores = logprobs.scored_output(result)
            for token in shown:
                self._push_token(token, next(scores, None))
                if self.stop_string is not None:
                    break
        if result.finish_reason is not None and self.stop_string is None:
            self.token_ids += tokens[len(shown) :]
            self._end("stop" if result.finish_reason == "stop" else "length")

        if self.stop_string is not None or result.finish_reason == "stop":
            self.finish_reason = "tool_calls" if self._has_calls else "stop"
        elif result.finish_reason is not None:
            self.finish_reason = "length"
        if self._unfinished_call:  # a call that the model broke off must not pass for a whole one
            self.finish_reason = "length"
        events = self._events
        self._events = []
        return events

    def _is_hidden_stop_token(self, token: int) -> bool:
        is_stop_token = token == self._chat.markers.end_of_turn or token in self._params.stop_token_ids
        return is_stop_token and not self._params.include_stop_str_in_output

    def _new_paragraphs(self, trims_start: bool) -> Paragraphs:
        return Paragraphs(trims_start, holds_newlines=self._in_reasoning or bool(self._prompt.tools))

    def _push_token(self, token: int, score: logprobs.Scored | None) -> None:
        markers = self._chat.markers
        # Before any text, the tags around the reasoning are repeats of those that end the prompt.
        at_start = self._paragraphs.is_blank and self._block is None and self._prompt.turn.start == "new"
        if token == markers.think_end and self._in_reasoning:
            self.token_ids.append(token)
            self._end_reasoning()
        elif token in (markers.think_end, self._chat.think_start_id) and at_start:
            self.token_ids.append(token)
        elif token == markers.dsml and self._lexer is not None:
            self._count([token])
            self._route(self._lexer.push(MARKER))
        else:
            if score is not None and token not in self._skipped and self._block is None:
                (self.reasoning_scores if self._in_reasoning else self.content_scores).append(score)
            self._push_text([token])

    def _count(self, tokens: Sequence[int]) -> None:
        self.token_ids += tokens
        if self._in_reasoning:
            self.reasoning_tokens += len(tokens)

    def _push_text(self, tokens: Sequence[int]) -> None:
        self._count(tokens)
        piece_bytes = self._chat.vocabulary.piece_bytes
        text = self._decoder.decode(b"".join([piece_bytes[token] for token in tokens if token not in self._skipped]))
        if self._lexer is None:
            self._write(text)
        else:
            self._route(self._lexer.push(text))

    def _route(self, lexemes: Sequence[Lexeme]) -> None:
        """Sends each lexeme to the open block of calls, or to the text."""
        queue = collections.deque(lexemes)
        while queue:
            lexeme = queue.popleft()
            if self._block is None:
                if not isinstance(lexeme, Tag):
                    self._write(lexeme)
                    continue
                self._block = CallBlock(self._prompt.tools, self._paragraphs.line_has_text, self._in_reasoning)
            rest = self._block.push(lexeme)
            if rest:
                self._end_block("text")
                queue.extendleft(reversed(rest))
            elif self._block.certain:
                self._take_events(self._block.events)

    def _end_block(self, ending: Ending) -> None:
        block = self._block
        if block is None:
            return
        self._block = None
        verdict = block.end(ending)
        if verdict is Verdict.DRAFT:
            self._draft = block.events
        if verdict is Verdict.MENTION or (verdict is Verdict.DRAFT and ending == "text"):
            self._write(block.text)
            return
        if verdict is Verdict.CALLS:
            self._unfinished_call = block.unfinished
            self._take_events(block.events)
        self._paragraphs.break_paragraph()

    def _take_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Content):
                self._in_reasoning = False
                self._paragraphs.break_paragraph()
                self._write(event.text)
            elif self.stop_string is None:
                if isinstance(event, CallStart):
                    self._has_calls = True
                    self._release_stop_prefix()
                self._events.append(event)
        events.clear()

    def _end_reasoning(self) -> None:
        if self._lexer is not None:
            self._route(self._lexer.push("", final=True))
        if self._block is None:
            self._draft = []  # more reasoning followed it
        self._end_block("think_end")
        self._in_reasoning = False
        self._paragraphs = self._new_paragraphs(trims_start=self._prompt.turn.constraint is None)

    def _end(self, ending: Ending) -> None:
        if self._lexer is not None:
            self._route(self._lexer.push("", final=True))
        self._end_block(ending)
        self._emit(self._paragraphs.finish())
        self._release_stop_prefix()
        if ending == "stop" and not self._has_calls:
            self._take_events(self._draft)

    def _write(self, text: str) -> None:
        self._emit(self._paragraphs.push(text))

    def _emit(self, text: str) -> None:
        if not text or self.stop_string is not None:
            return
        if self._in_reasoning:
            self._events.append(Reasoning(text))
            return
        if self._stops is not None:
            text, self.stop_string = self._stops.push(text, counts=len(self.token_ids) > self._params.min_tokens)
        if text:
            self._events.append(Content(text))

    def _release_stop_prefix(self) -> None:
        text = self._stops.release() if self._stops is not None else ""
        if text:
            self._events.append(Content(text))
