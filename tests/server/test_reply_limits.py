"""Prompts and replies that would be too large are refused before the work is done."""

import re

import pytest

from dsv4jax.server.errors import ApiError
from dsv4jax.server.wire import client
from dsv4jax.server.wire.limits import MAX_CHAT_LOGPROBS, MAX_ECHOED_TOKENS, MAX_LOGPROBS, MAX_RESPONSES_LOGPROBS
from dsv4jax.server.wire.vocabulary import Vocabulary
from tests.server.by_hand import CHAT, MESSAGES, RESPONSES, TEXT, chat_format, prepare
from tests.server.harness import HI

MILLION = 2**20


def bodies(text):
    messages = [{"role": "user", "content": text}]
    return {
        TEXT: {"prompt": text, "max_tokens": 1},
        CHAT: {"messages": messages},
        RESPONSES: {"input": text},
        MESSAGES: {"messages": messages, "max_tokens": 1},
    }


def refusal(path, body, **options):
    with pytest.raises(ApiError) as caught:
        prepare(path, body, **options)
    assert caught.value.status == 400
    return caught.value.body(path)["error"]


def test_a_long_prompt_is_refused_in_each_protocols_words():
    errors = {path: refusal(path, body, max_context=100) for path, body in bodies("x" * 200).items()}
    assert errors.pop(MESSAGES)["message"] == "prompt is too long: 204 tokens > 99 maximum"
    for error in errors.values():
        assert error["code"] == "context_length_exceeded" and "maximum context length is 100" in error["message"]


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that is tokenised. The chat encoder is not to be reached at all."""
    lengths = []
    monkeypatch.setattr(Vocabulary, "encode", lambda self, text: lengths.append(len(text)) or range(len(text)))
    monkeypatch.setattr(chat_format(MILLION), "_encoding", None)
    return lengths


def test_a_huge_prompt_is_refused_by_its_size_alone(encoded):
    errors = {path: refusal(path, body, max_context=MILLION) for path, body in bodies("x" * 15_750_000).items()}
    assert re.fullmatch(r"prompt is too long: \d+ tokens > 1048575 maximum", errors.pop(MESSAGES)["message"])
    assert {error["code"] for error in errors.values()} == {"context_length_exceeded"} and not encoded


def test_counting_a_long_prompt_stops_just_past_the_context(encoded):
    error = refusal(CHAT, bodies("x" * 8_000_000)[CHAT], max_context=MILLION)
    assert "about 8000000" in error["message"] and sum(encoded) < 1.4 * MILLION


def test_the_tags_of_past_calls_count_too(encoded):
    arguments = "{" + ",".join(f'"{index}":0' for index in range(1000)) + "}"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    assert refusal(CHAT, {"messages": [call] * 200}, max_context=MILLION)["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        (TEXT, {"prompt": [5] * 30_000, "prompt_logprobs": 20}, MAX_LOGPROBS),
        (TEXT, {"prompt": [5] * 3000, "n": 100, "echo": True, "logprobs": 1, "stream": True}, MAX_LOGPROBS),
        (TEXT, {"prompt": [5], "n": 100, "logprobs": 20, "max_tokens": 1000}, MAX_LOGPROBS),
        (TEXT, {"prompt": [5] * 40_000, "n": 128, "return_token_ids": True}, MAX_ECHOED_TOKENS),
        (CHAT, bodies("x" * 3000)[CHAT] | {"prompt_logprobs": 20, "n": 10}, MAX_CHAT_LOGPROBS),
        (RESPONSES, {"input": "Hi", "top_logprobs": 20, "max_output_tokens": 2000}, MAX_RESPONSES_LOGPROBS),
    ],
)
def test_a_reply_that_would_be_too_large(path, body, limit):
    assert refusal(path, body)["message"].endswith(f" {limit}")


def test_the_limit_on_logprobs_bounds_a_reply_without_max_tokens():
    body = {"messages": HI, "logprobs": True, "top_logprobs": 15}
    assert prepare(CHAT, body).sequences[0][1].max_tokens == MAX_CHAT_LOGPROBS // 16
    assert prepare(CHAT, body | {"stream": True}).sequences[0][1].max_tokens is None


def test_a_batch_is_not_tokenised_further_once_its_client_has_left(encoded):
    with client.watching(lambda: bool(encoded)), pytest.raises(ApiError, match="client left"):
        prepare(TEXT, {"prompt": ["a", "b", "c"]})
    assert encoded == [1]


@pytest.mark.parametrize("path", bodies(""))
def test_a_long_prompt_is_not_counted_further_once_its_client_has_left(encoded, path):
    with client.watching(lambda: bool(encoded)), pytest.raises(ApiError, match="client left"):
        prepare(path, bodies("a" * 3 * MILLION)[path], max_context=MILLION)
    assert len(encoded) == 1


@pytest.mark.parametrize("path", bodies(""))
def test_a_prompt_is_not_encoded_for_a_client_that_has_left(path):
    with client.watching(lambda: True), pytest.raises(ApiError, match="client left"):
        prepare(path, bodies("Hi")[path])
