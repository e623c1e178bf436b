"""The options with which XLA compiles the engine's programs for a GPU."""

import jax

_GRAPH_COMMANDS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL"

_FROM_JAX_0_12: dict[str, str | bool] = {
    # Temporaries would go to NCCL's memory. Without preallocation that is a second pool, which is outside the memory
    # budget and is not returned to the driver in sleep.
    "xla_gpu_temp_buffer_use_collective_color": False,
    # XLA's own all-reduce kernel would run between processes too, which needs that memory.
    "xla_gpu_unsupported_use_cross_host_one_shot_kernel": "",
}


def compile_options(graph_collectives: bool, *, one_graph: bool = False) -> dict[str, str | bool]:
    """Returns the argument of `Lowered.compile` for a GPU. Programs for a CPU are compiled without options.

    Args:
        graph_collectives: Whether NCCL's collectives are captured in the CUDA graphs. If not, each collective ends a
            graph and is launched by the host, which is XLA's default.
        one_graph: Whether the loops over layers are unrolled into the graph, so that dependent launch goes on from one
            turn into the next. Otherwise the host replays the graph of a loop's body, which is as fast without that.
    """
    commands = _GRAPH_COMMANDS + (",COLLECTIVES" if graph_collectives else "") + (",WHILE" if one_graph else "")
    return {
        "xla_gpu_enable_command_buffer": commands,
        **({"xla_gpu_command_buffer_unroll_loops": True} if one_graph else {}),
        # Kernels that share no buffer become parallel branches: the shared expert runs beside the router, for one.
        "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
        # XLA's own fusions here are tiny, and timing their variants would only slow the start.
        "xla_gpu_experimental_enable_fusion_autotuner": False,
        # The first pass counts a pool that a kernel updates in place twice, and would recompute values to make room.
        # The second turns slices into copies that the host issues, between two graphs.
        "xla_disable_hlo_passes": "rematerialization,dynamic-slice-annotator",
        # A kernel that reads its input through such a fusion cuts the graph in two.
        "xla_gpu_enable_dynamic_slice_fusion": False,
        # Hosts would have to compile at the same time, and one may find its programs in the compile cache.
        "xla_gpu_shard_autotuning": False,
        **(_FROM_JAX_0_12 if jax.__version_info__ >= (0, 12) else {}),
    }
