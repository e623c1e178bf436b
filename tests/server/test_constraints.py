"""The fake runner draws at random from whatever the grammar allows, so only the grammar can make a reply valid."""

import json
import re
from typing import Annotated, Literal

import openai
import pydantic
import pytest

from dsv4jax.server.errors import ApiError
from dsv4jax.server.wire.limits import MAX_PROPERTIES, MAX_SCHEMA_DEPTH
from tests.server.by_hand import CHAT, TEXT, prepare
from tests.server.harness import HI, NO_THINKING, WEATHER, calls, invoke, tool


class Place(pydantic.BaseModel, extra="forbid", strict=True):
    floor: Annotated[int, pydantic.Field(ge=0, le=99)]
    lit: bool


class Booking(pydantic.BaseModel, extra="forbid", strict=True):
    name: Annotated[str, pydantic.Field(min_length=2, max_length=5)]
    unit: Literal["c", "f"]
    code: Annotated[str, pydantic.Field(pattern="^[A-Z]{3}$")]
    place: Place
    note: Annotated[str, pydantic.Field(max_length=3)] | None = None


TOOLS = [tool("book", Booking.model_json_schema()), tool("ping", {"type": "object", "properties": {}})]
FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": Place.model_json_schema()}}
NOISE = [*range(40, 120)] * 8  # a model that never gets the format right, nor wants to stop


@pytest.fixture(params=[False, True], ids=["direct", "thinking"])
def thinking(request, served):
    served.say((served.encode("Hmm {</think>") if request.param else []) + NOISE)
    return request.param


def check_calls(turn):
    assert turn["calls"] and turn["finish_reason"] == "tool_calls" and not turn["content"]
    for name, arguments in turn["calls"]:
        if name == "book":
            Booking.model_validate_json(arguments)
        else:
            assert (name, arguments) == ("ping", "{}")


def test_json_schema_lands_in_the_content(served, stream, thinking):
    turn = served.turn(stream, response_format=FORMAT, extra_body={"chat_template_kwargs": {"thinking": thinking}})
    Place.model_validate_json(turn["content"])
    assert (turn["reasoning"], turn["finish_reason"]) == ("Hmm {" * thinking, "stop")
    assert '"floor"' in served.prompt


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "book"}}])
def test_forced_calls_follow_their_schemas(served, thinking, choice):
    for seed in range(2):
        effort = "high" if thinking else None  # unless asked for, a forced call comes without thinking
        turn = served.turn(seed % 2, tools=TOOLS, tool_choice=choice, reasoning_effort=effort, seed=seed)
        check_calls(turn)
        assert turn["reasoning"] == "Hmm {" * thinking
        assert choice == "required" or {name for name, _ in turn["calls"]} == {"book"}


@pytest.mark.parametrize("options", [{"tool_choice": "required"}, {"tool_choice": "auto"}])
def test_the_grammar_allows_what_the_model_naturally_writes(served, options):
    arguments = {"name": "a</b", "unit": "f", "place": {"floor": 3, "lit": True}, "note": None}
    schema = Booking.model_json_schema() | {"required": ["name"]}
    served.say("Hmm.</think>" + calls(invoke("book", **arguments), invoke("weather", city="<b>\n北京</b>")))
    tools = [tool("book", schema), tool("weather", strict=True)]
    turn = served.turn(False, tools=tools, reasoning_effort="high", **options)
    assert [json.loads(text) for _, text in turn["calls"]] == [arguments, {"city": "<b>\n北京</b>"}]
    assert served.params.grammar is not None


def test_a_strict_tool_binds_calls_but_not_text(served):
    tools = [tool("pick", {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}, strict=True)]
    served.say("</think>Just <b>text</b>.")
    assert served.turn(False, tools=tools)["content"] == "Just <b>text</b>."
    served.say("</think>Sure." + calls(invoke("pick", n=8)))
    turn = served.turn(False, tools=tools)
    assert (turn["content"], turn["calls"]) == ("Sure.", [("pick", '{"n": 7}')])


def test_one_call_at_most(served):
    served.say("</think>" + calls(invoke("weather", city="Oslo"), invoke("weather", city="Lima")))
    turn = served.turn(False, tools=[tool("weather")], parallel_tool_calls=False)
    assert turn["calls"] == [("weather", '{"city": "Oslo"}')]


