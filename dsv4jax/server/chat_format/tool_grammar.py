"""The llguidance grammar of a whole assistant turn: reasoning, then an answer or tool calls in DSML."""

import dataclasses
import json
import re
from collections.abc import Sequence
from typing import Any

from dsv4jax.server.chat_format.variant import DSML, TagNames
from dsv4jax.server.errors import invalid
from dsv4jax.server.wire.enforceable import check_schema, check_size, unenforceable
from dsv4jax.server.wire.limits import MAX_SCHEMA_BYTES

_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"}
_DEFINITIONS = ("$defs", "definitions")
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
_REFERENCE = re.compile(r'"\$ref": "([^"]*)"')
_NAME = r'[^"<>\n]+'
_MAX_NESTING = 4  # of unions and references that are taken apart in search of plain strings
_MAX_GRAMMAR_BYTES = 16 * MAX_SCHEMA_BYTES  # each parameter that refers to a definition carries a copy of them all
_RULE_BYTES = 64  # about the size of the rule for one value
# The chat format writes JSON in this style, so the model is not pushed off what it knows.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclasses.dataclass(frozen=True)
class Markers:
    """The ids of the markers in a reply. The same letters, spelled out in other tokens, are text."""

    think_end: int
    dsml: int
    end_of_turn: int


@dataclasses.dataclass(frozen=True)
class ToolRule:
    """A tool that the model may call. A `schema` of None leaves its arguments free."""

    name: str
    schema: dict[str, Any] | None


def reply_grammar(
    markers: Markers,
    tags: TagNames,
    *,
    thinking: bool,
    budget: int | None,
    answer: str | None,
    tools: Sequence[ToolRule],
    forced: bool,
    parallel: bool,
) -> str:
    """Returns the grammar of a reply, in llguidance's JSON form.

    Args:
        markers: The ids of the format's markers.
        tags: The names in the tags of tool calls.
        thinking: Whether the reply starts inside the reasoning.
        budget: The most tokens of reasoning, or None.
        answer: The grammar of an answer, or None for any text.
        tools: The tools that may be called instead of, or after, an answer.
        forced: Whether the reply must be calls.
        parallel: Whether it may hold several calls.
    """
    builder = _GrammarBuilder(markers, tags)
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


