"""The checkpoints' own drafters, which guess the next few tokens from what the model last computed.

A drafter's layers read a window only. Its pool has the rows of the model's window blocks, so that a prefix hit brings
them along, and after those `MAX_DRAFT_TOKENS` rows a request for the keys of guesses.
"""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32, Int32

from dsv4jax.cache.batch import AttentionMetadata, window_reads
from dsv4jax.cache.cache import Cache
from dsv4jax.config.units import MAX_DRAFT_TOKENS
from dsv4jax.model.attention import Attention
from dsv4jax.model.mhc import HyperConnection, spread
from dsv4jax.model.moe import MoE
from dsv4jax.model.parts import Linear, ModelContext, Weights
from dsv4jax.model.rope import rotation_at
from pallas_kernels.mhc import Residual
from pallas_kernels.pools import LatentPool
from pallas_kernels.rotary import norm

if TYPE_CHECKING:
    from dsv4jax.model.model import Model

type Choose = Callable[[Array, Array], Array]  # from logits [rows, vocabulary] and the new tokens' positions to ids


class Start(NamedTuple):
    """Where each row's guesses begin."""

    slots: Int32[Array, "rows"]  # in the window table
    positions: Int32[Array, "rows"]  # of the last token that the model has processed, or -1 for padding
    scratch: Int32[Array, "rows"]  # the first of the pool's rows for its guesses
    tokens: Int32[Array, "rows"]  # the latest token: the model's own, or else the last guess
    features: Float[Array, "rows n hidden"]  # the model's, or else those of the last proposal
    made: Int32[Array, "rows"]  # guesses so far


class Proposal(NamedTuple):
    tokens: Int32[Array, "rows guesses"]
    logits: Float32[Array, "rows guesses vocabulary"]
    confidence: Float32[Array, "rows guesses"] | None
    features: Float[Array, "rows n hidden"]


class Drafter(nnx.Module):
    """`cache` holds the model's window table and the drafter's own pool."""

    guesses: int  # that one call of `propose` makes

    def __init__(self, setup: ModelContext, weights: Weights):
        places = setup.config.n_routed_experts // setup.topology.devices
        topology = dataclasses.replace(setup.topology, expert_slots=places)
        self.setup = setup = dataclasses.replace(setup, config=setup.config.draft_layers, topology=topology)
        self.hc_attn = HyperConnection(setup, weights, "hc_attn")
        self.attn = Attention(setup, weights)
        self.hc_ffn = HyperConnection(setup, weights, "hc_ffn")
        self.ffn = MoE(setup, weights)
        self.hc_head = HyperConnection(setup, weights, "hc_head")

    def observe(
        self,
        model: "Model",
        features: Float[Array, "tokens n hidden"],
        following: Int32[Array, "tokens"],
        positions: Int32[Array, "tokens"],
        rows: Int32[Array, "tokens"],
        window: LatentPool,
    ) -> LatentPool:
        """Writes the keys of tokens that the model has processed. That takes no attention and no expert."""
        x = self._key_input(model, features, following)
        rotation = rotation_at(self.setup.config, positions, compressed=False)
        for layer in range(self.setup.config.num_hidden_layers):
            _, window = self.attn.store(x, rotation, window, layer, rows)
        return window

    def propose(self, model: "Model", start: Start, cache: Cache, choose: Choose) -> tuple[Proposal, Cache]:
        raise NotImplementedError

    def _key_input(self, model: "Model", features: Array, following: Array) -> Array:
        raise NotImplementedError

    def _layers(
        self, residual: Residual, cache: Cache, positions: Array, writes: Array, reads: Array
    ) -> tuple[Residual, Cache]:
        """A position of -1 marks padding."""
        live, rotation = positions >= 0, rotation_at(self.setup.config, positions, compressed=False)
        reads, counts = jnp.where(live[:, None], reads, -1), jnp.where(live, reads.shape[1], 0)
        at = AttentionMetadata(jnp.where(live, 0, -1), rotation, jnp.where(live, writes, -1), reads, counts, {})
        for layer in range(self.setup.config.num_hidden_layers):
            residual = self.hc_attn(residual, layer)
            y, cache, _ = self.attn(residual.branch, at, cache, 0, layer, layer)
            residual = self.hc_ffn(residual._replace(branch=y), layer)
            residual = residual._replace(branch=self.ffn(residual.branch, at.token_ids, layer)[0])
        return self.hc_head(residual, 0), cache


