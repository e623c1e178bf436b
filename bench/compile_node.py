"""Compiles the engine's step for a node of 8 GPUs, on a machine that has none: `python -m bench.compile_node`.

It goes through JAX's real CUDA plugin and ptxas, as a first start on that node would, so it needs a `cuda` extra.
"""

import dataclasses
import time

import jax
import numpy as np
from absl import app, flags
from flax import nnx
from jax.experimental import topologies

from bench import compiled_step
from dsv4jax.checkpoint.activations import with_activations
from dsv4jax.checkpoint.assemble import assemble
from dsv4jax.checkpoint.layout import weight_specs
from dsv4jax.checkpoint.load import make_context
from dsv4jax.checkpoint.seeded import SeededWeights
from dsv4jax.config import FLASH, FLASH_41, Config
from dsv4jax.engine.buckets import plain_buckets
from dsv4jax.engine.runner.lowering import ProgramTracer, lower_step, starts_early
from dsv4jax.engine.runner.programs import build_programs, copy_programs
from dsv4jax.engine.runner.sizing import plan_limits
from dsv4jax.engine.runner.xla_options import compile_options
from dsv4jax.model.model import Model
from dsv4jax.parallel import DEFAULT_EXCHANGE
from dsv4jax.parallel.dispatch import DISPATCHERS
from pallas_kernels import toolchain
from pallas_kernels.backend import H100, RTX_PRO_6000, Backend

_BACKENDS = {"H100": Backend("pallas", H100), "RTX_PRO_6000": Backend("triton", RTX_PRO_6000)}
_NVLINKS = {"H100": 18, "RTX_PRO_6000": 0}
_FREE_BYTES = 50 * 10**9  # of a GPU, once Flash is loaded
# V4.1's layers that have kernels of their own, at its real sizes: a source at each ratio, one of them with Engram, and
# a layer that selects within the candidate pool.
_V41_LAYERS = {
    "num_hidden_layers": 3,
    "compress_ratios": [2, 1, 1],
    "kv_source_layer_ids": [0, 1],
    "index_source_layer_ids": [0, 1, 2],
    "candidate_source_layer_id": 1,
    "engram_layer_ids": [1],
    "engram_num_embeddings": [384_006_168],
    "num_nextn_predict_layers": 0,
}

_STEPS = flags.DEFINE_list(
    "steps",
    "H100/16,H100/4096,RTX_PRO_6000/16,RTX_PRO_6000/4096,v41/H100/16",
    "Each is a GPU, and the tokens of a DP rank. With v41/ before it, the model is V4.1.",
)
_MESH = flags.DEFINE_string("mesh", "8", "Of 8 devices: 8, 2x4 and so on.")
_EXCHANGE = flags.DEFINE_enum("exchange", DEFAULT_EXCHANGE, list(DISPATCHERS), "The form of the exchange.")
_CONTEXT_PARALLEL = flags.DEFINE_bool("context_parallel", True, "As the server's flag. It adds the copies' programs.")
_ACTIVATIONS = flags.DEFINE_enum("activations", "auto", ["auto", "bf16", "fp8"], "As the server's flag.")
_DRAFT_TOKENS = flags.DEFINE_integer("draft_tokens", 0, "Gives V4 an MTP layer, and compiles its programs too.")
_RATIOS = flags.DEFINE_list("compress_ratios", "4,128", "V4's layers. A window-only layer has no kernel of its own.")


def node(name: str) -> list[jax.Device]:
    """Returns 8 devices that programs can be compiled for, but not run on."""
    gpu = _BACKENDS[name].gpu
    assert gpu is not None
    target = f"""
        platform_name: "CUDA"  device_description_str: "{gpu.name}"  dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{
          name: "{gpu.name}"  core_count: {gpu.sm_count}  fpus_per_core: 128  clock_rate_ghz: 1.98
          cuda_compute_capability {{ major: {gpu.compute_capability // 10} feature_extension: ACCELERATED_FEATURES }}
          threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
          thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
          block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
          registers_per_core_limit: 65536  registers_per_block_limit: 65536
          shared_memory_per_block: 49152  shared_memory_per_block_optin: {gpu.shared_memory}
          shared_memory_per_core: {gpu.shared_memory + 1024}
          device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
          driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"
          dnn_version: "9.12.0"  collective_memory_granularity: 2097152
          device_interconnect_info {{ active_links: {_NVLINKS[name]} }}
        }}"""
    return list(topologies.get_topology_desc(platform="cuda", topology="1x1x8", target_config=target).devices)


