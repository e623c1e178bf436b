"""The command itself, with the real model."""

import contextlib
import http.client
import os
import re
import signal
import subprocess
import sys

import openai
import pytest

from tests.server.harness import HI, wait_until

SERVE = [sys.executable, "-m", "dsv4jax.serve", "--port=0", "--compilation_cache_dir="]


@pytest.fixture
def environment():
    """The command must arrange its own devices."""
    return {key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES"} | {"JAX_PLATFORMS": "cpu"}


def get(port, path):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request("GET", path, headers={"Authorization": "Bearer sesame"})
        response = connection.getresponse()
        return response.status, response.read().decode()


def test_serving_nano_on_eight_devices(environment, tmp_path):
    log = tmp_path / "log"
    flags = ["--mesh=8", "--max_context=512", "--chunk_size=8", "--max_batch_size=8", "--api_key=sesame"]
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(
            subprocess.Popen([*SERVE, *flags], env=environment, stderr=stack.enter_context(log.open("w")))
        )
        stack.callback(process.kill)

        def logged(pattern):
            assert process.poll() is None, log.read_text()
            return re.search(pattern, log.read_text())

        wait_until(lambda: logged("Listening"))
        port = int(logged(r"Listening on http://127.0.0.1:(\d+)")[1])
        assert get(port, "/health")[0] == 503
        wait_until(lambda: logged("Ready"), give_up_s=600)
        assert get(port, "/health")[0] == 200 and logged("8 simulated CPU")

        client = stack.enter_context(openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="sesame"))
        options = {"model": "nano", "messages": HI, "reasoning_effort": "none"}
        yes_or_no = {"structured_outputs": {"choice": ["yes", "no"]}}
        reply = client.chat.completions.create(**options, n=9, logprobs=True, presence_penalty=1, extra_body=yes_or_no)
        assert [choice.message.content in ("yes", "no") for choice in reply.choices] == [True] * 9
        assert "dsv4jax_compilations_after_warm_up_total 0.0" in get(port, "/metrics")[1]

        chunks = client.chat.completions.create(**options, max_tokens=12, stream=True, extra_body={"ignore_eos": True})
        process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert process.wait(60) == 0


def test_a_bad_model_is_refused_without_a_stack_trace(environment, tmp_path):
    result = subprocess.run([*SERVE, f"--model={tmp_path}"], env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "config.json" in result.stderr and "Traceback" not in result.stderr
