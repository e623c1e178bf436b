"""The Hopper GEMM's moves between memory and wgmma's register fragments, as inline PTX.

A fragment is the part of a wgmma operand or accumulator that one thread holds. `dequantize` builds the weights'
fragments from a packed tile. `send`, `send_to_block` and `receive` pass accumulators between warpgroups for split-K; a
thread's values always go to the thread of the same index, so no layout changes. `store_transposed` writes the results.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import vector

from pallas_kernels.gemm.ptx import SCALAR, Ref, Scalar, int32, operand
from pallas_kernels.gemm.tiles import BOTH_HALVES, CODE_WORDS, MOVES, TILE

WGMMA = plgpu.Layout.WGMMA
_GROUP_BYTES = 16 * 128  # of a warpgroup's float32 results for 8 rows of x


def _scales_ptx(format: str) -> list[str]:
    """Returns PTX that sets s0 to s3, each a pair of bf16 multipliers for the thread's two rows.

    FP8 has one multiplier for the whole tile, and s0 holds it as the sum of two bf16. With 32 x 32 scales, a
    thread's rows lie in one half of the tile, and s0 and s1 are for the two halves of K.
    """
    offset = 4 * CODE_WORDS[format]
    if format == "fp8":
        return [f"ld.shared.b32 s0, [$16 + {offset}];"]
    if format == "fp8_32":
        return ["shr.u32 a, $17, 6;", "mad.lo.u32 a, a, 8, $16;", f"ld.shared.v2.b32 {{s0, s1}}, [a + {offset}];"]
    per_quad = 4 if format == "mxfp4" else 8
    lines = ["shr.u32 a, $17, 2;", f"mad.lo.u32 a, a, {per_quad}, $16;"]
    if format == "mxfp4":
        lines += [f"ld.shared.b32 s1, [a + {offset}];", "shl.b32 s0, s1, 7;", "shr.b32 s1, s1, 1;"]
        return lines + [f"and.b32 s{i}, s{i}, 0x7f807f80;" for i in range(2)]
    lines += [f"ld.shared.v2.b32 {{s1, s3}}, [a + {offset}];", "mov.b32 t, 0x7b007b00;"]  # 2**119
    for i in (0, 2):
        lines += [f"shl.b32 s{i}, s{i + 1}, 4;", f"shr.b32 s{i + 1}, s{i + 1}, 4;"]
    for i in range(4):
        lines += [f"and.b32 s{i}, s{i}, 0x07f007f0;"] + [f"mul.rn.bf16x2 s{i}, s{i}, t;"] * 2
    return lines


def _dequantize_ptx(format: str) -> str:
    """Returns PTX that sets $0 to $15 to thread $17's fragment of the tile at address $16. See `tiles` for how."""
    lines = [".reg .b32 a, r, t, low, high, w<8>, s<4>;", ".reg .b16 l, h;", "mad.lo.u32 a, $17, 16, $16;"]
    for part in range(CODE_WORDS[format] // 512):
        words = ", ".join(f"w{4 * part + i}" for i in range(4))
        lines.append(f"ld.shared.v4.b32 {{{words}}}, [a + {2048 * part}];")
    lines += _scales_ptx(format)
    for i in range(16):
        word, position = divmod(i, len(MOVES[format]))
        for j, (shift, mask) in enumerate(MOVES[format][position]):
            lines.append(f"{'shl' if shift >= 0 else 'shr'}.b32 t, w{word}, {abs(shift)};")
            lines.append(f"lop3.b32 r, t, {mask * BOTH_HALVES:#x}, {'r' if j else 0}, 0xea;")  # t & mask | r
        if format == "fp8_32":
            lines.append(f"mul.rn.bf16x2 ${i}, r, s{i // 8};")
            continue
        scale = {"fp8": 0, "mxfp4": i // 8, "nvfp4": i // 4}[format]
        lines.append(f"mov.b32 {{l, h}}, s{scale}; mov.b32 low, {{l, l}}; mov.b32 high, {{h, h}};")
        if format == "fp8":
            lines.append(f"mul.rn.bf16x2 t, r, low; fma.rn.bf16x2 ${i}, r, high, t;")
        else:
            lines.append(f"mul.rn.bf16x2 ${i}, r, {'high' if i % 2 else 'low'};")
    return "{ " + "\n".join(lines) + " }"


def dequantize(format: str, tile_smem: Ref, thread: Scalar) -> jax.Array:
    """Returns a packed tile as the bf16[64, 64] register operand of a wgmma."""

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), SCALAR),
        return_type=plgpu.ShapeDtypeStruct((TILE, TILE), jnp.dtype("bfloat16"), WGMMA),
    )
    def run(_: mgpu.LaunchContext, *args: Any) -> mgpu.FragmentedArray:
        words = mgpu.utils.inline_ptx(
            _dequantize_ptx(format), *map(operand, args), result_types=[int32()] * 16, has_side_effects=True
        )
        pair = ir.VectorType.get((2,), ir.BF16Type.get())
        return from_registers([mgpu.utils.bitcast(word, pair) for word in words], (TILE, TILE))

    return run(tile_smem, thread)


