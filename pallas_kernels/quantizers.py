"""The KV cache's quantisers: FP8 for attention's latents, FP4 for the indexer, and NVFP4 for V4.1's entries.

Each cuts the last axis into blocks. The first two give a block an E8M0 scale: the smallest power of two that brings its
largest value within the format's range. NVFP4's scale is an E4M3 number, rounded to nearest. `triton_rows` has the same
arithmetic for the fused kernels.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, UInt8

FP8_BLOCK = 64
FP4_BLOCK = 32
MXFP8_BLOCK = 32
NVFP4_BLOCK = 16


def power_of_two(exponents: UInt8[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Decodes E8M0 bytes from 1 to 254."""
    return lax.bitcast_convert_type(exponents.astype(jnp.uint32) << 23, jnp.float32)


def _split_scales(x: Array, *, block: int, largest: float, min_amax: float) -> tuple[Array, Array]:
    """Returns `x` divided by its blocks' scales, and the scales as E8M0 bytes."""
    blocks = x.astype(jnp.float32).reshape(*x.shape[:-1], x.shape[-1] // block, block)
    amax = jnp.maximum(jnp.abs(blocks).max(-1), min_amax)
    ratio = jnp.maximum(amax * (1 / largest), 2.0**-126)
    # The ceiling comes from the bits: an approximate log2 misses exact powers.
    exponents = ((lax.bitcast_convert_type(ratio, jnp.uint32) + 0x7FFFFF) >> 23).astype(jnp.uint8)
    scaled = jnp.clip(blocks * power_of_two(254 - exponents)[..., None], -largest, largest)
    return scaled.reshape(x.shape), exponents


def _apply_scales(values: Array, exponents: Array) -> Array:
    return values * jnp.repeat(power_of_two(exponents), values.shape[-1] // exponents.shape[-1], axis=-1)


def encode_fp8(
    x: Float[Array, "*rows n"], block: int = FP8_BLOCK
) -> tuple[UInt8[Array, "*rows n"], UInt8[Array, "*rows blocks"]]:
    """Returns E4M3 bytes, and an E8M0 scale for every `block` of them."""
    scaled, exponents = _split_scales(x, block=block, largest=448.0, min_amax=1e-4)
    return lax.bitcast_convert_type(scaled.astype(jnp.float8_e4m3fn), jnp.uint8), exponents


def decode_fp8(codes: UInt8[Array, "*rows n"], exponents: UInt8[Array, "*rows blocks"]) -> Float32[Array, "*rows n"]:
    """Returns the values that `encode_fp8`'s codes and scales stand for."""
    size = jnp.where(codes & 0x7F == 0x7F, jnp.nan, _from_positive_e4m3(codes & 0x7F))
    return _apply_scales(jnp.where(codes & 0x80, -size, size), exponents)


def round_fp8(x: Float[Array, "*rows n"], block: int = MXFP8_BLOCK) -> Float[Array, "*rows n"]:
    """Returns the values that `x` has after `encode_fp8`, with the gradient of `x`."""
    info = jnp.finfo(x.dtype)
    # XLA may drop the cast that made `x`, and a value near a tie would then get the other code.
    values = lax.reduce_precision(lax.stop_gradient(x).astype(jnp.float32), info.nexp, info.nmant)
    return straight_through(x, decode_fp8(*encode_fp8(values, block)))


def encode_fp4(x: Float[Array, "*rows n"]) -> tuple[UInt8[Array, "*rows n"], UInt8[Array, "*rows n/32"]]:
    """Returns E2M1 codes, one to a byte, and an E8M0 scale for every 32 of them. Ties go to the even code."""
    scaled, exponents = _split_scales(x, block=FP4_BLOCK, largest=6.0, min_amax=0.0)
    return to_e2m1(scaled), exponents


def to_e2m1(scaled: Float32[Array, "*shape"]) -> UInt8[Array, "*shape"]:
    """Returns the nearest E2M1 code of each value, which must be within 6 of zero. Ties go to the even code."""
    # A cast to float4_e2m1fn differs in one bit: it keeps the sign of -0.0, which this and the Triton kernels drop.
    # E2M1 has steps of 0.5 up to 2, of 1 up to 4, and of 2 up to 6.
    size = jnp.abs(scaled)
    codes = jnp.where(size < 2, jnp.round(2 * size), jnp.where(size < 4, jnp.round(size) + 2, jnp.round(size / 2) + 4))
    return (codes + 8 * (scaled < 0)).astype(jnp.uint8)


def decode_fp4(codes: UInt8[Array, "*rows n"], exponents: UInt8[Array, "*rows n/32"]) -> Float32[Array, "*rows n"]:
    """Returns the values that `encode_fp4`'s codes and scales stand for."""
    return _apply_scales(_from_e2m1(codes), exponents)


def encode_nvfp4(x: Float[Array, "*rows n"]) -> tuple[UInt8[Array, "*rows n"], UInt8[Array, "*rows n/16"]]:
    """Returns E2M1 codes, one to a byte, and an E4M3 scale for every 16 of them. There is no scale for the tensor."""
    blocks = x.astype(jnp.float32).reshape(*x.shape[:-1], x.shape[-1] // NVFP4_BLOCK, NVFP4_BLOCK)
    size = jnp.abs(blocks)
    ratio = jnp.clip(size.max(-1) * (1 / 6), 2.0**-9, 448.0)
    scales = lax.bitcast_convert_type(ratio.astype(jnp.float8_e4m3fn), jnp.uint8)
    # A code counts the rounding thresholds that its value passes. Scaling a threshold is exact, where a GPU's division
    # of the value is not, and would miss ties. Those go to the even code.
    scale = _from_positive_e4m3(scales)[..., None]
    passed = [size > threshold * scale for threshold in (0.25, 1.25, 2.5, 5.0)]
    passed += [size >= threshold * scale for threshold in (0.75, 1.75, 3.5)]
    codes = sum(passed, 8 * (blocks < 0))
    return codes.astype(jnp.uint8).reshape(x.shape), scales


def decode_nvfp4(codes: UInt8[Array, "*rows n"], scales: UInt8[Array, "*rows n/16"]) -> Float32[Array, "*rows n"]:
    """Returns the values that `encode_nvfp4`'s codes and scales stand for."""
    return _from_e2m1(codes) * jnp.repeat(_from_positive_e4m3(scales), NVFP4_BLOCK, axis=-1)


def _from_e2m1(codes: Array) -> Array:
    step = (codes & 7).astype(jnp.float32)
    size = jnp.where(step < 4, step / 2, jnp.where(step < 6, step - 2, 2 * step - 8))
    return jnp.where(codes & 8, -size, size)


def _from_positive_e4m3(codes: Array) -> Array:
    """Decodes by bits, since XLA may cancel a cast from E4M3 against the cast that made it."""
    normal = lax.bitcast_convert_type((codes.astype(jnp.uint32) << 20) + (120 << 23), jnp.float32)
    return jnp.where(codes < 8, codes.astype(jnp.float32) * 2.0**-9, normal)


def straight_through(x: Float[Array, "*shape"], rounded: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the value of `rounded` with the gradient of `x`."""
    return lax.stop_gradient(rounded.astype(x.dtype)) + (x - lax.stop_gradient(x))
