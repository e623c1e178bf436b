"""The compressor in Triton, with a program for each group.

A program pools its group with a softmax for each channel. It then applies the norm, RoPE and the quantiser in
registers, and writes the packed entry to the KV cache.

A group of 128 tokens is half a megabyte, and attention would wait while one SM reads it. So a launch of its own pools
such a group first, with a program for each run of channels.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.backend import Gpu
from pallas_kernels.compressor.reference import Groups
from pallas_kernels.pools import IndexPool, LatentPool, Layer, Pool
from pallas_kernels.triton_launch import InPlace, launch, scalar
from pallas_kernels.triton_rows import (
    hadamard,
    load_resident,
    load_rotation,
    norm,
    rotate,
    store_index_key,
    store_latent,
    to_bf16,
)

_MAX_SHORT_SPAN = 16  # the most members that the program which stores an entry pools by itself
_POOLED_CHANNELS = 64  # in one program, for a longer group


@triton.jit
def pool_members(
    projected: tl.tensor,
    state: tl.tensor,
    token: tl.tensor,
    state_row: tl.tensor,
    ape: tl.tensor,
    layer_index: tl.tensor,
    state_rows: int,
    channel: tl.tensor,
    COLUMNS: tl.constexpr,
    STATE_COLUMNS: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Pools a row of channels, over the members whose `token` and `state_row` are given as columns."""
    SPAN: tl.constexpr = token.shape[0]
    CHANNELS: tl.constexpr = SPAN // RATIO * WIDTH
    member = tl.arange(0, SPAN)[:, None]
    channel = member // RATIO * WIDTH + channel  # an overlapping group's halves differ
    in_step = projected + token.to(tl.int64) * COLUMNS
    source = tl.where(token >= 0, in_step, state + (layer_index * state_rows + state_row) * STATE_COLUMNS)
    source = source + FIRST_COLUMN + channel
    exists = (token >= 0) | (state_row >= 0)
    values = tl.load(source, exists, 0.0)
    gates = tl.load(source + CHANNELS, exists, float("-inf"))
    gates += tl.load(ape + (layer_index * RATIO + member % RATIO) * CHANNELS + channel)
    weights = tl.exp(gates - tl.maximum(tl.max(gates, 0), -1e30)[None, :])
    return to_bf16(tl.sum(weights * values, 0) / tl.sum(weights, 0))[None, :]


@triton.jit
def compress_long_group(
    projected: tl.tensor,
    state: tl.tensor,
    tokens: tl.tensor,
    stored: tl.tensor,
    rows: tl.tensor,
    ape: tl.tensor,
    layer: tl.tensor,
    state_rows: int,
    pooled: tl.tensor,
    COLUMNS: tl.constexpr,
    STATE_COLUMNS: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Pools BLOCK channels of one group."""
    group = tl.program_id(0)
    row = tl.load(rows + group)
    layer_index = tl.load(layer).to(tl.int64)
    members = group * SPAN + tl.arange(0, SPAN)[:, None]
    token = tl.load(tokens + members)
    state_row = tl.load(stored + members)
    if row < 0:
        return
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    entry = pool_members(
        projected, state, token, state_row, ape, layer_index, state_rows, channel,
        COLUMNS, STATE_COLUMNS, FIRST_COLUMN, RATIO, WIDTH,
    )  # fmt: skip
    tl.store(pooled + group * WIDTH + channel, entry)


@triton.jit
def compress_group(
    projected: tl.tensor,
    state: tl.tensor,
    tokens: tl.tensor,
    stored: tl.tensor,
    rows: tl.tensor,
    rotation: tl.tensor,
    ape: tl.tensor,
    gain: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    layer: tl.tensor,
    state_rows: int,
    pool_rows: int,
    COLUMNS: tl.constexpr,
    STATE_COLUMNS: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_POOLED: tl.constexpr,
    ROTARY: tl.constexpr,
    FORMAT: tl.constexpr,
    HADAMARD: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Makes one group's entry. If IS_POOLED, `projected` holds the pooled groups. FORMAT is None for indexer keys."""
    group = tl.program_id(0)
    row = tl.load(rows + group)
    layer_index = tl.load(layer).to(tl.int64)
    members = group * SPAN + tl.arange(0, SPAN)[:, None]
    token = tl.load(tokens + members)
    state_row = tl.load(stored + members)
    if row < 0:
        return
    channel = tl.arange(0, WIDTH)[None, :]
    gains = load_resident(gain + layer_index * WIDTH + channel)
    cos, sin = load_rotation(rotation + group * ROTARY, WIDTH, ROTARY)
    if IS_POOLED:
        entry = tl.load(projected + group * WIDTH + channel)
    else:
        entry = pool_members(
            projected, state, token, state_row, ape, layer_index, state_rows, channel,
            COLUMNS, STATE_COLUMNS, FIRST_COLUMN, RATIO, WIDTH,
        )  # fmt: skip
    entry = norm(entry, gains, WIDTH, EPS)
    entry = rotate(entry, cos, sin)
    if HADAMARD:
        entry = hadamard(entry)
    if FORMAT is None:
        store_index_key(entry, data, scales, layer_index * pool_rows + row)
    else:
        store_latent(entry, data, scales, layer_index * pool_rows + row, ROTARY, FORMAT)


def compress[P: Pool](
    projected: Array,
    state: Array,
    groups: Groups,
    ape: Array,
    gain: Array,
    pool: P,
    layer: Layer,
    *,
    first_column: int,
    eps: float,
    gpu: Gpu,
) -> tuple[P, Array]:
    """Computes `compressor.compress`."""
    assert pool.scales is not None
    count, span = groups.tokens.shape
    width = gain.shape[1]
    constants: dict[str, Any] = {
        "COLUMNS": projected.shape[1],
        "STATE_COLUMNS": state.shape[2],
        "FIRST_COLUMN": first_column,
        "RATIO": ape.shape[1],
        "SPAN": span,
        "WIDTH": width,
    }
    is_long = span > _MAX_SHORT_SPAN
    if is_long:
        (projected,) = launch(
            compress_long_group,
            projected,
            state,
            groups.tokens,
            groups.stored,
            groups.rows,
            ape,
            scalar(layer),
            state.shape[1],
            out=[jax.ShapeDtypeStruct((count, width), jnp.float32)],
            grid=(count, width // _POOLED_CHANNELS),
            gpu=gpu,
            num_warps=8,
            BLOCK=_POOLED_CHANNELS,
            **constants,
        )
    state, data, scales = launch(
        compress_group,
        projected,
        InPlace(state),  # it is only read, but later writes must wait for this kernel
        *groups,
        ape,
        gain,
        InPlace(pool.data),
        InPlace(pool.scales),
        scalar(layer),
        state.shape[1],
        pool.data.shape[1],
        grid=(count,),
        gpu=gpu,
        num_warps=max(width // 128, 1),
        IS_POOLED=is_long,
        ROTARY=2 * groups.rotation.shape[2],
        FORMAT=pool.format if isinstance(pool, LatentPool) else None,
        HADAMARD=isinstance(pool, IndexPool) and pool.hadamard,
        EPS=eps,
        **constants,
    )
    return dataclasses.replace(pool, data=data, scales=scales), state
