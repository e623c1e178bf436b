"""The KV cache's two quantisers: FP8 for attention's latents, and FP4 for the indexer's queries and keys.

Both cut the last axis into blocks, and give each block an E8M0 scale: the smallest power of two that brings its largest
value within the format's range. `triton_rows` has the same arithmetic for the fused kernels.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, UInt8

FP8_BLOCK = 64
FP4_BLOCK = 32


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


def encode_fp8(x: Float[Array, "*rows n"]) -> tuple[UInt8[Array, "*rows n"], UInt8[Array, "*rows n/64"]]:
    """Returns E4M3 bytes, and an E8M0 scale for every 64 of them."""
    scaled, exponents = _split_scales(x, block=FP8_BLOCK, largest=448.0, min_amax=1e-4)
    return lax.bitcast_convert_type(scaled.astype(jnp.float8_e4m3fn), jnp.uint8), exponents


def decode_fp8(codes: UInt8[Array, "*rows n"], exponents: UInt8[Array, "*rows n/64"]) -> Float32[Array, "*rows n"]:
    """Returns the values that `encode_fp8`'s codes and scales stand for."""
    return _apply_scales(lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32), exponents)


def encode_fp4(x: Float[Array, "*rows n"]) -> tuple[UInt8[Array, "*rows n"], UInt8[Array, "*rows n/32"]]:
    """Returns E2M1 codes, one to a byte, and an E8M0 scale for every 32 of them. Ties go to the even code."""
    scaled, exponents = _split_scales(x, block=FP4_BLOCK, largest=6.0, min_amax=0.0)
    # A cast to float4_e2m1fn differs in one bit: it keeps the sign of -0.0, which this and the Triton kernels drop.
    # E2M1 has steps of 0.5 up to 2, of 1 up to 4, and of 2 up to 6.
    size = jnp.abs(scaled)
    codes = jnp.where(size < 2, jnp.round(2 * size), jnp.where(size < 4, jnp.round(size) + 2, jnp.round(size / 2) + 4))
    return (codes + 8 * (scaled < 0)).astype(jnp.uint8), exponents


def decode_fp4(codes: UInt8[Array, "*rows n"], exponents: UInt8[Array, "*rows n/32"]) -> Float32[Array, "*rows n"]:
    """Returns the values that `encode_fp4`'s codes and scales stand for."""
    step = (codes & 7).astype(jnp.float32)
    size = jnp.where(step < 4, step / 2, jnp.where(step < 6, step - 2, 2 * step - 8))
    return _apply_scales(jnp.where(codes & 8, -size, size), exponents)


def straight_through(x: Float[Array, "*shape"], rounded: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the value of `rounded` with the gradient of `x`."""
    return lax.stop_gradient(rounded.astype(x.dtype)) + (x - lax.stop_gradient(x))
