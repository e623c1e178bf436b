"""GEMMs whose activations are rounded to FP8, as DeepSeek's program rounds them (W8A8 and W4A8).

`quantize` rounds the activations, and `multiply` takes its result. On XLA they are `quantizers.round_fp8` and the bf16
GEMM, which define the result. On a GPU the first makes rows of E4M3 codes, and the second runs those through the FP8
tensor cores, with the same packed weights that the bf16 kernels read.

`layout` defines those rows, `quantize_triton` makes them, `hopper` and `triton` are the GEMMs, and `planner` tiles.
"""

import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import gemm, quantizers
from pallas_kernels.backend import Backend
from pallas_kernels.derivatives import differentiable
from pallas_kernels.gemm import reference
from pallas_kernels.gemm.fp8 import planner
from pallas_kernels.gemm.fp8.layout import MXFP4_LOWEST_SCALE, MXFP4_SPAN, Tiling, row_words
from pallas_kernels.gemm.problem import Problem
from pallas_kernels.gemm.tiles import BOTH_HALVES, CODE_WORDS
from pallas_kernels.gemm.weights import Weight

__all__ = ["MIN_TOKENS", "MXFP4_SPAN", "folds_exactly", "matmul", "multiply", "quantize", "rounds", "width"]

MIN_TOKENS = 512  # a smaller step is bound by reading its weights, and quantising would only add launches
_FORMATS = ("fp8", "fp8_32", "mxfp4")  # the product of NVFP4's code and scale has too many bits for E4M3
_MXFP4_MAGNITUDE_BITS = (0x01C7, 0x2C38)  # of a thread's two rows in a half of a word: see `tiles.MOVES`


def rounds(w: Weight, tokens: int, backend: Backend) -> bool:
    """Returns whether a step of this many tokens should round the inputs of `w`.

    XLA rounds wherever the weights are quantised. The kernels round only where that makes them quicker.
    """
    return w.format != "dense" if backend.name == "xla" else w.format in _FORMATS and tokens >= MIN_TOKENS


@jax.jit
def folds_exactly(w: Weight) -> Bool[Array, " layers"]:
    """Returns for each layer of an MXFP4 stack whether the kernels can fold its scales into E4M3 codes.

    That needs the scales of every 128 rows to span at most `MXFP4_SPAN` binades, apart from those of zeros.
    """

    def check_layer(words: Array) -> Array:
        codes, scales = jnp.split(words, [CODE_WORDS["mxfp4"]], axis=-1)
        codes = codes.reshape(*scales.shape, 4, 2, 2)  # lane, group, step
        too_small = jnp.zeros((), bool)
        for row, bits in enumerate(_MXFP4_MAGNITUDE_BITS):
            for group in range(2):
                is_used = (codes[..., group, :] & bits * BOTH_HALVES).any((-1, -2))
                too_small |= (is_used & (scales >> 8 * (2 * row + group) & 0xFF < MXFP4_LOWEST_SCALE)).any()
        return ~too_small

    return lax.map(check_layer, w.values)


def quantize(
    x: Float[Array, "*rows K"],
    *,
    block: int,
    swiglu_limit: float | None = None,
    group_sizes: Int[Array, " G"] | None = None,
    backend: Backend,
) -> Float[Array, "*rows width"]:
    """Rounds activations to FP8, and returns them in the form that `multiply` takes on this backend.

    Args:
        x: The activations, which on a GPU must be bfloat16.
        block: The values that share a scale. The kernels give a row the scale of its largest block: see `layout`.
        swiglu_limit: If given, the halves of a row are a gate and an up projection, and their SwiGLU is rounded.
        group_sizes: If given, rows past their sum may hold anything, and so may their results.
        backend: The kernels to use.
    """
    if backend.name == "xla":
        return quantizers.round_fp8(_activate(x, swiglu_limit), block)
    if x.dtype != jnp.bfloat16:
        raise ValueError(f"the {backend.name} backend quantises bfloat16 activations, not {x.dtype}")
    from pallas_kernels.gemm.fp8.quantize_triton import launch_quantize

    kernel = functools.partial(launch_quantize, swiglu_limit=swiglu_limit, gpu=backend.require_gpu())
    return differentiable(kernel, refuse_gradient)(x, group_sizes)


def refuse_gradient(*_: object) -> NoReturn:
    """Is the `Backward` of the FP8 kernels, whose rows hold codes."""
    raise ValueError('the kernels of activations="fp8" have no gradients: load the model with activations="bf16"')


def width(k: int, backend: Backend) -> int:
    """Returns the length of a row that `quantize` makes of `k` values."""
    return k if backend.name == "xla" else row_words(k)


def multiply(
    rows: Float[Array, "T *G width"],
    w: Weight,
    layer: int | Int[Array, ""],
    *,
    group_sizes: Int[Array, " G"] | None = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend,
    tiling: Tiling | None = None,
) -> Float[Array, "T *G N"]:
    """Does for quantised rows what `gemm.matmul` does, or with `group_sizes` what `gemm.grouped_matmul` does.

    On a GPU, MXFP4 weights must pass `folds_exactly`, which is not checked here. `tiling` overrides the planner.
    """
    if backend.name == "xla" and group_sizes is None:
        return gemm.matmul(rows, w, layer, out_dtype=out_dtype, backend=backend)
    if backend.name == "xla" and group_sizes is not None:
        return gemm.grouped_matmul(rows, w, layer, group_sizes, out_dtype=out_dtype, backend=backend)
    n, k = w.shape[-2:]
    if w.format not in _FORMATS:
        raise ValueError(f"the FP8 tensor cores take weights in {', '.join(_FORMATS)}, not in {w.format}")
    if rows.shape[-1] != row_words(k):
        raise ValueError(f"a quantised row of {k} values has {row_words(k)} words, not {rows.shape[-1]}")
    problem = Problem(w.format, len(rows), w.shape[1] if len(w.shape) == 4 else 1, n, k, ragged=group_sizes is not None)
    if backend.name == "pallas":
        from pallas_kernels.gemm.fp8.hopper import launch_gemm
    else:
        from pallas_kernels.gemm.fp8.triton import launch_gemm
    kernel = functools.partial(
        launch_gemm,
        problem=problem,
        tiling=tiling or planner.plan(problem, backend),
        gpu=backend.require_gpu(),
        out_dtype=jnp.dtype(out_dtype or rows.dtype),
    )
    out = differentiable(kernel, refuse_gradient)(rows, w, jnp.asarray(layer, jnp.int32), group_sizes)
    return out.reshape(*rows.shape[:-1], n)


def matmul(
    x: Float[Array, "T *G K"],
    w: Weight,
    layer: int | Int[Array, ""],
    *,
    block: int,
    quantized: Float[Array, "T *G width"] | None = None,
    swiglu_limit: float | None = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend,
) -> Float[Array, "T *G N"]:
    """Does what `gemm.matmul` does, with `x` rounded to FP8 in blocks of `block`, or `quantized` already."""
    rows = quantize(x, block=block, backend=backend) if quantized is None else quantized
    return _activate(multiply(rows, w, layer, out_dtype=out_dtype, backend=backend), swiglu_limit)


def _activate(y: Array, swiglu_limit: float | None) -> Array:
    if swiglu_limit is None:
        return y
    gate, up = jnp.split(y.astype(jnp.float32), 2, axis=-1)
    return reference.swiglu(gate, up, swiglu_limit).astype(y.dtype)
