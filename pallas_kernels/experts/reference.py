"""Row layout and combine in plain JAX."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def dispatch(
    x: Float[Array, "T D"], experts: Int[Array, "T k"], groups: int
) -> tuple[Float[Array, "T*k D"], Int[Array, "T k"], Int[Array, " G"]]:
    """One row per valid choice, sorted by expert and then by token; each choice's row, or -1; each expert's count."""
    choices = experts.reshape(-1)
    order = jnp.argsort(jnp.where(choices < 0, groups, choices), stable=True)
    row_of_choice = jnp.zeros_like(order).at[order].set(jnp.arange(order.size)).reshape(experts.shape)
    sizes = jnp.sum(choices[:, None] == jnp.arange(groups), axis=0, dtype=jnp.int32)
    return x[order // experts.shape[1]], jnp.where(experts < 0, -1, row_of_choice), sizes


def combine(
    rows: Float[Array, "R D"], row_of_choice: Int[Array, "T k"], weights: Float[Array, "T k"]
) -> Float[Array, "T D"]:
    """Each token's weighted sum of its rows, in float32."""
    valid = row_of_choice >= 0
    chosen = jnp.where(valid[..., None], rows[row_of_choice], 0).astype(jnp.float32)
    return jnp.sum(chosen * jnp.where(valid, weights, 0)[..., None], axis=1).astype(rows.dtype)
