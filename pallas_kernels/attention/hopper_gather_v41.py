"""The routines of `hopper_gather` for V4.1's rows: MXFP8 in the window's pool, and NVFP4 in the compressed one.

Threads divide a tile as they do there. Each takes 16 channels of every run of 64, and their 8 scales, which
`LatentPool` stores side by side. All of a tile's rows lie in one pool, so a branch on the format never diverges.

An MXFP8 row has eight runs of codes, and the staging buffer has room for seven. So the high half's last run, the rotary
channels, is copied to the place in the tile that it will be expanded to, and read back from there.

An NVFP4 row is half as long: the low nibbles of its bytes are runs 0 to 3, and the high ones runs 4 to 7.
"""

from collections.abc import Sequence

import jax

from pallas_kernels.attention import hopper_gather as gather
from pallas_kernels.attention.hopper_gather import Source
from pallas_kernels.attention.hopper_ptx import Ref, per_thread, registers, run

_ROW_WORDS = 34  # the 32-bit words that a thread holds of a row: 32 of codes, of which NVFP4 uses 16, and 2 of scales
_STAGED_RUNS = 7
_EARLY_RUNS = 5  # of the low half, which are loaded a tile ahead; there are no registers for all eight
# Sets `fp8` and the sizes of a row, and moves `scales` on to the thread's own. Two threads share an MXFP8 block.
_CHOOSE_FORMAT = """.reg .pred fp8; .reg .b32 row_bytes, scale_bytes, word; setp.ne.b32 fp8, $in_window, 0;
    selp.b32 row_bytes, 512, 256, fp8; selp.b32 scale_bytes, 16, 32, fp8;
    shr.u32 word, q, 1; selp.b32 word, word, q, fp8; mad.wide.u32 scales, word, 8, scales;"""


def _point_at_row(half: int) -> str:
    """Points `at` and `scales_at` at the thread's row in this half, and sets `p` unless its index is -1.

    For -1 the codes come from row 0 and callers use scales of zero. That gives zeros, since no code expands to NaN.
    """
    return f"""{_CHOOSE_FORMAT} setp.ge.s32 p, $rows.{half}, 0; max.s32 row, $rows.{half}, 0;
        mad.wide.s32 at, row, row_bytes, data; mad.wide.s32 scales_at, row, scale_bytes, scales;"""


def _guard(run_index: int) -> str:
    """Returns the predicate that keeps a load within an NVFP4 row."""
    return "@fp8 " if run_index >= 4 else ""


def load_low(pools: Sequence[Ref], source: Source) -> jax.Array:
    """Starts loading the low half's first runs and then its scales into registers, and prefetches the rest into L2."""
    words = 4 * _EARLY_RUNS + 2
    code = [
        _point_at_row(0),
        *(f"mov.b32 $out.{i}, 0;" for i in range(16, words)),
        f"@p ld.global.v2.b32 {registers('$out.', words - 2, 2)}, [scales_at];",
        *(f"{_guard(c)}ld.global.v4.b32 {registers('$out.', 4 * c)}, [at+{64 * c}];" for c in range(_EARLY_RUNS)),
        f"mad.wide.u32 at, q, 32, at; @fp8 prefetch.global.L2 [at+{64 * _EARLY_RUNS}];",
        "bar.warp.sync -1;",  # or the assembler puts the loads off until they are needed
    ]
    return gather.run_on_pool(code, pools, source, out=per_thread(words))


def stage_high(pools: Sequence[Ref], source: Source, staging: Ref) -> None:
    """Starts copying the high half's scales and first seven runs into `staging`, and prefetches the last into L2."""
    code = [
        gather.POINT_AT_STAGING,
        _point_at_row(1),
        ".reg .b32 size; selp.b32 size, 8, 0, p;",
        f"cp.async.ca.shared.global [staged+{2048 * _STAGED_RUNS}], [scales_at], 8, size;",
        *(f"{_guard(c)}cp.async.cg.shared.global [codes+{2048 * c}], [at+{64 * c}], 16;" for c in range(_STAGED_RUNS)),
        "@fp8 prefetch.global.L2 [at+448];",
        "cp.async.commit_group;",
    ]
    gather.run_on_pool(code, pools, source, staging=staging)


