"""Several hosts: the heartbeat alone, two processes with a stand-in for the model, and two of two CPU devices each."""

import base64
import contextlib
import io
import os
import re
import shutil
import signal
import socket
import time
import warnings
from pathlib import Path

import numpy as np
import openai
import pytest

import dsv4jax
from checkpoints.data import IDENTITY
from dsv4jax.checkpoint.safetensors import read_headers
from dsv4jax.parallel.hosts import Heartbeat
from tests.server.harness import HI
from tests.server.process import PYTHON, STAND_IN, Process, copy_of_nano

pytestmark = pytest.mark.xdist_group("serve")

TIMEOUT_S = 6
# The server, except that at the end of its start-up it waits for a named pipe to open, and holds the GIL meanwhile.
LATE_SERVER = """
import ctypes, gc, runpy, sys
gc.freeze = lambda: print("Held", file=sys.stderr, flush=True) or ctypes.PyDLL(None).open(b"pipe", 0)
runpy.run_module("dsv4jax.serve", run_name="__main__", alter_sys=True)
"""


class Store(dict):
    def key_value_set(self, key, value, allow_overwrite):
        self[key] = value

    def key_value_dir_get(self, folder):
        return [(key, value) for key, value in self.items() if key.startswith(f"{folder}/")]


@pytest.fixture
def hearts():
    store = Store()
    return [Heartbeat(store, count=2, index=index, timeout_s=20) for index in range(2)]


def after(beats, heart):
    for _ in range(beats):
        heart.beat()
    return heart.lost


def test_a_host_that_starts_late_is_not_lost_but_one_that_falls_silent_when_ready_is(hearts):
    late, early = hearts
    early.publish(phase="ready")
    assert after(300, early) is None
    late.publish(phase="ready")
    assert after(20, early) is None
    late.beat()
    assert after(20, early) is None and late.lost is None
    assert after(1, early) == "host 0 has been silent for 20 s"


def test_a_host_that_stays_silent_while_it_starts_is_lost_in_the_end(hearts):
    assert after(600, hearts[0]) == "host 1 has been silent for 600 s"


def test_a_host_that_has_stopped_is_not_lost(hearts):
    hearts[0].publish(phase="stopped")
    assert after(1000, hearts[1]) is None


