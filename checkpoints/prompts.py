"""Prints held-out conversations, with their replies, as input for the quality gate.

python -m checkpoints.prompts > prompts.jsonl
"""

import json
from random import Random

from absl import app, flags
from tokenizers import Tokenizer

from checkpoints import data, text

_TOKENIZER = flags.DEFINE_string("tokenizer", "dsv4jax/nano/tokenizer.json", "The tokenizer of the model to compare.")
_CASES = flags.DEFINE_integer("cases", 3, "How many cases of each task to print.", lower_bound=1)


def main(_: list[str]) -> None:
    """Prints the token ids of one conversation a line."""
    encode = text.encoder(Tokenizer.from_file(_TOKENIZER.value))
    rng = Random(0)
    for task in list(data.TASKS) * _CASES.value:
        print(json.dumps(encode(data.draw(task, rng, held_out=True))))


if __name__ == "__main__":
    app.run(main)
