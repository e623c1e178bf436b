"""FlashMLA on the attention benchmark's own inputs.

Needs PyTorch 2.11 and `tokenspeed-flashmla==1.0.0.post20260615`. Its scheduler metadata, and for prefill the bf16 copy
of the cache that it reads, are made outside the timed region.
"""

import functools
from collections.abc import Callable
from typing import Any

import flash_mla
import jax
import jax.numpy as jnp
import torch

from bench import attention_cases, timing
from bench.attention_cases import ROWS, WIDTH, Case
from pallas_kernels.attention import Keys

PAGE = 64


def _tensor(array: Any) -> Any:
    return torch.from_dlpack(array.block_until_ready())


@functools.cache
def _paged_caches() -> list[Any]:
    """Each page holds its rows and then their scales, and starts at a multiple of a row's 576 bytes."""
    caches = []
    for pool in attention_cases.pools():
        data, scales = _tensor(pool.data).view(-1, PAGE * 576), _tensor(pool.scales).view(-1, PAGE * 8)
        pages = torch.cat([data, scales, scales[:, : -PAGE * 8 % 576]], 1)
        caches.append(pages[:, : PAGE * 584].view(torch.float8_e4m3fn).view(-1, PAGE, 1, 584))
    return caches


def _rows(keys: Keys, offset: Any) -> Any:
    indices = _tensor(keys.indices)[:, None]
    return torch.where(indices >= 0, indices + offset, -1)


def _decode(case: Case, metadata: Any, q: Any, window: Keys, compressed: Keys | None, sink: Any) -> Callable[[], Any]:
    caches = _paged_caches()
    options = {"indices": _rows(window, window.layer * ROWS), "attn_sink": sink, "is_fp8_kvcache": True}
    if compressed is not None:
        options |= {"extra_k_cache": caches[1], "extra_indices_in_kvcache": _rows(compressed, compressed.layer * ROWS)}
        options |= {"extra_topk_length": _tensor(compressed.counts)} if case.counts else {}
    return lambda: flash_mla.flash_mla_with_kvcache(q[:, None], caches[0], None, None, WIDTH, metadata, **options)[0]


def _prefill(q: Any, window: Keys, compressed: Keys, sink: Any) -> Callable[[], Any]:
    sizes = [int(_tensor(keys.indices).max()) + 1 for keys in (window, compressed)]
    read = jax.jit(lambda keys, size: keys.pool.read(keys.layer, jnp.arange(size), jnp.bfloat16), static_argnums=1)
    rows = torch.cat([_tensor(read(window, sizes[0])), _tensor(read(compressed, sizes[1]))])[:, None]
    indices = torch.cat([_rows(window, 0), _rows(compressed, sizes[0])], -1)
    return lambda: flash_mla.flash_mla_sparse_fwd(q, rows, indices, WIDTH**-0.5, attn_sink=sink)[0]


def prepare(case: Case) -> tuple[float, timing.Timer]:
    """FlashMLA's error against the float32 reference, and a timer of its calls in one CUDA graph."""
    sets, (metadata, _) = attention_cases.input_sets(case), flash_mla.get_mla_metadata()
    make = functools.partial(_decode, case, metadata) if case.phase == "decode" else _prefill
    calls = [make(_tensor(q), window, others, _tensor(sinks)[window.layer]) for q, window, others, sinks, _ in sets]
    error = attention_cases.error(case, calls[1]().float().cpu().numpy())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [call() for call in calls]

    def run(repeats: int, _keep_alive: Any = (calls, outputs)) -> None:
        for _ in range(repeats):
            graph.replay()
        torch.cuda.synchronize()

    return error, timing.Timer(run, len(calls))
