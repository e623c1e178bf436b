"""Sparse attention in Triton, for any recent NVIDIA GPU.

This is flash attention with the heads in the place of the queries: a program takes a block of one token's heads, and
runs an online softmax over tiles of that token's keys. It gathers each tile from the packed KV cache by index, and
expands it to bf16 in registers, as `triton_gather` describes. Logits are in base 2.

Without a schedule, there is a program for each token. With a stream-K `Schedule`, programs are persistent and walk
through their shares, and write partial results for the tokens that are split.
"""

# mypy: disable-error-code="no-untyped-def, assignment"

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.attention.keys import Keys
from pallas_kernels.attention.planner import AttentionConfig
from pallas_kernels.attention.schedule import Schedule
from pallas_kernels.attention.triton_gather import load_tile
from pallas_kernels.backend import Gpu
from pallas_kernels.rotary import Rotation
from pallas_kernels.triton_launch import launch, scalar

_LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def sparse_attention(
    q, sinks, rotation, shares, counts,
    window_data, window_scales, window_layer, window_indices,
    compressed_data, compressed_scales, compressed_layer, compressed_indices,
    out, partial_out, partial_lse,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, EPS: tl.constexpr, FORMATS: tl.constexpr, ROW_BYTES: tl.constexpr,
    WINDOW: tl.constexpr, COMPRESSED: tl.constexpr, WINDOW_ROWS: tl.constexpr, COMPRESSED_ROWS: tl.constexpr,
    ROTATE: tl.constexpr, SCHEDULED: tl.constexpr, WAVES: tl.constexpr, WORKERS: tl.constexpr, HAS_FP8: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Attends for one block of heads, over WAVES whole tokens and then over the worker's span.

    WINDOW and COMPRESSED are the widths of the lists of indices, and the _ROWS constants the rows in a pool's layer.
    FORMATS and ROW_BYTES describe the pools' one format, or the window's and then the other's. EPS is None for queries
    that get no norm.
    """
    WINDOW_TILES: tl.constexpr = (WINDOW + KEY_BLOCK - 1) // KEY_BLOCK
    HEAD_BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    worker = tl.program_id(0) // HEAD_BLOCKS  # the blocks that read the same rows run side by side
    head = tl.program_id(0) % HEAD_BLOCKS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    is_head = head[:, None] < HEADS
    offset_in_token = head[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]

    # The columns of `Schedule.shares`. Without a schedule, the span is the one token of the worker's own number.
    first_token = worker
    first_tile = 0
    last_token = worker
    stop_tile = 1 << 30
    first_worker = worker
    if SCHEDULED:
        share = shares + 5 * worker
        first_token = tl.load(share)
        first_tile = tl.load(share + 1)
        last_token = tl.load(share + 2)
        stop_tile = tl.load(share + 3)
        first_worker = tl.load(share + 4)
    window_base = tl.load(window_layer).to(tl.int64) * WINDOW_ROWS
    compressed_base = tl.load(compressed_layer).to(tl.int64) * COMPRESSED_ROWS
    sink = tl.load(sinks + tl.load(window_layer) * HEADS + head, head < HEADS, 0.0) * _LOG2E

    for visited in range(WAVES + last_token + 1 - first_token):
        token = tl.where(visited < WAVES, visited * WORKERS + worker, first_token + visited - WAVES).to(tl.int64)
        tiles = WINDOW_TILES + (tl.load(counts + token, COMPRESSED > 0, 0) + KEY_BLOCK - 1) // KEY_BLOCK
        start = tl.where(token == first_token, first_tile, 0)
        stop = tl.where(token == last_token, tl.minimum(tiles, stop_tile), tiles)

        query = tl.load(q + token * (HEADS * WIDTH) + offset_in_token, is_head, 0.0)
        scale = tl.full((HEAD_BLOCK,), WIDTH**-0.5 * _LOG2E, tl.float32)
        cos, sin = 1.0, 0.0
        if ROTATE:
            if EPS is not None:  # the query's RMS norm is one factor for each head, so it joins the logits' scale
                scale *= tl.rsqrt(tl.sum(query.to(tl.float32) * query.to(tl.float32), 1) / WIDTH + EPS)
            angles = rotation + token * 64 + tl.arange(0, 32)[None, :]
            cos, sin = tl.load(angles), tl.load(angles + 32)
        acc = tl.zeros((HEAD_BLOCK, WIDTH), tl.float32)
        row_max = tl.maximum(sink, -1e30)  # stays finite when a tile has no key
        row_sum = tl.where(start == 0, tl.exp2(sink - row_max), 0.0)  # only a token's first part counts the sink

        # Pools of one format share a loop. Otherwise each has its own, since a branch would stop the pipelining.
        for part in tl.static_range(len(FORMATS)):
            part_start, part_stop = start, stop
            if len(FORMATS) > 1:
                part_start = start if part == 0 else tl.maximum(start, WINDOW_TILES)
                part_stop = tl.minimum(stop, WINDOW_TILES) if part == 0 else stop
            for tile in tl.range(part_start, part_stop, num_stages=STAGES):
                in_window = tile < WINDOW_TILES if len(FORMATS) == 1 else tl.full((), part == 0, tl.int1)
                column = tl.where(in_window, tile, tile - WINDOW_TILES) * KEY_BLOCK + tl.arange(0, KEY_BLOCK)
                indices = tl.where(in_window, window_indices + token * WINDOW, compressed_indices + token * COMPRESSED)
                index = tl.load(indices + column, column < tl.where(in_window, WINDOW, COMPRESSED), -1)
                is_key = index[:, None] >= 0
                row = index[:, None] + tl.where(in_window, window_base, compressed_base)
                data = tl.where(in_window, window_data, compressed_data) + row * ROW_BYTES[part]
                scales = tl.where(in_window, window_scales, compressed_scales)
                keys = load_tile(data, scales, row, is_key, cos, sin, FORMATS[part], WIDTH, ROTATE, HAS_FP8)

                # The branch is always taken. It hides that one dot feeds the next: Triton would otherwise divide both
                # among warps by head alone, and there are too few heads for that.
                probs = tl.zeros((HEAD_BLOCK, KEY_BLOCK), tl.bfloat16)
                rescale = tl.full((HEAD_BLOCK,), 1.0, tl.float32)
                if tile < tiles:
                    is_column = index[None, :] >= 0
                    logits = tl.where(is_column, tl.dot(query, tl.trans(keys)) * scale[:, None], float("-inf"))
                    new_max = tl.maximum(row_max, tl.max(logits, 1))
                    rescale = tl.exp2(row_max - new_max)
                    exponentials = tl.exp2(logits - new_max[:, None])
                    row_max = new_max
                    row_sum = row_sum * rescale + tl.sum(exponentials, 1)
                    probs = exponentials.to(tl.bfloat16)
                acc = tl.dot(probs, keys, acc * rescale[:, None])

        destination = out + token * (HEADS * WIDTH)
        if SCHEDULED:
            slot = worker + tl.where(start == 0, worker, first_worker)
            is_whole = stop - start == tiles
            destination = tl.where(is_whole, destination, partial_out + slot * (HEADS * WIDTH))
            tl.store(partial_lse + slot * HEADS + head, row_max + tl.log2(row_sum), (head < HEADS) & ~is_whole)
        acc *= tl.where(row_sum == 0, 0.0, 1 / row_sum)[:, None]
        tl.store(destination + offset_in_token, acc, is_head)


def _key_operands(keys: Keys) -> tuple[Array, ...]:
    assert keys.pool.scales is not None
    return keys.pool.data, keys.pool.scales, scalar(keys.layer), keys.indices


@functools.partial(jax.jit, static_argnames=("config", "gpu", "eps"))
def attend(
    q: BFloat16[Array, "tokens heads width"],
    window: Keys,
    compressed: Keys | None,
    sinks: Float32[Array, "layers heads"],
    rotation: Rotation | None,
    schedule: Schedule | None,
    *,
    config: AttentionConfig,
    gpu: Gpu,
    eps: float | None,
) -> tuple[Array, ...]:
    """Launches the kernel. An `eps` of None leaves out the queries' norm.

    Returns:
        The output, in which the tokens that `schedule` splits are left unwritten; their partial outputs; and the base-2
        log-sum-exp of each of those.
    """
    tokens, heads, width = q.shape
    workers = tokens if schedule is None else len(schedule.shares)
    slots = 1 if schedule is None else 2 * workers
    # Any array stands in for an operand that is absent, since the kernel does not read it.
    second_keys = compressed or window
    row_bytes = {keys.pool.format: keys.pool.data.shape[2] for keys in (window, second_keys)}
    return launch(
        sparse_attention,
        q,
        sinks,
        sinks if rotation is None else rotation,
        second_keys.counts if schedule is None else schedule.shares,
        second_keys.counts,
        *_key_operands(window),
        *_key_operands(second_keys),
        out=(
            q,
            jax.ShapeDtypeStruct((slots, heads, width), q.dtype),
            jax.ShapeDtypeStruct((slots, heads), jnp.float32),
        ),
        grid=(workers * triton.cdiv(heads, config.head_block),),
        gpu=gpu,
        num_warps=config.warps,
        num_stages=config.stages,
        HEADS=heads,
        WIDTH=width,
        EPS=eps,
        FORMATS=tuple(row_bytes),
        ROW_BYTES=tuple(row_bytes.values()),
        WINDOW=window.indices.shape[1],
        COMPRESSED=0 if compressed is None else compressed.indices.shape[1],
        WINDOW_ROWS=window.pool.data.shape[1],
        COMPRESSED_ROWS=second_keys.pool.data.shape[1],
        ROTATE=rotation is not None,
        SCHEDULED=schedule is not None,
        WAVES=0 if schedule is None else schedule.whole // workers,
        WORKERS=0 if schedule is None else workers,
        HAS_FP8=gpu.compute_capability >= 89,
        HEAD_BLOCK=config.head_block,
        KEY_BLOCK=config.key_block,
        STAGES=config.stages,
    )
