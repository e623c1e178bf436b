"""What an engine that drafts runs on each device, in this order: `draft`, `verify`, perhaps `reverify`, and `commit`.

A draw depends only on the logits, the request's seed and the position. So a guess is accepted if it equals the model's
own draw, and the output is the one that plain decoding gives. The drafter draws with the same noise, to agree often.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from dsv4jax.cache.batch import Batch, window_writes
from dsv4jax.config.units import MAX_DRAFT_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.engine.device import sampler
from dsv4jax.engine.device import step as programs
from dsv4jax.engine.device.sampler import SamplingTensors
from dsv4jax.engine.device.step import LAST_SAMPLED, ROW_WORDS, Drafts, State
from dsv4jax.engine.request import MAX_TOP_LOGPROBS
from dsv4jax.model.drafter import Start
from dsv4jax.model.model import Model

EXTRA_WORDS = 3  # for each token: its successor, and its page and window block should it prove to lie further on
DRAFT_WORDS = 2 + len(
    SamplingTensors._fields
)  # for each request that drafts: its slot or -1, its guesses so far, settings


def draft(model: Model, state: State, words: Int32[Array, "rows fields"], *, passes: int = 1) -> tuple[State]:
    """Adds the guesses of this many passes of the drafter to each row's."""
    assert model.drafter is not None
    slots, settings, guesses = words[:, 0], SamplingTensors.decode(words[:, 2:]), model.drafter.guesses

    def add(done: Array, drafts: Drafts) -> Drafts:
        return _propose(model, state, drafts, slots, words[:, 1] + done * guesses, settings)

    return (state._replace(drafts=lax.fori_loop(0, passes, add, state.drafts)),)


def _propose(
    model: Model, state: State, drafts: Drafts, slots: Array, made: Array, settings: SamplingTensors
) -> Drafts:
    assert model.drafter is not None
    start = Start(
        slots,
        jnp.where(slots < 0, -1, drafts.positions[slots]),
        drafts.window.data.shape[1] - MAX_DRAFT_TOKENS * (slots + 1),
        jnp.where(made == 0, state.last_sampled[slots], drafts.tokens[slots, made - 1]),
        drafts.features[slots],
        made,
    )
    cache = dataclasses.replace(state.cache, window=drafts.window)
    proposal, cache = model.drafter.propose(model, start, cache, lambda logits, at: sampler.draw(logits, settings, at))
    rows, places = state.row(slots), made[:, None] + jnp.arange(model.drafter.guesses)
    return drafts._replace(
        window=cache.window,
        features=drafts.features.at[rows].set(proposal.features, mode="drop"),
        tokens=drafts.tokens.at[rows[:, None], places].set(proposal.tokens, mode="drop"),
    )


def verify(
    model: Model, state: State, words: Int32[Array, "words"], *, tokens: int
) -> tuple[State, *tuple[Array, ...]]:
    """As `programs.step`, but the device knows where each request stands, and the host only a lower bound.

    Also returns the other inputs of `commit`. Each row gains two words: its depth among the guesses, and its token.
    """
    assert state.drafts is not None
    batch, rows = programs.unpack(words[: -EXTRA_WORDS * tokens], tokens)
    following, later_pages, later_blocks = words[-EXTRA_WORDS * tokens :].reshape(EXTRA_WORDS, tokens)
    depth = LAST_SAMPLED - batch.tokens  # negative for a token that the host knows
    positions = jnp.where(depth >= 0, state.drafts.positions[batch.slots] + 1 + depth, batch.positions)
    later = positions // WINDOW_BLOCK_TOKENS > batch.positions // WINDOW_BLOCK_TOKENS
    batch = Batch(
        jnp.where(depth > 0, state.drafts.tokens[batch.slots, depth - 1], batch.tokens),
        positions,
        batch.slots,
        jnp.where(later, later_pages, batch.pages),
        jnp.where(later, later_blocks, batch.window_blocks),
    )
    index = rows[:, 0]
    rows = rows.at[:, 2].set(positions[index] + 1)
    state, result, logits, drawn, rows = programs.forward(model, state, batch, rows, keep_features=True)
    assert result.features is not None
    rows = jnp.column_stack([rows, jnp.where(rows[:, 1] < 0, 0, depth[index]), batch.tokens[index]])
    observed = jnp.stack([following, positions, window_writes(batch)], 1)
    return state, sampler.report(logits, drawn, 0), state.counts, drawn, rows, logits, observed, result.features


def reverify(
    state: State,
    logits: Float32[Array, "rows vocabulary"],
    rows: Int32[Array, "rows fields"],
    allowed: Int32[Array, "rows words"],
) -> tuple[State, Int32[Array, "rows n"], Int32[Array, "rows"]]:
    """As `programs.resample`. A row's penalties count the guesses that lead to it."""
    history = jax.tree.map(lambda table: table[state.row(rows[:, 1])], state.history)
    own, back = jnp.arange(len(rows))[:, None], jnp.arange(MAX_DRAFT_TOKENS)
    counts = history.counts.at[own, rows[own - back, ROW_WORDS + 1]].add(2 * (back < rows[:, ROW_WORDS, None]))
    drawn = programs.redraw(logits, rows[:, :ROW_WORDS], history._replace(counts=counts), allowed)
    return state, sampler.report(logits, drawn, MAX_TOP_LOGPROBS), drawn


def commit(
    model: Model,
    state: State,
    drawn: Int32[Array, "rows"],
    rows: Int32[Array, "rows fields"],
    observed: Int32[Array, "tokens 3"],
    features: Float[Array, "tokens n hidden"],
) -> tuple[State, Bool[Array, "rows"]]:
    """Keeps each request's rows up to its first wrong guess, and returns which. Shows the drafter every token.

    Nothing needs undoing: the next step overwrites whatever a wrong guess left in the cache before anything reads it.
    """
    assert model.drafter is not None and state.drafts is not None
    (index, slots), (depth, guess), drafts = rows[:, :2].T, rows[:, ROW_WORDS:].T, state.drafts
    following, positions, writes = observed.T
    misses = jnp.cumsum((depth > 0) & (guess != jnp.roll(drawn, 1)))
    kept = (slots >= 0) & (misses == misses[jnp.arange(len(rows)) - jnp.maximum(depth, 0)])
    last = state.row(jnp.where(kept & ~jnp.roll(kept & (depth > 0), -1), slots, -1))
    following = following.at[jnp.where(slots < 0, len(following), index)].set(drawn, mode="drop")
    drafts = drafts._replace(
        window=model.drafter.observe(model, features, following, positions, writes, drafts.window),
        positions=drafts.positions.at[last].set(positions[index], mode="drop"),
        features=drafts.features.at[last].set(features[index], mode="drop"),
    )
    counts = state.history.counts.at[state.row(jnp.where(kept, slots, -1)), drawn].add(2, mode="drop")
    last_sampled = state.last_sampled.at[last].set(drawn, mode="drop")
    return state._replace(last_sampled=last_sampled, history=state.history._replace(counts=counts), drafts=drafts), kept
