"""Planning a placement, keeping it in a file, and applying it to a running engine."""

import json
import threading
from unittest import mock

import jax
import numpy as np
import pytest

import dsv4jax
from bench import balance
from dsv4jax import Placement
from dsv4jax.checkpoint import safetensors
from dsv4jax.parallel.balance import imbalance, plan_placement

pytestmark = pytest.mark.xdist_group("placement")


def shuffled(layers, experts, devices, places, seed):
    """With a copy of expert 0 on two more places, and the other spare places empty."""
    rng, ids = np.random.default_rng(seed), [*range(experts), 0, 0] + [-1] * (devices * places - experts - 2)
    return Placement(np.stack([rng.permutation(ids) for _ in range(layers)]).reshape(layers, devices, places))


@pytest.mark.parametrize("kind", ["zipf", "clustered"])
def test_a_plan_levels_traffic_that_it_has_not_seen(kind):
    traffic = getattr(balance.Traffic, kind)(np.random.default_rng(7))
    row = balance.placement_row(kind, traffic, traffic, spares=2, tokens=8000)
    assert row["before"] > 1.5 and row["after"] <= 1.1 and row["decode_cost_after"] < 1.03 * row["decode_cost_before"]


def test_a_plan_levels_the_experts_touched_as_well_as_the_tokens():
    counts = np.array([[100] * 8 + [400] * 2 + [0] * 6])  # each half has 800 tokens, over 8 experts or over 2
    before = imbalance(Placement.in_order(1, 16, 2), counts, k=1, batch=32)[0]
    after = imbalance(plan_placement(counts, 2, 8, k=1, batch=32), counts, k=1, batch=32)[0]
    assert before[0] > 1.4 and before[1] == pytest.approx(1, abs=0.01) and after.max() < 1.02


