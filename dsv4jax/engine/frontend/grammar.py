"""Constrains a request's output with llguidance."""

import threading

import llguidance
import numpy as np
from jaxtyping import Int32
from tokenizers import Tokenizer

from dsv4jax.engine.request import InvalidRequest


class GrammarError(RuntimeError):
    """The output cannot go on, as when the grammar outgrows llguidance's limits."""


class Grammar:
    """One request's place in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int):
        self._matcher = matcher
        self._words = -(-vocab_size // 32)

    def consume(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            raise GrammarError(self._matcher.get_error())

    def allowed(self) -> Int32[np.ndarray, "words"]:
        """What may come next, as `Span.allowed` takes it. End of sequence may, once the text is whole."""
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: self._words]
        if self._matcher.is_error():
            raise GrammarError(self._matcher.get_error())
        if not mask.any():
            raise GrammarError("no token of the model's vocabulary can come next")
        return mask


class GrammarCompiler:
    """Thread-safe. Indexing the vocabulary takes a second or so, and is left until the first grammar."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_id: int):
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._index_size = max(vocab_size, tokenizer.get_vocab_size())
        self._eos_token_id = eos_token_id
        self._index: llguidance.LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: str) -> Grammar:
        with self._lock:
            if self._index is None:
                self._index = llguidance.LLTokenizer(self._tokenizer.to_str(), self._index_size, self._eos_token_id)
        # Verbose errors would quote the grammar and the parser's state to the client.
        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self._index, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise InvalidRequest(f"grammar is invalid: {matcher.get_error()}")
        return Grammar(matcher, self._vocab_size)
