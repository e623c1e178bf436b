"""Checks a request against the model, and does its slow preparation on the caller's thread."""

import reprlib
import secrets
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from dsv4jax.engine.contract import Limits
from dsv4jax.engine.frontend.detokenizer import TextStream
from dsv4jax.engine.frontend.grammar import Grammar, GrammarCompiler, GrammarError
from dsv4jax.engine.frontend.output import OutputProcessor
from dsv4jax.engine.request import InvalidRequest, PromptTooLong, Result, SamplingParams
from dsv4jax.engine.scheduler.sequence import Job

type Prompt = str | Sequence[int] | np.ndarray


class Intake:
    """Thread-safe."""

    def __init__(self, limits: Limits, tokenizer: Tokenizer | None, eos_token_id: int, prefix_cache: bool):
        self._limits = limits
        self._eos_token_id = eos_token_id
        self._prefix_cache = prefix_cache
        self._tokenizer = tokenizer
        self._grammars = None if tokenizer is None else GrammarCompiler(tokenizer, limits.vocab_size, eos_token_id)

    def prepare(self, prompt: Prompt, params: SamplingParams, on_result: Callable[[Result], None]) -> OutputProcessor:
        if not isinstance(params, SamplingParams):
            raise InvalidRequest(f"params must be a SamplingParams, got {reprlib.repr(params)}")
        tokens = self._token_ids(prompt)
        max_length = self._max_length(len(tokens), params.max_tokens)
        self._check_vocabulary("prompt", tokens)
        self._check_vocabulary("stop_token_ids", params.stop_token_ids)
        self._check_vocabulary("logit_bias", list(params.logit_bias))
        if params.stop and self._tokenizer is None:
            raise InvalidRequest("stop needs a tokenizer, and this checkpoint has none; use stop_token_ids")

        seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        job = Job(array("i", tokens), len(tokens), max_length, params, seed)
        job.unscored = params.prompt_logprobs is not None and len(tokens) > 1
        if self._prefix_cache:
            job.hash_pages()
        grammar = None if params.grammar is None else self._start_grammar(job, params.grammar)
        text = None if self._tokenizer is None else TextStream(self._tokenizer, params.stop)
        return OutputProcessor(job, on_result, text, grammar, self._eos_token_id)

    def _token_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            if self._tokenizer is None:
                raise InvalidRequest("this checkpoint has no tokenizer, so a prompt must be a list of token ids")
            try:
                prompt.encode()
            except UnicodeEncodeError as error:
                raise InvalidRequest(f"prompt is not valid Unicode: {error}") from None
            return self._tokenizer.encode_batch_fast([prompt])[0].ids  # unlike `encode`, lets other threads run
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, list | tuple | range):
            raise InvalidRequest(f"a prompt must be a string or a list of token ids, got {reprlib.repr(prompt)}")
        if set(map(type, ids)) <= {int}:
            return list(ids)
        ids = [token.tolist() if hasattr(token, "tolist") else token for token in ids]
        for token in ids:
            if type(token) is not int:
                raise InvalidRequest(f"prompt token ids must be integers, got {reprlib.repr(token)}")
        return ids

    def _max_length(self, prompt_length: int, max_tokens: int | None) -> int:
        context = self._limits.max_context
        if not prompt_length:
            raise InvalidRequest("prompt is empty")
        if prompt_length + (1 if max_tokens is None else max_tokens) > context:
            raise PromptTooLong(prompt_length, max_tokens, context)
        return context if max_tokens is None else prompt_length + max_tokens

    def _check_vocabulary(self, field: str, ids: Sequence[int]) -> None:
        size = self._limits.vocab_size
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < size:
                raise InvalidRequest(f"{field} has token id {token}, outside the vocabulary (0 to {size - 1})")

    def _start_grammar(self, job: Job, source: str) -> Grammar:
        if self._grammars is None:
            raise InvalidRequest("grammar needs a tokenizer, and this checkpoint has none")
        grammar = self._grammars.compile(source)
        try:
            job.allowed = grammar.allowed()
        except GrammarError as error:
            raise InvalidRequest(f"grammar is invalid: {error}") from None
        return grammar
