import functools
import gc
import os
import shutil
from pathlib import Path

import pytest

QUICK_TO_COMPILE = (
    # XLA's newer emitters set up a compiler for each fusion, which on models this small doubles the time to compile.
    # JAX 0.12 has no others, and ignores this.
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
    "--xla_cpu_parallel_codegen_split_count=1",  # the tests' workers already fill the cores
    # These two apply under the fixture `optimised`.
    "--xla_backend_optimization_level=1",
    "--xla_llvm_disable_expensive_passes=true",
)

# With the CUDA plugin installed and no driver, JAX would log a stack trace before it settles on the CPU.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # most of the suite's time goes on compiling
    os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_TO_COMPILE))
    # One cache for both workers and every command that a test starts. It also makes a second run much quicker.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each command that a test starts would compile JAX's source again
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Compilers allocate many small objects, and each step maps its temporaries afresh, which huge pages make cheaper.
# This reaches the workers and the commands that tests start.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=4000:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1")
gc.set_threshold(50_000)  # so does tracing, and by default Python looks for cycles after every 700


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import jax

        if jax.default_backend() != "gpu":
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="module")
def optimised():
    """For modules that run their programs for longer than they compile them."""
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="session")
def release_data():
    """A folder of DeepSeek's real configs, tokenizer, headers and weight slices."""
    if "DSV4JAX_TEST_DATA" not in os.environ:
        pytest.skip("DSV4JAX_TEST_DATA does not name a folder of the release's files")
    return Path(os.environ["DSV4JAX_TEST_DATA"])


@pytest.fixture(scope="session")
def golden(tmp_path_factory):
    """Maps a case's name to its checkpoint, written on first use, and the reference program's results."""
    from tests.golden.case import Case

    return functools.cache(lambda name: Case(name, tmp_path_factory.mktemp(name)))
