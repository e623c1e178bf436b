"""The protocol between a prefill server and a decode server, and each way in which it can fail."""

import asyncio
import contextlib
import functools
import itertools
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dsv4jax.engine.kv_transfer import arrays
from dsv4jax.engine.request import SamplingParams
from dsv4jax.server.kv_transfer.decode import DecodeSide
from dsv4jax.server.kv_transfer.peers import Peers
from dsv4jax.server.kv_transfer.prefill import PrefillSide
from dsv4jax.server.kv_transfer.protocol import Grant
from tests.server.harness import HI, Served, events, wait_until
from tests.server.large_blocks import LargeCacheIO
from tests.server.process import STAND_IN, Process
from tests.support import fake_runner

OFFER = {"do_remote_decode": True}
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
_seeds = itertools.count()
sender = functools.cache(lambda: arrays.Sender("127.0.0.1"))
receiver = functools.cache(arrays.Receiver)


class Prefill(Served):
    def __init__(self, expiry_s=600, max_bytes=1e9, **options):
        super().__init__(moves_cache=True, engine={"kv_transfer": True}, **options)
        side = PrefillSide(self.engine, sender(), self.metrics, expiry_s=expiry_s, max_bytes=max_bytes)
        self.run(side.listen("127.0.0.1", 0)).result()
        self.service.kv_transfer = side

    def close(self):
        self._loop.call_soon_threadsafe(self.service.kv_transfer._listener.close)
        super().close()


class Decode(Served):
    def __init__(self, peers=("127.0.0.1",), timeout_s=600, max_bytes=1e9, **options):
        super().__init__(moves_cache=True, engine={"kv_transfer": True}, **options)
        self.service.kv_transfer = DecodeSide(
            self.engine, receiver(), self.metrics, peers=Peers(peers), timeout_s=timeout_s, max_bytes=max_bytes
        )


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda kind, **options: stack.enter_context(contextlib.closing(kind(**options)))


@pytest.fixture(scope="module")
def prefill():
    with contextlib.closing(Prefill(devices=2)) as server:
        yield server


@pytest.fixture(scope="module")
def decode():
    with contextlib.closing(Decode(devices=3)) as server:
        yield server


def new_prompt(length=600):
    return np.random.default_rng(next(_seeds)).integers(2, 256, length).tolist()


def offer(prefill, prompt, **fields):
    body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": OFFER} | fields
    status, reply = prefill.fetch("/v1/completions", body)
    assert status == 200, reply
    return reply["kv_transfer_params"]


def await_exports(prefill):
    wait_until(lambda: not prefill.service.kv_transfer._exporting)


def finish(decode, prompt, params, **fields):
    """Checks the decode server's answer, and returns how many tokens it did not compute."""
    status, reply = decode.fetch("/v1/completions", {"prompt": prompt, "kv_transfer_params": params} | GREEDY | fields)
    assert status == 200, reply
    expected, _ = fake_runner.reference(prompt, SamplingParams(4, temperature=0), decode.engine.limits.vocab_size)
    assert all(choice["token_ids"] == expected for choice in reply["choices"])
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def refusal(server, params, **fields):
    status, reply = server.fetch("/v1/completions", {"prompt": new_prompt(), "kv_transfer_params": params} | fields)
    assert status == 400
    return reply["error"]["message"]


@contextlib.contextmanager
def falls_back(decode, reason):
    before = decode.metric("kv_transfer_fallbacks_total", reason=reason), decode.metric("kv_transfer_fallbacks_total")
    yield
    after = decode.metric("kv_transfer_fallbacks_total", reason=reason), decode.metric("kv_transfer_fallbacks_total")
    assert np.subtract(after, before).tolist() == [1, 1]


def await_nothing_held(*servers):
    for server in servers:
        wait_until(lambda server=server: server.idle() and server.metric("kv_transfer_held_bytes") == 0)


@pytest.mark.parametrize("length", [1, 256, 257, 511, 512, 513, 3000])
def test_all_but_the_last_token_moves_if_the_prompt_has_more_than_a_page(prefill, decode, length):
    prompt = new_prompt(length)
    before = decode.metric("kv_transfer_tokens_total")
    moved = finish(decode, prompt, offer(prefill, prompt))
    assert moved == (length - 1 if length > 256 else 0) == decode.metric("kv_transfer_tokens_total") - before
    assert decode.metric("kv_transfer_fallbacks_total") == 0
    await_nothing_held(prefill, decode)


