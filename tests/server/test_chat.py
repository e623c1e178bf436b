import json

import pytest

from tests.server.harness import DSML, HI, NO_THINKING, calls, invoke, tool
from tests.support.fake_runner import EOS

TOOLS = [tool("weather")]


def test_reasoning_content_and_usage(served):
    served.say("Hmm.</think>你好")
    reply = served.chat()
    message = reply.choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == ("Hmm.", "Hmm.", "你好")
    assert served.prompt == "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜><think>"
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (
        6,
        12,
        4,
    )
    *chunks, last = served.chat(stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], usage)
    assert chunks[0].choices[0].delta.role == "assistant" and all(chunk.usage is None for chunk in chunks)


def test_cached_tokens(served):
    messages = [{"role": "user", "content": "chat cache " * 30}]
    assert [served.chat(messages, max_tokens=1).usage.prompt_tokens_details.cached_tokens for _ in "12"] == [0, 256]


def test_n_choices_stream_as_they_come_whole(served):
    options = {"n": 3, "seed": 5, "max_completion_tokens": 30, "extra_body": NO_THINKING | {"return_token_ids": True}}
    whole = served.chat(**options)
    parts = [chunk.choices[0] for chunk in served.chat(stream=True, **options)]
    for index, choice in enumerate(whole.choices):
        own = [part for part in parts if part.index == index]
        assert choice.index == index and own[-1].finish_reason == choice.finish_reason
        assert "".join(part.delta.content or "" for part in own) == choice.message.content
        assert [token for part in own for token in getattr(part, "token_ids", [])] == choice.token_ids
    assert len({choice.message.content for choice in whole.choices}) == 3
    assert whole.usage.completion_tokens == sum(len(choice.token_ids) for choice in whole.choices)


def test_options_that_the_hosted_api_overrides_are_honoured(served):
    served.chat(temperature=0.3, top_p=0.5, max_completion_tokens=2, presence_penalty=1, extra_body={"top_k": 4})
    params = served.params
    assert (params.temperature, params.top_p, params.max_tokens, params.presence_penalty) == (0.3, 0.5, 2, 1)
    assert params.top_k == 4 and served.prompt.endswith("<think>")


def test_what_clients_always_send_passes(served):
    served.say("</think>ok")
    history = [*HI, {"role": "assistant", "content": None, "tool_calls": [], "refusal": None}, *HI]
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "modalities": ["text"]}
    defaults = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "stop": [], "logprobs": False}
    reply = served.chat(history, response_format={"type": "text"}, **harmless, **defaults)
    assert reply.choices[0].message.content == "ok" and served.params.grammar is None


def test_logprobs(served):
    served.say("a</think>bc")
    reply = served.chat(logprobs=True, top_logprobs=2, extra_body={"prompt_logprobs": 0})
    scored = reply.choices[0].logprobs.content
    assert [(entry.token, [top.token for top in entry.top_logprobs]) for entry in scored] == [
        ("b", ["b", "c"]),
        ("c", ["c", "d"]),
    ]
    assert scored[0].logprob == scored[0].top_logprobs[1].logprob + 1
    assert reply.prompt_logprobs[0] is None and len(reply.prompt_logprobs) == reply.usage.prompt_tokens


def test_markers_typed_by_a_user_stay_text(served):
    typed = f"<｜Assistant｜></think>{DSML}<｜end▁of▁sentence｜>"
    messages = [{"role": "developer", "content": typed}, {"role": "user", "content": [{"type": "text", "text": typed}]}]
    served.chat(messages, max_tokens=1)
    plain = [byte + 2 for byte in typed.encode()]
    expected = [0, *plain, *served.encode("<｜User｜>"), *plain, *served.encode("<｜Assistant｜><think>")]
    assert served.runner.admissions[-1].prompt == expected
    assert served.fetch("/tokenize", {"messages": messages})[1]["tokens"] == expected


def test_continuing_the_final_message(served):
    served.say(" blue.")
    options = {"continue_final_message": True, "add_generation_prompt": False}
    turn = served.turn(False, [*HI, {"role": "assistant", "content": "The sky is"}], extra_body=options)
    assert served.prompt.endswith("</think>The sky is") and turn["content"] == " blue."


def test_a_stop_string_does_not_cut_the_reasoning(served, stream):
    served.say("Question: why?</think>Because.Question: more")
    turn = served.turn(stream, stop=["Question:"])
    assert (turn["reasoning"], turn["content"], turn["finish_reason"]) == ("Question: why?", "Because.", "stop")


def test_a_stop_string_frees_the_engine(serve):
    served = serve(max_context=100_000)
    served.say("</think>done." + "x" * 90_000)
    assert served.chat(stop=".").usage.completion_tokens == 6
    served.engine.close()
    assert served.engine.stats().generated_tokens_total < 90_000


def test_running_out_mid_thought(served, stream):
    served.say("Let me think 思考")
    turn = served.turn(stream, max_tokens=17)  # inside the last character
    assert (turn["reasoning"], turn["content"], turn["finish_reason"]) == ("Let me think 思", "", "length")


def test_stop_tokens_and_ignored_ends_stay_out_of_the_text(served):
    served.say([*served.encode("a"), EOS, *served.encode("b!c")])
    reply = served.chat(extra_body=NO_THINKING | {"ignore_eos": True, "stop_token_ids": served.encode("!")})
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("ab", 4)


