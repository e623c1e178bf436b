import dataclasses

import jax.numpy as jnp
import pytest

from bench import tune
from pallas_kernels import tuning
from pallas_kernels.attention import AttentionConfig, make_schedule, planner
from pallas_kernels.attention.planner import Shape
from pallas_kernels.backend import H100, Backend


def entry(shape, config):
    fields = dataclasses.asdict(shape), dataclasses.asdict(config)
    return tuning.Entry(tuning.gpu_name(H100), "attention", "pallas", *fields, us=1.0)


def test_own_table_overrides_the_plan_for_its_shape_and_gpu_only(tmp_path):
    path = tmp_path / "table.json"
    tuning.save(path, [entry(Shape(3), AttentionConfig(4)), entry(Shape(5), AttentionConfig(1))])
    tuning.save(path, [entry(Shape(3), AttentionConfig(1))])

    def is_cut(tokens, gpu=H100):
        backend, sizes = Backend("pallas", gpu, tuning_table=str(path)), {"window": 128, "compressed": 512}
        return make_schedule(jnp.zeros(tokens, jnp.int32), heads=64, width=512, **sizes, backend=backend) is not None

    assert not is_cut(3) and not is_cut(5)
    assert is_cut(7) and is_cut(3, dataclasses.replace(H100, sm_count=60))


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"version": 0, "entries": []}', "version 0"), ("{", "not a tuning table"), ("[]", "not a tuning table")],
)
def test_stale_or_broken_tables_are_refused(tmp_path, text, message):
    (path := tmp_path / "table.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        tuning.load(path)


def test_shipped_attention_configs_are_still_candidates():
    entries = [entry for entry in tuning.load(tuning.SHIPPED).values() if entry.op == "attention"]
    assert entries
    for entry in entries:
        assert AttentionConfig(**entry.config) in planner.candidates(entry.kernel, Shape(**entry.shape), H100)


def test_sweep_discards_wrong_results_however_fast():
    errors = {1: 2e-3, 2: 1e-2, 3: float("nan"), 4: 2e-3}
    trials = [tune.Trial("attention", Shape(1), AttentionConfig(s), "", error, None) for s, error in errors.items()]
    (best,) = tune.fastest(trials, [9e-6, 1e-6, 1e-6, 5e-6], "pallas", H100)
    assert (best.config["splits"], best.us) == (4, 5.0)
