"""Rotary angles. A layer uses one table for everything: plain if it reads its window only, and YaRN otherwise."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from dsv4jax.config import Config
from pallas_kernels.rotary import Rotation


def frequencies(config: Config, *, compressed: bool) -> Float32[np.ndarray, "pairs"]:
    """Formed in float32, as DeepSeek's program forms them."""
    width, theta = config.qk_rope_head_dim, config.compress_rope_theta if compressed else config.rope_theta
    pair = np.arange(width // 2, dtype=np.float32)
    plain = 1 / (float(theta) ** (2 * pair / width).astype(np.float64)).astype(np.float32)
    yarn = config.rope_scaling
    if not compressed or yarn is None:
        return plain

    def pair_that_turns(times: float) -> float:
        return width * math.log(yarn.original_max_position_embeddings / (2 * math.pi * times)) / (2 * math.log(theta))

    low = max(math.floor(pair_that_turns(yarn.beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(yarn.beta_slow)), width - 1)
    kept = 1 - np.clip((pair - low) / ((high - low) or 1e-3), 0, 1)
    return plain / yarn.factor * (1 - kept) + plain * kept


def rotation_at(config: Config, positions: Int32[Array, "tokens"], *, compressed: bool) -> Rotation:
    angles = positions[:, None].astype(jnp.float32) * frequencies(config, compressed=compressed)
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], 1)
