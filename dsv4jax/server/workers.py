"""Threads for the slow parts of a request: parsing, tokenising, compiling grammars and building long replies."""

import asyncio
import concurrent.futures
from collections.abc import Callable
from typing import Any


class Workers:
    """A pool of `count` threads for an event loop. Work that is cancelled while it waits for a thread never runs."""

    def __init__(self, count: int, name: str) -> None:
        self._pool = concurrent.futures.ThreadPoolExecutor(count, name)

    async def run[T](self, function: Callable[..., T], *args: Any) -> T:
        """Returns `function(*args)`, computed on one of the threads."""
        return await asyncio.wrap_future(self._pool.submit(function, *args))

    def close(self) -> None:
        """Drops the work that has not started, and does not wait for the rest."""
        self._pool.shutdown(wait=False, cancel_futures=True)
