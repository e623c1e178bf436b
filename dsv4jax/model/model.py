"""DeepSeek-V4: the loop over layers, and the call on whole sequences."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Float32, Int, Int32
from tokenizers import Tokenizer

from dsv4jax.cache.batch import Addresses, Batch, address
from dsv4jax.cache.cache import Cache, Capacity
from dsv4jax.cache.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.config import Config
from dsv4jax.model.attention import Attention
from dsv4jax.model.mhc import HyperConnection, spread
from dsv4jax.model.moe import MoE
from dsv4jax.model.parts import Linear, Setup, Weights
from dsv4jax.parallel.mesh import BY_REQUEST, weight_specs
from pallas_kernels.mhc import Residual

# The list holds each layer's index, and its place among the layers of its ratio. Carried rather than sliced from a
# table, they are ready before an iteration's first kernel.
type _Carry = tuple[Residual, Cache, list[tuple[Array, Array]]]


class Output(NamedTuple):
    logits: Float32[Array, "batch length vocabulary"]


class StepResult(NamedTuple):
    hidden: Float[Array, "tokens hidden"]  # collapsed and normalised, ready for `Model.logits`
    experts: Int32[Array, "layers tokens k"]
    cache: Cache


class Model(nnx.Module):
    """Made by `dsv4jax.load`."""

    def __init__(self, setup: Setup, weights: Weights, tokenizer: Tokenizer | None = None):
        self.setup, self.tokenizer = setup, tokenizer
        self.embed = nnx.Param(weights["embed"])
        self.hc_attn = HyperConnection(setup, weights, "hc_attn")
        self.attn = Attention(setup, weights)
        self.hc_ffn = HyperConnection(setup, weights, "hc_ffn")
        self.ffn = MoE(setup, weights)
        self.hc_head = HyperConnection(setup, weights, "hc_head")
        self.head = Linear(setup, weights["head"])

    @property
    def config(self) -> Config:
        return self.setup.config

    def __call__(self, tokens: Int[ArrayLike, "batch length"]) -> Output:
        """The logits that follow every token of each sequence. Sequences are dealt out over the mesh."""
        ids = tokens if isinstance(tokens, jax.core.Tracer) else np.asarray(tokens)
        if ids.ndim != 2 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(f"tokens must be integers of shape [batch, length], not {ids.dtype}{list(ids.shape)}")
        if ids.shape[1] > self.config.max_position_embeddings:
            raise ValueError(
                f"{ids.shape[1]} tokens exceed the model's {self.config.max_position_embeddings} positions"
            )
        if not ids.size:
            return Output(jnp.zeros((*ids.shape, self.config.vocab_size), jnp.float32))
        if isinstance(ids, np.ndarray) and (outside := ids[(ids < 0) | (ids >= self.config.vocab_size)]).size:
            raise ValueError(f"token id {outside[0]} is outside the vocabulary of {self.config.vocab_size}")
        return Output(_run_sequences(self, ids.astype(jnp.int32)))

    def step(self, batch: Batch, cache: Cache) -> StepResult:
        """Runs one device's tokens through every layer. Call it inside `shard_map` over the model's mesh."""
        with jax.named_scope("addresses"):
            at, cache = address(self.config, batch, cache, self.setup.backend)
        ratios, chosen = self.config.ratios, []
        residual = spread(self.embed[...][batch.tokens], self.config.hc_mult)
        for first, pattern, repeats in repeating_runs(ratios):
            places = [(i, ratios[:i].count(ratios[i])) for i in range(first, first + len(pattern))]
            carry = residual, cache, jax.tree.map(jnp.int32, places)
            (residual, cache, _), experts = lax.scan(
                functools.partial(self._layers, at, pattern), carry, length=repeats
            )
            chosen.append(experts.reshape(-1, *experts.shape[2:]))
        with jax.named_scope("mhc"):
            return StepResult(self.hc_head(residual, 0).branch, jnp.concatenate(chosen), cache)

    def logits(self, hidden: Float[Array, "tokens hidden"]) -> Float32[Array, "tokens vocabulary"]:
        with jax.named_scope("head"):
            return self.head(hidden, 0, dtype=jnp.float32)

    def _layers(self, at: Addresses, ratios: Sequence[int], carry: _Carry, _: None) -> tuple[_Carry, Array]:
        (residual, cache, places), chosen, following = carry, [], []
        for ratio, (layer, nth) in zip(ratios, places, strict=True):
            with jax.named_scope("mhc"):
                residual = self.hc_attn(residual, layer)
            y, cache = self.attn(residual.branch, at, cache, ratio, layer, nth)
            with jax.named_scope("mhc"):
                residual = self.hc_ffn(residual._replace(branch=y), layer)
            y, experts = self.ffn(residual.branch, at.token_ids, layer)
            residual = residual._replace(branch=y)
            chosen.append(experts)
            following.append((layer + len(ratios), nth + ratios.count(ratio)))
        return (residual, cache, following), jnp.stack(chosen)


def repeating_runs(ratios: tuple[int, ...]) -> Iterator[tuple[int, tuple[int, ...], int]]:
    """Cuts the layers into (first layer, pattern, repeats), so that compile time does not grow with depth."""
    first = 0
    while first < len(ratios):
        rest = ratios[first:]
        pattern, repeats = rest[:1], 1
        for period in range(1, len(rest) // 2 + 1):
            count = 1
            while rest[count * period : (count + 1) * period] == rest[:period]:
                count += 1
            if (count - 1) * period > (repeats - 1) * len(pattern):
                pattern, repeats = rest[:period], count
        yield first, pattern, repeats
        first += repeats * len(pattern)


@jax.jit
def _run_sequences(model: Model, tokens: Array) -> Array:
    """One step over a cache of its own, in which each sequence has consecutive pages."""
    setup, (count, length) = model.setup, tokens.shape
    share, pages, blocks = -(-count // setup.mesh.size), -(-length // PAGE_TOKENS), -(-length // WINDOW_BLOCK_TOKENS)
    capacity = Capacity(share, share * pages, share * blocks, length)

    def on_device(model: Model, tokens: Array, positions: Array) -> Array:
        slots, positions = jnp.repeat(jnp.arange(share), length), positions.ravel()
        page_ids, block_ids = (
            slots * pages + positions // PAGE_TOKENS,
            slots * blocks + positions // WINDOW_BLOCK_TOKENS,
        )
        packed = setup.quantize_cache and setup.backend.name != "xla"
        cache = Cache.zeros(setup.config, capacity, setup.dtype, quantized=setup.quantize_cache, packed=packed)
        hidden = model.step(Batch(tokens.ravel(), positions, slots, page_ids, block_ids), cache).hidden
        return model.logits(hidden).reshape(share, length, -1)

    padding = ((0, share * setup.mesh.size - count), (0, 0))
    positions = jnp.pad(jnp.broadcast_to(jnp.arange(length), tokens.shape), padding, constant_values=-1)
    specs = (weight_specs(model), BY_REQUEST, BY_REQUEST)
    run = jax.shard_map(on_device, mesh=setup.mesh, in_specs=specs, out_specs=BY_REQUEST, check_vma=False)
    return run(model, jnp.pad(tokens, padding), positions)[:count]
