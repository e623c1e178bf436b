"""The contract between the scheduler, which owns all bookkeeping, and the runner, which owns the devices."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Float32, Int32, Integer

from dsv4jax.engine.request import SamplingParams

LAST_SAMPLED = -1  # in place of a token id: the one this slot sampled last, which the host may not have read yet
# Below it, LAST_SAMPLED - i stands for the drafter's i-th guess at what follows that token.

_DRAFT_ROWS = 128  # checking more positions than this on a device costs more than drafting gains


@dataclasses.dataclass(frozen=True)
class Limits:
    """Slots, pages, window blocks and the chunk are counted per device, and ids run from 0 on each.

    With a tensor axis, the scheduler's device is a whole group.
    """

    devices: int
    slots: int
    pages: int
    window_blocks: int
    chunk_size: int  # most tokens in one step; may be smaller than `slots`
    max_context: int  # prompt and output together
    window: int  # a step at position p reads window blocks back to position p - window + 1
    vocab_size: int
    draft_tokens: int = 0

    @property
    def rows(self) -> int:
        """Most spans in one step."""
        return max(self.slots, min(self.slots * (1 + self.draft_tokens), _DRAFT_ROWS))


@dataclasses.dataclass(frozen=True, slots=True)
class Admission:
    """Gives a slot to a request, before the step that carries its first span."""

    device: int
    slot: int
    params: SamplingParams
    seed: int  # a draw depends only on this and on the token's position
    prompt: Sequence[int]
    output: Sequence[int]  # generated before a preemption
    pages: Sequence[int]  # as in `Span`; needed for the part of the prompt that is cached
    window_blocks: Sequence[int]


@dataclasses.dataclass(slots=True)
class Span:
    """Consecutive tokens of one request. Read during `launch` only.

    A step holds at most one span per slot, and then one for each guess that follows it.
    """

    device: int
    slot: int
    start: int  # position of the first token
    tokens: Sequence[int]
    pages: Sequence[int]  # indexed by position // PAGE_TOKENS
    window_blocks: Sequence[int]  # indexed by position // WINDOW_BLOCK_TOKENS; entries out of reach are not read
    sample: bool  # draw a token after the last one
    targets: Sequence[int] = ()  # for prompt logprobs: the ids that follow the first len(targets) tokens
    allowed: Int32[np.ndarray, "words"] | None = None  # bit i % 32 of word i // 32 lets token i be drawn
    slack: int = 0  # guesses of the unread step: it starts that much later, at most, if they were accepted
    following: int = 0  # the id after `tokens`, if it is known


@dataclasses.dataclass(frozen=True, slots=True)
class Scores:
    """Log probabilities of some tokens. The likeliest alternatives mean something only if the request asked."""

    tokens: Int32[np.ndarray, "n"]
    logprobs: Float32[np.ndarray, "n"]
    top_tokens: Int32[np.ndarray, "n top"]
    top_logprobs: Float32[np.ndarray, "n top"]


@dataclasses.dataclass(frozen=True, slots=True)
class Experts:
    """What consecutive tokens of one request chose."""

    start: int
    ids: Integer[np.ndarray, "tokens layers k"]


@dataclasses.dataclass(frozen=True, slots=True)
class StepOutput:
    sampled: Scores  # a row for each span, in order; meaningless where the span did not sample
    targets: dict[int, Scores]  # by the span's place in the step
    experts: Sequence[Experts] = ()  # for each span, if the runner records them
    kept: Sequence[bool] = ()  # for each span, if the runner drafts: False from a request's first wrong guess on


class PendingStep(Protocol):
    def wait(self) -> StepOutput: ...


class Runner(Protocol):
    @property
    def limits(self) -> Limits: ...

    def launch(self, admissions: Sequence[Admission], spans: Sequence[Span]) -> PendingStep:
        """Queues one step and returns at once.

        Steps run in order, so whatever is freed after a launch may be handed to another request in the next.
        """
        ...
