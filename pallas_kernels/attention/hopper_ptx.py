"""Inline PTX for the Hopper attention kernel: the steps on queries and logits that Pallas's own operations make slow.

`run` embeds a piece of PTX in a kernel, with named operands. The other functions are written with it.

Matrices in shared memory have the 128-byte swizzle that wgmma reads. A [64, n] bf16 matrix is [8, n / 64] blocks of
8 rows by 128 bytes, and the 16-byte chunk k of row r is stored as chunk k ^ (r % 8).

Matrices in registers have wgmma's accumulator layout. A thread holds parts of two rows, and its register i belongs to
row i // 2 % 2 of those. Four neighbouring threads share each row.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.mosaic_types import READ_ONLY, SWIZZLED

type Ref = Any

BY_HEAD = plgpu.Layout.WGMMA.reduce(1)  # the layout of one value for each row of the logits
BY_KEY = plgpu.Layout.WGMMA.reduce(0)  # and for each column
PANEL = 128  # a tile's 512 channels are stored as panels of this many
HELD = 256  # the first channels of a query, which stay in registers
_HEADROOM = 8.0  # probabilities may reach 2 to this power before the running maximum is raised
_WGMMA = "wgmma.mma_async.sync.aligned.m64n{}k16.f32.bf16.bf16"
_COMMIT = "wgmma.commit_group.sync.aligned;"
_PER_HEAD = plgpu.ShapeDtypeStruct((64,), jnp.dtype("float32"), layout=BY_HEAD)
_SCALAR = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), layout=plgpu.Layout.WG_SPLAT(()))


def per_thread(words: int) -> plgpu.ShapeDtypeStruct:
    """Returns the type of an array that stands for `words` registers of each thread."""
    shape = (128 * words,)
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype("int32"), layout=plgpu.Layout.WG_STRIDED(shape, vec_size=1))


def _accumulator(columns: int) -> plgpu.ShapeDtypeStruct:
    return plgpu.ShapeDtypeStruct((64, columns), jnp.dtype("float32"), layout=plgpu.Layout.WGMMA)


def _operands(value: Any) -> list[ir.Value]:
    """Returns an array's registers, or a ref's address."""
    if isinstance(value, mgpu.FragmentedArray):
        if not value.shape:
            return [value.registers.item()]
        return [vector.extract(r, [], [i]) for r in value.registers.flat for i in range(r.type.shape[0])]
    bits = 32 if mgpu.utils.is_smem_ref(value) else 64
    return [llvm.ptrtoint(ir.IntegerType.get_signless(bits), mgpu.utils.memref_ptr(value))]


def _register_types(out: plgpu.ShapeDtypeStruct) -> list[ir.Type]:
    """Returns the type of each scalar that a thread holds of `out`."""
    layout: Any = out.layout.to_mgpu()
    count = math.prod(layout.registers_shape(out.shape)) * getattr(layout, "vector_length", 1)
    return [mgpu.utils.dtype_to_ir_type(out.dtype)] * count


def _from_registers(scalars: Any, out: plgpu.ShapeDtypeStruct) -> mgpu.FragmentedArray:
    """Assembles the scalars that a thread holds into an array of type `out`."""
    layout: Any = out.layout.to_mgpu()
    register_type = layout.registers_element_type(mgpu.utils.dtype_to_ir_type(out.dtype))
    if isinstance(register_type, ir.VectorType):
        groups = itertools.batched(scalars, register_type.shape[0])
        scalars = [vector.from_elements(register_type, group) for group in groups]
    held = np.array(scalars, object).reshape(layout.registers_shape(out.shape))
    return mgpu.FragmentedArray(_registers=held, _layout=layout, _is_signed=mgpu.utils.is_signed(out.dtype))


def run(code: Sequence[str], out: plgpu.ShapeDtypeStruct | None = None, **args: Any) -> Any:
    """Runs PTX in every thread of the warpgroup.

    Args:
        code: Lines of PTX. `$name` is a scalar argument or a ref's address, and `$name.i` and `$out.i` are the
            registers of an array. The register `t` starts as the thread's index in its warpgroup.
        out: The type of the result, if there is one.
        **args: The operands. A swizzled ref is passed as `[ref]`. A float array is an accumulator or has one value per
            head, and an integer array has a type from `per_thread`.
    """

    def arg_type(arg: Any) -> Any:
        if isinstance(arg, list):
            return plgpu.RefType(SWIZZLED)
        if not isinstance(arg, jax.Array) or isinstance(jax.typeof(arg), jax.ref.AbstractRef):
            return READ_ONLY
        if arg.dtype == jnp.float32:
            return plgpu.Layout.WGMMA if arg.ndim == 2 else BY_HEAD
        return per_thread(arg.size // 128).layout if arg.shape else plgpu.Layout.WG_SPLAT(())

    @plgpu.inline_mgpu(arg_types=[arg_type(arg) for arg in args.values()], return_type=out)
    def routine(_: Any, *values: Any) -> Any:
        result_types = [] if out is None else _register_types(out)
        names = [f"out.{i}" for i in range(len(result_types))]
        operands = []
        for name, value in zip(args, values, strict=True):
            words = _operands(value)
            names += [name] if len(words) == 1 else [f"{name}.{i}" for i in range(len(words))]
            operands += words
        text = "\n".join(["{ .reg .b32 t; mov.u32 t, %tid.x; and.b32 t, t, 127;", *code, "}"])
        # The longest names go first, so that `$out.1` does not replace the start of `$out.10`.
        for number, name in sorted(enumerate(names), key=lambda item: -len(item[1])):
            text = text.replace(f"${name}", f"${number}")
        results = mgpu.utils.inline_ptx(
            text, *operands, result_types=result_types, has_side_effects=True, convergent=True
        )
        return None if out is None else _from_registers(results, out)

    return routine(*(arg[0] if isinstance(arg, list) else arg for arg in args.values()))


def registers(name: str, start: int, size: int = 4) -> str:
    """Returns a PTX vector of consecutive registers, such as `{x0, x1, x2, x3}`."""
    return "{" + ", ".join(f"{name}{start + i}" for i in range(size)) + "}"


def fence() -> None:
    """Makes the stores that this thread has waited for visible to wgmma.

    The consumer runs this fence, because in the producer it would stall on the loads that are in flight.
    """
    run(["fence.proxy.async.shared::cta;"])


def sync_warpgroup() -> None:
    """Waits for the warpgroup's other warps, as `plgpu.commit_smem` does after its fence."""
    run(["mov.u32 t, %tid.x; shr.u32 t, t, 7; add.u32 t, t, 1; bar.sync t, 128;"])


