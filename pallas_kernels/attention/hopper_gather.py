"""The PTX with which the Hopper kernel's producer turns 64 scattered KV cache rows into a bf16 tile.

Hopper has no TMA gather and no cast from E4M3 to bf16, so the threads load and convert the rows themselves. A packed
row is seven blocks of 64 E4M3 codes and then 64 rotary channels in bf16. Four threads share a row, each taking 16 bytes
of every 64. Thread t works on row t / 4, in the tile's low half, and on row t / 4 + 32, in its high half.

The halves take different routes, so that one can be in flight while the other is converted:

    low half          `load_low`, plain loads to registers, and then `expand_low`
    high half         `stage_high`, cp.async to a staging buffer, and then `take_high` and `expand_high`
    rotary channels   `copy_rotary`, cp.async straight into the tile

They cannot both use plain loads, because a warp can only wait for all of those at once. They cannot both be staged,
because shared memory has room for only half a packed tile.

`hopper_gather_v41` has these routines for V4.1's rows. All but `expand_high` have the same arguments there, which is
why `expand_low` takes two that it does not need here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from pallas_kernels.attention.hopper_ptx import PANEL, Ref, per_thread, registers, run

RUNS = 7  # of 64 codes in a row
ROW_WORDS = 30  # the 32-bit words that a thread holds of a row: 28 of codes and 2 of scales
_ROW_BYTES = 576
_SCALE_BYTES = 8
# Points `codes` and `staged` at the thread's own part of the staging buffer: its codes, and its scales.
POINT_AT_STAGING = ".reg .b32 codes, staged; mad.lo.u32 codes, t, 16, $staging; mad.lo.u32 staged, t, 8, $staging;"
COMMIT_AND_STORE_ROWS = """cp.async.commit_group; and.b32 r, t, 124; add.u32 r, r, $tile_rows;
    st.shared.b32 [r], $rows.0; st.shared.b32 [r+128], $rows.1;"""


class Source(NamedTuple):
    """Where a tile's keys lie in the KV cache."""

    in_window: jax.Array  # 1 for the window's pool, and 0 for the compressed one
    rows: jax.Array  # each thread's two rows, from `load_indices`


def load_indices(lists: Sequence[Ref], in_window: jax.Array, *, start: jax.Array, stop: jax.Array) -> jax.Array:
    """Loads each thread's two indices of the tile at `start`, or -1 at and past `stop`.

    `lists` holds the token's window indices and its compressed ones, and `in_window` selects between them.
    """
    code = [
        ".reg .b64 list; .reg .pred p; setp.ne.b32 p, $in_window, 0; selp.b64 list, $window, $compressed, p;",
        "shr.u32 t, t, 2; add.s32 t, t, $start; mad.wide.s32 list, t, 4, list;",
    ]
    for half in range(2):
        out = f"$out.{half}"
        code.append(f"setp.lt.s32 p, t, $stop; mov.b32 {out}, -1; @p ld.global.b32 {out}, [list+{128 * half}];")
        code.append("add.s32 t, t, 32;")
    window, compressed = lists
    return run(code, per_thread(2), window=window, compressed=compressed, in_window=in_window, start=start, stop=stop)


def run_on_pool(code: list[str], pools: Sequence[Ref], source: Source, *, out: Any = None, **args: Any) -> Any:
    """Runs `code` with `data` pointing at the thread's bytes of row 0 of the source's pool, and `scales` at its scales.

    `pools` holds the window's data and scales, and then the compressed pool's.
    """
    choose = """.reg .b64 data, scales, at, scales_at; .reg .b32 q, row; .reg .pred p;
        setp.ne.b32 p, $in_window, 0; selp.b64 data, $data0, $data1, p; selp.b64 scales, $scales0, $scales1, p;
        and.b32 q, t, 3; mad.wide.u32 data, q, 16, data;"""
    refs = dict(zip(("data0", "scales0", "data1", "scales1"), pools, strict=True))
    return run([choose, *code], out, **refs, **source._asdict(), **args)


def _point_at_row(half: int) -> str:
    """Points `at` and `scales_at` at the thread's row in this half, and sets `p` unless its index is -1.

    For -1 the codes come from row 0 and callers use scales of zero. That gives zeros, since no code expands to NaN.
    """
    return f"""setp.ge.s32 p, $rows.{half}, 0; max.s32 row, $rows.{half}, 0;
        mad.wide.s32 at, row, {_ROW_BYTES}, data; mad.wide.s32 scales_at, row, {_SCALE_BYTES}, scales;"""


