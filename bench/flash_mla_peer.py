"""FlashMLA as a peer for the attention benchmark, on the same arrays.

Needs PyTorch 2.11 and `tokenspeed-flashmla==1.0.0.post20260615`. Its scheduler metadata, and for prefill the bf16 copy
of the KV cache that it reads, are made outside the timed region.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flash_mla
import jax
import jax.numpy as jnp
import numpy as np
import torch

from bench import timing
from pallas_kernels.attention import Keys
from pallas_kernels.pools import LatentPool

PAGE = 64
WIDTH = 512

type _Call = Callable[[], Any]


def _tensor(array: Any) -> Any:
    return torch.from_dlpack(array.block_until_ready())


def _paged_cache(pool: LatentPool) -> Any:
    """Returns all layers of `pool` in FlashMLA's layout.

    Each page holds its rows and then their scales, and starts at a multiple of a row's 576 bytes.
    """
    data = _tensor(pool.data).view(-1, PAGE * 576)
    scales = _tensor(pool.scales).view(-1, PAGE * 8)
    pages = torch.cat([data, scales, scales[:, : -PAGE * 8 % 576]], 1)
    return pages[:, : PAGE * 584].view(torch.float8_e4m3fn).view(-1, PAGE, 1, 584)


def _indices(keys: Keys, offset: Any) -> Any:
    indices = _tensor(keys.indices)[:, None]
    return torch.where(indices >= 0, indices + offset, -1)


def _paged_indices(keys: Keys) -> Any:
    """Returns the keys' indices into `_paged_cache`, whose rows count on through the layers."""
    return _indices(keys, keys.layer * keys.pool.data.shape[1])


def _prefill_call(q: Any, window: Keys, compressed: Keys, sink: Any) -> _Call:
    sizes = [int(_tensor(keys.indices).max()) + 1 for keys in (window, compressed)]
    read = jax.jit(lambda keys, size: keys.pool.read(keys.layer, jnp.arange(size), jnp.bfloat16), static_argnums=1)
    rows = torch.cat([_tensor(read(window, sizes[0])), _tensor(read(compressed, sizes[1]))])[:, None]
    indices = torch.cat([_indices(window, 0), _indices(compressed, sizes[0])], -1)
    return lambda: flash_mla.flash_mla_sparse_fwd(q, rows, indices, WIDTH**-0.5, attn_sink=sink)[0]


class FlashMla:
    """Runs FlashMLA's sparse kernels. `pools` are the window's and the compressed one, which decode calls read."""

    def __init__(self, pools: Sequence[LatentPool]) -> None:
        self._pools = pools

    @functools.cached_property
    def _caches(self) -> list[Any]:
        return [_paged_cache(pool) for pool in self._pools]

    def _decode_call(
        self, q: Any, window: Keys, compressed: Keys | None, sink: Any, *, metadata: Any, pass_counts: bool
    ) -> _Call:
        caches = self._caches
        options = {"indices": _paged_indices(window), "attn_sink": sink, "is_fp8_kvcache": True}
        if compressed is not None:
            options["extra_k_cache"] = caches[1]
            options["extra_indices_in_kvcache"] = _paged_indices(compressed)
            if pass_counts:
                options["extra_topk_length"] = _tensor(compressed.counts)
        return lambda: flash_mla.flash_mla_with_kvcache(q[:, None], caches[0], None, None, WIDTH, metadata, **options)[
            0
        ]

    def prepare(
        self,
        input_sets: Sequence[tuple[Any, ...]],
        *,
        decode: bool,
        pass_counts: bool,
        error_of: Callable[[np.ndarray], float],
    ) -> tuple[float, timing.Timer]:
        """Returns FlashMLA's error, and a timer of one CUDA graph with a call for each input set.

        Args:
            input_sets: Each has the query, the window's keys, the compressed keys, the sinks and an unused rotation.
            decode: Whether to run the decode kernel, or else the prefill one.
            pass_counts: Whether the lists of compressed keys are partly empty, so that decoding needs their lengths.
            error_of: Measures the error of a result for the second input set.
        """
        metadata, _ = flash_mla.get_mla_metadata()
        make_call: Callable[..., _Call] = _prefill_call
        if decode:
            make_call = functools.partial(self._decode_call, metadata=metadata, pass_counts=pass_counts)
        calls = [
            make_call(_tensor(q), window, compressed, _tensor(sinks)[window.layer])
            for q, window, compressed, sinks, _ in input_sets
        ]
        error = error_of(calls[1]().float().cpu().numpy())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = [call() for call in calls]

        def run(repeats: int, _keep_alive: Any = (calls, outputs)) -> None:
            for _ in range(repeats):
                graph.replay()
            torch.cuda.synchronize()

        return error, timing.Timer(run, len(calls))
