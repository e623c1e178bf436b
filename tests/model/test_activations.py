"""`load(activations="fp8")`: which inputs it rounds, what that costs, and what it refuses."""

import dataclasses
import functools
import logging

import numpy as np
import pytest
from flax import nnx

import dsv4jax
from dsv4jax.checkpoint.activations import fit_to_weights
from dsv4jax.engine.runner.weights import ServedWeights
from dsv4jax.model.linear import Matrices
from pallas_kernels import gemm
from pallas_kernels.backend import H100, RTX_PRO_6000, Backend, Gpu
from tests.golden.case import relative_errors
from tests.pallas_kernels.gemm_support import release_tensors

PALLAS = Backend("pallas", H100)
ONE_LAYER = {"num_hidden_layers": 1}
ROUNDED = {"wq_a_wkv", "wq_b", "wo_b", "index_wq_b", "shared_w13", "shared_w2", "w13", "w2"}


def blocks(model, tokens):
    modules = [(path[-1], module) for path, module in nnx.iter_modules(model) if isinstance(module, Matrices)]
    return {name: module.fp8_block(tokens) for name, module in modules if module.fp8_block(tokens)}


def test_the_inputs_are_those_that_the_reference_program_rounds(golden):
    v4 = dsv4jax.load("nano", activations="fp8", drafter=False, backend="xla")
    v41 = dsv4jax.load(golden("v41-tiny").folder, activations="fp8", drafter=False, backend="xla")
    assert blocks(v4, 1) == dict.fromkeys(ROUNDED, 128)
    assert blocks(v41, 1) == dict.fromkeys(ROUNDED | {"wo_a", "wkv"}, 32)
    assert blocks(dsv4jax.add_lora(v4, 2, ["attn.wq_b", "ffn.w2"]), 1).keys() == ROUNDED - {"w2"}
    assert blocks(dsv4jax.load("nano", backend="xla"), 4096) == {}


def test_the_kernels_round_only_in_a_large_step():
    model = dsv4jax.load("nano", activations="fp8", drafter=False, backend=PALLAS)
    assert blocks(model, 511) == {} and blocks(model, 512).keys() == ROUNDED


@pytest.mark.parametrize("mesh", [1, pytest.param("2x2", marks=pytest.mark.extra)])
def test_the_rounding_moves_the_logits_a_little(mesh):
    tokens = np.random.default_rng(0).integers(1024, size=(1, 16))
    load = functools.partial(dsv4jax.load, "nano", mesh, "float32", False, "xla", config_overrides=ONE_LAYER)
    exact, rounded = (load(activations=activations)(tokens).logits[0] for activations in ("bf16", "fp8"))
    assert 0.005 < np.median(relative_errors(rounded, np.asarray(exact))) < 0.1


def test_experts_whose_scales_span_too_much_keep_bf16_and_say_so(caplog):
    model = dsv4jax.load("nano", 2, activations="fp8", drafter=False, backend=PALLAS)
    values, scales = release_tensors("mxfp4", 3, 2, 128, 128)
    scales[2, 1, 5, 0] = 100
    with caplog.at_level(logging.WARNING):
        setup = fit_to_weights(model.setup, {"ffn.w2": gemm.pack("mxfp4", values, scales)})
    assert "ffn.w2 in layer 2" in caplog.text and "layer 1" not in caplog.text
    served = ServedWeights(model)
    model.set_attributes(setup=setup)
    assert blocks(model, 4096).keys() == ROUNDED - {"w13", "w2"}
    with pytest.raises(ValueError, match="can multiply exactly, but this model's MXFP4 scales span too many"):
        served.check_fits(model)


@pytest.mark.parametrize(("activations", "sent"), [("fp8", [b""]), ("bf16", [])])
def test_a_host_that_cannot_read_its_weights_leaves_no_other_waiting(monkeypatch, activations, sent):
    messages = []

    def fail(*args, **options):
        monkeypatch.setattr("jax.process_count", lambda: 2)
        raise OSError("the disk has failed")

    monkeypatch.setattr("dsv4jax.checkpoint.load.assemble", fail)
    monkeypatch.setattr("dsv4jax.parallel.hosts.send", lambda name, message: messages.append(message))
    with pytest.raises(OSError, match="the disk has failed"):
        dsv4jax.load("nano", activations=activations, backend="xla")
    assert messages == sent


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "int8"}, "activations must be bf16 or fp8, not 'int8'"),
        ({"activations": "fp8", "backend": Backend("triton", Gpu("A100", 80, 108))}, "the A100 has none"),
        ({"activations": "fp8", "backend": PALLAS, "dtype": "float32"}, "need the dtype bfloat16"),
        ({"backend": Backend("triton", RTX_PRO_6000, native_fp4=True)}, "native_fp4 needs fp8 activations"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        dsv4jax.load("nano", **options)


def test_native_fp4_needs_blackwell():
    with pytest.raises(ValueError, match="Blackwell GPU, not the NVIDIA H100"):
        dataclasses.replace(PALLAS, native_fp4=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["wide", "v41-wide"])
def test_the_kernels_lose_no_more_than_the_rounding_itself(golden, name):
    """Two roundings of the same kind give medians a few percent apart."""
    case = golden(name)
    drift = {}
    for backend in ("pallas", "xla"):
        model = dsv4jax.load(case.folder, backend=backend, activations="fp8", drafter=False)
        drift[backend] = np.median(case.errors(model(case.tokens[None]).logits[0], quantized=True))
    print(f"{name}: median relative error {drift['pallas']:.4f} on the kernels, and {drift['xla']:.4f} on XLA")
    assert drift["pallas"] <= 1.1 * drift["xla"]


def test_a_model_with_no_quantised_matrix_keeps_bf16(caplog):
    setup = dsv4jax.load("nano", activations="fp8").setup
    dense = gemm.pack("dense", np.zeros((1, 128, 128), "bfloat16"))
    assert fit_to_weights(setup, {"ffn.w2": dense}).activations == "bf16"
    assert "stay bf16" in caplog.text