class Mtp(Drafter):
    """One layer that takes a token's final streams and its successor, and predicts the token after that."""

    guesses = 1

    def __init__(self, setup: ModelContext, weights: Weights):
        super().__init__(setup, weights)
        self.e_proj, self.enorm = Linear(self.setup, weights["e_proj"]), nnx.Param(weights["enorm"])
        self.h_proj, self.hnorm = Linear(self.setup, weights["h_proj"]), nnx.Param(weights["hnorm"])

    def join(self, streams: Float[Array, "tokens n hidden"], embedded: Float[Array, "tokens hidden"]) -> Residual:
        """The layer's input: the embedding is a branch still to be added to every stream."""
        (tokens, n, hidden), eps = streams.shape, self.setup.config.rms_norm_eps
        return Residual(
            self.h_proj(norm(streams, self.hnorm[0], eps).reshape(-1, hidden), 0).reshape(streams.shape),
            self.e_proj(norm(embedded, self.enorm[0], eps), 0),
            jnp.broadcast_to(jnp.concatenate([jnp.ones((1, n)), jnp.eye(n)]), (tokens, n + 1, n)),
        )

    def propose(self, model: "Model", start: Start, cache: Cache, choose: Choose) -> tuple[Proposal, Cache]:
        positions = jnp.where(start.positions < 0, -1, start.positions + start.made)
        seen, reads = window_reads(self.setup.config, cache.window_table, start.slots, positions)
        ahead = seen - start.positions[:, None]
        reads = jnp.where((ahead >= 0) & (seen <= positions[:, None]), start.scratch[:, None] + ahead, reads)
        residual = self.join(start.features, model.embedding(start.tokens))
        residual, cache = self._layers(residual, cache, positions, start.scratch + start.made, reads)
        logits = model.logits(residual.branch)
        return Proposal(choose(logits, positions + 2)[:, None], logits[:, None], None, residual.streams), cache

    def _key_input(self, model: "Model", features: Array, following: Array) -> Array:
        return self.hc_attn(self.join(features, model.embedding(following)), 0).branch


class DSpark(Drafter):
    """Three layers that guess a whole block at once. A bigram term then ties each guess to the one before."""

    def __init__(self, setup: ModelContext, weights: Weights):
        super().__init__(setup, weights)
        assert setup.config.dspark_block_size is not None
        self.guesses = setup.config.dspark_block_size
        self.main_proj, self.main_norm = Linear(self.setup, weights["main_proj"]), nnx.Param(weights["main_norm"])
        self.markov_w1, self.markov_w2 = nnx.Param(weights["markov_w1"]), Linear(self.setup, weights["markov_w2"])
        self.confidence = nnx.Param(weights["confidence"])

    def propose(self, model: "Model", start: Start, cache: Cache, choose: Choose) -> tuple[Proposal, Cache]:
        rows, block, places = len(start.tokens), jnp.arange(self.guesses), jnp.arange(MAX_DRAFT_TOKENS)
        positions = jnp.where(start.positions[:, None] < 0, -1, start.positions[:, None] + 1 + block)
        # Every place of the block reads the same keys: the whole block, and the window that ends before it.
        own = jnp.where(places < self.guesses, start.scratch[:, None] + places, -1)
        _, past = window_reads(self.setup.config, cache.window_table, start.slots, start.positions)
        reads = jnp.concatenate([own, past], 1).repeat(self.guesses, 0)
        tokens = jnp.where(block == 0, start.tokens[:, None], model.config.dspark_noise_token_id or 0)
        residual = spread(model.embedding(tokens.ravel()), self.setup.config.hc_mult)
        residual, cache = self._layers(residual, cache, positions.ravel(), own[:, : self.guesses].ravel(), reads)

        base = model.logits(residual.branch).reshape(rows, self.guesses, -1)
        guess, steps = start.tokens, []
        for place in range(self.guesses):
            before = self.markov_w1[...][guess]
            logits = base[:, place] + self.markov_w2(before, 0, dtype=jnp.float32)
            guess = choose(logits, positions[:, place] + 1)
            steps.append((guess, logits, before))
        guesses, logits, before = (jnp.stack(kind, 1) for kind in zip(*steps, strict=True))
        collapsed = self.hc_head.collapse(residual.streams).reshape(rows, self.guesses, -1)
        confidence = (jnp.concatenate([collapsed, before], -1) * self.confidence[0, 0]).sum(-1)
        return Proposal(guesses, logits, confidence, start.features), cache

    def _key_input(self, model: "Model", features: Array, following: Array) -> Array:
        projected = self.main_proj(features.reshape(len(features), -1), 0)
        return norm(projected, self.main_norm[0], self.setup.config.rms_norm_eps)
