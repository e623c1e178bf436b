"""The hyper-connections in Triton, for four streams, as three launches.

`mhc_write` computes the new streams. While it has them in registers, it also multiplies them by `fn` and sums their
squares. That GEMM has at most 24 outputs and a K of four times the hidden size, so it is split-K: each block takes some
of the channels, and writes a row of 32 partial sums for each token. Columns 0 to 23 of the row are for the logits, and
column 31 for the sum of squares.

`mhc_read` adds up those rows and so gets the logits, from which it makes the next sub-layer's input. In V4.1 it is
given its weights instead, and needs no logits. So in decoding, `mhc_read_ahead` takes its place and runs beside
`mhc_write`, and the next sub-layer waits for one launch.

`mhc_mix` turns the same logits into a token's `mixing`, which is 20 floats: 4 write weights and then the 4 x 4 matrix.
Sinkhorn's iteration is a long chain of steps. As a launch of its own, it runs beside the sub-layer.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.backend import Gpu
from pallas_kernels.gemm.fp8.layout import row_words
from pallas_kernels.gemm.fp8.quantize_triton import store_whole_row
from pallas_kernels.pools import Layer
from pallas_kernels.triton_launch import launch, scalar
from pallas_kernels.triton_rows import load_resident, norm, to_bf16

# With more tokens than this, a block makes all four streams of 64 tokens, and so reads its inputs only once.
TOGETHER_ABOVE = 64
_MAX_BLOCKS = 256  # about two for each SM
# Up to here a step is bound by latency, and the SMs have time to make the new streams twice.
READ_AHEAD_UP_TO = 64


@triton.jit
def truncate_to_bf16(x: tl.tensor) -> tl.tensor:
    """Drops the bits of a float32 that bf16 lacks, which is cheaper than rounding."""
    return (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)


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
    """Computes one split of the channels of STREAMS new streams, which is 1 or 4, for TOKENS tokens."""
    STREAM_BLOCKS: tl.constexpr = 4 // STREAMS  # blocks that read the same channels
    split = tl.program_id(0)
    token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    is_token = token[:, None] < tokens
    # Five weights for each new stream: the branch's, and then those of the four old streams.
    mixes = ()
    for i in tl.static_range(5 * STREAMS):
        mix = tl.load(mixing + token[:, None] * 20 + i % 5 * 4 + split % STREAM_BLOCKS + i // 5, is_token, 0.0)
        mixes += (mix,)  # type: ignore
    # The GEMM runs on the bf16 tensor cores. The streams are exact in bf16, and each float32 weight is split into a
    # high and a low bf16 term, which together hold 16 of its bits.
    column = tl.arange(0, 32)[None, :]
    channel = tl.arange(0, CHANNELS)
    fn += (tl.load(layer) * OUTPUTS + column) * (4 * D) + channel[:, None]
    acc = tl.zeros((TOKENS, 32), tl.float32)
    squares = tl.zeros((TOKENS, CHANNELS // 8), tl.float32)  # a thread holds 8 channels, and one sum for them
    for tile in range(STREAM_BLOCKS * D // CHANNELS // SPLITS):
        first_channel = (tile * (SPLITS // STREAM_BLOCKS) + split // STREAM_BLOCKS) * CHANNELS
        offset = token[:, None] * (4 * D) + first_channel + channel[None, :]
        y = tl.load(branch + token[:, None] * D + first_channel + channel[None, :], is_token, 0.0)
        x0 = tl.load(streams + offset, is_token, 0.0)
        x1 = tl.load(streams + offset + D, is_token, 0.0)
        x2 = tl.load(streams + offset + 2 * D, is_token, 0.0)
        x3 = tl.load(streams + offset + 3 * D, is_token, 0.0)
        ws = ()  # all loaded now, since the compiler moves no load above a store
        for s in tl.static_range(STREAMS):
            ws += (tl.load(fn + (split % STREAM_BLOCKS + s) * D + first_channel, column < OUTPUTS, 0.0),)  # type: ignore
        for s in tl.static_range(STREAMS):
            stream_offset = (split % STREAM_BLOCKS + s) * D
            w = ws[s]  # type: ignore
            x = mixes[5 * s] * y + mixes[5 * s + 1] * x0 + mixes[5 * s + 2] * x1
            x = x + mixes[5 * s + 3] * x2 + mixes[5 * s + 4] * x3
            # The select keeps Triton from mixing in the dot's layout, which sends each input through shared memory.
            x = tl.where(is_token, x, 0.0).to(tl.bfloat16)
            tl.store(new_streams + offset + stream_offset, x, is_token)
            squares += tl.sum((x.to(tl.float32) * x.to(tl.float32)).reshape(TOKENS, CHANNELS // 8, 8), 2)
            high = truncate_to_bf16(w)
            acc = tl.dot(x, high.to(tl.bfloat16), tl.dot(x, (w - high).to(tl.bfloat16), acc))
    partials += (token * SPLITS + split) * 32
    tl.store(partials[:, None] + column, acc, is_token & (column < 31))
    tl.store(partials + 31, tl.sum(squares, 1), token < tokens)


@triton.jit
def element(x: tl.tensor, i: tl.constexpr) -> tl.tensor:
    """Returns `x[i]`, which Triton cannot index."""
    return tl.sum(tl.where(tl.arange(0, x.shape[0]) == i, x, 0.0), 0)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Returns `1 / x` for a positive x. The rsqrt is one instruction, where a division is several."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def sinkhorn_step(divisors: tl.tuple, lines: tl.tuple, others: tl.tuple, EPS: tl.constexpr) -> tl.tuple:
    """Normalises the rows, or the columns, and returns their new divisors.

    `lines` holds those rows or columns of the first matrix, `divisors` their divisors so far, and `others` the divisors
    of the other direction.
    """
    a, b, c, d = reciprocal(others[0]), reciprocal(others[1]), reciprocal(others[2]), reciprocal(others[3])
    return (
        EPS * divisors[0] + lines[0][0] * a + lines[0][1] * b + lines[0][2] * c + lines[0][3] * d,
        EPS * divisors[1] + lines[1][0] * a + lines[1][1] * b + lines[1][2] * c + lines[1][3] * d,
        EPS * divisors[2] + lines[2][0] * a + lines[2][1] * b + lines[2][2] * c + lines[2][3] * d,
        EPS * divisors[3] + lines[3][0] * a + lines[3][1] * b + lines[3][2] * c + lines[3][3] * d,
    )


@triton.jit
def softmax_row(logits: tl.tensor, FIRST: tl.constexpr, EPS: tl.constexpr) -> tl.tuple:
    """Returns the softmax of the four logits from FIRST, plus EPS, as scalars."""
    a, b = element(logits, FIRST), element(logits, FIRST + 1)
    c, d = element(logits, FIRST + 2), element(logits, FIRST + 3)
    row_max = tl.maximum(tl.maximum(a, b), tl.maximum(c, d))
    a, b, c, d = tl.exp(a - row_max), tl.exp(b - row_max), tl.exp(c - row_max), tl.exp(d - row_max)
    inverse_sum = reciprocal(a + b + c + d)
    return a * inverse_sum + EPS, b * inverse_sum + EPS, c * inverse_sum + EPS, d * inverse_sum + EPS


@triton.jit
def store_sinkhorn(out: tl.tensor, logits: tl.tensor, STEPS: tl.constexpr, EPS: tl.constexpr) -> None:
    """Runs Sinkhorn's iteration on logits 8 to 23, and stores the 4 x 4 result.

    The matrix stays as it starts, and the steps update a divisor for each row and each column. All of them are scalars,
    so that the long chain of steps needs no exchange between threads.
    """
    a, b = softmax_row(logits, 8, EPS), softmax_row(logits, 12, EPS)
    c, d = softmax_row(logits, 16, EPS), softmax_row(logits, 20, EPS)
    rows = (a, b, c, d)
    columns = ((a[0], b[0], c[0], d[0]), (a[1], b[1], c[1], d[1]), (a[2], b[2], c[2], d[2]), (a[3], b[3], c[3], d[3]))
    one = tl.full((), 1.0, tl.float32)
    row_divisors = (one, one, one, one)
    column_divisors = sinkhorn_step(row_divisors, columns, row_divisors, EPS)
    for _ in range(STEPS - 1):
        row_divisors = sinkhorn_step(row_divisors, rows, column_divisors, EPS)
        column_divisors = sinkhorn_step(column_divisors, columns, row_divisors, EPS)
    for i in tl.static_range(4):
        for j in tl.static_range(4):
            tl.store(out + 4 * i + j, rows[i][j] * reciprocal(row_divisors[i]) * reciprocal(column_divisors[j]))


@triton.jit
def load_logits(
    token: tl.tensor,
    partials: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    layer_index: tl.tensor,
    D: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    NORM_EPS: tl.constexpr,
) -> tl.tensor:
    """Returns the logits of a token, in the first OUTPUTS of 32 columns."""
    column = tl.arange(0, 32)
    split = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None]
    partial_sums = tl.load(partials + (token * SPLITS + split) * 32 + column[None, :], split < SPLITS, 0.0)
    bases = load_resident(base + layer_index * OUTPUTS + tl.minimum(column, OUTPUTS - 1))
    scales = load_resident(scale + layer_index * PARTS + tl.minimum(column // 4, PARTS - 1))
    # The streams' RMS norm is one factor for each token, so it can be applied after the GEMM.
    sums = tl.sum(partial_sums, 0)
    return sums * tl.rsqrt(element(sums, 31) / (4 * D) + NORM_EPS) * scales + bases


@triton.jit
def mhc_read(
    streams: tl.tensor,
    partials: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    gain: tl.tensor,
    layer: tl.tensor,
    read: tl.tensor,
    out: tl.tensor,
    quantized: tl.tensor,
    D: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    DELAYED: tl.constexpr,
    QUANTIZE: tl.constexpr,
    EPS: tl.constexpr,
    NORM_EPS: tl.constexpr,
) -> None:
    """Makes one token's input for the next sub-layer. If DELAYED, it weighs the streams by `read`."""
    token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)  # the last streams written are still in L2
    layer_index = tl.load(layer)
    channel = tl.arange(0, triton.next_power_of_2(D))[None, :]
    source = streams + token * (4 * D) + channel
    x0 = tl.load(source, channel < D, 0.0)
    x1 = tl.load(source + D, channel < D, 0.0)
    x2 = tl.load(source + 2 * D, channel < D, 0.0)
    x3 = tl.load(source + 3 * D, channel < D, 0.0)
    gains = load_resident(gain + layer_index * D + channel, channel < D)
    if DELAYED:
        weights = tl.load(read + token * 4 + tl.arange(0, 4))
    else:
        logits = load_logits(token, partials, base, scale, layer_index, D, OUTPUTS, PARTS, SPLITS, NORM_EPS)
        weights = tl.sigmoid(logits) + EPS
    x = element(weights, 0) * x0 + element(weights, 1) * x1 + element(weights, 2) * x2 + element(weights, 3) * x3
    x = norm(to_bf16(x), gains, D, NORM_EPS).to(tl.bfloat16)
    tl.store(out + token * D + channel, x, channel < D)
    if QUANTIZE:
        store_whole_row(quantized, token, x, D)


