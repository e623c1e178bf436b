"""DeepSeek-V4 in JAX."""

from dsv4jax.checkpoint.load import load
from dsv4jax.config import Config
from dsv4jax.engine.engine import Engine
from dsv4jax.engine.request import Result, SamplingParams
from dsv4jax.model.model import Model, Output

__all__ = ["Config", "Engine", "Model", "Output", "Result", "SamplingParams", "load"]
