"""Text to token ids and back, for a model that may have no tokenizer."""

import reprlib
from collections.abc import Sequence
from typing import Any

import tokenizers

from dsv4jax.config.units import cdiv
from dsv4jax.server.errors import ApiError, ContextLengthExceeded, invalid
from dsv4jax.server.wire.client import check_connected
from dsv4jax.server.wire.limits import MAX_BYTES_PER_TOKEN, MAX_EXCESS_TOKENS

_COUNTING_CHARS = 2**16  # tokenised at a time, when a text is only being counted
_UNCOUNTED_BYTES_PER_TOKEN = 2  # text this short costs little more to tokenise than a prompt that fits


def _byte_of_character() -> dict[str, int]:
    """A byte-level vocabulary writes a printable byte as itself, and the others as U+0100 and up, in order."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(0x100 + index): byte for index, byte in enumerate(others)}


class Vocabulary:
    """The model's tokenizer, with the checks on a prompt's ids and length.

    Attributes:
        size: The number of token ids.
        max_context: The most tokens of prompt and output together.
        max_tokenized: The most tokens that are encoded or decoded for one text.
        pieces: Each token's own text, in which part of a character reads U+FFFD. Empty without a tokenizer.
        piece_bytes: Each token's bytes. Empty without a tokenizer.
    """

    def __init__(self, tokenizer: tokenizers.Tokenizer | None, size: int, max_context: int) -> None:
        self._tokenizer = tokenizer
        self.size = size
        self.max_context = max_context
        self.max_tokenized = max_context + MAX_EXCESS_TOKENS
        self.pieces: list[str] = []
        self.piece_bytes: list[bytes] = []
        if tokenizer is None:
            return
        self.pieces = tokenizer.decode_batch([[token] for token in range(size)], skip_special_tokens=False)
        self.piece_bytes = [piece.encode() for piece in self.pieces]
        byte_of = _byte_of_character()
        for token, piece in enumerate(self.pieces):
            spelling = tokenizer.id_to_token(token) if "\ufffd" in piece else None
            if spelling is not None and byte_of.keys() >= set(spelling):
                self.piece_bytes[token] = bytes(byte_of[character] for character in spelling)

    @property
    def tokenizer(self) -> tokenizers.Tokenizer:
        if self._tokenizer is None:
            raise ApiError(400, "This model has no tokenizer: it takes token ids only, at /v1/completions")
        return self._tokenizer

    def encode(self, text: str) -> list[int]:
        # Unlike `encode` and `decode`, the tokenizer's batch calls release the GIL.
        return self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode_batch([ids], skip_special_tokens=False)[0]

    def check_decodable(self, param: str, ids: Sequence[int]) -> None:
        """Refuses valid ids whose text would be longer than any prompt."""
        limit = self.max_tokenized * MAX_BYTES_PER_TOKEN
        size = sum(len(self.piece_bytes[token]) for token in ids) if self.pieces else 0
        if len(ids) > self.max_tokenized or size > limit:
            raise invalid(param, f"passes the limit for decoding, of {self.max_tokenized} tokens and {limit} bytes")

    def check_ids(self, param: str, ids: Sequence[Any]) -> None:
        """Refuses anything that is not a token id of this model."""
        for token in ids:
            if type(token) is not int or not 0 <= token < self.size:
                raise invalid(param, f"holds {reprlib.repr(token)}; token ids run from 0 to {self.size - 1}")

    def check_bytes(self, param: str, texts: Sequence[str]) -> int:
        """Returns the bytes in the texts of a prompt, or refuses it if they pass the limit."""
        limit = self.max_tokenized * MAX_BYTES_PER_TOKEN
        size = sum(map(len, texts))  # a lower bound that costs nothing
        if size <= limit:
            size = sum(len(text.encode()) for text in texts)
        if size > limit:
            raise self._far_too_long(param, cdiv(size, MAX_BYTES_PER_TOKEN))
        return size

    def check_texts(self, param: str, texts: Sequence[str], markup_tokens: int = 0) -> None:
        """Refuses a prompt that is far too long, before it is encoded. That costs time and memory for every byte.

        It also stops the preparation of a request whose client has left.

        Args:
            param: The field that holds the prompt.
            texts: The texts that make up the prompt.
            markup_tokens: A lower bound on the tokens that the chat format adds to them.
        """
        check_connected()
        size = self.check_bytes(param, texts)
        if size + markup_tokens <= self.max_tokenized * _UNCOUNTED_BYTES_PER_TOKEN:
            return
        whole = "".join(texts)
        count = markup_tokens
        for start in range(0, len(whole), _COUNTING_CHARS):
            counted = whole[start : start + _COUNTING_CHARS]
            count += len(self.encode(counted))
            check_connected()
            if count > self.max_tokenized:
                text_tokens = (count - markup_tokens) * len(whole) // (start + len(counted))
                raise self._far_too_long(param, markup_tokens + text_tokens)

    def check_length(self, param: str, prompt_tokens: int, max_tokens: int | None) -> None:
        """Refuses an empty prompt, and one that leaves no room for `max_tokens`, or for one token if that is None."""
        if not prompt_tokens:
            raise invalid(param, "is empty")
        output_tokens = 1 if max_tokens is None else max_tokens
        if prompt_tokens + output_tokens > self.max_context:
            raise ContextLengthExceeded(
                param, prompt_tokens=prompt_tokens, output_tokens=output_tokens, max_context=self.max_context
            )

    def _far_too_long(self, param: str, estimate: int) -> ApiError:
        return ContextLengthExceeded(
            param, prompt_tokens=estimate, output_tokens=1, max_context=self.max_context, exact=False
        )
