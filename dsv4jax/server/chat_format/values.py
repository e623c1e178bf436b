"""Finds where a parameter's value ends. Its closing tag may be missing, and it may itself hold tags."""

import re
from collections.abc import Callable

from dsv4jax.server.chat_format.markup import Lexeme, Tag, text_of

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_QUOTE_OR_NEWLINE = re.compile('["\n]')


class ValueReader:
    """Reads one value.

    The model writes a line break or another tag after each closing tag. So a tag that is followed on its line by
    text is part of the value, and so is one inside a JSON string.

    Args:
        may_be_json: Whether the value is not declared to be a bare string.
        is_expected: Tells whether the call could go on with a parameter of this name.

    Attributes:
        rest: None until the value has ended; then the lexemes that follow it, from the tag that ended it.
        is_empty: Whether the value has no text so far.
    """

    def __init__(self, may_be_json: bool, is_expected: Callable[[str | None], bool]) -> None:
        self.rest: list[Lexeme] | None = None
        self.is_empty = True
        self._may_be_json = may_be_json
        self._is_expected = is_expected
        self._undecided: list[Lexeme] = []  # a tag, and what has followed it
        self._newline = ""  # belongs to the markup if the closing tag turns out to be missing
        self._unscanned: list[str] = []
        self._is_json: bool | None = None
        self._in_string = False

    def push(self, lexeme: Lexeme | None) -> str:
        """Returns the text that is now known to belong to the value. None says that the reply has ended."""
        if isinstance(lexeme, str) and self._undecided and isinstance(self._undecided[-1], str):
            self._undecided[-1] += lexeme
        elif lexeme is not None:
            self._undecided.append(lexeme)
        text = ""
        while self._undecided:
            first = self._undecided[0]
            if isinstance(first, Tag):
                ends = self._ends_value(first, self._undecided[1:], final=lexeme is None)
                if ends is None:
                    break
                if ends:
                    self.rest = self._undecided
                    return text + self._newline if first.closes_parameter else text
            text += self._take(text_of(self._undecided.pop(0)))
        return text

    def _take(self, text: str) -> str:
        if self._may_be_json:
            self._unscanned.append(text)
        text = self._newline + text
        self._newline = "\n" if text.endswith("\n") else ""
        text = text.removesuffix("\n")
        self.is_empty = self.is_empty and not text
        return text

    def _ends_value(self, tag: Tag, following: list[Lexeme], final: bool) -> bool | None:
        """Tells whether a tag is markup, or returns None if that depends on what is still to come."""
        if self._in_json_string():
            # A JSON string holds no line break. If one comes before the next quote, the string was never closed.
            found = _QUOTE_OR_NEWLINE.search("".join(lexeme for lexeme in following if isinstance(lexeme, str)))
            if found is None and not final:
                return None
            if found is not None and found[0] == '"':
                return False
        if tag.marked and tag.opens("parameter") and not tag.closes_parameter:
            return self.is_empty or bool(self._newline) or self._is_expected(tag.name)
        for lexeme in following:
            if isinstance(lexeme, Tag):
                if lexeme.marked and lexeme.closes_parameter:
                    return tag.marked and tag.closes_parameter
                return tag.marked or lexeme.marked
            text = lexeme.lstrip()
            if tag.marked and "\n" in lexeme[: len(lexeme) - len(text)]:
                return True
            if text:
                return False
        return tag.marked if final else None

    def _in_json_string(self) -> bool:
        text = "".join(self._unscanned)
        self._unscanned.clear()
        if self._is_json is None and text.strip():
            self._is_json = text.lstrip().startswith(("{", "[", '"'))
        if self._is_json and _ESCAPE.sub("", text).count('"') % 2:
            self._in_string = not self._in_string
        return self._in_string
