"""Triton versions of `rotary`, `quantizers` and `pools`, for the fused kernels. Tiles are float32 [rows, width].

In decoding the fused kernels are bound by memory latency, and the compiler moves no load above a reduction's barrier.
So those kernels issue every load first, and the functions here take values rather than addresses.
"""

import triton
import triton.language as tl


@triton.jit
def load_resident(pointers: tl.tensor, mask: tl.tensor = True) -> tl.tensor:
    """Loads a small weight, with zeros outside `mask`, and asks the L2 cache to keep it for the next step.

    Beside a GEMM, a load that misses the cache waits behind megabytes of that GEMM's weights.
    """
    return tl.load(pointers, mask, 0.0, eviction_policy="evict_last")


@triton.jit
def to_bf16(x: tl.tensor) -> tl.tensor:
    """Rounds `x` to bf16's precision. Kernels call this wherever the reference stores an activation."""
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def norm(x: tl.tensor, gain: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """Applies RMSNorm to each row. Columns past WIDTH must be zero."""
    return to_bf16(x * tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPS)[:, None] * gain)


@triton.jit
def load_rotation(rotation: tl.tensor, WIDTH: tl.constexpr, ROTARY: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Loads a cosine and a sine for every pair of channels in a row. The plain channels get an angle of zero."""
    pair = tl.arange(0, WIDTH // 2)[None, :] - (WIDTH - ROTARY) // 2
    return tl.load(rotation + pair, pair >= 0, 1.0), tl.load(rotation + ROTARY // 2 + pair, pair >= 0, 0.0)


@triton.jit
def rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    """Applies interleaved RoPE, with angles from `load_rotation`."""
    even, odd = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    return to_bf16(tl.join(even * cos - odd * sin, even * sin + odd * cos).reshape(x.shape[0], x.shape[1]))


@triton.jit
def hadamard_signs(WIDTH: tl.constexpr) -> tl.tensor:
    """Returns the Hadamard matrix of up to 16 rows. Bit i of 0x6996 is the parity of i."""
    return 1.0 - 2.0 * ((0x6996 >> (tl.arange(0, WIDTH)[:, None] & tl.arange(0, WIDTH)[None, :])) & 1)


@triton.jit
def hadamard(x: tl.tensor) -> tl.tensor:
    """Transforms one row of up to 256 channels, as the Kronecker product of two small transforms."""
    WIDTH: tl.constexpr = x.shape[1]
    inner = tl.sum(x.reshape(WIDTH // 16, 1, 16) * hadamard_signs(16)[None, :, :], 2)
    outer = tl.sum(hadamard_signs(WIDTH // 16)[:, :, None] * inner[None, :, :], 1)
    return to_bf16(outer.reshape(1, WIDTH) * WIDTH**-0.5)


@triton.jit
def power_of_two(exponents: tl.tensor) -> tl.tensor:
    """Decodes E8M0 scales."""
    return (exponents << 23).to(tl.float32, bitcast=True)


@triton.jit
def split_scale(blocks: tl.tensor, LARGEST: tl.constexpr, MIN_AMAX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns each row of `blocks` divided by its power-of-two scale, and that scale in E8M0."""
    ratio = tl.maximum(tl.max(tl.abs(blocks), 1), MIN_AMAX) * (1.0 / LARGEST)
    exponents = tl.maximum((ratio.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23, 1)
    return blocks * power_of_two(254 - exponents)[:, None], exponents


@triton.jit
def encode_fp4(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Returns the E2M1 codes of `x / scale`, by counting the thresholds that each passes. Ties go to the even code."""
    size = tl.abs(x)
    codes = (size > 0.25 * scale).to(tl.int32) + (size >= 0.75 * scale) + (size > 1.25 * scale) + (size >= 1.75 * scale)
    return codes + (size > 2.5 * scale) + (size >= 3.5 * scale) + (size > 5.0 * scale) + tl.where(x < 0, 8, 0)


@triton.jit
def round_fp4(scaled: tl.tensor) -> tl.tensor:
    """Rounds to the nearest E2M1 value, by adding a number so large that its last bit is E2M1's step there."""
    binade = tl.maximum(scaled.to(tl.int32, bitcast=True) & 0x7F800000, 127 << 23)
    large = (binade + (22 << 23 | 1 << 22)).to(tl.float32, bitcast=True)
    return (scaled + large) - large


@triton.jit
def store_latent(
    x: tl.tensor, data: tl.tensor, scales: tl.tensor, row: tl.tensor, ROTARY: tl.constexpr, FORMAT: tl.constexpr
) -> None:
    """Packs one vector into a `LatentPool`. `row` is an int64 that counts on through the layers."""
    WIDTH: tl.constexpr = x.shape[1]
    if FORMAT == "mxfp8":
        scaled, exponents = split_scale(x.reshape(WIDTH // 32, 32), 448.0, 1e-4)
        codes = scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
        tl.store(data + row * WIDTH + tl.arange(0, WIDTH), codes.reshape(WIDTH))
        store_scales(exponents.to(tl.uint8), scales, row, WIDTH)
    elif FORMAT == "nvfp4":
        blocks = x.reshape(WIDTH // 16, 16)
        scale = tl.clamp(tl.max(tl.abs(blocks), 1) * (1.0 / 6), 2.0**-9, 448.0).to(tl.float8e4nv)
        store_nibbles(encode_fp4(blocks, scale.to(tl.float32)[:, None]), data, row, WIDTH)
        store_scales(scale.to(tl.uint8, bitcast=True), scales, row, WIDTH)
    else:
        store_fp8_bf16(x, data, scales, row, ROTARY)


@triton.jit
def store_scales(values: tl.tensor, scales: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Stores a row's scales in the order of a `LatentPool` that has several for each run of 64 channels."""
    COUNT: tl.constexpr = values.shape[0]
    PER_RUN: tl.constexpr = COUNT // (WIDTH // 64)
    block = tl.arange(0, COUNT)
    tl.store(scales + row * COUNT + (block % PER_RUN * (WIDTH // 64) + block // PER_RUN), values)


@triton.jit
def store_nibbles(codes: tl.tensor, data: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Stores a row's E2M1 codes, with those of channels i and i + WIDTH / 2 in byte i."""
    codes = codes.reshape(2, WIDTH // 2) << (4 * tl.arange(0, 2)[:, None])
    tl.store(data + row * (WIDTH // 2) + tl.arange(0, WIDTH // 2), tl.sum(codes, 0).to(tl.uint8))


@triton.jit
def store_fp8_bf16(x: tl.tensor, data: tl.tensor, scales: tl.tensor, row: tl.tensor, ROTARY: tl.constexpr) -> None:
    """Stores a row of V4's format, whose rotary channels stay in bf16."""
    WIDTH: tl.constexpr = x.shape[1]
    PLAIN: tl.constexpr = WIDTH - ROTARY
    blocks = x.reshape(WIDTH // 64, 64)
    block = tl.arange(0, WIDTH // 64)
    i = block[:, None] * 64 + tl.arange(0, 64)[None, :]
    scaled, exponents = split_scale(blocks, 448.0, 1e-4)
    data += row * (WIDTH + ROTARY)
    tl.store(data + i, scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True), i < PLAIN)
    tl.store((data + PLAIN).to(tl.pointer_type(tl.bfloat16)) + (i - PLAIN), blocks.to(tl.bfloat16), i >= PLAIN)
    tl.store(scales + row * ((PLAIN // 64 + 7) // 8 * 8) + block, exponents.to(tl.uint8), block < PLAIN // 64)


@triton.jit
def store_index_key(x: tl.tensor, data: tl.tensor, scales: tl.tensor, row: tl.tensor) -> None:
    """Packs one vector into an `IndexPool`."""
    WIDTH: tl.constexpr = x.shape[1]
    scaled, exponents = split_scale(x.reshape(WIDTH // 32, 32), 6.0, 0.0)
    store_nibbles(encode_fp4(scaled, 1.0), data, row, WIDTH)
    tl.store(scales + row * (WIDTH // 32) + tl.arange(0, WIDTH // 32), exponents.to(tl.uint8))
