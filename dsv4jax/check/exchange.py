"""The collectives that a step uses: their results, and the all-to-all's speed."""

import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh

from dsv4jax.check.outcome import Outcome
from dsv4jax.config import FLASH
from dsv4jax.parallel.mesh import BY_EXPERT, DEVICES, EXPERT, TENSOR
from dsv4jax.parallel.topology import Topology

_TIMED_SWAPS = 16


def check(mesh: Mesh) -> Iterator[Outcome]:
    topology = Topology(mesh.size, 1, mesh.shape[TENSOR])
    if mesh.size == 1:
        yield Outcome("Exchange", None, "the mesh has one device")
    if topology.dp_size > 1:
        for tokens in (16, 4096 if mesh.devices.flat[0].platform == "gpu" else 64):  # a decode step, and a prefill
            yield _all_to_all(mesh, topology, tokens)
    if topology.tp_size > 1:
        ranks = jnp.arange(topology.tp_size)

        def count_wrong() -> jax.Array:
            own = jnp.full(1, topology.tp_rank())
            return lax.psum(
                (topology.all_reduce(own) != ranks.sum()).sum() + (topology.all_gather(own) != ranks).sum(), DEVICES
            )

        wrong = int(_on_each_device(mesh, count_wrong, (), jax.P())())
        yield Outcome("Sum and gather along the tensor axis", not wrong, f"{wrong} wrong values")


def _on_each_device(mesh: Mesh, function: Callable[..., jax.Array], inputs: tuple[jax.P, ...], out: jax.P) -> Callable:
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=out, check_vma=False))


def _all_to_all(mesh: Mesh, topology: Topology, tokens: int) -> Outcome:
    def parcel(sender: jax.Array, receiver: jax.Array) -> jax.Array:
        key = jax.random.key((sender * topology.dp_size + receiver) * topology.tp_size + topology.tp_rank())
        return jax.random.bits(key, (tokens, FLASH.hidden_size), jnp.uint16)

    def outgoing() -> jax.Array:
        return jax.vmap(parcel, (None, 0))(lax.axis_index(EXPERT), jnp.arange(topology.dp_size))

    def count_wrong(sent: jax.Array) -> jax.Array:
        expected = jax.vmap(parcel, (0, None))(jnp.arange(topology.dp_size), lax.axis_index(EXPERT))
        return lax.psum((topology.all_to_all(sent) != expected).sum(), DEVICES)

    def swaps(sent: jax.Array) -> jax.Array:
        return lax.fori_loop(0, _TIMED_SWAPS, lambda _, x: topology.all_to_all(x), sent)

    sent = _on_each_device(mesh, outgoing, (), BY_EXPERT)()
    wrong = int(_on_each_device(mesh, count_wrong, (BY_EXPERT,), jax.P())(sent))
    timed = _on_each_device(mesh, swaps, (BY_EXPERT,), BY_EXPERT)
    timed(sent).block_until_ready()
    start = time.perf_counter()
    timed(sent).block_until_ready()
    seconds = (time.perf_counter() - start) / _TIMED_SWAPS
    rate = (topology.dp_size - 1) * tokens * FLASH.hidden_size * 2 / seconds
    detail = f"{wrong} wrong values; {seconds * 1e6:,.0f} us, {rate / 1e9:.1f} GB/s out of each device"
    return Outcome(f"All-to-all of {tokens} tokens", not wrong, detail)
