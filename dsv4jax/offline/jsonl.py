"""Runs a JSON Lines file of requests into a file of results, from where an earlier run stopped."""

import asyncio
import collections
import contextlib
import dataclasses
import fcntl
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from dsv4jax.engine.request import EngineFailed
from dsv4jax.server.errors import ApiError, invalid
from dsv4jax.server.service import Service

_log = logging.getLogger(__name__)

type Record = dict[str, Any]

_RECORD_START = b'{"id": "batch_req_'
_PATH_BY_FIELD = {"messages": "/v1/chat/completions", "prompt": "/v1/completions", "input": "/v1/responses"}


@dataclasses.dataclass(frozen=True, slots=True)
class Line:
    number: int
    id: str  # from the text, so that it still names the line after others are added, fixed or removed
    text: str


def read_lines(path: Path) -> list[Line]:
    lines = []
    seen: collections.Counter[str] = collections.Counter()
    # Bytes that are not UTF-8 are kept, so that they fail their own line and not the file.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, raw in enumerate(file, 1):
            if text := raw.strip():
                digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:20]
                seen[digest] += 1
                lines.append(Line(number, f"batch_req_{digest}_{seen[digest]}", text))
    if not lines:
        raise ValueError(f"{path} holds no requests")
    return lines


@contextlib.contextmanager
def resume(path: Path, lines: Sequence[Line]) -> Iterator[tuple[BinaryIO, list[Line]]]:
    """Gives the output file, to append to, and the lines that it has no result for.

    Failures and a torn last line are taken out, since they run again. A file that holds anything but results of these
    lines is refused, untouched.
    """
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, so a run could not resume from it")
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.tmp")
    todo = {line.id: line for line in lines}
    with path.open("a+b") as old:
        _lock(old, path)
        with scratch.open("wb") as new:
            try:
                _lock(new, path)
                old.seek(0)
                for record in _results(old, path):
                    if (line := todo.pop(record["id"], None)) is None:
                        raise ValueError(
                            f"{path} holds a result (for line {record.get('line')}) that matches no line of this "
                            "input; use another output file, or restore the input"
                        )
                    new.write(_encode(record | {"line": line.number}))
                new.flush()
                os.fsync(new.fileno())
                shutil.copymode(path, scratch)
                scratch.replace(path)
            finally:
                scratch.unlink(missing_ok=True)
            yield new, list(todo.values())


async def run(service: Service, lines: Sequence[Line], output: BinaryIO, on_record: Callable[[Record], None]) -> None:
    """Writes each line's record as it finishes. Raises `EngineFailed` if the engine does, leaving the rest undone."""
    remaining = iter(lines)

    async def work() -> None:
        for line in remaining:
            record = await _answer(service, line)
            if record["error"] and service.engine.failure:
                raise EngineFailed(service.engine.failure)
            output.write(_encode(record))
            output.flush()
            on_record(record)

    # Twice the batch, so that a request is ready whenever a slot is.
    limits = service.engine.limits
    workers = [asyncio.create_task(work()) for _ in range(2 * limits.slots * limits.dp_size)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError(f"another run is writing to {path}") from None


def _results(file: BinaryIO, path: Path) -> Iterator[Record]:
    for number, raw in enumerate(file, 1):
        try:
            record = json.loads(raw)
        except ValueError:
            torn = not raw.endswith(b"\n") and _RECORD_START.startswith(raw[: len(_RECORD_START)])
            if torn or raw.isspace():
                continue
            record = None
        match record:
            case {"id": str(), "line": int(), "error": None}:
                yield record
            case {"id": str(), "line": int(), "error": dict()}:
                pass
            case _:
                raise ValueError(f"line {number} of {path} is not a result of this command; use another output file")


def _encode(record: Record) -> bytes:
    # ASCII only, since some readers also split at Unicode's line separators.
    return json.dumps(record).encode() + b"\n"


async def _answer(service: Service, line: Line) -> Record:
    record: Record = {"id": line.id, "line": line.number, "custom_id": None, "response": None, "error": None}
    try:
        request = _parse(line.text)
        record["custom_id"] = request.pop("custom_id", None)
        record["response"] = {"status_code": 200, "body": await service.respond(*_route(request))}
    except ApiError as error:
        record["error"] = {"code": error.status, "message": error.message}
    except Exception as error:
        _log.exception("Line %d failed", line.number)
        record["error"] = {"code": 500, "message": f"{type(error).__name__}: {error}"}
    return record


def _parse(text: str) -> dict[str, Any]:
    try:
        text.encode()
        request = json.loads(text)
    except UnicodeEncodeError:
        raise ApiError(400, "The line is not UTF-8; save the file in that encoding") from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
        raise ApiError(400, f"The line is not valid JSON ({problem}); write one whole request on each line") from None
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The line cannot be read: {error}") from None
    if not isinstance(request, dict):
        raise ApiError(400, "The line must be a JSON object")
    if not isinstance(request.get("custom_id"), str | int | None):
        raise invalid("custom_id", "must be a string or an integer")
    return request


def _route(request: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The endpoint and body of a line, which is a bare body or wraps one as OpenAI's batch files do."""
    path, body = None, request
    if "body" in request:
        path, body = request.pop("url", None), request.pop("body")
        if request.pop("method", "POST") != "POST":
            raise invalid("method", "must be POST")
        if request:
            raise invalid(next(iter(request)), "is not supported beside 'body'")
        if not isinstance(body, dict):
            raise invalid("body", "must be an object")
        if not isinstance(path, str | None):
            raise invalid("url", "must be a string")
    if path := path or next((path for field, path in _PATH_BY_FIELD.items() if field in body), None):
        return path, body
    raise ApiError(400, "The request needs 'messages', 'prompt' or 'input'")
