"""Predicts what a deployment holds, how fast it runs and what it costs. It needs no GPU and no weights.

python -m dsv4jax.plan --model flash --gpu H100 --mesh 8 --context 8192 --requests_per_s 50
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from absl import flags

from dsv4jax.checkpoint.metadata import read_config
from dsv4jax.checkpoint.quantize import FORMATS
from dsv4jax.cli.command import command, run
from dsv4jax.config import PRESETS, Config
from dsv4jax.config.units import cdiv
from dsv4jax.cost import GPUS, CostModel, Hardware
from dsv4jax.parallel import DEFAULT_EXCHANGE
from dsv4jax.parallel.dispatch import DISPATCHERS
from dsv4jax.parallel.mesh import parse_mesh
from dsv4jax.plan.capacity import cached_requests, default_limits, largest_batch, with_tables
from dsv4jax.plan.disaggregation import disaggregate
from dsv4jax.plan.forecast import Scenario, forecast, recommend

_MODEL = flags.DEFINE_string(
    "model", "flash", "`flash`, `pro`, `flash-4.1`, or a folder or Hugging Face id with a config.json."
)
_REVISION = flags.DEFINE_string("revision", None, "The branch, tag or commit of a Hugging Face id.")
_GPU = flags.DEFINE_enum("gpu", "H100", list(GPUS), "The kind of GPU.")
_MESH = flags.DEFINE_string("mesh", "8", "The GPUs of one instance: 8, or expert x tensor as in 2x4.")
_CONTEXT = flags.DEFINE_integer("context", 8192, "The tokens of a request, prompt and output together.", lower_bound=2)
_OUTPUT_TOKENS = flags.DEFINE_integer(
    "output_tokens", None, "The output tokens of a request. The default is an eighth of --context.", lower_bound=1
)
_WEIGHT_FORMAT = flags.DEFINE_enum("weight_format", "mxfp4", FORMATS, "The format of the routed experts.")
_BATCH = flags.DEFINE_integer(
    "batch", None, "How many requests run at once. The default is a range up to 1,024.", lower_bound=1
)
_GPU_PRICE = flags.DEFINE_float("gpu_price", 2.0, "The price of one GPU for one hour.", lower_bound=0)
_REQUESTS_PER_S = flags.DEFINE_float(
    "requests_per_s", None, "The request rate for which to count instances.", lower_bound=0, upper_bound=1e9
)

# These are the server's flags of the same names.
_EXCHANGE = flags.DEFINE_enum("exchange", DEFAULT_EXCHANGE, list(DISPATCHERS), "The form of the exchange.")
_ACTIVATIONS = flags.DEFINE_enum("activations", "auto", ["auto", "bf16", "fp8"], "auto is fp8 on Hopper.")
_CONTEXT_PARALLEL = flags.DEFINE_bool("context_parallel", None, "Split a prompt's prefill over the DP ranks.")
_MAX_PREFILL_DELAY_MS = flags.DEFINE_float(
    "max_prefill_delay_ms", None, "How long prefill may delay a running request's next token.", lower_bound=0.001
)
_ENGRAM_TABLES = flags.DEFINE_enum("engram_tables", "auto", ["auto", "devices", "host"], "Where V4.1's tables go.")

# Each of these replaces a field of `--gpu`, and is given with the size of its unit.
_CUSTOM_FIGURES = {
    "memory_bytes": (flags.DEFINE_float("gpu_memory_gb", None, "A custom GPU's memory."), 1e9),
    "bytes_per_second": (flags.DEFINE_float("gpu_gb_per_s", None, "The rate of a copy within its memory."), 1e9),
    "flops": (flags.DEFINE_float("gpu_tflops", None, "The rate of its large bf16 GEMMs."), 1e12),
    "link_bytes_per_second": (flags.DEFINE_float("link_gb_per_s", None, "Its rate out, in an all-to-all."), 1e9),
    "collective_s": (flags.DEFINE_float("collective_us", None, "The time of one of its small collectives."), 1e-6),
}

_DEFAULT_BATCHES = (1, 8, 32, 80, 256, 1024)
_COLUMNS = (
    "Requests",
    "First token, ms",
    "Token, ms",
    "Decode step, ms",
    "Exchange, ms",
    "Roofline, ms",
    "Tokens/s a GPU",
    "Million in",
    "Million out",
    "Instances",
    "Best mesh",
)
_DISAGGREGATED_COLUMNS = (
    "Token, ms",
    "Requests on a decode instance",
    "Decode instances for each prefill",
    "Cost, against together",
    "First saves at, requests/s",
    "Prefill instances",
    "Decode instances",
    "Separate?",
)


def _config() -> Config:
    if _MODEL.value in PRESETS and _REVISION.value is None:
        return PRESETS[_MODEL.value]
    return read_config(_MODEL.value, revision=_REVISION.value)


def _activations() -> str:
    if _ACTIVATIONS.value != "auto":
        return str(_ACTIVATIONS.value)
    return "fp8" if _GPU.value in ("H100", "H200") else "bf16"


def _hardware() -> Hardware:
    """Returns `--gpu`, with the figures that other flags replace."""
    changes = {}
    for field, (flag, unit) in _CUSTOM_FIGURES.items():
        if flag.value is not None:
            if not 1e-3 <= flag.value <= 1e6:
                raise ValueError(f"--{flag.name} must be from 0.001 to 1,000,000, not {flag.value}")
            changes[field] = flag.value * unit
    hardware = GPUS[_GPU.value]
    return dataclasses.replace(hardware, name="custom GPU", **changes) if changes else hardware


def _scenario() -> Scenario:
    context = _CONTEXT.value
    output_tokens = _OUTPUT_TOKENS.value or cdiv(context, 8)
    if output_tokens >= context:
        raise ValueError(f"--output_tokens {output_tokens} leaves no prompt in a --context of {context}")
    return Scenario(
        prompt_tokens=context - output_tokens,
        output_tokens=output_tokens,
        context_parallel=_CONTEXT_PARALLEL.value,
        max_prefill_delay_ms=_MAX_PREFILL_DELAY_MS.value,
        engram_tables=_ENGRAM_TABLES.value,
    )


def _row(costs: CostModel, batch: int, scenario: Scenario) -> list[str]:
    """Returns the cells of `_COLUMNS` for a batch that fits."""
    times = forecast(costs, batch, scenario)
    assert times is not None
    mixed = times.mixed
    price_per_s = costs.devices * _GPU_PRICE.value / 3600
    return [
        str(batch),
        f"{1e3 * mixed.first_token_s:,.0f}",
        f"{1e3 * mixed.token_s:.1f}",
        f"{1e3 * times.step_s:.1f}",
        f"{1e3 * times.exchange_s:.1f}",
        f"{1e3 * times.roofline_s:.1f}",
        f"{scenario.output_tokens / times.request_cost_s / costs.devices:,.0f}",
        f"{1e6 * price_per_s * mixed.prompt_cost_s / scenario.prompt_tokens:.3f}",
        f"{1e6 * price_per_s * mixed.output_token_cost_s:.3f}",
        str(math.ceil(_REQUESTS_PER_S.value * times.request_cost_s)) if _REQUESTS_PER_S.value else "",
        recommend(costs, batch, scenario) or "",
    ]


def _disaggregated_row(costs: CostModel, batch: int, scenario: Scenario, *, capacity: int) -> list[str]:
    """Returns the cells of `_DISAGGREGATED_COLUMNS` that match the time per token of that batch's `_row`."""
    apart = disaggregate(costs, batch, scenario, capacity=capacity)
    saves_from = apart.saves_from()
    cells = [
        f"{1e3 * apart.token_s:.1f}",
        f"{apart.decode_batch:,}",
        f"{apart.decode_cost_s / apart.prefill_cost_s:,.1f}",
        f"{(apart.prefill_cost_s + apart.decode_cost_s) / apart.together_cost_s:.0%}",
        "never" if saves_from is None else f"{saves_from:,.2f}",
    ]
    rate = _REQUESTS_PER_S.value
    if not rate:
        return [*cells, "", "", ""]
    return [*cells, *map(str, apart.instances(rate)), "yes" if apart.saves_at(rate) else "no"]


