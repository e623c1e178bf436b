"""The small fused kernels against their references: on a GPU if there is one, else in Triton's interpreter."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.backend import H100, RTX_PRO_6000, Backend, Gpu, resolve
from pallas_kernels.compressor import Groups, compress
from pallas_kernels.experts import packing
from pallas_kernels.gemm import fp8
from pallas_kernels.indexer import Candidates, reference, select_entries
from pallas_kernels.latent import store_and_quantize_latents, store_latents
from pallas_kernels.mhc import Residual, hyper_connect
from pallas_kernels.pools import IndexPool, LatentPool
from pallas_kernels.router import Cargo, route, route_and_pack
from tests.pallas_kernels.gemm_support import error
from tests.support.triton_cpu import compile_launches, interpreted

ON_GPU = jax.default_backend() == "gpu"
KERNELS = resolve("triton") if ON_GPU else Backend("triton", H100)
BF16 = jnp.bfloat16
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)


def normal(seed, *shape, dtype=np.float32, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * scale).astype(dtype)


def rotation(tokens):
    angles = normal(99, tokens, 32, scale=3)
    return np.stack([np.cos(angles), np.sin(angles)], 1)


def run(op, args, backend):
    # Without this, XLA skips the roundings to bf16 that the reference spells out.
    fn = jax.jit(functools.partial(op, backend=backend), compiler_options={"xla_allow_excess_precision": False})
    with interpreted():
        return jax.block_until_ready(fn(*args))


def both(op, args):
    return run(op, args, KERNELS), run(op, args, Backend())


def empty_pool(kind, rows, width, **options):
    shapes = jax.eval_shape(lambda: kind.zeros(2, rows, width, BF16, quantized=True, packed=True, **options))
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


write_rows = jax.jit(IndexPool.write)


@jax.jit
def read_rows(pool, rows):
    return pool.read(1, rows, jnp.float32)


def assert_same_pool(got, expected, rows):
    """The written rows agree but for a rare rounding that falls the other way, and no other byte is touched."""
    rows = np.asarray(rows)[np.asarray(rows) >= 0]
    a, b = (np.asarray(read_rows(pool, rows)) for pool in (got, expected))
    assert (a != b).mean() < 0.01 and error(a, b) < 0.02
    for array in (np.array(got.data), np.array(got.scales)):
        array[1, rows] = 0
        assert not array.any()


def mhc_case(tokens, hidden, outputs):
    residual = Residual(
        normal(0, tokens, 4, hidden, dtype=BF16), normal(1, tokens, hidden, dtype=BF16), normal(2, tokens, 5, 4)
    )
    fn = normal(3, 2, outputs, 4 * hidden, scale=(4 * hidden) ** -0.5)
    scale, gain = normal(5, 2, 3 if outputs > 4 else 1), 1 + normal(6, 2, hidden, scale=0.2)
    return hyper_connect, (residual, fn, normal(4, 2, outputs, scale=4), scale, gain, np.int32(1))


@pytest.mark.parametrize(
    ("tokens", "hidden", "outputs"),
    [
        (3, 192, 24),
        (2, 64, 4),
        gpu(1, 4096, 24),
        (17, 64, 24),
        gpu(32, 4096, 24),
        gpu(33, 7168, 24),
        gpu(100, 4096, 24),
        gpu(300, 4096, 24),
        gpu(1000, 4096, 24),
        gpu(600, 7168, 4),
        gpu(10, 4096, 4),
    ],
)
def test_mhc(tokens, hidden, outputs):
    got, expected = both(*mhc_case(tokens, hidden, outputs))
    assert error(got.streams, expected.streams) < 2e-4
    assert error(got.branch, expected.branch) < 1e-3
    assert outputs == 4 or error(got.mixing, expected.mixing) < 1e-4


def test_mhc_with_four_streams_to_a_block(monkeypatch):
    monkeypatch.setattr("pallas_kernels.mhc.triton.TOGETHER_ABOVE", 1)
    test_mhc(3, 64, 24)


@pytest.mark.parametrize(("tokens", "hidden"), [(3, 192), gpu(1100, 4096), gpu(600, 5120)])
def test_mhc_quantises_what_it_reads(tokens, hidden):
    op, args = mhc_case(tokens, hidden, 24)
    got = run(functools.partial(op, quantize=True), args, KERNELS)
    expected = run(functools.partial(fp8.quantize, block=128), (got.branch,), KERNELS)
    np.testing.assert_array_equal(got.quantized.view(np.uint16), expected.view(np.uint16))
    assert error(got.branch, run(op, args, Backend()).branch) < 1e-3


def latent_case(tokens, rank, width, **options):
    rows = np.random.default_rng(0).permutation(2 * tokens)[:tokens].astype(np.int32)
    rows[1] = -1
    gains = 1 + normal(1, 2, rank, scale=0.2), normal(2, 2, width) * np.logspace(-6, 3, width, dtype=np.float32)
    pool = empty_pool(LatentPool, 2 * tokens, width, **options)
    return store_latents, (
        normal(0, tokens, rank + width, dtype=BF16),
        *gains,
        rotation(tokens),
        pool,
        np.int32(1),
        rows,
    )


@pytest.mark.parametrize(("tokens", "rank", "width"), [(4, 96, 128), (3, 1024, 512), gpu(300, 1536, 512)])
def test_window_write(tokens, rank, width):
    op, args = latent_case(tokens, rank, width)
    got, expected = both(op, args)
    assert error(got[0], expected[0]) < 2e-4
    assert_same_pool(got[1], expected[1], args[-1])


@pytest.mark.parametrize(("tokens", "rank", "width"), [(3, 384, 128), gpu(600, 1024, 512), gpu(600, 1280, 512)])
def test_window_write_quantises_the_query_latent(tokens, rank, width):
    op, args = latent_case(tokens, rank, width)
    latent, pool, quantized = run(functools.partial(store_and_quantize_latents, eps=1e-6), args, KERNELS)
    expected = run(functools.partial(fp8.quantize, block=128), (latent,), KERNELS)
    np.testing.assert_array_equal(quantized.view(np.uint16), expected.view(np.uint16))
    plain_latent, plain_pool = run(op, args, Backend())
    assert error(latent, plain_latent) < 2e-4
    assert_same_pool(pool, plain_pool, args[-1])


def compressor_case(kind, ratio, width, count):
    span, rng = 8 if ratio == 4 else ratio, np.random.default_rng(0)
    channels, tokens = span // ratio * width, rng.integers(0, 40, (count, span), np.int32)
    where = rng.integers(0, 3, (count, span))
    where[:, -1] = 0
    rows = np.arange(count, dtype=np.int32)[::-1] - 1
    groups = Groups(np.where(where == 0, tokens, -1), np.where(where == 1, tokens, -1), rows, rotation(count))
    projected, state = normal(0, 40, 2 * channels + 192, scale=2), normal(1, 2, 41, 2 * channels + 128, scale=2)
    state[:, -1] = np.nan  # where an index of -1 would wrap to
    weights = normal(2, 2, ratio, channels), 1 + normal(3, 2, width, scale=0.2)
    op = functools.partial(compress, first_column=128, dtype=BF16)
    return op, (projected, state, groups, *weights, empty_pool(kind, count, width), np.int32(1))


@pytest.mark.parametrize(
    ("kind", "ratio", "width"), [(LatentPool, 4, 512), (LatentPool, 128, 512), (IndexPool, 4, 128)]
)
def test_compressor(kind, ratio, width):
    op, args = compressor_case(kind, ratio, width, 200 if ON_GPU else 4)
    got, expected = both(op, args)
    assert_same_pool(got[0], expected[0], args[2].rows)
    np.testing.assert_array_equal(got[1], args[1])


def router_case(experts, k, layer):
    logits = normal(0, 12, experts, scale=3)
    logits[:4] = normal(1, 4, experts) + np.float32([-200, -20, 0, 100])[:, None]
    logits[-1] = np.nan
    table = np.random.default_rng(0).permuted(np.tile(np.arange(experts, dtype=np.int32), (2, 20, 1)), axis=2)[..., :k]
    bias, ids = 8.7 + normal(2, 2, experts, scale=0.05), np.int32([*range(11), -1])
    return functools.partial(route, scale=1.5), (logits, ids, table, bias, np.int32(layer))


@pytest.mark.parametrize("backend", [KERNELS, Backend()], ids=["triton", "xla"])
@pytest.mark.parametrize(("experts", "k", "layer"), [(256, 6, 1), (256, 6, 3), (384, 6, 2)])
def test_router_against_float64(experts, k, layer, backend):
    op, args = router_case(experts, k, layer)
    chosen, weights = run(op, args, backend)
    logits, _, table, bias, _ = args
    scores = np.sqrt(np.logaddexp(0, logits[:-1].astype(np.float64)))
    expected = table[layer, :11] if layer < 2 else np.argsort(-(scores + bias[layer - 2]), 1)[:, :k]
    picked = np.take_along_axis(scores, expected, 1)
    np.testing.assert_array_equal(chosen[:-1], expected)
    np.testing.assert_allclose(weights[:-1], 1.5 * picked / picked.sum(1, keepdims=True), rtol=3e-5)
    assert (np.asarray(chosen[-1]) == -1).all() and not np.asarray(weights[-1]).any()


@pytest.mark.parametrize(
    ("experts", "layer", "width", "dtype"), [(384, 3, 2112, BF16), (256, 1, 24, np.float32), gpu(256, 2, 4096, BF16)]
)
def test_the_router_packs_each_token_with_its_choices(experts, layer, width, dtype):
    _, args = router_case(experts, 6, layer)
    slots = np.random.default_rng(0).integers(1000, size=(4, experts, 8), dtype=np.int32)
    cargo = Cargo(normal(5, 12, width, dtype=dtype), slots, first_turn=np.int32(5))
    (chosen, weights, rows), expected = both(functools.partial(route_and_pack, scale=1.5), (*args, cargo))
    np.testing.assert_array_equal(chosen, expected[0])
    np.testing.assert_allclose(weights, expected[1], rtol=3e-5)
    chosen_slots = np.where(chosen >= 0, slots[layer, chosen, (np.arange(12)[:, None] + 5) % 8], -1)
    np.testing.assert_array_equal(rows, jax.jit(packing.pack)(cargo.x, chosen_slots, weights))


def indexer_case(counts, heads, top_k, distinct=None, **options):
    tokens, pages = len(counts), -(-max(counts) // 64)
    keys = normal(0, distinct or 128 * pages, 128, dtype=BF16)
    pool, rows = empty_pool(IndexPool, 128 * pages, 128, **options), np.arange(128 * pages)
    pool = write_rows(pool, 1, rows, keys[rows % len(keys)])
    table = np.random.default_rng(1).permutation(2 * pages).reshape(2, pages).astype(np.int32)
    candidates = Candidates(table, np.arange(tokens, dtype=np.int32) % 2, np.int32(counts), 64)
    args = normal(2, tokens, heads, 128, dtype=BF16), normal(3, tokens, heads), rotation(tokens), pool, np.int32(1)
    return functools.partial(select_entries, top_k=top_k), (*args, candidates)


@functools.partial(jax.jit, compiler_options={"xla_allow_excess_precision": False})
def all_scores(q, head_weights, angles, pool, layer, candidates):
    rows = candidates.rows(jnp.arange(candidates.capacity))
    return rows, reference.score(reference.prepare_queries(q, angles, pool), head_weights, pool, layer, rows)


@pytest.mark.parametrize(
    ("counts", "heads", "top_k", "distinct"),
    [
        ((0, 5, 12, 13, 200, 384, 385, 700), 16, 12, None),
        ((30, 200, 700), 16, 16, 7),  # mostly ties
        gpu((0, 512, 513, 2048, 4097, 16384, 16385, 70001), 64, 512, None),
        gpu((600, 5000, 40000), 64, 512, 7),
        gpu((262144, 1030), 64, 1024, None),
        gpu(tuple(range(3400, 380, -10)), 64, 512, None),  # a prefill, whose blocks each hold two requests
    ],
)
def test_indexer_keeps_the_best(counts, heads, top_k, distinct):
    op, args = indexer_case(counts, heads, top_k, distinct)
    got, expected = map(np.asarray, both(op, args))
    if not distinct:
        rows, scores = jax.device_get(all_scores(*args))
    for t, count in enumerate(counts):
        kept = min(count, top_k)
        assert len(set(got[t, :kept])) == kept and (got[t, kept:] == -1).all()
        if distinct or count <= top_k:
            assert set(got[t]) == set(expected[t])
        else:  # sums in another order may swap entries that tie at the cut to rounding
            picked = np.isin(rows[t], got[t])
            assert picked.sum() == kept and scores[t, picked].min() > scores[t, ~picked].max() - 1e-3


def test_top_k_of_extreme_and_equal_scores():
    """Most of them lie past the tile that stays in registers."""
    from pallas_kernels.indexer.triton_top_k import indexer_top_k
    from pallas_kernels.triton_launch import launch

    scores = np.stack([normal(seed, 320) for seed in range(4)])
    scores[0] = np.exp(10 * scores[0]) * 1e-15
    scores[0, 7] = 3e38
    scores[1, :4] = np.inf, -np.inf, np.inf, 0
    scores[2] = np.minimum(scores[2], 0)
    scores[3] = -1
    bits = scores.view(np.int32)
    ordered = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    sizes = {"PAGES": 1, "PAGE_ROWS": 320, "CAPACITY": 320, "TOP_K": 20, "ONE_LEVEL_MAX": 320, "TILE": 32, "HELD": 64}

    def top_k(ordered, backend):
        zeros = jnp.zeros(4, jnp.int32)
        out = [jax.ShapeDtypeStruct((4, 20), jnp.int32), zeros]
        return launch(
            indexer_top_k, ordered, zeros, zeros, zeros, zeros + 320, out=out, grid=(4,), gpu=backend.gpu, **sizes
        )

    expected = np.sort(np.argsort(-scores, 1, kind="stable")[:, :20])
    np.testing.assert_array_equal(run(top_k, [ordered], KERNELS)[0], expected)


def test_indexer_in_parts_or_shared_equals_token_by_token(monkeypatch):
    op, args = indexer_case((20, 100, 300, 3, 270), 64, 8)
    whole = run(op, args, KERNELS)
    q, head_weights, *others = args
    projection = np.pad(head_weights, ((0, 0), (5, 3)), constant_values=np.nan)
    np.testing.assert_array_equal(run(functools.partial(op, first_column=5), (q, projection, *others), KERNELS), whole)
    with monkeypatch.context() as patch:  # the kernel for other GPUs and other widths
        patch.setattr("pallas_kernels.indexer.triton_scores_128.WIDTH", 0)
        np.testing.assert_array_equal(run(op, args, KERNELS), whole)
        patch.setattr("pallas_kernels.indexer.triton.SHARE_ABOVE", 1)
        np.testing.assert_array_equal(run(op, args, KERNELS), whole)
    for limit, value in [("SCORE_BYTES", 4096), ("SHARE_ABOVE", 1)]:
        with monkeypatch.context() as patch:
            patch.setattr(f"pallas_kernels.indexer.triton.{limit}", value)
            np.testing.assert_array_equal(run(op, args, KERNELS), whole, err_msg=limit)


@pytest.mark.parametrize("target", [RTX_PRO_6000, Gpu("B200", 100, 148)], ids=["sm120", "sm100"])
def test_tensor_core_kernels_compile_within_shared_memory(target):
    """sm120 has the least shared memory, and sm100 has its own tensor core instructions.

    `bench.compile_node` compiles all the fused kernels, in whole steps, for the H100 and for sm120.
    """
    names = ["mhc_write", "indexer_queries", "indexer_scores"]
    cases = [mhc_case(576, 4096, 24)]
    op, (*args, candidates) = indexer_case((64,) * 256, 64, 512)
    cases.append((op, (*args, dataclasses.replace(candidates, pages=np.zeros((2, 4096), np.int32)))))
    backend = Backend("triton", target)
    kernels = compile_launches(
        lambda inputs: [op(*a, backend=backend) for (op, _), a in zip(cases, inputs, strict=True)],
        [a for _, a in cases],
        only=names,
    )
    assert [kernel.name for kernel in kernels] == names
