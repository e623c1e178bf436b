"""Saving, converting and quantising."""

import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import dsv4jax
from dsv4jax.checkpoint import export, safetensors
from dsv4jax.checkpoint.quantize import quantize
from dsv4jax.checkpoint.resident import ResidentWeights
from dsv4jax.checkpoint.save import convert
from pallas_kernels import gemm

pytestmark = [pytest.mark.xdist_group("save")]


def assert_same_bits(model, expected):
    assert model.config.to_json() == expected.config.to_json()
    for (path, got), wanted in zip(jax.tree.leaves_with_path(model), jax.tree.leaves(expected), strict=True):
        assert got.dtype == wanted.dtype and np.asarray(got).tobytes() == np.asarray(wanted).tobytes(), path


@pytest.fixture(scope="module")
def model():
    overrides = {"num_hidden_layers": 2, "compress_ratios": [0, 4], "o_groups": 2, "hidden_size": 128}
    return dsv4jax.load("nano", 2, random_weights=True, config_overrides=overrides, backend="xla", drafter=True)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    dsv4jax.save(model, folder)
    return folder


def test_orbax_restores_on_another_mesh_bit_for_bit(model, saved):
    restored = dsv4jax.load(saved, 8, backend="xla")
    assert_same_bits(restored, model)
    assert restored.ffn.w13.stack.values.addressable_shards[0].data.shape[1] == 2
    assert restored.tokenizer.to_str() == model.tokenizer.to_str()


@pytest.mark.parametrize("name", ["tiny-dspark", "tiny-nvfp4", "tiny-fp8"])
def test_an_export_has_the_releases_tensors(golden, name, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 2**22)
    source = golden(name).folder
    if name == "tiny-nvfp4":
        convert(source, source := tmp_path / "orbax")
    convert(source, tmp_path / "out", "safetensors")
    got, released = safetensors.read_headers(tmp_path / "out"), safetensors.read_headers(golden(name).folder)
    assert got.keys() == {n for n in released if not n.endswith(".input_scale")}
    assert len({tensor.file for tensor in got.values()}) > 1
    for key, tensor in got.items():
        assert (tensor.dtype, tensor.shape) == (released[key].dtype, released[key].shape), key
        assert tensor.read().tobytes() == released[key].read().tobytes(), key
    ours, theirs = (json.loads((f / "config.json").read_text()) for f in (tmp_path / "out", golden(name).folder))
    assert not {key for key in ours if ours[key] != theirs.get(key, False)}


def test_an_export_quantises(model, tmp_path):
    dsv4jax.save(model, tmp_path, "safetensors", weight_format="nvfp4")
    restored = dsv4jax.load(tmp_path, 2, backend="xla")
    assert (restored.ffn.w2.stack.format, restored.attn.wo_a.stack.format) == ("nvfp4", "fp8")
    np.testing.assert_array_equal(restored.attn.wo_a.stack.values, model.attn.wo_a.stack.values)
    got, expected = (np.asarray(jax.jit(gemm.dequantize)(m.ffn.w2.stack)) for m in (restored, model))
    assert np.linalg.norm(got - expected) < 0.1 * np.linalg.norm(expected)


# What rounding a normal distribution to 3 and to 1 mantissa bits costs, with a tenth to spare.
@pytest.mark.parametrize(("format", "error"), [("fp8", 0.03), ("mxfp4", 0.13), ("nvfp4", 0.105)])
def test_quantisers_round_to_nearest(format, error):
    round_trip = jax.jit(lambda matrix: gemm.dequantize(gemm.pack(format, *quantize(matrix, format))))
    matrix = np.random.default_rng(0).standard_normal((256, 256), np.float32) * 0.02
    matrix[128:, :128] = 0
    rounded = round_trip(matrix)
    assert np.linalg.norm(rounded - matrix) < error * np.linalg.norm(matrix)
    np.testing.assert_allclose(round_trip(rounded), rounded, rtol=1e-6)
    assert not round_trip(np.zeros_like(matrix)).any()


@pytest.mark.parametrize("format", ["orbax", "safetensors"])
def test_an_interrupted_save_does_not_load(model, format, tmp_path, monkeypatch):
    read = ResidentWeights.array

    def interrupt(self, stack, layer):
        if stack.path == "ffn.bias":
            raise KeyboardInterrupt
        return read(self, stack, layer)

    monkeypatch.setattr(ResidentWeights, "array", interrupt)
    with pytest.raises(KeyboardInterrupt):
        dsv4jax.save(model, tmp_path, format)
    assert not (tmp_path / "config.json").exists()
    with pytest.raises(ValueError, match="interrupted"):
        dsv4jax.load(tmp_path)


def test_a_refused_save_touches_nothing(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for taken in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(FileExistsError, match="never overwrites"):
            dsv4jax.save(model, taken)
    with pytest.raises(ValueError, match="weight_format must be one of"):
        dsv4jax.save(model, tmp_path / "new", weight_format="int4")
    with pytest.raises(ValueError, match="orbax or safetensors"):
        dsv4jax.save(model, tmp_path / "new", "gguf")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    with pytest.raises(ValueError, match="wq_a is 64 x 256, not whole blocks"):
        dsv4jax.load("nano", random_weights=True, config_overrides={"q_lora_rank": 64}, weight_format="fp8")


def test_a_damaged_or_newer_checkpoint_names_the_cause(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "copy")
    with pytest.raises(ValueError, match=r"embed has shape .* the config implies"):
        dsv4jax.load(folder, config_overrides={"vocab_size": 100})
    for file in (folder / "orbax" / "top").glob("ocdbt.*/d/*"):
        file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"hc_head\.fn cannot be read from .*top"):
        dsv4jax.load(folder)
    shutil.rmtree(folder / "orbax" / "layers.1")
    with pytest.raises(FileNotFoundError, match=r"lacks layers\.1"):
        dsv4jax.load(folder)
    (folder / "dsv4jax.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="version 2"):
        dsv4jax.load(folder)


def test_the_command_converts_once_and_then_refuses(golden, tmp_path):
    command = [sys.executable, "-m", "dsv4jax.convert", "--model", golden("tiny-fp8").folder, "--output", tmp_path]
    command += ["--format", "safetensors", "--weight_format", "mxfp4"]
    assert subprocess.run(command).returncode == 0
    assert safetensors.read_headers(tmp_path)["layers.2.ffn.experts.15.w3.weight"].dtype == "I8"
    again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 1 and "never overwrites" in again.stderr and "Traceback" not in again.stderr
