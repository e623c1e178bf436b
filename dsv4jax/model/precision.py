"""Float32 master weights for a bfloat16 model, in which an optimiser's small updates would be rounded away."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx


class MasterParam(nnx.Param):
    """A float32 weight that is rounded to bfloat16 before the model computes with it."""


def with_master_weights[M: nnx.Module](model: M) -> M:
    """Returns a model whose trainable weights are all float32, and which computes exactly what `model` does.

    Calling it, serving it and saving it round those weights to bfloat16 again. Its other weights are shared.
    """

    def widen(variable: nnx.Variable) -> nnx.Variable:
        dtypes = {leaf.dtype for leaf in jax.tree.leaves(variable)}
        if type(variable) is not nnx.Param or dtypes != {jnp.dtype(jnp.bfloat16)}:
            return variable.copy()
        return MasterParam(jax.tree.map(lambda leaf: leaf.astype(jnp.float32), variable.get_value()))

    return _map_variables(widen, model)


def rounded[M](model: M) -> M:
    """Undoes `with_master_weights`. A model that has none is returned as it is."""

    def narrow(variable: nnx.Variable) -> nnx.Variable:
        if not isinstance(variable, MasterParam):
            return variable.copy()
        return nnx.Param(jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), variable.get_value()))

    variables = jax.tree.leaves(model, is_leaf=_is_variable)
    return _map_variables(narrow, model) if any(isinstance(one, MasterParam) for one in variables) else model


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)


def _map_variables[M](function: Callable[[nnx.Variable], nnx.Variable], model: M) -> M:
    return jax.tree.map(lambda node: function(node) if _is_variable(node) else node, model, is_leaf=_is_variable)
