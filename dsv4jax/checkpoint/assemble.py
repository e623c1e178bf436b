"""Fills the model's stacks on their devices a layer at a time, so that the host holds one layer's matrix at most."""

import functools
from collections.abc import Iterable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.parallel.mesh import BY_EXPERT, partition_spec, put
from dsv4jax.progress import progress_bar
from pallas_kernels import gemm


class Source(Protocol):
    def format(self, stack: WeightSpec) -> gemm.Format: ...

    def array(self, stack: WeightSpec, layer: int) -> np.ndarray | jax.Array:
        """One layer of a weight that is not a matrix."""
        ...

    def matrix(self, stack: WeightSpec, layer: int, sharding: NamedSharding) -> tuple[jax.Array, ...]:
        """One layer's arguments for `gemm.pack`, with the experts, if any, on the first axis."""
        ...


def assemble(
    weight_specs: Iterable[WeightSpec], source: Source, mesh: Mesh, dtype: np.dtype, *, progress: bool = False
) -> dict[str, Any]:
    weight_specs, weights = list(weight_specs), dict[str, Any]()

    def size(stack: WeightSpec) -> int:
        return int(np.prod(stack.layer_shape)) * (stack.experts or 1)

    with progress_bar("Loading weights", sum(size(s) * len(s.layers) for s in weight_specs), progress) as advance:
        for stack in weight_specs:
            sharding = NamedSharding(mesh, partition_spec(stack.path))
            if stack.kind != "matrix":
                weights[stack.path] = put(_stack_arrays(stack, source, dtype), sharding)
                advance(size(stack) * len(stack.layers))
                continue
            weight, by_layer = None, layer_sharding(stack, mesh)
            for index, layer in enumerate(stack.layers):
                arrays = source.matrix(stack, layer, by_layer)
                static = (source.format(stack), stack.groups, stack.path, mesh)
                weight = _allocate(arrays, len(stack.layers), *static) if weight is None else weight
                # Waiting keeps the host from reading ahead of the transfers.
                weight = jax.block_until_ready(_fill(weight, arrays, index, *static, by_layer.spec))
                advance(size(stack))
            weights[stack.path] = weight
    return weights


def layer_sharding(stack: WeightSpec, mesh: Mesh) -> NamedSharding:
    """Of a source's arrays. A matrix that the tensor axis splits is packed whole first, so it comes to every device."""
    return NamedSharding(mesh, BY_EXPERT if stack.experts else PartitionSpec())


def _stack_arrays(stack: WeightSpec, source: Source, dtype: np.dtype) -> np.ndarray | jax.Array:
    if stack.kind == "embedding":
        return source.array(stack, 0).astype(dtype)
    stacked = np.empty((len(stack.layers), *stack.layer_shape), np.int32 if stack.kind == "ids" else np.float32)
    for index, layer in enumerate(stack.layers):
        stacked[index] = source.array(stack, layer)
    return stacked


def _pack(arrays: tuple[jax.Array, ...], format: gemm.Format, groups: int) -> gemm.Weight:
    return gemm.pack(format, *(a.reshape(groups, -1, *a.shape[1:]) if groups else a for a in arrays))


def _split(weight: gemm.Weight, path: str, mesh: Mesh) -> gemm.Weight:
    shardings = jax.tree.map(lambda leaf: NamedSharding(mesh, partition_spec(path, leaf.ndim)), weight)
    return lax.with_sharding_constraint(weight, shardings)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _allocate(
    arrays: tuple[jax.Array, ...], layers: int, format: gemm.Format, groups: int, path: str, mesh: Mesh
) -> gemm.Weight:
    zeros = jax.tree.map(lambda a: jnp.zeros((layers, *a.shape), a.dtype), _pack(arrays, format, groups))
    return _split(zeros, path, mesh)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7), donate_argnums=0)
def _fill(
    weight: gemm.Weight,
    arrays: tuple[jax.Array, ...],
    index: int,
    format: gemm.Format,
    groups: int,
    path: str,
    mesh: Mesh,
    spec: PartitionSpec,
) -> gemm.Weight:
    pack = functools.partial(_pack, format=format, groups=groups)
    layer = jax.shard_map(pack, mesh=mesh, in_specs=(spec,), out_specs=spec, check_vma=False)(arrays)
    filled = jax.tree.map(lambda stack, new: lax.dynamic_update_index_in_dim(stack, new, index, 0), weight, layer)
    return _split(filled, path, mesh)
