"""Hugging Face ids and their revisions, other sources, and the chat encoder that a checkpoint bundles."""

import json
import shutil
import types
from pathlib import Path

import huggingface_hub
import huggingface_hub.constants
import pytest

import dsv4jax
from dsv4jax.checkpoint.encoder import ENCODER_FILE, detect_encoder
from dsv4jax.checkpoint.hub import resolve_revision
from dsv4jax.checkpoint.load import open_checkpoint, read_config
from dsv4jax.checkpoint.save import convert
from dsv4jax.config import FLASH_41

NANO = Path(dsv4jax.__file__).parent / "nano"
REPO = "owner/name"
COMMIT = "c0" * 20
DSPARK = {"dspark_block_size": 5, "dspark_noise_token_id": 9, "dspark_target_layer_ids": [1], "dspark_markov_rank": 8}


def open_source(source, **options):
    return open_checkpoint(source, 1, "bfloat16", True, "xla", **options)


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """A real Hugging Face cache that holds nano as REPO, with the Hub out of reach. Returns the snapshot's folder."""
    repo = tmp_path / "models--owner--name"
    (repo / "refs").mkdir(parents=True)
    (repo / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return shutil.copytree(NANO, repo / "snapshots" / COMMIT)


@pytest.fixture
def hub(cached, monkeypatch):
    """Records what the Hub is asked. It answers that every branch is at COMMIT."""
    asked = types.SimpleNamespace(revisions=[], downloads=[])

    def repo_info(self, *, revision, **_):
        asked.revisions.append(revision)
        return types.SimpleNamespace(sha=COMMIT)

    def snapshot_download(repo, *, revision, allow_patterns):
        asked.downloads.extend((revision, pattern) for pattern in allow_patterns)
        return cached

    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", repo_info)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    return asked


def test_a_revision_is_resolved_once_and_every_file_comes_from_that_commit(hub):
    open_source(REPO, revision="v2")
    assert hub.revisions == ["v2"]
    assert {revision for revision, _ in hub.downloads} == {COMMIT}
    assert {"config.json", "tokenizer.json", "*.safetensors"} <= {pattern for _, pattern in hub.downloads}
    assert resolve_revision(REPO, "ab" * 20) == "ab" * 20
    assert hub.revisions == ["v2"]


def test_a_hub_id_is_judged_by_its_config_before_weights_are_fetched(hub, cached):
    (cached / "config.json").write_text('{"model_type": "deepseek_v3"}')
    with pytest.raises(ValueError, match="not DeepSeek-V4"):
        dsv4jax.load(REPO)
    assert (COMMIT, "config.json") in hub.downloads
    assert (COMMIT, "*.safetensors") not in hub.downloads


def test_the_cache_answers_offline(cached):
    assert resolve_revision(REPO, None) == COMMIT
    assert open_source(REPO)[0].config == read_config("nano")
    with pytest.raises(OSError, match=r"Hugging Face did not supply it.*v2"):
        read_config(REPO, "v2")


def test_only_a_hub_id_has_revisions():
    assert resolve_revision(NANO, None) is None
    with pytest.raises(ValueError, match="revision 'main' needs a Hugging Face id"):
        dsv4jax.load(NANO, revision="main")


def test_a_preset_and_an_adapter_name_the_mend(tmp_path):
    with pytest.raises(FileNotFoundError, match="deepseek-ai/DeepSeek-V4-Flash, or ask for random_weights"):
        dsv4jax.load("flash")
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "owner/base"}')
    with pytest.raises(ValueError, match=r"PEFT adapter, not a model: load owner/base, .*load_adapter"):
        dsv4jax.load(tmp_path)


@pytest.mark.parametrize(
    ("fields", "text", "expected"),
    [
        (DSPARK, "raise SystemExit  # no REASONING_EFFORT_PROMPTS = yet\n", "first"),
        ({}, "raise SystemExit\nREASONING_EFFORT_PROMPTS: dict[str, str] = {}\n", "0731"),
        (DSPARK, None, "0731"),
        ({}, None, "first"),
    ],
)
def test_the_encoder_is_told_by_its_text_and_else_by_the_config(tmp_path, caplog, fields, text, expected):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((NANO / "config.json").read_text()) | fields))
    if text is not None:
        (tmp_path / ENCODER_FILE).parent.mkdir()
        (tmp_path / ENCODER_FILE).write_text(text)
    with caplog.at_level("INFO"):
        assert detect_encoder(tmp_path) == expected
    assert (f"has no {ENCODER_FILE}" in caplog.text) == (text is None)


def test_v41s_encoder_is_told_by_the_config_alone(tmp_path):
    folder = tmp_path / "DeepSeek-V4-Flash-0731"
    (folder / ENCODER_FILE).parent.mkdir(parents=True)
    (folder / ENCODER_FILE).write_text("REASONING_EFFORT_PROMPTS = {}\n")
    (folder / "config.json").write_text(json.dumps(FLASH_41.to_json()))
    assert [detect_encoder(source) for source in (folder, "flash-4.1", "flash")] == ["v41", "v41", "first"]


def test_a_conversion_keeps_the_encoder(cached, tmp_path):
    (cached / ENCODER_FILE).parent.mkdir()
    (cached / ENCODER_FILE).write_text("REASONING_EFFORT_PROMPTS = {}\n")
    convert(REPO, tmp_path / "out", "safetensors", revision=COMMIT)
    assert detect_encoder(tmp_path / "out") == "0731"
