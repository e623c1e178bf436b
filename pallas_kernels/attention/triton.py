"""Sparse attention in Triton, for any recent NVIDIA GPU, and the merge that both GPU kernels use."""

# mypy: disable-error-code="no-untyped-def, assignment"

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels.attention.keys import Keys
from pallas_kernels.attention.planner import AttentionConfig
from pallas_kernels.attention.schedule import Schedule
from pallas_kernels.backend import Gpu
from pallas_kernels.rotary import Rotation
from pallas_kernels.triton_launch import InPlace, launch, scalar

_LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load_rotary(data, named, cos, sin, ROTATE: tl.constexpr):
    """Turning the keys back does the work of both turning the query and turning the result back."""
    keys = tl.load(data.to(tl.pointer_type(tl.bfloat16)) + tl.arange(0, 64)[None, :], named, 0.0)
    if ROTATE:
        a, b = tl.split(keys.to(tl.float32).reshape(data.shape[0], 32, 2))
        keys = tl.join(a * cos + b * sin, b * cos - a * sin).reshape(data.shape[0], 64).to(tl.bfloat16)
    return keys


@triton.jit
def _load_keys(
    data, scales, named, rotary, START: tl.constexpr, STOP: tl.constexpr, WIDTH: tl.constexpr, FP8: tl.constexpr
):
    """Channels START to STOP of a tile, in bf16. `scales` holds each row's eight E8M0 bytes."""
    if STOP - START > 64:  # joining the halves only renames registers
        low = _load_keys(data, scales, named, rotary, START, (START + STOP) // 2, WIDTH, FP8)
        high = _load_keys(data, scales, named, rotary, (START + STOP) // 2, STOP, WIDTH, FP8)
        keys = tl.join(low, high).permute(0, 2, 1).reshape(data.shape[0], STOP - START)
    elif STOP == WIDTH:
        keys = rotary
    else:
        codes = tl.load(data + START + tl.arange(0, 64)[None, :], named, 0)
        if FP8:
            values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        else:
            bits = codes.to(tl.uint16)
            values = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True) * 256.0
        scale = ((scales >> START // 8).to(tl.uint32) & 0xFF) << 23
        keys = (values.to(tl.float32) * scale.to(tl.float32, bitcast=True)).to(tl.bfloat16)
    return keys


@triton.jit
def sparse_attention(
    q, sinks, rotation, shares, counts,
    window_data, window_scales, window_layer, window_indices,
    other_data, other_scales, other_layer, other_indices,
    out, parts, log_totals,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, EPS: tl.constexpr,
    WINDOW: tl.constexpr, OTHERS: tl.constexpr, WINDOW_ROWS: tl.constexpr, OTHER_ROWS: tl.constexpr,
    ROTATE: tl.constexpr, SCHEDULED: tl.constexpr, WAVES: tl.constexpr, WORKERS: tl.constexpr, HAS_FP8: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    WINDOW_TILES: tl.constexpr = (WINDOW + KEY_BLOCK - 1) // KEY_BLOCK
    HEAD_BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    worker = tl.program_id(0) // HEAD_BLOCKS  # the blocks that read the same rows run side by side
    head = tl.program_id(0) % HEAD_BLOCKS * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    is_head, place_in_token = head[:, None] < HEADS, head[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    first_token, first_tile, last_token, stop_tile, owner = worker, 0, worker, 1 << 30, worker
    if SCHEDULED:
        share = shares + 5 * worker
        first_token, first_tile, last_token = tl.load(share), tl.load(share + 1), tl.load(share + 2)
        stop_tile, owner = tl.load(share + 3), tl.load(share + 4)
    window_base = tl.load(window_layer).to(tl.int64) * WINDOW_ROWS
    other_base = tl.load(other_layer).to(tl.int64) * OTHER_ROWS
    sink = tl.load(sinks + tl.load(window_layer) * HEADS + head, head < HEADS, 0.0) * _LOG2E

    for visited in range(WAVES + last_token + 1 - first_token):
        token = tl.where(visited < WAVES, visited * WORKERS + worker, first_token + visited - WAVES).to(tl.int64)
        tiles = WINDOW_TILES + (tl.load(counts + token, OTHERS > 0, 0) + KEY_BLOCK - 1) // KEY_BLOCK
        start = tl.where(token == first_token, first_tile, 0)
        stop = tl.where(token == last_token, tl.minimum(tiles, stop_tile), tiles)

        query = tl.load(q + token * (HEADS * WIDTH) + place_in_token, is_head, 0.0)
        scale = tl.full((HEAD_BLOCK,), WIDTH**-0.5 * _LOG2E, tl.float32)
        cos, sin = 1.0, 0.0
        if ROTATE:
            scale *= tl.rsqrt(tl.sum(query.to(tl.float32) * query.to(tl.float32), 1) / WIDTH + EPS)
            angles = rotation + token * 64 + tl.arange(0, 32)[None, :]
            cos, sin = tl.load(angles), tl.load(angles + 32)
        weighted = tl.zeros((HEAD_BLOCK, WIDTH), tl.float32)
        top = tl.maximum(sink, -1e30)  # stays finite when a tile has no key
        total = tl.where(start == 0, tl.exp2(sink - top), 0.0)

        for tile in tl.range(start, stop, num_stages=STAGES):
            in_window = tile < WINDOW_TILES
            place = tl.where(in_window, tile, tile - WINDOW_TILES) * KEY_BLOCK + tl.arange(0, KEY_BLOCK)
            indices = tl.where(in_window, window_indices + token * WINDOW, other_indices + token * OTHERS)
            index = tl.load(indices + place, place < tl.where(in_window, WINDOW, OTHERS), -1)
            named, row = index[:, None] >= 0, index[:, None] + tl.where(in_window, window_base, other_base)
            data = tl.where(in_window, window_data, other_data) + row * (WIDTH + 64)
            scales = tl.where(in_window, window_scales, other_scales).to(tl.pointer_type(tl.uint64))
            rotary = _load_rotary(data + (WIDTH - 64), named, cos, sin, ROTATE)
            keys = _load_keys(data, tl.load(scales + row, named, 0), named, rotary, 0, WIDTH, WIDTH, HAS_FP8)
            # The branch, always taken, hides that one product feeds the next. Triton would otherwise divide both among
            # warps by head alone, and there are too few heads for that.
            weights, shrink = tl.zeros((HEAD_BLOCK, KEY_BLOCK), tl.bfloat16), tl.full((HEAD_BLOCK,), 1.0, tl.float32)
            if tile < tiles:
                logits = tl.where(index[None, :] >= 0, tl.dot(query, tl.trans(keys)) * scale[:, None], float("-inf"))
                new_top = tl.maximum(top, tl.max(logits, 1))
                shrink, exponentials = tl.exp2(top - new_top), tl.exp2(logits - new_top[:, None])
                top, total, weights = new_top, total * shrink + tl.sum(exponentials, 1), exponentials.to(tl.bfloat16)
            weighted = tl.dot(weights, keys, weighted * shrink[:, None])

        result = out + token * (HEADS * WIDTH)
        if SCHEDULED:
            part, whole = worker + tl.where(start == 0, worker, owner), stop - start == tiles
            result = tl.where(whole, result, parts + part * (HEADS * WIDTH))
            tl.store(log_totals + part * HEADS + head, top + tl.log2(total), (head < HEADS) & ~whole)
        weighted *= tl.where(total == 0, 0.0, 1 / total)[:, None]
        tl.store(result + place_in_token, weighted, is_head)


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
    eps: float,
) -> tuple[Array, ...]:
    """The output, the parts of the tokens that `schedule` cuts, and the log2 of those parts' totals."""
    tokens, heads, width = q.shape
    others, shares = compressed or window, schedule.shares if schedule else None
    workers, slots = (tokens, 1) if shares is None else (len(shares), 2 * len(shares))
    key_arrays = [a for k in (window, others) for a in (k.pool.data, k.pool.scales, scalar(k.layer), k.indices)]
    return launch(
        sparse_attention,
        q,
        sinks,
        sinks if rotation is None else rotation,  # the kernel does not read these stand-ins
        others.counts if shares is None else shares,
        others.counts,
        *(a for a in key_arrays if a is not None),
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
        WINDOW=window.indices.shape[1],
        OTHERS=0 if compressed is None else compressed.indices.shape[1],
        WINDOW_ROWS=window.pool.data.shape[1],
        OTHER_ROWS=others.pool.data.shape[1],
        ROTATE=rotation is not None,
        SCHEDULED=shares is not None,
        WAVES=schedule.whole // workers if schedule else 0,
        WORKERS=workers if schedule else 0,
        HAS_FP8=gpu.compute_capability >= 89,
        HEAD_BLOCK=config.head_block,
        KEY_BLOCK=config.key_block,
        STAGES=config.stages,
    )


@triton.jit
def merge_attention(parts, log_totals, merges, out, HEADS: tl.constexpr, WIDTH: tl.constexpr, BATCH: tl.constexpr):
    head, merge, channel = tl.program_id(0), merges + 3 * tl.program_id(1), tl.arange(0, WIDTH)
    token, first, count = tl.load(merge).to(tl.int64), tl.load(merge + 1), tl.load(merge + 2)
    top, total, merged = -1e30, 0.0, tl.zeros((WIDTH,), tl.float32)
    for start in range(0, count, BATCH):
        # Scalar weights spare the threads any exchange, and a whole batch of loads is in flight at once.
        logs, values, new_top = (), (), top
        for i in tl.static_range(BATCH):
            row, present = (first + start + i) * HEADS + head, start + i < count
            values += (tl.load(parts + row * WIDTH + channel, present, 0.0, volatile=True),)
            logs += (tl.load(log_totals + row, present, float("-inf"), volatile=True),)
            new_top = tl.maximum(new_top, logs[i])
        shrink = tl.exp2(top - new_top)
        top, total, merged = new_top, total * shrink, merged * shrink
        for i in tl.static_range(BATCH):
            weight = tl.exp2(logs[i] - top)
            total, merged = total + weight, merged + weight * values[i].to(tl.float32)
    # The largest part weighs 1, so a smaller total means that the token has no key.
    tl.store(out + (token * HEADS + head) * WIDTH + channel, merged * (1 / tl.maximum(total, 1.0)), count > 0)


@functools.partial(jax.jit, static_argnames="gpu")
def merge(
    out: BFloat16[Array, "tokens heads width"],
    parts: BFloat16[Array, "slots heads width"],
    log_totals: Float32[Array, "slots heads"],
    merges: Int32[Array, "cuts 3"],
    *,
    gpu: Gpu,
) -> BFloat16[Array, "tokens heads width"]:
    """Fills in the tokens that were cut into parts."""
    _, heads, width = out.shape
    typical = max(2, len(parts) // 2 // len(merges))  # parts per token
    return launch(
        merge_attention,
        parts,
        log_totals,
        merges,
        InPlace(out),
        grid=(heads, len(merges)),
        gpu=gpu,
        num_warps=2,
        num_stages=1,
        HEADS=heads,
        WIDTH=width,
        BATCH=min(typical, 12),
    )[0]
