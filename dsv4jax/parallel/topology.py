"""One device's view of the mesh: how many peers it has, and how it reaches them."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from dsv4jax.parallel.collectives import Collectives, MeshCollectives
from dsv4jax.parallel.mesh import TENSOR
from pallas_kernels.gemm.weights import BLOCK

# From this many tokens, the devices of a DP rank save more by each indexing a share than it costs to join the results.
SHARED_INDEXER_TOKENS = 256


def shared_expert_shares(channels: int, tp_size: int) -> int:
    """Returns how many devices of a DP rank can take equal shares of so many hidden channels, in whole blocks."""
    return max(count for count in range(1, tp_size + 1) if count == 1 or channels % (count * BLOCK) == 0)


@dataclasses.dataclass(frozen=True)
class Topology:
    """The sizes of the parallel groups. The methods run inside `shard_map`.

    Attributes:
        devices: How many devices the routed experts are spread over.
        expert_slots: How many experts each device has room for in a layer, spare slots included.
        tp_size: How many devices make up one DP rank. They all hold the same tokens.
        collectives: What carries data between the devices.
    """

    devices: int
    expert_slots: int
    tp_size: int = 1
    collectives: Collectives = dataclasses.field(default_factory=MeshCollectives)

    @property
    def dp_size(self) -> int:
        """The number of DP ranks, each of which has its own requests and KV cache."""
        return self.devices // self.tp_size

    def tp_rank(self) -> Array | int:
        """Returns this device's index within its DP rank."""
        return lax.axis_index(TENSOR) if self.tp_size > 1 else 0

    def all_reduce(self, part: Array) -> Array:
        """Sums `part` over the devices of this DP rank."""
        return self.collectives.all_reduce(part) if self.tp_size > 1 else part

    def all_gather(self, columns: Array) -> Array:
        """Joins `columns` over the devices of this DP rank, along their last dimension."""
        return self.collectives.all_gather(columns) if self.tp_size > 1 else columns

    def own_tokens(self, x: Array) -> Array:
        """Returns this device's share of the DP rank's tokens, which lie along the first axis. Zeros fill the last."""
        padded = jnp.pad(x, [(0, -len(x) % self.tp_size)] + [(0, 0)] * (x.ndim - 1))
        return padded.reshape(self.tp_size, -1, *x.shape[1:])[self.tp_rank()]

    def join_tokens(self, own: Array, tokens: int) -> Array:
        """Undoes `own_tokens`."""
        return self.all_gather(own.ravel()).reshape(-1, *own.shape[1:])[:tokens]

    def all_to_all(self, send_buffers: Array) -> Array:
        """Sends `send_buffers[d]` to the device with this TP rank in DP rank d, and returns what each sent here."""
        return self.collectives.all_to_all(send_buffers)

    def gather_ranks(self, own: Array) -> Array:
        """Stacks the `own` of the device with this TP rank in every DP rank."""
        return self.collectives.gather_ranks(own)

    def reduce_scatter(self, parts: Array) -> Array:
        """Sums `parts[d]` over the devices with this TP rank, and gives that sum to the one in DP rank d."""
        return self.collectives.reduce_scatter(parts)
