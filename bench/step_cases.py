"""The cases of the benchmarks that run one rank of eight."""

import dataclasses
import re

from absl import app

from dsv4jax.config import FLASH

RANKS, CONTEXT, LONG_CONTEXT = 8, 8192, 2**20 - 512
ALL = [*(f"decode/C={c}" for c in (8, 32, 80, 256, 1024)), "decode/C=8/context=1M", "prefill/T=4096"]
FITTED = ["decode/C=8", "decode/C=80", "decode/C=1024", "prefill/T=4096"]  # the cost model is fitted to these alone

_MTP = dataclasses.replace(FLASH, num_nextn_predict_layers=1)
CONFIGS = {
    "mtp": _MTP,
    "dspark": dataclasses.replace(
        _MTP,
        dspark_block_size=5,
        dspark_noise_token_id=128799,
        dspark_target_layer_ids=(40, 41, 42),
        dspark_markov_rank=256,
    ),
}


def parse(case: str, tensor: int = 1) -> tuple[int, int, int]:
    """Requests on this rank, their context, and the tokens of each in a step."""
    if match := re.fullmatch(r"decode/C=(\d+)(/context=1M)?", case):
        return -(-int(match[1]) // (RANKS // tensor)), LONG_CONTEXT if match[2] else CONTEXT, 1
    if match := re.fullmatch(r"prefill/T=(\d+)", case):
        return 1, max(CONTEXT - int(match[1]), 0), int(match[1])
    raise app.UsageError(f"{case} is not a case; they look like {', '.join(ALL)}")
