"""The epilogue of an expert's GEMM in Triton: it adds the adapter's update, and applies SwiGLU, in one pass.

The update is as large as the product, so it is never stored. The backward pass computes it again.
"""

# mypy: disable-error-code="no-untyped-def, assignment"

import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import gemm
from pallas_kernels.backend import Backend, Gpu
from pallas_kernels.derivatives import differentiable, vjp
from pallas_kernels.gemm.triton import count_row_blocks, locate_row_block
from pallas_kernels.triton_launch import launch

type Update = tuple[Float[Array, "R rank"], gemm.Weight]  # the operands of a grouped GEMM, with one dense layer

_ROWS = 32
_COLUMNS = 128


def finish(
    y: Float[Array, "R N"],
    update: Update | None,
    gains: Float32[Array, "R 1"],
    sizes: Int32[Array, " G"],
    *,
    swiglu_limit: float | None,
    dtype: DTypeLike,
    backend: Backend,
) -> Float[Array, "R width"]:
    """Returns `y` plus the update, or with a limit `gains` times its SwiGLU. Rows past the last group are undefined."""
    run = functools.partial(_launch, limit=swiglu_limit, dtype=jnp.dtype(dtype), gpu=backend.require_gpu())

    def backward(d_out: Array, _: Array, y: Array, update: Update | None, gains: Array, sizes: Array) -> Any:
        d_y, d_gains = (d_out, None) if swiglu_limit is None else run(y, update, gains, sizes, d_out)
        product = functools.partial(gemm.grouped_matmul, layer=0, group_sizes=sizes, backend=backend)
        return d_y.astype(y.dtype), update and vjp(product, update, d_y), d_gains, None

    return differentiable(run, backward)(y, update, gains, sizes)


@triton.jit
def _updated(y, low, b, rows, is_row, n, is_column, N: tl.constexpr, RANK: tl.constexpr):
    """Returns a block of `y + low @ b.T`, in float32."""
    block = tl.load(y + rows * N + n, is_row & is_column, 0).to(tl.float32)
    for first in tl.static_range(0, RANK, 16):
        r = first + tl.arange(0, 16)
        left = tl.load(low + rows * RANK + r[None, :], is_row & (r[None, :] < RANK), 0)
        right = tl.load(b + n * RANK + r[:, None], is_column & (r[:, None] < RANK), 0)
        block = tl.dot(left, right, block, input_precision="ieee")
    return block


@triton.jit
def adapted_epilogue(
    y, low, b, gains, sizes, d_out, out, d_gains,
    N: tl.constexpr, RANK: tl.constexpr, GROUPS: tl.constexpr, SIZES: tl.constexpr, LIMIT: tl.constexpr,
    BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Finishes one block. With BACKWARD, `out` gets the gradient of `y`, and `d_gains` the block's share of theirs."""
    WIDTH: tl.constexpr = N if LIMIT is None else N // 2
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row_blocks, groups = count_row_blocks(sizes, 0, GROUPS, SIZES, ROWS)
    if tl.program_id(0) >= row_blocks * COLUMN_BLOCKS:
        return
    group, first_row, end_row = locate_row_block(tl.program_id(0) // COLUMN_BLOCKS, groups, 0, SIZES, ROWS)
    column_block = tl.program_id(0) % COLUMN_BLOCKS
    rows = (first_row + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    n = column_block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_row = rows < end_row
    is_column = n < WIDTH
    inside = is_row & is_column
    b += group.to(tl.int64) * N * RANK

    first = _updated(y, low, b, rows, is_row, n, is_column, N, RANK)
    if LIMIT is None:
        tl.store(out + rows * N + n, first, inside)
    else:
        second = _updated(y, low, b, rows, is_row, WIDTH + n, is_column, N, RANK)
        gate = tl.minimum(first, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(second, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        sigmoid = tl.sigmoid(gate)
        gain = tl.load(gains + rows, is_row, 0.0)
        if BACKWARD:
            d = tl.load(d_out + rows * WIDTH + n, inside, 0).to(tl.float32) * sigmoid
            tl.store(d_gains + rows * COLUMN_BLOCKS + column_block, tl.sum(d * gate * up, 1, keep_dims=True), is_row)
            d_gate = d * gain * up * (1 + gate * (1 - sigmoid))
            tl.store(out + rows * N + n, tl.where(first > LIMIT, 0.0, d_gate), inside)
            tl.store(out + rows * N + WIDTH + n, tl.where(tl.abs(second) > LIMIT, 0.0, d * gain * gate), inside)
        else:
            tl.store(out + rows * WIDTH + n, gate * sigmoid * up * gain, inside)


@functools.partial(jax.jit, static_argnames=("limit", "dtype", "gpu"))
def _launch(
    y: Array,
    update: Update | None,
    gains: Array,
    sizes: Array,
    d_out: Array | None = None,
    *,
    limit: float | None,
    dtype: jnp.dtype,
    gpu: Gpu,
) -> Any:
    """Returns the result of `finish`, or given its gradient those of `y` and `gains`."""
    rows, n = y.shape
    width = n if limit is None else n // 2
    column_blocks = triton.cdiv(width, _COLUMNS)
    unread = gains  # any pointer stands in for one that is not read
    out, d_gains = launch(
        adapted_epilogue,
        y,
        *((unread, unread) if update is None else (update[0], update[1].values)),
        gains,
        sizes,
        unread if d_out is None else d_out,
        out=[
            jax.ShapeDtypeStruct((rows, width if d_out is None else n), dtype),
            jax.ShapeDtypeStruct((rows, column_blocks), jnp.float32),
        ],
        grid=((triton.cdiv(rows, _ROWS) + len(sizes) - 1) * column_blocks,),  # at most
        gpu=gpu,
        N=n,
        RANK=0 if update is None else update[0].shape[1],
        GROUPS=len(sizes),
        SIZES=triton.next_power_of_2(len(sizes)),
        LIMIT=limit,
        BACKWARD=d_out is not None,
        ROWS=_ROWS,
        COLUMNS=_COLUMNS,
    )
    return out if d_out is None else (out, d_gains.sum(1, keepdims=True))
