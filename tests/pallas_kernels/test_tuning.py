"""Tuning tables: their precedence, and that one from any earlier release opens."""

import dataclasses
import json
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from bench import tune
from pallas_kernels import gemm, tuning
from pallas_kernels.attention import AttentionConfig, Shape, describe, planner
from pallas_kernels.backend import H100, Backend
from pallas_kernels.gemm import planner as gemm_planner
from pallas_kernels.gemm.problem import Problem
from tests.pallas_kernels.gemm_support import abstract_weight

RELEASED = Path(__file__).parents[1] / "released/tuning.json"
# What that table says, and what a call gets without it.
TUNED = {"gemm stages": 3, "attention splits": 3}
DEFAULT = {"gemm stages": 4, "attention splits": 64}


def entry(shape, config, op="attention", kernel="pallas"):
    return tuning.Entry(tuning.gpu_name(H100), op, kernel, dataclasses.asdict(shape), dataclasses.asdict(config), 1.0)


def gemm_config(backend):
    """The config with which `matmul` launches the released table's GEMM."""
    kernel = "hopper" if backend.name == "pallas" else "triton"
    x, w = jax.ShapeDtypeStruct((1, 4096), jnp.bfloat16), abstract_weight("fp8", 1, 1536, 4096)
    with mock.patch(f"pallas_kernels.gemm.{kernel}.launch_gemm", side_effect=lambda x, *_, **__: x[:, :1536]) as launch:
        jax.eval_shape(lambda x, w: gemm.matmul(x, w, 0, backend=backend), x, w)
    return launch.call_args.kwargs["config"]


def choices(path):
    backend = Backend("pallas", H100, tuning_table=str(path))
    return {"gemm stages": gemm_config(backend).stages, "attention splits": describe(Shape(10), backend)[0].splits}


def released_copy(tmp_path, change=lambda entries: None):
    table = json.loads(RELEASED.read_text())
    change(table["entries"])
    path = tmp_path / "table.json"
    path.write_text(json.dumps(table))
    return path


@pytest.fixture(autouse=True)
def fresh_tables():
    """Some tests change the revisions, and with them what the shipped table holds."""
    yield
    tuning.load.cache_clear()
    tuning._configs_by_shape.cache_clear()


def test_the_first_release_s_table_applies_without_a_warning(caplog):
    assert choices(RELEASED) == TUNED
    assert choices(tuning.SHIPPED) == DEFAULT
    assert caplog.messages == []


def test_own_table_overrides_the_plan_for_its_shape_and_gpu_only(tmp_path, caplog):
    path = tmp_path / "table.json"
    tuning.save(path, [entry(Shape(3), AttentionConfig(4)), entry(Shape(5), AttentionConfig(2))])
    tuning.save(path, [entry(Shape(3), AttentionConfig(1))])

    def splits(tokens, gpu=H100):
        return describe(Shape(tokens), Backend("pallas", gpu, tuning_table=str(path)))[0].splits

    assert [splits(3), splits(5), splits(7)] == [1, 2, 64]
    assert len(json.loads(path.read_text())["entries"]) == 2 and caplog.messages == []
    assert splits(3, dataclasses.replace(H100, sm_count=60)) == 64
    (warning,) = caplog.messages
    assert warning.startswith(f"{path}: skipping") and "132 SMs" in warning and "60 SMs" in warning


def test_entries_of_a_changed_kernel_are_skipped_until_measured_again(tmp_path, monkeypatch, caplog):
    path = released_copy(tmp_path)
    with monkeypatch.context() as later_release:
        later_release.setitem(tuning.REVISIONS, ("attention", "pallas"), 2)
        assert choices(path) == TUNED | {"attention splits": 64}
        (warning,) = [message for message in caplog.messages if str(path) in message]
        assert "1 of its entries" in warning and "revision 1, and the kernel is at revision 2" in warning

        caplog.clear()
        tuning.save(path, [entry(Shape(10), AttentionConfig(5))])
        assert choices(path) == TUNED | {"attention splits": 5}
        assert str(path) not in caplog.text
    tuning.save(path, [])
    assert choices(path) == TUNED  # the earlier release still finds its own entry


