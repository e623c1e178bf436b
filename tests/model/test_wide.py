"""The real widths of V4-Flash and V4.1-Flash through the kernels."""

import numpy as np
import pytest

import dsv4jax
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.engine.runner.sizing import plan_limits
from tests.support.recorder import Recorder

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["pallas", "triton"]),
    pytest.mark.parametrize(("name", "tables"), [("wide", "auto"), ("v41-wide", "devices"), ("v41-wide", "host")]),
]


def test_prefill(golden, name, tables, backend):
    case = golden(name)
    model = dsv4jax.load(case.folder, backend=backend, engram_tables=tables)
    errors = case.errors(model(case.tokens[None]).logits[0], quantized=True)
    print(f"{name} {backend} prefill: median {np.median(errors):.4f}, last 100 {np.median(errors[-100:]):.4f}")
    assert np.isfinite(errors).all()
    assert np.median(errors) <= 1.5 * case.drift


def test_decode_on_a_poisoned_cache(golden, name, tables, backend):
    """Every token takes a step of its own, with three tokens of padding."""
    case = golden(name)
    model = dsv4jax.load(case.folder, backend=backend, engram_tables=tables)
    runner = DeviceRunner(model, plan_limits(model.setup, 4, 4096, 4, 8192))
    runner.buckets = [4]
    _, (logits, _) = Recorder(model, runner, chunk_size=1).run([case.tokens, case.tokens[:200][::-1]])
    errors = case.errors(logits, quantized=True)
    print(f"{name} {backend} decode: median {np.median(errors):.4f}, last {np.median(errors[-100:]):.4f}")
    assert np.isfinite(logits).all()
    assert np.median(errors) <= 1.5 * case.drift
