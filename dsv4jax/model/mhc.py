"""Hyper-connections (mHC): each sub-layer reads a mix of the residual streams, and its output is mixed back in."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32

from dsv4jax.model.context import ModelContext, Weights
from pallas_kernels.mhc import Residual, hyper_connect
from pallas_kernels.pools import Layer
from pallas_kernels.rotary import rms


def initial_residual(x: Float[Array, "tokens hidden"], streams: int) -> Residual:
    """Returns a residual in which every stream becomes `x` once the branch is written back."""
    tokens, hidden = x.shape
    return Residual(
        streams=jnp.zeros((tokens, streams, hidden), x.dtype),
        branch=x,
        mixing=jnp.ones((tokens, streams + 1, streams)),
    )


class HyperConnection(nnx.Module):
    """The hyper-connection in front of a sub-layer or of the head, with the RMSNorm that follows it."""

    def __init__(self, setup: ModelContext, weights: Weights, path: str):
        self.setup = setup
        self.fn = nnx.Param(weights[f"{path}.fn"])
        self.base = nnx.Param(weights[f"{path}.base"])
        self.scale = nnx.Param(weights[f"{path}.scale"])
        self.norm = nnx.Param(weights[f"{path}.norm"])

    def __call__(self, residual: Residual, layer: Layer) -> Residual:
        """Writes the last sub-layer's output back to the streams, and reads the next one's input from them.

        That input is the result's `branch`. The caller replaces it with the sub-layer's output.
        """
        config = self.setup.config
        return hyper_connect(
            residual,
            fn=self.fn[...],
            base=self.base[...],
            scale=self.scale[...],
            gain=self.norm[...],
            layer=layer,
            sinkhorn_steps=config.hc_sinkhorn_iters,
            eps=config.hc_eps,
            norm_eps=config.rms_norm_eps,
            backend=self.setup.backend,
        )

    def collapse(self, streams: Float[Array, "tokens n hidden"]) -> Float32[Array, "tokens hidden"]:
        """Returns the head's mix of the streams before its norm, which the fused op does not return."""
        config = self.setup.config
        normalised = rms(streams.reshape(len(streams), -1), config.rms_norm_eps)
        logits = jnp.dot(normalised, self.fn[0].T, precision="highest") * self.scale[0]
        read_weights = jax.nn.sigmoid(logits + self.base[0]) + config.hc_eps
        return (read_weights[..., None] * streams).sum(1)
