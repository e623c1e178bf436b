import concurrent.futures
import json
import socket
import threading

import anthropic
import openai
import pytest

from dsv4jax.engine.contract import min_window_blocks, pages_for
from dsv4jax.server import http, service
from dsv4jax.server.errors import ApiError
from dsv4jax.server.wire.client import check_connected
from dsv4jax.server.wire.vocabulary import Vocabulary
from tests.server.harness import HI, MODEL, events, wait_until

TEXT = "/v1/completions"
ENDLESS = {"prompt": "Hi", "max_tokens": 90_000, "ignore_eos": True}


def hold(monkeypatch, owner, method):
    """Makes the next call of a method wait. Returns the events `entered` and `release`."""
    entered, release, original = threading.Event(), threading.Event(), getattr(owner, method)

    def held(*args, **options):
        if not entered.is_set():
            entered.set()
            release.wait(60)
        return original(*args, **options)

    monkeypatch.setattr(owner, method, held)
    return entered, release


def test_nothing_is_served_before_warm_up(serve):
    served = serve()
    served.server.service = None
    assert served.fetch("/health")[0] == served.fetch(TEXT, {"prompt": "Hi"})[0] == 503
    served.server.service = served.service
    assert served.fetch("/health")[0] == 200


def test_metrics(serve):
    served = serve()
    served.runner.delay_s = 0.002
    for _ in range(2):
        served.complete("x" * 300, max_tokens=5, n=1, extra_body={"ignore_eos": True})
    served.fetch(TEXT, {})
    expected = {
        "time_to_first_token_seconds_count": 2,
        "prompt_tokens_total": 600,
        "prefix_cache_hit_tokens_total": 256,
        "generation_tokens_total": 10,
        "cache_pages_cached": 1,
        "cache_pages_held": 0,
    }
    assert {name: served.metric(name) for name in expected} == expected
    assert [served.metric("requests_total", path=TEXT, status=status) for status in ("200", "400")] == [2, 1]

    served.say([5] * 1000)
    with served.complete(max_tokens=1000, stream=True) as chunks:
        next(chunks)
        served.runner.delay_s = 0
        list(chunks)
    assert served.metric("time_per_output_token_seconds_sum") > 0


def test_a_client_that_leaves_while_generating_frees_everything(serve, stream):
    served = serve(max_context=100_000)
    served.runner.delay_s = 0.005
    connection = served.send(TEXT, ENDLESS | {"stream": stream, "n": 6})  # four run and two wait
    wait_until(lambda: (served.engine.stats().running, served.engine.stats().waiting) == (4, 2))
    assert served.metric("requests_waiting") == 2 and served.metric("cache_usage_ratio") > 0
    connection.close()
    wait_until(served.idle)
    assert served.metric("requests_total", status="499") == 1
    assert served.metric("vllm:request_success_total", finished_reason="abort") == 6


def test_a_client_that_leaves_while_its_request_is_submitted(serve, stream, monkeypatch):
    served = serve(max_context=100_000)
    served.runner.delay_s = 0.005
    entered, release = hold(monkeypatch, served.engine, "submit")
    connection = served.send(TEXT, ENDLESS | {"stream": stream})
    entered.wait(60)
    connection.close()
    wait_until(lambda: served.metric("requests_total", status="499"))
    release.set()
    served.complete(max_tokens=5)
    wait_until(served.idle)


def test_preparation_learns_that_its_client_has_left(serve, monkeypatch):
    served, stopped = serve(), []

    def prepare(fields, *args):
        connection.close()
        with pytest.raises(ApiError, match="client left"):
            wait_until(check_connected)
        stopped.append(True)

    monkeypatch.setattr(service.completions, "prepare", prepare)
    entered, release = hold(monkeypatch, service, "parse_body")
    connection = served.send(TEXT, {"prompt": "Hi"})
    entered.wait(60)
    release.set()
    wait_until(lambda: stopped)


def test_a_slow_reader_stalls_nobody_and_loses_nothing(serve):
    served = serve()
    slow = served.send(
        TEXT, ENDLESS | {"max_tokens": 2500, "n": 4, "logprobs": 20, "return_tokens_as_token_ids": True, "stream": True}
    )
    slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    wait_until(lambda: served.engine.stats().generated_tokens_total == 10_000)
    assert served.complete(max_tokens=1).usage.completion_tokens == 1
    chunks = events(slow.getresponse().read().decode())
    lengths = [len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks]
    assert sum(lengths) == 10_000 and max(lengths) <= 256  # a longer chunk would take the loop too long to render


def test_a_prompt_being_tokenised_stalls_nobody(served, monkeypatch):
    entered, release = hold(monkeypatch, Vocabulary, "encode")
    held = served.send(TEXT, {"prompt": "Hi"})
    entered.wait(60)
    assert list(served.complete(stream=True))
    release.set()
    assert held.getresponse().status == 200


