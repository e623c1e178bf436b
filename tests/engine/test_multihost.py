"""An engine over two processes of one CPU device each. Run as a program, this file is one of them."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import jax
import llguidance
import numpy as np
import pytest

import dsv4jax
from dsv4jax.engine.scheduler.draft_length import DraftLength
from dsv4jax.parallel import hosts

pytestmark = pytest.mark.xdist_group("multihost")

TINY = {
    "num_hidden_layers": 1,
    "compress_ratios": [0],
    "hidden_size": 128,
    "o_groups": 1,
    "n_routed_experts": 4,
    "vocab_size": 1024,
}
PATTERN = "[ -~]{24}"
FIRST_PROGRAMS = 4  # set_tables, step, commit and draft
MOVED = [[[3, 0, 2], [1, 0, -1]]]


def lead(engine, model, blank):
    """Host 0's part. It returns what it saw, for the tests to judge."""

    def generate(**options):
        """There are two requests, so each host's rank gets one."""
        params = [dsv4jax.SamplingParams(**{"seed": seed, "logprobs": 0} | options) for seed in range(2)]
        return engine.generate([[5, 6, 7], [8, 9]], params)

    def rollout():
        results = generate(max_tokens=6, ignore_eos=True)
        return {
            "tokens": [result.token_ids for result in results],
            "logprobs": [result.logprobs for result in results],
            "experts": [result.experts.tolist() for result in results],
        }

    def refusal(update):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            engine.update_weights(update)
        return str(caught.value)

    # Host 1 holds back each compilation until it hears that this host is waiting for it.
    waits, receive = [], hosts.receive

    def watched_receive(name):
        waits.append(engine._runner.compiling)
        hosts.send(f"go-on-{len(waits)}", b"now")
        return receive(name)

    with mock.patch.object(hosts, "receive", watched_receive):
        seen = {"first": rollout(), "compiling_in_each_wait": waits, "compiling_after": engine._runner.compiling}

    seen["refusals"] = [refusal(blank)]
    engine.close()  # host 1 follows again, now with `load_weights`
    seen["refusals"] += [refusal(blank), refusal(blank), refusal(lambda: _without_a_row(model))]
    seen["after_refusals"] = rollout()

    engine.place_experts(dsv4jax.Placement(np.array(MOVED)))
    seen["after_move"] = rollout()
    engine.place_experts(dsv4jax.Placement(np.array([[[0, 1, 2], [3, -1, -1]]])))
    engine.generate([list(range(56)), list(range(56, 112))], dsv4jax.SamplingParams(1))  # enough tokens for a plan
    seen["rebalanced"] = engine.rebalance().experts.tolist()
    seen["after_rebalance"] = rollout()
    seen["placement"] = engine.placement.experts.tolist()

    engine.sleep()
    engine.wake_up()
    seen["after_sleep"] = rollout()

    engine.update_weights(lambda: _with_blank_head(model))
    seen["after_update"] = rollout()
    before = engine.stats().accepted_tokens_total
    seen["constrained"] = [result.text for result in generate(max_tokens=40, grammar=_grammar())]
    seen["accepted_under_grammar"] = engine.stats().accepted_tokens_total - before
    engine.close()
    return seen


def follow(engine, model, blank):
    """Host 1's part."""
    compiler = engine._runner.executor.compiler
    trace, held = compiler.trace, []

    def late_trace(key):
        if len(held) < FIRST_PROGRAMS:  # It then finds the program in JAX's cache.
            held.append(hosts.receive(f"go-on-{len(held) + 1}"))
        return trace(key)

    compiler.trace = late_trace
    engine.follow()

    def missing():
        raise FileNotFoundError("no such checkpoint")

    updates = iter([missing, lambda: _without_a_row(model), lambda: blank, lambda: _with_blank_head(model)])
    engine.follow(lambda: next(updates)())
    with pytest.raises(RuntimeError, match="only host 0"):
        engine.update_weights(blank)
    return {"placement": engine.placement.experts.tolist()}


def _grammar():
    return llguidance.LLMatcher.grammar_from_regex(PATTERN)


def _changed(model, part, change):
    def visit(path, leaf):
        return change(leaf) if jax.tree_util.keystr(path, simple=True, separator=".").startswith(part) else leaf

    return jax.tree.map_with_path(visit, model)


