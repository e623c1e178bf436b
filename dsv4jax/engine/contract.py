"""The contract between the scheduler, which owns all bookkeeping, and the runner, which owns the devices."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float32, Int32, Integer, UInt32

from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS, cdiv
from dsv4jax.engine.request import SamplingParams

# Bit i % 32 of word i // 32 lets token i be drawn.
type TokenMask = Int32[np.ndarray, "words"]
# Maps a request's draft tokens to the mask for the draw after each of them.
type DraftMasks = Callable[[Sequence[int]], Sequence[TokenMask]]
# What a slot holds of the KV cache is the compressors' state for the entries that are not yet complete.
type Pool = Literal["pages", "window_blocks", "slots"]

DRAFT_ROWS = 128  # checking more positions than this on a rank costs more than drafting gains
# A ratio-4 compressor pools two groups of tokens, so a step reads this far back even when the window is shorter.
_COMPRESSOR_REACH = 8
GUEST_SLOTS = 2  # so that a long prompt leaves room for a short one to be split too

# How many of a rank's blocks one launch moves to or from the host. On Flash they come to 14, 8 and 15 MB.
BLOCKS_PER_LAUNCH: dict[Pool, int] = {"pages": 16, "window_blocks": 2, "slots": 1}
# The data of this many such launches may wait in device memory: on its way out, and on its way in.
MAX_UNFETCHED = 32
MAX_STAGED = 16


def pages_for(tokens: int) -> int:
    """Returns how many pages hold this many positions. `pages_for(max_context)` is the smallest legal page pool."""
    return cdiv(tokens, PAGE_TOKENS)


def window_reach(window: int) -> int:
    """Returns how many positions before its own a token reads from window blocks."""
    return max(window - 1, _COMPRESSOR_REACH)


def min_window_blocks(slots: int, chunk_size: int, window: int) -> int:
    """Returns a rank's smallest legal window pool: every slot can decode while one prefills a whole chunk."""
    per_slot = cdiv(window_reach(window), WINDOW_BLOCK_TOKENS) + 1
    return slots * per_slot + cdiv(chunk_size - 1, WINDOW_BLOCK_TOKENS)


@dataclasses.dataclass(frozen=True)
class Limits:
    """The sizes that the runner was built for.

    Slots, pages, window blocks and the chunk are counted per DP rank, and their ids run from 0 on each. A DP rank is
    one device or, with a tensor axis, a whole tensor group.
    """

    dp_size: int
    slots: int
    pages: int
    window_blocks: int
    chunk_size: int  # most tokens in one step; may be smaller than `slots`
    max_context: int  # prompt and output together
    window: int  # a step at position p reads window blocks back to position p - window + 1
    vocab_size: int
    draft_tokens: int = 0
    token_buckets: tuple[int, ...] = ()  # the sizes that steps are padded to; if empty, the runner's defaults
    context_parallel_buckets: tuple[int, ...] = ()  # those of the steps that can split a prompt; if empty, none is
    # If above 0, prefill may skip the model's upper layers. A token is then exact if this many before it have run them.
    upper_reach: int = 0
    moves_cache: bool = False  # the runner has a `cache_io`
    record_selections: bool = False  # whether a step that reports its experts has room for its selections too
    adapter_places: int = 0  # how many named adapters there is room for

    @property
    def rows(self) -> int:
        """The most spans of its own requests that a rank takes in one step."""
        return max(self.slots, min(self.slots * (1 + self.draft_tokens), DRAFT_ROWS))

    @property
    def guest_slots(self) -> int:
        """How many prompts of other ranks a rank can help to prefill. These slots' ids follow those of `slots`."""
        return GUEST_SLOTS if self.context_parallel_buckets else 0

    @property
    def max_slices(self) -> int:
        """The most slices of split prompts in one step, over all ranks."""
        return self.dp_size + 2 * self.guest_slots


@dataclasses.dataclass(frozen=True, slots=True)
class Admission:
    """Gives a slot to a request, before the step that carries its first span."""

    dp_rank: int
    slot: int
    params: SamplingParams
    seed: int  # a draw depends only on this and on the token's position
    prompt: Sequence[int]
    output: Sequence[int]  # generated before a preemption
    pages: Sequence[int]  # as in `Span`; needed for the part of the prompt that is cached
    window_blocks: Sequence[int]


@dataclasses.dataclass(frozen=True, slots=True)
class Holder:
    """A rank that holds some of a request's KV cache, and where. The fields are as in `Span`."""

    dp_rank: int
    slot: int
    pages: Sequence[int]
    window_blocks: Sequence[int]


@dataclasses.dataclass(frozen=True, slots=True)
class Copy:
    """Copies what some positions of a request have in one pool to other ranks, and enters it in their slots' tables."""

    start: int  # this and `end` are multiples of WINDOW_BLOCK_TOKENS
    end: int
    source: Holder
    targets: Sequence[Holder]


@dataclasses.dataclass(slots=True)
class Transfers:
    """What must be copied between the ranks for one chunk that is split over them."""

    pages_before: list[Copy] = dataclasses.field(default_factory=list)  # before the step
    # In each layer of the step, that layer's rows are copied after they are written and before they are read.
    pages_during: list[Copy] = dataclasses.field(default_factory=list)
    window_during: list[Copy] = dataclasses.field(default_factory=list)
    window_after: list[Copy] = dataclasses.field(default_factory=list)  # once the drafter has written its keys too


