"""Times a gradient against the forward pass, on one rank of eight: `python -m bench.train`.

The loss is the mean logprob of one sequence, and the gradient is that of LoRA adapters on attention and on all experts.
"""

import functools
import json
import logging
import operator
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from flax import nnx

from bench.gradient_options import GRADIENT_OPTIONS
from bench.step_cases import RANKS
from bench.timing import RESULTS, Row, write_results
from dsv4jax.config import FLASH
from dsv4jax.diagnose import trace
from dsv4jax.diagnose.one_rank import one_rank
from dsv4jax.engine.runner.compile_cache import CompileCache, without_jax_cache
from dsv4jax.model.lora import Adapter, with_adapters
from dsv4jax.model.model import Model

CASES = flags.DEFINE_list("cases", "lora/T=4096,lora/T=16384", "T is the length of the rank's one sequence.")
RANK = flags.DEFINE_integer("rank", 16, "The rank of the adapters.", lower_bound=1)
PASSES = flags.DEFINE_list("passes", "gradient,forward", "Without `forward`, a case has no peer.")
OVERRIDES = flags.DEFINE_string("config_overrides", "{}", "JSON: fields of Flash's config to replace.")
FOLDER = flags.DEFINE_string("results", str(RESULTS), "The folder for the results.")
CACHE = flags.DEFINE_string("compilation_cache_dir", None, "Keeps the programs, for a later run of the same cases.")
COMPILE_ONLY = flags.DEFINE_bool("compile_only", False, "Only prints each program's memory, and makes no weights.")

TARGETS = (
    *("attn.wq_a_wkv", "attn.wq_b", "attn.wo_a", "attn.wo_b"),
    *("ffn.w13", "ffn.w2", "ffn.shared_w13", "ffn.shared_w2"),
)
_RUNS = 3
_LONG_US = 3e6  # a pass that takes longer is timed only once, and is not profiled
_SCOPES = "mhc|qkv|compressor|indexer|attention_output|attention|router|routed_experts|shared_expert|head"


def adapted(model: Model, rank: int) -> Model:
    """Gives the model adapters that are random in both factors, since zeros would flatter the tensor cores."""

    @jax.jit
    def factors() -> dict[str, Adapter]:
        adapters = {}
        for number, target in enumerate(TARGETS):
            *leading, outputs, inputs = operator.attrgetter(target)(model).stack.shape
            noise = functools.partial(jax.random.uniform, jax.random.key(number), minval=-0.02, maxval=0.02)
            adapters[target] = Adapter(noise((*leading, rank, inputs)), noise((*leading, outputs, rank)), float(rank))
        return adapters

    if not isinstance(model.embed.get_value(), jax.ShapeDtypeStruct):
        return with_adapters(model, factors())
    graph, placement, shapes = nnx.split(model, nnx.PathContains("logical_to_physical"), ...)  # type: ignore[misc]
    return jax.eval_shape(lambda shapes: with_adapters(nnx.merge(graph, placement, shapes), factors()), shapes)


