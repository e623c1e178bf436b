"""The verdict on profiles with a planted cause, and the command on a real step."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dsv4jax import Placement, cost
from dsv4jax.config import FLASH
from dsv4jax.diagnose import report, trace
from dsv4jax.diagnose.profile import Point, Profile, attention_fit
from dsv4jax.diagnose.verdict import judge
from pallas_kernels import tuning
from pallas_kernels.attention import AttentionConfig, Shape
from pallas_kernels.backend import H100, Backend

COSTS = cost.CostModel(FLASH, cost.GPUS["H100"])
WHOLE_TOKENS_US = 25  # a layer's attention with splits=1, as timed on an H100 from 1 to 32 tokens


def profile(skewed=False, table=None, cache_requests=2000, at_floor=False):
    """Flash on 8 H100s, with the cost model's times."""
    points = []
    for requests in (1, 4, 32, 128):
        work = COSTS.step(requests, 8192)
        seconds = {part: COSTS.floor(w) for part, w in work.items()} if at_floor else COSTS.seconds(work)
        parts = {part: 1e3 * s for part, s in seconds.items()} | {"idle": 0.0}
        fit = attention_fit(FLASH, Backend("pallas", H100, tuning_table=table), requests, 8192)
        if table and fit["splits"] == 1:
            parts["attention"] = max(parts["attention"], 43 * WHOLE_TOKENS_US / 1e3)
        points.append(Point(8 * requests, sum(parts.values()), parts, COSTS.touched(requests), fit))
    rng, weights = np.random.default_rng(0), 1 / np.arange(1, 257) if skewed else np.ones(256)
    counts = rng.multinomial(10**6, weights / weights.sum(), size=2).tolist()
    placement = Placement.in_order(2, 256, 8).experts.tolist()
    deployment = "<flash>", FLASH.to_json(), "mxfp4", H100.name, "pallas", 8, False, 8192, cache_requests * 8192
    return Profile(*deployment, points, placement, counts, True)


@pytest.fixture
def bad_table(tmp_path):
    shapes, whole = (dataclasses.asdict(Shape(tokens)) for tokens in (1, 4, 32)), dataclasses.asdict(AttentionConfig(1))
    entries = [tuning.Entry(tuning.gpu_name(H100), "attention", "pallas", shape, whole, 1.0) for shape in shapes]
    tuning.save(tmp_path / "table.json", entries)
    return str(tmp_path / "table.json")


@pytest.mark.parametrize("cause", [None, "skewed routing", "a bad split count", "a starved cache"])
def test_planted_causes_are_told_apart(cause, bad_table):
    plant = {
        "skewed routing": {"skewed": True},
        "a bad split count": {"table": bad_table},
        "a starved cache": {"cache_requests": 12},
    }
    verdict = judge(profile(**plant.get(cause, {})), 32, 2.0)
    assert verdict.limit == (cause or "experts")
    assert [lever.cause for lever in verdict.levers if lever.is_fault] == [cause] * bool(cause)
    assert [lever.gain for lever in verdict.levers] == sorted((lever.gain for lever in verdict.levers), reverse=True)


def test_the_figures_and_the_ceiling():
    verdict, step = judge(measured := profile(), 256, 3.6), measured.points[2].step_ms
    assert verdict.step_ms == pytest.approx(step) and verdict.tokens_per_s_per_gpu == pytest.approx(32e3 / step)
    assert verdict.price_per_million_tokens == pytest.approx(step / 32)
    assert all(p.ms == pytest.approx(p.fixed_ms + 256 * p.per_request_ms) for p in verdict.parts.values())
    assert verdict.kernels_at_ceiling is False and judge(profile(at_floor=True), 256, 3.6).kernels_at_ceiling is True


def test_the_recorded_h100_profile_has_no_fault_until_one_is_planted():
    recorded = Profile.from_json(json.loads((Path(__file__).parents[2] / "docs/diagnosis.json").read_text())["profile"])
    few = dataclasses.replace(recorded, counts=recorded.counts[:2], placement=recorded.placement[:2])  # to plan quickly
    plants = {
        "experts": {},
        "skewed routing": {"counts": profile(skewed=True).counts},
        "a starved cache": {"cache_tokens": 12 * 8192},
    }
    assert [judge(dataclasses.replace(few, **plant), 32, 2.0).limit for plant in plants.values()] == list(plants)


def test_the_page_keeps_names_as_text_and_needs_no_other_file():
    page = report.to_html(profile(), judge(profile(), 32, 2.0), 2.0)
    assert "&lt;flash&gt;" in page and "<flash>" not in page and page.count("src=") == page.count('src="data:') == 1


def test_overlapping_kernels_share_their_time():
    names = "gemm_fp8_4096x4096", "grouped_mxfp4_4096x4096", "fusion_7", "ncclDevKernel_SendRecv"
    kernels = [trace.Kernel(name, start, 4) for name, start in zip(names, (0, 2, 10, 14), strict=True)]
    scopes = trace.scopes_of('%fusion.7 = f32[] fusion(), metadata={op_name="jit(step)/indexer/add"}')
    times = {part: us for part, us in trace.by_part(kernels, scopes).items() if us}
    assert times == {"dense": 3, "experts": 3, "idle": 4, "indexer": 4, "exchange": 4}


def test_the_command_profiles_a_real_step_and_finds_its_starved_cache(tmp_path):
    small = '{"num_hidden_layers": 1, "compress_ratios": [4], "hidden_size": 128, "o_groups": 1}'
    command = [sys.executable, "-m", "dsv4jax.diagnose", "--mesh=2", "--random_weights", f"--config_overrides={small}"]
    command += ["--max_batch_size=16", "--batches=2,16", "--context=200", "--cache_tokens=512"]
    done = subprocess.run(
        [*command, "--compilation_cache_dir=", f"--output={tmp_path}/out"], capture_output=True, text=True
    )
    assert done.returncode == 0 and "it holds 4 of 200 tokens" in done.stdout, done.stderr
    saved = Profile.from_json(json.loads((tmp_path / "out.json").read_text())["profile"])
    for point in saved.points:
        assert all(point.parts_ms[part] > 0 for part in cost.PARTS)
        assert sum(point.parts_ms.values()) == pytest.approx(point.step_ms)
    assert "Levers" in (tmp_path / "out.html").read_text()
    with pytest.raises(ValueError, match="version 2"):
        Profile.from_json({"version": 2})
