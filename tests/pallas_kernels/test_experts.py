import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.experts import packing, passes, reference, routed_experts
from tests.pallas_kernels.gemm_support import BACKENDS, error, normal, random_weight, run, swiglu

gpu = pytest.mark.gpu


def routing(tokens, groups, k, fill):
    """Each token picks k different experts, of which about `fill` are on this device."""
    rng = np.random.default_rng(0)
    experts = np.argsort(rng.random((tokens, round(groups / fill))))[:, :k].astype(np.int32)
    return np.where(experts < groups, experts, -1), rng.random((tokens, k), np.float32)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("format", "tokens", "groups", "width", "fill"),
    [
        ("mxfp4", 12, 4, 128, 0.25),
        pytest.param("nvfp4", 80, 32, 512, 0.125, marks=gpu),
        pytest.param("fp8", 1024, 8, 384, 1.0, marks=gpu),
        pytest.param("mxfp4", 5000, 8, 512, 0.125, marks=gpu),
    ],
)
def test_routed_experts(backend, format, tokens, groups, width, fill):
    w13, exact13 = random_weight(format, 2, groups, 512, width)
    w2, exact2 = random_weight(format, 2, groups, width, 256, seed=1)
    x, (experts, weights) = normal(2, tokens, width), routing(tokens, groups, 6, fill)
    experts[1] = -1
    expected = np.zeros(x.shape)
    for group in range(groups):
        token, choice = np.nonzero(experts == group)
        hidden = swiglu(x[token].astype(np.float64) @ exact13[1, group].T, 10.0)
        expected[token] += weights[token, choice, None] * (hidden @ exact2[1, group].T)
    idle = (experts < 0).all(1)
    x[idle], weights[experts < 0] = np.nan, np.nan

    choices = np.stack([experts, weights, np.ones_like(weights)], 1, dtype=np.float32)
    got = run(routed_experts, x, choices, w13, w2, 1, swiglu_limit=10.0, fill=fill, backend=backend)
    assert error(got, expected) < 6.7e-3
    assert not got[idle].any()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("tokens", "fill"), [(7, 0.7), pytest.param(5000, 0.125, marks=gpu), pytest.param(5000, 1.0, marks=gpu)]
)
def test_smaller_buffers_drop_no_token(backend, tokens, fill):
    """The rows also have columns of NaN past their width, as if a collective had carried something there."""
    w13, exact13 = random_weight("dense", 1, 4, 256, 128)
    w2, exact2 = random_weight("dense", 1, 4, 128, 128, seed=1)
    x = normal(2, tokens, 128)
    experts, weights = routing(tokens, 4, 3, fill)
    experts[1] = -1
    expected = np.zeros(x.shape)
    for group in range(4):
        token, choice = np.nonzero(experts == group)
        hidden = swiglu(x[token].astype(np.float64) @ exact13[0, group].T, 10.0)
        expected[token] += weights[token, choice, None] * (hidden @ exact2[0, group].T)
    assert fill < 0.5 or (experts >= 0).sum() > experts.size / 3 + 3, "the first pass must not take every token"

    wide = np.pad(x, ((0, 0), (0, 64)), constant_values=np.nan)
    choices = np.stack([experts, weights], 1, dtype=np.float32)
    got = run(routed_experts, wide, choices, w13, w2, 0, swiglu_limit=10.0, fill=fill, passes=3, backend=backend)
    assert error(got, expected) < 6.7e-3
    assert not got[1].any()
    options = {"swiglu_limit": 10.0, "fill": fill, "passes": 3, "write_zeros": False}
    sparse = run(routed_experts, wide, choices, w13, w2, 0, **options, backend=backend)
    has_row = (experts >= 0).any(1)
    np.testing.assert_array_equal(sparse[has_row], got[has_row])


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_valid_choice_gives_zeros(backend):
    (w13, _), (w2, _) = random_weight("mxfp4", 1, 2, 256, 128), random_weight("mxfp4", 1, 2, 128, 128)
    x, choices = np.full((1, 128), np.nan, jnp.bfloat16), np.float32([[[-1] * 6, [1] * 6]])
    assert not run(routed_experts, x, choices, w13, w2, 0, swiglu_limit=10.0, backend=backend).any()


