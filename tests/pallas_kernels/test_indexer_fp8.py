"""The indexer's scores on the FP8 tensor cores, against the reference's."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests.pallas_kernels.test_fused_ops import KERNELS, all_scores, gpu, indexer_case, run


@pytest.mark.parametrize(
    ("counts", "heads", "top_k"),
    [
        ((0, 13, 70, 260, 129), 64, 8),
        gpu((0, 512, 513, 2048, 4097, 16384, 16385, 70001, 900), 64, 512),
        gpu(tuple(range(600, 1700)), 32, 512),
    ],
)
def test_it_keeps_the_best(monkeypatch, counts, heads, top_k):
    monkeypatch.setattr("pallas_kernels.indexer.triton.SHARE_ABOVE", 1)
    op, (q, weights, angles, pool, *rest) = indexer_case(counts, heads, top_k, hadamard=False)
    # Without the transform, the blocks of a vector can have very different scales.
    rng = np.random.default_rng(0)
    pool = dataclasses.replace(pool, scales=pool.scales + rng.integers(3, size=pool.scales.shape, dtype=np.uint8))
    q = (q * 2.0 ** rng.integers(3, size=(*q.shape[:2], 4)).repeat(32, -1)).astype(q.dtype)
    args = (q, weights, angles, pool, *rest)
    got = np.asarray(run(functools.partial(op, fp8=True), args, KERNELS))
    rows, scores = jax.device_get(all_scores(*args))
    for t, count in enumerate(counts):
        kept = min(count, top_k)
        picked = np.isin(rows[t], got[t, :kept])
        assert picked.sum() == kept and (got[t, kept:] == -1).all()
        if count > top_k:  # the tensor cores keep about 14 bits of a sum, which may swap entries at the cut
            assert scores[t, picked].min() > scores[t, ~picked].max() - 1e-3 * scores[t, :count].std()