def _with_blank_head(model):
    """Every token is then equally likely, to the model and to its drafter."""
    return _changed(model, "head.", lambda leaf: np.zeros(leaf.shape, leaf.dtype))


def _without_a_row(model):
    return _changed(model, "embed.", lambda leaf: np.zeros((len(leaf) - 1, leaf.shape[1]), leaf.dtype))


def _connect_collectives():
    """Gloo connects in the first collective and waits only 30 s, which on a slow machine one host's load can exceed."""
    mesh = jax.sharding.Mesh(jax.devices(), "hosts")
    total = jax.shard_map(
        lambda: jax.lax.psum(jax.lax.axis_index("hosts"), "hosts"), mesh=mesh, in_specs=(), out_specs=jax.P()
    )
    compiled = jax.jit(total).lower().compile()
    hosts.gather("compiled")
    assert int(compiled()) == 1


def main(address, index):
    hosts.connect(address, 2, index, timeout_s=600)
    _connect_collectives()
    options = {"random_weights": True, "config_overrides": TINY, "drafter": True}
    model = dsv4jax.load("nano", 2, "float32", False, "xla", spare_experts=1, **options)
    # The drafter is as large as this model, so the cost model would never choose to draft.
    with mock.patch("dsv4jax.engine.engine._draft_length", return_value=DraftLength(1, lambda *_: 1.0)):
        engine = dsv4jax.Engine(model, 2, 64, 8, record_experts=True, draft_tokens=1, step_timeout_s=900)
    print(json.dumps((follow if index else lead)(engine, model, _with_blank_head(model))))


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What host 0 saw, with host 1's last placement."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    environment["JAX_COORDINATOR_BIND_ADDRESS"] = address
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    logs = [tmp_path_factory.mktemp("host") / "log" for _ in range(2)]
    with contextlib.ExitStack() as stack:
        processes = []
        for index, log in enumerate(logs):
            output = stack.enter_context(log.open("w"))
            command = [sys.executable, __file__, address, str(index)]
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
            )
            stack.callback(processes[-1].kill)
        give_up = time.monotonic() + 900
        while None in (codes := [p.poll() for p in processes]) and not any(codes) and time.monotonic() < give_up:
            time.sleep(0.1)
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)
    leader, follower = (json.loads(re.search(r"(?m)^\{.*\}$", log.read_text())[0]) for log in logs)
    return leader | {"placement_on_host_1": follower["placement"]}


def assert_same_rollout(got, expected):
    assert (got["tokens"], got["experts"]) == (expected["tokens"], expected["experts"])
    np.testing.assert_allclose(got["logprobs"], expected["logprobs"], atol=1e-3)


def test_waiting_for_another_host_to_compile_counts_as_compiling(seen):
    assert seen["compiling_in_each_wait"] == [True] * FIRST_PROGRAMS
    assert not seen["compiling_after"]
    assert [len(experts) for experts in seen["first"]["experts"]] == [3 + 5, 2 + 5]


def test_an_update_that_fails_on_one_host_changes_nothing_on_any(seen):
    causes = ["host 1 .* without load_weights", "host 1 .* no such checkpoint", "host 1 .*embed.* is", "^embed.* is"]
    for refusal, cause in zip(seen["refusals"], causes, strict=True):
        assert re.search(cause, refusal), refusal
    assert seen["after_refusals"] == seen["first"]


def test_experts_move_between_hosts_and_the_answers_stay(seen):
    assert_same_rollout(seen["after_move"], seen["first"])
    assert_same_rollout(seen["after_rebalance"], seen["first"])
    assert seen["placement"] == seen["placement_on_host_1"] == seen["rebalanced"] != [[[0, 1, 2], [3, -1, -1]]]


def test_every_host_sleeps_and_wakes_up(seen):
    assert_same_rollout(seen["after_sleep"], seen["first"])


def test_an_update_reaches_every_host(seen):
    np.testing.assert_allclose(seen["after_update"]["logprobs"], -np.log(TINY["vocab_size"]), atol=1e-5)


def test_requests_with_a_grammar_get_draft_tokens_on_every_host(seen):
    assert all(re.fullmatch(PATTERN, text) for text in seen["constrained"]) and seen["accepted_under_grammar"] > 0


if __name__ == "__main__":
    try:
        main(sys.argv[1], int(sys.argv[2]))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # an orderly exit would wait for the other host
