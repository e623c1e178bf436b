"""The verdict on a recorded H100 profile with planted faults, its files, and the command on a real step."""

import dataclasses
import errno
import functools
import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest

from dsv4jax import Placement, cost
from dsv4jax.config import FLASH
from dsv4jax.diagnose import report, trace
from dsv4jax.diagnose.measure import attention_fit, split_step
from dsv4jax.diagnose.profile import PARTS, Point, Profile
from dsv4jax.diagnose.verdict import judge
from pallas_kernels import tuning
from pallas_kernels.attention import AttentionConfig, Shape
from pallas_kernels.backend import H100, Backend
from tests.support import in_process

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/released/diagnosis.json"


@functools.cache
def recorded():
    """Flash as measured on one H100 of eight. Only two layers of its routing are kept, so that planning is quick."""
    profile = Profile.from_json(json.loads(RELEASED.read_text())["profile"])
    return dataclasses.replace(profile, counts=profile.counts[:2], placement=profile.placement[:2])


def with_times(times_by_batch, **changes):
    """The recorded deployment with other times. A part that is not given takes none."""
    points = [
        Point(batch, sum(times.values()), dict.fromkeys(PARTS, 0.0) | times, experts_touched=32, attention=None)
        for batch, times in times_by_batch.items()
    ]
    even = {"counts": [[1000] * 256], "placement": Placement.in_order(1, 256, 8).experts.tolist()}
    return dataclasses.replace(recorded(), points=points, **even | changes)


def with_attention_from(table):
    backend = Backend("pallas", H100, tuning_table=table)
    points = [
        dataclasses.replace(point, attention=attention_fit(FLASH, backend, tokens=point.batch // 8, context=8192))
        for point in recorded().points
    ]
    return dataclasses.replace(recorded(), points=points)


def flattened(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, child in items for name, leaf in flattened(child, f"{path}/{key}").items()}


def test_the_first_releases_file_opens_whole_and_is_judged_as_it_was():
    released = json.loads(RELEASED.read_text())
    profile = Profile.from_json(released["profile"])
    assert profile.to_json() == released["profile"]
    assert profile.points[0].attention.over_default == 1

    verdict = flattened(judge(profile, 80, 2.0).to_json())
    expected = flattened(released["verdict"])
    assert verdict.keys() == expected.keys()
    figures = [key for key in expected if not key.endswith("/action")]  # the wording may change
    assert [verdict[key] for key in figures] == pytest.approx([expected[key] for key in figures])


def test_the_docs_report_is_current():
    saved = json.loads((ROOT / "docs/diagnosis.json").read_text())
    profile = Profile.from_json(saved["profile"])
    verdict = judge(profile, 80, 2.0)
    assert flattened(verdict.to_json()) == pytest.approx(flattened(saved["verdict"]))
    page = (ROOT / "docs/diagnosis.html").read_text("utf-8")
    assert all(found.action in page for found in verdict.recommendations)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"version": 2}, "has version 2"),
        ({"devices": "eight"}, "profile.devices: Input should be a valid integer"),
        ({"weight_format": "int4"}, "profile.weight_format"),
        ({"points": []}, "two or more rising batch sizes"),
        ({"points": [{"batch": 8}]}, "profile.points.0.step_ms: Field required"),
    ],
)
def test_a_damaged_profile_is_refused_by_file_and_field(damage, message, tmp_path, capsys):
    (tmp_path / "old.json").write_text(json.dumps({"profile": recorded().to_json() | damage}))
    assert in_process.run("dsv4jax.diagnose", f"--from_json={tmp_path}/old.json") == 1
    error = capsys.readouterr().err
    assert "old.json" in error and message in error


