"""One suite for every implementation. Without a GPU, Triton is interpreted and the Pallas kernel is only lowered."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.attention import AttentionConfig, Keys, Shape, make_schedule, planner, sparse_attention
from pallas_kernels.backend import H100, RTX_PRO_6000, Backend, Gpu, resolve
from pallas_kernels.pools import LatentPool
from tests.pallas_kernels.attention_inputs import ROWS, assert_close, make_problem

gpu = pytest.mark.gpu
ON_GPU = [pytest.param("pallas", marks=gpu), pytest.param("triton", marks=gpu)]
BACKENDS = ["xla", "triton", pytest.param("pallas", marks=gpu)]
# Padding, a first token, partial tiles, and lists of unequal lengths.
RAGGED = {"window_counts": [128, 0, 1, 70, 128], "counts": [300, 0, 0, 17, 64], "keys": 300}


def triton_cpu():
    return pytest.importorskip("tests.support.triton_cpu")


def make_config(name, splits):
    return AttentionConfig(splits) if name == "pallas" else AttentionConfig(splits, 32, 32, 8, 2)


def run(name, arguments, *, sm_count=None, **options):
    """`sm_count` pretends to a small GPU, on which few tokens make for long shares."""
    if name == "xla":
        return sparse_attention(**arguments, backend="xla")
    device = resolve(name).gpu if jax.default_backend() == "gpu" else dataclasses.replace(H100, sm_count=6)
    backend = Backend(name, dataclasses.replace(device, sm_count=sm_count or device.sm_count))
    with triton_cpu().interpreted():
        return jax.jit(functools.partial(sparse_attention, backend=backend, **options))(**arguments)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize(("splits", "sm_count"), [(1, 2), (64, 4), (64, 12)])
def test_ragged_tokens(name, splits, sm_count):
    arguments, expected = make_problem(**RAGGED, heads=32 if name == "triton" else 64)
    assert_close(run(name, arguments, sm_count=sm_count, config=make_config(name, splits)), expected)


@pytest.mark.parametrize("name", BACKENDS)
def test_window_alone_with_few_heads(name):
    arguments, expected = make_problem([40, 0, 3], None, keys=0, window=40, heads=8, fused=False)
    assert_close(run(name, arguments), expected)


@pytest.mark.parametrize("name", ["xla", "triton"])
def test_narrow_rows(name):
    arguments, expected = make_problem([16, 0, 5], [9, 0, 1], keys=9, window=16, heads=8, width=128)
    assert_close(run(name, arguments), expected)


@pytest.mark.parametrize("name", BACKENDS)
def test_extreme_scales(name):
    for exponents in [(20, 24), (100, 140), (200, 204)]:
        arguments, expected = make_problem([32], [20], keys=32, window=32, heads=16, exponents=exponents, fused=False)
        assert_close(run(name, arguments), expected)


@pytest.mark.parametrize("name", BACKENDS)
def test_maximum_that_leaps_from_tile_to_tile(name):
    arguments, expected = make_problem([128], [200], keys=200, heads=16, fused=False, sharpness=40)
    assert_close(run(name, arguments, config=make_config(name, 1)), expected)


@pytest.mark.parametrize("name", ON_GPU)
@pytest.mark.parametrize(
    ("tokens", "keys", "heads"),
    [(1, 8192, 64), (10, 1024, 128), (140, 8192, 64), (300, 512, 64), (20, 512, 8), (3, 512, 32)],
)
def test_production_shapes(name, tokens, keys, heads):
    counts = np.minimum(np.resize([keys, 64, 0, 513, 1, 64, 200, 64, 64, 0, 7, 64, 64], tokens), keys)
    arguments, expected = make_problem(np.resize([128] * 6 + [0, 65], tokens), counts, keys=keys, heads=heads)
    assert_close(run(name, arguments), expected)


@gpu
def test_rows_that_many_tokens_share_are_expanded_once():
    arguments, expected = make_problem(
        np.resize([128, 0, 65], 1000), np.resize([512, 0, 70, 9], 1000), keys=512, heads=8
    )
    assert planner.rows_are_shared(Shape(1000, 8), 2 * ROWS)
    assert_close(run("pallas", arguments), expected)


@pytest.mark.parametrize("name", ON_GPU)
def test_pool_past_four_gigabytes(name):
    arguments, expected = make_problem(**RAGGED)
    rows = 2**32 // 576 + 2 * ROWS  # so the layer's offset and the row's both overflow 32 bits

    @jax.jit
    def enlarge(keys):
        pool = jax.tree.map(lambda x: jnp.pad(x[:2], ((0, 0), (rows - ROWS, 0), (0, 0))), keys.pool)
        return Keys(pool, keys.layer, jnp.where(keys.indices < 0, -1, keys.indices + rows - ROWS), keys.counts)

    assert_close(run(name, arguments | {"compressed": enlarge(arguments["compressed"])}), expected)


def test_float32_is_exact():
    arguments, expected = make_problem(**RAGGED, heads=4)
    assert_close(run("xla", arguments | {"q": arguments["q"].astype(jnp.float32)}), expected, 2e-6)


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    indices = jnp.asarray(np.where(np.arange(300) < [[290], [0]], rng.integers(9, size=(2, 300)), -1), jnp.int32)
    rotation = jnp.asarray(rng.standard_normal((2, 2, 2)), jnp.float32)

    @jax.jit
    def loss(q, data, sinks):
        keys = Keys(LatentPool(data, rotary=4), 0, indices, jnp.array([290, 0]))
        return jnp.sin(sparse_attention(q, keys, None, sinks + 5, rotation=rotation, backend="xla")).sum()

    point = [jnp.asarray(rng.standard_normal(shape), jnp.float32) for shape in [(2, 3, 8), (1, 9, 8), (1, 3)]]
    for i, gradient in enumerate(jax.grad(loss, (0, 1, 2))(*point)):
        step = 1e-2 * gradient / jnp.linalg.norm(gradient)
        ahead, behind = (loss(*point[:i], point[i] + sign * step, *point[i + 1 :]) for sign in (1, -1))
        assert float(ahead - behind) / 2e-2 == pytest.approx(float(jnp.linalg.norm(gradient)), rel=2e-2)


def shapes(tokens, keys, heads=64, width=512):
    array = jax.ShapeDtypeStruct
    pool = LatentPool(array((21, 2**20, width + 64), jnp.uint8), array((21, 2**20, 8), jnp.uint8), True)
    window, compressed = (
        Keys(pool, array((), jnp.int32), array((tokens, size), jnp.int32), array((tokens,), jnp.int32))
        for size in (128, keys)
    )
    q, sinks = array((tokens, heads, width), jnp.bfloat16), array((21, heads), jnp.float32)
    return q, window, compressed, sinks, array((tokens, 2, 32), jnp.float32)


def attend(q, window, compressed, sinks, rotation, **options):
    return sparse_attention(q, window, compressed, sinks, rotation=rotation, **options)


@pytest.mark.parametrize(("tokens", "keys", "heads"), [(70, 512, 128), (4096, 0, 64)])
def test_pallas_lowers_for_cuda(tokens, keys, heads):
    pytest.importorskip("jax_triton")
    from pallas_kernels.attention import hopper

    q, window, compressed, sinks, rotation = shapes(tokens, keys, heads)
    window = window if keys else jax.eval_shape(Keys.expanded, window)
    sizes = {"heads": heads, "width": 512, "window": 128, "compressed": keys, "backend": Backend("pallas", H100)}
    schedule = make_schedule(jnp.zeros(tokens, jnp.int32), **sizes)
    traced = hopper.attend.trace(q, window, compressed if keys else None, sinks, rotation, schedule, workers=66, eps=1)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    "device",
    [Gpu("A100", 80, 108), Gpu("L40S", 89, 142), H100, Gpu("B200", 100, 148), RTX_PRO_6000],
    ids=lambda device: f"sm{device.compute_capability}",
)
def test_triton_compiles_within_shared_memory(device):
    kernels = triton_cpu().compile_launches(
        functools.partial(attend, backend=Backend("triton", device)), *shapes(2, 512)
    )
    assert [kernel.name for kernel in kernels] == ["sparse_attention", "merge_attention"]


def test_refusals_quote_the_values():
    q, window, compressed, sinks, rotation = shapes(4, 8192)
    pallas = functools.partial(attend, backend=Backend("pallas", H100))
    other_batch = make_schedule(
        jnp.zeros(5, jnp.int32), heads=64, width=512, window=128, compressed=8192, backend=Backend("pallas", H100)
    )
    refusals = {
        r"rows have 128 channels": (pallas, shapes(4, 512, width=128)),
        r"q is float32": (pallas, (q.update(dtype=jnp.float32), window, compressed, sinks, rotation)),
        r"4 tokens cannot have indices \(5, 64\)": (attend, (q, window, shapes(5, 64)[2], sinks, rotation)),
        r"q is 128 wide": (attend, (q.update(shape=(4, 64, 128)), window, compressed, sinks, rotation)),
        r"key_block=32": (functools.partial(pallas, config=AttentionConfig(key_block=32)), shapes(4, 512)),
        r"\(5, 128, 64, 132\), not \(4, ": (functools.partial(pallas, schedule=other_batch), shapes(4, 8192)),
    }
    for message, (fn, arguments) in refusals.items():
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(fn, *arguments)
