"""A real model's KV cache leaves the devices and comes back, and the answers are those of a cold run."""

import contextlib
import dataclasses
import functools
import itertools
import json
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import dsv4jax
from tests.engine.test_host_cache import submit
from tests.engine.test_v41 import write_small
from tests.golden import make_checkpoint
from tests.golden.case import HERE, NARROW

pytestmark = [pytest.mark.xdist_group("cache moves"), pytest.mark.usefixtures("optimised")]
extra = functools.partial(pytest.param, marks=pytest.mark.extra)

CONTEXT = 768
LENGTHS = [256, 257, 511, 512, 513]
_salts = map(str, itertools.count())


def params(salt, max_tokens=4):
    return dsv4jax.SamplingParams(max_tokens, temperature=0, ignore_eos=True, logprobs=0, cache_salt=salt)


def tokens(length):
    return np.random.default_rng(length).integers(256, size=length).tolist()


def assert_same_answer(result, cold, tolerance=1e-3):
    assert cold.cached_tokens == 0 and result.token_ids == cold.token_ids
    np.testing.assert_allclose(result.logprobs, cold.logprobs, atol=tolerance, equal_nan=False)


def evict_and_spoil(engine):
    """Evicts every cached block, and overwrites the devices' pools, so only a restore can give the right answer."""
    for rank in engine._scheduler._ranks:
        for pool in rank.kv_cache.pools.values():
            for block in [pool.allocate() for _ in range(pool.num_available)]:
                pool.release(block)
    engine._stepper._mover.read(engine._scheduler._offloader.take_reads())
    engine._stepper._mover.wait_for_reads()

    def spoil(array):
        return jax.device_put(jnp.ones_like(array), array.sharding) if array.ndim == 3 else array

    executor = engine._runner.executor
    cache, drafts = executor.state.cache, executor.state.drafts
    drafts = drafts and drafts._replace(window=jax.tree.map(spoil, drafts.window))
    executor.state = executor.state._replace(cache=jax.tree.map(spoil, cache), drafts=drafts)


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """Maps a model's name, a mesh and further options to an engine with one program for its steps."""

    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name)
        if name == "v41":
            return write_small(path)
        recipe = json.loads((HERE / f"{name}.json").read_text())
        make_checkpoint.write(recipe | {"config": recipe["config"] | NARROW}, path)
        return path

    @functools.cache
    def make(name, mesh, quantize_cache=False, draft_tokens=0, context_parallel=False):
        options = {"weight_format": "dense", "drafter": draft_tokens > 0}
        engine = dsv4jax.Engine(
            dsv4jax.load(folder(name), mesh, "float32", quantize_cache, "xla", **options),
            max_batch_size=2,
            max_context=CONTEXT,
            cache_tokens=CONTEXT,
            chunk_size=132,
            token_buckets=[132],
            draft_tokens=draft_tokens,
            context_parallel=context_parallel,
            kv_transfer=True,
            host_cache_gb=0.1,
            step_timeout_s=900,
        )
        return stack.enter_context(contextlib.closing(engine))

    with contextlib.ExitStack() as stack:
        yield make


@pytest.mark.parametrize(
    "case",
    [("tiny-fp8", 2), extra(("v41", 1, True)), extra(("tiny-fp8", "2x2", True, 1)), extra(("v41", 2, False, 5))],
    ids=str,
)
def test_a_prefix_from_the_host_tier_gives_a_cold_run_s_answer(engines, case):
    engine = engines(*case)
    salt = next(_salts)
    colds = [engine.generate([tokens(length)], params(salt))[0] for length in LENGTHS]
    for length, cold in zip(LENGTHS, colds, strict=True):
        evict_and_spoil(engine)
        before = engine.stats().restored_pages_total
        (result,) = engine.generate([tokens(length)], params(salt))
        assert result.cached_tokens == (length - 1) // 256 * 256 == 256 * (engine.stats().restored_pages_total - before)
        assert_same_answer(result, cold)


def test_new_weights_drop_the_host_tier(engines):
    engine = engines("tiny-fp8", 2)
    engine.generate([tokens(300)], params(None))
    evict_and_spoil(engine)
    assert engine._scheduler.stats().host_cache_used_bytes > 0
    engine.update_weights(engine.model)
    assert engine.generate([tokens(300)], params(None))[0].cached_tokens == 0