def send(partial: jax.Array, buffer_smem: Ref) -> None:
    """Writes a thread's fragment of float32[64, columns] to its own [columns / 8, 4] part of a shared buffer."""

    @plgpu.inline_mgpu(arg_types=(WGMMA, plgpu.RefType()))
    def run(_: mgpu.LaunchContext, partial: mgpu.FragmentedArray, buffer: ir.Value) -> None:
        address = operand(buffer)
        for i, values in enumerate(thread_elements(partial)):
            store = f"st.shared.v4.f32 [$0 + {i * _GROUP_BYTES}], {{$1, $2, $3, $4}};"
            mgpu.utils.inline_ptx(store, address, *values.flat)

    run(partial, buffer_smem)


def send_to_block(partial: jax.Array, buffer_smem: Ref, *, barrier: Ref, block: Scalar) -> None:
    """Does what `send` does, into the shared memory of a `block` of the cluster, whose `barrier` counts the bytes."""

    @plgpu.inline_mgpu(arg_types=(WGMMA, plgpu.RefType(), plgpu.RefType(), SCALAR))
    def run(_: mgpu.LaunchContext, partial: mgpu.FragmentedArray, *args: Any) -> None:
        buffer, barrier, block = map(operand, args)
        remote = [
            mgpu.utils.inline_ptx("mapa.shared::cluster.u32 $0, $1, $2;", local, block, result_types=int32())
            for local in (buffer, barrier)
        ]
        store = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
        for i, values in enumerate(thread_elements(partial)):
            mgpu.utils.inline_ptx(
                f"{store} [$0 + {i * _GROUP_BYTES}], {{$2, $3, $4, $5}}, [$1];", *remote, *values.flat
            )

    run(partial, buffer_smem, barrier, block)


def receive(buffer_smem: Ref) -> jax.Array:
    """Reads back a fragment that `send` or `send_to_block` wrote."""
    shape = (TILE, 8 * buffer_smem.shape[0])

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(),), return_type=plgpu.ShapeDtypeStruct(shape, jnp.dtype("float32"), WGMMA)
    )
    def run(_: mgpu.LaunchContext, buffer: ir.Value) -> mgpu.FragmentedArray:
        f32 = ir.F32Type.get()
        address = operand(buffer)
        registers = []
        for i in range(shape[1] // 8):
            load = f"ld.shared.v4.f32 {{$0, $1, $2, $3}}, [$4 + {i * _GROUP_BYTES}];"
            values = mgpu.utils.inline_ptx(load, address, result_types=[f32] * 4, has_side_effects=True)
            registers += [vector.from_elements(ir.VectorType.get((2,), f32), values[j : j + 2]) for j in (0, 2)]
        return from_registers(registers, shape)

    return run(buffer_smem)


def store_transposed(result: jax.Array, corner_gmem: Ref, *, row_length: int, rows: Scalar) -> None:
    """Writes the accumulator float32[64, tokens] to the output, which has a row for each token.

    `corner_gmem` is the thread's own first element. Only the first `rows` rows from there are written.
    """
    row_bytes = row_length * corner_gmem.dtype.itemsize
    if corner_gmem.dtype == jnp.float32:
        store = "@p st.global.v2.f32 [$0 + {}], {{$2, $3}};"
    else:
        store = "cvt.rn.bf16x2.f32 pair, $3, $2; @p st.global.b32 [$0 + {}], pair;"

    @plgpu.inline_mgpu(arg_types=(WGMMA, plgpu.RefType(), SCALAR))
    def run(_: mgpu.LaunchContext, result: mgpu.FragmentedArray, *args: Any) -> None:
        corner, rows = map(operand, args)
        values = thread_elements(result)
        for i, j in np.ndindex(len(values), 2):
            row = 8 * i + j
            text = f"{{ .reg .pred p; .reg .b32 pair; setp.gt.s32 p, $1, {row}; {store.format(row * row_bytes)} }}"
            mgpu.utils.inline_ptx(text, corner, rows, *values[i, :, j])

    run(result, corner_gmem, rows)


def thread_elements(x: mgpu.FragmentedArray) -> np.ndarray:
    """Returns a thread's fragment of x[64, columns] as [columns / 8, its two rows, its two columns]."""
    elements = np.empty((x.registers.size, 2), object)
    for i, j in np.ndindex(elements.shape):
        elements[i, j] = vector.extract(x.registers.flat[i], [], [j])
    return elements.reshape(-1, 2, 2)


def from_registers(values: list[ir.Value], shape: tuple[int, int]) -> mgpu.FragmentedArray:
    """Returns the array whose fragment in this thread is `values`, each a pair of neighbouring columns."""
    registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(shape), object)
    for i, value in enumerate(values):
        registers.flat[i] = value
    return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)
