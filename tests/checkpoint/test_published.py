"""Checkpoints as other people publish them: requantised, pruned, with a vision tower, or damaged by a conversion."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import dsv4jax
from dsv4jax.checkpoint.load import open_checkpoint
from tests.checkpoint.small import dequantized, expand, load_some, small_case, write
from tests.golden import make_checkpoint
from tests.golden.case import relative_errors

WQ_B = "layers.0.attn.wq_b"
TABLE = "layers.0.ffn.gate.tid2eid"
COMPRESSED_TENSORS = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
DSPARK = {
    "num_nextn_predict_layers": 1,
    "dspark_block_size": 2,
    "dspark_noise_token_id": 9,
    "dspark_target_layer_ids": [1],
    "dspark_markov_rank": 8,
}


def to_compressed_tensors(tensors):
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]:
        if tensors[f"{name}.weight"].dtype == ml_dtypes.float8_e4m3fn:
            tensors[f"{name}.weight_scale"] = tensors.pop(f"{name}.scale").astype(ml_dtypes.bfloat16)
        elif f"{name}.scale" in tensors:
            tensors[f"{name}.weight_packed"] = tensors.pop(f"{name}.weight").view(np.uint8)
            tensors[f"{name}.weight_scale"] = tensors.pop(f"{name}.scale").view(np.uint8)
        elif f"{name}.weight_scale_2" in tensors:
            tensors[f"{name}.weight_packed"] = tensors.pop(f"{name}.weight")
            tensors[f"{name}.weight_global_scale"] = 1 / tensors.pop(f"{name}.weight_scale_2").reshape(1)
            tensors[f"{name}.input_global_scale"] = 1 / tensors.pop(f"{name}.input_scale").reshape(1)


@pytest.mark.parametrize("experts", ["fp8", "mxfp4", "nvfp4"])
def test_compressed_tensors_formats_load(tmp_path, experts):
    released = make_checkpoint.Checkpoint(small_case(experts)).build()
    write(tmp_path, to_compressed_tensors, experts=experts, quantization_config=COMPRESSED_TENSORS)
    weights = load_some(tmp_path, "ffn.w13", "attn.wq_b", mesh=4)
    assert weights["ffn.w13"].format == experts
    expected = np.concatenate([expand(released, f"layers.1.ffn.experts.2.{matrix}") for matrix in ("w1", "w3")])
    # NVFP4's global scale is stored as a divisor, so it is rounded to float32 on the way there and back.
    tolerance = 3e-7 if experts == "nvfp4" else 0
    np.testing.assert_allclose(dequantized(weights["ffn.w13"])[1, 2], expected, rtol=tolerance)
    np.testing.assert_array_equal(dequantized(weights["attn.wq_b"])[0], expand(released, WQ_B))


def test_fp8_with_one_scale_for_the_matrix_loads(tmp_path):
    def edit(tensors):
        del tensors[f"{WQ_B}.scale"]
        tensors[f"{WQ_B}.weight_scale"] = np.float32([0.3])

    codes = write(tmp_path, edit)[f"{WQ_B}.weight"]
    loaded = load_some(tmp_path, "attn.wq_b", mesh=4)["attn.wq_b"]
    np.testing.assert_array_equal(dequantized(loaded)[0], codes.astype(np.float32) * np.float32(0.3))


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, {}, "the GPTQ format"),
        ({"quantization_config": {"quant_method": "auto-round"}}, {}, "the AutoRound format"),
        ({"quantization_config": {"quant_method": "quark"}}, {}, "the Quark format"),
        ({"quantization": {"group_size": 64, "bits": 4}}, {}, "the MLX format"),
        ({"quantization_config": COMPRESSED_TENSORS | {"format": "pack-quantized"}}, {}, "tensors pack-quantized"),
        ({"quantization_config": COMPRESSED_TENSORS | {"transform_config": {"u": 1}}}, {}, "transform_config"),
        ({"quantization_config": {"quant_method": "newquant"}}, {"codes": "u1"}, "lacks the tensor .* newquant"),
        ({"quantization_config": {"weight_block_size": [64, 64]}}, {"weight": "u1"}, r"block_size is \[64, 64\]"),
        ({}, {"qweight": "i4", "scales": "f2", "qzeros": "i4"}, "GPTQ, AWQ or AutoRound"),
        ({}, {"weight": "u4", "scales": "f2", "biases": "f2"}, "the MLX format"),
        ({}, {"weight_packed": "i4", "weight_scale": "f2", "weight_shape": "i8"}, "compressed-tensors integer"),
        ({}, {"weight": "i1", "weight_scale": "f2"}, "compressed-tensors or Quark"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_quantiser_is_refused_by_its_name(tmp_path, fields, tensors, message):
    stored = {f"model.embed_tokens.{suffix}": np.zeros((4, 4), dtype) for suffix, dtype in tensors.items()}
    save_file(stored, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(small_case()["config"] | fields))
    with pytest.raises(ValueError, match=message):
        dsv4jax.load(tmp_path)


def test_gguf_is_refused_by_its_name(tmp_path):
    (tmp_path / "model.gguf").touch()
    for source in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(ValueError, match="the GGUF format"):
            dsv4jax.load(source)


def test_an_adapter_with_its_base_models_config_is_refused(tmp_path):
    save_file({"base_model.model.head.lora_A.weight": np.zeros(1)}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "config.json").write_text(json.dumps(small_case()["config"]))
    with pytest.raises(ValueError, match="PEFT adapter, not a model"):
        dsv4jax.load(tmp_path)


def test_a_vision_variant_loads_as_text_only(tmp_path, caplog):
    names = ["vision.blocks.0.attn.wqkv.bias", "aligner.w1.weight", "image_start", "layers.1.ffn.gate.bias_vl"]
    extra = {name: np.ones(4, np.float32) for name in [*names, "layers.0.ffn.gate.bias"]}
    tensors = write(tmp_path, lambda tensors: tensors.update(extra), vision_n_layers=1, model_type="deepseek_ref")
    np.testing.assert_array_equal(load_some(tmp_path, "ffn.bias")["ffn.bias"], [tensors["layers.1.ffn.gate.bias"]])
    assert "text only: its 4 tensors for images" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [np.zeros_like, lambda table: table * 0 + table[0], lambda table: table * (np.arange(len(table)) < 9)[:, None]],
    ids=["zeros", "one row", "mostly zeros"],
)
def test_a_degenerate_routing_table_is_refused(tmp_path, damage):
    write(tmp_path, lambda tensors: tensors.update({TABLE: damage(tensors[TABLE])}), num_experts_per_tok=2)
    with pytest.raises(ValueError, match=f"{TABLE} is degenerate"):
        dsv4jax.load(tmp_path)


def test_a_pruned_models_drafter_has_its_own_experts(tmp_path):
    """A drafter of eight experts is paired with a model of four."""
    unpruned = make_checkpoint.Checkpoint(small_case(n_routed_experts=8, **DSPARK)).build()
    drafter = {name: tensor for name, tensor in unpruned.items() if name.startswith("mtp.")}
    write(tmp_path, lambda tensors: tensors.update(drafter), dspark_n_routed_experts=8, **DSPARK)
    model = dsv4jax.load(tmp_path, mesh=2, backend="xla")
    assert model.ffn.placement.experts.shape == (2, 2, 2)
    assert model.drafter.ffn.placement.experts.shape == (3, 2, 4)
    assert model.drafter.setup.topology.expert_slots == 4
    np.testing.assert_array_equal(
        dequantized(model.drafter.ffn.w2.stack)[2, 7], expand(drafter, "mtp.2.ffn.experts.7.w2")
    )
    with pytest.raises(ValueError, match="3 devices do not divide the drafter's 8 experts"):
        open_checkpoint(tmp_path, 3, "bfloat16", True, "xla", config_overrides={"n_routed_experts": 6})


def test_the_first_releases_orbax_checkpoint_opens_whole(caplog):
    released = Path(__file__).parents[1] / "released"
    expected = np.load(released / "orbax.npz")
    model = dsv4jax.load(released / "orbax", dtype="float32", quantize_cache=False, backend="xla")
    assert model.config.drafter == "mtp"
    assert "unread" not in caplog.text
    output = model(expected["tokens"], return_drafts=True)
    assert relative_errors(output.logits[0, 9::10], expected["logits"]).max() < 1e-4
    # The last token has no draft, since no token follows it.
    assert relative_errors(output.draft_logits[0, 9:-1:10], expected["draft_logits"][:-1]).max() < 1e-4
