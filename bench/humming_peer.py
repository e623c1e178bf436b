"""Humming on the MXFP4 benchmark's own inputs, with bf16 activations and its default tuning.

Needs PyTorch 2.11 and `humming-kernels==0.1.21.post1`. It is given only the valid rows, and the SwiGLU between its two
products, which our first product includes, is left out of its time.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config

from bench import gemm_cases, timing
from bench.gemm_cases import HIDDEN, INNER, LIMIT, LOCAL_EXPERTS, Case
from pallas_kernels import gemm

LAYERS = 4


def _tensor(array: jax.Array) -> Any:
    return torch.from_dlpack(array.block_until_ready())


@functools.cache
def _layer(index: int, n: int, k: int) -> HummingLayer:
    w = jax.tree.map(lambda leaf: leaf[index], gemm_cases.weight("mxfp4", LOCAL_EXPERTS, n, k))
    values, scales, _ = gemm.unpack(w)
    assert scales is not None
    layer = HummingLayer(n, k, {"quant_method": "mxfp4"}, num_experts=LOCAL_EXPERTS, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_tensors({"weight": _tensor(values), "weight_scale": _tensor(scales)})
    layer.transform()
    return layer


def _options(layer: HummingLayer, experts: Any, layout: str) -> dict[str, Any]:
    config = get_heuristics_config(layer.humming_config, len(experts), gemm_type=layout)
    _, *tensors = generate_moe_tensors(experts[:, None], LOCAL_EXPERTS, layout, config["block_shape"][0])
    names = ("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded")
    return dict(zip(names, tensors, strict=True), compute_config={"gemm_type": layout}, tuning_config=config)


def _prepare(case: Case, layout: str) -> tuple[float, timing.Timer]:
    sizes = jnp.asarray(case.sizes())
    experts = torch.arange(LOCAL_EXPERTS).repeat_interleave(torch.from_numpy(case.sizes())).cuda()
    x, shapes = gemm_cases.inputs(case)[: len(experts)], ((2 * INNER, HIDDEN), (HIDDEN, INNER))
    layers = [[_layer(index, *shape) for shape in shapes] for index in range(LAYERS)]
    first, second = (_options(layer, experts, layout) for layer in layers[0])

    rows = _tensor(x)
    gate, up = layers[1][0](rows, **first).float().chunk(2, -1)
    hidden = (torch.nn.functional.silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)).bfloat16()
    got = layers[1][1](hidden, **second)
    torch.cuda.synchronize()
    w13, w2 = (gemm_cases.weight("mxfp4", LOCAL_EXPERTS, *shape) for shape in shapes)
    exact = gemm.grouped_matmul(x.astype(jnp.float32), w13, 1, sizes, swiglu_limit=LIMIT, backend="xla")
    error = timing.relative_error(jax.dlpack.from_dlpack(got), gemm.grouped_matmul(exact, w2, 1, sizes, backend="xla"))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = [(w13(rows, **first), w2(hidden, **second)) for w13, w2 in layers]

    def run(repeats: int, _keep_alive: Any = (rows, hidden, first, second, outputs)) -> None:
        for _ in range(repeats):
            graph.replay()
        torch.cuda.synchronize()

    return error, timing.Timer(run, len(outputs))


def prepare(case: Case) -> list[tuple[float, timing.Timer]]:
    """For each of Humming's two row layouts, its error against the float32 reference and a timer."""
    return [_prepare(case, layout) for layout in ("indexed", "grouped_contiguous")]
