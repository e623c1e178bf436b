"""DeepSeek-V4.1's `model(tokens)` against the reference program. `tests/golden/README.md` explains the bounds."""

import functools
import hashlib
import json

import jax
import numpy as np
import pytest
from flax import nnx
from tokenizers import Tokenizer

import dsv4jax
from dsv4jax.config import FLASH_41
from dsv4jax.model.engram import hash_addresses, hash_products
from dsv4jax.model.token_classes import token_classes
from tests.golden.case import relative_errors

pytestmark = pytest.mark.xdist_group("v41")
extra = functools.partial(pytest.param, marks=pytest.mark.extra)


def call(model, tokens, **options):
    return jax.tree.map(lambda x: np.asarray(x)[0], model(tokens[None], **options))


def rising(selections):
    """Orders selections as the stored ones are: by layer and token, rising, and then -1."""
    ordered = np.sort(np.where(selections < 0, 10**6, selections)).swapaxes(0, 1)
    return np.where(ordered == 10**6, -1, ordered)


def addresses(config, classes, tokens):
    padded = np.array([config.engram_pad_token_id] * (config.engram_max_ngram_size - 1) + list(tokens))
    ngrams = np.lib.stride_tricks.sliding_window_view(padded, config.engram_max_ngram_size)[:, ::-1]
    hashed = jax.jit(hash_addresses, static_argnums=2)
    tables = zip(hash_products(config, classes), config.engram.moduli, strict=True)
    return np.stack([hashed(products, ngrams, moduli) for products, moduli in tables])


@pytest.mark.parametrize(
    ("mesh", "tables", "length"), [(1, "devices", 141), extra("2x4", "devices", 400), extra(8, "host", 400)]
)
def test_float32_with_its_intermediates_and_drafts(golden, mesh, tables, length):
    """By 141 tokens the window, the top-k and the candidate pool have all dropped something."""
    case = golden("v41-tiny")
    stored = case.stored
    model = dsv4jax.load(case.folder, mesh, "float32", False, "xla", engram_tables=tables)
    out = call(model, stored["tokens"][: length + 1], return_drafts=True, return_streams=True, return_selections=True)
    assert case.errors(out.logits[:-1], quantized=False).max() < 1e-4
    np.testing.assert_array_equal(rising(out.selections[:-1]), stored["selected"][:, :length])

    entering = np.concatenate([np.zeros_like(stored["streams"][:1]), stored["streams"]])
    entering[list(model.config.engram_rows)] = stored["engram_output"]
    probed = stored["probe_positions"][stored["probe_positions"] < length]
    assert relative_errors(out.streams[probed].swapaxes(0, 1)[1:], entering[1:, : len(probed)]).max() < 1e-4

    positions = stored["draft_positions"]
    assert relative_errors(out.draft_logits[positions], stored["draft_logits"]).max() < 1e-4
    assert relative_errors(out.draft_confidence[positions], stored["draft_confidence"]).max() < 1e-4


@pytest.mark.extra
def test_float32_with_the_quantised_cache(golden):
    case = golden("v41-tiny")
    model = dsv4jax.load(case.folder, 1, "float32", True, "xla", drafter=False)
    out = call(model, case.tokens, return_selections=True)
    errors = case.errors(out.logits, quantized=True)
    assert np.median(errors[:16]) < 0.01 and np.median(errors) <= 1.5 * case.drift
    assert (rising(out.selections)[0] == case.stored["selected_quantized_cache"]).all(1)[33:].mean() >= 0.9


@pytest.mark.extra
@pytest.mark.parametrize("mesh", [1, "2x2"])
def test_bfloat16(golden, mesh):
    case = golden("v41-tiny")
    model = dsv4jax.load(case.folder, mesh, backend="xla", drafter=False)
    assert np.median(case.errors(call(model, case.tokens).logits, quantized=True)) <= 1.5 * case.drift


@pytest.mark.extra
def test_choices_replay_across_both_ratios_with_experts_out_of_order(golden):
    case = golden("v41-tiny")
    order = np.random.default_rng(0).permuted(np.tile(np.arange(16), (10, 1)), axis=1).reshape(10, 2, 8)
    options = {"drafter": False, "placement": dsv4jax.Placement(order), "spare_experts": 1}
    model = dsv4jax.load(case.folder, 2, "float32", False, "xla", **options)
    tokens = np.tile(case.tokens[:80], (2, 1))
    selections = np.tile(case.stored["selected"].swapaxes(0, 1)[:80], (2, 1, 1, 1))
    selections[1, 70, 3] = np.arange(16)  # of layer 8, and so of layer 9 too
    logits = np.asarray(model(tokens, selections=selections).logits)
    assert case.errors(logits[0], quantized=False).max() < 1e-4
    errors = case.errors(logits[1, :71], quantized=False)
    assert errors[:70].max() < 1e-4 < 1e-2 < errors[70]