def copy_rotary(pools: Sequence[Ref], source: Source, *, tile: Ref, tile_rows: Ref) -> None:
    """Starts copying the high half's last run of MXFP8 codes into `tile`, and stores the indices in `tile_rows`."""
    code = [
        gather.point_at_tile(stride=2, second=1),
        _point_at_row(1),
        f"@fp8 cp.async.cg.shared.global [to0+{gather.tile_offset(1, 7)}], [at+448], 16;",
        gather.COMMIT_AND_STORE_ROWS,
    ]
    gather.run_on_pool(code, pools, source, tile=[tile], tile_rows=tile_rows)


def expand_low(pools: Sequence[Ref], source: Source, codes: jax.Array, *, tile: Ref) -> None:
    """Converts the low half's codes to bf16, multiplies them by their scales, and stores them in `tile`."""
    late_loads = [f"ld.global.v4.b32 {registers('word', 4 * c)}, [at+{64 * c}];" for c in range(_EARLY_RUNS, 8)]
    mxfp8 = gather.expand_fp8("word", range(8), scales=32, half=0)
    code = [
        gather.START_EXPANDING,
        f".reg .b32 word<{_ROW_WORDS}>;",
        *(f"mov.b32 word{word}, $codes.{i};" for i, word in enumerate([*range(4 * _EARLY_RUNS), 32, 33])),
        *_by_format([_point_at_row(0), *late_loads, *mxfp8], _expand_nvfp4(half=0)),
    ]
    gather.run_on_pool(code, pools, source, tile=[tile], codes=codes)


def expand_high(source: Source, staging: Ref, *, tile: Ref) -> None:
    """Waits for `stage_high` and `copy_rotary`, and does what `expand_low` does for the high half."""
    loads = [gather.load_staged("word", c) for c in range(_STAGED_RUNS)]
    last_run = f"cp.async.wait_group 0; ld.shared.v4.b32 {registers('word', 28)}, [to0+{gather.tile_offset(1, 7)}];"
    code = [
        gather.POINT_AT_STAGING,
        gather.START_EXPANDING,
        f".reg .b32 word<{_ROW_WORDS}>; cp.async.wait_group 1;",
        f"ld.shared.v2.b32 {registers('word', 32, 2)}, [staged+{2048 * _STAGED_RUNS}];",
        *_by_format(
            gather.expand_fp8("word", range(8), scales=32, half=1, loads=[*loads, last_run]),
            _expand_nvfp4(half=1, loads=loads[:4]),
        ),
    ]
    run(code, tile=[tile], staging=staging, in_window=source.in_window)


def _by_format(mxfp8: list[str], nvfp4: list[str]) -> list[str]:
    choose = ".reg .pred is_mxfp8; setp.ne.b32 is_mxfp8, $in_window, 0; @!is_mxfp8 bra.uni nvfp4;"
    return [choose, *mxfp8, "bra.uni done;", "nvfp4:", *nvfp4, "done:"]


def _expand_nvfp4(*, half: int, loads: Sequence[str] = ()) -> list[str]:
    """Does what `gather.expand_fp8` does for NVFP4. It takes both runs of a word in turn, to free the word early."""
    code = [*loads[:1], ".reg .b32 large; mov.b32 large, 0x7e807e80;"]  # 2^126
    for c in (0, 4, 1, 5, 2, 6, 3, 7):
        code += loads[c + 1 : c + 2]
        # An E4M3 scale in bf16's fields reads as its value over 2^120.
        code.append(f"prmt.b32 scale, word{32 + c // 4}, 0, 0x4{c % 4}4{c % 4};")
        code.append("shl.b32 scale, scale, 4; mul.rn.bf16x2 scale, scale, shift;")
        # The multiplication copies each nibble to bits 12 to 15 and 6 to 9, of which the mask keeps the sign and the
        # magnitude. There an E2M1 code reads as its value over 2^126.
        nibble, spread = (0x00F000F0, 0x0104) if c >= 4 else (0x000F000F, 0x1040)
        for k in range(8):
            code.append(
                f"prmt.b32 x, word{4 * (c % 4) + k // 2}, 0, {'0x4342' if k % 2 else '0x4140'};"
                f" and.b32 x, x, {nibble:#x}; mul.lo.u32 x, x, {spread:#x}; and.b32 x, x, 0x81c081c0;"
                f" mul.rn.bf16x2 x, x, large;"
            )
            code += gather.scale_and_store(half, c, k)
    return code