@pytest.mark.parametrize(
    ("sender", "receiver"),
    [
        (("tiny-fp8", 2), ("tiny-fp8", 2)),
        extra(("tiny-fp8", 4, False, 1, True), ("tiny-fp8", "2x2", False, 1)),
        extra(("tiny-fp8", 4, True, 1, True), ("tiny-fp8", "2x2", True, 1)),
        extra(("v41", 1, False, 5), ("v41", 2, False, 5)),
    ],
    ids=str,
)
def test_an_exported_prefix_gives_a_cold_run_s_answer_on_any_mesh(engines, sender, receiver):
    """Meshes add in different orders, which sends a few values of a quantised cache to the next FP8 code.

    Two cold runs can then differ by 0.04 in a logprob, so such a cache is held to the mesh that computed it.
    """
    sender, receiver = engines(*sender), engines(*receiver)
    judge = sender if sender.cache_format["quantize_cache"] else receiver
    assert sender.cache_format == receiver.cache_format
    sender.start()
    receiver.start()
    for length in (257, 258, 385, 512, 514):
        salt = next(_salts)
        exported = Future()
        submit(sender, tokens(length), params(salt, 1), export=exported)[1]()
        prefix = exported.result(120)
        cold = submit(judge, tokens(length), params(next(_salts)))[1]()
        receiver.drop_prefix_cache()
        submit(receiver, tokens(CONTEXT - 4), params(None))[1]()  # which overwrites the pages and a slot
        result = submit(receiver, tokens(length), params(salt), prefix=prefix)[1]()
        assert result.cached_tokens == prefix.tokens == length - 1
        assert_same_answer(result, cold)

    assert prefix.model_identity == receiver.model_identities[None]
    stale = dataclasses.replace(prefix, model_identity={**prefix.model_identity, "weights": "earlier"})
    with pytest.raises(dsv4jax.InvalidRequest, match="other weights"):
        submit(receiver, tokens(length), params(salt), prefix=stale)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host_cache_gb": -1}, "host_cache_gb must be a number from 0"),
        ({"host_cache_gb": "64"}, "host_cache_gb must be a number from 0"),
        ({"host_cache_gb": 1e-9}, "a page with a window block takes"),
        ({"host_cache_gb": 1, "prefix_cache": False}, "host_cache_gb needs prefix_cache"),
        ({"kv_transfer": True, "record_experts": True}, "kv_transfer does not work with record_experts"),
    ],
)
def test_what_cannot_work_is_refused(engines, options, message):
    with pytest.raises(ValueError, match=message):
        dsv4jax.Engine(engines("tiny-fp8", 2).model, max_batch_size=2, max_context=256, **options)


def test_a_hook_is_refused_for_kv_transfer(engines):
    hooked = dsv4jax.with_hook(engines("tiny-fp8", 2).model, lambda output, site: output)
    with pytest.raises(ValueError, match="kv_transfer does not work with a hook"):
        dsv4jax.Engine(hooked, max_batch_size=2, max_context=256, kv_transfer=True)


@pytest.fixture(scope="module")
def on_gpu():
    overrides = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "n_routed_experts": 8, "vocab_size": 1024}
    model = dsv4jax.load("flash", random_weights=True, config_overrides=overrides | {"num_hash_layers": 1})
    sizes = {"max_batch_size": 2, "max_context": 10240, "cache_tokens": 10240, "chunk_size": 256}
    engine = dsv4jax.Engine(model, **sizes, token_buckets=[256], host_cache_gb=1, kv_transfer=True)
    with contextlib.closing(engine):
        yield engine


@pytest.mark.gpu
def test_the_kernels_read_a_restored_prefix_as_they_read_one_that_never_left(on_gpu):
    engine = on_gpu
    for length in (257, 512, 513, 10000):
        (cold,) = engine.generate([tokens(length)], params(None))
        (hit,) = engine.generate([tokens(length)], params(None))
        evict_and_spoil(engine)
        (restored,) = engine.generate([tokens(length)], params(None))
        print(length, cold.logprobs, hit.logprobs, restored.logprobs, sep="\n")
        assert restored.cached_tokens == hit.cached_tokens == (length - 1) // 256 * 256
        assert restored.token_ids == hit.token_ids
        np.testing.assert_allclose(restored.logprobs, hit.logprobs, atol=1e-3, equal_nan=False)
    assert engine.stats().restored_pages_total == 1 + 1 + 2 + 39


@pytest.mark.gpu
@pytest.mark.parametrize("length", [258, 300, 385, 512, 8192])
def test_the_kernels_decode_from_a_moved_tail_as_from_one_that_never_left(on_gpu, length):
    """The prompt ends with a token that the cold run has generated, so both compute it in a step of its own."""
    on_gpu.start()
    salt = next(_salts)
    cold = submit(on_gpu, tokens(length - 1), params(next(_salts), 6))[1]()
    prompt = tokens(length - 1) + cold.token_ids[:1]
    exported = Future()
    submit(on_gpu, prompt, params(salt, 1), export=exported)[1]()
    prefix = exported.result(120)
    on_gpu.pause()
    evict_and_spoil(on_gpu)
    on_gpu.drop_prefix_cache()
    on_gpu.resume()
    moved = submit(on_gpu, prompt, params(salt, 5), prefix=prefix)[1]()
    assert moved.cached_tokens == length - 1 and moved.token_ids == cold.token_ids[1:]
    np.testing.assert_allclose(moved.logprobs, cold.logprobs[1:], atol=1e-3, equal_nan=False)
