import json

import openai
import pydantic
import pytest

from dsv4jax.server.routes.responses.memory import RecentItems
from tests.server.harness import HI, MODEL, WEATHER, calls, events, invoke

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER}]


def respond(served, stream, input="Hi", **options):
    if not stream:
        return served.openai.responses.create(model=MODEL, input=input, **options)
    with served.openai.responses.stream(model=MODEL, input=input, **options) as events:
        return list(events)[-1].response


def test_reasoning_text_and_usage(served, stream):
    served.say("Hmm.</think>你好")
    reply = respond(served, stream, instructions="Be brief.", temperature=0.5, store=False, max_output_tokens=50)
    assert (reply.status, reply.output[0].content[0].text, reply.output_text) == ("completed", "Hmm.", "你好")
    assert (reply.usage.input_tokens, reply.usage.output_tokens, reply.usage.total_tokens) == (15, 12, 27)
    assert reply.temperature == served.params.temperature == 0.5 and "Be brief." in served.prompt


def test_cached_tokens_and_running_out(served, stream):
    served.say("a long thought")
    replies = [respond(served, stream, f"responses {stream} " * 20, max_output_tokens=3) for _ in "12"]
    assert [reply.usage.input_tokens_details.cached_tokens for reply in replies] == [0, 256]
    assert (replies[0].status, replies[0].incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_tool_loop(served, stream):
    items = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    served.say("Look it up.</think>" + calls(invoke("weather", city="Oslo")))
    options = {"tools": TOOLS, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    reply = respond(served, stream, items, **options)
    call = reply.output[-1]
    assert (call.type, call.name, json.loads(call.arguments)) == ("function_call", "weather", {"city": "Oslo"})

    items += [item.to_dict() for item in reply.output]
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"})
    served.say("</think>It is sunny.")
    assert respond(served, stream, items, **options).output_text == "It is sunny."
    assert served.prompt.startswith("<｜begin▁of▁sentence｜>Be brief.")
    assert "<think>Look it up.</think>" in served.prompt and "<tool_result>Sunny</tool_result>" in served.prompt


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "pick"}])
def test_a_forced_call_while_thinking(served, choice):
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
    served.say("Hmm.</think>No.")
    tools = [{"type": "function", "name": "pick", "parameters": schema}]
    reply = respond(
        served, False, tools=tools, tool_choice=choice, reasoning={"effort": "low"}, parallel_tool_calls=False
    )
    assert [item.type for item in reply.output] == ["reasoning", "function_call"]
    assert reply.output[1].arguments == '{"n": 7}'


def test_a_strict_tool_in_a_namespace(served):
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
    member = {"type": "function", "name": "pick", "parameters": schema, "strict": True}
    served.say("</think>" + calls(invoke("dice__pick", n=8)))
    tools = [{"type": "namespace", "name": "dice", "description": "Dice", "tools": [member]}]
    call = respond(served, False, tools=tools).output[-1]
    assert (call.namespace, call.name, call.arguments) == ("dice", "pick", '{"n": 7}')


def test_structured_output(served):
    class Verdict(pydantic.BaseModel):
        sure: bool

    served.say('Hmm.</think>{"sure":tXXX}')
    assert served.openai.responses.parse(model=MODEL, input="Hi", text_format=Verdict).output_parsed.sure is True


def test_logprobs(served):
    served.say("</think>ab")
    reply = respond(served, False, include=["message.output_text.logprobs"])
    assert [entry.token for entry in reply.output[-1].content[0].logprobs] == ["a", "b"]


def test_a_custom_tool_takes_free_text(served, stream):
    tools = [{"type": "custom", "name": "sql", "format": {"type": "grammar", "syntax": "regex", "definition": "SEL.*"}}]
    served.say("</think>" + calls(invoke("sql", input='SELECT "a"\n')))
    (call,) = respond(served, stream, tools=tools).output
    assert (call.type, call.name, call.input) == (
        "custom_tool_call",
        "sql",
        'SELECT "a"\n',
    ) and "SEL.*" in served.prompt


def test_a_tool_search_that_the_client_runs(served, stream):
    search = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {}}}}
    served.say("</think>" + calls(invoke("tool_search", query="sky")))
    (call,) = respond(served, stream, tools=[search]).output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "sky"})

    first_prompt = served.prompt
    found = {
        "type": "tool_search_output",
        "call_id": call.call_id,
        "tools": [{"type": "namespace", "name": "sky", "tools": TOOLS}],
    }
    served.say("</think>" + calls(invoke("sky__weather", city="Oslo")))
    (call,) = respond(served, stream, [*HI, call.to_dict(), found], tools=[search]).output
    assert (call.namespace, call.name) == ("sky", "weather")
    assert served.prompt.startswith(first_prompt) and '<tool_result>{"name": "sky__weather"' in served.prompt


def test_reasoning_comes_back_in_its_encrypted_content(served):
    served.say("Look 想.</think>" + calls(invoke("weather", city="Oslo")))
    thought, call = respond(served, False, tools=TOOLS, include=["reasoning.encrypted_content"], store=False).output
    sealed = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
    respond(served, False, [*HI, sealed, call.to_dict()], tools=TOOLS)
    assert "<think>Look 想.</think>" in served.prompt

    respond(served, False, [*HI, {"type": "item_reference", "id": thought.id}], tools=TOOLS)
    assert "Look" not in served.prompt
    with pytest.raises(openai.BadRequestError, match=r"input\[1\].*does not hold"):
        respond(served, False, [*HI, {"id": call.id}])


def test_the_least_recently_used_items_are_forgotten():
    items = RecentItems(max_bytes=25_000)
    for name in "abc":
        items.add({"id": name}, 10_000)
        assert items.get("a") == {"id": "a"}
    assert (items.get("b"), items.get("c")) == (None, {"id": "c"})


def test_events_are_numbered_and_each_item_is_closed(served):
    served.say("Hmm.</think>Sure." + calls(invoke("weather", city="Oslo"), invoke("weather", city="Lima"))[:-40])
    sent = events(served.fetch("/v1/responses", {"input": "Hi", "tools": TOOLS, "stream": True})[1])
    assert [event["sequence_number"] for event in sent] == list(range(len(sent)))
    done = [event["item"] for event in sent if event["type"] == "response.output_item.done"]
    assert [item["status"] for item in done] == ["completed"] * 3 + ["incomplete"]
    assert (sent[-1]["type"], sent[-1]["response"]["output"]) == ("response.incomplete", done)
