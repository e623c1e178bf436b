"""The Triton kernel, for every weight format and every GPU.

Like the Hopper kernel it computes `w @ x.T` with persistent programs. A packed tile is loaded in the order in which
it is stored, which is the order of the tensor cores' registers, so reshaping it to a matrix moves no data.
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
    """`a * b + c` in bf16. Being impure, it hides the joins from Triton, which would reorder K because of them."""
    asm: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(asm, "=r,r,r,r", [a, b, c], tl.bfloat16, is_pure=False, pack=2)


@triton.jit
def _finished(product: tl.tensor) -> tl.tensor:
    """Waits for a product. On Hopper, Triton would let it run on while the next step overwrites its registers."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [product], tl.float32, is_pure=False, pack=1)


@triton.jit
def _bf16(BITS: tl.constexpr) -> tl.tensor:
    return tl.full((), BITS, tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _halves(words: tl.tensor) -> tl.tensor:
    """uint32[...] as bf16[..., 2]."""
    low, high = words.to(tl.uint16), (words >> 16).to(tl.uint16)
    return tl.join(low.to(tl.bfloat16, bitcast=True), high.to(tl.bfloat16, bitcast=True))


@triton.jit
def _fp8_tiles(
    tiles: tl.tensor, tile_stride: tl.constexpr, WORDS: tl.constexpr, TILES: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Decodes TILES x DEPTH tiles, following `tiles.MOVES`."""
    part, i = tl.arange(0, 2 * DEPTH)[:, None], tl.arange(0, 512 * TILES)[None, :]
    words = tl.load(tiles + (part // 2 * WORDS + part % 2 * 512) + (i // 512 * tile_stride + i % 512))
    pairs = tl.join(words & 0x87F087F0, (words << 4) & 0x80F080F0 | (words >> 4) & 0x07000700)
    # part, warp, quad, lane, step and half, row, column
    codes = _halves(pairs).reshape(2 * DEPTH, 4 * TILES, 8, 4, 4, 2, 2).permute(1, 5, 2, 0, 4, 3, 6)
    codes = codes.reshape(TILES, 64, DEPTH, 64)
    scale = tl.load(tiles + 1024 + tl.arange(0, TILES)[:, None] * tile_stride + tl.arange(0, DEPTH)[None, :] * WORDS)
    low, high = tl.split(_halves(scale[:, None, :, None]))
    return _fma(codes, high, _fma(codes, low, _bf16(0x8000))).reshape(64 * TILES, 64 * DEPTH)


@triton.jit
def _fp4_tiles(
    tiles: tl.tensor, tile_stride: tl.constexpr, WORDS: tl.constexpr, TILES: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    # Scales come first: Triton keeps the layout of the later load, and moves the other's data to match.
    SCALES: tl.constexpr = WORDS - 512
    depth, i = tl.arange(0, DEPTH)[:, None], tl.arange(0, SCALES * TILES)[None, :]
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
    # depth, warp, quad, lane, step and half, row, column
    codes = _halves(pairs).reshape(DEPTH, 4 * TILES, 8, 4, 8, 2, 2).permute(1, 5, 2, 0, 4, 3, 6)
    codes = codes.reshape(64 * TILES, DEPTH * GROUPS, 64 // GROUPS)
    return _fma(codes, scales, _bf16(0x8000)).reshape(64 * TILES, 64 * DEPTH)


@triton.jit
def _weights(
    w: tl.tensor, first_n: tl.tensor, first_k: tl.tensor,
    N: tl.constexpr, K: tl.constexpr, WORDS: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A block of one matrix. WORDS, the length of a packed tile, tells the formats apart, and is 0 for a dense one."""
    if WORDS == 0:
        n, k = tl.minimum(first_n + tl.arange(0, BN), N - 1), first_k + tl.arange(0, BK)
        block = tl.load(w + n[:, None].to(tl.int64) * K + k[None, :], mask=k[None, :] < K, other=0)
    else:
        tiles = w + (first_n // 64 * (K // 64) + first_k // 64) * WORDS
        if WORDS > 1024:
            block = _fp8_tiles(tiles, K // 64 * WORDS, WORDS, BN // 64, BK // 64)
        else:
            block = _fp4_tiles(tiles, K // 64 * WORDS, WORDS, BN // 64, BK // 64)
    return block


@triton.jit
def gemm_product(
    x: tl.tensor, w: tl.tensor, factor: tl.tensor, layer: tl.tensor, sizes: tl.tensor, out: tl.tensor,
    ROWS: tl.constexpr, GROUPS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, WORDS: tl.constexpr,
    GAIN: tl.constexpr, LIMIT: tl.constexpr, SIZES: tl.constexpr, SPLITS: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """SIZES is GROUPS rounded up to a power of two for a ragged product, and 0 for a batched one."""
    WIDTH: tl.constexpr = N if LIMIT is None else N // 2
    COLUMNS: tl.constexpr = (WIDTH + BN - 1) // BN
    SIDE_BY_SIDE: tl.constexpr = 1 if SIZES else GROUPS
    STEPS: tl.constexpr = (K + BK * SPLITS - 1) // (BK * SPLITS)
    first_matrix, split = tl.load(layer).to(tl.int64) * GROUPS, tl.program_id(1)
    if SIZES:
        size = tl.load(sizes + tl.arange(0, SIZES), mask=tl.arange(0, SIZES) < GROUPS, other=0)
        count = (size + BM - 1) // BM
        start = tl.cumsum(count, 0) - count
        row_blocks = tl.sum(count, 0)
    else:
        row_blocks = GROUPS * ((ROWS + BM - 1) // BM)

    for job in range(tl.program_id(0), row_blocks * COLUMNS, tl.num_programs(0)):
        row_block, first_n = job // COLUMNS, job % COLUMNS * BN
        if SIZES:
            is_past, has_begun = start + count <= row_block, start <= row_block
            group, beside = tl.sum(is_past.to(tl.int32), 0), 0
            first_row = tl.sum(tl.where(is_past, size, tl.where(has_begun, (row_block - start) * BM, 0)), 0)
            end_row = tl.sum(tl.where(has_begun, size, 0), 0)
        else:
            group = row_block // ((ROWS + BM - 1) // BM)
            beside, first_row, end_row = group, row_block % ((ROWS + BM - 1) // BM) * BM, ROWS
        rows = first_row + tl.arange(0, BM)
        place = rows.to(tl.int64) * SIDE_BY_SIDE + beside
        matrix = w + (first_matrix + group) * (N // 64 * (K // 64) * WORDS if WORDS else N * K)

        result, up = tl.zeros((BN, BM), tl.float32), tl.zeros((BN, BM), tl.float32)
        for step in range(STEPS):
            first_k = (split * STEPS + step) * BK
            k = first_k + tl.arange(0, BK)
            present = (rows < end_row)[None, :]
            if K % (BK * SPLITS):
                present &= k[:, None] < K
            inputs = tl.load(x + place[None, :] * K + k[:, None], mask=present, other=0)
            block = _weights(matrix, first_n, first_k, N, K, WORDS, BN, BK)
            result = tl.dot(block.to(inputs.dtype), inputs, result, input_precision="ieee")
            if LIMIT is not None:
                block = _weights(matrix, WIDTH + first_n, first_k, N, K, WORDS, BN, BK)
                up = tl.dot(block.to(inputs.dtype), inputs, up, input_precision="ieee")
            if w.dtype.element_ty != x.dtype.element_ty:  # weights that were converted are in registers
                result = _finished(result)
                if LIMIT is not None:
                    up = _finished(up)

        n = tl.arange(0, BN)
        if WORDS:
            n = first_n + n // 16 * 16 + n % 8 * 2 + n // 8 % 2  # a thread's two rows are neighbours
            factors = factor + (first_matrix + group) * (N // 128)
            result *= tl.load(factors + n // 128)[:, None] * GAIN
            if LIMIT is not None:
                up *= tl.load(factors + (WIDTH + n) // 128)[:, None] * GAIN
        else:
            n += first_n
        if LIMIT is not None:
            gate = tl.minimum(result, LIMIT, propagate_nan=tl.PropagateNan.ALL)
            result = gate * tl.sigmoid(gate) * tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        place += split * ROWS * SIDE_BY_SIDE
        wanted = (rows < end_row)[None, :] & (n < WIDTH)[:, None]
        tl.store(out + place[None, :] * WIDTH + n[:, None], result.to(out.dtype.element_ty), mask=wanted)


@functools.partial(jax.jit, static_argnames=("problem", "config", "gpu", "swiglu_limit", "out_dtype"))
def product(
    x: Float[Array, "rows inputs"],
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
    """A ragged product, or without `group_sizes` a batched one whose groups lie side by side in x and the result."""
    layer = scalar(layer)
    whole = config.splits == 1
    limit = swiglu_limit if whole else None  # partial sums leave the kernel as they are
    width = problem.width if whole else problem.n
    side_by_side = 1 if problem.ragged else problem.groups
    block_n = TILE * config.tiles * config.warpgroups // (1 if limit is None else 2)
    shape = (config.splits, problem.rows, side_by_side, width)
    (out,) = launch(
        gemm_product,
        x,
        w.values,
        layer if w.factor is None else w.factor,  # any pointer stands in for one that is not read
        layer,
        layer if group_sizes is None else group_sizes,
        out=[jax.ShapeDtypeStruct(shape, out_dtype if whole else "float32")],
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
        GAIN=NVFP4_GAIN if w.format == "nvfp4" else 1.0,
        LIMIT=limit,
        SIZES=triton.next_power_of_2(problem.groups) if problem.ragged else 0,
        SPLITS=config.splits,
        BM=config.block_rows,
        BN=block_n,
        BK=config.block_k,
    )
    out = out[0] if whole else out.sum(0)
    if swiglu_limit is not None and not whole:
        out = swiglu(out[..., : problem.width], out[..., problem.width :], swiglu_limit)
    return out.astype(out_dtype).reshape(problem.rows, -1)
