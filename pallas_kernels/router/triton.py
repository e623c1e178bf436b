"""The router in Triton: one launch, with one warp for each token.

The warp holds all of the token's scores in registers, and finds the top k by taking the maximum k times. If the launch
also packs the tokens' rows, further warps copy each token meanwhile.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.backend import Gpu
from pallas_kernels.experts import packing
from pallas_kernels.experts.triton_packed import store_choices
from pallas_kernels.pools import Layer
from pallas_kernels.router.reference import Cargo
from pallas_kernels.triton_launch import launch, scalar
from pallas_kernels.triton_rows import load_resident

_COPIED = tl.constexpr(2048)  # columns of a token that one warp copies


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
    x: tl.tensor,
    slot_table: tl.tensor,
    first_turn: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    packed: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    HASH_LAYERS: tl.constexpr,
    VOCABULARY: tl.constexpr,
    SCALE: tl.constexpr,
    LOG_EPS: tl.constexpr,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    REPLICAS: tl.constexpr,
) -> None:
    """Routes one token. With a WIDTH, it also writes the token's packed row of so many columns."""
    token = tl.program_id(0)
    packed += token.to(tl.int64) * WIDTH
    if WIDTH > 0 and tl.program_id(1) > 0:
        d = (tl.program_id(1) - 1) * _COPIED + tl.arange(0, _COPIED)
        tl.store(packed + d, tl.load(x + token.to(tl.int64) * D + d, d < D), d < D)
        return
    layer_index = tl.load(layer)
    token_id = tl.load(token_ids + token)
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    k = tl.arange(0, triton.next_power_of_2(K))
    logits += token * EXPERTS
    row = tl.load(logits + expert, expert < EXPERTS, 0.0)
    if WIDTH > 0:  # every expert's slot, so that no load has to wait for the choice
        slot_table += (layer_index * EXPERTS + expert) * REPLICAS + (token + tl.load(first_turn)) % REPLICAS
        slots = tl.load(slot_table, expert < EXPERTS, 0, eviction_policy="evict_last")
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
    chosen_weights = tl.where(token_id >= 0, SCALE * scores / total(scores, largest, LOG_EPS), 0.0)
    tl.store(weights + token * K + k, chosen_weights, k < K)
    if WIDTH > 0:
        chosen_slots = tl.where((k < K) & (token_id >= 0), tl.gather(slots, chosen, 0), -1)
        store_choices(packed + D, chosen_slots, chosen_weights, WIDTH - D)


def route(
    logits: Array,
    token_ids: Array,
    table: Array,
    bias: Array,
    layer: Layer,
    cargo: Cargo | None = None,
    *,
    scale: float,
    eps: float,
    gpu: Gpu,
) -> Any:
    """Computes `router.route`, or with a `cargo` `router.route_and_pack`."""
    tokens, expert_count = logits.shape
    hash_layers, vocabulary, k = table.shape
    packed = jax.ShapeDtypeStruct((1,), jnp.float32)
    sizes = {"D": 0, "WIDTH": 0, "REPLICAS": 0}
    if cargo is not None:
        hidden = cargo.x.shape[1]
        packed = jax.ShapeDtypeStruct((tokens, packing.row_width(hidden, k)), cargo.x.dtype)
        sizes = {"D": hidden, "WIDTH": packed.shape[1], "REPLICAS": cargo.slots.shape[2]}
    results = launch(
        route_token,
        logits,
        token_ids,
        # A model may lack either kind of layer, and an empty array has no address to pass.
        table if table.size else jnp.zeros(1, table.dtype),
        bias if bias.size else jnp.zeros(1, bias.dtype),
        scalar(layer),
        *((logits,) * 3 if cargo is None else (cargo.x, cargo.slots, scalar(cargo.first_turn))),  # or stand-ins
        out=[jax.ShapeDtypeStruct((tokens, k), jnp.int32), jax.ShapeDtypeStruct((tokens, k), jnp.float32), packed],
        grid=(tokens, 1 + triton.cdiv(sizes["D"], _COPIED.value)),
        gpu=gpu,
        num_warps=1,
        EXPERTS=expert_count,
        K=k,
        HASH_LAYERS=hash_layers,
        VOCABULARY=vocabulary,
        SCALE=scale,
        LOG_EPS=math.log(eps) if eps else None,
        **sizes,
    )
    return results[:2] if cargo is None else results
