"""Changes the format of a source's matrices, a layer at a time."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.checkpoint.source import Source, Streamable
from dsv4jax.config import DRAFTER
from dsv4jax.model.engram_tables import Rows
from pallas_kernels import gemm, quantizers
from pallas_kernels.gemm import BLOCK

FORMATS = ("dense", "fp8", "mxfp4", "nvfp4")  # `fp8` has the blocks of the model's own release
_FP8_MAX = 448.0
_FP4_MAX = 6.0
_NVFP4_BLOCK = 16


class Requantized:
    """A `Streamable` whose routed experts take `format`. The matrices that the release keeps in FP8 take FP8.

    `dense` expands them all. A matrix that already has its format is passed on untouched, and only those stream.
    """

    def __init__(self, source: Source, weight_specs: Sequence[WeightSpec], format: gemm.Format, dtype: np.dtype):
        if format not in FORMATS:
            raise ValueError(f"weight_format must be one of {', '.join(FORMATS)}, not {format!r}")
        self._source = source
        self._fp8: gemm.Format = "fp8_32" if any(spec.released_as == "fp8_32" for spec in weight_specs) else "fp8"
        self._format = self._fp8 if format == "fp8" else format
        self._dtype = dtype
        for spec in weight_specs:
            if spec.kind == "matrix" and self.format(spec) != "dense":
                self._check_whole_blocks(spec)

    def format(self, spec: WeightSpec) -> gemm.Format:
        if "dense" in (self._format, spec.released_as):
            return "dense"
        if self._format == "nvfp4" and spec.experts and spec.path.startswith(DRAFTER):
            return "mxfp4"  # as in NVIDIA's release
        return self._format if spec.experts else self._fp8

    def array(self, spec: WeightSpec, layer: int) -> np.ndarray | jax.Array:
        return self._source.array(spec, layer)

    def read_rows(self, spec: WeightSpec, first: int, out: Rows[np.ndarray]) -> None:
        self._source.read_rows(spec, first, out)

    def matrix(self, spec: WeightSpec, layer: int, sharding: NamedSharding) -> tuple[jax.Array, ...]:
        arrays = self._source.matrix(spec, layer, sharding)
        old = self._source.format(spec)
        new = self.format(spec)
        if old == new:
            return arrays
        finite, arrays = _convert(arrays, old=old, new=new, dtype=self._dtype, sharding=sharding)
        if not finite.all():  # FP4 has no NaN, so rounding would hide it
            raise ValueError(f"{spec.path} of layer {layer} holds a value that is not finite")
        return arrays

    def streams(self, spec: WeightSpec) -> bool:
        unchanged = spec.kind != "matrix" or self._source.format(spec) == self.format(spec)
        return unchanged and isinstance(self._source, Streamable) and self._source.streams(spec)

    def read_into(self, spec: WeightSpec, layer: int, indices: Sequence[int] | None, out: Sequence[np.ndarray]) -> None:
        assert isinstance(self._source, Streamable)
        self._source.read_into(spec, layer, indices, out)

    def _check_whole_blocks(self, spec: WeightSpec) -> None:
        for name, (all_rows, columns) in spec.parts.items():
            rows = all_rows // (spec.groups or 1)
            if rows % BLOCK or columns % BLOCK:
                raise ValueError(
                    f"the weights cannot be quantised to {self._format}: "
                    f"{name} is {rows} x {columns}, not whole blocks of {BLOCK}"
                )


@functools.partial(jax.jit, static_argnames=("old", "new", "dtype", "sharding"))
def _convert(
    arrays: tuple[Array, ...], *, old: gemm.Format, new: gemm.Format, dtype: np.dtype, sharding: NamedSharding
) -> tuple[Array, tuple[Array, ...]]:
    """Returns whether each matrix is finite, and the matrices in the format `new`."""

    def convert_matrix(arrays: tuple[Array, ...]) -> tuple[Array, tuple[Array, ...]]:
        matrix = gemm.dequantize(gemm.pack(old, *arrays))
        converted = (matrix.astype(dtype),) if new == "dense" else quantize(matrix, new)
        return jnp.isfinite(matrix).all(), converted

    # Experts are converted one at a time, since in float32 they are eight times their packed size.
    on_device = functools.partial(lax.map, convert_matrix) if arrays[0].ndim == 3 else convert_matrix
    spec = sharding.spec
    return jax.shard_map(on_device, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)(arrays)


def quantize(matrix: Float[Array, "rows columns"], format: gemm.Format) -> tuple[Array, ...]:
    """Rounds a matrix to nearest, and returns the arguments of `gemm.pack`. A block's largest value sets its scale.

    Args:
        matrix: both of its sides must be multiples of 128.
        format: `fp8`, `fp8_32`, `mxfp4` or `nvfp4`.
    """
    matrix = matrix.astype(jnp.float32)
    if format == "fp8":
        codes, exponents = _quantize_fp8(matrix, BLOCK)
        return codes, quantizers.power_of_two(exponents)
    if format == "fp8_32":
        return _quantize_fp8(matrix, 32)
    if format == "mxfp4":
        codes, exponents = quantizers.encode_fp4(matrix)
        return _in_pairs(codes), exponents
    return _quantize_nvfp4(matrix)


def _quantize_fp8(matrix: Array, block: int) -> tuple[Array, Array]:
    """Returns E4M3 bytes, and an E8M0 scale for each square block of them."""
    rows, columns = matrix.shape
    blocks = matrix.reshape(rows // block, block, columns // block, block)
    least_scales = jnp.maximum(jnp.abs(blocks).max((1, 3)) / _FP8_MAX, 2.0**-126)
    exponents = (least_scales.view(jnp.uint32) + 0x7FFFFF) >> 23  # any mantissa bit carries, which rounds up
    scales = quantizers.power_of_two(exponents)
    scaled = jnp.clip(blocks / scales[:, None, :, None], -_FP8_MAX, _FP8_MAX)
    return scaled.astype(jnp.float8_e4m3fn).view(jnp.uint8).reshape(rows, columns), exponents.astype(jnp.uint8)


def _quantize_nvfp4(matrix: Array) -> tuple[Array, Array, Array]:
    rows = len(matrix)
    blocks = matrix.reshape(rows, -1, _NVFP4_BLOCK)
    needed = jnp.abs(blocks).max(-1) / _FP4_MAX
    global_scale = jnp.where(needed.max() > 0, needed.max() / _FP8_MAX, 1)
    scales = jnp.clip(needed / global_scale, 2.0**-9, _FP8_MAX).astype(jnp.float8_e4m3fn)
    scaled = jnp.clip(blocks / global_scale / scales.astype(jnp.float32)[..., None], -_FP4_MAX, _FP4_MAX)
    return (
        _in_pairs(quantizers.to_e2m1(scaled).reshape(matrix.shape)),
        scales.view(jnp.uint8),
        jnp.full(rows // BLOCK, global_scale),
    )


def _in_pairs(codes: Array) -> Array:
    """Packs E2M1 codes two to a byte, the first in the low bits."""
    return codes[:, 0::2] | codes[:, 1::2] << 4
