"""Moves experts' weights between devices. Meanwhile a device holds at most three layers' worth of its own experts."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, ArrayLike, Int, Shaped

from dsv4jax.parallel.mesh import BY_EXPERT, DEVICES


@functools.partial(jax.jit, static_argnums=2)
def take(layer: Shaped[Array, "slots ..."], wanted: Int[ArrayLike, " n"], mesh: Mesh) -> Shaped[Array, "n ..."]:
    """Returns `layer[wanted]`, where both arrays and the result are sharded over the mesh. -1 takes any expert."""
    gather = jax.shard_map(_gather_from_ring, mesh=mesh, in_specs=BY_EXPERT, out_specs=BY_EXPERT, check_vma=False)
    return gather(layer, wanted)


@functools.partial(jax.jit, static_argnums=3, donate_argnums=0)
def rearrange(
    stack: Shaped[Array, "layers slots ..."], layer: int, wanted: Int[ArrayLike, " slots"], mesh: Mesh
) -> Shaped[Array, "layers slots ..."]:
    """Replaces `stack[layer]` with `stack[layer][wanted]`. It reuses the memory of `stack`, which becomes invalid."""

    def on_device(stack: Array, layer: int, wanted: ArrayLike) -> Array:
        return lax.dynamic_update_index_in_dim(stack, _gather_from_ring(stack[layer], wanted), layer, axis=0)

    stack_spec = PartitionSpec(None, *BY_EXPERT)
    in_specs = (stack_spec, PartitionSpec(), BY_EXPERT)
    update = jax.shard_map(on_device, mesh=mesh, in_specs=in_specs, out_specs=stack_spec, check_vma=False)
    return update(stack, layer, wanted)


def _gather_from_ring(held: Array, wanted: ArrayLike) -> Array:
    """Passes every device's experts around the mesh in a ring, and keeps the wanted ones as they go by."""
    devices = lax.axis_size(DEVICES)
    here = lax.axis_index(DEVICES)
    owners, local_slots = jnp.divmod(jnp.maximum(wanted, 0), len(held))
    ring = [(device, (device - 1) % devices) for device in range(devices)]

    def hop(hops: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        passing, kept = carry
        passing = lax.ppermute(passing, DEVICES, ring)
        has_arrived = (owners == (here + hops) % devices).reshape(-1, *[1] * (held.ndim - 1))
        return passing, jnp.where(has_arrived, passing[local_slots], kept)

    _, kept = lax.fori_loop(1, devices, hop, (held, held[local_slots]))
    return kept
