"""The cost model and its fit, the planner, and the pages that quote them."""

import json
import runpy
from pathlib import Path

import pytest

from bench import fit, report
from bench.step_cases import FITTED, HELD_OUT
from dsv4jax.config import FLASH, PRO
from dsv4jax.cost import GPUS, H100_CALIBRATION, Calibration, CostModel, hardware
from dsv4jax.plan.capacity import forecast, largest_batch, recommend
from tests.support import in_process

PLANTED = Calibration(launch_s=3.75e-6, flops_share=0.625, indexer_flops_share=0.125)


@pytest.mark.parametrize(("batch", "touched", "gigabytes"), [(8, 5.5, 11.0), (80, 27.2, 23.5), (1024, 32.0, 27.9)])
def test_flashs_bytes_a_step(batch, touched, gigabytes):
    costs = CostModel(FLASH, GPUS["H100"])
    assert costs.touched(batch / 8) == pytest.approx(touched, abs=0.05)
    assert sum(work.bytes for work in costs.step(batch / 8, 8192).values()) / 1e9 == pytest.approx(gigabytes, abs=0.1)


def test_the_constants_are_the_fit_to_the_recorded_steps():
    assert fit.fit(fit.measured()) == H100_CALIBRATION, "run python -m bench.fit"


def test_the_fit_recovers_planted_constants_from_the_fitted_cases_alone():
    assert fit.fit({case: fit.predicted(case, PLANTED) for case in FITTED}) == PLANTED


def test_the_fit_is_written_into_the_cost_model(tmp_path):
    file = tmp_path / "hardware.py"
    file.write_text(fit.with_calibration(Path(hardware.__file__).read_text("utf-8"), PLANTED), "utf-8")
    assert runpy.run_path(str(file))["H100_CALIBRATION"] == PLANTED


@pytest.mark.parametrize("case", HELD_OUT)
def test_it_predicts_a_recorded_step_that_it_was_not_fitted_to(case):
    assert case not in FITTED
    assert fit.predicted(case).step_s == pytest.approx(fit.measured()[case].step_s, rel=0.15)


def test_what_fits():
    def most(config, gpu, devices, context=8192):
        return largest_batch(CostModel(config, GPUS[gpu], devices), context)

    assert most(PRO, "H100", 8) == most(FLASH, "H100", 2) == 0 < most(PRO, "B200", 8)
    assert 8 <= most(FLASH, "H100", 8, 2**20) < 128 < 1024 < most(FLASH, "H100", 8)


def test_the_tensor_axis_is_for_few_requests_and_for_weights_that_do_not_fit():
    assert [recommend(CostModel(FLASH, GPUS["H100"]), batch, 8192) for batch in (1, 4096)] == ["1x8", "8x1"]
    assert largest_batch(CostModel(PRO, GPUS["H100"], 16), 8192) == 0
    assert recommend(CostModel(PRO, GPUS["H100"], 16), 1, 8192) == "1x16"


def test_a_slower_link_shows_in_the_exchange():
    fast, slow = (forecast(CostModel(FLASH, GPUS[gpu]), 1024, 8192, 7168) for gpu in ("H100", "RTX PRO 6000"))
    assert 0 < 3 * fast.exchange_s < slow.exchange_s and fast.roofline_s < fast.step_s < slow.step_s


@pytest.mark.parametrize(
    ("flags", "status", "text"),
    [
        ("--gpu=H200 --batch=64 --requests_per_s=9", 0, "are modelled, and so is the H200"),
        ("--model=pro --mesh=16", 2, "--mesh 1x16 does"),
        ("--mesh=7", 1, "do not divide"),
        ("--output_tokens=8192", 1, "leaves no prompt"),
        ("--revision=main", 1, "needs a Hugging Face id"),
    ],
)
def test_the_command(flags, status, text, capsys):
    assert in_process.run("dsv4jax.plan", *flags.split()) == status
    assert text in "".join(capsys.readouterr())


def test_the_command_reads_the_config_of_the_revision(tmp_path, monkeypatch, capsys):
    (tmp_path / "config.json").write_text(json.dumps(PRO.to_json()))

    def fetch(source, revision, *patterns):
        assert (source, revision) == ("owner/name", "v2")
        return tmp_path

    monkeypatch.setattr("dsv4jax.checkpoint.metadata.fetch", fetch)
    assert in_process.run("dsv4jax.plan", "--model=owner/name", "--revision=v2") == 2
    assert "131.6 GB of weights" in capsys.readouterr().out


def test_the_docs_tables_are_current():
    pages = {page: page.read_text("utf-8") for page in report.pages()}
    assert any("<!-- end -->" in text for text in pages.values())
    stale = [page.name for page, text in pages.items() if report.render(text) != text]
    assert not stale, "run python -m bench.report"
