"""What depends on DeepSeek's real vocabulary, where tokens span the edges of the format's tags."""

import contextlib
import json

import pytest
import tokenizers

from tests.server.harness import HI, Served, calls, invoke, tool


@pytest.fixture(scope="module")
def real(release_data):
    path = str(release_data / "tokenizer" / "tokenizer.json")
    with contextlib.closing(
        Served(tokenizer=lambda: tokenizers.Tokenizer.from_file(path), vocab_size=129_280, max_context=16_384)
    ) as real:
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

    assert real.fetch("/tokenize", body | {"add_generation_prompt": False})[1]["tokens"] == expected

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


@pytest.mark.parametrize("bounds", [{"maxLength": 80}, {"maxLength": 255}, {"minLength": 3, "maxLength": 100_000}])
@pytest.mark.parametrize("kind", ["string", ["string", "null"]], ids=["plain", "nullable"])
def test_a_strict_tool_with_a_bounded_string(real, kind, bounds):
    schema = {"type": "object", "properties": {"title": {"type": kind} | bounds}, "required": ["title"]}
    title = "Fix the <b>北京</b> page, which has been slow since the last release"
    real.say("</think>" + calls(invoke("file_issue", title=title)))
    turn = real.turn(False, tools=[tool("file_issue", schema, strict=True)])
    assert [json.loads(text) for _, text in turn["calls"]] == [{"title": title}]


def test_wide_tools_and_many_tools(real):
    wide = {"type": "object", "properties": {f"p{index}": {"type": "integer"} for index in range(400)}}
    narrow = [tool(f"t{index}", {"type": "object", "properties": {}}) for index in range(400)]
    real.say(calls(invoke("wide", p0=1, p399=2), invoke("t399")))
    turn = real.turn(False, tools=[tool("wide", wide), *narrow], tool_choice="required")
    assert turn["calls"] == [("wide", '{"p0": 1, "p399": 2}'), ("t399", "{}")]


def test_characters_that_span_tokens_keep_their_bytes(real):
    text = "𓀀 🫠 ok"
    real.say("</think>" + text)
    (choice,) = real.chat(logprobs=True).choices
    assert any("\ufffd" in entry.token for entry in choice.logprobs.content)
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == text
    assert choice.message.content == text