@pytest.fixture
def pair_flags(monkeypatch):
    """The flags of each of two hosts."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", address)
    shared = ["--hosts=2", f"--coordinator={address}", f"--host_timeout_s={TIMEOUT_S}", "--mesh=4"]
    return [[*shared, f"--host_index={index}"] for index in range(2)]


@pytest.fixture
def stand_ins(tmp_path, pair_flags):
    """Two hosts, of which host 1 loads until its file `loading` is removed."""
    (tmp_path / "1").mkdir()
    (tmp_path / "1/loading").touch()
    with (
        Process(tmp_path / "0", *pair_flags[0], command=STAND_IN) as leader,
        Process(tmp_path / "1", *pair_flags[1], command=STAND_IN) as follower,
    ):
        yield leader, follower


def healthy(host):
    with contextlib.suppress(ConnectionError):
        return host.get("/health")[0] == 200


def test_when_host_1_is_killed_streams_end_and_host_0_fails_and_exits(stand_ins):
    leader, follower = stand_ins
    (follower.folder / "loading").unlink()
    for host in stand_ins:
        host.await_log("Ready")
    (leader.folder / "stalled").touch()  # as a step does whose collective has lost a peer
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the client's view of the endpoint
        chunks = leader.client.completions.create(model="nano", prompt=[5], stream=True)
    follower.process.kill()
    with pytest.raises(openai.APIError, match="shutting down"):
        list(chunks)
    assert not healthy(leader)
    assert leader.exit_status() == 1 and "host 1 has been silent" in leader.log


def test_a_host_that_fails_to_load_stops_the_others_with_its_reason(stand_ins):
    leader, follower = stand_ins
    (follower.folder / "broken").touch()
    (follower.folder / "loading").unlink()
    assert leader.exit_status() == 1 and "host 1 failed: the weights are broken" in leader.log
    assert follower.exit_status() != 0 and "Error: the weights are broken" in follower.log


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


REAL = ["--model=model", "--served_model_name=nano", "--compilation_cache_dir=programs"]
REAL += ["--max_context=256", "--chunk_size=8", "--max_batch_size=4"]


def token_ids(server, **options):
    """Four choices, so that the devices of both hosts own requests."""
    request = {"model": "nano", "prompt": "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>", "n": 4}
    reply = server.client.post("/completions", body=request | options | {"return_token_ids": True}, cast_to=object)
    return [choice["token_ids"] for choice in reply["choices"]]


def test_two_hosts_wait_for_a_late_one_answer_as_one_process_move_experts_and_stop_together(
    folders, pair_flags, request
):
    os.mkfifo(folders[0] / "pipe")
    flags = [*REAL, "--spare_experts=1", "--rebalance_every_s=1"]
    with (
        Process(folders[0], *flags, *pair_flags[0], command=(PYTHON, "-c", LATE_SERVER)) as leader,
        Process(folders[1], *flags, *pair_flags[1]) as follower,
    ):
        nano = request.getfixturevalue("nano")  # it starts while the hosts do
        leader.await_log("Held")
        follower.await_log("Ready")
        time.sleep(2 * TIMEOUT_S + 6)  # longer than the server's timeout, and JAX's
        assert follower.get("/health")[0] == 200 and follower.get("/v1/models")[0] == 503
        os.close(os.open(folders[0] / "pipe", os.O_WRONLY | os.O_NONBLOCK))
        leader.await_log("Ready")

        sampled = {"seed": 1, "max_tokens": 6, "temperature": 2, "top_p": 0.9, "frequency_penalty": 0.5}
        sampled |= {"logprobs": 1, "echo": True}
        for options in (sampled, {"max_tokens": 12, "temperature": 0}):
            assert token_ids(leader, **options) == token_ids(nano, **options)
        leader.send_tokens_until(lambda: "Moved experts" in leader.log)
        metrics = leader.get("/metrics")[1]
        assert 'expert_rows_total{device="3"' in metrics and "compilations_after_warm_up_total 0.0" in metrics

        chunks = leader.chat(messages=[{"role": "user", "content": "Who are you?"}], stream=True)
        for host in (leader, follower):
            host.process.send_signal(signal.SIGTERM)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == IDENTITY
        assert [leader.exit_status(), follower.exit_status()] == [0, 0]


@pytest.mark.extra
def test_when_host_0_is_killed_while_idle_host_1_exits(folders, pair_flags):
    with Process(folders[0], *REAL, *pair_flags[0]) as leader, Process(folders[1], *REAL, *pair_flags[1]) as follower:
        for host in (leader, follower):
            host.await_log("Ready")
        assert leader.chat(messages=HI, max_tokens=2).usage.completion_tokens == 2
        leader.process.kill()
        assert follower.exit_status() != 0


@pytest.mark.extra
def test_hosts_with_other_settings_are_refused(folders, pair_flags):
    with (
        Process(folders[0], *pair_flags[0], "--max_context=256") as leader,
        Process(folders[1], *pair_flags[1], "--max_context=512") as follower,
    ):
        for host in (leader, follower):
            assert host.exit_status() != 0 and "hosts [1] have another model or other settings" in host.log


@pytest.mark.extra
def test_two_hosts_take_new_weights_and_adapters_together_or_not_at_all(tmp_path, pair_flags):
    tuned = dsv4jax.add_lora(dsv4jax.load("nano"), 2, ["head", "attn.wo_a"])
    dsv4jax.save_adapter(tuned, tmp_path / "neutral")
    tuned.head.lora_b[...] = np.random.default_rng(0).normal(0, 9, tuned.head.lora_b.shape).astype(np.float32)
    for host in "01":
        shutil.copytree(tmp_path / "neutral", tmp_path / host / "neutral")
        dsv4jax.save_adapter(tuned, tmp_path / host / "noisy")
        copy_of_nano(tmp_path / host / "same")
        copy_of_nano(tmp_path / host / "mute", zeroed="head")
    copy_of_nano(tmp_path / "0/only-here", zeroed="head")
    copy_of_nano(tmp_path / "0/short-there", zeroed="head")
    os.truncate(next(copy_of_nano(tmp_path / "1/short-there").glob("*.safetensors")), 2**20)
    flags = [*REAL, "--model=nano", "--adapter=neutral", "--weights_dir=.", "--record_experts", "--draft_tokens=0"]
    with (
        Process(tmp_path / "0", *flags, "--admin_key=root", *pair_flags[0]) as leader,
        Process(tmp_path / "1", *flags, *pair_flags[1]) as follower,
    ):
        for host in (leader, follower):
            host.await_log("Ready")

        def update(name):
            return leader.administer("/update_weights", update_info={"weights_path": name})

        def adapt(name):
            return leader.administer("/v1/load_lora_adapter", lora_name="nano", lora_path=name)

        def greedy():
            first, *others = token_ids(leader, max_tokens=6, temperature=0)
            assert others == [first] * 3  # so both hosts have the same weights
            return first

        before = greedy()
        status, text = update("only-here")
        assert status == 400 and "on host 1, 'only-here' is not a folder" in text
        status, text = update("short-there")
        assert status == 400 and "on host 1, " in text and greedy() == before
        assert update("mute")[0] == 200 and greedy() == [0] * 6
        assert leader.administer("/pause")[0] == adapt("noisy")[0] == update("same")[0] == 200
        assert leader.administer("/resume")[0] == 200 and greedy() not in (before, [0] * 6)
        assert adapt("neutral")[0] == 200 and greedy() == before

        reply = leader.chat(messages=HI, max_tokens=3)
        experts = np.load(io.BytesIO(base64.b64decode(reply.choices[0].routed_experts)))
        config = tuned.config
        assert experts.shape == (reply.usage.total_tokens - 1, config.num_hidden_layers, config.num_experts_per_tok)
