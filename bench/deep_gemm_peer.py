"""DeepGEMM as a peer for the dense GEMMs with FP8 activations, on the same values and with its default tuning.

Needs PyTorch 2.11, nvcc, `sgl-deep-gemm==0.1.4.post1` and `apache-tvm-ffi==0.1.11`. Its inputs are quantised
beforehand, as ours are, with their scales already in the layout that it wants.
"""

from collections.abc import Callable
from typing import Any

import deep_gemm
import jax
import torch

from bench import timing
from pallas_kernels import gemm

_BLOCK = 128


def _tensor(array: jax.Array) -> Any:
    return torch.from_dlpack(array.block_until_ready())


def _quantize(x: jax.Array) -> tuple[Any, Any]:
    blocks = _tensor(x).float().reshape(len(x), -1, _BLOCK)
    scales = torch.exp2(torch.ceil(torch.log2(blocks.abs().amax(-1).clamp(min=1e-4) / 448)))
    codes = (blocks / scales[..., None]).to(torch.float8_e4m3fn).reshape(len(x), -1)
    return codes, scales.T.contiguous().T


@jax.jit
def _unpack(stack: gemm.Weight, layer: int) -> Any:
    return gemm.unpack(jax.tree.map(lambda leaf: leaf[layer, 0], stack))[:2]


def prepare(
    x: jax.Array, stack: gemm.Weight, *, calls: int, error_of: Callable[[jax.Array], float]
) -> tuple[float, timing.Timer]:
    """Returns DeepGEMM's error for layer 1 of an FP8 stack, and a timer for its first `calls` layers."""
    rows = _quantize(x)
    unpacked = (_unpack(stack, layer) for layer in range(calls))
    layers = [(_tensor(codes).view(torch.float8_e4m3fn), _tensor(scales)) for codes, scales in unpacked]
    outputs = [torch.empty(len(x), stack.shape[-2], dtype=torch.bfloat16, device="cuda") for _ in layers]

    def multiply() -> None:
        for weights, out in zip(layers, outputs, strict=True):
            deep_gemm.fp8_gemm_nt(rows, weights, out, compiled_dims="nk")

    multiply()
    torch.cuda.synchronize()
    error = error_of(jax.dlpack.from_dlpack(outputs[1][:, None]))

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        multiply()

    def run(repeats: int, _keep_alive: Any = multiply) -> None:
        for _ in range(repeats):
            graph.replay()
        torch.cuda.synchronize()

    return error, timing.Timer(run, calls)
