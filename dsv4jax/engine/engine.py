"""Joins the scheduler to the devices. With `chat`, which `dsv4jax.entrypoint` adds, this is `dsv4jax.Engine`."""

import logging
import math
import os
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Int64

from dsv4jax import cost
from dsv4jax.config import encoder_of
from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.frontend.collector import IsOver
from dsv4jax.engine.frontend.intake import Prompt
from dsv4jax.engine.kv_transfer.identity import Identifier
from dsv4jax.engine.request import Result, SamplingParams
from dsv4jax.engine.runner import named_adapters
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.engine.runner.sizing import plan_limits
from dsv4jax.engine.scheduler.draft_length import DraftLength
from dsv4jax.engine.scheduler.routing_order import LoadEstimator, RoutingAwareOrder, hash_load_estimator
from dsv4jax.engine.scheduler.step_size import PrefillDelay
from dsv4jax.model.model import Model
from dsv4jax.model.precision import rounded
from dsv4jax.parallel.balance import imbalance, plan_placement
from dsv4jax.parallel.placement import Placement

logger = logging.getLogger(__name__)

_TYPICAL_CONTEXT = 8192  # the context at which the cost of a draft length is predicted
_MIN_CHOICES_PER_EXPERT = 64  # with fewer on average, the counts are mostly noise
_MIN_GAIN = 1.02  # the least predicted improvement that is worth moving experts for
_SLEEPERS = frozenset({"weights", "kv_cache"})  # vLLM's tags for what sleep frees


