"""The host's side of speculative decoding: it launches the drafter, and shows draft tokens to grammars."""

import bisect
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from jaxtyping import Int32

from dsv4jax.engine.contract import Limits, Span
from dsv4jax.engine.runner.programs import Program, ProgramKey, draft_buckets, full_draft_passes
from dsv4jax.engine.runner.transport import Transport
from dsv4jax.model.model import Model

type DraftLengths = dict[tuple[int, int], int]  # by DP rank and slot, how many draft tokens a step verifies


class DraftProposer:
    """Runs the model's drafter before a step. The draft tokens stay on the device, where the step finds them."""

    def __init__(self, model: Model, limits: Limits, *, programs: Mapping[ProgramKey, Program], transport: Transport):
        assert model.drafter is not None
        self._limits = limits
        self._programs = programs
        self._transport = transport
        self._tokens_per_pass = model.drafter.tokens_per_pass
        self.full_passes = full_draft_passes(model, limits)
        self.buckets = draft_buckets(limits, model.setup.on_gpu)

    def propose(self, spans: Sequence[Span], sampling: Int32[np.ndarray, "ranks slots words"]) -> jax.Array | None:
        """Queues passes of the drafter until each request has as many draft tokens as its spans verify.

        Args:
            spans: Those of the coming step.
            sampling: The packed sampling options of every slot.

        Returns:
            Every slot's draft tokens, on their way to the host, if a grammar needs them. Otherwise None.
        """
        lengths = _draft_lengths(spans)
        longest = max(lengths.values(), default=0)
        passes = self.full_passes if longest == self._limits.draft_tokens else 1
        for drafted in range(0, longest, passes * self._tokens_per_pass):
            slots_by_rank: list[list[int]] = [[] for _ in range(self._limits.dp_size)]
            for (rank, slot), length in lengths.items():
                if length > drafted:
                    slots_by_rank[rank].append(slot)
            bucket = self.buckets[bisect.bisect_left(self.buckets, max(map(len, slots_by_rank)))]
            key = ("draft", bucket, passes)
            packed, inputs = self._programs[key].new_input()
            inputs.drafted[...] = drafted
            for rank, slots in enumerate(slots_by_rank):
                inputs.slots[rank, : len(slots)] = slots
                inputs.sampling[rank, : len(slots)] = sampling[rank, slots]
            self._transport.run(key, packed)

        if not (lengths and any(span.allowed_after_drafts for span in spans)):
            return None
        draft_tokens = self._transport.run("read_drafts")
        draft_tokens.copy_to_host_async()
        return draft_tokens

    def grammar_masks(self, spans: Sequence[Span], draft_tokens: jax.Array) -> Iterator[tuple[int, np.ndarray]]:
        """Waits for the draft tokens, and yields the index and the bitmask of each draft span that a grammar limits."""
        lengths = _draft_lengths(spans)
        tokens = np.asarray(draft_tokens).reshape(self._limits.dp_size, -1, draft_tokens.shape[1])
        for index, span in enumerate(spans):
            if span.allowed_after_drafts is not None:
                length = lengths[span.dp_rank, span.slot]
                masks = span.allowed_after_drafts(tokens[span.dp_rank, span.slot, :length].tolist())
                # The request's draft spans follow this one, in order of depth.
                yield from enumerate(masks, start=index + 1)


def _draft_lengths(spans: Sequence[Span]) -> DraftLengths:
    return {(span.dp_rank, span.slot): span.draft_depth for span in spans if span.draft_depth}
