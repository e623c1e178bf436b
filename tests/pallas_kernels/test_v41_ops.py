"""What V4.1 adds to the small fused kernels, against their references or NumPy. See `test_fused_ops`."""

import functools

import jax
import numpy as np
import pytest

import dsv4jax
from pallas_kernels import mhc
from pallas_kernels.backend import Backend
from pallas_kernels.compressor import Groups, compress_entries, store_index_keys
from pallas_kernels.indexer import Candidates, select_entries, select_entries_and_blocks
from pallas_kernels.pools import IndexPool, LatentPool
from pallas_kernels.router import route
from tests.pallas_kernels import gemm_support
from tests.pallas_kernels import test_fused_ops as v4
from tests.pallas_kernels.gemm_support import error
from tests.pallas_kernels.test_fused_ops import BF16, KERNELS, ON_GPU, assert_same_pool, both, empty_pool, normal, run

gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)
extra = functools.partial(pytest.param, marks=pytest.mark.extra)
on_each_backend = pytest.mark.parametrize("backend", [KERNELS, Backend()], ids=["triton", "xla"])
EPS = 1e-20


@pytest.mark.parametrize(("tokens", "hidden"), [(3, 320), *(gpu(n, 5120) for n in (1, 33, 100, 300, 1000))])
def test_mhc_reads_with_the_weights_that_it_is_given(tokens, hidden):
    op, (residual, *weights) = v4.mhc_case(tokens, hidden, 24)
    read = normal(7, tokens, 4)
    got, expected = both(functools.partial(op, norm_eps=EPS), (residual._replace(read=read), *weights))
    assert error(got.streams, expected.streams) < 2e-4
    assert error(got.branch, expected.branch) < 1e-3
    assert error(got.mixing, expected.mixing) < 1e-4 and error(got.read, expected.read) < 1e-4
    x = np.einsum("tn,tnd->td", read, np.float64(expected.streams))
    assert error(expected.branch, x / np.sqrt((x * x).mean(1, keepdims=True)) * weights[3][1]) < 4e-3


def test_mhc_reads_after_the_write_in_a_long_step(monkeypatch):
    monkeypatch.setattr("pallas_kernels.mhc.triton.READ_AHEAD_UP_TO", 1)
    test_mhc_reads_with_the_weights_that_it_is_given(3, 320)


def test_a_settled_residual_writes_nothing_back():
    streams = normal(0, 3, 4, 64, dtype=BF16)
    np.testing.assert_array_equal(jax.jit(lambda x: mhc.write_back(mhc.settled(x)))(streams), streams)


@pytest.mark.parametrize(("tokens", "rank", "width"), [(3, 1280, 512), extra(4, 96, 128), gpu(300, 1280, 512)])
def test_window_write(tokens, rank, width):
    op, args = v4.latent_case(tokens, rank, width, format="mxfp8")
    got, expected = both(functools.partial(op, eps=EPS), args)
    assert np.mean(got[0] != expected[0]) < 1e-3  # a rare rounding falls the other way, by one step
    np.testing.assert_allclose(np.float32(got[0]), np.float32(expected[0]), rtol=2.0**-7)
    assert_same_pool(got[1], expected[1], args[-1])


def make_groups(count, ratio):
    """The last group is padding. A pair's first token is in this step or in the state."""
    rng = np.random.default_rng(0)
    members = rng.integers(0, 40, (count, ratio), np.int32)
    is_stored = (np.arange(count)[:, None] % 2 == 1) & (np.arange(ratio) < ratio - 1)
    members[-1] = -1
    rows = np.arange(count, dtype=np.int32)[::-1] - 1
    return Groups(np.where(is_stored, -1, members), np.where(is_stored, members, -1), rows, v4.rotation(count))


