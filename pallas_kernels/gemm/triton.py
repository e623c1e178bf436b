"""The GEMM in Triton, for every weight format and every GPU.

Like the Hopper kernel it swaps the operands to compute `w @ x.T`, its programs are persistent, and it fuses SwiGLU into
the epilogue. A packed tile is loaded in the order in which it is stored. That is the order of the tensor cores'
registers, so dequantising it and reshaping it to a matrix moves no data between threads.

For split-K, each split writes its partial sums in float32, and XLA adds them up and applies SwiGLU in a second launch.
"""

import functools

import jax
import triton
import triton.language as tl
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.backend import Gpu
from pallas_kernels.gemm.problem import Config, Problem
from pallas_kernels.gemm.reference import swiglu
from pallas_kernels.gemm.tiles import CODE_WORDS, NVFP4_GAIN, SCALE_WORDS, TILE
from pallas_kernels.gemm.weights import Weight
from pallas_kernels.triton_launch import launch, scalar


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Returns `a * b + c` in bf16.

    As impure assembly it hides the joins before it from Triton, which would reorder K because of them.
    """
    asm: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(asm, "=r,r,r,r", [a, b, c], tl.bfloat16, is_pure=False, pack=2)


@triton.jit
def finished(acc: tl.tensor) -> tl.tensor:
    """Waits for a dot. On Hopper, Triton would let it run on while the next step overwrites its registers."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], tl.float32, is_pure=False, pack=1)


