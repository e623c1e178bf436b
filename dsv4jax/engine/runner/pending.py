"""A step that has been launched, and how its outputs become the scheduler's `StepOutput`."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int32, UInt32

from dsv4jax.engine.contract import Scores, StepOutput
from dsv4jax.engine.device.inputs import SCORE_TOKENS
from dsv4jax.engine.device.outputs import logprobs_layout
from dsv4jax.engine.runner.expert_counters import ExpertCounters
from dsv4jax.engine.runner.expert_log import ExpertLog, PendingExperts


class PendingPromptLogprobs(NamedTuple):
    """The prompt logprobs of a step, which are computed a tile of tokens at a time."""

    tiles: list[Int32[jax.Array, "ranks*SCORE_TOKENS words"]]
    locations: dict[int, tuple[int, slice]]  # by a span's index, its rank and its tokens in that rank's batch
    top_logprobs: int

    def read(self) -> dict[int, Scores]:
        """Waits for the tiles, and returns the scores of each span that has targets."""
        tiles = [np.asarray(tile).reshape(-1, SCORE_TOKENS, tile.shape[1]) for tile in self.tiles]
        by_token = np.concatenate(tiles, axis=1)
        return {index: _scores(by_token[location], self.top_logprobs) for index, location in self.locations.items()}


@dataclasses.dataclass(slots=True)
class Pending:
    """The `PendingStep` of the device runner."""

    logprobs: Int32[jax.Array, "ranks*rows words"]
    top_logprobs: int  # the alternatives in each row of `logprobs`
    rows: Int32[np.ndarray, "spans"]  # of `logprobs` and `kept`, for each span
    kept: Bool[jax.Array, "ranks*rows"] | None  # if the engine drafts
    prompt_logprobs: PendingPromptLogprobs | None
    expert_counts: UInt32[jax.Array, "ranks*layers experts+devices"]
    expert_counters: ExpertCounters
    experts: PendingExperts | None  # if the engine has an `expert_log`
    expert_log: ExpertLog | None

    def wait(self) -> StepOutput:
        """Waits until the devices have finished the step, and returns what it computed."""
        sampled = _scores(np.asarray(self.logprobs)[self.rows], self.top_logprobs)
        targets = {} if self.prompt_logprobs is None else self.prompt_logprobs.read()
        kept = () if self.kept is None else np.asarray(self.kept)[self.rows].tolist()
        self.expert_counters.update(self.expert_counts)
        if self.expert_log is None or self.experts is None:
            return StepOutput(sampled, targets, kept=kept)
        return StepOutput(sampled, targets, experts=self.expert_log.read(self.experts), kept=kept)


def _scores(packed: Int32[np.ndarray, "rows words"], top_logprobs: int) -> Scores:
    token_ids, logprobs = map(np.asarray, logprobs_layout(top_logprobs).unpack(packed))
    return Scores(
        tokens=token_ids[:, 0], logprobs=logprobs[:, 0], top_tokens=token_ids[:, 1:], top_logprobs=logprobs[:, 1:]
    )
