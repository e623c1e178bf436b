"""One suite for every implementation. Without a GPU, Triton is interpreted and the Pallas kernel is only lowered."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from pallas_kernels.attention import AttentionConfig, Keys, Shape, make_schedule, planner, sparse_attention
from pallas_kernels.backend import H100, RTX_PRO_6000, Backend, Gpu, resolve
from pallas_kernels.pools import LatentPool
from tests.pallas_kernels.attention_inputs import ROWS, assert_close, make_problem
from tests.pallas_kernels.mosaic import lower_kernels

gpu = pytest.mark.gpu
extra = pytest.mark.extra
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
        return sparse_attention(**arguments, backend="xla", normalize_q=options.get("normalize_q", True))
    device = resolve(name).gpu if jax.default_backend() == "gpu" else dataclasses.replace(H100, sm_count=6)
    backend = Backend(name, dataclasses.replace(device, sm_count=sm_count or device.sm_count))
    with triton_cpu().interpreted():
        return jax.jit(functools.partial(sparse_attention, backend=backend, **options))(**arguments)


def test_ragged_tokens_in_the_reference():
    arguments, expected = make_problem(**RAGGED)
    assert_close(run("xla", arguments), expected)


@pytest.mark.parametrize("name", BACKENDS[1:])
@pytest.mark.parametrize(("splits", "sm_count"), [(1, 2), (64, 4), (64, 12), pytest.param(64, 9, marks=gpu)])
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
    [
        (1, 8192, 64),
        (10, 1024, 128),
        (140, 8192, 64),
        (300, 512, 64),
        (20, 512, 8),
        (3, 512, 32),
        (1, 512, 64),
        (32, 512, 64),
        (7, 1024, 20),
        (2, 8192, 8),
        (400, 128, 16),
        (3, 512, 96),
    ],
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
@pytest.mark.parametrize("v41", [False, True], ids=["v4", "v41"])
def test_pool_past_four_gigabytes(name, v41):
    arguments, expected = make_problem(**RAGGED, v41=v41)
    rows = 2**32 // (256 if v41 else 576) + 2 * ROWS  # so the layer's offset and the row's both overflow 32 bits

    @jax.jit
    def enlarge(keys):
        pool = jax.tree.map(lambda x: jnp.pad(x[:2], ((0, 0), (rows - ROWS, 0), (0, 0))), keys.pool)
        return Keys(pool, keys.layer, jnp.where(keys.indices < 0, -1, keys.indices + rows - ROWS), keys.counts)

    assert_close(run(name, arguments | {"compressed": enlarge(arguments["compressed"])}, normalize_q=not v41), expected)


@pytest.mark.parametrize("v41", [False, True], ids=["v4", "v41"])
def test_float32_is_exact(v41):
    arguments, expected = make_problem(**RAGGED, heads=4, v41=v41)
    arguments["q"] = np.asarray(arguments["q"], np.float32)
    assert_close(run("xla", arguments, normalize_q=not v41), expected, 2e-6)


@pytest.mark.parametrize("name", BACKENDS[1:])
@pytest.mark.parametrize(
    ("splits", "sm_count"), [pytest.param(1, 2, marks=extra), (64, 12), pytest.param(64, 9, marks=gpu)]
)
def test_v41_ragged_tokens(name, splits, sm_count):
    """Spans begin and end inside both the window and the entries. With 12 SMs, the Pallas kernel has clusters."""
    arguments, expected = make_problem(**RAGGED, heads=32 if name == "triton" else 64, v41=True)
    got = run(name, arguments, sm_count=sm_count, config=make_config(name, splits), normalize_q=False)
    assert_close(got, expected)


@pytest.mark.parametrize(("width", "keys"), [(128, 9), pytest.param(256, 9, marks=extra)])
def test_v41_narrow_rows(width, keys):
    arguments, expected = make_problem([16, 0, 5], [9, 0, 1], keys=keys, window=16, heads=8, width=width, v41=True)
    assert_close(run("triton", arguments, normalize_q=False), expected)


@pytest.mark.parametrize("name", BACKENDS[1:])
def test_v41_window_alone(name):
    arguments, expected = make_problem([40, 0, 3], None, keys=0, window=40, heads=8, v41=True)
    assert_close(run(name, arguments, normalize_q=False), expected)


@pytest.mark.parametrize("name", ON_GPU)
@pytest.mark.parametrize(("tokens", "heads"), [(1, 64), (10, 64), (140, 64), (300, 64), (20, 8), (1000, 8)])
def test_v41_production_shapes(name, tokens, heads):
    """At 1,000 tokens, the Pallas backend expands the pools first."""
    counts = np.resize([512, 64, 0, 511, 1, 64, 200, 64, 64, 0, 7, 64, 64], tokens)
    arguments, expected = make_problem(np.resize([128] * 6 + [0, 65], tokens), counts, keys=512, heads=heads, v41=True)
    assert_close(run(name, arguments, normalize_q=False), expected)


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    indices = np.where(np.arange(300) < [[290], [0]], rng.integers(9, size=(2, 300)), -1).astype(np.int32)
    rotation = rng.standard_normal((2, 2, 2), np.float32)
    point = [rng.standard_normal(shape, np.float32) for shape in [(2, 3, 8), (1, 9, 8), (1, 3)]]

    @jax.jit
    def loss(varies, *arguments):
        q, data, sinks = (jnp.where(varies[i], arguments[i], point[i]) for i in range(3))
        keys = Keys(LatentPool(data, rotary=4), 0, jnp.asarray(indices), jnp.array([290, 0]))
        return jnp.sin(sparse_attention(q, keys, None, sinks + 5, rotation=rotation, backend="xla")).sum()

    # One argument varies at a time, so that a large gradient cannot hide a wrong small one.
    for varies in np.eye(3, dtype=bool):
        check_grads(functools.partial(loss, varies), point, order=1, modes=["rev"], eps=1e-2, atol=0, rtol=2e-2)


def shapes(tokens, keys, heads=64, width=512, formats=("fp8_bf16", "fp8_bf16")):
    array = jax.ShapeDtypeStruct
    zeros = functools.partial(LatentPool.zeros, 21, 2**20, width, jnp.bfloat16, quantized=True, packed=True)
    pools = [jax.eval_shape(functools.partial(zeros, format=format)) for format in formats]
    window, compressed = (
        Keys(pool, array((), jnp.int32), array((tokens, size), jnp.int32), array((tokens,), jnp.int32))
        for pool, size in zip(pools, (128, keys), strict=True)
    )
    q, sinks = array((tokens, heads, width), jnp.bfloat16), array((21, heads), jnp.float32)
    return q, window, compressed, sinks, array((tokens, 2, 32), jnp.float32)


def attend(q, window, compressed, sinks, rotation, **options):
    return sparse_attention(q, window, compressed, sinks, rotation=rotation, **options)


@pytest.mark.parametrize(("tokens", "keys", "heads"), [(70, 512, 128), (4096, 0, 64)])
def test_pallas_lowers_to_the_designed_kernel(tokens, keys, heads):
    from pallas_kernels.attention import hopper

    q, window, compressed, sinks, rotation = shapes(tokens, keys, heads)
    window = window if keys else jax.eval_shape(Keys.expanded, window)
    sizes = {"heads": heads, "width": 512, "window": 128, "compressed": keys, "backend": Backend("pallas", H100)}
    schedule = jax.eval_shape(functools.partial(make_schedule, **sizes), window.counts)
    assert (schedule is not None) == bool(keys)
    launch = functools.partial(hopper.attend, workers=66, eps=1)
    (kernel,) = lower_kernels(launch, q, window, compressed if keys else None, sinks, rotation, schedule)
    assert (kernel.name, kernel.blocks, kernel.threads) == ("sparse_attention", 66 * heads // 64, 4 * 128)
    assert kernel.shared_memory <= H100.shared_memory
    # The logits take 512 channels, 16 at a time. A half of the output is two panels, each taking 64 keys 16 at a time.
    assert kernel.wgmmas == {64: 512 // 16, 128: 2 * 64 // 16}
    assert ("mul.rn.bf16x2" in kernel.text) == bool(keys)  # only packed rows are converted


@pytest.mark.parametrize(("heads", "blocks"), [(8, 10), pytest.param(64, 40, marks=extra)])
def test_one_token_takes_one_launch_of_clusters(heads, blocks):
    call = functools.partial(attend, backend=Backend("pallas", H100))
    (kernel,) = lower_kernels(call, *shapes(1, 512, heads))
    assert (kernel.blocks, kernel.cluster) == (blocks, 10)
    assert "merge_attention" not in str(jax.make_jaxpr(call)(*shapes(1, 512, heads)))


@pytest.mark.parametrize(
    "device",
    [Gpu("A100", 80, 108), Gpu("L40S", 89, 142), H100, RTX_PRO_6000],
    ids=lambda device: f"sm{device.compute_capability}",
)
def test_triton_compiles_within_shared_memory(device):
    names = ["sparse_attention"] + ["merge_attention"] * (device.compute_capability == 80)  # which needs nothing newer
    call = functools.partial(attend, backend=Backend("triton", device))
    assert [kernel.name for kernel in triton_cpu().compile_launches(call, *shapes(2, 512), only=names)] == names


@pytest.mark.parametrize(
    "device",
    [
        RTX_PRO_6000,
        *(pytest.param(device, marks=extra) for device in (Gpu("A100", 80, 108), Gpu("L40S", 89, 142), H100)),
    ],
    ids=lambda device: f"sm{device.compute_capability}",
)
def test_triton_compiles_within_shared_memory_for_v41(device):
    call = functools.partial(attend, normalize_q=False, backend=Backend("triton", device))
    arguments = shapes(2, 512, formats=("mxfp8", "nvfp4"))
    (kernel,) = triton_cpu().compile_launches(call, *arguments, only=["sparse_attention"])
    assert kernel.metadata.shared <= planner.shared_memory(planner.choose("triton", Shape(2), device), 512)


def test_a_b200_gets_the_kernel_that_is_compiled_for_sm120():
    """Its blocks have too few heads for sm100's own tensor core instructions. If that changes, compile it above."""
    config = planner.choose("triton", Shape(2), Gpu("B200", 100, 148))
    assert config == planner.choose("triton", Shape(2), RTX_PRO_6000) and config.head_block < 64


