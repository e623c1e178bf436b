"""The weights of a loaded model, back in the release's layout: the inverse of `assemble`."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.model.lora import Adapted
from dsv4jax.model.model import Model
from dsv4jax.parallel import relocate
from pallas_kernels import gemm


class ResidentWeights:
    """A `Source`. Experts return to their order. A matrix with an adapter is merged with it, and so becomes dense."""

    def __init__(self, model: Model):
        self._model = model

    def format(self, stack: WeightSpec) -> gemm.Format:
        linear = self._find(stack)
        return "dense" if isinstance(linear, Adapted) else linear.stack.format

    def array(self, stack: WeightSpec, layer: int) -> jax.Array:
        values = self._find(stack)[...]
        return values if stack.kind == "embedding" else values[stack.layers.index(layer)]

    def matrix(self, stack: WeightSpec, layer: int, sharding: NamedSharding) -> tuple[jax.Array, ...]:
        linear, index = self._find(stack), stack.layers.index(layer)
        if isinstance(linear, Adapted):
            return (jax.jit(Adapted.merged)(linear, index).reshape(stack.layer_shape),)
        arrays = _unpack(linear.stack, index, bool(stack.groups), sharding)
        if not stack.experts:
            return arrays
        places = np.asarray(self._find(stack, -1).routes[...])[index, :, 0]
        if np.array_equal(places, np.arange(len(arrays[0]))):
            return arrays
        return tuple(relocate.take(array, places, sharding.mesh) for array in arrays)

    def _find(self, stack: WeightSpec, depth: int | None = None) -> Any:
        return functools.reduce(getattr, stack.path.split(".")[:depth], self._model)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _unpack(weight: gemm.Weight, index: int, grouped: bool, sharding: NamedSharding) -> tuple[jax.Array, ...]:
    def on_device(weight: gemm.Weight, index: int) -> tuple[jax.Array, ...]:
        arrays = gemm.unpack(jax.tree.map(lambda leaf: leaf[index], weight))
        return tuple(a.reshape(-1, *a.shape[2:]) if grouped else a for a in arrays if a is not None)

    specs = (PartitionSpec(None, *sharding.spec), PartitionSpec())
    return jax.shard_map(on_device, mesh=sharding.mesh, in_specs=specs, out_specs=sharding.spec, check_vma=False)(
        weight, index
    )
