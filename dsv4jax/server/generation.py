"""Carries results from the engine's thread to the event loop, with one wake-up for a whole step."""

import asyncio
import collections
import functools
import threading
import time
from collections.abc import Callable, Sequence

from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.request import Result, SamplingParams
from dsv4jax.server.errors import ApiError
from dsv4jax.server.metrics import Metrics

# Waking the loop releases the GIL. Were it to read at once, it would trade the GIL with the engine for every result.
_GATHER_S = 0.001
# A chunk costs the loop tens of microseconds, in which the engine cannot run. So the more sequences a delivery served,
# the longer until the next; if steps come faster than that, chunks hold several tokens.
_REST_S_PER_SEQUENCE = 250e-6
_MAX_REST_S = 0.05
_WHOLE_REPLY_BATCH_TOKENS = 256


class Mailbox:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._posted: collections.deque[tuple[Generation, int, Result]] = collections.deque()
        self._awake = False
        self._rest_until = 0.0

    def post(self, generation: "Generation", index: int, result: Result) -> None:
        """Called on the engine's thread."""
        if generation.closed:  # the loop may be gone too
            return
        self._posted.append((generation, index, result))
        if not self._awake:
            self._awake = True
            when = max(self._loop.time() + _GATHER_S, self._rest_until)
            self._loop.call_soon_threadsafe(self._loop.call_at, when, self._deliver)

    def _deliver(self) -> None:
        self._awake = False  # before reading, so that nothing posted from here on is left behind
        served = set()
        for _ in range(len(self._posted)):
            generation, index, result = self._posted.popleft()
            generation.receive(index, result)
            served.add((generation, index))
        self._rest_until = self._loop.time() + min(len(served) * _REST_S_PER_SEQUENCE, _MAX_REST_S)


class Generation:
    """The sequences of one request. Results pile up into one delta each until the reader asks, so none waits on it."""

    def __init__(self, engine: EngineCore, mailbox: Mailbox, metrics: Metrics) -> None:
        self.closed = False
        self._engine, self._mailbox, self._metrics = engine, mailbox, metrics
        self._arrived_s = time.monotonic()
        self._lock = threading.Lock()  # between `submit` and `close`
        self._cancels: dict[int, Callable[[], None]] = {}  # of the sequences that the reader has not finished
        self._first: dict[int, tuple[float, int]] = {}  # when the first tokens came, and how many
        self._tokens: collections.Counter[int] = collections.Counter()
        self._finished: set[int] = set()
        self._unread: dict[int, Result] = {}
        self._readable = asyncio.Event()
        self._error: ApiError | None = None
        self._eager = True

    def submit(self, sequences: Sequence[tuple[Sequence[int], SamplingParams]], eager: bool) -> None:
        """Runs on a worker thread, which cannot be interrupted: the client may leave at any point of it."""
        self._eager = eager
        for index, (prompt, params) in enumerate(sequences):
            if self.closed:
                return
            handle = self._engine.submit(prompt, params, functools.partial(self._mailbox.post, self, index))
            with self._lock:
                if self.closed:
                    handle.cancel()
                else:
                    self._cancels[index] = handle.cancel

    def receive(self, index: int, result: Result) -> None:
        if self.closed or index in self._finished:
            return
        if result.finish_reason in ("error", "abort"):
            # A healthy engine fails a request only for its grammar, so sending it again would not help.
            status = 400 if result.error and not self._engine.failure else 500
            self.fail(ApiError(status, result.error or "The engine dropped the request"))
            return
        if result.token_ids:
            self._tokens[index] += len(result.token_ids)
            if index not in self._first:
                self._first[index] = time.monotonic(), len(result.token_ids)
                self._metrics.first_token.observe(self._first[index][0] - self._arrived_s)
        unread = self._unread.setdefault(index, result)
        if unread is not result:
            unread.extend(result)
        if self._eager or result.finish_reason or len(unread.token_ids) >= _WHOLE_REPLY_BATCH_TOKENS:
            self._readable.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._readable.set()

    @property
    def running(self) -> bool:
        return bool(self._cancels)

    async def read(self) -> dict[int, Result]:
        await self._readable.wait()
        if self._error:
            raise self._error
        self._readable.clear()
        unread, self._unread = self._unread, {}
        return unread

    def finish(self, index: int) -> None:
        self._finished.add(index)
        self._unread.pop(index, None)
        self._cancels.pop(index)()
        if index in self._first:
            first_s, first_tokens = self._first[index]
            if later_tokens := self._tokens[index] - first_tokens:
                self._metrics.per_token.observe((time.monotonic() - first_s) / later_tokens)

    def close(self) -> None:
        with self._lock:
            self.closed = True
        while self._cancels:
            self._cancels.popitem()[1]()
