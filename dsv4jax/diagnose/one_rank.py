"""One rank of a node, alone on one device: it holds its share of the experts, with random weights."""

import dataclasses
import functools

import jax

from dsv4jax.checkpoint.assemble import assemble
from dsv4jax.checkpoint.layout import weight_specs
from dsv4jax.checkpoint.load import make_context
from dsv4jax.checkpoint.seeded import SeededWeights
from dsv4jax.config import Config
from dsv4jax.model.model import Model
from dsv4jax.parallel.mesh import TENSOR, check_divides, partition_spec
from dsv4jax.parallel.topology import Topology
from pallas_kernels.backend import Backend


class NoNetwork(Topology):
    """Keeps the parcel meant for each peer, as if that peer had sent it: the local experts get as many rows as they
    would on a full node, spread in the same way, and nothing is transferred."""

    def all_to_all(self, parcels: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier(parcels)

    def all_reduce(self, part: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier(part) if self.tp_size > 1 else part

    def all_gather(self, columns: jax.Array) -> jax.Array:
        return jax.numpy.tile(columns, self.tp_size)


def one_rank(config: Config, ranks: int, backend: str | Backend = "auto", tensor: int = 1) -> Model:
    check_divides(config, ranks // tensor, tensor)
    held = config.n_routed_experts // ranks
    setup = make_context(config, 1, "bfloat16", True, backend)
    setup = dataclasses.replace(setup, topology=NoNetwork(ranks, held, tensor))
    local = [dataclasses.replace(stack, experts=held) if stack.experts else stack for stack in weight_specs(config)]
    weights = assemble(local, SeededWeights(config.n_routed_experts, setup.dtype), setup.mesh, setup.dtype)
    if tensor > 1:
        weights = {path: jax.tree.map(functools.partial(_first_part, path, tensor), w) for path, w in weights.items()}
    return Model(setup, weights)


def _first_part(path: str, tensor: int, array: jax.Array) -> jax.Array:
    if TENSOR not in (spec := tuple(partition_spec(path, array.ndim))):
        return array
    axis = spec.index(TENSOR)
    return jax.lax.slice_in_dim(array, 0, array.shape[axis] // tensor, axis=axis)
