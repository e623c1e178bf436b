"""The router, the routed experts and the shared expert."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, Int32

from dsv4jax.model.parts import Fixed, Linear, ModelContext, Weights
from dsv4jax.parallel import relocate
from dsv4jax.parallel.mesh import EXPERT, put
from dsv4jax.parallel.placement import MAX_REPLICAS, Placement
from pallas_kernels.experts import routed_experts
from pallas_kernels.pools import Layer
from pallas_kernels.router import route
from pallas_kernels.router.reference import weigh


class MoE(nnx.Module):
    def __init__(self, setup: ModelContext, weights: Weights, placement: Placement | None = None):
        self.setup = setup
        self.gate = Linear(setup, weights["ffn.gate"])
        self.tid2eid = Fixed(weights["ffn.tid2eid"])
        self.bias = nnx.Param(weights["ffn.bias"])
        self.shared_w13 = Linear(setup, weights["ffn.shared_w13"])
        self.shared_w2 = Linear(setup, weights["ffn.shared_w2"])
        self.w13 = Linear(setup, weights["ffn.w13"])
        self.w2 = Linear(setup, weights["ffn.w2"])
        c, devices = setup.config, setup.topology.devices
        placement = placement or Placement.in_order(c.num_hidden_layers, c.n_routed_experts, devices)
        self.routes = Fixed(self._everywhere(placement.routes()))

    @property
    def placement(self) -> Placement:
        topology = self.setup.topology
        return Placement.from_routes(np.asarray(self.routes[...]), topology.devices, topology.expert_slots)

    def place(self, layer: int, experts: Int[np.ndarray, "devices places"]) -> None:
        """Rearranges one layer's experts in place, so the arrays that held them become invalid."""
        routes = np.array(self.routes[...])
        how = layer, routes[layer, experts.ravel(), 0], self.setup.mesh
        for linear in (self.w13, self.w2):
            linear.weight.set_value(jax.tree.map(lambda leaf: relocate.rearrange(leaf, *how), linear.stack))
        routes[layer] = Placement(experts[None]).routes()[0]
        self.routes.set_value(self._everywhere(routes))

    def compile_place(self) -> None:
        for leaf in jax.tree.leaves((self.w13.stack, self.w2.stack)):
            relocate.rearrange.lower(leaf, 0, np.zeros(leaf.shape[1], np.int32), self.setup.mesh).compile()

    def to_physical(self, experts: Int32[Array, "*layers tokens k"], layer: Layer) -> Int32[Array, "*layers tokens k"]:
        """Where each choice is computed. Tokens take an expert's copies in turn."""
        turn = (jnp.arange(experts.shape[-2])[:, None] + jax.lax.axis_index(EXPERT)) % MAX_REPLICAS
        return jnp.where(experts >= 0, self.routes[...][layer, experts, turn], -1)

    def _everywhere(self, array: np.ndarray) -> Array:
        return put(array, jax.NamedSharding(self.setup.mesh, jax.P()))

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        token_ids: Int32[Array, "tokens"],
        layer: Layer,
        given: Int32[Array, "tokens k"] | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], Int32[Array, "tokens k"]]:
        """Returns the output, and the experts that each token chose: those `given`, unless one of them is -1."""
        setup = self.setup
        with jax.named_scope("router"):
            logits = self.gate(x, layer, dtype=jnp.float32)
            experts, weights = route(
                logits,
                token_ids,
                self.tid2eid[...],
                self.bias[...],
                layer,
                scale=setup.config.routed_scaling_factor,
                backend=setup.backend,
            )
            if given is not None:
                experts = jnp.where((experts >= 0) & (given >= 0).all(-1, keepdims=True), given, experts)
                weights = weigh(logits, experts, setup.config.routed_scaling_factor)
        run_local = functools.partial(
            routed_experts,
            w13=self.w13.stack,
            w2=self.w2.stack,
            layer=layer,
            swiglu_limit=setup.swiglu_limit,
            fill=1 / setup.topology.devices,
            backend=setup.backend,
        )
        with jax.named_scope("routed_experts"):
            routed = setup.topology(x, self.to_physical(experts, layer), weights, run_local)
        with jax.named_scope("shared_expert"):
            shared = self.shared_w2(self.shared_w13(x, layer, swiglu_limit=setup.swiglu_limit), layer)
        return (routed + shared).astype(x.dtype), experts
