"""One module or package for each endpoint.

Each has a `prepare`, which turns a request's fields into sequences for the engine and a reply for their results.
"""

from typing import Any

import pydantic

from dsv4jax.server.routes.chat.schema import ChatRequest
from dsv4jax.server.routes.completions import CompletionRequest
from dsv4jax.server.routes.messages.schema import CountTokensRequest, MessagesRequest
from dsv4jax.server.routes.responses.schema import ResponsesRequest
from dsv4jax.server.routes.tokenize import DetokenizeRequest, TokenizeMessages, TokenizePrompt
from dsv4jax.server.wire.validation import json_schema

_BODIES: dict[str, Any] = {
    "/v1/completions": CompletionRequest,
    "/v1/chat/completions": ChatRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
    "/v1/messages/count_tokens": CountTokensRequest,
    "/tokenize": TokenizePrompt | TokenizeMessages,
    "/detokenize": DetokenizeRequest,
}


def request_schemas() -> dict[str, dict[str, Any]]:
    """Returns the JSON schema of the request body for each POST path. None of them holds a `$ref`."""
    return {path: json_schema(pydantic.TypeAdapter(body)) for path, body in _BODIES.items()}
