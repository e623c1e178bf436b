"""Refuses, without compiling it, a schema that is too large or too deep to enforce.

Nothing here calls llguidance, which cannot be interrupted. The engine compiles each grammar under a time limit.
"""

import json
import urllib.parse
from typing import Any

from dsv4jax.server.errors import ApiError, invalid
from dsv4jax.server.wire.limits import MAX_PROPERTIES, MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH

_MAX_REASON_CHARS = 500


def unenforceable(param: str, reason: object) -> ApiError:
    """Returns the 400 for a constraint that cannot be enforced."""
    return invalid(param, f"cannot be enforced: {str(reason)[:_MAX_REASON_CHARS]}")


def check_size(param: str, value: Any, limit: int = MAX_SCHEMA_BYTES) -> None:
    """Refuses a value whose compact JSON takes more than `limit` bytes."""
    size = 0
    for piece in json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).iterencode(value):
        size += len(piece.encode(errors="replace"))
        if size > limit:
            raise invalid(param, f"is larger than the limit of {limit} bytes for what is enforced")


def check_schema(param: str, schema: Any) -> None:
    """Refuses a JSON schema that is too deep, along its references too, or has an object with too many properties."""
    _SchemaWalk(param, schema).height(schema, depth=0)


class _SchemaWalk:
    def __init__(self, param: str, root: Any) -> None:
        self._param = param
        self._root = root
        self._heights: dict[int, int] = {}  # by the `id` of an array or object
        self._unresolved: set[str] = set()

    def height(self, node: Any, depth: int) -> int:
        """Returns the levels at and below a node that has `depth` levels above it."""
        if not isinstance(node, dict | list):
            return 0
        if id(node) not in self._heights and depth < MAX_SCHEMA_DEPTH:
            self._heights[id(node)] = 0  # so that a recursive schema adds nothing where it refers to itself
            below = 0
            for child in self._children(node):
                below = max(below, self.height(child, depth + 1))
            self._heights[id(node)] = below + 1
        height = self._heights.get(id(node), 1)
        # A reference by anchor or URI is not followed here, so each counts as a link of one chain.
        if depth + height + len(self._unresolved) > MAX_SCHEMA_DEPTH:
            reason = f"its nesting, with each '$ref' followed, passes the limit of {MAX_SCHEMA_DEPTH} levels"
            raise unenforceable(self._param, reason)
        return height

    def _children(self, node: dict[str, Any] | list[Any]) -> list[Any]:
        if isinstance(node, list):
            return node
        if isinstance(node.get("properties"), dict):
            self._check_properties(node["properties"])
        if isinstance(node.get("$ref"), str):
            return [*node.values(), self._resolve(node["$ref"])]
        return list(node.values())

    def _check_properties(self, properties: dict[str, Any]) -> None:
        if len(properties) > MAX_PROPERTIES:
            reason = f"an object has {len(properties)} properties, and the limit is {MAX_PROPERTIES}"
            raise unenforceable(self._param, reason)

    def _resolve(self, reference: str) -> Any:
        """Returns what a JSON pointer such as `#/$defs/name` points to, or None."""
        start, *steps = urllib.parse.unquote(reference).split("/")
        node = self._root if start == "#" else None
        for step in steps:
            children = {str(index): item for index, item in enumerate(node)} if isinstance(node, list) else node
            node = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, dict) else None
        if node is None:
            self._unresolved.add(reference)
        return node
