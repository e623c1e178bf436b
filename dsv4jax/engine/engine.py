"""`dsv4jax.Engine`: the scheduler and the devices, joined."""

import logging
import os
from pathlib import Path

from dsv4jax.cache.units import PAGE_TOKENS
from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.runner import DeviceRunner
from dsv4jax.engine.sizing import plan_limits
from dsv4jax.model.model import Model

logger = logging.getLogger(__name__)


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
    ):
        limits = plan_limits(model.setup, max_batch_size, max_context, chunk_size, cache_tokens)
        logger.info(
            "Each device runs %d requests of up to %d tokens, and caches %d tokens",
            limits.slots, limits.max_context, limits.pages * PAGE_TOKENS,
        )  # fmt: skip
        self._device_runner = DeviceRunner(model, limits, record_experts)
        super().__init__(
            self._device_runner,
            tokenizer=model.tokenizer,
            eos_token_id=model.config.eos_token_id,
            max_queue=max_queue,
            step_timeout_s=step_timeout_s,
            prefix_cache=prefix_cache,
        )

    def update_weights(self, model: Model) -> None:
        """Serves the weights of `model` from now on, with no compilation, and drops the prefix cache.

        It must have the config, dtype, weight formats and adapters of the first model; its mesh may differ. Requests
        that are running go on with the new weights, over the cache rows that the old ones wrote.
        """
        if not isinstance(model, Model):
            raise TypeError(f"update_weights takes a Model, not {type(model).__name__}; nnx.merge makes one of a State")
        # In this order, so that no step on the old weights can fill the prefix cache after the drop.
        self._device_runner.run.set_weights(model)
        self.drop_prefix_cache()

    def warm_up(self, progress: bool = False, cache_dir: str | os.PathLike[str] | None = None) -> None:
        """Compiles everything that a request can need. Without it, each program compiles on first use.

        With `cache_dir`, compiled programs are kept there, and a later start with the same settings loads them.
        They are pickles: use a folder that only you can write to.
        """
        self._device_runner.warm_up(progress, Path(cache_dir) if cache_dir else None)