@pytest.mark.parametrize(("ratio", "width"), [(1, 512), (2, 512), extra(4, 128)])
def test_compress_entries(ratio, width):
    count = 200 if ON_GPU else 5
    groups = make_groups(count, ratio)
    projected, state = normal(0, 41, 2 * width + 192, scale=2), normal(1, 2, 41, 2 * width + 128, scale=2)
    projected[-1] = state[:, -1] = np.nan  # where an index of -1 would wrap to
    gain = normal(2, 2, width) * np.logspace(-4, 3.5, width, dtype=np.float32)  # past both ends of the scales' range
    pool = empty_pool(LatentPool, count, width, format="nvfp4")
    op = functools.partial(compress_entries, first_column=128, dtype=BF16, eps=EPS)
    got, expected = both(op, (projected, state if ratio > 1 else None, groups, gain, pool, np.int32(1)))
    assert_same_pool(got[1], expected[1], groups.rows)
    np.testing.assert_array_equal(got[2], state if ratio > 1 else None)

    members = np.where(groups.tokens[..., None] >= 0, projected[groups.tokens, :-64], state[1, groups.stored])[:-1]
    values, gates = np.split(np.float64(members[..., 128:]), 2, -1)
    pooled = (np.exp(gates) * values).sum(1) / np.exp(gates).sum(1)
    for entries, _, _ in (got, expected):
        assert error(np.float64(entries[:-1]) / gain[1], pooled / np.sqrt((pooled**2).mean(1, keepdims=True))) < 4e-3
        assert not np.asarray(entries[-1]).any()


@pytest.mark.parametrize("hadamard", [False, extra(True)])
def test_store_index_keys(hadamard):
    count = 200 if ON_GPU else 5
    groups = make_groups(count, 1)
    pool = empty_pool(IndexPool, count, 128, hadamard=hadamard)
    args = normal(0, count, 128, dtype=BF16), 1 + normal(1, 2, 128, scale=0.2), groups, pool, np.int32(1)
    assert_same_pool(*both(functools.partial(store_index_keys, eps=EPS), args), groups.rows)


@on_each_backend
def test_the_router_s_epsilon_shrinks_only_tiny_scores(backend):
    logits = normal(0, 3, 128) + np.float32([-200, -92, 0])[:, None]
    args = logits, np.zeros(3, np.int32), np.zeros((0, 1, 3), np.int32), normal(1, 1, 128), np.int32(0)
    chosen, weights = run(functools.partial(route, scale=1.5, eps=EPS), args, backend)
    scores = np.take_along_axis(np.sqrt(np.logaddexp(0, np.float64(logits))), np.asarray(chosen), 1)
    np.testing.assert_allclose(weights, 1.5 * scores / (scores.sum(1, keepdims=True) + EPS), rtol=3e-5)


def select_twice(q, head_weights, *others, top_k, top_blocks, block_size, backend):
    """One layer makes the pool, and a second with other head weights selects within it."""
    options = {"top_k": top_k, "block_size": block_size, "backend": backend}
    rows, blocks = select_entries_and_blocks(q, head_weights, *others, top_blocks=top_blocks, **options)
    return rows, blocks, select_entries(q, -head_weights, *others, blocks=blocks, **options)


def assert_best(chosen, ids, scores, k, exact):
    """`chosen` has the ids of the k best scores and then -1. Unless `exact`, those that tie to rounding may swap."""
    kept = min(k, len(ids))
    picked = np.isin(ids, chosen[:kept])
    assert picked.sum() == kept and (chosen[kept:] == -1).all()
    if exact:
        assert set(chosen[:kept]) == set(ids[np.argsort(-scores, kind="stable")[:kept]])
    elif kept < len(ids):
        assert scores[picked].min() > scores[~picked].max() - 1e-3