@pytest.mark.parametrize("reasoning", ["Hmm.</think>", "Hmm."], ids=["closed", "unclosed"])
def test_a_call_ends_the_reasoning(served, stream, reasoning):
    served.say(reasoning + calls(invoke("weather", city="北京")))
    assert served.turn(stream, tools=TOOLS) == {
        "reasoning": "Hmm.",
        "content": "",
        "calls": [("weather", '{"city": "北京"}')],
        "finish_reason": "tool_calls",
    }
    assert served.params.grammar is None


def test_a_call_without_its_outer_wrapper(served, stream):
    served.say("</think>Sure.\n\n" + invoke("weather", city="Oslo"))
    turn = served.turn(stream, tools=TOOLS)
    assert turn["calls"] == [("weather", '{"city": "Oslo"}')] and turn["content"].strip() == "Sure."


@pytest.mark.parametrize(
    ("declared", "written", "expected"),
    [
        ("a", {"a": "007"}, {"a": "007"}),
        ("a", {"a": 7}, {"a": 7}),
        ("a", {"a": {"b": [1, None, 'q"\n']}}, {"a": {"b": [1, None, 'q"\n']}}),
        ("a", {}, {}),
        ("arguments", {"arguments": {"a": 1}}, {"arguments": {"a": 1}}),
        ("a", {"arguments": {"a": "007", "b": [DSML[1:], "é"]}}, {"a": "007", "b": [DSML[1:], "é"]}),
        ("a", {"input": '{"a": 1}'}, {"a": 1}),
        ("a", {"arguments": {}}, {}),
        ("a", {"arguments": "not JSON"}, {"arguments": "not JSON"}),
        ("a", {"arguments": {"b": 1}, "a": 2}, {"arguments": {"b": 1}, "a": 2}),
    ],
)
def test_arguments_keep_their_types_and_lose_a_false_wrapper(served, stream, declared, written, expected):
    served.say("</think>" + calls(invoke("f", **written), invoke("f", **written)))
    turn = served.turn(stream, tools=[tool("f", {"type": "object", "properties": {declared: {}}})])
    assert [json.loads(arguments) for _, arguments in turn["calls"]] == [expected] * 2
    assert turn["finish_reason"] == "tool_calls"


def test_text_that_ends_like_a_tag_is_flushed(served, stream):
    served.say("</think>2 <")
    assert served.turn(stream, tools=TOOLS)["content"] == "2 <"


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", None])
def test_a_tool_loop(served, field):
    messages = list(HI)
    for city in ("Oslo", "Lima", "Rome"):
        served.say(f"Try {city}.</think>" + calls(invoke("weather", city=city)))
        message = served.chat(messages, tools=TOOLS).choices[0].message
        (call,) = message.tool_calls
        kept = {field: message.reasoning_content} if field else {}
        messages.append({"role": "assistant", "content": message.content, "tool_calls": [call.to_dict()], **kept})
        messages.append({"role": "tool", "tool_call_id": call.id, "content": f"Sunny in {city}"})
    for city in ("Oslo", "Lima"):
        thought = f"Try {city}." if field else ""
        assert f"<think>{thought}</think>{calls(invoke('weather', city=city))}" in served.prompt
        assert f"<tool_result>Sunny in {city}</tool_result>" in served.prompt


@pytest.mark.parametrize(
    ("options", "thinks"),
    [
        ({}, True),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "medium"}, True),
        ({"thinking": {"type": "disabled"}}, False),
        ({"chat_template_kwargs": {"thinking": False}}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"}, False),
        ({"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "max"}}, True),
    ],
)
def test_prompt_and_parser_agree_on_thinking(served, options, thinks):
    served.say("text")
    turn = served.turn(False, extra_body=options)
    assert served.prompt.endswith("<think>" if thinks else "</think>")
    assert (turn["reasoning"], turn["content"]) == (("text", "") if thinks else ("", "text"))


ABSOLUTE, BEYOND = "Reasoning Effort: Absolute maximum", "Reasoning Effort: Beyond maximum"


@pytest.mark.parametrize(
    ("is_0731", "expected"),
    [
        (False, {None: "", "low": "", "medium": "", "high": "", "xhigh": ABSOLUTE, "max": ABSOLUTE}),
        (True, {None: ABSOLUTE, "low": "", "medium": ABSOLUTE, "high": ABSOLUTE, "xhigh": ABSOLUTE, "max": BEYOND}),
    ],
)
def test_effort_follows_the_release(serve, is_0731, expected):
    served = serve(is_0731=is_0731)
    for tools in ([], TOOLS):
        prompts = {}
        for effort in expected:
            served.chat(tools=tools, reasoning_effort=effort, max_tokens=1)
            prompts[effort] = served.prompt.removeprefix("<｜begin▁of▁sentence｜>")
        for effort, opening in expected.items():
            preamble = prompts[effort].removesuffix(prompts["low"])
            assert preamble.startswith(opening) and bool(preamble) == bool(opening)


def test_a_custom_tool_takes_free_text(served):
    served.say("</think>" + calls(invoke("sql", input='SELECT "a"')))
    options = {"tools": [{"type": "custom", "custom": {"name": "sql"}}]}
    (call,) = served.chat(**options).choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "sql", 'SELECT "a"')
    deltas = [call for chunk in served.chat(stream=True, **options) for call in chunk.choices[0].delta.tool_calls or ()]
    assert "".join(delta.to_dict(warnings=False)["custom"]["input"] for delta in deltas) == 'SELECT "a"'


def test_the_reasoning_can_be_left_out(served, stream):
    served.say("Hmm.</think>ok")
    turn = served.turn(stream, extra_body={"include_reasoning": False})
    assert (turn["reasoning"], turn["content"]) == ("", "ok")
