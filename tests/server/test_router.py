"""Two real servers in float32 behind the real vllm-router: as replicas, and as a prefill server and a decode server."""

import contextlib
import functools
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import anthropic
import numpy as np
import openai
import pytest

from tests.engine.test_v41 import write_small
from tests.server.harness import tool, wait_until
from tests.server.process import SERVE, STAND_IN, Process

pytest.importorskip("vllm_router", reason="vllm-router has wheels only for Linux")
pytestmark = pytest.mark.xdist_group("router")

FLAGS = ("--dtype=float32", "--max_context=1K", "--max_batch_size=2", "--chunk_size=64", "--token_buckets=64")
FILLER = "The quiet river passed the old garden. The farmer watched the bright window. " * 42
RECALL = [{"role": "user", "content": f"Ada's kite is pink. Ben has a gold hat. {FILLER}What colour is Ada's kite?"}]
extra = functools.partial(pytest.param, marks=pytest.mark.extra)
_salts = map(str, itertools.count())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def url(server):
    return f"http://127.0.0.1:{server.port}"


def metric(server, name):
    return sum(map(float, re.findall(rf"(?m)^dsv4jax_{name}(?:{{.*}})? (\S+)$", server.get("/metrics")[1])))


def post(base, path, **body):
    headers = {"Content-Type": "application/json", "Authorization": "Bearer sesame"}
    try:
        with urllib.request.urlopen(urllib.request.Request(base + path, json.dumps(body).encode(), headers)) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        with error:
            return json.load(error)


@contextlib.contextmanager
def two_servers(folder, model, meshes, *flags):
    """Each can also serve requests that ask for no transfer, so the two double as replicas."""
    flags = (f"--model={model}", "--served_model_name=nano", "--api_key=sesame", *FLAGS, *flags)
    command = ("env", "JAX_DISABLE_MOST_OPTIMIZATIONS=0", *SERVE)  # they run for longer than they compile
    with contextlib.ExitStack() as stack:
        servers = []
        for role, mesh, *more in (("prefill", meshes[0]), ("decode", meshes[1], "--kv_timeout_s=600")):
            server = Process(folder / role, *flags, f"--kv_role={role}", f"--mesh={mesh}", *more, command=command)
            servers.append(stack.enter_context(server))
            server.await_log("Ready")
        yield servers


