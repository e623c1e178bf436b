"""The per-thread routines of the Hopper kernel, which Pallas's array operations cannot express.

Hopper has no TMA gather and no cast from E4M3 to bf16. A warpgroup fetches a tile of 64 rows with plain loads: thread
t takes 16 bytes of every 64 in rows t / 4 and t / 4 + 32.

Shared memory is in the tensor cores' layout. A [64, n] bf16 matrix is [8, n / 64] blocks of 8 rows by 128 bytes, and
the 16-byte chunk k of row r sits at place k ^ (r % 8).
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

type Ref = Any

SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
BY_HEAD, BY_KEY = plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WGMMA.reduce(0)
PANEL = 128  # a tile's 512 channels are stored as panels of this many
_ROW_BYTES, _SCALE_BYTES = 576, 8
_ROW_WORDS = 38  # that one thread holds of one row: 28 of codes, 8 of rotary channels, 2 of scales
_THREAD = ".reg .b32 t; mov.u32 t, %tid.x; and.b32 t, t, 127;"
PREFETCH, MULS, HINT = "bulk", 2, ".L1::no_allocate"


def _per_thread(words: int) -> plgpu.ShapeDtypeStruct:
    """An array that stands for `words` registers of each thread."""
    shape = (128 * words,)
    return plgpu.ShapeDtypeStruct(shape, jnp.int32, layout=plgpu.Layout.WG_STRIDED(shape, vec_size=1))


def _operands(value: Any) -> list[ir.Value]:
    if isinstance(value, mgpu.FragmentedArray):
        return [vector.extract(r, [], [0]) if value.shape else r for r in value.registers.flat]
    bits = 32 if mgpu.utils.is_smem_ref(value) else 64
    return [llvm.ptrtoint(ir.IntegerType.get_signless(bits), mgpu.utils.memref_ptr(value))]


def _run(code: Sequence[str], out: plgpu.ShapeDtypeStruct | None = None, **args: Any) -> Any:
    """Runs PTX in which `$name` is a scalar or a ref's address, and `$name.i` and `$out.i` are an array's registers.

    A ref in the tensor cores' layout is passed as `[ref]`.
    """

    def kind(arg: Any) -> Any:
        if isinstance(arg, list):
            return plgpu.RefType(SWIZZLED)
        if not isinstance(arg, jax.Array) or isinstance(jax.typeof(arg), jax.ref.AbstractRef):
            return plgpu.RefType()
        return _per_thread(arg.size // 128).layout if arg.shape else plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(arg_types=[kind(arg) for arg in args.values()], return_type=out)
    def routine(_: Any, *values: Any) -> Any:
        layout = out and out.layout.to_mgpu()
        shape = layout.registers_shape(out.shape) if out else (0,)
        size = math.prod(shape) * getattr(layout, "vector_length", 1)
        results = [mgpu.utils.dtype_to_ir_type(out.dtype) for _ in range(size) if out]
        names, operands = [f"out.{i}" for i in range(len(results))], []
        for name, value in zip(args, values, strict=True):
            registers = _operands(value)
            names += [name] if len(registers) == 1 else [f"{name}.{i}" for i in range(len(registers))]
            operands += registers
        text = "\n".join(["{", _THREAD, *code, "}"])
        for number, name in sorted(enumerate(names), key=lambda item: -len(item[1])):
            text = text.replace(f"${name}", f"${number}")
        made = mgpu.utils.inline_ptx(text, *operands, result_types=results or None, has_side_effects=True)
        if out is None:
            return None
        register_type = layout.registers_element_type(results[0])
        if isinstance(register_type, ir.VectorType):
            made = [vector.from_elements(register_type, v) for v in itertools.batched(made, register_type.shape[0])]
        registers = np.array(made, object).reshape(shape)
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=mgpu.utils.is_signed(out.dtype))

    return routine(*(arg[0] if isinstance(arg, list) else arg for arg in args.values()))


def _vector(name: str, start: int, size: int = 4) -> str:
    return "{" + ", ".join(f"{name}{start + i}" for i in range(size)) + "}"


def fence() -> None:
    """Makes this thread's stores to shared memory visible to the tensor cores, without waiting for its warpgroup."""
    _run(["fence.proxy.async.shared::cta;"])


