"""A request as the scheduler sees it."""

import dataclasses
import hashlib
from array import array

import numpy as np
from jaxtyping import Int32

from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.engine.contract import Span
from dsv4jax.engine.request import SamplingParams


@dataclasses.dataclass(eq=False, slots=True)
class Job:
    tokens: array[int]  # the prompt, then the output that the host has read; no list, for the collector would walk it
    prompt_length: int
    max_length: int  # of prompt and output together
    params: SamplingParams
    seed: int
    arrival: int = 0  # lower goes first, and is preempted last
    in_flight: int = 0  # tokens sampled by steps that the host has not read
    guessed: int = 0  # guesses checked by such steps, each of which may add a token
    unscored: bool = False  # prompt logprobs are still owed, so every position must be computed
    allowed: Int32[np.ndarray, "words"] | None = None  # the grammar's mask for the token after `tokens`
    cached_tokens: int | None = None  # set when first admitted
    digests: list[bytes] = dataclasses.field(default_factory=list)  # digests[i] names all tokens up to page i's end

    load: np.ndarray | None = None  # as the `Leveller` expects it

    # While it waits.
    overtaken: int = 0  # by younger requests that fitted when it did not
    awaited: bytes | None = None  # digest of a prefix that it lets another request compute first; then empty

    # While it runs.
    device: int = -1  # -1 when it does not
    slot: int = -1
    announced: bool = False  # the runner has had its Admission
    computed: int = 0  # positions that launched steps, or the prefix cache, are sure to cover
    last_turn: int = -1  # the number of its last span among all spans
    decode_span: Span | None = None  # reused from step to step, with a new start
    pages: list[int] = dataclasses.field(default_factory=list)
    window_blocks: list[int] = dataclasses.field(default_factory=list)
    first_block: int = 0  # entries of `window_blocks` before this one have been released
    publishes: bool = False  # its pages may enter the prefix cache
    published: int = 0  # pages
    branches: set[int] = dataclasses.field(default_factory=set)  # page counts after which other requests differ

    @property
    def pending(self) -> int:
        """How many tokens the next step could take. The last token of the output is never fed back."""
        length = len(self.tokens) + self.in_flight
        if self.max_length <= length + self.guessed > self.prompt_length or (
            self.allowed is not None and self.in_flight
        ):
            return 0
        return length - self.computed

    def hash_pages(self) -> None:
        """Extends `digests` over the full pages. The hash is cryptographic, so that equal digests need no check."""
        for page in range(len(self.digests), len(self.tokens) // PAGE_TOKENS):
            content = self.tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS].tobytes()
            self.digests.append(hashlib.sha256((self.digests[-1] if page else b"") + content).digest())
