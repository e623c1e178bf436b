"""Manifold-constrained hyper-connections (mHC), which take the place of the residual add between two sub-layers.

The residual is n parallel streams. A sub-layer reads a weighted sum of them. Its output is then added to each stream
with a weight, while the streams are mixed by a matrix that Sinkhorn's iteration makes nearly doubly stochastic. All
those weights are computed from the token's own streams.

This op fuses one sub-layer's write with the next one's read and RMSNorm.

V4.1 delays the read: a sub-layer reads with the weights that the one before it computed, which `Residual.read` carries.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import Backend, resolve
from pallas_kernels.derivatives import Backward, differentiable
from pallas_kernels.gemm.fp8 import refuse_gradient
from pallas_kernels.mhc import reference
from pallas_kernels.mhc.reference import read_streams
from pallas_kernels.pools import Layer

__all__ = ["Residual", "hyper_connect", "read_streams", "settled", "write_back"]


class Residual(NamedTuple):
    """The streams with a sub-layer's output not yet written back, so that the next read can do both in one pass.

    Attributes:
        streams: The residual streams.
        branch: The sub-layer's output. In the result of `hyper_connect`, it is the next sub-layer's input.
        mixing: `mixing[:, 0, j]` weighs the branch into stream j, and `mixing[:, 1 + i, j]` weighs stream i into it.
        read: The weights with which the next sub-layer reads the streams, or None if it computes its own, as in V4.
        quantized: The next sub-layer's input as `gemm.fp8.quantize` makes it, if `hyper_connect` has done that too.
    """

    streams: Float[Array, "tokens n hidden"]
    branch: Float[Array, "tokens hidden"]
    mixing: Float32[Array, "tokens n+1 n"]
    read: Float32[Array, "tokens n"] | None = None
    quantized: Float[Array, "tokens words"] | None = None


def write_back(residual: Residual) -> Float[Array, "tokens n hidden"]:
    """Returns the streams with the branch written back, for a caller that needs them outside `hyper_connect`."""
    return reference.write_back(residual.streams, residual.branch, residual.mixing)


def settled(streams: Float[Array, "tokens n hidden"], read: Float32[Array, "tokens n"] | None = None) -> Residual:
    """Returns a residual whose write-back leaves `streams` as they are."""
    tokens, n, hidden = streams.shape
    identity = jnp.broadcast_to(jnp.eye(n + 1, n, k=-1), (tokens, n + 1, n))
    return Residual(streams, jnp.zeros((tokens, hidden), streams.dtype), identity, read)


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
    quantize: bool = False,
    backend: str | Backend = "auto",
) -> Residual:
    """Writes the branch back to the streams, and reads the next sub-layer's normalised input from them.

    Args:
        residual: The streams, and the last sub-layer's output and mixing weights.
        fn: Projects the normalised streams to (2 + n) n logits: n for the read weights, n for the write weights and
            n x n for the mixing matrix. The final read before the head has only the first n.
        base: The logits' biases.
        scale: A factor for each of those three kinds of logit, or for the only one.
        gain: The weights of the RMSNorm on the sub-layer's input.
        layer: The layer of the four weights.
        sinkhorn_steps: The iterations that normalise the mixing matrix.
        eps: Added to the read weights and to Sinkhorn's divisors.
        norm_eps: The epsilon of both RMS norms.
        quantize: Whether the kernels also fill `quantized`, and then have no gradient. The reference never does.
        backend: The kernels to use.

    Returns:
        The new streams, the next sub-layer's input as `branch`, and the mixing weights for that sub-layer's output.
        After the final read, `mixing` means nothing. If `residual.read` was given, the input is read with it, and the
        result's `read` holds the weights that `fn` gave.
    """
    backend = resolve(backend)
    _, n, hidden = residual.streams.shape
    dtype = residual.streams.dtype
    if fn.shape[1:] not in ((n, n * hidden), ((2 + n) * n, n * hidden)):
        raise ValueError(f"fn of shape {fn.shape} does not fit {n} streams of width {hidden}")
    reason = None
    if dtype != jnp.bfloat16 or n != 4 or hidden % 64:
        reason = f"it needs 4 bfloat16 streams whose width is a multiple of 64, not {n} of {hidden} in {dtype}"
    operands = (residual.streams, residual.branch, residual.mixing, residual.read, fn, base, scale, gain, layer)
    options: dict[str, Any] = {"sinkhorn_steps": sinkhorn_steps, "eps": eps, "norm_eps": norm_eps}
    if backend.pick("mHC", triton=reason) == "xla":
        return Residual(*reference.hyper_connect(*operands, **options))
    from pallas_kernels.mhc import backward, triton

    options["gpu"] = backend.require_gpu()
    kernel = functools.partial(triton.hyper_connect, quantize=quantize, **options)
    rule: Backward = refuse_gradient if quantize else functools.partial(backward.backward, **options)
    return Residual(*differentiable(kernel, rule)(*operands))
