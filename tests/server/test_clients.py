"""The shapes of real clients' requests, each through a tool loop. docs/guides/clients.md has their versions."""

import json

import pytest

from tests.server.by_hand import CHAT, MESSAGES, RESPONSES, TEXT
from tests.server.harness import MODEL, calls, events, invoke, summary

SCHEMA = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {"cmd": {"type": "string", "maxLength": 255}},
    "required": ["cmd"],
    "additionalProperties": False,
}
RUN = {"name": "run", "description": "Runs a command", "parameters": SCHEMA}


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def codex():
    history = [
        {
            "type": "message",
            "id": "msg_1",
            "role": "developer",
            "content": parts("input_text", "Be brief.", "Be safe."),
        },
        {"type": "message", "id": "msg_2", "role": "user", "content": parts("input_text", "Count.")},
    ]
    member = {"type": "function", "name": "get", "strict": False, "parameters": {"type": "object", "properties": {}}}
    tools = [
        {"type": "function", "strict": False} | RUN,
        {"type": "namespace", "name": "goals", "description": "Goals", "tools": [member]},
        {"type": "web_search", "external_web_access": False},
    ]
    options = {
        "tools": tools,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"session_id": "thread"},
    }
    while True:
        sent = yield RESPONSES, options | {"input": history}
        history += [event["item"] for event in sent if event["type"] == "response.output_item.done"]
        history.append(
            {"type": "function_call_output", "id": "fco_1", "call_id": history[-1]["call_id"], "output": "ok"}
        )


def ai_sdk_responses():
    history = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": parts("input_text", "Count.")}]
    while True:
        tools = [{"type": "function", "strict": True} | RUN]
        sent = yield RESPONSES, {"input": history, "tools": tools, "tool_choice": "auto"}
        *items, call = sent[-1]["response"]["output"]
        history += [{"type": "item_reference", "id": item["id"]} for item in items]
        history.append({key: call[key] for key in ("type", "call_id", "name", "arguments")})
        history.append({"type": "function_call_output", "call_id": call["call_id"], "output": "ok"})


def opencode():
    """Also the AI SDK's OpenAI-compatible provider, on which opencode is built."""
    history = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Count."}]
    tools = [{"type": "function", "function": RUN}]
    options = {"max_tokens": 1000, "tools": tools, "tool_choice": "auto", "stream_options": {"include_usage": True}}
    while True:
        sent = yield CHAT, options | {"messages": history}
        turn = summary([chunk["choices"][0]["delta"] for chunk in sent[:-1]], None)
        ((name, arguments),) = turn["calls"]
        call = {"id": "call_1", "type": "function", "function": {"name": name, "arguments": arguments}}
        history.append(
            {
                "role": "assistant",
                "content": turn["content"],
                "reasoning_content": turn["reasoning"],
                "tool_calls": [call],
            }
        )
        history.append({"role": "tool", "tool_call_id": "call_1", "content": "ok"})


def anthropic_agent(**options):
    history = [{"role": "user", "content": parts("text", "Count.")}]
    tools = [{"name": "run", "description": "Runs a command", "input_schema": SCHEMA, "eager_input_streaming": True}]
    while True:
        sent = yield MESSAGES, {"messages": history, "tools": tools} | options
        deltas = [event["delta"] for event in sent if event["type"] == "content_block_delta"]
        thinking, signature, text, arguments = (
            "".join(delta.get(key, "") for delta in deltas) for key in ("thinking", "signature", "text", "partial_json")
        )
        use = [event["content_block"] for event in sent if event["type"] == "content_block_start"][-1]
        thought = {"type": "thinking", "thinking": thinking, "signature": signature}
        blocks = [thought, *parts("text", text), use | {"input": json.loads(arguments)}]
        history.append({"role": "assistant", "content": blocks})
        history.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use["id"], "content": "ok"}]}
        )


def ai_sdk_anthropic():
    return anthropic_agent(max_tokens=4096, system=parts("text", "Be brief."), tool_choice={"type": "auto"})


def claude_code():
    system = parts("text", "x-anthropic-billing-header: cch=1;", "Be brief.")
    return anthropic_agent(
        max_tokens=32000,
        system=[system[0], system[1] | {"cache_control": {"type": "ephemeral"}}],
        metadata={"user_id": "user"},
        thinking={"type": "adaptive", "display": "omitted"},
        output_config={"effort": "high"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    )


@pytest.mark.parametrize("client", [codex, ai_sdk_responses, opencode, ai_sdk_anthropic, claude_code])
def test_each_step_of_a_tool_loop_extends_the_last(served, client):
    """The next prompt starts with this prompt and the model's own tokens, so nothing is lost and all is cached."""
    agent = client()
    path, body = next(agent)
    so_far = "<｜begin▁of▁sentence｜>Be brief."
    for step in range(3):
        reply = f"Thought {step}.</think>Step {step}." + calls(invoke("run", cmd=f"echo {step}"))
        served.say(reply)
        status, text = served.fetch(path, body | {"model": MODEL, "stream": True})
        assert status == 200 and served.prompt.startswith(so_far)
        so_far = f"{served.prompt}{reply}<｜end▁of▁sentence｜><｜User｜><tool_result>ok</tool_result>"
        path, body = agent.send(events(text))


def test_lm_eval(served):
    common = {"model": MODEL, "temperature": 0, "seed": 1234}
    prompts = [served.encode("Two? Yes"), served.encode("Two? No")]
    _, reply = served.fetch(TEXT, common | {"prompt": prompts, "max_tokens": 1, "logprobs": 1, "echo": True})
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        scores = choice["logprobs"]
        assert len(scores["token_logprobs"]) == len(scores["top_logprobs"]) == len(prompt) + 1
        assert all(
            score <= max(top.values())
            for score, top in zip(scores["token_logprobs"][1:], scores["top_logprobs"][1:], strict=True)
        )

    generation = common | {"max_tokens": 256, "stop": ["Question:", "<｜end▁of▁sentence｜>"]}
    served.say("Yes. Question: Three?")
    assert [choice["text"] for choice in served.fetch(TEXT, generation | {"prompt": prompts})[1]["choices"]] == [
        "Yes. "
    ] * 2
    served.say("Hmm.</think>Yes. Question: Three?")
    _, reply = served.fetch(CHAT, generation | {"messages": [{"role": "user", "content": "Two?"}]})
    assert reply["choices"][0]["message"]["content"] == "Yes. "
