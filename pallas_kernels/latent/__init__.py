"""The two low-rank latents that start attention, fused into one op.

One GEMM projects a token to its query latent and its key. This op normalises the query latent for the next GEMM, and
normalises, rotates and quantises the key and writes it to the sliding window's KV cache.
"""

import functools
from typing import Any

from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.backend import Backend, resolve
from pallas_kernels.derivatives import differentiable, vjp_of
from pallas_kernels.gemm.fp8 import refuse_gradient
from pallas_kernels.latent import reference
from pallas_kernels.pools import LatentPool, Layer
from pallas_kernels.rotary import Rotation

__all__ = ["store_latents"]


def store_latents(
    projected: Float[Array, "tokens rank+width"],
    query_gain: Float32[Array, "layers rank"],
    key_gain: Float32[Array, "layers width"],
    rotation: Rotation,
    pool: LatentPool,
    layer: Layer,
    rows: Int32[Array, "tokens"],
    *,
    eps: float = 1e-6,
    backend: str | Backend = "auto",
) -> tuple[Float[Array, "tokens rank"], LatentPool]:
    """Normalises each token's query latent, and writes its key to the KV cache.

    Args:
        projected: Each token's query latent, followed by its key.
        query_gain: The weights of the query latent's RMSNorm.
        key_gain: The weights of the key's RMSNorm.
        rotation: Each token's RoPE angles.
        pool: The sliding window's pool.
        layer: The layer of both gains and of `pool`.
        rows: The pool row for each token's key, or -1 to store nothing.
        eps: The epsilon of both norms.
        backend: The kernels to use.

    Returns:
        The normalised query latents, and the new pool.
    """
    backend = resolve(backend)
    reason = pool.unsupported_reason(projected.dtype, key_gain.shape[1], backend.gpu)
    operands = (projected, query_gain, key_gain, rotation, pool, layer, rows)
    if backend.pick("window write", triton=reason) == "xla":
        return reference.store_latents(*operands, eps=eps)
    from pallas_kernels.latent import triton

    kernel = functools.partial(triton.store_latents, eps=eps, quantize=False, gpu=backend.require_gpu())
    return differentiable(kernel, vjp_of(reference.store_latents, eps=eps))(*operands)


def store_and_quantize_latents(
    projected: Float[Array, "tokens rank+width"],
    query_gain: Float32[Array, "layers rank"],
    key_gain: Float32[Array, "layers width"],
    rotation: Rotation,
    pool: LatentPool,
    layer: Layer,
    rows: Int32[Array, "tokens"],
    *,
    eps: float,
    backend: Backend,
) -> tuple[Float[Array, "tokens rank"], LatentPool, Float[Array, "tokens words"] | None]:
    """Returns what `store_latents` does, and from its kernel also the latents as `gemm.fp8.quantize` makes them."""
    operands: Any = (projected, query_gain, key_gain, rotation, pool, layer, rows)
    if backend.name == "xla" or pool.unsupported_reason(projected.dtype, key_gain.shape[1], backend.gpu):
        return *store_latents(*operands, eps=eps, backend=backend), None
    from pallas_kernels.latent import triton

    kernel = functools.partial(triton.store_latents, eps=eps, quantize=True, gpu=backend.require_gpu())
    return differentiable(kernel, refuse_gradient)(*operands)
