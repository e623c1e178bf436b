"""Attention over rows gathered from the window pool and the compressed pool, with a sink."""

from jaxtyping import Array, Float, Float32

from pallas_kernels.attention import reference
from pallas_kernels.attention.keys import Keys
from pallas_kernels.backend import Backend
from pallas_kernels.rotary import Rotation

__all__ = ["Keys", "sparse_attention"]


def sparse_attention(
    q: Float[Array, "tokens heads width"],
    window: Keys,
    compressed: Keys | None,
    sinks: Float32[Array, "layers heads"],
    *,
    rotation: Rotation | None = None,
    eps: float = 1e-6,
    backend: str | Backend = "auto",
    config: None = None,
) -> Float[Array, "tokens heads width"]:
    """One softmax over both sets of keys and `sinks[window.layer]`. Each key is also its value."""
    key_sets = (window,) if compressed is None else (window, compressed)
    return reference.attend(q, key_sets, sinks, rotation, eps=eps)
