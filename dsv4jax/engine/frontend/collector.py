"""Gathers the whole results of one blocking call, such as `generate`."""

import contextlib
import functools
import queue
from collections.abc import Callable, Sequence

from dsv4jax.engine.frontend.intake import Intake, Prompt
from dsv4jax.engine.frontend.output import OutputProcessor
from dsv4jax.engine.request import InvalidRequest, Result, SamplingParams

# Gets a result's index and its next piece, on the engine's thread. True cancels that sequence.
type IsOver = Callable[[int, Result], bool]

_WAIT_S = 0.2  # a Ctrl-C that comes just as a wait begins is noticed only when it ends


class Collector:
    """Holds the sequences of one call, and joins their pieces as they come.

    Attributes:
        processors: One for each sequence. The caller clears them at the end, since they refer back to this object.
        results: What each sequence has gained so far.
    """

    def __init__(self, is_over: IsOver | None, cancel: Callable[[Sequence[OutputProcessor]], None]) -> None:
        self.processors: list[OutputProcessor] = []
        self.results: list[Result] = []
        self._is_over = is_over
        self._cancel = cancel
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def prepare(self, intake: Intake, name: str, requests: Sequence[tuple[Prompt, SamplingParams]]) -> None:
        """Makes the `n` sequences of each request. `name` is what errors call the requests."""
        for number, (prompt, params) in enumerate(requests):
            for choice in params.choices():
                on_result = functools.partial(self._take, len(self.results))
                try:
                    self.processors.append(intake.prepare(prompt, choice, on_result))
                except InvalidRequest as error:
                    error.args = (f"{name}[{number}]: {error}",)
                    raise
                self.results.append(Result())

    def wait(self) -> None:
        """Blocks until every sequence has ended."""
        running = len(self.results)
        while running:
            with contextlib.suppress(queue.Empty):
                self._ended.get(timeout=_WAIT_S)
                running -= 1

    def _take(self, index: int, delta: Result) -> None:
        self.results[index].extend(delta)
        try:
            if self._is_over is not None and self._is_over(index, delta):
                self._cancel(self.processors[index : index + 1])
        finally:
            if delta.finish_reason:
                self._ended.put(None)
