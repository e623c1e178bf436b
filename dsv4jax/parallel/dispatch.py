"""Dispatch carries tokens to the devices that hold their experts, and combine brings the results back."""

import dataclasses
from typing import ClassVar, NamedTuple, NoReturn, Protocol

import chex
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Float32, Int32

from dsv4jax.config.units import cdiv
from dsv4jax.parallel.topology import Topology
from pallas_kernels.experts.packing import MAX_READ_IN_PLACE, Packing, pack, unpack
from pallas_kernels.pull import ROW_MULTIPLE

_SPARSE_SUM_TOKENS = 1024  # from here, leaving out the outputs that are zeros saves more than its launch costs
_MAX_PASSES = 4  # a pass that finds no work still costs its launches


class Dispatched(NamedTuple):
    """The rows that a device has received, in the form that `pallas_kernels.experts.routed_experts` reads.

    Attributes:
        x: One row for each token received. Whatever travelled with the token follows it in the row.
        choices: `slots` and `weights` in one array.
        exposed: This rank's own `x`, `slots` and `weights`, if its peers read them where they lie.
        visited: Whether each of this rank's own tokens chose an expert on each peer. If this is given, `combine` reads
            no other outputs, so the experts need not write zeros for them.
        packing: How to read the choices in `x` itself, if they have travelled there.
    """

    x: Float[Array, "rows hidden+extra"]
    choices: Float32[Array, "rows 2 k"]
    exposed: tuple[Array, ...] = ()
    visited: Bool[Array, "ranks tokens"] | None = None
    packing: Packing | None = None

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

    collectives: ClassVar[int]  # between the DP ranks, in one layer

    def dispatch(
        self,
        topology: Topology,
        x: Float[Array, "tokens hidden"],
        *,
        slots: Int32[Array, "tokens k"],
        weights: Float32[Array, "tokens k"],
        packed: Float[Array, "tokens width"] | None = None,
    ) -> Dispatched:
        """Delivers each token to at least the devices that it has chosen. No routing may cause a token to be dropped.

        Args:
            topology: The mesh, as this device sees it.
            x: The tokens of this DP rank.
            slots: The expert slot of each choice, counted over all devices, or -1 for none.
            weights: The router's weight for each choice.
            packed: What `packing.pack` would make of those three, if the router's kernel has done that too.
        """

    def combine(
        self,
        topology: Topology,
        outputs: Float[Array, "rows hidden"],
        dispatched: Dispatched,
        partial: Float[Array, "tokens hidden"] | float = 0.0,
    ) -> Float32[Array, "tokens hidden"]:
        """Returns, for each token of this DP rank, the sum of its outputs over all devices.

        Args:
            topology: The mesh, as this device sees it.
            outputs: For each row of `dispatched`, the weighted sum over this device's experts, or zeros if it chose
                none of them.
            dispatched: What `dispatch` returned.
            partial: This device's part of another sum over the tensor axis, which shares the all-reduce.
        """

    def passes(self, topology: Topology, choices: int) -> int:
        """Returns the `passes` of `routed_experts`, for a device that receives this many choices, valid or not."""

    def packs(self, topology: Topology, tokens: int) -> bool:
        """Returns whether `dispatch` gains from `packed`, for a DP rank with this many tokens."""


