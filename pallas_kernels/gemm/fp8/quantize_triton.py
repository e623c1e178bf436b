"""The Triton kernel that makes the quantised rows of `layout`, from activations or from their SwiGLU."""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, BFloat16, Int

from pallas_kernels.backend import Gpu
from pallas_kernels.gemm.fp8.layout import SCALE_WORDS, row_words
from pallas_kernels.triton_launch import launch
from pallas_kernels.triton_rows import power_of_two, to_bf16

_SCALE_WORDS = tl.constexpr(SCALE_WORDS)


@triton.jit
def _load(x: tl.tensor, mask: tl.tensor, K: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    """Loads activations. With a LIMIT they are the gate, and the result is its SwiGLU with the values K further on."""
    values = tl.load(x, mask, 0.0).to(tl.float32)
    if LIMIT is not None:
        up = tl.load(x + K, mask, 0.0).to(tl.float32)
        gate = tl.minimum(values, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        values = to_bf16(gate * tl.sigmoid(gate) * tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL))
    return values


@triton.jit
def _codes(scaled: tl.tensor) -> tl.tensor:
    return scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True).to(tl.uint16)


@triton.jit
def store_row(out: tl.tensor, row: tl.tensor, low: tl.tensor, high: tl.tensor, K: tl.constexpr) -> None:
    """Quantises and stores a row, given as the first and last 8 of each 16 values. Values past K must be zeros."""
    run = tl.arange(0, low.shape[0])[:, None]
    ratio = tl.maximum(tl.max(tl.maximum(tl.abs(low), tl.abs(high))), 1e-4) * (1.0 / 448)
    exponent = (ratio.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
    inverse = power_of_two(254 - exponent)
    words = _codes(low * inverse) | _codes(high * inverse) << 8
    out += row * (K // 2 + _SCALE_WORDS)
    tl.store(out + (8 * run + tl.arange(0, 8)[None, :]), words.to(tl.bfloat16, bitcast=True), run < K // 16)
    tl.store(out + K // 2 + tl.arange(0, _SCALE_WORDS), power_of_two(exponent).to(tl.bfloat16))


@triton.jit
def store_whole_row(out: tl.tensor, row: tl.tensor, x: tl.tensor, K: tl.constexpr) -> None:
    """Does what `store_row` does, for a kernel that has just made the row as bfloat16[1, K and more]."""
    low, high = tl.split(x.reshape(x.shape[1] // 16, 2, 8).permute(0, 2, 1))
    store_row(out, row, low.to(tl.float32), high.to(tl.float32), K)


@triton.jit
def quantize_rows(
    x: tl.tensor, sizes: tl.tensor, out: tl.tensor,
    ROWS: tl.constexpr, K: tl.constexpr, GROUPS: tl.constexpr, LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    """Quantises this program's rows. With GROUPS, only as many rows are valid as `sizes` adds up to."""
    rows = ROWS
    if GROUPS:
        group = tl.arange(0, triton.next_power_of_2(GROUPS))
        rows = tl.sum(tl.load(sizes + group, group < GROUPS, 0), 0)
    run = tl.arange(0, triton.next_power_of_2(K // 16))[:, None]
    i = tl.arange(0, 8)[None, :]
    for turn in range(tl.program_id(0), rows, tl.num_programs(0)):
        row = tl.cast(rows - 1 - turn, tl.int64)  # the last rows written are still in L2
        first = x + row * (K if LIMIT is None else 2 * K)
        low = _load(first + (16 * run + i), run < K // 16, K, LIMIT)
        high = _load(first + (16 * run + 8 + i), run < K // 16, K, LIMIT)
        store_row(out, row, low, high, K)


@functools.partial(jax.jit, static_argnames=("swiglu_limit", "gpu"))
def launch_quantize(
    x: BFloat16[Array, "*rows inputs"], group_sizes: Int[Array, " G"] | None, *, swiglu_limit: float | None, gpu: Gpu
) -> BFloat16[Array, "*rows words"]:
    """Computes `fp8.quantize`."""
    rows = x.size // x.shape[-1]
    k = x.shape[-1] // (1 if swiglu_limit is None else 2)
    warps = min(triton.next_power_of_2(triton.cdiv(x.shape[-1], 1024)), 8)
    (out,) = launch(
        quantize_rows,
        x,
        x if group_sizes is None else group_sizes,  # any pointer stands in for one that is not read
        out=[jax.ShapeDtypeStruct((*x.shape[:-1], row_words(k)), jnp.bfloat16)],
        # Most rows of the experts' buffers are not valid, and a program for each would cost more than a loop.
        grid=(rows if group_sizes is None else min(rows, gpu.sm_count * 32 // warps),),
        gpu=gpu,
        num_warps=warps,
        num_stages=1,
        ROWS=rows,
        K=k,
        GROUPS=0 if group_sizes is None else len(group_sizes),
        LIMIT=swiglu_limit,
    )
    return out
