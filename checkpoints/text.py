"""nano's tokenizer, and its training rows in the real chat format."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple

import deepseek_recipe as recipe
import numpy as np
from jaxtyping import Bool, Int32
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from checkpoints import data
from checkpoints.byte_tokenizer import byte_tokenizer
from dsv4jax.config import SPARSE_RATIO

BLOCK = 128  # the largest ratio
_END = "<｜end▁of▁sentence｜>"
_SHARES = {"identity": 2, "addition": 10, "tool call": 2, "recall": 4}  # of the conversations


class Rows(NamedTuple):
    tokens: Int32[np.ndarray, "rows length"]
    positions: Int32[np.ndarray, "rows length"]  # within the conversation
    replies: Bool[np.ndarray, "rows length"]  # the tokens that the model is to write
    sources: Int32[np.ndarray, "rows length"]  # where in its row the fact stands that the next token recalls, or -1


def _conversation(case: data.Case) -> recipe.Conversation:
    """With the options that the server uses for a request which names no effort."""
    options = recipe.ConversionOptions().with_model_alias("nano", recipe.ModelVersion.DeepseekV4Pro)
    body = {"model": "nano", "messages": case.messages} | ({"tools": case.tools} if case.tools else {})
    parsed = recipe.ChatCompletionRequest(body).convert(options.with_default_thinking_mode(case.thinking)).conversation
    return recipe.Conversation(
        parsed.messages,
        thinking_mode=case.thinking,
        tools=parsed.tools,
        reasoning_effort="low" if case.thinking else None,
    )


def encoder(tokenizer: Tokenizer) -> Callable[[data.Case], list[int]]:
    encoding = recipe.DeepseekV4Encoding().with_tokenizer(recipe.Tokenizer.from_str(tokenizer.to_str()))

    def encode(case: data.Case) -> list[int]:
        """The last reply is added as text, since the encoder would drop its reasoning as that of a past turn."""
        *history, reply = case.messages
        said = f"{reply['reasoning_content']}</think>" * case.thinking + f"{reply['content']}{_END}"
        return encoding.encode(_conversation(dataclasses.replace(case, messages=history))) + tokenizer.encode(said).ids

    return encode


def _cases(rng: Random) -> Iterator[data.Case]:
    while True:
        yield data.draw(rng.choices(list(_SHARES), list(_SHARES.values()))[0], rng)


def train_tokenizer(vocab_size: int, cases: int = 2000) -> Tokenizer:
    """Byte-level BPE with a token for each digit, and the byte tokenizer's markers."""
    plain = byte_tokenizer()
    added = [token for _, token in sorted(plain.get_added_tokens_decoder().items())]
    markers = [AddedToken(token.content, normalized=False) for token in added if not token.special]
    encode = encoder(plain)
    any_marker, corpus = "|".join(re.escape(token.content) for token in added), []
    for _, case in zip(range(cases), _cases(Random(0)), strict=False):
        corpus += re.split(any_marker, plain.decode(encode(case)))

    tokenizer = Tokenizer(models.BPE())
    splits = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(splits), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - len(markers),
        special_tokens=[token.content for token in added if token.special],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_tokens(markers)
    return tokenizer


def make_rows(tokenizer: Tokenizer, count: int, length: int, seed: int) -> Rows:
    """Fills each row with whole conversations. One that does not fit waits for the next row."""
    encode = encoder(tokenizer)
    assistant, end = map(tokenizer.token_to_id, ("<｜Assistant｜>", _END))
    rows = Rows(*(np.zeros((count, length), dtype) for dtype in (np.int32, np.int32, bool, np.int32)))
    rows.sources[:], colours = -1, [tokenizer.encode(f" {colour}").ids[0] for colour in data.COLOURS]
    cases, waiting = _cases(Random(seed)), list[np.ndarray]()

    def end_of(ids: np.ndarray, start: int) -> int:
        """A conversation starts with a group of each ratio that it fills, so that no compressed entry spans two."""
        return start + -start % (BLOCK if len(ids) >= BLOCK else SPARSE_RATIO) + len(ids)

    for row in range(count):
        start = 0
        while start < length - BLOCK // 2:
            while (fit := next((i for i, ids in enumerate(waiting) if end_of(ids, start) <= length), None)) is None:
                ids = np.array(encode(next(cases)))
                if len(ids) <= length:
                    waiting.append(ids)
            ids = waiting.pop(fit)
            start = end_of(ids, start) - len(ids)
            rows.tokens[row, start : start + len(ids)], rows.positions[row, start:] = ids, range(length - start)
            for first, last in zip(np.flatnonzero(ids == assistant), np.flatnonzero(ids == end), strict=True):
                rows.replies[row, start + first + 2 : start + last + 1] = True  # the prompt sets the thinking mode
            for place in np.flatnonzero(np.isin(ids, colours) & rows.replies[row, start : start + len(ids)]):
                rows.sources[row, start + place - 1] = start + np.argmax(ids == ids[place])
            start += len(ids)
    return rows