def prefetch(block: Ref) -> None:
    """Prefetches a contiguous block into L2."""
    size = math.prod(block.shape) * block.dtype.itemsize
    run([f".reg .pred p; setp.eq.b32 p, t, 0; @p cp.async.bulk.prefetch.L2.global [$block], {size};"], block=block)


def start_load(word: Ref) -> jax.Array:
    """Starts loading a scalar, which `finish_load` returns.

    The address adds %tid.y, which is 0, because ptxas would wait at once for a load that it knows to be uniform.
    """
    code = [".reg .b64 at; mov.u32 t, %tid.y; mad.wide.u32 at, t, 4, $word; ld.global.b32 $out.0, [at];"]
    return run(code, per_thread(1), word=word)


def finish_load(word: jax.Array) -> jax.Array:
    """Waits for `start_load`, and returns its value as a scalar."""
    return run(["shfl.sync.idx.b32 $out.0, $word, 0, 31, -1;"], _SCALAR, word=word)


# Sets `head0` and `head1` to the thread's two rows of an accumulator.
_FIND_HEADS = """.reg .b32 head<2>; .reg .b64 at; .reg .pred p; shr.u32 head1, t, 5; bfe.u32 head0, t, 2, 3;
    mad.lo.u32 head0, head1, 16, head0; add.u32 head1, head0, 8;"""


def load_by_head(values: Ref) -> jax.Array:
    """Loads a float for each of a block's heads from global memory. The rows past the last head get 0."""
    line = """mov.b32 $out.{0}, 0; setp.lt.u32 p, head{0}, {1}; mad.wide.u32 at, head{0}, 4, $values;
        @p ld.global.b32 $out.{0}, [at];"""
    return run([_FIND_HEADS, *(line.format(h, values.shape[0]) for h in range(2))], _PER_HEAD, values=values)


def store_by_head(values: Ref, x: jax.Array) -> None:
    """Stores a float for each of a block's heads in global memory."""
    line = "setp.lt.u32 p, head{0}, {1}; mad.wide.u32 at, head{0}, 4, $values; @p st.global.b32 [at], $x.{0};"
    run([_FIND_HEADS, *(line.format(h, values.shape[0]) for h in range(2))], values=values, x=x)


