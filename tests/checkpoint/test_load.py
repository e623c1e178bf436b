import json
import re
import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import Mesh

import dsv4jax
from checkpoints.byte_tokenizer import byte_tokenizer
from dsv4jax.checkpoint import safetensors
from tests.checkpoint.small import dequantized, expand, load_some, small_case, write
from tests.golden import make_checkpoint
from tests.golden.case import HERE, relative_errors

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def folder(tmp_path):
    make_checkpoint.write(small_case(), tmp_path)
    return tmp_path


@pytest.fixture
def no_reads(monkeypatch):
    monkeypatch.setattr(safetensors.Tensor, "read_into", lambda tensor, out: pytest.fail(f"{tensor.name} was read"))


@pytest.mark.parametrize("experts", ["mxfp4", "nvfp4", "fp8"])
def test_experts_stay_packed_and_go_to_their_own_device(tmp_path, experts):
    tensors = write(tmp_path, experts=experts, expert_dtype="wrong on purpose")
    weights = load_some(tmp_path, "ffn.w13", "ffn.bias", "attn.wq_b", mesh=4)
    stack = weights["ffn.w13"]
    assert stack.format == experts and weights["attn.wq_b"].format == "fp8"
    for expert, device in enumerate(jax.devices()[:4]):
        held = jax.tree.map(lambda x, d=device: next(s.data for s in x.addressable_shards if s.device == d), stack)
        expected = np.concatenate([expand(tensors, f"layers.1.ffn.experts.{expert}.{m}") for m in ("w1", "w3")])
        np.testing.assert_array_equal(dequantized(held)[1], expected[None])
    np.testing.assert_array_equal(weights["ffn.bias"][0], tensors["layers.1.ffn.gate.bias"])


@pytest.mark.parametrize("naming", ["default", "module-names"])
def test_what_transformers_saves(naming):
    """Three sequences over two devices, in a config that shares no size with Flash."""
    expected = np.load(HERE / "transformers/expected.npz")
    mesh = Mesh(np.array(jax.devices()[2:4]), ("anything",))
    model = dsv4jax.load(HERE / "transformers" / naming, mesh, "float32", quantize_cache=False, backend="xla")
    assert relative_errors(model(expected["tokens"]).logits, expected["logits"]).max() < 1e-4


