"""Puts questions whose answers are known to the model, through the engine."""

from collections.abc import Iterator
from typing import NamedTuple

from dsv4jax.check.outcome import Outcome
from dsv4jax.config.units import cdiv
from dsv4jax.engine.engine import Engine
from dsv4jax.engine.request import SamplingParams
from dsv4jax.progress import progress_bar

_SUMS = {"What is 478 + 256?": "734", "What is 19 + 23?": "42"}
_FACTS = {"What is the capital of France?": "Paris", "Which element has the symbol Fe?": "iron"}
_FILLER = "The quiet river passed the old garden. The farmer watched the bright window. "


class _Question(NamedTuple):
    name: str
    text: str
    answer: str


def check(engine: Engine, recall_words: int, *, knows_facts: bool) -> Iterator[Outcome]:
    """Yields an outcome for each question.

    Args:
        engine: An engine whose model has a tokenizer. It compiles the programs that the questions need.
        recall_words: How many words lie between a fact and the question about it.
        knows_facts: Whether to ask about the world too, of which `nano` knows nothing.
    """
    if engine.tokenizer is None:
        raise ValueError("the model has no tokenizer, so it cannot be asked anything: pass --tokenizer or --only")
    answers = _SUMS | _FACTS if knows_facts else _SUMS
    questions = [_Question(name=text, text=text, answer=answer) for text, answer in answers.items()]
    questions.append(_recall_question(recall_words))
    prompts = [f"<｜begin▁of▁sentence｜><｜User｜>{question.text}<｜Assistant｜></think>" for question in questions]
    with progress_bar("Compiling the engine's steps, and answering", total=1, show=True) as advance:
        results = engine.generate(prompts, SamplingParams(max_tokens=64, temperature=0))
        advance(1)
    for question, result in zip(questions, results, strict=True):
        passed = question.answer.lower() in result.text.lower()
        yield Outcome(question.name, passed, f"wanted {question.answer!r} in {result.text!r}")


def _recall_question(words: int) -> _Question:
    filler = _FILLER * cdiv(words, len(_FILLER.split()))
    text = f"Ada's kite is pink. The river left the clock. Ben has a gold hat. {filler}What colour is Ada's kite?"
    return _Question(name=f"Recall over {words:,} words", text=text, answer="pink")
