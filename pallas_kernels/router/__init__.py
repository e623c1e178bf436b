"""The router: which experts a token visits, and with what weights."""

from jaxtyping import Array, Float32, Int32

from pallas_kernels.backend import Backend, resolve
from pallas_kernels.pools import Layer
from pallas_kernels.router import reference


def route(
    logits: Float32[Array, "tokens experts"],
    token_ids: Int32[Array, "tokens"],
    table: Int32[Array, "hash_layers vocabulary k"],
    bias: Float32[Array, "layers-hash_layers experts"],
    layer: Layer,
    *,
    scale: float,
    backend: str | Backend = "auto",
) -> tuple[Int32[Array, "tokens k"], Float32[Array, "tokens k"]]:
    """The first layers look their experts up by token id; the others take the best scores plus `bias`.

    A token id of -1 is padding: its experts are -1 and its weights 0. The weights of any other sum to `scale`.
    """
    backend = resolve(backend)
    if backend.pick("router", triton=None) == "xla":
        return reference.route(logits, token_ids, table, bias, layer, scale)
    from pallas_kernels.router import triton

    return triton.route(logits, token_ids, table, bias, layer, scale, backend.gpu)
