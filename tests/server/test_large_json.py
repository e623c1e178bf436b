import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsv4jax.server import large_json, sse
from dsv4jax.server.errors import ApiError
from dsv4jax.server.large_json import MAX_JSON_VALUES

NEVER = threading.Event()
KEYS = st.sampled_from(["choices", "a", 'é"\\'])
LEAVES = st.none() | st.booleans() | st.integers(-9, 999) | st.floats(allow_nan=False) | KEYS
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=20)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(VALUES, st.sampled_from([None, 1]))
def test_both_directions_agree_with_the_standard_library(value, indent):
    document = {"choices": [{"long": [value, *range(300), value]}, value], "ids": [1, 2, 3, value, 4, 5]}
    assert "".join(large_json.pieces(document)) == sse.to_json(document)
    text = json.dumps(document, indent=indent)
    assert json.dumps(large_json.loads(text.encode(), NEVER), indent=indent) == text


@pytest.mark.parametrize(
    "text", ["[1,2,]", "[,1,2]", "[1,,2]", "[1 2,3]", "[01,2]", "[1,2", "[1,2]3", pytest.param("[" * 5000, id="deep")]
)
def test_what_is_not_json_is_refused(text):
    with pytest.raises(ApiError, match="not valid JSON"):
        large_json.loads(text.encode(), NEVER)


def test_no_piece_of_a_long_reply_is_long():
    reply = {"choices": [{"logprobs": {"top": [{"a": -1.5}] * 20_000}}] * 2, "prompt_token_ids": [123] * 50_000}
    assert max(map(len, large_json.pieces(reply))) < 4000
    assert [len(array) for array in large_json.long_arrays(reply)] == [20_000, 20_000, 50_000]


def test_token_ids_are_not_counted_but_other_values_are(serve):
    served = serve(max_context=2 * MAX_JSON_VALUES)
    status, reply = served.fetch("/detokenize", {"tokens": served.encode("a") * (MAX_JSON_VALUES + 1)})
    assert (status, reply["prompt"]) == (200, "a" * (MAX_JSON_VALUES + 1))
    status, reply = served.fetch("/v1/completions", {"prompt": [[]] * MAX_JSON_VALUES})
    assert status == 400 and f"{MAX_JSON_VALUES} JSON values" in reply["error"]["message"]


def test_parsing_stops_when_the_request_is_cancelled():
    cancelled = threading.Event()
    cancelled.set()
    with pytest.raises(ApiError, match="cancelled"):
        large_json.loads(b"[1, 2, 3]", cancelled)
