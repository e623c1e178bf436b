"""Replies fed by hand, for exact control of where they are split and cut."""

import json

import pytest

from checkpoints.byte_tokenizer import byte_tokenizer
from dsv4jax.engine.request import Result
from dsv4jax.server.chat_format.prompt import ChatFormat
from dsv4jax.server.routes import chat
from dsv4jax.server.wire.fields import Fields
from dsv4jax.server.wire.vocabulary import Vocabulary
from tests.server.harness import HI, MODEL, calls, events, invoke, summary, tool

ARGUMENTS = [{"city": "北京 😀 </", "days": [1, 2]}, {"city": "Oslo"}]
REPLY = "想 🤔</think>好的" + calls(*(invoke("weather", **arguments) for arguments in ARGUMENTS))


@pytest.fixture(scope="module")
def chat_format():
    return ChatFormat.of(MODEL, Vocabulary(byte_tokenizer(), 384, 50_000), is_0731=False)


def new_reply(chat_format):
    return chat.prepare(Fields({"messages": HI, "tools": [tool("weather")], "stream": True}), chat_format).reply


def parse(chat_format, pieces, finish_reason="stop"):
    reply = new_reply(chat_format)
    results = [*(Result(piece) for piece in pieces), Result(finish_reason=finish_reason)]
    choices = [chunk["choices"][0] for result in results for chunk in events(reply.feed(0, result))]
    return summary([choice["delta"] for choice in choices], choices[-1]["finish_reason"])


def test_a_split_at_any_byte_changes_nothing(chat_format):
    ids = chat_format.vocabulary.encode(REPLY)
    expected = {
        "reasoning": "想 🤔",
        "content": "好的",
        "calls": [("weather", json.dumps(arguments, ensure_ascii=False)) for arguments in ARGUMENTS],
        "finish_reason": "tool_calls",
    }
    assert parse(chat_format, [[token] for token in ids]) == expected
    for cut in range(len(ids)):
        assert parse(chat_format, [ids[:cut], ids[cut:]]) == expected


@pytest.mark.parametrize("finish_reason", ["length", "stop"])
def test_a_cut_at_any_token_never_passes_for_a_whole_call(chat_format, finish_reason):
    ids = chat_format.vocabulary.encode(REPLY)
    whole_calls = 0
    for cut in range(len(ids)):
        turn = parse(chat_format, [ids[:cut]], finish_reason)
        assert "DSML" not in json.dumps(turn)
        if finish_reason == "length":
            assert turn["finish_reason"] == "length"
        elif turn["calls"] and turn["finish_reason"] != "length":
            assert [json.loads(text) for _, text in turn["calls"]] == ARGUMENTS[: len(turn["calls"])]
            whole_calls += 1
    assert bool(whole_calls) == (finish_reason == "stop")


def test_long_arguments_stream_before_their_closing_tag(chat_format):
    body = "a line of the file\n" * 1100
    opening = ("</think>" + calls(invoke("weather", city=body))).partition(body)[0]
    reply, encode = new_reply(chat_format), chat_format.vocabulary.encode

    def call_deltas(text):
        chunks = events(reply.feed(0, Result(encode(text))))
        return [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", ())]

    first = call_deltas(opening)[0]
    assert first["id"] and first["function"]["name"] == "weather"
    for half in (body[:10_000], body[10_000:]):
        assert "".join(delta["function"]["arguments"] for delta in call_deltas(half)) == json.dumps(half)[1:-1]
