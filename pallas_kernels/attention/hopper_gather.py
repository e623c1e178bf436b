"""How a warpgroup of the Hopper kernel turns 64 scattered pool rows into a bf16 tile.

Hopper has no TMA gather and no cast from E4M3 to bf16. Thread t takes 16 bytes of every 64 in rows t / 4 (the low half
of the tile) and t / 4 + 32 (the high half). The low half travels in registers and the high half through a staging area,
because a warp can only wait for all its plain loads at once, and there is room to stage only half a tile.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from pallas_kernels.attention.hopper_ptx import PANEL, Ref, per_thread, registers, run

WORDS = 30  # that a thread holds of a row: 28 of codes, 2 of scales
_ROW_BYTES, _SCALE_BYTES = 576, 8
_STAGED = ".reg .b32 codes, scale; mad.lo.u32 codes, t, 16, $staged; mad.lo.u32 scale, t, 8, $staged;"
_PREFETCH_ROTARY = "mad.wide.u32 at, q, 16, at; prefetch.global.L2 [at+448];"
_COMMIT_AND_NOTE_ROWS = """cp.async.commit_group; and.b32 r, t, 124; add.u32 r, r, $tile_rows;
    st.shared.b32 [r], $rows.0; st.shared.b32 [r+128], $rows.1;"""


class Source(NamedTuple):
    """Where a tile comes from."""

    in_window: jax.Array
    rows: jax.Array


def load_indices(lists: Sequence[Ref], in_window: jax.Array, start: jax.Array, stop: jax.Array) -> jax.Array:
    """Each thread's two rows of the tile at `start` in the window's list or the other, or -1 at and past `stop`."""
    code = [
        ".reg .b64 list; .reg .pred p; setp.ne.b32 p, $in_window, 0; selp.b64 list, $window, $others, p;",
        "shr.u32 t, t, 2; add.s32 t, t, $start; mad.wide.s32 list, t, 4, list;",
    ]
    for h in range(2):
        code.append(f"setp.lt.s32 p, t, $stop; mov.b32 $out.{h}, -1; @p ld.global.b32 $out.{h}, [list+{128 * h}];")
        code.append("add.s32 t, t, 32;")
    return run(code, per_thread(2), window=lists[0], others=lists[1], in_window=in_window, start=start, stop=stop)


def _run_on_pool(code: list[str], out: Any, pools: Sequence[Ref], source: Source, **args: Any) -> Any:
    """`pools` is the window's data and scales, then the others'. Points `data` at the thread's bytes of row 0."""
    choose = """.reg .b64 data, scales, at, scales_at; .reg .b32 q, row; .reg .pred p;
        setp.ne.b32 p, $in_window, 0; selp.b64 data, $data0, $data1, p; selp.b64 scales, $scales0, $scales1, p;
        and.b32 q, t, 3; mad.wide.u32 data, q, 16, data;"""
    refs = dict(zip(("data0", "scales0", "data1", "scales1"), pools, strict=True))
    return run([choose, *code], out, **refs, **source._asdict(), **args)


def _point_at_row(half: int) -> str:
    """For -1 the codes come from row 0 and the scales are zero, which gives zeros since no code expands to NaN."""
    return f"""setp.ge.s32 p, $rows.{half}, 0; max.s32 row, $rows.{half}, 0;
        mad.wide.s32 at, row, {_ROW_BYTES}, data; mad.wide.s32 scales_at, row, {_SCALE_BYTES}, scales;"""


