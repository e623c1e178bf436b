"""The device mesh, and the one table of what is split over it."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from dsv4jax.config import Config

EXPERT, TENSOR = "expert", "tensor"

# Along `expert`, a device owns some requests and some experts.
BY_REQUEST = PartitionSpec(EXPERT)
BY_CACHE_ROW = PartitionSpec(None, EXPERT)  # [layers, rows, ...]
BY_EXPERT = PartitionSpec(EXPERT)
_WEIGHTS = {
    "ffn.w13": PartitionSpec(None, *BY_EXPERT),  # [layers, places, ...]
    "ffn.w2": PartitionSpec(None, *BY_EXPERT),
}


def weight_spec(path: str) -> PartitionSpec:
    """How the weight at `path`, or any array inside it, is split. What the table omits is on every device."""
    return next((spec for name, spec in _WEIGHTS.items() if f".{name}." in f".{path}."), PartitionSpec())


def weight_specs(model: Any) -> Any:
    """A tree like `model` with each array's `PartitionSpec`."""
    return jax.tree.map_with_path(
        lambda path, _: weight_spec(jax.tree_util.keystr(path, simple=True, separator=".")), model
    )


def check_divides(config: Config, devices: int) -> None:
    if (experts := config.n_routed_experts) % devices:
        sizes = [n for n in range(1, experts + 1) if experts % n == 0]
        raise ValueError(f"{devices} devices do not divide {experts} experts; these counts do: {sizes}")


def make_mesh(mesh: int | Mesh, config: Config) -> Mesh:
    """An `expert` x `tensor` mesh from a device count, or over the devices of a given mesh."""
    if isinstance(mesh, Mesh):
        split = [name for name, size in mesh.shape.items() if size > 1]
        if len(split) > 1 or TENSOR in split:
            raise ValueError(f"only the {EXPERT} axis can be longer than 1, but the mesh is {dict(mesh.shape)}")
        devices = list(mesh.devices.flat)
    else:
        if type(mesh) is not int or mesh < 1:
            raise ValueError(f"mesh must be a positive device count or a jax.sharding.Mesh, not {mesh!r}")
        devices = jax.devices()[:mesh]
        if len(devices) < mesh:
            platform = devices[0].platform
            hint = f"; set JAX_NUM_CPU_DEVICES={mesh} to simulate them" if platform == "cpu" else ""
            raise ValueError(f"the mesh needs {mesh} devices, and JAX has {len(devices)} ({platform}){hint}")
    check_divides(config, len(devices))
    return Mesh(np.array(devices).reshape(-1, 1), (EXPERT, TENSOR))
