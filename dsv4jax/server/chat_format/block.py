"""Reads a run of tags, and decides whether it makes tool calls, only mentions the format, or is a stray tag."""

import collections
import enum
from collections.abc import Mapping
from typing import Literal

from dsv4jax.server.chat_format.arguments import CallWriter
from dsv4jax.server.chat_format.conversation import Tool
from dsv4jax.server.chat_format.events import Event
from dsv4jax.server.chat_format.markup import Lexeme, Tag, text_of
from dsv4jax.server.chat_format.values import ValueReader

type Ending = Literal["text", "think_end", "stop", "length"]  # what comes after a block


class Verdict(enum.Enum):
    """What a block turned out to be."""

    CALLS = enum.auto()  # its events count; a stray tag has none
    MENTION = enum.auto()  # it is text, as the model wrote it
    DRAFT = enum.auto()  # it holds whole calls inside the reasoning, which count only if the reply makes no others


class CallBlock:
    """A run of tags, from the first one to the text that follows the last.

    A call is laid out on lines of its own, and a mention stands inside a sentence. Nothing is reported until the
    layout shows which this is. From then on the block is `certain`, and its events can be streamed.

    Args:
        tools: The tools that were offered.
        inline: Whether text precedes the first tag on its line.
        in_reasoning: Whether the block starts inside the reasoning, where the model also drafts calls.

    Attributes:
        events: The events that have not been taken yet.
        certain: Whether the block is known to make calls.
        unfinished: Whether it ended inside a call.
    """

    def __init__(self, tools: Mapping[str, Tool], inline: bool, in_reasoning: bool) -> None:
        self.events: list[Event] = []
        self.certain = False
        self.unfinished = False
        self._tools = tools
        self._inline = inline
        self._in_reasoning = in_reasoning
        self._written: list[str] = []  # kept until the block is certain
        self._marked = False  # whether any tag had the DSML token
        self._wrapped = False  # whether the outer tag was opened
        self._cut_off = False  # whether the reply ended inside a tag
        self._tags = 0
        self._whole_calls = 0
        self._gap = ""  # the whitespace since the last tag
        self._text_on_line = False  # whether text follows the last tag on its line
        self._call: CallWriter | None = None
        self._call_may_go_on = False  # the call's closing tag came in place of a parameter's
        self._value: ValueReader | None = None

    @property
    def text(self) -> str:
        """What the model wrote, for a block that is not certain."""
        return "".join(self._written)

    def push(self, lexeme: Lexeme) -> list[Lexeme]:
        """Takes the next lexeme. If the block has ended, returns the lexemes that follow it."""
        if not self.certain:
            self._written.append(text_of(lexeme))
        if isinstance(lexeme, Tag) and lexeme.cut_off:
            self._marked |= lexeme.marked
            self._cut_off = True
            return []
        rest = self._run([lexeme])
        rest_chars = sum(len(text_of(following)) for following in rest)
        if rest_chars and not self.certain:
            self._written = [self.text[:-rest_chars]]
        return rest

    def end(self, ending: Ending) -> Verdict:
        """Ends the block, and returns what it was."""
        while self._value is not None:
            rest = self._read_value(self._value, None)
            if not rest:
                break
            self._run(rest)
        if self._call_may_go_on:
            self._finish_call()
        verdict = self._judge(ending)
        if verdict is Verdict.CALLS and self._call is not None:
            self._call.break_off()
            self.unfinished = True
        return verdict

    def _judge(self, ending: Ending) -> Verdict:
        if self.certain:
            return Verdict.CALLS
        if not self._marked:
            return Verdict.MENTION
        reply_ended = ending in ("stop", "length")
        if self._whole_calls and reply_ended:
            return Verdict.CALLS
        if self._inline:
            return Verdict.MENTION
        if self._whole_calls and self._call is None:
            return Verdict.DRAFT
        if self._call is None:
            return Verdict.MENTION if self._text_on_line else Verdict.CALLS
        if ending == "length":
            return Verdict.CALLS
        # The model stopped inside a call, or went on with text. Only a call that was well under way was meant as one.
        goes_on_with_text = self._value is not None and not self._call.has_parameters
        under_way = self._cut_off or self._tags > (2 if goes_on_with_text else 1)
        return Verdict.CALLS if ending == "stop" and under_way else Verdict.MENTION

    def _run(self, lexemes: list[Lexeme]) -> list[Lexeme]:
        queue = collections.deque(lexemes)
        while queue:
            lexeme = queue.popleft()
            if self._value is not None:
                queue.extendleft(reversed(self._read_value(self._value, lexeme)))
                continue
            belongs = self._read_text(lexeme) if isinstance(lexeme, str) else self._read_tag(lexeme)
            if not belongs:
                return [lexeme, *queue]
        return []

    def _read_value(self, value: ValueReader, lexeme: Lexeme | None) -> list[Lexeme]:
        """Adds to the open value. If that ends it, returns the lexemes that are still to be read."""
        assert self._call is not None
        self._call.add_text(value.push(lexeme))
        if value.rest is None:
            return []
        tag, *rest = value.rest
        assert isinstance(tag, Tag)
        if value.is_empty and tag.opens("parameter") and tag.name and self._call.repeats(tag.name):
            self._value = ValueReader(not tag.is_string, self._call.expects)  # the opening tag was doubled
            return rest
        self._value = None
        self._call.close_parameter(tag.closes_parameter)
        self._call_may_go_on = tag.element == "call" and tag.closing
        return rest if tag.closes_parameter or self._call_may_go_on else [tag, *rest]

    def _read_text(self, text: str) -> bool:
        """Takes text between tags. Returns False if it follows the block."""
        words = text.lstrip()
        if not words:
            self._gap += text
            return True
        if self._call_may_go_on:
            self._finish_call()
        call = self._call
        laid_out_as_call = self._marked and not self._inline
        if call is not None and laid_out_as_call and (self.certain or self._wrapped or call.has_parameters):
            self._open_parameter(call, None, None)  # a value whose opening tag is missing
            assert self._value is not None
            self._read_value(self._value, (self._gap + text).removeprefix("\n"))
            self._gap = ""
            return True
        self._text_on_line = "\n" not in self._gap + text.removesuffix(words)
        return False

    def _read_tag(self, tag: Tag) -> bool:
        """Takes a tag outside a value. Returns False if it starts another block."""
        if not self.certain and self._follows_a_mention(tag):
            return False
        if "\n" in self._gap and self._marked:
            self._inline = False
        self._gap = ""
        self._marked |= tag.marked
        self._tags += 1
        if self._call_may_go_on and not tag.opens("parameter"):
            self._finish_call()
        self._call_may_go_on = False

        if tag.opens("block"):
            self._wrapped = True
        elif tag.opens("call"):
            self._open_call(tag)
        elif tag.opens("parameter"):
            if self._call is None and self._marked and not self._inline:
                self._call = CallWriter(None, self._tools, self.events)
            if self._call is not None and self._marked:
                self._open_parameter(self._call, tag.name, tag.is_string)
        elif tag.closing and tag.element != "parameter":
            self._finish_call()
        return True

    def _follows_a_mention(self, tag: Tag) -> bool:
        if "\n\n" in self._gap and (self._inline or not self._marked):
            return True
        starts_anew = tag.opens("block") or (tag.opens("call") and self._inline)
        return starts_anew and self._call is not None and not self._whole_calls

    def _open_call(self, tag: Tag) -> None:
        call = self._call
        if call is not None and not call.has_parameters and tag.name in (call.name, None):
            # The opening tag was doubled, or the closing tag of a call without arguments lacks its slash.
            return
        self._finish_call()
        if call is None or tag.name is not None:
            self._call = CallWriter(tag.name, self._tools, self.events)

    def _open_parameter(self, call: CallWriter, name: str | None, is_string: bool | None) -> None:
        is_bare = call.open_parameter(name, is_string)
        self._value = ValueReader(not is_bare, call.expects)
        if call.name is not None and name is not None:
            self._confirm()

    def _finish_call(self) -> None:
        self._call_may_go_on = False
        if self._call is not None:
            self._call.finish()
            self._call = None
            self._whole_calls += 1
            self._confirm()

    def _confirm(self) -> None:
        if self._marked and not self._inline and not self._in_reasoning:
            self.certain = True
