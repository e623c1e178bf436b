"""The Hopper FP8 kernel's work on register fragments, as inline PTX.

Pallas's own wgmma takes 128 columns of FP8 at once. Weights whose scale changes every 32 columns need a finer step, so
`multiply` issues the instruction itself.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.gemm.fp8.layout import MXFP4_LOWEST_SCALE
from pallas_kernels.gemm.fragments import WGMMA, from_registers, thread_elements
from pallas_kernels.gemm.ptx import SCALAR, SWIZZLED, Ref, Scalar, int32, operand
from pallas_kernels.gemm.tiles import CODE_WORDS, TILE

_EVERY_BYTE = 0x01010101
_SELECT = 0xE4  # as a lop3 of (a, b, mask): a where the mask is set, and b elsewhere
_MASKED_OR = 0xEA  # as a lop3 of (a, mask, b): a & mask | b
# E2M1's eight magnitudes times 2**-5, as E4M3 bytes, and what doubling them adds to those bytes.
_MAGNITUDES = ((0x14100800, 0x08080800), (0x24201C18, 0x08080808))
# The upper word of a matrix descriptor: 128-byte swizzling, with 1024 bytes from one group of 8 rows to the next.
_DESCRIPTOR = 1 << 30 | 1024 >> 4


def _gather_bits(out: str, *terms: tuple[str, int, int]) -> list[str]:
    """Returns PTX that sets each byte of `out` to the union of the terms, each a (register, left shift, mask)."""
    lines = []
    for i, (register, shift, mask) in enumerate(terms):
        lines.append(f"{'shl' if shift >= 0 else 'shr'}.b32 t, {register}, {abs(shift)};")
        lines.append(f"lop3.b32 {out}, t, {mask * _EVERY_BYTE:#x}, {out if i else 0}, {_MASKED_OR:#x};")
    return lines


def _fp8_ptx() -> list[str]:
    """Returns PTX that puts E4M3 codes together again, whose bits `tiles.MOVES` has spread over 16-bit halves."""
    lines = []
    for step in range(4):
        words = f"w{2 * step}, w{2 * step + 1}"
        lines += [f"prmt.b32 low, {words}, 0x6240;", f"prmt.b32 high, {words}, 0x7351;"]
        # A byte of `high` is the second row's top bits and then the first's, but for the signs, which have swapped.
        lines += ["shl.b32 r, high, 4;", "shr.b32 s, low, 4;"]
        for row, (sign, exponent, rest) in enumerate((("high", "r", "s"), ("r", "high", "low"))):
            lines.append(f"lop3.b32 t, {sign}, {exponent}, 0x80808080, {_SELECT:#x};")
            lines.append(f"lop3.b32 ${2 * step + row}, t, {rest}, 0xf0f0f0f0, {_SELECT:#x};")
    return lines


def _mxfp4_ptx() -> list[str]:
    """Returns PTX that looks each E2M1 magnitude up in a table of eight E4M3 bytes, which is made for its scale."""
    # For each of a thread's rows: where `tiles.MOVES` leaves the bits of two magnitudes, and the shifts of their signs.
    magnitudes = (
        (("low", -6, 0x03), ("high", 2, 0x04), ("low", 4, 0x70)),
        (("low", -3, 0x07), ("high", -1, 0x10), ("high", 3, 0x60)),
    )
    sign_shifts = ((0, 6), (3, 1))
    lines = ["shr.u32 a, $9, 2;", "mad.lo.u32 a, a, 4, $8;", f"ld.shared.b32 scales, [a + {4 * CODE_WORDS['mxfp4']}];"]
    for group in range(2):
        words = f"w{2 * group}, w{2 * group + 1}"
        lines += [f"prmt.b32 low, {words}, 0x6420;", f"prmt.b32 high, {words}, 0x7531;"]
        for row in range(2):
            lines.append(f"prmt.b32 t, scales, 0, {0x4440 + 2 * row + group:#x};")
            for half, (values, doubling) in enumerate(_MAGNITUDES):
                offset = (values - MXFP4_LOWEST_SCALE * doubling) % 2**32
                lines.append(f"mad.lo.u32 table{half}, t, {doubling:#x}, {offset:#x};")
            lines += _gather_bits("r", *magnitudes[row])
            lines += [f"shl.b32 sign{half}, high, {shift};" for half, shift in enumerate(sign_shifts[row])]
            for step, sign_bytes in enumerate((0x5140, 0x7362)):
                lines += [f"shr.b32 t, r, {16 * step};", "prmt.b32 t, table0, table1, t;"]
                lines.append(f"prmt.b32 s, sign0, sign1, {sign_bytes:#x};")
                lines.append(f"lop3.b32 ${4 * group + 2 * step + row}, s, 0x80808080, t, {_MASKED_OR:#x};")
    return lines


def _unpack_ptx(format: str) -> str:
    """Returns PTX that sets $0 to $7 to thread $9's E4M3 fragment of the tile at address $8."""
    lines = [".reg .b32 a, r, s, t, low, high, scales, sign<2>, table<2>, w<8>;", "mad.lo.u32 a, $9, 16, $8;"]
    for part in range(CODE_WORDS[format] // 512):
        words = ", ".join(f"w{4 * part + i}" for i in range(4))
        lines.append(f"ld.shared.v4.b32 {{{words}}}, [a + {2048 * part}];")
    lines += _mxfp4_ptx() if format == "mxfp4" else _fp8_ptx()
    return "{ " + "\n".join(lines) + " }"


def unpack(format: str, tile_smem: Ref, thread: Scalar) -> list[list[Scalar]]:
    """Returns a packed tile as the register operands of two wgmmas, each four words of E4M3 codes in every thread."""
    word = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), SCALAR)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR), return_type=[word] * 8)
    def run(_: mgpu.LaunchContext, *args: Any) -> list[mgpu.FragmentedArray]:
        words = mgpu.utils.inline_ptx(
            _unpack_ptx(format), *map(operand, args), result_types=[int32()] * 8, has_side_effects=True
        )
        return [mgpu.FragmentedArray.splat(word, (), is_signed=True) for word in words]

    words = run(tile_smem, thread)
    return [words[:4], words[4:]]


