"""Compiled programs on disk.

JAX's own cache is keyed by the lowered program, and lowering the kernels takes most of a start. This one is keyed by
the source code and the settings, so a hit skips tracing too.
"""

import hashlib
import importlib.metadata
import logging
import os
import pickle
from collections.abc import Hashable
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.sharding import Mesh

import pallas_kernels

logger = logging.getLogger(__name__)

_PACKAGES = (Path(__file__).parents[2], Path(pallas_kernels.__file__).parent)


class CompileCache:
    def __init__(self, folder: Path, mesh: Mesh, description: str):
        self._devices = list(mesh.devices.flat)
        if self._devices[0].platform == "gpu":
            # Tells XLA where Mosaic's runtime is. Tracing would import it, but a hit skips tracing.
            importlib.import_module("jax.experimental.mosaic.gpu")
        compilers = sorted(
            f"{package.name} {package.version}"
            for package in importlib.metadata.distributions()
            if package.name and package.name.startswith(("jax", "triton", "flax"))
        )
        devices = [(d.id, d.device_kind, d.client.platform_version) for d in self._devices]
        digest = hashlib.sha256(repr((description, compilers, devices)).encode())
        for file in sorted(f for package in _PACKAGES for kind in ("*.py", "*.json") for f in package.rglob(kind)):
            digest.update(file.read_bytes())
        self._folder = folder / digest.hexdigest()[:32]

    def load(self, key: Hashable) -> jax.stages.Compiled | None:
        file = self._file(key)
        if not file.exists():
            return None
        try:
            code, inputs, outputs = pickle.loads(file.read_bytes())
            return serialize_executable.deserialize_and_load(code, inputs, outputs, execution_devices=self._devices)
        except Exception as error:  # whatever is wrong with the file, compiling again mends it
            logger.warning("Compiling again, since %s does not load: %s", file, error)
            return None

    def save(self, key: Hashable, executable: jax.stages.Compiled) -> None:
        file = self._file(key)
        partial = file.with_suffix(f".{os.getpid()}.partial")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(pickle.dumps(serialize_executable.serialize(executable)))
            partial.replace(file)
        except OSError as error:
            logger.warning("The next start will compile again, since %s cannot be written: %s", file, error)

    def _file(self, key: Hashable) -> Path:
        return self._folder / f"{program_name(key)}.pickle"


def program_name(key: Hashable) -> str:
    return "_".join(map(str, key)) if isinstance(key, tuple) else str(key)
