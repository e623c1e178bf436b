"""The second launch of a split attention call, which joins partial results as flash-decoding does.

Each partial output is already normalised, and comes with the base-2 log-sum-exp of its logits. A token's result is the
mean of its partial outputs, weighted by a softmax over those log-sum-exps. Both GPU kernels use this Triton kernel.
"""

# mypy: disable-error-code="no-untyped-def, assignment"

import functools

import jax
import triton
import triton.language as tl
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels.backend import Gpu
from pallas_kernels.triton_launch import InPlace, launch

_MAX_BATCH = 12


@triton.jit
def merge_attention(
    partial_out, partial_lse, merges, out, HEADS: tl.constexpr, WIDTH: tl.constexpr, BATCH: tl.constexpr
):
    """Merges one head of one token, reading BATCH of its parts at a time."""
    head = tl.program_id(0)
    merge = merges + 3 * tl.program_id(1)
    channel = tl.arange(0, WIDTH)
    token = tl.load(merge).to(tl.int64)
    first_slot = tl.load(merge + 1)
    parts = tl.load(merge + 2)

    row_max = -1e30
    row_sum = 0.0
    acc = tl.zeros((WIDTH,), tl.float32)
    for start in range(0, parts, BATCH):
        # Scalar weights spare the threads any exchange, and a whole batch of loads is in flight at once.
        lses = ()
        values = ()
        new_max = row_max
        for i in tl.static_range(BATCH):
            row = (first_slot + start + i) * HEADS + head
            present = start + i < parts
            values += (tl.load(partial_out + row * WIDTH + channel, present, 0.0, volatile=True),)
            lses += (tl.load(partial_lse + row, present, float("-inf"), volatile=True),)
            new_max = tl.maximum(new_max, lses[i])
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum *= rescale
        acc *= rescale
        for i in tl.static_range(BATCH):
            weight = tl.exp2(lses[i] - row_max)
            row_sum += weight
            acc += weight * values[i].to(tl.float32)
    # The largest part weighs 1, so a smaller sum means that the token has no key.
    tl.store(out + (token * HEADS + head) * WIDTH + channel, acc * (1 / tl.maximum(row_sum, 1.0)), parts > 0)


@functools.partial(jax.jit, static_argnames="gpu")
def merge_partials(
    out: BFloat16[Array, "tokens heads width"],
    partial_out: BFloat16[Array, "slots heads width"],
    partial_lse: Float32[Array, "slots heads"],
    merges: Int32[Array, "cuts 3"],
    *,
    gpu: Gpu,
) -> BFloat16[Array, "tokens heads width"]:
    """Returns `out` with the split tokens filled in. `merges` is `Schedule.merges`."""
    _, heads, width = out.shape
    workers = len(partial_out) // 2
    typical_parts = max(2, workers // len(merges))
    (out,) = launch(
        merge_attention,
        partial_out,
        partial_lse,
        merges,
        InPlace(out),
        grid=(heads, len(merges)),
        gpu=gpu,
        num_warps=2,
        num_stages=1,
        HEADS=heads,
        WIDTH=width,
        BATCH=min(typical_parts, _MAX_BATCH),
    )
    return out