class Engine(EngineCore):
    """Generates with a paged KV cache, chunked prefill and continuous batching.

    A DP rank is one device, or one tensor-parallel group if the mesh has a tensor axis.

    Args:
        model: The model to serve, from `dsv4jax.load`.
        max_batch_size: How many requests run at once. It is rounded up to a multiple of the number of DP ranks.
        max_context: The most tokens of one request, prompt and output together.
        chunk_size: The most tokens that a DP rank takes in one step.
        cache_tokens: How many tokens each DP rank's KV cache holds. On a GPU the default fills the free memory.
        max_queue: How many requests may wait. `submit` refuses more.
        step_timeout_s: A step that takes longer fails the engine. Time spent compiling does not count.
        prefix_cache: Whether to reuse the KV cache of prompts that begin alike.
        record_experts: Whether each result has its `experts`. That costs a transfer a step, and host memory for each
            cached token.
        draft_tokens: The most draft tokens that a step verifies for one request. 0 turns speculative decoding off.
        admission: With `routing`, a request may overtake a few older ones if that levels the devices' expert loads.
        graph_collectives: Whether NCCL's collectives are captured in the CUDA graphs. It has no effect on a CPU.
        token_buckets: The sizes that a DP rank's step is padded to, beside `chunk_size`. On a GPU the default is every
            power of two. Fewer sizes compile sooner, and compute more padding.
        context_parallel: Whether a prompt is split over the DP ranks that have room in a step. It is on by default.
        max_prefill_delay_ms: While any request is decoding, steps take only as much prefill as the cost model expects
            to run in this time, but at least 128 tokens a rank. By default they take up to `chunk_size` tokens.
        prefill_skipping: Whether V4.1 runs its upper layers only on the end of a long prompt, which changes no result.
            With `record_experts`, `adapters` or a hook, every token runs every layer.
        host_cache_gb: The GB (10^9 bytes) of host memory that keep what the DP ranks evict from the prefix cache.
        kv_transfer: Whether `submit` takes `prefix` and `export`, which move a prompt's KV cache between engines.
        record_selections: Whether each result has its `selections` as well as its `experts`. They take far more memory.
        adapters: Adapters that requests choose by name. Each is a model from `add_lora` or `load_adapter`.
        max_adapters: How many named adapters there is room for. The default is the number in `adapters`.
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
        token_buckets: Sequence[int] | None = None,
        context_parallel: bool | None = None,
        max_prefill_delay_ms: float | None = None,
        prefill_skipping: bool = True,
        host_cache_gb: float | None = None,
        kv_transfer: bool = False,
        record_selections: bool = False,
        adapters: Mapping[str, Model] | None = None,
        max_adapters: int | None = None,
    ):
        if not isinstance(model, Model):
            raise TypeError(f"Engine takes a Model, not {type(model).__name__}; write Engine(dsv4jax.load(...))")
        model = rounded(model)
        bank = named_adapters.first_bank(model, adapters, max_adapters)
        if admission not in ("arrival", "routing"):
            raise ValueError(f"admission must be arrival or routing, not {admission!r}")
        if admission == "routing" and not model.config.num_hash_layers:
            raise ValueError("admission by routing needs a model with hash layers")
        if record_selections and not any(spec.has_indexer for spec in model.config.layers):
            raise ValueError("record_selections needs a model with an indexer")
        record_experts = record_experts or record_selections
        prefill_delay = None if max_prefill_delay_ms is None else _prefill_delay(model, max_prefill_delay_ms)
        host_cache_bytes = _host_cache_bytes(host_cache_gb)
        moves_cache = kv_transfer or host_cache_bytes is not None
        if moves_cache:
            feature = "kv_transfer" if kv_transfer else "host_cache_gb"
            _check_cache_can_move(feature, model, prefix_cache=prefix_cache, record_experts=record_experts)
        if model.hook is not None:
            if kv_transfer:
                raise ValueError("kv_transfer does not work with a hook, which a peer could not tell from another")
            if context_parallel:
                raise ValueError("context_parallel does not work with a hook, which would see one prompt as several")
            context_parallel = False if context_parallel is None else context_parallel
        limits = plan_limits(
            model.setup,
            max_batch_size=max_batch_size,
            max_context=max_context,
            chunk_size=chunk_size,
            cache_tokens=cache_tokens,
            draft_tokens=draft_tokens,
            token_buckets=token_buckets,
            context_parallel=context_parallel,
            prefill_skipping=prefill_skipping and not record_experts and model.hook is None and bank is None,
            moves_cache=moves_cache,
            record_selections=record_selections,
            adapter_places=bank.places if bank else 0,
        )
        logger.info(
            "Each DP rank runs %d requests of up to %d tokens, and caches %d tokens",
            limits.slots,
            limits.max_context,
            limits.pages * PAGE_TOKENS,
        )
        self._config = model.config
        self._runner = DeviceRunner(
            model, limits, record_experts=record_experts, graph_collectives=graph_collectives, bank=bank
        )
        self._changing_weights = threading.RLock()  # lets one update or move of experts run at a time
        self._asleep: set[str] = set()  # of `_SLEEPERS`
        self._paused_on_waking = False
        self._routing_order = RoutingAwareOrder(self._load_estimator()) if admission == "routing" else None
        self._counts_at_last_plan = self.expert_counts()
        super().__init__(
            self._runner,
            tokenizer=model.tokenizer,
            eos_token_id=model.config.eos_token_id,
            chat_encoder=encoder_of(model.config),
            records_experts=record_experts,
            max_queue=max_queue,
            step_timeout_s=step_timeout_s,
            prefix_cache=prefix_cache,
            draft_length=_draft_length(model, draft_tokens) if draft_tokens else None,
            admission_order=self._routing_order,
            prefill_delay=prefill_delay,
            host_cache_bytes=host_cache_bytes,
            kv_transfer=kv_transfer,
        )
        self._runner.inputs.places = {name: place for place, name in enumerate(adapters or ())}
        self._adapters = tuple(adapters or ())
        self._identifier = Identifier() if kv_transfer else None
        self._identify_model()

    @property
    def model(self) -> Model:
        """A model that shares the weights which are being served."""
        return self._runner.executor.model

    def update_weights(self, model: Model | Callable[[], Model], adapter: str | None = None) -> None:
        """Serves new weights from now on, with no compilation, and drops the prefix cache.

        Running requests go on with the new weights, over the KV cache that the old ones wrote. With several hosts,
        host 0 calls this, and each other host gets its model from the `load_weights` that it gave to `follow`. If the
        update fails on any host, this raises and nothing has changed on any.

        Args:
            model: A model with the config, dtype, weight formats and adapters of the first. Its mesh may differ. It
                may also be a function that returns one, which is called while the other hosts call theirs.
            adapter: If given, only the model's adapters are taken. They are served under this name, which may be new.
        """
        load_weights = model if callable(model) and not isinstance(model, Model) else lambda: model
        with self._changing_weights:
            inputs = self._runner.inputs
            place = None
            if adapter is not None:
                place = named_adapters.place_for(
                    adapter, inputs.places, in_use=self._adapters_in_use(), room=self.limits.adapter_places
                )
            self._runner.transport.update_weights(lambda: rounded(load_weights()), place)
            if adapter is not None and place is not None:
                inputs.places = {name: own for name, own in inputs.places.items() if own != place} | {adapter: place}
            try:
                self._identify_model()
            except Exception:
                # The new weights are in force, so the update has not failed. No peer may take them for the old ones.
                logger.exception("The new weights could not be identified, so KV transfers are refused")
                self.model_identities = {}
            # The drop comes after those, so that nothing of the old weights can enter the prefix cache after it.
            self.drop_prefix_cache()
            self._refresh_load_estimator()
            if adapter is not None:
                self._offer_adapter(adapter)

    @property
    def sleeping(self) -> bool:
        """Whether `wake_up` has yet to take back something that `sleep` has freed."""
        return bool(self._asleep)

    def sleep(self, level: int = 1) -> None:
        """Lets the open requests end, and frees the KV cache and the weights. Submitted requests wait for `wake_up`.

        Weights that the caller's own model shares stay in memory. With several hosts, host 0 calls this.

        Args:
            level: At 1 the weights are kept in host memory. At 2 they are discarded, and `update_weights` must follow.
        """
        if level not in (1, 2):
            raise ValueError(f"level must be 1 or 2, not {level!r}")
        with self._changing_weights:
            if not self.sleeping:
                self._paused_on_waking = self.paused
                super().pause(drain=True)
                super().pause()
                self.drop_prefix_cache()
            self._asleep = set(_SLEEPERS)
            self._runner.transport.sleep(level)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Takes back the memory that `sleep` has freed, and serves again once it has all of it. Nothing is compiled.

        Args:
            tags: Any of "weights" and "kv_cache". The default is both.
        """
        if tags is not None and (isinstance(tags, str) or not _SLEEPERS.issuperset(tags)):
            raise ValueError(f"tags must be a list from kv_cache and weights, not {tags!r}")
        with self._changing_weights:
            waking = self._asleep.intersection(tags or _SLEEPERS)
            if not waking:
                return
            if waking == self._asleep and self._runner.executor.weights.discarded:
                raise ValueError("sleep at level 2 has discarded the weights, so they must be updated first")
            self._runner.transport.wake_up(waking)
            self._asleep -= waking
            if not (self._asleep or self._paused_on_waking):
                super().resume()

    def pause(self, drain: bool = False) -> None:
        """Does what `EngineCore.pause` does. A sleeping engine stays paused when it wakes up."""
        with self._changing_weights:
            self._paused_on_waking = True
            if not self.sleeping:
                super().pause(drain)

    def resume(self) -> None:
        """Ends a pause. A sleeping engine goes on when it wakes up."""
        with self._changing_weights:
            self._paused_on_waking = False
            if not self.sleeping:
                super().resume()

    def complete(
        self, name: str, requests: Sequence[tuple[Prompt, SamplingParams]], is_over: IsOver | None = None
    ) -> list[Result]:
        self._check_awake()  # the call would wait for ever, if its thread is the one that has to wake the engine
        return super().complete(name, requests, is_over)

    def warm_up(self, progress: bool = False, cache_dir: str | os.PathLike[str] | None = None) -> None:
        """Compiles and runs every program that a request can need. Without this, each is compiled on its first use.

        Call it while no request runs. With several hosts, if one calls it then all must.

        Args:
            progress: Whether to show a progress bar.
            cache_dir: A folder for the compiled programs, from which a later start with the same settings loads them.
                They are pickles, so use a folder that only you can write to.
        """
        self._check_awake()
        self._runner.warm_up(progress, Path(cache_dir) if cache_dir else None)

    def follow(self, load_weights: Callable[[], Model] | None = None) -> None:
        """Runs host 0's steps until host 0 calls `close`. With several hosts, all but host 0 call this.

        Args:
            load_weights: Called once for each `update_weights` on host 0, and returns the same model for this host.
                Without it, updates are refused.
        """
        self._runner.transport.follow(None if load_weights is None else lambda: rounded(load_weights()))

    def close(self) -> None:
        """Aborts every open request, stops the engine's thread, and ends the other hosts' `follow`."""
        super().close()
        with self._changing_weights:
            self._runner.transport.release()

    def expert_counts(self) -> Int64[np.ndarray, "layers experts"]:
        """Returns how often each expert has been chosen."""
        return self._runner.expert_counters.read()[:, : self._config.n_routed_experts]

    def device_loads(self) -> Int64[np.ndarray, "layers devices"]:
        """Returns how many rows each device's experts have computed."""
        return self._runner.expert_counters.read()[:, self._config.n_routed_experts :]

    @property
    def placement(self) -> Placement:
        """Which device holds which experts now."""
        return self.model.ffn.placement

    def place_experts(self, placement: Placement) -> None:
        """Moves the experts, a layer at a time between steps. Requests go on meanwhile.

        The weights move in place. The engine's model follows, but any other that shared its arrays becomes invalid.
        With several hosts, host 0 calls this.

        Args:
            placement: Where the experts go. It may use at most as many expert slots as the model was loaded with.
        """
        with self._changing_weights:
            self._check_awake()
            current = self.placement.experts
            _, devices, expert_slots = current.shape
            placement.check_fits(self._config.num_hidden_layers, self._config.n_routed_experts, devices)
            needed = placement.experts.shape[2]
            if needed > expert_slots:
                raise ValueError(
                    f"the placement needs {needed} expert slots a device, and spare_experts leaves only {expert_slots}"
                )
            for layer, experts in enumerate(placement.widened(expert_slots).experts):
                if not np.array_equal(experts, current[layer]):
                    self._runner.transport.move_experts(layer, experts)
            self._refresh_load_estimator()

    def rebalance(self) -> Placement | None:
        """Plans a placement for the tokens counted since the last plan, and moves the experts if that should pay.

        Returns:
            The placement then in force, with those counts. It is None if the counts are still too few, or if `close`
            has sent the other hosts away.
        """
        with self._changing_weights:
            totals = self.expert_counts()
            counts = totals - self._counts_at_last_plan
            if counts.mean() < _MIN_CHOICES_PER_EXPERT or self._runner.transport.released or self.sleeping:
                return None
            self._counts_at_last_plan = totals

            current = self.placement
            _, devices, expert_slots = current.experts.shape
            top_k = self._config.num_experts_per_tok
            stats = self.stats()
            batch = max(round(stats.generated_tokens_total / max(stats.steps_total, 1)), 1)
            planned = plan_placement(counts, devices, expert_slots, k=top_k, batch=batch)
            cost_before, tokens_before = imbalance(current, counts, k=top_k, batch=batch).mean(0)
            cost_after, tokens_after = imbalance(planned, counts, k=top_k, batch=batch).mean(0)
            if cost_before + tokens_before < _MIN_GAIN * (cost_after + tokens_after):
                return Placement(current.experts, counts)
            self.place_experts(planned)
            logger.info(
                "Moved experts: the busiest device's tokens go from %.2fx the mean to %.2fx",
                tokens_before,
                tokens_after,
            )
            return planned

    def _check_awake(self) -> None:
        if self.sleeping:
            raise RuntimeError("the engine is asleep; call wake_up first")

    def _identify_model(self) -> None:
        if self._identifier is not None:
            self.model_identities = self._identifier.identify(self.model, self._runner.inputs.places)

    def _load_estimator(self) -> LoadEstimator:
        return hash_load_estimator(np.asarray(self.model.ffn.tid2eid[...]), self.placement)

    def _refresh_load_estimator(self) -> None:
        if self._routing_order is not None:
            self._routing_order.estimate_load = self._load_estimator()