def test_refusals_quote_the_values():
    q, window, compressed, sinks, rotation = shapes(4, 8192)
    pallas = functools.partial(attend, backend=Backend("pallas", H100))
    sizes = {"heads": 64, "width": 512, "window": 128, "compressed": 8192, "backend": Backend("pallas", H100)}
    other_batch = jax.eval_shape(functools.partial(make_schedule, **sizes), np.zeros(5, np.int32))
    refusals = {
        r"rows have 128 channels": (pallas, shapes(4, 512, width=128)),
        r"formats are \('nvfp4', 'mxfp8'\)": (pallas, shapes(4, 512, formats=("nvfp4", "mxfp8"))),
        r"q is float32": (pallas, (q.update(dtype=jnp.float32), window, compressed, sinks, rotation)),
        r"4 tokens cannot have indices \(5, 64\)": (attend, (q, window, shapes(5, 64)[2], sinks, rotation)),
        r"q is 128 wide": (attend, (q.update(shape=(4, 64, 128)), window, compressed, sinks, rotation)),
        r"key_block=32": (functools.partial(pallas, config=AttentionConfig(key_block=32)), shapes(4, 512)),
        r"\(5, 128, 64, 132\), not \(4, ": (functools.partial(pallas, schedule=other_batch), shapes(4, 8192)),
    }
    for message, (fn, arguments) in refusals.items():
        with pytest.raises(ValueError, match=message):
            jax.eval_shape(fn, *arguments)
