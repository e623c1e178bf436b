"""Predicts what a deployment holds, how fast it runs and what it costs. It needs no GPU and no weights.

python -m dsv4jax.plan --model flash --gpu H100 --mesh 8 --context 8192 --requests_per_s 50
"""

import math

from absl import app, flags

from dsv4jax.checkpoint.load import PRESETS, read_config
from dsv4jax.checkpoint.quantize import FORMATS
from dsv4jax.cli.command import command
from dsv4jax.cost import GPUS, CostModel
from dsv4jax.parallel.mesh import parse_mesh
from dsv4jax.plan.capacity import forecast, largest_batch, recommend

_MODEL = flags.DEFINE_string("model", "flash", "`flash`, `pro`, or a folder or Hugging Face id with a config.json.")
_GPU = flags.DEFINE_enum("gpu", "H100", list(GPUS), "The kind of GPU.")
_MESH = flags.DEFINE_string("mesh", "8", "GPUs in one instance: 8, or expert x tensor as in 2x4.")
_CONTEXT = flags.DEFINE_integer("context", 8192, "Tokens of a request, prompt and output together.", lower_bound=2)
_OUTPUT_TOKENS = flags.DEFINE_integer("output_tokens", None, "Of a request. By default an eighth of --context.", 1)
_WEIGHT_FORMAT = flags.DEFINE_enum("weight_format", "mxfp4", FORMATS, "Of the routed experts.")
_BATCH = flags.DEFINE_integer("batch", None, "Requests at once. By default, a range up to the most.", lower_bound=1)
_GPU_PRICE = flags.DEFINE_float("gpu_price", 2.0, "Of one GPU for one hour.", lower_bound=0)
_REQUESTS_PER_S = flags.DEFINE_float("requests_per_s", None, "The rate to count instances for.", 0, 1e9)


@command
def main() -> int:
    config, (groups, tensor) = PRESETS.get(_MODEL.value) or read_config(_MODEL.value), parse_mesh(_MESH.value)
    devices, context = groups * tensor, _CONTEXT.value
    if (output := _OUTPUT_TOKENS.value or -(-context // 8)) >= context:
        raise ValueError(f"--output_tokens {output} leaves no prompt in a --context of {context}")
    costs = CostModel(config, GPUS[_GPU.value], devices, _WEIGHT_FORMAT.value, tensor=tensor)  # type: ignore[arg-type]
    most, price = largest_batch(costs, context), devices * _GPU_PRICE.value / 3600 * 1e6
    weights = (
        f"{costs.weight_bytes() / 1e9:.1f} GB of weights on each GPU of {costs.hardware.memory_bytes / 1e9:.0f} GB"
    )
    if most < (_BATCH.value or 1):
        print(f"It does not fit: {weights} leave room for {most} requests of {context:,} tokens.")
        if other := recommend(costs, _BATCH.value or 1, context):
            print(f"--mesh {other} does.")
        return 2
    print(f"It fits: {weights}, and up to {most:,} requests of {context:,} tokens.\n")
    print("| Requests | Step, ms | Exchange, ms | Floor, ms | Tokens/s a GPU", end=" ")
    print("| Million in | Million out | Instances | Best mesh |")
    print("|--:" * 9 + "|")
    for batch in [_BATCH.value] if _BATCH.value else [*(n for n in (1, 8, 32, 80, 256, 1024) if n < most), most]:
        f = forecast(costs, batch, context, context - output)
        busy_s = (context - output) * f.prompt_token_s + output * f.step_s / batch  # for one request
        times = " | ".join(f"{1e3 * seconds:.1f}" for seconds in (f.step_s, f.exchange_s, f.floor_s))
        prices = f"{price * f.prompt_token_s:.3f} | {price * f.step_s / batch:.3f}"
        instances = math.ceil(_REQUESTS_PER_S.value * busy_s) if _REQUESTS_PER_S.value else ""
        best = recommend(costs, batch, context)
        print(f"| {batch} | {times} | {batch / f.step_s / devices:,.0f} | {prices} | {instances} | {best} |")
    scaled = "" if _GPU.value == "H100" else f", and so is the {_GPU.value}: its rates come from its data sheet"
    print(f"\nPrices are for a million tokens at {_GPU_PRICE.value:.2f} a GPU-hour, with every step full.")
    print(f"Compute is fitted to one H100. The collectives are modelled{scaled}.")
    return 0


if __name__ == "__main__":
    app.run(main)