@contextlib.contextmanager
def router(*arguments):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "vllm_router.launch_router",
        *arguments,
        "--policy=cache_aware",
        "--api-key=sesame",
    ]
    command += ["--host=127.0.0.1", f"--port={port}", "--prometheus-host=127.0.0.1", f"--prometheus-port={free_port()}"]

    def is_up():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*command, "--log-level=warning"], env=os.environ | {"OPENAI_API_KEY": "sesame"}) as process:
        try:
            wait_until(is_up, give_up_s=300, every_s=0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def pair_router(prefill, decode):
    return router("--vllm-pd-disaggregation", "--prefill", url(prefill), "--decode", url(decode))


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """They have one mesh, so that the second loads the programs of the first."""
    folder = tmp_path_factory.mktemp("router")
    with two_servers(folder, "nano", (1, 1), "--draft_tokens=1", f"--compilation_cache_dir={folder}") as both:
        yield both


@pytest.fixture(scope="module")
def pair(servers):
    with pair_router(*servers) as base:
        yield base


@pytest.fixture(scope="module")
def replicas(servers):
    with router("--worker-urls", *map(url, servers)) as base:
        yield base


def check_against_a_cold_run(pair, servers, length):
    prefill, decode = servers
    prompt = np.random.default_rng(length).integers(16, 256, length).tolist()
    body = {"prompt": prompt, "max_tokens": 3, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    cold = post(url(prefill), "/v1/completions", **body, logprobs=0, cache_salt=next(_salts))
    before = metric(decode, "prefix_cache_hit_tokens_total")
    moved = post(pair, "/v1/completions", **body, logprobs=0, cache_salt=next(_salts))
    assert metric(decode, "prefix_cache_hit_tokens_total") - before == (length - 1 if length > 256 else 0)
    assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    (cold,), (moved,) = cold["choices"], moved["choices"]
    assert moved["token_ids"] == cold["token_ids"]
    np.testing.assert_allclose(moved["logprobs"]["token_logprobs"], cold["logprobs"]["token_logprobs"], atol=1e-3)


@pytest.mark.parametrize("length", [257, 512, extra(256), extra(511), extra(513)])
def test_a_pair_gives_a_cold_runs_answer(servers, pair, length):
    check_against_a_cold_run(pair, servers, length)


@pytest.mark.extra
@pytest.mark.parametrize(("model", "meshes"), [("nano", (1, 2)), ("v41", (2, 1))])
def test_a_pair_may_have_different_meshes_and_serves_v41(tmp_path, model, meshes):
    (tmp_path / "v41").mkdir()
    model = write_small(tmp_path / "v41") if model == "v41" else model
    with two_servers(tmp_path, model, meshes) as servers, pair_router(*servers) as pair:
        for length in (257, 512, 513):
            check_against_a_cold_run(pair, servers, length)
        assert metric(servers[1], "draft_tokens_total") > 0


def test_the_decode_server_drafts_and_recalls_what_only_the_moved_pages_hold(servers, pair):
    prefill, decode = servers
    accepted = metric(decode, "accepted_draft_tokens_total")
    reused = metric(decode, "prefix_cache_hit_tokens_total")
    with openai.OpenAI(base_url=f"{pair}/v1", api_key="none", max_retries=0) as client:
        options = {"temperature": 0, "reasoning_effort": "none"}
        chunks = list(client.chat.completions.create(model="nano", messages=RECALL, stream=True, **options))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Ada's kite is pink."
    assert metric(decode, "prefix_cache_hit_tokens_total") - reused > 512
    assert metric(decode, "accepted_draft_tokens_total") > accepted
    assert metric(decode, "kv_transfer_fallbacks_total") == 0
    for server in (prefill, decode):
        assert metric(server, "compilations_after_warm_up_total") == 0
        wait_until(lambda server=server: metric(server, "kv_transfer_held_bytes") == 0)


@pytest.mark.parametrize("arrangement", ["pair", "replicas"])
def test_every_endpoint_answers_as_it_does_without_the_router(request, servers, arrangement):
    base = request.getfixturevalue(arrangement)
    direct = url(servers[0])
    weather = [{"role": "user", "content": "What is the weather in Oslo?"}]
    tools = [tool("get_weather", description="Get the weather in a city")]
    reply = post(base, "/v1/chat/completions", messages=weather, tools=tools, temperature=0, reasoning_effort="none")
    assert json.loads(reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}

    who = [{"role": "user", "content": "Who are you?"}]
    reply = post(base, "/v1/responses", input=who, temperature=0, reasoning={"effort": "none"}, max_output_tokens=3)
    assert reply["output"][0]["content"][0]["text"].startswith("I am")
    with anthropic.Anthropic(base_url=base, api_key="none", max_retries=0) as client:
        options = {"model": "nano", "messages": who, "thinking": {"type": "disabled"}}
        assert (
            client.messages.create(**options, max_tokens=3, extra_body={"temperature": 0}).content[0].text[:4] == "I am"
        )
    for path in ("/v1/messages/count_tokens", "/tokenize"):
        assert post(base, path, messages=who) == post(direct, path, messages=who)

    scored = {"prompt": "Who are", "max_tokens": 2, "temperature": 0, "logprobs": 0}
    for more in ({"echo": True}, {"prompt_logprobs": 0}):
        routed, expected = (post(to, "/v1/completions", **scored, **more)["choices"][0] for to in (base, direct))
        assert routed["logprobs"]["tokens"] == expected["logprobs"]["tokens"]
        assert len(routed.get("prompt_logprobs") or ()) == len(expected.get("prompt_logprobs") or ())
    stopped = {"messages": who, "temperature": 0, "reasoning_effort": "none", "stop": "am"}
    reply = post(base, "/v1/chat/completions", **stopped, include_stop_str_in_output=True)
    assert reply["choices"][0]["message"]["content"] == "I am"
    assert "temperature must" in post(base, "/v1/completions", prompt="Hi", temperature=-1)["error"]["message"]


@pytest.mark.extra
def test_the_router_reports_a_decode_server_that_dies_in_the_middle_of_a_transfer(tmp_path):
    (tmp_path / "doomed").touch()
    with (
        Process(tmp_path / "prefill", "--kv_role=prefill", "--kv_expiry_s=1", command=STAND_IN) as prefill,
        Process(tmp_path, "--kv_role=decode", command=STAND_IN) as decode,
    ):
        prefill.await_log("Ready")
        decode.await_log("Ready")
        with (
            pair_router(prefill, decode) as pair,
            openai.OpenAI(base_url=f"{pair}/v1", api_key="none") as client,
            pytest.raises(openai.InternalServerError),
        ):
            client.post("/completions", body={"prompt": [7] * 2000}, cast_to=object, options={"max_retries": 0})
        assert decode.exit_status() == -signal.SIGKILL
        wait_until(lambda: metric(prefill, "kv_transfer_held_bytes") == 0)


def test_replicas_get_the_prompts_whose_prefix_they_hold(replicas):
    def cached_tokens(prompt):
        reply = post(replicas, "/v1/completions", prompt=prompt, max_tokens=1)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    # With an odd number of them, a router that took turns would send each second request to the other server.
    prompts = [f"{name} {FILLER[:1400]}" for name in ("Ada", "Ben", "Cy")]
    assert [cached_tokens(prompt) for prompt in prompts] == [0] * 3
    assert [cached_tokens(f"{prompt} Who?") for prompt in prompts] == [256] * 3
