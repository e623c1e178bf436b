"""The table of an engine's programs: for each, the function to trace and the shapes that it is compiled for."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Int32

from dsv4jax.cache.cache import Capacity
from dsv4jax.cache.transfer import Lanes
from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS, cdiv
from dsv4jax.engine.buckets import Bucket, plain_buckets, token_buckets
from dsv4jax.engine.contract import BLOCKS_PER_LAUNCH, Limits, window_reach
from dsv4jax.engine.device import blocks, inputs, speculation, step
from dsv4jax.engine.device.outputs import KEY_WRITES, Outputs
from dsv4jax.engine.device.packing import Layout
from dsv4jax.engine.device.sampler import MASK_BITS
from dsv4jax.engine.device.state import State
from dsv4jax.engine.request import MAX_TOP_LOGPROBS
from dsv4jax.model.context import ModelContext
from dsv4jax.model.context_parallel import SliceExchange
from dsv4jax.model.model import Model

type ProgramKey = str | tuple[str, *tuple[int, ...]]  # a name, with the program's sizes if it has any: ("step", 16)

# How many units of 128 positions one launch copies between ranks. Either comes to about 30 MB on Flash.
_PAGE_LANES = 64
_WINDOW_BLOCK_LANES = 8


class Buffer(NamedTuple):
    """A device array that holds one of the `Intermediates`."""

    name: str
    shape: tuple[int, ...]  # over all DP ranks
    dtype: DTypeLike


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """One compiled program.

    Attributes:
        function: Takes the state and then the input, if there is one. The model, if it needs that, and the
            intermediates that it reads are passed by keyword.
        padding: The input on which the program changes nothing, and so also the input's shape. Its first axis has an
            entry for each DP rank. It is None for a program with no input.
        layout: Unpacks the input before `function` gets it.
        replicated: Whether every rank gets the whole input instead.
        optional_input: Whether a launch may leave out the input. A copy of `padding` then stays on the devices.
        needs_model: Whether the weights are arguments. Each argument costs the host about a microsecond a launch.
        tokens: How many tokens each rank runs through the model's layers, if any.
        reads: The intermediates that an earlier program of the step has written.
        writes: The intermediates that this program returns.
    """

    function: Callable[..., Outputs[Any]]
    padding: Int32[np.ndarray, "..."] | None = None
    layout: Layout[Any] | None = None
    replicated: bool = False
    optional_input: bool = False
    needs_model: bool = False
    tokens: int = 0
    reads: tuple[Buffer, ...] = ()
    writes: tuple[Buffer, ...] = ()

    def new_input(self) -> tuple[Int32[np.ndarray, "..."], Any]:
        """Returns a packed input that holds only padding, and the named views through which to fill it."""
        assert self.padding is not None and self.layout is not None
        packed = self.padding.copy()
        return packed, self.layout.unpack(packed)

    def as_argument(self, packed: Int32[np.ndarray, "..."]) -> Int32[np.ndarray, "..."]:
        """Returns an input with the ranks' parts joined end to end, which is how the compiled program takes it."""
        return packed if self.replicated else packed.reshape(-1, *packed.shape[2:])


def program_name(key: ProgramKey) -> str:
    """Returns the name that logs, profiles and the compile cache use for a program, such as `step_16`."""
    return "_".join(map(str, key)) if isinstance(key, tuple) else key


def step_key(bucket: Bucket) -> ProgramKey:
    """Returns the key of the step program for a bucket."""
    name = "context_parallel_step" if bucket.context_parallel else "step"
    return (f"skipping_{name}" if bucket.skipping else name, bucket.tokens)