def _update(acc: mgpu.FragmentedArray, text: str, *words: ir.Value) -> mgpu.FragmentedArray:
    """Runs PTX that changes an accumulator in place. `{acc}` stands for its registers, and `{0}` on for `words`."""
    f32 = ir.F32Type.get()
    values = list(thread_elements(acc).flat)
    count = len(values)
    registers = ", ".join(f"${i}" for i in range(count))
    result = llvm.inline_asm(
        llvm.StructType.get_literal([f32] * count),
        [*values, *words],
        text.format(*(f"${2 * count + i}" for i in range(len(words))), acc=f"{{{registers}}}"),
        ",".join(["=f"] * count + [str(i) for i in range(count)] + ["r"] * len(words)),
        has_side_effects=True,
    )
    return _from_elements([llvm.extractvalue(f32, result, [i]) for i in range(count)])


def _from_elements(values: list[ir.Value]) -> mgpu.FragmentedArray:
    pair = ir.VectorType.get((2,), ir.F32Type.get())
    registers = [vector.from_elements(pair, values[i : i + 2]) for i in range(0, len(values), 2)]
    return from_registers(registers, (TILE, 2 * len(values)))


def multiply(acc: jax.Array, weights: list[Scalar], x_smem: Ref, *, first_k: int) -> jax.Array:
    """Starts one wgmma, as a group of its own, which adds the product of 32 columns of weights and of x to `acc`."""
    text = f"""{{{{ .reg .b32 start; .reg .b64 descriptor; .reg .pred p;
        shr.u32 start, {{4}}, 4; and.b32 start, start, 0x3fff; add.u32 start, start, {first_k >> 4};
        mov.b64 descriptor, {{{{start, {_DESCRIPTOR}}}}}; setp.eq.b32 p, 0, 0;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n{acc.shape[1]}k32.f32.e4m3.e4m3
            {{acc}}, {{{{{{0}}, {{1}}, {{2}}, {{3}}}}}}, descriptor, p, 1, 1;
        wgmma.commit_group.sync.aligned; }}}}"""

    @plgpu.inline_mgpu(arg_types=(WGMMA, *[SCALAR] * 4, plgpu.RefType(SWIZZLED)), return_type=_like(acc))
    def run(_: mgpu.LaunchContext, acc: mgpu.FragmentedArray, *args: Any) -> mgpu.FragmentedArray:
        return _update(acc, text, *map(operand, args))

    return run(acc, *weights, x_smem)


