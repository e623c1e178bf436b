"""The GEMM benchmark's inputs, and its rows of `bench/results/kernels.json`."""

import dataclasses
import functools
import importlib.util
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from jax import lax

from bench import timing
from pallas_kernels import gemm
from pallas_kernels.backend import Backend, resolve
from pallas_kernels.experts import routed_experts
from pallas_kernels.gemm import fp8
from pallas_kernels.gemm.problem import Problem
from pallas_kernels.tuning import MAX_RELATIVE_ERROR

# An H100's roofline: its copy bandwidth, and its rate in bf16, which doubles in FP8.
BYTES_PER_SECOND = 3.0e12
FLOPS = 800e12
BITS = {"dense": 16, "fp8": 8, "fp8_32": 8, "mxfp4": 4.25, "nvfp4": 4.5}

# Flash's MoE layer, on one rank of eight.
RANKS = 8
LOCAL_EXPERTS = 32
CHOICES = 6
HIDDEN = 4096
INNER = 2048
LIMIT = 10.0
_V41_EXPERTS = (48, 5120, 2304)  # V4.1's local experts, hidden size and inner size

type Prepared = tuple[float, timing.Timer]  # a kernel's error, and its timer


@dataclasses.dataclass(frozen=True)
class Case:
    """GEMMs that run one after another. Grouped ones take the rows that `requests` tokens send to one rank of eight."""

    name: str
    problems: tuple[Problem, ...]
    requests: int = 0  # with none, the groups of a grouped GEMM are equal
    routed: bool = False  # with dispatch and combine
    triton: bool = False
    fp8: bool = False  # one GEMM, of activations that are quantised already

    def sizes(self) -> np.ndarray:
        """Returns the rows of each group."""
        first = self.problems[0]
        if self.requests:
            experts = routing(self.requests, first.groups)
            return np.bincount(experts[experts >= 0], minlength=first.groups).astype(np.int32)
        return np.full(first.groups, first.rows_per_group, np.int32)

    @property
    def peer(self) -> str | None:
        """The library that is timed beside our kernels, if it is installed."""
        if self.name.startswith("mxfp4/"):
            return "Humming"
        return "DeepGEMM" if self.fp8 and self.problems[0].format == "fp8" else None

    def floor_us(self) -> float:
        """Returns the roofline bound: the time to read the weights that have rows, or to multiply if that is longer."""
        sizes = self.sizes()
        weights = sum(problem.n * problem.k for problem in self.problems)
        n_bytes = np.count_nonzero(sizes) * weights * BITS[self.problems[0].format] / 8
        flops = 2 * FLOPS if self.fp8 else FLOPS
        return 1e6 * float(max(n_bytes / BYTES_PER_SECOND, 2 * int(sizes.sum()) * weights / flops))


@functools.cache
def routing(requests: int, local_experts: int) -> np.ndarray:
    """Returns each request's experts under even routing, with -1 for those on other ranks.

    Of a few random draws, it takes the one whose number of local experts in use is nearest to the expected number.
    """
    draws = []
    for seed in range(16 if requests <= 256 else 1):
        experts = np.random.default_rng(seed).random((requests, RANKS * local_experts)).argsort(1)[:, :CHOICES]
        draws.append(np.where(experts < local_experts, experts, -1))
    expected = local_experts * (1 - (1 - CHOICES / (RANKS * local_experts)) ** requests)
    return min(draws, key=lambda experts: abs(np.unique(experts[experts >= 0]).size - expected)).astype(np.int32)


def _experts(format: str, rows: int, fill: float, *, v41: bool = False) -> tuple[Problem, Problem]:
    experts, hidden, inner = _V41_EXPERTS if v41 else (LOCAL_EXPERTS, HIDDEN, INNER)
    w13 = Problem(format, rows, experts, 2 * inner, hidden, ragged=True, swiglu=True, fill=fill)
    return w13, dataclasses.replace(w13, n=hidden, k=inner, swiglu=False)


def _rank(format: str, requests: int, prefix: str = "", *, v41: bool = False, **options: bool) -> Case:
    problems = _experts(format, requests * CHOICES, 1 / RANKS, v41=v41)
    return Case(f"{prefix}{format}/C={requests}", problems, requests, **options)


