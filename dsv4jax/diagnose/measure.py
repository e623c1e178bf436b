"""Measures a deployment's decode step at several batch sizes."""

from collections.abc import Mapping, Sequence

from dsv4jax import cost
from dsv4jax.config import Config
from dsv4jax.config.units import PAGE_TOKENS, cdiv
from dsv4jax.diagnose import trace
from dsv4jax.diagnose.profile import AttentionFit, Point, Profile
from dsv4jax.diagnose.workload import HEADROOM, Workload, fill_cache
from dsv4jax.engine.contract import Limits
from dsv4jax.engine.runner.runner import DeviceRunner
from dsv4jax.parallel.placement import Placement
from pallas_kernels import attention
from pallas_kernels.backend import Backend

_TRACED_STEPS = 4
_DEFAULT_REQUESTS = (1, 4, 10, 32)  # on each DP rank; the most that it can run is added
_DEFAULT_CONTEXT = 8192


def measure(
    runner: DeviceRunner,
    name: str,
    *,
    batches: Sequence[int] | None = None,
    context: int | None = None,
    traffic: Placement | None = None,
) -> Profile:
    """Times and traces the decode step. It overwrites the runner's KV cache.

    Args:
        runner: A runner that does not draft.
        name: The model's name, for the report.
        batches: How many requests run at once on the whole mesh, at each point. By default, a range up to the most.
        context: The tokens of each request. By default 8,192, if they fit.
        traffic: A saved placement. Its counts, if it has any, stand in for the routing of the synthetic requests.
    """
    model = runner.executor.model
    setup = model.setup
    limits = runner.limits
    request_counts = _requests_per_rank(limits, setup.topology.dp_size, batches)
    max_context = limits.max_context - HEADROOM
    if max_context < 1:
        raise ValueError(f"a profile needs a max_context above {HEADROOM}, and the engine's is {limits.max_context}")
    if context is None:
        context = min(_DEFAULT_CONTEXT, max_context)
    if not 0 < context <= max_context:
        raise ValueError(f"the context must be from 1 to {max_context}, not {context}")

    runner.executor.compile_all({("step", runner.bucket(count)) for count in request_counts}, progress=True)
    fill_cache(runner)
    points = [_measure_point(runner, count, context) for count in request_counts]
    counts = None if traffic is None else traffic.counts
    counts_from_traffic = counts is not None
    if counts is None:
        counts = runner.expert_counters.read()[:, : setup.config.n_routed_experts]
    return Profile(
        model=name,
        config=setup.config.to_json(),
        weight_format=model.ffn.w13.stack.format,
        device_kind=setup.mesh.devices.flat[0].device_kind,
        backend=setup.backend.name,
        devices=setup.topology.devices,
        one_rank=setup.topology.devices > setup.mesh.size,
        context=context,
        cache_tokens=setup.topology.dp_size * limits.pages * PAGE_TOKENS,
        points=points,
        placement=model.ffn.placement.experts.tolist(),
        counts=counts.tolist(),
        counts_from_traffic=counts_from_traffic,
        tp_size=setup.topology.tp_size,
    )


def attention_fit(
    config: Config, backend: Backend, *, tokens: int, context: int, tp_size: int = 1
) -> AttentionFit | None:
    """Returns how the attention kernel would fill the GPU in a layer with an indexer, or None if there is no such call.

    Args:
        config: The model's shape.
        backend: The kernels, the GPU and the tuning table.
        tokens: The tokens of the step on one DP rank.
        context: The tokens that each request already has.
        tp_size: How many devices share the heads.
    """
    sparse_layer = next((layer for layer in config.layers if layer.is_sparse), None)
    if backend.name == "xla" or sparse_layer is None:
        return None
    shape = attention.Shape(
        tokens=tokens,
        heads=config.num_attention_heads // tp_size,
        width=config.head_dim,
        window=config.sliding_window,
        compressed=min(context // sparse_layer.ratio, config.index_topk),
    )
    chosen, occupancy, over_default = attention.describe(shape, backend, config.qk_rope_head_dim)
    return AttentionFit(
        splits=chosen.splits,
        blocks_per_sm=occupancy.blocks_per_sm,
        warps_per_sm=occupancy.warps_per_sm,
        wave_fill=occupancy.wave_fill,
        over_default=over_default,
    )


def split_step(step_ms: float, traced_ms: Mapping[str, float]) -> dict[str, float]:
    """Divides the time of a step that was not traced among its parts, by the kernels of one that was.

    Tracing widens the gaps between kernels, so the idle time is not the trace's, but what the kernels leave of the
    step. If tracing slowed the kernels so much that they exceed the step, they are scaled down to fit.

    Args:
        step_ms: The step's time without tracing.
        traced_ms: Each part's time in the traced step.
    """
    busy_ms = sum(traced_ms[part] for part in cost.PARTS)
    if not busy_ms:
        raise ValueError("the profiler recorded no kernel; on a GPU, it needs CUPTI and the permission to profile")
    scale = min(step_ms / busy_ms, 1)
    return {part: scale * traced_ms[part] for part in cost.PARTS} | {"idle": max(step_ms - busy_ms, 0)}


def _requests_per_rank(limits: Limits, dp_size: int, batches: Sequence[int] | None) -> list[int]:
    most = min(limits.slots, limits.chunk_size)
    if batches is None:
        batches = [dp_size * count for count in (*_DEFAULT_REQUESTS, most) if count <= most]
    counts = sorted({cdiv(batch, dp_size) for batch in batches})
    if len(counts) < 2 or counts[0] < 1 or counts[-1] > most:
        raise ValueError(f"batches must be two or more sizes from {dp_size} to {dp_size * most}, not {list(batches)}")
    return counts


def _measure_point(runner: DeviceRunner, requests: int, context: int) -> Point:
    setup = runner.executor.model.setup
    bucket = runner.bucket(requests)
    workload = Workload(runner, requests, context)
    step_ms = 1e3 * workload.seconds()
    experts_touched = workload.experts_touched()
    kernels = trace.trace(lambda: workload.run(_TRACED_STEPS))
    traced_us = trace.by_part(kernels, trace.scopes_of(runner.executor.text(("step", bucket))))
    fit = attention_fit(setup.config, setup.backend, tokens=bucket, context=context, tp_size=setup.topology.tp_size)
    return Point(
        batch=requests * setup.topology.dp_size,
        step_ms=step_ms,
        parts_ms=split_step(step_ms, {part: us / 1e3 / _TRACED_STEPS for part, us in traced_us.items()}),
        experts_touched=experts_touched,
        attention=fit,
    )
