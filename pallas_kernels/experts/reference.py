"""The experts' dispatch and combine in plain JAX."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int


def dispatch(
    x: Float[Array, "T D"], choices: Float32[Array, "T fields k"], groups: int
) -> tuple[Float[Array, "T*k D"], Int[Array, "T k"], Int[Array, " G"]]:
    """Copies each token once for every valid choice.

    Returns:
        The rows, sorted by expert and then by token; each choice's row, or -1; and each expert's number of rows.
    """
    experts = choices[:, 0].astype(jnp.int32)
    order = jnp.argsort(jnp.where(experts < 0, groups, experts).ravel(), stable=True)
    row_of_choice = jnp.zeros_like(order).at[order].set(jnp.arange(order.size)).reshape(experts.shape)
    sizes = jnp.sum(experts.reshape(-1, 1) == jnp.arange(groups), axis=0, dtype=jnp.int32)
    return x[order // experts.shape[1]], jnp.where(experts < 0, -1, row_of_choice), sizes


def combine(
    rows: Float[Array, "R D"], row_of_choice: Int[Array, "T k"], choices: Float32[Array, "T fields k"]
) -> Float[Array, "T D"]:
    """Returns each token's weighted sum of its rows, accumulated in float32."""
    valid = row_of_choice >= 0
    chosen = jnp.where(valid[..., None], rows[row_of_choice], 0).astype(jnp.float32)
    return jnp.sum(chosen * jnp.where(valid, choices[:, 1], 0)[..., None], axis=1).astype(rows.dtype)
