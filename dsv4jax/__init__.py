"""DeepSeek-V4 in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dsv4jax.checkpoint.load import load
    from dsv4jax.checkpoint.save import save
    from dsv4jax.config import Config
    from dsv4jax.engine.engine import Engine
    from dsv4jax.engine.request import Result, SamplingParams
    from dsv4jax.model.lora import add_lora
    from dsv4jax.model.model import Model
    from dsv4jax.model.sequences import Output
    from dsv4jax.parallel.placement import Placement

__all__ = ["Config", "Engine", "Model", "Output", "Placement", "Result", "SamplingParams", "add_lora", "load", "save"]

# Imported on first use, so that the scheduler and the server can be imported without JAX.
_HOMES = {
    "Config": "config",
    "Engine": "engine.engine",
    "Model": "model.model",
    "Output": "model.sequences",
    "Placement": "parallel.placement",
    "Result": "engine.request",
    "SamplingParams": "engine.request",
    "add_lora": "model.lora",
    "load": "checkpoint.load",
    "save": "checkpoint.save",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
