"""What a step must read, compute and send on one device: its floor, and a prediction of its time."""

import dataclasses
import functools
import math
import statistics
from typing import NamedTuple, Self

from dsv4jax.checkpoint.layout import WeightSpec, weight_specs
from dsv4jax.config import SPARSE_RATIO, Config
from dsv4jax.model.model import Model
from dsv4jax.parallel.mesh import TENSOR, partition_spec
from pallas_kernels.gemm import Format

PARTS = ("attention", "indexer", "experts", "dense", "exchange", "rest")
BYTES_PER_WEIGHT: dict[Format, float] = {"dense": 2, "fp8": 1 + 1 / 256, "mxfp4": 17 / 32, "nvfp4": 9 / 16}

# Fitted to the H100's steps in bench/results/step.json that are not marked as held out.
_LAUNCH_S, _FLOPS_SHARE = 2.2e-6, 0.84
_COLLECTIVE_S = 12e-6  # assumed, and never measured


@dataclasses.dataclass(frozen=True)
class Hardware:
    """Rates that a kernel can reach: of a copy, of a bf16 matrix product, and of one direction of the interconnect."""

    name: str
    memory_bytes: float
    bytes_per_second: float
    flops: float
    link_bytes_per_second: float


# The H100's copy and product rates are measured. The rest are data sheet figures, discounted alike.
GPUS = {
    hardware.name: hardware
    for hardware in (
        Hardware("H100", 85.0e9, 3.0e12, 800e12, 360e9),
        Hardware("H200", 150.1e9, 4.3e12, 800e12, 360e9),
        Hardware("B200", 191.5e9, 6.9e12, 1800e12, 720e9),
        Hardware("RTX PRO 6000", 102.0e9, 1.43e12, 400e12, 50e9),
    )
}


def find_hardware(device_kind: str) -> Hardware | None:
    return next((hardware for name, hardware in GPUS.items() if name in device_kind), None)


class Work(NamedTuple):
    bytes: float = 0  # of weights and cache, which no kernel can avoid reading
    flops: float = 0
    launches: float = 0
    traffic: float = 0  # bytes of activations, which a floor leaves out


type Step = dict[str, Work]  # by part; the exchange's traffic crosses the interconnect