def prefetch(block: Ref) -> None:
    """Starts a contiguous block on its way into L2."""
    size = math.prod(block.shape) * block.dtype.itemsize
    _run([f".reg .pred p; setp.eq.b32 p, t, 0; @p cp.async.bulk.prefetch.L2.global [$block], {size};"], block=block)


def load_indices(window: Ref, compressed: Ref, in_window: jax.Array, start: jax.Array, stop: jax.Array) -> jax.Array:
    """The two rows that each thread fetches of the tile at `start` in one of two lists, or -1 at and past `stop`."""
    code = [
        ".reg .b64 list; .reg .pred p; setp.ne.b32 p, $in_window, 0; selp.b64 list, $window, $compressed, p;",
        "shr.u32 t, t, 2; add.s32 t, t, $start; mad.wide.s32 list, t, 4, list;",
    ]
    for h in range(2):
        code.append(f"setp.lt.s32 p, t, $stop; mov.b32 $out.{h}, -1; @p ld.global.nc.b32 $out.{h}, [list+{128 * h}];")
        code.append("add.s32 t, t, 32;")
    return _run(code, _per_thread(2), window=window, compressed=compressed, in_window=in_window, start=start, stop=stop)


_CHOOSE_POOL = """.reg .b64 data, scales, at; .reg .pred p; setp.ne.b32 p, $in_window, 0;
    selp.b64 data, $data0, $data1, p; selp.b64 scales, $scales0, $scales1, p;"""


def _pool_arguments(pools: Sequence[Ref]) -> dict[str, Ref]:
    return dict(zip(("data0", "scales0", "data1", "scales1"), pools, strict=True))


def prefetch_rows(pools: Sequence[Ref], in_window: jax.Array, rows: jax.Array) -> None:
    """Starts a tile's rows on their way into L2. `pools` is the data and scales of the window, then of the others."""
    if PREFETCH == "none":
        return
    code = [
        _CHOOSE_POOL,
        ".reg .b32 row, q; and.b32 q, t, 1; setp.eq.b32 p, q, 0; selp.b32 row, $rows.0, $rows.1, p;",
        "and.b32 q, t, 2; setp.eq.b32 p, q, 0; selp.b32 row, row, -1, p; setp.ge.s32 p, row, 0;",
        f"mad.wide.s32 at, row, {_SCALE_BYTES}, scales; @p prefetch.global.L2 [at];",
        f"mad.wide.s32 at, row, {_ROW_BYTES}, data;",
    ]
    if PREFETCH == "bulk":
        code.append(f"@p cp.async.bulk.prefetch.L2.global [at], {_ROW_BYTES};")
    else:
        code += [f"@p prefetch.global.L2 [at+{o}];" for o in range(0, 576, 128 if PREFETCH == "lines" else 64)]
    _run(code, in_window=in_window, rows=rows, **_pool_arguments(pools))


def load_rows(pools: Sequence[Ref], in_window: jax.Array, rows: jax.Array) -> jax.Array:
    """Starts the loads of a tile into registers.

    For -1 the codes come from row 0 and the scales are zero, which gives zeros since no code expands to NaN.
    """
    code = [_CHOOSE_POOL, ".reg .b32 row, q; and.b32 q, t, 3; mad.wide.u32 data, q, 16, data;"]
    for h in range(2):
        word = _ROW_WORDS * h
        code += [f"mov.b32 $out.{word + i}, 0;" for i in range(28, _ROW_WORDS)]
        code += [
            f"setp.ge.s32 p, $rows.{h}, 0; max.s32 row, $rows.{h}, 0; mad.wide.s32 at, row, {_SCALE_BYTES}, scales;",
            f"@p ld.global.nc{HINT}.v2.b32 {_vector('$out.', word + 36, 2)}, [at];",
            f"mad.wide.s32 at, row, {_ROW_BYTES}, data;",
        ]
        for c in range(9):
            guard = "@p " if c >= 7 else ""
            code.append(f"{guard}ld.global.nc{HINT}.v4.b32 {_vector('$out.', word + 4 * c)}, [at+{64 * c}];")
    return _run(code, _per_thread(2 * _ROW_WORDS), in_window=in_window, rows=rows, **_pool_arguments(pools))


