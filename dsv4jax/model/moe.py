"""The mixture of experts: the router, the routed experts and the shared expert."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Float32, Int, Int32

from dsv4jax.model import shared_expert
from dsv4jax.model.context import ModelContext, Weights
from dsv4jax.model.linear import ExpertMatrices, Fixed, Linear
from dsv4jax.parallel import relocate
from dsv4jax.parallel.dispatch import Dispatched
from dsv4jax.parallel.mesh import EXPERT, put
from dsv4jax.parallel.placement import Placement
from pallas_kernels.experts import routed_experts
from pallas_kernels.gemm import fp8
from pallas_kernels.pools import Layer
from pallas_kernels.router import Cargo, route, route_and_pack
from pallas_kernels.router.reference import scores, to_slots, weigh


class MoE(nnx.Module):
    """The MoE of every layer. Each device holds some of the routed experts, and all of the other weights."""

    def __init__(self, setup: ModelContext, weights: Weights, placement: Placement | None = None):
        self.setup = setup
        self.gate = Linear(setup, weights["ffn.gate"])
        self.tid2eid = Fixed(weights["ffn.tid2eid"])
        self.bias = nnx.Param(weights["ffn.bias"])
        self.shared_w13 = Linear(setup, weights["ffn.shared_w13"])
        self.shared_w2 = Linear(setup, weights["ffn.shared_w2"])
        self.w13 = ExpertMatrices(setup, weights["ffn.w13"])
        self.w2 = ExpertMatrices(setup, weights["ffn.w2"])
        if placement is None:
            config = setup.config
            placement = Placement.in_order(config.num_hidden_layers, config.n_routed_experts, setup.topology.devices)
        # The placement is data, so that experts can move without a program being compiled again.
        self.logical_to_physical = Fixed(self._replicated(placement.routes()))

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        token_ids: Int32[Array, "tokens"],
        layer: Layer,
        *,
        given: Int32[Array, "tokens k"] | None = None,
        quantized: Float[Array, "tokens words"] | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], Int32[Array, "tokens k"]]:
        """Returns the output, and the experts that each token chose.

        Args:
            x: The normalised input.
            token_ids: The ids that hash layers route by. -1 marks padding, which chooses no expert.
            layer: The index into the stacked weights.
            given: Replaces the router's choices, for each token that has no -1 among them.
            quantized: As in `Linear`.
        """
        chex.assert_shape(x, (len(token_ids), self.setup.config.hidden_size))
        setup = self.setup
        block = self.w13.fp8_block(len(x)) and self.w2.fp8_block(len(x))
        rows = x
        if block:  # before the exchange, which then carries half the bytes
            with jax.named_scope("routed_experts"):
                rows = fp8.quantize(x, block=block, backend=setup.backend) if quantized is None else quantized
        with jax.named_scope("router"):
            experts, weights, packed = self._route(x, token_ids, layer=layer, given=given, rows=rows)
        with jax.named_scope("routed_experts"):
            slots = self.to_physical(experts, layer)
            dispatched = setup.dispatcher.dispatch(setup.topology, rows, slots=slots, weights=weights, packed=packed)
            outputs = self._routed_experts(dispatched, layer, fp8_block=block)
        shares = shared_expert.shares(self.shared_w13, self.shared_w2)
        with jax.named_scope("shared_expert"):
            shared = shared_expert.apply(self.shared_w13, self.shared_w2, x, layer, quantized=quantized, shares=shares)
        with jax.named_scope("routed_experts"):
            if shares > 1:
                total = setup.dispatcher.combine(setup.topology, outputs, dispatched, shared)
            else:
                total = setup.dispatcher.combine(setup.topology, outputs, dispatched) + shared
        return total.astype(x.dtype), experts

    def router_scores(self, x: Float[Array, "tokens hidden"], layer: Layer) -> Float32[Array, "tokens experts"]:
        """Returns each expert's score, without the bias."""
        return scores(self.gate(x, layer, dtype=jnp.float32))

    def to_physical(self, experts: Int32[Array, "*layers tokens k"], layer: Layer) -> Int32[Array, "*layers tokens k"]:
        """Returns each choice's expert slot, counted over all devices. Tokens take an expert's replicas in turn."""
        return to_slots(experts, self.logical_to_physical[...], layer, first_turn=jax.lax.axis_index(EXPERT))

    @property
    def placement(self) -> Placement:
        """Which device holds which experts at present."""
        topology = self.setup.topology
        return Placement.from_routes(np.asarray(self.logical_to_physical[...]), topology.devices, topology.expert_slots)

    def move_experts(self, layer: int, experts: Int[np.ndarray, "devices expert_slots"], beside: Any = None) -> Any:
        """Moves one layer's experts to the given slots. The arrays that held the experts become invalid.

        Any arrays in `beside` have the experts' slots too. They move in the same way, and are returned.
        """
        table = np.array(self.logical_to_physical[...])
        source_slots = table[layer, experts.ravel(), 0]

        def move(leaf: Array) -> Array:
            return relocate.rearrange(leaf, layer, source_slots, self.setup.mesh) if leaf.ndim else leaf

        for matrices in (self.w13, self.w2):  # with any adapters, whose alpha is a scalar
            nnx.update(matrices, jax.tree.map(move, nnx.state(matrices)))
        table[layer] = Placement(experts[None]).routes()[0]
        self.logical_to_physical.set_value(self._replicated(table))
        return jax.tree.map(move, beside)

    def compile_move_experts(self, beside: Any = None) -> None:
        """Compiles what `move_experts` runs, so that the first move does not hold up requests."""
        for leaf in jax.tree.leaves((self.w13, self.w2, beside)):
            if leaf.ndim:
                source_slots = np.zeros(leaf.shape[1], np.int32)
                relocate.rearrange.lower(leaf, 0, source_slots, self.setup.mesh).compile()

    def _route(
        self, x: Array, token_ids: Array, *, layer: Layer, given: Array | None, rows: Array
    ) -> tuple[Int32[Array, "tokens k"], Float32[Array, "tokens k"], Array | None]:
        """Returns each token's experts and their weights, and `rows` packed with those if the kernel can do that too.

        Given experts are weighted by the router's own scores.
        """
        setup = self.setup
        scale = setup.config.routed_scaling_factor
        eps = setup.config.architecture.router_eps
        logits = self.gate(x, layer, dtype=jnp.float32)
        operands = (logits, token_ids, self.tid2eid[...], self.bias[...], layer)
        if given is None and setup.dispatcher.packs(setup.topology, len(x)) and setup.backend.name != "xla":
            cargo = Cargo(rows, self.logical_to_physical[...], first_turn=jax.lax.axis_index(EXPERT))
            return route_and_pack(*operands, cargo, scale=scale, eps=eps, backend=setup.backend)
        experts, weights = route(*operands, scale=scale, eps=eps, backend=setup.backend)
        chex.assert_shape([experts, weights], (len(x), setup.config.num_experts_per_tok))
        if given is None:
            return experts, weights, None
        chex.assert_equal_shape([given, experts])
        experts = jnp.where((experts >= 0) & (given >= 0).all(-1, keepdims=True), given, experts)
        return experts, weigh(logits, experts, scale, eps=eps), None

    def _routed_experts(
        self, dispatched: Dispatched, layer: Layer, *, fp8_block: int | None
    ) -> Float[Array, "rows hidden"]:
        """Runs this device's experts on the rows that have arrived."""
        setup = self.setup
        return routed_experts(
            dispatched.x,
            dispatched.choices,
            w13=self.w13.stack,
            w2=self.w2.stack,
            layer=layer,
            lora13=self.w13.low_rank(layer),
            lora2=self.w2.low_rank(layer),
            swiglu_limit=setup.swiglu_limit,
            fp8_block=fp8_block,
            fill=1 / setup.topology.devices,
            passes=setup.dispatcher.passes(setup.topology, dispatched.slots.size),
            write_zeros=dispatched.visited is None,
            packing=dispatched.packing,
            backend=setup.backend,
        )

    def _replicated(self, array: np.ndarray) -> Array:
        return put(array, jax.NamedSharding(self.setup.mesh, jax.P()))
