"""The model's shape, and the units in which its KV cache is allocated. Nothing here imports JAX."""

from dsv4jax.config.chat_encoder import choose_encoder, encoder_of
from dsv4jax.config.layers import SPARSE_RATIO, CacheGroup, LayerSpec
from dsv4jax.config.model import DRAFTER, Config, Encoder, Yarn
from dsv4jax.config.presets import FLASH, FLASH_41, PRESETS, PRO

__all__ = [
    "DRAFTER",
    "FLASH",
    "FLASH_41",
    "PRESETS",
    "PRO",
    "SPARSE_RATIO",
    "CacheGroup",
    "Config",
    "Encoder",
    "LayerSpec",
    "Yarn",
    "choose_encoder",
    "encoder_of",
]
