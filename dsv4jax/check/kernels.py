"""The GPU kernels against their plain JAX references, at Flash's widths on this host's first device."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from dsv4jax.check.outcome import Outcome
from dsv4jax.checkpoint.load import load
from dsv4jax.checkpoint.quantize import quantize
from dsv4jax.config import FLASH
from dsv4jax.parallel.mesh import EXPERT
from pallas_kernels import gemm
from pallas_kernels.attention import Keys, sparse_attention
from pallas_kernels.backend import Backend
from pallas_kernels.pools import LatentPool
from pallas_kernels.tuning import MAX_RELATIVE_ERROR

_MAX_MODEL_ERROR, _MIN_AGREEMENT = 0.05, 0.9  # of two runs in bf16 that round in different places


def check(backend: Backend) -> Iterator[Outcome]:
    if backend.name == "xla":
        yield Outcome("Kernels", None, "the xla backend has none")
        return
    for tokens in (10, 300):
        yield _compare(f"Attention, {tokens} tokens", sparse_attention, _attention_inputs(tokens), backend)
    x = jax.random.normal(jax.random.key(0), (96, FLASH.hidden_size), jnp.bfloat16)
    formats: tuple[gemm.Format, ...] = ("mxfp4", "nvfp4", "fp8")
    for format in formats:
        inputs = x, _experts(format), jnp.int32(0), jnp.array([7, 0, 1, 88])
        yield _compare(f"Experts in {format}", gemm.grouped_matmul, inputs, backend)
    yield _layers(backend)


def _errors(got: jax.Array, expected: jax.Array) -> np.ndarray:
    """Of each token."""
    got_rows, rows = (np.asarray(x, np.float32).reshape(len(x), -1) for x in (got, expected))
    return np.linalg.norm(got_rows - rows, axis=1) / np.linalg.norm(rows, axis=1)


def _compare(name: str, op: Any, inputs: tuple[Any, ...], backend: Backend) -> Outcome:
    got = jax.jit(functools.partial(op, backend=backend))(*inputs)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(functools.partial(op, backend="xla"))(inputs[0].astype(jnp.float32), *inputs[1:])
    error = _errors(got, expected).max()
    return Outcome(name, bool(error <= MAX_RELATIVE_ERROR), f"error {error:.1e}, at most {MAX_RELATIVE_ERROR:.1e}")


@functools.partial(jax.jit, static_argnums=0)
def _experts(format: gemm.Format) -> gemm.Weight:
    matrices = jax.random.normal(jax.random.key(1), (4, FLASH.moe_intermediate_size, FLASH.hidden_size))
    return gemm.pack(format, *(x[None] for x in jax.vmap(functools.partial(quantize, format=format))(matrices)))


@functools.partial(jax.jit, static_argnums=0)
def _attention_inputs(tokens: int) -> tuple[Any, ...]:
    seeds, rows, heads, width = iter(jax.random.split(jax.random.key(2), 5)), 4096, FLASH.num_attention_heads, 512
    pool = LatentPool(*LatentPool(jnp.zeros(0)).encode(jax.random.normal(next(seeds), (1, rows, width))), True)
    window, compressed = (
        Keys(pool, 0, jax.random.randint(next(seeds), (tokens, size), 0, rows), jnp.full(tokens, size))
        for size in (FLASH.sliding_window, FLASH.index_topk)
    )
    q = jax.random.normal(next(seeds), (tokens, heads, width), jnp.bfloat16)
    return q, window, compressed, jax.random.normal(next(seeds), (1, heads))


def _layers(backend: Backend) -> Outcome:
    """Covers the small kernels too."""
    overrides = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "num_hash_layers": 1, "n_routed_experts": 16}
    overrides |= {"vocab_size": 1024, "index_topk": 32}
    tokens = np.random.default_rng(0).integers(1024, size=(1, 300))
    mesh = jax.sharding.Mesh(jax.local_devices()[:1], EXPERT)
    got, expected = (
        load("flash", mesh, backend=kind, random_weights=True, config_overrides=overrides)(tokens, return_experts=True)
        for kind in (backend, Backend())
    )
    error = np.median(_errors(got.logits[0], expected.logits[0]))
    chosen, wanted = np.asarray(got.experts)[0, :, 1], np.asarray(expected.experts)[0, :, 1]
    agreement = (chosen[:, :, None] == wanted[:, None]).any(2).mean()
    detail = f"median error {error:.1e}, at most {_MAX_MODEL_ERROR:.1e}; {agreement:.1%} of the experts agree"
    return Outcome("Two whole layers", bool(error <= _MAX_MODEL_ERROR and agreement >= _MIN_AGREEMENT), detail)
