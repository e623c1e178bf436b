"""The latents' norms and the sliding window's KV cache write, in Triton.

It is one launch with two programs for each token, so that the query latent and the key do not wait for each other.
"""

import dataclasses
from typing import Any

import jax
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.backend import Gpu
from pallas_kernels.gemm.fp8.layout import row_words
from pallas_kernels.gemm.fp8.quantize_triton import store_whole_row
from pallas_kernels.pools import LatentPool, Layer
from pallas_kernels.triton_launch import InPlace, launch, scalar
from pallas_kernels.triton_rows import load_resident, load_rotation, norm, rotate, store_latent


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
    quantized: tl.tensor,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    FORMAT: tl.constexpr,
    QUANTIZE: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Handles one token's query latent, or its key, by the program's second index."""
    token = tl.program_id(0).to(tl.int64)
    layer_index = tl.load(layer).to(tl.int64)
    projected += token * (RANK + WIDTH)
    if tl.program_id(1) == 0:
        i = tl.arange(0, triton.next_power_of_2(RANK))[None, :]
        query = tl.load(projected + i, i < RANK, 0.0).to(tl.float32)
        destination = out + token * RANK + i
        query_gains = load_resident(query_gain + layer_index * RANK + i, i < RANK)
        latent = norm(query, query_gains, RANK, EPS).to(tl.bfloat16)
        tl.store(destination, latent, i < RANK)
        if QUANTIZE:
            store_whole_row(quantized, token, latent, RANK)
    else:
        row = tl.load(rows + token)
        channel = tl.arange(0, WIDTH)[None, :]
        key = tl.load(projected + RANK + channel).to(tl.float32)
        key_gains = load_resident(key_gain + layer_index * WIDTH + channel)
        cos, sin = load_rotation(rotation + token * ROTARY, WIDTH, ROTARY)
        key = rotate(norm(key, key_gains, WIDTH, EPS), cos, sin)
        if row >= 0:
            store_latent(key, data, scales, layer_index * pool_rows + row, ROTARY, FORMAT)


def store_latents(
    projected: Array,
    query_gain: Array,
    key_gain: Array,
    rotation: Array,
    pool: LatentPool,
    layer: Layer,
    rows: Array,
    *,
    eps: float,
    quantize: bool,
    gpu: Gpu,
) -> Any:
    """Computes `latent.store_latents`, or with `quantize` `latent.store_and_quantize_latents`."""
    assert pool.scales is not None
    tokens = len(projected)
    rank = query_gain.shape[1]
    latent, quantized, data, scales = launch(
        window_write,
        projected,
        query_gain,
        key_gain,
        rotation,
        InPlace(pool.data),
        InPlace(pool.scales),
        scalar(layer),
        rows,
        pool.data.shape[1],
        out=[
            jax.ShapeDtypeStruct((tokens, width), projected.dtype)
            for width in (rank, row_words(rank) if quantize else 1)
        ],
        grid=(tokens, 2),
        gpu=gpu,
        num_warps=2,
        RANK=rank,
        WIDTH=key_gain.shape[1],
        ROTARY=pool.rotary,
        FORMAT=pool.format,
        QUANTIZE=quantize,
        EPS=eps,
    )
    pool = dataclasses.replace(pool, data=data, scales=scales)
    return (latent, pool, quantized) if quantize else (latent, pool)
