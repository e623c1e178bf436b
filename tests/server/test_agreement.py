"""The requests and the verdict of `bench.eight_ranks`, against a server with no model."""

import contextlib
import dataclasses

from tokenizers import Tokenizer

from bench import agreement, ranks
from tests.server.harness import Served


def test_equal_logprobs_pass_and_one_wrong_request_fails(release_data):
    path = str(release_data / "tokenizer" / "tokenizer.json")
    with contextlib.closing(Served(tokenizer=lambda: Tokenizer.from_file(path), vocab_size=129_280)) as served:
        client = ranks.Client(served.url)
        answers = agreement.ask(client, Tokenizer.from_file(path), long_tokens=300)
        rows = dict(agreement.compare(client, answers))
        assert {kind: row["median_error"] for kind, row in rows.items()} == {
            "chat": 0,
            "long_prompt": 0,
            "tool_call": 0,
        }
        assert rows["long_prompt"]["tokens"] == 299 + agreement.OUTPUT_TOKENS and rows["chat"]["passed"]

        shifted = {position: logprob - 0.1 for position, logprob in answers[-1].logprobs.items()}
        answers[-1] = dataclasses.replace(answers[-1], logprobs=shifted)
        assert not dict(agreement.compare(client, answers))["chat"]["passed"]
        assert agreement.check_counters(client, drafting=False) == {"draft_tokens": 0, "accepted_draft_tokens": 0}
