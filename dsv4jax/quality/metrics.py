"""Measures how far one way of loading a model moves its predictions from another's, on the same tokens."""

import dataclasses
import inspect
import itertools
import json
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float32, Int32
from tokenizers import Tokenizer

from dsv4jax.checkpoint.load import load
from dsv4jax.model.model import Model

logger = logging.getLogger(__name__)

type Document = str | list[int]
# Of one sequence: the log probabilities after each token but the last, and those tokens' experts in learned layers.
type _Prediction = tuple[Float32[np.ndarray, "tokens vocabulary"], Int32[np.ndarray, "tokens layers k"]]


@dataclasses.dataclass(frozen=True)
class Figures:
    perplexity: float
    perplexity_ratio: float  # to the baseline's
    kl: float  # KL(baseline || candidate), in nats a token
    top1_agreement: float
    expert_agreement: float | None  # the share of the baseline's experts chosen again; None if all are by hash


@dataclasses.dataclass(frozen=True)
class Thresholds:
    max_perplexity_ratio: float = 1.03
    max_kl: float = 0.05
    min_top1_agreement: float = 0.9
    min_expert_agreement: float = 0.85

    def breaches(self, figures: Figures) -> list[str]:
        """A figure that is NaN breaches its threshold."""
        found = []
        for name, limit in vars(self).items():
            value = getattr(figures, name[4:])
            if value is not None and not (value <= limit if name.startswith("max") else value >= limit):
                found.append(f"{name[4:]} is {value:.4g}, and {name} is {limit:g}")
        return found


class Baseline:
    """Holds its predictions on the host, so that the devices never need room for two models."""

    def __init__(self, model: Model, documents: Sequence[Document], length: int, max_tokens: int):
        self._vocab_size, self._first_learned = model.config.vocab_size, model.config.num_hash_layers
        self._layers = model.config.num_hidden_layers
        length = min(length, model.config.max_position_embeddings)
        self._sequences = _cut(documents, model.tokenizer, length, max_tokens)
        self._predictions = list(self._predict(model))
        self.tokens = sum(len(sequence) - 1 for sequence in self._sequences)
        self._loss = sum(map(_loss, self._sequences, self._predictions)) / self.tokens
        if not math.isfinite(self._loss):
            raise ValueError("the baseline's predictions are not finite")
        self.perplexity = float(np.exp(self._loss))

    def compare(self, model: Model) -> Figures:
        ours, theirs = (self._vocab_size, self._layers), (model.config.vocab_size, model.config.num_hidden_layers)
        if ours != theirs:
            raise ValueError(f"the baseline's vocabulary and layers are {ours}, but the candidate's {theirs}")
        loss = kl = same_token = same_expert = choices = 0.0
        differs = False
        for tokens, (p, old), (q, new) in zip(self._sequences, self._predictions, self._predict(model), strict=True):
            differs |= not np.array_equal(p, q)
            loss += _loss(tokens, (q, new))
            kl += float((np.exp(p) * (p - q)).sum(dtype=np.float64))
            same_token += int((p.argmax(-1) == q.argmax(-1)).sum())
            same_expert += int((old[..., None] == new[..., None, :]).any(-1).sum())
            choices += old.size
        if not differs:
            raise ValueError("the candidate's logits equal the baseline's bit for bit, so the settings do not differ")
        loss /= self.tokens
        return Figures(
            float(np.exp(loss)),
            float(np.exp(loss - self._loss)),
            kl / self.tokens,
            same_token / self.tokens,
            same_expert / choices if choices else None,
        )

    def _predict(self, model: Model) -> Iterator[_Prediction]:
        """A sequence for each device at a time, always padded alike, so that the model compiles once."""
        shape = model.setup.mesh.size, max(map(len, self._sequences))
        for sequences in itertools.batched(self._sequences, shape[0]):
            tokens, lengths = np.zeros(shape, np.int64), np.zeros(shape[0], np.int64)
            for row, sequence in enumerate(sequences):
                tokens[row, : len(sequence)], lengths[row] = sequence, len(sequence)
            out = model(tokens, lengths, return_experts=True)
            logits, experts = np.asarray(out.logits), np.asarray(out.experts)
            for row, count in enumerate(lengths[: len(sequences)] - 1):
                shifted = logits[row, :count] - logits[row, :count].max(-1, keepdims=True)
                shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
                yield shifted, experts[row, :count, self._first_learned :]


def parse_setting(text: str) -> dict[str, Any]:
    """A JSON object of `load`'s arguments."""
    try:
        setting = json.loads(text)
    except ValueError as error:
        raise ValueError(f"the setting {text} is not valid JSON: {error}") from None
    known = inspect.signature(load).parameters
    if not isinstance(setting, dict) or setting.keys() - known.keys():
        raise ValueError(f"a setting is a JSON object with keys from {', '.join(known)}, not {text}")
    for key in ("quantize_cache", "random_weights"):  # the string "false" would count as true
        if not isinstance(setting.get(key, False), bool):
            raise ValueError(f"{key} must be true or false, not {setting[key]!r}")
    return setting


def read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8: {error}") from None


def read_prompts(file: Path) -> list[Document]:
    """JSON Lines: each a string, or a list of token ids."""
    prompts = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if not line.strip():
            continue
        try:
            prompt = json.loads(line)
        except ValueError as error:
            raise ValueError(f"{file}, line {number} is not valid JSON: {error}") from None
        ids = isinstance(prompt, list) and all(type(token) is int and 0 <= token < 2**31 for token in prompt)
        if not ids and not isinstance(prompt, str):
            raise ValueError(f"{file}, line {number} must be a string or a list of token ids")
        prompts.append(prompt)
    return prompts


def _cut(documents: Sequence[Document], tokenizer: Tokenizer | None, length: int, max_tokens: int) -> list[list[int]]:
    sequences, room, total = [], max_tokens, 0
    for document in documents:
        if isinstance(document, str):
            if tokenizer is None:
                raise ValueError("the baseline has no tokenizer, so the input must be lists of token ids")
            document = tokenizer.encode(document).ids
        kept, total = document[:room], total + len(document)
        sequences += [list(piece) for piece in itertools.batched(kept, length) if len(piece) > 1]
        room -= len(kept)
    if not sequences:
        raise ValueError("the input has no sequence of two tokens or more")
    if total > max_tokens:
        logger.warning("Using the first %d of the input's %d tokens; max_tokens sets that", max_tokens, total)
    return sequences


def _loss(tokens: Sequence[int], prediction: _Prediction) -> float:
    return -float(prediction[0][np.arange(len(tokens) - 1), tokens[1:]].sum(dtype=np.float64))
