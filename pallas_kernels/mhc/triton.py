"""Two launches: the first spreads a token's channels over many blocks, and the second needs their sum."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.backend import Gpu
from pallas_kernels.pools import Layer
from pallas_kernels.triton_launch import launch, scalar
from pallas_kernels.triton_rows import norm, to_bf16

CHANNELS = 64  # of each stream, per tile


@triton.jit
def mhc_write(
    streams: tl.tensor,
    branch: tl.tensor,
    mixing: tl.tensor,
    fn: tl.tensor,
    layer: tl.tensor,
    tokens: int,
    new_streams: tl.tensor,
    partials: tl.tensor,
    D: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """`partials[token, split]` gets this split's share of fn's products, and of the sum of squares in column 31."""
    split = tl.program_id(0)
    t = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    live, o, c = t < tokens, tl.arange(0, 32)[None, :], tl.arange(0, CHANNELS)
    fn += (tl.load(layer) * OUTPUTS + o) * (4 * D) + c[:, None]
    products, squares = tl.zeros((TOKENS, 32), tl.float32), tl.zeros((TOKENS, CHANNELS), tl.float32)
    for tile in range(D // CHANNELS // SPLITS):
        first = (tile * SPLITS + split) * CHANNELS
        at = t * (4 * D) + first + c[None, :]
        y = tl.load(branch + t * D + first + c[None, :], live, 0.0)
        x0, x1 = tl.load(streams + at, live, 0.0), tl.load(streams + at + D, live, 0.0)
        x2, x3 = tl.load(streams + at + 2 * D, live, 0.0), tl.load(streams + at + 3 * D, live, 0.0)
        new = ()
        for j in tl.static_range(4):
            weights = mixing + t * 20 + j
            x = tl.load(weights, live, 0.0) * y + tl.load(weights + 4, live, 0.0) * x0
            x += tl.load(weights + 8, live, 0.0) * x1 + tl.load(weights + 12, live, 0.0) * x2
            x = (x + tl.load(weights + 16, live, 0.0) * x3).to(tl.bfloat16)
            new = new + ((x, tl.load(fn + j * D + first, o < OUTPUTS, 0.0)),)  # type: ignore[assignment]  # noqa: RUF005
        # No load may move above a store, so all of them come first.
        for j in tl.static_range(4):
            x, w = new[j]  # type: ignore[misc]
            tl.store(new_streams + at + j * D, x, live)
            squares += x.to(tl.float32) * x.to(tl.float32)
            # The streams are exact in bf16, and two bf16 terms hold 16 bits of each weight.
            high = w.to(tl.bfloat16)
            products = tl.dot(x, (w - high).to(tl.bfloat16), tl.dot(x, high, products))
    tl.store(partials + (t * SPLITS + split) * 32 + o, tl.where(o == 31, tl.sum(squares, 1)[:, None], products), live)


@triton.jit
def logits_of(
    partials: tl.tensor, base: tl.tensor, scale: tl.tensor, o: tl.tensor, D: tl.constexpr, SPLITS: tl.constexpr,
    NORM_EPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    split = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None]
    products = tl.sum(tl.load(partials + split * 32 + o[None, :], split < SPLITS, 0.0), 0)
    squares = tl.sum(tl.load(partials + split * 32 + 31 + 0 * o[None, :], split < SPLITS, 0.0), 0)
    return products * tl.rsqrt(squares / (4 * D) + NORM_EPS) * tl.load(scale) + tl.load(base + o)


@triton.jit
def mhc_read(
    streams: tl.tensor,
    partials: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    layer: tl.tensor,
    out: tl.tensor,
    mixing: tl.tensor,
    D: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    STEPS: tl.constexpr,
    EPS: tl.constexpr,
    NORM_EPS: tl.constexpr,
) -> None:
    """Sinkhorn's long chain runs in a block of its own, beside the one that makes the sub-layer's input."""
    t, index, four = tl.program_id(0).to(tl.int64), tl.load(layer), tl.arange(0, 4)
    partials += t * SPLITS * 32
    base += index * OUTPUTS
    scale += index * PARTS
    if tl.program_id(1) == 0:
        i = tl.arange(0, triton.next_power_of_2(D))[None, :]
        at = streams + t * (4 * D) + i
        x0, x1 = tl.load(at, i < D, 0.0), tl.load(at + D, i < D, 0.0)
        x2, x3 = tl.load(at + 2 * D, i < D, 0.0), tl.load(at + 3 * D, i < D, 0.0)
        pre = tl.sigmoid(logits_of(partials, base, scale, four, D, SPLITS, NORM_EPS)) + EPS
        u = tl.sum(tl.where(four == 0, pre, 0.0)) * x0 + tl.sum(tl.where(four == 1, pre, 0.0)) * x1
        u += tl.sum(tl.where(four == 2, pre, 0.0)) * x2 + tl.sum(tl.where(four == 3, pre, 0.0)) * x3
        tl.store(out + t * D + i, norm(to_bf16(u), gain + index * D, D, NORM_EPS), i < D)
    elif OUTPUTS > 4:
        post = logits_of(partials, base, scale + 1, 4 + four, D, SPLITS, NORM_EPS)
        a = logits_of(partials, base, scale + 2, 8 + tl.arange(0, 16), D, SPLITS, NORM_EPS).reshape(4, 4)
        c = tl.exp(a - tl.max(a, 1)[:, None])
        c = c / tl.sum(c, 1)[:, None] + EPS
        c /= tl.sum(c, 0)[None, :] + EPS
        for _ in range(STEPS - 1):
            c /= tl.sum(c, 1)[:, None] + EPS
            c /= tl.sum(c, 0)[None, :] + EPS
        tl.store(mixing + t * 20 + four, 2 * tl.sigmoid(post))
        tl.store(mixing + t * 20 + 4 + 4 * four[:, None] + four[None, :], c)


def hyper_connect(
    streams: Array,
    branch: Array,
    mixing: Array,
    fn: Array,
    base: Array,
    scale: Array,
    gain: Array,
    layer: Layer,
    sinkhorn_steps: int,
    eps: float,
    norm_eps: float,
    gpu: Gpu | None,
) -> tuple[Array, Array, Array]:
    tokens, _, hidden = streams.shape
    block = 16 if tokens <= 256 else 32
    blocks, tiles = triton.cdiv(tokens, block), hidden // CHANNELS
    splits = max(s for s in range(1, tiles + 1) if tiles % s == 0 and (s == 1 or s * blocks <= 1024))
    shape = {"D": hidden, "OUTPUTS": fn.shape[1], "SPLITS": splits}
    streams, partials = launch(
        mhc_write, streams, branch, mixing, fn, scalar(layer), tokens,
        out=[streams, jax.ShapeDtypeStruct((tokens, splits, 32), jnp.float32)],
        grid=(splits, blocks), gpu=gpu, num_stages=1, TOKENS=block, CHANNELS=CHANNELS, **shape,
    )  # fmt: skip
    x, mixing = launch(
        mhc_read, streams, partials, base, scale, gain, scalar(layer), out=[branch, mixing],
        grid=(tokens, 2), gpu=gpu, num_warps=8 if tokens <= 256 else 4,
        PARTS=scale.shape[1], STEPS=sinkhorn_steps, EPS=eps, NORM_EPS=norm_eps, **shape,
    )  # fmt: skip
    return streams, x, mixing
