"""Prefill skipping: the upper layers, which write no compressed entries, run on only some of a step's tokens.

There a token reaches later tokens through sliding windows alone, so most of a long prompt cannot change the result.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from dsv4jax.cache.batch import Batch
from dsv4jax.model.probe import StepResult
from dsv4jax.model.stack import Records


class UpperTokens(NamedTuple):
    """The tokens of a step that run the upper layers.

    Attributes:
        indices: Their places in the step's batch, in order, and then -1.
        all_tokens: The length of that batch.
    """

    indices: Int32[Array, "upper"]
    all_tokens: int

    def take[T](self, per_token: T) -> T:
        """Returns these tokens' rows of arrays whose first axis is the batch."""
        return jax.tree.map(lambda x: x[self.indices], per_token)

    def batch(self, whole: Batch) -> Batch:
        """Returns a batch of these tokens alone."""
        batch = self.take(whole)
        return batch._replace(positions=jnp.where(self.indices < 0, -1, batch.positions))

    def whole_result(self, upper: StepResult, lower_records: list[Records]) -> StepResult:
        """Returns the result for the whole batch. A token that has skipped gets zeros, and -1 for its upper experts."""
        upper_experts = self._spread(upper.experts.swapaxes(0, 1), fill=-1).swapaxes(0, 1)
        return StepResult(
            hidden=self._spread(upper.hidden, fill=0),
            experts=jnp.concatenate([*(run["experts"] for run in lower_records), upper_experts]),
            cache=upper.cache,
            features=None if upper.features is None else self._spread(upper.features, fill=0),
        )

    def _spread(self, x: Array, *, fill: int) -> Array:
        rows = jnp.where(self.indices < 0, self.all_tokens, self.indices)
        return jnp.full((self.all_tokens, *x.shape[1:]), fill, x.dtype).at[rows].set(x, mode="drop")
