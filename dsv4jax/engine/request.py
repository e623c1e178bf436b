"""What a caller asks of the engine, and what comes back."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

MAX_TOP_LOGPROBS = 20

type FinishReason = Literal["stop", "length", "abort", "error"]
type TopLogprobs = dict[int, float]  # token id to log probability, likeliest first


class InvalidRequest(ValueError):
    """The request can never be served. The message names the cause."""


class Overloaded(RuntimeError):
    """The queue is full; the same request may succeed later."""


class EngineFailed(RuntimeError):
    """A step raised or hung, and the engine serves nothing more."""


@dataclasses.dataclass(frozen=True)
class SamplingParams:
    max_tokens: int | None = 16  # None runs to the end of the context; 0 only scores the prompt
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    presence_penalty: float = 0.0  # these two count generated tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    logprobs: int | None = None  # how many alternatives to report beside each generated token's log probability
    prompt_logprobs: int | None = None  # the same for the prompt
    grammar: str | None = None  # an llguidance grammar that the whole output must match


@dataclasses.dataclass
class Result:
    """A whole completion or, when streamed, what it gained since the last one.

    Log probabilities are the model's own: before temperature, penalties, bias and grammar.
    """

    token_ids: list[int] = dataclasses.field(default_factory=list)  # includes a final end-of-sequence or stop token
    text: str = ""  # excludes it, and ends before a stop string; empty without a tokenizer
    finish_reason: FinishReason | None = None  # set on the last one only
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    prompt_logprobs: list[float] | None = None  # of prompt[1:]; whole, in the first one
    prompt_top_logprobs: list[TopLogprobs] | None = None
    cached_tokens: int = 0  # prompt tokens served from the prefix cache
    error: str | None = None


@dataclasses.dataclass(frozen=True)
class Stats:
    """A snapshot of the engine. The `_total` fields only grow."""

    running: int
    waiting: int
    pages: int
    pages_held: int  # by running requests; 0 when idle
    pages_cached: int  # kept only for the prefix cache
    steps_total: int
    prompt_tokens_total: int
    cached_tokens_total: int
    generated_tokens_total: int
    preemptions_total: int
