"""The expert that every token visits. Along a tensor axis, each device computes a share of its hidden channels."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dsv4jax.model.linear import Linear
from dsv4jax.parallel.topology import shared_expert_shares
from pallas_kernels.gemm import fp8
from pallas_kernels.gemm.weights import BLOCK, slice_blocks
from pallas_kernels.pools import Layer


def shares(w13: Linear, w2: Linear) -> int:
    """Returns how many devices of a DP rank divide the expert. With an adapter on it, each computes all of it."""
    is_plain = type(w13) is Linear and type(w2) is Linear
    return shared_expert_shares(w2.stack.shape[-1], w2.setup.topology.tp_size) if is_plain else 1


def apply(
    w13: Linear,
    w2: Linear,
    x: Float[Array, "tokens hidden"],
    layer: Layer,
    *,
    quantized: Float[Array, "tokens words"] | None = None,
    shares: int = 1,
) -> Float[Array, "tokens hidden"]:
    """Returns the expert's output. With several `shares`, it returns this device's part of that sum, in float32."""
    if shares == 1:
        return _swiglu_mlp(w13, w2, x, layer, quantized=quantized)
    # Every device holds the whole expert. Copying a share of it waits for no token, so it runs beside attention.
    setup = w2.setup
    rank = setup.topology.tp_rank()
    blocks = w2.stack.shape[-1] // BLOCK
    count = blocks // shares
    first = rank % shares * count
    gate, up = (slice_blocks(w13.stack, layer, start, count=count, axis="n") for start in (first, blocks + first))
    own_w13 = Linear(setup, jax.tree.map(lambda *halves: jnp.concatenate(halves, axis=1), gate, up))
    own_w2 = Linear(setup, slice_blocks(w2.stack, layer, first, count=count, axis="k"))
    return jnp.where(rank < shares, _swiglu_mlp(own_w13, own_w2, x, 0, quantized=quantized, dtype=jnp.float32), 0)


def _swiglu_mlp(
    w13: Linear, w2: Linear, x: Array, layer: Layer, *, quantized: Array | None, dtype: DTypeLike | None = None
) -> Array:
    setup = w2.setup
    block = w2.fp8_block(len(x))
    if not block or type(w2) is not Linear:  # an adapter needs the unrounded input too
        return w2(w13(x, layer, swiglu_limit=setup.swiglu_limit, quantized=quantized), layer, dtype=dtype)
    gate_and_up = w13(x, layer, quantized=quantized)
    hidden = fp8.quantize(gate_and_up, block=block, swiglu_limit=setup.swiglu_limit, backend=setup.backend)
    return fp8.multiply(hidden, w2.stack, layer, out_dtype=dtype, backend=setup.backend)