def store_rows(tile: Ref, tile_rows: Ref, raw: jax.Array, rows: jax.Array) -> None:
    """Expands what `load_rows` fetched into the bf16 `tile`, and notes the rows' indices in `tile_rows`."""
    group_bytes, panel_bytes = 16 * PANEL, 128 * PANEL
    code = [
        ".reg .b32 q, r, base, at<4>, o<8>, x, scale, shift; and.b32 q, t, 3; shr.u32 r, t, 2;",
        "mad.lo.u32 x, r, 4, $tile_rows; st.shared.b32 [x], $rows.0; st.shared.b32 [x+128], $rows.1;",
        f"shr.u32 base, r, 3; mad.lo.u32 base, base, {group_bytes}, $tile;",
        "and.b32 r, r, 7; mad.lo.u32 base, r, 128, base; mov.b32 shift, 0x7b807b80;",
    ]
    for i, (times, plus) in enumerate([(2, 0), (2, 1), (1, 0), (1, 4)]):  # two chunks of codes, two of rotary channels
        code.append(f"mad.lo.u32 x, q, {times}, {plus}; xor.b32 x, x, r; mad.lo.u32 at{i}, x, 16, base;")
    for h in range(2):
        word = _ROW_WORDS * h
        for c in range(8):
            panel, block = divmod(c, PANEL // 64)
            offset = panel * panel_bytes + 4 * h * group_bytes + 1024 * block
            if c == 7:
                for v in range(2):
                    code.append(f"st.shared.v4.b32 [at{2 + v}+{offset}], {_vector('$raw.', word + 28 + 4 * v)};")
                continue
            code.append(f"prmt.b32 scale, $raw.{word + 36 + c // 4}, 0, 0x4{c % 4}4{c % 4};")
            code.append(f"mad.lo.u32 scale, scale, 128, {0 if MULS == 2 else 0x3C003C00};")
            for k in range(8):
                # Two codes, sign-extended and moved into bf16's fields, read as their values over 2^120. Undoing that
                # apart from the scale keeps every scale in range.
                code.append(
                    f"prmt.b32 x, $raw.{word + 4 * c + k // 2}, 0, {'0xb3a2' if k % 2 else '0x9180'};"
                    f" shl.b32 x, x, 4; and.b32 x, x, 0x87f087f0;"
                    f" {'mul.rn.bf16x2 x, x, shift;' * (MULS - 1)} mul.rn.bf16x2 o{k}, x, scale;"
                )
            code += [f"st.shared.v4.b32 [at{v}+{offset}], {_vector('o', 4 * v)};" for v in range(2)]
    _run(code, tile=[tile], tile_rows=tile_rows, raw=raw, rows=rows)


def load_angles(rotation: Ref) -> jax.Array:
    """One token's cos and sin, as `rotate` takes them."""
    code = [".reg .b64 at; and.b32 t, t, 7; mad.wide.u32 at, t, 16, $rotation;"]
    code += [f"ld.volatile.global.v4.b32 {_vector('$out.', 4 * i)}, [at+{128 * i}];" for i in range(2)]
    return _run(code, _per_thread(8), rotation=rotation)


def rotate(matrix: Ref, angles: jax.Array, *, inverse: bool) -> None:
    """Turns the last 64 channels of `matrix` in place. A warp takes the 16 rows that it holds of a product."""
    group_bytes = 16 * matrix.shape[1]
    code = [
        ".reg .b32 c, r, base, at, x<4>, a, b, u, v; and.b32 c, t, 7; bfe.u32 r, t, 3, 2; shr.u32 base, t, 5;",
        f"mad.lo.u32 base, base, {2 * group_bytes}, $matrix; mad.lo.u32 base, r, 128, base; xor.b32 c, c, r;",
        "bar.warp.sync -1;",
    ]
    for i in range(4):
        place = f"[at+{group_bytes * (i // 2 + 1) - 1024 + 512 * (i % 2)}]"
        code.append(f"xor.b32 at, c, {4 * (i % 2)}; mad.lo.u32 at, at, 16, base;")
        code.append(f"ld.shared.v4.b32 {_vector('x', 0)}, {place};")
        for k in range(4):
            cos, sin = f"$angles.{k}", f"$angles.{4 + k}"
            code += [
                f"shl.b32 a, x{k}, 16; and.b32 b, x{k}, 0xffff0000; mul.f32 u, b, {sin}; mul.f32 v, a, {sin};",
                "neg.f32 v, v;" if inverse else "neg.f32 u, u;",
                f"fma.rn.f32 u, a, {cos}, u; fma.rn.f32 v, b, {cos}, v; cvt.rn.bf16x2.f32 x{k}, v, u;",
            ]
        code.append(f"st.shared.v4.b32 {place}, {_vector('x', 0)};")
    _run([*code, "bar.warp.sync -1;"], matrix=[matrix], angles=angles)


def sum_of_squares(q: Ref) -> jax.Array:
    """Of each row of the [64, 512] `q`, as the diagonal of its product with itself: a tenth of the instructions."""
    code = [
        ".reg .b32 r, c, base, at, a<4>, d<8>, lane; .reg .pred odd;",
        "shr.u32 base, t, 5; bfe.u32 r, t, 3, 1; mad.lo.u32 base, base, 2, r; mad.lo.u32 base, base, 8192, $q;",
        "and.b32 r, t, 7; mad.lo.u32 base, r, 128, base; bfe.u32 c, t, 4, 1; xor.b32 c, c, r;",
        *(f"mov.b32 d{i}, 0;" for i in range(8)),
    ]
    for k in range(4):
        code.append(f"xor.b32 at, c, {2 * k}; mad.lo.u32 at, at, 16, base;")
        for block in range(8):
            code.append(f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {_vector('a', 0)}, [at+{1024 * block}];")
            for h in range(2):
                d = _vector("d", 4 * h)
                code.append(
                    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
                    f" {d}, {_vector('a', 0)}, {{a{h}, a{h + 2}}}, {d};"
                )
    # Row g of eight has its diagonal entry in lane 4 g + g / 2, as the first of two for an even g.
    code.append("bfe.u32 r, t, 2, 3; shr.u32 lane, r, 1; mad.lo.u32 lane, r, 4, lane;")
    code.append("and.b32 r, r, 1; setp.ne.b32 odd, r, 0;")
    for h in range(2):
        code.append(f"selp.b32 c, d{6 * h + 1}, d{6 * h}, odd; shfl.sync.idx.b32 $out.{h}, c, lane, 31, -1;")
    return _run(code, plgpu.ShapeDtypeStruct((64,), jnp.float32, layout=BY_HEAD), q=[q])


def logits(q: Ref, tile: Ref) -> jax.Array:
    """q times the transposed tile. Through `plgpu.wgmma`, the 32 descriptors of q leave the loop and spill."""
    code = [".reg .b32 base<2>, low; .reg .b64 matrix<2>; .reg .pred add;"]
    for i, address in enumerate(("$q", "$tile")):  # the shuffle proves to the assembler that the address is uniform
        code.append(f"bfe.u32 low, {address}, 4, 14; shfl.sync.idx.b32 base{i}, low, 0, 31, -1;")
    code.append("wgmma.fence.sync.aligned;")
    for channel in range(0, 512, 16):
        for i, columns in enumerate((512, PANEL)):
            panel, column = divmod(channel, columns)
            offset = 128 * columns * panel + 1024 * (column // 64) + 2 * (column % 64)
            # The high word holds the 128-byte swizzle and the distance between groups of 8 rows, in 16 bytes.
            code.append(f"add.u32 low, base{i}, {offset // 16}; mov.b64 matrix{i}, {{low, {0x40000000 + columns}}};")
        code.append(
            f"setp.ne.b32 add, {channel}, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"
            f" {_vector('$out.', 0, 32)}, matrix0, matrix1, add, 1, 1, 0, 0;"
        )
    code.append("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;")
    return _run(code, plgpu.ShapeDtypeStruct((64, 64), jnp.float32, layout=plgpu.Layout.WGMMA), q=[q], tile=[tile])
