"""A request's body, as the service hands it to an endpoint."""

import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any

import pydantic

from dsv4jax.server.errors import ApiError, invalid
from dsv4jax.server.wire import validation
from dsv4jax.server.wire.limits import MAX_JSON_DEPTH


class Fields:
    """The fields of a request's body, before they are validated. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.given = {name: value for name, value in values.items() if value is not None}

    def take(self, name: str, *types: type) -> Any:
        """Returns one field, or None, for a caller that needs it before the endpoint validates the body."""
        value = self.given.get(name)
        if value is not None and type(value) not in types:
            expected = " or ".join(validation.TYPE_NAMES[kind] for kind in types)
            raise invalid(name, f"must be {expected}, not {reprlib.repr(value)}")
        return value

    def validate[T: pydantic.BaseModel](self, model: type[T]) -> T:
        """Returns the body as `model`, or raises the 400 that names the first field at fault."""
        try:
            return model.model_validate(self.given)
        except pydantic.ValidationError as error:
            raise validation.to_api_error(error) from None


def parse_body(body: bytes | Mapping[str, Any]) -> Fields:
    """Returns the fields of a body, which may be JSON text or already parsed."""
    try:
        parsed = json.loads(body) if isinstance(body, bytes) else body
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(parsed, Mapping):
        raise ApiError(400, "The body must be a JSON object")
    _check_value(dict(parsed), [])
    return Fields(parsed)


def _check_value(value: Any, path: list[str | int]) -> None:
    """Refuses what Python's parser lets through, but a tokenizer or a reply cannot hold."""
    if len(path) > MAX_JSON_DEPTH:
        raise invalid(validation.format_path(path[:3]), f"is nested more than {MAX_JSON_DEPTH} levels deep")
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise invalid(validation.format_path(path), "holds half of a surrogate pair") from None
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise invalid(validation.format_path(path), "holds NaN or an infinite number")
    elif isinstance(value, dict):
        for key, child in value.items():
            _check_value(key, path)
            _check_value(child, [*path, key])
    elif isinstance(value, list):
        for index, child in enumerate(value):
            if type(child) is not int:  # token ids, by far the most common
                _check_value(child, [*path, index])