@triton.jit
def _bf16(BITS: tl.constexpr) -> tl.tensor:
    return tl.full((), BITS, tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _halves(words: tl.tensor) -> tl.tensor:
    """Reinterprets uint32[...] as bf16[..., 2]."""
    low = words.to(tl.uint16)
    high = (words >> 16).to(tl.uint16)
    return tl.join(low.to(tl.bfloat16, bitcast=True), high.to(tl.bfloat16, bitcast=True))


@triton.jit
def _fp8_tiles(
    tiles: tl.tensor, tile_stride: tl.constexpr, WORDS: tl.constexpr, TILES: tl.constexpr, DEPTH: tl.constexpr,
    QUARTERS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Dequantises TILES x DEPTH tiles of FP8, along N and K, with the shifts and masks of `tiles.MOVES`.

    With QUARTERS, each 32 x 32 quarter of a tile has its own scale.
    """
    part = tl.arange(0, 2 * DEPTH)[:, None]
    i = tl.arange(0, 512 * TILES)[None, :]
    words = tl.load(tiles + (part // 2 * WORDS + part % 2 * 512) + (i // 512 * tile_stride + i % 512))
    pairs = tl.join(words & 0x87F087F0, (words << 4) & 0x80F080F0 | (words >> 4) & 0x07000700)
    # The stored axes are: part, warp, quad, lane, step and half, row, column
    codes = _halves(pairs).reshape(2 * DEPTH, 4 * TILES, 8, 4, 4, 2, 2).permute(1, 5, 2, 0, 4, 3, 6)
    if QUARTERS:
        codes = codes.reshape(2 * TILES, 32, 2 * DEPTH, 32)
        n = tl.arange(0, 2 * TILES)[:, None]
        k = tl.arange(0, 2 * DEPTH)[None, :]
        scale = tl.load(tiles + 1024 + (n // 2 * tile_stride + n % 2 * 2) + (k // 2 * WORDS + k % 2))
        block = _fma(codes, scale[:, None, :, None].to(tl.uint16).to(tl.bfloat16, bitcast=True), _bf16(0x8000))
    else:
        codes = codes.reshape(TILES, 64, DEPTH, 64)
        scales = tiles + 1024 + tl.arange(0, TILES)[:, None] * tile_stride
        scale = tl.load(scales + tl.arange(0, DEPTH)[None, :] * WORDS)
        low, high = tl.split(_halves(scale[:, None, :, None]))
        block = _fma(codes, high, _fma(codes, low, _bf16(0x8000)))
    return block.reshape(64 * TILES, 64 * DEPTH)


@triton.jit
def _fp4_tiles(
    tiles: tl.tensor, tile_stride: tl.constexpr, WORDS: tl.constexpr, TILES: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Does what `_fp8_tiles` does for MXFP4, which has 32 words of scales in a tile, or NVFP4, which has 64."""
    # Scales come first: Triton keeps the layout of the later load, and moves the other's data to match.
    SCALES: tl.constexpr = WORDS - 512
    depth = tl.arange(0, DEPTH)[:, None]
    i = tl.arange(0, SCALES * TILES)[None, :]
    words = tl.load(tiles + 512 + depth * WORDS + (i // SCALES * tile_stride + i % SCALES))
    if SCALES == 32:
        scales = _halves(tl.join((words << 7) & 0x7F807F80, (words >> 1) & 0x7F807F80))
    else:
        scales = _halves(tl.join((words << 4) & 0x07F007F0, (words >> 4) & 0x07F007F0))
        scales = scales * _bf16(0x7B00) * _bf16(0x7B00)  # 2**119 twice
    GROUPS: tl.constexpr = SCALES // 16
    scales = scales.reshape(DEPTH, 4 * TILES, 8, GROUPS, 2).permute(1, 4, 2, 0, 3)
    scales = scales.reshape(64 * TILES, DEPTH * GROUPS, 1)

    i = tl.arange(0, 512 * TILES)[None, :]
    words = tl.load(tiles + depth * WORDS + (i // 512 * tile_stride + i % 512))
    last = (words << 1) & 0x80008000 | (words >> 3) & 0x01800180 | (words >> 7) & 0x00400040
    pairs = tl.join(tl.join(words & 0x81C081C0, (words << 6) & 0x81C081C0), tl.join((words << 3) & 0x81C081C0, last))
    # The stored axes are: depth, warp, quad, lane, step and half, row, column
    codes = _halves(pairs).reshape(DEPTH, 4 * TILES, 8, 4, 8, 2, 2).permute(1, 5, 2, 0, 4, 3, 6)
    codes = codes.reshape(64 * TILES, DEPTH * GROUPS, 64 // GROUPS)
    return _fma(codes, scales, _bf16(0x8000)).reshape(64 * TILES, 64 * DEPTH)


@triton.jit
def _load_weights(
    w: tl.tensor, first_n: tl.tensor, first_k: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, WORDS: tl.constexpr, QUARTERS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Loads a block of one matrix. WORDS is the length of a packed tile, and 0 for dense. QUARTERS marks fp8_32."""
    if WORDS == 0:
        n = tl.minimum(first_n + tl.arange(0, BLOCK_N), N - 1)
        k = first_k + tl.arange(0, BLOCK_K)
        block = tl.load(w + n[:, None].to(tl.int64) * K + k[None, :], mask=k[None, :] < K, other=0)
    else:
        tiles = w + (first_n // 64 * (K // 64) + first_k // 64) * WORDS
        if WORDS > 1024:
            block = _fp8_tiles(
                tiles, K // 64 * WORDS, WORDS=WORDS, TILES=BLOCK_N // 64, DEPTH=BLOCK_K // 64, QUARTERS=QUARTERS
            )
        else:
            block = _fp4_tiles(tiles, K // 64 * WORDS, WORDS=WORDS, TILES=BLOCK_N // 64, DEPTH=BLOCK_K // 64)
    return block


@triton.jit
def count_row_blocks(
    sizes: tl.tensor, ROWS: tl.constexpr, GROUPS: tl.constexpr, SIZES: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """Returns the number of blocks of rows in all groups, and what `locate_row_block` needs to know of the groups."""
    if SIZES:
        size = tl.load(sizes + tl.arange(0, SIZES), mask=tl.arange(0, SIZES) < GROUPS, other=0)
        block_count = (size + BLOCK_M - 1) // BLOCK_M
        return tl.sum(block_count, 0), (size, block_count, tl.cumsum(block_count, 0) - block_count)
    else:
        return GROUPS * ((ROWS + BLOCK_M - 1) // BLOCK_M), (0, 0, 0)


@triton.jit
def locate_row_block(
    row_block: tl.tensor, groups: tl.tuple, ROWS: tl.constexpr, SIZES: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """The tile scheduler. Returns a block's group, its first row, and the end of that group's rows."""
    if SIZES:
        size, block_count, first_block = groups
        is_before = first_block + block_count <= row_block
        has_begun = first_block <= row_block
        rows_into_group = tl.where(has_begun, (row_block - first_block) * BLOCK_M, 0)
        first_row = tl.sum(tl.where(is_before, size, rows_into_group), 0)
        return tl.sum(is_before.to(tl.int32), 0), first_row, tl.sum(tl.where(has_begun, size, 0), 0)
    else:
        BLOCKS: tl.constexpr = (ROWS + BLOCK_M - 1) // BLOCK_M
        return row_block // BLOCKS, row_block % BLOCKS * BLOCK_M, ROWS


@triton.jit
def gemm_product(
    x: tl.tensor, w: tl.tensor, factor: tl.tensor, layer: tl.tensor, sizes: tl.tensor, out: tl.tensor,
    ROWS: tl.constexpr, GROUPS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, WORDS: tl.constexpr,
    QUARTERS: tl.constexpr, GAIN: tl.constexpr, LIMIT: tl.constexpr, SIZES: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Computes this program's work tiles, over its split of K.

    SIZES is GROUPS rounded up to a power of two for a grouped GEMM, and 0 for a batched one.
    LIMIT is SwiGLU's limit, or None for no SwiGLU.
    """
    WIDTH: tl.constexpr = N if LIMIT is None else N // 2
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    BATCH: tl.constexpr = 1 if SIZES else GROUPS  # matrices whose inputs and results lie side by side in a row
    STEPS: tl.constexpr = (K + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
    first_matrix = tl.load(layer).to(tl.int64) * GROUPS
    split = tl.program_id(1)
    row_blocks, groups = count_row_blocks(sizes, ROWS, GROUPS, SIZES, BLOCK_M)

    for work_tile in range(tl.program_id(0), row_blocks * COLUMN_BLOCKS, tl.num_programs(0)):
        group, first_row, end_row = locate_row_block(work_tile // COLUMN_BLOCKS, groups, ROWS, SIZES, BLOCK_M)
        first_n = work_tile % COLUMN_BLOCKS * BLOCK_N
        rows = first_row + tl.arange(0, BLOCK_M)
        flat_rows = rows.to(tl.int64) * BATCH + group % BATCH
        matrix = w + (first_matrix + group) * (N // 64 * (K // 64) * WORDS if WORDS else N * K)

        # The mainloop. With SwiGLU, `acc` is the gate.
        acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        up = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for step in range(STEPS):
            first_k = (split * STEPS + step) * BLOCK_K
            k = first_k + tl.arange(0, BLOCK_K)
            in_bounds = (rows < end_row)[None, :]
            if K % (BLOCK_K * SPLITS):
                in_bounds &= k[:, None] < K
            inputs = tl.load(x + flat_rows[None, :] * K + k[:, None], mask=in_bounds, other=0)
            block = _load_weights(matrix, first_n, first_k, N, K, WORDS, QUARTERS, BLOCK_N, BLOCK_K)
            acc = tl.dot(block.to(inputs.dtype), inputs, acc, input_precision="ieee")
            if LIMIT is not None:
                block = _load_weights(matrix, WIDTH + first_n, first_k, N, K, WORDS, QUARTERS, BLOCK_N, BLOCK_K)
                up = tl.dot(block.to(inputs.dtype), inputs, up, input_precision="ieee")
            if w.dtype.element_ty != x.dtype.element_ty:  # weights that were converted are in registers
                acc = finished(acc)
                if LIMIT is not None:
                    up = finished(up)

        # The epilogue.
        n = tl.arange(0, BLOCK_N)
        if WORDS:
            n = first_n + n // 16 * 16 + n % 8 * 2 + n // 8 % 2  # a thread's two rows are neighbours
            factors = factor + (first_matrix + group) * (N // 128)
            acc *= tl.load(factors + n // 128)[:, None] * GAIN
            if LIMIT is not None:
                up *= tl.load(factors + (WIDTH + n) // 128)[:, None] * GAIN
        else:
            n += first_n
        if LIMIT is not None:
            gate = tl.minimum(acc, LIMIT, propagate_nan=tl.PropagateNan.ALL)
            acc = gate * tl.sigmoid(gate) * tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        flat_rows += split * ROWS * BATCH
        is_result = (rows < end_row)[None, :] & (n < WIDTH)[:, None]
        tl.store(out + flat_rows[None, :] * WIDTH + n[:, None], acc.to(out.dtype.element_ty), mask=is_result)


@functools.partial(jax.jit, static_argnames=("problem", "config", "gpu", "swiglu_limit", "out_dtype"))
def launch_gemm(
    x: Float[Array, "rows ..."],
    w: Weight,
    layer: Int[Array, ""],
    group_sizes: Int[Array, " G"] | None,
    *,
    problem: Problem,
    config: Config,
    gpu: Gpu,
    swiglu_limit: float | None,
    out_dtype: DTypeLike,
) -> Float[Array, "rows outputs"]:
    """Runs a grouped GEMM, or without `group_sizes` a batched one whose groups lie side by side in x and the result."""
    layer = scalar(layer)
    is_split = config.splits > 1
    limit = None if is_split else swiglu_limit  # partial sums leave the kernel as they are
    width = problem.n if is_split else problem.width
    batch = 1 if problem.ragged else problem.groups
    block_n = TILE * config.tiles * config.warpgroups // (1 if limit is None else 2)
    shape = (config.splits, problem.rows, batch, width)
    (out,) = launch(
        gemm_product,
        x,
        w.values,
        layer if w.factor is None else w.factor,  # any pointer stands in for one that is not read
        layer,
        layer if group_sizes is None else group_sizes,
        out=[jax.ShapeDtypeStruct(shape, "float32" if is_split else out_dtype)],
        grid=(problem.grid(config, gpu), config.splits),
        gpu=gpu,
        num_warps=4 * config.warpgroups,
        num_stages=config.stages,
        name="grouped_product" if problem.ragged else None,  # so that a trace tells the experts apart
        ROWS=problem.rows,
        GROUPS=problem.groups,
        N=problem.n,
        K=problem.k,
        WORDS=0 if w.format == "dense" else CODE_WORDS[w.format] + SCALE_WORDS[w.format],
        QUARTERS=w.format == "fp8_32",
        GAIN=NVFP4_GAIN if w.format == "nvfp4" else 1.0,
        LIMIT=limit,
        SIZES=triton.next_power_of_2(problem.groups) if problem.ragged else 0,
        SPLITS=config.splits,
        BLOCK_M=config.block_rows,
        BLOCK_N=block_n,
        BLOCK_K=config.block_k,
    )
    out = out.sum(0) if is_split else out[0]
    if swiglu_limit is not None and is_split:
        out = swiglu(out[..., : problem.width], out[..., problem.width :], swiglu_limit)
    return out.astype(out_dtype).reshape(problem.rows, -1)
