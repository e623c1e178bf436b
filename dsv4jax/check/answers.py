"""Questions whose answers are known, through the engine."""

from collections.abc import Iterator

from dsv4jax.check.outcome import Outcome
from dsv4jax.engine.engine import Engine
from dsv4jax.engine.request import SamplingParams

_SUMS = {"What is 478 + 256?": "734", "What is 19 + 23?": "42"}
_FACTS = {"What is the capital of France?": "Paris", "Which element has the symbol Fe?": "iron"}
_FILLER = "The quiet river passed the old garden. The farmer watched the bright window. "


def check(engine: Engine, recall_words: int, *, knows_facts: bool) -> Iterator[Outcome]:
    if engine.tokenizer is None:
        raise ValueError("the model has no tokenizer, so it cannot be asked anything: pass --tokenizer or --only")
    cases = [(question, question, answer) for question, answer in (_SUMS | _FACTS if knows_facts else _SUMS).items()]
    filler = _FILLER * -(-recall_words // len(_FILLER.split()))
    story = f"Ada's kite is pink. The river left the clock. Ben has a gold hat. {filler}What colour is Ada's kite?"
    cases.append((f"Recall over {recall_words:,} words", story, "pink"))
    prompts = [f"<｜begin▁of▁sentence｜><｜User｜>{question}<｜Assistant｜></think>" for _, question, _ in cases]
    results = engine.generate(prompts, SamplingParams(max_tokens=64, temperature=0))
    for (name, _, answer), result in zip(cases, results, strict=True):
        yield Outcome(name, answer.lower() in result.text.lower(), f"wanted {answer!r} in {result.text!r}")