# Flash's projections: format, groups, N, K.
PROJECTIONS = {
    "wq_a_wkv": ("fp8", 1, 1536, 4096),
    "wq_b": ("fp8", 1, 32768, 1024),
    "indexer_wq_b": ("fp8", 1, 8192, 1024),
    "wo_a": ("fp8", 8, 1024, 4096),
    "wo_b": ("fp8", 1, 4096, 8192),
    "shared_w13": ("fp8", 1, 4096, 4096),
    "shared_w2": ("fp8", 1, 4096, 2048),
    "compressors": ("dense", 1, 2688, 4096),
    "router": ("dense", 1, 256, 4096),
}
_V41_PROJECTIONS = {
    "wq_a_wkv": ("fp8_32", 1, 1792, 5120),
    "wq_b": ("fp8_32", 1, 32768, 1280),
    "indexer_wq_b": ("fp8_32", 1, 4096, 1280),
    "wo_a": ("fp8_32", 8, 1024, 4096),
    "wo_b": ("fp8_32", 1, 5120, 8192),
    "shared_w13": ("fp8_32", 1, 4608, 5120),
    "shared_w2": ("fp8_32", 1, 5120, 2304),
    "engram_wkv": ("fp8_32", 1, 25600, 6144),
    "router": ("dense", 1, 384, 5120),
}


def _projections(tokens: int, *, v41: bool = False) -> list[Case]:
    prefix, projections = ("v41/", _V41_PROJECTIONS) if v41 else ("", PROJECTIONS)
    return [
        Case(f"{prefix}{name}/T={tokens}", (Problem(format, tokens, groups, n, k, swiglu=name == "shared_w13"),))
        for name, (format, groups, n, k) in projections.items()
    ]


def step_cases(tokens: int, *, v41: bool = False) -> list[Case]:
    """Returns a case for each GEMM of a Flash layer, when each of eight ranks has this many tokens."""
    rank = _rank("mxfp4", RANKS * tokens, v41=v41)
    return [
        *_projections(tokens, v41=v41),
        *(dataclasses.replace(rank, problems=(problem,)) for problem in rank.problems),
    ]


