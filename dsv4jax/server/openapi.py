"""Builds the document that /openapi.json serves."""

from typing import Any

from dsv4jax.server import routes
from dsv4jax.version import __version__

_JSON = "application/json"
_GET_SUMMARIES = {
    "/health": "Answers 200 while the server can take requests, and otherwise 503",
    "/metrics": "Prometheus metrics",
    "/version": "The version of dsv4jax",
    "/openapi.json": "This document",
    "/v1/models": "The names that the model is served under",
    "/v1/models/{name}": "One of those names",
}
_RESPONSES = {
    "200": {"description": "Success. With `stream`, the reply is a stream of server-sent events."},
    "default": {"description": "An error, in Anthropic's form under /v1/messages and in OpenAI's elsewhere."},
}
_KEY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def document(*, needs_key: bool, open_paths: frozenset[str]) -> dict[str, Any]:
    """Returns an OpenAPI 3.1 description of every endpoint.

    Args:
        needs_key: Whether the server has API keys.
        open_paths: The paths that need no key even so.
    """
    paths: dict[str, Any] = {}
    for path, summary in _GET_SUMMARIES.items():
        operation: dict[str, Any] = {"summary": summary, "responses": _RESPONSES}
        if "{name}" in path:
            operation["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}]
        if path in open_paths:
            operation["security"] = []
        paths[path] = {"get": operation}

    schemas = {}
    for path, schema in routes.request_schemas().items():
        name = path.strip("/").replace("/", "_")
        location = f"#/components/schemas/{name}"
        schemas[name] = _relocate(schema, location)
        body = {"required": True, "content": {_JSON: {"schema": {"$ref": location}}}}
        paths[path] = {"post": {"operationId": name, "requestBody": body, "responses": _RESPONSES}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "dsv4jax", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _KEY_SCHEMES},
        "security": [{scheme: []} for scheme in _KEY_SCHEMES] if needs_key else [],
    }


def _relocate(schema: Any, location: str) -> Any:
    """Rewrites a schema's references to its own definitions, since `#` now means the whole document."""
    if isinstance(schema, dict):
        return {key: _relocate(value, location) for key, value in schema.items()}
    if isinstance(schema, list):
        return [_relocate(value, location) for value in schema]
    if isinstance(schema, str) and schema.startswith("#/$defs/"):
        return location + schema[1:]
    return schema
