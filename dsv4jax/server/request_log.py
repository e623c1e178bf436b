"""Logs one line for each request, as text or as JSON."""

import dataclasses
import datetime
import json
import logging
import re
import time
import uuid
from typing import Any, Literal

from dsv4jax.server.errors import ApiError

logger = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_BARE_WORD = re.compile(r"[\w./:,@+-]+", re.ASCII)
_MAX_CLIENT_CHARS = 300  # of a path, a field's name or an error, all of which a client can make long
_ERRORS_THAT_QUOTE = (400, 404)  # their messages can quote the request, and so its prompt


def request_id(offered: str | None) -> str:
    """Returns the client's id if that is 1 to 128 visible ASCII characters, and otherwise a new one."""
    return offered if offered and _REQUEST_ID.fullmatch(offered) else uuid.uuid4().hex


@dataclasses.dataclass
class RequestTrace:
    """What became of one request. Each layer of the server fills in the part that it knows."""

    id: str | None = None
    arrived_s: float = dataclasses.field(default_factory=time.monotonic)
    wanted_prompt_chars: int = 0
    prompt: str | None = None  # the start of the first prompt, if any characters are wanted
    error: ApiError | None = None
    # The rest is set only for a request that reached the engine.
    choices: int = 0
    prompt_tokens: int = 0  # as in the reply's usage, a prompt counts once however many choices it has
    cached_tokens: int = 0
    output_tokens: int = 0
    finish_reasons: set[str] = dataclasses.field(default_factory=set)
    queue_s: float | None = None  # the longest that a choice waited to be admitted
    first_token_s: float | None = None


@dataclasses.dataclass(frozen=True)
class RequestLog:
    """Writes the lines to this module's logger.

    Attributes:
        style: `text` gives key=value pairs, and `json` one object.
        prompt_chars: How much of each prompt to include. With 0, no text of a request's body is ever logged.
    """

    style: Literal["text", "json", "off"] = "text"
    prompt_chars: int = 0

    def write(self, trace: RequestTrace, *, id: str, method: str, path: str, status: int, client: str | None) -> None:
        """Logs a request that has just ended."""
        if self.style == "off" or not logger.isEnabledFor(logging.INFO):
            return
        fields = {"id": id, "method": method, "path": path[:_MAX_CLIENT_CHARS], "status": status, "client": client}
        fields |= self._describe(trace)
        fields = {name: value for name, value in fields.items() if value is not None}
        if self.style == "json":
            now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
            logger.info("%s", json.dumps({"time": now, **fields}))
        else:
            logger.info("%s", " ".join(f"{name}={_as_word(value)}" for name, value in fields.items()))

    def _describe(self, trace: RequestTrace) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if trace.choices:
            fields = {
                "choices": trace.choices,
                "prompt_tokens": trace.prompt_tokens,
                "cached_tokens": trace.cached_tokens,
                "output_tokens": trace.output_tokens,
                "finish_reason": ",".join(sorted(trace.finish_reasons)) or None,
                "queue_ms": _milliseconds(trace.queue_s),
                "first_token_ms": _milliseconds(trace.first_token_s),
            }
        fields["total_ms"] = _milliseconds(time.monotonic() - trace.arrived_s)
        if trace.error is not None:
            fields["code"] = trace.error.code
            fields["param"] = trace.error.param and trace.error.param[:_MAX_CLIENT_CHARS]
            if self.prompt_chars or trace.error.status not in _ERRORS_THAT_QUOTE:
                fields["error"] = trace.error.message[:_MAX_CLIENT_CHARS]
        fields["prompt"] = trace.prompt
        return fields


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(1e3 * seconds, 1)


def _as_word(value: Any) -> str:
    """Quotes and escapes anything but a plain word, so that a client cannot forge a field or a line."""
    return value if isinstance(value, str) and _BARE_WORD.fullmatch(value) else json.dumps(value)
