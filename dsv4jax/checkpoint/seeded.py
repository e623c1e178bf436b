"""Seeded random weights in the release's formats. The large ones are made on their own devices."""

import dataclasses
import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from dsv4jax.checkpoint.layout import WeightSpec
from pallas_kernels.gemm import Format

# Mean and deviation by the end of a weight's path; matrices keep their input's size.
_SPREADS = {"norm": (1.0, 0.1), "scale": (0.8, 0.2), "bias": (0.0, 0.01), "base": (0, 1), "ape": (0, 1), "sink": (2, 1)}
_FP4_RMS = 2.93  # of uniformly random codes


@dataclasses.dataclass(frozen=True)
class SeededWeights:
    """A `Source` for `assemble`. The values do not depend on the mesh."""

    experts: int
    dtype: np.dtype

    def format(self, stack: WeightSpec) -> Format:
        return stack.released_as

    def array(self, stack: WeightSpec, layer: int) -> np.ndarray | jax.Array:
        shape, rng = stack.layer_shape, np.random.default_rng(_seed(stack, layer))
        if stack.kind == "embedding":
            return _matrix(_seed(stack, layer), "dense", shape, 1.0, self.dtype)[0]
        if stack.kind == "ids":
            steps = rng.integers(1, self.experts // shape[1] + 1, shape)  # no row wraps around, so its ids differ
            return (rng.integers(self.experts, size=(shape[0], 1)) + steps.cumsum(1)) % self.experts
        mean, deviation = next((v for k, v in _SPREADS.items() if stack.path.endswith(k)), (0, shape[-1] ** -0.5))
        return mean + deviation * rng.standard_normal(shape, np.float32)

    def matrix(self, stack: WeightSpec, layer: int, sharding: NamedSharding) -> tuple[jax.Array, ...]:
        shape = (stack.experts, *stack.layer_shape) if stack.experts else stack.layer_shape
        return _matrix(_seed(stack, layer), stack.released_as, shape, shape[-1] ** -0.5, self.dtype, sharding)


def _seed(stack: WeightSpec, layer: int) -> np.uint32:
    return np.uint32(zlib.crc32(f"{stack.path} {layer}".encode()))


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _matrix(
    seed: np.uint32,
    format: Format,
    shape: tuple[int, ...],
    deviation: float,
    dtype: np.dtype,
    sharding: NamedSharding | None = None,
) -> tuple[jax.Array, ...]:
    key, (*leading, rows, columns) = jax.random.key(seed), shape
    arrays: tuple[jax.Array, ...]
    if format == "mxfp4":
        exponent = 127 + round(math.log2(deviation / _FP4_RMS))
        scales = jnp.full((*leading, rows, columns // 32), exponent, jnp.uint8)
        arrays = jax.random.bits(key, (*leading, rows, columns // 2), jnp.uint8), scales
    else:
        unit = (jax.random.bits(key, shape, jnp.uint8) - 127.5) * (math.sqrt(12) / 256)
        if format == "dense":
            arrays = ((unit * deviation).astype(dtype),)
        else:
            scales = jnp.full((*leading, rows // 128, columns // 128), 2.0 ** round(math.log2(deviation / 128)))
            arrays = (unit * 128).astype(jnp.float8_e4m3fn).view(jnp.uint8), scales.astype(jnp.float32)
    return arrays if sharding is None else jax.lax.with_sharding_constraint(arrays, sharding)
