"""The runner of an engine that drafts."""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.engine.contract import Admission, Limits, Span
from dsv4jax.engine.device import speculation
from dsv4jax.engine.device.speculation import DRAFT_WORDS, EXTRA_WORDS
from dsv4jax.engine.device.step import ROW_WORDS, TOKEN_WORDS
from dsv4jax.engine.runner.executor import Program
from dsv4jax.engine.runner.runner import DeviceRunner, Pending, shape, token_buckets
from dsv4jax.model.model import Model


class DraftingRunner(DeviceRunner):
    def __init__(self, model: Model, limits: Limits, graph_collectives: bool = True):
        assert model.drafter is not None
        self._guesses, self._setup = model.drafter.guesses, model.setup
        # A pass of the drafter is bound by reading the head, so coarse buckets cost little.
        sizes = token_buckets(min(limits.slots, limits.rows // 2), model.setup.on_gpu)
        self._most_passes = -(-limits.draft_tokens // self._guesses)
        self._draft_buckets = sizes[::-2][::-1]
        # A launch costs the host about as long as a pass takes, so drafts of full length get one program.
        self._draft_sizes = list(itertools.product(self._draft_buckets, sorted({1, self._most_passes})))
        super().__init__(model, limits, graph_collectives=graph_collectives)

    def _warm_up_steps(self) -> None:
        for rows, passes in self._draft_sizes:
            self.executor(("draft", rows, passes), np.full((self.limits.dp_size * rows, DRAFT_WORDS), -1, np.int32))
        super()._warm_up_steps()

    def _run_step(self, admissions: Sequence[Admission], spans: Sequence[Span], bucket: int, redraw: bool) -> Pending:
        self._draft(spans)
        words, rows, starts, plain = self.encode(spans, bucket)
        words = np.concatenate([words.reshape(self.limits.dp_size, -1), self._extras(spans, starts, bucket)], 1)
        report, counts, drawn, row_words, logits, *seen = self.executor(("verify", bucket), words.ravel())
        if redraw or not plain:
            masks = self._masks(spans, rows, bucket)
            report, drawn = self.executor(("reverify", self._rows(bucket)), logits, row_words, masks)
        (kept,) = self.executor(("commit", bucket), drawn, row_words, *seen)
        kept.copy_to_host_async()
        return dataclasses.replace(self._pending(report, counts, rows, spans, starts), kept=kept)

    def _draft(self, spans: Sequence[Span]) -> None:
        """Runs the drafter until each request has as many guesses as its spans check."""
        wanted = {(s.dp_rank, s.slot): s.draft_depth for s in spans if s.draft_depth}
        longest = max(wanted.values(), default=0)
        passes = self._most_passes if longest == self.limits.draft_tokens else 1
        for made in range(0, longest, passes * self._guesses):
            slots: list[list[int]] = [[] for _ in range(self.limits.dp_size)]
            for (device, slot), count in wanted.items():
                slots[device] += [slot] * (count > made)
            rows = next(size for size in self._draft_buckets if size >= max(map(len, slots)))
            words = np.full((self.limits.dp_size, rows, DRAFT_WORDS), -1, np.int32)
            for device, own in enumerate(slots):
                words[device, : len(own), 0], words[device, : len(own), 2:] = own, self._settings[device, own]
            words[..., 1] = made
            self.executor(("draft", rows, passes), words.reshape(-1, DRAFT_WORDS))

    def _extras(self, spans: Sequence[Span], starts: np.ndarray, bucket: int) -> np.ndarray:
        extras = np.zeros((self.limits.dp_size, EXTRA_WORDS, bucket), np.int32)
        for span, first in zip(spans, starts.tolist(), strict=True):
            if span.drafts_in_flight:
                latest = span.start + span.drafts_in_flight
                page, block = span.pages[latest // PAGE_TOKENS], span.window_blocks[latest // WINDOW_BLOCK_TOKENS]
                extras[span.dp_rank, 1:, first] = page, block
            elif span.draft_depth is None:
                extras[span.dp_rank, 0, first : first + span.length] = *span.tokens[1:], span.following
        return extras.reshape(self.limits.dp_size, -1)

    def _step_programs(self, bucket: int) -> dict[Hashable, Program]:
        devices, rows, config = self.limits.dp_size, self._rows(bucket), self._setup.config
        words = shape(devices * (bucket * (TOKEN_WORDS + EXTRA_WORDS) + rows * ROW_WORDS))
        logits, row_words = (
            shape(devices * rows, config.vocab_size, dtype=np.float32),
            shape(devices * rows, ROW_WORDS + 2),
        )
        features = jax.ShapeDtypeStruct((devices * bucket, *config.feature_shape), self._setup.dtype)
        verify = functools.partial(speculation.verify, tokens=bucket)
        commit_inputs = shape(devices * rows), row_words, shape(devices * bucket, 3), features
        reused = dict(enumerate((*commit_inputs[:2], logits, *commit_inputs[2:]), 2))
        return {
            ("verify", bucket): Program(verify, (words,), outputs=7, needs_model=True, read=(0, 1), reused=reused),
            ("reverify", rows): Program(speculation.reverify, (logits, row_words, self._full_masks(rows)), outputs=2),
            ("commit", bucket): Program(speculation.commit, commit_inputs, needs_model=True),
        }

    def _describe_programs(self) -> dict[Hashable, Program]:
        table = super()._describe_programs()
        for rows, passes in self._draft_sizes:
            words = shape(self.limits.dp_size * rows, DRAFT_WORDS)
            draft = functools.partial(speculation.draft, passes=passes)
            table["draft", rows, passes] = Program(draft, (words,), outputs=0, needs_model=True)
        return table
