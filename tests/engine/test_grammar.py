"""Requests with a grammar: their output, their draft tokens, and the limits that keep them from harming others."""

import contextlib
import hashlib
import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import llguidance
import numpy as np
import pytest
from tokenizers import Tokenizer

from checkpoints.byte_tokenizer import byte_tokenizer
from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.frontend import grammar_limits, grammar_trial, mask_queue
from dsv4jax.engine.frontend.grammar import Grammar
from dsv4jax.engine.request import InvalidRequest, SamplingParams
from tests.support.fake_runner import EOS, FakeRunner, make_limits
from tests.support.rig import Rig, Stream, ids, smallest_limits

TOKENIZER = byte_tokenizer()
regex = llguidance.LLMatcher.grammar_from_regex
schema = llguidance.LLMatcher.grammar_from_json_schema

RECORDS = json.dumps([{"id": index, "name": "ab" * index} for index in range(4)])
GRAMMARS = [
    schema({"type": "array", "items": {"type": "object"}}),
    regex("([a-z][0-9]){20}"),
    "start: thought <think> /[0-9]{3}/\nthought[max_tokens=30]: /(?s:.*)/",  # llguidance cannot roll this one back
]


def encode(text):
    return TOKENIZER.encode(text).ids


def make_rig(limits=None, says=None, **options):
    script = None if says is None else lambda _: encode(says)
    return Rig(limits or make_limits(), tokenizer=TOKENIZER, script=script, **options)


def run(rig, grammar, max_tokens=99, **options):
    request = rig.add([2], max_tokens, grammar=grammar, **options)
    rig.finish()
    return request.result


def optional_properties(count):
    return schema({"type": "object", "properties": {f"p{index}": {"type": "null"} for index in range(count)}})


def choices(count):
    return llguidance.grammar_from("choice", json.dumps([f"option {index}" for index in range(count)]))


