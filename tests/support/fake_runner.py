"""A runner with no JAX, which checks that each step reads back exactly what the request's own past wrote."""

import copy
import dataclasses
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS, cdiv
from dsv4jax.engine.contract import (
    BLOCKS_PER_LAUNCH,
    Admission,
    Copy,
    Experts,
    Limits,
    Scores,
    Span,
    StepOutput,
    min_window_blocks,
    pages_for,
    window_reach,
)
from dsv4jax.engine.request import MAX_TOP_LOGPROBS, SamplingParams

EOS = 1
_RING_ROWS = 16


def make_limits(devices=1, slots=4, chunk_size=256, max_context=2048, window=128, vocab_size=512, **pools) -> Limits:
    """Unless given, the pools are large enough that nothing is preempted."""
    pools.setdefault("pages", slots * pages_for(max_context) + slots)
    pools.setdefault("window_blocks", min_window_blocks(slots, chunk_size, window) + 4 * slots)
    return Limits(
        devices, slots, chunk_size=chunk_size, max_context=max_context, window=window, vocab_size=vocab_size, **pools
    )


def _mix(state: int, value: int) -> int:
    return hash((state, value, 0x9E3779B9)) & (2**62 - 1)


def _draw(state: int, params: SamplingParams, seed: int, vocab_size: int) -> int:
    return (_mix(state, seed if params.temperature else 0) >> 8) % vocab_size


def _logprob(state: int, token: int) -> float:
    return -(_mix(state, token) % 1024) / 128


def reference(prompt: Sequence[int], params: SamplingParams, vocab_size: int) -> tuple[list[int], list[float]]:
    """The output, stops aside, and the logprobs of all tokens but the first, worked out with no cache."""
    tokens, logprobs, state = list(prompt), [], 0
    for position in range(len(prompt) + params.max_tokens - 1):
        state = _mix(state, tokens[position])
        if position + 1 == len(tokens):
            token = _draw(state, params, params.seed or 0, vocab_size)
            stops = [EOS, *params.stop_token_ids]
            if len(tokens) - len(prompt) < params.min_tokens and token in stops:
                choices = np.setdiff1d(np.arange(vocab_size), stops)
                token = int(choices[token % len(choices)])
            tokens.append(token)
        logprobs.append(_logprob(state, tokens[position + 1]))
    return tokens[len(prompt) :], logprobs


@dataclasses.dataclass
class _Slot:
    admission: Admission
    tokens: list[int]
    script: Sequence[int] | None
    states: list[int] = dataclasses.field(default_factory=lambda: [0])  # states[p] is a hash of the first p tokens
    position: int | None = None  # where the next span must start
    cursor: int = 0  # of the span last resolved


@dataclasses.dataclass
class _Pending:
    runner: "FakeRunner"
    output: StepOutput

    def wait(self) -> StepOutput:
        self.runner.gate.wait()
        time.sleep(self.runner.delay_s)
        if self.runner.error is not None:
            raise self.runner.error
        self.runner.unread -= 1
        return self.output


class FakeCacheIO:
    """Moves the rows of a `FakeRunner`'s memories. As on a device, a read sees them as they are when it is launched."""

    def __init__(self, memories: dict[str, list[np.ndarray]]):
        self._memories = memories
        self.words = {pool: 2 * len(arrays) * arrays[0].shape[-1] for pool, arrays in memories.items()}
        self.format = {
            "version": 1,
            "page_words": self.words["pages"],
            "window_block_words": self.words["window_blocks"],
            "slot_words": self.words["slots"],
        }
        self.gate = threading.Event()  # clear it to stall the bus
        self.gate.set()

    def read(self, pool, moves):
        assert max(np.bincount([move.dp_rank for move in moves])) <= BLOCKS_PER_LAUNCH[pool]
        return [[memory[move.dp_rank, move.block].copy() for memory in self._memories[pool]] for move in moves]

    def fetch(self, blocks):
        self.gate.wait()
        return [np.concatenate(block).view(np.uint32) if isinstance(block, list) else block for block in blocks]

    def stage(self, pool, moves):
        assert len(moves) <= BLOCKS_PER_LAUNCH[pool] and len({move.dp_rank for move in moves}) == 1
        return [(move.dp_rank, move.block, move.host.words.view(np.int64)) for move in moves]

    def write(self, pool, staged):
        memories = self._memories[pool]
        for rank, block, rows in staged:
            for memory, row in zip(memories, np.split(rows, len(memories)), strict=True):
                memory[rank, block] = row


