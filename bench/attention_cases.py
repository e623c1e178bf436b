"""The attention benchmark's inputs, and its rows of `bench/results/kernels.json`."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging

from bench import timing
from pallas_kernels.attention import AttentionConfig, Keys, make_schedule, sparse_attention
from pallas_kernels.attention.planner import Shape
from pallas_kernels.backend import Backend, resolve
from pallas_kernels.pools import LatentPool, RowFormat
from pallas_kernels.tuning import MAX_RELATIVE_ERROR

LAYERS = 4
ROWS = 2**18
WINDOW = 128
WIDTH = 512
# An H100's roofline: its copy bandwidth, and its rate in bf16.
BYTES_PER_SECOND = 3.0e12
FLOPS = 800e12
_ROW_BYTES = {"fp8_bf16": 584, "mxfp8": 528, "nvfp4": 288}  # of a packed key with its scales
_CHECKED_AT_ONCE = 128

type Inputs = tuple[Any, ...]  # q, window, compressed, sinks, rotation


@dataclasses.dataclass(frozen=True)
class Case:
    """One attention call to time.

    In `decode`, each token is a request of its own, with compressed rows all over the pool. In `prefill`, the tokens
    are the last ones of a single request.
    """

    name: str
    tokens: int
    phase: Literal["decode", "prefill"] = "decode"
    compressed: int = 512  # the width of the list
    counts: tuple[int, ...] | None = None  # repeated over the tokens; by default the list is full
    heads: int = 64
    fused: bool = False  # with the query's norm and both rotations, which FlashMLA leaves to its caller
    triton: bool = False
    rows: int = ROWS  # of each pool; `model(tokens)` has only its own, and the engine has those of every request
    v41: bool = False  # with V4.1's rows, and no norm on the query

    @property
    def shape(self) -> Shape:
        return Shape(self.tokens, self.heads, WIDTH, WINDOW, self.compressed)

    def all_counts(self) -> np.ndarray:
        """Returns each token's number of compressed keys."""
        return np.resize(np.array(self.counts or [self.compressed], np.int32), self.tokens)

    def floor_us(self) -> float:
        """Returns the roofline bound. In prefill the keys come from L2, so only queries and results count as bytes."""
        keys = WINDOW * self.tokens + int(self.all_counts().sum())
        window_bytes, entry_bytes = (_ROW_BYTES[format] for format in _formats(self.v41))
        key_bytes = window_bytes * WINDOW * self.tokens + entry_bytes * int(self.all_counts().sum())
        moved = 4 * self.tokens * self.heads * WIDTH + (key_bytes if self.phase == "decode" else 0)
        return 1e6 * max(moved / BYTES_PER_SECOND, 4 * keys * self.heads * WIDTH / FLOPS)


BATCHES = (1, 4, 10, 16, 32, 48, 64, 72, 80, 96, 112, 128, 136, 160, 192, 224, 256)
CASES = (
    *(Case(f"attention/T={tokens}", tokens) for tokens in BATCHES),
    *(Case(f"attention_fused/T={tokens}", tokens, fused=True) for tokens in (10, 128)),
    Case("attention_ratio128_8K/T=32", 32, compressed=8192, counts=(64,)),
    Case("attention_ratio128_1M/T=1", 1, compressed=8192),
    Case("attention_unequal/T=32", 32, compressed=8192, counts=(8192, 0, 64, 256, 16, 1024, 64, 8)),
    Case("attention_pro/T=64", 64, compressed=1024, heads=128),
    Case("attention_prefill/T=4096", 4096, "prefill"),
    Case("attention_prefill_own_rows/T=4096", 4096, "prefill", rows=4096 + WINDOW),
    Case("attention_prefill_fused/T=4096", 4096, "prefill", fused=True),
    *(Case(f"triton/attention/T={tokens}", tokens, triton=True) for tokens in (1, 10, 32, 80, 128)),
    Case("triton/attention_prefill/T=4096", 4096, "prefill", triton=True),
    *(Case(f"v41/attention/T={tokens}", tokens, fused=True, v41=True) for tokens in (1, 10, 32, 128)),
    Case("v41/attention_prefill/T=4096", 4096, "prefill", fused=True, v41=True),
    *(Case(f"v41/triton/attention/T={tokens}", tokens, fused=True, triton=True, v41=True) for tokens in (10, 128)),
)


