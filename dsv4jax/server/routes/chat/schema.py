"""The body of /v1/chat/completions."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

import pydantic

from dsv4jax.server.chat_format.turn import Effort, TurnOptions
from dsv4jax.server.wire.constraints import ResponseFormat
from dsv4jax.server.wire.limits import MAX_MESSAGES, MAX_TOOLS
from dsv4jax.server.wire.options import ChoiceCount, SamplingOptions, StopStrings, StreamOptions, TopCount
from dsv4jax.server.wire.validation import (
    TEXT_ONLY,
    Array,
    Hint,
    JsonObject,
    Options,
    Record,
    one_of,
    or_string,
    refused,
)


class TextPart(Record):
    type: Literal["text"]
    text: str
    prompt_cache_breakpoint: Hint = None


class RefusalPart(Record):
    type: Literal["refusal"]
    text: str = pydantic.Field(alias="refusal")


_Parts = Array[Annotated[TextPart | RefusalPart, one_of(TextPart, RefusalPart, otherwise=TEXT_ONLY)]]
Content = Annotated[_Parts, or_string(_Parts, lambda text: {"type": "text", "text": text})]


class FunctionInvocation(Record):
    name: str
    arguments: Annotated[Any, pydantic.WithJsonSchema({"type": ["string", "object"]})] = ""


class CustomInvocation(Record):
    name: str
    input: str = ""


class FunctionCall(Record):
    type: Literal["function"] = "function"
    id: str = ""
    function: FunctionInvocation


class CustomCall(Record):
    type: Literal["custom"]
    id: str = ""
    custom: CustomInvocation


class PlainMessage(Record):
    role: Literal["system", "developer", "user", "latest_reminder"]
    content: Content
    name: Hint = None  # the chat format has no names for speakers


class AssistantMessage(Record):
    role: Literal["assistant"]
    content: Content = []
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for the same
    refusal: str = ""
    tool_calls: Array[Annotated[FunctionCall | CustomCall, one_of(FunctionCall, CustomCall, default="function")]] = []
    function_call: FunctionInvocation | None = None
    prefix: bool = False  # DeepSeek's way to ask that the last message be continued
    name: Hint = None
    audio: Annotated[None, refused(TEXT_ONLY)] = None


class ToolMessage(Record):
    role: Literal["tool", "function"]
    content: Content = []
    tool_call_id: str | None = None
    name: Hint = None


Message = Annotated[
    PlainMessage | AssistantMessage | ToolMessage, one_of(PlainMessage, AssistantMessage, ToolMessage, key="role")
]


class FunctionDefinition(Record):
    name: str
    description: str = ""
    parameters: JsonObject | None = None
    strict: bool = False


class Grammar(Record):
    syntax: str
    definition: str


class CustomFormat(Record):
    type: Literal["text", "grammar"] = "text"
    grammar: Grammar | None = None


class CustomDefinition(Record):
    name: str
    description: str = ""
    format: CustomFormat | None = None


class FunctionTool(Record):
    type: Literal["function"] = "function"
    function: FunctionDefinition


class CustomTool(Record):
    type: Literal["custom"]
    custom: CustomDefinition


Tool = Annotated[FunctionTool | CustomTool, one_of(FunctionTool, CustomTool, default="function")]


class Named(Record):
    name: str


class ChoiceMode(Options):
    type: Literal["auto", "none", "required"]


class NamedChoice(Options):
    """One tool. Its name may stand at the top, as in the Responses protocol."""

    type: Literal["function", "custom"]
    function: Named | None = None
    custom: Named | None = None
    name: str = ""

    @property
    def tool_name(self) -> str:
        return (self.function or self.custom or self).name


class AllowedTools(Options):
    mode: Literal["auto", "required"]
    tools: Array[NamedChoice]


class AllowedChoice(Options):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


Choice = Annotated[
    ChoiceMode | NamedChoice | AllowedChoice,
    one_of(ChoiceMode, NamedChoice, AllowedChoice, default="function", from_string="type"),
]


class ChatPrompt(TurnOptions):
    """The fields that shape the prompt, which /tokenize takes too."""

    model: str | None = None
    messages: Annotated[list[Message], pydantic.Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    tools: Annotated[list[Tool], pydantic.Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Choice | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    response_format: ResponseFormat | None = None
    stop: StopStrings = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    web_search_options: JsonObject | None = None  # a tool that only a server could run
    add_special_tokens: Hint = None  # V4's tokenizer adds none either way
    functions: Annotated[None, refused("use 'tools'")] = None
    function_call: Annotated[None, refused("use 'tool_choice'")] = None


class ChatRequest(ChatPrompt, SamplingOptions):
    """The body of /v1/chat/completions."""

    max_completion_tokens: pydantic.PositiveInt | None = None
    max_tokens: pydantic.PositiveInt | None = None
    n: ChoiceCount = 1
    best_of: int | None = None  # only as `n`
    logprobs: bool = False
    top_logprobs: TopCount = 0
    prompt_logprobs: TopCount | None = None
    stream_options: StreamOptions = pydantic.Field(default_factory=StreamOptions)
    include_reasoning: bool = True
    return_token_ids: bool = False

    # These are accepted only with the value that asks for what happens anyway.
    echo: Literal[False] = False
    modalities: Array[Literal["text"]] = []
    separate_reasoning: Literal[True] = True
    stream_reasoning: Literal[True] = True
    return_tokens_as_token_ids: Literal[False] = False

    prediction: Hint = None
    verbosity: Hint = None
    audio: Annotated[None, refused(TEXT_ONLY)] = None
    moderation: Annotated[None, refused("this server has no moderation model")] = None
