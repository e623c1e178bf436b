"""The routed experts of one device: row layout, both matrix products, and the weighted sum."""

import functools
from collections.abc import Callable

from jaxtyping import Array, Float, Float32, Int

from pallas_kernels import gemm
from pallas_kernels.backend import Backend, resolve
from pallas_kernels.experts import reference

__all__ = ["routed_experts"]


def routed_experts(
    x: Float[Array, "T D"],
    choices: Float32[Array, "T fields k"],
    w13: gemm.Weight,
    w2: gemm.Weight,
    layer: int | Int[Array, ""],
    *,
    swiglu_limit: float,
    fill: float = 1.0,
    backend: str | Backend = "auto",
) -> Float[Array, "T D"]:
    """For each token, the sum over its choices of `weight * w2[expert] @ swiglu(w13[expert] @ x)`.

    w13 is [L, G, 2F, D] and w2 is [L, G, D, F]. `choices[:, 0]` holds ids below G, or -1 for a choice to skip, and
    `choices[:, 1]` their weights. Further fields are ignored, so what an all-to-all delivers needs no unpacking.
    A token with no valid choice gets zeros, whatever its x holds. `fill` is the share of choices expected to be valid;
    it only steers the tiling.
    """
    if x.ndim != 2 or choices.ndim != 3 or len(choices) != len(x) or choices.shape[1] < 2 or choices.dtype != "float32":
        raise ValueError(f"expected x[T, D] and float32[T, 2, k], not {x.shape}, {choices.dtype}{list(choices.shape)}")
    if len(w2.shape) != 4 or w13.shape != (*w2.shape[:2], 2 * w2.shape[3], x.shape[1]) or w2.shape[2] != x.shape[1]:
        raise ValueError(f"expected w13[L, G, 2F, D] and w2[L, G, D, F], D = {x.shape[1]}, not {w13.shape}, {w2.shape}")
    backend = resolve(backend)
    dispatch: Callable[..., tuple[Array, Array, Array]] = reference.dispatch
    combine: Callable[..., Array] = reference.combine
    if backend.pick("expert rows", triton=None) == "triton":
        from pallas_kernels.experts import triton

        dispatch, combine = (functools.partial(f, gpu=backend.gpu) for f in (triton.dispatch, triton.combine))
    rows, row_of_choice, sizes = dispatch(x, choices, w13.shape[1])
    hidden = gemm.grouped_matmul(rows, w13, layer, sizes, swiglu_limit=swiglu_limit, fill=fill, backend=backend)
    results = gemm.grouped_matmul(hidden, w2, layer, sizes, fill=fill, backend=backend)
    return combine(results, row_of_choice, choices)
