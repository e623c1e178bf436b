"""The real checkpoints' tensor lists, by shapes alone."""

import csv
import json
from pathlib import Path

import jax
import numpy as np
import pytest

from dsv4jax.checkpoint.layout import weight_specs
from dsv4jax.checkpoint.load import check_tensors, make_context
from dsv4jax.checkpoint.packing import Packing
from dsv4jax.checkpoint.safetensors import Tensor
from dsv4jax.config import FLASH, PRO, Config
from dsv4jax.cost import GPUS, CostModel


def read_config(release_data, name):
    return Config.from_json(json.loads((release_data / f"configs/DeepSeek-V4-{name}/config.json").read_text()))


def read_list(release_data, name):
    tensors = {}
    with (release_data / f"headers/{name}-derived.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            for expert in range(int(row["count"])):
                name = row["name"].format(e=expert, b=expert)
                tensors[name] = Tensor(name, row["dtype"], tuple(json.loads(row["shape"])), Path(), 0)
    return tensors


def bytes_per_device(setup, stored):
    """Adds up the arrays that `assemble` would make, packed by the kernels' own code."""
    total = 0
    for spec in weight_specs(setup.config):
        if spec.kind in ("matrix", "embedding"):
            format = stored.format(spec) if spec.kind == "matrix" else "dense"
            weight = Packing.of(spec, format, mesh=setup.mesh, dtype=setup.dtype, slots=spec.experts).stacked
            total += sum(np.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(weight))
        else:
            total += 4 * len(spec.layers) * np.prod(spec.layer_shape)
    return total


@pytest.mark.parametrize(
    ("config", "listing", "count", "gigabytes"),
    [
        ("Flash", "flash", 69187, 27.82),
        ("Flash-0731", "flash-0731", 72317, 29.07),
        ("Flash-NVFP4", "flash-nvfp4", 135235, 28.90),
        ("Pro", "pro", 145116, 133.50),
    ],
)
def test_every_real_tensor_fits_the_model(release_data, config, listing, count, gigabytes):
    setup, tensors = (
        make_context(read_config(release_data, config), 8, "bfloat16", True, "xla"),
        read_list(release_data, listing),
    )
    stored = check_tensors(setup, tensors)  # raises for a tensor that is missing, misshapen or left over
    assert len(tensors) == count
    assert bytes_per_device(setup, stored) / 1e9 == pytest.approx(gigabytes, rel=0.005)
    costs = CostModel(setup.config, GPUS["H100"], 8, stored.format(next(s for s in weight_specs(FLASH) if s.experts)))
    assert costs.weight_bytes() / 1e9 == pytest.approx(gigabytes, rel=0.005)


def test_real_headers_map_too(release_data):
    headers = json.loads((release_data / "headers/flash-0731-real-headers.json").read_text())
    real = {name: Tensor(name, h["dtype"], tuple(h["shape"]), Path(h["shard"]), 0) for name, h in headers.items()}
    assert all(real[name].nbytes == np.diff(h["data_offsets"]) for name, h in headers.items())
    setup = make_context(read_config(release_data, "Flash-0731"), 8, "bfloat16", True, "xla")
    assert not check_tensors(setup, read_list(release_data, "flash-0731") | real).unused


@pytest.mark.parametrize(("name", "preset"), [("Flash", FLASH), ("Pro", PRO), ("Pro-NVFP4", PRO)])
def test_presets_are_the_real_configs(release_data, name, preset):
    real = read_config(release_data, name)
    assert real.override({"compress_ratios": real.ratios, "num_nextn_predict_layers": 0}) == preset
