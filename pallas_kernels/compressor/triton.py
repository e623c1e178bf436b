import dataclasses

import triton
import triton.language as tl
from jax import Array

from pallas_kernels.backend import Gpu
from pallas_kernels.compressor.reference import Groups
from pallas_kernels.pools import IndexPool, Layer, Pool
from pallas_kernels.triton_launch import InPlace, launch, scalar
from pallas_kernels.triton_rows import hadamard, load_rotation, norm, rotate, store_index_key, store_latent, to_bf16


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
    FIRST: tl.constexpr,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    MEMBERS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    INDEX_KEY: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    CHANNELS: tl.constexpr = SPAN // RATIO * WIDTH
    group = tl.program_id(0)
    row, index = tl.load(rows + group), tl.load(layer).to(tl.int64)
    members = group * SPAN + tl.arange(0, MEMBERS)[:, None]
    token, old = tl.load(tokens + members), tl.load(stored + members)
    if row < 0:
        return
    gains = tl.load(gain + index * WIDTH + tl.arange(0, WIDTH)[None, :])
    cos, sin = load_rotation(rotation + group * ROTARY, WIDTH, ROTARY)
    top = tl.full((WIDTH,), -1e30, tl.float32)
    total, pooled = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.float32)
    for start in range(0, SPAN, MEMBERS):
        member = start + tl.arange(0, MEMBERS)[:, None]
        channel = member // RATIO * WIDTH + tl.arange(0, WIDTH)[None, :]
        new_at = projected + token.to(tl.int64) * COLUMNS
        at = tl.where(token >= 0, new_at, state + (index * state_rows + old) * STATE_COLUMNS) + FIRST + channel
        exists = (token >= 0) | (old >= 0)
        values, gates = tl.load(at, exists, 0.0), tl.load(at + CHANNELS, exists, float("-inf"))
        gates += tl.load(ape + (index * RATIO + member % RATIO) * CHANNELS + channel)
        if SPAN > MEMBERS:
            ahead = members + (start + MEMBERS) % SPAN
            token, old = tl.load(tokens + ahead), tl.load(stored + ahead)
        new_top = tl.maximum(top, tl.max(gates, 0))
        shrink, weights = tl.exp(top - new_top), tl.exp(gates - new_top[None, :])
        top, total, pooled = new_top, total * shrink + tl.sum(weights, 0), pooled * shrink + tl.sum(weights * values, 0)
    entry = rotate(norm(to_bf16(pooled / total)[None, :], gains, WIDTH, EPS), cos, sin)
    if INDEX_KEY:
        store_index_key(hadamard(entry), data, scales, index * pool_rows + row)
    else:
        store_latent(entry, data, scales, index * pool_rows + row, ROTARY)


def compress[P: Pool](
    projected: Array,
    state: Array,
    groups: Groups,
    ape: Array,
    gain: Array,
    pool: P,
    layer: Layer,
    first_column: int,
    eps: float,
    gpu: Gpu | None,
) -> tuple[P, Array]:
    assert pool.scales is not None
    count, span = groups.tokens.shape
    state, data, scales = launch(
        compress_group, projected, InPlace(state), *groups, ape, gain, InPlace(pool.data), InPlace(pool.scales),
        scalar(layer), state.shape[1], pool.data.shape[1],
        grid=(count,), gpu=gpu, num_warps=max(gain.shape[1] // 128, 1) * (1 if span <= 8 else 2), num_stages=1,
        COLUMNS=projected.shape[1], STATE_COLUMNS=state.shape[2], FIRST=first_column,
        RATIO=ape.shape[1], SPAN=span, MEMBERS=min(span, 16),
        WIDTH=gain.shape[1], ROTARY=2 * groups.rotation.shape[2], INDEX_KEY=isinstance(pool, IndexPool), EPS=eps,
    )  # fmt: skip
    return dataclasses.replace(pool, data=data, scales=scales), state
