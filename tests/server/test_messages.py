import pytest

from tests.server.harness import HI, MODEL, WEATHER, calls, invoke

TOOLS = [{"name": "weather", "input_schema": WEATHER}]
OFF = {"type": "disabled"}


def respond(served, stream, messages=HI, max_tokens=1000, **options):
    if not stream:
        return served.anthropic.messages.create(model=MODEL, messages=messages, max_tokens=max_tokens, **options)
    with served.anthropic.messages.stream(model=MODEL, messages=messages, max_tokens=max_tokens, **options) as events:
        return events.get_final_message()


def test_thinking_text_and_usage(served, stream):
    served.say("Hmm.</think>你好")
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    reply = respond(served, stream, system=system, metadata={"user_id": "u"}, extra_body={"top_k": 3})
    assert (reply.content[0].thinking, reply.content[1].text, reply.stop_reason) == ("Hmm.", "你好", "end_turn")
    assert (reply.usage.input_tokens, reply.usage.output_tokens, served.params.top_k) == (15, 12, 3)
    assert served.anthropic.messages.count_tokens(model=MODEL, messages=HI, system=system).input_tokens == 15


def test_cached_tokens_and_running_out(served, stream):
    served.say("a long thought")
    messages = [{"role": "user", "content": f"messages {stream} " * 20}]
    cold, warm = (respond(served, stream, messages, max_tokens=3) for _ in "12")
    assert (cold.usage.cache_read_input_tokens, warm.usage.cache_read_input_tokens) == (0, 256)
    assert (cold.usage.input_tokens - warm.usage.input_tokens, cold.stop_reason) == (256, "max_tokens")


def test_a_tool_loop(served, stream):
    served.say("Look it up.</think>" + calls(invoke("weather", city="Oslo")))
    reply = respond(served, stream, tools=TOOLS)
    call = reply.content[-1]
    assert (call.name, call.input, reply.stop_reason) == ("weather", {"city": "Oslo"}, "tool_use")

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Sunny"}]}
    messages = [*HI, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    served.say("</think>It is sunny.")
    assert respond(served, stream, messages, tools=TOOLS).content[-1].text == "It is sunny."
    assert "<think>Look it up.</think>" in served.prompt and "<tool_result>Sunny</tool_result>" in served.prompt


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "pick"}])
def test_a_forced_call(served, choice):
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
    served.say("No.")
    choice = choice | {"disable_parallel_tool_use": True}
    (call,) = respond(served, False, tools=[{"name": "pick", "input_schema": schema}], tool_choice=choice).content
    assert (call.name, call.input) == ("pick", {"n": 7})


def test_structured_output(served):
    served.say("maybe")
    config = {"format": {"type": "json_schema", "schema": {"enum": [41]}}}
    assert respond(served, False, thinking=OFF, output_config=config).content[0].text == "41"


def test_stop_sequences(served, stream):
    served.say("one two")
    reply = respond(served, stream, thinking=OFF, stop_sequences=[" t"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("one", "stop_sequence", " t")


def test_a_final_assistant_message_is_continued(served):
    served.say(" blue.")
    reply = respond(served, False, [*HI, {"role": "assistant", "content": "The sky is"}])
    assert served.prompt.endswith("The sky is") and [block.text for block in reply.content] == [" blue."]


def test_an_agents_large_limits_are_cut_to_the_context(served):
    served.say("</think>ok")
    reply = respond(served, True, max_tokens=32000, thinking={"type": "enabled", "budget_tokens": 31999})
    assert reply.content[-1].text == "ok" and (served.params.max_tokens, served.params.grammar) == (4090, None)
