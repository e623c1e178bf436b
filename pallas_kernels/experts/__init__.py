"""One device's routed experts: the local part of an MoE layer.

It takes four launches. Dispatch copies each token once for every local expert that it chose, sorted by expert. Two
grouped GEMMs apply the experts, the first with SwiGLU fused in. Combine takes each token's weighted sum of its rows.
Sending tokens between devices is the caller's job.
"""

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
    """Computes, for each token, the sum over its choices of `weight * w2[expert] @ swiglu(w13[expert] @ x)`.

    Args:
        x: The tokens.
        choices: `choices[:, 0]` holds each token's experts, as ids below G or -1 for a choice to skip, and
            `choices[:, 1]` their weights. Further fields are ignored, so an all-to-all's buffer needs no unpacking.
        w13: The gate and up projections, [L, G, 2F, D].
        w2: The down projections, [L, G, D, F].
        layer: The layer of both weights.
        swiglu_limit: Where SwiGLU clamps its inputs. `math.inf` clamps nothing.
        fill: The share of the choices that are expected to be valid. It only steers the tiling.
        backend: The kernels to use.

    Returns:
        The weighted sums. A token with no valid choice gets zeros, whatever its `x` holds.
    """
    if x.ndim != 2 or choices.ndim != 3 or len(choices) != len(x) or choices.shape[1] < 2 or choices.dtype != "float32":
        raise ValueError(f"expected x[T, D] and float32[T, 2, k], not {x.shape}, {choices.dtype}{list(choices.shape)}")
    if len(w2.shape) != 4 or w13.shape != (*w2.shape[:2], 2 * w2.shape[3], x.shape[1]) or w2.shape[2] != x.shape[1]:
        raise ValueError(f"expected w13[L, G, 2F, D] and w2[L, G, D, F], D = {x.shape[1]}, not {w13.shape}, {w2.shape}")
    if swiglu_limit is None:  # to a GEMM, that would mean no SwiGLU at all
        raise ValueError(
            "swiglu_limit must be a number, not None: the experts always apply SwiGLU; math.inf is no clamp"
        )
    backend = resolve(backend)
    dispatch: Callable[..., tuple[Array, Array, Array]] = reference.dispatch
    combine: Callable[..., Array] = reference.combine
    if backend.pick("expert rows", triton=None) == "triton":
        from pallas_kernels.experts import triton

        dispatch = functools.partial(triton.dispatch, gpu=backend.require_gpu())
        combine = functools.partial(triton.combine, gpu=backend.require_gpu())
    rows, row_of_choice, sizes = dispatch(x, choices, w13.shape[1])
    hidden = gemm.grouped_matmul(
        rows, w13, layer, group_sizes=sizes, swiglu_limit=swiglu_limit, fill=fill, backend=backend
    )
    results = gemm.grouped_matmul(hidden, w2, layer, group_sizes=sizes, fill=fill, backend=backend)
    return combine(results, row_of_choice, choices)