def _formats(v41: bool) -> tuple[RowFormat, RowFormat]:
    return ("mxfp8", "nvfp4") if v41 else ("fp8_bf16", "fp8_bf16")


@functools.cache
def pools(v41: bool) -> tuple[LatentPool, LatentPool]:
    """Returns the window's pool and the compressed one, filled with random rows."""

    def make(seed: int, format: RowFormat) -> LatentPool:
        rng = np.random.default_rng(seed)
        distinct = 4099  # a prime, so that a wrong stride reads other values
        if v41:
            empty = LatentPool(jnp.zeros(0), quantized=True, format=format)
            data, block_scales = empty.encode(jnp.asarray(rng.standard_normal((distinct, WIDTH), np.float32)))
            return _repeat_rows(dataclasses.replace(empty, data=data, scales=block_scales))
        codes = (rng.standard_normal((distinct, 448), np.float32) * 64).astype(jnp.float8_e4m3fn).view(np.uint8)
        rotary = rng.standard_normal((distinct, 64), np.float32).astype(jnp.bfloat16).view(np.uint8)
        scales = rng.integers(120, 123, (distinct, 8), np.uint8)
        return _repeat_rows(LatentPool(jnp.asarray(np.concatenate([codes, rotary], 1)), jnp.asarray(scales), True))

    window_format, entry_format = _formats(v41)
    return make(0, window_format), make(1, entry_format)


@jax.jit
def _repeat_rows(pool: LatentPool) -> LatentPool:
    return jax.tree.map(lambda x: x[jnp.arange(LAYERS * ROWS).reshape(LAYERS, ROWS) % len(x)], pool)


def _queries(case: Case, rng: np.random.Generator) -> jax.Array:
    some = rng.standard_normal((min(case.tokens, 17), case.heads, WIDTH), np.float32).astype(jnp.bfloat16)
    return jax.device_put(some.view(np.uint16)[np.arange(case.tokens) % len(some)].view(jnp.bfloat16))


