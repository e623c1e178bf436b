"""What a request asks of the next assistant turn: whether it thinks, which tools it may call, and its form."""

import dataclasses
import reprlib
import typing
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import pydantic

from dsv4jax.server.chat_format.conversation import log_once
from dsv4jax.server.errors import invalid
from dsv4jax.server.wire.constraints import Constraint, ConstraintOptions
from dsv4jax.server.wire.validation import Hint, Options, agreed

MAX_EFFORT = 100

_EffortName = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EffortNumber = Annotated[int, pydantic.Field(ge=1, le=MAX_EFFORT)]


def _check_effort(effort: Any) -> Any:
    names = typing.get_args(_EffortName)
    if effort in names or (type(effort) is int and 1 <= effort <= MAX_EFFORT):
        return effort
    expected = f"{', '.join(map(repr, names))} or an integer from 1 to {MAX_EFFORT}"
    raise ValueError(f"must be {expected}, not {reprlib.repr(effort)}")


# A plain union would report a fault once for each member, under a path that holds the member's name.
Effort = Annotated[
    _EffortName | int, pydantic.PlainValidator(_check_effort, json_schema_input_type=_EffortName | _EffortNumber)
]


@dataclasses.dataclass(frozen=True)
class Thinking:
    """What a request says about reasoning. Each value is None if it says nothing.

    Attributes:
        enabled: Whether the model thinks before it answers.
        effort: How hard, as a name or a number.
        budget: The most tokens of reasoning.
        effort_param: The field that gave the effort.
    """

    enabled: bool | None = None
    effort: Effort | None = None
    budget: int | None = None
    effort_param: str = "reasoning_effort"


@dataclasses.dataclass(frozen=True)
class ToolChoice:
    """Which calls the model may make.

    Attributes:
        mode: Whether it may, may not or must call a tool.
        names: The tools that it may call, or None for all. The prompt lists all, so that its prefix stays cached.
        parallel: Whether it may make several calls.
    """

    mode: Literal["auto", "none", "required"] = "auto"
    names: Sequence[str] | None = None
    parallel: bool = True


@dataclasses.dataclass(frozen=True)
class Turn:
    """The next assistant turn.

    Attributes:
        thinking: What the request says about reasoning.
        tool_choice: Which calls the model may make.
        constraint: The form of the answer.
        stop: Strings that end the answer. They never match in the reasoning or in a call.
        start: "new" opens a turn, "continue" goes on with the last message, and "none" ends the prompt after it.
    """

    thinking: Thinking = Thinking()
    tool_choice: ToolChoice = ToolChoice()
    constraint: Constraint | None = None
    stop: Sequence[str] = ()
    start: Literal["new", "continue", "none"] = "new"

    @property
    def thinks(self) -> bool:
        """Thinking is on by default, except before a forced call, where clients expect the call at once."""
        if self.thinking.enabled is not None:
            return self.thinking.enabled
        if self.thinking.effort is not None:
            return self.thinking.effort != "none"
        return self.tool_choice.mode != "required"


class ThinkingConfig(Options):
    """DeepSeek's and Anthropic's `thinking`."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] | None = None
    budget_tokens: pydantic.PositiveInt | None = None
    display: Hint = None  # the reasoning is always returned, since a tool loop must send it back
    block_binding: Hint = None


class TemplateArguments(Options):
    """vLLM's and SGLang's `chat_template_kwargs`."""

    thinking: bool | None = None
    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None


class TurnOptions(ConstraintOptions):
    """The switches for reasoning that all three chat protocols take."""

    thinking: ThinkingConfig = pydantic.Field(default_factory=ThinkingConfig)
    chat_template_kwargs: TemplateArguments = pydantic.Field(default_factory=TemplateArguments)
    thinking_token_budget: pydantic.PositiveInt | None = None

    def read_thinking(self, effort_param: str, effort: Effort | None) -> Thinking:
        """Gathers the switches, and refuses any two that conflict.

        Args:
            effort_param: The protocol's own field for the effort.
            effort: Its value.
        """
        template = self.chat_template_kwargs
        enabled = agreed(
            {
                "thinking.type": None if self.thinking.type is None else self.thinking.type != "disabled",
                "chat_template_kwargs.thinking": template.thinking,
                "chat_template_kwargs.enable_thinking": template.enable_thinking,
            }
        )
        efforts = {effort_param: effort, "chat_template_kwargs.reasoning_effort": template.reasoning_effort}
        effort = agreed(efforts)
        effort_param = next((param for param, given in efforts.items() if given is not None), effort_param)
        budget = agreed(
            {"thinking.budget_tokens": self.thinking.budget_tokens, "thinking_token_budget": self.thinking_token_budget}
        )
        if enabled and effort == "none":
            raise invalid(effort_param, "is 'none', which conflicts with a switch that turns thinking on")
        if enabled is False and effort not in (None, "none"):
            # Anthropic's protocol allows the pair, and agents send their configured effort with every request.
            log_once(f"Requests turn thinking off, and also give '{effort_param}'. The effort has no effect on them.")
        return Thinking(enabled=enabled, effort=effort, budget=budget, effort_param=effort_param)
