"""Synthetic requests that drive the engine's own step, with no scheduler."""

import dataclasses
import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np

from dsv4jax.cache.cache import Cache
from dsv4jax.config import Config
from dsv4jax.config.units import PAGE_TOKENS, WINDOW_BLOCK_TOKENS
from dsv4jax.engine.contract import Admission, Span, pages_for
from dsv4jax.engine.request import SamplingParams
from dsv4jax.engine.runner.runner import DeviceRunner
from pallas_kernels.pools import Pool

HEADROOM = 2 * WINDOW_BLOCK_TOKENS + 32  # positions that a workload uses past its context and its first step
_DISTINCT_ROWS = 2**18


def fill_cache(runner: DeviceRunner) -> None:
    """Random rows stand in for a prefill, which would take minutes for the larger cases."""
    setup, state = runner.executor.model.setup, runner.executor.state
    fill = jax.shard_map(
        functools.partial(_filled, setup.config),
        mesh=setup.mesh,
        in_specs=(state.cache.specs(),),
        out_specs=state.cache.specs(),
        check_vma=False,
    )
    runner.executor.state = state._replace(cache=jax.jit(fill, donate_argnums=0, keep_unused=True)(state.cache))


def _filled(config: Config, cache: Cache) -> Cache:
    def fill[P: Pool](pool: P, width: int) -> P:
        layers, rows, _ = pool.data.shape
        distinct = jax.random.normal(jax.random.key(0), (min(rows, _DISTINCT_ROWS), width), jnp.bfloat16)
        data, scales = jax.tree.map(
            lambda x, old: jnp.tile(x[jnp.arange(rows) % len(x)], (layers, 1, 1)).astype(old.dtype),
            pool.encode(distinct) if pool.packed else (distinct, None),
            (pool.data, pool.scales),
        )
        return dataclasses.replace(pool, data=data, scales=scales)

    compressed = {
        ratio: dataclasses.replace(
            kind,
            entries=fill(kind.entries, config.head_dim),
            index_keys=kind.index_keys and fill(kind.index_keys, config.index_head_dim),
        )
        for ratio, kind in cache.compressed.items()
    }
    return dataclasses.replace(cache, window=fill(cache.window, config.head_dim), compressed=compressed)


class Workload:
    """Each device has `requests` requests at about `context`. In a step each takes `tokens` tokens and checks `drafts`.

    Requests share pages if the cache is too small for them all.
    """

    def __init__(self, runner: DeviceRunner, requests: int, context: int, tokens: int = 1, drafts: int = 0):
        self._runner, self._tokens, self._drafts = runner, tokens, drafts
        limits, self._rng, self._steps = runner.limits, np.random.default_rng(0), itertools.count()
        length = min(context + tokens + HEADROOM, limits.max_context)
        pages, blocks = pages_for(length), limits.window_blocks // requests
        params = SamplingParams(temperature=0 if drafts else 1)  # shared noise would make random guesses come true
        self._admissions = [
            Admission(
                device, slot, params, device * requests + slot, [], [],
                [(slot * pages + i) % limits.pages for i in range(pages)],
                [slot * blocks + i % blocks for i in range(-(-length // WINDOW_BLOCK_TOKENS))],
            )
            for device in range(limits.dp_size)
            for slot in range(requests)
        ]  # fmt: skip
        # Requests differ in where they stand within a group, as they would in a server.
        self._starts = [context + slot * 37 % (PAGE_TOKENS // 2) for slot in range(requests)]
        runner.launch(self._admissions, self._spans()).wait()

    def _spans(self) -> list[Span]:
        advance, spans = next(self._steps) % WINDOW_BLOCK_TOKENS if self._tokens == 1 else 0, []
        for request in self._admissions:
            start, tables = self._starts[request.slot] + advance, (request.pages, request.window_blocks)
            if advance:
                spans += [
                    Span(request.dp_rank, request.slot, start + i, (), *tables, True, draft_depth=i)
                    for i in range(1 + self._drafts)
                ]
            else:
                ids = self._rng.integers(self._runner.limits.vocab_size, size=self._tokens).tolist()
                spans.append(Span(request.dp_rank, request.slot, start, ids, *tables, True))
        return spans

    def run(self, steps: int) -> float:
        """Seconds per step. As in the engine, a step is launched before the previous one's tokens are read."""
        start, pending = time.perf_counter(), self._runner.launch([], self._spans())
        for _ in range(steps - 1):
            previous, pending = pending, self._runner.launch([], self._spans())
            previous.wait()
        if not np.isfinite(pending.wait().sampled.logprobs).all():
            raise ArithmeticError("the step's logits are not finite")
        return (time.perf_counter() - start) / steps

    def seconds(self) -> float:
        """The median of three runs of about 0.3 s."""
        steps = max(2, round(0.3 / self.run(2)))
        return sorted(self.run(steps) for _ in range(3))[1]

    def experts_touched(self, steps: int = 4) -> float:
        """A device's experts with at least one row, per layer and step."""
        setup, counts = self._runner.executor.model.setup, [self._runner.expert_counters.read()]
        for _ in range(steps):
            self.run(1)
            counts.append(self._runner.expert_counters.read())
        rows = np.diff(counts, axis=0)[..., : setup.config.n_routed_experts]
        rows = rows.reshape(*rows.shape[:2], setup.topology.devices, -1)
        if setup.topology.devices > setup.mesh.size:  # a rank that runs alone computes its peers' parcels
            rows = rows[:, :, :: setup.topology.tp_size].sum(2, keepdims=True)
        return float((rows > 0).sum(3).mean())
