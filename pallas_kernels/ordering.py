"""Orders the parts of an op that reuse one large temporary."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int


def after(earlier: Array, indices: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    """Returns `indices` unchanged, as a value that is computed from `earlier`.

    In a CUDA graph with parallel branches, XLA lets two values share a buffer only if one depends on the other. An
    optimization barrier is not enough, because XLA removes it before it assigns the buffers.
    """
    zero = lax.optimization_barrier(jnp.zeros((), indices.dtype))  # hidden, or the product would be folded away
    return indices + zero * (earlier[(0,) * earlier.ndim] > 0)