@pytest.mark.parametrize("cause", [None, "skewed routing", "a bad split count", "a starved cache"])
def test_planted_faults_are_told_apart(cause, tmp_path):
    profile = with_attention_from(None)
    if cause == "skewed routing":
        profile = dataclasses.replace(profile, counts=[[10**6 // rank for rank in range(1, 257)]] * 2)
    elif cause == "a starved cache":
        profile = dataclasses.replace(profile, cache_tokens=4 * 8192)
    elif cause == "a bad split count":
        shape, whole_tokens = dataclasses.asdict(Shape(1)), dataclasses.asdict(AttentionConfig(splits=1))
        entry = tuning.Entry(tuning.gpu_name(H100), "attention", "pallas", shape, whole_tokens, 1.0)
        tuning.save(tmp_path / "table.json", [entry])
        profile = with_attention_from(str(tmp_path / "table.json"))
    verdict = judge(profile, 8, 2.0)
    assert verdict.limit == (cause or "dense")
    faults = [found.cause for found in verdict.recommendations if found.is_fault and found.gain > 0.01]
    assert faults == ([cause] if cause else [])


def test_the_figures_are_those_worked_by_hand():
    times = {8: {"experts": 2, "dense": 3}, 40: {"experts": 6, "dense": 3}, 120: {"experts": 7, "dense": 5}}
    verdict = judge(with_times(times, device_kind="unknown"), 80, 3.6)
    assert dataclasses.astuple(verdict.parts["experts"]) == pytest.approx((6.5, 5.5, 0.0125, None))
    assert dataclasses.astuple(verdict.parts["dense"]) == pytest.approx((4, 2, 0.025, None))
    assert (verdict.step_ms, verdict.limit, verdict.kernels_at_ceiling) == (pytest.approx(10.5), "experts", None)
    assert verdict.tokens_per_s_per_gpu == pytest.approx(10 / 0.0105)
    assert verdict.price_per_million_tokens == pytest.approx(1.05)
    (doubling,) = verdict.recommendations  # 160 requests would take 7.5 + 6 ms
    assert (doubling.action, doubling.gain) == ("Run 160 requests at once", pytest.approx(2 * 10.5 / 13.5 - 1))


def test_a_falling_time_is_not_extrapolated_to_nothing():
    verdict = judge(with_times({8: {"dense": 3, "idle": 2}, 16: {"dense": 3, "idle": 1}}), 80, 2.0)
    assert verdict.parts["idle"].ms == 0.5


@pytest.mark.parametrize(("experts_ms", "at_ceiling"), [(7.4, True), (7.6, False)])
def test_the_ceiling_of_kernel_tuning(experts_ms, at_ceiling):
    """32 experts of 43 layers are 18.4 GB, or 6.13 ms. At 90% of that speed they take 6.81 ms, and 10% more is 7.50."""
    verdict = judge(with_times({8: {"experts": experts_ms}, 80: {"experts": experts_ms}}), 80, 2.0)
    assert verdict.parts["experts"].roofline_ms == pytest.approx(6.13, abs=0.005)
    assert verdict.kernels_at_ceiling is at_ceiling


def test_larger_experts_are_worth_converting():
    verdict = judge(with_times({8: {"experts": 14}, 80: {"experts": 14}}, weight_format="fp8"), 80, 2.0)
    (gain,) = (found.gain for found in verdict.recommendations if found.cause == "precision")
    assert gain == pytest.approx(14 / (14 - 11.59 + 6.13) - 1, abs=0.005)


def test_a_step_is_split_by_its_traced_kernels():
    traced = dict.fromkeys(PARTS, 0) | {"experts": 6, "dense": 2, "idle": 5}
    assert split_step(10, traced) == dict.fromkeys(PARTS, 0) | {"experts": 6, "dense": 2, "idle": 2}
    assert split_step(4, traced) == dict.fromkeys(PARTS, 0) | {"experts": 3, "dense": 1}
    with pytest.raises(ValueError, match="recorded no kernel"):
        split_step(4, trace.by_part([], {}))


def test_overlapping_kernels_share_their_time():
    names = "gemm_fp8_4096x4096", "grouped_mxfp4_4096x4096", "fusion_7", "ncclDevKernel_SendRecv"
    kernels = [trace.Kernel(name, start, 4) for name, start in zip(names, (0, 2, 10, 14), strict=True)]
    scopes = trace.scopes_of('%fusion.7 = f32[] fusion(), metadata={op_name="jit(step)/indexer/add"}')
    times = {part: us for part, us in trace.by_part(kernels, scopes).items() if us}
    assert times == {"dense": 3, "experts": 3, "idle": 4, "indexer": 4, "exchange": 4}


def test_a_trace_that_cannot_be_written_names_its_file(monkeypatch):
    def fail(folder, **_):  # A real failure would leave JAX's profiler unusable for the tests that follow.
        raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {folder}/host.xplane.pb; No space left on device")

    monkeypatch.setattr(jax.profiler, "trace", fail)
    with pytest.raises(OSError, match=r"xplane\.pb.*TMPDIR"):
        trace.trace(lambda: None)


def test_the_page_keeps_names_as_text_and_needs_no_other_file(monkeypatch):
    monkeypatch.setattr(report, "plot", lambda profile: b"")
    profile = dataclasses.replace(recorded(), model="<flash>")
    page = report.to_html(profile, judge(profile, 32, 2.0), 2.0)
    assert "&lt;flash&gt;" in page and "<flash>" not in page and page.count("src=") == page.count('src="data:') == 1


def test_a_full_disk_names_the_file_and_leaves_the_earlier_report(tmp_path, monkeypatch):
    (tmp_path / "out.json").write_text("earlier")
    (tmp_path / "out.html.partial").symlink_to("/dev/full")
    monkeypatch.setattr(report, "plot", lambda profile: b"")
    with pytest.raises(OSError, match=r"out\.html'") as caught:
        report.save(f"{tmp_path}/out", recorded(), judge(recorded(), 32, 2.0), gpu_price=2.0)
    assert caught.value.errno == errno.ENOSPC
    assert os.listdir(tmp_path) == ["out.json"] and (tmp_path / "out.json").read_text() == "earlier"


def test_the_command_profiles_a_real_step_and_finds_its_starved_cache(tmp_path, capsys):
    small = '{"num_hidden_layers": 1, "compress_ratios": [4], "hidden_size": 128, "o_groups": 1}'
    flags = ["--mesh=2", "--random_weights", f"--config_overrides={small}", "--max_batch_size=16", "--cache_tokens=512"]
    assert (
        in_process.run("dsv4jax.diagnose", *flags, "--batches=2,16", "--context=200", f"--output={tmp_path}/out") == 0
    )
    assert "KV cache headroom  0 more requests" in capsys.readouterr().out
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["verdict"]["batch"], saved["verdict"]["cache_requests"]) == (4, 4)
    profile = Profile.from_json(saved["profile"])
    assert [point.batch for point in profile.points] == [2, 16] and np.sum(profile.counts) > 0
    assert all(point.parts_ms[part] > 0 for point in profile.points for part in cost.PARTS)
    assert "data:image/png;base64,iVBOR" in (tmp_path / "out.html").read_text()


@pytest.mark.extra
@pytest.mark.parametrize(
    "flags", ["--mesh=2", "--one_rank_of=4 --exchange=all_gather", "--one_rank_of=4 --engram_tables=host"]
)
def test_the_command_profiles_v41(golden, flags, tmp_path):
    sizes = ["--max_batch_size=8", "--max_context=1024", "--context=300", "--batches=4,8", "--draft_tokens=0"]
    model = f"--model={golden('v41-tiny').folder}"
    assert in_process.run("dsv4jax.diagnose", model, *sizes, *flags.split(), f"--output={tmp_path}/out") == 0
    profile = Profile.from_json(json.loads((tmp_path / "out.json").read_text())["profile"])
    parts = [part for part in cost.PARTS if part != "exchange"]
    assert all(point.parts_ms[part] > 0 for point in profile.points for part in parts)
    as_if_on_a_gpu = judge(dataclasses.replace(profile, device_kind=H100.name), 8, 2.0)
    assert all(as_if_on_a_gpu.parts[part].roofline_ms > 0 for part in parts)


def test_one_rank_is_built_from_the_config_alone(monkeypatch):
    built = []
    with in_process.imported("dsv4jax.diagnose") as diagnose:

        def one_rank(config, ranks, backend, **_):
            built.append((config.num_hidden_layers, config.drafter, ranks))
            raise ValueError("far enough")

        monkeypatch.setattr(diagnose, "one_rank", one_rank)
        overrides = '--config_overrides={"num_hidden_layers": 3, "num_nextn_predict_layers": 1}'
        assert in_process.call(diagnose, "--model=flash", "--one_rank_of=8", overrides) == 1
    assert built == [(3, None, 8)]