def zero_past(x: jax.Array, heads: int) -> jax.Array:
    """Returns `x`, which has a float for each row, with 0 in the rows past the first `heads`."""
    line = "setp.lt.u32 p, head{0}, {1}; selp.b32 $out.{0}, $x.{0}, 0, p;"
    return run([_FIND_HEADS, *(line.format(h, heads) for h in range(2))], _PER_HEAD, x=x)


def load_angles(rotation: Ref) -> jax.Array:
    """Loads one token's cosines and sines, as `rotate` takes them."""
    code = [".reg .b64 at; and.b32 t, t, 7; mad.wide.u32 at, t, 16, $rotation;"]
    code += [f"ld.volatile.global.v4.b32 {registers('$out.', 4 * i)}, [at+{128 * i}];" for i in range(2)]
    return run(code, per_thread(8), rotation=rotation)


def rotate(matrix: Ref, angles: jax.Array) -> None:
    """Applies RoPE to the last 64 channels of `matrix` in place. A warp takes its own 16 rows of an accumulator."""
    group_bytes = 16 * matrix.shape[1]
    code = [
        ".reg .b32 c, r, base, at, x<4>, a, b, u, v; and.b32 c, t, 7; bfe.u32 r, t, 3, 2; shr.u32 base, t, 5;",
        f"mad.lo.u32 base, base, {2 * group_bytes}, $matrix; mad.lo.u32 base, r, 128, base; xor.b32 c, c, r;",
        "bar.warp.sync -1;",
    ]
    for i in range(4):
        address = f"[at+{group_bytes * (i // 2 + 1) - 1024 + 512 * (i % 2)}]"
        code.append(f"xor.b32 at, c, {4 * (i % 2)}; mad.lo.u32 at, at, 16, base;")
        code.append(f"ld.shared.v4.b32 {registers('x', 0)}, {address};")
        for k in range(4):
            cos, sin = f"$angles.{k}", f"$angles.{4 + k}"
            code += [
                f"shl.b32 a, x{k}, 16; and.b32 b, x{k}, 0xffff0000; mul.f32 u, b, {sin}; mul.f32 v, a, {sin};",
                f"neg.f32 u, u; fma.rn.f32 u, a, {cos}, u; fma.rn.f32 v, b, {cos}, v; cvt.rn.bf16x2.f32 x{k}, v, u;",
            ]
        code.append(f"st.shared.v4.b32 {address}, {registers('x', 0)};")
    run([*code, "bar.warp.sync -1;"], matrix=[matrix], angles=angles)


def rotate_back(acc: jax.Array, rotation: Ref, *, where: jax.Array) -> jax.Array:
    """Undoes RoPE on the last 64 columns of an accumulator, unless `where` is 0. A thread holds both of each pair."""
    size = acc.size // 128
    code = [f"mov.b32 $out.{i}, $acc.{i};" for i in range(size)]
    code.append(""".reg .f32 cosine<8>, sine<8>, u, v; .reg .b64 at; .reg .pred p;
        setp.eq.b32 p, $where, 0; @p bra.uni done; and.b32 t, t, 3; mad.wide.u32 at, t, 4, $rotation;""")
    code += [f"ld.global.b32 cosine{j}, [at+{16 * j}]; ld.global.b32 sine{j}, [at+{128 + 16 * j}];" for j in range(8)]
    for i in range(0, 32, 2):
        a, b, j = f"$out.{size - 32 + i}", f"$out.{size - 31 + i}", i // 4
        code.append(f"mul.f32 u, {b}, sine{j}; mul.f32 v, {a}, sine{j}; neg.f32 v, v;")
        code.append(f"fma.rn.f32 {a}, {a}, cosine{j}, u; fma.rn.f32 {b}, {b}, cosine{j}, v;")
    return run([*code, "done:"], _accumulator(acc.shape[1]), acc=acc, rotation=rotation, where=where)


