"""The devices' end of the moves between the KV cache and host memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import UInt32

from dsv4jax.engine.contract import BLOCKS_PER_LAUNCH, Move, Pool
from dsv4jax.engine.runner import bus
from dsv4jax.engine.runner.executor import Executor

# It changes with the order or the meaning of a block's words, since engines pass blocks to each other.
CACHE_FORMAT_VERSION = 1


class _Unfetched(NamedTuple):
    """One rank's part of an output of a read."""

    array: UInt32[jax.Array, "ranks*words"]
    dp_rank: int


class DeviceCacheIO:
    """The `CacheIO` of a mesh on one host. Every rank runs each program, but only the blocks meant cross the bus."""

    def __init__(self, executor: Executor):
        setup = executor.model.setup
        self._executor = executor
        self._devices = setup.mesh.devices  # a row for each DP rank
        self.words = {pool: executor.default_input(f"write_{pool}").shape[1] - 1 for pool in BLOCKS_PER_LAUNCH}
        most_words = max(per_launch * (1 + self.words[pool]) for pool, per_launch in BLOCKS_PER_LAUNCH.items())
        self._buffers = bus.SendBuffers(self._devices[0, 0], most_words)
        self.format = {
            "version": CACHE_FORMAT_VERSION,
            "dtype": setup.dtype.name,
            "quantize_cache": setup.quantize_cache,
            "drafting": executor.state.drafts is not None,
            "page_words": self.words["pages"],
            "window_block_words": self.words["window_blocks"],
            "slot_words": self.words["slots"],
        }

    def read(self, pool: Pool, moves: Sequence[Move]) -> list[Any]:
        blocks = np.full((len(self._devices), BLOCKS_PER_LAUNCH[pool]), -1, np.int32)
        lanes = []
        used = [0] * len(self._devices)
        for move in moves:
            lanes.append(used[move.dp_rank])
            blocks[move.dp_rank, lanes[-1]] = move.block
            used[move.dp_rank] += 1
        arrays = self._executor.run(f"read_{pool}", blocks)
        return [_Unfetched(arrays[lane], move.dp_rank) for lane, move in zip(lanes, moves, strict=True)]

    def fetch(self, blocks: Sequence[Any]) -> list[UInt32[np.ndarray, "words"]]:
        fetched = iter(bus.to_host([self._shard(*block) for block in blocks if isinstance(block, _Unfetched)]))
        return [next(fetched) if isinstance(block, _Unfetched) else block for block in blocks]

    def stage(self, pool: Pool, moves: Sequence[Move]) -> jax.Array:
        # The other ranks get the padding that is on their devices already.
        padding = self._executor.default_input(f"write_{pool}")
        shards = {shard.device: shard.data for shard in padding.addressable_shards}
        with self._buffers.borrow() as buffer:
            rows = buffer[: BLOCKS_PER_LAUNCH[pool] * (1 + self.words[pool])].reshape(BLOCKS_PER_LAUNCH[pool], -1)
            rows[:, 0] = -1
            for row, move in zip(rows, moves, strict=False):
                row[0] = move.block
                row[1:] = move.host.words.view(np.int32)
            sent = {device: jax.device_put(rows, device) for device in self._devices[moves[0].dp_rank]}
            jax.block_until_ready(list(sent.values()))
        return jax.make_array_from_single_device_arrays(padding.shape, padding.sharding, list((shards | sent).values()))

    def write(self, pool: Pool, staged: jax.Array) -> None:
        self._executor.run(f"write_{pool}", staged)

    def _shard(self, array: jax.Array, dp_rank: int) -> jax.Array:
        device = self._devices[dp_rank, 0]  # each device of a tensor group holds the rank's whole KV cache
        return next(shard.data for shard in array.addressable_shards if shard.device == device)
