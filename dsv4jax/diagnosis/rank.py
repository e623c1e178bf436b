"""One rank of a node, alone on one device: it holds its share of the experts, with random weights."""

import dataclasses

import jax

from dsv4jax.checkpoint.assemble import assemble
from dsv4jax.checkpoint.layout import stacks
from dsv4jax.checkpoint.load import make_setup
from dsv4jax.checkpoint.seeded import SeededWeights
from dsv4jax.config import Config
from dsv4jax.model.model import Model
from dsv4jax.parallel.exchange import Exchange
from dsv4jax.parallel.mesh import check_divides
from pallas_kernels.backend import Backend


class NoNetwork(Exchange):
    """Keeps the parcel meant for each peer, as if that peer had sent it: the local experts get as many rows as they
    would on a full node, spread in the same way, and nothing is transferred."""

    def swap(self, parcels: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier(parcels)


def one_rank(config: Config, ranks: int, backend: str | Backend = "auto") -> Model:
    check_divides(config, ranks)
    held = config.n_routed_experts // ranks
    setup = dataclasses.replace(make_setup(config, 1, "bfloat16", True, backend), exchange=NoNetwork(ranks, held))
    local = [dataclasses.replace(stack, experts=held) if stack.experts else stack for stack in stacks(config)]
    return Model(setup, assemble(local, SeededWeights(config.n_routed_experts, setup.dtype), setup.mesh, setup.dtype))
