"""How the Triton attention kernel turns scattered rows of a packed `LatentPool` into a bf16 tile.

It loads and converts a run of 64 channels at a time, and joins the runs. The last run holds the rotary channels.
"""

# mypy: disable-error-code="no-untyped-def, assignment"

import triton
import triton.language as tl


@triton.jit
def _from_e4m3(codes, HAS_FP8: tl.constexpr):
    if HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # an E4M3 code in the fields of a float16 reads as its value over 256
        bits = codes.to(tl.uint16)
        values = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def _load_run(
    data, scales, is_key, START: tl.constexpr, FORMAT: tl.constexpr, WIDTH: tl.constexpr, HAS_FP8: tl.constexpr
):
    """Loads 64 quantised channels from START. Each word of `scales` has a byte for every run."""
    KEYS: tl.constexpr = data.shape[0]
    if FORMAT == "nvfp4":
        codes = tl.load(data + START % (WIDTH // 2) + tl.arange(0, 64)[None, :], is_key, 0)
        bits = codes.to(tl.uint16) >> 4 * (START // (WIDTH // 2))
        # An E2M1 code in the fields of a float16 reads as its value over 2^14.
        values = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True)
        scale = _from_e4m3((scales >> START // 8).to(tl.uint8), HAS_FP8).to(tl.float32) * 2.0**14
    else:
        values = _from_e4m3(tl.load(data + START + tl.arange(0, 64)[None, :], is_key, 0), HAS_FP8)
        scale = (((scales >> START // 8).to(tl.uint32) & 0xFF) << 23).to(tl.float32, bitcast=True)
    if FORMAT != "fp8_bf16":  # each thread's 16 channels have a word of their own
        scale = tl.broadcast_to(scale[:, :, None], (KEYS, 4, 16)).reshape(KEYS, 64)
    return (values.to(tl.float32) * scale).to(tl.bfloat16)


@triton.jit
def _load_channels(
    data, scales, is_key, rotary,
    START: tl.constexpr, STOP: tl.constexpr, FORMAT: tl.constexpr, WIDTH: tl.constexpr, HAS_FP8: tl.constexpr,
):  # fmt: skip
    """Loads channels START to STOP. The last 64 of the row are given, as `rotary`."""
    if STOP - START > 64:  # joining the halves only renames registers
        low = _load_channels(data, scales, is_key, rotary, START, (START + STOP) // 2, FORMAT, WIDTH, HAS_FP8)
        high = _load_channels(data, scales, is_key, rotary, (START + STOP) // 2, STOP, FORMAT, WIDTH, HAS_FP8)
        keys = tl.join(low, high).permute(0, 2, 1).reshape(data.shape[0], STOP - START)
    elif STOP == WIDTH:
        keys = rotary
    else:
        keys = _load_run(data, scales, is_key, START, FORMAT, WIDTH, HAS_FP8)
    return keys


@triton.jit
def _rotate_back(keys, cos, sin, ROTATE: tl.constexpr):
    """With ROTATE, rotates a tile's rotary channels backwards by the query's angles.

    Since keys are also values, that does the work of both rotating the query and rotating the result back.
    """
    if ROTATE:
        even, odd = tl.split(keys.to(tl.float32).reshape(keys.shape[0], 32, 2))
        keys = tl.join(even * cos + odd * sin, odd * cos - even * sin).reshape(keys.shape[0], 64).to(tl.bfloat16)
    return keys


@triton.jit
def load_tile(
    data, scales, row, is_key, cos, sin,
    FORMAT: tl.constexpr, WIDTH: tl.constexpr, ROTATE: tl.constexpr, HAS_FP8: tl.constexpr,
):  # fmt: skip
    """Returns rows `row` [keys, 1] of a pool as bf16 [keys, WIDTH], with zeros outside `is_key`.

    `data` points at each of those rows, and `scales` at the start of the pool's scales.
    """
    if FORMAT == "fp8_bf16":
        scales = scales.to(tl.pointer_type(tl.uint64))
        rotary = tl.load(
            (data + (WIDTH - 64)).to(tl.pointer_type(tl.bfloat16)) + tl.arange(0, 64)[None, :], is_key, 0.0
        )
        rotary = _rotate_back(rotary, cos, sin, ROTATE)
        row_scales = tl.load(scales + row, is_key, 0)
    else:
        WORD: tl.constexpr = tl.uint64 if WIDTH == 512 else tl.uint32 if WIDTH == 256 else tl.uint16
        WORDS: tl.constexpr = 4 if FORMAT == "nvfp4" else 2
        word = row * WORDS + tl.arange(0, 4)[None, :] // (4 // WORDS)
        row_scales = tl.load(scales.to(tl.pointer_type(WORD)) + word, is_key, 0)
        rotary = _load_run(data, row_scales, is_key, WIDTH - 64, FORMAT, WIDTH, HAS_FP8)
        rotary = _rotate_back(rotary, cos, sin, ROTATE)
    return _load_channels(data, row_scales, is_key, rotary, 0, WIDTH, FORMAT, WIDTH, HAS_FP8)
