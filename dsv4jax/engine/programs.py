"""What the engine runs on each device. `runner` compiles these over the mesh."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from dsv4jax.cache.batch import Batch
from dsv4jax.cache.cache import Cache, Capacity
from dsv4jax.engine import sampling
from dsv4jax.engine.plan import LAST_SAMPLED
from dsv4jax.engine.request import MAX_TOP_LOGPROBS
from dsv4jax.engine.sampling import History, Settings
from dsv4jax.model.model import Model
from dsv4jax.model.parts import Setup
from dsv4jax.parallel.mesh import BY_REQUEST, EXPERT

SCORE_TOKENS = 128  # prompt positions whose logits exist at once
TOKEN_WORDS = len(Batch._fields)
ROW_WORDS = 3 + len(Settings._fields)  # a row that samples: its token's index, its slot or -1, its position, settings


class State(NamedTuple):
    cache: Cache
    last_sampled: Int32[Array, "slots"]
    history: History
    hidden: Float[Array, "tokens hidden"]  # of the last step, for prompt logprobs
    expert_load: Int32[Array, "layers experts"]  # how often this device's tokens chose each expert; wraps around

    @classmethod
    def zeros(cls, setup: Setup, capacity: Capacity, chunk_size: int) -> Self:
        config, per_token = setup.config, (capacity.slots, setup.config.vocab_size)
        return cls(
            Cache.zeros(config, capacity, setup.dtype, quantized=setup.quantize_cache, packed=setup.quantize_cache),
            jnp.zeros(capacity.slots, jnp.int32),
            History(jnp.zeros(per_token, jnp.int32), jnp.zeros(per_token, jnp.float32)),
            jnp.zeros((chunk_size + -chunk_size % SCORE_TOKENS, config.hidden_size), setup.dtype),
            jnp.zeros((config.num_hidden_layers, config.n_routed_experts), jnp.int32),
        )

    def specs(self) -> Any:
        return jax.tree.map(lambda _: BY_REQUEST, self)._replace(cache=self.cache.specs())

    def row(self, slots: Int32[Array, "*n"]) -> Int32[Array, "*n"]:
        """Sends -1 out of range, where a write is dropped."""
        return jnp.where(slots < 0, len(self.last_sampled), slots)


def step(
    model: Model, state: State, words: Int32[Array, "words"], *, tokens: int, return_experts: bool = False
) -> tuple[State, *tuple[Array, ...]]:
    """Runs a batch, and draws at each row's temperature. Returns the report, the inputs of `resample`, and if asked
    the experts chosen.

    `words` is a `Batch` and then the rows that sample, in one array so that a step costs one transfer.
    """
    batch = Batch(*words[: TOKEN_WORDS * tokens].reshape(TOKEN_WORDS, tokens))
    rows = words[TOKEN_WORDS * tokens :].reshape(-1, ROW_WORDS)
    batch = batch._replace(
        tokens=jnp.where(batch.tokens == LAST_SAMPLED, state.last_sampled[batch.slots], batch.tokens)
    )
    # `words` moves every step, and a kernel whose input moves is recorded into the CUDA graph again.
    batch, rows = lax.optimization_barrier((batch, rows))
    hidden, experts, cache, *_ = model.step(batch, state.cache)
    logits = model.logits(hidden[rows[:, 0]])
    with jax.named_scope("sampling"):
        drawn = sampling.draw(logits, Settings.decode(rows[:, 3:]), rows[:, 2])
        state = state._replace(
            cache=cache,
            last_sampled=state.last_sampled.at[state.row(rows[:, 1])].set(drawn, mode="drop"),
            hidden=lax.dynamic_update_slice(state.hidden, hidden, (0, 0)),
            expert_load=state.expert_load.at[jnp.arange(len(experts))[:, None, None], experts].add(experts >= 0),
        )
        outputs = state, sampling.report(logits, drawn, 0), logits, rows
        return (*outputs, experts) if return_experts else outputs


def resample(
    state: State,
    logits: Float32[Array, "rows vocabulary"],
    rows: Int32[Array, "rows fields"],
    allowed: Int32[Array, "rows words"],
) -> tuple[State, Int32[Array, "rows n"]]:
    """Replaces a step's draws with ones that honour every option. Steps that need none of them skip it."""
    slots, settings = state.row(rows[:, 1]), Settings.decode(rows[:, 3:])
    shaped = sampling.adjust(logits, settings, jax.tree.map(lambda table: table[slots], state.history))
    shaped = jnp.where(sampling.unpack_mask(allowed, logits.shape[1]), shaped, -jnp.inf)
    drawn = sampling.draw(sampling.truncate(shaped, settings), settings, rows[:, 2])
    state = state._replace(
        last_sampled=state.last_sampled.at[slots].set(drawn, mode="drop"),
        history=state.history._replace(counts=state.history.counts.at[slots, drawn].add(2, mode="drop")),
    )
    return state, sampling.report(logits, drawn, MAX_TOP_LOGPROBS)


def score(
    model: Model, state: State, start: Int32[Array, "1"], targets: Int32[Array, "tokens"]
) -> tuple[State, Int32[Array, "tokens n"]]:
    """Reports on `targets` as successors of the last step's tokens from `start`."""
    logits = model.logits(lax.dynamic_slice_in_dim(state.hidden, start[0], SCORE_TOKENS))
    return state, sampling.report(logits, targets, MAX_TOP_LOGPROBS)


def set_tables(state: State, where: Int32[Array, "2"], pages: Array, window_blocks: Array) -> tuple[State]:
    """Points the slot at `where` (device, slot) to a cached prefix."""
    cache, slot = state.cache, _own_slot(state, where)
    page_table, window_table = cache.page_table.at[slot], cache.window_table.at[slot]
    tables = page_table.set(pages, mode="drop"), window_table.set(window_blocks, mode="drop")
    return (state._replace(cache=Cache(*tables, cache.window, cache.compressed)),)


def set_history(state: State, where: Int32[Array, "2"], history: History) -> tuple[State]:
    slot = _own_slot(state, where)
    return (state._replace(history=jax.tree.map(lambda t, x: t.at[slot].set(x, mode="drop"), state.history, history)),)


def _own_slot(state: State, where: Array) -> Array:
    return state.row(jnp.where(where[0] == lax.axis_index(EXPERT), where[1], -1))