def draft_buckets(limits: Limits, on_gpu: bool) -> list[int]:
    """Returns the numbers of requests that a pass of the drafter is padded to."""
    buckets = token_buckets(min(limits.slots, limits.rows // 2), on_gpu, limits.token_buckets)
    # A pass is bound by reading the LM head, so leaving out every other size costs little.
    return sorted(buckets[::-2])


def full_draft_passes(model: Model, limits: Limits) -> int:
    """Returns how many passes of the drafter make a draft of full length."""
    assert model.drafter is not None
    return cdiv(limits.draft_tokens, model.drafter.tokens_per_pass)


def num_sample_rows(limits: Limits, tokens: int) -> int:
    """Returns how many sample rows a step of this many tokens has on each rank."""
    return min(tokens, limits.rows)


def num_top_logprobs(limits: Limits) -> int:
    """Returns how many alternatives `resample` and `score` report for each token."""
    return min(MAX_TOP_LOGPROBS, limits.vocab_size)


def empty_state(setup: ModelContext, limits: Limits) -> State:
    """Returns the state with which one rank starts."""
    capacity = Capacity(
        slots=limits.slots + limits.guest_slots,
        pages=limits.pages,
        window_blocks=limits.window_blocks,
        max_context=limits.max_context,
    )
    return State.zeros(setup, capacity, limits.chunk_size, drafting=limits.draft_tokens > 0)


def build_programs(model: Model, limits: Limits, record_experts: bool = False) -> dict[ProgramKey, Program]:
    """Returns every program that an engine can launch.

    Each comes after the step whose intermediates it reads, so they can be run in this order on their padding. The
    largest come first, since they take the longest to compile.
    """
    programs: dict[ProgramKey, Program] = {}
    for tokens in reversed(limits.context_parallel_buckets):
        programs |= step_programs(model.setup, limits, tokens, record_experts=record_experts, context_parallel=True)
    for tokens in reversed(plain_buckets(limits, model.setup.on_gpu)):
        programs |= step_programs(model.setup, limits, tokens, record_experts=record_experts)
    if limits.draft_tokens:
        programs |= _draft_programs(model, limits)
    if limits.context_parallel_buckets:
        programs |= copy_programs(model.setup, limits)
    if limits.moves_cache:
        programs |= move_programs(model.setup, limits)

    programs["score"] = Program(
        functools.partial(step.score, top_logprobs=num_top_logprobs(limits)),
        padding=inputs.SCORE_INPUTS.padding(limits.dp_size),
        layout=inputs.SCORE_INPUTS,
        needs_model=True,
    )
    tables = inputs.slot_tables_layout(
        pages=cdiv(limits.max_context, PAGE_TOKENS), window_blocks=cdiv(limits.max_context, WINDOW_BLOCK_TOKENS)
    )
    programs["set_tables"] = Program(step.set_tables, padding=tables.padding(), layout=tables, replicated=True)
    penalties = inputs.slot_penalties_layout(limits.vocab_size)
    programs["set_penalties"] = Program(
        step.set_penalties, padding=penalties.padding(), layout=penalties, replicated=True
    )
    return programs


def step_programs(
    setup: ModelContext, limits: Limits, tokens: int, *, record_experts: bool = False, context_parallel: bool = False
) -> dict[ProgramKey, Program]:
    """Returns the step for a bucket of this many tokens, and the programs that can follow it."""
    ranks = limits.dp_size
    rows = num_sample_rows(limits, tokens)
    drafting = limits.draft_tokens > 0
    exchange = None
    if context_parallel:
        blocks_before_a_slice = cdiv(window_reach(limits.window), WINDOW_BLOCK_TOKENS)
        exchange = SliceExchange(
            window_blocks=inputs.lanes_fields(limits.max_slices * blocks_before_a_slice),
            entries=inputs.lanes_fields(setup.topology.dp_size * (tokens // WINDOW_BLOCK_TOKENS)),
        )
    adapted_ranks = ranks if limits.adapter_places else 0
    layout = inputs.step_layout(tokens, rows, drafting=drafting, exchange=exchange, adapted_ranks=adapted_ranks)
    allow_all = np.broadcast_to(np.int32(-1), (ranks, rows, cdiv(limits.vocab_size, MASK_BITS)))

    sampled = Buffer("sampled", (ranks * rows,), np.int32)
    sample_rows = Buffer("sample_rows", (ranks * rows, inputs.SAMPLE_ROWS.size), np.int32)
    logits = Buffer("logits", (ranks * rows, limits.vocab_size), np.float32)
    for_commit: tuple[Buffer, ...] = ()
    if drafting:
        key_writes = Buffer("key_writes", (ranks * tokens, KEY_WRITES.size), np.int32)
        features = Buffer("features", (ranks * tokens, *setup.config.feature_shape), setup.dtype)
        for_commit = (sampled, key_writes, features)

    programs: dict[ProgramKey, Program] = {}
    programs[step_key(Bucket(tokens, context_parallel))] = Program(
        functools.partial(step.step, record_experts=record_experts, record_selections=limits.record_selections),
        padding=layout.padding(ranks),
        layout=layout,
        needs_model=True,
        tokens=tokens,
        writes=(logits, sample_rows, *for_commit),
    )
    if limits.upper_reach and tokens == limits.chunk_size:  # A prompt that is long enough to skip fills its steps.
        layout = inputs.step_layout(tokens, rows, drafting=drafting, exchange=exchange, skipping=True)
        programs[step_key(Bucket(tokens, context_parallel, skipping=True))] = dataclasses.replace(
            programs[step_key(Bucket(tokens, context_parallel))], padding=layout.padding(ranks), layout=layout
        )
    programs["resample", rows] = Program(
        functools.partial(step.resample, top_logprobs=num_top_logprobs(limits)),
        padding=allow_all,
        optional_input=True,
        reads=(logits, sample_rows),
        writes=(sampled,) if drafting else (),
    )
    if drafting:
        programs["commit", tokens] = Program(speculation.commit, needs_model=True, reads=(sample_rows, *for_commit))
    return programs


def copy_programs(setup: ModelContext, limits: Limits) -> dict[ProgramKey, Program]:
    """Returns the programs that copy the KV cache between ranks, outside a step."""

    def program(function: Callable[..., Outputs[None]], lanes: int) -> Program:
        layout = Layout(Lanes, **inputs.lanes_fields(lanes)._asdict())
        return Program(
            functools.partial(function, config=setup.config), padding=layout.padding(limits.dp_size), layout=layout
        )

    return {
        "copy_pages": program(step.copy_pages, _PAGE_LANES),
        "copy_window_blocks": program(step.copy_window_blocks, _WINDOW_BLOCK_LANES),
    }


def move_programs(setup: ModelContext, limits: Limits) -> dict[ProgramKey, Program]:
    """Returns the programs that move blocks of the KV cache to the host and back."""
    state = jax.eval_shape(functools.partial(empty_state, setup, limits))
    programs: dict[ProgramKey, Program] = {}
    for pool, per_launch in BLOCKS_PER_LAUNCH.items():
        words = blocks.block_words(state, setup.config, pool)
        programs[f"read_{pool}"] = Program(
            functools.partial(blocks.read_blocks, config=setup.config, pool=pool),
            padding=np.full((limits.dp_size, per_launch), -1, np.int32),
        )
        programs[f"write_{pool}"] = Program(
            functools.partial(blocks.write_blocks, config=setup.config, pool=pool),
            padding=np.broadcast_to(np.int32(-1), (limits.dp_size, per_launch, 1 + words)),
            optional_input=True,
        )
    return programs


def _draft_programs(model: Model, limits: Limits) -> dict[ProgramKey, Program]:
    assert model.drafter is not None
    programs: dict[ProgramKey, Program] = {}
    for rows in draft_buckets(limits, model.setup.on_gpu):
        # A launch costs the host about as long as a pass takes, so a draft of full length gets a program of its own.
        for passes in sorted({1, full_draft_passes(model, limits)}):
            programs["draft", rows, passes] = Program(
                functools.partial(speculation.draft, passes=passes),
                padding=inputs.DRAFT_INPUTS.padding(limits.dp_size, rows),
                layout=inputs.DRAFT_INPUTS,
                needs_model=True,
                tokens=rows * model.drafter.tokens_per_pass,
            )
    programs["read_drafts"] = Program(speculation.read_drafts)
    return programs
