"""Times vLLM 0.26.0 on the shared workload: `python -m bench.engines.time_vllm`, in an environment that has vLLM.

It patches vLLM's dummy loader and router, so another release of vLLM may need changes here.
"""

import argparse
import collections
import json
import math
import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from bench.engines import workload

# vLLM reads these when it is imported.
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # one process, as ours is, so that the patches below apply
os.environ["VLLM_DEEP_GEMM_WARMUP"] = "skip"  # compiles on first use, and only the shapes that run
os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"  # what vLLM sets by itself for this model
os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # serves top-k and top-p only, which the workload does not use
os.environ["VLLM_NO_USAGE_STATS"] = "1"

import torch
import vllm
from vllm.model_executor.layers.fused_moe.router import fused_topk_bias_router as router
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.models.deepseek_v4 import DeepseekV4ForCausalLM
from vllm.sampling_params import RequestOutputKind
from vllm.v1.worker import gpu_worker

# Mean and deviation by the end of a parameter's name, as in dsv4jax's seeded weights.
_SPREADS = {
    "norm.weight": (1, 0.1),
    "_scale": (0.8, 0.2),
    "correction_bias": (0, 0.01),
    "_base": (0, 1),
    ".ape": (0, 1),
    "attn_sink": (2, 1),
    "embed_tokens.weight": (0, 1),
}
_FP4_RMS = 2.93  # of uniformly random codes