def few_layers(v41: bool) -> Config:
    """Returns a few layers of V4-Flash, or of V4.1-Flash."""
    if v41:
        return FLASH_41.override(_V41_LAYERS)
    ratios = [int(ratio) for ratio in _RATIOS.value]
    layers = {"num_hidden_layers": len(ratios), "compress_ratios": ratios, "num_hash_layers": 1}
    return FLASH.override(layers | {"num_nextn_predict_layers": int(_DRAFT_TOKENS.value > 0)})


def abstract_model(name: str, config: Config) -> Model:
    """Returns a model on such a node. Its weights are only shapes."""
    on_cpu = make_context(config, _MESH.value, "bfloat16", True, _BACKENDS[name], exchange=_EXCHANGE.value)
    default = "fp8" if on_cpu.backend.name == "pallas" else "bf16"
    on_cpu = with_activations(on_cpu, default if _ACTIVATIONS.value == "auto" else _ACTIVATIONS.value)
    source = SeededWeights(config.n_routed_experts, on_cpu.dtype)
    weights = jax.eval_shape(lambda: assemble(weight_specs(config), source, on_cpu.mesh, on_cpu.dtype))
    model = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), Model(on_cpu, weights))
    mesh = jax.sharding.Mesh(np.reshape(node(name), on_cpu.mesh.devices.shape), on_cpu.mesh.axis_names)
    for _, module in nnx.iter_modules(model):  # the drafter's modules have a context of their own
        if hasattr(module, "setup"):
            module.setup = dataclasses.replace(module.setup, mesh=mesh)
    return model


def compile_step(name: str, tokens: int, config: Config) -> None:
    start = time.perf_counter()
    model = abstract_model(name, config)
    limits = plan_limits(
        model.setup,
        max_batch_size=None,
        max_context=None,
        chunk_size=None,
        cache_tokens=None,
        draft_tokens=_DRAFT_TOKENS.value,
        free_bytes=_FREE_BYTES,
        context_parallel=_CONTEXT_PARALLEL.value,
    )
    split = tokens > plain_buckets(limits, on_gpu=True)[-1] and bool(limits.context_parallel_buckets)
    is_pallas = model.setup.backend.name == "pallas"
    is_early = starts_early(model.setup.backend, tokens)
    options = compile_options(graph_collectives=True, one_graph=is_early)
    compiled = lower_step(model, limits, tokens, context_parallel=split).compile(options)
    text = compiled.as_text() or ""
    kernels = {kind: text.count(f'custom_call_target="{kind}') for kind in ("mosaic_gpu", "triton")}
    if bool(kernels["mosaic_gpu"]) != is_pallas or not (is_pallas or kernels["triton"]):
        raise RuntimeError(f"the step for {name} has the wrong kinds of kernel: {kernels}")
    if is_early:
        compiled_step.check_fusions_wait(text)
    title = f"{config.architecture.name} on 8 x {name}, {tokens} tokens"
    print(f"{title}: compiled {kernels} in {time.perf_counter() - start:.0f} s", flush=True)
    print(f"  {compiled_step.check(compiled, model.setup, limits)}", flush=True)
    others = copy_programs(model.setup, limits) if split else {}
    if limits.draft_tokens:
        programs = build_programs(model, limits)
        largest = [max(key for key in programs if key[0] == kind) for kind in ("commit", "draft", "resample")]
        others |= {key: programs[key] for key in largest}
    for key, program in others.items():
        compiled = ProgramTracer(model, limits).trace(key, program).lower().compile(options)
        print(f"  {key}: {compiled_step.check_scratch(compiled, model.setup, limits)}", flush=True)


def main(_: list[str]) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    print(*(f"{name}: {version}" for name, version in toolchain.fingerprint().items()), sep="\n")
    for step in _STEPS.value:
        name, _slash, tokens = step.removeprefix("v41/").partition("/")
        if name not in _BACKENDS or not tokens.isdecimal():
            raise app.UsageError(f"{step} is not a step; they look like {_STEPS.default[0]}")
        compile_step(name, int(tokens), few_layers(step.startswith("v41/")))


if __name__ == "__main__":
    app.run(main)
