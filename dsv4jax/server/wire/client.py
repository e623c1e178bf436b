"""Lets the slow parts of a request's preparation stop early once its client has left."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from dsv4jax.server.errors import ApiError

_CLIENT_LEFT = 499

_has_left = contextvars.ContextVar[Callable[[], bool]]("has_left", default=lambda: False)


@contextlib.contextmanager
def watching(has_left: Callable[[], bool]) -> Iterator[None]:
    """Makes `check_connected` ask `has_left`, on this thread and inside this context."""
    token = _has_left.set(has_left)
    try:
        yield
    finally:
        _has_left.reset(token)


def check_connected() -> None:
    """Raises `ApiError` if the client of the request that is being prepared has left."""
    if _has_left.get()():
        raise ApiError(_CLIENT_LEFT, "The client left before the request was prepared")
