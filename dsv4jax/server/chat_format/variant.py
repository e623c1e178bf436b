"""What differs between the releases' chat formats."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal

import deepseek_recipe as recipe

from dsv4jax.config import Encoder

type EncoderEffort = Literal["low", "high", "max"]

DSML = "｜DSML｜"  # the token inside every tag of a tool call
THINK_START = "<think>"
THINK_END = "</think>"
REMINDER = "<｜latest_reminder｜>"
SYSTEM = "<｜System｜>"
END_OF_TURN = "<｜end▁of▁sentence｜>"


@dataclasses.dataclass(frozen=True)
class TagNames:
    """What follows the DSML token in the tags around a block of calls, one call, and one argument."""

    block: str
    call: str
    parameter: str


@dataclasses.dataclass(frozen=True)
class Variant:
    """One release's chat format.

    Attributes:
        encoding: Makes deepseek-recipe's prompt encoder.
        model_version: deepseek-recipe's name for the model.
        tags: The names in the tags of tool calls.
        efforts: For each reasoning effort of the protocols, the encoder's.
        marks_system_messages: Whether a system message starts with a marker, and so can stand anywhere. Without one,
            the encoder moves every system message to the top of the prompt.
        numbers_effort: Whether the prompt states the effort as a number, so that a request may give any.
        has_namespaces: Whether the model knows a tool of a group as `group::name`.
    """

    encoding: Callable[[], recipe.DeepseekV4Encoding | recipe.DeepseekV41Encoding]
    model_version: recipe.ModelVersion
    tags: TagNames
    efforts: Mapping[str, EncoderEffort]
    marks_system_messages: bool
    numbers_effort: bool
    has_namespaces: bool


# The encoder follows 0731. Its "low" adds nothing to the prompt, its "high" is what the first release called "max",
# and its "max" exists only in 0731.
V4 = Variant(
    encoding=recipe.DeepseekV4Encoding,
    model_version=recipe.ModelVersion.DeepseekV4Pro,
    tags=TagNames(block="tool_calls", call="invoke", parameter="parameter"),
    efforts={"minimal": "low", "low": "low", "medium": "low", "high": "low", "xhigh": "high", "max": "high"},
    marks_system_messages=False,
    numbers_effort=False,
    has_namespaces=False,
)
V4_0731 = dataclasses.replace(
    V4, efforts={"minimal": "low", "low": "low", "medium": "high", "high": "high", "xhigh": "high", "max": "max"}
)
# The encoder writes its "low", "high" and "max" as 50, 75 and 100.
V41 = Variant(
    encoding=recipe.DeepseekV41Encoding,
    model_version=recipe.ModelVersion.DeepseekV41Flash,
    tags=TagNames(block=" calls", call=" invoke", parameter=" parameter"),
    efforts=V4_0731.efforts,
    marks_system_messages=True,
    numbers_effort=True,
    has_namespaces=True,
)

BY_ENCODER: Mapping[Encoder, Variant] = {"first": V4, "0731": V4_0731, "v41": V41}
