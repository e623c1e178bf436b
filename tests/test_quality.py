"""The quality gate."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest

from dsv4jax.quality import inputs
from dsv4jax.quality.metrics import Baseline, Thresholds
from tests.support import in_process


class Constant:
    """A model with a hash layer and a learned one, which says the same after every token."""

    config = SimpleNamespace(vocab_size=2, num_hash_layers=1, num_hidden_layers=2, max_position_embeddings=4)
    setup, tokenizer = SimpleNamespace(mesh=SimpleNamespace(size=2)), None

    def __init__(self, probabilities, experts):
        self.logits, self.experts = np.log(probabilities) + 3, [[0, 1], experts]

    def __call__(self, tokens, lengths, return_experts):
        logits, experts = (np.tile(x, (*tokens.shape, *[1] * np.ndim(x))) for x in (self.logits, self.experts))
        return SimpleNamespace(logits=logits, experts=experts)


def test_the_figures_are_those_worked_by_hand():
    baseline = Baseline(
        Constant([0.75, 0.25], [2, 3]), [[1, 0, 0, 0, 1, 1], [1], [0, 1, 0, 0]], length=100, max_tokens=9
    )
    figures = baseline.compare(Constant([0.4, 0.6], [3, 5]))
    assert baseline.tokens == 5 and baseline.perplexity == pytest.approx((0.75**3 * 0.25**2) ** -0.2)
    assert figures.perplexity == pytest.approx((0.4**3 * 0.6**2) ** -0.2)
    assert figures.perplexity_ratio == pytest.approx(figures.perplexity / baseline.perplexity)
    assert figures.kl == pytest.approx(0.75 * math.log(0.75 / 0.4) + 0.25 * math.log(0.25 / 0.6))
    assert (figures.top1_agreement, figures.expert_agreement) == (0, 0.5)

    assert not Thresholds().breaches(baseline.compare(Constant([0.74, 0.26], [3, 2])))
    assert "kl is nan, and max_kl is 0.05" in Thresholds().breaches(baseline.compare(Constant([np.nan] * 2, [2, 3])))
    with pytest.raises(ValueError, match="the settings do not differ"):
        baseline.compare(Constant([0.75, 0.25], [2, 3]))


def test_bad_input_names_the_cause(tmp_path):
    for text, message in (
        ("{dtype}", "not valid JSON"),
        ('{"dtyp": 1}', "keys from"),
        ('{"quantize_cache": "no"}', "true or"),
    ):
        with pytest.raises(ValueError, match=message):
            inputs.parse_setting(text)
    for content, message in (
        (b'"a"\n\n{"prompt": "b"}', "line 3 must be a string"),
        (b'"\xff"', "not UTF-8"),
        (b"\n", "prompts is empty"),
        (b'[\n"a"]', "line 1 is not valid JSON .* one whole prompt on each line"),
        (rb'"\ud800"', "line 1 cannot be read"),
        (b"[" * 100_000, "line 1 cannot be read"),
    ):
        (tmp_path / "prompts").write_bytes(content)
        with pytest.raises(ValueError, match=message):
            inputs.read_prompts(tmp_path / "prompts")


def test_files_saved_on_windows_read_as_any_other(tmp_path):
    (tmp_path / "text").write_bytes("\ufeffé\r\nb".encode())
    (tmp_path / "prompts").write_bytes('\ufeff"é\u2028"\r\n\r\n[1, 2]\r\n'.encode())
    assert inputs.read_text(tmp_path / "text") == "é\nb"
    assert inputs.read_prompts(tmp_path / "prompts") == ["é\u2028", [1, 2]]


def test_the_revision_is_resolved_once_and_only_for_the_model_flag(tmp_path, monkeypatch):
    (tmp_path / "prompts").write_text("[0, 1, 0]")
    loaded = []
    commits = iter(["first commit", "a later commit"])

    def load(**arguments):
        loaded.append(arguments)
        return Constant([0.5 + len(loaded) / 1000, 0.5], [2, 3])

    flags = ["--model=owner/name", "--revision=main", f"--prompts={tmp_path}/prompts"]
    candidates = [
        f"--candidate={json.dumps(setting)}" for setting in ({"mesh": 2}, {"revision": "v2"}, {"source": "b"})
    ]
    with in_process.imported("dsv4jax.quality") as quality:
        monkeypatch.setattr(quality, "load", load)
        monkeypatch.setattr(quality, "resolve_revision", lambda source, revision: f"{revision}'s {next(commits)}")
        assert in_process.call(quality, *flags, *candidates) == 0
    default = {"source": "owner/name", "revision": "main's first commit"}
    assert loaded == [default, default | {"mesh": 2}, default | {"revision": "v2"}, {"source": "b"}]


def test_the_command_passes_a_sound_setting_and_fails_a_broken_one(golden, tmp_path, capsys):
    case, small = golden("tiny-fp8"), {"num_hidden_layers": 1}
    (tmp_path / "prompts").write_text(json.dumps(case.tokens[:64].tolist()))
    flags = ["--model", case.folder, "--prompts", tmp_path / "prompts"]
    for flag, setting in (
        ("--baseline", {"quantize_cache": False, "config_overrides": small}),
        ("--candidate", {"config_overrides": small}),
        ("--candidate", {"quantize_cache": False, "config_overrides": small | {"rope_theta": 10}}),
    ):
        flags += [flag, json.dumps(setting)]
    status = in_process.run("dsv4jax.quality", *flags)
    output = capsys.readouterr()
    assert [line.split()[-2] for line in output.out.splitlines()[2:]] == ["baseline", "pass", "fail"], output
    assert status == 2 and "max_kl is 0.05" in output.err
