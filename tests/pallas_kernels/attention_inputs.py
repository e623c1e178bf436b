"""Inputs for the attention tests, and a float64 oracle that shares no code with the op."""

import jax
import ml_dtypes
import numpy as np

from pallas_kernels.attention import Keys
from pallas_kernels.pools import LatentPool
from tests.pallas_kernels.gemm_support import E2M1

ROWS, ROTARY = 700, 64


def packed_pool(rng, width, exponents):
    """Three layers of NaN bits, with real rows at the odd places of the middle one; and that layer's values."""
    plain = width - ROTARY
    codes = (rng.standard_normal((ROWS, plain)) * 64 * rng.choice([1, 1e-4], (ROWS, plain), p=[0.9, 0.1])).clip(
        -448, 448
    )
    codes = codes.astype(ml_dtypes.float8_e4m3fn)
    scales = rng.integers(*exponents, (ROWS, 8), np.uint8, endpoint=True)
    rotary = (rng.standard_normal((ROWS, ROTARY)) * 2.0 ** (exponents[1] - 122)).astype(ml_dtypes.bfloat16)
    data, all_scales = np.full((3, ROWS, plain + 2 * ROTARY), 255, np.uint8), np.full((3, ROWS, 8), 255, np.uint8)
    data[1, 1::2] = np.concatenate([codes.view(np.uint8), rotary.view(np.uint8)], 1)[1::2]
    all_scales[1, 1::2] = scales[1::2]
    values = codes.astype(np.float64) * np.repeat(2.0 ** (scales[:, : plain // 64] - 127.0), 64, 1)
    pool = LatentPool(data, all_scales, True)
    return pool, np.concatenate([values, rotary.astype(np.float64)], 1)


def v41_pool(rng, width, exponents, format):
    """Does what `packed_pool` does for V4.1's formats. Every code occurs, and so do subnormal NVFP4 scales."""
    if format == "mxfp8":
        codes = (rng.standard_normal((ROWS, width)) * 64 * rng.choice([1, 1e-4], (ROWS, width), p=[0.9, 0.1])).clip(
            -448, 448
        )
        codes = codes.astype(ml_dtypes.float8_e4m3fn)
        scales = rng.integers(*exponents, (ROWS, width // 32), np.uint8, endpoint=True)
        values = codes.astype(np.float64) * np.repeat(2.0 ** (scales - 127.0), 32, 1)
        codes = codes.view(np.uint8)
    else:
        codes = rng.integers(0, 16, (ROWS, width), np.uint8)
        scales = rng.integers(1, 60, (ROWS, width // 16), np.uint8)
        values = E2M1[codes] * np.repeat(scales.view(ml_dtypes.float8_e4m3fn).astype(np.float64), 16, 1)
        codes = codes[:, : width // 2] | codes[:, width // 2 :] << 4
    scales = scales.reshape(ROWS, width // 64, -1).swapaxes(1, 2).reshape(ROWS, -1)
    data, all_scales = np.full((3, *codes.shape), 255, np.uint8), np.full((3, *scales.shape), 255, np.uint8)
    data[1, 1::2], all_scales[1, 1::2] = codes[1::2], scales[1::2]
    return LatentPool(data, all_scales, True, format=format), values


def make_problem(
    window_counts,
    counts,
    *,
    keys,
    window=128,
    heads=64,
    width=512,
    exponents=(120, 122),
    fused=True,
    sharpness=1,
    v41=False,
):
    """The op's arguments and the result that they should give. Tokens without keys have NaN queries."""
    rng, tokens = np.random.default_rng(0), len(window_counts)
    key_sets, values = [], [[] for _ in range(tokens)]
    for size, sizes, format in [(window, window_counts, "mxfp8"), (keys, counts, "nvfp4")][: 2 if keys else 1]:
        pool, rows = v41_pool(rng, width, exponents, format) if v41 else packed_pool(rng, width, exponents)
        indices = 2 * rng.integers(ROWS // 2, size=(tokens, size), dtype=np.int32) + 1
        indices[(np.arange(size) >= np.array(sizes)[:, None]) | (rng.random(indices.shape) < 0.03)] = -1
        key_sets.append(Keys(pool, np.int32(1), indices, np.array(sizes, np.int32)))
        for token, chosen in enumerate(indices):
            values[token].append(rows[chosen[chosen >= 0]])
    size = 3 if fused and not v41 else sharpness * 2.0 ** (122 - exponents[1])
    q = (rng.standard_normal((tokens, heads, width), np.float32) * size).astype(ml_dtypes.bfloat16)
    sinks = 3 * rng.standard_normal((3, heads), np.float32)
    sinks[:, 1] = -np.inf
    angles = rng.uniform(0, 2 * np.pi, (tokens, ROTARY // 2))

    def turn(x, angle):
        pairs = (x[:, -ROTARY::2] + 1j * x[:, -ROTARY + 1 :: 2]) * np.exp(1j * angle)
        return np.concatenate([x[:, :-ROTARY], np.ascontiguousarray(pairs).view(np.float64)], 1)

    expected = np.zeros(q.shape)
    for token in range(tokens):
        v, query = np.concatenate(values[token]), q[token].astype(np.float64)
        if not len(v):
            q[token] = np.nan
            continue
        if fused:
            query = turn(query if v41 else query / np.sqrt((query**2).mean(1, keepdims=True) + 1e-6), angles[token])
        logits = np.concatenate([query @ v.T / np.sqrt(width), sinks[1][:, None]], 1)
        weights = np.exp(logits - logits.max(1, keepdims=True))
        out = weights[:, :-1] @ v / weights.sum(1, keepdims=True)
        expected[token] = turn(out, -angles[token]) if fused else out
    rotation = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32) if fused else None
    arguments = {"q": q, "window": key_sets[0], "compressed": key_sets[1] if keys else None}
    return jax.device_put(arguments | {"sinks": sinks, "rotation": rotation}), expected


def assert_close(got, expected, tolerance=6.7e-3):
    """Bounds each token's relative error, so a token without keys must be exactly zero."""
    errors = np.linalg.norm(np.asarray(got).astype(np.float64) - expected, axis=(1, 2))
    bounds = tolerance * np.linalg.norm(expected, axis=(1, 2))
    wrong = np.flatnonzero(~(errors <= bounds))
    assert not len(wrong), (
        f"tokens {wrong[:8]} of {len(wrong)} are off by {errors[wrong[:8]]}, past {bounds[wrong[:8]]}"
    )