def test_batches_choices_and_streams(prefill, decode):
    prompts = [new_prompt(300), new_prompt(20), new_prompt(600)]
    params = offer(prefill, prompts, n=2)
    body = {"prompt": prompts, "n": 2, "kv_transfer_params": params, "stream_options": {"include_usage": True}}
    *_, last = events(decode.fetch("/v1/completions", body | GREEDY | {"stream": True})[1])
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == 299 + 599
    await_nothing_held(prefill, decode)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_each_chat_protocol_hands_over(prefill, decode, path):
    messages = [{"role": "user", "content": path + "!" * 300}]
    body = {"input": messages, "max_output_tokens": 1} if "resp" in path else {"messages": messages, "max_tokens": 1}
    params = prefill.fetch(path, body | {"kv_transfer_params": OFFER})[1]["kv_transfer_params"]
    before = decode.engine.stats().cached_tokens_total
    assert decode.fetch(path, body | {"kv_transfer_params": params})[0] == 200
    assert decode.engine.stats().cached_tokens_total - before > 300


def test_many_requests_at_once(prefill, decode):
    def hand_over(prompt):
        return finish(decode, prompt, offer(prefill, prompt))

    prompts = [new_prompt(257 + 100 * index) for index in range(24)]
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(hand_over, prompts)) == [len(prompt) - 1 for prompt in prompts]
    await_nothing_held(prefill, decode)


def test_a_prompt_that_is_scored_is_not_offered(prefill, decode):
    prompt = new_prompt()
    params = offer(prefill, prompt, prompt_logprobs=0)
    assert prefill.metric("kv_transfer_held_bytes") == 0 == finish(decode, prompt, params, prompt_logprobs=0)


def test_an_offer_serves_only_its_own_prompt_and_salt_and_only_once(prefill, decode):
    prompt = new_prompt()
    params = offer(prefill, prompt, cache_salt="mine")
    with falls_back(decode, "expired"):
        assert finish(decode, new_prompt(), params, cache_salt="mine") == 0
    with falls_back(decode, "expired"):
        assert finish(decode, prompt, params, cache_salt="yours") == 0
    assert finish(decode, prompt, params, cache_salt="mine") == 599
    decode.engine.drop_prefix_cache()
    with falls_back(decode, "expired"):
        assert finish(decode, prompt, params, cache_salt="mine") == 0


def test_the_reply_does_not_wait_for_the_export_but_the_claim_does(start, decode):
    prefill = start(Prefill)
    prefill.runner.cache_io.gate.clear()
    prompt = new_prompt()
    with ThreadPoolExecutor() as pool:
        moved = pool.submit(finish, decode, prompt, offer(prefill, prompt))
        wait_until(lambda: decode.metric("kv_transfer_held_bytes") > 0)
        prefill.runner.cache_io.gate.set()
        assert moved.result() == 599


def test_what_nobody_pulls_is_freed(start, decode):
    prefill = start(Prefill, expiry_s=0.05)
    prompt = new_prompt()
    params = offer(prefill, prompt)
    await_exports(prefill)
    await_nothing_held(prefill)
    assert prefill.metric("kv_transfer_offers_total", outcome="expired") == 1
    with falls_back(decode, "expired"):
        assert finish(decode, prompt, params) == 0


def test_the_oldest_offers_make_room(start, decode):
    prefill = start(Prefill, max_bytes=20_000)
    prompts = [new_prompt() for _ in range(4)]
    params = [offer(prefill, prompt) for prompt in prompts]
    offer(prefill, new_prompt(4000))  # larger than the whole buffer, so it must not push the others out
    await_exports(prefill)
    assert 0 < prefill.metric("kv_transfer_held_bytes") <= 20_000
    moved = [finish(decode, *request) for request in zip(prompts, params, strict=True)]
    assert moved == sorted(moved) and set(moved) == {0, 599}
    assert prefill.metric("kv_transfer_offers_total", outcome="evicted") == moved.count(0) + 1