def _offset(matrix: Ref, channel: int) -> int:
    """Returns the bytes to `channel` of row 0, before the swizzle, in a matrix of 64 rows that may be in panels."""
    panel, column = divmod(channel, matrix.shape[-1])
    return 128 * matrix.shape[-1] * panel + 1024 * (column // 64) + 2 * (column % 64)


def _load_fragments(q: Ref, name: str) -> Iterator[str]:
    """Yields PTX that loads the next 16 channels of `$q` as wgmma's left operand, to four registers of `name`."""
    start = f""".reg .b32 r, c, base, at; shr.u32 base, t, 5; bfe.u32 r, t, 3, 1; mad.lo.u32 base, base, 2, r;
        mad.lo.u32 base, base, {16 * q.shape[-1]}, $q; and.b32 r, t, 7; mad.lo.u32 base, r, 128, base;
        bfe.u32 c, t, 4, 1; xor.b32 c, c, r;"""
    for channel in range(0, math.prod(q.shape) // 64, 16):
        address = f"[at+{_offset(q, channel - channel % 64)}]"
        yield f"""{"" if channel else start} xor.b32 at, c, {channel % 64 // 8}; mad.lo.u32 at, at, 16, base;
            ldmatrix.sync.aligned.m8n8.x4.shared.b16 {registers(name, channel // 4)}, {address};"""


def hold_query(q: Ref) -> jax.Array:
    """Loads the `HELD` channels of a query into registers."""
    return run(list(_load_fragments(q, "$out.")), per_thread(HELD // 4), q=[q])


def sum_of_squares(held: jax.Array, rest: Ref) -> jax.Array:
    """Returns the sum of squares of each head of a query, from its held channels and the rest."""

    def add(word: str, i: int) -> str:
        return f"""shl.b32 x, {word}, 16; fma.rn.f32 sum{i % 2}, x, x, sum{i % 2};
            and.b32 x, {word}, 0xffff0000; fma.rn.f32 sum{2 + i % 2}, x, x, sum{2 + i % 2};"""

    code = [f".reg .b32 x, sum<4>, rest<{rest.shape[1] // 4}>;", *(f"mov.b32 sum{i}, 0;" for i in range(4))]
    for step, load in enumerate(_load_fragments(rest, "rest")):
        words = range(4 * step, 4 * step + 4)
        code += [load, *(add(f"$held.{i}", i) for i in words), *(add(f"rest{i}", i) for i in words)]
    for h in range(2):
        code.append(f"add.f32 $out.{h}, sum{h}, sum{2 + h};")
        code += [f"shfl.sync.bfly.b32 x, $out.{h}, {n}, 31, -1; add.f32 $out.{h}, $out.{h}, x;" for n in (1, 2)]
    return run(code, _PER_HEAD, held=held, q=[rest])


def _start_descriptors(*names: str) -> list[str]:
    """Returns the PTX that `_descriptor` needs. The shuffle proves to the assembler that an address is uniform."""
    line = """.reg .b32 {0}_base; .reg .b64 {0}_descriptor; bfe.u32 low, ${0}, 4, 14;
        shfl.sync.idx.b32 {0}_base, low, 0, 31, -1;"""
    return [".reg .b32 low; .reg .pred add;", *map(line.format, names), "wgmma.fence.sync.aligned;"]


def _descriptor(name: str, matrix: Ref, offset: int) -> str:
    """Returns PTX that points `name`'s wgmma descriptor at `offset` bytes into `matrix`.

    In units of 16 bytes, the low word has the address and the distance between runs of 64 channels. The high word has
    the distance between groups of 8 rows, and the 128-byte swizzle.
    """
    high = 0x40000000 + matrix.shape[-1]
    return f"add.u32 low, {name}_base, {offset // 16 + (64 << 16)}; mov.b64 {name}_descriptor, {{low, {high}}};"


def start_logits(held: jax.Array, rest: Ref, tile: Ref) -> jax.Array:
    """Starts `q @ tile.T`, which `finish_product` returns. The query is in `held` and `rest`.

    With both operands in shared memory, a product this narrow takes all of that memory's bandwidth, and the gather
    stalls. The held channels save a quarter of it.
    """
    code = _start_descriptors("rest", "tile")
    for channel in range(0, 512, 16):
        code.append(_descriptor("tile", tile, _offset(tile, channel)))
        if channel < HELD:
            operands = f"{registers('$held.', channel // 4)}, tile_descriptor, add, 1, 1, 0"
        else:
            code.append(_descriptor("rest", rest, _offset(rest, channel - HELD)))
            operands = "rest_descriptor, tile_descriptor, add, 1, 1, 0, 0"
        code.append(f"setp.ne.b32 add, {channel}, 0; {_WGMMA.format(64)} {registers('$out.', 0, 32)}, {operands};")
    return run([*code, _COMMIT], _accumulator(64), held=held, rest=[rest], tile=[tile])


def start_values(acc: jax.Array, probs: Ref, panels: Ref) -> jax.Array:
    """Starts `acc + probs @ panels` for two panels, and waits until the first 32 keys are no longer read."""
    code = [f"mov.b32 $out.{i}, $acc.{i};" for i in range(128)]
    code += [*_start_descriptors("probs", "panels"), "setp.eq.b32 add, 0, 0;"]
    for key in range(0, 64, 16):
        code.append(_descriptor("probs", probs, 2 * key))
        for i in range(2):
            code.append(_descriptor("panels", panels, _offset(panels, i * PANEL) + 2 * PANEL * key))
            operands = "probs_descriptor, panels_descriptor, add, 1, 1, 0, 1"
            code.append(f"{_WGMMA.format(PANEL)} {registers('$out.', 64 * i, 64)}, {operands};")
        if key % 32:
            code.append(_COMMIT)
    code.append("wgmma.wait_group.sync.aligned 1;")
    return run(code, _accumulator(2 * PANEL), acc=acc, probs=[probs], panels=[panels])


def finish_product(acc: jax.Array) -> jax.Array:
    """Waits for the warpgroup's wgmmas, and returns their accumulator."""
    code = ["wgmma.wait_group.sync.aligned 0;", *(f"mov.b32 $out.{i}, $acc.{i};" for i in range(acc.size // 128))]
    return run(code, _accumulator(acc.shape[1]), acc=acc)


def any_missing(rows: Ref) -> jax.Array:
    """Says whether any of a tile's 64 indices is -1."""
    code = [
        ".reg .b32 a, b; .reg .pred p; and.b32 t, t, 31; mad.lo.u32 t, t, 8, $rows; ld.shared.v2.b32 {a, b}, [t];",
        "or.b32 a, a, b; setp.lt.s32 p, a, 0; vote.sync.ballot.b32 $out.0, p, -1;",
    ]
    return run(code, _SCALAR, rows=rows) != 0


def update_row_max(row_max: jax.Array, logits: jax.Array, scale: jax.Array) -> jax.Array:
    """Returns each row's running maximum of `logits * scale`, updated lazily.

    A warp keeps its old maxima unless a logit exceeds one by `_HEADROOM`. Most tiles pass that test, and so skip both
    the shuffles between a row's four threads and the work of `rescale`.
    """
    code = [".reg .f32 high<2>, x; .reg .pred p; setp.ne.b32 p, 0, 0;"]
    for h in range(2):
        first, *others = (i for i in range(32) if i // 2 % 2 == h)
        code += [f"mov.b32 high{h}, $logits.{first};", *(f"max.f32 high{h}, high{h}, $logits.{i};" for i in others)]
        code.append(f"mul.f32 high{h}, high{h}, $scale.{h}; mov.b32 $out.{h}, $row_max.{h};")
        code.append(f"add.f32 x, $row_max.{h}, {_HEADROOM}; setp.gt.or.f32 p, high{h}, x, p;")
    code.append("vote.sync.any.pred p, p, -1; @!p bra.uni done;")
    for h in range(2):
        code += [f"shfl.sync.bfly.b32 x, high{h}, {lanes}, 31, -1; max.f32 high{h}, high{h}, x;" for lanes in (1, 2)]
        code.append(f"max.f32 $out.{h}, high{h}, $row_max.{h};")
    return run([*code, "done:"], _PER_HEAD, row_max=row_max, logits=logits, scale=scale)


def exponentials(logits: jax.Array, scale: jax.Array, offset: jax.Array) -> jax.Array:
    """Returns `exp2(logits * scale + offset)`, in two instructions an element."""
    line = "fma.rn.f32 $out.{0}, $logits.{0}, $scale.{1}, $offset.{1}; ex2.approx.ftz.f32 $out.{0}, $out.{0};"
    code = [line.format(i, i // 2 % 2) for i in range(32)]
    return run(code, _accumulator(64), logits=logits, scale=scale, offset=offset)


def rescale(acc: jax.Array, factor: jax.Array) -> jax.Array:
    """Multiplies each row of `acc` by its `factor`. A warp whose factors are all 1 skips the work."""
    size = acc.size // 128
    code = [f"mov.b32 $out.{i}, $acc.{i};" for i in range(size)]
    code.append(".reg .pred p; setp.eq.f32 p, $factor.0, 1.0; setp.eq.and.f32 p, $factor.1, 1.0, p;")
    code.append("vote.sync.all.pred p, p, -1; @p bra.uni done;")
    code += [f"mul.f32 $out.{i}, $out.{i}, $factor.{i // 2 % 2};" for i in range(size)]
    return run([*code, "done:"], _accumulator(acc.shape[1]), acc=acc, factor=factor)
