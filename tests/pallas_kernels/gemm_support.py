"""What the GEMM tests share: random weights, their values in float64, and the backends."""

import contextlib
import functools
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import pytest

from pallas_kernels import gemm
from pallas_kernels.backend import H100, Backend, resolve

ON_GPU = jax.default_backend() == "gpu"
BF16 = ml_dtypes.bfloat16
FORMATS = ("dense", "fp8", "fp8_32", "mxfp4", "nvfp4")
PALLAS = pytest.param("pallas", marks=pytest.mark.gpu)
BACKENDS = ("xla", "triton", PALLAS)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def normal(seed, *shape, dtype=BF16):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def release_tensors(format, *shape, seed=0):
    """Every code occurs, and scales are not powers of two where the format allows."""
    rng, (*leading, n, k) = np.random.default_rng(seed), shape

    def codes(low, high, columns):
        return rng.integers(low, high, (*leading, n, columns), np.uint8)

    def factors(*blocks):
        return rng.uniform(1e-3, 4e-3, (*leading, *blocks)).astype(np.float32)

    if format == "dense":
        return ((normal(seed, *shape, dtype=np.float32) / 3).astype(BF16),)
    if format == "fp8":
        return codes(0, 127, k) | codes(0, 2, k) << 7, factors(n // 128, k // 128)
    if format == "fp8_32":
        return codes(0, 127, k) | codes(0, 2, k) << 7, codes(115, 121, k // 32)[..., ::32, :].copy()
    if format == "mxfp4":
        return codes(0, 256, k // 2), codes(121, 127, k // 32)
    return codes(0, 256, k // 2), codes(0, 127, k // 16), factors(n // 128) / 2


def expand(format, values, scales=None, global_scale=None):
    """The release's definition of each format."""
    if format == "dense":
        return values.astype(np.float64)
    if format == "fp8":
        return values.view(ml_dtypes.float8_e4m3fn).astype(np.float64) * scales.repeat(128, -1).repeat(128, -2)
    if format == "fp8_32":
        factors = 2.0 ** (scales.astype(np.float64) - 127).repeat(32, -1).repeat(32, -2)
        return values.view(ml_dtypes.float8_e4m3fn).astype(np.float64) * factors
    numbers = E2M1[np.stack([values & 15, values >> 4], -1).reshape(*values.shape[:-1], -1)]
    if format == "mxfp4":
        return numbers * 2.0 ** (scales.astype(np.float64) - 127).repeat(32, -1)
    scales = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float64).repeat(16, -1)
    return numbers * scales * global_scale.repeat(128, -1)[..., None]


def random_weight(format, *shape, seed=0):
    """A stack and its exact values. Its matrices are packed one by one, so that stacks share that compilation."""
    tensors = release_tensors(format, *shape, seed=seed)
    if format == "dense":
        return gemm.Weight(jax.device_put(tensors[0]), None, format), expand(format, *tensors)
    leading = shape[:-2]
    matrices = [gemm.pack(format, *(jax.device_put(t[index]) for t in tensors)) for index in np.ndindex(leading)]
    stack = jax.tree.map(lambda *leaves: np.reshape(leaves, (*leading, *leaves[0].shape)), *jax.device_get(matrices))
    return jax.device_put(stack), expand(format, *tensors)


@functools.cache
def abstract_weight(format, *shape):
    *leading, n, k = shape
    tensors = release_tensors(format, 128, 128)
    sides = [[side * whole // 128 for side, whole in zip(t.shape, (n, k), strict=False)] for t in tensors]
    shapes = [jax.ShapeDtypeStruct((*leading, *s), t.dtype) for s, t in zip(sides, tensors, strict=True)]
    return jax.eval_shape(lambda *tensors: gemm.pack(format, *tensors), *shapes)


def swiglu(y, limit):
    gate, up = np.split(y, 2, -1)
    gate = np.minimum(gate, limit)
    return gate * (1 + np.tanh(gate / 2)) / 2 * np.clip(up, -limit, limit)


def error(got, expected):
    got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@contextlib.contextmanager
def kernels(backend):
    """Gives a `Backend`. Without a GPU, Triton's interpreter runs its kernels, with plain code for their assembly."""
    with contextlib.ExitStack() as stack:
        if backend == "triton" and not ON_GPU:
            from tests.support import triton_cpu

            stack.enter_context(triton_cpu.interpreted())
            for module in ("fp8.triton", "triton_backward"):
                stack.enter_context(mock.patch(f"pallas_kernels.gemm.{module}.finished", lambda x: x))
            stack.enter_context(mock.patch.multiple("pallas_kernels.gemm.triton", _fma=_fma, finished=lambda x: x))
            backend = Backend("triton", H100)
        yield resolve(backend)


def run(op, *args, backend, **options):
    """Runs `op` under jit."""
    with kernels(backend) as resolved:
        return np.asarray(jax.jit(lambda *args: op(*args, backend=resolved, **options))(*args))


def _fma(a, b, c):
    import triton.language as tl

    return (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.bfloat16)
