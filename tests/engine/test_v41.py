"""The engine on DeepSeek-V4.1: whatever the schedule, the logits are those of one pass over the whole sequence.

By default the model is a small one, with its layers arranged unlike the release's, and that pass is `model(tokens)`.
The extra cases run `v41-tiny` against the reference program.
"""

import functools
import json
from typing import NamedTuple

import jax
import numpy as np
import pytest

import dsv4jax
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.engine.runner.sizing import plan_limits
from dsv4jax.model.engram_tables import HostTable
from tests.engine.test_speculation import Rigged, compare, run
from tests.golden import make_checkpoint_v41
from tests.golden.case import HERE, NARROW, relative_errors
from tests.support.recorder import Recorder

pytestmark = pytest.mark.xdist_group("v41")
extra = functools.partial(pytest.param, marks=pytest.mark.extra)

CHUNK = 32
POISON_TOKEN = 255  # what `poison` leaves among the cached token ids
SMALL = NARROW | {
    "index_n_heads": 8,
    "hc_sinkhorn_iters": 3,
    "sliding_window": 8,
    "num_hidden_layers": 3,
    "compress_ratios": [1, 2, 2],
    "kv_source_layer_ids": [0, 1],
    "index_source_layer_ids": [0, 1, 2],
    "candidate_source_layer_id": 1,
    "engram_layer_ids": [0, 2],
    "num_nextn_predict_layers": 1,
    "dspark_target_layer_ids": [1, 2],
    "dspark_n_routed_experts": 4,
}


class Served(NamedTuple):
    runner: Rigged
    tokens: np.ndarray
    logits: np.ndarray
    drafts: dict[int, list[int]]  # the greedy draft tokens at some positions, given the token that follows

    def recorder(self, **limits):
        """Its engine lets no token skip, unless `limits` say otherwise, so that every logit can be compared."""
        limits = {"upper_reach": 0} | limits
        return Recorder(self.runner.executor.model, self.runner, padding_token=POISON_TOKEN, **limits)

    def error(self, logits, first=0):
        return relative_errors(logits, self.logits[first : first + len(logits)]).max()

    def others(self, *lengths):
        return [np.random.default_rng(length).choice(self.tokens, length).tolist() for length in lengths]


CASES = [("small", 1, "host"), extra(("small", "2x2", "devices")), extra(("v41-tiny", 2, "host"))]


def write_small(folder):
    recipe = json.loads((HERE / "v41-tiny.json").read_text())
    recipe["config"]["text_config"] |= SMALL
    make_checkpoint_v41.write(recipe, folder)
    return folder


@pytest.fixture(scope="module", params=CASES, ids=lambda case: "-".join(map(str, case)))
def served(request, golden, tmp_path_factory):
    name, mesh, tables = request.param
    stored = golden("v41-tiny").stored
    folder = write_small(tmp_path_factory.mktemp(name)) if name == "small" else golden(name).folder
    model = dsv4jax.load(folder, mesh, "float32", False, "xla", weight_format="dense", engram_tables=tables)
    limits = plan_limits(model.setup, 3, 1024, CHUNK, 2048, 5, token_buckets=[CHUNK], prefill_skipping=True)
    runner = Rigged(model, limits)
    runner.proposer.buckets = runner.proposer.buckets[-1:]
    tokens = stored["tokens"][:300]
    if name == "small":
        out = model(tokens[None], return_drafts=True)
        drafts = {position: np.asarray(out.draft_logits)[0, position].argmax(-1).tolist() for position in (6, 280)}
        return Served(runner, tokens, np.asarray(out.logits)[0], drafts)
    drafts = dict(zip(stored["draft_positions"][:2].tolist(), stored["draft_tokens"][:2, 1:].tolist(), strict=True))
    return Served(runner, tokens, stored["logits"], drafts)


@pytest.mark.parametrize(("chunk_size", "length"), [(1, 12), (3, 20), (31, 140), extra(1, 260)])
def test_any_chunk_size(served, chunk_size, length):
    """Odd chunks end inside a pair, and chunks under 4 tokens inside an n-gram."""
    _, (logits,) = served.recorder(chunk_size=chunk_size).run([served.tokens[:length]])
    assert len(logits) == length and served.error(logits) < 1e-4


def test_a_batch_and_a_prefix_hit_after_other_traffic(served):
    recorder = served.recorder()
    prompts = [*served.others(7), [*served.tokens[:256], 5], *served.others(1, 2, 33), served.tokens[:35]]
    _, logits = recorder.run(prompts, max_tokens=2)
    assert all(np.isfinite(x).all() for x in logits)
    assert served.error(logits[1][:256]) < 1e-4 and served.error(logits[-1][:35]) < 1e-4

    (result,), (logits,) = recorder.run([served.tokens])
    assert result.cached_tokens == 256 and served.error(logits, first=256) < 1e-4


