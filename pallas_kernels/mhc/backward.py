"""The backward pass of the hyper-connections' kernels.

XLA differentiates the reference's own steps, with three exceptions. The projection stays in bf16, where the reference's
would pass through two float32 copies of the streams. Sinkhorn's iteration has a kernel, in place of 100 launches. The
write-back has a kernel too, which reads the streams and their gradient only once.
"""

# mypy: disable-error-code="no-untyped-def, assignment"

import functools
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array, Float32

from pallas_kernels.backend import Gpu
from pallas_kernels.derivatives import differentiable, vjp
from pallas_kernels.mhc import reference
from pallas_kernels.rotary import norm
from pallas_kernels.triton_launch import launch

_BLOCK_TOKENS = 32
_BLOCK_CHANNELS = 256


def backward(
    cotangent: tuple[Any, ...],
    result: tuple[Any, ...],
    *operands: Any,
    sinkhorn_steps: int,
    eps: float,
    norm_eps: float,
    gpu: Gpu,
) -> tuple[Any, ...]:
    """Is a `Backward` for the operands of `reference.hyper_connect`."""
    streams, branch, mixing, read, fn, base, scale, gain, layer = operands
    written = result[0]
    flat = written.reshape(len(written), -1)
    matrix = fn[layer].astype(flat.dtype)
    sinkhorn = differentiable(
        functools.partial(reference.sinkhorn, steps=sinkhorn_steps, eps=eps),
        lambda d_matrices, _, logits: (_sinkhorn_gradient(d_matrices, logits, steps=sinkhorn_steps, eps=eps, gpu=gpu),),
    )

    def weigh(products: Array, squares: Array, base: Array, scale: Array) -> tuple[Array, Array]:
        projected = products * jax.lax.rsqrt(squares / flat.shape[1] + norm_eps)[:, None]
        return reference.weigh(projected, mixing, base[layer], scale[layer], sinkhorn=sinkhorn, eps=eps)

    products = jnp.dot(flat, matrix.T, preferred_element_type=jnp.float32)
    squares = jnp.square(flat.astype(jnp.float32)).sum(1)
    (own_read, _), weigh_backward = jax.vjp(weigh, products, squares, base, scale)
    used_read = own_read if read is None else read

    d_written, d_x, d_mixing, d_next_read = cotangent
    summed = reference.read_streams(written, used_read)
    d_summed, d_gain = vjp(lambda summed, gain: norm(summed, gain[layer], norm_eps), (summed, gain), d_x)
    d_read = (d_summed[:, None].astype(jnp.float32) * written).sum(-1)
    d_products, d_squares, d_base, d_scale = weigh_backward((d_read if read is None else d_next_read, d_mixing))

    d_products = d_products.astype(flat.dtype)
    d_fn = jnp.zeros_like(fn).at[layer].set(jnp.dot(d_products.T, flat, preferred_element_type=jnp.float32))
    d_flat = d_written.reshape(flat.shape) + jnp.dot(d_products, matrix)
    d_residual = _write_gradient(d_flat, d_summed, d_squares, used_read, streams, branch, mixing, gpu=gpu)
    return *d_residual, None if read is None else d_read, d_fn, d_base, d_scale, d_gain, None


