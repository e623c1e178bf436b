"""Log probabilities in the shapes that vLLM gives them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from dsv4jax.engine.request import Result, TopLogprobs

_FLOOR = -9999.0  # JSON has no infinity

type Scored = tuple[int, float | None, TopLogprobs]  # a token, its log probability and its likeliest rivals


def _scored(tokens: Sequence[int], logprobs: list[float] | None, tops: list[TopLogprobs] | None) -> Iterator[Scored]:
    for token, logprob, top in zip(tokens, logprobs or (), tops or itertools.repeat({}), strict=False):
        yield token, max(logprob, _FLOOR), {rival: max(value, _FLOOR) for rival, value in top.items()}


def scored_output(result: Result) -> list[Scored]:
    return list(_scored(result.token_ids, result.logprobs, result.top_logprobs))


def scored_prompt(prompt: Sequence[int], result: Result) -> list[Scored]:
    """Nothing predicts the first token, so it has no log probability."""
    return [(prompt[0], None, {}), *_scored(prompt[1:], result.prompt_logprobs, result.prompt_top_logprobs)]


def _label(pieces: Sequence[str], token: int) -> str:
    return pieces[token] if pieces else f"token_id:{token}"


def completion_logprobs(scored: Sequence[Scored], count: int, pieces: Sequence[str], offset: int) -> dict[str, Any]:
    """The `logprobs` of a completion choice. With no `pieces`, tokens are written as `token_id:N`."""
    tokens = [_label(pieces, token) for token, _, _ in scored]
    tops: list[dict[str, float] | None] = []
    for token, logprob, top in scored:
        if logprob is None:
            tops.append(None)
            continue
        by_label: dict[str, float] = {}
        for rival, value in [*itertools.islice(top.items(), count), (token, logprob)]:
            by_label.setdefault(_label(pieces, rival), value)  # parts of characters all read U+FFFD; keep the likeliest
        tops.append(by_label)
    return {
        "tokens": tokens,
        "token_logprobs": [logprob for _, logprob, _ in scored],
        "top_logprobs": tops,
        "text_offset": list(itertools.accumulate(map(len, tokens), initial=offset))[:-1],
    }


def prompt_logprobs(scored: Sequence[Scored], count: int, pieces: Sequence[str]) -> list[dict[str, Any] | None]:
    """The `prompt_logprobs` field. A token outside the likeliest has no known rank."""
    rows: list[dict[str, Any] | None] = [None]
    for token, logprob, top in scored[1:]:
        ranks = {rival: rank for rank, rival in enumerate(top, 1)}
        values = {token: logprob, **dict(itertools.islice(top.items(), count))}
        rows.append(
            {
                str(rival): {"logprob": value, "rank": ranks.get(rival), "decoded_token": _label(pieces, rival)}
                for rival, value in values.items()
            }
        )
    return rows
