import dataclasses

import jax
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.backend import Gpu
from pallas_kernels.pools import LatentPool, Layer
from pallas_kernels.triton_launch import InPlace, launch, scalar
from pallas_kernels.triton_rows import load_rotation, norm, rotate, store_latent


@triton.jit
def window_write(
    projected: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    rotation: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    layer: tl.tensor,
    rows: tl.tensor,
    pool_rows: int,
    out: tl.tensor,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    t, index = tl.program_id(0).to(tl.int64), tl.load(layer).to(tl.int64)
    projected += t * (RANK + WIDTH)
    if tl.program_id(1) == 0:
        i = tl.arange(0, triton.next_power_of_2(RANK))[None, :]
        query = tl.load(projected + i, i < RANK, 0.0).to(tl.float32)
        tl.store(out + t * RANK + i, norm(query, tl.load(query_gain + index * RANK + i, i < RANK), RANK, EPS), i < RANK)
    else:
        row, c = tl.load(rows + t), tl.arange(0, WIDTH)[None, :]
        key, gain = tl.load(projected + RANK + c).to(tl.float32), tl.load(key_gain + index * WIDTH + c)
        cos, sin = load_rotation(rotation + t * ROTARY, WIDTH, ROTARY)
        key = rotate(norm(key, gain, WIDTH, EPS), cos, sin)
        if row >= 0:
            store_latent(key, data, scales, index * pool_rows + row, ROTARY)


def store_latents(
    projected: Array,
    query_gain: Array,
    key_gain: Array,
    rotation: Array,
    pool: LatentPool,
    layer: Layer,
    rows: Array,
    eps: float,
    gpu: Gpu | None,
) -> tuple[Array, LatentPool]:
    assert pool.scales is not None
    tokens, rank = len(projected), query_gain.shape[1]
    latent, data, scales = launch(
        window_write, projected, query_gain, key_gain, rotation, InPlace(pool.data), InPlace(pool.scales),
        scalar(layer), rows, pool.data.shape[1], out=[jax.ShapeDtypeStruct((tokens, rank), projected.dtype)],
        grid=(tokens, 2), gpu=gpu, num_warps=2, RANK=rank, WIDTH=key_gain.shape[1], ROTARY=pool.rotary, EPS=eps,
    )  # fmt: skip
    return latent, dataclasses.replace(pool, data=data, scales=scales)