@triton.jit
def mhc_write_gradient(
    d_flat, d_summed, d_squares, read, streams, branch, mixing, d_streams, d_branch, d_mixing,
    N: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Differentiates the write-back of one block of one token's channels. `d_mixing` gets that block's share.

    The written streams' gradient is `d_flat`, plus what comes through their weighted sum and their sum of squares.
    """
    BLOCKS: tl.constexpr = (HIDDEN + BLOCK - 1) // BLOCK
    program = tl.program_id(0).to(tl.int64)
    token = program // BLOCKS
    channel = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = channel < HIDDEN
    in_row = token * HIDDEN + channel
    in_streams = token * N * HIDDEN + channel
    mixing += token * (N + 1) * N

    sources = (tl.load(branch + in_row, inside, 0).to(tl.float32),)
    for i in tl.static_range(N):
        sources += (tl.load(streams + in_streams + i * HIDDEN, inside, 0).to(tl.float32),)
    d_sum = tl.load(d_summed + in_row, inside, 0).to(tl.float32)
    d_written = ()
    for j in tl.static_range(N):
        written = tl.zeros((BLOCK,), tl.float32)
        for i in tl.static_range(N + 1):
            written += tl.load(mixing + i * N + j) * sources[i]
        d = tl.load(d_flat + in_streams + j * HIDDEN, inside, 0).to(tl.float32)
        d_written += (d + tl.load(read + token * N + j) * d_sum + 2 * tl.load(d_squares + token) * written,)

    for i in tl.static_range(N + 1):
        d_source = tl.zeros((BLOCK,), tl.float32)
        for j in tl.static_range(N):
            d_source += tl.load(mixing + i * N + j) * d_written[j]
            tl.store(d_mixing + (program * (N + 1) + i) * N + j, tl.sum(sources[i] * d_written[j], 0))
        tl.store(d_branch + in_row if i == 0 else d_streams + in_streams + (i - 1) * HIDDEN, d_source, inside)


@functools.partial(jax.jit, static_argnames="gpu")
def _write_gradient(*operands: Array, gpu: Gpu) -> tuple[Array, Array, Array]:
    """Returns the gradients of the streams, the branch and the mixing weights, which are the last three operands."""
    streams, branch, _ = operands[-3:]
    tokens, n, hidden = streams.shape
    blocks = triton.cdiv(hidden, _BLOCK_CHANNELS)
    out = (streams, branch, jax.ShapeDtypeStruct((tokens, blocks, n + 1, n), jnp.float32))
    constants: dict[str, Any] = {"N": n, "HIDDEN": hidden, "BLOCK": _BLOCK_CHANNELS}
    # One warp for each program, so that its 20 sums need no barrier.
    d_streams, d_branch, d_mixing = launch(
        mhc_write_gradient, *operands, out=out, grid=(tokens * blocks,), gpu=gpu, num_warps=1, **constants
    )
    return d_streams, d_branch, d_mixing.sum(1)


@triton.jit
def sinkhorn_gradient(
    d_matrices, logits, d_logits,
    TOKENS: tl.constexpr, N: tl.constexpr, STEPS: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Runs the iteration for a block of tokens, and then undoes it step by step with the divisors that it has kept."""
    token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None, None]
    offsets = (token * N + tl.arange(0, N)[None, :, None]) * N + tl.arange(0, N)[None, None, :]
    x = tl.load(logits + offsets, token < TOKENS, 0.0)
    softmax = tl.exp(x - tl.max(x, 2, keep_dims=True))
    softmax /= tl.sum(softmax, 2, keep_dims=True)

    matrix = softmax + EPS
    divisors = ()
    for i in tl.static_range(2 * STEPS - 1):  # columns, and then rows and columns in turn
        divisor = tl.sum(matrix, 1 + i % 2, keep_dims=True) + EPS
        divisors = divisors + (divisor,)  # noqa: RUF005  Triton cannot unpack a tuple
        matrix /= divisor
    d = tl.load(d_matrices + offsets, token < TOKENS, 0.0)
    for i in tl.static_range(2 * STEPS - 2, -1, -1):
        d = (d - tl.sum(d * matrix, 1 + i % 2, keep_dims=True)) / divisors[i]
        matrix *= divisors[i]
    tl.store(d_logits + offsets, softmax * (d - tl.sum(d * softmax, 2, keep_dims=True)), token < TOKENS)


@functools.partial(jax.jit, static_argnames=("steps", "eps", "gpu"))
def _sinkhorn_gradient(
    d_matrices: Float32[Array, "tokens n n"], logits: Float32[Array, "tokens n n"], *, steps: int, eps: float, gpu: Gpu
) -> Float32[Array, "tokens n n"]:
    tokens, n, _ = logits.shape
    constants: dict[str, Any] = {"TOKENS": tokens, "N": n, "STEPS": max(steps, 1), "EPS": eps, "BLOCK": _BLOCK_TOKENS}
    grid = (triton.cdiv(tokens, _BLOCK_TOKENS),)
    return launch(sinkhorn_gradient, d_matrices, logits, out=[logits], grid=grid, gpu=gpu, **constants)[0]
