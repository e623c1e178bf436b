"""Reads a request's JSON so that every field is either used or refused by name."""

import json
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from dsv4jax.server.errors import ApiError, invalid

_TYPE_NAMES = {
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
}


def parse_body(body: bytes | Mapping[str, Any]) -> "Fields":
    try:
        parsed = json.loads(body) if isinstance(body, bytes) else body
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None
    if not isinstance(parsed, Mapping):
        raise ApiError(400, "The body must be a JSON object")
    for name, value in parsed.items():
        try:
            json.dumps([name, value], ensure_ascii=False, allow_nan=False).encode()
        except UnicodeEncodeError:
            raise invalid(name, "holds half of a surrogate pair") from None
        except ValueError:
            raise invalid(name, "holds NaN or an infinite number") from None
        except RecursionError:
            raise invalid(name, "is nested too deeply") from None
    return Fields(parsed)


class Fields:
    """The fields of one JSON object that nobody has taken yet. A null counts as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.given = {name: value for name, value in values.items() if value is not None}
        self._left = dict(self.given)
        self.prefix = prefix

    def error(self, name: str, problem: str) -> ApiError:
        return invalid(self.prefix + name, problem)

    def take(self, name: str, *types: type, default: Any = None) -> Any:
        if name not in self._left:
            return default
        value = self._left.pop(name)
        if type(value) in types or (type(value) is int and float in types):
            return value
        raise self.error(name, f"must be {' or '.join(_TYPE_NAMES[t] for t in types)}, not {reprlib.repr(value)}")

    def require(self, name: str, *types: type) -> Any:
        if name not in self._left:
            raise self.error(name, "is required")
        return self.take(name, *types)

    def integer(self, name: str, low: int, high: int | None = None, *, default: int | None = None) -> Any:
        value = self.take(name, int, default=default)
        if value is not None and (value < low or (high is not None and value > high)):
            bounds = f"at least {low}" if high is None else f"between {low} and {high}"
            raise self.error(name, f"must be {bounds}, not {reprlib.repr(value)}")
        return value

    def choice(self, name: str, options: Iterable[str], default: str | None = None) -> Any:
        value = self.take(name, str, default=default)
        if value is not None and value not in options:
            raise self.error(name, f"must be one of {', '.join(options)}, not {reprlib.repr(value)}")
        return value

    def items(self, name: str, kind: type) -> list[Any]:
        values = self.take(name, list, default=[])
        if not set(map(type, values)) <= {kind}:
            raise self.error(name, f"must be an array in which each item is {_TYPE_NAMES[kind]}")
        return values

    def child(self, name: str) -> "Fields":
        return Fields(self.take(name, dict, default={}), f"{self.prefix}{name}.")

    def ignore(self, *names: str) -> None:
        """For labels and hints, which ask for no change in the reply."""
        for name in names:
            self._left.pop(name, None)

    def only(self, **accepted: Iterable[Any]) -> None:
        """For options that are not supported, whose values here ask for what happens anyway."""
        for name, values in accepted.items():
            if name in self._left and self._left.pop(name) not in values:
                raise self.error(name, f"is supported only as {' or '.join(map(json.dumps, values))}")

    def finish(self) -> None:
        for name in self._left:
            raise self.error(name[:100], "is not supported")
