"""Seeded random weights in the release's formats. The large ones are made on their own devices."""

import dataclasses
import functools
import math
import zlib

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax.sharding import Mesh, NamedSharding

from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.checkpoint.source import matrix_arrays
from dsv4jax.checkpoint.tables import device_shapes
from dsv4jax.config.engram import SCALE_BLOCK
from dsv4jax.model.engram_tables import Rows
from dsv4jax.parallel.mesh import BY_EXPERT, DEVICES
from pallas_kernels.gemm import Format

# The mean and deviation of an array, by the end of its path. Any other weight keeps the size of its input.
_SPREADS = {
    "norm": (1.0, 0.1),
    "scale": (0.8, 0.2),
    "bias": (0.0, 0.01),
    "base": (0, 1),
    "ape": (0, 1),
    "sink": (2, 1),
    "_weight": (1, 0.4),
}
_FP4_RMS = 2.93  # of uniformly random codes
_FP8_RMS = 128  # leaves the codes well inside E4M3's range
_DISTINCT_ROWS = 4099  # a table repeats this many random rows


@dataclasses.dataclass(frozen=True)
class SeededWeights:
    """A `Source` of random weights. Their values do not depend on the mesh."""

    experts: int
    dtype: np.dtype

    def format(self, spec: WeightSpec) -> Format:
        return spec.released_as

    def array(self, spec: WeightSpec, layer: int) -> np.ndarray | jax.Array:
        seed = _seed(spec, layer)
        shape = spec.layer_shape
        if spec.kind == "embedding":
            return _matrix(seed, format="dense", shape=shape, deviation=1.0, dtype=self.dtype)[0]
        rng = np.random.default_rng(seed)
        if spec.kind == "ids":
            tokens, experts_per_token = shape
            steps = rng.integers(1, self.experts // experts_per_token + 1, shape)  # no row wraps, so its ids differ
            return (rng.integers(self.experts, size=(tokens, 1)) + steps.cumsum(1)) % self.experts
        mean, deviation = _spread(spec)
        return mean + deviation * rng.standard_normal(shape, np.float32)

    def matrix(self, spec: WeightSpec, layer: int, sharding: NamedSharding) -> tuple[jax.Array, ...]:
        shape = (spec.experts, *spec.layer_shape) if spec.experts else spec.layer_shape
        return _matrix(
            _seed(spec, layer),
            format=spec.released_as,
            shape=shape,
            deviation=shape[-1] ** -0.5,
            dtype=self.dtype,
            sharding=sharding,
        )

    def read_rows(self, spec: WeightSpec, first: int, out: Rows[np.ndarray]) -> None:
        indices = np.arange(first, first + len(out.values)) % _DISTINCT_ROWS
        for distinct, array in zip(_distinct_rows(spec.path, spec.layer_shape[1]), out, strict=True):
            distinct.take(indices, axis=0, out=array)

    def table(self, spec: WeightSpec, mesh: Mesh) -> Rows[jax.Array]:
        """Makes on the devices the table that `read_rows` reads."""
        shard_rows = device_shapes(spec, mesh).values.shape[0] // mesh.size

        def shard(distinct: Rows[jax.Array]) -> Rows[jax.Array]:
            indices = (jax.lax.axis_index(DEVICES) * shard_rows + jnp.arange(shard_rows)) % _DISTINCT_ROWS
            return Rows(*(array[indices] for array in distinct))

        make = jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=jax.P(), out_specs=BY_EXPERT))
        return make(_distinct_rows(spec.path, spec.layer_shape[1]))


@functools.cache
def _distinct_rows(path: str, width: int) -> Rows[np.ndarray]:
    rng = np.random.default_rng(zlib.crc32(path.encode()))
    values = rng.uniform(-1, 1, (_DISTINCT_ROWS, width)) * math.sqrt(3) * _FP8_RMS
    scales = np.full((_DISTINCT_ROWS, width // SCALE_BLOCK), 127 - round(math.log2(_FP8_RMS)), np.uint8)
    return Rows(values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8), scales)


def _seed(spec: WeightSpec, layer: int) -> np.uint32:
    return np.uint32(zlib.crc32(f"{spec.path} {layer}".encode()))


def _spread(spec: WeightSpec) -> tuple[float, float]:
    for ending, spread in _SPREADS.items():
        if spec.path.endswith(ending):
            return spread
    return 0, spec.layer_shape[-1] ** -0.5


@functools.partial(jax.jit, static_argnames=("format", "shape", "deviation", "dtype", "sharding"))
def _matrix(
    seed: np.uint32,
    *,
    format: Format,
    shape: tuple[int, ...],
    deviation: float,
    dtype: np.dtype,
    sharding: NamedSharding | None = None,
) -> tuple[jax.Array, ...]:
    values, *scales = matrix_arrays(format, shape, dtype)
    random_bytes = jax.random.bits(jax.random.key(seed), values.shape, jnp.uint8)
    arrays: tuple[jax.Array, ...]
    if format == "mxfp4":
        exponent = 127 + round(math.log2(deviation / _FP4_RMS))
        arrays = (random_bytes, jnp.full(scales[0].shape, exponent, jnp.uint8))
    else:
        unit_variance = (random_bytes - 127.5) * (math.sqrt(12) / 256)
        if format == "dense":
            arrays = ((unit_variance * deviation).astype(dtype),)
        else:
            codes = (unit_variance * _FP8_RMS).astype(jnp.float8_e4m3fn).view(jnp.uint8)
            exponent = round(math.log2(deviation / _FP8_RMS))
            scale = 2.0**exponent if format == "fp8" else 127 + exponent
            arrays = (codes, jnp.full(scales[0].shape, scale, scales[0].dtype))
    return arrays if sharding is None else jax.lax.with_sharding_constraint(arrays, sharding)