def wait(acc: jax.Array, *, in_flight: int) -> jax.Array:
    """Waits until only the last `in_flight` wgmmas may be unfinished. With none, the result may be read."""

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=_like(acc))
    def run(_: mgpu.LaunchContext, acc: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return _update(acc, f"wgmma.wait_group.sync.aligned {in_flight};")

    return run(acc)


def rescale(acc: jax.Array, ratio: Scalar, *, running: bool = False) -> jax.Array:
    """Multiplies an accumulator by `ratio` in place, after any wgmmas that are `running`. A ratio of 1 does neither."""
    drain = "wgmma.wait_group.sync.aligned 0;" if running else ""
    products = " ".join(f"mul.f32 ${i}, ${i}, ratio;" for i in range(acc.size // 128))
    text = f"""{{{{ .reg .pred p; .reg .f32 ratio; mov.b32 ratio, {{0}}; setp.eq.f32 p, ratio, 1.0;
        @p bra.uni done; {drain} {products} done: }}}}"""

    @plgpu.inline_mgpu(arg_types=(WGMMA, SCALAR), return_type=_like(acc))
    def run(_: mgpu.LaunchContext, acc: mgpu.FragmentedArray, ratio: Any) -> mgpu.FragmentedArray:
        return _update(acc, text, arith.bitcast(int32(), operand(ratio)))

    return run(acc, ratio)


def scale_columns(acc: jax.Array, scales_smem: Ref) -> jax.Array:
    """Multiplies float32[64, tokens] by each token's bfloat16 scale. `scales_smem` is the thread's first."""

    @plgpu.inline_mgpu(arg_types=(WGMMA, plgpu.RefType()), return_type=_like(acc))
    def run(_: mgpu.LaunchContext, acc: mgpu.FragmentedArray, first: ir.Value) -> mgpu.FragmentedArray:
        address = operand(first)
        values = thread_elements(acc)
        for i in range(len(values)):
            text = f"""{{ .reg .b32 pair; ld.shared.b32 pair, [$2 + {16 * i}];
                shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }}"""
            scales = mgpu.utils.inline_ptx(text, address, result_types=[ir.F32Type.get()] * 2, has_side_effects=True)
            for j, scale in enumerate(scales):
                values[i, :, j] = [arith.mulf(value, scale) for value in values[i, :, j]]
        return _from_elements(list(values.flat))

    return run(acc, scales_smem)


def stage_transposed(acc: jax.Array, out_smem: Ref, scales_smem: Ref, *, thread: Scalar, tokens: range) -> None:
    """Writes some columns of float32[64, tokens] as the rows of a swizzled bfloat16 buffer, without bank conflicts.

    It also does what `scale_columns` does. The scales are powers of two, so they can follow the rounding, in pairs.
    """
    rows = [2 * (thread & 3) + j for j in range(2)]
    offsets = [128 * row + ((thread & ~3) ^ (row << 4)) for row in rows]

    @plgpu.inline_mgpu(arg_types=(WGMMA, plgpu.RefType(SWIZZLED), plgpu.RefType(), SCALAR, SCALAR))
    def run(_: mgpu.LaunchContext, acc: mgpu.FragmentedArray, *args: Any) -> None:
        buffer, first_scale, *offsets = map(operand, args)
        addresses = [arith.addi(buffer, offset) for offset in offsets]
        values = thread_elements(acc)[tokens.start // 8 : tokens.stop // 8]
        # The loads come first, since the compiler would keep each behind the stores before it.
        load = functools.partial(mgpu.utils.inline_ptx, result_types=int32(), has_side_effects=True)
        scales = [load(f"ld.shared.b32 $0, [$1 + {2 * token}];", first_scale) for token in tokens[::8]]
        for i, j in np.ndindex(len(values), 2):
            text = f"""{{ .reg .b32 pair, scale; .reg .b16 s<2>; mov.b32 {{s0, s1}}, $1; mov.b32 scale, {{s{j}, s{j}}};
                cvt.rn.bf16x2.f32 pair, $3, $2; mul.rn.bf16x2 pair, pair, scale;
                st.shared.b32 [$0 + {1024 * i}], pair; }}"""
            mgpu.utils.inline_ptx(text, addresses[j], scales[i], *values[i, :, j])

    run(acc, out_smem, scales_smem, *offsets)


def store_piece(out_smem: Ref, dst_gmem: Ref, *, row: Scalar, piece: Scalar, when: Scalar) -> None:
    """Copies one of the eight 16-byte pieces of a row that `stage_transposed` wrote."""
    text = """{ .reg .pred p; .reg .b32 a, v<4>; setp.ne.b32 p, $3, 0; add.u32 a, $0, $2;
        @p ld.shared.v4.b32 {v0, v1, v2, v3}, [a]; @p st.global.v4.b32 [$1], {v0, v1, v2, v3}; }"""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(SWIZZLED), plgpu.RefType(), SCALAR, SCALAR))
    def run(_: mgpu.LaunchContext, *args: Any) -> None:
        mgpu.utils.inline_ptx(text, *map(operand, args))

    run(out_smem, dst_gmem, 128 * row + 16 * (piece ^ (row & 7)), when.astype(jnp.int32))


def _like(acc: jax.Array) -> plgpu.ShapeDtypeStruct:
    return plgpu.ShapeDtypeStruct(acc.shape, jnp.dtype("float32"), WGMMA)
