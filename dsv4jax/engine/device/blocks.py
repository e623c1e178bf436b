"""The programs that take whole pages, window blocks and slots out of a rank's KV cache, and put them back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32, UInt32

from dsv4jax.cache import transfer
from dsv4jax.cache.cache import Cache
from dsv4jax.config import Config
from dsv4jax.config.units import WINDOW_BLOCK_TOKENS
from dsv4jax.engine.contract import Pool
from dsv4jax.engine.device.outputs import Outputs
from dsv4jax.engine.device.state import State

_EXTENTS: dict[Pool, Callable[[Config, Cache], transfer.Extents]] = {
    "pages": transfer.page_extents,
    "window_blocks": transfer.window_block_extents,
    "slots": transfer.slot_extents,
}


def read_blocks(
    state: State, blocks: Int32[Array, "n"], *, config: Config, pool: Pool
) -> Outputs[list[UInt32[Array, "words"]]]:
    """Returns each block as an array of its own, so that the host need not fetch the padding, whose id is -1."""
    return Outputs(state, list(transfer.read(*_arrays(state, config, pool), blocks)))


def write_blocks(state: State, staged: Int32[Array, "n 1+words"], *, config: Config, pool: Pool) -> Outputs[None]:
    """Stores what `read_blocks` gave. Each row begins with the id of its block, or with -1."""
    cache, draft_window = transfer.write(*_arrays(state, config, pool), staged[:, 0], staged[:, 1:].view(jnp.uint32))
    drafts = state.drafts and state.drafts._replace(window=draft_window)
    return Outputs(state._replace(cache=cache, drafts=drafts), None)


def block_words(state: State, config: Config, pool: Pool) -> int:
    """Returns the length of what `read_blocks` gives for one block. The state may be abstract."""

    def read_one(state: State) -> Array:
        return transfer.read(*_arrays(state, config, pool), jnp.zeros(1, jnp.int32))

    return jax.eval_shape(read_one, state).size


def _arrays(state: State, config: Config, pool: Pool) -> tuple[Any, transfer.Extents]:
    """Returns the KV cache and the drafter's window, with a block's extents in them."""
    draft_window = state.drafts and state.drafts.window
    in_cache = _EXTENTS[pool](config, state.cache)
    in_drafter = transfer.Extent(WINDOW_BLOCK_TOKENS if pool == "window_blocks" else 0)
    return (state.cache, draft_window), (in_cache, transfer.same_extent(draft_window, in_drafter))
