"""A request as the scheduler sees it."""

import dataclasses
import enum
import hashlib
import json
from array import array
from collections.abc import Mapping
from concurrent.futures import Future

from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.engine.contract import DraftMasks, Move, Span, TokenMask
from dsv4jax.engine.request import CachedPrefix, SamplingParams


class RequestStatus(enum.Enum):
    """Where a request stands. A preempted request goes from RUNNING back to WAITING."""

    WAITING = enum.auto()
    WAITING_FOR_PREFIX = enum.auto()  # it lets a running request compute the prefix that they share
    RUNNING = enum.auto()
    FINISHED = enum.auto()


@dataclasses.dataclass(eq=False, slots=True, weakref_slot=True)
class RequestState:
    """A request's tokens and progress. Its pages and window blocks are in a `BlockTable` of the KV cache manager.

    The host plans a step before it has read the one before. What that unread step samples or checks is "in flight".
    """

    # The prompt, and then the output that the host has read. The garbage collector would walk a list.
    tokens: array[int]
    prompt_length: int
    max_length: int  # of the prompt and the output together
    params: SamplingParams
    seed: int

    # The frontend writes these, and the scheduler passes them on to the runner.
    submitted_s: float = 0.0  # by time.monotonic
    needs_prompt_logprobs: bool = False  # some are still owed, so every position must be computed
    min_tokens_mask: TokenMask | None = None  # forbids the stop tokens until the output has `min_tokens`
    # The grammar's mask for the token after `tokens`. The span that samples that token takes it and leaves None.
    grammar_mask: TokenMask | None = None
    draft_masks: DraftMasks | None = None  # None if the grammar cannot check draft tokens now
    prefix: CachedPrefix | None = None  # from another engine; kept until it is on a rank
    export: Future[CachedPrefix] | None = None  # for another engine; resolved once the prompt is computed
    model_identity: Mapping[str, str] | None = None  # of the weights at its arrival, which its export states

    status: RequestStatus = RequestStatus.WAITING
    order: tuple[int, int] = (0, 0)  # priority, then arrival; the lowest is admitted first and preempted last
    page_digests: list[bytes] = dataclasses.field(default_factory=list)  # each names all tokens up to its page's end
    tokens_in_flight: int = 0
    drafts_in_flight: int = 0  # each may add one more token

    # The admission queue writes these.
    times_overtaken: int = 0
    awaited_prefix: bytes | None = None  # the digest that it waits for, or once waited for
    cached_tokens: int = 0  # at its first admission
    queue_s: float | None = None  # until its first admission

    # These mean something only while it is RUNNING.
    dp_rank: int = 0
    slot: int = 0
    num_computed: int = 0  # positions that launched steps, or the prefix cache, are sure to cover
    restore: list[Move] = dataclasses.field(default_factory=list)  # it sits steps out until these are written
    announced: bool = False  # the runner has had its `Admission`
    has_sampled: bool = False  # the device holds its last token, and can draft from it
    last_turn: int = -1  # the number of its last span among all spans
    decode_span: Span | None = None  # reused from step to step with a new start,
    decode_span_until: int = 0  # while that start is below this position

    @property
    def has_grammar(self) -> bool:
        return self.params.grammar is not None

    @property
    def num_schedulable(self) -> int:
        """How many of its tokens the next step could take."""
        if self.restore or (self.params.grammar is not None and self.grammar_mask is None):
            return 0
        length = len(self.tokens) + self.tokens_in_flight
        longest = length + self.drafts_in_flight
        if longest >= self.max_length and longest > self.prompt_length:
            return 0  # the last token of the output is never fed back
        return length - self.num_computed

    def hash_pages(self) -> None:
        """Extends `page_digests` over the full pages. The hash is cryptographic, so equal digests need no check."""
        for page in range(len(self.page_digests), len(self.tokens) // PAGE_TOKENS):
            self.page_digests.append(self.digest((page + 1) * PAGE_TOKENS))

    def digest(self, length: int) -> bytes:
        """Names the first `length` tokens. `page_digests` must reach the page in which they end."""
        page = (length - 1) // PAGE_TOKENS
        parent = self.page_digests[page - 1] if page else self._root_digest()
        return hashlib.sha256(parent + self.tokens[page * PAGE_TOKENS : length].tobytes()).digest()

    def _root_digest(self) -> bytes:
        """What the first page's digest builds on."""
        if self.params.cache_salt is None and self.params.adapter is None:
            return b""
        # This is longer than a page's digest, so that no salt can stand for a prefix.
        return hashlib.sha512(json.dumps([self.params.cache_salt, self.params.adapter]).encode()).digest()


def by_order(request: RequestState) -> tuple[int, int]:
    """The sort key of the waiting and the running lists."""
    return request.order