@pytest.mark.extra
@pytest.mark.parametrize(("mesh", "tables"), [(1, "host"), (2, "devices")])
def test_gradients_match_finite_differences_and_reach_adapters(golden, mesh, tables):
    case = golden("v41-tiny")
    options = {"config_overrides": {"num_hidden_layers": 4}, "engram_tables": tables}
    model = dsv4jax.load(case.folder, mesh, "float32", False, "xla", **options)
    model = dsv4jax.add_lora(model, 2, ["engram.wkv", "attn.long_range.2.projection"])
    graph, trained, frozen = nnx.split(model, nnx.Any(nnx.PathContains("q_weight"), nnx.PathContains("lora_b")), ...)
    tokens = [case.tokens[:24], case.tokens[:9]]  # The second is padded.
    experts = np.broadcast_to(np.arange(4), (2, 24, 4, 4))  # A change of the router's choice would be a jump.
    direction = np.random.default_rng(0).standard_normal((2, 24, 320), np.float32)

    @jax.jit
    @jax.value_and_grad
    def loss(trained, frozen):
        return (nnx.merge(graph, trained, frozen)(tokens, experts=experts).logits * direction).mean()

    leaves, structure = jax.tree.flatten(trained)
    gradients = jax.tree.leaves(loss(trained, frozen)[1])
    assert len(gradients) == 3
    for index, gradient in enumerate(gradients):
        step = 1e-6 * gradient / (gradient**2).sum()  # This should change the loss by 1e-6.
        moved = [[leaf + sign * step if i == index else leaf for i, leaf in enumerate(leaves)] for sign in (1, -1)]
        up, down = (loss(structure.unflatten(each), frozen)[0] for each in moved)
        assert (up - down) / 2 == pytest.approx(1e-6, rel=0.05)


def test_token_classes_and_addresses(golden):
    case = golden("v41-tiny")
    config = dsv4jax.Config.from_json(json.loads((case.folder / "config.json").read_text()))
    classes = token_classes(config, Tokenizer.from_file(str(case.folder / "tokenizer.json")))
    np.testing.assert_array_equal(classes, case.stored["token_map"])
    np.testing.assert_array_equal(addresses(config, classes, case.tokens), case.stored["engram_rows"])


def test_the_releases_classes_and_addresses(release_data):
    raw = json.loads((release_data / "tokenizer/tokenizer.json").read_text())
    renamed = json.loads((release_data / "tokenizer/v41-added-tokens.json").read_text())
    for token in raw["added_tokens"]:
        token |= next((new for new in renamed if new["id"] == token["id"]), {})
    classes = token_classes(FLASH_41, Tokenizer.from_str(json.dumps(raw)))
    digest = hashlib.sha256(classes.astype("<i4").tobytes()).hexdigest()
    assert digest == "c60a86322ec17b4142bfef3c57a8d81fb428550cdf487f88a4320cb59fe46481"
    rows = addresses(FLASH_41, classes, [0, 128803, 23166, 128804])[..., [0, 8, 23]]
    assert rows[0, 0].tolist() == [5702652, 131476717, 380066193]
    assert rows[:, 3].tolist() == [[7316327, 130493409, 382494946], [5778206, 141994329, 382760821]]


@pytest.mark.parametrize("moduli", [(2, 3, 5), (16000057, 16777213, 16000463), (2**29 - 3, 16777259, 7)])
def test_hashing_in_32_bit_words_equals_pythons_integers(moduli):
    rng = np.random.default_rng(0)
    products = rng.integers(2**63, size=(50, 4))
    ngrams = rng.integers(50, size=(200, 4))
    words = np.stack(np.divmod(products, 2**32), -1).astype(np.uint32)
    hashes = np.bitwise_xor.accumulate(products[ngrams, np.arange(4)], axis=1)[:, 1:]
    expected = hashes % moduli + np.cumsum((0, *moduli[:-1]))
    np.testing.assert_array_equal(jax.jit(hash_addresses, static_argnums=2)(words, ngrams, moduli), expected)
