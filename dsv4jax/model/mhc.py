"""Hyper-connections: each sub-layer reads a mix of the residual streams, and its result is mixed back in."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32

from dsv4jax.model.parts import ModelContext, Weights
from pallas_kernels.mhc import Residual, hyper_connect
from pallas_kernels.pools import Layer
from pallas_kernels.rotary import rms


def spread(x: Float[Array, "tokens hidden"], streams: int) -> Residual:
    """Starts every stream as `x`."""
    tokens, hidden = x.shape
    return Residual(jnp.zeros((tokens, streams, hidden), x.dtype), x, jnp.ones((tokens, streams + 1, streams)))


class HyperConnection(nnx.Module):
    """Includes the norm in front of the sub-layer."""

    def __init__(self, setup: ModelContext, weights: Weights, path: str):
        self.setup = setup
        self.fn = nnx.Param(weights[f"{path}.fn"])
        self.base = nnx.Param(weights[f"{path}.base"])
        self.scale = nnx.Param(weights[f"{path}.scale"])
        self.norm = nnx.Param(weights[f"{path}.norm"])

    def __call__(self, residual: Residual, layer: Layer) -> Residual:
        """The result's `branch` is the sub-layer's input; replace it with the sub-layer's output."""
        config = self.setup.config
        return hyper_connect(
            residual,
            self.fn[...],
            self.base[...],
            self.scale[...],
            self.norm[...],
            layer,
            sinkhorn_steps=config.hc_sinkhorn_iters,
            eps=config.hc_eps,
            norm_eps=config.rms_norm_eps,
            backend=self.setup.backend,
        )

    def collapse(self, streams: Float[Array, "tokens n hidden"]) -> Float32[Array, "tokens hidden"]:
        """The final mix of the streams before its norm, which the fused op does not return."""
        config, flat = self.setup.config, streams.reshape(len(streams), -1)
        logits = jnp.dot(rms(flat, config.rms_norm_eps), self.fn[0].T, precision="highest") * self.scale[0]
        return ((jax.nn.sigmoid(logits + self.base[0]) + config.hc_eps)[..., None] * streams).sum(1)