@pytest.mark.parametrize(
    ("index", "change", "reason"),
    [
        (0, lambda e: e.update(note="mine"), "unknown fields ['note']"),
        (0, lambda e: e.pop("kernel"), "lacks the fields ['kernel']"),
        (0, lambda e: e.update(kernel="cutlass"), "no such kernel"),
        (0, lambda e: e.update(revision=9), "measured on revision 9"),
        (0, lambda e: e.update(revision=0), "has revision 0"),
        (0, lambda e: e.update(shape=[1, 2]), "shape = [1, 2], which is not of type dict"),
        (0, lambda e: e["shape"].update(m=1), "its shape has unknown fields ['m']"),
        (0, lambda e: e["shape"].pop("fill"), "its shape lacks the fields ['fill']"),
        (0, lambda e: e["config"].update(cluster=2), "its config has unknown fields ['cluster']"),
        (0, lambda e: e["config"].pop("slices"), "its config lacks the fields ['slices']"),
        (0, lambda e: e["config"].update(stages="3"), "stages = '3', which is not of type int"),
        (0, lambda e: e["config"].update(block_rows=12), "block_rows must be a multiple of 8"),
        (0, lambda e: e["config"].update(stages=30), "bytes of shared memory"),
        (1, lambda e: e["config"].update(key_block=32), "the Pallas kernel has the blocks"),
        (1, lambda e: e["config"].update(splits=0), "must be positive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_entry_is_skipped_with_one_warning_and_kept_on_saving(tmp_path, caplog, index, change, reason):
    path = released_copy(tmp_path, lambda entries: change(entries[index]))
    affected = list(TUNED)[index]
    for _ in range(2):
        assert choices(path) == TUNED | {affected: DEFAULT[affected]}
    (warning,) = caplog.messages
    assert str(path) in warning and reason in warning

    before = json.loads(path.read_text())["entries"]
    tuning.save(path, [entry(Shape(3), AttentionConfig(4))])
    assert json.loads(path.read_text())["entries"][:-1] == before


def test_triton_configs_that_may_not_fit_are_skipped(tmp_path, caplog):
    pytest.importorskip("jax_triton")
    problem, path = Problem("fp8", 1, 1, 1536, 4096), tmp_path / "table.json"
    too_deep = [
        entry(problem, gemm.Config(16, stages=30), "gemm", "triton"),
        entry(Shape(10), AttentionConfig(stages=30), "attention", "triton"),
    ]
    tuning.save(path, too_deep)
    backend = Backend("triton", H100, tuning_table=str(path))
    assert gemm_config(backend) == gemm_planner.plan("triton", problem, H100)
    assert describe(Shape(10), backend)[0] == planner.choose("triton", Shape(10), H100)
    assert ["bytes of shared memory" in message for message in caplog.messages] == [True, True]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_that_another_tool_saved_again_still_applies(tmp_path, encoding):
    table = json.loads(RELEASED.read_text().replace('"fill": 1.0', '"fill": 1'))
    path = tmp_path / "table.json"
    path.write_text(json.dumps(table, indent=2, sort_keys=True), encoding, newline="\r\n")
    assert choices(path) == TUNED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"version": 2, "entries": []}', "has version 2"),
        (b'{"version": 1}', "no list of entries"),
        (b"[]", "no version"),
        (b"{", "not a tuning table"),
        (b"\x80\x81", "not a tuning table"),
    ],
)
def test_other_files_are_refused_and_not_overwritten(tmp_path, content, message):
    path = tmp_path / "table.json"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        tuning.load(path)
    with pytest.raises(ValueError, match=message):
        tuning.save(path, [entry(Shape(3), AttentionConfig(4))])
    assert path.read_bytes() == content


def test_every_shipped_entry_is_current_and_can_run():
    entries = tuning.load(tuning.SHIPPED).values()
    assert len(entries) == len(json.loads(tuning.SHIPPED.read_text())["entries"])
    assert {entry.op for entry in entries} == {"attention", "gemm"}
    for entry in entries:
        if entry.op == "attention":
            assert AttentionConfig(**entry.config) == planner.choose(entry.kernel, Shape(**entry.shape), H100)
        else:
            problem, config = Problem(**entry.shape), gemm.Config(**entry.config)
            assert gemm_planner.rejection_reason(entry.kernel, problem, config, H100) is None


def test_sweep_discards_wrong_results_however_fast():
    errors = {1: 2e-3, 2: 1e-2, 3: float("nan"), 4: 2e-3}
    trials = [tune.Trial("attention", Shape(1), AttentionConfig(s), "", error, None) for s, error in errors.items()]
    (best,) = tune.fastest(trials, [9e-6, 1e-6, 1e-6, 5e-6], "pallas", H100)
    assert (best.config["splits"], best.us) == (4, 5.0)
