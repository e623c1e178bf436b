"""Constrains a request's output with llguidance."""

import concurrent.futures
import functools
import hashlib
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence

import llguidance
import numpy as np
from tokenizers import Tokenizer

from dsv4jax.config.units import cdiv
from dsv4jax.engine.contract import TokenMask
from dsv4jax.engine.frontend import grammar_limits, grammar_trial
from dsv4jax.engine.frontend.grammar_limits import GrammarError, GrammarTooComplex, check_matcher, new_matcher
from dsv4jax.engine.frontend.thread_pool import ThreadPool

_SLOW_MASK_CPU_S = 0.02  # most masks take under a millisecond
_REMEMBERED_TRIALS = 4096
_POLL_S = 0.02

_compile_pool = ThreadPool(32, "dsv4jax-grammar")


class Grammar:
    """One request's position in its grammar. It is made, and its methods are called, on a `ThreadPool`.

    Args:
        vocabulary: llguidance's index of the tokenizer.
        source: The grammar's text.
        vocab_size: The model's, which sets the length of a mask.
        min_tokens: The length of output below which `min_tokens_mask` applies.
        min_tokens_mask: Forbids the stop tokens.

    Attributes:
        mask: What may come after the tokens consumed so far. End of sequence may, once the text is whole.
        output: Those tokens.
        slow: Whether the last mask took so long that the next should hold nobody up.
    """

    def __init__(
        self,
        vocabulary: llguidance.LLTokenizer,
        source: str,
        *,
        vocab_size: int,
        min_tokens: int,
        min_tokens_mask: TokenMask | None,
    ):
        self._vocabulary = vocabulary
        self._source = source
        self._mask_words = cdiv(vocab_size, 32)
        self._min_tokens = min_tokens
        self._min_tokens_mask = min_tokens_mask
        self._lock = threading.Lock()  # a call of `masks_after` that nobody waits for any more may still be running
        self._needs_rebuild = False
        self._matcher = new_matcher(vocabulary, source)
        self.output: list[int] = []
        self.slow = False
        self.mask = self._compute_mask(self._matcher, 0)

    def advance(self, tokens: Sequence[int]) -> TokenMask:
        """Consumes the output's next tokens, and returns the new `mask`."""
        with self._lock:
            if self._needs_rebuild:
                self._needs_rebuild = False
                self._matcher = new_matcher(self._vocabulary, self._source)
                for token in self.output:
                    self._consume(self._matcher, token)
            for token in tokens:
                self._consume(self._matcher, token)
            self.output += tokens
            self.mask = self._compute_mask(self._matcher, len(self.output))
            return self.mask

    def masks_after(self, drafts: Sequence[int]) -> list[TokenMask]:
        """Returns the mask for the draw after each draft token, and leaves the position as it is."""
        with self._lock:
            # A copy serves every grammar, whereas llguidance cannot roll back one that uses `max_tokens` or `stop`.
            matcher = self._matcher.deep_copy()
            mask = self.mask
            masks: list[TokenMask] = []
            try:
                for token in drafts:
                    if not _allows(mask, token) or token == self._vocabulary.eos_token:
                        break
                    self._consume(matcher, token)
                    mask = self._compute_mask(matcher, len(self.output) + len(masks) + 1)
                    masks.append(mask)
            except GrammarError:
                # The copy shares the original's lexer, which has now failed for good, on a path the model may not take.
                self._needs_rebuild = True
                raise
            # No draw counts after a forbidden draft token or the end of the sequence, so any mask will do there.
            return masks + [mask] * (len(drafts) - len(masks))

    def _consume(self, matcher: llguidance.LLMatcher, token: int) -> None:
        if self.slow:
            # Consuming a token can take as long as its mask did. llguidance releases the GIL for it only in a batch.
            filler = new_matcher(self._vocabulary, "start: /.*/")
            llguidance.LLExecutor(1).consume_token_par([(matcher, token), (filler, token)])
        else:
            matcher.consume_token(token)
        check_matcher(matcher)

    def _compute_mask(self, matcher: llguidance.LLMatcher, output_length: int) -> TokenMask:
        began_s = time.thread_time()
        mask = np.frombuffer(matcher.compute_bitmask(), np.int32)[: self._mask_words]
        cpu_s = time.thread_time() - began_s
        self.slow = cpu_s > _SLOW_MASK_CPU_S
        check_matcher(matcher)
        if cpu_s > grammar_limits.MAX_MASK_CPU_S:
            limit = f"{grammar_limits.MAX_MASK_CPU_S:g} s"
            raise GrammarTooComplex(f"it takes more than the limit of {limit} to check for one token")
        if not mask.any():
            raise GrammarError("no token of the model's vocabulary can come next")
        if self._min_tokens_mask is not None and output_length < self._min_tokens:
            without_stops = mask & self._min_tokens_mask
            if without_stops.any():  # a grammar that allows nothing but a stop overrules `min_tokens`
                return without_stops
        return mask


