"""What the engine runs on each device. `runner` compiles these over the mesh."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32, UInt32

from dsv4jax.cache.batch import Batch
from dsv4jax.cache.cache import Cache, Capacity, latent_pool
from dsv4jax.config.units import MAX_DRAFT_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.engine.device import sampler
from dsv4jax.engine.device.sampler import PenaltyState, SamplingTensors
from dsv4jax.engine.request import MAX_TOP_LOGPROBS
from dsv4jax.model.model import Model, StepResult
from dsv4jax.model.parts import ModelContext, StepOptions
from dsv4jax.parallel.mesh import BY_CACHE_ROW, BY_REQUEST, EXPERT
from pallas_kernels.pools import LatentPool

LAST_SAMPLED = -1
SCORE_TOKENS = 128  # prompt positions whose logits exist at once
TOKEN_WORDS = len(Batch._fields)
ROW_WORDS = 3 + len(
    SamplingTensors._fields
)  # a row that samples: its token's index, its slot or -1, its position, settings


class Drafts(NamedTuple):
    window: LatentPool  # the drafter's
    positions: Int32[Array, "slots"]  # of the last token that the model has processed, rejected guesses aside
    features: Float[Array, "slots n hidden"]
    tokens: Int32[Array, "slots guesses"]


class State(NamedTuple):
    cache: Cache
    last_sampled: Int32[Array, "slots"]
    history: PenaltyState
    hidden: Float[Array, "tokens hidden"]  # of the last step, for prompt logprobs
    counts: UInt32[Array, "layers experts+devices"]  # of this device's tokens: their choices, and where those went
    drafts: Drafts | None

    @classmethod
    def zeros(cls, setup: ModelContext, capacity: Capacity, chunk_size: int, drafting: bool = False) -> Self:
        config, per_token = setup.config, (capacity.slots, setup.config.vocab_size)
        drafts, slots, quantized = None, capacity.slots, setup.quantize_cache
        if drafting:
            rows = capacity.window_blocks * WINDOW_BLOCK_TOKENS + slots * MAX_DRAFT_TOKENS
            drafts = Drafts(
                latent_pool(config, config.draft_layers.num_hidden_layers, rows, setup.dtype, quantized, quantized),
                jnp.zeros(slots, jnp.int32),
                jnp.zeros((slots, *config.feature_shape), setup.dtype),
                jnp.zeros((slots, MAX_DRAFT_TOKENS), jnp.int32),
            )
        return cls(
            Cache.zeros(config, capacity, setup.dtype, quantized=quantized, packed=quantized),
            jnp.zeros(slots, jnp.int32),
            PenaltyState(jnp.zeros(per_token, jnp.int32), jnp.zeros(per_token, jnp.float32)),
            jnp.zeros((chunk_size + -chunk_size % SCORE_TOKENS, config.hidden_size), setup.dtype),
            jnp.zeros((config.num_hidden_layers, config.n_routed_experts + setup.topology.devices), jnp.uint32),
            drafts,
        )

    def specs(self) -> Any:
        specs = jax.tree.map(lambda _: BY_REQUEST, self)
        drafts = specs.drafts and specs.drafts._replace(window=jax.tree.map(lambda _: BY_CACHE_ROW, self.cache.window))
        return specs._replace(cache=self.cache.specs(), drafts=drafts)

    def row(self, slots: Int32[Array, "*n"]) -> Int32[Array, "*n"]:
        """Sends -1 out of range, where a write is dropped."""
        return jnp.where(slots < 0, len(self.last_sampled), slots)


def unpack(words: Int32[Array, "words"], tokens: int) -> tuple[Batch, Int32[Array, "rows fields"]]:
    """A `Batch` and the rows that sample come in one array, so that a step costs one transfer."""
    batch, rows = jnp.split(words, [TOKEN_WORDS * tokens])
    return Batch(*batch.reshape(TOKEN_WORDS, tokens)), rows.reshape(-1, ROW_WORDS)


def forward(
    model: Model, state: State, batch: Batch, rows: Int32[Array, "rows fields"], keep_features: bool = False
) -> tuple[State, StepResult, Float32[Array, "rows vocabulary"], Int32[Array, "rows"], Int32[Array, "rows fields"]]:
    """Runs a batch, and draws at each row's temperature. The results end with the logits, the draws and `rows`."""
    tokens = jnp.where(batch.tokens == LAST_SAMPLED, state.last_sampled[batch.slots], batch.tokens)
    # The input moves every step, and a kernel whose input moves is recorded into the CUDA graph again.
    batch, rows = lax.optimization_barrier((batch._replace(tokens=tokens), rows))
    result = model.step(batch, state.cache, StepOptions(keep_features=keep_features))
    logits = model.logits(result.hidden[rows[:, 0]])
    with jax.named_scope("sampling"):
        drawn = sampler.draw(logits, SamplingTensors.decode(rows[:, 3:]), rows[:, 2])
        hidden = lax.dynamic_update_slice(state.hidden, result.hidden, (0, 0))
        state = state._replace(cache=result.cache, hidden=hidden, counts=state.counts + _count(model, result.experts))
    return state, result, logits, drawn, rows


