"""Converts a checkpoint to Orbax or to the release's safetensors, a layer at a time.

dsv4jax convert --model deepseek-ai/DeepSeek-V4-Flash --output flash-orbax
"""

import logging

from absl import flags

from dsv4jax.checkpoint.quantize import FORMATS
from dsv4jax.checkpoint.save import convert
from dsv4jax.cli.command import command, run

_MODEL = flags.DEFINE_string("model", None, "A checkpoint folder, a Hugging Face id, or `nano`.", required=True)
_REVISION = flags.DEFINE_string("revision", None, "A branch, a tag or a commit hash of a Hugging Face id.")
_OUTPUT = flags.DEFINE_string("output", None, "A new or empty folder. Orbax also takes a gs:// URL.", required=True)
_FORMAT = flags.DEFINE_enum("format", "orbax", ["orbax", "safetensors"], "What to write.")
_WEIGHT_FORMAT = flags.DEFINE_enum("weight_format", None, FORMATS, "Requantises the routed experts to this format.")
_DTYPE = flags.DEFINE_enum("dtype", "bfloat16", ["bfloat16", "float32"], "The type of the unquantised matrices.")


@command
def main() -> None:
    """Converts the checkpoint that the flags name."""
    logging.getLogger("absl").setLevel(logging.WARNING)  # Orbax narrates every array
    convert(
        _MODEL.value,
        _OUTPUT.value,
        _FORMAT.value,  # type: ignore[arg-type]
        weight_format=_WEIGHT_FORMAT.value,  # type: ignore[arg-type]
        dtype=_DTYPE.value,
        progress=True,
        revision=_REVISION.value,
    )


if __name__ == "__main__":
    run(main)
