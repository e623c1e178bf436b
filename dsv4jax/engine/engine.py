"""`dsv4jax.Engine`: the scheduler and the devices, joined."""

import logging
import os
import threading
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Int64

from dsv4jax import cost
from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.runner.drafting import DraftingRunner
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.engine.runner.sizing import plan_limits
from dsv4jax.engine.scheduler.draft_length import DraftLength
from dsv4jax.engine.scheduler.routing_order import LoadEstimator, RoutingAwareOrder, hash_forecast
from dsv4jax.model.model import Model
from dsv4jax.parallel.balance import imbalance, plan_placement
from dsv4jax.parallel.placement import Placement

logger = logging.getLogger(__name__)

_TYPICAL_CONTEXT = 8192  # at which draft lengths are costed
_LEAST_CHOICES = 64  # of the average expert, below which counts are mostly noise
_LEAST_GAIN = 1.02  # worth moving experts for


class Engine(EngineCore):
    """Generates with a paged cache, chunked prefill and continuous batching.

    Args:
        model: from `dsv4jax.load`.
        max_batch_size: requests that run at once, rounded up to a multiple of the device count.
        max_context: of one request, prompt and output together.
        chunk_size: most tokens that a device takes in one step.
        cache_tokens: that each device's pages hold. On a GPU the default is what its free memory allows.
        max_queue: requests that may wait; `submit` refuses more.
        step_timeout_s: a step that takes longer fails the engine.
        prefix_cache: reuses the state of prompts seen before.
        record_experts: gives each result its `experts`, for a transfer per step and host memory per cached token.
        draft_tokens: most guesses of the model's drafter that a step checks for one request.
        admission: `routing` lets a request pass a few older ones if that levels the devices' expert loads.
        graph_collectives: captures NCCL's collectives in the CUDA graphs.
    """

    def __init__(
        self,
        model: Model,
        max_batch_size: int | None = None,
        max_context: int | None = None,
        chunk_size: int | None = None,
        *,
        cache_tokens: int | None = None,
        max_queue: int = 4096,
        step_timeout_s: float = 120,
        prefix_cache: bool = True,
        record_experts: bool = False,
        draft_tokens: int = 0,
        admission: Literal["arrival", "routing"] = "arrival",
        graph_collectives: bool = True,
    ):
        if admission not in ("arrival", "routing"):
            raise ValueError(f"admission must be arrival or routing, not {admission!r}")
        if admission == "routing" and not model.config.num_hash_layers:
            raise ValueError("admission by routing needs a model with hash layers")
        if record_experts and draft_tokens:
            raise ValueError("record_experts needs draft_tokens=0")
        limits = plan_limits(model.setup, max_batch_size, max_context, chunk_size, cache_tokens, draft_tokens)
        logger.info(
            "Each device runs %d requests of up to %d tokens, and caches %d tokens",
            limits.slots, limits.max_context, limits.pages * PAGE_TOKENS,
        )  # fmt: skip
        self._config, self._rebalancing = model.config, threading.Lock()
        self._runner = (
            DraftingRunner(model, limits, graph_collectives)
            if draft_tokens
            else DeviceRunner(model, limits, record_experts, graph_collectives)
        )
        self._leveller = RoutingAwareOrder(self._forecast()) if admission == "routing" else None
        self._planned_from = self.expert_counts()
        super().__init__(
            self._runner,
            tokenizer=model.tokenizer,
            eos_token_id=model.config.eos_token_id,
            max_queue=max_queue,
            step_timeout_s=step_timeout_s,
            prefix_cache=prefix_cache,
            draft_length=_draft_length(model, draft_tokens) if draft_tokens else None,
            leveller=self._leveller,
        )

    def update_weights(self, model: Model) -> None:
        """Serves the weights of `model` from now on, with no compilation, and drops the prefix cache.

        It must have the config, dtype, weight formats and adapters of the first model; its mesh may differ. Requests
        that are running go on with the new weights, over the cache rows that the old ones wrote.
        """
        if not isinstance(model, Model):
            raise TypeError(f"update_weights takes a Model, not {type(model).__name__}; nnx.merge makes one of a State")
        # In this order, so that no step on the old weights can fill the prefix cache after the drop.
        self._runner.executor.set_weights(model)
        self.drop_prefix_cache()
        self._refresh_forecast()

    def warm_up(self, progress: bool = False, cache_dir: str | os.PathLike[str] | None = None) -> None:
        """Compiles everything that a request can need. Without it, each program compiles on first use.

        With `cache_dir`, compiled programs are kept there, and a later start with the same settings loads them.
        They are pickles: use a folder that only you can write to.
        """
        self._runner.warm_up(progress, Path(cache_dir) if cache_dir else None)

    def follow(self) -> None:
        """With several hosts, all but host 0 call this. It runs host 0's steps until that engine closes."""
        self._runner.executor.follow()

    def close(self) -> None:
        super().close()
        self._runner.executor.release()

    def expert_counts(self) -> Int64[np.ndarray, "layers experts"]:
        """How often each expert has been chosen."""
        return self._runner.expert_counters.read()[:, : self._config.n_routed_experts]

    def device_loads(self) -> Int64[np.ndarray, "layers devices"]:
        """How many rows each device's experts have computed."""
        return self._runner.expert_counters.read()[:, self._config.n_routed_experts :]

    @property
    def placement(self) -> Placement:
        return self._runner.executor.model.ffn.placement

    def place_experts(self, placement: Placement) -> None:
        """Moves the experts, a layer at a time between steps. Requests go on meanwhile.

        The weights move in place. The engine's model follows, but any other that shared its arrays becomes invalid.
        """
        current = self.placement
        placement.check_fits(self._config.num_hidden_layers, self._config.n_routed_experts, current.experts.shape[1])
        if (needed := placement.experts.shape[2]) > (places := current.experts.shape[2]):
            raise ValueError(f"the placement needs {needed} places a device, and spare_experts leaves only {places}")
        for layer, experts in enumerate(placement.widened(places).experts):
            if not np.array_equal(experts, current.experts[layer]):
                self._runner.executor.place(layer, experts)
        self._refresh_forecast()

    def rebalance(self) -> Placement | None:
        """Plans for the tokens counted since the last plan, and moves the experts if that is predicted to pay.

        Returns the placement then in force, with those counts, or None if they are still too few.
        """
        with self._rebalancing:
            totals, current, k = self.expert_counts(), self.placement, self._config.num_experts_per_tok
            if (counts := totals - self._planned_from).mean() < _LEAST_CHOICES:
                return None
            (_, devices, places), stats = current.experts.shape, self.stats()
            batch = max(round(stats.generated_tokens_total / max(stats.steps_total, 1)), 1)
            planned = plan_placement(counts, devices, places, k, batch)
            before, after = (imbalance(placement, counts, k, batch).mean(0) for placement in (current, planned))
            self._planned_from = totals
            if before.sum() < _LEAST_GAIN * after.sum():
                return Placement(current.experts, counts)
            self.place_experts(planned)
            logger.info(
                "Moved experts: the busiest device's tokens go from %.2fx the mean to %.2fx", before[1], after[1]
            )
            return planned

    def _forecast(self) -> LoadEstimator:
        return hash_forecast(np.asarray(self._runner.executor.model.ffn.tid2eid[...]), self.placement)

    def _refresh_forecast(self) -> None:
        if self._leveller:
            self._leveller.forecast = self._forecast()


def _draft_length(model: Model, most: int) -> DraftLength:
    costs = cost.CostModel.of(model)
    return DraftLength(most, lambda n, drafts: sum(costs.seconds(costs.round(n, _TYPICAL_CONTEXT, drafts)).values()))
