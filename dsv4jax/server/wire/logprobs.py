"""Log probabilities in the shapes that vLLM gives them, and the limit on how many a reply holds.

The loops over tokens are in Python on purpose: that lets other threads run while a long reply is built.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dsv4jax.engine.request import Result, SamplingParams, TopLogprobs
from dsv4jax.server.errors import invalid
from dsv4jax.server.wire.limits import MAX_LOGPROBS
from dsv4jax.server.wire.vocabulary import Vocabulary

_FLOOR = -9999.0  # JSON has no infinity
# Entries share these objects. With a list or a string of its own in each, a long reply would give the garbage collector
# enough to scan, and enough to free at once, to stall every stream.
_byte_values = functools.cache(tuple[int, ...])
_key = functools.cache(str)

type Scored = tuple[int, float | None, TopLogprobs]  # a token, its log probability and the likeliest alternatives


def _scored(tokens: Iterable[int], logprobs: list[float] | None, tops: list[TopLogprobs] | None) -> Iterator[Scored]:
    for token, logprob, top in zip(tokens, logprobs or (), tops or itertools.repeat({}), strict=False):
        if top and min(top.values()) < _FLOOR:
            top = {alternative: max(value, _FLOOR) for alternative, value in top.items()}
        yield token, max(logprob, _FLOOR), top


def scored_output(result: Result) -> Iterator[Scored]:
    """Yields each generated token with its scores."""
    return _scored(result.token_ids, result.logprobs, result.top_logprobs)


def scored_prompt(prompt: Sequence[int], result: Result) -> Iterator[Scored]:
    """Yields each prompt token with its scores. Nothing predicts the first token, so it has none."""
    yield prompt[0], None, {}
    yield from _scored(itertools.islice(prompt, 1, None), result.prompt_logprobs, result.prompt_top_logprobs)


def fit_to_limit(
    params: SamplingParams,
    *,
    prompt_entries: int,
    choices: int,
    room: int,
    counts_output: bool,
    limit: int = MAX_LOGPROBS,
) -> SamplingParams:
    """Refuses a request whose reply could hold too many log probabilities. One without `max_tokens` is given it.

    Args:
        params: The parameters of each choice.
        prompt_entries: How many log probabilities the reply gives for prompt tokens.
        choices: The number of choices.
        room: The tokens that the context has left for the output.
        counts_output: Whether the reply keeps those of the output. A stream need not.
        limit: The most log probabilities in all.
    """
    per_step = choices * (params.logprobs + 1) if counts_output and params.logprobs is not None else 0
    entries = prompt_entries + per_step * (1 if params.max_tokens is None else params.max_tokens)
    if entries > limit:
        raise invalid(
            "prompt_logprobs" if prompt_entries > limit else "logprobs",
            f"asks for {entries} log probabilities, counting each token and each alternative in every choice; "
            f"the limit for one reply is {limit}",
        )
    if params.max_tokens is None and prompt_entries + per_step * room > limit:
        return dataclasses.replace(params, max_tokens=(limit - prompt_entries) // per_step)
    return params


def _label(pieces: Sequence[str], token: int) -> str:
    return pieces[token] if pieces else f"token_id:{token}"


def completion_logprobs(scored: Iterable[Scored], count: int, pieces: Sequence[str], *, offset: int) -> dict[str, Any]:
    """Returns the `logprobs` of a completion choice.

    Args:
        scored: The tokens.
        count: How many alternatives to give for each.
        pieces: Each token's text. If empty, tokens are written as `token_id:N`.
        offset: Where the first token starts in the choice's text.
    """
    labels = []
    values = []
    offsets = []
    tops: list[dict[str, float] | None] = []
    for token, logprob, top in scored:
        labels.append(_label(pieces, token))
        values.append(logprob)
        offsets.append(offset)
        offset += len(labels[-1])
        if logprob is None:
            tops.append(None)
            continue
        by_label: dict[str, float] = {}
        for alternative, value in [*itertools.islice(top.items(), count), (token, logprob)]:
            by_label.setdefault(_label(pieces, alternative), value)  # parts of characters share a label
        tops.append(by_label)
    return {"tokens": labels, "token_logprobs": values, "top_logprobs": tops, "text_offset": offsets}


def chat_logprobs(scored: Iterable[Scored], vocabulary: Vocabulary) -> list[dict[str, Any]]:
    """Returns the entries that Chat Completions and Responses give for generated tokens."""

    def entry(token: int, logprob: float | None) -> dict[str, Any]:
        return {
            "token": vocabulary.pieces[token],
            "logprob": logprob,
            "bytes": _byte_values(vocabulary.piece_bytes[token]),
        }

    return [
        entry(token, logprob) | {"top_logprobs": tuple(entry(*alternative) for alternative in top.items())}
        for token, logprob, top in scored
    ]


def prompt_logprobs(scored: Iterable[Scored], count: int, pieces: Sequence[str]) -> list[dict[str, Any] | None]:
    """Returns the `prompt_logprobs` field. A token outside the likeliest has no known rank."""
    rows: list[dict[str, Any] | None] = []
    for token, logprob, top in scored:
        if logprob is None:
            rows.append(None)
            continue
        ranks = {alternative: rank for rank, alternative in enumerate(top, 1)}
        values = {token: logprob, **dict(itertools.islice(top.items(), count))}
        row = {}
        for listed, value in values.items():
            row[_key(listed)] = {"logprob": value, "rank": ranks.get(listed), "decoded_token": _label(pieces, listed)}
        rows.append(row)
    return rows