@dataclasses.dataclass(frozen=True)
class CostModel:
    config: Config
    hardware: Hardware
    devices: int = 8
    weight_format: Format = "mxfp4"  # as `load` takes it
    exchanges: bool = True  # False for one rank, run alone
    tensor: int = 1

    @classmethod
    def of(cls, model: Model) -> Self:
        """A GPU that is not among `GPUS`, or a CPU, is costed as an H100."""
        mesh, topology = model.setup.mesh, model.setup.topology
        hardware, whole = find_hardware(mesh.devices.flat[0].device_kind) or GPUS["H100"], topology.devices == mesh.size
        return cls(model.config, hardware, topology.devices, model.ffn.w13.stack.format, whole, topology.tp_size)

    @property
    def groups(self) -> int:
        return self.devices // self.tensor

    def touched(self, tokens: float) -> float:
        """How many of a device's experts are used when each group routes this many tokens evenly."""
        c = self.config
        idle = (1 - c.num_experts_per_tok / c.n_routed_experts) ** (tokens * self.groups)
        return c.n_routed_experts / self.devices * (1 - idle)

    def weight_bytes(self) -> float:
        """That one device holds."""
        return sum(self._bytes(s) * len(s.layers) * (s.experts / self.devices or 1) for s in weight_specs(self.config))

    def step(
        self, requests: float, context: int, tokens: int = 1, *, sampled: int = 1, touched: float | None = None
    ) -> Step:
        """`requests` in each group take `tokens` each after `context`, and draw `sampled` each."""
        c, count, layers = self.config, requests * tokens, self.config.num_hidden_layers
        entries = [((context + tokens // 2) // ratio if ratio else 0, ratio == SPARSE_RATIO) for ratio in c.ratios]
        keys = sum(min(context + tokens, c.sliding_window) + (min(n, c.index_topk) if s else n) for n, s in entries)
        indexed, sparse = sum(n for n, is_sparse in entries if is_sparse), c.ratios.count(SPARSE_RATIO)
        queries, index_queries = c.num_attention_heads * c.head_dim / self.tensor, c.index_n_heads * c.index_head_dim
        key_bytes, rows = c.head_dim + c.qk_rope_head_dim + 8, count * c.num_experts_per_tok / self.tensor
        (expert_bytes, expert_size), dense, small_bytes = self._sizes
        touched = self.touched(count) if touched is None else touched
        head, streams = c.vocab_size * c.hidden_size / self.tensor, 12 * c.hc_mult * count * c.hidden_size * layers
        parcels, draws = 4 * count * c.hidden_size * (self.groups - 1) * layers, requests * sampled
        # Two all-reduces a layer in float32, one for the embedding, and the logits' gather.
        summed = (16 * count * c.hidden_size * layers + 4 * draws * c.vocab_size) * (1 - 1 / self.tensor)
        collectives = 3 * layers * (self.groups > 1) + (2 * layers + 2) * (self.tensor > 1)
        return {
            "attention": Work(
                requests * keys * key_bytes, 4 * count * keys * queries, 2 * layers, 4 * count * queries * layers
            ),
            "indexer": Work(
                requests * indexed * c.index_head_dim * BYTES_PER_WEIGHT["mxfp4"],
                2 * count * indexed * index_queries,
                3 * sparse,
                count * (6 * index_queries * sparse + 8 * indexed),
            ),
            "experts": Work(
                touched * expert_bytes, 2 * rows * expert_size, 4 * layers, 8 * rows * c.hidden_size * layers
            ),
            "dense": Work(
                dense.bytes + 2 * head,
                count * dense.flops + 2 * draws * head,
                dense.launches + 1,
                count * dense.traffic,
            ),
            "exchange": Work(0, 0, collectives, parcels + summed) if self.exchanges else Work(),
            "rest": Work(
                small_bytes,
                0,
                10 * layers + 3 * sum(map(bool, c.ratios)),
                streams + 2 * parcels + 16 * draws * c.vocab_size,
            ),
        }

    def round(self, requests: float, context: int, drafts: int, *, touched: float | None = None) -> Step:
        """A step that checks `drafts` guesses a request, with the drafter's work. Its experts are read evenly."""
        steps = [self.step(requests, context, 1 + drafts, sampled=1 + drafts, touched=touched)]
        if drafts:
            block = self.config.dspark_block_size
            drafter = dataclasses.replace(self, config=self.config.draft_layers)
            one_pass = drafter.step(requests, context, block or 1, sampled=block or 1)
            steps += [one_pass] * (1 if block else drafts)
        return {part: Work(*map(sum, zip(*(step[part] for step in steps), strict=True))) for part in PARTS}

    def floor(self, *parts: Work) -> float:
        """Seconds to read each needed byte once, or to do the products, whichever is longer."""
        hardware = self.hardware
        return max(
            sum(p.bytes for p in parts) / hardware.bytes_per_second, sum(p.flops for p in parts) / hardware.flops
        )

    def seconds(self, step: Step) -> dict[str, float]:
        """The predicted time of each part."""
        hardware, sent = self.hardware, step["exchange"]
        rates = hardware.bytes_per_second, hardware.flops * _FLOPS_SHARE
        times = {
            part: work.launches * _LAUNCH_S + (work.bytes + work.traffic) / rates[0] + work.flops / rates[1]
            for part, work in step.items()
        }
        return times | {"exchange": sent.launches * _COLLECTIVE_S + sent.traffic / hardware.link_bytes_per_second}

    def straggling(self, tokens: float) -> float:
        """Seconds a step that the average device waits for the one which happens to touch the most experts."""
        held, mean = self.config.n_routed_experts / self.devices, self.touched(tokens)
        deviation = math.sqrt(mean * (1 - mean / held))
        extra = min(deviation * _expected_maximum(self.devices), held - mean) if self.exchanges else 0
        return extra * self._sizes[0][0] / self.hardware.bytes_per_second

    def _count(self, stack: WeightSpec) -> float:
        return math.prod(stack.layer_shape) / (self.tensor if TENSOR in partition_spec(stack.path) else 1)

    def _bytes(self, stack: WeightSpec) -> float:
        """That one device holds of one layer, and one expert."""
        format = stack.released_as
        if format != "dense" and (stack.experts or self.weight_format == "dense"):
            format = self.weight_format
        return self._count(stack) * (4 if stack.kind in ("float32", "ids") else BYTES_PER_WEIGHT[format])

    @functools.cached_property
    def _sizes(self) -> tuple[tuple[float, float], Work, float]:
        """Over all layers: one expert's bytes and weights; the projections' work for one token; the other bytes."""
        own = list(weight_specs(dataclasses.replace(self.config, num_nextn_predict_layers=0)))
        routed = [stack for stack in own if stack.experts]
        dense = [stack for stack in own if stack.kind == "matrix" and not stack.experts and stack.path != "head"]

        def size(weight_specs: list[WeightSpec]) -> tuple[float, float]:
            return (
                sum(self._bytes(stack) * len(stack.layers) for stack in weight_specs),
                sum(self._count(stack) * len(stack.layers) for stack in weight_specs),
            )

        traffic = sum(2 * sum(stack.layer_shape) * len(stack.layers) for stack in dense)
        projections = Work(size(dense)[0], 2 * size(dense)[1], sum(len(stack.layers) for stack in dense), traffic)
        return size(routed), projections, size([stack for stack in own if stack.kind == "float32"])[0]


def _expected_maximum(count: int) -> float:
    """Of this many standard normal values, by Blom's approximation."""
    return statistics.NormalDist().inv_cdf((count - 0.375) / (count + 0.25))
