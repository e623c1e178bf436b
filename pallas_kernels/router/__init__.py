"""The MoE router, which picks each token's experts and their weights from the gate's logits.

An expert's score is the square root of the softplus of its logit. The first layers use hash routing: they look their
experts up by token id. The others take the top k of the scores plus a load-balancing bias. In both, the weights are the
chosen experts' scores, without the bias, normalised.
"""

import functools

from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.backend import Backend, resolve
from pallas_kernels.derivatives import differentiable
from pallas_kernels.experts.packing import pack
from pallas_kernels.pools import Layer
from pallas_kernels.router import reference
from pallas_kernels.router.reference import Cargo

__all__ = ["route"]


def route(
    logits: Float32[Array, "tokens experts"],
    token_ids: Int32[Array, "tokens"],
    table: Int32[Array, "hash_layers vocabulary k"],
    bias: Float32[Array, "layers-hash_layers experts"],
    layer: Layer,
    *,
    scale: float,
    eps: float = 0.0,
    backend: str | Backend = "auto",
) -> tuple[Int32[Array, "tokens k"], Float32[Array, "tokens k"]]:
    """Routes each token to k experts.

    Args:
        logits: The gate's output.
        token_ids: Each token's id, or -1 for padding.
        table: The experts of each token id, in each layer that uses hash routing.
        bias: The load-balancing bias of each later layer.
        layer: The layer, counted over both kinds.
        scale: What a token's weights sum to.
        eps: Added to the sum by which they are normalised.
        backend: The kernels to use.

    Returns:
        Each token's experts, and their weights. Padding has experts of -1 and weights of 0.
    """
    backend = resolve(backend)
    operands = (logits, token_ids, table, bias, layer)
    if backend.pick("router", triton=None) == "xla":
        return reference.route(*operands, scale=scale, eps=eps)
    from pallas_kernels.router import triton

    kernel = functools.partial(triton.route, scale=scale, eps=eps, gpu=backend.require_gpu())
    return differentiable(kernel, functools.partial(reference.backward, scale=scale, eps=eps))(*operands)


def route_and_pack(
    logits: Float32[Array, "tokens experts"],
    token_ids: Int32[Array, "tokens"],
    table: Int32[Array, "hash_layers vocabulary k"],
    bias: Float32[Array, "layers-hash_layers experts"],
    layer: Layer,
    cargo: Cargo,
    *,
    scale: float,
    eps: float = 0.0,
    backend: str | Backend = "auto",
) -> tuple[Int32[Array, "tokens k"], Float32[Array, "tokens k"], Float[Array, "tokens packed"]]:
    """Returns what `route` does, and from the same launch the rows of `experts.packing`, which have no gradient."""
    backend = resolve(backend)
    operands = (logits, token_ids, table, bias, layer)
    if backend.pick("router", triton=None) == "xla":
        experts, weights = reference.route(*operands, scale=scale, eps=eps)
        slots = reference.to_slots(experts, cargo.slots, layer, first_turn=cargo.first_turn)
        packed = pack(cargo.x, slots, weights)
    else:
        from pallas_kernels.router import triton

        kernel = functools.partial(triton.route, scale=scale, eps=eps, gpu=backend.require_gpu())
        backward = functools.partial(reference.backward, scale=scale, eps=eps)
        experts, weights, packed = differentiable(kernel, backward)(*operands, cargo)
    return experts, weights, lax.stop_gradient(packed)
