"""One device's routed experts: the local part of an MoE layer.

It takes four launches. Dispatch copies each token once for every local expert that it chose, sorted by expert. Two
grouped GEMMs apply the experts, the first with SwiGLU fused in. Combine takes each token's weighted sum of its rows.
Sending tokens between devices is the caller's job.
"""

import dataclasses
import functools
from collections.abc import Callable

from jaxtyping import Array, Float, Float32, Int

from pallas_kernels import gemm
from pallas_kernels.backend import Backend, resolve
from pallas_kernels.derivatives import Backward, differentiable
from pallas_kernels.experts import reference
from pallas_kernels.experts.adapted import Experts, LowRank, Weights
from pallas_kernels.experts.packing import MAX_READ_IN_PLACE, Packing
from pallas_kernels.experts.passes import Pass, plan
from pallas_kernels.gemm import fp8
from pallas_kernels.ordering import after

__all__ = ["LowRank", "routed_experts"]


def routed_experts(
    x: Float[Array, "T D+extra"],
    choices: Float32[Array, "T fields k"],
    w13: gemm.Weight,
    w2: gemm.Weight,
    layer: int | Int[Array, ""],
    *,
    swiglu_limit: float,
    lora13: LowRank | None = None,
    lora2: LowRank | None = None,
    fp8_block: int | None = None,
    fill: float = 1.0,
    passes: int = 1,
    write_zeros: bool = True,
    packing: Packing | None = None,
    backend: str | Backend = "auto",
) -> Float[Array, "T D"]:
    """Computes, for each token, the sum over its choices of `weight * w2[expert] @ swiglu(w13[expert] @ x)`.

    Args:
        x: The tokens. Columns past D are ignored, so rows that a collective has delivered need no unpacking.
        choices: `choices[:, 0]` holds each token's experts, as ids below G or -1 for a choice to skip, and
            `choices[:, 1]` their weights. Further fields are ignored.
        w13: The gate and up projections, [L, G, 2F, D].
        w2: The down projections, [L, G, D, F].
        layer: The layer of both weights.
        swiglu_limit: Where SwiGLU clamps its inputs. `math.inf` clamps nothing.
        lora13: Adapters for this layer of `w13`.
        lora2: Adapters for this layer of `w2`.
        fp8_block: If given, `x` is what `gemm.fp8.quantize` has made with this block, and the input of `w2` is rounded
            in the same way.
        fill: The share of the choices that are expected to be valid. It only steers the tiling.
        passes: Divides the row buffers, which otherwise have room for every choice. Each pass takes the next tokens
            whose valid choices fit. So none is dropped, and if the first pass takes all, the others end at once.
        write_zeros: If False, the result of a token with no valid choice may hold anything.
        packing: If given, `x` has packed rows, and `choices` is what `packing.unpack` makes of them. The kernels of a
            short batch then read the rows instead, which spares the launch that unpacks them.
        backend: The kernels to use.

    Returns:
        The weighted sums. A token with no valid choice gets zeros, whatever its `x` holds.
    """
    if x.ndim != 2 or choices.ndim != 3 or len(choices) != len(x) or choices.shape[1] < 2 or choices.dtype != "float32":
        raise ValueError(f"expected x[T, D] and float32[T, 2, k], not {x.shape}, {choices.dtype}{list(choices.shape)}")
    backend = resolve(backend)
    width = w13.shape[-1] if fp8_block is None else fp8.width(w13.shape[-1], backend)
    if len(w2.shape) != 4 or w13.shape != (*w2.shape[:2], 2 * w2.shape[3], w2.shape[2]) or width > x.shape[1]:
        raise ValueError(f"expected w13[L, G, 2F, D] and w2[L, G, D, F], D = {x.shape[1]}, not {w13.shape}, {w2.shape}")
    if swiglu_limit is None:  # to a GEMM, that would mean no SwiGLU at all
        raise ValueError(
            "swiglu_limit must be a number, not None: the experts always apply SwiGLU; math.inf is no clamp"
        )
    if passes < 1:
        raise ValueError(f"passes must be at least 1, not {passes}")
    weights = Weights(w13, w2, lora13, lora2)
    weights.check()
    experts = Experts(swiglu_limit, fill, backend)
    forward: Callable[..., Array] = experts.forward
    if lora13 is None and lora2 is None:
        forward = functools.partial(
            _unadapted,
            swiglu_limit=swiglu_limit,
            fp8_block=fp8_block,
            fill=fill,
            passes=passes,
            write_zeros=write_zeros,
            backend=backend,
        )
    elif fp8_block is not None:
        raise ValueError("experts with adapters take bf16 activations, so they cannot have an fp8_block")
    if backend.name != "xla":
        backward: Backward = experts.backward
        if fp8_block is not None:
            backward = fp8.refuse_gradient
        forward = differentiable(forward, backward)
    return forward(x, choices, weights, layer, packing)


def _unadapted(
    x: Array,
    choices: Array,
    weights: Weights,
    layer: int | Array,
    packing: Packing | None,
    *,
    swiglu_limit: float,
    fp8_block: int | None,
    fill: float,
    passes: int,
    write_zeros: bool,
    backend: Backend,
) -> Array:
    """Computes `routed_experts` with SwiGLU fused into the first GEMM."""
    w13, w2, _, _ = weights
    width = w13.shape[-1] if fp8_block is None else fp8.width(w13.shape[-1], backend)
    dispatch: Callable[..., tuple[Array, Array, Array]] = reference.dispatch
    combine: Callable[..., Array] = reference.combine
    groups = w2.shape[1]
    tokens, _, k = choices.shape

    def apply_experts(rows: Array, sizes: Array) -> Array:
        if fp8_block is None:
            matmul = functools.partial(
                gemm.grouped_matmul, group_sizes=sizes, fill=min(fill * (tokens * k / len(rows)), 1.0), backend=backend
            )
            hidden = matmul(rows, w13, layer, swiglu_limit=swiglu_limit)
        else:
            matmul = functools.partial(fp8.multiply, group_sizes=sizes, backend=backend)
            hidden = fp8.quantize(
                matmul(rows, w13, layer), block=fp8_block, swiglu_limit=swiglu_limit, group_sizes=sizes, backend=backend
            )
        return matmul(hidden, w2, layer)

    if backend.pick("expert rows", triton=None) == "triton":
        from pallas_kernels.experts import triton, triton_packed

        gpu = backend.require_gpu()
        dispatch = functools.partial(triton.dispatch, gpu=gpu)
        combine = functools.partial(triton.combine, write_zeros=write_zeros, gpu=gpu)
        if packing is not None and passes == 1 and tokens <= MAX_READ_IN_PLACE:
            rows, row_of_choice, sizes, choices = triton_packed.dispatch(x, packing, groups, width=width, gpu=gpu)
            return combine(apply_experts(rows, sizes), row_of_choice, choices)

    def run_pass(capacity: int, part: Pass | None = None, earlier: Array | None = None) -> Array:
        rows, row_of_choice, sizes = dispatch(x, choices, groups, shape=(capacity, width), part=part)
        return combine(apply_experts(rows, sizes), row_of_choice, choices, earlier, part=part)

    if passes == 1:
        return run_pass(tokens * k)
    first, *others = plan(choices, groups, passes)
    outputs = run_pass(first.capacity, first)
    for part in others:
        # Without this, XLA could start the next pass early, and would need buffers for both.
        part = dataclasses.replace(part, offsets=after(outputs, part.offsets))
        outputs = run_pass(part.capacity, part, outputs)
    return outputs
