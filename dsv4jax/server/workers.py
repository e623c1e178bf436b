"""Threads for the slow parts of a request: parsing, tokenising, compiling grammars and building long replies."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

# llguidance recurses along references. A chain of them within the size limits overflows the usual stack, which ends
# the process. Only the part of a stack that is used takes memory.
_STACK_BYTES = 128 * 2**20


class Workers:
    """A pool of `count` threads for an event loop. Work that is cancelled while it waits for a thread never runs."""

    def __init__(self, count: int, name: str) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(count, name)

    async def run[T](self, function: Callable[..., T], *args: Any) -> T:
        """Returns `function(*args)`, computed on one of the threads."""
        usual_stack_bytes = threading.stack_size(_STACK_BYTES)  # the pool starts its threads inside `submit`
        try:
            future = self._pool.submit(function, *args)
        finally:
            threading.stack_size(usual_stack_bytes)
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Drops the work that has not started, and does not wait for the rest."""
        self._pool.shutdown(wait=False, cancel_futures=True)