def _host_cache_bytes(gb: float | None) -> int | None:
    if gb is not None and (isinstance(gb, bool) or not isinstance(gb, int | float) or not 0 <= gb < math.inf):
        raise ValueError(f"host_cache_gb must be a number from 0, not {gb!r}")
    memory_gb = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    if gb and gb > memory_gb:  # It takes memory only as it fills, so a short run may be fine.
        logger.warning("host_cache_gb is %g, and this host has only %.0f GB of memory", gb, memory_gb)
    return round(gb * 1e9) if gb else None


def _check_cache_can_move(feature: str, model: Model, *, prefix_cache: bool, record_experts: bool) -> None:
    if not prefix_cache:
        raise ValueError(f"{feature} needs prefix_cache, whose pages it moves")
    if not model.config.cache_groups:
        raise ValueError(f"{feature} needs a layer with a compress ratio above 0, since only those have pages")
    if record_experts:
        raise ValueError(f"{feature} does not work with record_experts, since the record stays with a rank's pages")
    if model.setup.mesh.is_multi_process:
        raise ValueError(f"{feature} does not work with a mesh of several hosts")


def _prefill_delay(model: Model, max_ms: float) -> PrefillDelay:
    if isinstance(max_ms, bool) or not isinstance(max_ms, int | float) or not max_ms > 0:
        raise ValueError(f"max_prefill_delay_ms must be a number above 0, not {max_ms!r}")
    return PrefillDelay(max_ms / 1000, cost.CostModel.of(model).prefill_seconds)


def _draft_length(model: Model, max_draft_tokens: int) -> DraftLength:
    costs = cost.CostModel.of(model)

    def predicted_seconds(requests: int, draft_tokens: int) -> float:
        return sum(costs.seconds(costs.round(requests, _TYPICAL_CONTEXT, draft_tokens)).values())

    return DraftLength(max_draft_tokens, predicted_seconds)
