"""JSON and server-sent events as they go on the wire."""

import json
from typing import Any

DONE = "data: [DONE]\n\n"

# The output is ASCII only, because some clients split a stream at Unicode line separators too.
to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def event(data: Any, name: str | None = None) -> str:
    """Returns one event that holds `data` as JSON."""
    if name:
        return f"event: {name}\ndata: {to_json(data)}\n\n"
    return f"data: {to_json(data)}\n\n"
