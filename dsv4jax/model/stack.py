"""The loop over layers. Each repeating run of layers is one `lax.scan`, so compile time does not grow with depth."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from dsv4jax.config.layers import LayerSpec
from pallas_kernels.pools import Layer

type Records = dict[str, Array]  # What a layer keeps, by name; or what a run of layers keeps, stacked.
type Remat = Literal["none", "layers", "nested"]


class LayerIndex(NamedTuple):
    """Where a layer finds its part of the stacked weights and caches. Inside a scan, these are traced.

    Attributes:
        layer: The index into the weights that every layer has, and into the window pool.
        cache: The index into its `CacheGroup` of the compressed cache that the layer reads. A compressor fills one
            cache, so the compressors' weights are stacked in this order too.
        indexer: The index into the weights of that group's indexers. It means nothing for a layer without one.
    """

    layer: Layer
    cache: Layer
    indexer: Layer


@dataclasses.dataclass(frozen=True)
class ScannedLayer:
    """One position of a run's pattern. Its body is traced once, and runs for a layer in each repeat.

    Attributes:
        spec: The spec of the first of those layers. The others differ only in their indices and their router.
        index: The indices of the layer that is running.
        covers: The numbers of all those layers.
    """

    spec: LayerSpec
    index: LayerIndex
    covers: range


class Run(NamedTuple):
    """Consecutive layers, from `first`, in which a pattern of `period` layers occurs `repeats` times."""

    first: int
    period: int
    repeats: int


class _Counter(NamedTuple):
    """An index that starts at `start` in a run's first repeat, and grows by `stride` in each of the others."""

    start: int
    stride: int


type _Values = dict[_Counter, Array]

_REPEAT = _Counter(0, 1)


def layer_index(layers: Sequence[LayerSpec], spec: LayerSpec) -> LayerIndex:
    """Returns the indices of `spec`, which is one of `layers`."""
    cache, indexer = _group_indices(layers, spec)
    return LayerIndex(layer=spec.index, cache=cache, indexer=indexer)


