"""Carries tokens to the devices that hold their experts, and the results back. Runs inside `shard_map`."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from dsv4jax.parallel.mesh import EXPERT


@dataclasses.dataclass(frozen=True)
class Exchange:
    devices: int
    places: int  # for experts on each device, spare ones included

    def swap(self, parcels: Array) -> Array:
        """Sends `parcels[d]` to device d, and returns what each device sent here."""
        return lax.all_to_all(parcels, EXPERT, 0, 0)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        places: Int32[Array, "tokens k"],
        weights: Float32[Array, "tokens k"],
        run_local: Callable[[Array, Array, Array], Array],
    ) -> Float32[Array, "tokens hidden"]:
        """Sums over devices what `run_local(x, local places or -1, weights)` returns for each token.

        A token has its own row in the parcel for every device, so no routing can overflow one, and a token travels
        to a device once however many of its experts live there.
        """
        if self.devices == 1:
            return run_local(x, places, weights).astype(jnp.float32)
        local = places - self.places * jnp.arange(self.devices)[:, None, None]
        local = jnp.where((local >= 0) & (local < self.places), local, -1)
        arrived = self.swap(jnp.broadcast_to(x, (self.devices, *x.shape)))
        # Ids travel as floats beside the weights, which saves a collective. The third row is never read: it makes this
        # collective wait for the one above, since two that raced could meet in a different order on each device.
        rows = (local, weights, lax.stop_gradient(arrived[0, 0, 0]))
        choices = jnp.stack([jnp.broadcast_to(row, local.shape).astype(jnp.float32) for row in rows], 2)
        choices = self.swap(choices).reshape(-1, *choices.shape[2:])
        results = run_local(arrived.reshape(-1, x.shape[1]), choices[:, 0].astype(jnp.int32), choices[:, 1])
        return self.swap(results.reshape(arrived.shape)).sum(0, dtype=jnp.float32)