@pytest.mark.parametrize(
    ("tokens", "number"), [(9, None), (35, 1), pytest.param(1100, 0, marks=gpu), pytest.param(4200, 1, marks=gpu)]
)
def test_the_kernel_lays_rows_out_as_the_reference(tokens, number):
    """`number` is that of a pass of two. The last chunk is partial."""
    triton = pytest.importorskip("pallas_kernels.experts.triton")
    x, (experts, weights) = normal(0, tokens, 24), routing(tokens, 5, 3, 0.7)
    experts[-3] = 2  # one expert chosen three times
    experts[-5] = -1
    choices = np.stack([experts, weights], 1, dtype=np.float32)

    def layout(x, choices, backend):
        dispatch = functools.partial(triton.dispatch, gpu=backend.gpu) if backend.gpu else reference.dispatch
        part = None if number is None else passes.plan(choices, 5, 2)[number]
        rows, row_of_choice, sizes = dispatch(x, choices, 5, part=part)
        rows = jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), rows, 0)
        if part:
            is_taken = part.pass_of_chunk[jnp.arange(tokens) // part.chunk] == number
            row_of_choice = jnp.where(is_taken[:, None], row_of_choice, -1)
        return jnp.concatenate([a.ravel().astype(jnp.float32) for a in (rows, row_of_choice, sizes)])

    expected = run(layout, x, choices, backend="xla")
    assert expected[-5:].all()
    np.testing.assert_array_equal(run(layout, x, choices, backend="triton"), expected)


@pytest.mark.parametrize(
    ("senders", "tokens", "width"),
    [(3, 9, 24), pytest.param(8, 256, 4096, marks=gpu), pytest.param(1, 1, 512, marks=gpu)],
)
def test_packed_rows_are_dispatched_as_their_unpacked_choices_are(senders, tokens, width):
    triton_packed = pytest.importorskip("pallas_kernels.experts.triton_packed")
    rng = np.random.default_rng(0)
    first_slots = 300 + 2 * np.arange(senders, dtype=np.int32)  # too large for one bfloat16
    slots = rng.integers(296, 312, (tokens, 6), dtype=np.int32)
    slots[0, :3] = 301, -1, 301
    weights = np.exp(rng.uniform(-30, 3, (tokens, 6))).astype(np.float32)

    def layout(x, slots, weights, first_slots, backend):
        packed = packing.pack(x, slots, weights)
        how = packing.Packing(first_slots, start=width, k=6)
        choices = packing.unpack(packed, how, 5)
        results = (*reference.dispatch(x, choices, 5), choices)
        if backend.gpu:
            results = triton_packed.dispatch(packed, how, 5, width=width, gpu=backend.gpu)
        rows, *others = results
        rows = jnp.where(jnp.arange(len(rows))[:, None] < others[1].sum(), rows, 0)
        return jnp.concatenate([a.ravel().astype(jnp.float32) for a in (rows, *others)])

    args = (normal(0, tokens, width), slots, weights, first_slots)
    got = run(layout, *args, backend="triton")
    np.testing.assert_array_equal(got, run(layout, *args, backend="xla"))
    experts = slots - first_slots.repeat(tokens // senders)[:, None]
    choices = np.stack([np.where((experts >= 0) & (experts < 5), experts, -1), weights], 1)
    np.testing.assert_array_equal(got[-choices.size :], choices.ravel())


def test_rows_that_the_router_has_packed_get_the_gradient_of_packing():
    x, (slots, weights) = normal(0, 5, 8, dtype=np.float32), routing(5, 4, 3, 1.0)
    how = packing.Packing(np.zeros(1, np.int32), start=8, k=3)
    ready = packing.pack(x, slots, weights)

    def loss(x, weights):
        rows = packing.pack(x, slots, weights, ready)
        return (rows[:, :8] ** 2).sum() + (packing.unpack(rows, how, 4)[:, 1] ** 3).sum()

    d_x, d_weights = jax.jit(jax.grad(loss, (0, 1)))(x, weights)
    np.testing.assert_allclose(d_x, 2 * x, rtol=1e-6)
    np.testing.assert_allclose(d_weights, 3 * weights**2, rtol=1e-6)


def test_no_routing_overflows_a_pass():
    rng = np.random.default_rng(0)
    plan = jax.jit(functools.partial(passes.plan, groups=4, passes=4))
    for valid in (0, 0.1, 0.26, 0.5, 0.99, 1, np.arange(203)[:, None] < 101, np.arange(203)[:, None] > 101):
        experts = np.where(rng.random((203, 3)) < valid, rng.integers(4, size=(203, 3)), -1)
        parts = plan(np.stack([experts, experts], 1, dtype=np.float32))
        assert all(part.sizes.sum() <= part.capacity < 0.29 * experts.size for part in parts)
        np.testing.assert_array_equal(
            sum(part.sizes for part in parts), np.bincount(experts[experts >= 0], minlength=4)
        )


@pytest.mark.parametrize("backend", BACKENDS)
def test_swiglu_without_a_limit(backend):
    (w13, exact13), (w2, exact2) = random_weight("dense", 1, 1, 256, 128), random_weight("dense", 1, 1, 128, 128)
    x, choices = 8 * normal(0, 4, 128), np.float32([[[0], [1]]] * 4)
    got = run(routed_experts, x, choices, w13, w2, 0, swiglu_limit=math.inf, backend=backend)
    assert error(got, swiglu(x.astype(np.float64) @ exact13[0, 0].T, np.inf) @ exact2[0, 0].T) < 6.7e-3
    with pytest.raises(ValueError, match=r"swiglu_limit must be a number, not None.*math\.inf"):
        routed_experts(x, choices, w13, w2, 0, swiglu_limit=None)


def test_mismatched_inputs_are_refused_with_their_shapes():
    w, _ = random_weight("dense", 1, 2, 16, 8)
    with pytest.raises(ValueError, match=r"D = 8, not \(1, 2, 16, 8\), \(1, 2, 16, 8\)"):
        routed_experts(np.zeros((3, 8)), np.zeros((3, 2, 2), np.float32), w, w, 0, swiglu_limit=10.0)
    with pytest.raises(ValueError, match=r"not \(3, 8\), bfloat16\[3, 2, 2\]"):  # it would round ids past 256
        routed_experts(np.zeros((3, 8)), np.zeros((3, 2, 2), jnp.bfloat16), w, w, 0, swiglu_limit=10.0)