@pytest.mark.parametrize("seed", range(4))
def test_routes_share_tokens_evenly_and_describe_the_placement(seed):
    placement = shuffled(3, 16, 4, 6, seed)
    routes = placement.routes()
    np.testing.assert_array_equal(Placement.from_routes(routes, 4, 6).experts, placement.experts)
    assert np.unique(routes[0, 0], return_counts=True)[1].tolist() == [8, 8, 8]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_opens_however_an_editor_saved_it(tmp_path, encoding):
    placement = Placement(shuffled(2, 8, 2, 6, 0).experts, np.arange(16).reshape(2, 8))
    placement.save(file := tmp_path / "placement.json")
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), encoding, newline="\r\n")
    np.testing.assert_equal(vars(Placement.load(file)), vars(placement))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2, "experts": []}', "version 2"),
        ('{"version": 1, "experts": [[[0, 0], [2, 3]]]}', "expert 1 of layer 0 has 0 slots"),
        ('{"version": 1, "experts": [[[0, 1], [2, 99]]]}', "not 0 to 99"),
        ('{"version": 1, "experts": [[[0, 1.5]]]}', "must be integers"),
        ('{"version": 1, "experts": [[[0, 1], [2]]]}', "not a usable placement"),
        ('{"version": 1, "experts": [[[0, 1]]], "counts": [[1]]}', r"counts must be \[1, 2\]"),
        ('{"version": 1, "experts": [[[0', "not a usable placement"),
        ("[]", "a JSON object"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, message):
    (file := tmp_path / "placement.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        Placement.load(file)


@pytest.fixture(scope="module")
def served(golden, tmp_path_factory):
    shuffled(3, 16, 4, 5, 0).save(file := tmp_path_factory.mktemp("placement") / "start.json")
    options = {"drafter": False, "spare_experts": 2, "placement": file}
    model = dsv4jax.load(golden("tiny-nvfp4").folder, "2x2", "float32", False, "xla", **options)
    engine = dsv4jax.Engine(model, 4, 256, 8, admission="routing")
    engine.warm_up()
    return model, engine


def test_a_placement_from_a_file_gives_the_reference_answers_and_is_counted(golden, served):
    (_, engine), case = served, golden("tiny-nvfp4")
    before = engine.expert_counts(), engine.device_loads()
    (result,) = engine.generate([case.tokens[:48].tolist()], dsv4jax.SamplingParams(1, prompt_logprobs=0))
    expected = np.asarray(jax.nn.log_softmax(case.stored["logits"]))[np.arange(47), case.tokens[1:48]]
    np.testing.assert_allclose(result.prompt_logprobs, expected, atol=1e-3)
    counts, loads = engine.expert_counts() - before[0], engine.device_loads() - before[1]
    assert counts.sum(1).tolist() == loads.sum(1).tolist() == [48 * 4] * 3
    assert (np.abs(engine.placement.spread(counts).sum(2) - loads) <= counts[:, :1]).all()  # only copies are uncertain


def test_experts_move_amid_requests_with_no_compilation(served):
    model, engine = served
    prompts, params = [[5 + i] * 6 for i in range(4)], dsv4jax.SamplingParams(5, seed=0, ignore_eos=True, logprobs=0)
    expected, results, moves = engine.generate(prompts, params), [], 0
    thread = threading.Thread(target=lambda: results.extend(engine.generate(prompts, params)))
    with mock.patch("jax._src.compiler.backend_compile_and_load", side_effect=AssertionError("compiled")):
        thread.start()
        while thread.is_alive():
            engine.place_experts(placement := shuffled(3, 16, 4, 6, moves := moves + 1))
    assert moves > 1 and [r.token_ids for r in results] == [r.token_ids for r in expected]
    np.testing.assert_allclose([r.logprobs for r in results], [r.logprobs for r in expected], atol=1e-3)
    np.testing.assert_array_equal(model.ffn.placement.experts, placement.experts)

    engine.generate([list(range(i, i + 60)) for i in range(4)], dsv4jax.SamplingParams(1))
    lopsided = np.pad(np.argsort(-engine.expert_counts()), ((0, 0), (0, 8)), constant_values=-1).reshape(3, 4, 6)
    engine.place_experts(Placement(lopsided))
    planned = engine.rebalance()
    assert imbalance(planned, planned.counts, 4, 4)[:, 1].max() < 1.1 and engine.rebalance() is None
    np.testing.assert_array_equal(engine.placement.experts, planned.experts)


def test_an_update_swaps_packed_experts_and_a_later_move_takes_the_new_ones(served):
    model, engine = served
    request = [[5] * 6], dsv4jax.SamplingParams(1, temperature=0, prompt_logprobs=0)
    (before,) = engine.generate(*request)

    def changed(path, leaf):
        reverse_rows = "ffn.w2" in jax.tree_util.keystr(path, simple=True, separator=".")
        return np.asarray(leaf)[:, :, ::-1] if reverse_rows else np.asarray(leaf)

    engine.update_weights(jax.tree.map_with_path(changed, model))
    (updated,) = engine.generate(*request)
    engine.place_experts(shuffled(3, 16, 4, 6, 0))
    (moved,) = engine.generate(*request)
    engine.update_weights(model)
    assert np.abs(np.subtract(updated.prompt_logprobs, before.prompt_logprobs)).max() > 0.1
    np.testing.assert_allclose(moved.prompt_logprobs, updated.prompt_logprobs, atol=1e-3)
    assert engine.generate(*request) == [before]


def test_a_placement_that_does_not_fit_is_refused(served):
    with pytest.raises(ValueError, match=r"\(3, 16, 2\), not \(3, 16, 4\)"):
        served[1].place_experts(Placement.in_order(3, 16, 2))
    with pytest.raises(ValueError, match="needs 7 expert slots"):
        served[1].place_experts(shuffled(3, 16, 4, 7, 0))


def test_a_save_puts_the_experts_back_in_order(golden, served, tmp_path):
    dsv4jax.save(served[0], tmp_path, "safetensors")
    saved, released = (safetensors.read_headers(folder) for folder in (tmp_path, golden("tiny-nvfp4").folder))
    assert len(saved) > 3 * 16 * 9 and all(saved[n].read().tobytes() == released[n].read().tobytes() for n in saved)
