"""Times dsv4jax on the shared workload, through its public API: `python -m bench.engines.time_dsv4jax`."""

import argparse
import contextlib
import functools
import gc
import queue
import threading
import time

import jax
import numpy as np

import dsv4jax
from bench.engines import workload
from bench.timing import versions
from dsv4jax.config.units import PAGE_TOKENS

_PATIENCE_S = 600


class Decoding:
    """Requests that decode until they are cancelled. Request 0 is in every step, so its tokens mark the steps."""

    def __init__(self, engine: dsv4jax.Engine, count: int, prompt_tokens: int):
        self._engine = engine
        self._counting = False
        self._steps: queue.SimpleQueue[tuple[float, np.ndarray | None]] = queue.SimpleQueue()
        self._started = [threading.Event() for _ in range(count)]
        params = dsv4jax.SamplingParams(max_tokens=workload.OUTPUT_TOKENS, ignore_eos=True)
        self._handles = [
            engine.submit(workload.prompt(index, prompt_tokens), params, functools.partial(self._on_result, index))
            for index in range(count)
        ]
        if not all(event.wait(_PATIENCE_S) for event in self._started):
            raise TimeoutError("the prompts were not prefilled")

    def keep(self, count: int) -> None:
        """Cancels all but the first `count` requests."""
        while len(self._handles) > count:
            self._handles.pop().cancel()

    def stamps(self, steps: int) -> list[float]:
        """Returns the clock before and after each of the next steps."""
        return [stamp for stamp, _ in self._next(steps + 1)]

    def expert_rows(self, steps: int) -> np.ndarray:
        """Returns each expert's rows in each of the next steps."""
        self._counting = True
        totals = [counts for _, counts in self._next(steps + 1) if counts is not None]
        self._counting = False
        return np.diff(totals, axis=0)

    def _next(self, count: int) -> list[tuple[float, np.ndarray | None]]:
        while not self._steps.empty():
            self._steps.get()
        return [self._steps.get(timeout=_PATIENCE_S) for _ in range(count)]

    def _on_result(self, index: int, _: dsv4jax.Result) -> None:
        if not self._started[index].is_set():
            self._started[index].set()
        if index == 0:
            self._steps.put((time.perf_counter(), self._engine.expert_counts() if self._counting else None))


def make_engine(args: argparse.Namespace, model: dsv4jax.Model) -> dsv4jax.Engine:
    context = args.prompt_tokens + workload.OUTPUT_TOKENS
    engine = dsv4jax.Engine(
        model,
        max_batch_size=args.batches[0],
        max_context=context,
        chunk_size=args.chunk_size,
        cache_tokens=args.batches[0] * (context + PAGE_TOKENS),
        prefix_cache=False,
        token_buckets=args.batches,  # vLLM's driver also captures graphs for these sizes alone
    )
    engine.warm_up(progress=True, cache_dir=args.compilation_cache_dir)
    gc.collect()
    gc.freeze()  # as the server does, and vLLM too
    return engine


def measure(args: argparse.Namespace, engine: dsv4jax.Engine, k: int) -> None:
    report = workload.Report(args, "dsv4jax", jax.devices()[0].device_kind, versions())
    seconds = []
    for index in range(workload.PREFILL_RUNS):
        tokens = workload.prompt(1000 + index, args.prompt_tokens)
        start = time.perf_counter()
        engine.generate([tokens], dsv4jax.SamplingParams(max_tokens=1))
        seconds.append(time.perf_counter() - start)
    report.prefill(seconds)

    decoding = Decoding(engine, args.batches[0], args.prompt_tokens)
    for batch in args.batches:
        decoding.keep(batch)
        decoding.stamps(workload.SETTLE_STEPS)
        report.decode(batch, decoding.stamps(args.steps), decoding.expert_rows(workload.ROUTING_STEPS), k=k)
        stats = engine.stats()
        if stats.running != batch or stats.preemptions_total:
            raise RuntimeError(f"{batch} requests should have run without preemption, but the engine has {stats}")
    decoding.keep(0)

    params = dsv4jax.SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0)
    (result,) = engine.generate([workload.prompt(2000, args.prompt_tokens)], params)
    assert result.logprobs is not None
    report.finish(sum(result.logprobs))


def main() -> None:
    parser = workload.argument_parser(__doc__, chunk_size=4096)
    parser.add_argument("--compilation_cache_dir", help="Where compiled steps are kept.")
    parser.add_argument("--compile_only", action="store_true", help="Fills that folder, and times nothing.")
    parser.add_argument("--activations", default="fp8", choices=["bf16", "fp8"], help="As the server's flag.")
    args = parser.parse_args()
    overrides = {"n_routed_experts": args.experts, "num_hidden_layers": args.layers}
    model = dsv4jax.load(
        "flash", random_weights=True, config_overrides=overrides, drafter=False, activations=args.activations
    )
    with contextlib.closing(make_engine(args, model)) as engine:
        engine.start()
        if not args.compile_only:
            measure(args, engine, model.config.num_experts_per_tok)


if __name__ == "__main__":
    main()
