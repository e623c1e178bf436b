"""One module for each endpoint. Each turns a request into sequences for the engine, and their results into a reply."""

from typing import Any

_REQUIRED = {
    "/v1/completions": ["prompt"],
    "/v1/chat/completions": ["messages"],
    "/v1/responses": ["input"],
    "/v1/messages": ["messages", "max_tokens"],
    "/v1/messages/count_tokens": ["messages"],
    "/tokenize": [],
    "/detokenize": ["tokens"],
}


def request_schemas() -> dict[str, dict[str, Any]]:
    """Returns the JSON schema of the request body for each POST path."""
    return {path: {"type": "object", "required": required} for path, required in _REQUIRED.items()}
