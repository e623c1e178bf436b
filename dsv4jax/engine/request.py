"""What a caller asks of the engine, and what comes back."""

import dataclasses
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Int, Int16, UInt32

MAX_N = 1024
MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIAS = 1024  # entries
MAX_STOPS = 64  # stop strings, and stop token ids
MAX_STOP_CHARS = 1024
MAX_CACHE_SALT_CHARS = 1024
_INT32_MAX = 2**31 - 1
_GREEDY_BELOW = 1e-5  # dividing float32 logits by much less would overflow

type FinishReason = Literal["stop", "length", "abort", "error"]
type TopLogprobs = dict[int, float]  # token id to log probability, likeliest first


class InvalidRequest(ValueError):
    """The request can never be served. The message names the cause."""


class PromptTooLong(InvalidRequest):
    """The prompt, together with the output that was asked for, does not fit in the context.

    Attributes:
        prompt_tokens: The length of the prompt.
        max_tokens: The request's `max_tokens`, which may be None.
        max_context: The most tokens that the prompt and the output may have together.
    """

    def __init__(self, prompt_tokens: int, max_tokens: int | None, max_context: int):
        self.prompt_tokens = prompt_tokens
        self.max_tokens = max_tokens
        self.max_context = max_context
        limit = f"the maximum context length is {max_context}"
        if prompt_tokens >= max_context:
            super().__init__(f"prompt has {prompt_tokens} tokens, but {limit}, output included")
        else:
            super().__init__(
                f"prompt has {prompt_tokens} tokens and max_tokens is {max_tokens}, but {limit}; "
                f"max_tokens can be at most {max_context - prompt_tokens}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.prompt_tokens, self.max_tokens, self.max_context)


class Overloaded(RuntimeError):
    """The queue is full; the same request may succeed later."""


class EngineFailed(RuntimeError):
    """A step raised or hung, and the engine serves nothing more."""


def _refuse(field: str, expected: str, value: object) -> InvalidRequest:
    return InvalidRequest(f"{field} must be {expected}, got {reprlib.repr(value)}")


def _integer(field: str, value: Any, low: int, high: int) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (is_integer and low <= int(value) <= high):
        raise _refuse(field, f"an integer from {low} to {high}", value)
    return int(value)


def _optional_integer(field: str, value: Any, low: int, high: int) -> int | None:
    return None if value is None else _integer(field, value, low, high)


def _number(field: str, value: Any, low: float, high: float) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):
        raise _refuse(field, f"a number from {low} to {high}", value)
    return float(value)


def _short_list(field: str, value: Any, items: str) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple | set | frozenset | range) or len(value) > MAX_STOPS:
        raise _refuse(field, f"a list of at most {MAX_STOPS} {items}", value)
    return tuple(value)


