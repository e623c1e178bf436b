"""Turns the parameters of one call into its arguments: a valid JSON object that holds all that the model gave."""

import dataclasses
import itertools
import json
import math
from collections.abc import Mapping
from typing import Any

from dsv4jax.server.chat_format.conversation import Tool
from dsv4jax.server.chat_format.events import Arguments, CallEnd, CallStart, Content, Event

_WRAPPERS = ("arguments", "input")  # the model sometimes puts all the arguments inside a parameter of these names


@dataclasses.dataclass
class _Parameter:
    name: str | None
    is_string: bool | None
    pieces: list[str] = dataclasses.field(default_factory=list)
    streams: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class CallWriter:
    """Writes the events of one call.

    A string streams as it comes. Any other value is held until it is whole, since it may prove not to be JSON. What
    lacks a name is held until the call ends, when the names that were given tell which one is missing.

    Args:
        name: The tool's name, or None if the model left it out.
        tools: The tools that were offered.
        events: Where the events go.
    """

    def __init__(self, name: str | None, tools: Mapping[str, Tool], events: list[Event]) -> None:
        self.name = name
        self.has_parameters = False
        self._tools = tools
        self._tool = tools.get(name or "") or Tool("")
        self._events = events
        self._open = _Parameter(None, None)
        self._held: list[_Parameter] = []
        self._written: dict[str, str] = {}  # the text of each value, by its name
        self._remarks: list[str] = []
        if name is not None:
            events.append(CallStart(name))

    def expects(self, name: str | None) -> bool:
        """Tells whether the call could go on with a parameter of this name."""
        declared = self._tool.properties
        return name not in self._written and name != self._open.name and (name in declared or not declared)

    def repeats(self, name: str | None) -> bool:
        """Tells whether this is the name of the open parameter."""
        return name == self._open.name

    def open_parameter(self, name: str | None, is_string: bool | None) -> bool:
        """Starts a parameter. Returns whether its value is a bare string."""
        self.has_parameters = self.has_parameters or name is not None
        if is_string is None and self._declares_string(name):
            is_string = True
        self._open = _Parameter(name, is_string)
        if is_string and name is not None and name not in self._written and not self._must_hold(name):
            self._open.streams = True
            self._events.append(Arguments(f'{self._key(name)}"'))
        return bool(is_string)

    def add_text(self, text: str) -> None:
        """Adds to the open parameter's value."""
        self._open.pieces.append(text)
        if text and self._open.streams:
            self._events.append(Arguments(_quote(text)[1:-1]))

    def close_parameter(self, has_closing_tag: bool) -> None:
        """Ends the open parameter. Text with neither an opening nor a closing tag is no parameter's value."""
        parameter = self._open
        if parameter.name is None and parameter.is_string is None and not has_closing_tag:
            self._add_loose_text(parameter.text)
        elif parameter.name is None or self._must_hold(parameter.name):
            self._held.append(parameter)
        elif parameter.streams:
            self._written[parameter.name] = parameter.text
            self._events.append(Arguments('"'))
        else:
            self._write(parameter.name, parameter)

    def finish(self) -> bool:
        """Ends the call. Returns False if there was none to make, since nothing tells which tool was meant."""
        if self.name is None and not self._infer_tool():
            given = {parameter.name or "value": parameter.text for parameter in self._held}
            self._remarks += [json.dumps(given, ensure_ascii=False)] if given else []
            self._events += map(Content, self._remarks)
            return False
        self._unwrap()
        for parameter in self._held:
            if parameter.name is not None:
                self._write(parameter.name, parameter)
        for parameter in self._held:
            if parameter.name is None:
                missing = (name for name in (*self._tool.required, *self._tool.properties) if name not in self._written)
                self._write(next(missing, "value"), parameter)
        self._events += [Arguments("}" if self._written else "{}"), CallEnd(), *map(Content, self._remarks)]
        return True

    def break_off(self) -> None:
        """Ends a call that the reply left unfinished. Text that had no tags is kept as part of the answer."""
        if self._open.name is None and self._open.is_string is None and self._open.text.strip():
            self._events.append(Content(self._open.text))

    def _must_hold(self, name: str) -> bool:
        may_wrap = name in _WRAPPERS and "properties" in self._tool.parameters and name not in self._tool.properties
        return self.name is None or (may_wrap and not self._written)

    def _declares_string(self, name: str | None) -> bool:
        schema = self._tool.properties.get(name or "")
        return isinstance(schema, dict) and schema.get("type") == "string"

    def _key(self, name: str) -> str:
        return f"{', ' if self._written else '{'}{_quote(name)}: "

    def _write(self, name: str, parameter: _Parameter) -> None:
        text = parameter.text
        if self._written.get(name) == text:
            return
        is_string = self._declares_string(name) if parameter.is_string is None else parameter.is_string
        # JSON parsers keep only the last value of a repeated key, so a second value gets a name of its own.
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        name = next(candidate for candidate in candidates if candidate not in self._written)
        self._events.append(Arguments(self._key(name) + (_quote(text) if is_string else _as_json(text))))
        self._written[name] = text

    def _add_loose_text(self, text: str) -> None:
        self._open = _Parameter(None, False)  # so that `break_off` does not add the text again
        members = _members(text)
        if members is None:
            self._remarks.append(text.strip())
        else:
            self._held += members

    def _unwrap(self) -> None:
        if not self._written and len(self._held) == 1 and self._must_hold(self._held[0].name or ""):
            members = _members(self._held[0].text)
            if members is not None:
                self._held = members

    def _infer_tool(self) -> bool:
        """Names the call after the only tool that its parameters fit. Calling the wrong tool could do harm."""
        given = {parameter.name for parameter in self._held if parameter.name is not None}
        fitting = [tool for tool in self._tools.values() if given <= tool.properties.keys()]
        if len(fitting) > 1:
            fitting = [tool for tool in fitting if given >= set(tool.required)]
        if len(fitting) != 1:
            return False
        self._tool = fitting[0]
        self.name = self._tool.name
        self._events.append(CallStart(self.name))
        return True


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _finite(digits: str) -> float:
    value = float(digits)
    if not math.isfinite(value):
        raise ValueError(f"JSON has no {digits}")
    return value


def _parse(text: str, strict: bool) -> Any:
    return json.loads(text, strict=strict, parse_float=_finite, parse_constant=_finite)


def _as_json(text: str) -> str:
    """Returns the text if it is JSON; mended, if only raw line breaks in its strings spoil it; or else as a string."""
    for strict in (True, False):
        try:
            value = _parse(text, strict)
        except (ValueError, RecursionError):
            continue
        return text.strip() if strict else json.dumps(value, ensure_ascii=False)
    return _quote(text)


def _members(text: str) -> list[_Parameter] | None:
    """Returns the members of a JSON object as parameters, or None if the text is not one."""
    try:
        value = _parse(text, strict=False)
    except (ValueError, RecursionError):
        return None
    if not isinstance(value, dict):
        return None
    return [_Parameter(name, False, [json.dumps(member, ensure_ascii=False)]) for name, member in value.items()]
