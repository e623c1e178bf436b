"""The form that an answer must take, in OpenAI's, Anthropic's, vLLM's and SGLang's spellings."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import llguidance
import pydantic

from dsv4jax.server.errors import invalid
from dsv4jax.server.wire.enforceable import check_schema, check_size, unenforceable
from dsv4jax.server.wire.limits import MAX_PATTERN_BYTES, MAX_SCHEMA_BYTES
from dsv4jax.server.wire.validation import Array, FieldError, Hint, JsonObject, Options

type _Kind = Literal["json", "regex", "choice", "grammar"]
type _Source = tuple[_Kind, Any]  # the value is None if the field is absent

_ANY_OBJECT = {"type": "object"}
# llguidance allows any amount of whitespace by default, and a model that is unsure what comes next fills the reply
# with it. This leaves room for a line break and deep indentation.
_BOUNDED_WHITESPACE = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,40}"}


@dataclasses.dataclass(frozen=True)
class Constraint:
    """A constraint on the answer.

    Attributes:
        param: The field that asked for it.
        grammar: The grammar, in llguidance's JSON form.
        schema: The JSON schema, if it is one. A chat prompt also shows that to the model.
    """

    param: str
    grammar: str
    schema: Any = None


def _check_schema_type(value: Any) -> Any:
    if not isinstance(value, dict | str):
        raise ValueError("must be an object or a string")
    return value


_SchemaOrText = Annotated[Any, pydantic.PlainValidator(_check_schema_type, json_schema_input_type=JsonObject | str)]


class NamedSchema(Options):
    """A JSON schema with OpenAI's labels."""

    definition: JsonObject | None = pydantic.Field(None, alias="schema")
    name: Hint = None
    description: Hint = None
    strict: Hint = None  # a schema is always enforced


class ResponseFormat(NamedSchema):
    """The answer's format. Chat Completions nests the schema under `json_schema`; the other protocols do not."""

    type: Literal["text", "json_object", "json_schema", "regex"] = "text"
    json_schema: NamedSchema | None = None
    regex: str | None = None

    @pydantic.model_validator(mode="after")
    def _check_type(self) -> "ResponseFormat":
        values = {"json_schema": ("schema", (self.json_schema or self).definition), "regex": ("regex", self.regex)}
        for kind, (field, value) in values.items():
            if self.type == kind and value is None:
                raise FieldError(field, "is required")
            if self.type != kind and value is not None:
                raise FieldError(field, f"needs the type '{kind}'")
        return self

    def source(self) -> _Source:
        if self.type == "regex":
            return "regex", self.regex
        return "json", _ANY_OBJECT if self.type == "json_object" else (self.json_schema or self).definition


class StructuredOutputs(Options):
    """vLLM's `structured_outputs`."""

    definition: _SchemaOrText = pydantic.Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Array[str] | None = None
    grammar: str | None = None


class ConstraintOptions(Options):
    """The fields with which vLLM and SGLang constrain an answer."""

    structured_outputs: StructuredOutputs | None = None
    guided_json: _SchemaOrText = None
    guided_regex: str | None = None
    guided_choice: Array[str] | None = None
    guided_grammar: str | None = None
    json_schema: _SchemaOrText = None
    regex: str | None = None
    ebnf: str | None = None

    def constraint(self, formats: Mapping[str, ResponseFormat | None]) -> Constraint | None:
        """Returns the one constraint that the request has, if any.

        Args:
            formats: The protocol's own fields for the answer's format, by name.
        """
        sources = {param: given.source() for param, given in formats.items() if given is not None}
        if (structured := self.structured_outputs) is not None:
            sources["structured_outputs.json"] = "json", structured.definition
            sources["structured_outputs.json_object"] = "json", _ANY_OBJECT if structured.json_object else None
            sources["structured_outputs.regex"] = "regex", structured.regex
            sources["structured_outputs.choice"] = "choice", structured.choice
            sources["structured_outputs.grammar"] = "grammar", structured.grammar
        sources["guided_json"] = "json", self.guided_json
        sources["guided_regex"] = "regex", self.guided_regex
        sources["guided_choice"] = "choice", self.guided_choice
        sources["guided_grammar"] = "grammar", self.guided_grammar
        sources["json_schema"] = "json", self.json_schema
        sources["regex"] = "regex", self.regex
        sources["ebnf"] = "grammar", self.ebnf
        params = [param for param, (_, value) in sources.items() if value is not None]
        if len(params) > 1:
            raise invalid(params[1], f"cannot be combined with '{params[0]}'")
        return _to_constraint(params[0], *sources[params[0]]) if params else None


def _to_constraint(param: str, kind: _Kind, value: Any) -> Constraint:
    check_size(param, value, MAX_PATTERN_BYTES if kind in ("regex", "grammar") else MAX_SCHEMA_BYTES)
    schema = None
    try:
        if kind == "json":
            schema = json.loads(value) if isinstance(value, str) else value
            grammar = _json_grammar(param, schema)
        elif kind == "choice":
            grammar = _choice_grammar(param, value)
        elif kind == "grammar":
            grammar = json.dumps({"grammars": [{"lark_grammar": llguidance.grammar_from("grammar", value)}]})
        else:
            grammar = llguidance.grammar_from("regex", value)
    except (ValueError, RecursionError) as error:
        raise unenforceable(param, error) from None
    return Constraint(param, grammar, schema)


def _json_grammar(param: str, schema: Any) -> str:
    if not isinstance(schema, dict):
        raise unenforceable(param, "a schema must be an object")
    check_schema(param, schema)
    return json.dumps({"grammars": [{"json_schema": {"x-guidance": _BOUNDED_WHITESPACE} | schema}]})


def _choice_grammar(param: str, options: list[str]) -> str:
    if not options:
        raise invalid(param, "must hold one or more strings")
    # As one terminal, the options cost the parser one item. As rules, they would cost one each.
    alternatives = " | ".join(json.dumps(option, ensure_ascii=False) for option in options if option)
    rules = f"start: CHOICE{'?' if '' in options else ''}\nCHOICE: {alternatives}" if alternatives else 'start: ""'
    return json.dumps({"grammars": [{"lark_grammar": rules}]})
