"""The latents' norms and the sliding window's KV cache write, in plain JAX."""

from jax import Array

from pallas_kernels.pools import LatentPool, Layer
from pallas_kernels.rotary import norm, rotate


def store_latents(
    projected: Array,
    query_gain: Array,
    key_gain: Array,
    rotation: Array,
    pool: LatentPool,
    layer: Layer,
    rows: Array,
    *,
    eps: float,
) -> tuple[Array, LatentPool]:
    """Computes `latent.store_latents`."""
    rank = query_gain.shape[1]
    key = rotate(norm(projected[:, rank:], key_gain[layer], eps), rotation)
    query = norm(projected[:, :rank], query_gain[layer], eps)
    return query, pool.write(layer, rows, key)