def _stop_strings(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    stops = (value,) if isinstance(value, str) else _short_list("stop", value, "strings")
    for stop in stops:
        if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_CHARS:
            raise _refuse("each stop", f"a string of 1 to {MAX_STOP_CHARS} characters", stop)
    return stops


def _stop_token_ids(value: Any) -> tuple[int, ...]:
    tokens = _short_list("stop_token_ids", value, "token ids")
    return tuple(_integer("each of stop_token_ids", token, 0, _INT32_MAX) for token in tokens)


def _cache_salt(value: Any) -> str | None:
    if value is not None and not (isinstance(value, str) and 0 < len(value) <= MAX_CACHE_SALT_CHARS):
        raise _refuse("cache_salt", f"a string of 1 to {MAX_CACHE_SALT_CHARS} characters", value)
    return value


def _logit_bias(value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping) or len(value) > MAX_LOGIT_BIAS:
        raise _refuse("logit_bias", f"a mapping of at most {MAX_LOGIT_BIAS} token ids to numbers", value)
    return {
        _integer("each key of logit_bias", token, 0, _INT32_MAX): _number(f"logit_bias[{token}]", bias, -100, 100)
        for token, bias in value.items()
    }


@dataclasses.dataclass(frozen=True)
class SamplingParams:
    """How to sample one request. The fields mean what they mean in vLLM.

    A bad value raises `InvalidRequest` at once. Values are stored as plain Python types.
    """

    max_tokens: int | None = 16  # None runs to the end of the context; 0 only scores the prompt
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 keeps every token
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
    min_tokens: int = 0  # until the output has this many tokens, no stop token is drawn and no stop string counts
    priority: int = 0  # a lower value is admitted sooner and preempted later
    cache_salt: str | None = None  # only requests with the same salt share the prefix cache
    skip_special_tokens: bool = True  # leaves special tokens out of the text
    include_stop_str_in_output: bool = False  # keeps the stop string, or the stop token's text, in the text
    n: int = 1  # how many completions `generate` and `chat` return for the prompt
    adapter: str | None = None  # the name of one of the engine's adapters

    def __post_init__(self) -> None:
        temperature = _number("temperature", self.temperature, 0, 1000)
        checked: dict[str, object] = {
            "temperature": temperature if temperature >= _GREEDY_BELOW else 0.0,
            "top_p": _number("top_p", self.top_p, 0, 1),
            "top_k": max(_integer("top_k", self.top_k, -1, _INT32_MAX), 0),
            "min_p": _number("min_p", self.min_p, 0, 1),
            "presence_penalty": _number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": _number("frequency_penalty", self.frequency_penalty, -2, 2),
            "repetition_penalty": _number("repetition_penalty", self.repetition_penalty, 0.01, 100),
            "stop": _stop_strings(self.stop),
            "stop_token_ids": _stop_token_ids(self.stop_token_ids),
            "logit_bias": _logit_bias(self.logit_bias),
            "min_tokens": _integer("min_tokens", self.min_tokens, 0, _INT32_MAX),
            "n": _integer("n", self.n, 1, MAX_N),
            "priority": _integer("priority", self.priority, -(2**63), 2**63 - 1),
            "cache_salt": _cache_salt(self.cache_salt),
            "max_tokens": _optional_integer("max_tokens", self.max_tokens, 0, _INT32_MAX),
            "seed": _optional_integer("seed", self.seed, -(2**63), 2**64 - 1),
            "logprobs": _optional_integer("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS),
            "prompt_logprobs": _optional_integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_TOP_LOGPROBS),
        }
        if self.top_p == 0:
            raise _refuse("top_p", "above 0", self.top_p)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise _refuse("min_tokens", f"at most max_tokens, which is {self.max_tokens}", self.min_tokens)
        for field in ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"):
            if not isinstance(getattr(self, field), bool):
                raise _refuse(field, "true or false", getattr(self, field))
        for field in ("grammar", "adapter"):
            if not isinstance(getattr(self, field), str | None):
                raise _refuse(field, "a string", getattr(self, field))
        for field, value in checked.items():
            object.__setattr__(self, field, value)

    def choices(self) -> list["SamplingParams"]:
        """Returns the parameters of each completion. Number i draws with seed + i, so that they differ and repeat."""
        if self.n == 1:
            return [self]
        if self.seed is None:
            return [dataclasses.replace(self, n=1)] * self.n
        return [dataclasses.replace(self, n=1, seed=(self.seed + index) % 2**64) for index in range(self.n)]


@dataclasses.dataclass(slots=True)
class Result:
    """A whole completion or, when it is streamed, what it has gained since the last result.

    Log probabilities are the model's own: before temperature, penalties, bias and grammar.
    """

    token_ids: list[int] = dataclasses.field(default_factory=list)  # includes a final end-of-sequence or stop token
    text: str = ""  # by default excludes it, and ends before a stop string; empty without a tokenizer
    finish_reason: FinishReason | None = None  # set on the last one only
    logprobs: list[float] | None = None
    top_logprobs: list[TopLogprobs] | None = None
    prompt_logprobs: list[float] | None = None  # of prompt[1:]; whole, in the first one
    prompt_top_logprobs: list[TopLogprobs] | None = None
    cached_tokens: int = 0  # prompt tokens served from the prefix cache
    error: str | None = None
    # With `record_experts`, in the last one: the choices of every token but the final one, prompt included.
    experts: Int16[np.ndarray, "tokens layers k"] | None = dataclasses.field(default=None, compare=False, repr=False)
    # In the first one: the seconds from `submit` until the request was first admitted. None if it never was.
    queue_s: float | None = dataclasses.field(default=None, compare=False)
    # With `record_selections`, like `experts`: the entries that each indexer chose, in any order and then -1.
    selections: Int[np.ndarray, "tokens indexers index_topk"] | None = dataclasses.field(
        default=None, compare=False, repr=False
    )

    def extend(self, delta: "Result") -> None:
        """Adds the next piece of a stream to this one."""
        self.token_ids += delta.token_ids
        self.text += delta.text
        self.cached_tokens += delta.cached_tokens
        self.finish_reason = delta.finish_reason
        self.error = delta.error
        self.experts = delta.experts
        self.selections = delta.selections
        if delta.queue_s is not None:
            self.queue_s = delta.queue_s
        if delta.logprobs is None and delta.prompt_logprobs is None:
            return
        for field in ("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs"):
            more = getattr(delta, field)
            if more is None:
                continue
            if getattr(self, field) is None:
                setattr(self, field, [])
            getattr(self, field).extend(more)


@dataclasses.dataclass(frozen=True, repr=False)
class CachedPrefix:
    """The KV cache of a prompt's start, in host memory. An engine with the same `cache_format` can resume from it.

    Its keys are digests of the tokens, so it is of no use to a request with other tokens or another `cache_salt`. Its
    whole pages serve any prompt that begins with them. The tail after them serves only the very same prompt.
    """

    tokens: int  # as a rule, all of the prompt but its last
    pages: Mapping[bytes, UInt32[np.ndarray, "words"]]
    window_blocks: Mapping[bytes, UInt32[np.ndarray, "words"]]  # those read after the whole pages, and the tail's
    slots: Mapping[bytes, UInt32[np.ndarray, "words"]]  # the tail's compressor state
    model_identity: Mapping[str, str] | None = None  # of the weights that computed it; None if the caller has checked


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
    draft_tokens_total: int = 0
    accepted_tokens_total: int = 0
    host_cache_bytes: int = 0  # the host tier's capacity
    host_cache_used_bytes: int = 0
    spilled_pages_total: int = 0  # copied to the host tier
    restored_pages_total: int = 0  # copied back from it
    dropped_pages_total: int = 0  # lost from it for want of room
