"""Attention over rows gathered from the window pool and the compressed pool, with a sink."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels import tuning
from pallas_kernels.attention import planner, reference
from pallas_kernels.attention.keys import Keys
from pallas_kernels.attention.planner import AttentionConfig, Kernel, Occupancy, Shape
from pallas_kernels.attention.schedule import Schedule, deal
from pallas_kernels.backend import Backend, Gpu, resolve
from pallas_kernels.rotary import Rotation

__all__ = ["AttentionConfig", "Keys", "Schedule", "Shape", "describe", "make_schedule", "sparse_attention"]


def sparse_attention(
    q: Float[Array, "tokens heads width"],
    window: Keys,
    compressed: Keys | None,
    sinks: Float32[Array, "layers heads"],
    *,
    rotation: Rotation | None = None,
    eps: float = 1e-6,
    backend: str | Backend = "auto",
    config: AttentionConfig | None = None,
    schedule: Schedule | None = None,
) -> Float[Array, "tokens heads width"]:
    """One softmax over both sets of keys and `sinks[window.layer]`. Each key is also its value.

    A token with no key gives zeros, whatever its query holds. Only the XLA backend is differentiable.

    Args:
        rotation: If given, each head of `q` is first normalised, with `eps`, and rotated; the result is rotated back.
        config: Overrides the tuning table and the planner.
        schedule: From `make_schedule`, to save working it out again in every layer.
    """
    if compressed is not None and not compressed.indices.shape[-1]:
        compressed = None
    key_sets = (window,) if compressed is None else (window, compressed)
    _check(q, key_sets, sinks, rotation)
    backend = resolve(backend)
    obstacle, rotary = _gpu_obstacle(q, key_sets, rotation), window.pool.rotary
    kernel = backend.pick(
        "sparse_attention",
        pallas=obstacle or _pallas_obstacle(q.shape[2], rotary),
        triton=obstacle or _triton_obstacle(q.shape[2], rotary, window.pool.packed),
    )
    if kernel == "xla":
        return reference.attend(q, key_sets, sinks, rotation, eps=eps)

    from pallas_kernels.attention import triton

    tokens, heads, width = q.shape
    shape = Shape(tokens, heads, width, window.indices.shape[1], compressed.indices.shape[1] if compressed else 0)
    config, gpu, workers = _plan(kernel, shape, backend, config)
    if config.splits == 1:
        schedule = None
    elif schedule is None:
        schedule = _deal(compressed.counts if compressed else jnp.zeros(tokens, jnp.int32), shape, config, workers)
    elif schedule.made_for != (made_for := (tokens, shape.window, config.key_block, workers)):
        raise ValueError(f"the schedule's (tokens, window, key block, workers) are {schedule.made_for}, not {made_for}")
    sinks = sinks.astype(jnp.float32)
    if kernel == "triton":
        out, *parts = triton.attend(q, window, compressed, sinks, rotation, schedule, config=config, gpu=gpu, eps=eps)
    else:
        from pallas_kernels.attention import hopper

        if window.pool.packed and planner.rows_are_shared(shape, sum(keys.pool.data.shape[1] for keys in key_sets)):
            sinks = sinks[window.layer][None]
            window, compressed = window.expanded(), compressed and compressed.expanded()
        padding = (0, -heads % hopper.HEADS)
        q, sinks = jnp.pad(q, ((0, 0), padding, (0, 0))), jnp.pad(sinks, ((0, 0), padding))
        workers = workers if schedule else min(workers, tokens)
        out, *parts = hopper.attend(q, window, compressed, sinks, rotation, schedule, workers=workers, eps=eps)
    if schedule is not None:
        out = triton.merge(out, *parts, schedule.merges, gpu=gpu)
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
    """The division of work for every `sparse_attention` call with these `compressed.counts`, or None if it needs none.

    `window` and `compressed` are the widths of the two lists of indices.
    """
    backend = resolve(backend)
    if backend.name == "xla":
        return None
    shape = Shape(len(counts), heads, width, window, compressed)
    config, _, workers = _plan(_kernel(backend, width, rotary), shape, backend, config)
    return _deal(counts, shape, config, workers) if config.splits > 1 else None


def describe(shape: Shape, backend: Backend, rotary: int = 64) -> tuple[AttentionConfig, Occupancy, float]:
    """The config that a call would get, how it fills the GPU, and its modelled time over that of the default."""
    kernel = _kernel(backend, shape.width, rotary)
    config, gpu, _ = _plan(kernel, shape, backend, None)
    default, _, _ = _plan(kernel, shape, dataclasses.replace(backend, tuning_table=None), None)
    cost, default_cost = (planner.cost(kernel, c, shape, gpu) for c in (config, default))
    return config, planner.occupancy(kernel, config, shape, gpu), max(cost / default_cost, 1.0)


def _kernel(backend: Backend, width: int, rotary: int) -> Kernel:
    return "pallas" if backend.name == "pallas" and not _pallas_obstacle(width, rotary) else "triton"


def _deal(counts: Array, shape: Shape, config: AttentionConfig, workers: int) -> Schedule:
    sizes = {"window": shape.window, "key_block": config.key_block, "workers": workers, "splits": config.splits}
    return deal(counts, **sizes, whole=shape.in_full_waves(workers))


def _plan(
    kernel: Kernel, shape: Shape, backend: Backend, config: AttentionConfig | None
) -> tuple[AttentionConfig, Gpu, int]:
    if backend.gpu is None:
        raise ValueError(f"the {backend.name} backend names no GPU")
    config = config or tuning.look_up(backend, "attention", kernel, shape, AttentionConfig)
    config = config or planner.choose(kernel, shape, backend.gpu)
    if kernel == "pallas" and config != dataclasses.replace(AttentionConfig(), splits=config.splits):
        raise ValueError(f"the Pallas kernel has the blocks, warps and stages of {AttentionConfig()}, not {config}")
    return config, backend.gpu, planner.occupancy(kernel, config, shape, backend.gpu).workers


def _check(q: Array, key_sets: tuple[Keys, ...], sinks: Array, rotation: Rotation | None) -> None:
    if q.ndim != 3 or sinks.ndim != 2 or sinks.shape[1] != q.shape[1]:
        raise ValueError(f"q must be [tokens, heads, width] and sinks [layers, heads], not {q.shape} and {sinks.shape}")
    tokens, _, width = q.shape
    for keys in key_sets:
        indices, counts, pool = keys.indices, keys.counts, keys.pool
        if indices.ndim != 2 or len(indices) != tokens or counts.shape != (tokens,):
            raise ValueError(f"{tokens} tokens cannot have indices {indices.shape} and counts {counts.shape}")
        if indices.dtype != jnp.int32 or counts.dtype != jnp.int32:
            raise ValueError(f"indices and counts must be int32, not {indices.dtype} and {counts.dtype}")
        if (stored := pool.data.shape[2] - (pool.rotary if pool.packed else 0)) != width:
            raise ValueError(f"q is {width} wide, and a pool's rows are {stored}")
        if isinstance(keys.layer, int) and not 0 <= keys.layer < len(pool.data):
            raise ValueError(f"a pool of {len(pool.data)} layers has no layer {keys.layer}")
    if rotation is not None and (rotation.shape[:-1] != (tokens, 2) or 2 * rotation.shape[2] > width):
        raise ValueError(f"rotation must be [{tokens}, 2, at most {width // 2}], not {rotation.shape}")


def _gpu_obstacle(q: jax.Array, key_sets: tuple[Keys, ...], rotation: Rotation | None) -> str | None:
    rotary = key_sets[0].pool.rotary
    if q.dtype != jnp.bfloat16:
        return f"q is {q.dtype}, not bfloat16"
    kinds = {(keys.pool.data.dtype.name, keys.pool.rotary) for keys in key_sets}
    if kinds not in ({("uint8", rotary)}, {("bfloat16", rotary)}):
        return f"the pools' types and rotary channels are {sorted(kinds)}, not one kind that is packed or bfloat16"
    if not len(q) or not key_sets[0].indices.shape[1]:
        return f"the window's indices are {key_sets[0].indices.shape}"
    if rotation is not None and (2 * rotation.shape[2], rotation.dtype) != (rotary, jnp.float32):
        return f"the rotation is {rotation.dtype} for {2 * rotation.shape[2]} channels, not float32 for {rotary}"
    return None


def _pallas_obstacle(width: int, rotary: int) -> str | None:
    return None if (width, rotary) == (512, 64) else f"rows have {width} channels, {rotary} rotary, not 512 and 64"


def _triton_obstacle(width: int, rotary: int, packed: bool) -> str | None:
    if not packed:
        return "the pools are not packed"
    if rotary == 64 and width in (128, 256, 512):
        return None
    return f"rows have {width} channels, {rotary} rotary, not 128, 256 or 512 and 64"
