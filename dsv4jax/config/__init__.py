"""The model's shape, and the units in which its KV cache is allocated. Nothing here imports JAX."""

from dsv4jax.config.layers import SPARSE_RATIO, CacheGroup, LayerSpec
from dsv4jax.config.model import DRAFTER, FLASH, PRESETS, PRO, Config, Encoder, Yarn

__all__ = ["DRAFTER", "FLASH", "PRESETS", "PRO", "SPARSE_RATIO", "CacheGroup", "Config", "Encoder", "LayerSpec", "Yarn"]
