"""Filters on a reply's text as it streams: line breaks that belong to the format, and stop strings."""

import string
from collections.abc import Sequence


class Paragraphs:
    """Drops the line breaks that the format puts around the reasoning and before tool calls.

    Args:
        trims_start: Whether line breaks at the start are dropped.
        holds_newlines: Whether markup may follow, so that line breaks must wait for the text after them.

    Attributes:
        is_blank: Whether there has been nothing but whitespace.
        line_has_text: Whether the current line has more than whitespace.
    """

    def __init__(self, trims_start: bool, holds_newlines: bool) -> None:
        self.is_blank = True
        self.line_has_text = False
        self._holds_newlines = holds_newlines
        self._trimmed = "\n" if trims_start else ""  # the characters to drop until other text comes
        self._held = ""

    def push(self, text: str) -> str:
        """Returns the text that can be sent."""
        if self._trimmed:
            text = text.lstrip(self._trimmed)
        if not text:
            return ""
        self._trimmed = ""
        self.is_blank = self.is_blank and text.isspace()
        _, newline, line = text.rpartition("\n")
        self.line_has_text = bool(line.strip()) or (self.line_has_text and not newline)
        if not self._holds_newlines:
            return text
        text = self._held + text
        sent = text.rstrip("\n")
        self._held = text[len(sent) :]
        return sent

    def break_paragraph(self) -> None:
        """Notes that markup was taken out here. Any text after it starts a new paragraph."""
        self._held = "" if self.is_blank else "\n\n"
        self._trimmed = string.whitespace
        self.line_has_text = False

    def finish(self) -> str:
        """Returns the line breaks that end the text, unless markup followed them."""
        return "" if self._trimmed else self._held


class StopStrings:
    """Ends the answer at the first stop string, and holds back text that may be the start of one.

    Args:
        stops: The stop strings.
        keeps_stop: Whether the string that matches stays in the text.
    """

    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._held = ""

    def push(self, text: str, counts: bool) -> tuple[str, str | None]:
        """Returns the text that can be sent, and the stop string that ends it, if any.

        Args:
            text: The next piece of the answer.
            counts: Whether a stop string that ends in this piece ends the answer. Before `min_tokens`, none does.
        """
        seen = len(self._held)
        text = self._held + text
        matches = []
        for stop in self._stops if counts else ():
            start = text.find(stop, max(seen - len(stop) + 1, 0))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if matches:
            end, start, stop = min(matches)
            self._held = ""
            return text[: end if self._keeps_stop else start], stop
        start = min(_start_of_prefix(text, stop) for stop in self._stops)
        self._held = text[start:]
        return text[:start], None

    def release(self) -> str:
        """Returns the text that was held back, once no stop string can complete it."""
        held = self._held
        self._held = ""
        return held


def _start_of_prefix(text: str, stop: str) -> int:
    """Returns where the longest end of `text` that begins `stop` starts, or the length of the text."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