def tile_offset(half: int, block: int) -> int:
    """Returns the bytes from a thread's low row in the first 64 channels to its row of `half` in channel `block`."""
    panel, block = divmod(block, PANEL // 64)
    return 128 * PANEL * panel + 64 * PANEL * half + 1024 * block


def point_at_tile(*, stride: int, second: int) -> str:
    """Points `to0` at the 16-byte chunk `stride * (t % 4)` of the thread's low row, and `to1` `second` chunks on."""
    return f""".reg .b32 r, base, to<2>; shr.u32 base, t, 5; mad.lo.u32 base, base, {16 * PANEL}, $tile;
        bfe.u32 r, t, 2, 3; mad.lo.u32 base, r, 128, base; and.b32 to0, t, 3; mul.lo.u32 to0, to0, {stride};
        xor.b32 to0, to0, r; xor.b32 to1, to0, {second};
        mad.lo.u32 to0, to0, 16, base; mad.lo.u32 to1, to1, 16, base;"""


# Points `to0` and `to1` at the thread's 16 channels, and sets `shift` to 2^120 in both halves.
START_EXPANDING = point_at_tile(stride=2, second=1) + "\n.reg .b32 o<4>, x, scale, shift; mov.b32 shift, 0x7b807b80;"


def load_low(pools: Sequence[Ref], source: Source) -> jax.Array:
    """Starts loading the low half's codes and scales into registers."""
    code = [
        _point_at_row(0),
        f"mov.b32 $out.28, 0; mov.b32 $out.29, 0; @p ld.global.v2.b32 {registers('$out.', 28, 2)}, [scales_at];",
        *(f"ld.global.v4.b32 {registers('$out.', 4 * c)}, [at+{64 * c}];" for c in range(RUNS)),
        "bar.warp.sync -1;",  # or the assembler puts the loads off until they are needed
    ]
    return run_on_pool(code, pools, source, out=per_thread(ROW_WORDS))


def stage_high(pools: Sequence[Ref], source: Source, staging: Ref) -> None:
    """Starts copying the high half's codes and scales into `staging`."""
    code = [
        POINT_AT_STAGING,
        _point_at_row(1),
        f".reg .b32 size; selp.b32 size, 8, 0, p; cp.async.ca.shared.global [staged+{2048 * 7}], [scales_at], 8, size;",
        *(f"cp.async.cg.shared.global [codes+{2048 * c}], [at+{64 * c}], 16;" for c in range(RUNS)),
        "cp.async.commit_group;",
    ]
    run_on_pool(code, pools, source, staging=staging)


def copy_rotary(pools: Sequence[Ref], source: Source, *, tile: Ref, tile_rows: Ref) -> None:
    """Starts the copy of the rotary channels, which need no conversion, and stores the rows' indices in `tile_rows`."""
    code = [point_at_tile(stride=1, second=4), ".reg .b32 size;"]
    for half in range(2):
        code += [_point_at_row(half), "selp.b32 size, 16, 0, p;"]
        for v in range(2):
            code.append(f"cp.async.cg.shared.global [to{v}+{tile_offset(half, 7)}], [at+{448 + 64 * v}], 16, size;")
    code.append(COMMIT_AND_STORE_ROWS)
    run_on_pool(code, pools, source, tile=[tile], tile_rows=tile_rows)


def copy_expanded(pools: Sequence[Ref], source: Source, *, tile: Ref, tile_rows: Ref) -> None:
    """Does what `copy_rotary` does for all channels of bf16 rows. `pools` holds the two pools' data, without scales."""
    code = [
        point_at_tile(stride=1, second=4),
        ".reg .b64 data, at; .reg .b32 size, row; .reg .pred p; setp.ne.b32 p, $in_window, 0;",
        "selp.b64 data, $data0, $data1, p; and.b32 r, t, 3; mad.wide.u32 data, r, 16, data;",
    ]
    for half in range(2):
        code.append(f"setp.ge.s32 p, $rows.{half}, 0; max.s32 row, $rows.{half}, 0; selp.b32 size, 16, 0, p;")
        code.append("mad.wide.s32 at, row, 1024, data;")
        for c in range(16):
            destination = f"[to{c % 2}+{tile_offset(half, c // 2)}]"
            code.append(f"cp.async.cg.shared.global.L2::128B {destination}, [at+{64 * c}], 16, size;")
    code.append(COMMIT_AND_STORE_ROWS)
    run(code, data0=pools[0], data1=pools[1], **source._asdict(), tile=[tile], tile_rows=tile_rows)


def wait_for_copies() -> None:
    """Waits for all of this thread's cp.async copies."""
    run(["cp.async.wait_group 0;"])


def expand_low(pools: Sequence[Ref], source: Source, codes: jax.Array, *, tile: Ref) -> None:
    """Converts the low half's E4M3 codes to bf16, multiplies them by their scales, and stores them in `tile`."""
    del pools, source
    run([START_EXPANDING, *expand_fp8("$codes.", range(RUNS), scales=4 * RUNS, half=0)], tile=[tile], codes=codes)


def take_high(staging: Ref) -> jax.Array:
    """Waits for `stage_high`, and loads the high half's codes and scales into registers.

    It waits for all but the latest group of copies, so exactly one `copy_rotary` must come between the two.
    """
    code = [
        POINT_AT_STAGING,
        "cp.async.wait_group 1;",
        f"ld.shared.v2.b32 {registers('$out.', 28, 2)}, [staged+{2048 * RUNS}];",
        *(load_staged("$out.", c) for c in range(RUNS)),
    ]
    return run(code, per_thread(ROW_WORDS), staging=staging)


def expand_high(codes: jax.Array, runs: range, *, tile: Ref) -> None:
    """Does what `expand_low` does for some `runs` of the high half."""
    run([START_EXPANDING, *expand_fp8("$codes.", runs, scales=4 * RUNS, half=1)], tile=[tile], codes=codes)


def load_staged(words: str, block: int) -> str:
    """Returns PTX that loads the thread's codes of one run from the staging buffer, to their four of `words`."""
    return f"ld.shared.v4.b32 {registers(words, 4 * block)}, [codes+{2048 * block}];"


def expand_fp8(words: str, runs: range, *, scales: int, half: int, loads: Sequence[str] = ()) -> list[str]:
    """Returns PTX that expands `runs` of 64 channels. Each has four registers of `words`, and two from `scales` follow.

    Two codes, sign-extended and moved into bf16's fields, read as their values over 2^120. A scale below 2^8 can take
    that factor in. A warp with a larger one takes a second path, which multiplies twice.

    `loads` fill each run's words. They are issued one run ahead, since there are too few registers for all at once.
    """

    def convert(*, folded: bool) -> list[str]:
        code: list[str] = []
        for c in runs:
            code += loads[c + 1 : c + 2]
            code.append(f"prmt.b32 scale, {words}{scales + c // 4}, 0, 0x4{c % 4}4{c % 4}; shl.b32 scale, scale, 7;")
            if folded:
                code.append("mul.rn.bf16x2 scale, scale, shift;")
            for k in range(8):
                code.append(f"prmt.b32 x, {words}{4 * c + k // 2}, 0, {'0xb3a2' if k % 2 else '0x9180'};")
                code.append("shl.b32 x, x, 4; and.b32 x, x, 0x87f087f0;")
                if not folded:
                    code.append("mul.rn.bf16x2 x, x, shift;")
                code += scale_and_store(half, c, k)
        return code

    code = [*loads[:1], ".reg .pred small;"]
    for i in range(2):  # the top bit of a byte stays set if the byte is at least 127 + 8
        word = f"{words}{scales + i}"
        code.append(f"and.b32 o{i}, {word}, 0x7f7f7f7f; add.u32 o{i}, o{i}, 0x79797979; and.b32 o{i}, o{i}, {word};")
    code.append("or.b32 x, o0, o1; and.b32 x, x, 0x80808080; setp.eq.b32 small, x, 0;")
    code.append("vote.sync.all.pred small, small, -1; @!small bra.uni twice;")
    return [*code, *convert(folded=True), "bra.uni expanded;", "twice:", *convert(folded=False), "expanded:"]


def scale_and_store(half: int, block: int, k: int) -> list[str]:
    """Returns PTX that scales `x`, which is pair `k` of the thread's eight in a run, and stores every four pairs."""
    code = [f"mul.rn.bf16x2 o{k % 4}, x, scale;"]
    if k % 4 == 3:
        code.append(f"st.shared.v4.b32 [to{k // 4}+{tile_offset(half, block)}], {registers('o', 0)};")
    return code
