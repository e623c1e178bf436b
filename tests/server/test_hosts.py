"""Two processes of four CPU devices, on loopback."""

import contextlib
import re
import shutil
import signal
import socket
import time
from pathlib import Path

import openai
import pytest

import dsv4jax
from checkpoints.data import IDENTITY
from dsv4jax.checkpoint.safetensors import read_headers
from tests.server.harness import HI
from tests.server.process import Process

pytestmark = pytest.mark.xdist_group("serve")

TIMEOUT_S = 3


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each host's copy of nano has zeros for the other's experts."""
    made = [tmp_path_factory.mktemp("host") for _ in range(2)]
    for host, folder in enumerate(made):
        shutil.copytree(Path(dsv4jax.__file__).parent / "nano", folder / "model")
        for name, tensor in read_headers(folder / "model").items():
            if (expert := re.search(r"\.experts\.(\d+)\.", name)) and int(expert[1]) // 8 != host:
                with tensor.file.open("r+b") as file:
                    file.seek(tensor.offset)
                    file.write(bytes(tensor.nbytes))
    return made


@pytest.fixture
def address(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", address)
    return address


@pytest.fixture
def hosts(folders, address):
    """Only the first test compiles; the others load its programs."""
    flags = ["--model=model", "--served_model_name=nano", "--compilation_cache_dir=programs", "--mesh=8"]
    flags += ["--max_context=256", "--chunk_size=8", "--max_batch_size=8"]
    flags += ["--hosts=2", f"--coordinator={address}", f"--host_timeout_s={TIMEOUT_S}"]
    with contextlib.ExitStack() as stack:
        both = [stack.enter_context(Process(folder, *flags, f"--host_index={i}")) for i, folder in enumerate(folders)]
        for host in both:
            host.await_log("Ready")
            assert host.get("/health")[0] == 200
        yield both


def healthy(host):
    with contextlib.suppress(ConnectionError):
        return host.get("/health")[0] == 200


def test_they_answer_as_one_process_also_after_a_pause_and_stop_together(hosts, nano):
    def tokens(server, **options):
        """Eight choices, so that the devices of both hosts own requests."""
        request = {"model": "nano", "prompt": "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>", "n": 8}
        reply = server.client.post("/completions", body=request | options | {"return_token_ids": True}, cast_to=object)
        return [choice["token_ids"] for choice in reply["choices"]]

    sampled = {
        "seed": 1,
        "max_tokens": 6,
        "temperature": 2,
        "top_p": 0.9,
        "frequency_penalty": 0.5,
        "logprobs": 1,
        "echo": True,
    }
    assert tokens(hosts[0], **sampled) == tokens(nano, **sampled)
    time.sleep(2 * TIMEOUT_S + 6)  # longer than the server's timeout, and JAX's
    assert tokens(hosts[0], max_tokens=12, temperature=0) == tokens(nano, max_tokens=12, temperature=0)
    assert hosts[1].get("/v1/models")[0] == 503
    assert 'expert_rows_total{device="7"' in (metrics := hosts[0].get("/metrics")[1])
    assert "compilations_after_warm_up_total 0.0" in metrics

    chunks = hosts[0].chat(messages=[{"role": "user", "content": "Who are you?"}], stream=True)
    for host in hosts:
        host.process.send_signal(signal.SIGTERM)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == IDENTITY
    assert [host.process.wait(60) for host in hosts] == [0, 0]


def test_when_host_1_is_killed_streams_end_and_host_0_fails_and_exits(hosts):
    chunks = hosts[0].chat(messages=HI, stream=True, max_tokens=200, extra_body={"ignore_eos": True})
    next(chunks)
    hosts[1].process.kill()
    with pytest.raises(openai.APIError):
        list(chunks)
    assert not healthy(hosts[0])
    assert hosts[0].process.wait(60) == 1 and "host 1 has been silent" in hosts[0].log


@pytest.mark.extra
def test_when_host_0_is_killed_while_idle_host_1_exits(hosts):
    hosts[0].process.kill()
    assert hosts[1].process.wait(60) != 0


@pytest.mark.extra
def test_hosts_with_other_settings_are_refused(folders, address):
    flags = ["--mesh=2", "--hosts=2", f"--coordinator={address}"]
    with (
        Process(folders[0], *flags, "--host_index=0", "--max_context=256") as first,
        Process(folders[1], *flags, "--host_index=1", "--max_context=512") as second,
    ):
        for host in (first, second):
            assert host.process.wait(120) == 1 and "hosts [1] have another model or other settings" in host.log
