"""The backward kernels, against the gradients of the references."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import gemm
from pallas_kernels.attention import sparse_attention
from pallas_kernels.backend import RTX_PRO_6000, Backend
from pallas_kernels.derivatives import differentiable, floats, vjp, vjp_of
from pallas_kernels.experts import LowRank, routed_experts
from pallas_kernels.gemm.reference import swiglu
from pallas_kernels.mhc import Residual, hyper_connect
from pallas_kernels.router import route
from tests.pallas_kernels.attention_inputs import make_problem
from tests.pallas_kernels.gemm_support import (
    BF16,
    FORMATS,
    ON_GPU,
    PALLAS,
    abstract_weight,
    error,
    kernels,
    normal,
    random_weight,
    run,
)

BACKENDS = ("triton", PALLAS)
TOLERANCE = 8e-3  # of two results that are each rounded to bf16 a few times


def gradients(op, operands, cotangent, backend):
    with kernels(backend) as resolved:
        return jax.jit(functools.partial(vjp, functools.partial(op, backend=resolved)))(operands, cotangent)


def assert_same_gradients(op, operands, cotangent, backend, *, keep=floats, tolerance=TOLERANCE):
    got, expected = (jax.tree.leaves(keep(gradients(op, operands, cotangent, one))) for one in (backend, "xla"))
    errors = [error(*pair) for pair in zip(got, expected, strict=True)]
    print("errors:", *(f"{one:.4f}" for one in errors))
    assert errors and all(one < tolerance for one in errors), errors


def sometimes(values, default):
    return [value if value in default or ON_GPU else pytest.param(value, marks=pytest.mark.extra) for value in values]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", sometimes(FORMATS, default=("dense", "mxfp4")))
def test_grouped_gemm(format, backend):
    w, exact = random_weight(format, 2, 3, 256, 384)
    sizes = np.array([300, 0, 37])
    x = normal(1, 400, 384)
    dy = normal(2, 400, 256)
    x[337:] = dy[337:] = np.nan
    dx, dw = gradients(lambda x, w, backend: gemm.grouped_matmul(x, w, 1, sizes, backend=backend), (x, w), dy, backend)
    assert error(dx[:300], dy[:300].astype(float) @ exact[1, 0]) < 4e-3
    assert error(dx[300:337], dy[300:337].astype(float) @ exact[1, 2]) < 4e-3 and not dx[337:].any()
    if format == "dense":
        expected = np.zeros(w.shape)
        for group, rows in ((0, np.s_[:300]), (2, np.s_[300:337])):
            expected[1, group] = dy[rows].astype(float).T @ x[rows].astype(float)
        assert error(dw.values, expected) < 4e-3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("format", sometimes(["dense", "fp8"], default=["fp8"]))
def test_batched_gemm_with_swiglu(format, backend):
    w, exact = random_weight(format, 2, 3, 256, 384)
    x = (normal(1, 70, 3, 384, dtype=np.float32) / np.sqrt(384) / exact.std()).astype(jnp.bfloat16)

    def op(x, w, backend):
        return gemm.matmul(x, w, 1, swiglu_limit=10.0, backend=backend)

    keep = floats if format == "dense" else lambda grads: grads[0]
    assert_same_gradients(op, (x, w), normal(2, 70, 3, 128), backend, keep=keep)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", sometimes(["v4", "v41", "window"], default=["v4"]))
def test_attention(kind, backend):
    sizes = {"heads": 64, "width": 512} if ON_GPU else {"heads": 4, "width": 128}
    repeats = 30 if ON_GPU else 1
    keys = 0 if kind == "window" else 192
    counts = ([128, 0, 5, 128] * repeats, [192, 0, 0, 70] * repeats)
    problem, _ = make_problem(*counts, keys=keys, v41=kind == "v41", **sizes)
    key_sets = [problem[name] for name in ("window", "compressed")]
    key_sets = [keys and dataclasses.replace(keys, pool=keys.pool.with_shadow()) for keys in key_sets]

    def op(q, window, compressed, sinks, backend):
        options = {"rotation": problem["rotation"], "normalize_q": kind != "v41"}
        return sparse_attention(q, window, compressed, sinks, backend=backend, **options)

    operands = (problem["q"], *key_sets, problem["sinks"])
    assert_same_gradients(op, operands, normal(0, *problem["q"].shape), backend, tolerance=2 * TOLERANCE)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", sometimes(["adapted", "plain"], default=["adapted"]))
def test_routed_experts_in_several_passes(kind, backend, monkeypatch):
    monkeypatch.setattr("pallas_kernels.experts.adapted._MIN_ROWS", 16)
    w13, _ = random_weight("mxfp4", 1, 3, 256, 128)
    w2, _ = random_weight("mxfp4", 1, 3, 128, 128)
    rng = np.random.default_rng(0)
    experts = np.maximum(rng.random((20, 5)).argsort()[:, :2] - 2, -1)
    choices = np.stack([experts, rng.random((20, 2))], axis=1).astype(np.float32)
    loras = [None, None]
    if kind == "adapted":
        loras = [LowRank(normal(1, 3, 4, 128) / 8, normal(2, 3, n, 4) / 8) for n in (256, 128)]

    def op(x, choices, lora13, lora2, backend):
        options = {"lora13": lora13, "lora2": lora2, "swiglu_limit": 100.0, "fill": 0.1}
        return routed_experts(x, choices, w13, w2, 0, backend=backend, **options)

    operands = ((normal(3, 20, 192) / 4).astype(jnp.bfloat16), choices, *loras)
    assert (experts >= 0).sum() > 16
    assert_same_gradients(op, operands, normal(4, 20, 128), backend, tolerance=2 * TOLERANCE)


@pytest.mark.parametrize("limit", sometimes([1.0, None], default=[1.0]))
def test_the_experts_epilogue_with_a_clamp_and_ragged_blocks(limit):
    finish = pytest.importorskip("pallas_kernels.experts.triton_adapted").finish
    sizes = np.array([45, 0, 25])
    update = (normal(1, 70, 20), gemm.Weight(normal(2, 1, 3, 320, 20) / 8, None, "dense"))
    operands = (normal(0, 70, 320, dtype=np.float32), update, normal(3, 70, 1, dtype=np.float32))

    def op(y, update, gains, backend):
        if backend.name != "xla":
            return finish(y, update, gains, sizes, swiglu_limit=limit, dtype=BF16, backend=backend)
        y += gemm.grouped_matmul(*update, 0, sizes, out_dtype=np.float32, backend=backend)
        return (y if limit is None else swiglu(*jnp.split(y, 2, axis=1), limit) * gains).astype(BF16)

    assert error(run(op, *operands, backend="triton"), run(op, *operands, backend="xla")) < 1e-3
    cotangent = normal(4, 70, 320 if limit is None else 160)
    assert_same_gradients(op, operands, cotangent, "triton", keep=lambda grads: grads if limit else grads[:2])


def test_router():
    """A model that replays its experts does not use this rule."""

    def op(logits, backend):
        tables = {"table": jnp.zeros((0, 8, 2), np.int32), "bias": jnp.linspace(0, 1, 16)[None]}
        return route(logits, np.arange(-1, 7), **tables, layer=0, scale=1.5, backend=backend)[1]

    logits, cotangent = (normal(0, 8, n, dtype=np.float32) for n in (16, 2))
    assert_same_gradients(op, (logits,), cotangent, "triton", tolerance=1e-5)


@pytest.mark.parametrize("kind", sometimes(["v4", "v41", "head"], default=["v41"]))
def test_hyper_connection(kind):
    tokens, hidden = 35, 320 if ON_GPU else 128
    outputs, parts = (4, 1) if kind == "head" else (24, 3)
    floats32 = functools.partial(normal, dtype=np.float32)
    read = floats32(3, tokens, 4) if kind == "v41" else None
    residual = Residual(normal(0, tokens, 4, hidden), normal(1, tokens, hidden), floats32(2, tokens, 5, 4), read)
    weights = (floats32(4, 2, outputs, 4 * hidden) / 16, floats32(5, 2, outputs), np.ones((2, parts), np.float32))

    def op(*operands, backend):
        result = hyper_connect(*operands, 1, backend=backend)
        return result._replace(mixing=None) if kind == "head" else result

    operands = (residual, *weights, floats32(6, 2, hidden))
    shapes = jax.eval_shape(functools.partial(op, backend="xla"), *operands)
    # The mixing weights are few, and would otherwise add little to the gradients.
    cotangent = jax.tree.map(
        lambda x: normal(7, *x.shape, dtype=x.dtype) * (30 if x.shape[1:] == (5, 4) else 1), shapes
    )
    cotangent = jax.tree.map(lambda x, like: x.astype(like.dtype), cotangent, shapes)
    assert_same_gradients(op, operands, cotangent, "triton", tolerance=2 * TOLERANCE)


def test_the_largest_tiles_fit_in_the_least_shared_memory():
    from tests.support.triton_cpu import compile_launches

    backend = Backend("triton", RTX_PRO_6000)
    problem, _ = make_problem([128] * 4, [192] * 4, keys=192, heads=64, width=512)

    def passes(q, x, w):
        def attend(q):
            return sparse_attention(q, problem["window"], problem["compressed"], problem["sinks"], backend=backend)

        return vjp(attend, (q,), q), vjp(functools.partial(gemm.matmul, layer=0, backend=backend), (x, w), x)

    names = ["attention_logit_gradients", "attention_input_gradients", "gemm_input_gradient"]
    operands = (problem["q"], jax.ShapeDtypeStruct((4096, 1024), BF16), abstract_weight("fp8", 1, 1024, 1024))
    assert [kernel.name for kernel in compile_launches(passes, *operands, only=names)] == names


def test_a_rule_does_not_read_an_empty_operand():
    """V4.1 has an empty table for hash routing, and a step that read it would not compile for several GPUs."""

    def double(x, table):
        return 2 * x

    op = differentiable(double, vjp_of(double))
    jaxpr = jax.make_jaxpr(op)(jnp.ones(2), jnp.zeros((0, 3), jnp.int32)).jaxpr
    assert not any(var is jaxpr.invars[1] for eqn in jaxpr.eqns for var in eqn.invars)
    np.testing.assert_array_equal(jax.grad(lambda x: op(x, jnp.zeros(0)).sum())(jnp.ones(2)), 2)


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
def test_a_second_derivative_is_refused(outer):
    sin = differentiable(jnp.sin, vjp_of(jnp.sin))
    first = jax.grad(lambda x: sin(x) ** 2)
    assert first(1.0) == pytest.approx(np.sin(2))
    for function in (first, jax.jit(first)):
        with pytest.raises(ValueError, match="no second derivatives"):
            outer(function)(1.0)
