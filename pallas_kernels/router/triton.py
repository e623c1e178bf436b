"""The router in Triton: one launch, with one warp for each token.

The warp holds all of the token's scores in registers, and finds the top k by taking the maximum k times.
"""

import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.backend import Gpu
from pallas_kernels.pools import Layer
from pallas_kernels.triton_launch import launch, scalar
from pallas_kernels.triton_rows import load_resident


@triton.jit
def log_score(x: tl.tensor) -> tl.tensor:
    """Returns `log(sqrt(softplus(x)))`. Below -4 a series replaces log(1 + e), which would lose e's digits."""
    e = tl.exp(-tl.abs(x))
    series = x + tl.log(1 - e * (0.5 - e * (1 / 3 - e * 0.25)))
    return tl.where(x < -4, series, tl.log(tl.maximum(x, 0.0) + tl.log(1 + e))) / 2


@triton.jit
def total(scores: tl.tensor, largest: tl.tensor, LOG_EPS: tl.constexpr) -> tl.tensor:
    """Returns the sum of the scores and the epsilon, if there is one. All are relative to `exp(largest)`."""
    result = tl.sum(scores, 0)
    if LOG_EPS is not None:
        result += tl.exp(LOG_EPS - largest)
    return result


@triton.jit
def route_token(
    logits: tl.tensor,
    token_ids: tl.tensor,
    table: tl.tensor,
    bias: tl.tensor,
    layer: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    HASH_LAYERS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    SCALE: tl.constexpr,
    LOG_EPS: tl.constexpr,
) -> None:
    """Routes one token."""
    token = tl.program_id(0)
    layer_index = tl.load(layer)
    token_id = tl.load(token_ids + token)
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    k = tl.arange(0, triton.next_power_of_2(K))
    logits += token * EXPERTS
    row = tl.load(logits + expert, expert < EXPERTS, 0.0)
    if layer_index < HASH_LAYERS:
        chosen = tl.load(table + (layer_index * VOCABULARY + token_id) * K + k, (k < K) & (token_id >= 0), 0)
    else:
        biased = tl.exp(log_score(row))
        biased += load_resident(bias + (layer_index - HASH_LAYERS) * EXPERTS + expert, expert < EXPERTS)
        # As ordered integers a warp finds the largest in one instruction, and NaN picks some expert like any value.
        bits = biased.to(tl.int32, bitcast=True)
        ordered = tl.where(expert < EXPERTS, bits ^ ((bits >> 31) & 0x7FFFFFFF), -(2**31))
        chosen = tl.zeros_like(k)
        for i in tl.static_range(K):
            best = tl.min(tl.where(ordered == tl.max(ordered, 0), expert, EXPERTS), 0)
            chosen = tl.where(k == i, best, chosen)
            ordered = tl.where(expert == best, -(2**31), ordered)
    log_scores = tl.where(k < K, log_score(tl.load(logits + chosen)), float("-inf"))
    largest = tl.max(log_scores, 0)
    scores = tl.exp(log_scores - largest)
    tl.store(experts + token * K + k, tl.where(token_id >= 0, chosen, -1), k < K)
    tl.store(
        weights + token * K + k, tl.where(token_id >= 0, SCALE * scores / total(scores, largest, LOG_EPS), 0.0), k < K
    )


def route(
    logits: Array, token_ids: Array, table: Array, bias: Array, layer: Layer, *, scale: float, eps: float, gpu: Gpu
) -> tuple[Array, Array]:
    """Computes `router.route`."""
    tokens, expert_count = logits.shape
    hash_layers, vocabulary, k = table.shape
    experts, weights = launch(
        route_token,
        logits,
        token_ids,
        # A model may lack either kind of layer, and an empty array has no address to pass.
        table if table.size else jnp.zeros(1, table.dtype),
        bias if bias.size else jnp.zeros(1, bias.dtype),
        scalar(layer),
        out=[jax.ShapeDtypeStruct((tokens, k), jnp.int32), jax.ShapeDtypeStruct((tokens, k), jnp.float32)],
        grid=(tokens,),
        gpu=gpu,
        num_warps=1,
        EXPERTS=expert_count,
        K=k,
        HASH_LAYERS=hash_layers,
        VOCABULARY=vocabulary,
        SCALE=scale,
        LOG_EPS=math.log(eps) if eps else None,
    )
    return experts, weights
