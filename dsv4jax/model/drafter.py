"""The checkpoints' own drafters, MTP and DSpark, which propose the next few tokens for speculative decoding.

A drafter's layers read only a sliding window, from a pool of their own. The pool has the rows of the model's window
blocks, so that a prefix hit brings them along. After those come `MAX_DRAFT_TOKENS` scratch rows for each request, which
hold the keys of its draft tokens.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Protocol

import chex
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32, Int32

from dsv4jax.cache.batch import window_reads
from dsv4jax.cache.cache import Cache
from dsv4jax.config import DRAFTER
from dsv4jax.config.units import MAX_DRAFT_TOKENS
from dsv4jax.model.attention import Attention
from dsv4jax.model.block import block
from dsv4jax.model.context import ModelContext, Weights
from dsv4jax.model.linear import Linear
from dsv4jax.model.metadata import AttentionMetadata
from dsv4jax.model.mhc import HyperConnection, head_connection, initial_residual
from dsv4jax.model.moe import MoE
from dsv4jax.model.rope import rotation_at
from dsv4jax.model.stack import layer_index
from pallas_kernels.mhc import Residual
from pallas_kernels.pools import LatentPool
from pallas_kernels.rotary import norm

# Takes the logits for some new tokens, and their positions. Returns their ids.
type Choose = Callable[[Float32[Array, "rows vocabulary"], Int32[Array, "rows"]], Int32[Array, "rows"]]


class TargetModel(Protocol):
    """What a drafter borrows from the model that it drafts for."""

    def embedding(self, tokens: Int32[Array, "tokens"]) -> Float[Array, "tokens hidden"]: ...

    def logits(self, hidden: Float[Array, "tokens hidden"]) -> Float32[Array, "tokens vocabulary"]: ...


class Start(NamedTuple):
    """Where each request stands before a pass of the drafter.

    Attributes:
        slots: The request's row of the window table.
        positions: The position of the last token that the model has processed, or -1 for padding.
        scratch: The first of the request's scratch rows in the drafter's pool.
        tokens: The latest token: the one that the model sampled, or else the last draft token.
        features: What the drafter reads: the model's features, or else those of the last proposal.
        made: How many draft tokens the request has so far.
    """

    slots: Int32[Array, "rows"]
    positions: Int32[Array, "rows"]
    scratch: Int32[Array, "rows"]
    tokens: Int32[Array, "rows"]
    features: Float[Array, "rows n hidden"]
    made: Int32[Array, "rows"]


class Proposal(NamedTuple):
    """The result of one pass of a drafter.

    Attributes:
        tokens: The draft tokens.
        logits: The logits that each was chosen from.
        confidence: DSpark's confidence in each, before any sigmoid. MTP has none.
        features: The `Start.features` of the next pass.
        experts: The routed experts that each layer chose for the first draft token.
    """

    tokens: Int32[Array, "rows drafts"]
    logits: Float32[Array, "rows drafts vocabulary"]
    confidence: Float32[Array, "rows drafts"] | None
    features: Float[Array, "rows n hidden"]
    experts: Int32[Array, "rows layers k"]


class Drafter(nnx.Module):
    """The layers of a drafter. Its `setup.config` is the model's `draft_layers`, which gives all its sizes."""

    tokens_per_pass: int  # How many draft tokens one call of `propose` makes for each request.

    def __init__(self, setup: ModelContext, weights: Weights):
        config = setup.config.draft_layers
        # A drafter's experts lie in order, with no spare slots, whatever the placement of the model's.
        topology = dataclasses.replace(setup.topology, expert_slots=config.n_routed_experts // setup.topology.devices)
        self.setup = dataclasses.replace(setup, config=config, topology=topology)
        self.hc_attn = HyperConnection(self.setup, weights, "hc_attn")
        self.attn = Attention(self.setup, weights)
        self.hc_ffn = HyperConnection(self.setup, weights, "hc_ffn")
        self.ffn = MoE(self.setup, weights)
        self.hc_head = head_connection(self.setup, weights)

    def observe(
        self,
        model: TargetModel,
        features: Float[Array, "tokens n hidden"],
        following: Int32[Array, "tokens"],
        positions: Int32[Array, "tokens"],
        rows: Int32[Array, "tokens"],
        window: LatentPool,
    ) -> LatentPool:
        """Writes the drafter's keys for tokens that the model has processed. That takes no attention and no expert.

        Args:
            model: The model that is drafted for.
            features: The `StepResult.features` of the tokens.
            following: The token that follows each of them.
            positions: Their positions.
            rows: The rows of `window` that receive their keys, with -1 for padding.
            window: The drafter's pool.
        """
        chex.assert_shape([following, positions, rows], (len(features),))
        x = self._key_input(model, features, following)
        rotation = rotation_at(self.setup.config, positions, "plain")
        for spec in self.setup.config.layers:
            _, window, _ = self.attn.write_keys(x, window, rotation=rotation, layer=spec.index, rows=rows)
        return window

    @abc.abstractmethod
    def propose(self, model: TargetModel, start: Start, cache: Cache, choose: Choose) -> tuple[Proposal, Cache]:
        """Makes `tokens_per_pass` draft tokens for each request.

        Args:
            model: The model that is drafted for.
            start: Where each request stands.
            cache: The model's cache, with the drafter's pool as its `window`.
            choose: Picks each token from its logits.
        """

    @abc.abstractmethod
    def _key_input(self, model: TargetModel, features: Array, following: Array) -> Float[Array, "tokens hidden"]:
        """Returns the attention input from which the keys of processed tokens are projected."""

    def _run_layers(
        self, residual: Residual, cache: Cache, *, positions: Array, writes: Array, reads: Array
    ) -> tuple[Residual, Cache, Int32[Array, "tokens layers k"]]:
        """Runs the layers and the final collapse over given rows of the pool. A position of -1 marks padding."""
        config = self.setup.config
        is_real = positions >= 0
        meta = AttentionMetadata(
            rotation=rotation_at(config, positions, "plain"),
            window_reads=jnp.where(is_real[:, None], reads, -1),
            window_counts=jnp.where(is_real, reads.shape[1], 0),
            token_ids=jnp.where(is_real, 0, -1),  # No drafter routes by hash, so the ids only mark the padding.
            window_writes=jnp.where(is_real, writes, -1),
            compressed={},
        )
        experts = []
        for spec in config.layers:
            output = block(self, residual, cache, meta=meta, spec=spec, index=layer_index(config.layers, spec))
            residual, cache = output.residual, output.cache
            experts.append(output.experts)
        return self.hc_head(residual, 0), cache, jnp.stack(experts, axis=1)


class Mtp(Drafter):
    """Multi-token prediction: one layer that takes a token's final streams and its successor, and predicts the next."""

    tokens_per_pass = 1

    def __init__(self, setup: ModelContext, weights: Weights):
        super().__init__(setup, weights)
        self.e_proj = Linear(self.setup, weights["e_proj"])
        self.enorm = nnx.Param(weights["enorm"])
        self.h_proj = Linear(self.setup, weights["h_proj"])
        self.hnorm = nnx.Param(weights["hnorm"])

    def layer_input(
        self, streams: Float[Array, "tokens n hidden"], embedded: Float[Array, "tokens hidden"]
    ) -> Residual:
        """Projects the streams and the successor's embedding. The latter is a branch, to be added to every stream."""
        tokens, n, hidden = streams.shape
        eps = self.setup.config.rms_norm_eps
        projected_streams = self.h_proj(norm(streams, self.hnorm[0], eps).reshape(-1, hidden), 0).reshape(streams.shape)
        branch = self.e_proj(norm(embedded, self.enorm[0], eps), 0)
        add_to_each_stream = jnp.concatenate([jnp.ones((1, n)), jnp.eye(n)])
        return Residual(projected_streams, branch, jnp.broadcast_to(add_to_each_stream, (tokens, n + 1, n)))

    def propose(self, model: TargetModel, start: Start, cache: Cache, choose: Choose) -> tuple[Proposal, Cache]:
        positions = jnp.where(start.positions < 0, -1, start.positions + start.made)
        key_positions, reads = window_reads(
            self.setup.config, cache.window_table, slots=start.slots, positions=positions
        )
        # The keys from the last processed token onwards are those of this round's passes, in the scratch rows.
        scratch_index = key_positions - start.positions[:, None]
        in_scratch = (scratch_index >= 0) & (key_positions <= positions[:, None])
        reads = jnp.where(in_scratch, start.scratch[:, None] + scratch_index, reads)

        residual = self.layer_input(start.features, model.embedding(start.tokens))
        writes = start.scratch + start.made
        residual, cache, experts = self._run_layers(residual, cache, positions=positions, writes=writes, reads=reads)
        logits = model.logits(residual.branch)
        tokens = choose(logits, positions + 2)
        proposal = Proposal(
            tokens=tokens[:, None], logits=logits[:, None], confidence=None, features=residual.streams, experts=experts
        )
        return proposal, cache

    def _key_input(self, model: TargetModel, features: Array, following: Array) -> Float[Array, "tokens hidden"]:
        return self.hc_attn(self.layer_input(features, model.embedding(following)), 0).branch


class DSpark(Drafter):
    """Layers that draft a whole block of tokens at once. A bigram term then ties each token to the one before."""

    def __init__(self, setup: ModelContext, weights: Weights):
        super().__init__(setup, weights)
        assert setup.config.dspark_block_size is not None and setup.config.dspark_noise_token_id is not None
        self.tokens_per_pass = setup.config.dspark_block_size
        self.noise_token_id = setup.config.dspark_noise_token_id
        self.main_proj = Linear(self.setup, weights["main_proj"])
        self.main_norm = nnx.Param(weights["main_norm"])
        self.markov_w1 = nnx.Param(weights["markov_w1"])
        self.markov_w2 = Linear(self.setup, weights["markov_w2"])
        self.confidence = nnx.Param(weights["confidence"])

    def propose(self, model: TargetModel, start: Start, cache: Cache, choose: Choose) -> tuple[Proposal, Cache]:
        config = self.setup.config
        requests = len(start.tokens)
        block_size = self.tokens_per_pass
        offsets = jnp.arange(block_size)
        scratch_index = jnp.arange(MAX_DRAFT_TOKENS)
        positions = jnp.where(start.positions[:, None] < 0, -1, start.positions[:, None] + 1 + offsets)

        # Attention within the block is not causal. Each of its tokens reads the whole block, and the window before it.
        block_rows = jnp.where(scratch_index < block_size, start.scratch[:, None] + scratch_index, -1)
        _, window_rows = window_reads(config, cache.window_table, slots=start.slots, positions=start.positions)
        reads = jnp.concatenate([block_rows, window_rows], axis=1).repeat(block_size, axis=0)

        inputs = jnp.where(offsets == 0, start.tokens[:, None], self.noise_token_id)
        embedded = model.embedding(inputs.ravel())
        residual = initial_residual(embedded, config.hc_mult, delays_read=config.architecture.delays_read)
        residual, cache, experts = self._run_layers(
            residual, cache, positions=positions.ravel(), writes=block_rows[:, :block_size].ravel(), reads=reads
        )
        block_logits = model.logits(residual.branch).reshape(requests, block_size, -1)
        tokens, logits, bigram_inputs = self._choose_in_turn(
            block_logits, start.tokens, positions=positions, choose=choose
        )

        collapsed = self.hc_head.collapse(residual).reshape(requests, block_size, -1)
        confidence = (jnp.concatenate([collapsed, bigram_inputs], axis=-1) * self.confidence[0, 0]).sum(-1)
        experts = experts[::block_size]
        return Proposal(tokens, logits, confidence=confidence, features=start.features, experts=experts), cache

    def _choose_in_turn(
        self, block_logits: Array, previous: Array, *, positions: Array, choose: Choose
    ) -> tuple[Array, Array, Array]:
        """Returns the draft tokens, their logits with the bigram term, and the embedding of each one's predecessor."""
        tokens = []
        logits = []
        embeddings = []
        for offset in range(self.tokens_per_pass):
            embeddings.append(self.markov_w1[...][previous])
            logits.append(block_logits[:, offset] + self.markov_w2(embeddings[-1], 0, dtype=jnp.float32))
            previous = choose(logits[-1], positions[:, offset] + 1)
            tokens.append(previous)
        return jnp.stack(tokens, axis=1), jnp.stack(logits, axis=1), jnp.stack(embeddings, axis=1)

    def _key_input(self, model: TargetModel, features: Array, following: Array) -> Float[Array, "tokens hidden"]:
        projected = self.main_proj(features.reshape(len(features), -1), 0)
        return norm(projected, self.main_norm[0], self.setup.config.rms_norm_eps)


def build_drafter(setup: ModelContext, weights: Weights) -> Drafter | None:
    """Returns the drafter that the model's config names, if any, made from those of `weights` that are its own."""
    if setup.config.drafter is None:
        return None
    own = {path.removeprefix(DRAFTER): weight for path, weight in weights.items() if path.startswith(DRAFTER)}
    return Mtp(setup, own) if setup.config.drafter == "mtp" else DSpark(setup, own)
