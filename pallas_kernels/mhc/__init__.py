"""Manifold-constrained hyper-connections: the residual streams between two sub-layers."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import Backend, resolve
from pallas_kernels.mhc import reference
from pallas_kernels.pools import Layer


class Residual(NamedTuple):
    """The streams with a sub-layer's result not yet written back, so that the next read can do both in one pass."""

    streams: Float[Array, "tokens n hidden"]
    branch: Float[Array, "tokens hidden"]
    mixing: Float32[Array, "tokens n+1 n"]  # [0, j] weighs the branch into stream j, and [1 + i, j] stream i


def hyper_connect(
    residual: Residual,
    fn: Float32[Array, "layers outputs n*hidden"],
    base: Float32[Array, "layers outputs"],
    scale: Float32[Array, "layers parts"],
    gain: Float32[Array, "layers hidden"],
    layer: Layer,
    *,
    sinkhorn_steps: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    backend: str | Backend = "auto",
) -> Residual:
    """Writes the branch back, and reads the next sub-layer's normalised input, which is the result's `branch`.

    `fn` has (2 + n) n outputs, or n for the final collapse, whose `mixing` means nothing.
    """
    backend = resolve(backend)
    _, n, hidden = residual.streams.shape
    if fn.shape[1:] not in ((n, n * hidden), ((2 + n) * n, n * hidden)):
        raise ValueError(f"fn of shape {fn.shape} does not fit {n} streams of width {hidden}")
    fits = residual.streams.dtype == jnp.bfloat16 and n == 4 and hidden % 64 == 0
    obstacle = f"it needs 4 bfloat16 streams of 64 k channels, not {n} of {hidden} in {residual.streams.dtype}"
    arguments = (*residual, fn, base, scale, gain, layer, sinkhorn_steps, eps, norm_eps)
    if backend.pick("mHC", triton=None if fits else obstacle) == "xla":
        return Residual(*reference.hyper_connect(*arguments))
    from pallas_kernels.mhc import triton

    return Residual(*triton.hyper_connect(*arguments, backend.gpu))
