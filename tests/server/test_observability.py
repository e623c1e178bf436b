"""What an operator sees: the request log, request ids, and metrics under vLLM's names."""

import json
import logging

import pytest

from dsv4jax.server.request_log import RequestLog
from tests.server.harness import HI, MODEL, wait_until

TEXT = "/v1/completions"
FIVE = {"max_tokens": 5, "ignore_eos": True}


@pytest.fixture
def log_lines(caplog):
    """Waits for so many lines of the request log, and returns them."""
    caplog.set_level(logging.INFO, "dsv4jax.server.request_log")

    def lines():
        return [record.getMessage() for record in caplog.records if record.name == "dsv4jax.server.request_log"]

    def wait_for(count):
        wait_until(lambda: len(lines()) >= count)
        return lines()

    return wait_for


def test_each_request_is_logged_with_its_counts_and_times(serve, log_lines, stream):
    served = serve(server={"request_log": RequestLog("json")})
    served.fetch(TEXT, {"prompt": "x" * 300, **FIVE})
    served.fetch("/health")
    served.fetch("/metrics")
    served.fetch(TEXT, {"prompt": "x" * 300, "n": 2, "stream": stream, **FIVE}, {"X-Request-Id": "mine"})
    _, line = map(json.loads, log_lines(2))
    expected = {"id": "mine", "method": "POST", "path": TEXT, "status": 200, "client": "127.0.0.1", "choices": 2}
    expected |= {"prompt_tokens": 300, "cached_tokens": 256, "output_tokens": 10, "finish_reason": "length"}
    assert {name: line.pop(name) for name in expected} == expected
    assert line.keys() == {"time", "queue_ms", "first_token_ms", "total_ms"}
    assert max(line["queue_ms"], line["first_token_ms"]) <= line["total_ms"]


def test_refusals_are_logged_without_the_requests_text(serve, log_lines):
    served = serve(server={"api_key": "sesame"})
    key = {"x-api-key": "sesame"}
    served.fetch(TEXT, {"prompt": "secret"}, {"x-api-key": "secret"})
    status, refusal = served.fetch(TEXT, {"prompt": "Hi", "n": "secret"}, key)
    assert status == 400 and "secret" in refusal["error"]["message"]
    served.fetch("/a%0Astatus=200%20b", None, key)
    served.fetch("/v1/chat/completions", {"messages": [{"role": "user", "content": "secret"}], **FIVE}, key)
    lines = log_lines(4)
    assert " status=401 " in lines[0] and 'error="The API key is missing or wrong"' in lines[0]
    assert " status=400 " in lines[1] and lines[1].endswith(" param=n")
    assert r' path="/a\nstatus=200 b" status=404 ' in lines[2]
    assert " status=200 " in lines[3] and "secret" not in "".join(lines)


def test_prompts_are_logged_when_asked_for(serve, log_lines):
    served = serve(server={"request_log": RequestLog(prompt_chars=7)})
    served.fetch(TEXT, {"prompt": 'a"b\nc é and more', **FIVE})
    assert log_lines(1)[0].endswith(r' prompt="a\"b\nc \u00e9"')


@pytest.mark.parametrize("body", [{"prompt": "Hi"}, {"prompt": "Hi", "stream": True}, {}])
def test_a_request_id_is_echoed_or_made(served, body):
    def answered_id(offered):
        response = served.send(TEXT, body, {"X-Request-Id": offered} if offered else {}).getresponse()
        response.read()
        return response.headers["X-Request-Id"]

    assert answered_id("trace-1") == "trace-1"
    made = {answered_id(offered) for offered in (None, None, "two words", "x" * 129)}
    assert [len(one) for one in made] == [32] * 4


def test_anthropics_client_finds_the_request_id(served):
    headers = {"X-Request-Id": "trace-2"}
    reply = served.anthropic.messages.create(model=MODEL, messages=HI, max_tokens=1, extra_headers=headers)
    assert reply._request_id == "trace-2"


def test_vllms_metrics(serve):
    served = serve()
    served.fetch(TEXT, {"prompt": "x" * 300, **FIVE})
    served.say("abc")
    served.fetch(TEXT, {"prompt": "x" * 300, "max_tokens": 50})
    expected = {
        "num_requests_running": 0,
        "prompt_tokens_total": 600,
        "generation_tokens_total": 9,
        "prefix_cache_queries_total": 600,
        "prefix_cache_hits_total": 256,
        "request_prompt_tokens_sum": 600,
        "request_generation_tokens_sum": 9,
        "request_max_num_generation_tokens_sum": 9,
        "request_params_max_tokens_sum": 55,
        "request_params_n_sum": 2,
        "inter_token_latency_seconds_count": 7,
        "time_per_output_token_seconds_count": 7,
        "request_time_per_output_token_seconds_count": 2,
        "time_to_first_token_seconds_count": 2,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
    }

    def metric(name, **labels):
        return served.metric(f"vllm:{name}", model_name=MODEL, engine="0", **labels)

    assert {name: metric(name) for name in expected} == expected
    assert [metric("request_success_total", finished_reason=reason) for reason in ("stop", "length")] == [1, 1]
    assert [metric("request_generation_tokens_bucket", le=bound) for bound in ("2.0", "5.0", "+Inf")] == [0, 2, 2]
    phases = [metric(f"request_{phase}_time_seconds_sum") for phase in ("queue", "prefill", "decode")]
    assert min(phases) > 0 and sum(phases) <= metric("e2e_request_latency_seconds_sum")
    assert metric("inter_token_latency_seconds_sum") == pytest.approx(phases[2])
    pages = str(served.engine.stats().pages)
    assert served.metric("vllm:cache_config_info", block_size="256", num_gpu_blocks=pages) == 1


def test_the_gauges_that_gateways_route_by(serve):
    served = serve(max_context=100_000)
    served.runner.delay_s = 0.005
    served.send(TEXT, {"prompt": "Hi", "max_tokens": 90_000, "ignore_eos": True, "n": 6})
    wait_until(lambda: [served.metric(f"vllm:num_requests_{state}") for state in ("running", "waiting")] == [4, 2])
    assert 0 < served.metric("vllm:kv_cache_usage_perc") < 1 and 0 < served.metric("vllm:gpu_cache_usage_perc") < 1
