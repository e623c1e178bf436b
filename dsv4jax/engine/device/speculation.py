"""The device's side of speculative decoding: `draft` runs before the step, and `commit` after it.

A sample depends only on the logits, the request's seed and the position. A draft token is therefore accepted if it
equals the model's own sample, and the output is the one that plain decoding gives. The drafter samples with the same
Gumbel noise, so that the two agree often at any temperature.
"""

import dataclasses

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from dsv4jax.cache.batch import Batch, window_writes
from dsv4jax.config.units import MAX_DRAFT_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.engine.device import sampler
from dsv4jax.engine.device.inputs import (
    FROM_HOST,
    NO_SLOT,
    SAMPLE_ROWS,
    SAMPLING,
    DraftInputs,
    Lookahead,
    SampleRows,
    StepInputs,
)
from dsv4jax.engine.device.outputs import KEY_WRITES, KeyWrites, Outputs
from dsv4jax.engine.device.state import PER_GENERATED, DraftState, PenaltyState, State
from dsv4jax.model.drafter import Start
from dsv4jax.model.model import Model


def draft(state: State, inputs: DraftInputs, *, model: Model, passes: int) -> Outputs[None]:
    """Runs this many passes of the drafter, and appends what they propose to each slot's draft tokens."""
    drafter = model.drafter
    assert drafter is not None
    slots = inputs.slots
    sampling = SAMPLING.unpack(inputs.sampling)
    chex.assert_rank(slots, 1)

    def sample(logits: Array, positions: Array) -> Array:
        return sampler.sample(logits, sampling, positions)

    def run_pass(index: Array, drafts: DraftState) -> DraftState:
        drafted = inputs.drafted + index * drafter.tokens_per_pass
        start = Start(
            slots=slots,
            positions=jnp.where(slots == NO_SLOT, -1, drafts.positions[slots]),
            scratch=drafts.window.data.shape[1] - MAX_DRAFT_TOKENS * (slots + 1),
            tokens=jnp.where(drafted == 0, state.last_sampled[slots], drafts.tokens[slots, drafted - 1]),
            features=drafts.features[slots],
            made=drafted,
        )
        proposal, cache = drafter.propose(model, start, dataclasses.replace(state.cache, window=drafts.window), sample)
        chex.assert_shape(proposal.tokens, (len(slots), drafter.tokens_per_pass))
        rows = state.write_index(slots)
        columns = drafted[:, None] + jnp.arange(drafter.tokens_per_pass)
        return drafts._replace(
            window=cache.window,
            features=drafts.features.at[rows].set(proposal.features, mode="drop"),
            tokens=drafts.tokens.at[rows[:, None], columns].set(proposal.tokens, mode="drop"),
        )

    return Outputs(state._replace(drafts=lax.fori_loop(0, passes, run_pass, state.drafts)), None)


def read_drafts(state: State) -> Outputs[Int32[Array, "slots MAX_DRAFT_TOKENS"]]:
    """Copies out the draft tokens, for the host to run them through a grammar."""
    assert state.drafts is not None
    return Outputs(state, state.drafts.tokens)


def insert_draft_tokens(state: State, inputs: StepInputs) -> StepInputs:
    """Fills in what the host cannot know until it has read the previous step: draft tokens, and true positions."""
    drafts = state.drafts
    lookahead = inputs.lookahead
    assert drafts is not None and lookahead is not None
    batch = inputs.batch
    depth = inputs.draft_depth

    positions = jnp.where(depth == FROM_HOST, batch.positions, drafts.positions[batch.slots] + 1 + depth)
    # The true position lies less than a window block after the host's lower bound, and pages end where blocks do.
    in_next_block = positions // WINDOW_BLOCK_TOKENS > batch.positions // WINDOW_BLOCK_TOKENS
    batch = batch._replace(
        tokens=jnp.where(depth > 0, drafts.tokens[batch.slots, depth - 1], batch.tokens),
        positions=positions,
        pages=jnp.where(in_next_block, lookahead.pages, batch.pages),
        window_blocks=jnp.where(in_next_block, lookahead.window_blocks, batch.window_blocks),
    )

    rows = SAMPLE_ROWS.unpack(inputs.sample_rows)
    rows = rows._replace(
        positions=positions[rows.token_indices] + 1,
        draft_depths=jnp.where(rows.slots == NO_SLOT, 0, jnp.maximum(depth[rows.token_indices], 0)),
        tokens=batch.tokens[rows.token_indices],
    )
    return inputs._replace(batch=batch, sample_rows=SAMPLE_ROWS.pack(rows))


def key_writes(batch: Batch, lookahead: Lookahead) -> Int32[Array, "tokens words"]:
    """Packs what `commit` needs to write the drafter's keys for a batch."""
    return KEY_WRITES.pack(KeyWrites(lookahead.next_tokens, batch.positions, window_writes(batch)))


def count_draft_tokens(penalties: PenaltyState, rows: SampleRows) -> PenaltyState:
    """Adds to each row's counts the draft tokens that lead up to it, its own included, as if they were accepted."""
    row = jnp.arange(len(rows.slots))[:, None]
    back = jnp.arange(MAX_DRAFT_TOKENS)
    leads_here = back < rows.draft_depths[:, None]
    return penalties._replace(counts=penalties.counts.at[row, rows.tokens[row - back]].add(PER_GENERATED * leads_here))


def commit(
    state: State,
    *,
    model: Model,
    sampled: Int32[Array, "rows"],
    sample_rows: Int32[Array, "rows words"],
    key_writes: Int32[Array, "tokens words"],
    features: Float[Array, "tokens n hidden"],
) -> Outputs[Bool[Array, "rows"]]:
    """Keeps each request's rows up to its first rejected draft token, and returns which rows were kept.

    It also writes the drafter's keys for every token of the step. Nothing needs undoing after a rejection: the next
    step overwrites whatever a rejected token left in either KV cache before anything reads it.
    """
    drafts = state.drafts
    assert model.drafter is not None and drafts is not None
    rows = SAMPLE_ROWS.unpack(sample_rows)
    writes = KEY_WRITES.unpack(key_writes)
    chex.assert_equal_shape([sampled, rows.slots])
    chex.assert_shape(features, (len(key_writes), *model.config.feature_shape))

    # A request's rows are adjacent and in order of depth, so a draft token is checked against the row before its own.
    is_draft = rows.draft_depths > 0
    rejections = jnp.cumsum(is_draft & (rows.tokens != jnp.roll(sampled, 1)))
    first_rows = jnp.arange(len(sampled)) - rows.draft_depths
    kept = (rows.slots != NO_SLOT) & (rejections == rejections[first_rows])
    is_last_kept = kept & ~jnp.roll(kept & is_draft, -1)
    last_slots = jnp.where(is_last_kept, rows.slots, NO_SLOT)

    sampling_tokens = jnp.where(rows.slots == NO_SLOT, len(key_writes), rows.token_indices)
    next_tokens = writes.next_tokens.at[sampling_tokens].set(sampled, mode="drop")
    window = model.drafter.observe(
        model, features, next_tokens, positions=writes.positions, rows=writes.window_rows, window=drafts.window
    )
    last = state.write_index(last_slots)
    drafts = drafts._replace(
        window=window,
        positions=drafts.positions.at[last].set(writes.positions[rows.token_indices], mode="drop"),
        features=drafts.features.at[last].set(features[rows.token_indices], mode="drop"),
    )
    state = state.with_generated(jnp.where(kept, rows.slots, NO_SLOT), sampled).with_last_sampled(last_slots, sampled)
    return Outputs(state._replace(drafts=drafts), kept)