@triton.jit
def mhc_read_ahead(
    streams: tl.tensor,
    branch: tl.tensor,
    mixing: tl.tensor,
    read: tl.tensor,
    gain: tl.tensor,
    layer: tl.tensor,
    out: tl.tensor,
    D: tl.constexpr,
    CHUNK: tl.constexpr,
    NORM_EPS: tl.constexpr,
) -> None:
    """Does what a DELAYED `mhc_read` does, but makes the new streams for itself from the old ones.

    It holds the channels in chunks, since one tensor of 5120 would be padded to 8192.
    """
    CHUNKS: tl.constexpr = D // CHUNK
    token = tl.program_id(0).to(tl.int64)
    layer_index = tl.load(layer)
    channel = tl.arange(0, CHUNK)
    sources = ()  # for each chunk, the branch and then the four streams
    for i in tl.static_range(5 * CHUNKS):
        row = branch + token * D if i % 5 == 0 else streams + (token * 4 + i % 5 - 1) * D
        sources += (tl.load(row + i // 5 * CHUNK + channel),)  # type: ignore
    weights = ()  # the 20 of `mixing`, and then the 4 of `read`
    for i in tl.static_range(24):
        weights += (tl.load(mixing + token * 20 + i if i < 20 else read + token * 4 + i - 20),)  # type: ignore
    gains = ()
    for c in tl.static_range(CHUNKS):
        gains += (load_resident(gain + layer_index * D + c * CHUNK + channel),)  # type: ignore

    chunks = ()
    squares = tl.zeros((CHUNK,), tl.float32)
    for c in tl.static_range(CHUNKS):
        x = tl.zeros((CHUNK,), tl.float32)
        for j in tl.static_range(4):
            stream = weights[j] * sources[5 * c]  # type: ignore
            for i in tl.static_range(1, 5):
                stream += weights[4 * i + j] * sources[5 * c + i]
            x += weights[20 + j] * to_bf16(stream)
        x = to_bf16(x)
        squares += x * x
        chunks += (x,)  # type: ignore
    inverse_rms = tl.rsqrt(tl.sum(squares, 0) / D + NORM_EPS)
    for c in tl.static_range(CHUNKS):
        tl.store(out + token * D + c * CHUNK + channel, chunks[c] * inverse_rms * gains[c])


@triton.jit
def mhc_mix(
    partials: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    layer: tl.tensor,
    mixing: tl.tensor,
    read: tl.tensor,
    D: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    SPLITS: tl.constexpr,
    STEPS: tl.constexpr,
    EPS: tl.constexpr,
    NORM_EPS: tl.constexpr,
) -> None:
    """Makes one token's mixing weights, and the read weights that V4.1's next hyper-connection uses."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, 32)
    logits = load_logits(token, partials, base, scale, tl.load(layer), D, OUTPUTS, PARTS, SPLITS, NORM_EPS)
    tl.store(read + token * 4 + column, tl.sigmoid(logits) + EPS, column < 4)
    if OUTPUTS > 4:
        store_sinkhorn(mixing + token * 20 + 4, logits, STEPS, EPS)
        tl.store(mixing + token * 20 - 4 + column, 2 * tl.sigmoid(logits), (column >= 4) & (column < 8))


class _WriteTiling(NamedTuple):
    """How `mhc_write` is launched."""

    tokens: int  # in a block
    channels: int  # in one step of a block's loop
    streams: int  # that a block makes
    splits: int  # blocks for each token, over channels and streams
    stages: int


def _write_tiling(tokens: int, hidden: int, gpu: Gpu) -> _WriteTiling:
    if tokens > TOGETHER_ABOVE and gpu.shared_memory > 2**17:
        tiling = _WriteTiling(tokens=64, channels=32, streams=4, splits=1, stages=3)
    elif 16 < tokens <= 32:  # blocks of one stream would be too many to run at once, and blocks of 64 tokens too few
        tiling = _WriteTiling(tokens=16, channels=32, streams=4, splits=1, stages=1)
    elif tokens <= 128 and hidden % 128 == 0:
        tiling = _WriteTiling(tokens=16, channels=128, streams=1, splits=4, stages=1)
    else:
        tiling = _WriteTiling(tokens=16 if tokens <= 128 else 64, channels=64, streams=1, splits=4, stages=1)
    # Split the channels as finely as divides them evenly, within `_MAX_BLOCKS` for each of the splits so far.
    tiles = hidden // tiling.channels
    max_channel_splits = max(1, _MAX_BLOCKS // triton.cdiv(tokens, tiling.tokens))
    channel_splits = max(count for count in range(1, max_channel_splits + 1) if tiles % count == 0)
    return tiling._replace(splits=tiling.splits * channel_splits)


def hyper_connect(
    streams: Array,
    branch: Array,
    mixing: Array,
    read: Array | None,
    fn: Array,
    base: Array,
    scale: Array,
    gain: Array,
    layer: Layer,
    *,
    sinkhorn_steps: int,
    eps: float,
    norm_eps: float,
    quantize: bool,
    gpu: Gpu,
) -> tuple[Any, ...]:
    """Computes `mhc.hyper_connect`. The quantised rows come last, if it makes any."""
    tokens, _, hidden = streams.shape
    tiling = _write_tiling(tokens, hidden, gpu)
    old = (streams, branch, mixing)
    streams, partials = launch(
        mhc_write,
        streams,
        branch,
        mixing,
        fn,
        scalar(layer),
        tokens,
        out=[streams, jax.ShapeDtypeStruct((tokens, tiling.splits, 32), jnp.float32)],
        grid=(tiling.splits, triton.cdiv(tokens, tiling.tokens)),
        gpu=gpu,
        num_stages=tiling.stages,
        D=hidden,
        OUTPUTS=fn.shape[1],
        TOKENS=tiling.tokens,
        CHANNELS=tiling.channels,
        STREAMS=tiling.streams,
        SPLITS=tiling.splits,
    )
    constants: dict[str, Any] = {
        "D": hidden,
        "OUTPUTS": fn.shape[1],
        "PARTS": scale.shape[1],
        "SPLITS": tiling.splits,
        "EPS": eps,
        "NORM_EPS": norm_eps,
    }
    if read is not None and tokens <= READ_AHEAD_UP_TO and not quantize:
        (branch,) = launch(
            mhc_read_ahead,
            *old,
            read,
            gain,
            scalar(layer),
            out=[branch],
            grid=(tokens,),
            gpu=gpu,
            num_warps=8,
            D=hidden,
            CHUNK=math.gcd(hidden, 1024),
            NORM_EPS=norm_eps,
        )
    else:
        branch, quantized = launch(
            mhc_read,
            streams,
            partials,
            base,
            scale,
            gain,
            scalar(layer),
            partials if read is None else read,  # a stand-in, which the kernel does not read
            out=[branch, jax.ShapeDtypeStruct((tokens, row_words(hidden) if quantize else 1), branch.dtype)],
            grid=(tokens,),
            gpu=gpu,
            num_warps=8 if tokens <= 256 else 4,
            DELAYED=read is not None,
            QUANTIZE=quantize,
            **constants,
        )
    mixing, next_read = launch(
        mhc_mix,
        partials,
        base,
        scale,
        scalar(layer),
        out=[mixing, jax.ShapeDtypeStruct((tokens, 4), jnp.float32)],
        grid=(tokens,),
        gpu=gpu,
        num_warps=4 if tiling.splits > 32 else 1,
        STEPS=sinkhorn_steps,
        **constants,
    )
    results = (streams, branch, mixing, None if read is None else next_read)
    return (*results, quantized) if quantize else results