def _print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(columns)} |")
    print("|--:" * len(columns) + "|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def _print_memory(costs: CostModel, scenario: Scenario) -> None:
    """Says where Engram's tables go, and what a server with the default sizes holds."""
    if size := costs.table_bytes():
        on_devices = f"are split over the GPUs, and make up {size / costs.devices / 1e9:.1f} GB of those weights"
        where = on_devices if costs.engram_tables == "devices" else "need as much memory on each host"
        print(f"Engram's tables of {size / 1e9:.1f} GB {where}.")
    limits = default_limits(costs, context_parallel=scenario.context_parallel)
    if limits is None or limits.max_context < scenario.context:
        print("The server's default sizes leave no room for one: give it --max_batch_size and --max_context.")
    else:
        print(
            f"With the server's default --max_batch_size of {limits.slots * limits.dp_size:,}, the KV cache has room "
            f"for {cached_requests(limits, scenario.context):,} such requests. That is the figure which diagnose gives."
        )


@command
def main() -> int:
    scenario = _scenario()
    context = scenario.context
    dp_size, tp_size = parse_mesh(_MESH.value)
    config = _config()
    costs = CostModel(
        config=config,
        hardware=_hardware(),
        devices=dp_size * tp_size,
        weight_format=_WEIGHT_FORMAT.value,  # type: ignore[arg-type]
        tp_size=tp_size,
        dispatcher=DISPATCHERS[_EXCHANGE.value],
        activations=_activations(),
    )
    costs = with_tables(costs, scenario.engram_tables)
    capacity = largest_batch(costs, context, context_parallel=scenario.context_parallel)
    memory_gb = costs.hardware.memory_bytes / 1e9
    weights = f"{costs.weight_bytes() / 1e9:.1f} GB of weights on each GPU of {memory_gb:.0f} GB"
    needed = _BATCH.value or 1
    if capacity < needed:
        print(f"It does not fit: {weights} leave room for {capacity} requests of {context:,} tokens.")
        other_mesh = recommend(costs, needed, scenario)
        if other_mesh:
            print(f"--mesh {other_mesh} does.")
        return 2

    print(f"It fits: {weights}, and up to {capacity:,} requests of {context:,} tokens at once.")
    _print_memory(costs, scenario)
    batches = [_BATCH.value] if _BATCH.value else sorted({min(batch, capacity) for batch in _DEFAULT_BATCHES})
    _print_table(_COLUMNS, (_row(costs, batch, scenario) for batch in batches))
    if scenario.output_tokens > 1:
        print("\nWith separate prefill and decode instances (--kv_role), for the same times per token:")
        rows = (_disaggregated_row(costs, batch, scenario, capacity=capacity) for batch in batches)
        _print_table(_DISAGGREGATED_COLUMNS, rows)
    name = costs.hardware.name
    source = "its data sheet" if name in GPUS else "the flags"
    caveat = "" if name == "H100" else f", and so is the {name}: its rates come from {source}"
    print(f"\nPrices are for a million tokens at {_GPU_PRICE.value:.2f} a GPU-hour, with that many requests running.")
    print(f"Compute is fitted to one H100 and DeepSeek-V4-Flash. The collectives are modelled{caveat}.")
    return 0


if __name__ == "__main__":
    run(main)