@dataclasses.dataclass(slots=True)
class Span:
    """Consecutive tokens of one request. The runner may read a span only during `launch`.

    A step holds at most one span per slot, directly followed by one for each of its draft tokens. A chunk of a prompt
    may be split into slices, which are adjacent spans in order of position. The last is on the request's own rank, and
    the others are whole window blocks, each in a guest slot of another rank.
    """

    dp_rank: int
    slot: int
    start: int  # position of the first token
    tokens: Sequence[int]  # empty unless `draft_depth` is None
    pages: Sequence[int]  # indexed by position // PAGE_TOKENS
    window_blocks: Sequence[int]  # indexed by position // WINDOW_BLOCK_TOKENS; entries out of reach are not read
    sample: bool  # draw a token after the last one
    targets: Sequence[int] = ()  # for prompt logprobs: the ids that follow the first len(targets) tokens
    allowed: TokenMask | None = None  # what may be drawn; spans share masks, so nothing may write to one
    drafts_in_flight: int = 0  # of the unread step; the span starts one position later for each that is accepted
    following: int = 0  # the id after `tokens`, if it is known
    # Set if the span is one token that the device holds, and that the host may not have read yet.
    # Depth 0 is the token that this slot sampled last, and depth i is the i-th draft token after that one.
    draft_depth: int | None = None
    # Set on the span of depth 0 if the request has a grammar and draft spans follow. Its masks stand in for their
    # `allowed`. The runner calls it during `launch`, once the drafter has run.
    allowed_after_drafts: DraftMasks | None = None
    may_skip: bool = False  # nothing will need what the model's upper layers make of these tokens
    owner: Holder | None = None  # set on a slice in a guest slot: where its request runs
    transfers: Transfers | None = None  # set on the last slice of a chunk that is split

    @property
    def length(self) -> int:
        """How many positions the span computes."""
        return len(self.tokens) or 1


@dataclasses.dataclass(frozen=True, slots=True)
class Scores:
    """Log probabilities of some tokens. The likeliest alternatives mean something only if the request asked."""

    tokens: Int32[np.ndarray, "n"]
    logprobs: Float32[np.ndarray, "n"]
    top_tokens: Int32[np.ndarray, "n top"]
    top_logprobs: Float32[np.ndarray, "n top"]


@dataclasses.dataclass(frozen=True, slots=True)
class Experts:
    """The experts that consecutive tokens of one request chose."""

    start: int
    ids: Integer[np.ndarray, "tokens layers k"]
    selections: Integer[np.ndarray, "tokens indexers index_topk"] | None = None  # if the runner records those too


@dataclasses.dataclass(frozen=True, slots=True)
class StepOutput:
    """What the host reads back from one step."""

    sampled: Scores  # a row for each span, in order; meaningless where the span did not sample
    targets: dict[int, Scores]  # by the span's index in the step
    experts: Sequence[Experts] = ()  # for each span, if the runner records them
    kept: Sequence[bool] = ()  # for each span, if the runner drafts: False from the first rejected draft token on


class PendingStep(Protocol):
    """A step that has been launched."""

    def wait(self) -> StepOutput:
        """Blocks until the step is done. Steps are read in the order of their launch."""
        ...


@dataclasses.dataclass(eq=False, slots=True)
class HostBlock:
    """The contents of a page, a window block or a slot, off its rank. It lives while anything refers to it."""

    pool: Pool
    words: Any = None  # first what `CacheIO.read` has returned, and then what `CacheIO.fetch` makes of that


class Move(NamedTuple):
    """Copies one block from a rank to the host, or back."""

    dp_rank: int
    block: int
    key: bytes  # in the prefix cache, unless the block belongs to a prompt's tail
    host: HostBlock


class CacheIO(Protocol):
    """Moves blocks between the ranks and the host. A call takes at most `BLOCKS_PER_LAUNCH` of each rank.

    `read` and `write` queue a program in order with the steps, and return at once. Any thread may call the other two,
    which wait for the bus.
    """

    @property
    def words(self) -> Mapping[Pool, int]:
        """The length of a block's contents."""
        ...

    @property
    def format(self) -> Mapping[str, Any]:
        """What two engines of one model must have in common to use each other's blocks."""
        ...

    def read(self, pool: Pool, moves: Sequence[Move]) -> Sequence[Any]:
        """Sets the blocks' contents aside on their devices, and returns a handle for each."""
        ...

    def fetch(self, blocks: Sequence[Any]) -> Sequence[UInt32[np.ndarray, "words"]]:
        """Brings what `read` has set aside to the host. An array that is there already passes through."""
        ...

    def stage(self, pool: Pool, moves: Sequence[Move]) -> Any:
        """Brings fetched blocks to the devices of their one rank, and returns what `write` takes."""
        ...

    def write(self, pool: Pool, staged: Any) -> None:
        """Stores staged blocks in the KV cache."""
        ...


class Runner(Protocol):
    """Computes the steps that the scheduler plans."""

    @property
    def limits(self) -> Limits: ...

    @property
    def cache_io(self) -> CacheIO | None:
        """It is None unless `limits.moves_cache` is set."""
        ...

    @property
    def compiling(self) -> bool:
        """Whether this host or another is compiling a program. The watchdog polls it from a thread of its own."""
        ...

    def launch(self, admissions: Sequence[Admission], spans: Sequence[Span]) -> PendingStep:
        """Queues one step and returns at once.

        Steps run in order, so whatever is freed after a launch may be handed to another request in the next.
        """
        ...
