import dataclasses
from pathlib import Path

import pytest

import dsv4jax
from dsv4jax import cost
from dsv4jax.checkpoint.load import make_context, open_checkpoint
from dsv4jax.config import FLASH
from dsv4jax.engine.runner.sizing import plan_limits
from dsv4jax.engine.scheduler.draft_length import DraftLength

WITH_MTP = dataclasses.replace(FLASH, num_nextn_predict_layers=1)


def on_eight_h100s(acceptance):
    costs = cost.CostModel(WITH_MTP, cost.GPUS["H100"])
    length = DraftLength(3, lambda requests, drafts: sum(costs.seconds(costs.round(requests, 8192, drafts)).values()))
    for trial in range(1000):
        for depth in (1, 2, 3):
            length.record(depth, trial % 20 < 20 * acceptance)
    return length


def test_the_length_falls_with_acceptance_and_with_load():
    by_acceptance = [on_eight_h100s(rate).choose(1, 3) for rate in (0.95, 0.5, 0.05)]
    assert by_acceptance[0] == 3 and 0 < by_acceptance[1] < 3 and by_acceptance[2] == 0
    assert on_eight_h100s(0.5).choose(512, 3) == 0 and on_eight_h100s(0.95).choose(1, 1) == 1


def test_a_drafter_that_was_given_up_gets_another_chance():
    length = on_eight_h100s(0.0)
    choices = [length.choose(1, 3) for _ in range(3000)]
    assert not any(choices[:100]) and any(choices)


@pytest.mark.parametrize(
    ("config", "drafts", "message"), [(FLASH, 1, "no drafter"), (WITH_MTP, 9, "at most 8"), (WITH_MTP, -1, "not -1")]
)
def test_impossible_lengths_are_refused(config, drafts, message):
    with pytest.raises(ValueError, match=message):
        plan_limits(make_context(config, 1, "bfloat16", True, "xla"), None, None, None, None, drafts)


def test_a_checkpoint_without_a_drafter_says_so():
    with pytest.raises(ValueError, match="has no drafter"):
        dsv4jax.load(Path(__file__).parents[1] / "golden/transformers/default", quantize_cache=False, drafter=True)


@pytest.mark.parametrize(
    ("source", "layers", "drafter", "expected"),
    [("nano", 0, None, None), ("nano", 1, False, None), ("flash", 1, None, "mtp"), ("flash", 0, None, None)],
)
def test_an_override_asks_for_the_drafter_or_declines_it(source, layers, drafter, expected):
    overrides = {"num_nextn_predict_layers": layers}
    setup, _, _ = open_checkpoint(source, 1, "bfloat16", True, "xla", source == "flash", overrides, drafter)
    assert setup.config.drafter == expected
