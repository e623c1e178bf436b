"""Predicts what a deployment holds, how fast it runs and what it costs. It needs no GPU and no weights.

python -m dsv4jax.plan --model flash --gpu H100 --mesh 8 --context 8192 --requests_per_s 50
"""

import math

from absl import flags

from dsv4jax.checkpoint.metadata import read_config
from dsv4jax.checkpoint.quantize import FORMATS
from dsv4jax.cli.command import command, run
from dsv4jax.config import PRESETS, Config
from dsv4jax.config.units import cdiv
from dsv4jax.cost import GPUS, CostModel
from dsv4jax.parallel.mesh import parse_mesh
from dsv4jax.plan.capacity import forecast, largest_batch, recommend

_MODEL = flags.DEFINE_string("model", "flash", "`flash`, `pro`, or a folder or Hugging Face id with a config.json.")
_REVISION = flags.DEFINE_string("revision", None, "The branch, tag or commit of a Hugging Face id.")
_GPU = flags.DEFINE_enum("gpu", "H100", list(GPUS), "The kind of GPU.")
_MESH = flags.DEFINE_string("mesh", "8", "The GPUs of one instance: 8, or expert x tensor as in 2x4.")
_CONTEXT = flags.DEFINE_integer("context", 8192, "The tokens of a request, prompt and output together.", lower_bound=2)
_OUTPUT_TOKENS = flags.DEFINE_integer(
    "output_tokens", None, "The output tokens of a request. The default is an eighth of --context.", lower_bound=1
)
_WEIGHT_FORMAT = flags.DEFINE_enum("weight_format", "mxfp4", FORMATS, "The format of the routed experts.")
_BATCH = flags.DEFINE_integer(
    "batch", None, "How many requests run at once. The default is a range up to the most that fit.", lower_bound=1
)
_GPU_PRICE = flags.DEFINE_float("gpu_price", 2.0, "The price of one GPU for one hour.", lower_bound=0)
_REQUESTS_PER_S = flags.DEFINE_float(
    "requests_per_s", None, "The request rate for which to count instances.", lower_bound=0, upper_bound=1e9
)

_DEFAULT_BATCHES = (1, 8, 32, 80, 256, 1024)
_COLUMNS = (
    "Requests",
    "Step, ms",
    "Exchange, ms",
    "Roofline, ms",
    "Tokens/s a GPU",
    "Million in",
    "Million out",
    "Instances",
    "Best mesh",
)


def _config() -> Config:
    if _MODEL.value in PRESETS and _REVISION.value is None:
        return PRESETS[_MODEL.value]
    return read_config(_MODEL.value, revision=_REVISION.value)


def _row(costs: CostModel, batch: int, output_tokens: int) -> list[str]:
    """Returns the cells of `_COLUMNS` for one batch size."""
    context = _CONTEXT.value
    prompt_tokens = context - output_tokens
    times = forecast(costs, batch, context, prompt_tokens=prompt_tokens)
    output_token_s = times.step_s / batch
    request_s = prompt_tokens * times.prompt_token_s + output_tokens * output_token_s  # of the whole mesh's time
    price_per_s = costs.devices * _GPU_PRICE.value / 3600
    return [
        str(batch),
        f"{1e3 * times.step_s:.1f}",
        f"{1e3 * times.exchange_s:.1f}",
        f"{1e3 * times.roofline_s:.1f}",
        f"{1 / output_token_s / costs.devices:,.0f}",
        f"{1e6 * price_per_s * times.prompt_token_s:.3f}",
        f"{1e6 * price_per_s * output_token_s:.3f}",
        str(math.ceil(_REQUESTS_PER_S.value * request_s)) if _REQUESTS_PER_S.value else "",
        recommend(costs, batch, context) or "",
    ]


@command
def main() -> int:
    context = _CONTEXT.value
    output_tokens = _OUTPUT_TOKENS.value or cdiv(context, 8)
    if output_tokens >= context:
        raise ValueError(f"--output_tokens {output_tokens} leaves no prompt in a --context of {context}")
    dp_size, tp_size = parse_mesh(_MESH.value)
    costs = CostModel(
        config=_config(),
        hardware=GPUS[_GPU.value],
        devices=dp_size * tp_size,
        weight_format=_WEIGHT_FORMAT.value,  # type: ignore[arg-type]
        tp_size=tp_size,
    )
    capacity = largest_batch(costs, context)
    memory_gb = costs.hardware.memory_bytes / 1e9
    weights = f"{costs.weight_bytes() / 1e9:.1f} GB of weights on each GPU of {memory_gb:.0f} GB"
    needed = _BATCH.value or 1
    if capacity < needed:
        print(f"It does not fit: {weights} leave room for {capacity} requests of {context:,} tokens.")
        other_mesh = recommend(costs, needed, context)
        if other_mesh:
            print(f"--mesh {other_mesh} does.")
        return 2

    print(f"It fits: {weights}, and up to {capacity:,} requests of {context:,} tokens.\n")
    print(f"| {' | '.join(_COLUMNS)} |")
    print("|--:" * len(_COLUMNS) + "|")
    default_batches = [*(batch for batch in _DEFAULT_BATCHES if batch < capacity), capacity]
    for batch in [_BATCH.value] if _BATCH.value else default_batches:
        print(f"| {' | '.join(_row(costs, batch, output_tokens))} |")
    caveat = "" if _GPU.value == "H100" else f", and so is the {_GPU.value}: its rates come from its data sheet"
    print(f"\nPrices are for a million tokens at {_GPU_PRICE.value:.2f} a GPU-hour, with every step full.")
    print(f"Compute is fitted to one H100. The collectives are modelled{caveat}.")
    return 0


if __name__ == "__main__":
    run(main)