class _GrammarBuilder:
    """Collects the lines of a Lark grammar, and the JSON schemas that they refer to."""

    def __init__(self, markers: Markers, tags: TagNames) -> None:
        self.lines = [f"TEXT: /(?s:.*)/ & ~/(?s:.*){DSML}(?s:.*)/"]
        self._dsml = f"<[{markers.dsml}]>"
        self._tags = tags
        self._subgrammars: list[dict[str, Any]] = []
        self._names: dict[str, str] = {}  # of the terminals and subgrammars so far, by their text
        self._bytes = 0

    def finish(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self.lines])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._subgrammars]})

    def terminal(self, body: str) -> str:
        """Returns the name of a terminal. Text that only its end sets apart must be one lexeme with that end."""
        if body not in self._names:
            self._names[body] = f"T{len(self._names)}"
            self.lines.append(f"{self._names[body]}: {body}")
        return self._names[body]

    def subgrammar(self, grammar: str) -> str:
        """Returns a reference to a grammar in llguidance's JSON form."""
        if grammar not in self._names:
            self._names[grammar] = f"g{len(self._names)}"
            (definition,) = json.loads(grammar)["grammars"]
            self._subgrammars.append(definition | {"name": self._names[grammar]})
        return f"@{self._names[grammar]}"

    def calls(self, tools: Sequence[ToolRule], parallel: bool) -> str:
        """Returns the rule for the block of calls, from just after its first "<"."""
        # Tools with the same schema share a rule, so that many of them cost the parser few items.
        heads_by_body: dict[str, list[str]] = {}
        for tool in tools:
            head = _literal(f'{self._tags.call} name="{tool.name}">\n')
            heads_by_body.setdefault(self._parameters(tool), []).append(head)
        bodies = [f"{self.terminal(' | '.join(heads))} {body}" for body, heads in heads_by_body.items()]
        call_end = _literal(f"{self._tags.call}>\n")
        self.lines.append(f'call: "<" {self._dsml} ({" | ".join(bodies)}) "</" {self._dsml} {call_end}')
        block_start = _literal(f"{self._tags.block}>\n")
        block_end = _literal(f"{self._tags.block}>")
        return f'{self._dsml} {block_start} call{"+" if parallel else ""} "</" {self._dsml} {block_end}'

    def _parameters(self, tool: ToolRule) -> str:
        schema: dict[str, Any] = {"additionalProperties": True} if tool.schema is None else tool.schema
        param = f"tools.{tool.name}"
        unknown = sorted(schema.keys() - _OBJECT_KEYWORDS)
        if unknown:
            raise unenforceable(param, f"'{unknown[0]}' is not supported at the top of its schema")
        properties = schema.get("properties", {})
        required = schema.get("required", [])
        names_valid = isinstance(required, list) and all(isinstance(name, str) for name in required)
        if not isinstance(properties, dict) or not names_valid:
            raise invalid(param, "needs an object as 'properties' and an array of names as 'required'")
        check_schema(param, schema)

        extra = schema.get("additionalProperties", bool(schema) and "properties" not in schema)
        properties = properties | {name: extra or {} for name in required if name not in properties}
        if not properties and extra is not False:
            any_name = self.terminal(f'/{self._tags.parameter} name="{_NAME}" /')
            return self._parameter(any_name, self._values(extra, schema, param)) + "*"
        rules = []
        required_names = set(required)
        for name, value in properties.items():
            if not re.fullmatch(_NAME, name):
                raise unenforceable(param, f"the parameter name {name!r} does not fit in a tag")
            head = _literal(f'{self._tags.parameter} name="{name}" ')
            rule = self._parameter(head, self._values(value, schema, param))
            rules.append(rule if name in required_names else f"{rule}?")
        return " ".join(rules)

    def _parameter(self, head: str, values: Sequence[str]) -> str:
        end = _literal(f"{self._tags.parameter}>\n")
        return f'("<" {self._dsml} {head} ({" | ".join(values)}) {self._dsml} {end})'

    def _values(self, schema: Any, root: dict[str, Any], param: str, *, depth: int = _MAX_NESTING) -> list[str]:
        """Returns each way to write a value, up to the "</" after it. Strings are bare, and all else is JSON."""
        self._spend(param, _RULE_BYTES)
        keywords = {}
        if isinstance(schema, dict):
            keywords = {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
        members = _union_members(keywords, root)
        if members and depth:
            return [value for member in members for value in self._values(member, root, param, depth=depth - 1)]
        if schema is True or (isinstance(schema, dict) and not keywords):
            return [self._bare_string("TEXT"), self._json({}, root, param)]
        string_rule = _string_rule(keywords)
        if string_rule is None:
            return [self._json(schema, root, param)]
        if keywords.keys() & {"minLength", "maxLength"}:  # the bare form leaves out one character
            return [self._bare_string(string_rule), self._json(schema, root, param)]
        return [self._bare_string(string_rule)]

    def _bare_string(self, rule: str) -> str:
        value_and_end = self.terminal(f'({rule}) "</"')
        return f'"string=\\"true\\">" {value_and_end}'

    def _json(self, schema: Any, root: dict[str, Any], param: str) -> str:
        if not isinstance(schema, dict):
            raise invalid(param, "has a parameter whose schema is not an object")
        if _REFERENCE.search(json.dumps(schema)):
            schema = schema | {key: root[key] for key in _DEFINITIONS if key in root}
        for reference in _REFERENCE.findall(json.dumps(schema)):
            if not reference.startswith(("#/$defs/", "#/definitions/")):
                raise unenforceable(param, "'$ref' may point only into '$defs' or 'definitions'")
        grammar = json.dumps({"grammars": [{"json_schema": schema | {"x-guidance": _JSON_STYLE}}]})
        if grammar not in self._names:
            self._spend(param, len(grammar))
        return f'"string=\\"false\\">" {self.subgrammar(grammar)} "</"'

    def _spend(self, param: str, size: int) -> None:
        self._bytes += size
        if self._bytes > _MAX_GRAMMAR_BYTES:
            raise unenforceable(param, f"the tools' grammar would pass the limit of {_MAX_GRAMMAR_BYTES} bytes")


def _union_members(keywords: dict[str, Any], root: dict[str, Any]) -> list[Any]:
    """Returns the schemas that a union or a reference stands for, or nothing for any other schema."""
    match keywords:
        case {"anyOf": list(members)} if len(keywords) == 1:
            return members
        case {"$ref": str(reference)} if len(keywords) == 1:
            section, _, name = reference.removeprefix("#/").partition("/")
            if section in _DEFINITIONS and isinstance(root.get(section), dict) and name in root[section]:
                return [root[section][name]]
        case {"type": list(kinds)} if keywords.keys() <= {"type", "minLength", "maxLength"}:
            return [keywords | {"type": kind} for kind in kinds]
    return []


def _string_rule(schema: dict[str, Any]) -> str | None:
    """Returns the rule for a plain string, or None. A string with a pattern or a format is enforced as JSON."""
    if schema.get("type", "string") != "string":
        return None
    keywords = schema.keys() - {"type"}
    if keywords in ({"enum"}, {"const"}):
        options = schema.get("enum", [schema.get("const")])
        if isinstance(options, list) and options and all(isinstance(option, str) for option in options):
            return " | ".join(map(_literal, options))
        return None
    if "type" not in schema:
        return None
    if not keywords:
        return "TEXT"
    if keywords <= {"minLength", "maxLength"} and all(type(schema[keyword]) is int for keyword in keywords):
        # Intersecting a length with TEXT's complement makes llguidance build a state for each pair of their states,
        # which passes its limits with a large vocabulary. Leaving out the marker's first character needs no complement.
        return f"/[^{DSML[0]}]{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/"
    return None
