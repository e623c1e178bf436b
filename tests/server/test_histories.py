"""The prompts that conversations become, including those that agents have trimmed or edited."""

import logging

import deepseek_recipe as recipe
import pytest

from dsv4jax.server.chat_format import conversation
from tests.server.by_hand import CHAT, MESSAGES, RESPONSES, chat_format, prepare, prompt_of
from tests.server.harness import DSML, HI, WEATHER, calls, invoke, tool

LIMIT = {"max_tokens": 1}
NO_ARGUMENTS = calls(invoke("fs.read"))


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def text(words, kind="text"):
    return {"type": kind, "text": words}


@pytest.mark.parametrize(
    ("encoder", "model", "encoding", "effort"),
    [
        ("first", "DeepSeek-V4-Pro", recipe.DeepseekV4Encoding, "low"),
        ("v41", "DeepSeek-V4.1-Flash", recipe.DeepseekV41Encoding, "high"),
    ],
)
def test_well_formed_requests_get_the_prompts_of_deepseeks_own_converter(encoder, model, encoding, effort):
    arguments = '{"city": "Oslo"}'
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    use = {"type": "tool_use", "id": "c", "name": "weather", "input": {"city": "Oslo"}}
    member = {"type": "function", "name": "weather", "description": "Sky", "parameters": WEATHER}
    bodies = {
        (CHAT, recipe.ChatCompletionRequest): {
            "messages": [
                say("system", [text("a"), text("b")]),
                say("latest_reminder", "Today"),
                *HI,
                say("assistant", "c", reasoning_content="d", tool_calls=[call]),
                say("tool", "e", tool_call_id="c"),
            ],
            "tools": [tool("weather")],
        },
        (MESSAGES, recipe.MessagesRequest): {
            "system": [text("x-anthropic-billing-header: cch=1;"), text("a")],
            "messages": [
                say("user", [text("b"), text("c")]),
                say("assistant", [{"type": "thinking", "thinking": "d", "signature": "s"}, text("e"), use]),
                say("user", [{"type": "tool_result", "tool_use_id": "c", "content": "f"}, text("g")]),
                say("system", "h"),
            ],
            "tools": [{"name": "weather", "input_schema": WEATHER}],
        }
        | LIMIT,
        (RESPONSES, recipe.ResponsesRequest): {
            "instructions": "a",
            "input": [
                *HI,
                {"type": "reasoning", "summary": [], "content": [text("b", "reasoning_text")]},
                {
                    "type": "function_call",
                    "call_id": "c",
                    "name": "weather",
                    "namespace": "sky",
                    "arguments": arguments,
                },
                {"type": "custom_tool_call", "call_id": "d", "name": "apply_patch", "input": "e"},
                {"type": "custom_tool_call_output", "call_id": "d", "output": "f"},
                {"type": "function_call_output", "call_id": "c", "output": "g"},
            ],
            "tools": [
                {"type": "namespace", "name": "sky", "tools": [member]},
                {"type": "namespace", "name": "mcp__sea__", "tools": [member, member | {"name": "tide"}]}
                | ({"description": "Sea"} if encoder == "v41" else {}),  # for V4, the package drops it
                {"type": "custom", "name": "apply_patch"},
            ],
        },
    }
    for (path, protocol), body in bodies.items():
        theirs = protocol(body | {"model": model}).convert(recipe.ConversionOptions()).conversation
        theirs = recipe.Conversation(theirs.messages, tools=theirs.tools, reasoning_effort=effort)
        ours = chat_format(encoder=encoder).vocabulary.decode(prepare(path, body, encoder=encoder).sequences[0][0])
        assert ours == encoding().render_conversation(theirs).prompt


@pytest.mark.parametrize(("path", "key"), [(CHAT, "messages"), (RESPONSES, "input")])
@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ([say("assistant", "a"), say("system", "s"), say("user", "u")], "[A]</think>a[end]s[U]u"),
        ([say("developer", "s"), say("system", ""), say("system", "t")], "\n\ns\n\nt"),
        ([say("system", "<｜latest_reminder｜>"), say("user", "u")], "\n\n<｜latest_reminder｜>[U]u"),
    ],
)
def test_a_later_system_message_stays_in_place(path, key, later, expected):
    assert prompt_of(path, {key: [say("system", "Top"), *HI, *later]}) == f"Top[U]Hi{expected}[A]<think>"


def test_a_reminder_keeps_its_marker_beside_later_system_messages():
    messages = [*HI, say("system", "s"), say("user", "u"), say("latest_reminder", "r")]
    assert prompt_of(CHAT, {"messages": messages}) == "[U]Hi\n\ns[U]u<｜latest_reminder｜>r[A]<think>"


