"""Timing of device code, and the results files that the performance pages are made from."""

import importlib.metadata
import json
import shlex
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

RESULTS = Path(__file__).parent / "results"
MAX_RELATIVE_ERROR = 6.7e-3

type Row = dict[str, Any]


def prepare(fn: Callable[..., Any], input_sets: Sequence[Sequence[Any]]) -> Callable[[], float]:
    """Compiles one program that calls `fn` on every input set, and returns a function that times it.

    An array that several sets share is passed once, since each argument costs a microsecond of host time. Other leaves
    become constants. Sets must differ, or XLA merges their calls; together they should exceed the L2 cache.
    """
    fn = jax.jit(fn)  # lowered once, not once per set
    leaves, structure = jax.tree.flatten(input_sets)
    arrays = {id(leaf): leaf for leaf in leaves if isinstance(leaf, jax.Array)}
    arguments = list(arrays.values())

    def calls(values: list[jax.Array], _: Any = None) -> list[Any]:
        traced = dict(zip(arrays, values, strict=True))
        return [fn(*inputs) for inputs in structure.unflatten([traced.get(id(leaf), leaf) for leaf in leaves])]

    shapes = jax.eval_shape(calls, arguments)
    # Donating the last outputs keeps every address fixed, so XLA replays its CUDA graph unchanged.
    program = jax.jit(calls, donate_argnums=1, keep_unused=True).lower(arguments, shapes).compile()

    def seconds() -> float:
        out = jax.tree.map(lambda s: jax.device_put(np.zeros(s.shape, s.dtype)), shapes)

        def burst(repeats: int) -> float:
            nonlocal out
            start = time.perf_counter()
            for _ in range(repeats):
                out = program(arguments, out)
            jax.block_until_ready(out)
            return (time.perf_counter() - start) / repeats

        burst(3)
        repeats = max(2, round(0.02 / burst(3)))  # long enough to drown the first launch and the last wait
        return statistics.median(burst(repeats) for _ in range(5)) / len(input_sets)

    return seconds


def seconds_per_call(fn: Callable[..., Any], input_sets: Sequence[Sequence[Any]]) -> float:
    """Median wall time of `fn` over the input sets inside one CUDA graph, gaps between launches included."""
    return prepare(fn, input_sets)()


@jax.jit
def _relative_error(got: jax.Array, expected: jax.Array) -> jax.Array:
    got, expected = got.astype(jnp.float32), expected.astype(jnp.float32)
    return jnp.sqrt(jnp.square(got - expected).sum() / jnp.square(expected).sum())


def relative_error(got: jax.Array, expected: jax.Array) -> float:
    return float(_relative_error(got, expected))


def versions() -> dict[str, str]:
    installed = {}
    for name in ("jax", "jaxlib", "triton", "jax-triton"):
        try:
            installed[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return installed


def write_results(script: str, rows: Iterable[Row], *, folder: Path = RESULTS, merge: bool = False) -> Path:
    """Writes `<folder>/<script>.json`. With `merge`, other cases measured on the same kind of device are kept."""
    path, device = folder / f"{script}.json", jax.devices()[0].device_kind
    cases = {}
    if merge and path.exists() and (earlier := json.loads(path.read_text()))["device"] == device:
        cases = {row["case"]: row for row in earlier["rows"]}
    cases |= {row["case"]: {"floor_us": None, "peer": None, "peer_us": None} | row for row in rows}
    command = shlex.join(["python", "-m", f"bench.{script}", *sys.argv[1:]])
    ordered = [{"case": case, "us": row["us"]} | row for case, row in cases.items()]
    folder.mkdir(parents=True, exist_ok=True)
    results = {"device": device, "versions": versions(), "command": command, "rows": ordered}
    path.write_text(json.dumps(results, indent=1) + "\n")
    return path
