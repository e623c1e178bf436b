"""RMS normalisation, the rotary embedding and the Hadamard transform, in float32."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32

# The RoPE angles of each token, as cosines in [:, 0] and sines in [:, 1].
type Rotation = Float32[Array, "tokens 2 pairs"]


def rms(x: Float[Array, "*rows width"], eps: float) -> Float32[Array, "*rows width"]:
    """Divides each row by its root mean square."""
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)


def rotate(
    x: Float[Array, "tokens *heads width"], rotation: Rotation, *, inverse: bool = False
) -> Float[Array, "tokens *heads width"]:
    """Applies interleaved RoPE to the last `2 * pairs` channels of `x`, or with `inverse` undoes it."""
    pairs = rotation.shape[-1]
    cos, sin = (rotation[:, i].reshape(len(x), *[1] * (x.ndim - 2), pairs) for i in range(2))
    sin = -sin if inverse else sin
    tail = x[..., -2 * pairs :].astype(jnp.float32)
    even, odd = tail[..., 0::2], tail[..., 1::2]
    rotated = jnp.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(tail.shape)
    return jnp.concatenate([x[..., : -2 * pairs], rotated.astype(x.dtype)], -1)


def norm(x: Float[Array, "*rows width"], gain: Float32[Array, "width"], eps: float) -> Float[Array, "*rows width"]:
    """Applies RMSNorm with a learned `gain`, and rounds to the type of `x`."""
    return (rms(x, eps) * gain).astype(x.dtype)


def hadamard_signs(width: int) -> Float[np.ndarray, "width width"]:
    """Returns the Hadamard matrix of +1 and -1 in Sylvester order."""
    index = np.arange(width)
    return (-1.0) ** np.bitwise_count(index[:, None] & index)


def hadamard(x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
    """Applies the orthogonal Hadamard transform, which spreads outliers before FP4 rounding."""
    signs = hadamard_signs(x.shape[-1])
    transformed = jnp.dot(x, signs.astype(x.dtype), precision="highest", preferred_element_type=jnp.float32)
    return (transformed * len(signs) ** -0.5).astype(x.dtype)
