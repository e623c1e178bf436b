"""Text to token ids and back, for a model that may have no tokenizer."""

import reprlib
from collections.abc import Sequence
from typing import Any

import tokenizers

from dsv4jax.server.errors import ApiError, invalid


class Vocabulary:
    def __init__(self, tokenizer: tokenizers.Tokenizer | None, size: int, max_context: int) -> None:
        self._tokenizer = tokenizer
        self.size, self.max_context = size, max_context
        self.pieces: list[str] = []  # each token's own text; empty without a tokenizer
        if tokenizer is not None:
            self.pieces = tokenizer.decode_batch([[token] for token in range(size)], skip_special_tokens=False)
        self._longest_piece = max(map(len, self.pieces), default=0)

    @property
    def tokenizer(self) -> tokenizers.Tokenizer:
        if self._tokenizer is None:
            raise ApiError(400, "This model has no tokenizer: it takes token ids only, at /v1/completions")
        return self._tokenizer

    def encode(self, text: str) -> list[int]:
        # Unlike `encode` and `decode`, the batch calls release the GIL.
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode_batch([ids], skip_special_tokens=False)[0]

    def check_ids(self, param: str, ids: Sequence[Any]) -> None:
        for token in ids:
            if type(token) is not int or not 0 <= token < self.size:
                raise invalid(param, f"holds {reprlib.repr(token)}; token ids run from 0 to {self.size - 1}")

    def check_characters(self, param: str, count: int) -> None:
        """Refuses, without tokenising it, text that could not fit even as the longest token repeated."""
        if self.pieces and count > self.max_context * self._longest_piece:
            problem = f"has {count} characters, but the maximum context length is {self.max_context} tokens"
            raise invalid(param, problem)

    def check_length(self, param: str, prompt_tokens: int, max_tokens: int | None) -> None:
        if not prompt_tokens:
            raise invalid(param, "is empty")
        output_tokens = 1 if max_tokens is None else max_tokens
        if prompt_tokens + output_tokens > self.max_context:
            # Agent frameworks look for "maximum context length" to know that they should shorten the history.
            raise ApiError(
                400,
                f"This model's maximum context length is {self.max_context} tokens, but '{param}' has "
                f"{prompt_tokens} and the output needs room for {output_tokens}",
                param,
            )
