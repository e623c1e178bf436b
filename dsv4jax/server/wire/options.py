"""The sampling options, which every protocol spells as vLLM does."""

import dataclasses
from typing import Any

from dsv4jax.engine.request import MAX_STOP_CHARS, SamplingParams
from dsv4jax.server.wire.fields import Fields
from dsv4jax.server.wire.limits import MAX_STOP_STRINGS

_NUMBERS = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty")
_SEEDS = 2**63


def read_sampling(fields: Fields, **more: Any) -> SamplingParams:
    """Checks types; `SamplingParams` checks ranges."""
    fields.ignore("user", "metadata", "request_id", "safety_identifier", "prompt_cache_key", "prompt_cache_retention")
    fields.only(
        store=[False],
        service_tier=["auto", "default", "standard_only"],
        priority=[0],
        min_tokens=[0],
        use_beam_search=[False],
        length_penalty=[1],
        bad_words=[[]],
        include_stop_str_in_output=[False],
        no_stop_trim=[False],
        skip_special_tokens=[True],
    )
    fields.ignore("spaces_between_special_tokens")  # a byte-level vocabulary never adds any
    seed = fields.take("seed", int)
    return SamplingParams(
        **{name: value for name in _NUMBERS if (value := fields.take(name, float)) is not None},
        top_k=fields.take("top_k", int, default=0),
        seed=None if seed is None else seed % _SEEDS,
        stop_token_ids=fields.items("stop_token_ids", int),
        ignore_eos=fields.take("ignore_eos", bool, default=False),
        logit_bias=_read_logit_bias(fields),
        **more,
    )


def read_stop(fields: Fields, name: str = "stop") -> list[str]:
    stop = fields.take(name, str, list, default=[])
    strings = [stop] if isinstance(stop, str) else stop
    if len(strings) > MAX_STOP_STRINGS or not all(type(s) is str and 0 < len(s) <= MAX_STOP_CHARS for s in strings):
        raise fields.error(name, f"must be at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_CHARS} characters")
    return strings


def fan_out(params: SamplingParams, n: int) -> list[SamplingParams]:
    """Choice i of a seeded request draws with seed + i, so that the choices differ and still repeat."""
    if params.seed is None:
        return [params] * n
    return [dataclasses.replace(params, seed=(params.seed + i) % _SEEDS) for i in range(n)]


def _read_logit_bias(fields: Fields) -> dict[int, float]:
    bias = fields.take("logit_bias", dict, default={})
    if not all(key.isdecimal() and len(key) < 10 and type(value) in (int, float) for key, value in bias.items()):
        raise fields.error("logit_bias", "must map token ids to numbers")
    return {int(key): value for key, value in bias.items()}