def test_a_full_decode_server_pulls_no_more_and_a_client_that_leaves_makes_room(start, prefill):
    decode = start(Decode, max_bytes=1)
    decode.engine.pause()
    first, second = new_prompt(), new_prompt()
    leaving = decode.send("/v1/completions", {"prompt": first, "kv_transfer_params": offer(prefill, first)})
    wait_until(lambda: decode.engine.stats().waiting == 1)
    with ThreadPoolExecutor() as pool:
        moved = pool.submit(finish, decode, second, offer(prefill, second))
        wait_until(lambda: len(decode.service._generations) == 2)
        assert decode.metric("kv_transfer_tokens_total") == 599 and decode.metric("kv_transfer_held_bytes") > 0
        leaving.close()
        wait_until(lambda: decode.metric("kv_transfer_tokens_total") == 2 * 599)
        decode.engine.resume()
        assert moved.result() == 599
    await_nothing_held(decode)


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (None, "timeout"),
        (b"", "failed"),
        (b"HTTP/1.1 400 Bad Request\r\n", "failed"),
        (Grant(ticket=1, port=1, keys={"pages": [b"key"] * 4}).model_dump_json().encode() + b"\n", "failed"),
    ],
    ids=["silent", "hangs up", "not a prefill server", "offers too much"],
)
def test_a_faulty_peer_costs_only_the_prefill(start, prefill, answer, reason):
    decode = start(Decode, timeout_s=0.05 if answer is None else 600)
    prompt = new_prompt()

    def answer_once():
        with peer.accept()[0] as connection:
            connection.recv(2**16)
            connection.sendall(answer)

    with socket.create_server(("127.0.0.1", 0)) as peer, falls_back(decode, reason):
        if answer is not None:
            threading.Thread(target=answer_once, daemon=True).start()
        assert finish(decode, prompt, offer(prefill, [2]) | {"remote_port": peer.getsockname()[1]}) == 0
    await_nothing_held(decode)


def test_rows_that_are_withdrawn_are_gone():
    def pull(ticket):
        return asyncio.run(receiver().pull(("127.0.0.1", sender().port), ticket, words=[5], local_host="127.0.0.1"))

    withdrawn, kept = (sender().offer([np.arange(5, dtype=np.uint32)]) for _ in range(2))
    sender().withdraw(withdrawn)
    with pytest.raises(ConnectionError):
        pull(withdrawn)
    assert pull(kept)[0].tolist() == [0, 1, 2, 3, 4]


def test_a_request_cannot_make_the_decode_server_connect_to_what_is_not_a_peer(start, prefill):
    params = offer(prefill, [2])
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        bystander.setblocking(False)
        params["remote_port"] = bystander.getsockname()[1]
        for peer in ("127.0.0.2", f"127.0.0.1:{prefill.service.kv_transfer.port}"):
            decode = start(Decode, peers=[peer])
            assert "not among this server's --kv_peers" in refusal(decode, params)
        assert "must be an IP address" in refusal(decode, params | {"remote_host": "localhost"})
        with pytest.raises(BlockingIOError):
            bystander.accept()


@pytest.mark.parametrize(
    ("entry", "allowed", "others"),
    [
        ("127.0.0.1", ("127.0.0.1", 5), [("127.0.0.2", 5), ("::1", 5)]),
        ("127.0.1.0/24:7", ("127.0.1.9", 7), [("127.0.1.9", 8), ("127.0.2.9", 7)]),
        ("[::1]:7", ("::1", 7), [("::1", 8), ("127.0.0.1", 7)]),
        ("localhost", ("127.0.0.1", 5), [("127.0.0.2", 5)]),
    ],
)
def test_the_forms_of_a_peer(entry, allowed, others):
    answers = [asyncio.run(Peers([entry]).allow(*peer)) for peer in (allowed, *others)]
    assert answers == [True] + [False] * len(others)


@pytest.mark.parametrize(
    ("key", "named"),
    [
        ("config", "another model: 'config'"),
        ("weights", "another model, or another adapter"),
        ("dtype", "another dtype"),
        ("quantize_cache", "another cache format: 'quantize_cache'"),
        ("page_words", "another cache format: 'page_words'"),
        ("drafting", "only one of the two has a drafter"),
        ("version", "another version of the cache format"),
        ("protocol", "another version of dsv4jax: 'protocol'"),
    ],
)
def test_another_model_or_format_is_refused_by_name(prefill, decode, monkeypatch, key, named):
    monkeypatch.setattr(prefill.engine, "cache_format", prefill.engine.cache_format | {key: "other"})
    assert named in refusal(decode, offer(prefill, [2]))


def test_a_client_cannot_pass_off_another_models_cache(start, decode):
    prefill = start(Prefill)
    ours = offer(prefill, [2])["remote_cache"]
    prefill.engine.model_identities = {None: {"weights": "other"}}
    prompt = new_prompt()
    with falls_back(decode, "expired"):
        assert finish(decode, prompt, offer(prefill, prompt) | {"remote_cache": ours}) == 0


