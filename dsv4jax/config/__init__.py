"""The model's shape, and the units in which its KV cache is allocated. Nothing here imports JAX."""

from dsv4jax.config.model import DRAFTER, FLASH, PRESETS, PRO, SPARSE_RATIO, Config, Encoder, Yarn

__all__ = ["DRAFTER", "FLASH", "PRESETS", "PRO", "SPARSE_RATIO", "Config", "Encoder", "Yarn"]
