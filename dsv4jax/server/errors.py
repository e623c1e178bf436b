"""Refusals and failures, in each protocol's own form."""

from typing import Any

from dsv4jax.server.sse import event

_OPENAI_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {413: "request_too_large", 503: "overloaded_error"}


class ApiError(Exception):
    """An answer other than 200. `param` names the field at fault, if there is one."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param = status, message, param

    def body(self, path: str) -> dict[str, Any]:
        if path.startswith("/v1/messages"):
            kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.status}}

    def event(self, path: str) -> str:
        """The event that ends a stream whose status line has already gone out."""
        body = self.body(path)
        if path == "/v1/responses":
            # The protocol puts the fields at the top; the `openai` client raises only if it also finds "error".
            body |= {"type": "error", "code": body["error"]["type"], "message": self.message, "param": self.param}
        return event(body, body.get("type"))


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"'{param}' {problem}", param)
