"""A two-layer checkpoint that tests can edit before it is written."""

import json

import jax
import ml_dtypes
import numpy as np

from dsv4jax.checkpoint.assemble import assemble
from dsv4jax.checkpoint.layout import weight_specs
from dsv4jax.checkpoint.load import open_checkpoint
from pallas_kernels import gemm
from tests.golden import make_checkpoint
from tests.golden.case import HERE


def small_case(experts="mxfp4", **changes):
    case = json.loads((HERE / "tiny-fp8.json").read_text())
    case["config"] |= {"num_hidden_layers": 2, "compress_ratios": [4, 4], "n_routed_experts": 4, "hidden_size": 128}
    case["config"] |= {"moe_intermediate_size": 128, "num_nextn_predict_layers": 0, **changes}
    return case | {"experts": experts}


def write(folder, edit=lambda tensors: None, **options):
    case = small_case(**options)
    tensors = make_checkpoint.Checkpoint(case).build()
    edit(tensors)
    make_checkpoint.write_shard(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(case["config"]))
    return tensors


def expand(tensors, name):
    """A release's matrix as float32, worked out apart from the library."""
    w = tensors[f"{name}.weight"]
    if w.dtype == ml_dtypes.float8_e4m3fn:
        return w.astype(np.float32) * np.kron(tensors[f"{name}.scale"].astype(np.float32), np.ones((128, 128)))
    codes = np.stack([w.view(np.uint8) & 15, w.view(np.uint8) >> 4], -1).reshape(len(w), -1)
    values = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, np.float32(-1), np.float32(1))
    if f"{name}.scale" in tensors:
        return values * np.repeat(tensors[f"{name}.scale"].astype(np.float32), 32, 1)
    scales = np.repeat(tensors[f"{name}.weight_scale"].astype(np.float32), 16, 1)
    return values * scales * tensors[f"{name}.weight_scale_2"]


def load_some(folder, *paths, mesh=1):
    """Opens a checkpoint as `load` does, and then loads only some weights, which saves compiling for the others."""
    setup, source, _ = open_checkpoint(folder, mesh, "bfloat16", True, "xla")
    specs = [spec for spec in weight_specs(setup.config) if spec.path in paths]
    return assemble(specs, source, setup.mesh, setup.dtype)


def dequantized(weight):
    """A loaded weight as float32, by way of the host."""
    return np.asarray(jax.jit(gemm.dequantize)(jax.device_get(weight)))
