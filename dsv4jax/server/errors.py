"""Refusals and failures, each rendered in the form that its protocol's clients expect."""

from typing import Any

from dsv4jax.engine.request import InvalidRequest, PromptTooLong
from dsv4jax.server import sse

_OPENAI_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {413: "request_too_large", 503: "overloaded_error"}


class ApiError(Exception):
    """An answer other than 200.

    Args:
        status: The HTTP status.
        message: What went wrong, in words for the client.
        param: The request field at fault, if there is one.
    """

    code: str | None = None  # OpenAI's name for the error; without one, `code` repeats the status, as in vLLM

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param

    def body(self, path: str) -> dict[str, Any]:
        """Returns the JSON body: in Anthropic's form under /v1/messages, and in OpenAI's elsewhere."""
        if path.startswith("/v1/messages"):
            kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
            return {"type": "error", "error": {"type": kind, "message": self._anthropic_message()}}
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code or self.status}}

    def event(self, path: str) -> str:
        """Returns the event that ends a stream whose status line has already gone out."""
        body = self.body(path)
        if path == "/v1/responses":
            # The protocol puts the fields at the top; the `openai` client raises only if it also finds "error".
            code = self.code or body["error"]["type"]
            body |= {"type": "error", "code": code, "message": self.message, "param": self.param}
        return sse.event(body, body.get("type"))

    def _anthropic_message(self) -> str:
        return self.message


class ContextLengthExceeded(ApiError):
    """A prompt that does not fit. Agents shorten their history only when they see their own provider's words.

    Args:
        param: The request field that holds the prompt.
        prompt_tokens: The length of the prompt.
        output_tokens: The room that the output needs.
        max_context: The most tokens that the prompt and the output may have together.
        exact: False if `prompt_tokens` is an estimate, for a prompt that was refused before it was all tokenised.
    """

    code = "context_length_exceeded"

    def __init__(
        self, param: str | None, *, prompt_tokens: int, output_tokens: int, max_context: int, exact: bool = True
    ) -> None:
        subject = f"'{param}'" if param else "the prompt"
        count = str(prompt_tokens) if exact else f"about {prompt_tokens}"
        message = (
            f"This model's maximum context length is {max_context} tokens, but {subject} has {count} "
            f"and the output needs room for {output_tokens}"
        )
        super().__init__(400, message, param)
        self._prompt_tokens = prompt_tokens
        self._max_prompt_tokens = max_context - output_tokens

    def _anthropic_message(self) -> str:
        return f"prompt is too long: {self._prompt_tokens} tokens > {self._max_prompt_tokens} maximum"


def invalid(param: str, problem: str) -> ApiError:
    """Returns the 400 for a field. `problem` continues a sentence whose subject is the field."""
    return ApiError(400, f"'{param}' {problem}", param)


def from_invalid_request(error: InvalidRequest) -> ApiError:
    """Returns the 400 for a request that the engine refused."""
    if isinstance(error, PromptTooLong):
        return ContextLengthExceeded(
            None,
            prompt_tokens=error.prompt_tokens,
            output_tokens=1 if error.max_tokens is None else error.max_tokens,
            max_context=error.max_context,
        )
    return ApiError(400, str(error))
