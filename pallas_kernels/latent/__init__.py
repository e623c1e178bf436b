"""The two low-rank vectors that start attention: the query's is normalised, and the key's goes to the window."""

from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.backend import Backend, resolve
from pallas_kernels.pools import LatentPool, Layer
from pallas_kernels.rotary import Rotation, norm, rotate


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
    """Returns the normalised query latent, and the pool with each token's key at its row, unless that is -1."""
    backend, rank = resolve(backend), query_gain.shape[1]
    if backend.pick("window write", triton=pool.obstacle(projected.dtype, key_gain.shape[1], backend.gpu)) == "xla":
        key = rotate(norm(projected[:, rank:], key_gain[layer], eps), rotation)
        return norm(projected[:, :rank], query_gain[layer], eps), pool.write(layer, rows, key)
    from pallas_kernels.latent import triton

    return triton.store_latents(projected, query_gain, key_gain, rotation, pool, layer, rows, eps, backend.gpu)
