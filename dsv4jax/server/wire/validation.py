"""What the request models share: their base classes, unions by type, and errors that name the field.

Each field of a protocol is one of three things. It is honoured; or it is a `Hint`, which is ignored because the
answer is right without it; or it is `refused`, because ignoring it would make the answer wrong.
"""

import functools
import operator
import reprlib
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NoReturn

import pydantic
from pydantic.json_schema import GenerateJsonSchema, WithJsonSchema

from dsv4jax.server.errors import ApiError, invalid

TYPE_NAMES = {
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}
TEXT_ONLY = "this server reads and writes text only"
NOT_STORED = "this server stores no conversations, so send the whole history"

_EXPECTED_TYPES = {
    "bool_type": bool,
    "int_type": int,
    "float_type": float,
    "string_type": str,
    "list_type": list,
    "dict_type": dict,
    "model_type": dict,
}
_MAX_KEY_CHARS = 100

Hint = Annotated[Any, pydantic.Field(description="Accepted and ignored.")]
JsonObject = dict[str, Any]
# Without `FailFast`, a long array of wrong items would make an error for each.
type Array[T] = Annotated[list[T], pydantic.FailFast()]


class FieldError(ValueError):
    """Raised by a model's validator about one of its fields. `problem` continues a sentence about the field."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(problem)
        self.field = field


class Options(pydantic.BaseModel):
    """A JSON object of options. An unknown key is refused, since it may be a misspelt one. A null counts as absent."""

    model_config = pydantic.ConfigDict(strict=True, extra="forbid", defer_build=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        given = {name: value for name, value in values.items() if value is not None}
        if cls.model_config["extra"] == "forbid":
            known = _keys_of(cls)
            for name in given:  # pydantic would go on to make an error for every other unknown key
                if name not in known:
                    raise FieldError(name, "is not supported")
        return given


class Record(Options):
    """A message, a block or a tool. Unknown keys are ignored, since clients replay what other servers wrote."""

    model_config = pydantic.ConfigDict(extra="ignore")


@functools.cache
def _keys_of(model: type[pydantic.BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())


def refused(reason: str) -> Any:
    """Returns the annotation for a field that may only be absent or null, as in `Annotated[None, refused("why")]`."""

    def refuse(value: Any) -> NoReturn:
        raise ValueError(f"is not supported: {reason}")

    schema = {"type": "null", "description": f"Refused: {reason}."}
    return pydantic.PlainValidator(refuse, json_schema_input_type=Annotated[None, WithJsonSchema(schema)])


def one_of(
    *models: type[Options],
    key: str = "type",
    default: str | Callable[[dict[str, Any]], str] | None = None,
    normalize: Callable[[str], str] = str,
    refusals: Mapping[str, str] | None = None,
    otherwise: str = "",
    from_string: str | None = None,
) -> Any:
    """Returns the annotation for a union whose member is chosen by one key. Errors name an unknown value of the key.

    Args:
        models: The members. Each declares `key` as a `Literal`.
        key: The key that tells them apart.
        default: The key's value when it is absent, or a function that tells it from the object.
        normalize: Maps other spellings of the key's value to those that the members declare.
        refusals: For values that no member has, why they are not supported.
        otherwise: The reason for any other value.
        from_string: If given, a bare string stands for an object that holds it under this key.
    """
    members = {tag: model for model in models for tag in typing.get_args(model.model_fields[key].annotation)}

    def choose(value: Any) -> Options:
        if from_string is not None and isinstance(value, str):
            value = {from_string: value}
        if not isinstance(value, dict):
            raise ValueError(f"must be an object, not {reprlib.repr(value)}")
        tag = value.get(key) or (default(value) if callable(default) else default)
        if tag is None:
            raise FieldError(key, "is required")
        if isinstance(tag, str) and normalize(tag) in members:
            return members[normalize(tag)].model_validate(value | {key: normalize(tag)})
        reason = (refusals or {}).get(str(tag), otherwise) or f"the {key}s are {', '.join(members)}"
        raise ValueError(f"has the {key} {reprlib.repr(tag)}, which is not supported: {reason}")

    accepted = [*models, str] if from_string else models
    return pydantic.PlainValidator(choose, json_schema_input_type=functools.reduce(operator.or_, accepted))


def or_string(array: Any, wrap: Callable[[str], Any]) -> Any:
    """Returns the annotation for an `array` that may also be given as a string, which `wrap` turns into its item."""

    def widen(value: Any) -> Any:
        if isinstance(value, str):
            return [wrap(value)]
        if not isinstance(value, list):
            raise ValueError(f"must be a string or an array, not {reprlib.repr(value)}")
        return value

    return pydantic.BeforeValidator(widen, json_schema_input_type=str | array)


def agreed[T](values: Mapping[str, T | None]) -> T | None:
    """Returns the value of a setting that several fields can give. Raises if two of them differ.

    Args:
        values: What each field says, by its name; None if it is absent.
    """
    given = [(name, value) for name, value in values.items() if value is not None]
    for name, value in given[1:]:
        if value != given[0][1]:
            raise invalid(name, f"conflicts with '{given[0][0]}'")
    return given[0][1] if given else None


def format_path(path: Sequence[str | int]) -> str:
    """Writes the location of a value as clients do, as in `messages[2].content`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:_MAX_KEY_CHARS]}" for step in path)
    return "".join(steps).removeprefix(".") or "body"


def to_api_error(error: pydantic.ValidationError) -> ApiError:
    """Returns the 400 for the first fault that pydantic found."""
    fault = error.errors(include_url=False)[0]
    path = list(fault["loc"])
    kind = fault["type"]
    context = fault.get("ctx", {})
    if kind == "value_error":
        cause = context["error"]
        if isinstance(cause, FieldError):
            path.append(cause.field)
        problem = str(cause)
    elif kind == "missing":
        problem = "is required"
    elif kind == "too_short":
        problem = "may not be empty"
    elif kind == "too_long":
        problem = f"has more than the limit of {context['max_length']} items"
    elif kind in _EXPECTED_TYPES:
        problem = f"must be {TYPE_NAMES[_EXPECTED_TYPES[kind]]}, not {reprlib.repr(fault['input'])}"
    else:
        requirement = fault["msg"].partition(" should ")[2] or fault["msg"]
        problem = f"must {requirement}, not {reprlib.repr(fault['input'])}"
    return invalid(format_path(path), problem)


class _NullableDefaults(GenerateJsonSchema):
    """Says that any field with a default may be null, which `Options` treats as absent."""

    def default_schema(self, schema: Any) -> dict[str, Any]:
        generated = super().default_schema(schema)
        default = generated.pop("default", None)
        members = generated.get("anyOf", [generated])
        if all(member.get("type") != "null" and member.keys() - {"description"} for member in members):
            generated = {"anyOf": [generated, {"type": "null"}]}
        return generated if default is None else generated | {"default": default}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema(adapter: pydantic.TypeAdapter[Any]) -> dict[str, Any]:
    """Returns the JSON schema of a request, with its definitions written in place so that it can stand anywhere."""
    schema = adapter.json_schema(schema_generator=_NullableDefaults)
    definitions = schema.pop("$defs", {})

    def inline(node: Any) -> Any:
        if isinstance(node, list):
            return [inline(item) for item in node]
        if not isinstance(node, dict):
            return node
        inlined = {key: inline(value) for key, value in node.items() if key != "$ref"}
        if "$ref" in node:
            return inline(definitions[node["$ref"].rpartition("/")[2]]) | inlined
        return inlined

    return inline(schema)