def reference_chain(length):
    links = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(length)}
    return schema({"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}})


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """No outcome may depend on the machine's speed, so the limits on time are out of reach unless a test sets them."""
    monkeypatch.setattr(mask_queue, "_STEP_WAIT_CPU_S", 600)
    monkeypatch.setattr("dsv4jax.engine.frontend.grammar._SLOW_MASK_CPU_S", 600)
    monkeypatch.setattr(grammar_limits, "MAX_MASK_CPU_S", 600)
    monkeypatch.setattr(grammar_limits, "MAX_COMPILE_CPU_S", 600)


def test_grammars_hold_with_a_model_vocabulary_larger_than_the_tokenizers():
    rig = make_rig(make_limits(chunk_size=3))
    flag = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    flag |= {"additionalProperties": False, "x-guidance": {"whitespace_flexible": False}}
    as_json = run(rig, schema(flag))
    as_regex = run(rig, regex("[a-c]{5}é.{20}"))
    assert json.loads(as_json.text) in ({"ok": True}, {"ok": False})
    assert re.fullmatch("[a-c]{5}é.{20}", as_regex.text) and max(as_regex.token_ids) < TOKENIZER.get_vocab_size()
    assert as_json.finish_reason == as_regex.finish_reason == "stop"


def test_a_grammar_among_free_requests_costs_them_no_overlap():
    rig = make_rig()
    rig.add([2], 16, grammar=regex("[a-z]{10}"))
    for _ in range(3):
        rig.add([2], 30)
    rig.finish()
    assert rig.runner.overlapped == len(rig.runner.steps) - 1 == 29


def test_grammars_alone_join_every_step():
    rig = make_rig(make_limits(chunk_size=4))
    for prompt in ([2], [3] * 5):
        rig.add(prompt, 16, grammar=regex("[a-z]{10}"))
    rig.finish()
    assert len(rig.runner.steps) == 12


@pytest.mark.parametrize("says", [RECORDS, None], ids=["mostly_legal_drafts", "mostly_illegal_drafts"])
@pytest.mark.parametrize("free_requests", [0, 7], ids=["serial", "overlapped"])
def test_drafts_and_preemption_change_no_output(says, free_requests):
    def results(limits):
        rig = make_rig(limits, says)
        # A prompt of 257 tokens resumes from the prefix cache with one token to compute, like a decode.
        requests = [rig.add(ids(230, seed), 70) for seed in range(free_requests)]
        for index, length in enumerate([240, 250, 257, 257, 257, 1]):
            requests.append(rig.add(ids(length), 120, grammar=GRAMMARS[index % 3], min_tokens=20 * (index // 3)))
        rig.finish()
        rig.check_books()
        return [(r.result.token_ids, r.result.logprobs, r.result.finish_reason) for r in requests], rig

    expected, _ = results(make_limits(slots=16))
    got, rig = results(smallest_limits(slots=16, chunk_size=300, max_context=2560, draft_tokens=4))
    assert got == expected and "error" not in [reason for *_, reason in got]
    assert any(span.allowed_after_drafts for step in rig.runner.steps for span in step)
    assert rig.scheduler.stats().preemptions_total or not free_requests


def test_a_grammar_gains_from_drafts():
    rig = make_rig(make_limits(draft_tokens=3), says=RECORDS)
    result = run(rig, GRAMMARS[0], max_tokens=200)
    assert (result.text, result.finish_reason) == (RECORDS, "stop")
    assert len(rig.runner.steps) < len(result.token_ids) / 2 and not rig.scheduler.stats().preemptions_total


def test_many_grammars_get_shorter_drafts():
    rig = make_rig(make_limits(slots=16, draft_tokens=3))
    for _ in range(16):
        rig.add([2], 30, grammar=GRAMMARS[1])
    rig.step(4)
    assert rig.scheduler.stats().draft_tokens_total == 32


@pytest.mark.parametrize("draft_tokens", [0, 3])
@pytest.mark.parametrize(("pattern", "length"), [("a+", 9), ("a{2,5}", 5)])
def test_min_tokens_lengthens_the_output_as_far_as_the_grammar_lets_it(pattern, length, draft_tokens):
    result = run(make_rig(make_limits(draft_tokens=draft_tokens), says="aa"), regex(pattern), min_tokens=9)
    assert (result.text, result.finish_reason) == ("a" * length, "stop")


def test_a_grammar_that_fails_ends_only_its_request(monkeypatch):
    advance = Grammar.advance
    monkeypatch.setattr(Grammar, "advance", lambda self, _: advance(self, encode("!")))
    rig = make_rig()
    other = rig.add([3], 16)
    broken = run(rig, regex("a+"))
    assert broken.finish_reason == "error" and "grammar" in broken.error
    assert other.result.finish_reason == "length"


def test_a_slow_mask_delays_only_its_own_request(monkeypatch):
    released = threading.Event()
    advance = Grammar.advance
    monkeypatch.setattr(Grammar, "advance", lambda self, tokens: released.wait() and advance(self, tokens))
    monkeypatch.setattr(mask_queue, "_STEP_WAIT_CPU_S", 0)
    monkeypatch.setattr("dsv4jax.engine.frontend.grammar._SLOW_MASK_CPU_S", -1)
    rig = make_rig(make_limits(draft_tokens=2))
    try:
        slow = rig.add([2], 16, grammar=regex("[a-z]{10}"))
        abandoned = rig.add([2], 16, grammar=regex("[a-z]{10}"))
        rig.run([3], 30)
        assert len(slow.result.token_ids) == 1
        rig.abort(abandoned)
    finally:
        released.set()
    rig.finish()
    assert re.fullmatch("[a-z]{10}", slow.result.text) and slow.result.finish_reason == "stop"


@pytest.fixture
def endless(monkeypatch):
    """Stands in for `Grammar.masks_after`, and computes until the test ends."""
    ended = threading.Event()

    def compute(*_):
        while not ended.is_set():
            hashlib.sha256(bytes(2**20))  # which releases the GIL, as llguidance does

    monkeypatch.setattr(mask_queue, "_STEP_WAIT_CPU_S", 0.01)
    yield compute
    ended.set()


def test_masks_that_come_too_late_for_their_draft_tokens_change_no_output(monkeypatch, endless):
    expected = run(make_rig(), GRAMMARS[1])
    monkeypatch.setattr(Grammar, "masks_after", endless)
    rig = make_rig(make_limits(draft_tokens=3))
    assert run(rig, GRAMMARS[1]) == expected
    assert rig.scheduler.stats().preemptions_total == 1


def test_only_the_request_that_uses_up_the_steps_time_loses_its_draft_tokens(endless):
    queue = mask_queue.MaskQueue()
    requests = [mock.Mock(tokens=np.zeros(0), prompt_length=0) for _ in range(2)]
    for request in requests:
        queue.add(request, mock.Mock(slow=False, output=[], masks_after=endless))

    def next_step():
        for request in requests:
            queue.submit(request)
        while queue.busy:
            queue.collect()

    next_step()
    for request in requests:
        request.draft_masks([5, 6])
    assert queue.unmasked == set(requests)
    next_step()
    assert [request.draft_masks is not None for request in requests] == [False, True]


def test_a_draft_token_that_leads_past_a_limit_does_not_fail_the_request(monkeypatch):
    monkeypatch.setattr(grammar_limits, "MAX_MASK_REGEX_STEPS", 300)
    pattern = regex("xy(b(.*[aeiou].{30}){3}|c[0-9]{5})")
    failed = run(make_rig(says="xybaeiouaeiou"), pattern)
    assert failed.finish_reason == "error" and "limit of" in failed.error

    rig = make_rig(make_limits(draft_tokens=8), says="xyc12345")
    monkeypatch.setattr(rig.runner, "_draft", lambda span, slot, count: encode("ybaeioua")[:count])
    result = run(rig, pattern)
    assert (result.text, result.finish_reason) == ("xyc12345", "stop")
    assert rig.scheduler.stats().preemptions_total == 1


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        (choices(2100), "option 2099"),
        (optional_properties(600), '{"p7":null,"p599":null}'),
        (reference_chain(4000), "null"),
    ],
    ids=["choices", "properties", "references"],
)
def test_large_grammars_are_served(grammar, text):
    result = run(make_rig(says=text), grammar)
    assert (result.text, result.finish_reason) == (text, "stop")


def test_a_bounded_string_is_served_on_the_releases_tokenizer(release_data):
    tokenizer = Tokenizer.from_file(str(release_data / "tokenizer/tokenizer.json"))
    script = tokenizer.encode("lorem ipsum dolor " * 14 + "sit</").ids
    limits = make_limits(vocab_size=tokenizer.get_vocab_size(), draft_tokens=3)
    grammar = 'start: T\nT: (/(?s:.*)/ & ~/(?s:.*)｜DSML｜(?s:.*)/ & /(?s:.{0,255})/) "</"'
    result = run(Rig(limits, tokenizer=tokenizer, script=lambda _: script), grammar)
    assert (len(result.text), result.finish_reason) == (257, "stop")


@pytest.mark.parametrize(
    ("limit", "value", "grammar", "words"),
    [
        ("MAX_GRAMMAR_BYTES", 2**20, lambda: "é" * 600_000, "longer than the limit of 1 MiB"),
        (
            "MAX_COMPILE_CPU_S",
            0.01,
            lambda: optional_properties(4000),
            "compiling it takes more than the limit of 0.01 s",
        ),
        ("MAX_COMPILE_CPU_S", 600, lambda: reference_chain(100_000), "nest too deeply"),
        ("MAX_MASK_CPU_S", -1, lambda: regex("a+"), "more than the limit of -1 s to check"),
        ("MAX_ALTERNATIVES", 50, lambda: choices(60), "alternatives at one point"),
        ("MAX_MASK_PARSER_ITEMS", 2, lambda: "start: s\ns: s s | /[a-z]/", "its rules take more than the limit"),
        ("MAX_COMPILE_REGEX_STEPS", 20, lambda: choices(60), "steps to compile"),
        ("MAX_REGEX_STATES", 5, lambda: regex("[a-z]{1,30}"), "states"),
        ("MAX_SYMBOLS", 20, lambda: optional_properties(60), "symbols"),
    ],
)
def test_a_grammar_past_a_limit_is_stopped_in_that_limits_words(monkeypatch, limit, value, grammar, words):
    rig = make_rig()
    with monkeypatch.context() as patch:
        patch.setattr(grammar_limits, limit, value)
        try:
            message = run(rig, grammar()).error
        except InvalidRequest as error:
            message = str(error)
    assert re.match(f"(grammar is too complex|the grammar failed): .*{words}", message)
    assert run(rig, regex("ok")).text == "ok"


def test_an_abandoned_compile_is_killed_and_holds_up_no_other(monkeypatch):
    children = []
    sent = threading.Event()
    take_child = grammar_trial._take_child

    def take_stopped_child():
        """Stands for a compile that never ends."""
        monkeypatch.setattr(grammar_trial, "_take_child", take_child)
        children.append(take_child())
        children[0].process.send_signal(signal.SIGSTOP)
        sent.set()
        return children[0]

    monkeypatch.setattr(grammar_trial, "_take_child", take_stopped_child)
    cancelled = threading.Event()
    with contextlib.closing(EngineCore(FakeRunner(), tokenizer=TOKENIZER, eos_token_id=EOS)) as engine:
        with ThreadPoolExecutor() as pool:
            try:
                abandoned = pool.submit(Stream, engine, [2], SamplingParams(grammar=regex("a")), cancelled)
                assert sent.wait(60)
                assert engine.generate([[2]], SamplingParams(grammar=regex("ok")))[0].text == "ok"
            finally:
                cancelled.set()
        assert abandoned.result().whole().finish_reason == "abort"
    assert children[0].process.returncode == -signal.SIGKILL
