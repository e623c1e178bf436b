"""Checks and pads the arguments of `model(tokens)`. Values that are being traced can be checked for shape only."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int32

from dsv4jax.config import SPARSE_RATIO, Config

type Rows = ArrayLike | Sequence[Any]  # an array, or a list of sequences that may differ in length


class Inputs(NamedTuple):
    tokens: Int32[Array, "batch length"]
    lengths: Int32[Array, "batch"]
    experts: Int32[Array, "batch length layers k"] | None
    selections: Int32[Array, "batch length sparse_layers index_topk"] | None


def check_inputs(
    config: Config, tokens: Rows, lengths: Rows | None, experts: Rows | None, selections: Rows | None
) -> Inputs:
    ids, given = _stack("tokens", tokens)
    if ids.ndim != 2:
        raise ValueError(f"tokens must have shape [batch, length], not {list(ids.shape)}")
    count, length = ids.shape
    if length > config.max_position_embeddings:
        raise ValueError(f"{length} tokens exceed the model's {config.max_position_embeddings} positions")
    sizes: Any = given if lengths is None else _integers("lengths", lengths)
    if sizes.shape != (count,):
        raise ValueError(f"lengths must have shape [{count}], not {list(sizes.shape)}")
    if isinstance(sizes, np.ndarray):
        if (wrong := np.flatnonzero((sizes < 0) | (sizes > given))).size:
            raise ValueError(
                f"lengths[{wrong[0]}] is {sizes[wrong[0]]}, and that sequence has {given[wrong[0]]} tokens"
            )
        live = np.arange(length) < sizes[:, None]
        if isinstance(ids, np.ndarray) and (outside := ids[live & ((ids < 0) | (ids >= config.vocab_size))]).size:
            raise ValueError(f"token id {outside[0]} is outside the vocabulary of {config.vocab_size}")

    def choices(name: str, rows: Rows | None, shape: tuple[int, int], limit: int) -> Any:
        if rows is None:
            return None
        values, covered = _stack(name, rows)
        if values.shape != (count, length, *shape):
            raise ValueError(f"{name} must have shape {[count, length, *shape]}, not {list(values.shape)}")
        if isinstance(sizes, np.ndarray) and (short := np.flatnonzero(covered < sizes)).size:
            raise ValueError(f"{name}[{short[0]}] covers {covered[short[0]]} of {sizes[short[0]]} tokens")
        if isinstance(values, np.ndarray) and (outside := values[(values < -1) | (values >= limit)]).size:
            raise ValueError(f"{name} must run from -1 to {limit - 1}, but holds {outside[0]}")
        return values.astype(np.int32)

    sparse = (config.ratios.count(SPARSE_RATIO), config.index_topk)
    return Inputs(
        ids.astype(np.int32),
        sizes.astype(np.int32),
        choices("experts", experts, (config.num_hidden_layers, config.num_experts_per_tok), config.n_routed_experts),
        choices("selections", selections, sparse, length // SPARSE_RATIO),
    )


def _integers(name: str, values: Any) -> Any:
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
    array = jnp.asarray(values) if traced else np.asarray(values)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{name} must be integers, not {array.dtype}")
    return array


def _stack(name: str, rows: Rows) -> tuple[Any, np.ndarray]:
    """One array, padded with -1, and the length that each sequence had."""
    if isinstance(rows, list | tuple):
        arrays = [_integers(name, row) for row in rows]
        if all(array.ndim for array in arrays) and len(set(lengths := [len(array) for array in arrays])) > 1:
            padded = []
            for array in arrays:
                xp = np if isinstance(array, np.ndarray) else jnp
                padding = [(0, max(lengths) - len(array))] + [(0, 0)] * (array.ndim - 1)
                padded.append(xp.pad(array.astype(int), padding, constant_values=-1))
            return _integers(name, padded), np.array(lengths)
    array = _integers(name, rows)
    return array, np.full(array.shape[:1], array.shape[1] if array.ndim > 1 else 0)
