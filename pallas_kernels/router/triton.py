import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.backend import Gpu
from pallas_kernels.pools import Layer
from pallas_kernels.triton_launch import launch, scalar


@triton.jit
def log_score(x: tl.tensor) -> tl.tensor:
    """log sqrt softplus. Below -4 a series replaces log(1 + e), which would lose e's digits."""
    e = tl.exp(-tl.abs(x))
    series = x + tl.log(1 - e * (0.5 - e * (1 / 3 - e * 0.25)))
    return tl.where(x < -4, series, tl.log(tl.maximum(x, 0.0) + tl.log(1 + e))) / 2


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
) -> None:
    t, index = tl.program_id(0), tl.load(layer)
    token = tl.load(token_ids + t)
    e, k = tl.arange(0, triton.next_power_of_2(EXPERTS)), tl.arange(0, triton.next_power_of_2(K))
    logits += t * EXPERTS
    row = tl.load(logits + e, e < EXPERTS, 0.0)
    if index < HASH_LAYERS:
        chosen = tl.load(table + (index * VOCABULARY + token) * K + k, (k < K) & (token >= 0), 0)
    else:
        keys = tl.exp(log_score(row)) + tl.load(bias + (index - HASH_LAYERS) * EXPERTS + e, e < EXPERTS, float("-inf"))
        # As ordered integers a warp finds the largest in one instruction, and NaN picks some expert like any value.
        bits = keys.to(tl.int32, bitcast=True)
        ranks = tl.where(e < EXPERTS, bits ^ ((bits >> 31) & 0x7FFFFFFF), -(2**31))
        chosen = tl.zeros_like(k)
        for i in tl.static_range(K):
            best = tl.min(tl.where(ranks == tl.max(ranks, 0), e, EXPERTS), 0)
            chosen, ranks = tl.where(k == i, best, chosen), tl.where(e == best, -(2**31), ranks)
    picked = tl.where(k < K, log_score(tl.load(logits + chosen)), float("-inf"))
    scores = tl.exp(picked - tl.max(picked, 0))
    tl.store(experts + t * K + k, tl.where(token >= 0, chosen, -1), k < K)
    tl.store(weights + t * K + k, tl.where(token >= 0, SCALE * scores / tl.sum(scores, 0), 0.0), k < K)


def route(
    logits: Array, token_ids: Array, table: Array, bias: Array, layer: Layer, scale: float, gpu: Gpu | None
) -> tuple[Array, Array]:
    (tokens, count), (hash_layers, vocabulary, k) = logits.shape, table.shape
    # A model may lack either kind of layer, and an empty array has no address to pass.
    table, bias = (x if x.size else jnp.zeros(1, x.dtype) for x in (table, bias))
    experts, weights = launch(
        route_token, logits, token_ids, table, bias, scalar(layer),
        out=[jax.ShapeDtypeStruct((tokens, k), dtype) for dtype in (jnp.int32, jnp.float32)],
        grid=(tokens,), gpu=gpu, num_warps=1,
        EXPERTS=count, K=k, HASH_LAYERS=hash_layers, VOCABULARY=vocabulary, SCALE=scale,
    )  # fmt: skip
    return experts, weights