def test_skipping_changes_neither_a_reply_nor_the_next_turn(served):
    """What the skipped positions leave in the upper layers' windows is NaN here."""
    reach = served.runner.limits.upper_reach
    boundary = (reach + 128 + CHUNK) // 256 * 256 + 256
    long, short = served.others(boundary + 9, 3)
    runs = []
    for recorder in (served.recorder(), served.recorder(upper_reach=reach)):
        _, (first, beside) = recorder.run([long[:-8], short], max_tokens=4)
        (result,), (second,) = recorder.run([long])
        assert result.cached_tokens == boundary
        runs.append(np.concatenate([first[boundary - 128 :], beside, second]))
    assert not first[0].any()
    assert relative_errors(*runs).max() < 1e-4


@pytest.mark.extra
def test_a_split_prompt_skips_too(tmp_path):
    model = dsv4jax.load(write_small(tmp_path), 2, "float32", False, "xla", drafter=False, weight_format="dense")
    runner = DeviceRunner(
        model, plan_limits(model.setup, 4, 1024, 132, 4096, context_parallel=True, prefill_skipping=True)
    )
    runner.buckets = [0]  # Every step is a context-parallel one.
    tokens = np.random.default_rng(0).integers(320, size=800)
    expected = np.asarray(model(np.tile(tokens, (2, 1))).logits)[0]
    recorder = Recorder(model, runner)
    _, (_, logits) = recorder.run([tokens[:2], tokens[:790]], max_tokens=3)
    assert recorder.slices and not logits[:256].any()
    assert relative_errors(logits[640:790], expected[640:790]).max() < 1e-4
    (result,), (logits,) = recorder.run([tokens])
    assert result.cached_tokens == 768 and relative_errors(logits, expected[768:]).max() < 1e-4


@pytest.mark.extra
def test_a_saved_adapter_on_the_new_matrices_is_served_beside_tables_in_host_memory(tmp_path):
    model = dsv4jax.load(write_small(tmp_path / "model"), 1, "float32", False, "xla", engram_tables="host")
    untrained = dsv4jax.add_lora(
        model, 2, ["engram.wkv", "attn.long_range.2.projection", "attn.long_range.2.index_wq_b"]
    )
    tuned = jax.tree.map(lambda leaf: leaf, untrained)
    for linear in (tuned.engram.wkv, tuned.attn.long_range["2"].projection):
        linear.lora_b[...] += 0.1 * np.random.default_rng(0).standard_normal(linear.lora_b.shape, np.float32)
    dsv4jax.save_adapter(tuned, tmp_path / "adapter")
    tokens = list(range(20, 40))
    expected = jax.nn.log_softmax(tuned([tokens]).logits[0])[np.arange(19), tokens[1:]]

    engine = dsv4jax.Engine(untrained, 1, 256, 8)
    engine.warm_up(cache_dir=tmp_path / "programs")
    params = dsv4jax.SamplingParams(1, prompt_logprobs=0)
    (before,) = engine.generate([tokens], params)
    engine.update_weights(dsv4jax.load_adapter(untrained, tmp_path / "adapter"))
    (after,) = engine.generate([tokens], params)
    np.testing.assert_allclose(after.prompt_logprobs, expected, atol=1e-3)
    assert np.abs(np.array(before.prompt_logprobs) - expected).max() > 0.01


def test_the_drafts(served):
    for position, expected in served.drafts.items():
        *prompt, following = served.tokens[: position + 2].tolist()
        run(served.runner, [prompt], True, max_tokens=8, temperature=0, logit_bias={following: 100})
        assert [served.runner.drafted[position, column] for column in range(5)] == expected


@pytest.mark.parametrize("wrong", [(126, 127, 130), extra((128, 129))])
def test_rejected_drafts_leave_no_trace_in_pairs_or_ngrams(served, wrong):
    below_256 = dict.fromkeys(range(256, 320), -100)  # The rig's drafts are taken modulo 256.
    compare(served.runner, served.others(124), wrong, max_tokens=12, temperature=0, logit_bias=below_256)


@pytest.mark.extra  # A preempted request resumes as a prefix hit does.
def test_preemption_changes_nothing(served):
    prompts = served.others(*range(507, 507 + 2 * served.runner.limits.dp_size))  # Two fill a rank's pages.
    expected, _ = run(served.runner, prompts, False, max_tokens=10)
    results, stats = run(served.runner, prompts, True, pages=4, max_tokens=10)
    assert stats.preemptions_total > 0
    for result, reference in zip(results, expected, strict=True):
        assert result.token_ids == reference.token_ids
        np.testing.assert_allclose(result.logprobs, reference.logprobs, atol=1e-3)


def test_new_weights_must_keep_the_tables_in_host_memory(served):
    model = served.runner.executor.model
    served.runner.executor.weights.check_fits(model)
    table = model.engram.tables[str(min(model.config.engram_rows))]
    table.set_value(HostTable(table.get_value()))
    with pytest.raises(ValueError, match="tables in host memory cannot be replaced"):
        served.runner.executor.weights.check_fits(model)