def _tile_place(half: int, block: int) -> int:
    """From a thread's first row in channel block 0, to either of its rows in any block."""
    panel, block = divmod(block, PANEL // 64)
    return 128 * PANEL * panel + 64 * PANEL * half + 1024 * block


def _tile_chunks(times: int, second: int) -> str:
    """Points `to0` and `to1` at the chunks `times` * (t % 4) and `second` further on, of the thread's first row."""
    return f""".reg .b32 r, base, to<2>; shr.u32 base, t, 5; mad.lo.u32 base, base, {16 * PANEL}, $tile;
        bfe.u32 r, t, 2, 3; mad.lo.u32 base, r, 128, base; and.b32 to0, t, 3; mul.lo.u32 to0, to0, {times};
        xor.b32 to0, to0, r; xor.b32 to1, to0, {second};
        mad.lo.u32 to0, to0, 16, base; mad.lo.u32 to1, to1, 16, base;"""


def load_low(pools: Sequence[Ref], source: Source) -> jax.Array:
    """Starts the low half's codes and scales on their way to registers, and its rotary channels to L2."""
    code = [
        _point_at_row(0),
        f"mov.b32 $out.28, 0; mov.b32 $out.29, 0; @p ld.global.v2.b32 {registers('$out.', 28, 2)}, [scales_at];",
        *(f"ld.global.v4.b32 {registers('$out.', 4 * c)}, [at+{64 * c}];" for c in range(7)),
        _PREFETCH_ROTARY,
        "bar.warp.sync -1;",  # or the assembler puts the loads off until they are needed
    ]
    return _run_on_pool(code, per_thread(WORDS), pools, source)


def stage_high(pools: Sequence[Ref], source: Source, staged: Ref) -> None:
    """As `load_low` for the high half, but into shared memory, where each thread has its own places."""
    code = [
        _STAGED,
        _point_at_row(1),
        f".reg .b32 size; selp.b32 size, 8, 0, p; cp.async.ca.shared.global [scale+{2048 * 7}], [scales_at], 8, size;",
        *(f"cp.async.cg.shared.global [codes+{2048 * c}], [at+{64 * c}], 16;" for c in range(7)),
        _PREFETCH_ROTARY,
        "cp.async.commit_group;",
    ]
    _run_on_pool(code, None, pools, source, staged=staged)


def take_high(staged: Ref) -> jax.Array:
    """What `stage_high` fetched, as `load_low` returns it. Must follow `copy_rotary`, for which it does not wait."""
    code = [_STAGED, "cp.async.wait_group 1;"]
    code += [f"ld.shared.v4.b32 {registers('$out.', 4 * c)}, [codes+{2048 * c}];" for c in range(7)]
    code.append(f"ld.shared.v2.b32 {registers('$out.', 28, 2)}, [scale+{2048 * 7}];")
    return run(code, per_thread(WORDS), staged=staged)


def copy_rotary(pools: Sequence[Ref], source: Source, tile: Ref, tile_rows: Ref) -> None:
    """Starts the copy of the rotary channels, which need no conversion, and notes the rows' indices in `tile_rows`."""
    code = [_tile_chunks(1, 4), ".reg .b32 size;"]
    for half in range(2):
        code += [_point_at_row(half), "selp.b32 size, 16, 0, p;"]
        for v in range(2):
            code.append(f"cp.async.cg.shared.global [to{v}+{_tile_place(half, 7)}], [at+{448 + 64 * v}], 16, size;")
    code.append(_COMMIT_AND_NOTE_ROWS)
    _run_on_pool(code, None, pools, source, tile=[tile], tile_rows=tile_rows)


def copy_expanded(pools: Sequence[Ref], source: Source, tile: Ref, tile_rows: Ref) -> None:
    """As `copy_rotary`, for all channels of rows that are in bf16 already. `pools` is the window's and the others'."""
    code = [
        _tile_chunks(1, 4),
        ".reg .b64 data, at; .reg .b32 size, row; .reg .pred p; setp.ne.b32 p, $in_window, 0;",
        "selp.b64 data, $data0, $data1, p; and.b32 r, t, 3; mad.wide.u32 data, r, 16, data;",
    ]
    for half in range(2):
        code.append(f"setp.ge.s32 p, $rows.{half}, 0; max.s32 row, $rows.{half}, 0; selp.b32 size, 16, 0, p;")
        code.append("mad.wide.s32 at, row, 1024, data;")
        for c in range(16):
            place = f"[to{c % 2}+{_tile_place(half, c // 2)}]"
            code.append(f"cp.async.cg.shared.global.L2::128B {place}, [at+{64 * c}], 16, size;")
    code.append(_COMMIT_AND_NOTE_ROWS)
    run(code, data0=pools[0], data1=pools[1], **source._asdict(), tile=[tile], tile_rows=tile_rows)


def wait_for_copies() -> None:
    run(["cp.async.wait_group 0;"])


def expand(tile: Ref, codes: jax.Array, half: int) -> None:
    """Stores one half's plain channels into `tile`."""
    code = [_tile_chunks(2, 1), ".reg .b32 o<8>, x, scale, shift; mov.b32 shift, 0x7b807b80;"]
    for c in range(7):
        code.append(f"prmt.b32 scale, $codes.{28 + c // 4}, 0, 0x4{c % 4}4{c % 4};")
        code.append("shl.b32 scale, scale, 7;")
        for k in range(8):
            # Two codes, sign-extended and moved into bf16's fields, read as their values over 2^120. Undoing that
            # apart from the scale keeps every scale in range.
            code.append(
                f"prmt.b32 x, $codes.{4 * c + k // 2}, 0, {'0xb3a2' if k % 2 else '0x9180'};"
                f" shl.b32 x, x, 4; and.b32 x, x, 0x87f087f0;"
                f" mul.rn.bf16x2 x, x, shift; mul.rn.bf16x2 o{k}, x, scale;"
            )
        code += [f"st.shared.v4.b32 [to{v}+{_tile_place(half, c)}], {registers('o', 4 * v)};" for v in range(2)]
    run(code, tile=[tile], codes=codes)
