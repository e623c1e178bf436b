"""Draws tokens on the device. A draw depends on the request's seed and the token's position, not on the batch."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from dsv4jax.engine.request import MAX_TOP_LOGPROBS, SamplingParams

_GROUP = 128  # logits that one maximum stands for in the search for the likeliest


class SamplingTensors(NamedTuple):
    """One request's sampling options, or a column of each."""

    seed_high: Array
    seed_low: Array
    top_k: Array
    adjusted: Array  # whether the slot's `History` applies
    temperature: Array
    top_p: Array
    min_p: Array
    presence_penalty: Array
    frequency_penalty: Array
    repetition_penalty: Array

    @classmethod
    def encode(cls, params: SamplingParams, seed: int, vocab_size: int) -> Int32[np.ndarray, "fields"]:
        integers = [seed >> 32 & 0xFFFFFFFF, seed & 0xFFFFFFFF, min(max(params.top_k, 0), vocab_size), adjusts(params)]
        floats = np.array([getattr(params, name) for name in cls._fields[len(integers) :]], np.float32)
        return np.concatenate([np.array(integers, np.uint32).view(np.int32), floats.view(np.int32)])

    @classmethod
    def decode(cls, words: Int32[Array, "rows fields"]) -> Self:
        return cls(*words[:, :4].T, *lax.bitcast_convert_type(words[:, 4:], jnp.float32).T)


class PenaltyState(NamedTuple):
    """What penalties and bias need, per slot or per row."""

    counts: Int32[Array, "rows vocabulary"]  # twice the times a token was generated, plus 1 if the prompt has it
    bias: Float32[Array, "rows vocabulary"]


def adjusts(params: SamplingParams) -> bool:
    penalized = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    return bool(penalized or params.logit_bias)


def is_plain(params: SamplingParams) -> bool:
    """Whether `draw` alone serves the request."""
    truncates = params.temperature > 0 and (params.top_k > 0 or params.top_p < 1 or params.min_p > 0)
    return not (truncates or adjusts(params) or params.logprobs or params.grammar)


def _temper(logits: Array, temperature: Array) -> Array:
    # Subtracting the maximum first keeps a tiny temperature from overflowing.
    return (logits - logits.max(1, keepdims=True)) / jnp.maximum(temperature, 1e-30)[:, None]


def draw(
    logits: Float32[Array, "rows vocabulary"], settings: SamplingTensors, positions: Int32[Array, "rows"]
) -> Int32[Array, "rows"]:
    def noise(seed: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.gumbel(key, logits.shape[1:])

    seeds = jnp.stack([settings.seed_high, settings.seed_low], 1).view(jnp.uint32)
    jitter = jnp.where(settings.temperature[:, None] > 0, jax.vmap(noise)(seeds, positions), 0)
    return jnp.argmax(_temper(logits, settings.temperature) + jitter, 1)


def adjust(
    logits: Float32[Array, "rows vocabulary"], settings: SamplingTensors, history: PenaltyState
) -> Float32[Array, "rows vocabulary"]:
    """Applies bias and penalties in vLLM's order."""
    generated, repetition = history.counts // 2, settings.repetition_penalty[:, None]
    x = logits + history.bias
    x = jnp.where(history.counts > 0, jnp.where(x > 0, x / repetition, x * repetition), x)
    x -= settings.frequency_penalty[:, None] * generated + settings.presence_penalty[:, None] * (generated > 0)
    return jnp.where(settings.adjusted[:, None] > 0, x, logits)


def unpack_mask(words: Int32[Array, "rows words"], vocab_size: int) -> Bool[Array, "rows vocabulary"]:
    return (words[:, :, None] >> jnp.arange(32) & 1).reshape(len(words), -1)[:, :vocab_size] > 0


def truncate(logits: Float32[Array, "rows vocabulary"], settings: SamplingTensors) -> Float32[Array, "rows vocabulary"]:
    """Sends what min-p, top-k and then top-p exclude to minus infinity. Tokens tied at a cut all stay."""
    tempered = _temper(logits, settings.temperature)
    mass = jnp.exp(tempered)
    # The bits of a non-negative float are in its order, so a search over integers finds a cut exactly.
    distance = lax.bitcast_convert_type(jnp.abs(tempered), jnp.int32)
    kept = mass >= settings.min_p[:, None]
    top_k = settings.top_k[:, None]
    kept &= (top_k == 0) | (distance <= _least_distance(distance, jnp.ones_like(mass), top_k))
    mass, top_p = jnp.where(kept, mass, 0), settings.top_p[:, None]
    kept &= (top_p >= 1) | (distance <= _least_distance(distance, mass, top_p * mass.sum(1, keepdims=True)))
    return jnp.where(kept, logits, -jnp.inf)


def _least_distance(distance: Array, weights: Array, wanted: Array) -> Array:
    """The least d such that the tokens within d weigh `wanted`: 11 passes over the vocabulary, and no sort."""

    def narrow(i: Array, low: Array) -> Array:
        step = 1 << (30 - 3 * i)
        digits = [jnp.where(i == 0, 1, digit) for digit in range(1, 8)]  # the first pass has only one bit to find
        short = [jnp.where(distance < low + d * step, weights, 0).sum(1, keepdims=True) < wanted for d in digits]
        return low + jnp.minimum(sum(short), digits[-1]) * step

    return lax.fori_loop(0, 11, narrow, jnp.zeros((len(distance), 1), jnp.int32))


def report(logits: Float32[Array, "rows vocabulary"], tokens: Int32[Array, "rows"], top: int) -> Int32[Array, "rows n"]:
    """Per row, the token and the `top` likeliest, and then the bits of their log probabilities."""
    ids = tokens[:, None]
    if top:
        ids = jnp.concatenate([ids, _likeliest(logits, top)], 1)
    logprobs = jnp.take_along_axis(logits, ids, 1) - jax.nn.logsumexp(logits, 1, keepdims=True)
    return jnp.concatenate([ids, lax.bitcast_convert_type(logprobs, jnp.int32)], 1)


def _likeliest(logits: Array, top: int) -> Array:
    rows, size = logits.shape
    if size <= MAX_TOP_LOGPROBS * _GROUP:
        return lax.top_k(logits, min(top, size))[1]
    # They lie in the groups with the largest maxima, and two short top-ks cost less than a long one.
    padded = jnp.pad(logits, ((0, 0), (0, -size % _GROUP)), constant_values=-jnp.inf).reshape(rows, -1, _GROUP)
    groups = lax.top_k(padded.max(2), top)[1]
    places = lax.top_k(jnp.take_along_axis(padded, groups[:, :, None], 1).reshape(rows, -1), top)[1]
    return jnp.take_along_axis(groups, places // _GROUP, 1) * _GROUP + places % _GROUP
