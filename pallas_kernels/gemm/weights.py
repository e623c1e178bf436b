"""Stacks of weight matrices in their stored precision."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from pallas_kernels.gemm import tiles

type Format = Literal["dense", "fp8", "fp8_32", "mxfp4", "nvfp4"]

BLOCK = 128  # the side of an FP8 block, and the rows that share a global scale

_encode = jax.jit(tiles.encode, static_argnums=0)
_decode = jax.jit(tiles.decode, static_argnums=0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """A stack of [N, K] matrices. Every leaf starts with the stack's axes; the layout after them is private."""

    values: Array  # dense: [..., N, K]; packed: the words of `tiles.encode`
    factor: Array | None  # packed: a multiplier for the results of each 128 rows
    format: Format = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrices that the stack stands for: (*leading, N, K)."""
        if self.format == "dense":
            return self.values.shape
        *leading, n, k, _ = self.values.shape
        return (*leading, n * tiles.TILE, k * tiles.TILE)


def slice_blocks(w: Weight, layer: int | Array, first: int | Array, *, count: int, axis: Literal["n", "k"]) -> Weight:
    """Copies `count` blocks of `BLOCK` rows or columns of one layer's matrix, into a stack of that layer alone."""

    def cut(array: Array, dimension: int, per_block: int) -> Array:
        one_layer = lax.dynamic_slice_in_dim(array, layer, 1)
        return lax.dynamic_slice_in_dim(one_layer, first * per_block, count * per_block, dimension)

    values = cut(w.values, 1 if axis == "n" else 2, BLOCK if w.format == "dense" else BLOCK // tiles.TILE)
    if w.factor is None:
        return Weight(values, None, w.format)
    return Weight(values, cut(w.factor, 1, 1) if axis == "n" else w.factor[layer][None], w.format)


def pack(
    format: Format, values: ArrayLike, scales: ArrayLike | None = None, global_scale: ArrayLike | None = None
) -> Weight:
    """Builds a `Weight` from tensors in the release's layout, with any leading axes.

        format  values                scales                      global_scale
        dense   float [N, K]
        fp8     e4m3 bytes [N, K]     float32 [N/128, K/128]
        fp8_32  e4m3 bytes [N, K]     E8M0 bytes [N/32, K/32]
        mxfp4   e2m1 pairs [N, K/2]   E8M0 bytes [N, K/32]
        nvfp4   e2m1 pairs [N, K/2]   e4m3 bytes [N, K/16]        float32 [N/128]

    Args:
        format: One of the five above. All but "dense" need N and K to be multiples of 128.
        values: The weights, or their codes as uint8.
        scales: The block scales. Their values are not checked here, since they may be traced: see `check_scales`.
        global_scale: NVFP4's second level of scales.
    """
    values = jnp.asarray(values)
    scales = None if scales is None else jnp.asarray(scales)
    global_scale = None if global_scale is None else jnp.asarray(global_scale)
    _check_release_layout(format, values, scales=scales, global_scale=global_scale)
    if scales is None:
        return Weight(values, None, format)
    words, factor = _encode(format, values, scales, global_scale)
    return Weight(words, factor, format)


def unpack(w: Weight) -> tuple[Array, Array | None, Array | None]:
    """Returns the values, scales and global scale that `pack` was given, bit for bit."""
    return (w.values, None, None) if w.factor is None else _decode(w.format, w.values, w.factor)


def dequantize(w: Weight, dtype: DTypeLike = jnp.float32) -> Float[Array, "*leading N K"]:
    """Returns the matrices of `w` as plain numbers, rounded once to `dtype`."""
    values, scales, global_scale = unpack(w)
    if scales is None:
        return values.astype(dtype)
    *leading, n, k = w.shape
    if w.format == "fp8":
        blocks = _from_e4m3(values).reshape(*leading, n // BLOCK, BLOCK, k // BLOCK, BLOCK)
        return (blocks * scales[..., :, None, :, None]).reshape(w.shape).astype(dtype)
    if w.format == "fp8_32":
        blocks = _from_e4m3(values).reshape(*leading, n // 32, 32, k // 32, 32)
        return (blocks * _from_e8m0(scales)[..., :, None, :, None]).reshape(w.shape).astype(dtype)
    groups = lax.bitcast_convert_type(values, jnp.float4_e2m1fn).astype(jnp.float32).reshape(*scales.shape, -1)
    if global_scale is None:
        return (groups * _from_e8m0(scales)[..., None]).reshape(w.shape).astype(dtype)
    rows = (groups * _from_e4m3(scales)[..., None]).reshape(*leading, n // BLOCK, BLOCK, k)
    return (rows * global_scale[..., None, None]).reshape(w.shape).astype(dtype)


def check_scales(format: Format, scales: np.ndarray) -> None:
    """Raises ValueError if a block scale is one that no kernel can apply, and says where it is.

    Args:
        format: A format that has scales.
        scales: The block scales, as `pack` takes them.
    """
    if format == "fp8":
        bad = ~np.isfinite(scales)
        rule = "finite"
    elif format in ("fp8_32", "mxfp4"):
        bad = scales == 255
        rule = "E8M0 bytes below 255, which is NaN"
    elif format == "nvfp4":
        bad = scales >= 127
        rule = "e4m3 bytes below 127: neither negative nor NaN"
    else:
        raise ValueError(f"the format {format!r} has no scales")
    if bad.any():
        where = tuple(int(i) for i in np.argwhere(bad)[0])
        raise ValueError(f"{format} scales must be {rule}, but the one at {where} is {scales[where]}")


def _from_e4m3(codes: Array) -> Array:
    return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)


def _from_e8m0(scales: Array) -> Array:
    return lax.bitcast_convert_type(scales, jnp.float8_e8m0fnu).astype(jnp.float32)


def _check_release_layout(format: Format, values: Array, *, scales: Array | None, global_scale: Array | None) -> None:
    if format not in ("dense", "fp8", "fp8_32", "mxfp4", "nvfp4"):
        raise ValueError(f"format must be dense, fp8, fp8_32, mxfp4 or nvfp4, not {format!r}")
    if values.ndim < 2:
        raise ValueError(f"values must end in two matrix axes, but have shape {values.shape}")
    if not (jnp.issubdtype(values.dtype, jnp.floating) if format == "dense" else values.dtype == jnp.uint8):
        raise ValueError(f"{format} values must be {'floats' if format == 'dense' else 'uint8'}, not {values.dtype}")
    *leading, n, k = values.shape
    k *= 2 if format in ("mxfp4", "nvfp4") else 1
    if format != "dense" and (n % BLOCK or k % BLOCK):
        raise ValueError(f"{format} needs N and K to be multiples of {BLOCK}, not {n} and {k}")

    def describe(dtype: object, *shape: int) -> str:
        return f"{dtype}{list(shape)}"

    expected = {
        "dense": (None, None),
        "fp8": (describe("float32", *leading, n // BLOCK, k // BLOCK), None),
        "fp8_32": (describe("uint8", *leading, n // 32, k // 32), None),
        "mxfp4": (describe("uint8", *leading, n, k // 32), None),
        "nvfp4": (describe("uint8", *leading, n, k // 16), describe("float32", *leading, n // BLOCK)),
    }[format]
    for name, array, wanted in zip(("scales", "global_scale"), (scales, global_scale), expected, strict=True):
        got = None if array is None else describe(array.dtype, *array.shape)
        if got != wanted:
            raise ValueError(f"{format} values of shape {values.shape} need {name} {wanted}, not {got}")
