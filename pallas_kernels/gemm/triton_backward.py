"""The two products of a GEMM's backward pass in Triton, for every weight format and every GPU.

The inputs' gradient is `dy @ w`. It reads the same packed tiles as the forward pass, and dequantises a block at a time,
so no weight is expanded in global memory. The sum runs over the weights' rows, which is not the order that the tensor
cores want of their register operand, so each block passes through shared memory. Like the forward pass it swaps the
operands, so that a block serves as many as 256 rows.

The weights' gradient is `dy.T @ x`. Only a grouped GEMM needs a kernel for it.
"""

# mypy: disable-error-code="no-untyped-def, assignment"

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import Gpu
from pallas_kernels.gemm.tiles import CODE_WORDS, NVFP4_GAIN, SCALE_WORDS
from pallas_kernels.gemm.triton import _load_weights, count_row_blocks, finished, locate_row_block
from pallas_kernels.gemm.weights import Weight
from pallas_kernels.triton_launch import launch, scalar


class Tiling(NamedTuple):
    """A program of `input_gradient` computes `rows` x `columns` results, from `step` rows of weights at a time."""

    rows: int = 128
    columns: int = 128
    step: int = 64
    warps: int = 4
    stages: int = 3


@triton.jit
def gemm_input_gradient(
    dy, w, factor, layer, sizes, dx,
    ROWS: tl.constexpr, GROUPS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, WORDS: tl.constexpr,
    QUARTERS: tl.constexpr, GAIN: tl.constexpr, SIZES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Computes one block of `dx`. The constants are those of `gemm_product`."""
    COLUMN_BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    BATCH: tl.constexpr = 1 if SIZES else GROUPS
    first_k = tl.program_id(0) % COLUMN_BLOCKS * BLOCK_K
    row_blocks, groups = count_row_blocks(sizes, ROWS, GROUPS, SIZES, BLOCK_M)
    if tl.program_id(0) >= row_blocks * COLUMN_BLOCKS:
        return
    group, first_row, end_row = locate_row_block(tl.program_id(0) // COLUMN_BLOCKS, groups, ROWS, SIZES, BLOCK_M)
    rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    flat_rows = rows.to(tl.int64) * BATCH + group % BATCH
    matrix = tl.load(layer).to(tl.int64) * GROUPS + group
    w += matrix * (N // 64 * (K // 64) * WORDS if WORDS else N * K)

    acc = tl.zeros((BLOCK_K, BLOCK_M), tl.float32)
    for step in range((N + BLOCK_N - 1) // BLOCK_N):
        first_n = step * BLOCK_N
        n = first_n + tl.arange(0, BLOCK_N)[None, :]
        in_bounds = rows < end_row
        if N % BLOCK_N:
            in_bounds &= n < N
        cotangents = tl.load(dy + flat_rows * N + n, in_bounds, 0)
        block = _load_weights(w, first_n, first_k, N, K, WORDS, QUARTERS, BLOCK_N, BLOCK_K)
        if WORDS:
            # A thread's two rows are neighbours in the matrix, and eight apart in the block.
            block = block.reshape(BLOCK_N // 16, 2, 8, BLOCK_K).permute(0, 2, 1, 3).reshape(BLOCK_N, BLOCK_K)
            multiplier = tl.load(factor + matrix * (N // 128) + first_n // 128)
            # Only NVFP4 has a gain. The other formats' factors are powers of two, which bf16 holds.
            block *= multiplier.to(tl.bfloat16) if GAIN == 1 else multiplier * GAIN
        acc = tl.dot(tl.trans(block.to(cotangents.dtype)), tl.trans(cotangents), acc, input_precision="ieee")
        if w.dtype.element_ty != dy.dtype.element_ty:  # weights that were converted are in registers
            acc = finished(acc)
    k = first_k + tl.arange(0, BLOCK_K)[None, :]
    tl.store(dx + flat_rows * K + k, tl.trans(acc), (rows < end_row) & (k < K))


@triton.jit
def grouped_weight_gradient(
    dy, x, bounds, dw,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Computes one block of one group's gradient. Group g has the rows from `bounds[g]` up to `bounds[g + 1]`."""
    k = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    group = tl.program_id(2).to(tl.int64)
    end_row = tl.load(bounds + group + 1)
    acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for first_row in range(tl.load(bounds + group), end_row, BLOCK_M):
        rows = (first_row + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
        cotangents = tl.load(dy + rows * N + n[None, :], (rows < end_row) & (n[None, :] < N), 0)
        inputs = tl.load(x + rows * K + k[None, :], (rows < end_row) & (k[None, :] < K), 0)
        acc = tl.dot(tl.trans(cotangents), inputs, acc, input_precision="ieee")
    tl.store(dw + (group * N + n[:, None]) * K + k[None, :], acc, (n[:, None] < N) & (k[None, :] < K))


def _default_tiling(itemsize: int, gpu: Gpu) -> Tiling:
    if itemsize > 2:
        return Tiling(rows=64, columns=64, step=32)
    return Tiling(rows=256, columns=64) if gpu.compute_capability == 90 else Tiling()  # the fastest tried on an H200


def _block(size: int, largest: int) -> int:
    """Returns the side of a block that covers `size` if it can. A dot needs at least 16."""
    return min(max(triton.next_power_of_2(size), 16), largest)


@functools.partial(jax.jit, static_argnames=("gpu", "tiling"))
def input_gradient(
    dy: Float[Array, "rows *G N"],
    w: Weight,
    layer: Int[Array, ""],
    group_sizes: Int[Array, " G"] | None,
    *,
    gpu: Gpu,
    tiling: Tiling | None = None,
) -> Float[Array, "rows *G K"]:
    """Returns `dy @ w[layer]`, grouped or else batched. Rows past the last group are left unwritten."""
    rows = len(dy)
    groups = w.shape[1] if len(w.shape) == 4 else 1
    n, k = w.shape[-2:]
    tiling = tiling or _default_tiling(dy.dtype.itemsize, gpu)
    block_rows = _block(rows, tiling.rows)
    block_columns = _block(k, tiling.columns)
    row_blocks = triton.cdiv(rows, block_rows)
    row_blocks = row_blocks * groups if group_sizes is None else row_blocks + groups - 1  # at most
    layer = scalar(layer)
    (dx,) = launch(
        gemm_input_gradient,
        dy,
        w.values,
        layer if w.factor is None else w.factor,  # any pointer stands in for one that is not read
        layer,
        layer if group_sizes is None else group_sizes,
        out=[jax.ShapeDtypeStruct((*dy.shape[:-1], k), dy.dtype)],
        grid=(row_blocks * triton.cdiv(k, block_columns),),
        gpu=gpu,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        ROWS=rows,
        GROUPS=groups,
        N=n,
        K=k,
        WORDS=0 if w.format == "dense" else CODE_WORDS[w.format] + SCALE_WORDS[w.format],
        QUARTERS=w.format == "fp8_32",
        GAIN=NVFP4_GAIN if w.format == "nvfp4" else 1.0,
        SIZES=0 if group_sizes is None else triton.next_power_of_2(groups),
        BLOCK_M=block_rows,
        BLOCK_N=_block(n, tiling.step),
        BLOCK_K=block_columns,
    )
    return dx


@functools.partial(jax.jit, static_argnames="gpu")
def weight_gradient(
    dy: Float[Array, "R N"], x: Float[Array, "R K"], group_sizes: Int[Array, " G"], *, gpu: Gpu
) -> Float[Array, "G N K"]:
    """Returns `dy.T @ x` over the rows of each group."""
    n = dy.shape[1]
    k = x.shape[1]
    largest = 256 // x.dtype.itemsize
    block_n = _block(n, largest)
    block_k = _block(k, largest)
    (dw,) = launch(
        grouped_weight_gradient,
        dy,
        x,
        jnp.cumulative_sum(group_sizes, include_initial=True),
        out=[jax.ShapeDtypeStruct((len(group_sizes), n, k), x.dtype)],
        grid=(triton.cdiv(k, block_k), triton.cdiv(n, block_n), len(group_sizes)),
        gpu=gpu,
        N=n,
        K=k,
        BLOCK_M=largest // 2,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
    )
    return dw