@on_each_backend
@pytest.mark.parametrize(
    ("counts", "top_k", "top_blocks", "block_size", "distinct"),
    [
        ((0, 5, 13, 48, 49, 200, 385, 704), 12, 6, 8, None),
        extra((30, 200, 700), 16, 6, 8, 7),  # mostly ties
        extra((0, 20, 100, 320), 5, 2, 24, None),  # blocks that straddle pages
        extra((0, 3, 100), 1, 1, 8, None),
        extra((0, 9, 100), 16, 20, 8, None),  # blocks that cover the capacity
        gpu((0, 512, 513, 16384, 16385, 16392, 70001, 300000), 512, 2048, 8, None),
        gpu((600, 20000, 40000), 512, 2048, 8, 7),
        gpu(tuple(range(16300, 16500)), 512, 2048, 8, None),  # a prefill in which the pool begins to drop blocks
    ],
)
def test_the_candidate_pool(counts, top_k, top_blocks, block_size, distinct, backend):
    _, args = v4.indexer_case(counts, 32, top_k, distinct, hadamard=False)
    op = functools.partial(select_twice, top_k=top_k, top_blocks=top_blocks, block_size=block_size)
    first, blocks, second = map(np.asarray, run(op, args, backend))
    all_rows, all_scores = jax.device_get(v4.all_scores(*args))
    for t, count in enumerate(counts):
        rows, scores, block_of = all_rows[t, :count], all_scores[t, :count], np.arange(count) // block_size
        assert_best(first[t], rows, scores, top_k, exact=distinct)
        maxima = np.maximum.reduceat(scores, np.arange(0, count, block_size))
        maxima[-1:] = np.inf
        assert_best(blocks[t], np.arange(len(maxima)), maxima, top_blocks, exact=distinct)
        assert (np.diff(blocks[t, : len(maxima)]) > 0).all()
        in_pool = np.isin(block_of, blocks[t])
        assert_best(second[t], rows[in_pool], -scores[in_pool], top_k, exact=distinct)


def test_a_prefill_in_parts_gets_the_same_pool(monkeypatch):
    _, args = v4.indexer_case((20, 48, 49, 3, 270), 32, 8, hadamard=False)
    op = functools.partial(select_twice, top_k=8, top_blocks=6, block_size=8)
    whole = run(op, args, KERNELS)
    monkeypatch.setattr("pallas_kernels.indexer.triton.SCORE_BYTES", 4096)
    monkeypatch.setattr("pallas_kernels.indexer.triton.SHARE_ABOVE", 1)
    jax.tree.map(np.testing.assert_array_equal, run(op, args, KERNELS), whole)


@pytest.mark.extra
def test_the_model_runs_on_the_triton_kernels(golden):
    """Every op gets the model's own arguments. The bound is that of any run in bf16."""
    case = golden("v41-tiny")
    tokens = case.tokens[None, :56]  # past the 48 entries of the candidate pool

    def logits(tokens, backend):
        return model(tokens).logits[0]

    model = dsv4jax.load(case.folder, backend=KERNELS, drafter=False)
    got = gemm_support.run(logits, tokens, backend="triton")
    expected = case.stored["logits_quantized_cache"][:56]
    assert np.median([error(*pair) for pair in zip(got, expected, strict=True)]) <= 1.5 * case.drift


def test_refusals_quote_the_values():
    candidates = Candidates(np.zeros((1, 4), np.int32), np.zeros(1, np.int32), np.ones(1, np.int32), 64)
    args = normal(0, 1, 32, 128), normal(0, 1, 32), v4.rotation(1), empty_pool(IndexPool, 64, 128), 0, candidates
    with pytest.raises(ValueError, match="2 blocks of 8 may hold only 9 entries, and top_k is 10"):
        select_entries_and_blocks(*args, top_k=10, top_blocks=2)
    with pytest.raises(ValueError, match=r"not int32\[2, 6\]"):
        select_entries(*args, top_k=10, blocks=np.zeros((2, 6), np.int32))
    pool, gain = empty_pool(LatentPool, 4, 128), normal(0, 1, 128)
    with pytest.raises(ValueError, match="need a state of 256 columns"):
        compress_entries(normal(0, 4, 256), None, make_groups(2, 2), gain, pool, 0, dtype=BF16)
    with pytest.raises(ValueError, match="up to 16, not 3"):
        state = normal(0, 1, 4, 256)
        compress_entries(state[0], state, make_groups(2, 3), gain, pool, 0, dtype=BF16, backend=KERNELS)
