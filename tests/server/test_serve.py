"""The command itself, with the real model."""

import contextlib
import functools
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import types
from pathlib import Path

import openai
import pytest

from checkpoints.data import IDENTITY
from dsv4jax import Placement
from tests.server.harness import HI, tool, wait_until

pytestmark = pytest.mark.xdist_group("serve")

SERVE = [sys.executable, "-m", "dsv4jax.serve", "--port=0", "--compilation_cache_dir="]


@pytest.fixture(scope="module")
def environment():
    """The command must arrange its own devices."""
    return {key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES"} | {"JAX_PLATFORMS": "cpu"}


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", path, headers={"Authorization": "Bearer sesame"})
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.fixture(scope="module")
def nano(environment, tmp_path_factory):
    """Drafts with its MTP layer, and moves its experts every second."""
    folder = tmp_path_factory.mktemp("serve")
    flags = ["--mesh=8", "--max_context=1024", "--chunk_size=16", "--max_batch_size=8", "--api_key=sesame"]
    flags += ["--spare_experts=1", "--rebalance_every_s=1", f"--save_placement={folder / 'placement.json'}"]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        process = stack.enter_context(subprocess.Popen([*SERVE, *flags], env=environment, stderr=log))
        stack.callback(process.kill)

        def logged(pattern):
            assert process.poll() is None, (folder / "log").read_text()
            return re.search(pattern, (folder / "log").read_text())

        wait_until(lambda: logged("Listening"))
        port = int(logged(r"Listening on http://127.0.0.1:(\d+)")[1])
        assert get(port, "/health")[0] == 503
        wait_until(lambda: logged("Ready"), give_up_s=600)
        assert get(port, "/health")[0] == 200 and logged("8 simulated CPU")
        client = stack.enter_context(openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="sesame"))
        chat = functools.partial(client.chat.completions.create, model="nano", temperature=0, reasoning_effort="none")
        yield types.SimpleNamespace(process=process, port=port, folder=folder, chat=chat)


def user(text):
    return [{"role": "user", "content": text}]


def test_the_readmes_request_gets_the_readmes_reply(nano):
    readme = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    request = json.loads(re.search(r"(?s)-d '(.*?)'", readme)[1])
    message = nano.chat(**request, reasoning_effort=openai.omit).choices[0].message
    assert (
        f'"reasoning_content": "{message.reasoning_content}"' in readme and f'"content": "{message.content}"' in readme
    )


def test_a_tool_loop(nano):
    messages, tools = (
        user("What is the weather in Oslo?"),
        [tool("get_weather", description="Get the weather in a city")],
    )
    message = nano.chat(messages=messages, tools=tools).choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "foggy"}]
    assert nano.chat(messages=messages, tools=tools).choices[0].message.content == "It is foggy in Oslo."


def test_it_recalls_a_fact_from_beyond_its_windows(nano):
    filler = "The quiet river passed the old garden. The farmer watched the bright window. " * 42
    reply = nano.chat(
        messages=user(
            f"Ada's kite is pink. The river left the clock. Ben has a gold hat. {filler}What colour is Ada's kite?"
        )
    )
    assert reply.usage.prompt_tokens > 630 and reply.choices[0].message.content == "Ada's kite is pink."


def test_drafts_stop_at_a_stop_string_and_respect_a_grammar(nano):
    assert nano.chat(messages=user("Who are you?"), stop="oy Deep").choices[0].message.content == "I am nano, a t"
    yes_or_no = {"structured_outputs": {"choice": ["yes", "no"]}}
    reply = nano.chat(messages=HI, n=9, temperature=1, logprobs=True, presence_penalty=1, extra_body=yes_or_no)
    assert [choice.message.content in ("yes", "no") for choice in reply.choices] == [True] * 9


def test_it_drafts_rebalances_compiles_nothing_and_drains(nano):
    """The tests above have sent enough tokens to plan a placement from."""
    chunks = nano.chat(messages=user("Who are you?"), stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == IDENTITY
    wait_until((nano.folder / "placement.json").exists)
    assert Placement.load(nano.folder / "placement.json").experts.shape == (4, 8, 3)
    metrics = {
        name: float(value) for name, value in re.findall(r"(?m)^dsv4jax_(\S+) (\S+)$", get(nano.port, "/metrics")[1])
    }
    assert metrics["compilations_after_warm_up_total"] == 0 < metrics['expert_rows_total{device="7",layer="3"}']
    assert 0 < metrics["accepted_draft_tokens_total"] <= metrics["draft_tokens_total"]

    chunks = nano.chat(messages=HI, max_tokens=12, stream=True, extra_body={"ignore_eos": True})
    nano.process.send_signal(signal.SIGTERM)
    assert list(chunks)[-1].choices[0].finish_reason == "length"
    assert nano.process.wait(60) == 0


def test_a_bad_model_is_refused_without_a_stack_trace(environment, tmp_path):
    result = subprocess.run([*SERVE, f"--model={tmp_path}"], env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "config.json" in result.stderr and "Traceback" not in result.stderr
