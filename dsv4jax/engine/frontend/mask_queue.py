"""Computes grammars' masks beside the stepping thread, so that a slow grammar delays only its own request."""

import concurrent.futures
import dataclasses
import functools
import logging
import os
from collections.abc import Sequence
from concurrent.futures import Future

from dsv4jax.engine.contract import TokenMask
from dsv4jax.engine.frontend.grammar import Grammar
from dsv4jax.engine.frontend.grammar_limits import GrammarError
from dsv4jax.engine.frontend.thread_pool import ThreadPool
from dsv4jax.engine.scheduler.state import RequestState

logger = logging.getLogger(__name__)

# A step waits at most this long for the masks of its first draws, and as long again for those after draft tokens.
_STEP_WAIT_CPU_S = 0.03
# Each draft token gets this long for its mask even after that, so that one slow grammar costs the others nothing.
_DRAFT_MASK_CPU_S = 0.001
_IDLE_WAIT_S = 0.01

_quick_pool = ThreadPool(min(max(os.cpu_count() or 1, 2), 8), "dsv4jax-masks")
_slow_pool = ThreadPool(2, "dsv4jax-slow-masks")  # no step waits for these


@dataclasses.dataclass(slots=True)
class _Entry:
    grammar: Grammar
    may_draft: bool = True


class MaskQueue:
    """Keeps `grammar_mask` and `draft_masks` of the requests with a grammar up to date. One thread uses it.

    A request whose mask is not ready sits out the step.

    Attributes:
        unmasked: The requests whose draft tokens got no true masks in the unread step. A token that the step drew
            after such a draft token may break the grammar.
    """

    def __init__(self) -> None:
        self.unmasked: set[RequestState] = set()
        self._entries: dict[RequestState, _Entry] = {}
        self._computing: dict[RequestState, Future[TokenMask]] = {}
        self._worth_waiting_for: dict[RequestState, Future[TokenMask]] = {}
        self._draft_wait_s = 0.0  # what is left for the step that is being launched

    @property
    def busy(self) -> bool:
        """Whether some request waits for its mask."""
        return bool(self._computing)

    def add(self, request: RequestState, grammar: Grammar) -> None:
        """Takes a new request, whose first mask is ready."""
        self._entries[request] = _Entry(grammar)
        request.grammar_mask = grammar.mask

    def remove(self, request: RequestState) -> None:
        """Forgets a request that has ended."""
        del self._entries[request]
        self.unmasked.discard(request)
        self._worth_waiting_for.pop(request, None)
        if request in self._computing:
            self._computing.pop(request).cancel()
        request.draft_masks = None

    def submit(self, request: RequestState) -> None:
        """Starts on the request's next mask, now that the host has read all its tokens."""
        grammar = self._entries[request].grammar
        new_tokens = request.tokens[request.prompt_length + len(grammar.output) :].tolist()
        if grammar.slow or request in self.unmasked:
            self.unmasked.discard(request)
            self._computing[request] = _slow_pool.submit(grammar.advance, new_tokens)
        else:
            self._computing[request] = _quick_pool.submit(grammar.advance, new_tokens)
            self._worth_waiting_for[request] = self._computing[request]

    def collect(self) -> list[tuple[RequestState, GrammarError]]:
        """Waits briefly, and gives the requests the masks that are ready. It is called before each step is planned.

        Returns:
            The requests whose grammars have failed, and why.
        """
        if self._worth_waiting_for:
            _quick_pool.wait(self._worth_waiting_for.values(), _STEP_WAIT_CPU_S)
            self._worth_waiting_for.clear()
        self._draft_wait_s = _STEP_WAIT_CPU_S
        failures = []
        for request in [request for request, future in self._computing.items() if future.done()]:
            try:
                request.grammar_mask = self._computing.pop(request).result()
            except GrammarError as error:
                failures.append((request, error))
                continue
            entry = self._entries[request]
            drafts = entry.may_draft and not entry.grammar.slow
            request.draft_masks = functools.partial(self._masks_after_drafts, request) if drafts else None
        return failures

    def wait_for_any(self) -> None:
        """Rests until a mask is ready, but only so long that new requests are soon noticed."""
        concurrent.futures.wait(self._computing.values(), _IDLE_WAIT_S, concurrent.futures.FIRST_COMPLETED)

    def _masks_after_drafts(self, request: RequestState, drafts: Sequence[int]) -> list[TokenMask]:
        """Serves as `Span.allowed_after_drafts`. The whole step waits for it, so it must answer soon and not raise."""
        entry = self._entries[request]
        future = _quick_pool.submit(entry.grammar.masks_after, [int(token) for token in drafts])
        step_had_time = self._draft_wait_s > 0
        self._draft_wait_s -= _quick_pool.wait([future], max(self._draft_wait_s, _DRAFT_MASK_CPU_S * len(drafts)))
        try:
            return future.result(timeout=0)
        except (TimeoutError, GrammarError) as error:
            future.cancel()
            # A request that is late only because another used up the step's time is not to blame.
            if step_had_time or isinstance(error, GrammarError):
                logger.warning("A request gets no more draft tokens, since its grammar could not check them in time")
                entry.may_draft = False
            self.unmasked.add(request)
            return [entry.grammar.mask] * len(drafts)
