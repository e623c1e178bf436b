"""Hyper-connections (mHC): each sub-layer reads a mix of the residual streams, and its output is mixed back in."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32

from dsv4jax.model.context import ModelContext, Weights
from pallas_kernels.mhc import Residual, hyper_connect, read_streams, settled, write_back
from pallas_kernels.pools import Layer
from pallas_kernels.rotary import norm, rms


def initial_residual(x: Float[Array, "tokens hidden"], streams: int, *, delays_read: bool = False) -> Residual:
    """Returns a residual in which every stream becomes `x` once the branch is written back.

    With `delays_read`, as in `Architecture`, the first sub-layer reads the first stream alone.
    """
    tokens, hidden = x.shape
    return Residual(
        streams=jnp.zeros((tokens, streams, hidden), x.dtype),
        branch=x,
        mixing=jnp.ones((tokens, streams + 1, streams)),
        read=jnp.eye(1, streams).repeat(tokens, axis=0) if delays_read else None,
    )


class HyperConnection(nnx.Module):
    """The hyper-connection in front of a sub-layer or of the head, with the RMSNorm that follows it."""

    def __init__(self, setup: ModelContext, weights: Weights, path: str):
        self.setup = setup
        self.fn = nnx.Param(weights[f"{path}.fn"])
        self.base = nnx.Param(weights[f"{path}.base"])
        self.scale = nnx.Param(weights[f"{path}.scale"])
        self.norm = nnx.Param(weights[f"{path}.norm"])

    def __call__(self, residual: Residual, layer: Layer, *, quantize: bool = False) -> Residual:
        """Writes the last sub-layer's output back to the streams, and reads the next one's input from them.

        That input is the result's `branch`. The caller replaces it with the sub-layer's output. With `quantize`,
        a step whose GEMMs take FP8 also gets that input as `quantized`.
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
            quantize=quantize and self.setup.is_fp8_step(len(residual.streams)),
            backend=self.setup.backend,
        )

    def collapse(self, final: Residual) -> Float32[Array, "tokens hidden"]:
        """Returns the head's mix of the streams before its norm, given what this module has returned."""
        config = self.setup.config
        streams = final.streams
        normalised = rms(streams.reshape(len(streams), -1), config.rms_norm_eps)
        logits = jnp.dot(normalised, self.fn[0].T, precision="highest") * self.scale[0]
        read_weights = jax.nn.sigmoid(logits + self.base[0]) + config.hc_eps
        return (read_weights[..., None] * streams).sum(1)


class FinalRead(nnx.Module):
    """What stands in front of the head where the read is delayed. The last sub-layer has chosen its mix of streams."""

    def __init__(self, setup: ModelContext, weights: Weights):
        self.setup = setup
        self.norm = nnx.Param(weights["hc_head.norm"])

    def __call__(self, residual: Residual, layer: Layer) -> Residual:
        """Does what `HyperConnection` does."""
        final = settled(write_back(residual), residual.read)
        return final._replace(branch=norm(self.collapse(final), self.norm[layer], self.setup.config.rms_norm_eps))

    def collapse(self, final: Residual) -> Float[Array, "tokens hidden"]:
        """Returns the head's mix of the streams before its norm, given what this module has returned."""
        assert final.read is not None
        return read_streams(final.streams, final.read)


def head_connection(setup: ModelContext, weights: Weights) -> HyperConnection | FinalRead:
    """Returns the module that turns the last layer's streams into the head's input."""
    if setup.config.architecture.delays_read:
        return FinalRead(setup, weights)
    return HyperConnection(setup, weights, "hc_head")
