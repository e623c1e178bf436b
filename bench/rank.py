"""One rank of eight: Flash with an eighth of its experts, on one GPU, through the engine's own step."""

import dataclasses
import itertools
import time
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from dsv4jax.cache.cache import Cache
from dsv4jax.checkpoint.assemble import assemble
from dsv4jax.checkpoint.layout import stacks
from dsv4jax.checkpoint.load import make_setup
from dsv4jax.checkpoint.seeded import SeededWeights
from dsv4jax.config import SPARSE_RATIO, Config
from dsv4jax.engine.plan import LAST_SAMPLED, Admission, Span
from dsv4jax.engine.request import SamplingParams
from dsv4jax.engine.runner import DeviceRunner
from dsv4jax.model.model import Model
from dsv4jax.parallel.exchange import Exchange
from pallas_kernels.pools import Pool

RANKS = 8
BYTES_PER_SECOND, FLOPS = 3.0e12, 800e12  # an H100's measured ceilings: a copy, and a bf16 matrix product


class NoNetwork(Exchange):
    """Keeps the parcel meant for each peer, as if that peer had sent it: the local experts get as many rows as they
    would on a full node, spread in the same way, and nothing is transferred."""

    def swap(self, parcels: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier(parcels)


def make_model(config: Config, backend: str) -> Model:
    held = config.n_routed_experts // RANKS
    setup = dataclasses.replace(make_setup(config, 1, "bfloat16", True, backend), exchange=NoNetwork(RANKS, held))
    local = [dataclasses.replace(stack, experts=held) if stack.experts else stack for stack in stacks(config)]
    return Model(setup, assemble(local, SeededWeights(config.n_routed_experts, setup.dtype), setup.mesh, setup.dtype))


def fill_cache(runner: DeviceRunner, config: Config) -> None:
    """Random rows stand in for a prefill, which would take minutes for the larger cases."""

    def fill[P: Pool](pool: P, width: int) -> P:
        layers, rows, _ = pool.data.shape
        distinct = jax.random.normal(jax.random.key(0), (min(rows, 2**18), width), jnp.bfloat16)
        data, scales = (x[jnp.arange(rows) % len(x)] for x in pool.encode(distinct))
        return dataclasses.replace(pool, data=jnp.tile(data, (layers, 1, 1)), scales=jnp.tile(scales, (layers, 1, 1)))

    def filled(cache: Cache) -> Cache:
        compressed = {
            ratio: dataclasses.replace(
                kind,
                entries=fill(kind.entries, config.head_dim),
                index_keys=kind.index_keys and fill(kind.index_keys, config.index_head_dim),
            )
            for ratio, kind in cache.compressed.items()
        }
        return dataclasses.replace(cache, window=fill(cache.window, config.head_dim), compressed=compressed)

    state = runner.run.state
    shardings = jax.tree.map(lambda x: x.sharding, state.cache)
    fill_all = jax.jit(filled, donate_argnums=0, keep_unused=True, out_shardings=shardings)
    runner.run.state = state._replace(cache=fill_all(state.cache))


class Workload:
    """Steps of `tokens` tokens for each of `requests` requests, that start from about `context`."""

    def __init__(self, runner: DeviceRunner, config: Config, requests: int, context: int, tokens: int = 1):
        self.runner, self.config, self.context, self.tokens = runner, config, context, tokens
        limits, self._rng = runner.limits, np.random.default_rng(0)
        pages, blocks = -(-(context + tokens + 256) // 256), limits.window_blocks // requests
        self._tables = [
            ([slot * pages + i for i in range(pages)], [slot * blocks + i % blocks for i in range(2 * pages)])
            for slot in range(requests)
        ]
        # Requests differ in where they stand within a group, as they would in a server.
        self._starts = [context + slot * 37 % 128 for slot in range(requests)]
        self._steps = itertools.count()
        admissions = [
            Admission(
                0,
                slot,
                SamplingParams(),
                slot,
                [],
                [],
                *(t[: limits.max_context // n] for t, n in zip(tables, (256, 128), strict=True)),
            )
            for slot, tables in enumerate(self._tables)
        ]
        runner.launch(admissions, self._spans(fresh=True)).wait()

    def _spans(self, fresh: bool = False) -> list[Span]:
        advance = next(self._steps) % 128 if self.tokens == 1 else 0

        def ids() -> Sequence[int]:
            sampled = self.tokens == 1 and not fresh
            return [LAST_SAMPLED] if sampled else self._rng.integers(self.config.vocab_size, size=self.tokens).tolist()

        return [
            Span(0, slot, start + advance, ids(), *tables, sample=True)
            for slot, (start, tables) in enumerate(zip(self._starts, self._tables, strict=True))
        ]

    def run(self, steps: int) -> float:
        """Seconds per step. As in the engine, a step is launched before the previous one's tokens are read."""
        start, pending = time.perf_counter(), self.runner.launch([], self._spans())
        for _ in range(steps - 1):
            previous, pending = pending, self.runner.launch([], self._spans())
            previous.wait()
        if not np.isfinite(pending.wait().sampled.logprobs).all():
            raise ArithmeticError("the step's logits are not finite")
        return (time.perf_counter() - start) / steps

    def experts_touched(self, steps: int) -> float:
        """Local experts with at least one row, per layer and step."""
        loads = [np.asarray(self.runner.run.state.expert_load).copy()]
        for _ in range(steps):
            self.run(1)
            loads.append(np.asarray(self.runner.run.state.expert_load).copy())
        rows = np.diff(loads, axis=0).reshape(steps, self.config.num_hidden_layers, RANKS, -1).sum(2)
        return float((rows > 0).sum(2).mean())

    def floor(self, model: Model, touched: float) -> float:
        """Seconds to read each needed byte once, or to do the products, whichever is longer."""
        c, requests = self.config, len(self._starts)
        tokens, context = requests * self.tokens, self.context + self.tokens // 2

        def size(tree: object) -> int:
            return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))

        experts, held = size((model.ffn.w13, model.ffn.w2)), c.n_routed_experts // RANKS
        weights = size(model) - size((model.embed, model.ffn.tid2eid)) - experts * (1 - touched / held)
        entries = [context // r if r else 0 for r in c.ratios]
        indexed = sum(n for n, r in zip(entries, c.ratios, strict=True) if r == SPARSE_RATIO)
        keys = sum(
            c.sliding_window + (min(n, c.index_topk) if r == SPARSE_RATIO else n)
            for n, r in zip(entries, c.ratios, strict=True)
        )
        cache = requests * (keys * 584 + indexed * 68)
        products = tokens * (
            2 * keys * c.num_attention_heads * c.head_dim + indexed * c.index_n_heads * c.index_head_dim
        )
        for stack in stacks(c):
            if stack.kind == "matrix":
                uses = requests if stack.path == "head" else tokens * (c.num_experts_per_tok if stack.experts else 1)
                products += uses * len(stack.layers) * int(np.prod(stack.layer_shape))
        return max((weights + cache) / BYTES_PER_SECOND, 2 * products / FLOPS)
