"""The options with which the benchmark and the tests compile a gradient for a GPU."""

from typing import Any

from dsv4jax.engine.runner.xla_options import compile_options

GRADIENT_OPTIONS: dict[str, Any] = compile_options(graph_collectives=False) | {
    # XLA's default. Parallel branches could not share their temporaries.
    "xla_gpu_command_buffer_scheduling_mode": "LHS",
    # XLA's own GEMMs go to cuBLAS, and nothing is timed while it compiles, which would take minutes.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
}
