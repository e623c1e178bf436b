"""vLLM's extra fields, which mean the same in all four protocols."""

import pytest

from tests.server.by_hand import CHAT, MESSAGES, RESPONSES, TEXT
from tests.server.harness import HI, NO_THINKING
from tests.support.fake_runner import EOS

BODIES = {
    TEXT: {"prompt": "Hi", "max_tokens": 30},
    CHAT: {"messages": HI} | NO_THINKING,
    RESPONSES: {"input": "Hi"} | NO_THINKING,
    MESSAGES: {"messages": HI, "max_tokens": 30} | NO_THINKING,
}


@pytest.fixture(params=BODIES)
def answer(request, served):
    path = request.param

    def answer(stop=(), **fields):
        stops = {"stop_sequences" if path == MESSAGES else "stop": list(stop)}
        status, reply = served.fetch(path, BODIES[path] | stops | fields)
        assert status == 200, reply
        if path in (TEXT, CHAT):
            (choice,) = reply["choices"]
            return choice["text"] if path == TEXT else choice["message"]["content"]
        return (reply if path == MESSAGES else reply["output"][0])["content"][0]["text"]

    return answer


def test_priority_and_cache_salt_reach_the_engine(served, answer):
    served.say("ok")
    assert answer(priority=-3, cache_salt="tenant") == "ok"
    assert (served.params.priority, served.params.cache_salt) == (-3, "tenant")


def test_stop_strings_count_only_after_min_tokens(served, answer):
    served.say("a.b.c.d")
    assert [answer(stop=["."], min_tokens=count) for count in (1, 2)] == ["a", "a.b"]


def test_the_stop_string_or_token_can_be_kept(served, answer):
    served.say("one two")
    assert answer(stop=["e t"], include_stop_str_in_output=True) == "one t"
    assert answer(stop_token_ids=served.encode("w"), include_stop_str_in_output=True) == "one tw"


def test_special_tokens_can_be_kept(served, answer):
    served.say([*served.encode("a"), 0, *served.encode("b"), EOS])
    assert [answer(skip_special_tokens=skip) for skip in (True, False)] == ["ab", "a<｜begin▁of▁sentence｜>b"]
