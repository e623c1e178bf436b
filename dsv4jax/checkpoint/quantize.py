"""Changes the format of a source's matrices, a layer at a time."""

import functools
import typing
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from dsv4jax.checkpoint.assemble import Source
from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.config import DRAFTER
from pallas_kernels import gemm, quantizers
from pallas_kernels.gemm import BLOCK

FORMATS = typing.get_args(gemm.Format.__value__)
_FP8_MAX, _FP4_MAX, _NVFP4_BLOCK = 448.0, 6.0, 16


class Requantized:
    """A `Source`. Routed experts take `format`, and the matrices that the release keeps in FP8 take FP8.

    `dense` expands them all. A matrix that already has its format is passed on untouched.
    """

    def __init__(self, source: Source, weight_specs: Iterable[WeightSpec], format: gemm.Format, dtype: np.dtype):
        if format not in FORMATS:
            raise ValueError(f"weight_format must be one of {', '.join(FORMATS)}, not {format!r}")
        self._source, self._format, self._dtype = source, format, dtype
        for stack in weight_specs:
            if stack.kind == "matrix" and self.format(stack) != "dense":
                for name, (rows, columns) in stack.parts.items():
                    if (rows := rows // (stack.groups or 1)) % BLOCK or columns % BLOCK:
                        problem = f"{name} is {rows} x {columns}, not whole blocks of {BLOCK}"
                        raise ValueError(f"the weights cannot be quantised to {format}: {problem}")

    def format(self, stack: WeightSpec) -> gemm.Format:
        if "dense" in (self._format, stack.released_as):
            return "dense"
        if self._format == "nvfp4" and stack.experts and stack.path.startswith(DRAFTER):
            return "mxfp4"  # as in NVIDIA's release
        return self._format if stack.experts else "fp8"

    def array(self, stack: WeightSpec, layer: int) -> np.ndarray | jax.Array:
        return self._source.array(stack, layer)

    def matrix(self, stack: WeightSpec, layer: int, sharding: NamedSharding) -> tuple[jax.Array, ...]:
        arrays, old, new = self._source.matrix(stack, layer, sharding), self._source.format(stack), self.format(stack)
        if old == new:
            return arrays
        finite, arrays = _convert(arrays, old, new, self._dtype, sharding)
        if not finite.all():  # FP4 has no NaN, so rounding would hide it
            raise ValueError(f"{stack.path} of layer {layer} holds a value that is not finite")
        return arrays


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _convert(
    arrays: tuple[Array, ...], old: gemm.Format, new: gemm.Format, dtype: np.dtype, sharding: NamedSharding
) -> tuple[Array, tuple[Array, ...]]:
    def one(arrays: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
        matrix = gemm.dequantize(gemm.pack(old, *arrays))
        return jnp.isfinite(matrix).all(), (matrix.astype(dtype),) if new == "dense" else quantize(matrix, new)

    # An expert at a time, since a layer's experts are eight times their size in float32.
    each = functools.partial(lax.map, one) if arrays[0].ndim == 3 else one
    return jax.shard_map(each, mesh=sharding.mesh, in_specs=sharding.spec, out_specs=sharding.spec, check_vma=False)(
        arrays
    )


def quantize(matrix: Float[Array, "rows columns"], format: gemm.Format) -> tuple[Array, ...]:
    """Rounds to nearest, with each block's scale set by its largest value. Returns the arguments of `gemm.pack`."""
    matrix, (rows, columns) = matrix.astype(jnp.float32), matrix.shape
    if format == "fp8":
        blocks = matrix.reshape(rows // BLOCK, BLOCK, columns // BLOCK, BLOCK)
        least = jnp.maximum(jnp.abs(blocks).max((1, 3)) / _FP8_MAX, 2.0**-126)
        scales = quantizers.power_of_two((least.view(jnp.uint32) + 0x7FFFFF) >> 23)
        scaled = jnp.clip(blocks / scales[:, None, :, None], -_FP8_MAX, _FP8_MAX)
        return scaled.astype(jnp.float8_e4m3fn).view(jnp.uint8).reshape(rows, columns), scales
    if format == "mxfp4":
        codes, exponents = quantizers.encode_fp4(matrix)
        return codes[:, 0::2] | codes[:, 1::2] << 4, exponents
    blocks = matrix.reshape(rows, -1, _NVFP4_BLOCK)
    needed = jnp.abs(blocks).max(-1) / _FP4_MAX
    global_scale = jnp.where(needed.max() > 0, needed.max() / _FP8_MAX, 1)
    scales = jnp.clip(needed / global_scale, 2.0**-9, _FP8_MAX).astype(jnp.float8_e4m3fn)
    scaled = jnp.clip(blocks / global_scale / scales.astype(jnp.float32)[..., None], -_FP4_MAX, _FP4_MAX)
    pairs = lax.bitcast_convert_type(scaled.astype(jnp.float4_e2m1fn).reshape(rows, -1, 2), jnp.uint8)
    return pairs, scales.view(jnp.uint8), jnp.full(rows // BLOCK, global_scale)
