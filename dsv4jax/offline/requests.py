"""Reads a JSON Lines file of requests. A line is a bare request body, or wraps one as OpenAI's batch files do."""

import collections
import dataclasses
import hashlib
import json
import reprlib
from pathlib import Path
from typing import Any

from dsv4jax.server.errors import ApiError, invalid

ID_PREFIX = "batch_req_"

_PATH_BY_FIELD = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/responses"}


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    """One request, not yet parsed."""

    number: int
    id: str  # made from the text, so that it still names the line after others are added, fixed or removed
    text: str


def read_lines(path: Path) -> list[Line]:
    """Returns the lines that are not blank. A bad line is returned too, and fails by itself when it runs.

    Raises:
        ValueError: If the file holds no request, or if two lines have the same `custom_id`.
    """
    lines = []
    repeats = collections.Counter[str]()
    # Bytes that are not UTF-8 are kept, so that they fail their own line and not the file.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, raw in enumerate(file, 1):
            text = raw.strip()
            if text:
                digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:20]
                repeats[digest] += 1
                lines.append(Line(number, f"{ID_PREFIX}{digest}_{repeats[digest]}", text))
    if not lines:
        raise ValueError(f"{path} holds no requests")
    _check_as_a_whole(lines, path)
    return lines


def parse(line: Line) -> tuple[str | int | None, dict[str, Any]]:
    """Returns a line's `custom_id` and its other fields. Raises `ApiError`."""
    try:
        line.text.encode()
        request = json.loads(line.text)
    except UnicodeEncodeError:
        raise ApiError(400, "The line is not UTF-8; save the file in that encoding") from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
        raise ApiError(400, f"The line is not valid JSON ({problem}); write one whole request on each line") from None
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The line cannot be read: {error}") from None
    if not isinstance(request, dict):
        raise ApiError(400, "The line must be a JSON object")
    custom_id = request.pop("custom_id", None)
    if custom_id is not None and type(custom_id) not in (str, int):
        raise invalid("custom_id", "must be a string or an integer")
    return custom_id, request


def route(request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the endpoint and the body of a parsed line. Raises `ApiError`."""
    body = request
    if "body" in request:
        _check_wrapper(request)
        body = request["body"]
        if request.get("url"):
            return request["url"], body
    for field, path in _PATH_BY_FIELD.items():
        if field in body:
            return path, body
    raise ApiError(400, "The request needs 'messages', 'prompt' or 'input'")


def _check_wrapper(request: dict[str, Any]) -> None:
    if request.get("method", "POST") != "POST":
        raise invalid("method", "must be POST")
    for field in request:
        if field not in ("body", "method", "url"):
            raise invalid(field, "is not supported beside 'body'")
    if not isinstance(request["body"], dict):
        raise invalid("body", "must be an object")
    if not isinstance(request.get("url"), str | None):
        raise invalid("url", "must be a string")


def _check_as_a_whole(lines: list[Line], path: Path) -> None:
    """Refuses a repeated `custom_id`, and a file in another format, for which the model need not be loaded."""
    first_lines: dict[str | int, int] = {}
    problems = []
    for line in lines:
        try:
            custom_id, _ = parse(line)
        except ApiError as error:
            problems.append(f"line {line.number}: {error.message}")
            continue
        if custom_id is None:
            continue
        if custom_id in first_lines:
            raise ValueError(
                f"{path}, lines {first_lines[custom_id]} and {line.number} have the same custom_id, "
                f"{reprlib.repr(custom_id)}, so their results could not be told apart"
            )
        first_lines[custom_id] = line.number
    if len(problems) == len(lines):
        raise ValueError(f"{path} holds no request that can be read; {problems[0]}")
