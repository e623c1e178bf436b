"""The compressor, which pools each finished group of tokens into one entry of the KV cache."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float32, Int32

from dsv4jax.model.context import ModelContext, Weights
from pallas_kernels.compressor import Groups, compress
from pallas_kernels.pools import Layer, Pool

type State = Float32[Array, "layers rows columns"]  # As `Compressed.state`.


class Compressor(nnx.Module):
    """One compressor of each layer of a `CacheGroup`.

    Its values and gates come from a projection that the layer's compressors share, starting at `first_column`.
    """

    def __init__(self, setup: ModelContext, weights: Weights, path: str, *, first_column: int):
        self.setup = setup
        self.first_column = first_column
        self.ape = nnx.Param(weights[f"{path}.ape"])
        self.norm = nnx.Param(weights[f"{path}.norm"])

    def __call__[P: Pool](
        self, projected: Float32[Array, "tokens columns"], state: State, pool: P, *, groups: Groups, cache_index: Layer
    ) -> tuple[P, State]:
        """Writes an entry to `pool` for each of `groups`.

        Args:
            projected: The shared projection of this step's tokens.
            state: That of the earlier tokens which an entry has yet to pool.
            pool: The entries, or the indexer's keys.
            groups: The groups of tokens that this step finishes.
            cache_index: The layer's `LayerIndex.cache`.

        Returns:
            The pool, and the state unchanged. A write to that state is ordered after this read, and needs no copy.
        """
        return compress(
            projected,
            state,
            groups,
            ape=self.ape[...],
            gain=self.norm[...],
            pool=pool,
            layer=cache_index,
            first_column=self.first_column,
            dtype=self.setup.dtype,
            eps=self.setup.config.rms_norm_eps,
            backend=self.setup.backend,
        )


def save_state(
    state: State, projected: Float32[Array, "tokens columns"], *, rows: Int32[Array, "tokens"], cache_index: Layer
) -> State:
    """Keeps the values and gates of this step's tokens for later steps. A token whose row is -1 is not kept."""
    _, row_count, columns = state.shape
    rows = jnp.where(rows < 0, row_count, rows)
    return state.at[cache_index, rows].set(projected[:, :columns], mode="drop")