def fill_parameter(name: str, values: Any, experts: int) -> None:
    """Gives one parameter the distribution that dsv4jax's `random_weights` gives it."""
    columns = values.shape[-1]
    if name.endswith(("tid2eid", "hash_indices_table")):
        rng = np.random.default_rng(list(name.encode()))
        hops = rng.integers(1, experts // columns + 1, values.shape).cumsum(1)
        values.copy_(torch.from_numpy((rng.integers(experts, size=(len(values), 1)) + hops) % experts))
    elif name.endswith(("w13_weight", "w2_weight")):
        assert values.dtype == torch.uint8, name
        values.random_(0, 256)
    elif name.endswith(("w13_weight_scale", "w2_weight_scale")):
        assert values.dtype == torch.uint8, name
        values.fill_(127 + round(math.log2((32 * columns) ** -0.5 / _FP4_RMS)))
    elif name.endswith("weight_scale_inv"):
        exponent = round(math.log2((128 * columns) ** -0.5 / 128))
        if values.element_size() == 1:
            values.view(torch.uint8).fill_(127 + exponent)
        else:
            values.fill_(2.0**exponent)
    elif values.dtype == torch.float8_e4m3fn:
        values.copy_(torch.empty(values.shape, dtype=torch.float32, device=values.device).uniform_(-221, 221))
    else:
        spread = next((spread for ending, spread in _SPREADS.items() if name.endswith(ending)), None)
        assert values.element_size() > 1 and (spread or values.ndim == 2), name
        values.normal_(*(spread or (0, columns**-0.5)))


class Probes:
    """Patches vLLM to load seeded weights, and to keep its logits and its routers' choices readable."""

    def __init__(self, layers: int, experts: int):
        self.logits: Any = None
        self.choices: dict[int, collections.deque[Any]] = collections.defaultdict(  # by batch size, for each layer
            lambda: collections.deque(maxlen=layers)
        )
        self._experts = experts
        self._route = router.fused_topk_bias
        router.fused_topk_bias = self._remember_choices
        # vLLM's own dummy weights leave the FP4 experts zero, and give the routers a bias that decides alone.
        DummyModelLoader.load_weights = self._load_weights
        # That warm-up only compiles ahead, mostly for other shapes. Here the untimed first runs do so.
        gpu_worker.kernel_warmup = lambda _: None
        vllm.ModelRegistry.register_model("DeepseekV4ForCausalLM", DeepseekV4ForCausalLM)  # saves a subprocess

    def expert_rows(self, batch: int) -> np.ndarray:
        """Returns the rows of each layer's experts in the last step."""
        torch.cuda.synchronize()
        ids = torch.stack(list(self.choices[batch])).cpu().numpy()
        return (ids.reshape(len(ids), -1, 1) == np.arange(self._experts)).sum(1)

    def _load_weights(self, model: Any, _config: Any) -> None:
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                fill_parameter(name, parameter.data, self._experts)
            model.model.finalize_mhc_broadcast_weights()
        compute_logits = model.compute_logits

        def remember_logits(*args: Any, **kwargs: Any) -> Any:
            self.logits = compute_logits(*args, **kwargs)
            return self.logits

        model.compute_logits = remember_logits

    def _remember_choices(self, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        # Holding an output of a captured graph keeps it readable after each replay, and adds no kernel.
        weights, ids = self._route(*args, **kwargs)
        if torch.cuda.is_current_stream_capturing():
            self.choices[len(ids)].append(ids)
        return weights, ids


class Driver:
    """Steps vLLM's engine by hand."""

    def __init__(self, engine: Any, args: argparse.Namespace):
        self.engine = engine
        self._args = args
        self._started: set[str] = set()

    def stamps(self, steps: int, batch: int | None = None) -> list[float]:
        """Returns the clock after each of the next steps that make tokens, for `batch` requests if that is given."""
        stamps: list[float] = []
        while len(stamps) < steps:
            assert self.engine.has_unfinished_requests()
            if advanced := self._step():
                assert batch in (None, advanced), f"{advanced} requests advanced, not {batch}"
                stamps.append(time.perf_counter())
        return stamps

    def prefill(self, index: int) -> float:
        """Returns the seconds to the first token of one prompt."""
        tokens = workload.prompt(index, self._args.prompt_tokens)
        start = time.perf_counter()
        self._add(index, tokens, max_tokens=1)
        seconds = self.stamps(1)[0] - start
        while self.engine.has_unfinished_requests():
            self._step()
        return seconds

    def fill(self, count: int) -> None:
        """Prefills one prompt a step, so that no step is an odd size that needs kernels of its own."""
        for index in range(count):
            self._add(index, workload.prompt(index, self._args.prompt_tokens), max_tokens=workload.OUTPUT_TOKENS)
            for _ in range(math.ceil(self._args.prompt_tokens / self._args.chunk_size)):
                self._step()
        while not self._started.issuperset(map(str, range(count))):
            self.stamps(1)

    def _add(self, index: int, tokens: list[int], max_tokens: int) -> None:
        params = vllm.SamplingParams(
            max_tokens=max_tokens, ignore_eos=True, detokenize=False, output_kind=RequestOutputKind.DELTA
        )
        self.engine.add_request(str(index), {"prompt_token_ids": tokens}, params)

    def _step(self) -> int:
        outputs = self.engine.step()
        self._started.update(output.request_id for output in outputs if output.outputs[0].token_ids)
        return len(outputs)


def start_engine(args: argparse.Namespace, config: dict[str, Any], folder: Path) -> Any:
    ratios = [*config["compress_ratios"][: args.layers], 0]
    cut = {"n_routed_experts": args.experts, "num_hidden_layers": args.layers, "compress_ratios": ratios}
    (folder / "config.json").write_text(json.dumps(config | cut))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(args.config / name, folder)
    llm = vllm.LLM(
        model=str(folder),
        load_format="dummy",
        kv_cache_dtype="fp8",
        block_size=256,
        enable_prefix_caching=False,
        max_model_len=args.prompt_tokens + workload.OUTPUT_TOKENS,
        max_num_seqs=args.batches[0],
        max_num_batched_tokens=args.chunk_size + args.batches[0],
        kv_cache_memory_bytes=30 * 2**30,
        gpu_memory_utilization=0.05,  # overridden by the line above
        compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": sorted(args.batches)},
        moe_backend=args.moe_backend,
        enable_flashinfer_autotune=False,
        seed=0,
    )
    return llm.llm_engine


def main() -> None:
    parser = workload.argument_parser(__doc__, chunk_size=8192)
    parser.add_argument("--config", type=Path, required=True, help="A folder with Flash's config and tokenizer files.")
    parser.add_argument("--moe_backend", default="auto", help="vLLM's setting; auto is Marlin on Hopper.")
    args = parser.parse_args()
    config = json.loads((args.config / "config.json").read_text())
    probes = Probes(args.layers, args.experts)
    with tempfile.TemporaryDirectory() as folder:
        driver = Driver(start_engine(args, config, Path(folder)), args)

    name = "vLLM" if args.moe_backend == "auto" else f"vLLM, moe_backend={args.moe_backend}"
    versions = {"vllm": vllm.__version__, "torch": str(torch.__version__)}
    report = workload.Report(args, name, torch.cuda.get_device_name(), versions)
    report.prefill([driver.prefill(1000 + index) for index in range(workload.PREFILL_RUNS)])
    running = args.batches[0]
    driver.fill(running)
    for batch in args.batches:
        if running > batch:
            driver.engine.abort_request([str(index) for index in range(batch, running)])
        running = batch
        driver.stamps(workload.SETTLE_STEPS)
        stamps = driver.stamps(args.steps + 1, batch)
        rows = []
        for _ in range(workload.ROUTING_STEPS):
            driver.stamps(1)
            rows.append(probes.expert_rows(batch))
        report.decode(batch, stamps, np.stack(rows), k=config["num_experts_per_tok"])
    report.finish(float(probes.logits.float().std()))
    os._exit(0)  # skips vLLM's slow teardown


if __name__ == "__main__":
    main()
