"""DeepSeek-V4.1's `model(tokens)` against the reference program. `tests/golden/README.md` explains the bounds."""

import hashlib
import json

import jax
import numpy as np
import pytest
from tokenizers import Tokenizer

import dsv4jax
from dsv4jax.config import FLASH_41
from dsv4jax.model.engram import hash_addresses, hash_products
from dsv4jax.model.token_classes import token_classes
from tests.golden.case import relative_errors

pytestmark = pytest.mark.xdist_group("v41")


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


@pytest.mark.extra  # The engine's tests hold the logits and the drafts to the same bound.
@pytest.mark.parametrize(("mesh", "tables"), [(1, "devices"), ("2x4", "devices"), (8, "host")])
def test_float32_with_its_intermediates_and_drafts(golden, mesh, tables):
    case = golden("v41-tiny")
    stored = case.stored
    model = dsv4jax.load(case.folder, mesh, "float32", False, "xla", engram_tables=tables)
    out = call(model, stored["tokens"], return_drafts=True, return_streams=True, return_selections=True)
    assert case.errors(out.logits[:-1], quantized=False).max() < 1e-4
    np.testing.assert_array_equal(rising(out.selections[:-1]), stored["selected"])

    entering = np.concatenate([np.zeros_like(stored["streams"][:1]), stored["streams"]])
    entering[list(model.config.engram_rows)] = stored["engram_output"]
    assert relative_errors(out.streams[stored["probe_positions"]].swapaxes(0, 1)[1:], entering[1:]).max() < 1e-4

    positions = stored["draft_positions"]
    assert relative_errors(out.draft_logits[positions], stored["draft_logits"]).max() < 1e-4
    assert relative_errors(out.draft_confidence[positions], stored["draft_confidence"]).max() < 1e-4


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
