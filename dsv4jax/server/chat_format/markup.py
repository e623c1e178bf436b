"""Splits a reply's text into plain text and the tags of tool calls, however the model spelled those."""

import dataclasses
import difflib
import functools
import re
from typing import Literal

from dsv4jax.server.chat_format.variant import DSML, TagNames

# Stands for the DSML token in the text. Decoding never gives a lone surrogate, so no other tokens can imitate it.
MARKER = "\ud800"

_MAX_TAG_CHARS = 400  # after the marker; enough for the longest tool name
_SIMILARITY = 0.5  # how close a misspelt name must be
_START = re.compile(f"[<{MARKER}]")
_MARKED_HEAD = re.compile(f"(?:</?)?{MARKER}")
_POSSIBLE_HEAD = re.compile(r"</?[|｜DSML]{0,8} ?[a-z_]{0,12}")
_TERMINATOR = re.compile(f"[<>\n{MARKER}]")
_NAME_AND_ATTRIBUTES = re.compile(r""" ?/?(\w*)(?:\s*\w+\s*=\s*(?:"[^"]*"|'[^']*'|[\w.-]+))*""")
_CUT_OFF = re.compile(r""" ?\w*(?: name=["'][^"']*["'])?(?: \w*(?:=(?:["'][^"']*["']?)?)?)?""")
_NAME_ATTRIBUTE = re.compile(r"""(?<!\w)(?!string\b)\w+\s*=\s*["']?(.*?)(?:["']|\s+string\s*=|\s*$)""")
_STRING_ATTRIBUTE = re.compile(r"""\bstring\s*=\s*["']?(true|false)""", re.IGNORECASE)

type Element = Literal["block", "call", "parameter"]


@dataclasses.dataclass(frozen=True)
class Tag:
    """Something that may be a tag. Its context decides whether it is markup or text.

    Attributes:
        text: What the model wrote.
        element: What it opens or closes, or None if its name is like none of the format's.
        closing: Whether it has a slash.
        marked: Whether it holds the DSML token. Without that, it is markup only beside tags that do.
        name: Its `name` attribute, or None if that is missing or empty.
        is_string: Its `string` attribute, or None if that is missing.
        cut_off: Whether the reply ended inside it.
    """

    text: str
    element: Element | None = None
    closing: bool = False
    marked: bool = True
    name: str | None = None
    is_string: bool | None = None
    cut_off: bool = False

    def opens(self, element: Element) -> bool:
        return self.element == element and not self.closing

    @property
    def closes_parameter(self) -> bool:
        """Whether it can be a parameter's closing tag, were it to follow a value. That may lack its name or slash."""
        bare = self.name is None and self.is_string is None
        return self.element in ("parameter", None) and (self.closing or bare)


type Lexeme = str | Tag


def text_of(lexeme: Lexeme) -> str:
    return lexeme if isinstance(lexeme, str) else lexeme.text


@functools.cache
def _unmarked_head(tags: TagNames) -> re.Pattern[str]:
    """Matches the start of a tag whose marker is missing or spelled out, such as `</parameter` or `<|DSML|invoke`."""
    names = "|".join(name.strip() for name in dataclasses.astuple(tags))
    lone_space = "| " if tags.call.startswith(" ") else ""  # what is left of V4.1's marker if it is missing
    return re.compile(rf"</?(?:[|｜]{{0,2}}DSML[|｜]{{0,2}} ?{lone_space})?(?=(?:{names})[ >]|>)")


class Lexer:
    """Takes a reply in pieces. Where they are split changes only where the plain text is split."""

    def __init__(self, tags: TagNames) -> None:
        self._elements: dict[str, Element] = {
            tags.block.strip(): "block",
            tags.call.strip(): "call",
            tags.parameter.strip(): "parameter",
        }
        self._unmarked_head = _unmarked_head(tags)
        self._held = ""

    def push(self, text: str, final: bool = False) -> list[Lexeme]:
        """Returns the lexemes that are now certain. With `final`, no more text follows, and nothing is held back."""
        text = self._held + text
        self._held = ""
        lexemes: list[Lexeme] = []
        position = 0
        while (start := _START.search(text, position)) is not None:
            if start.start() > position:
                lexemes.append(text[position : start.start()])
            position = start.start()
            lexeme = self._read(text, position, final)
            if lexeme is None:
                self._held = text[position:]
                return lexemes
            lexemes.append(lexeme[0])
            position = lexeme[1]
        if position < len(text):
            lexemes.append(text[position:])
        return lexemes

    def _read(self, text: str, start: int, final: bool) -> tuple[Lexeme, int] | None:
        """Returns the lexeme that begins at a "<" or a marker, and its end; or None if that depends on what follows."""
        marked_head = _MARKED_HEAD.match(text, start)
        head = marked_head or self._unmarked_head.match(text, start)
        if head is None:
            if _POSSIBLE_HEAD.fullmatch(text, start):
                return (Tag(text[start:], marked=False, cut_off=True), len(text)) if final else None
            return "<", start + 1

        limit = head.end() + _MAX_TAG_CHARS
        terminator = _TERMINATOR.search(text, head.end(), limit)
        body = text[head.end() : terminator.start() if terminator else limit]
        if terminator is None and len(text) < limit:
            if not final:
                return None
            if _CUT_OFF.fullmatch(body):
                written = text[start:].replace(MARKER, DSML)
                return Tag(written, marked=marked_head is not None, cut_off=True), len(text)

        well_formed = _NAME_AND_ATTRIBUTES.match(body)
        assert well_formed is not None  # every part of the pattern is optional
        rest = body[well_formed.end() :].strip(" /")
        if terminator and terminator[0] == ">" and (not rest or rest.endswith(('"', "'"))):
            end = terminator.end()
        elif marked_head:  # its ">" is missing
            body = well_formed[0]
            end = head.end() + len(body)
        else:
            return "<", start + 1
        closing = "/" in head[0] or body.lstrip().startswith("/")
        tag = Tag(text[start:end].replace(MARKER, DSML), closing=closing, marked=marked_head is not None)
        return self._describe(tag, well_formed[1], body[well_formed.end(1) :]), end

    def _describe(self, tag: Tag, word: str, attributes: str) -> Tag:
        """Fills in a tag's element and attributes. Where the two disagree, the attributes tell the element."""
        element = self._elements.get(word)
        if element is None:
            similar = difflib.get_close_matches(word.lower(), self._elements, n=1, cutoff=_SIMILARITY)
            element = self._elements[similar[0]] if similar else None
        if tag.closing:
            return dataclasses.replace(tag, element=element)
        name = _NAME_ATTRIBUTE.search(attributes)
        string = _STRING_ATTRIBUTE.search(attributes)
        if string:
            element = "parameter"
        elif name and element != "parameter":
            element = "call"
        return dataclasses.replace(
            tag,
            element=element,
            name=name[1] if name and name[1] else None,
            is_string=string[1].lower() == "true" if string else None,
        )
