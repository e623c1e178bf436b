"""The llguidance grammar of a whole assistant turn: reasoning, then an answer or tool calls in DSML."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from dsv4jax.server.errors import invalid
from dsv4jax.server.wire.constraints import check_grammar, check_size
from dsv4jax.server.wire.limits import MAX_SCHEMA_BYTES

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"}
_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
_REFERENCE = re.compile(r'"\$ref": "([^"]*)"')
_MAX_NESTING = 4  # of unions and references taken apart in search of plain strings
_MAX_GRAMMAR_BYTES = 16 * MAX_SCHEMA_BYTES  # each parameter that refers to a definition carries a copy of them all
# How the chat format writes JSON, so that the model is not pushed off what it knows.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclasses.dataclass(frozen=True)
class Markers:
    """The reply parser knows these by id: the same letters spelled out in other tokens are text to it."""

    think_end: int
    dsml: int


@dataclasses.dataclass(frozen=True)
class ToolRule:
    name: str
    schema: dict[str, Any] | None  # None leaves the parameters free


def reply_grammar(
    markers: Markers,
    *,
    thinking: bool,
    budget: int | None,
    answer: str | None,
    tools: Sequence[ToolRule],
    forced: bool,
    parallel: bool,
) -> str:
    """`budget` is the most tokens of reasoning, and `answer` a grammar for the text after it."""
    builder = _Builder(markers)
    endings = []
    if not forced:
        endings.append(builder.subgrammar(answer) if answer else "TEXT")
    if tools:
        check_size("tools", [tool.schema for tool in tools])
        lead = '"\\n\\n<"' if forced or answer else builder.terminal('TEXT "<"')
        endings.append(f"{lead} {builder.calls(tools, parallel)}")
    thought = ""
    if thinking:
        builder.lines.append(f"thought[max_tokens={budget}]: TEXT" if budget else "thought: TEXT")
        thought = f"thought <[{markers.think_end}]> "
    return builder.finish(f"{thought}({' | '.join(endings)})")


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Builder:
    def __init__(self, markers: Markers) -> None:
        self.lines = ["TEXT: /(?s:.*)/ & ~/(?s:.*)｜DSML｜(?s:.*)/"]
        self._dsml = f"<[{markers.dsml}]>"
        self._grammars: list[dict[str, Any]] = []
        self._names: dict[str, str] = {}
        self._bytes = 0

    def finish(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self.lines])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._grammars]})

    def terminal(self, body: str) -> str:
        """Text that only its end tells apart from what follows must be one lexeme with that end."""
        if body not in self._names:
            self._names[body] = f"T{len(self._names)}"
            self.lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def subgrammar(self, grammar: str) -> str:
        if grammar not in self._names:
            self._names[grammar] = name = f"g{len(self._names)}"
            (definition,) = json.loads(grammar)["grammars"]
            self._grammars.append(definition | {"name": name})
        return f"@{self._names[grammar]}"

    def calls(self, tools: Sequence[ToolRule], parallel: bool) -> str:
        """The block of calls, from just after its first "<"."""
        dsml = self._dsml
        for index, tool in enumerate(tools):
            head = _literal(f'invoke name="{tool.name}">\n')
            self.lines.append(f'call{index}: "<" {dsml} {head} {self._parameters(tool)} "</" {dsml} "invoke>\\n"')
        call = " | ".join(f"call{index}" for index in range(len(tools)))
        return f'{dsml} "tool_calls>\\n" ({call}){"+" if parallel else ""} "</" {dsml} "tool_calls>"'

    def _parameters(self, tool: ToolRule) -> str:
        schema: dict[str, Any] = {"additionalProperties": True} if tool.schema is None else tool.schema
        param = f"tools.{tool.name}"
        if unknown := sorted(schema.keys() - _OBJECT_KEYWORDS):
            raise invalid(param, f"cannot be enforced: '{unknown[0]}' is not supported at the top of its schema")
        properties, required = schema.get("properties", {}), schema.get("required", [])
        names_valid = isinstance(required, list) and all(isinstance(name, str) for name in required)
        if not isinstance(properties, dict) or not names_valid:
            raise invalid(param, "needs an object as 'properties' and an array of names as 'required'")
        extra = schema.get("additionalProperties", bool(schema) and "properties" not in schema)
        properties = properties | {name: extra or {} for name in required if name not in properties}
        if not properties and extra is not False:
            return self._parameter(self.terminal('/parameter name="[^"<>\\n]+" /'), extra, schema, param) + "*"
        return " ".join(
            self._parameter(_literal(f'parameter name="{name}" '), value, schema, param) + "?" * (name not in required)
            for name, value in properties.items()
        )

    def _parameter(self, head: str, schema: Any, root: dict[str, Any], param: str) -> str:
        values = " | ".join(self._values(schema, root, param, _MAX_NESTING))
        return f'("<" {self._dsml} {head} ({values}) {self._dsml} "parameter>\\n")'

    def _values(self, schema: Any, root: dict[str, Any], param: str, depth: int) -> list[str]:
        """Each way to write a value, up to the "</" after it. The format has strings bare and all else as JSON."""
        self._spend(param, 64)
        bare = (
            {key: value for key, value in schema.items() if key not in _ANNOTATIONS} if isinstance(schema, dict) else {}
        )
        parts: list[Any] = []
        match bare:
            case {"anyOf": list(parts)} if len(bare) == 1:
                pass
            case {"$ref": str(reference)} if len(bare) == 1:
                section, _, name = reference.removeprefix("#/").partition("/")
                if section in _DEFINITIONS and isinstance(root.get(section), dict) and name in root[section]:
                    parts = [root[section][name]]
            case {"type": list(kinds)} if len(bare) == 1:
                parts = [{"type": kind} for kind in kinds]
            case _:
                parts = []
        if parts and depth:
            return [value for part in parts for value in self._values(part, root, param, depth - 1)]
        if schema is True or (isinstance(schema, dict) and not bare):
            return [self._bare_string("TEXT"), self._json({}, root, param)]
        if strings := _string_rule(bare):
            return [self._bare_string(strings)]
        return [self._json(schema, root, param)]

    def _bare_string(self, rule: str) -> str:
        return f'"string=\\"true\\">" {self.terminal(f"({rule}) {_literal('</')}")}'

    def _json(self, schema: Any, root: dict[str, Any], param: str) -> str:
        if not isinstance(schema, dict):
            raise invalid(param, "has a parameter whose schema is not an object")
        if references := _REFERENCE.findall(json.dumps(schema)):
            schema = schema | {key: root[key] for key in _DEFINITIONS if key in root}
            references = _REFERENCE.findall(json.dumps(schema))
        if not all(reference.startswith(("#/$defs/", "#/definitions/")) for reference in references):
            raise invalid(param, "cannot be enforced: '$ref' may point only into '$defs' or 'definitions'")
        grammar = json.dumps({"grammars": [{"json_schema": schema | {"x-guidance": _JSON_STYLE}}]})
        if grammar not in self._names:
            self._spend(param, len(grammar))
            check_grammar(param, grammar)
        return f'"string=\\"false\\">" {self.subgrammar(grammar)} "</"'

    def _spend(self, param: str, size: int) -> None:
        self._bytes += size
        if self._bytes > _MAX_GRAMMAR_BYTES:
            raise invalid(param, f"cannot be enforced: the tools' grammar would pass {_MAX_GRAMMAR_BYTES} bytes")


def _string_rule(schema: dict[str, Any]) -> str | None:
    """None for anything else than a plain string. One with a pattern or format goes as JSON, which enforces them."""
    if schema.get("type", "string") != "string":
        return None
    keywords = schema.keys() - {"type"}
    if keywords in ({"enum"}, {"const"}):
        options = schema.get("enum", [schema.get("const")])
        if isinstance(options, list) and options and all(isinstance(option, str) for option in options):
            return " | ".join(map(_literal, options))
    elif "type" in schema and not keywords:
        return "TEXT"
    elif "type" in schema and keywords <= {"minLength", "maxLength"} and all(type(schema[k]) is int for k in keywords):
        return f"TEXT & /(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    return None
