"""Saving, converting and quantising."""

import json
import resource
import shutil
from unittest import mock

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from etils import epath

import dsv4jax
from checkpoints.byte_tokenizer import byte_tokenizer
from dsv4jax.checkpoint import export, safetensors
from dsv4jax.checkpoint.assemble import assemble
from dsv4jax.checkpoint.folder import new_checkpoint
from dsv4jax.checkpoint.layout import weight_specs
from dsv4jax.checkpoint.load import open_checkpoint
from dsv4jax.checkpoint.resident import ResidentWeights
from dsv4jax.checkpoint.save import convert
from pallas_kernels import gemm
from tests.checkpoint.small import dequantized, load_some, write
from tests.support import in_process

pytestmark = [pytest.mark.xdist_group("save")]


def assert_same_bits(model, expected):
    def bits(model):
        leaves = jax.tree.leaves_with_path(model)
        return {f"{jax.tree_util.keystr(path)} {leaf.dtype}": np.asarray(leaf).view(np.uint8) for path, leaf in leaves}

    assert model.config.to_json() == expected.config.to_json()
    chex.assert_trees_all_equal(bits(model), bits(expected), strict=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    write(folder, num_nextn_predict_layers=1, compress_ratios=[4, 4, 0], chat_encoder="0731")
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return dsv4jax.load(folder, 2, backend="xla")


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("orbax")
    dsv4jax.save(model, folder)
    return folder


def test_orbax_restores_on_another_mesh_bit_for_bit(model, saved):
    restored = dsv4jax.load(saved, "2x2", backend="xla")
    assert_same_bits(restored, model)
    assert restored.ffn.w13.stack.values.addressable_shards[0].data.shape[1] == 1
    assert restored.config.chat_encoder == "0731"
    assert restored.tokenizer.to_str() == model.tokenizer.to_str()


def test_orbax_streams_experts_into_their_slots(model, saved):
    setup, source, _ = open_checkpoint(saved, 2, "bfloat16", True, "xla")
    (spec,) = (spec for spec in weight_specs(setup.config) if spec.path == "ffn.w2")
    assert source.streams(spec)
    placement = dsv4jax.Placement(np.array([[[3, 0], [2, 1]]] * 2))
    placed = assemble([spec], source, setup.mesh, setup.dtype, placement=placement)["ffn.w2"]
    expected = jax.tree.map(lambda leaf: np.asarray(leaf)[:, [3, 0, 2, 1]], model.ffn.w2.stack)
    chex.assert_trees_all_equal(placed, expected)


def test_float32_matrices_are_rounded_alike_from_either_format(tmp_path):
    head = np.random.default_rng(0).standard_normal((256, 128), np.float32)
    write(tmp_path, lambda tensors: tensors.update({"head.weight": head}))
    convert(tmp_path, tmp_path / "out", dtype="float32")
    for folder in (tmp_path, tmp_path / "out"):
        np.testing.assert_array_equal(load_some(folder, "head")["head"].values, [head.astype(jax.numpy.bfloat16)])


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
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1
    for key, tensor in got.items():
        assert (tensor.dtype, tensor.shape) == (released[key].dtype, released[key].shape), key
        assert tensor.read().tobytes() == released[key].read().tobytes(), key
    ours, theirs = (json.loads((f / "config.json").read_text()) for f in (tmp_path / "out", golden(name).folder))
    assert not {key for key in ours if ours[key] != theirs.get(key, False)}


def test_an_export_quantises(model, tmp_path):
    dsv4jax.save(model, tmp_path, "safetensors", weight_format="nvfp4")
    restored = load_some(tmp_path, "ffn.w2", "attn.wo_a", mesh=2)
    assert restored["ffn.w2"].format == "nvfp4"
    chex.assert_trees_all_equal(restored["attn.wo_a"], model.attn.wo_a.stack)
    got, expected = dequantized(restored["ffn.w2"]), dequantized(model.ffn.w2.stack)
    assert np.linalg.norm(got - expected) < 0.1 * np.linalg.norm(expected)


# What rounding a normal distribution to 3 and to 1 mantissa bits costs, with a tenth to spare.
@pytest.mark.parametrize(("format", "error"), [("fp8", 0.03), ("mxfp4", 0.13), ("nvfp4", 0.105)])
def test_quantisers_round_to_nearest(format, error):
    round_trip = jax.jit(lambda matrix: gemm.dequantize(gemm.quantize(format, matrix)))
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
    monkeypatch.setattr(export, "SHARD_BYTES", 2**18)
    with pytest.raises(KeyboardInterrupt):
        dsv4jax.save(model, tmp_path, format)
    assert not (tmp_path / "config.json").exists() and not list(tmp_path.glob("*.partial"))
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
    with pytest.raises(ValueError, match="only an Orbax save takes a bucket"):
        dsv4jax.save(model, "gs://bucket/run", "safetensors")
    with pytest.raises(ValueError, match="begin with gs://"):
        dsv4jax.save(model, "s3://bucket/run")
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


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # from Orbax's abandoned writes
@pytest.mark.parametrize(("format", "file"), [("safetensors", r"model-\d+\.partial"), ("orbax", "orbax/")])
def test_a_full_disk_names_the_file_and_is_cleared(model, format, file, tmp_path, monkeypatch):
    """A limit on a file's size makes writes fail as a full disk does."""
    monkeypatch.setattr(export, "SHARD_BYTES", 2**16)  # the first shards fit
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{tmp_path}/{file}.* cannot be written: .*too large"):
            dsv4jax.save(model, tmp_path, format)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    left = {path.name for path in tmp_path.iterdir()}
    assert left <= ({"orbax"} if format == "orbax" else set())  # one of Orbax's background writes may end late
    assert not (tmp_path / "orbax" / "top").exists()


def test_a_late_write_does_not_stop_the_clearing(tmp_path, monkeypatch):
    remove = mock.Mock(wraps=shutil.rmtree, side_effect=[OSError("Directory not empty"), mock.DEFAULT])
    monkeypatch.setattr(shutil, "rmtree", remove)
    with pytest.raises(OSError, match="full"), new_checkpoint(tmp_path, {}, None):
        (tmp_path / "orbax").mkdir()
        raise OSError("the disk is full")
    assert not any(tmp_path.iterdir())


def test_a_bucket_is_reached_by_its_url(model, tmp_path, monkeypatch):
    """Each of the three libraries that would open a gs:// URL is given a local folder in its stead."""

    def local(url):
        assert str(url).startswith("gs://bucket/")
        return str(url).replace("gs://bucket", str(tmp_path))

    class Bucket:
        def __getattr__(self, name):
            method = getattr(epath.backend.os_backend, name)
            return lambda url, *args, **kwargs: method(local(url), *args, **kwargs)

    def open_locally(spec, **options):
        if isinstance(spec["kvstore"]["base"], str):
            spec["kvstore"]["base"] = "file://" + local(spec["kvstore"]["base"])
        return open_array(spec, **options)

    save, open_array = ocp.PyTreeCheckpointer.save, tensorstore.open
    monkeypatch.setitem(epath.gpath._PREFIX_TO_BACKEND, "gs", Bucket())
    monkeypatch.setattr(epath.gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(ocp.PyTreeCheckpointer, "save", lambda self, url, args: save(self, local(url), args=args))
    dsv4jax.save(model, "gs://bucket/run")
    monkeypatch.setattr(tensorstore, "open", open_locally)
    assert_same_bits(dsv4jax.load("gs://bucket/run", 2, backend="xla"), model)


def test_the_command_converts_once_and_then_refuses(tmp_path, capsys):
    write(tmp_path, experts="fp8")
    flags = ["--model", tmp_path, "--output", tmp_path / "out", "--format", "safetensors", "--weight_format", "mxfp4"]
    assert in_process.run("dsv4jax.convert", *flags) == 0
    assert safetensors.read_headers(tmp_path / "out")["layers.1.ffn.experts.3.w3.weight"].dtype == "I8"
    assert in_process.run("dsv4jax.convert", *flags) == 1
    assert "never overwrites" in capsys.readouterr().err
