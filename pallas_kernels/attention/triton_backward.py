"""The backward pass of sparse attention in Triton, for any recent NVIDIA GPU. It takes two launches.

The first recomputes each token's softmax, and stores the probabilities and the logits' gradients in bf16. The second
multiplies those by a block of channels: by the keys for the queries' gradient, and by the queries and the output's
gradient for the keys'. Many tokens read each key, so they add to its gradient atomically, in no fixed order.

One fused kernel would have to hold the gradients of all 512 channels in registers. Apart, both are ordinary GEMMs.
"""

# mypy: disable-error-code="no-untyped-def, assignment"

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels.backend import Gpu
from pallas_kernels.triton_launch import InPlace, launch


class Tiling(NamedTuple):
    """The keys and the channels that a program of one launch takes at a time."""

    keys: int
    channels: int
    warps: int = 4
    stages: int = 3


@triton.jit
def attention_logit_gradients(
    q, d_out, deltas, sinks, table, indices, counts, probs, d_logits, maxima, d_sinks,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Differentiates the softmax of one block of one token's heads. `d_logits` includes the logits' scale.

    Each tile is stored relative to the running maximum, and rescaled at the end, so that its keys are read only once.
    """
    SCALE: tl.constexpr = WIDTH**-0.5
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    is_head = head < HEADS
    row = token * HEADS + head
    count = tl.load(counts + token)
    sink = tl.load(sinks + head, is_head, 0.0)
    delta = tl.load(deltas + row, is_head, 0.0)

    row_max = tl.maximum(sink, -1e30)  # stays finite when a tile has no key
    row_sum = tl.exp(sink - row_max)
    for first in range(0, count, KEY_BLOCK):
        column = first + tl.arange(0, KEY_BLOCK)[None, :]
        index = tl.load(indices + token * KEYS + column).to(tl.int64)
        logits = tl.zeros((HEAD_BLOCK, KEY_BLOCK), tl.float32)
        d_prob = tl.zeros((HEAD_BLOCK, KEY_BLOCK), tl.float32)
        for first_channel in range(0, WIDTH, CHANNELS):
            channel = first_channel + tl.arange(0, CHANNELS)
            keys = tl.load(table + index * WIDTH + channel[:, None], index >= 0, 0)
            logits = tl.dot(tl.load(q + row * WIDTH + channel[None, :], is_head, 0), keys, logits)
            d_prob = tl.dot(tl.load(d_out + row * WIDTH + channel[None, :], is_head, 0), keys, d_prob)
        logits = tl.where(index >= 0, logits * SCALE, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1, keep_dims=True))
        prob = tl.exp(logits - new_max)
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(prob, 1, keep_dims=True)
        row_max = new_max
        tl.store(probs + row * KEYS + column, prob, is_head)
        tl.store(d_logits + row * KEYS + column, prob * (d_prob - delta) * SCALE, is_head)
        tl.store(maxima + (row * KEYS + first) // KEY_BLOCK, row_max, is_head)

    lse = row_max + tl.log(tl.maximum(row_sum, 1.0))  # the largest term is 1, if there is any
    tl.store(d_sinks + row, -tl.exp(sink - lse) * delta, is_head)
    tl.debug_barrier()  # a thread may now read what another has stored
    for first in range(0, count, KEY_BLOCK):
        offsets = row * KEYS + first + tl.arange(0, KEY_BLOCK)[None, :]
        rescale = tl.exp(tl.load(maxima + (row * KEYS + first) // KEY_BLOCK, is_head, 0.0) - lse)
        tl.store(probs + offsets, tl.load(probs + offsets, is_head, 0) * rescale, is_head)
        tl.store(d_logits + offsets, tl.load(d_logits + offsets, is_head, 0) * rescale, is_head)


@triton.jit
def attention_input_gradients(
    q, d_out, probs, d_logits, table, indices, counts, d_table, d_q,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, KEYS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, KEY_BLOCK: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """Computes one block of one token's `d_q`, and adds that block's share to `d_table`."""
    CHANNEL_BLOCKS: tl.constexpr = WIDTH // CHANNELS
    token = (tl.program_id(0) // CHANNEL_BLOCKS).to(tl.int64)
    channel = tl.program_id(0) % CHANNEL_BLOCKS * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    is_head = head < HEADS
    row = token * HEADS + head
    queries = tl.load(q + row * WIDTH + channel, is_head, 0)
    d_outputs = tl.load(d_out + row * WIDTH + channel, is_head, 0)

    acc = tl.zeros((HEAD_BLOCK, CHANNELS), tl.float32)
    for first in range(0, tl.load(counts + token), KEY_BLOCK):
        column = first + tl.arange(0, KEY_BLOCK)
        index = tl.load(indices + token * KEYS + column).to(tl.int64)[:, None]
        prob = tl.load(probs + row * KEYS + column[None, :], is_head, 0)
        d_logit = tl.load(d_logits + row * KEYS + column[None, :], is_head, 0)
        acc = tl.dot(d_logit, tl.load(table + index * WIDTH + channel, index >= 0, 0), acc)
        d_keys = tl.dot(tl.trans(d_logit), queries, tl.dot(tl.trans(prob), d_outputs))  # a key is also a value
        tl.atomic_add(d_table + index * WIDTH + channel, d_keys, index >= 0, sem="relaxed")
    tl.store(d_q + row * WIDTH + channel, acc, is_head)


# The fastest of those tried on an H100. With more channels for each warp, the second launch is four times slower.
_LOGITS_TILING = Tiling(keys=128, channels=128, warps=8)
_LOGITS_TILING_BYTES = 200 * 1024  # of shared memory, at most
_INPUTS_TILING = Tiling(keys=64, channels=64, stages=2)  # its keys must divide the first launch's


@functools.partial(jax.jit, static_argnames="gpu")
def gradients(
    q: BFloat16[Array, "tokens heads width"],
    d_out: BFloat16[Array, "tokens heads width"],
    deltas: Float32[Array, "tokens heads"],
    sinks: Float32[Array, "heads"],
    *,
    table: BFloat16[Array, "rows width"],
    indices: Int32[Array, "tokens keys"],
    counts: Int32[Array, "tokens"],
    gpu: Gpu,
) -> tuple[BFloat16[Array, "tokens heads width"], Float32[Array, "rows width"], Float32[Array, "heads"]]:
    """Returns the gradients of the queries, of the table of keys and of the sinks, for attention with no rotation.

    `deltas` holds the dot product of each head's output with its gradient. `indices` and `counts` are as in `Keys`.
    """
    tokens, heads, width = q.shape
    first = _LOGITS_TILING if gpu.shared_memory >= _LOGITS_TILING_BYTES else _LOGITS_TILING._replace(channels=64)
    second = _INPUTS_TILING
    indices = jnp.pad(indices, ((0, 0), (0, -indices.shape[1] % first.keys)), constant_values=-1)
    head_block = min(max(triton.next_power_of_2(heads), 16), 64)
    head_blocks = triton.cdiv(heads, head_block)
    by_key = jax.ShapeDtypeStruct((tokens, heads, indices.shape[1]), q.dtype)

    def run(kernel, tiling: Tiling, *args, **options) -> tuple[Array, ...]:
        sizes = {"HEADS": heads, "WIDTH": width, "KEYS": indices.shape[1], "HEAD_BLOCK": head_block}
        blocks = {"KEY_BLOCK": tiling.keys, "CHANNELS": tiling.channels}
        options |= sizes | blocks
        return launch(kernel, *args, gpu=gpu, num_warps=tiling.warps, num_stages=tiling.stages, **options)

    operands = (q, d_out, deltas, sinks, table, indices, counts)
    by_tile = jax.ShapeDtypeStruct((tokens, heads, indices.shape[1] // first.keys), jnp.float32)
    out = (by_key, by_key, by_tile, deltas)
    probs, d_logits, _, d_sinks = run(attention_logit_gradients, first, *operands, out=out, grid=(tokens, head_blocks))
    operands = (q, d_out, probs, d_logits, table, indices, counts, InPlace(jnp.zeros(table.shape, jnp.float32)))
    grid = (tokens * (width // second.channels), head_blocks)
    d_q, d_table = run(attention_input_gradients, second, *operands, out=(q,), grid=grid)
    return d_q, d_table, d_sinks.sum(0)
