"""Humming as a peer for the MXFP4 experts' benchmark, on the same arrays, with bf16 activations and its default tuning.

Needs PyTorch 2.11 and `humming-kernels==0.1.21.post1`. It is given only the valid rows. The SwiGLU between its two
GEMMs is left out of its time, although our first GEMM includes it.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config

from bench import timing
from pallas_kernels import gemm

_ROW_LAYOUTS = ("indexed", "grouped_contiguous")


def _tensor(array: jax.Array) -> Any:
    return torch.from_dlpack(array.block_until_ready())


def _humming_layer(stack: gemm.Weight, index: int) -> HummingLayer:
    _, experts, n, k = stack.shape
    values, scales, _ = gemm.unpack(jax.tree.map(lambda leaf: leaf[index], stack))
    assert scales is not None
    layer = HummingLayer(n, k, {"quant_method": "mxfp4"}, num_experts=experts, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_tensors({"weight": _tensor(values), "weight_scale": _tensor(scales)})
    layer.transform()
    return layer


class Humming:
    """Runs both GEMMs of the routed experts in Humming. `w13` and `w2` are MXFP4 stacks of at least two layers."""

    def __init__(self, w13: gemm.Weight, w2: gemm.Weight, *, swiglu_limit: float) -> None:
        self._experts = w13.shape[1]
        self._swiglu_limit = swiglu_limit
        self._layers = [(_humming_layer(w13, index), _humming_layer(w2, index)) for index in range(w13.shape[0])]

    def prepare(
        self, x: jax.Array, sizes: np.ndarray, *, error_of: Callable[[jax.Array], float]
    ) -> list[tuple[float, timing.Timer]]:
        """Returns an error and a timer for each of Humming's two row layouts.

        Args:
            x: The valid rows, sorted by expert.
            sizes: The rows of each expert.
            error_of: Measures the error of a result for layer 1.
        """
        return [self._prepare(x, sizes, layout=layout, error_of=error_of) for layout in _ROW_LAYOUTS]

    def _options(self, layer: HummingLayer, expert_of_row: Any, layout: str) -> dict[str, Any]:
        config = get_heuristics_config(layer.humming_config, len(expert_of_row), gemm_type=layout)
        _, *tensors = generate_moe_tensors(expert_of_row[:, None], self._experts, layout, config["block_shape"][0])
        names = ("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded")
        return dict(zip(names, tensors, strict=True), compute_config={"gemm_type": layout}, tuning_config=config)

    def _prepare(
        self, x: jax.Array, sizes: np.ndarray, *, layout: str, error_of: Callable[[jax.Array], float]
    ) -> tuple[float, timing.Timer]:
        layers = self._layers
        limit = self._swiglu_limit
        expert_of_row = torch.arange(self._experts).repeat_interleave(torch.from_numpy(sizes)).cuda()
        w13_options = self._options(layers[0][0], expert_of_row, layout)
        w2_options = self._options(layers[0][1], expert_of_row, layout)

        rows = _tensor(x)
        gate, up = layers[1][0](rows, **w13_options).float().chunk(2, -1)
        hidden = (torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)).bfloat16()
        got = layers[1][1](hidden, **w2_options)
        torch.cuda.synchronize()
        error = error_of(jax.dlpack.from_dlpack(got))

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = [(w13(rows, **w13_options), w2(hidden, **w2_options)) for w13, w2 in layers]

        def run(repeats: int, _keep_alive: Any = (layers, rows, hidden, w13_options, w2_options, outputs)) -> None:
            for _ in range(repeats):
                graph.replay()
            torch.cuda.synchronize()

        return error, timing.Timer(run, len(outputs))