def compile_pass(model: Model, name: str, length: int) -> jax.stages.Compiled:
    """Returns a program of the model's leaves and the tokens. The leaves may be shapes."""
    structure = jax.tree.structure(model)

    def program(leaves: list[jax.Array], tokens: jax.Array) -> list[jax.Array]:
        graph, adapters, frozen = nnx.split(jax.tree.unflatten(structure, leaves), nnx.LoRAParam, ...)  # type: ignore[misc]

        def loss(adapters: nnx.State) -> jax.Array:
            tuned = nnx.merge(graph, adapters, frozen)
            return -tuned(tokens, return_logprobs=True, kernel_gradients=True).logprobs.mean()

        return jax.tree.leaves((jax.value_and_grad(loss) if name == "gradient" else loss)(adapters))

    cache = CompileCache(Path(CACHE.value), model.setup.mesh, f"{model.config} {RANK.value}") if CACHE.value else None
    compiled = cache.load(f"{name}-{length}") if cache else None
    if compiled is None:
        start = time.perf_counter()
        like = functools.partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(model.setup.mesh, jax.P()))
        leaves = [like(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(model)]
        lowered = jax.jit(program).lower(leaves, like((1, length), np.int32))
        lowering_seconds = time.perf_counter() - start
        with without_jax_cache():
            compiled = lowered.compile(GRADIENT_OPTIONS if model.setup.on_gpu else None)
        print(f"{name}, T={length}: lowered in {lowering_seconds:.0f} s, compiled by {time.perf_counter() - start:.0f}")
        if cache:
            cache.save(f"{name}-{length}", compiled)
    return compiled


def peak_gb(compiled: jax.stages.Compiled) -> float:
    """Returns all that XLA allocates to run a program: its arguments, its results and its temporaries."""
    memory: Any = compiled.memory_analysis()
    return round((memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes) / 1e9, 1)


def median_us(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < _RUNS and max(times, default=0) < _LONG_US:
        start = time.perf_counter()
        run()
        times.append((time.perf_counter() - start) * 1e6)
    return round(statistics.median(times), 1)


def profile(compiled: jax.stages.Compiled, run: Callable[[], object]) -> dict[str, list[float]]:
    """Returns the launches and microseconds of each kernel. XLA's own are grouped by the part of the model."""
    scopes = trace.scopes_of(compiled.as_text() or "")
    launches: Counter[str] = Counter()
    us: Counter[str] = Counter()
    for kernel in trace.trace(run):
        name = kernel.name.removesuffix("_mosaic_gpu_kernel")
        if name in scopes or "fusion" in name:
            parts = re.findall(rf"\b({_SCOPES})\b", scopes.get(name, ""))
            name = f"XLA: {parts[-1] if parts else 'rest'}"
        launches[name] += 1
        us[name] += round(kernel.us)
    return {name: [launches[name], total] for name, total in us.most_common(40)}


def measure(model: Model, length: int) -> Row:
    """Times one case, prints it, and returns its row of the results."""
    leaves = jax.tree.leaves(model)
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(1, length), dtype=np.int32)
    layers = model.config.num_hidden_layers
    suffix = "" if layers == FLASH.num_hidden_layers else f"/layers={layers}"
    row: Row = {"case": f"lora/T={length}{suffix}", "layers": layers, "rank": RANK.value}
    for name in PASSES.value:
        compiled = compile_pass(model, name, length)

        def run(compiled: jax.stages.Compiled = compiled) -> list[jax.Array]:
            return jax.block_until_ready(compiled(leaves, tokens))

        is_finite = all_finite(run())
        us = median_us(run)
        print(f"{row['case']:14} {name:8} {us / 1e3:9.1f} ms, {peak_gb(compiled)} GB", flush=True)
        if not is_finite:
            raise RuntimeError(f"the {name} pass of {row['case']} has a result that is not finite")
        if name == "gradient":
            row |= {
                "us": us,
                "peak_gb": peak_gb(compiled),
                "profile": profile(compiled, run) if us < _LONG_US else None,
            }
        else:
            row |= {"peer": "forward", "peer_us": us}
    return row


@jax.jit
def all_finite(arrays: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.isfinite(array).all() for array in arrays]).all()


def main(_: list[str]) -> None:
    logging.getLogger("jax").setLevel(logging.WARNING)
    matches = [re.fullmatch(r"lora/T=([1-9]\d*)", case) for case in CASES.value]
    if not all(matches):
        raise app.UsageError(f"cases look like lora/T=4096, not {','.join(CASES.value)}")
    if not set(PASSES.value) <= {"gradient", "forward"} or not ("gradient" in PASSES.value or COMPILE_ONLY.value):
        raise app.UsageError("--passes must be gradient, or gradient,forward")
    print("One rank of eight, with random weights. The exchange between GPUs is left out.")
    model = one_rank(FLASH.override(json.loads(OVERRIDES.value)), RANKS, abstract=COMPILE_ONLY.value)
    model = adapted(model, RANK.value)
    for length in (int(match[1]) for match in matches if match):
        if COMPILE_ONLY.value:
            for name in PASSES.value:
                print(f"{name}, T={length}: {peak_gb(compile_pass(model, name, length))} GB", flush=True)
        else:
            write_results("train", [measure(model, length)], folder=Path(FOLDER.value), merge=True)


if __name__ == "__main__":
    app.run(main)
