"""The FP8 GEMM in Triton, for every GPU that has FP8 tensor cores.

It is persistent and swaps the operands, as `gemm.triton` does. A step covers the columns that share a scale of FP8
weights, and its product is scaled into the accumulator. MXFP4's scales are folded into the codes, or on Blackwell can
go to the tensor cores' block-scaled instructions.

The routines below work on 32-bit words of four codes, in the order of K that `layout` defines.
"""

import functools

import jax
import triton
import triton.language as tl
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Int

from pallas_kernels.backend import Gpu
from pallas_kernels.gemm.fp8.layout import MXFP4_GAIN, MXFP4_LOWEST_SCALE, Tiling, row_words
from pallas_kernels.gemm.problem import Problem
from pallas_kernels.gemm.tiles import TILE
from pallas_kernels.gemm.triton import count_row_blocks, finished, locate_row_block
from pallas_kernels.gemm.weights import Weight
from pallas_kernels.triton_launch import launch, scalar

_LOWEST_SCALE = tl.constexpr(MXFP4_LOWEST_SCALE)


@triton.jit
def _bytes(words: tl.tensor) -> tl.tensor:
    """Reinterprets uint32[...] as uint8[..., 2, 2]."""
    even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
    return tl.join(even, tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8)))


@triton.jit
def _fp8_codes(
    tiles: tl.tensor, first_part: tl.tensor, STRIDE: tl.constexpr, WORDS: tl.constexpr, TILES: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Returns the E4M3 codes of TILES tiles along N, in PARTS runs of 32 columns. It undoes `tiles.MOVES`."""
    part = first_part + tl.arange(0, PARTS)[:, None]
    i = tl.arange(0, 512 * TILES)[None, :]
    words = tl.load(tiles + (part // 2 * WORDS + part % 2 * 512) + (i // 512 * STRIDE + i % 512))
    first, second = tl.split(words.reshape(PARTS, 256 * TILES, 2))
    low = first & 0x00FF00FF | (second & 0x00FF00FF) << 8
    high = (first >> 8) & 0x00FF00FF | second & 0xFF00FF00
    upper_row = high & 0x80808080 | (high << 4) & 0x70707070 | (low >> 4) & 0x0F0F0F0F
    lower_row = (high << 4) & 0x80808080 | high & 0x70707070 | low & 0x0F0F0F0F
    # The stored axes are: part, warp, quad, lane, step, row, code
    codes = _bytes(tl.join(upper_row, lower_row)).reshape(PARTS, 4 * TILES, 8, 4, 2, 2, 4).permute(1, 5, 2, 0, 4, 3, 6)
    return codes.reshape(64 * TILES, 32 * PARTS).to(tl.float8e4nv, bitcast=True)


@triton.jit
def _fp4_words(tiles: tl.tensor, STRIDE: tl.constexpr, WORDS: tl.constexpr, TILES: tl.constexpr) -> tl.tuple:
    """Loads TILES x 2 tiles of MXFP4. Each result has the axes depth, warp and quad, lane, group, step, row.

    Returns:
        Words whose bytes each have a sign in bit 7 and an E2M1 magnitude in bits 0 to 2; and the stored scales.
    """
    depth = tl.arange(0, 2)[:, None]
    i = tl.arange(0, 32 * TILES)[None, :]
    scales = tl.load(tiles + 512 + depth * WORDS + (i // 32 * STRIDE + i % 32))
    scales = tl.join(tl.join(scales, scales >> 8), tl.join(scales >> 16, scales >> 24)) & 0xFF
    i = tl.arange(0, 512 * TILES)[None, :]
    w = tl.load(tiles + depth * WORDS + (i // 512 * STRIDE + i % 512))
    upper_row = (w >> 8) & 0x00800080 | (w >> 6) & 0x00070007 | (w << 6) & 0x80008000 | (w << 8) & 0x07000700
    lower_row = (w >> 5) & 0x00800080 | (w >> 3) & 0x00070007 | (w << 1) & 0x80008000
    lower_row |= (w >> 1) & 0x06000600 | (w >> 5) & 0x01000100
    return tl.join(upper_row, lower_row).reshape(2, 32 * TILES, 4, 2, 2, 2), scales.reshape(2, 32 * TILES, 1, 2, 1, 2)


@triton.jit
def _folded_codes(words: tl.tensor, scales: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    """Turns the results of `_fp4_words` into E4M3 codes that include their scales."""
    sizes = words & 0x07070707
    is_nonzero = ((sizes + 0x07070707) >> 3) & 0x01010101
    is_normal = ((sizes + 0x06060606) >> 3) & 0x01010101
    words = words & 0x80808080 | 4 * (sizes + is_normal) + is_nonzero * (8 * (scales - _LOWEST_SCALE) + 4)
    codes = _bytes(words).reshape(2, 4 * TILES, 8, 4, 4, 2, 4).permute(1, 5, 2, 0, 4, 3, 6)
    return codes.reshape(64 * TILES, 128).to(tl.float8e4nv, bitcast=True)


@triton.jit
def _block_scaled_dot(
    words: tl.tensor, scales: tl.tensor, inputs: tl.tensor, acc: tl.tensor, TILES: tl.constexpr, TYPE: tl.constexpr
) -> tl.tensor:
    """Multiplies the results of `_fp4_words` as codes of TYPE. The largest scale, stored as 254, counts as 1."""
    if TYPE == "e2m1":
        nibbles = words & 0x07070707 | (words >> 4) & 0x08080808
        nibbles |= nibbles >> 4
        codes = tl.join(nibbles.to(tl.uint8), (nibbles >> 16).to(tl.uint8))
        codes = codes.reshape(2, 4 * TILES, 8, 4, 4, 2, 2).permute(1, 5, 2, 0, 4, 3, 6).reshape(64 * TILES, 64)
    else:
        codes = _folded_codes(words, _LOWEST_SCALE + 5, TILES)  # that scale leaves the values as they are
    scales = (tl.maximum(scales, 127) - 127).to(tl.uint8).reshape(2, 4 * TILES, 8, 2, 2).permute(1, 4, 2, 0, 3)
    ones = tl.full((inputs.shape[1], 4), 127, tl.uint8)
    return tl.dot_scaled(codes, scales.reshape(64 * TILES, 4), TYPE, inputs, ones, "e4m3", acc)


@triton.jit
def gemm_a8_product(
    x: tl.tensor, w: tl.tensor, factor: tl.tensor, layer: tl.tensor, sizes: tl.tensor, out: tl.tensor,
    ROWS: tl.constexpr, GROUPS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr,
    WORDS: tl.constexpr, ROW_WORDS: tl.constexpr, GAIN: tl.constexpr, SIZES: tl.constexpr, BLOCK_M: tl.constexpr,
    TILES: tl.constexpr, BLOCK_SCALED: tl.constexpr,
) -> None:  # fmt: skip
    """Computes this program's work tiles. SIZES is as in `gemm.triton`."""
    COLUMN_BLOCKS: tl.constexpr = N // (64 * TILES)
    BATCH: tl.constexpr = 1 if SIZES else GROUPS
    STRIDE: tl.constexpr = K // 64 * WORDS  # from one tile to the next along N
    BLOCK_K: tl.constexpr = 32 if FORMAT == "fp8_32" else 128
    first_matrix = tl.load(layer).to(tl.int64) * GROUPS
    row_blocks, groups = count_row_blocks(sizes, ROWS, GROUPS, SIZES, BLOCK_M)

    for work_tile in range(tl.program_id(0), row_blocks * COLUMN_BLOCKS, tl.num_programs(0)):
        group, first_row, end_row = locate_row_block(work_tile // COLUMN_BLOCKS, groups, ROWS, SIZES, BLOCK_M)
        first_tile = work_tile % COLUMN_BLOCKS * TILES
        rows = first_row + tl.arange(0, BLOCK_M)
        flat_rows = tl.minimum(rows, end_row - 1).to(tl.int64) * BATCH + group % BATCH
        x_rows = x.to(tl.pointer_type(tl.float8e4nv)) + flat_rows[None, :] * (2 * ROW_WORDS)
        tiles = w + ((first_matrix + group) * (N // 64) + first_tile) * STRIDE
        n = tl.arange(0, 64 * TILES)

        acc = tl.zeros((64 * TILES, BLOCK_M), tl.float32)
        for step in range(K // BLOCK_K):
            inputs = tl.load(x_rows + (step * BLOCK_K + tl.arange(0, BLOCK_K)[:, None]))
            if FORMAT == "mxfp4":
                words, scales = _fp4_words(tiles + 2 * step * WORDS, STRIDE, WORDS, TILES)
                if BLOCK_SCALED is not None:
                    acc = _block_scaled_dot(words, scales, inputs, acc, TILES, BLOCK_SCALED)
                else:
                    acc = finished(tl.dot(_folded_codes(words, scales, TILES), inputs, acc))
            else:
                if FORMAT == "fp8":  # a work tile lies within one block of scales
                    scale = tl.load(tiles + 2 * step * WORDS + 1025).to(tl.float32, bitcast=True)
                else:
                    quarter = n[:, None] // 64 * STRIDE + n[:, None] // 32 % 2 * 2 + (step // 2 * WORDS + step % 2)
                    scale = (tl.load(tiles + 1024 + quarter) << 16).to(tl.float32, bitcast=True) * 2.0**-120
                codes = _fp8_codes(tiles, step * (BLOCK_K // 32), STRIDE, WORDS, TILES, BLOCK_K // 32)
                acc += tl.dot(codes, inputs) * scale

        row_scales = tl.load(x + flat_rows * ROW_WORDS + K // 2).to(tl.float32)
        if FORMAT != "fp8":  # only those tiles hold their true scales
            row_scales *= tl.load(factor + (first_matrix + group) * (N // 128) + first_tile // 2) * GAIN
        n = 64 * first_tile + n // 16 * 16 + n % 8 * 2 + n // 8 % 2  # a thread's two rows are neighbours
        result = (acc * row_scales[None, :]).to(out.dtype.element_ty)
        tl.store(out + flat_rows[None, :] * N + n[:, None], result, mask=(rows < end_row)[None, :])


@functools.partial(jax.jit, static_argnames=("problem", "tiling", "gpu", "out_dtype"))
def launch_gemm(
    x: BFloat16[Array, "rows ..."],
    w: Weight,
    layer: Int[Array, ""],
    group_sizes: Int[Array, " G"] | None,
    *,
    problem: Problem,
    tiling: Tiling,
    gpu: Gpu,
    out_dtype: DTypeLike,
) -> Float[Array, "rows outputs"]:
    """Runs a grouped GEMM, or without `group_sizes` a batched one whose groups lie side by side in x and the result."""
    assert w.factor is not None and TILE * tiling.warpgroups <= 128
    layer = scalar(layer)
    # For sm120, Triton emulates a product of two types in bf16. The instruction gives a code a byte in any case.
    code_type = "e2m1" if gpu.compute_capability < 120 else "e4m3"
    (out,) = launch(
        gemm_a8_product,
        x,
        w.values,
        w.factor,
        layer,
        layer if group_sizes is None else group_sizes,  # any pointer stands in for one that is not read
        out=[jax.ShapeDtypeStruct((problem.rows, problem.n * (1 if problem.ragged else problem.groups)), out_dtype)],
        grid=(problem.grid(tiling.config, gpu),),
        gpu=gpu,
        num_warps=4 * tiling.warpgroups,
        num_stages=tiling.stages,
        name="grouped_a8_product" if problem.ragged else None,  # so that a trace tells the experts apart
        ROWS=problem.rows,
        GROUPS=problem.groups,
        N=problem.n,
        K=problem.k,
        FORMAT=w.format,
        WORDS=problem.tile_bytes // 4,
        ROW_WORDS=row_words(problem.k),
        GAIN=1.0 if w.format != "mxfp4" else 2.0 if tiling.block_scaled else MXFP4_GAIN,
        SIZES=triton.next_power_of_2(problem.groups) if problem.ragged else 0,
        BLOCK_M=tiling.block_rows,
        TILES=tiling.warpgroups,
        BLOCK_SCALED=code_type if tiling.block_scaled else None,
    )
    return out