def _allows(mask: TokenMask, token: int) -> bool:
    word, bit = divmod(token, 32)
    return 0 <= word < len(mask) and bool(int(mask[word]) >> bit & 1)


class GrammarCompiler:
    """Compiles grammars for one tokenizer. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_id: int):
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_id = eos_token_id
        self._lock = threading.Lock()  # guards the two below
        self._index: tuple[llguidance.LLTokenizer, grammar_trial.VocabularyOutline] | None = None
        # Agents send the same tools at every turn, so the digests of the latest grammars that passed are kept.
        self._passed_trial: OrderedDict[bytes, None] = OrderedDict()

    def index_vocabulary(self) -> tuple[llguidance.LLTokenizer, grammar_trial.VocabularyOutline]:
        """Returns llguidance's index of the tokenizer, and its outline. The first call holds the GIL for seconds."""
        with self._lock:
            if self._index is None:
                size = max(self._vocab_size, self._tokenizer.get_vocab_size())
                try:
                    vocabulary = llguidance.LLTokenizer(self._tokenizer.to_str(), size, self._eos_token_id)
                except ValueError as error:
                    raise GrammarError(f"llguidance cannot use this checkpoint's tokenizer: {error}") from None
                added = sorted(self._tokenizer.get_added_tokens_decoder().items())
                special = [(id_, token.content.encode()) for id_, token in added if vocabulary.is_special_token(id_)]
                self._index = vocabulary, (size, self._eos_token_id, tuple(special))
            return self._index

    def compile(
        self, source: str, *, min_tokens: int, min_tokens_mask: TokenMask | None, cancelled: threading.Event
    ) -> Grammar:
        """Compiles a grammar, and computes its first mask.

        Args:
            source: The grammar's text.
            min_tokens: As `Grammar` takes it.
            min_tokens_mask: As `Grammar` takes it.
            cancelled: Once it is set, this call gives up and raises `concurrent.futures.CancelledError`.

        Raises:
            GrammarError: The grammar is malformed or passes a limit.
        """
        digest = hashlib.sha256(_encode(source)).digest()
        vocabulary, outline = self.index_vocabulary()
        if digest not in self._passed_trial:
            grammar_trial.try_compiling(source, outline, cancelled)
        with self._lock:
            self._passed_trial[digest] = None
            self._passed_trial.move_to_end(digest)
            if len(self._passed_trial) > _REMEMBERED_TRIALS:
                self._passed_trial.popitem(last=False)

        make = functools.partial(
            Grammar, vocab_size=self._vocab_size, min_tokens=min_tokens, min_tokens_mask=min_tokens_mask
        )
        future = _compile_pool.submit(make, vocabulary, source)
        while concurrent.futures.wait([future], _POLL_S).not_done:
            if cancelled.is_set():
                future.cancel()
                raise concurrent.futures.CancelledError
        return future.result()


def _encode(source: str) -> bytes:
    limit = grammar_limits.MAX_GRAMMAR_BYTES
    try:
        encoded = source[: limit + 1].encode()
    except UnicodeEncodeError as error:
        raise GrammarError(f"it is not valid Unicode: {error}") from None
    if len(encoded) > limit:
        raise GrammarTooComplex(f"it is longer than the limit of {limit // 2**20} MiB")
    return encoded
