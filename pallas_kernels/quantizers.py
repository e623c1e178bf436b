"""The model's two activation quantisers: blocks of the last axis, each with a power-of-two scale rounded up."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, UInt8

FP8_BLOCK, FP4_BLOCK = 64, 32


def power_of_two(exponents: UInt8[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Decodes E8M0 bytes from 1 to 254."""
    return lax.bitcast_convert_type(exponents.astype(jnp.uint32) << 23, jnp.float32)


def _split(x: Array, block: int, largest: float, floor: float) -> tuple[Array, Array]:
    blocks = x.astype(jnp.float32).reshape(*x.shape[:-1], x.shape[-1] // block, block)
    ratio = jnp.maximum(jnp.maximum(jnp.abs(blocks).max(-1), floor) * (1 / largest), 2.0**-126)
    # The ceiling comes from the bits: an approximate log2 misses exact powers.
    exponents = ((lax.bitcast_convert_type(ratio, jnp.uint32) + 0x7FFFFF) >> 23).astype(jnp.uint8)
    scaled = jnp.clip(blocks * power_of_two(254 - exponents)[..., None], -largest, largest)
    return scaled.reshape(x.shape), exponents


def _join(values: Array, exponents: Array) -> Array:
    return values * jnp.repeat(power_of_two(exponents), values.shape[-1] // exponents.shape[-1], axis=-1)


def encode_fp8(x: Float[Array, "*rows n"]) -> tuple[UInt8[Array, "*rows n"], UInt8[Array, "*rows n/64"]]:
    """E4M3 bytes, and an E8M0 scale for every 64."""
    scaled, exponents = _split(x, FP8_BLOCK, 448.0, 1e-4)
    return lax.bitcast_convert_type(scaled.astype(jnp.float8_e4m3fn), jnp.uint8), exponents


def decode_fp8(codes: UInt8[Array, "*rows n"], exponents: UInt8[Array, "*rows n/64"]) -> Float32[Array, "*rows n"]:
    return _join(lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32), exponents)


def encode_fp4(x: Float[Array, "*rows n"]) -> tuple[UInt8[Array, "*rows n"], UInt8[Array, "*rows n/32"]]:
    """E2M1 codes, one to a byte, and an E8M0 scale for every 32. Ties go to the even code."""
    scaled, exponents = _split(x, FP4_BLOCK, 6.0, 0.0)
    size = jnp.abs(scaled)
    codes = jnp.where(size < 2, jnp.round(2 * size), jnp.where(size < 4, jnp.round(size) + 2, jnp.round(size / 2) + 4))
    return (codes + 8 * (scaled < 0)).astype(jnp.uint8), exponents


def decode_fp4(codes: UInt8[Array, "*rows n"], exponents: UInt8[Array, "*rows n/32"]) -> Float32[Array, "*rows n"]:
    step = (codes & 7).astype(jnp.float32)
    size = jnp.where(step < 4, step / 2, jnp.where(step < 6, step - 2, 2 * step - 8))
    return _join(jnp.where(codes & 8, -size, size), exponents)


def straight_through(x: Float[Array, "*shape"], rounded: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The value of `rounded` with the gradient of `x`."""
    return lax.stop_gradient(rounded.astype(x.dtype)) + (x - lax.stop_gradient(x))