def test_tools_and_a_format_allow_either(served):
    options = {"tools": [tool("weather", WEATHER)], "response_format": FORMAT}
    served.say("</think>" + calls(invoke("weather", city="Oslo")))
    assert served.turn(False, **options)["finish_reason"] == "tool_calls"
    served.say("</think>{oops")
    Place.model_validate_json(served.turn(False, **options)["content"])


def test_no_tools_are_offered_when_none_may_be_called(served):
    served.chat(tools=TOOLS, tool_choice="none", max_tokens=1)
    assert "book" not in served.prompt


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"structured_outputs": {"regex": "[a-c]{4}/x"}}, "[a-c]{4}/x"),
        ({"structured_outputs": {"choice": ["yes", "nö"]}}, "yes|nö"),
        ({"structured_outputs": {"grammar": 'root ::= "a" [0-9]'}}, "a[0-9]"),
        ({"guided_json": '{"type": "boolean"}'}, "true|false"),
        ({"regex": "z{2}"}, "zz"),
    ],
)
def test_the_spellings_of_other_servers(served, thinking, options, pattern):
    turn = served.turn(False, extra_body=options | ({} if thinking else NO_THINKING))
    assert re.fullmatch(pattern, turn["content"])


def test_json_object(served):
    served.say('</think>["a": 1}')
    assert served.turn(False, response_format={"type": "json_object"})["content"] == '{"a": 1}'


def test_a_thinking_budget_ends_the_reasoning(served):
    served.say("0123456789abcdef")
    turn = served.turn(False, extra_body={"thinking_token_budget": 10})
    assert (turn["reasoning"], turn["content"]) == ("0123456789", "bcdef")


def chain(length, order=1):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)[::order]}
    return {"$defs": {str(length): {"type": "null"}} | links, "$ref": "#/$defs/0"}


def optional_properties(count):
    properties = {f"p{index}": {"const": index} for index in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def test_constraints_at_their_limits_are_served(served):
    def complete(**constraint):
        return served.complete(max_tokens=50, extra_body=constraint).choices[0].text

    assert complete(guided_json=chain(MAX_SCHEMA_DEPTH - 5)).strip() == "null"
    served.say("option 2099")
    assert complete(guided_choice=[f"option {index}" for index in range(2100)]) == "option 2099"
    served.say("")
    assert complete(guided_choice=["", "a"]) == ""
    schema = optional_properties(600)
    served.say('{"p0": 0, "p399": 399}')
    assert complete(guided_json=schema) == '{"p0": 0, "p399": 399}'


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (chain(300), f"limit of {MAX_SCHEMA_DEPTH} levels"),
        (chain(300, order=-1), f"limit of {MAX_SCHEMA_DEPTH} levels"),
        ({"$defs": {str(i): {"$anchor": f"a{i}", "$ref": f"#a{i + 1}"} for i in range(300)}}, "levels"),
        (optional_properties(1100), f"1100 properties, and the limit is {MAX_PROPERTIES}"),
    ],
    ids=["chain", "chain-backwards", "anchors", "properties"],
)
def test_a_schema_past_a_limit_is_refused_before_it_is_compiled(schema, limit):
    with pytest.raises(ApiError, match=limit):
        prepare(TEXT, {"prompt": "Hi", "guided_json": schema})
    strict = tool("f", {key: value for key, value in schema.items() if key != "$ref"}, strict=True)
    with pytest.raises(ApiError, match=limit):
        prepare(CHAT, {"messages": HI, "tools": [strict]})


def test_whitespace_in_json_is_bounded(served):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    served.say('{"ok"' + " " * 400)
    (choice,) = served.complete(
        max_tokens=300, extra_body={"guided_json": schema | {"additionalProperties": False}}
    ).choices
    assert choice.finish_reason == "stop" and json.loads(choice.text).keys() == {"ok"}


def test_allowed_tools_keeps_the_prompt_and_binds_the_calls(served):
    tools = [tool("ping", {"type": "object", "properties": {}}), tool("pong", {"type": "object", "properties": {}})]
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "pong"}}]}
    served.say("</think>" + calls(invoke("ping")))
    turn = served.turn(False, tools=tools, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert turn["calls"] == [("pong", "{}")] and '"name": "ping"' in served.prompt


def test_a_grammar_that_proves_impossible_is_the_clients_error(served):
    served.say("Hmm.</think>")
    with pytest.raises(openai.BadRequestError, match="grammar"):
        served.chat(extra_body={"guided_json": {"$ref": "#"}})
