"""An analytic cost model of one step on one device: its roofline bound, and a prediction of its time.

The model counts the bytes, FLOPs and kernel launches of each part of the step from the config alone. The planner, the
diagnosis, the benchmarks' roofline bounds and the choice of draft length all use it. docs/guides/planning.md says which
of its figures are measured, fitted or assumed.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple, Self

from dsv4jax.checkpoint.layout import WeightSpec, weight_specs
from dsv4jax.config import Config
from dsv4jax.model.model import Model
from dsv4jax.parallel.mesh import TENSOR, partition_spec
from pallas_kernels.gemm import Format

PARTS = ("attention", "indexer", "experts", "dense", "exchange", "rest")
# A weight's share of its block's scale is included.
BYTES_PER_WEIGHT: dict[Format, float] = {
    "dense": 2,
    "fp8": 1 + 1 / 256,
    "fp8_32": 1 + 1 / 256,
    "mxfp4": 17 / 32,
    "nvfp4": 9 / 16,
}

_COLLECTIVE_LATENCY_S = 12e-6  # assumed, and never measured
_KEY_SCALE_BYTES = 8  # of one row of the KV cache


class Calibration(NamedTuple):
    """The constants of the model that are fitted to measured steps."""

    launch_s: float  # the fixed cost of one kernel
    flops_share: float  # the share of a GPU's GEMM rate that the step's kernels reach
    indexer_flops_share: float  # the same for the indexer, whose time also covers selecting the top entries


# `python -m bench.fit` writes this line, from the H100's steps in bench/results/step.json.
H100_CALIBRATION = Calibration(launch_s=2.15e-06, flops_share=0.88, indexer_flops_share=0.253)


@dataclasses.dataclass(frozen=True)
class Hardware:
    """A GPU's memory, and the rates that a kernel can reach on it."""

    name: str
    memory_bytes: float
    bytes_per_second: float  # of a copy within the GPU's memory
    flops: float  # of a large bf16 GEMM
    link_bytes_per_second: float  # of the interconnect, in one direction


# The H100's copy and GEMM rates are measured. The rest are data sheet figures, discounted alike.
GPUS = {
    hardware.name: hardware
    for hardware in (
        Hardware("H100", memory_bytes=85.0e9, bytes_per_second=3.0e12, flops=800e12, link_bytes_per_second=360e9),
        Hardware("H200", memory_bytes=150.1e9, bytes_per_second=4.3e12, flops=800e12, link_bytes_per_second=360e9),
        Hardware("B200", memory_bytes=191.5e9, bytes_per_second=6.9e12, flops=1800e12, link_bytes_per_second=720e9),
        Hardware("RTX PRO 6000", memory_bytes=102e9, bytes_per_second=1.43e12, flops=4e14, link_bytes_per_second=50e9),
    )
}


def find_hardware(device_kind: str) -> Hardware | None:
    """Returns the entry of `GPUS` for a JAX device's `device_kind`, or None if it has none."""
    return next((hardware for name, hardware in GPUS.items() if name in device_kind), None)


class Work(NamedTuple):
    """What one part of a step does on one device."""

    bytes: float = 0  # of weights and KV cache, which no kernel can avoid reading
    flops: float = 0
    launches: float = 0  # kernels, or for the exchange collectives
    traffic: float = 0  # bytes of activations, which the roofline leaves out; the exchange's cross the interconnect


type Step = dict[str, Work]  # by the names in `PARTS`


class _Batch(NamedTuple):
    """The requests of one DP rank in one step."""

    requests: float
    context: int  # tokens that each request already has
    new_tokens: int  # of each request
    tokens: float  # new tokens of all the requests
    sampled: float  # tokens of all the requests whose logits are computed


class _Size(NamedTuple):
    """The size of some weights on one device, over all layers. Routed weights count one expert of each layer."""

    bytes: float
    parameters: float