def test_a_cache_from_before_an_update_of_the_weights_is_not_used(start, prefill):
    decode = start(Decode)
    prompt = new_prompt()
    params = offer(prefill, prompt)
    decode.engine.model_identities = {None: {"weights": "new"}}
    with falls_back(decode, "stale"):
        assert finish(decode, prompt, params) == 0
    await_nothing_held(prefill, decode)


def test_a_named_adapter_must_be_the_same_and_does_not_matter_to_other_requests(start):
    prefill, decode = start(Prefill), start(Decode)
    for server in (prefill, decode):
        server.engine._adapters = ("same", "differs")
        server.engine.model_identities = {"same": {"weights": "a"}, "differs": {"weights": str(server.port)}}
    prompt = new_prompt()
    assert "another adapter" in refusal(decode, offer(prefill, prompt, model="differs"), model="differs")
    body = {"prompt": prompt, "model": "same", "kv_transfer_params": offer(prefill, prompt, model="same")}
    assert decode.fetch("/v1/completions", body)[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 599
    assert finish(decode, prompt, offer(prefill, prompt)) == 599


def test_a_prefill_that_spans_an_update_of_the_weights_is_not_offered(start):
    prefill = start(Prefill)
    prefill.runner.gate.clear()
    with ThreadPoolExecutor() as pool:
        params = pool.submit(offer, prefill, new_prompt())
        wait_until(lambda: prefill.runner.steps)
        prefill.engine.model_identities = {None: {"weights": "new"}}
        prefill.runner.gate.set()
        assert params.result()["remote_cache"]["weights"] == "new"
    await_exports(prefill)
    assert prefill.metric("kv_transfer_held_bytes") == 0


def test_bad_parameters_are_refused_by_name(prefill, decode, served):
    params = offer(prefill, [2])
    assert "--kv_role=prefill" in refusal(served, OFFER) and "--kv_role=prefill" in refusal(decode, OFFER)
    assert "--kv_role=decode" in refusal(served, params) and "--kv_role=decode" in refusal(prefill, params)
    assert "'stream' must be false" in refusal(prefill, OFFER, stream=True)
    assert "conflicts" in refusal(decode, params | OFFER)
    assert "remote_port' must" in refusal(decode, params | {"remote_port": 2**16})
    assert "remote_cache' is required" in refusal(decode, params | {"remote_cache": None})
    assert served.fetch("/v1/chat/completions", {"messages": HI, "max_tokens": 1, "kv_transfer_params": {}})[0] == 200


class StandIn(Process):
    """The serve command over a fake runner with large blocks."""

    def __init__(self, folder, role):
        super().__init__(folder, f"--kv_role={role}", "--request_log=off", command=STAND_IN)
        self.await_log("Ready")

    def fetch(self, path, body):
        status, text = self.administer(path, **body)
        return status, json.loads(text)


@pytest.fixture
def large(start, monkeypatch):
    """Starts servers in this process that match a `StandIn`."""
    monkeypatch.setattr(fake_runner, "FakeCacheIO", LargeCacheIO)
    return functools.partial(start, vocab_size=512)


def test_the_prefill_server_is_killed_in_the_middle_of_a_transfer(large, tmp_path, monkeypatch):
    decode = large(Decode)
    prompt = new_prompt(2000)
    arrival = arrays._arrival

    async def kill_after_one_row(array):
        await arrival(array)
        doomed.process.kill()
        await asyncio.Event().wait()  # however many more have arrived by now, the transfer does not complete

    with StandIn(tmp_path, "prefill") as doomed, monkeypatch.context() as patch:
        params = offer(doomed, prompt)
        patch.setattr(arrays, "_arrival", kill_after_one_row)
        with falls_back(decode, "failed"):
            assert finish(decode, prompt, params) == 0
    await_nothing_held(decode)
    prompt = new_prompt(2000)
    assert finish(decode, prompt, offer(large(Prefill), prompt)) == 1999


def test_the_decode_server_is_killed_in_the_middle_of_a_transfer(large, tmp_path):
    prefill = large(Prefill)
    prompt = new_prompt(2000)
    (tmp_path / "doomed").touch()
    with StandIn(tmp_path, "decode") as doomed, pytest.raises(ConnectionError):
        doomed.fetch("/v1/completions", {"prompt": prompt, "kv_transfer_params": offer(prefill, prompt)})
    assert prefill.metric("kv_transfer_offers_total", outcome="claimed") == 1
    await_nothing_held(prefill)
    assert finish(large(Decode), prompt, offer(prefill, prompt)) == 1999
