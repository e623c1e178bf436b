"""Reads and writes large JSON documents in short pieces.

Python's C parser and encoder hold the GIL until they return, which for megabytes of small values takes seconds. The
engine's thread and every stream would wait that long, so here they are only ever given a slice.
"""

import json
import json.decoder
import json.scanner
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

from dsv4jax.server import sse
from dsv4jax.server.errors import ApiError

MAX_JSON_VALUES = 100_000  # in one request, apart from the items of an array of token ids

_TOKEN_ID_RUN = re.compile(r"\s*[0-9][0-9\s,]{0,65536},(?=\s*[0-9])")
_ITEMS_PER_PIECE = 256

type _Scan = Callable[[str, int], tuple[Any, int]]


def needs_slicing(body: bytes) -> bool:
    """Says whether `body` may hold more than `MAX_JSON_VALUES` values. Each follows a comma or an opening bracket."""
    return len(body) > MAX_JSON_VALUES and sum(map(body.count, b",[{")) >= MAX_JSON_VALUES


def loads(body: bytes, cancelled: threading.Event) -> Any:
    """Parses `body` while other threads run. Raises `ApiError` if it is invalid or too large, or once `cancelled`."""
    try:
        return json.loads(body, cls=_SlicingDecoder, cancelled=cancelled)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not valid JSON: {error}") from None


class _SlicingDecoder(json.JSONDecoder):
    """The standard library's Python parser, which also counts values, and hands runs of token ids to the C parser."""

    def __init__(self, cancelled: threading.Event) -> None:
        super().__init__()
        self._cancelled = cancelled
        self._values = 0
        self.parse_array = self._parse_array
        self.parse_object = self._parse_object
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]

    def _parse_array(self, cursor: tuple[str, int], scan: _Scan) -> tuple[list[Any], int]:
        text, position = cursor
        items = []
        while run := _TOKEN_ID_RUN.match(text, position):
            self._count_value()
            items += json.loads(f"[{run[0][:-1]}]")
            position = run.end()
        rest, end = json.decoder.JSONArray((text, position), self._counting(scan))  # type: ignore[attr-defined]
        items += rest
        return items, end

    def _parse_object(self, cursor: tuple[str, int], strict: bool, scan: _Scan, *hooks: Any) -> tuple[Any, int]:
        return json.decoder.JSONObject(cursor, strict, self._counting(scan), *hooks)  # type: ignore[attr-defined]

    def _counting(self, scan: _Scan) -> _Scan:
        def counted(text: str, position: int) -> tuple[Any, int]:
            self._count_value()
            return scan(text, position)

        return counted

    def _count_value(self) -> None:
        self._values += 1
        if self._values > MAX_JSON_VALUES:
            raise ApiError(400, f"The body has more than the limit of {MAX_JSON_VALUES} JSON values, token ids aside")
        if self._cancelled.is_set():
            raise ApiError(503, "The request was cancelled")


def pieces(value: Any, by_item: bool = False) -> Iterator[str]:
    """Yields the JSON of a reply in pieces that are each quick to make.

    A reply grows through its choices and through its arrays with an item for each token. So objects and choices are
    taken apart, and other arrays are sliced.
    """
    if isinstance(value, dict) and value:
        for position, (key, item) in enumerate(value.items()):
            yield f"{',' if position else '{'}{sse.to_json(str(key))}:"
            yield from pieces(item, by_item=key == "choices")
        yield "}"
    elif isinstance(value, list) and by_item and value:
        for position, item in enumerate(value):
            yield "," if position else "["
            yield from pieces(item)
        yield "]"
    elif isinstance(value, list) and len(value) > _ITEMS_PER_PIECE:
        for start in range(0, len(value), _ITEMS_PER_PIECE):
            yield "," if start else "["
            yield sse.to_json(value[start : start + _ITEMS_PER_PIECE])[1:-1]
        yield "]"
    else:
        yield sse.to_json(value)


def long_arrays(value: Any, by_item: bool = False) -> Iterator[list[Any]]:
    """Yields the arrays of a reply that `pieces` slices."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from long_arrays(item, by_item=key == "choices")
    elif isinstance(value, list) and by_item:
        for item in value:
            yield from long_arrays(item)
    elif isinstance(value, list) and len(value) > _ITEMS_PER_PIECE:
        yield value