def _indices(case: Case, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    if case.phase == "decode":
        starts = rng.permutation(ROWS // WINDOW)[: case.tokens] * WINDOW
        compressed = rng.integers(ROWS, size=(case.tokens, case.compressed))
    else:
        starts = np.arange(case.tokens)
        visible = max(2048, case.compressed)  # the ratio-4 rows of an 8K context
        compressed = rng.random((case.tokens, visible), np.float32).argsort(1)[:, : case.compressed]
    compressed = np.where(np.arange(case.compressed) < case.all_counts()[:, None], compressed, -1)
    return (starts[:, None] + np.arange(WINDOW)).astype(np.int32), compressed.astype(np.int32)


@functools.lru_cache(maxsize=1)
def input_sets(case: Case) -> list[Inputs]:
    """Returns the inputs of enough calls that no row is still in L2 when it is next read, as between two steps."""
    rng = np.random.default_rng(0)
    calls = 2 if case.phase == "prefill" else int(np.clip(50 / case.floor_us(), 8, 128))
    sinks = jax.device_put(rng.standard_normal((LAYERS, case.heads), np.float32))
    angles = rng.uniform(0, 2 * np.pi, (case.tokens, 32)).astype(np.float32)
    rotation = jax.device_put(np.stack([np.cos(angles), np.sin(angles)], 1)) if case.fused else None
    counts = jax.device_put((np.full(case.tokens, WINDOW, np.int32), case.all_counts()))
    queries = [_queries(case, rng) for _ in range(min(calls, LAYERS))]
    case_pools = pools(case.v41) if case.rows == ROWS else jax.tree.map(lambda x: x[:, : case.rows], pools(case.v41))
    sets = []
    for call in range(calls):
        layer = call % LAYERS
        if layer == 0:
            indices = jax.device_put(_indices(case, rng))
        window = Keys(case_pools[0], layer, indices=indices[0], counts=counts[0])
        compressed = Keys(case_pools[1], layer, indices=indices[1], counts=counts[1])
        sets.append((queries[layer], window, compressed if case.compressed else None, sinks, rotation))
    return sets


@functools.partial(jax.jit, static_argnames="v41")
def _exact(
    q: jax.Array, window: Keys, compressed: Keys | None, sinks: jax.Array, rotation: Any, *, v41: bool
) -> jax.Array:
    q = q.astype(jnp.float32)
    return sparse_attention(q, window, compressed, sinks, rotation=rotation, normalize_q=not v41, backend="xla")


@functools.lru_cache(maxsize=1)
def _expected(case: Case) -> np.ndarray:
    """Returns the float32 result for the second input set, in batches of one size so that it compiles once."""
    q, window, compressed, sinks, rotation = input_sets(case)[1]
    results = []
    for start in range(0, case.tokens, _CHECKED_AT_ONCE):

        def batch(x: Any, start: int = start) -> Any:
            return None if x is None else np.asarray(x).take(range(start, start + _CHECKED_AT_ONCE), 0, mode="clip")

        key_sets = [k and Keys(k.pool, k.layer, batch(k.indices), batch(k.counts)) for k in (window, compressed)]
        results.append(_exact(batch(q), *key_sets, sinks, batch(rotation), v41=case.v41))
    return np.concatenate(results)[: case.tokens]


def error(case: Case, got: Any) -> float:
    """Returns the relative error of a result for the second input set."""
    expected = _expected(case)
    return float(
        np.linalg.norm(np.asarray(got, np.float32).reshape(expected.shape) - expected) / np.linalg.norm(expected)
    )


def prepare(case: Case, backend: Backend, config: AttentionConfig | None = None) -> tuple[float, timing.Timer]:
    """Returns the kernel's error and a timer. The schedule is not timed, since a step makes one for all its layers."""
    options: dict[str, Any] = {"backend": backend, "config": config}
    sizes: dict[str, Any] = {"heads": case.heads, "width": WIDTH, "window": WINDOW, "compressed": case.compressed}
    schedule = make_schedule(jnp.asarray(case.all_counts()), **sizes, **options)

    @jax.jit
    def attend(q: jax.Array, window: Keys, compressed: Keys, sinks: jax.Array, rotation: Any, schedule: Any) -> Any:
        return sparse_attention(
            q, window, compressed, sinks, rotation=rotation, normalize_q=not case.v41, schedule=schedule, **options
        )

    sets = [(*inputs, schedule) for inputs in input_sets(case)]
    return error(case, attend(*sets[1])), timing.prepare(attend, sets)


def rows(selected: Callable[[str], Any] = bool) -> list[timing.Row]:
    """Measures the cases whose names are `selected`, beside FlashMLA if it is installed."""
    peer = None
    if importlib.util.find_spec("flash_mla") is None:
        logging.warning("FlashMLA is not installed, so attention has no peer")
    else:
        from bench.flash_mla_peer import FlashMla

        peer = FlashMla(pools(False))
    results = []
    timers = []

    def add(row: timing.Row, prefix: str, error: float, timer: timing.Timer) -> None:
        if not error <= MAX_RELATIVE_ERROR:
            raise ArithmeticError(f"{row['case']} is wrong: its {prefix}error is {error:.2e}")
        row[f"{prefix}error"] = round(error, 6)
        timers.append((row, f"{prefix}us", timer))

    for case in (case for case in CASES if selected(case.name)):
        row: timing.Row = {"case": case.name, "floor_us": round(case.floor_us(), 2)}
        add(row, "", *prepare(case, resolve("triton" if case.triton else "auto")))
        if peer is not None and not case.fused and not case.triton:
            row["peer"] = "FlashMLA"
            prepared = peer.prepare(
                input_sets(case),
                decode=case.phase == "decode",
                pass_counts=bool(case.counts),
                error_of=functools.partial(error, case),
            )
            add(row, "peer_", *prepared)
        results.append(row)
    all_seconds = timing.device_seconds([timer for _, _, timer in timers])
    for (row, column, _), seconds in zip(timers, all_seconds, strict=True):
        row[column] = round(1e6 * seconds, 2)
    return results
