"""Layer specs, and the scan that runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from dsv4jax.config import FLASH, FLASH_41, PRO
from dsv4jax.config.layers import CacheGroup, LayerSpec
from dsv4jax.model.stack import LayerIndex, layer_index, repeating_runs, scan_layers


def test_flashs_layers():
    assert FLASH.layers[1:4] == (
        LayerSpec(index=1, router="hash"),
        LayerSpec(index=2, ratio=4, overlap=True, kv_source=2, index_source=2, router="hash", rope="compressed"),
        LayerSpec(index=3, ratio=128, kv_source=3, router="score", rope="compressed"),
    )
    groups = FLASH.cache_groups.values()
    assert [(len(g.layers), g.span, g.state_columns(512, 128)) for g in groups] == [(21, 8, 2560), (20, 128, 1024)]


def test_v41s_layers():
    layers = FLASH_41.layers
    assert [layer.kv_source for layer in layers] == [None] * 2 + [2] * 6 + [8] * 6 + [14] * 6 + [20] * 20
    assert [layer.index_source for layer in layers[19:29]] == [14, 20, 20, 20, 20, 24, 24, 24, 24, 28]
    assert [layer.index for layer in layers if layer.makes_candidates] == [20]
    assert [layer.index for layer in layers if layer.uses_candidates] == [24, 28, 32, 36]
    assert [layer.index for layer in layers if layer.engram] == [1, 14]
    assert [layer.rope for layer in layers] == ["plain"] * 2 + ["compressed"] * 38


def test_layers_that_share_a_cache_do_not_add_to_its_group():
    assert FLASH_41.cache_groups == {
        1: CacheGroup(ratio=1, overlap=False, has_index_keys=True, layers=(20,), keys_from_entries=True),
        2: CacheGroup(ratio=2, overlap=False, has_index_keys=True, layers=(2, 8, 14), keys_from_entries=True),
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ratio": 4}, "needs a kv_source"),
        ({"index_source": 3}, "no compressed entries"),
        ({"ratio": 4, "kv_source": 4}, "itself or below"),
    ],
)
def test_a_spec_that_contradicts_itself_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        LayerSpec(index=3, **fields)


def test_runs_cover_any_pattern_of_layers():
    assert list(repeating_runs(FLASH.layers)) == [(0, 1, 2), (2, 2, 20), (42, 1, 1)]
    assert sum(run.period for run in repeating_runs(PRO.layers)) <= 4
    rng = np.random.default_rng(0)
    for _ in range(200):
        ratios = rng.choice([0, 4, 128], rng.integers(1, 14)).tolist()
        config = FLASH.override({"num_hidden_layers": len(ratios), "compress_ratios": ratios})
        rebuilt = []
        for run in repeating_runs(config.layers):
            assert run.first == len(rebuilt)
            rebuilt += ratios[run.first : run.first + run.period] * run.repeats
        assert rebuilt == ratios


def test_the_scan_counts_weights_apart_from_caches():
    layers = FLASH_41.layers

    def record_indices(carry, layer):
        records = {"layer": layer.index.layer}
        if layer.spec.is_compressed:
            records["cache"] = layer.index.cache
        if layer.spec.has_indexer:
            records["indexer"] = layer.index.indexer
        return carry, records

    _, runs = scan_layers(layers, record_indices, jnp.zeros(()))
    seen = {name: [int(i) for run in runs for i in np.asarray(run.get(name, []))] for name in LayerIndex._fields}
    assert seen == {
        "layer": list(range(40)),
        "cache": [0] * 6 + [1] * 6 + [2] * 6 + [0] * 20,
        "indexer": [0, 1, 2, 0, 1, 2, 3, 4],
    }
    assert layer_index(layers, layers[28]) == (28, 0, 2)


@pytest.mark.parametrize("seed", range(4))
def test_the_scan_finds_its_weights_in_any_arrangement_of_sources(seed):
    """A random pattern of roles is repeated, so that runs begin anywhere within it. The scan is cut in two."""
    rng = np.random.default_rng(seed)
    roles = ["source 1", *rng.choice(["window", "source 1", "source 2", "reindex", "reuse"], 5).tolist() * 3]
    ratios = []
    for role in roles:
        latest = next((ratio for ratio in reversed(ratios) if ratio), None)
        ratios.append(0 if role == "window" else int(role[-1]) if role.startswith("source") else latest)
    fields = {
        "num_hidden_layers": len(roles),
        "compress_ratios": ratios,
        "kv_source_layer_ids": [i for i, role in enumerate(roles) if role.startswith("source")],
        "index_source_layer_ids": [i for i, role in enumerate(roles) if role.startswith(("source", "reindex"))],
    }
    config = FLASH_41.override(fields | {"num_nextn_predict_layers": 0, "engram_layer_ids": []})

    def check(count, layer):
        spec = config.layers[int(layer.index.layer)]
        assert (spec.index, roles[spec.index]) == (count, roles[layer.spec.index])
        if spec.is_compressed:
            assert config.cache_groups[spec.ratio].layers[int(layer.index.cache)] == spec.kv_source
        if spec.has_indexer:
            indexers = [other for other in config.layers if other.has_indexer and other.ratio == spec.ratio]
            assert indexers[int(layer.index.indexer)] == spec
        return count + 1, {}

    with jax.disable_jit():
        count, _ = scan_layers(config.layers, check, 0, part=range(3))
        count, _ = scan_layers(config.layers, check, count, part=range(3, len(roles)))
    assert count == len(roles)
