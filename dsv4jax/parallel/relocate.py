"""Copies experts' weights between devices. A device holds three layers' worth of its own experts at most meanwhile."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, ArrayLike, Int, Shaped

from dsv4jax.parallel.mesh import BY_EXPERT, DEVICES


def _from_ring(held: Array, wanted: ArrayLike) -> Array:
    """Passes every device's experts around the mesh, and keeps those wanted."""
    devices, here = lax.axis_size(DEVICES), lax.axis_index(DEVICES)
    owners, places = jnp.divmod(jnp.maximum(wanted, 0), len(held))

    def visit(hops: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        parcel = lax.ppermute(carry[0], DEVICES, [(d, (d - 1) % devices) for d in range(devices)])
        arrived = (owners == (here + hops) % devices).reshape(-1, *[1] * (held.ndim - 1))
        return parcel, jnp.where(arrived, parcel[places], carry[1])

    return lax.fori_loop(1, devices, visit, (held, held[places]))[1]


@functools.partial(jax.jit, static_argnums=2)
def take(layer: Shaped[Array, "places ..."], wanted: Int[ArrayLike, " n"], mesh: Mesh) -> Shaped[Array, "n ..."]:
    """`layer[wanted]`, both split over the mesh. -1 takes any expert."""
    return jax.shard_map(_from_ring, mesh=mesh, in_specs=BY_EXPERT, out_specs=BY_EXPERT, check_vma=False)(layer, wanted)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def rearrange(
    stack: Shaped[Array, "layers places ..."], layer: int, wanted: Int[ArrayLike, " places"], mesh: Mesh
) -> Shaped[Array, "layers places ..."]:
    """Replaces `stack[layer]` with `stack[layer][wanted]`, in place."""

    def on_device(stack: Array, layer: int, wanted: ArrayLike) -> Array:
        return lax.dynamic_update_index_in_dim(stack, _from_ring(stack[layer], wanted), layer, 0)

    spec = PartitionSpec(None, *BY_EXPERT)
    in_specs = (spec, PartitionSpec(), BY_EXPERT)
    return jax.shard_map(on_device, mesh=mesh, in_specs=in_specs, out_specs=spec, check_vma=False)(stack, layer, wanted)
