import json
from pathlib import Path

import numpy as np

from tests.golden import make_checkpoint, make_checkpoint_v41

HERE = Path(__file__).parent
DRIFT = {"tiny": 0.097, "tiny-nvfp4": 0.047, "tiny-fp8": 0.040, "tiny-dspark": 0.041, "wide": 0.017}
DRIFT |= {"v41-tiny": 0.056, "v41-wide": 0.011}
# Keeps a case's kinds of layer and drafter, and makes it narrow enough for tests that take hundreds of steps.
NARROW = {
    "hidden_size": 128,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "num_attention_heads": 2,
    "o_groups": 2,
    "index_n_heads": 2,
}


def relative_errors(got, expected):
    """Per position."""
    return np.linalg.norm(np.asarray(got) - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


class Case:
    def __init__(self, name, folder):
        self.folder, self.drift, self.stored = folder, DRIFT[name], dict(np.load(HERE / f"{name}.npz"))
        self.tokens = self.stored["tokens"][:-1]
        writer = make_checkpoint_v41 if name.startswith("v41") else make_checkpoint
        writer.write(json.loads((HERE / f"{name}.json").read_text()), folder)

    def errors(self, logits, quantized):
        """Of the logits for a prefix of `tokens`, at the stored positions."""
        reached = self.stored["positions"] < len(logits)
        expected = self.stored["logits_quantized_cache" if quantized else "logits"][reached]
        return relative_errors(np.asarray(logits)[self.stored["positions"][reached]], expected)
