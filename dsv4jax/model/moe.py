"""The router, the routed experts and the shared expert."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int32

from dsv4jax.model.parts import Fixed, Linear, Setup, Weights
from pallas_kernels.experts import routed_experts
from pallas_kernels.pools import Layer
from pallas_kernels.router import route
from pallas_kernels.router.reference import weigh


class MoE(nnx.Module):
    def __init__(self, setup: Setup, weights: Weights):
        self.setup = setup
        self.gate = Linear(setup, weights["ffn.gate"])
        self.tid2eid = Fixed(weights["ffn.tid2eid"])
        self.bias = nnx.Param(weights["ffn.bias"])
        self.shared_w13 = Linear(setup, weights["ffn.shared_w13"])
        self.shared_w2 = Linear(setup, weights["ffn.shared_w2"])
        self.w13 = Linear(setup, weights["ffn.w13"])
        self.w2 = Linear(setup, weights["ffn.w2"])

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
            fill=1 / setup.exchange.devices,
            backend=setup.backend,
        )
        with jax.named_scope("routed_experts"):
            routed = setup.exchange(x, experts, weights, run_local)
        with jax.named_scope("shared_expert"):
            shared = self.shared_w2(self.shared_w13(x, layer, swiglu_limit=setup.swiglu_limit), layer)
        return (routed + shared).astype(x.dtype), experts