def _with_fp8(tokens: int) -> list[Case]:
    """Returns the GEMMs of a Flash layer that take FP8 activations, and one of V4.1's format."""
    rank = _rank("mxfp4", RANKS * tokens)
    cases = [case for case in _projections(tokens) if case.problems[0].format == "fp8" and "wo_a" not in case.name]
    cases += [case for case in _projections(tokens, v41=True) if "wo_b" in case.name]
    for name, problem in zip(("w13", "w2"), rank.problems, strict=True):
        problem = dataclasses.replace(problem, rows=problem.rows // 4, fill=4 * problem.fill)  # the buffers of one pass
        cases.append(Case(f"experts_{name}/T={tokens}", (problem,), rank.requests))
    return [
        Case(f"a8/{case.name}", (dataclasses.replace(case.problems[0], swiglu=False),), case.requests, fp8=True)
        for case in cases
    ]


CASES = (
    *(_rank("mxfp4", requests) for requests in (8, 80, 256, 1024)),
    _rank("nvfp4", 80),
    _rank("fp8", 80),
    Case("mxfp4/rows=512", _experts("mxfp4", 512 * LOCAL_EXPERTS, 1.0)),
    _rank("mxfp4", 80, "triton/", triton=True),
    Case("triton/mxfp4/rows=512", _experts("mxfp4", 512 * LOCAL_EXPERTS, 1.0), triton=True),
    *(_rank("mxfp4", requests, "routed/", routed=True) for requests in (8, 80, 1024, 32768)),
    *(case for tokens in (10, 128, 4096) for case in _projections(tokens)),
    Case("head/T=10", (Problem("dense", 10, 1, 129280, 4096),)),
    *(_rank("mxfp4", requests, "v41/", v41=True) for requests in (8, 80, 256)),
    _rank("mxfp4", 80, "v41/routed/", v41=True, routed=True),
    *(case for tokens in (10, 4096) for case in _projections(tokens, v41=True)),
    *_with_fp8(4096),
)


def release_tensors(format: str, n: int, k: int, index: jax.Array) -> tuple[jax.Array, ...]:
    """Returns a random matrix in the release's layout, scaled so that inputs of about 1 give results of about 1."""
    key = jax.random.key(index, impl="rbg")

    def bits(*shape: int) -> jax.Array:
        return jax.random.bits(key, shape, jnp.uint8)

    if format == "dense":
        return (jax.random.normal(key, (n, k), jnp.bfloat16) / 64,)
    if format in ("fp8", "fp8_32"):
        values = (jax.random.normal(key, (n, k)) * 64).astype(jnp.float8_e4m3fn).view(jnp.uint8)
        if format == "fp8_32":
            return values, 115 + bits(n // 32, k // 32) % 2
        return values, jnp.where(bits(n // 128, k // 128) & 1, 2.0**-12, 2.0**-11)
    if format == "mxfp4":
        return bits(n, k // 2), 118 + bits(n, k // 32) % 4
    return bits(n, k // 2), 96 + bits(n, k // 16) % 24, jnp.full(n // 128, 7e-5, jnp.float32)


@functools.cache
def weight(format: gemm.Format, groups: int, n: int, k: int) -> gemm.Weight:
    """Returns enough layers that none is still in L2 when it is next read, and that the host keeps ahead of the GPU."""
    layers = 4 if groups == LOCAL_EXPERTS else int(np.clip(8e8 // (groups * n * k * BITS[format] / 8), 4, 64))

    def make() -> gemm.Weight:
        stack = lax.map(lambda i: gemm.pack(format, *release_tensors(format, n, k, i)), jnp.arange(layers * groups))
        return jax.tree.map(lambda leaf: leaf.reshape(layers, groups, *leaf.shape[1:]), stack)

    return jax.jit(make)()


def inputs(case: Case) -> jax.Array:
    """Returns random activations for the case's first GEMM."""
    first = case.problems[0]
    rows = case.requests if case.routed else first.rows
    shape = (rows, first.k) if first.ragged else (rows, first.groups, first.k)
    return jax.jit(lambda: jax.random.normal(jax.random.key(0, impl="rbg"), shape, jnp.bfloat16))()


def _run(
    case: Case, backend: Backend, config: gemm.Config | None, x: Any, ws: Sequence[gemm.Weight], routes: Any, layer: Any
) -> jax.Array:
    if case.fp8:
        return fp8.multiply(x, ws[0], layer, group_sizes=routes if case.requests else None, backend=backend)
    if case.routed:
        options: dict[str, Any] = {"swiglu_limit": LIMIT, "fill": case.problems[0].fill, "backend": backend}
        return routed_experts(x, routes, ws[0], ws[1], layer, **options)
    for problem, w in zip(case.problems, ws, strict=True):
        options = {"swiglu_limit": LIMIT if problem.swiglu else None, "backend": backend, "config": config}
        if problem.ragged:
            x = gemm.grouped_matmul(x, w, layer, routes, fill=problem.fill, **options)
        else:
            x = gemm.matmul(x, w, layer, out_dtype=jnp.float32 if problem.format == "dense" else None, **options)
    return x


@functools.lru_cache(maxsize=16)
def _operands(case: Case) -> tuple[tuple[Any, ...], jax.Array]:
    """Returns the arrays that `_run` takes, and the float32 reference's valid results for layer 1."""
    x = inputs(case)
    if case.fp8:
        x = jax.jit(functools.partial(fp8.quantize, block=128, backend=Backend()))(x)
    ws = [weight(p.format, p.groups, p.n, p.k) for p in case.problems]
    routes: Any = case.sizes()
    if case.routed:
        experts = routing(case.requests, case.problems[0].groups)
        routes = np.stack([experts, np.full((case.requests, CHOICES), 0.25)], 1, dtype=np.float32)
    routes = jax.device_put(routes)
    valid = int(case.sizes().sum()) if case.requests and not case.routed else len(x)
    exact = jax.jit(lambda x, *rest: _run(case, Backend(), None, x.astype(jnp.float32), *rest)[:valid])
    return (x, ws, routes), exact(x, ws, routes, 1)


def prepare(case: Case, backend: Backend, config: gemm.Config | None = None) -> Prepared:
    """Returns the kernels' error against the float32 reference, and a timer."""
    (x, ws, routes), exact = _operands(case)
    if case.fp8:
        x = fp8.quantize(x, block=128, backend=backend)
    kernels = jax.jit(functools.partial(_run, case, backend, config))
    error = timing.relative_error(kernels(x, ws, routes, 1)[: len(exact)], exact)
    calls = int(np.clip(1000 / case.floor_us(), 2, min(w.shape[0] for w in ws)))
    return error, timing.prepare(kernels, [(x, ws, routes, layer) for layer in range(calls)])


def _prepare_humming(cases: Sequence[Case]) -> dict[Case, list[Prepared]]:
    """Returns Humming's errors and timers for the cases, or nothing if it is not installed."""
    if importlib.util.find_spec("humming") is None:
        logging.warning("Humming is not installed, so the experts' GEMMs have no peer")
        return {}
    from bench.humming_peer import Humming

    w13 = weight("mxfp4", LOCAL_EXPERTS, 2 * INNER, HIDDEN)
    w2 = weight("mxfp4", LOCAL_EXPERTS, HIDDEN, INNER)
    peer = Humming(w13, w2, swiglu_limit=LIMIT)
    prepared = {}
    # One at a time: PyTorch waits for the whole device, which breaks a graph that another thread is capturing.
    for case in cases:
        (x, _, _), exact = _operands(case)
        error_of = functools.partial(timing.relative_error, expected=exact)
        prepared[case] = peer.prepare(x[: len(exact)], case.sizes(), error_of=error_of)
    return prepared


def _prepare_deep_gemm(cases: Sequence[Case], timers: Mapping[Case, timing.Timer]) -> dict[Case, list[Prepared]]:
    """Does for DeepGEMM what `_prepare_humming` does. It makes as many calls as our `timers`."""
    if importlib.util.find_spec("deep_gemm") is None:
        logging.warning("DeepGEMM is not installed, so the FP8 GEMMs have no peer")
        return {}
    from bench import deep_gemm_peer

    prepared = {}
    for case in cases:
        (x, (w,), _), exact = _operands(case)
        error_of = functools.partial(timing.relative_error, expected=exact)
        prepared[case] = [deep_gemm_peer.prepare(x, w, calls=timers[case].calls, error_of=error_of)]
    return prepared


def rows(selected: Callable[[str], Any] = bool) -> list[timing.Row]:
    """Measures the cases whose names are `selected`, beside the peers that are installed."""
    cases = [case for case in CASES if selected(case.name)]
    backend = resolve()
    triton = resolve("triton")
    with ThreadPoolExecutor(8) as pool:
        # The weights come first, so that two cases never make the same stack at once.
        list(pool.map(lambda key: weight(*key), {(p.format, p.groups, p.n, p.k) for c in cases for p in c.problems}))
        prepared = list(pool.map(lambda case: prepare(case, triton if case.triton else backend), cases))
    peers: dict[Case, list[Prepared]] = {}
    if beside := [case for case in cases if case.peer == "Humming"]:
        peers |= _prepare_humming(beside)
    if beside := [case for case in cases if case.peer == "DeepGEMM"]:
        peers |= _prepare_deep_gemm(beside, {case: timer for case, (_, timer) in zip(cases, prepared, strict=True)})

    # Each variant's error and timer, by its case and number. Ours is 0, and the peer's follow.
    variants = {
        (case, number): variant
        for case, ours in zip(cases, prepared, strict=True)
        for number, variant in enumerate([ours, *peers.get(case, ())])
    }
    for (case, number), (error, _) in variants.items():
        if not error <= MAX_RELATIVE_ERROR:
            subject = f"{case.name} in {case.peer}" if number else case.name
            raise ArithmeticError(f"{subject} is wrong: its error is {error:.2e}")

    # The host would bound the wall time of the shortest calls. The others run for long enough to meet the power limit.
    short = {key: timer for key, (_, timer) in variants.items() if key[0].floor_us() <= 20}
    times = {key: [s] for key, s in zip(short, timing.device_seconds(list(short.values())), strict=True)}
    times |= timing.in_rounds({key: timer for key, (_, timer) in variants.items() if key not in short})
    us = {key: round(1e6 * statistics.median(seconds), 2) for key, seconds in times.items()}

    results = []
    for case, (error, _) in zip(cases, prepared, strict=True):
        row: timing.Row = {"case": case.name, "us": us[case, 0]}
        row |= {"floor_us": round(case.floor_us(), 2), "error": round(error, 6)}
        if (case, 0) not in short:
            row["range_us"] = [round(1e6 * end(times[case, 0]), 2) for end in (min, max)]
        if case.requests:
            row["experts_touched"] = int(np.count_nonzero(case.sizes()))
        if case in peers:
            row["peer"] = case.peer
            row["peer_us"] = min(us[case, 1 + layout] for layout in range(len(peers[case])))
        results.append(row)
    return results
