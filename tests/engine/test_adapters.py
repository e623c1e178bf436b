"""Several adapters in one engine: each request gets what the model with its adapter alone would give."""

from unittest import mock

import jax
import numpy as np
import pytest

import dsv4jax
from dsv4jax.engine.runner.compiler import Compiler
from dsv4jax.model.lora import Adapter, adaptable, adapters_of, with_adapters
from tests.support.small import SMALL_NANO

pytestmark = pytest.mark.xdist_group("adapters")

PROMPT = np.random.default_rng(0).integers(256, size=260).tolist()
TARGETS = ["attn.wq_b", "attn.wo_a", "attn.wo_b", "ffn.shared_w13", "ffn.w2", "ffn.w13", "head"]
NARROW = SMALL_NANO | {"num_attention_heads": 2, "index_n_heads": 2, "sliding_window": 8}


def tune(model, targets, seed, rank=2):
    rng = np.random.default_rng(seed)
    fresh = adapters_of(dsv4jax.add_lora(model, rank, targets, seed, alpha=3))
    trained = {path: a._replace(b=0.1 * rng.standard_normal(a.b.shape, np.float32)) for path, a in fresh.items()}
    return with_adapters(model, trained)


def params(adapter, **options):
    return dsv4jax.SamplingParams(4, seed=0, ignore_eos=True, logprobs=0, adapter=adapter, **options)


def assert_is_from(tuned, result, *, like):
    """Compares with `tuned`, whose adapters are padded to those of `like` so that all comparisons share a program."""
    own = adapters_of(tuned)
    padded = {}
    for path, full in adapters_of(like).items():
        a, b = np.zeros(full.a.shape, np.float32), np.zeros(full.b.shape, np.float32)
        if path in own:
            rank = own[path].a.shape[-2]
            a[..., :rank, :], b[..., :rank] = np.asarray(own[path].a) * float(own[path].alpha) / rank, own[path].b
        padded[path] = Adapter(a, b, a.shape[-2])
    tokens = PROMPT + result.token_ids
    out = with_adapters(tuned, padded)([tokens[:-1]], return_selections=result.selections is not None)
    if result.selections is not None:
        np.testing.assert_array_equal(np.sort(result.selections), np.sort(out.selections[0]))
    expected = np.asarray(jax.nn.log_softmax(out.logits[0]))[np.arange(len(tokens) - 1), tokens[1:]]
    found = [*(result.prompt_logprobs or ()), *result.logprobs]
    np.testing.assert_allclose(found, expected[-len(found) :], atol=1e-3)


@pytest.fixture(scope="module")
def models():
    overrides = NARROW | {"compress_ratios": [0, 0]}
    options = {"random_weights": True, "config_overrides": overrides, "weight_format": "dense", "drafter": False}
    base = dsv4jax.load("nano", 2, "float32", False, "xla", **options)
    return {None: base, "full": tune(base, TARGETS, 1), "slim": tune(base, TARGETS[-2:], 2, rank=1)}


@pytest.fixture(scope="module")
def engine(models):
    adapters = {name: model for name, model in models.items() if name}
    return dsv4jax.Engine(models[None], 4, 512, 64, token_buckets=[64], adapters=adapters, max_adapters=3)


def test_requests_in_one_batch_keep_to_their_own_adapters_and_cached_prefixes(models, engine):
    names = ["full", None, "slim", "full"]
    results = engine.generate([PROMPT] * 4, [params(name, prompt_logprobs=0) for name in names])
    for name, result in zip(names, results, strict=True):
        assert_is_from(models[name], result, like=models["full"])
    assert len({result.logprobs[0] for result in results[:3]}) == 3

    engine.drop_prefix_cache()
    for name, cached in zip(names, [0, 0, 0, 256], strict=True):
        (result,) = engine.generate([PROMPT], params(name))
        assert result.cached_tokens == cached
        assert_is_from(models[name], result, like=models["full"])


def test_adapters_come_and_go_without_compiling(models, engine):
    def check(name, tuned):
        assert_is_from(tuned, engine.generate([PROMPT], params(name))[0], like=models["full"])

    check("full", models["full"])
    with mock.patch.object(Compiler, "trace", side_effect=AssertionError("compiled")):
        engine.update_weights(models["full"], adapter="third")
        check("third", models["full"])
        engine.update_weights(models["slim"], adapter="third")
        engine.update_weights(models[None])
        check("third", models["slim"])
        assert engine.adapters == ("full", "slim", "third")

        # An open request keeps its adapter's place, even once the name is gone.
        pieces = []
        engine.submit(PROMPT, params("third"), pieces.append)
        engine.unload_adapter("third")
        with pytest.raises(dsv4jax.InvalidRequest, match="'third' is not served; the engine has 'full', 'slim'"):
            engine.generate([PROMPT], params("third"))
        with pytest.raises(ValueError, match="room for 3 adapters"):
            engine.update_weights(models["full"], adapter="fourth")
        (slim,) = engine.generate([PROMPT], dsv4jax.SamplingParams(12, seed=0, ignore_eos=True, adapter="slim"))
        assert pieces[-1].finish_reason and [t for piece in pieces for t in piece.token_ids] == slim.token_ids[:4]
        engine.update_weights(models["full"], adapter="fourth")
        check("fourth", models["full"])
        engine.unload_adapter("fourth")


