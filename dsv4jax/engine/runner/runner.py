"""Turns the scheduler's plans into device programs, and their outputs into scores."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.sharding import PartitionSpec

from dsv4jax.cache.batch import Batch
from dsv4jax.cache.cache import Capacity
from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.engine.contract import Admission, Experts, Limits, Scores, Span, StepOutput
from dsv4jax.engine.device import sampler
from dsv4jax.engine.device import step as programs
from dsv4jax.engine.device.sampler import PenaltyState, SamplingTensors
from dsv4jax.engine.device.step import LAST_SAMPLED, ROW_WORDS, SCORE_TOKENS, TOKEN_WORDS, State
from dsv4jax.engine.runner.executor import Executor, Program
from dsv4jax.engine.runner.expert_counters import ExpertCounters
from dsv4jax.engine.runner.expert_log import ExpertLog
from dsv4jax.engine.runner.multihost import MultiHostExecutor
from dsv4jax.model.model import Model


def token_buckets(chunk_size: int, on_gpu: bool) -> list[int]:
    """The step sizes that get compiled. On a CPU a compilation costs far more than padding does."""
    smallest, growth = (1, 2) if on_gpu else (8, 8)
    return [size for power in range(chunk_size.bit_length()) if (size := smallest * growth**power) < chunk_size] + [
        chunk_size
    ]


def shape(*sizes: int, dtype: type = np.int32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(sizes, dtype)


def _scores(report: np.ndarray) -> Scores:
    ids, bits = np.split(report, 2, axis=1)
    logprobs = bits.view(np.float32)
    return Scores(ids[:, 0], logprobs[:, 0], ids[:, 1:], logprobs[:, 1:])


@dataclasses.dataclass(frozen=True)
class Pending:
    report: jax.Array
    rows: np.ndarray  # of the report, for each span
    target_reports: list[jax.Array]  # [devices * SCORE_TOKENS, ...] for each tile of the step's tokens
    targets: dict[int, tuple[int, slice]]  # a span's device, and its place in the tiles
    count: Callable[[], None]
    read_experts: Callable[[], list[Experts]] = list
    kept: jax.Array | None = None

    def wait(self) -> StepOutput:
        targets = {}
        if self.targets:
            tiles = [np.asarray(tile).reshape(-1, SCORE_TOKENS, tile.shape[1]) for tile in self.target_reports]
            joined = np.concatenate(tiles, 1)
            targets = {index: _scores(joined[place]) for index, place in self.targets.items()}
        sampled = _scores(np.asarray(self.report)[self.rows])
        self.count()
        kept = () if self.kept is None else np.asarray(self.kept)[self.rows].tolist()
        return StepOutput(sampled, targets, self.read_experts(), kept)


class DeviceRunner:
    """The `Runner` for a real model."""

    def __init__(self, model: Model, limits: Limits, record_experts: bool = False, graph_collectives: bool = True):
        self.limits, mesh = limits, model.setup.mesh
        self._expert_log = ExpertLog(model.config, limits) if record_experts else None
        self._step = "recording_step" if record_experts else "step"  # stored programs are found by name
        self.buckets = token_buckets(limits.chunk_size, model.setup.on_gpu)
        capacity = Capacity(limits.slots, limits.pages, limits.window_blocks, limits.max_context)
        self._programs = self._describe_programs()
        zeros = functools.partial(State.zeros, model.setup, capacity, limits.chunk_size, limits.draft_tokens > 0)
        self.executor = (MultiHostExecutor if mesh.is_multi_process else Executor)(
            model, zeros, self._programs, graph_collectives
        )
        self.expert_counters = ExpertCounters(self.executor.state.counts.shape, limits.dp_size)
        self._settings = np.zeros((limits.dp_size, limits.slots, len(SamplingTensors._fields)), np.int32)
        self._plain = np.ones((limits.dp_size, limits.slots), bool)
        self._allow_all = {
            rows: self.executor.constant(self._full_masks(rows)) for rows in map(self._rows, self.buckets)
        }

    def warm_up(self, progress: bool, cache_dir: Path | None) -> None:
        """Compiles every program, and runs each step once on padding, which loads its kernels and builds its graph."""
        self.executor.compile_all(self._programs, progress, cache_dir)
        if not self.executor.follows:
            self._warm_up_steps()
        if (mesh := self.executor.model.setup.mesh).size > 1 and not mesh.is_multi_process:
            self.executor.model.ffn.compile_place()

    def bucket(self, tokens: int) -> int:
        return self.buckets[bisect.bisect_left(self.buckets, tokens)]

    def launch(self, admissions: Sequence[Admission], spans: Sequence[Span]) -> Pending:
        for admission in admissions:
            self._admit(admission)
        loads = [0] * self.limits.dp_size
        for span in spans:
            loads[span.dp_rank] += span.length
        return self._run_step(admissions, spans, self.bucket(max(loads)), redraw=False)

    def encode(self, spans: Sequence[Span], bucket: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
        """The step's input; each span's row and first token; and whether plain draws serve them all."""
        devices, row_count = self.limits.dp_size, self._rows(bucket)
        batch = np.zeros((devices, bucket, TOKEN_WORDS), np.int32)
        batch[..., 1] = -1
        used, sampled, facts, singles = [0] * devices, [0] * devices, [], []
        for span in spans:
            device, start, count = span.dp_rank, span.start, span.length
            first = used[device]
            if count == 1:  # decoding, where a NumPy call per request would dominate the host's time
                page, block = span.pages[start // PAGE_TOKENS], span.window_blocks[start // WINDOW_BLOCK_TOKENS]
                token = span.tokens[0] if span.draft_depth is None else LAST_SAMPLED - span.draft_depth
                singles.append((device, first, token, start, span.slot, page, block))
            else:
                batch[device, first : first + count] = _token_words(span)
            facts.append((device, sampled[device], span.slot, first, count, start, span.sample))
            used[device] += count
            sampled[device] += 1
        single = np.array(singles, np.int32).reshape(-1, 2 + TOKEN_WORDS)
        batch[single[:, 0], single[:, 1]] = single[:, 2:]

        on, row, slot, firsts, counts, starts, samples = np.array(facts, np.int32).reshape(-1, 7).T
        rows = np.zeros((devices, row_count, ROW_WORDS), np.int32)
        rows[..., 1] = -1
        rows[on, row, :3] = np.stack([firsts + counts - 1, np.where(samples, slot, -1), starts + counts], 1)
        rows[on, row, 3:] = self._settings[on, slot]
        words = np.concatenate([batch.swapaxes(1, 2).reshape(devices, -1), rows.reshape(devices, -1)], 1)
        return words.ravel(), on * row_count + row, firsts, bool((self._plain[on, slot] | (samples == 0)).all())

    def _warm_up_steps(self) -> None:
        for bucket in self.buckets:
            self._run_step([], [], bucket, redraw=True).wait()

    def _run_step(self, admissions: Sequence[Admission], spans: Sequence[Span], bucket: int, redraw: bool) -> Pending:
        words, rows, starts, plain = self.encode(spans, bucket)
        report, counts, logits, row_words, *chosen = self.executor((self._step, bucket), words)
        if redraw or not plain:
            (report,) = self.executor(
                ("resample", self._rows(bucket)), logits, row_words, self._masks(spans, rows, bucket)
            )
        pending = self._pending(report, counts, rows, spans, starts)
        if not self._expert_log:
            return pending
        columns = np.split(words.reshape(self.limits.dp_size, -1)[:, : TOKEN_WORDS * bucket], TOKEN_WORDS, axis=1)
        read_experts = self._expert_log.expect(admissions, spans, Batch(*columns), *chosen)  # type: ignore[arg-type]
        return dataclasses.replace(pending, read_experts=read_experts)

    def _pending(
        self, report: jax.Array, counts: jax.Array, rows: np.ndarray, spans: Sequence[Span], starts: np.ndarray
    ) -> Pending:
        report.copy_to_host_async()
        return Pending(
            report, rows, *self._score_targets(spans, starts), functools.partial(self.expert_counters.note, counts)
        )

    def _rows(self, bucket: int) -> int:
        return min(bucket, self.limits.rows)

    def _table_rows(self) -> tuple[np.ndarray, np.ndarray]:
        pages, blocks = (-(-self.limits.max_context // unit) for unit in (PAGE_TOKENS, WINDOW_BLOCK_TOKENS))
        return np.zeros(pages, np.int32), np.zeros(blocks, np.int32)

    def _full_masks(self, rows: int) -> np.ndarray:
        return np.full((self.limits.dp_size * rows, -(-self.limits.vocab_size // 32)), -1, np.int32)

    def _step_programs(self, bucket: int) -> dict[Hashable, Program]:
        devices, rows, records = self.limits.dp_size, self._rows(bucket), self._expert_log is not None
        words = shape(devices * (bucket * TOKEN_WORDS + rows * ROW_WORDS))
        step = functools.partial(programs.step, tokens=bucket, return_experts=records)
        inputs = shape(devices * rows, self.limits.vocab_size, dtype=np.float32), shape(devices * rows, ROW_WORDS)
        read, reused = (0, 1, 4)[: 2 + records], dict(enumerate(inputs, 2))
        return {
            (self._step, bucket): Program(
                step, (words,), outputs=4 + records, needs_model=True, read=read, reused=reused
            ),
            ("resample", rows): Program(programs.resample, (*inputs, self._full_masks(rows))),
        }

    def _describe_programs(self) -> dict[Hashable, Program]:
        devices, vocabulary, everywhere = self.limits.dp_size, self.limits.vocab_size, PartitionSpec()
        table: dict[Hashable, Program] = {}
        for bucket in reversed(self.buckets):
            table |= self._step_programs(bucket)
        history = PenaltyState(shape(vocabulary), shape(vocabulary, dtype=np.float32))  # type: ignore[arg-type]
        table["score"] = Program(programs.score, (shape(devices), shape(devices * SCORE_TOKENS)), needs_model=True)
        table["set_tables"] = Program(programs.set_tables, (shape(2), *self._table_rows()), everywhere, outputs=0)
        table["set_history"] = Program(programs.set_history, (shape(2), history), everywhere, outputs=0)
        return table

    def _admit(self, admission: Admission) -> None:
        params, vocabulary = admission.params, self.limits.vocab_size
        place = (admission.dp_rank, admission.slot)
        self._settings[place] = SamplingTensors.encode(params, admission.seed, vocabulary)
        self._plain[place] = sampler.is_plain(params)
        where, (pages, blocks) = np.array(place, np.int32), self._table_rows()
        pages[: len(admission.pages)] = admission.pages
        blocks[: len(admission.window_blocks)] = admission.window_blocks
        self.executor("set_tables", where, pages, blocks)
        if sampler.adjusts(params):
            counts, bias = np.zeros(vocabulary, np.int32), np.zeros(vocabulary, np.float32)
            counts[np.asarray(admission.prompt)] = 1
            np.add.at(counts, np.asarray(admission.output, np.int32), 2)
            bias[list(params.logit_bias)] = list(params.logit_bias.values())
            self.executor("set_history", where, PenaltyState(counts, bias))  # type: ignore[arg-type]

    def _masks(self, spans: Sequence[Span], rows: np.ndarray, bucket: int) -> np.ndarray | jax.Array:
        constrained = [(row, span.allowed) for row, span in zip(rows, spans, strict=True) if span.allowed is not None]
        if not constrained:
            return self._allow_all[self._rows(bucket)]
        masks = self._full_masks(self._rows(bucket))
        for row, allowed in constrained:
            masks[row] = allowed
        return masks

    def _score_targets(
        self, spans: Sequence[Span], starts: np.ndarray
    ) -> tuple[list[jax.Array], dict[int, tuple[int, slice]]]:
        places = {
            index: (span.dp_rank, slice(starts[index], starts[index] + len(span.targets)))
            for index, span in enumerate(spans)
            if len(span.targets)
        }
        if not places:
            return [], {}
        end, devices = max(tokens.stop for _, tokens in places.values()), self.limits.dp_size
        targets = np.zeros((devices, end + SCORE_TOKENS), np.int32)
        for index, place in places.items():
            targets[place] = spans[index].targets
        reports = []
        for start in range(0, end, SCORE_TOKENS):
            tile = targets[:, start : start + SCORE_TOKENS].ravel()
            reports += self.executor("score", np.full(devices, start, np.int32), tile)
        return reports, places


def _token_words(span: Span) -> np.ndarray:
    positions = np.arange(span.start, span.start + span.length)

    def look_up(table: Sequence[int], unit: int) -> np.ndarray:
        first = span.start // unit
        return np.array(table[first : positions[-1] // unit + 1])[positions // unit - first]

    pages, blocks = look_up(span.pages, PAGE_TOKENS), look_up(span.window_blocks, WINDOW_BLOCK_TOKENS)
    return np.stack([span.tokens, positions, np.full_like(positions, span.slot), pages, blocks], 1)
