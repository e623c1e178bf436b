"""Dispatch carries tokens to the devices that hold their experts, and combine brings the results back."""

import dataclasses
from typing import NamedTuple, Protocol

import chex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from dsv4jax.parallel.topology import Topology


class Dispatched(NamedTuple):
    """The rows that a device has received, in the form that `pallas_kernels.experts.routed_experts` reads.

    Attributes:
        x: One row for each token received.
        choices: `slots` and `weights` in one array, which may have further fields. The kernels read it as it arrives,
            since unpacking it would cost a launch in every layer.
    """

    x: Float[Array, "rows hidden"]
    choices: Float32[Array, "rows fields k"]

    @property
    def slots(self) -> Int32[Array, "rows k"]:
        """The expert slots of this device that each row has chosen, with -1 for a choice that lies elsewhere."""
        return self.choices[:, 0].astype(jnp.int32)

    @property
    def weights(self) -> Float32[Array, "rows k"]:
        """The router's weight for each choice."""
        return self.choices[:, 1]


class Dispatcher(Protocol):
    """A way to exchange tokens between devices. It runs inside `shard_map`, and is hashable, since `jit` keys on it."""

    def dispatch(
        self,
        topology: Topology,
        x: Float[Array, "tokens hidden"],
        *,
        slots: Int32[Array, "tokens k"],
        weights: Float32[Array, "tokens k"],
    ) -> Dispatched:
        """Delivers each token to at least the devices that it has chosen. No routing may cause a token to be dropped.

        Args:
            topology: The mesh, as this device sees it.
            x: The tokens of this DP rank.
            slots: The expert slot of each choice, counted over all devices, or -1 for none.
            weights: The router's weight for each choice.
        """

    def combine(
        self, topology: Topology, outputs: Float[Array, "rows hidden"], dispatched: Dispatched
    ) -> Float32[Array, "tokens hidden"]:
        """Returns, for each token of this DP rank, the sum of its outputs over all devices.

        Args:
            topology: The mesh, as this device sees it.
            outputs: For each row of `dispatched`, the weighted sum over this device's experts, or zeros if it chose
                none of them.
            dispatched: What `dispatch` returned.
        """


@dataclasses.dataclass(frozen=True)
class AllToAllDispatcher:
    """Sends every token to every DP rank, whether or not it has chosen an expert there.

    A layer takes three all-to-alls: the tokens, their choices, and the outputs. Every shape is static, no routing can
    overflow a buffer, and a token travels to a device once however many of its experts live there. The devices of one
    DP rank already hold the same tokens, so they only add up their outputs.
    """

    def dispatch(
        self,
        topology: Topology,
        x: Float[Array, "tokens hidden"],
        *,
        slots: Int32[Array, "tokens k"],
        weights: Float32[Array, "tokens k"],
    ) -> Dispatched:
        chex.assert_shape([slots, weights], (len(x), slots.shape[-1]))
        chex.assert_type(slots, int)
        local_slots = _local_slots(topology, slots)
        if topology.dp_size == 1:
            return Dispatched(x, jnp.stack([local_slots[0], weights], axis=1))

        received = topology.all_to_all(jnp.broadcast_to(x, (topology.dp_size, *x.shape)))
        # Slots travel as floats beside the weights, which saves a collective. The third field is never read. It makes
        # this collective wait for the one above, since two that raced could start in a different order on each device.
        fields = (local_slots, weights, lax.stop_gradient(received[0, 0, 0]))
        fields_by_rank = [jnp.broadcast_to(field, local_slots.shape).astype(jnp.float32) for field in fields]
        choices = topology.all_to_all(jnp.stack(fields_by_rank, axis=2))
        choices = choices.reshape(-1, *choices.shape[2:])
        return Dispatched(received.reshape(-1, x.shape[1]), choices)

    def combine(
        self, topology: Topology, outputs: Float[Array, "rows hidden"], dispatched: Dispatched
    ) -> Float32[Array, "tokens hidden"]:
        chex.assert_equal_shape([outputs, dispatched.x])
        if topology.dp_size == 1:
            return topology.all_reduce(outputs.astype(jnp.float32))
        returned = topology.all_to_all(outputs.reshape(topology.dp_size, -1, outputs.shape[1]))
        return topology.all_reduce(returned.sum(0, dtype=jnp.float32))


def _local_slots(topology: Topology, slots: Int32[Array, "tokens k"]) -> Int32[Array, "dp_size tokens k"]:
    """Renumbers the slots for this device's peer in each DP rank: from 0 for the peer's own, and -1 for the others."""
    peers = jnp.arange(topology.dp_size)[:, None, None] * topology.tp_size + topology.tp_rank()
    local = slots - topology.expert_slots * peers
    return jnp.where((local >= 0) & (local < topology.expert_slots), local, -1)
