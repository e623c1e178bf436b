"""The arrays that a DP rank keeps from one program to the next."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32, UInt32

from dsv4jax.cache.cache import Cache, Capacity, latent_pool
from dsv4jax.config.units import MAX_DRAFT_TOKENS, WINDOW_BLOCK_TOKENS, cdiv
from dsv4jax.engine.device.inputs import SCORE_TOKENS
from dsv4jax.model.context import ModelContext
from dsv4jax.parallel.mesh import BY_CACHE_ROW, BY_REQUEST
from pallas_kernels.pools import LatentPool

# `PenaltyState.counts` adds these up, so that one table serves the penalties with and without the prompt.
IN_PROMPT = 1
PER_GENERATED = 2


class PenaltyState(NamedTuple):
    """What the penalties and the logit bias need, for each slot or for each sample row."""

    counts: Int32[Array, "rows vocabulary"]  # PER_GENERATED for each time generated, plus IN_PROMPT if in the prompt
    bias: Float32[Array, "rows vocabulary"]


class DraftState(NamedTuple):
    """The drafter's KV cache, and the point from which each slot drafts next."""

    window: LatentPool  # the model's window blocks, and then MAX_DRAFT_TOKENS scratch rows for each slot
    positions: Int32[Array, "slots"]  # of the last token that the model has processed, rejected draft tokens aside
    features: Float[Array, "slots n hidden"]
    tokens: Int32[Array, "slots MAX_DRAFT_TOKENS"]

    @classmethod
    def zeros(cls, setup: ModelContext, capacity: Capacity) -> Self:
        config = setup.config
        window = latent_pool(
            config,
            layers=config.draft_layers.num_hidden_layers,
            rows=capacity.window_blocks * WINDOW_BLOCK_TOKENS + capacity.slots * MAX_DRAFT_TOKENS,
            dtype=setup.dtype,
            quantized=setup.quantize_cache,
            packed=setup.quantize_cache,
        )
        return cls(
            window=window,
            positions=jnp.zeros(capacity.slots, jnp.int32),
            features=jnp.zeros((capacity.slots, *config.feature_shape), setup.dtype),
            tokens=jnp.zeros((capacity.slots, MAX_DRAFT_TOKENS), jnp.int32),
        )


class State(NamedTuple):
    """Every program takes the state as a donated argument, and returns it updated in place."""

    cache: Cache
    last_sampled: Int32[Array, "slots"]
    penalties: PenaltyState
    hidden: Float[Array, "tokens hidden"]  # the last step's final hidden states, for prompt logprobs
    # Running totals over this rank's tokens: how often each expert was chosen, then the rows sent to each device.
    expert_counts: UInt32[Array, "layers experts+devices"]
    drafts: DraftState | None

    @classmethod
    def zeros(cls, setup: ModelContext, capacity: Capacity, chunk_size: int, drafting: bool = False) -> Self:
        """Returns the empty state of one rank.

        Args:
            setup: The model's context.
            capacity: The size of the KV cache.
            chunk_size: The most tokens in a step.
            drafting: Whether to make room for the drafter.
        """
        config = setup.config
        quantized = setup.quantize_cache
        penalty_shape = (capacity.slots, config.vocab_size)
        counts_shape = (config.num_hidden_layers, config.n_routed_experts + setup.topology.devices)
        return cls(
            cache=Cache.zeros(config, capacity, setup.dtype, quantized=quantized, packed=quantized),
            last_sampled=jnp.zeros(capacity.slots, jnp.int32),
            penalties=PenaltyState(jnp.zeros(penalty_shape, jnp.int32), jnp.zeros(penalty_shape, jnp.float32)),
            hidden=jnp.zeros((cdiv(chunk_size, SCORE_TOKENS) * SCORE_TOKENS, config.hidden_size), setup.dtype),
            expert_counts=jnp.zeros(counts_shape, jnp.uint32),
            drafts=DraftState.zeros(setup, capacity) if drafting else None,
        )

    def specs(self) -> Any:
        """Returns a tree of `PartitionSpec`s, which says how the ranks' states join into global arrays."""
        specs = jax.tree.map(lambda _: BY_REQUEST, self)._replace(cache=self.cache.specs())
        if self.drafts is None:
            return specs
        window = jax.tree.map(lambda _: BY_CACHE_ROW, self.drafts.window)
        return specs._replace(drafts=specs.drafts._replace(window=window))

    def write_index(self, slots: Int32[Array, "*n"]) -> Int32[Array, "*n"]:
        """Returns `slots` with NO_SLOT moved out of range, where a scatter with `mode="drop"` writes nothing."""
        return jnp.where(slots < 0, len(self.last_sampled), slots)

    def with_last_sampled(self, slots: Int32[Array, "rows"], tokens: Int32[Array, "rows"]) -> Self:
        """Returns the state in which each of `slots` continues from its token."""
        return self._replace(last_sampled=self.last_sampled.at[self.write_index(slots)].set(tokens, mode="drop"))

    def with_generated(self, slots: Int32[Array, "rows"], tokens: Int32[Array, "rows"]) -> Self:
        """Returns the state in which the penalties of each of `slots` count its token."""
        counts = self.penalties.counts.at[self.write_index(slots), tokens].add(PER_GENERATED, mode="drop")
        return self._replace(penalties=self.penalties._replace(counts=counts))
