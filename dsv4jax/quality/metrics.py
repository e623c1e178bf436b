"""Compares a candidate's predictions with a baseline's, on the same tokens."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int32

from dsv4jax.model.model import Model
from dsv4jax.quality.inputs import Document, cut


@dataclasses.dataclass(frozen=True)
class Figures:
    """How far a candidate is from the baseline."""

    perplexity: float
    perplexity_ratio: float  # the candidate's over the baseline's
    kl: float  # KL(baseline || candidate), in nats a token
    top1_agreement: float  # the share of positions with the same likeliest token
    expert_agreement: float | None  # the share of the baseline's experts chosen again; None if all layers route by hash


@dataclasses.dataclass(frozen=True)
class Thresholds:
    """The limits within which a candidate passes. Each is named `max_` or `min_`, and then a field of `Figures`."""

    max_perplexity_ratio: float = 1.03
    max_kl: float = 0.05
    min_top1_agreement: float = 0.9
    min_expert_agreement: float = 0.85

    def breaches(self, figures: Figures) -> list[str]:
        """Describes each figure that is past its threshold. One that is NaN always is."""
        found = []
        for threshold, limit in dataclasses.asdict(self).items():
            direction, figure = threshold.split("_", 1)
            value = getattr(figures, figure)
            if value is None:
                continue
            within = value <= limit if direction == "max" else value >= limit
            if not within:
                found.append(f"{figure} is {value:.4g}, and {threshold} is {limit:g}")
        return found


class _Prediction(NamedTuple):
    """What a model says after each token of one sequence but the last."""

    logprobs: Float32[np.ndarray, "tokens vocabulary"]
    experts: Int32[np.ndarray, "tokens layers k"]  # of the layers that route by score
    loss: float  # the sum of the next tokens' negative logprobs


class Baseline:
    """A model's predictions. They are kept on the host, so that the devices never need room for two models.

    Args:
        model: The model against which others are compared.
        documents: The input.
        length: The most tokens of one sequence; longer documents are cut.
        max_tokens: How many tokens of the input to use.

    Attributes:
        tokens: How many tokens are predicted.
        perplexity: The model's, on those tokens.
    """

    def __init__(self, model: Model, documents: Sequence[Document], *, length: int, max_tokens: int):
        self._config = model.config
        length = min(length, model.config.max_position_embeddings)
        self._sequences = cut(documents, model.tokenizer, length=length, max_tokens=max_tokens)
        self._predictions = list(self._predict(model))
        self.tokens = sum(len(sequence) - 1 for sequence in self._sequences)
        self._mean_loss = sum(prediction.loss for prediction in self._predictions) / self.tokens
        if not math.isfinite(self._mean_loss):
            raise ValueError("the baseline's predictions are not finite")
        self.perplexity = float(np.exp(self._mean_loss))

    def compare(self, model: Model) -> Figures:
        """Runs a candidate on the baseline's tokens. Raises `ValueError` if the two are alike bit for bit."""
        own_sizes = (self._config.vocab_size, self._config.num_hidden_layers)
        sizes = (model.config.vocab_size, model.config.num_hidden_layers)
        if sizes != own_sizes:
            raise ValueError(f"the baseline's vocabulary and layers are {own_sizes}, but the candidate's {sizes}")
        loss = 0.0
        kl = 0.0
        same_tokens = 0
        same_experts = 0
        identical = True
        for baseline, candidate in zip(self._predictions, self._predict(model), strict=True):
            identical &= np.array_equal(baseline.logprobs, candidate.logprobs)
            loss += candidate.loss
            kl += float((np.exp(baseline.logprobs) * (baseline.logprobs - candidate.logprobs)).sum(dtype=np.float64))
            same_tokens += int((baseline.logprobs.argmax(axis=-1) == candidate.logprobs.argmax(axis=-1)).sum())
            same_experts += int((baseline.experts[..., None] == candidate.experts[..., None, :]).any(axis=-1).sum())
        if identical:
            raise ValueError("the candidate's logits equal the baseline's bit for bit, so the settings do not differ")
        mean_loss = loss / self.tokens
        expert_choices = sum(prediction.experts.size for prediction in self._predictions)
        return Figures(
            perplexity=float(np.exp(mean_loss)),
            perplexity_ratio=float(np.exp(mean_loss - self._mean_loss)),
            kl=kl / self.tokens,
            top1_agreement=same_tokens / self.tokens,
            expert_agreement=same_experts / expert_choices if expert_choices else None,
        )

    def _predict(self, model: Model) -> Iterator[_Prediction]:
        """Runs a sequence for each device at a time, always padded to one shape, so that the model compiles once."""
        batch_size = model.setup.mesh.size
        longest = max(map(len, self._sequences))
        for sequences in itertools.batched(self._sequences, batch_size):
            tokens = np.zeros((batch_size, longest), np.int64)
            lengths = np.zeros(batch_size, np.int64)
            for row, sequence in enumerate(sequences):
                tokens[row, : len(sequence)] = sequence
                lengths[row] = len(sequence)
            output = model(tokens, lengths, return_experts=True)
            logits = np.asarray(output.logits)
            experts = np.asarray(output.experts)[:, :, self._config.num_hash_layers :]
            for row, sequence in enumerate(sequences):
                count = len(sequence) - 1
                logprobs = _log_softmax(logits[row, :count])
                loss = -float(logprobs[np.arange(count), sequence[1:]].sum(dtype=np.float64))
                yield _Prediction(logprobs, experts[row, :count], loss)


def _log_softmax(logits: Float32[np.ndarray, "tokens vocabulary"]) -> Float32[np.ndarray, "tokens vocabulary"]:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted
