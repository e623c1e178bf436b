"""Sparse attention over the sliding window and the compressed KV cache, with an attention sink.

This is multi-query attention in which every key is also its value. Each token lists the KV cache rows that it attends
to, and the kernels gather them by index. `reference` defines the result; `hopper` and `triton` are the GPU kernels;
`planner` decides whether to split tokens across blocks, `schedule` says how, and `merge` joins the partial results.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import tuning
from pallas_kernels.attention import planner, reference
from pallas_kernels.attention.keys import Keys
from pallas_kernels.attention.planner import AttentionConfig, Kernel, Occupancy, Shape
from pallas_kernels.attention.schedule import Schedule, partition
from pallas_kernels.backend import Backend, Gpu, resolve
from pallas_kernels.derivatives import differentiable
from pallas_kernels.rotary import Rotation

__all__ = ["AttentionConfig", "Keys", "Schedule", "Shape", "describe", "make_schedule", "sparse_attention"]

_PACKED_FORMATS = (("fp8_bf16", "fp8_bf16"), ("mxfp8", "nvfp4"))  # that the kernels take: V4's and V4.1's


def sparse_attention(
    q: Float[Array, "tokens heads width"],
    window: Keys,
    compressed: Keys | None,
    sinks: Float32[Array, "layers heads"],
    *,
    rotation: Rotation | None = None,
    normalize_q: bool = True,
    eps: float = 1e-6,
    backend: str | Backend = "auto",
    config: AttentionConfig | None = None,
    schedule: Schedule | None = None,
) -> Float[Array, "tokens heads width"]:
    """Attends to both sets of keys and the sink in one softmax.

    Args:
        q: The queries.
        window: Each token's keys in the sliding window.
        compressed: Each token's keys in the compressed KV cache, or None for a layer that has only a window.
        sinks: A logit for each head that joins the softmax and has no value. Row `window.layer` is used.
        rotation: If given, each head of `q` is first RMS-normalised and rotated, and the result is rotated back.
        normalize_q: False leaves out that normalisation, as V4.1 does.
        eps: The epsilon of that normalisation.
        backend: The kernels to use.
        config: Overrides the tuning table and the planner.
        schedule: The result of `make_schedule`, which saves computing it again in every layer.

    Returns:
        The weighted sum of each token's keys. A token with no key gives zeros, whatever its query holds.
    """
    if compressed is not None and not compressed.indices.shape[-1]:
        compressed = None
    key_sets = (window,) if compressed is None else (window, compressed)
    _check_arguments(q, key_sets, sinks=sinks, rotation=rotation)
    width = q.shape[2]
    backend = resolve(backend)
    common_reason = _gpu_unsupported_reason(q, key_sets, rotation)
    kernel = backend.pick(
        "sparse_attention",
        pallas=common_reason or _pallas_unsupported_reason(width, window.pool.rotary),
        triton=common_reason or _triton_unsupported_reason(width, window.pool.rotary, packed=window.pool.packed),
    )
    if kernel == "xla":
        return reference.attend(q, key_sets, sinks, rotation=rotation, normalize_q=normalize_q, eps=eps)

    from pallas_kernels.attention.backward import backward

    q_eps = eps if normalize_q else None
    forward = functools.partial(_launch, kernel=kernel, backend=backend, config=config, q_eps=q_eps)
    rule = functools.partial(backward, q_eps=q_eps, gpu=backend.require_gpu())
    return differentiable(forward, rule)(q, key_sets, sinks, rotation, schedule)


def _launch(
    q: Array,
    key_sets: tuple[Keys, ...],
    sinks: Array,
    rotation: Rotation | None,
    schedule: Schedule | None,
    *,
    kernel: Kernel,
    backend: Backend,
    config: AttentionConfig | None,
    q_eps: float | None,
) -> Array:
    """Plans and runs the forward pass on a GPU. `q_eps` is None for queries that are not to be normalised."""
    from pallas_kernels.attention import merge, triton

    tokens, heads, width = q.shape
    window = key_sets[0]
    compressed = key_sets[1] if len(key_sets) > 1 else None
    gpu = backend.require_gpu()
    max_compressed = 0 if compressed is None else compressed.indices.shape[1]
    shape = Shape(tokens, heads, width, window=window.indices.shape[1], compressed=max_compressed)
    config = _choose_config(kernel, shape, backend, override=config)
    workers = planner.occupancy(kernel, config, shape, gpu).workers
    if not _needs_schedule(kernel, config, shape, gpu):
        schedule = None
    elif schedule is None:
        counts = jnp.zeros(tokens, jnp.int32) if compressed is None else compressed.counts
        schedule = _partition(counts, shape, config, workers=workers)
    else:
        needed = (tokens, shape.window, config.key_block, workers)
        if schedule.made_for != needed:
            raise ValueError(
                f"the schedule's (tokens, window, key block, workers) are {schedule.made_for}, not {needed}"
            )

    sinks = sinks.astype(jnp.float32)
    if kernel == "triton":
        out, *partials = triton.attend(
            q, window, compressed, sinks, rotation, schedule, config=config, gpu=gpu, eps=q_eps
        )
    else:
        from pallas_kernels.attention import hopper

        pool_rows = sum(keys.pool.data.shape[1] for keys in key_sets)
        if window.pool.packed and planner.rows_are_shared(shape, pool_rows):
            sinks = sinks[window.layer][None]  # an expanded pool has only the one layer
            window = window.expanded()
            compressed = None if compressed is None else compressed.expanded()
        blocks = planner.hopper_blocks(config, shape, gpu)
        head_padding = (0, -heads % blocks.heads)
        q = jnp.pad(q, ((0, 0), head_padding, (0, 0)))
        sinks = jnp.pad(sinks, ((0, 0), head_padding))
        if schedule is None:
            workers = min(workers, tokens)
        out, *partials = hopper.attend(
            q,
            window,
            compressed,
            sinks,
            rotation,
            schedule,
            workers=workers,
            eps=q_eps,
            head_block=blocks.heads,
            parts=blocks.parts,
        )
    if schedule is not None:
        partial_out, partial_lse = partials
        out = merge.merge_partials(out, partial_out, partial_lse, merges=schedule.merges, gpu=gpu)
    return out[:, :heads]


def make_schedule(
    counts: Int32[Array, "tokens"],
    *,
    heads: int,
    width: int,
    window: int,
    compressed: int,
    rotary: int = 64,
    backend: str | Backend = "auto",
    config: AttentionConfig | None = None,
) -> Schedule | None:
    """Divides the work of every `sparse_attention` call that has these counts of compressed keys.

    Args:
        counts: The calls' `compressed.counts`.
        heads: The query's heads.
        width: The channels of a head.
        window: The width of the calls' `window.indices`.
        compressed: The width of their `compressed.indices`.
        rotary: The pools' rotary channels.
        backend: The calls' backend.
        config: The calls' config, if they override the planner.

    Returns:
        The schedule, or None if the calls need none: they keep every token whole, or give each to a cluster.
    """
    backend = resolve(backend)
    if backend.name == "xla":
        return None
    kernel = _kernel_for(backend, width, rotary)
    shape = Shape(len(counts), heads, width, window=window, compressed=compressed)
    config = _choose_config(kernel, shape, backend, override=config)
    gpu = backend.require_gpu()
    if not _needs_schedule(kernel, config, shape, gpu):
        return None
    workers = planner.occupancy(kernel, config, shape, gpu).workers
    return _partition(counts, shape, config, workers=workers)


def describe(shape: Shape, backend: Backend, rotary: int = 64) -> tuple[AttentionConfig, Occupancy, float]:
    """Says how a call would run, without running it.

    Args:
        shape: The call's sizes.
        backend: A backend that names a GPU.
        rotary: The pools' rotary channels.

    Returns:
        The call's config; how it fills the GPU; and its modelled time divided by that of the config which the call
        would get without the backend's own tuning table. That ratio is never below 1, and is 1 without such a table.
    """
    kernel = _kernel_for(backend, shape.width, rotary)
    gpu = backend.require_gpu()
    config = _choose_config(kernel, shape, backend)
    default = _choose_config(kernel, shape, dataclasses.replace(backend, tuning_table=None))
    slowdown = planner.cost(kernel, config, shape, gpu) / planner.cost(kernel, default, shape, gpu)
    return config, planner.occupancy(kernel, config, shape, gpu), max(slowdown, 1.0)


def _kernel_for(backend: Backend, width: int, rotary: int) -> Kernel:
    return "pallas" if backend.name == "pallas" and not _pallas_unsupported_reason(width, rotary) else "triton"


def _needs_schedule(kernel: Kernel, config: AttentionConfig, shape: Shape, gpu: Gpu) -> bool:
    return config.splits > 1 and (kernel == "triton" or planner.hopper_blocks(config, shape, gpu).parts == 1)


def _partition(counts: Array, shape: Shape, config: AttentionConfig, *, workers: int) -> Schedule:
    return partition(
        counts,
        window=shape.window,
        key_block=config.key_block,
        workers=workers,
        splits=config.splits,
        whole=shape.in_full_waves(workers),
    )


def _choose_config(
    kernel: Kernel, shape: Shape, backend: Backend, *, override: AttentionConfig | None = None
) -> AttentionConfig:
    """Returns the caller's config, or else a tuning table's, or else the planner's."""
    gpu = backend.require_gpu()
    if override is not None:
        reason = planner.unsupported_reason(kernel, override)
        if reason is not None:
            raise ValueError(f"{reason}, not {override}")
        return override
    tuned = tuning.look_up(
        backend,
        op="attention",
        kernel=kernel,
        shape=shape,
        config_type=AttentionConfig,
        rejection_reason=lambda config: planner.rejection_reason(kernel, config, shape, gpu),
    )
    return tuned or planner.choose(kernel, shape, gpu)


def _check_arguments(q: Array, key_sets: tuple[Keys, ...], *, sinks: Array, rotation: Rotation | None) -> None:
    if q.ndim != 3 or sinks.ndim != 2 or sinks.shape[1] != q.shape[1]:
        raise ValueError(f"q must be [tokens, heads, width] and sinks [layers, heads], not {q.shape} and {sinks.shape}")
    tokens, _, width = q.shape
    for keys in key_sets:
        indices, counts, pool = keys.indices, keys.counts, keys.pool
        if indices.ndim != 2 or len(indices) != tokens or counts.shape != (tokens,):
            raise ValueError(f"{tokens} tokens cannot have indices {indices.shape} and counts {counts.shape}")
        if indices.dtype != jnp.int32 or counts.dtype != jnp.int32:
            raise ValueError(f"indices and counts must be int32, not {indices.dtype} and {counts.dtype}")
        if pool.width != width:
            raise ValueError(f"q is {width} wide, and a pool's rows are {pool.width}")
        if isinstance(keys.layer, int) and not 0 <= keys.layer < len(pool.data):
            raise ValueError(f"a pool of {len(pool.data)} layers has no layer {keys.layer}")
    if rotation is not None and (rotation.shape[:-1] != (tokens, 2) or 2 * rotation.shape[2] > width):
        raise ValueError(f"rotation must be [{tokens}, 2, at most {width // 2}], not {rotation.shape}")


def _gpu_unsupported_reason(q: Array, key_sets: tuple[Keys, ...], rotation: Rotation | None) -> str | None:
    rotary = key_sets[0].pool.rotary
    if q.dtype != jnp.bfloat16:
        return f"q is {q.dtype}, not bfloat16"
    kinds = {(keys.pool.data.dtype.name, keys.pool.rotary) for keys in key_sets}
    if kinds not in ({("uint8", rotary)}, {("bfloat16", rotary)}):
        return f"the pools' types and rotary channels are {sorted(kinds)}, not one kind that is packed or bfloat16"
    formats = tuple(keys.pool.format for keys in key_sets)
    if key_sets[0].pool.packed and not any(formats == pair[: len(formats)] for pair in _PACKED_FORMATS):
        return f"the pools' formats are {formats}, and the window's and the entries' must be one of {_PACKED_FORMATS}"
    if not len(q) or not key_sets[0].indices.shape[1]:
        return f"the window's indices are {key_sets[0].indices.shape}"
    if rotation is not None and (2 * rotation.shape[2], rotation.dtype) != (rotary, jnp.float32):
        return f"the rotation is {rotation.dtype} for {2 * rotation.shape[2]} channels, not float32 for {rotary}"
    return None


def _pallas_unsupported_reason(width: int, rotary: int) -> str | None:
    if (width, rotary) == (512, 64):
        return None
    return f"rows have {width} channels, {rotary} rotary, not 512 and 64"


def _triton_unsupported_reason(width: int, rotary: int, *, packed: bool) -> str | None:
    if not packed:
        return "the pools are not packed"
    if rotary == 64 and width in (128, 256, 512):
        return None
    return f"rows have {width} channels, {rotary} rotary, not 128, 256 or 512 and 64"
