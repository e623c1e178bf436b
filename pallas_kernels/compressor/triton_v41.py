"""V4.1's compressor in Triton: a launch for the entries and one for the indexer's keys, with a program for each group.

A group is so small that its program loads all members at once, and needs no online softmax.
"""

import dataclasses

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.backend import Gpu
from pallas_kernels.compressor.reference import Groups
from pallas_kernels.pools import IndexPool, LatentPool, Layer
from pallas_kernels.triton_launch import InPlace, launch, scalar
from pallas_kernels.triton_rows import hadamard, load_rotation, norm, rotate, store_index_key, store_latent, to_bf16


@triton.jit
def compress_entry(
    projected: tl.tensor,
    state: tl.tensor,
    tokens: tl.tensor,
    stored: tl.tensor,
    rows: tl.tensor,
    rotation: tl.tensor,
    gain: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    layer: tl.tensor,
    out: tl.tensor,
    COLUMNS: tl.constexpr,
    STATE_ROWS: tl.constexpr,
    STATE_COLUMNS: tl.constexpr,
    POOL_ROWS: tl.constexpr,
    FIRST_COLUMN: tl.constexpr,
    RATIO: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    FORMAT: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Pools and normalises one group, which it returns in `out`, and then rotates it and writes it to the pool."""
    group = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + group)
    layer_index = tl.load(layer).to(tl.int64)
    channel = tl.arange(0, WIDTH)[None, :]
    member = group * RATIO + tl.arange(0, RATIO)[:, None]
    token = tl.load(tokens + member).to(tl.int64)
    gains = tl.load(gain + layer_index * WIDTH + channel)
    cos, sin = load_rotation(rotation + group * ROTARY, WIDTH, ROTARY)

    if RATIO == 1:
        pooled = tl.load(projected + token * COLUMNS + FIRST_COLUMN + channel, (row >= 0) & (token >= 0), 0.0)
    else:
        state_row = tl.load(stored + member)
        in_state = state + (layer_index * STATE_ROWS + state_row) * STATE_COLUMNS
        source = tl.where(token >= 0, projected + token * COLUMNS, in_state) + FIRST_COLUMN + channel
        exists = (row >= 0) & ((token >= 0) | (state_row >= 0))
        values = tl.load(source, exists, 0.0)
        gates = tl.load(source + WIDTH, exists, 0.0)
        weights = tl.exp(gates - tl.max(gates, 0)[None, :])
        pooled = (tl.sum(weights * values, 0) / tl.sum(weights, 0))[None, :]

    entry = norm(to_bf16(pooled), gains, WIDTH, EPS)
    tl.store(out + group * WIDTH + channel, entry)
    if row >= 0:
        store_latent(rotate(entry, cos, sin), data, scales, layer_index * POOL_ROWS + row, ROTARY, FORMAT)


@triton.jit
def compress_index_key(
    keys: tl.tensor,
    rows: tl.tensor,
    rotation: tl.tensor,
    gain: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    layer: tl.tensor,
    POOL_ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    HADAMARD: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Normalises and rotates one group's key, and writes it to the pool."""
    group = tl.program_id(0).to(tl.int64)
    row = tl.load(rows + group)
    layer_index = tl.load(layer).to(tl.int64)
    channel = tl.arange(0, WIDTH)[None, :]
    key = tl.load(keys + group * WIDTH + channel).to(tl.float32)
    gains = tl.load(gain + layer_index * WIDTH + channel)
    cos, sin = load_rotation(rotation + group * ROTARY, WIDTH, ROTARY)
    key = rotate(norm(key, gains, WIDTH, EPS), cos, sin)
    if HADAMARD:
        key = hadamard(key)
    if row >= 0:
        store_index_key(key, data, scales, layer_index * POOL_ROWS + row)


def compress_entries(
    projected: Array,
    state: Array | None,
    groups: Groups,
    gain: Array,
    pool: LatentPool,
    layer: Layer,
    *,
    first_column: int,
    eps: float,
    gpu: Gpu,
) -> tuple[Array, LatentPool, Array | None]:
    """Computes `compressor.compress_entries`."""
    assert pool.scales is not None
    count, ratio = groups.tokens.shape
    width = gain.shape[1]
    state_operand: Array | InPlace = gain  # a stand-in, which ratio 1 does not read
    state_rows = state_columns = 0
    if ratio > 1:
        assert state is not None
        projected = projected.astype(state.dtype)
        state_operand = InPlace(state)  # it is only read, but later writes must wait for this kernel
        _, state_rows, state_columns = state.shape
    entries, *same_state, data, scales = launch(
        compress_entry,
        projected,
        state_operand,
        *groups,
        gain,
        InPlace(pool.data),
        InPlace(pool.scales),
        scalar(layer),
        out=[jax.ShapeDtypeStruct((count, width), jnp.bfloat16)],
        grid=(count,),
        gpu=gpu,
        num_warps=max(width // 256, 1),
        COLUMNS=projected.shape[1],
        STATE_ROWS=state_rows,
        STATE_COLUMNS=state_columns,
        POOL_ROWS=pool.data.shape[1],
        FIRST_COLUMN=first_column,
        RATIO=ratio,
        WIDTH=width,
        ROTARY=2 * groups.rotation.shape[2],
        FORMAT=pool.format,
        EPS=eps,
    )
    return entries, dataclasses.replace(pool, data=data, scales=scales), same_state[0] if same_state else state


def store_index_keys(
    keys: Array, gain: Array, groups: Groups, pool: IndexPool, layer: Layer, *, eps: float, gpu: Gpu
) -> IndexPool:
    """Computes `compressor.store_index_keys`."""
    assert pool.scales is not None
    data, scales = launch(
        compress_index_key,
        keys,
        groups.rows,
        groups.rotation,
        gain,
        InPlace(pool.data),
        InPlace(pool.scales),
        scalar(layer),
        grid=(len(keys),),
        gpu=gpu,
        num_warps=1,
        POOL_ROWS=pool.data.shape[1],
        WIDTH=keys.shape[1],
        ROTARY=2 * groups.rotation.shape[2],
        HADAMARD=pool.hadamard,
        EPS=eps,
    )
    return dataclasses.replace(pool, data=data, scales=scales)