def repeating_runs(layers: Sequence[LayerSpec]) -> Iterator[Run]:
    """Cuts the layers into runs, choosing at each point the pattern whose repeats save the most tracing."""
    kinds = [_kind(spec) for spec in layers]
    first = 0
    while first < len(kinds):
        rest = kinds[first:]
        best = Run(layers[first].index, period=1, repeats=1)
        for period in range(1, len(rest) // 2 + 1):
            repeats = 1
            while rest[repeats * period : (repeats + 1) * period] == rest[:period]:
                repeats += 1
            if (repeats - 1) * period > (best.repeats - 1) * best.period:
                best = Run(best.first, period, repeats)
        yield best
        first += best.repeats * best.period


def scan_layers[Carry](
    layers: Sequence[LayerSpec],
    body: Callable[[Carry, ScannedLayer], tuple[Carry, Records]],
    carry: Carry,
    *,
    part: range | None = None,
    remat: Remat = "none",
) -> tuple[Carry, list[Records]]:
    """Runs `body` for each layer in order.

    Args:
        layers: The layers of the model.
        body: Takes the carry and a layer, and returns the next carry and the layer's records.
        carry: The input of the first layer.
        part: The consecutive layers to run, if not all.
        remat: With `layers`, a backward pass keeps only the carry before each layer, and runs the layer again. With
            `nested` it keeps that before each repeat of a pattern, and runs most layers a third time.

    Returns:
        The last carry, and the records of each run. Each name's arrays are stacked over the layers that kept one.
    """
    all_records = []
    for run in repeating_runs(layers if part is None else layers[part.start : part.stop]):
        carry, records = _scan_run(layers, run, body=body, carry=carry, remat=remat)
        all_records.append(records)
    return carry, all_records


def _scan_run[Carry](
    layers: Sequence[LayerSpec],
    run: Run,
    *,
    body: Callable[[Carry, ScannedLayer], tuple[Carry, Records]],
    carry: Carry,
    remat: Remat,
) -> tuple[Carry, Records]:
    pattern = layers[run.first : run.first + run.period]
    end = run.first + run.period * run.repeats
    counters = [_counters(layers, pattern, spec) for spec in pattern]
    growing = {_REPEAT, *(counter for own_counters in counters for counter in own_counters if counter.stride)}

    def run_layer(spec: LayerSpec, carry: Carry, index: LayerIndex) -> tuple[Carry, Records]:
        return body(carry, ScannedLayer(spec, index, covers=range(spec.index, end, run.period)))

    def values_at(repeat: Array) -> _Values:
        return {counter: counter.start + repeat * counter.stride for counter in sorted(growing)}

    # The indices are carried rather than sliced from a table, so that they are ready before an iteration's first
    # kernel. All come from one number, so that XLA updates them in one launch. The barrier keeps it from deriving them
    # from the loop's own counter after all.
    def run_pattern(state: tuple[Carry, _Values], _: None) -> tuple[tuple[Carry, _Values], Records]:
        carry, values = state
        kept: dict[str, list[Array]] = {}
        for spec, own_counters in zip(pattern, counters, strict=True):
            index = LayerIndex(*(values.get(counter, jnp.int32(counter.start)) for counter in own_counters))
            layer: Callable[..., tuple[Carry, Records]] = functools.partial(run_layer, spec)
            carry, records = (layer if remat == "none" else jax.checkpoint(layer))(carry, index)
            for name, array in records.items():
                kept.setdefault(name, []).append(array)
        stacked = {name: jnp.stack(arrays) for name, arrays in kept.items()}
        return (carry, lax.optimization_barrier(values_at(values[_REPEAT] + 1))), stacked

    iteration: Callable[..., Any] = jax.checkpoint(run_pattern) if remat == "nested" and run.period > 1 else run_pattern
    # Not unrolled: on an H100 that makes the decode step slower, by 3% at a factor of 4.
    (carry, _), records = lax.scan(iteration, (carry, values_at(jnp.int32(0))), length=run.repeats)
    return carry, {name: array.reshape(-1, *array.shape[2:]) for name, array in records.items()}


def _counters(layers: Sequence[LayerSpec], pattern: Sequence[LayerSpec], spec: LayerSpec) -> list[_Counter]:
    """Returns the counters of a `LayerIndex`, in its order. A layer without an indexer repeats the cache's."""
    first_cache, first_indexer = _group_indices(layers, spec)
    group = [other for other in pattern if other.ratio == spec.ratio]
    layer = _Counter(spec.index, len(pattern))
    cache = _Counter(first_cache, sum(_cache_owner(other) == other.index for other in group))
    indexer = _Counter(first_indexer, sum(other.has_indexer for other in group))
    return [layer, cache, indexer if spec.has_indexer else cache]


def _group_indices(layers: Sequence[LayerSpec], spec: LayerSpec) -> tuple[int, int]:
    """Counts the caches before the one that `spec` reads, and the indexers before its own, in its cache group."""
    earlier = [other for other in layers[: spec.index] if other.ratio == spec.ratio]
    cache_owners = [other for other in earlier if _cache_owner(other) == other.index]
    caches = sum(other.index < _cache_owner(spec) for other in cache_owners)
    indexers = sum(other.has_indexer for other in earlier)
    return caches, indexers


def _cache_owner(spec: LayerSpec) -> int:
    """Returns the layer whose cache `spec` reads. A layer with only a sliding window reads its own."""
    return spec.index if spec.kv_source is None else spec.kv_source


def _kind(spec: LayerSpec) -> Hashable:
    """Returns what two layers must have in common to share one traced body.

    The router is no part of it, because the routing kernel tells a hash layer by its index. An Engram layer shares
    its body with no other, because its table is an array of its own.
    """
    if spec.engram:
        return spec.index
    selection = (spec.is_sparse, spec.has_indexer, spec.makes_candidates, spec.uses_candidates)
    return (spec.ratio, spec.overlap, spec.has_compressor, selection, spec.rope)