def _count(model: Model, experts: Int32[Array, "layers tokens k"]) -> UInt32[Array, "layers experts+devices"]:
    layers, topology = jnp.arange(len(experts))[:, None, None], model.setup.topology
    chosen = jnp.zeros((len(experts), model.config.n_routed_experts), jnp.uint32).at[layers, experts].add(experts >= 0)
    devices = model.ffn.to_physical(experts, layers) // topology.expert_slots
    return jnp.concatenate([chosen, (devices[..., None] == jnp.arange(topology.devices)).sum((1, 2), jnp.uint32)], 1)


def step(
    model: Model, state: State, words: Int32[Array, "words"], *, tokens: int, return_experts: bool = False
) -> tuple[State, *tuple[Array, ...]]:
    """Returns the report, a copy of the counts, the inputs of `resample`, and if asked the experts chosen."""
    state, result, logits, drawn, rows = forward(model, state, *unpack(words, tokens))
    state = state._replace(last_sampled=state.last_sampled.at[state.row(rows[:, 1])].set(drawn, mode="drop"))
    outputs = state, sampler.report(logits, drawn, 0), state.counts, logits, rows
    return (*outputs, result.experts) if return_experts else outputs


def redraw(
    logits: Float32[Array, "rows vocabulary"],
    rows: Int32[Array, "rows fields"],
    history: PenaltyState,
    allowed: Int32[Array, "rows words"],
) -> Int32[Array, "rows"]:
    """A draw that honours every option."""
    settings = SamplingTensors.decode(rows[:, 3:])
    shaped = sampler.adjust(logits, settings, history)
    shaped = jnp.where(sampler.unpack_mask(allowed, logits.shape[1]), shaped, -jnp.inf)
    return sampler.draw(sampler.truncate(shaped, settings), settings, rows[:, 2])


def resample(
    state: State,
    logits: Float32[Array, "rows vocabulary"],
    rows: Int32[Array, "rows fields"],
    allowed: Int32[Array, "rows words"],
) -> tuple[State, Int32[Array, "rows n"]]:
    """Replaces a step's draws. Steps in which no request needs that skip it."""
    slots = state.row(rows[:, 1])
    drawn = redraw(logits, rows, jax.tree.map(lambda table: table[slots], state.history), allowed)
    state = state._replace(
        last_sampled=state.last_sampled.at[slots].set(drawn, mode="drop"),
        history=state.history._replace(counts=state.history.counts.at[slots, drawn].add(2, mode="drop")),
    )
    return state, sampler.report(logits, drawn, MAX_TOP_LOGPROBS)


def score(
    model: Model, state: State, start: Int32[Array, "1"], targets: Int32[Array, "tokens"]
) -> tuple[State, Int32[Array, "tokens n"]]:
    """Reports on `targets` as successors of the last step's tokens from `start`."""
    logits = model.logits(lax.dynamic_slice_in_dim(state.hidden, start[0], SCORE_TOKENS))
    return state, sampler.report(logits, targets, MAX_TOP_LOGPROBS)


def set_tables(state: State, where: Int32[Array, "2"], pages: Array, window_blocks: Array) -> tuple[State]:
    """Points the slot at `where` (device, slot) to a cached prefix."""
    cache, slot = state.cache, _own_slot(state, where)
    page_table, window_table = cache.page_table.at[slot], cache.window_table.at[slot]
    tables = page_table.set(pages, mode="drop"), window_table.set(window_blocks, mode="drop")
    return (state._replace(cache=Cache(*tables, cache.window, cache.compressed)),)


def set_history(state: State, where: Int32[Array, "2"], history: PenaltyState) -> tuple[State]:
    slot = _own_slot(state, where)
    return (state._replace(history=jax.tree.map(lambda t, x: t.at[slot].set(x, mode="drop"), state.history, history)),)


def _own_slot(state: State, where: Array) -> Array:
    return state.row(jnp.where(where[0] == lax.axis_index(EXPERT), where[1], -1))
