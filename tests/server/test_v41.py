"""V4.1's chat format. test_parser.py and test_histories.py cover it too."""

import contextlib
import json

import pytest
import tokenizers

from dsv4jax.server.service import Service
from tests.server.by_hand import CHAT, MESSAGES, RESPONSES
from tests.server.harness import HI, MODEL, WEATHER, Served, as_v41, calls, invoke, summary, tool, v41_tokenizer
from tests.server.process import Process
from tests.server.test_constraints import NOISE, TOOLS, check_calls

V41 = {"chat_encoder": "v41"}
EFFORT = "<｜System｜>Reasoning Effort: {} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
WITH_EFFORT = {
    CHAT: lambda effort: {"messages": HI, "max_tokens": 1, "reasoning_effort": effort},
    RESPONSES: lambda effort: {"input": "Hi", "max_output_tokens": 1, "reasoning": {"effort": effort}},
    MESSAGES: lambda effort: {"messages": HI, "max_tokens": 1, "output_config": {"effort": effort}},
}


@pytest.fixture(scope="module")
def v41():
    with contextlib.closing(Served(tokenizer=v41_tokenizer, engine=V41)) as served:
        yield served


@pytest.fixture(scope="module")
def real(release_data):
    spec = json.loads((release_data / "tokenizer" / "tokenizer.json").read_text())
    renamed = json.loads((release_data / "tokenizer" / "v41-added-tokens.json").read_text())
    by_id = {token["id"]: token for token in renamed}
    spec["added_tokens"] = [token | by_id.get(token["id"], {}) for token in spec["added_tokens"]]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    with contextlib.closing(Served(tokenizer=lambda: tokenizer, engine=V41, vocab_size=129_280)) as served:
        yield served


def test_the_vectors(real, release_data):
    for vector in json.loads((release_data / "encoding" / "v41-vectors.json").read_text()):
        assert real.fetch("/tokenize", vector["request"])[1]["tokens"] == vector["token_ids"], vector["name"]


def test_a_numbered_effort_has_the_tokens_of_its_text(real):
    for effort in (1, 42, 100):
        _, reply = real.fetch("/tokenize", {"messages": HI, "chat_template_kwargs": {"reasoning_effort": effort}})
        text = f"<｜begin▁of▁sentence｜>{EFFORT.format(effort)}<｜User｜>Hi<｜Assistant｜><think>"
        assert reply["tokens"] == real.encode(text)


def test_the_grammar_allows_the_natural_tokens_of_a_call(real):
    block = calls(invoke("weather", city="北京 <b>"), invoke("free", lines=[1, 2]))
    reply = real.encode(f"Look.</think>{as_v41(block)}<｜end▁of▁sentence｜>")
    real.say(reply)
    tools = [tool("weather", strict=True), tool("free", {"type": "object"})]
    (result,) = real.chat(tools=tools, extra_body={"return_token_ids": True}).choices
    assert result.token_ids == reply and real.params.grammar is not None
    assert [call.function.arguments for call in result.message.tool_calls] == [
        '{"city": "北京 <b>"}',
        '{"lines": [1, 2]}',
    ]


@pytest.mark.parametrize("path", WITH_EFFORT)
def test_efforts(v41, path):
    numbers = {None: 75, "minimal": 50, "low": 50, "medium": 75, "high": 75, "xhigh": 75, "max": 100, 7: 7, 100: 100}
    for effort, number in numbers.items():
        assert v41.fetch(path, WITH_EFFORT[path](effort))[0] == 200
        assert v41.prompt == f"<｜begin▁of▁sentence｜>{EFFORT.format(number)}<｜User｜>Hi<｜Assistant｜><think>"
    for effort in (0, 101, 7.5, True, "7", [7]):
        status, reply = v41.fetch(path, WITH_EFFORT[path](effort))
        assert status == 400 and "effort' must be 'none', " in reply["error"]["message"]


def test_a_numbered_effort_is_for_v41_while_it_thinks(v41, served):
    v41.chat(reasoning_effort=7, max_tokens=1, extra_body={"thinking": {"type": "disabled"}})
    assert v41.prompt == "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>"
    status, reply = served.fetch(RESPONSES, WITH_EFFORT[RESPONSES](7))
    assert status == 400 and "'reasoning.effort' may be a number only for V4.1" in reply["error"]["message"]


def test_later_system_messages_and_reminders_stay_whole(v41):
    later = [("developer", "s"), ("user", "u"), ("latest_reminder", "a"), ("latest_reminder", "b")]
    v41.chat([*HI, *({"role": role, "content": text} for role, text in later)], reasoning_effort="none", max_tokens=1)
    assert v41.prompt.endswith("Hi<｜System｜>s<｜User｜>u<｜latest_reminder｜>a\n\nb<｜Assistant｜></think>")


