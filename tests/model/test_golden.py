"""`model(tokens)` against DeepSeek's reference program. `tests/golden/README.md` explains the bounds."""

import functools

import numpy as np
import pytest

import dsv4jax

extra = functools.partial(pytest.param, marks=pytest.mark.extra)
# Other tests hold the rest of the matrix to the same bound: tiny-nvfp4 on 8 devices and tiny-dspark on 2x4 in
# test_drafters.py, tiny-fp8 on 2 in test_research.py, and tiny on 8 through the engine.
CASES = [("tiny", 1), ("tiny-fp8", "1x8")]
CASES += [extra("tiny-nvfp4", 1), extra("tiny-fp8", 8), extra("tiny-dspark", 1)]
# The loose bounds take a sample: formats and sharding are what the sharp test shows.


def errors(case, mesh, dtype, quantized):
    model = dsv4jax.load(case.folder, mesh, dtype, quantized, backend="xla", drafter=False)
    logits = np.asarray(model(case.tokens[None]).logits)
    assert logits.dtype == np.float32
    return case.errors(logits[0], quantized)


@pytest.mark.parametrize(("name", "mesh"), CASES)
def test_float32(golden, name, mesh):
    assert errors(golden(name), mesh, "float32", quantized=False).max() < 1e-4


@pytest.mark.parametrize(("name", "mesh"), [("tiny", 1), extra("tiny-fp8", 8)])
def test_float32_with_the_quantised_cache(golden, name, mesh):
    assert np.median(errors(golden(name), mesh, "float32", quantized=True)) < golden(name).drift / 2


@pytest.mark.parametrize(("name", "mesh"), [("tiny", 1), ("tiny-nvfp4", "2x4"), extra("tiny-fp8", 1)])
def test_bfloat16(golden, name, mesh):
    assert np.median(errors(golden(name), mesh, "bfloat16", quantized=True)) <= 1.5 * golden(name).drift