def test_what_does_not_fit_is_refused_by_name(models, engine):
    base = models[None]
    for model, message in [
        (tune(base, ["head"], 0, rank=3), "rank 3 on head, .* room for rank 2"),
        (tune(base, ["ffn.gate"], 0), "ffn.gate, .* room for rank 0"),
        (base, "has no adapters"),
    ]:
        with pytest.raises(ValueError, match=message):
            engine.update_weights(model, adapter="new")
    assert engine.adapters == ("full", "slim")
    for model, options, message in [
        (models["full"], {"adapters": {"a": models["slim"]}}, "beside the model's own"),
        (base, {"host_cache_gb": 1}, "needs a layer with a compress ratio"),
        (base, {"max_adapters": 2}, "needs a first adapter"),
        (base, {"adapters": {"a": models["slim"]}, "max_adapters": 0}, "at least 1"),
        (base, {"adapters": {"": models["slim"]}}, "not empty"),
        (base, {"adapters": {"a": "folder"}}, "load_adapter makes"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            dsv4jax.Engine(model, **options)


def test_a_hook_sees_each_prompt_whole(models):
    hooked = dsv4jax.with_hook(models[None], lambda output, site: output)
    assert dsv4jax.Engine(models[None], 4, 512, 256).limits.context_parallel_buckets
    assert not dsv4jax.Engine(hooked, 4, 512, 256).limits.context_parallel_buckets
    with pytest.raises(ValueError, match="context_parallel does not work with a hook"):
        dsv4jax.Engine(hooked, 4, 512, 256, context_parallel=True)


def test_a_tensor_axis_splits_the_indexer_s_tokens_with_their_adapters():
    overrides = NARROW | {"num_hidden_layers": 1, "compress_ratios": [4], "index_topk": 4, "o_groups": 2}
    options = {"random_weights": True, "config_overrides": overrides, "weight_format": "dense", "drafter": False}
    base = dsv4jax.load("nano", "1x2", "float32", False, "xla", **options)
    tuned = tune(base, ["attn.long_range.4.index_wq_b"], 1)
    engine = dsv4jax.Engine(base, 2, 1024, 520, token_buckets=[520], adapters={"tuned": tuned}, record_selections=True)
    # The two prompts share a step, so that each device indexes one of them.
    results = engine.generate([PROMPT] * 2, [params(name, prompt_logprobs=0) for name in (None, "tuned")])
    assert not np.array_equal(results[0].selections, results[1].selections)
    for model, result in zip((base, tuned), results, strict=True):
        assert_is_from(model, result, like=tuned)


@pytest.mark.extra
def test_the_experts_adapters_move_with_them(models):
    base = jax.tree.map(lambda x: jax.device_put(np.array(x), x.sharding), models[None])  # a move consumes its arrays
    engine = dsv4jax.Engine(base, 4, 512, 64, token_buckets=[64], adapters={"a": models["slim"], "b": models["full"]})
    engine.place_experts(dsv4jax.Placement(np.array([[[3, 0], [1, 2]], [[2, 1], [0, 3]]])))
    engine.update_weights(models["full"], adapter="a")
    engine.update_weights(base)
    for result in engine.generate([PROMPT] * 2, [params("a"), params("b")]):
        assert_is_from(models["full"], result, like=models["full"])
    with pytest.raises(ValueError, match=r"placement=engine\.placement"):
        engine.update_weights(models[None])


@pytest.mark.extra
@pytest.mark.parametrize(("name", "mesh"), [("tiny", "2x2"), ("v41-tiny", 2)])
def test_every_target_with_drafting_split_prompts_and_recording(golden, name, mesh):
    base = dsv4jax.load(golden(name).folder, mesh, "float32", False, "xla", weight_format="dense")
    targets = sorted(path for path in adaptable(base) if not path.startswith("drafter."))
    models = {"first": tune(base, targets, 1), "second": tune(base, targets, 2)}
    options = {"draft_tokens": 2 * (base.drafter is not None), "context_parallel": True, "token_buckets": [132]}
    engine = dsv4jax.Engine(base, 4, 512, 132, adapters=models, record_selections=True, **options)
    names = ["second", "first", None]
    results = [*engine.generate([PROMPT], params(names[0], prompt_logprobs=0))]  # alone, so that it is split
    results += engine.generate([PROMPT] * 2, [params(name) for name in names[1:]])
    for name, result in zip(names, results, strict=True):
        assert_is_from(models.get(name, base), result, like=models["first"])
