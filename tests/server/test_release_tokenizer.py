"""What depends on DeepSeek's real vocabulary, where tokens span the edges of the format's tags."""

import contextlib
import json

import pytest
import tokenizers

from tests.server.harness import HI, Served, calls, invoke, tool


@pytest.fixture(scope="module")
def real(release_data):
    path = str(release_data / "tokenizer" / "tokenizer.json")
    with contextlib.closing(Served(tokenizer=lambda: tokenizers.Tokenizer.from_file(path), vocab_size=129_280)) as real:
        yield real


def test_a_known_prompt(real):
    _, reply = real.fetch("/tokenize", {"messages": [{"role": "system", "content": "Be brief."}, *HI]})
    assert reply["tokens"] == [0, 7153, 9708, 16, 128803, 23166, 128804, 128821]


@pytest.mark.parametrize("case", [1, 2])
def test_deepseeks_vectors(real, release_data, case):
    given = json.loads((release_data / "encoding" / f"test_input_{case}.json").read_text())
    body = given if isinstance(given, dict) else {"messages": given}
    *history, last = body["messages"]
    expected = real.encode((release_data / "encoding" / f"test_output_{case}.txt").read_text())
    _, prompt = real.fetch("/tokenize", body | {"messages": history})
    assert prompt["tokens"] == expected[: prompt["count"]]

    real.say(expected[prompt["count"] :])
    turn = real.turn(True, history, tools=body.get("tools"))
    assert (turn["reasoning"], turn["content"]) == (last["reasoning_content"], last["content"])


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_grammar_allows_the_natural_tokens_of_a_call(real, choice):
    arguments = {"path": "a.py", "text": 'print("北京 😀 <b>")\n', "lines": [1, 2], "mode": "w", "size": 30}
    types = {"path": {"type": "string"}, "text": {}, "lines": {"type": "array"}, "mode": {"enum": ["w", "a"]}}
    schema = {"type": "object", "properties": types | {"size": {"type": "integer"}}, "required": ["path"]}
    reply = real.encode("Write it.</think>" + calls(invoke("write_file", **arguments)) + "<｜end▁of▁sentence｜>")
    real.say(reply)
    options = {"tool_choice": choice, "reasoning_effort": "low", "extra_body": {"return_token_ids": True}}
    (result,) = real.chat(tools=[tool("write_file", schema, strict=True)], **options).choices
    assert result.token_ids == reply
    assert json.loads(result.message.tool_calls[0].function.arguments) == arguments


@pytest.mark.parametrize("arguments", [{"city": "北京"}, {}])
def test_a_false_wrapper(real, arguments):
    real.say("</think>" + calls(invoke("weather", arguments=arguments)))
    turn = real.turn(True, tools=[tool("weather")])
    assert [json.loads(text) for _, text in turn["calls"]] == [arguments] and turn["finish_reason"] == "tool_calls"
