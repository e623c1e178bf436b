"""Turns what steps computed for one request into its results, and decides when it ends."""

from collections.abc import Callable

import numpy as np

from dsv4jax.engine.contract import Experts, Scores
from dsv4jax.engine.frontend.detokenizer import TextStream
from dsv4jax.engine.frontend.grammar import Grammar, GrammarError
from dsv4jax.engine.request import FinishReason, Result, TopLogprobs
from dsv4jax.engine.scheduler.sequence import Job


def _top(scores: Scores, row: int, count: int) -> TopLogprobs:
    return dict(zip(scores.top_tokens[row, :count].tolist(), scores.top_logprobs[row, :count].tolist(), strict=True))


class OutputProcessor:
    def __init__(
        self,
        job: Job,
        on_result: Callable[[Result], None],
        text: TextStream | None,
        grammar: Grammar | None,
        eos_token_id: int,
    ):
        self.job = job
        self.on_result = on_result
        self.finished = False
        self._text = text
        self._grammar = grammar
        self._stop_tokens = tuple(job.params.stop_token_ids)
        if grammar is not None or not job.params.ignore_eos:  # a grammar allows nothing after it
            self._stop_tokens += (eos_token_id,)
        self._logprobs = job.params.logprobs
        self._started = False
        self._prompt_logprobs: list[float] = []
        self._prompt_top_logprobs: list[TopLogprobs] = []
        self._experts: list[np.ndarray] = []
        self._routed = 0  # tokens in `_experts`

    def record_experts(self, experts: Experts) -> None:
        """A preemption repeats positions. Their first choices stand, since those gave the reported logprobs."""
        if len(new := experts.ids[self._routed - experts.start :]):
            self._experts.append(new)
            self._routed += len(new)

    def score_prompt(self, start: int, scores: Scores) -> None:
        """Takes the log probabilities of the tokens after position `start`, which a preemption may repeat."""
        rows = range(len(self._prompt_logprobs) - start, len(scores.logprobs))
        self._prompt_logprobs += scores.logprobs[rows.start :].tolist()
        self._prompt_top_logprobs += [_top(scores, row, self.job.params.prompt_logprobs or 0) for row in rows]
        self.job.unscored = len(self._prompt_logprobs) < self.job.prompt_length - 1

    def advance(self, sampled: Scores, row: int) -> Result:
        """The result for the job's newest token, which is this row of `sampled`."""
        job = self.job
        token = job.tokens[-1]
        result = Result([token])
        if not self._started:
            self._start(result)
        if self._logprobs is not None:
            result.logprobs = [float(sampled.logprobs[row])]
            result.top_logprobs = [_top(sampled, row, self._logprobs)]
        if token in self._stop_tokens:
            return self._finish(result, "stop")
        if self._text is not None:
            result.text = self._text.push(token)
            if self._text.stopped:
                return self._finish(result, "stop")
        if len(job.tokens) == job.max_length:
            return self._finish(result, "length")
        if self._grammar is not None:
            try:
                self._grammar.consume(token)
                job.allowed = self._grammar.allowed()
            except GrammarError as error:
                result.error = f"the grammar failed: {error}"
                return self._finish(result, "error")
        return result

    def end(self, reason: FinishReason) -> Result:
        """The last result of a request that ends without another token."""
        result = Result()
        if not self._started:
            self._start(result)
        if self._logprobs is not None:
            result.logprobs, result.top_logprobs = [], []
        return self._finish(result, reason)

    def _start(self, result: Result) -> None:
        self._started = True
        result.cached_tokens = self.job.cached_tokens or 0
        if self.job.params.prompt_logprobs is not None and not self.job.unscored:
            result.prompt_logprobs, result.prompt_top_logprobs = self._prompt_logprobs, self._prompt_top_logprobs

    def _finish(self, result: Result, reason: FinishReason) -> Result:
        if self._text is not None:
            result.text += self._text.flush()
            if self._text.stopped and reason == "length":
                reason = "stop"
        if self._experts:
            result.experts = np.concatenate(self._experts, dtype=np.int16)
        result.finish_reason = reason
        self.finished = True
        return result