@pytest.mark.parametrize("why", ["one layer in bf16", "groups inside a block"])
def test_matrices_that_cannot_stack_packed_are_expanded_aloud(tmp_path, caplog, why):
    name, exact = "layers.1.attn.wo_a", {}

    def edit(tensors):
        exact[name] = expand(tensors, name)
        if why == "one layer in bf16":
            tensors[f"{name}.weight"] = exact[name].astype(ml_dtypes.bfloat16)
            del tensors[f"{name}.scale"]

    write(tmp_path, edit, o_lora_rank=128 if why == "one layer in bf16" else 32)
    stack = load_some(tmp_path, "attn.wo_a")["attn.wo_a"]
    np.testing.assert_array_equal(dequantized(stack)[1].reshape(exact[name].shape), exact[name])
    assert "attn.wo_a is expanded" in caplog.text


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("layers.1.ffn.experts.3.w2.weight", None, "lacks the tensor"),
        ("layers.1.attn.wkv.scale", None, "lacks the tensor"),
        ("layers.0.attn.indexer.compressor.ape", None, "lacks the tensor"),
        ("layers.1.attn.attn_sink", np.zeros(9, np.float32), r"shape \[9\], but the config implies \[8\]"),
        ("layers.0.ffn.experts.0.w1.scale", np.zeros((128, 8), np.uint8), "shape"),
        ("head.weight", np.zeros((256, 128), np.int64), "is I64"),
        ("layers.1.engram.embed.weight", np.zeros(4, np.float32), "no place for"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name_from_the_headers(tmp_path, no_reads, name, replacement, message):
    write(tmp_path, lambda tensors: tensors.pop(name) if replacement is None else tensors.update({name: replacement}))
    with pytest.raises(ValueError, match=message) as error:
        dsv4jax.load(tmp_path)
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("name", "byte", "message"),
    [("layers.0.ffn.gate.tid2eid", 7, "names expert"), ("layers.1.attn.wkv.scale", 255, "finite")],
)
def test_a_wrong_value_is_refused_by_name(tmp_path, name, byte, message):
    write(tmp_path, lambda tensors: tensors[name].view(np.uint8).reshape(-1).__setitem__(0, byte))
    with pytest.raises(ValueError, match=f"{re.escape(name)}.*{message}"):
        load_some(tmp_path, "ffn.tid2eid", "attn.wq_a_wkv")


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (SHARD, lambda data: data[:-1], "truncated"),
        (SHARD, lambda data: data[:100], "truncated"),
        (SHARD, lambda data: b"", "truncated"),
        (SHARD, lambda data: LFS, "Git LFS pointer"),
        (SHARD, lambda data: b"<!DOCTYPE html>", "not a safetensors file"),
        (SHARD, lambda data: data.replace(b'"shape"', b'"shope"', 1), "malformed"),
        (SHARD, None, "lacks 1 of its 3 shards"),
        ("config.json", lambda data: data[:50], "not valid JSON"),
        ("config.json", None, "No such file"),
        ("tokenizer.json", lambda data: LFS, "Git LFS pointer"),
        (safetensors.INDEX, lambda data: LFS, "Git LFS pointer"),
    ],
)
def test_a_damaged_file_is_refused_by_name(folder, no_reads, file, damage, message):
    path = folder / file
    path.touch()
    path.unlink() if damage is None else path.write_bytes(damage(path.read_bytes()))
    with pytest.raises((ValueError, OSError), match=message) as error:
        dsv4jax.load(folder)
    assert file in str(error.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "deepseek_v5"}, "config.json: not DeepSeek-V4"),
        ({"num_hidden_layers": 1}, "no place for .* layers.1"),
    ],
)
def test_another_architecture_is_refused(folder, no_reads, changes, message):
    (folder / "config.json").write_text(json.dumps(small_case()["config"] | changes))
    with pytest.raises(ValueError, match=message):
        dsv4jax.load(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": 3}, r"3 devices do not divide 4 experts; these counts do: \[1, 2, 4\]"),
        ({"mesh": "1x4", "config_overrides": {"o_groups": 2}}, "a tensor axis of 4 .* these do: 4x1, 2x2"),
        ({"mesh": "2x"}, "as in 2x4"),
        ({"spare_experts": 1}, "other devices have only 0 experts"),
        ({"mesh": 16}, "needs 16 devices"),
        ({"mesh": 0}, "positive device count"),
        ({"dtype": "float16"}, "bfloat16 or float32"),
        ({"backend": "cuda"}, "auto, pallas, triton or xla"),
        ({"config_overrides": {"layers": 1}}, "no field layers"),
        ({"config_overrides": {"head_dim": 96}}, "quantize_cache needs"),
    ],
)
def test_a_bad_option_is_refused(folder, no_reads, options, message):
    with pytest.raises(ValueError, match=message):
        dsv4jax.load(folder, **options)


def test_files_saved_on_windows_and_stray_ones_are_fine(folder):
    (folder / "tokenizer.json").write_text(byte_tokenizer().to_str(pretty=True), "utf-8")
    for name in ("config.json", "tokenizer.json", safetensors.INDEX):
        (folder / name).write_bytes(b"\xef\xbb\xbf" + (folder / name).read_bytes().replace(b"\n", b"\r\n"))
    shutil.copy(folder / SHARD, folder / "copy.safetensors")
    model = dsv4jax.load(str(folder), config_overrides={"num_hidden_layers": 1})
    assert model.tokenizer.decode(model.tokenizer.encode("héllo").ids) == "héllo"
    assert model.attn.wq_b.stack.shape[0] == 1


@pytest.mark.parametrize("source", ["/no/such/folder", "nanoo", Path("owner/name")])
def test_a_missing_folder_is_named(source):
    with pytest.raises(FileNotFoundError, match=f"{source} is not a folder"):
        dsv4jax.load(source)