def test_every_protocol_gives_the_call(v41, stream):
    v41.say("Hmm.</think>" + as_v41(calls(invoke("weather", city="Oslo"))))
    assert v41.turn(stream, tools=[tool("weather")])["calls"] == [("weather", '{"city": "Oslo"}')]
    assert "<｜DSML｜ calls>" in v41.prompt
    tools = [{"name": "weather", "input_schema": WEATHER}]
    message = v41.anthropic.messages.create(model=MODEL, messages=HI, max_tokens=999, tools=tools)
    assert message.content[-1].input == {"city": "Oslo"}
    response = v41.openai.responses.create(model=MODEL, input="Hi", tools=[{"type": "function", "name": "weather"}])
    assert response.output[-1].arguments == '{"city": "Oslo"}'


def test_a_call_in_a_namespace(v41):
    v41.say(as_v41(calls(invoke("sky::weather", city="Oslo"))))
    member = {"type": "function", "name": "weather", "parameters": WEATHER}
    body = {"input": "Hi", "tools": [{"type": "namespace", "name": "sky", "tools": [member]}]}
    _, reply = v41.fetch(RESPONSES, body | {"tool_choice": {"type": "function", "namespace": "sky", "name": "weather"}})
    (call,) = reply["output"]
    assert (call["namespace"], call["name"], call["arguments"]) == ("sky", "weather", '{"city": "Oslo"}')


def test_a_forced_call_has_v41s_tags(v41):
    v41.say(NOISE)
    (choice,) = v41.chat(tools=TOOLS, tool_choice="required", seed=0, extra_body={"return_token_ids": True}).choices
    check_calls(summary([choice.message.to_dict()], choice.finish_reason))
    assert v41.tokenizer.decode(choice.token_ids).startswith('\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="')


def test_images_are_refused(v41):
    parts = {CHAT: "image_url", "/tokenize": "image_url", RESPONSES: "input_image", MESSAGES: "image"}
    for path, kind in parts.items():
        messages = [{"role": "user", "content": [{"type": kind}]}]
        body = {"input": messages} if path == RESPONSES else {"messages": messages}
        status, reply = v41.fetch(path, body | ({"max_tokens": 1} if path == MESSAGES else {}))
        assert status == 400 and f"{kind}', which is not supported: this server reads" in reply["error"]["message"]


def test_the_format_cannot_be_another_generations(v41, served, serve):
    with pytest.raises(ValueError, match=r"'0731' is not one of DeepSeek-V4\.1's"):
        Service(v41.engine, MODEL, is_0731=True)
    with pytest.raises(ValueError, match="'v41' is not one of DeepSeek-V4's"):
        Service(served.engine, MODEL, chat_encoder="v41")
    status, reply = serve(engine=V41).fetch(CHAT, {"messages": HI})  # with V4's tokenizer
    assert status == 400 and "markers of its chat format" in reply["error"]["message"]


@pytest.mark.extra
def test_the_command_serves_a_v41_checkpoint(golden, tmp_path):
    case = golden("v41-tiny")
    flags = [str(case.folder), "--served_model_name=nano", "--dtype=float32", "--noquantize_cache", "--record_experts"]
    flags += ["--max_context=2048", "--chunk_size=128", "--max_batch_size=2", "--engram_tables=devices"]
    with Process(tmp_path, *flags, "--admin_key=root", f"--weights_dir={case.folder}") as server:
        server.await_log("Ready")

        def greedy(prompt):
            body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
            return server.client.post("/completions", body=body, cast_to=object)["choices"][0]["token_ids"]

        tokens = case.tokens.tolist()
        expected = [[int(logits.argmax())] for logits in case.stored["logits"][-3:]]
        assert [greedy(tokens[: position + 1]) for position in case.stored["positions"][-3:]] == expected

        reply = server.chat(messages=HI, reasoning_effort=42, max_tokens=4, extra_body={"return_token_ids": True})
        tokenizer = tokenizers.Tokenizer.from_file(str(case.folder / "tokenizer.json"))
        assert tokenizer.decode(reply.prompt_token_ids) == f"{EFFORT.format(42)}<｜User｜>Hi<｜Assistant｜><think>"
        assert reply.choices[0].routed_experts

        pick = tool("pick", {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]})
        reply = server.chat(messages=HI, tools=[pick], tool_choice="required", parallel_tool_calls=False)
        (call,) = reply.choices[0].message.tool_calls
        assert call.function.arguments in ('{"n": 1}', '{"n": 2}')

        assert server.administer("/update_weights", update_info={"weights_path": "."})[0] == 200
        assert greedy(tokens[: case.stored["positions"][-1] + 1]) == expected[-1]
