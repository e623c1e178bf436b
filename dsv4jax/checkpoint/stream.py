"""The fast path of loading: many threads read pieces of the weights and send them, while the devices pack them.

A weight is cut into chunks, and each device's share of a chunk is a piece of some tens of megabytes. A reader thread
reads a piece from the files straight into its own staging buffer, sends it to the device, and waits for the transfer
before it reuses the buffer. The calling thread takes the chunks in order and launches the program that packs each,
without waiting for it. Those programs compile on further threads meanwhile.

Host memory is therefore the staging buffers, and as much again in XLA's pinned buffers, whatever the model's size. The
buffers are reused because the first touch of fresh memory can cost more than the read, above all in a virtual machine.
"""

import collections
import contextlib
import dataclasses
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from dsv4jax.checkpoint.layout import WeightSpec
from dsv4jax.checkpoint.packing import Packing, Stacked, allocate, compile_fill
from dsv4jax.checkpoint.source import Streamable
from dsv4jax.config.units import cdiv

_MIB = 2**20
_ALIGNMENT = 4096

type _Sent = dict[jax.Device, list[jax.Array]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamOptions:
    """The sizes of the pipeline. `bench.loading --probe` times others.

    Attributes:
        threads: How many pieces are read and sent at once.
        piece_bytes: Experts and tables are cut into pieces of at most this size. One expert or matrix is never cut.
        staging_bytes: There are fewer threads if their buffers would pass this size together.
        ahead_bytes: How much may wait on each device to be packed.
    """

    threads: int = 16
    piece_bytes: int = 40 * _MIB
    staging_bytes: int = 2048 * _MIB
    ahead_bytes: int = 768 * _MIB


@dataclasses.dataclass(frozen=True, kw_only=True)
class Piece:
    """One read. `indices` is as in `Streamable.read_into`, and each of `devices` gets a copy."""

    indices: range | None
    devices: tuple[jax.Device, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunk:
    """What one launch of `fill` packs.

    Attributes:
        position: The last argument of `fill`.
        pieces: The shares of this host's devices.
        new_weights: How many of the layer's weights, on all devices, no earlier chunk has held.
    """

    spec: WeightSpec
    packing: Packing
    layer: int
    position: tuple[int, int]
    pieces: tuple[Piece, ...]
    new_weights: int


class Staging:
    """One reused host buffer for each thread that asks."""

    def __init__(self, packings: Sequence[Packing]):
        self.buffer_bytes = max(packing.piece_bytes + len(packing.piece_arrays) * _ALIGNMENT for packing in packings)
        self._local = threading.local()

    def arrays(self, packing: Packing) -> list[np.ndarray]:
        """Returns arrays for one piece. The calling thread's next call returns the same memory."""
        if not hasattr(self._local, "buffer"):
            self._local.buffer = np.empty(self.buffer_bytes, np.uint8)
        arrays: list[np.ndarray] = []
        offset = 0
        for array in packing.piece_arrays:
            arrays.append(np.ndarray(array.shape, array.dtype, self._local.buffer, offset))
            offset += cdiv(arrays[-1].nbytes, _ALIGNMENT) * _ALIGNMENT
        return arrays


def stream(
    source: Streamable,
    weights: Sequence[tuple[WeightSpec, Packing]],
    *,
    options: StreamOptions,
    advance: Callable[[int], None],
) -> dict[str, Stacked]:
    """Loads matrices and embeddings onto their devices, and returns them by path once they are there.

    Args:
        weights: each with its packing for whole layers.
        advance: is told how many more weights, counted singly, have been sent.
    """
    chunks = plan_chunks(weights, options.piece_bytes)
    packings = tuple(dict.fromkeys(chunk.packing for chunk in chunks))
    staging = Staging(packings)
    threads = max(1, min(options.threads, options.staging_bytes // staging.buffer_bytes))

    def read_and_send(chunk: Chunk, piece: Piece) -> _Sent:
        arrays = staging.arrays(chunk.packing)
        source.read_into(chunk.spec, chunk.layer, piece.indices, arrays)
        return {device: send(arrays, device) for device in piece.devices}

    with _threads(threads, "read") as readers, _threads(min(os.cpu_count() or 1, 16), "compile") as compilers:
        programs = {packing: compilers.submit(compile_fill, packing) for packing in packings}
        # The weights are allocated before any piece, so that freed pieces leave no holes between them.
        loaded = dict(zip(packings, allocate(packings), strict=True))
        in_flight: collections.deque[tuple[Chunk, list[Future[_Sent]]]] = collections.deque()

        def pack_oldest() -> None:
            chunk, futures = in_flight.popleft()
            sent = {device: arrays for future in futures for device, arrays in future.result().items()}
            program = programs[chunk.packing].result()
            position = np.array(chunk.position, np.int32)
            loaded[chunk.packing] = program(loaded[chunk.packing], _join(chunk.packing, sent), position)
            advance(chunk.new_weights)

        for chunk in chunks:
            in_flight.append((chunk, [readers.submit(read_and_send, chunk, piece) for piece in chunk.pieces]))
            while sum(waiting.packing.piece_bytes for waiting, _ in in_flight) > options.ahead_bytes:
                pack_oldest()
        while in_flight:
            pack_oldest()
    return jax.block_until_ready({packing.path: weight for packing, weight in loaded.items()})


def plan_chunks(weights: Sequence[tuple[WeightSpec, Packing]], piece_bytes: int) -> list[Chunk]:
    """Cuts weights into chunks. The largest weight is first, since the other programs can compile while it loads."""
    chunks: list[Chunk] = []
    for spec, whole in sorted(weights, key=lambda weight: -weight[1].layers * weight[1].piece_bytes):
        packing = whole
        if whole.has_experts or (spec.over_vocabulary and whole.format == "dense"):
            finest = dataclasses.replace(whole, chunk_length=1)
            length = _chunk_length(finest.local_length, longest=piece_bytes // finest.piece_bytes)
            packing = dataclasses.replace(whole, chunk_length=length)
        chunks.extend(_chunks(spec, packing))
    return chunks


def send(arrays: Sequence[np.ndarray], device: jax.Device) -> list[jax.Array]:
    """Copies host arrays to a device. Once this returns, their memory may be overwritten."""
    if device.platform == "cpu":
        arrays = [array.copy() for array in arrays]  # this backend may adopt the memory rather than copy it
    return jax.block_until_ready(jax.device_put(list(arrays), device))


def _chunk_length(total: int, longest: int) -> int:
    """Chooses one length for all chunks, so that they share a program. It is near `longest`, and wastes the least."""
    if longest >= total:
        return total
    lengths = range(max(longest, 1), longest // 2, -1)
    return min(lengths, key=lambda length: cdiv(total, length) * length)


def _chunks(spec: WeightSpec, packing: Packing) -> Iterator[Chunk]:
    devices_by_start = collections.defaultdict(list)
    for device, index in packing.chunk_sharding.addressable_devices_indices_map(packing.shape).items():
        assert index is not None
        devices_by_start[index[0].start or 0].append(device)
    total = packing.local_length
    length = packing.chunk_length or total
    for index_in_stack, layer in enumerate(spec.layers):
        for covered in range(0, total, length):
            first = min(covered, total - length)  # the last chunk overlaps the one before, if it must
            pieces = []
            for start, devices in devices_by_start.items():
                indices = None if packing.chunk_length is None else range(start + first, start + first + length)
                pieces.append(Piece(indices=indices, devices=tuple(devices)))
            yield Chunk(
                spec=spec,
                packing=packing,
                layer=layer,
                position=(index_in_stack, first),
                pieces=tuple(pieces),
                new_weights=math.prod(packing.shape) // total * (first + length - covered),
            )


def _join(packing: Packing, sent: Mapping[jax.Device, Sequence[jax.Array]]) -> tuple[jax.Array, ...]:
    """Makes a chunk's arrays from the pieces on this host's devices."""
    sharding = packing.chunk_sharding
    devices = sharding.addressable_devices_indices_map(packing.shape)
    return tuple(
        jax.make_array_from_single_device_arrays(array.shape, sharding, [sent[device][i] for device in devices])
        for i, array in enumerate(packing.chunk_arrays)
    )


@contextlib.contextmanager
def _threads(count: int, name: str) -> Iterator[ThreadPoolExecutor]:
    """Yields a thread pool that drops its queue on the way out, so that an error ends loading promptly."""
    pool = ThreadPoolExecutor(count, thread_name_prefix=f"dsv4jax-{name}")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
