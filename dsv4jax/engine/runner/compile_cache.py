"""Keeps compiled programs on disk.

JAX's own cache is keyed by the lowered program, and lowering the kernels takes most of a start. This cache is keyed by
what goes into tracing instead, so a hit skips tracing and lowering too.
"""

import contextlib
import hashlib
import importlib
import importlib.metadata
import logging
import os
import pickle
import uuid
from collections.abc import Iterator
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

from pallas_kernels import toolchain

logger = logging.getLogger(__name__)

_ROOT = Path(__file__).parents[3]  # the folder that holds both packages

# The code that runs while a program is traced. Anything else can reach a program only through its description.
_TRACED_SOURCES = (
    "dsv4jax/cache/**/*.py",
    "dsv4jax/config/**/*.py",
    "dsv4jax/engine/device/**/*.py",
    "dsv4jax/engine/runner/lowering.py",
    "dsv4jax/engine/runner/programs.py",
    "dsv4jax/model/**/*.py",
    "dsv4jax/parallel/**/*.py",
    "pallas_kernels/**/*.py",
    "pallas_kernels/**/*.json",  # the tuning table
)

# The options of `jax.config` that change what is traced, or how it is compiled.
JAX_OPTIONS = (
    "jax_allow_f16_reductions",
    "jax_compiler_enable_remat_pass",
    "jax_cpu_collectives_implementation",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_disable_most_optimizations",
    "jax_enable_x64",
    "jax_high_dynamic_range_gumbel",
    "jax_memory_fitting_level",
    "jax_numpy_dtype_promotion",
    "jax_optimization_level",
    "jax_pallas_enable_debug_checks",
    "jax_pallas_poison_buffers",
    "jax_threefry_gpu_kernel_lowering",
    "jax_threefry_partitionable",
    "jax_use_hlo_logistic_lowering",
    "jax_use_shardy_partitioner",
)


def traced_files(root: Path = _ROOT) -> list[Path]:
    """Returns the source files that the compiled programs depend on."""
    return sorted(file for pattern in _TRACED_SOURCES for file in root.glob(pattern))


def cache_key(mesh: Mesh, description: str, root: Path = _ROOT) -> str:
    """Returns a digest of everything that can change a compiled program.

    Args:
        mesh: The devices that the programs run on.
        description: The model's and the engine's settings, with the compile options.
        root: The folder that holds the source code.
    """
    devices = list(mesh.devices.flat)
    environment = {
        "packages": {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")},
        "toolchain": toolchain.fingerprint() if devices[0].platform == "gpu" else None,
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
        "jax.config": [jax.config.values.get(name) for name in JAX_OPTIONS],
        "devices": [(device.id, device.device_kind, device.client.platform_version) for device in devices],
        # Hosts may share the folder, and each loads only what it has compiled for its own devices.
        "local devices": [device.id for device in mesh.local_devices],
    }
    digest = hashlib.sha256(repr((description, environment)).encode())
    for file in traced_files(root):
        digest.update(file.read_bytes())
    return digest.hexdigest()[:32]


@contextlib.contextmanager
def without_jax_cache() -> Iterator[None]:
    """Turns JAX's own persistent cache off, for programs that are to be saved here.

    An executable that JAX has loaded from its cache serialises again without its code, at least on a CPU. The file
    then loads without an error, and fails when it is run.
    """
    enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()  # JAX reads the option only once
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()


class CompileCache:
    """The programs of one `cache_key`, each in a file of its own. Processes can share the folder."""

    def __init__(self, folder: Path, mesh: Mesh, description: str):
        self._devices = list(mesh.devices.flat)
        self._folder = folder / cache_key(mesh, description)
        if self._devices[0].platform == "gpu":
            # This import tells XLA where Mosaic's runtime is. Tracing would make it, but a hit skips tracing.
            importlib.import_module("jax.experimental.mosaic.gpu")

    def load(self, name: str) -> jax.stages.Compiled | None:
        """Returns the program of this name, or None if it has to be compiled."""
        file = self._folder / f"{name}.pickle"
        if not file.exists():
            return None
        try:
            code, inputs, outputs = pickle.loads(file.read_bytes())
            return serialize_executable.deserialize_and_load(code, inputs, outputs, execution_devices=self._devices)
        except Exception as error:  # whatever is wrong with the file, compiling again mends it
            logger.warning("Compiling again, since %s does not load: %s", file, error)
            return None

    def save(self, name: str, executable: jax.stages.Compiled) -> None:
        """Writes a program in one move, so that no reader finds half of it. A failure only costs the next start."""
        file = self._folder / f"{name}.pickle"
        partial = file.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                partial.write_bytes(pickle.dumps(serialize_executable.serialize(executable)))
                partial.replace(file)
            finally:
                partial.unlink(missing_ok=True)
        except OSError as error:
            logger.warning("The next start will compile again, since %s cannot be written: %s", file, error)