@dataclasses.dataclass(frozen=True)
class CostModel:
    """The cost of a model's steps on one device of a mesh.

    Attributes:
        config: The model's shape.
        hardware: The kind of GPU.
        devices: How many GPUs the mesh has.
        weight_format: The format of the routed experts, as `load` takes it.
        exchanges: Whether the collectives run. They do not when one rank runs alone.
        tp_size: The length of the mesh's tensor axis.
        calibration: The fitted constants.
    """

    config: Config
    hardware: Hardware
    devices: int = 8
    weight_format: Format = "mxfp4"
    exchanges: bool = True
    tp_size: int = 1
    calibration: Calibration = H100_CALIBRATION

    @classmethod
    def of(cls, model: Model) -> Self:
        """Returns the cost model of a loaded model. A CPU, or a GPU that is not in `GPUS`, is costed as an H100."""
        mesh = model.setup.mesh
        topology = model.setup.topology
        return cls(
            config=model.config,
            hardware=find_hardware(mesh.devices.flat[0].device_kind) or GPUS["H100"],
            devices=topology.devices,
            weight_format=model.ffn.w13.stack.format,
            exchanges=topology.devices == mesh.size,
            tp_size=topology.tp_size,
        )

    @property
    def dp_size(self) -> int:
        """The number of DP ranks, each of which has requests of its own."""
        return self.devices // self.tp_size

    def touched(self, tokens: float) -> float:
        """Returns how many of a device's experts get a token, when each DP rank routes `tokens` tokens evenly."""
        experts = self.config.n_routed_experts
        chance_unused = (1 - self.config.num_experts_per_tok / experts) ** (tokens * self.dp_size)
        return experts / self.devices * (1 - chance_unused)

    def weight_bytes(self) -> float:
        """Returns the bytes of the weights that one device holds."""
        total = 0.0
        for spec in weight_specs(self.config):
            matrices_per_layer = spec.experts / self.devices if spec.experts else 1
            total += matrices_per_layer * self._size([spec]).bytes
        return total

    def step(
        self, requests: float, context: int, tokens: int = 1, *, sampled: int = 1, touched: float | None = None
    ) -> Step:
        """Returns the work of one step.

        Args:
            requests: How many requests each DP rank runs.
            context: How many tokens each request already has.
            tokens: How many new tokens each request has in the step: 1 in decode, and a chunk in prefill.
            sampled: How many of those tokens need logits.
            touched: How many of a device's experts a layer reads, if that was counted. By default routing is even.
        """
        batch = _Batch(requests, context, new_tokens=tokens, tokens=requests * tokens, sampled=requests * sampled)
        return {
            "attention": self._attention(batch),
            "indexer": self._indexer(batch),
            "experts": self._experts(batch, self.touched(batch.tokens) if touched is None else touched),
            "dense": self._dense(batch),
            "exchange": self._exchange(batch) if self.exchanges else Work(),
            "rest": self._rest(batch),
        }

    def round(self, requests: float, context: int, drafts: int, *, touched: float | None = None) -> Step:
        """Returns the work of a step that verifies `drafts` draft tokens a request, and of making the next ones.

        The other arguments are those of `step`. The drafter's routing is always taken as even.
        """
        steps = [self.step(requests, context, 1 + drafts, sampled=1 + drafts, touched=touched)]
        if drafts:
            drafter = dataclasses.replace(self, config=self.config.draft_layers)
            block_size = self.config.dspark_block_size
            if block_size:  # DSpark drafts its whole block in one pass, and MTP a token in each
                steps.append(drafter.step(requests, context, block_size, sampled=block_size))
            else:
                steps += [drafter.step(requests, context)] * drafts
        return {part: _total(step[part] for step in steps) for part in PARTS}

    def roofline(self, *parts: Work) -> float:
        """Returns the seconds to read each needed byte of `parts` once or to do their FLOPs, whichever is longer."""
        work = _total(parts)
        return max(work.bytes / self.hardware.bytes_per_second, work.flops / self.hardware.flops)

    def seconds(self, step: Step) -> dict[str, float]:
        """Returns the predicted time of each part of `step`."""
        hardware = self.hardware
        calibration = self.calibration
        times = {}
        for part, work in step.items():
            if part == "exchange":
                times[part] = work.launches * _COLLECTIVE_LATENCY_S + work.traffic / hardware.link_bytes_per_second
            else:
                share = calibration.indexer_flops_share if part == "indexer" else calibration.flops_share
                memory_s = (work.bytes + work.traffic) / hardware.bytes_per_second
                compute_s = work.flops / (hardware.flops * share)
                times[part] = work.launches * calibration.launch_s + memory_s + compute_s
        return times

    def straggling(self, tokens: float) -> float:
        """Returns the seconds that the average device waits, in a step, for the one that touches the most experts.

        Args:
            tokens: How many tokens each DP rank routes.
        """
        if not self.exchanges:
            return 0
        held = self.config.n_routed_experts / self.devices
        mean = self.touched(tokens)
        deviation = math.sqrt(mean * (1 - mean / held))  # of a binomial count
        extra_experts = min(deviation * _expected_maximum(self.devices), held - mean)
        return extra_experts * self._expert_size.bytes / self.hardware.bytes_per_second

    def _attention(self, batch: _Batch) -> Work:
        config = self.config
        keys = 0  # that one token reads, over all layers
        for layer in config.layers:
            entries = _mean_entries(batch, layer.ratio)
            keys += min(batch.context + batch.new_tokens, config.sliding_window)
            keys += min(entries, config.index_topk) if layer.is_sparse else entries
        query_width = config.num_attention_heads * config.head_dim / self.tp_size
        key_bytes = config.head_dim + config.qk_rope_head_dim + _KEY_SCALE_BYTES  # FP8, but the rotary part is bf16
        return Work(
            bytes=batch.requests * keys * key_bytes,
            flops=4 * batch.tokens * keys * query_width,
            launches=2 * config.num_hidden_layers,
            traffic=4 * batch.tokens * query_width * config.num_hidden_layers,
        )

    def _indexer(self, batch: _Batch) -> Work:
        config = self.config
        layers = [layer for layer in config.layers if layer.has_indexer]
        entries = sum(_mean_entries(batch, layer.ratio) for layer in layers)
        query_width = config.index_n_heads * config.index_head_dim
        return Work(
            bytes=batch.requests * entries * config.index_head_dim * BYTES_PER_WEIGHT["mxfp4"],
            flops=2 * batch.tokens * entries * query_width,
            launches=3 * len(layers),
            traffic=batch.tokens * (6 * query_width * len(layers) + 8 * entries),  # queries, and float32 scores
        )

    def _experts(self, batch: _Batch, touched: float) -> Work:
        config = self.config
        rows = batch.tokens * config.num_experts_per_tok / self.tp_size  # that come to the average device
        return Work(
            bytes=touched * self._expert_size.bytes,
            flops=2 * rows * self._expert_size.parameters,
            launches=4 * config.num_hidden_layers,
            traffic=8 * rows * config.hidden_size * config.num_hidden_layers,
        )

    def _dense(self, batch: _Batch) -> Work:
        projections = self._projections
        head_parameters = self.config.vocab_size * self.config.hidden_size / self.tp_size
        return Work(
            bytes=projections.bytes + 2 * head_parameters,
            flops=batch.tokens * projections.flops + 2 * batch.sampled * head_parameters,
            launches=projections.launches + 1,
            traffic=batch.tokens * projections.traffic,
        )

    def _exchange(self, batch: _Batch) -> Work:
        config = self.config
        layers = config.num_hidden_layers
        collectives = 0
        if self.dp_size > 1:
            collectives += 3 * layers  # all-to-alls of the tokens, of their expert choices, and of the results
        if self.tp_size > 1:
            collectives += 2 * layers + 2  # two all-reduces a layer, one of the embedding, and the logits' all-gather
        all_reduce_bytes = 16 * batch.tokens * config.hidden_size * layers  # in float32
        all_gather_bytes = 4 * batch.sampled * config.vocab_size
        tensor_axis_bytes = (all_reduce_bytes + all_gather_bytes) * (1 - 1 / self.tp_size)
        return Work(launches=collectives, traffic=self._all_to_all_bytes(batch) + tensor_axis_bytes)

    def _rest(self, batch: _Batch) -> Work:
        """Returns the work of the small kernels: mHC, norms, compressors, routing and sampling."""
        config = self.config
        compressors = sum(layer.has_compressor for layer in config.layers)
        residual_bytes = 12 * config.hc_mult * batch.tokens * config.hidden_size * config.num_hidden_layers
        sampling_bytes = 16 * batch.sampled * config.vocab_size
        return Work(
            bytes=self._float32_size.bytes,
            launches=10 * config.num_hidden_layers + 3 * compressors,
            traffic=residual_bytes + 2 * self._all_to_all_bytes(batch) + sampling_bytes,
        )

    def _all_to_all_bytes(self, batch: _Batch) -> float:
        """Returns the bytes that a device sends: a bf16 row for each token to each other DP rank, out and back."""
        return 4 * batch.tokens * self.config.hidden_size * (self.dp_size - 1) * self.config.num_hidden_layers

    @functools.cached_property
    def _specs(self) -> list[WeightSpec]:
        """The model's weights, without the drafter's."""
        return list(weight_specs(dataclasses.replace(self.config, num_nextn_predict_layers=0)))

    @functools.cached_property
    def _expert_size(self) -> _Size:
        return self._size(spec for spec in self._specs if spec.experts)

    @functools.cached_property
    def _float32_size(self) -> _Size:
        return self._size(spec for spec in self._specs if spec.kind == "float32")

    @functools.cached_property
    def _projections(self) -> Work:
        """The work of the layers' dense GEMMs. Its FLOPs and its traffic are those of one token."""
        specs = [spec for spec in self._specs if spec.kind == "matrix" and not spec.experts and spec.path != "head"]
        size = self._size(specs)
        return Work(
            bytes=size.bytes,
            flops=2 * size.parameters,
            launches=sum(len(spec.layers) for spec in specs),
            traffic=sum(2 * sum(spec.layer_shape) * len(spec.layers) for spec in specs),
        )

    def _size(self, specs: Iterable[WeightSpec]) -> _Size:
        total_bytes = 0.0
        total_parameters = 0.0
        for spec in specs:
            shards = self.tp_size if TENSOR in partition_spec(spec.path) else 1
            parameters = math.prod(spec.layer_shape) * len(spec.layers) / shards
            total_bytes += parameters * self._bytes_per_parameter(spec)
            total_parameters += parameters
        return _Size(total_bytes, total_parameters)

    def _bytes_per_parameter(self, spec: WeightSpec) -> float:
        if spec.kind in ("float32", "ids"):
            return 4
        # As in `load`, the format is the routed experts', but `dense` expands every quantised matrix.
        follows_format = spec.experts or self.weight_format == "dense"
        return BYTES_PER_WEIGHT[self.weight_format if follows_format else spec.released_as]


def _total(parts: Iterable[Work]) -> Work:
    return Work(*(sum(values) for values in zip(*parts, strict=True)))


def _mean_entries(batch: _Batch, ratio: int) -> int:
    """Returns how many compressed entries the middle one of a request's new tokens can see."""
    return (batch.context + batch.new_tokens // 2) // ratio if ratio else 0


def _expected_maximum(count: int) -> float:
    """Returns the expected maximum of `count` standard normal values, by Blom's approximation."""
    return statistics.NormalDist().inv_cdf((count - 0.375) / (count + 0.25))
