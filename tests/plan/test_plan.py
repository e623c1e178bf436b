"""The cost model, the planner, and the pages that quote them."""

import subprocess
import sys

import pytest

from bench import report
from dsv4jax.config import FLASH, PRO
from dsv4jax.cost import GPUS, CostModel
from dsv4jax.plan.capacity import forecast, largest_batch, recommend


@pytest.mark.parametrize(("batch", "touched", "gigabytes"), [(8, 5.5, 11.0), (80, 27.2, 23.5), (1024, 32.0, 27.9)])
def test_flashs_bytes_a_step(batch, touched, gigabytes):
    costs = CostModel(FLASH, GPUS["H100"])
    assert costs.touched(batch / 8) == pytest.approx(touched, abs=0.05)
    assert sum(work.bytes for work in costs.step(batch / 8, 8192).values()) / 1e9 == pytest.approx(gigabytes, abs=0.1)


def test_it_predicts_recorded_steps_at_batch_sizes_that_it_was_not_fitted_on():
    rows = {case: row for case, row in report.read("step").items() if row["held_out"] and not case.endswith("/xla")}
    assert len(rows) >= 5
    for case, row in rows.items():
        assert report.predicted_us(case) == pytest.approx(row["us"], rel=0.15)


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
    assert 0 < 3 * fast.exchange_s < slow.exchange_s and fast.floor_s < fast.step_s < slow.step_s


@pytest.mark.parametrize(
    ("flags", "status", "text"),
    [
        ("--gpu=H200 --batch=64 --requests_per_s=9", 0, "are modelled, and so is the H200"),
        ("--mesh=7", 1, "do not divide"),
    ],
)
def test_the_command(flags, status, text):
    done = subprocess.run([sys.executable, "-m", "dsv4jax.plan", *flags.split()], capture_output=True, text=True)
    assert done.returncode == status and text in done.stdout + done.stderr


def test_the_docs_tables_are_current():
    pages = [page.read_text("utf-8") for page in (report.ROOT / "docs").glob("*.md")]
    assert pages == [report.render(page) for page in pages]
