"""Carries tokens to the devices that hold their experts, and the results back. Runs inside `shard_map`."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from dsv4jax.parallel.mesh import EXPERT, TENSOR


@dataclasses.dataclass(frozen=True)
class Topology:
    devices: int
    expert_slots: int  # for experts on each device, spare ones included
    tp_size: int = 1  # devices in a group, which all hold the same tokens

    @property
    def dp_size(self) -> int:
        return self.devices // self.tp_size

    def tp_rank(self) -> Array | int:
        """Within the group."""
        return lax.axis_index(TENSOR) if self.tp_size > 1 else 0

    def all_reduce(self, part: Array) -> Array:
        """Over the group."""
        return lax.psum(part, TENSOR) if self.tp_size > 1 else part

    def all_gather(self, columns: Array) -> Array:
        """Over the group, along the last axis."""
        return lax.all_gather(columns, TENSOR, axis=columns.ndim - 1, tiled=True) if self.tp_size > 1 else columns

    def all_to_all(self, parcels: Array) -> Array:
        """Sends `parcels[d]` to the device of this rank in group d, and returns what each sent here."""
        return lax.all_to_all(parcels, EXPERT, 0, 0)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        places: Int32[Array, "tokens k"],
        weights: Float32[Array, "tokens k"],
        run_local: Callable[[Array, Array], Array],
    ) -> Float32[Array, "tokens hidden"]:
        """Sums over devices what `run_local(x, choices)` returns for each token.

        `choices[:, 0]` holds that device's own places or -1, as floats, and `choices[:, 1]` the weights.
        A token has its own row in the parcel for every device, so no routing can overflow one, and a token travels
        to a device once however many of its experts live there.
        """
        local = places - self.expert_slots * (jnp.arange(self.dp_size)[:, None, None] * self.tp_size + self.tp_rank())
        local = jnp.where((local >= 0) & (local < self.expert_slots), local, -1)
        if self.dp_size == 1:
            return self.all_reduce(run_local(x, jnp.stack([local[0], weights], 1)).astype(jnp.float32))
        arrived = self.all_to_all(jnp.broadcast_to(x, (self.dp_size, *x.shape)))
        # Ids travel as floats beside the weights, which saves a collective. The third row is never read: it makes this
        # collective wait for the one above, since two that raced could meet in a different order on each device.
        rows = (local, weights, lax.stop_gradient(arrived[0, 0, 0]))
        choices = jnp.stack([jnp.broadcast_to(row, local.shape).astype(jnp.float32) for row in rows], 2)
        choices = self.all_to_all(choices).reshape(-1, *choices.shape[2:])
        results = run_local(arrived.reshape(-1, x.shape[1]), choices)
        return self.all_reduce(self.all_to_all(results.reshape(arrived.shape)).sum(0, dtype=jnp.float32))
