"""Watches the tool calls in a reply's tokens for two slips of the model that the reply parser would pass on."""

import json
import re
from collections.abc import Sequence
from typing import Any

import deepseek_recipe as recipe
import tokenizers

type Token = tuple[int, Any]  # an id, and its scores if the request wants them

_DSML = "｜DSML｜"
_WRAPPERS = ("arguments", "input")
_INVOKE = re.compile(rf'{_DSML}invoke name="([^"]*)">\s*</?')
_WRAPPED = re.compile(rf"{_DSML}parameter [^>]*>(.*)</{_DSML}parameter>\s*</{_DSML}", re.DOTALL)
_TAG_TOKENS = 160  # enough for the longest tool name, a byte at a time


class CallWatcher:
    """Tells whether a call is still open, and unwraps arguments sent as one parameter that the tool does not have.

    Only such a parameter is held back; every other one streams.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer, dsml: int, tools: Sequence[recipe.ToolDefinition]) -> None:
        self._tokenizer, self._dsml = tokenizer, dsml
        self._wrappers = {tool.name: _false_wrappers(tool.parameters) for tool in tools}
        self._tag: list[int] = []  # the start of what follows the last marker, with the marker
        self._open = False
        self._held: list[Token] = []
        self._heads: list[str] = []  # how a wrapper would begin; empty once the held tokens are known to be one
        self._held_markers = 0

    @property
    def active(self) -> bool:
        """Until the first marker, tokens need not pass through here."""
        return bool(self._tag)

    def in_call(self) -> bool:
        tag = self._decode(self._tag)
        return not tag.startswith(f"{_DSML}invoke>") and (self._open or tag.startswith(f"{_DSML}invoke "))

    def push(self, token: Token) -> list[Token] | str:
        """Returns the tokens that may go on to the parser, or the text that replaces the held ones."""
        if token[0] == self._dsml:
            self._open, invoke = self.in_call(), _INVOKE.fullmatch(self._decode(self._tag))
            self._tag = [self._dsml]
            if invoke and not self._held:
                self._heads = [f'{_DSML}parameter name="{name}" ' for name in self._wrappers.get(invoke[1], ())]
                self._held, self._held_markers = [token] if self._heads else [], 1
                return [] if self._held else [token]
            self._held_markers += 1
        elif 0 < len(self._tag) < _TAG_TOKENS:
            self._tag.append(token[0])
        if not self._held:
            return [token]

        self._held.append(token)
        if self._heads:
            text = self._held_text()
            if any(text.startswith(head) for head in self._heads):
                self._heads = []
            elif not any(head.startswith(text) for head in self._heads):
                return self.release()
        # The parameter's two markers, then one that either closes the call or opens another parameter.
        return self._unwrap() if self._held_markers == 3 else []

    def release(self) -> list[Token]:
        held, self._held = self._held, []
        return held

    def _unwrap(self) -> list[Token] | str:
        wrapped = _WRAPPED.fullmatch(self._held_text())
        try:
            arguments = json.loads(wrapped[1]) if wrapped else None
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            return self.release()
        self._held = []
        # The parser already has the "<" before the first tag.
        tags = [
            f'{_DSML}parameter name="{name}" string="false">{json.dumps(value)}</{_DSML}parameter>\n'
            for name, value in arguments.items()
        ]
        return "<".join([*tags, f"/{_DSML}"])

    def _held_text(self) -> str:
        return self._decode([token for token, _ in self._held])

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def _false_wrappers(schema: Any) -> list[str]:
    properties = schema.get("properties") if isinstance(schema, dict) else None
    return [name for name in _WRAPPERS if name not in properties] if isinstance(properties, dict) else []
