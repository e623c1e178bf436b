"""Rotary position embeddings. A layer uses one table, which its spec names, for all that it rotates."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from dsv4jax.config import Config
from dsv4jax.config.layers import RopeTable
from pallas_kernels.rotary import Rotation


def frequencies(config: Config, table: RopeTable) -> Float32[np.ndarray, "pairs"]:
    """Returns the angle by which each pair of channels turns per position, rounded as DeepSeek's program rounds it."""
    width = config.qk_rope_head_dim
    theta = config.rope_theta if table == "plain" else config.compress_rope_theta
    pairs = np.arange(width // 2, dtype=np.float32)
    unscaled = 1 / (float(theta) ** (2 * pairs / width).astype(np.float64)).astype(np.float32)
    yarn = config.rope_scaling
    if table == "plain" or yarn is None:
        return unscaled

    def pair_that_turns(times: float) -> float:
        return width * math.log(yarn.original_max_position_embeddings / (2 * math.pi * times)) / (2 * math.log(theta))

    # YaRN keeps the fast pairs, slows the slow ones by its factor, and blends those between.
    low = max(math.floor(pair_that_turns(yarn.beta_fast)), 0)
    high = min(math.ceil(pair_that_turns(yarn.beta_slow)), width - 1)
    kept = 1 - np.clip((pairs - low) / ((high - low) or 1e-3), 0, 1)
    return unscaled / yarn.factor * (1 - kept) + unscaled * kept


def rotation_at(config: Config, positions: Int32[Array, "tokens"], table: RopeTable) -> Rotation:
    """Returns the cosines and sines for each position."""
    angles = positions[:, None].astype(jnp.float32) * frequencies(config, table)
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1)