def test_grammars_that_compile_slowly_delay_no_plain_request_and_end_with_their_clients(serve, monkeypatch):
    served = serve()
    submit, compiling, gave_up = served.engine.submit, [], []

    def slow_submit(prompt, params, on_result, cancelled):
        if params.grammar:
            compiling.append(prompt)
            gave_up.append(cancelled.wait(60))
        return submit(prompt, params, on_result, cancelled=cancelled)

    monkeypatch.setattr(served.engine, "submit", slow_submit)
    clients = [served.send(TEXT, {"prompt": "Hi", "regex": "a+"}) for _ in range(12)]
    wait_until(lambda: len(compiling) == 8)  # every grammar thread is taken, and four requests wait for one
    assert served.complete(max_tokens=1).usage.completion_tokens == 1
    assert not gave_up
    for client in clients:
        client.close()
    wait_until(lambda: served.metric("requests_total", status="499") == 12 and len(gave_up) == len(compiling))
    assert all(gave_up) and served.metric("prompt_tokens_total") == 2


def test_replies_are_the_same_when_they_take_many_turns_of_the_loop(served, monkeypatch):
    request = {"prompt": [7] * 600, "n": 3, "seed": 1, "max_tokens": 300, "ignore_eos": True, "logprobs": 2}
    request |= {"echo": True, "prompt_logprobs": 1}
    _, expected = served.fetch(TEXT, request)
    for module in (http, service):
        monkeypatch.setattr(module, "LOOP_TURN_S", -1)
    monkeypatch.setattr(http, "_WRITE_CHARS", 1000)
    response = served.send(TEXT, request).getresponse()
    assert response.headers["Transfer-Encoding"] == "chunked"
    assert json.load(response)["choices"] == expected["choices"]
    choices = [chunk["choices"][0] for chunk in events(served.fetch(TEXT, request | {"stream": True})[1])]
    texts = ["".join(choice["text"] for choice in choices if choice["index"] == index) for index in range(3)]
    assert texts == [choice["text"] for choice in expected["choices"]]


def test_more_choices_than_the_queue_holds_get_a_400_and_as_many_are_served(serve):
    served = serve(engine={"max_queue": 64})
    wait_until(served.idle)
    status, reply = served.fetch(TEXT, {"prompt": "Hi", "n": 128, "max_tokens": 1})
    assert (status, reply["error"]["param"]) == (400, "n") and "at most 64" in reply["error"]["message"]
    assert len(served.complete(n=64, max_tokens=1).choices) == 64


def test_a_full_queue(serve):
    served = serve(slots=1, max_context=100_000, engine={"max_queue": 2})
    served.runner.delay_s = 0.005
    occupant = served.send(TEXT, ENDLESS)
    wait_until(lambda: served.engine.stats().running == 1)
    accepted = [served.send(TEXT, {"prompt": "Hi"}) for _ in range(2)]
    wait_until(lambda: served.engine.stats().waiting == 2)
    with pytest.raises(openai.RateLimitError, match="queue is full"):
        served.chat(stream=True)
    with pytest.raises(anthropic.RateLimitError, match="rate_limit_error"):
        served.anthropic.messages.create(model=MODEL, messages=HI, max_tokens=1)
    occupant.close()
    assert {connection.getresponse().status for connection in accepted} == {200}


def test_the_smallest_pool_finishes_or_refuses_everything(serve):
    pools = {"pages": pages_for(1024), "window_blocks": min_window_blocks(4, 128, 128)}
    served = serve(max_context=1024, chunk_size=128, **pools)
    prompts = [*([index + 2] * 900 for index in range(16)), [2] * 1025, [2]]
    with concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool:
        replies = pool.map(lambda prompt: served.fetch(TEXT, ENDLESS | {"prompt": prompt, "max_tokens": 20}), prompts)
    assert [status for status, _ in replies] == [200] * 16 + [400, 200]
    assert served.idle() and served.fetch("/health")[0] == 200


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_failed_step_fails_health_and_ends_every_request(serve, fault):
    served = serve(max_context=100_000, engine={"step_timeout_s": 3 if fault == "hangs" else 120})
    served.say([50] * 90_000)
    served.runner.delay_s = 0.005
    whole = served.send(TEXT, ENDLESS)
    streams = [
        (openai.APIError, served.chat(stream=True)),
        (openai.APIError, served.openai.responses.create(model=MODEL, input="Hi", stream=True)),
        (
            anthropic.APIError,
            served.anthropic.messages.create(model=MODEL, messages=HI, max_tokens=90_000, stream=True),
        ),
    ]
    wait_until(lambda: served.engine.stats().running == 4)
    if fault == "raises":
        served.runner.error = RuntimeError("device lost")
    else:
        served.runner.gate.clear()
    for error, chunks in streams:
        with pytest.raises(error, match="a step"):
            list(chunks)
    assert whole.getresponse().status == 500
    assert served.fetch("/health")[0] == served.fetch(TEXT, {"prompt": "Hi"})[0] == 503


def test_draining_finishes_open_requests_and_refuses_new_ones(serve):
    served = serve()
    served.say("all of it")
    served.runner.gate.clear()
    chunks = served.complete(stream=True)
    drained = served.run(served.server.drain(60))
    wait_until(lambda: served.fetch("/health")[0] == 503)
    assert served.fetch(TEXT, {"prompt": "Hi"})[0] == 503 and not drained.done()
    served.runner.gate.set()
    assert "".join(chunk.choices[0].text for chunk in chunks) == "all of it"
    drained.result()


def test_draining_ends_what_outlasts_it_with_an_error(serve):
    served = serve()
    served.runner.gate.clear()
    chunks = served.complete(stream=True)
    served.run(served.server.drain(0)).result()
    with pytest.raises(openai.APIError, match="shutting down"):
        list(chunks)