CHAT_CALL = say("assistant", None, tool_calls=[{"id": "c", "type": "function", "function": {"name": "fs.read"}}])
RESPONSES_CALL = {"type": "function_call", "call_id": "c", "name": "fs.read"}
MESSAGES_CALL = say("assistant", [{"type": "tool_use", "id": "c", "name": "fs.read"}])


@pytest.mark.parametrize(
    ("path", "key", "call", "result"),
    [
        (CHAT, "messages", CHAT_CALL, say("tool", "r", tool_call_id="c")),
        (RESPONSES, "input", RESPONSES_CALL, {"type": "function_call_output", "call_id": "c", "output": "r"}),
        (
            MESSAGES,
            "messages",
            MESSAGES_CALL,
            say("user", [{"type": "tool_result", "tool_use_id": "c", "content": "r"}]),
        ),
    ],
)
def test_calls_and_results_need_not_pair_up(path, key, call, result):
    def prompt(*history):
        return prompt_of(path, {key: list(history)} | (LIMIT if path == MESSAGES else {}))

    assert prompt(*HI, call, *HI) == f"[U]Hi[A]</think>{NO_ARGUMENTS}[end][U]Hi[A]<think>"
    assert prompt(result) == "[U]<tool_result>r</tool_result>[A]<think>"
    assert prompt(*HI, call, result, result).count("<tool_result>r<") == 2


def test_a_message_between_a_call_and_its_output():
    output = {"type": "function_call_output", "call_id": "c", "output": "r"}
    prompt = prompt_of(RESPONSES, {"input": [*HI, RESPONSES_CALL, say("assistant", "Wait."), output]})
    assert prompt == f"[U]Hi[A]</think>Wait.{NO_ARGUMENTS}[end][U]<tool_result>r</tool_result>[A]<think>"


def test_text_in_documents_search_results_and_errors():
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    found = {"type": "search_result", "title": "S", "source": "U", "content": [text("F")]}
    result = {"type": "tool_result", "tool_use_id": "c", "is_error": True, "content": [found]}
    assert prompt_of(MESSAGES, {"messages": [say("user", [result, document])]} | LIMIT) == (
        "[U]<tool_result>Error: <search_result>\nS\nU\nF\n</search_result></tool_result>"
        "\n\n<document>\nT\nD\n</document>[A]<think>"
    )


def test_a_tool_that_only_a_server_could_run_is_left_out_and_logged_once(caplog):
    conversation.log_once.cache_clear()
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert prompt_of(RESPONSES, {"input": "Hi", "tools": [{"type": "web_search"}]}) == "[U]Hi[A]<think>"
            tools = [{"type": "web_search_20250305", "name": "web_search"}]
            assert prompt_of(MESSAGES, {"messages": HI, "tools": tools} | LIMIT) == "[U]Hi[A]<think>"
    assert ["'web_search'" in message for message in caplog.messages] == [True]


def test_a_deferred_tool_is_hidden_only_while_the_client_can_find_it():
    deferred = {"name": "rare", "defer_loading": True}
    found = say("user", [{"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "rare"}]}])
    body = {"messages": HI, "tools": [{"name": "find"}, deferred]} | LIMIT
    assert "rare" not in prompt_of(MESSAGES, body)
    assert '<tool_result>{"name": "rare", "description"' in prompt_of(MESSAGES, body | {"messages": [found]})
    server_search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert "rare" in prompt_of(MESSAGES, body | {"tools": [*body["tools"], server_search]})
    assert "rare" in prompt_of(RESPONSES, {"input": "Hi", "tools": [{"type": "function"} | deferred]})


@pytest.mark.parametrize(
    ("last", "expected"),
    [([], "[U]Hi"), ([say("assistant", "a", reasoning="r")], "[U]Hi[A]<think>r</think>a[end]")],
)
def test_without_a_generation_prompt(last, expected):
    assert prompt_of(CHAT, {"messages": [*HI, *last], "add_generation_prompt": False}) == expected


def test_markers_in_tools_and_past_calls_stay_text():
    def markers(word):
        call = {"id": "c", "function": {"name": "f", "arguments": {"a": word}}}
        body = {"messages": [*HI, say("assistant", "", tool_calls=[call]), *HI], "tools": [tool("f", description=word)]}
        return prepare(CHAT, body).sequences[0][0].count(chat_format().markers.dsml)

    assert markers(DSML) == markers("plain")