class FakeRunner:
    """Each position stores a hash of all tokens so far in its page and its window block, and the next token is drawn
    from the hash read back. A wrong, stale, shared or missing page, block or slot fails an assertion.

    With `script`, a request instead gets the ids that the callback returns for its prompt, then end of sequence.
    A token that a mask forbids is replaced by an allowed one. Set `delay_s` to slow steps down, clear `gate` to stall
    them, and set `error` to make them raise.

    The drafter spoils one token in four, and knows only the first mask. With `record_experts`, each token "chooses"
    the expert of its own id.

    A slice of a split prompt reads its own rank's memory, so it fails unless the transfers have brought all that it
    needs, and have entered it in the slot's tables. The drafter's keys are a third memory, which no layer copies.
    Each slot has a fourth for its last few positions, as the compressors have.
    """

    def __init__(
        self,
        limits: Limits | None = None,
        *,
        script: Callable[[list[int]], Sequence[int]] | None = None,
        eos_token_id: int = EOS,
        delay_s: float = 0.0,
        record_experts: bool = False,
    ):
        self.limits = limits = limits or make_limits()
        self.script = script
        self.eos_token_id = eos_token_id
        self.delay_s = delay_s
        self.record_experts = record_experts
        self.compiling = False
        self.error: Exception | None = None
        self.gate = threading.Event()
        self.gate.set()
        self.admissions: list[Admission] = []
        self.steps: list[list[Span]] = []
        self.unread = 0
        self.overlapped = 0  # steps launched while another was unread
        self._slots: dict[tuple[int, int], _Slot] = {}
        self._pages = np.full((limits.dp_size, limits.pages, PAGE_TOKENS), -1)
        self._blocks = np.full((limits.dp_size, limits.window_blocks, WINDOW_BLOCK_TOKENS), -1)
        self._drafter_blocks = self._blocks.copy()
        self._rings = np.full((limits.dp_size, limits.slots + limits.guest_slots, _RING_ROWS), -1)
        memories = {
            "pages": [self._pages],
            "window_blocks": [self._blocks, self._drafter_blocks],
            "slots": [self._rings],
        }
        self.cache_io = FakeCacheIO(memories) if limits.moves_cache else None
        self._tables: dict[tuple[str, int, int, int], int] = {}  # the devices' copies: by pool, rank, slot and index

    def launch(self, admissions: Sequence[Admission], spans: Sequence[Span]) -> _Pending:
        self._check_shape(spans)
        for admission in admissions:
            script = None if self.script is None else self.script(list(admission.prompt))
            self._slots[admission.dp_rank, admission.slot] = _Slot(
                admission, [*admission.prompt, *admission.output], script
            )
            for pool in ("pages", "window_blocks"):
                for index, item in enumerate(getattr(admission, pool)):
                    self._tables[pool, admission.dp_rank, admission.slot, index] = item
        groups = []  # each request's span, its slot and its draft spans
        for span in spans:
            home = span.owner or span
            slot = self._slots[home.dp_rank, home.slot]
            if span.draft_depth:
                _, own_slot, draft_spans = groups[-1]
                draft_spans.append(span)
                assert own_slot is slot and span.draft_depth == len(draft_spans)
            else:
                groups.append((self._resolve(span), slot, []))
        self.admissions += admissions
        self.steps.append([copy.copy(span) for span, _, _ in groups])
        self.overlapped += self.unread > 0
        self.unread += 1

        # A rank runs its spans at once: none may rely on another's writes, or overwrite what another reads.
        transfers = [span.transfers for span in spans if span.transfers]
        self._copy([part for each in transfers for part in each.pages_before], "pages", self._pages)
        for span, slot, _ in groups:
            is_first = slot.position is None
            self._take(span, slot)
            if not (span.owner or span.transfers):
                self._check_memory(span, slot, span.start)
                if is_first and span.start % WINDOW_BLOCK_TOKENS:
                    before = self._rings[span.dp_rank, span.slot, (span.start - 1) % _RING_ROWS]
                    assert before == slot.states[span.start], "the slot lacks its compressor state"
                if is_first:
                    self._check_drafter(span, slot, span.start)
        for span, slot, _ in groups:
            self._write(span, slot)
        self._copy([part for each in transfers for part in each.pages_during], "pages", self._pages)
        self._copy([part for each in transfers for part in each.window_during], "window_blocks", self._blocks)
        sampled, targets, kept, experts = [], {}, [], []
        for span, slot, draft_spans in groups:
            self._check_memory(span, slot, span.start + span.length)
            if len(span.targets):
                pairs = zip(slot.states[span.start + 1 :], span.targets, strict=False)
                targets[len(sampled)] = self._scores(list(pairs))
            drafts = self._draft(span, slot, len(draft_spans))
            masks = self._draft_masks(span, draft_spans, drafts)
            sampled.append((slot.states[slot.position], self._sample(slot, span.allowed) if span.sample else 0))
            kept.append(True)
            experts.append(self._experts(slot))
            for draft_span, draft, mask in zip(draft_spans, drafts, masks, strict=True):
                draft_span = self._resolve(draft_span, kept[-1])
                kept.append(kept[-1] and draft == slot.tokens[-1])
                sampled.append(self._accept(draft_span, slot, mask) if kept[-1] else self._reject(draft_span))
                experts.append(self._experts(slot))
        after = [part for each in transfers for part in each.window_after]
        self._copy(after, "window_blocks", self._blocks, self._drafter_blocks)
        for span, slot, _ in groups:
            if span.transfers:
                self._check_drafter(span, slot, slot.position)
        output = StepOutput(self._scores(sampled), targets, experts if self.record_experts else (), kept)
        return _Pending(self, output)

    def _copy(self, copies: Sequence[Copy], pool: str, *memories: np.ndarray) -> None:
        """Reads every source before it writes any target, as one collective does."""
        writes = {}
        size = memories[0].shape[-1]
        for each in copies:
            assert each.start < each.end and each.start % WINDOW_BLOCK_TOKENS == each.end % WINDOW_BLOCK_TOKENS == 0
            ranks = [holder.dp_rank for holder in (each.source, *each.targets)]
            assert len(set(ranks)) == len(ranks) > 1
            for position in range(each.start, each.end, WINDOW_BLOCK_TOKENS):
                index, row = divmod(position, size)
                source = getattr(each.source, pool)[index]
                rows = [m[each.source.dp_rank, source, row : row + WINDOW_BLOCK_TOKENS].copy() for m in memories]
                for target in each.targets:
                    item = getattr(target, pool)[index]
                    assert min(source, item) >= 0 and (target.dp_rank, item, row) not in writes
                    writes[target.dp_rank, item, row] = rows
                    self._tables[pool, target.dp_rank, target.slot, index] = item
        for (rank, item, row), rows in writes.items():
            for memory, values in zip(memories, rows, strict=True):
                memory[rank, item, row : row + WINDOW_BLOCK_TOKENS] = values

    def _resolve(self, span: Span, reached: bool = True) -> Span:
        """Moves a span to where its request really stands."""
        if span.draft_depth is None:
            return span
        slot = self._slots[span.dp_rank, span.slot]
        slot.cursor = slot.position if reached else slot.cursor + 1
        assert span.start <= slot.cursor <= span.start + span.drafts_in_flight
        return dataclasses.replace(span, start=slot.cursor, draft_depth=0)

    def _draft(self, span: Span, slot: _Slot, count: int) -> list[int]:
        drafts = []
        state = slot.states[slot.position]
        for depth in range(count):
            token = self._choose(slot, state, len(slot.tokens) + depth, None if depth else span.allowed)
            if _mix(state, 0) % 4 == 0:
                token = (token + 1) % self.limits.vocab_size
            drafts.append(token)
            state = _mix(state, token)
        return drafts

    @staticmethod
    def _draft_masks(span: Span, draft_spans: list[Span], drafts: list[int]) -> Sequence[np.ndarray | None]:
        if span.allowed_after_drafts is None:
            return [draft_span.allowed for draft_span in draft_spans]
        assert drafts and span.draft_depth == 0 and not span.drafts_in_flight
        masks = span.allowed_after_drafts(drafts)
        assert all(mask.any() for mask in masks)
        return masks

    def _accept(self, span: Span, slot: _Slot, mask: np.ndarray | None) -> tuple[int, int]:
        self._take(span, slot)
        self._write(span, slot)
        self._check_memory(span, slot, slot.position)
        return slot.states[slot.position], self._sample(slot, mask)

    def _reject(self, span: Span) -> tuple[int, int]:
        for memory, table in ((self._pages, span.pages), (self._blocks, span.window_blocks)):
            item, row = divmod(span.start, memory.shape[-1])
            memory[span.dp_rank, table[item], row] = -1
        return 0, 0

    def _check_shape(self, spans: Sequence[Span]) -> None:
        assert spans and self.unread <= 1
        distinct = {(span.dp_rank, span.slot, span.draft_depth or 0) for span in spans}
        assert len(distinct) == len(spans), "two spans share a slot"
        for span in spans:
            assert 0 <= span.dp_rank < self.limits.dp_size
            if span.owner is None:
                assert 0 <= span.slot < self.limits.slots
            else:
                assert 0 <= span.slot - self.limits.slots < self.limits.guest_slots and not span.sample
                assert span.length % WINDOW_BLOCK_TOKENS == 0
            assert not (span.owner or span.transfers) or span.start % WINDOW_BLOCK_TOKENS == 0
            assert span.start < span.start + span.length <= self.limits.max_context
        for rank in range(self.limits.dp_size):
            assert sum(span.length for span in spans if span.dp_rank == rank) <= self.limits.chunk_size
            assert sum(span.dp_rank == rank and not span.owner for span in spans) <= self.limits.rows
        assert sum(bool(span.owner or span.transfers) for span in spans) <= self.limits.max_slices

    def _take(self, span: Span, slot: _Slot) -> None:
        resumes = span.start % PAGE_TOKENS == 0 or span.start == len(slot.admission.prompt) - 1
        assert span.start == slot.position or (slot.position is None and resumes)
        slot.position = end = span.start + span.length
        tokens = list(span.tokens) or slot.tokens[-1:]
        assert tokens == slot.tokens[span.start : end], "the span does not continue the slot's request"
        assert span.draft_depth is None or end > len(slot.admission.prompt) + len(slot.admission.output)
        assert not span.sample or end == len(slot.tokens)
        assert end == len(slot.tokens) or span.following == slot.tokens[end]
        for token in slot.tokens[len(slot.states) - 1 : end]:
            slot.states.append(_mix(slot.states[-1], token))

    def _write(self, span: Span, slot: _Slot) -> None:
        end = span.start + span.length
        for position in range(max(span.start, end - _RING_ROWS), end):
            self._rings[span.dp_rank, span.slot, position % _RING_ROWS] = slot.states[position + 1]
        for pool, memory in (
            ("pages", self._pages),
            ("window_blocks", self._blocks),
            ("window_blocks", self._drafter_blocks),
        ):
            size = memory.shape[-1]
            for index in range(span.start // size, cdiv(end, size)):
                item = self._tables[pool, span.dp_rank, span.slot, index] = getattr(span, pool)[index]
                start = max(span.start, index * size)
                states = slot.states[start + 1 : min(end, (index + 1) * size) + 1]
                memory[span.dp_rank, item, start % size : start % size + len(states)] = states

    def _check_memory(self, span: Span, slot: _Slot, end: int) -> None:
        reach = max(span.start - window_reach(self.limits.window), 0)
        self._check_rows(span, slot, "pages", self._pages, 0, end)
        self._check_rows(span, slot, "window_blocks", self._blocks, reach, end)

    def _check_drafter(self, span: Span, slot: _Slot, end: int) -> None:
        reach = max(end - window_reach(self.limits.window), 0)
        self._check_rows(span, slot, "window_blocks", self._drafter_blocks, reach, end)

    def _check_rows(self, span: Span, slot: _Slot, pool: str, memory: np.ndarray, start: int, end: int) -> None:
        """A hash covers all before it, so a first and a last row vouch for the least that is ever copied at once."""
        size = memory.shape[-1]
        for first in range(start - start % WINDOW_BLOCK_TOKENS, end, WINDOW_BLOCK_TOKENS):
            item = getattr(span, pool)[first // size]
            assert item >= 0 and self._tables[pool, span.dp_rank, span.slot, first // size] == item, "a stale table"
            for position in (first, min(first + WINDOW_BLOCK_TOKENS, end) - 1):
                assert memory[span.dp_rank, item, position % size] == slot.states[position + 1], (
                    f"{item} of the {pool} does not hold position {position} of slot {span.slot} on rank {span.dp_rank}"
                )

    def _sample(self, slot: _Slot, mask: np.ndarray | None) -> int:
        params = slot.admission.params
        too_short = len(slot.tokens) - len(slot.admission.prompt) < params.min_tokens
        assert (mask is not None) == (too_short or params.grammar is not None), "a mask is missing or left over"
        slot.tokens.append(self._choose(slot, slot.states[slot.position], len(slot.tokens), mask))
        return slot.tokens[-1]

    def _choose(self, slot: _Slot, state: int, position: int, mask: np.ndarray | None) -> int:
        admission = slot.admission
        token = drawn = _draw(state, admission.params, admission.seed, self.limits.vocab_size)
        if slot.script is not None:
            done = position - len(admission.prompt)
            token = slot.script[done] if done < len(slot.script) else self.eos_token_id
        if mask is not None:
            assert mask.shape == (cdiv(self.limits.vocab_size, 32),)
            allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
            if not allowed[token]:
                choices = np.flatnonzero(allowed)
                token = int(choices[drawn % len(choices)])
        return token

    def _experts(self, slot: _Slot) -> Experts | None:
        if not self.record_experts:
            return None
        ids = np.reshape(slot.tokens[: slot.position], (-1, 1, 1))
        return Experts(0, ids, -ids if self.limits.record_selections else None)

    def _scores(self, rows: list[tuple[int, int]]) -> Scores:
        """The token itself is made the likeliest, and the ids after it the next likeliest."""
        tokens = np.array([token for _, token in rows], np.int32)
        logprobs = np.array([_logprob(state, token) for state, token in rows], np.float32)
        ranks = np.arange(MAX_TOP_LOGPROBS, dtype=np.int32)
        top_tokens = (tokens[:, None] + ranks) % self.limits.vocab_size
        return Scores(tokens, logprobs, top_tokens, logprobs[:, None] - ranks.astype(np.float32))
