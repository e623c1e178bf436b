"""The device mesh, and the one table of what is split over it."""

import math
import re
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from dsv4jax.config import Config

EXPERT, TENSOR = "expert", "tensor"
DEVICES = (EXPERT, TENSOR)

# Along `expert`, a group of devices owns some requests; each of its devices has their whole cache.
BY_REQUEST = PartitionSpec(EXPERT)
BY_CACHE_ROW = PartitionSpec(None, EXPERT)  # [layers, rows, ...]
BY_EXPERT = PartitionSpec(DEVICES)
_ROWS, _COLUMNS = PartitionSpec(None, TENSOR), PartitionSpec(None, None, TENSOR)  # of [layers, rows, columns]
_WEIGHTS = {  # the first match counts
    "ffn.w13": PartitionSpec(None, DEVICES),  # [layers, places, ...]
    "ffn.w2": PartitionSpec(None, DEVICES),
    "attn.wq_b.lora_a": PartitionSpec(),
    "attn.wq_b": _ROWS,
    "attn.attn_sink": _ROWS,
    "attn.wo_a": _ROWS,  # its groups
    "attn.wo_b.lora_b": PartitionSpec(),
    "attn.wo_b": _COLUMNS,
    "head.lora_a": PartitionSpec(),
    "head": _ROWS,
    "embed": PartitionSpec(TENSOR),
}
_BLOCK = 128  # packed matrices split only between whole blocks


def partition_spec(path: str, ndim: int | None = None) -> PartitionSpec:
    """How the weight at `path`, or an array of `ndim` axes in it, is split. What the table omits is on every device."""
    spec = next((spec for name, spec in _WEIGHTS.items() if f".{name}." in f".{path}."), PartitionSpec())
    return PartitionSpec(*spec[:ndim])


def partition_specs(model: Any) -> Any:
    """A tree like `model` with each array's `PartitionSpec`."""
    return jax.tree.map_with_path(
        lambda path, leaf: partition_spec(jax.tree_util.keystr(path, simple=True, separator="."), leaf.ndim), model
    )


def put(array: np.ndarray | jax.Array, sharding: NamedSharding) -> jax.Array:
    """Every host passes the same array. `device_put` would check that with a collective."""
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)


def parse_mesh(mesh: int | str) -> tuple[int, int]:
    """The lengths of `expert` and `tensor`, from 8 or "2x4"."""
    if type(mesh) not in (int, str) or not (match := re.fullmatch(r"([1-9]\d{0,5})(?:x([1-9]\d{0,5}))?", str(mesh))):
        raise ValueError(f"mesh must be a positive device count, expert x tensor as in 2x4, or a Mesh, not {mesh!r}")
    return int(match[1]), int(match[2] or 1)


def tensor_sizes(config: Config) -> list[int]:
    """Into how many parts the heads and the vocabulary can be split."""
    widths = config.num_attention_heads * config.head_dim, config.o_groups * config.o_lora_rank
    parts = math.gcd(config.o_groups, config.vocab_size, *(w // _BLOCK if w % _BLOCK == 0 else 1 for w in widths))
    return [n for n in range(1, parts + 1) if parts % n == 0]


def check_divides(config: Config, groups: int, tensor: int = 1) -> None:
    experts, devices = config.n_routed_experts, groups * tensor
    if experts % devices:
        sizes = [n for n in range(1, experts + 1) if experts % n == 0]
        raise ValueError(f"{devices} devices do not divide {experts} experts; these counts do: {sizes}")
    if tensor not in tensor_sizes(config):
        meshes = ", ".join(f"{devices // n}x{n}" for n in tensor_sizes(config) if devices % n == 0)
        raise ValueError(f"a tensor axis of {tensor} does not divide the heads and vocabulary; these do: {meshes}")


def make_mesh(mesh: int | str | Mesh, config: Config) -> Mesh:
    """An `expert` x `tensor` mesh of the given size, or over the devices of a given mesh."""
    if isinstance(mesh, Mesh):
        if sum(size > 1 for name, size in mesh.shape.items() if name != TENSOR) > 1:
            raise ValueError(f"only one axis beside {TENSOR} can be longer than 1, but the mesh is {dict(mesh.shape)}")
        tensor, grid = mesh.shape.get(TENSOR, 1), mesh.devices
        devices = list((np.moveaxis(grid, mesh.axis_names.index(TENSOR), -1) if tensor > 1 else grid).flat)
    else:
        groups, tensor = parse_mesh(mesh)
        if len(devices := jax.devices()[: (count := groups * tensor)]) < count:
            platform = devices[0].platform
            hint = f"; set JAX_NUM_CPU_DEVICES={count} to simulate them" if platform == "cpu" else ""
            raise ValueError(f"the mesh needs {count} devices, and JAX has {len(devices)} ({platform}){hint}")
    if len(owners := {device.process_index for device in devices}) not in (1, jax.process_count()) or (
        jax.process_index() not in owners
    ):
        raise ValueError(f"the mesh must span every host or this one alone, and its devices are on {sorted(owners)}")
    check_divides(config, len(devices) // tensor, tensor)
    return Mesh(np.array(devices).reshape(-1, tensor), DEVICES)