@dataclasses.dataclass(frozen=True)
class AllGatherDispatcher:
    """Gathers every DP rank's tokens on all of them, with the choices inside the rows: two collectives a layer.

    Every shape is static, and a token travels to a device once however many of its experts live there. The devices of
    one DP rank already hold the same tokens, so they only add up their outputs.

    Attributes:
        ring: Whether the outputs return by a reduce-scatter instead of an all-to-all. Each device then talks only to
            its neighbours, which suits PCIe, but the sum is rounded to the activations' type at every hop.
        rows_in_one_pass: The most choices for which the experts' buffers have room for all. More get smaller buffers.
    """

    collectives: ClassVar[int] = 2
    ring: bool = False
    rows_in_one_pass: int = 52_224  # 1,088 tokens of Flash from each of eight ranks

    def dispatch(
        self,
        topology: Topology,
        x: Float[Array, "tokens hidden"],
        *,
        slots: Int32[Array, "tokens k"],
        weights: Float32[Array, "tokens k"],
        packed: Float[Array, "tokens width"] | None = None,
    ) -> Dispatched:
        chex.assert_shape([slots, weights], (len(x), slots.shape[-1]))
        chex.assert_type(slots, int)
        if topology.dp_size == 1 and packed is None:
            return Dispatched(x, jnp.stack([_renumber(topology, slots, dp_rank=0), weights], axis=1))

        rows = pack(x, slots, weights, packed)
        receivers = jnp.zeros(1, int)
        if topology.dp_size > 1:
            rows = topology.gather_ranks(rows).reshape(-1, rows.shape[1])
            receivers = _own_ranks(topology)
        packing = Packing(_first_slot(topology, receivers), start=x.shape[1], k=slots.shape[1])
        dispatched = Dispatched(rows, unpack(rows, packing, topology.expert_slots), packing=packing)
        if self.ring or topology.dp_size == 1 or len(x) < _SPARSE_SUM_TOKENS:
            return dispatched
        by_peer = _renumber(topology, slots, dp_rank=jnp.arange(topology.dp_size)[:, None, None])
        return dispatched._replace(visited=(by_peer >= 0).any(-1))

    def combine(
        self,
        topology: Topology,
        outputs: Float[Array, "rows hidden"],
        dispatched: Dispatched,
        partial: Float[Array, "tokens hidden"] | float = 0.0,
    ) -> Float32[Array, "tokens hidden"]:
        chex.assert_equal_shape_prefix([outputs, dispatched.x], 1)
        if topology.dp_size > 1:
            by_rank = outputs.reshape(topology.dp_size, -1, outputs.shape[1])
            if self.ring:
                outputs = topology.reduce_scatter(by_rank)
            elif dispatched.visited is not None:
                outputs = _sum_visited(topology.all_to_all(by_rank), dispatched.visited)
            else:
                outputs = topology.all_to_all(by_rank).sum(0, dtype=jnp.float32)
        return topology.all_reduce(outputs.astype(jnp.float32) + partial)

    def passes(self, topology: Topology, choices: int) -> int:
        # One pass holds at least twice a device's even share, so the others run empty unless routing is very skewed.
        return max(min(cdiv(choices, self.rows_in_one_pass), topology.devices // 2, _MAX_PASSES), 1)

    def packs(self, topology: Topology, tokens: int) -> bool:
        return topology.dp_size > 1 or tokens <= MAX_READ_IN_PLACE


@dataclasses.dataclass(frozen=True)
class PulledDispatcher(AllGatherDispatcher):
    """Has each device read the rows that it needs from its peers' memory, over NVLink, with no collective.

    The rows land where an all-gather would put them. `peer_access` says which meshes can run it.
    """

    collectives: ClassVar[int] = 0

    def dispatch(
        self,
        topology: Topology,
        x: Float[Array, "tokens hidden"],
        *,
        slots: Int32[Array, "tokens k"],
        weights: Float32[Array, "tokens k"],
        packed: Float[Array, "tokens width"] | None = None,
    ) -> Dispatched:
        if topology.dp_size == 1:
            return super().dispatch(topology, x, slots=slots, weights=weights)
        from pallas_kernels.pull import hopper

        x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % (2 * ROW_MULTIPLE))))  # FP8 rows end in their scales
        x, weights = _refuse_gradient((x, weights))
        rows, choices = hopper.pull_tokens(
            x,
            slots,
            weights,
            first_slots=_first_slot(topology, _own_ranks(topology)),
            expert_slots=topology.expert_slots,
            peer=topology.collectives.peer_memory,
        )
        return Dispatched(rows, choices, exposed=(x, slots, weights))

    def combine(
        self,
        topology: Topology,
        outputs: Float[Array, "rows hidden"],
        dispatched: Dispatched,
        partial: Float[Array, "tokens hidden"] | float = 0.0,
    ) -> Float32[Array, "tokens hidden"]:
        if topology.dp_size == 1:
            return super().combine(topology, outputs, dispatched, partial)
        from pallas_kernels.pull import hopper

        x, slots, weights = dispatched.exposed
        outputs = _refuse_gradient(outputs)
        own_ranks = _own_ranks(topology)
        peer = topology.collectives.peer_memory
        sums = hopper.pull_outputs(
            outputs,
            slots,
            first_slots=_first_slot(topology, jnp.arange(topology.dp_size)),
            own_ranks=own_ranks,
            expert_slots=topology.expert_slots,
            peer=peer,
            held=(x, weights),
        )
        return topology.all_reduce(hopper.release(sums, own_ranks=own_ranks, peer=peer, held=(outputs,)) + partial)

    def packs(self, topology: Topology, tokens: int) -> bool:
        return False


DISPATCHERS: dict[str, Dispatcher] = {
    "all_gather": AllGatherDispatcher(),
    "ring": AllGatherDispatcher(ring=True),
    "pulled": PulledDispatcher(),
}


def find_dispatcher(exchange: str) -> Dispatcher:
    """Returns the dispatcher of the form that `load(exchange=...)` names."""
    if not isinstance(exchange, str) or exchange not in DISPATCHERS:
        raise ValueError(f"exchange must be one of {', '.join(DISPATCHERS)}, not {exchange!r}")
    return DISPATCHERS[exchange]


def _renumber(topology: Topology, slots: Array, *, dp_rank: Array | int) -> Array:
    """Numbers the slots as this device's peer in `dp_rank` does: from 0 for the peer's own, and -1 for the others."""
    local = slots - _first_slot(topology, dp_rank)
    return jnp.where((local >= 0) & (local < topology.expert_slots), local, -1)


def _first_slot(topology: Topology, dp_rank: Array | int) -> Array:
    """Returns the first expert slot of this device's peer in `dp_rank`, counted over all devices."""
    return jnp.asarray(topology.expert_slots * (dp_rank * topology.tp_size + topology.tp_rank()))


def _own_ranks(topology: Topology) -> Int32[Array, "ranks"]:
    """Returns this device's DP rank once for each peer. A rank that runs alone stands in for another with each."""
    return jnp.broadcast_to(topology.collectives.receiver(), topology.dp_size)


@jax.custom_jvp
def _refuse_gradient[T](values: T) -> T:
    return values


@_refuse_gradient.defjvp
def _refuse(_primals: object, _tangents: object) -> NoReturn:
    raise ValueError("the pulled exchange has no gradient: load the model with exchange='all_gather' to train it")


@jax.custom_jvp
def _sum_visited(
    outputs: Float[Array, "ranks tokens hidden"], visited: Bool[Array, "ranks tokens"]
) -> Float32[Array, "tokens hidden"]:
    """Sums the outputs of the peers that each token visited. XLA would load a masked row, so those all point at one."""
    rows = outputs.reshape(visited.size, -1)
    indices = jnp.where(visited, jnp.arange(visited.size).reshape(visited.shape), 0)
    return jnp.where(visited[..., None], rows.at[indices].get(mode="promise_in_bounds"), 0).sum(0, dtype=jnp.float32)


# The gather's own transpose would add atomically, and every masked row to the same one.
_sum_visited.defjvps(lambda d, _, __, visited: jnp.where(visited[..., None], d, 0).sum(0, dtype=jnp.float32), None)
