import asyncio
import contextlib
import itertools
import re

import pytest

from dsv4jax.engine.request import SamplingParams
from dsv4jax.server.errors import ApiError
from tests.server.harness import MODEL, Backend
from tests.support.fake_runner import EOS, reference

IDS = {"return_token_ids": True, "ignore_eos": True}


def test_text_and_usage(served):
    served.say("héllo 😀")
    reply = served.complete("Hi")
    assert (reply.model, reply.choices[0].text, reply.choices[0].finish_reason) == (MODEL, "héllo 😀", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (2, 12, 14)
    assert served.complete(max_tokens=3).choices[0].finish_reason == "length"


def test_stream_joins_to_the_whole_reply(served):
    options = {"max_tokens": 40, "seed": 3, "logprobs": 2, "echo": True, "extra_body": IDS}
    whole = served.complete(**options)
    *chunks, last = served.complete(stream=True, stream_options={"include_usage": True}, **options)
    parts, (choice,) = [chunk.choices[0] for chunk in chunks], whole.choices
    assert "".join(part.text for part in parts) == choice.text
    assert [token for part in parts for token in part.token_ids] == choice.token_ids
    for field in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
        assert [item for part in parts for item in getattr(part.logprobs, field)] == getattr(choice.logprobs, field)
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_running_usage(served):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, _ = served.complete(max_tokens=30, stream=True, stream_options=options, extra_body=IDS)
    counts = itertools.accumulate(len(chunk.choices[0].token_ids) for chunk in chunks)
    assert [chunk.usage.completion_tokens for chunk in chunks] == list(counts)


def test_batched_prompts_with_n_and_a_seed(served):
    prompts = [[5, 6, 7], [8, 9]]
    reply = served.complete(prompts, n=2, seed=11, max_tokens=6, extra_body=IDS)
    expected = [reference(p, SamplingParams(max_tokens=6, seed=seed), 384)[0] for p in prompts for seed in (11, 12)]
    assert [(choice.index, choice.token_ids) for choice in reply.choices] == list(enumerate(expected))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 24)
    assert [choice.text for choice in served.complete(["a", "bc"], max_tokens=0, echo=True).choices] == ["a", "bc"]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(served, max_tokens):
    prompt = served.encode("score me")
    (choice,) = served.complete(prompt, max_tokens=max_tokens, temperature=0, echo=True, logprobs=1).choices
    _, expected = reference(prompt, SamplingParams(max_tokens=max_tokens, temperature=0), 384)
    assert choice.text.startswith("score me")
    assert choice.logprobs.token_logprobs == [None, *expected]
    assert choice.logprobs.tokens[:8] == list("score me") and choice.logprobs.text_offset[:8] == list(range(8))
    assert choice.logprobs.top_logprobs[:2] == [None, {"c": expected[0]}]


def test_prompt_logprobs(served):
    prompt = served.encode("ab")
    (choice,) = served.complete(prompt, max_tokens=1, extra_body={"prompt_logprobs": 2}).choices
    (value,) = reference(prompt, SamplingParams(max_tokens=0), 384)[1]
    ranked = {
        "100": {"logprob": value, "rank": 1, "decoded_token": "b"},
        "101": {"logprob": value - 1, "rank": 2, "decoded_token": "c"},
    }
    assert choice.prompt_logprobs == [None, ranked]


def test_stops_and_ignore_eos(served):
    served.say("one two three")
    assert served.complete(stop=["two"]).choices[0].text == "one "
    assert served.complete(extra_body={"stop_token_ids": served.encode("w")}).choices[0].text == "one t"
    assert served.complete(max_tokens=16, extra_body=IDS).choices[0].token_ids[-3:] == [EOS] * 3


def test_sampling_options_reach_the_engine(served):
    standard = {"temperature": 0.5, "top_p": 0.9, "seed": 7, "presence_penalty": 0.1, "frequency_penalty": -0.2}
    extra = {"top_k": 5, "min_p": 0.05, "repetition_penalty": 1.1}
    served.complete(logit_bias={"9": -3}, extra_body=extra, **standard)
    assert served.params == SamplingParams(logit_bias={9: -3}, **standard, **extra)


def test_what_clients_always_send_passes(served):
    defaults = {"top_k": -1, "min_tokens": 0, "use_beam_search": False, "skip_special_tokens": True, "seed": -1}
    served.complete(user="u", best_of=1, suffix=None, stop=None, logprobs=None, extra_body=defaults)
    assert served.params.top_k == 0


def test_regex(served):
    text = served.complete(extra_body={"structured_outputs": {"regex": r"[0-9]{3}-[a-c]"}}).choices[0].text
    assert re.fullmatch(r"[0-9]{3}-[a-c]", text)


def test_cached_tokens(served):
    counts = [served.complete("cache me " * 70, max_tokens=1).usage.prompt_tokens_details.cached_tokens for _ in "12"]
    assert counts == [0, 512]


def test_models_tokenize_and_detokenize(served):
    (model,) = served.openai.models.list()
    assert (model.id, model.max_model_len) == (MODEL, 4096)
    assert served.openai.models.retrieve(MODEL) == model
    _, reply = served.fetch("/tokenize", {"prompt": "é<think>", "return_token_strs": True})
    assert (reply["tokens"], reply["count"], reply["token_strs"][-1]) == (served.encode("é<think>"), 3, "<think>")
    assert served.fetch("/detokenize", {"tokens": reply["tokens"]}) == (200, {"prompt": "é<think>"})


def test_without_a_tokenizer_or_http():
    async def run(service):
        reply = await service.respond("/v1/completions", {"prompt": [3, 4], "max_tokens": 2, "logprobs": 0} | IDS)
        (choice,) = reply["choices"]
        assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in choice["token_ids"]]
        for path, body, cause in [
            ("/v1/completions", {"prompt": "text"}, "no tokenizer"),
            ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}, "no tokenizer"),
            ("/v1/completions", {"prompt": [3], "stream": True}, "'stream'"),
        ]:
            with pytest.raises(ApiError, match=cause):
                await service.respond(path, body)

    with contextlib.closing(Backend(tokenizer=None)) as backend:
        asyncio.run(run(backend.service))
