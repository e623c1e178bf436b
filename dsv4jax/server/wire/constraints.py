"""The form that an answer must take, in OpenAI's, vLLM's and SGLang's spellings."""

import dataclasses
import json
from typing import Any

import llguidance

from dsv4jax.server.errors import ApiError, invalid
from dsv4jax.server.wire.fields import Fields
from dsv4jax.server.wire.limits import MAX_PATTERN_BYTES, MAX_SCHEMA_BYTES

_ANY_OBJECT = {"type": "object"}
_KINDS: dict[str, tuple[type, ...]] = {"json": (dict, str), "regex": (str,), "choice": (list,), "grammar": (str,)}
_TOP_LEVEL = {f"guided_{kind}": kind for kind in _KINDS} | {"json_schema": "json", "regex": "regex", "ebnf": "grammar"}


@dataclasses.dataclass(frozen=True)
class Constraint:
    param: str
    grammar: str  # in llguidance's JSON form
    schema: Any = None  # a JSON schema, which a chat prompt also shows to the model


def read_constraint(fields: Fields, response_format: Fields) -> Constraint | None:
    """Takes the extensions from `fields`, and all of `response_format`, which each protocol keeps in its own place."""
    found = _read_response_format(response_format)
    structured = fields.child("structured_outputs")
    found += [(f"structured_outputs.{kind}", kind, structured.take(kind, *types)) for kind, types in _KINDS.items()]
    if structured.take("json_object", bool):
        found.append(("structured_outputs.json_object", "json", _ANY_OBJECT))
    structured.finish()
    found += [(name, kind, fields.take(name, *_KINDS[kind])) for name, kind in _TOP_LEVEL.items()]
    found = [entry for entry in found if entry[2] is not None]
    if len(found) > 1:
        raise invalid(found[1][0], f"cannot be combined with '{found[0][0]}'")
    return _compile(*found[0]) if found else None


def check_size(param: str, value: Any, limit: int = MAX_SCHEMA_BYTES) -> None:
    size = len(json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode())
    if size > limit:
        raise invalid(param, f"takes {size} bytes; the limit for what is enforced is {limit}")


def check_grammar(param: str, grammar: str) -> None:
    limits = llguidance.LLParserLimits(verbose_errors=False)
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(grammar, limits=limits)
    if failed:
        raise _unenforceable(param, messages[0])


def _unenforceable(param: str, reason: object) -> ApiError:
    return invalid(param, f"cannot be enforced: {str(reason)[:500]}")


def _read_response_format(fields: Fields) -> list[tuple[str, str, Any]]:
    param = fields.prefix.removesuffix(".")
    found: list[tuple[str, str, Any]] = []
    match fields.choice("type", ("text", "json_object", "json_schema", "regex"), "text"):
        case "json_object":
            found = [(param, "json", _ANY_OBJECT)]
        case "regex":
            found = [(param, "regex", fields.require("regex", str))]
        case "json_schema":
            holder = fields.child("json_schema") if "json_schema" in fields.given else fields
            holder.ignore("name", "description", "strict")  # a schema is always enforced
            found = [(param, "json", holder.require("schema", dict))]
            holder.finish()
    fields.finish()
    return found


def _compile(param: str, kind: Any, value: Any) -> Constraint:
    check_size(param, value, MAX_PATTERN_BYTES if kind in ("regex", "grammar") else MAX_SCHEMA_BYTES)
    if kind == "choice" and not (value and all(isinstance(option, str) for option in value)):
        raise invalid(param, "must hold one or more strings")
    try:
        schema = (json.loads(value) if isinstance(value, str) else value) if kind == "json" else None
        grammar = llguidance.grammar_from(kind, value if isinstance(value, str) else json.dumps(value))
    except (ValueError, RecursionError) as error:
        raise _unenforceable(param, error) from None
    if kind in ("choice", "grammar"):  # these come back as bare Lark
        grammar = json.dumps({"grammars": [{"lark_grammar": grammar}]})
    check_grammar(param, grammar)
    return Constraint(param, grammar, schema)
