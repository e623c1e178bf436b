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

TOGETHER_ABOVE = 512  # tokens that fill the GPU even if a block makes all four streams, and so reads its inputs once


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
    STREAMS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Makes one split of 1 or 4 new streams. `partials[token, split]` gets its share of fn's products and, in column
    31, of the sum of squares."""
    TEAM: tl.constexpr = 4 // STREAMS  # blocks that read the same channels
    split = tl.program_id(0)
    t = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    live, mixes = t[:, None] < tokens, ()
    for i in tl.static_range(5 * STREAMS):
        mixes += (tl.load(mixing + t[:, None] * 20 + i % 5 * 4 + split % TEAM + i // 5, live, 0.0),)  # type: ignore
    # The streams are exact in bf16, and two bf16 terms, in neighbouring columns, hold 16 bits of each weight.
    term, c = tl.arange(0, 64)[None, :], tl.arange(0, CHANNELS)
    fn += (tl.load(layer) * OUTPUTS + term // 2) * (4 * D) + c[:, None]
    products, squares = tl.zeros((TOKENS, 64), tl.float32), tl.zeros((TOKENS, CHANNELS), tl.float32)
    for tile in range(TEAM * D // CHANNELS // SPLITS):
        first = (tile * (SPLITS // TEAM) + split // TEAM) * CHANNELS
        at = t[:, None] * (4 * D) + first + c[None, :]
        y = tl.load(branch + t[:, None] * D + first + c[None, :], live, 0.0)
        x0, x1 = tl.load(streams + at, live, 0.0), tl.load(streams + at + D, live, 0.0)
        x2, x3 = tl.load(streams + at + 2 * D, live, 0.0), tl.load(streams + at + 3 * D, live, 0.0)
        for s in tl.static_range(STREAMS):
            stream = (split % TEAM + s) * D
            w = tl.load(fn + stream + first, term < 2 * OUTPUTS, 0.0)
            x = mixes[5 * s] * y + mixes[5 * s + 1] * x0 + mixes[5 * s + 2] * x1
            x = x + mixes[5 * s + 3] * x2 + mixes[5 * s + 4] * x3
            # The select keeps Triton from mixing in the product's layout, which sends each input through shared memory.
            x = tl.where(live, x, 0.0).to(tl.bfloat16)
            tl.store(new_streams + at + stream, x, live)
            squares += x.to(tl.float32) * x.to(tl.float32)
            products = tl.dot(x, tl.where(term % 2 == 0, w, w - to_bf16(w)).to(tl.bfloat16), products)
    partials += (t * SPLITS + split) * 32
    o = tl.arange(0, 32)[None, :]
    tl.store(partials[:, None] + o, tl.sum(products.reshape(TOKENS, 32, 2), 2), live & (o < 31))
    tl.store(partials + 31, tl.sum(squares, 1), t < tokens)


@triton.jit
def element(x: tl.tensor, i: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, x.shape[0]) == i, x, 0.0), 0)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    root = tl.rsqrt(x)  # one instruction, where a division is several
    return root * root


@triton.jit
def sinkhorn_step(divisors: tl.tuple, lines: tl.tuple, others: tl.tuple, EPS: tl.constexpr) -> tl.tuple:
    """The divisors of the rows, or of the columns, once each line is divided again by its sum plus EPS."""
    a, b, c, d = reciprocal(others[0]), reciprocal(others[1]), reciprocal(others[2]), reciprocal(others[3])
    return (
        EPS * divisors[0] + lines[0][0] * a + lines[0][1] * b + lines[0][2] * c + lines[0][3] * d,
        EPS * divisors[1] + lines[1][0] * a + lines[1][1] * b + lines[1][2] * c + lines[1][3] * d,
        EPS * divisors[2] + lines[2][0] * a + lines[2][1] * b + lines[2][2] * c + lines[2][3] * d,
        EPS * divisors[3] + lines[3][0] * a + lines[3][1] * b + lines[3][2] * c + lines[3][3] * d,
    )


@triton.jit
def softmax_row(logits: tl.tensor, FIRST: tl.constexpr, EPS: tl.constexpr) -> tl.tuple:
    a, b = element(logits, FIRST), element(logits, FIRST + 1)
    c, d = element(logits, FIRST + 2), element(logits, FIRST + 3)
    top = tl.maximum(tl.maximum(a, b), tl.maximum(c, d))
    a, b, c, d = tl.exp(a - top), tl.exp(b - top), tl.exp(c - top), tl.exp(d - top)
    share = reciprocal(a + b + c + d)
    return a * share + EPS, b * share + EPS, c * share + EPS, d * share + EPS


@triton.jit
def store_sinkhorn(out: tl.tensor, logits: tl.tensor, STEPS: tl.constexpr, EPS: tl.constexpr) -> None:
    """The matrix stays as it starts, with a divisor for each row and column: all scalars, so that the long chain of
    steps needs no exchange between threads."""
    a, b = softmax_row(logits, 8, EPS), softmax_row(logits, 12, EPS)
    c, d = softmax_row(logits, 16, EPS), softmax_row(logits, 20, EPS)
    rows = (a, b, c, d)
    columns = ((a[0], b[0], c[0], d[0]), (a[1], b[1], c[1], d[1]), (a[2], b[2], c[2], d[2]), (a[3], b[3], c[3], d[3]))
    one = tl.full((), 1.0, tl.float32)
    by_row = (one, one, one, one)
    by_column = sinkhorn_step(by_row, columns, by_row, EPS)
    for _ in range(STEPS - 1):
        by_row = sinkhorn_step(by_row, rows, by_column, EPS)
        by_column = sinkhorn_step(by_column, columns, by_row, EPS)
    for i in tl.static_range(4):
        for j in tl.static_range(4):
            tl.store(out + 4 * i + j, rows[i][j] * reciprocal(by_row[i]) * reciprocal(by_column[j]))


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
    t, index, o = tl.program_id(0).to(tl.int64), tl.load(layer), tl.arange(0, 32)
    split, i = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None], tl.arange(0, triton.next_power_of_2(D))[None, :]
    shares = tl.load(partials + (t * SPLITS + split) * 32 + o[None, :], split < SPLITS, 0.0)
    bases = tl.load(base + index * OUTPUTS + o, o < OUTPUTS, 0.0)
    scales = tl.load(scale + index * PARTS + tl.minimum(o // 4, PARTS - 1))
    at, wanted = streams + t * (4 * D) + i, (i < D) & (tl.program_id(1) == 0)
    x0, x1 = tl.load(at, wanted, 0.0), tl.load(at + D, wanted, 0.0)
    x2, x3 = tl.load(at + 2 * D, wanted, 0.0), tl.load(at + 3 * D, wanted, 0.0)
    gains = tl.load(gain + index * D + i, wanted, 0.0)

    sums = tl.sum(shares, 0)
    logits = sums * tl.rsqrt(element(sums, 31) / (4 * D) + NORM_EPS) * scales + bases
    if tl.program_id(1) == 0:
        pre = tl.sigmoid(logits) + EPS
        u = element(pre, 0) * x0 + element(pre, 1) * x1 + element(pre, 2) * x2 + element(pre, 3) * x3
        tl.store(out + t * D + i, norm(to_bf16(u), gains, D, NORM_EPS), i < D)
    elif OUTPUTS > 4:
        store_sinkhorn(mixing + t * 20 + 4, logits, STEPS, EPS)
        tl.store(mixing + t * 20 - 4 + o, 2 * tl.sigmoid(logits), (o >= 4) & (o < 8))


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
    assert gpu is not None
    tokens, _, hidden = streams.shape
    block, channels = (16, 64 if hidden % 128 else 128) if tokens <= 128 else (64, 64)
    together, stages, most = 1, 1, 256
    if tokens > TOGETHER_ABOVE and gpu.shared_memory > 2**17:
        together, channels, stages, most = 4, 32, 3, 512
    blocks, tiles = triton.cdiv(tokens, block), hidden // channels
    splits = 4 // together * max(s for s in range(1, tiles + 1) if tiles % s == 0 and (s == 1 or s * blocks <= most))
    shape = {"D": hidden, "OUTPUTS": fn.shape[1], "SPLITS": splits}
    streams, partials = launch(
        mhc_write, streams, branch, mixing, fn, scalar(layer), tokens,
        out=[streams, jax.ShapeDtypeStruct((tokens, splits, 32), jnp.float32)],
        grid=(splits, blocks), gpu=gpu, num_stages=stages, STREAMS=together, TOKENS=block, CHANNELS=channels, **shape,
    )  # fmt: skip
    x, mixing = launch(
        mhc_read, streams, partials, base, scale, gain, scalar(layer), out=[branch, mixing],
        grid=(tokens, 2), gpu=gpu, num_warps=8 if tokens <= 256 else 4,
        PARTS=scale.shape[1], STEPS=sinkhorn_steps, EPS=eps, NORM_EPS=norm_eps, **shape,
    )  # fmt: skip
    return streams, x, mixing
