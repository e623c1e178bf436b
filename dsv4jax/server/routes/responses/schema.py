"""The body of /v1/responses."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

import pydantic

from dsv4jax.server.chat_format.turn import Effort, TurnOptions
from dsv4jax.server.wire.constraints import ResponseFormat
from dsv4jax.server.wire.limits import MAX_MESSAGES, MAX_TOOLS
from dsv4jax.server.wire.options import SamplingOptions, StopStrings, TopCount
from dsv4jax.server.wire.validation import (
    NOT_STORED,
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

_NO_DEFINITION = "this model was not trained on its built-in definition; define it as a function tool"
_NOT_READABLE = "this server cannot show it to the model, and the conversation would be incomplete without it"


class TextPart(Record):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str
    annotations: Hint = None
    logprobs: Hint = None
    prompt_cache_breakpoint: Hint = None


class RefusalPart(Record):
    type: Literal["refusal"]
    text: str = pydantic.Field(alias="refusal")


_Parts = Array[Annotated[TextPart | RefusalPart, one_of(TextPart, RefusalPart, otherwise=TEXT_ONLY)]]
Content = Annotated[_Parts, or_string(_Parts, lambda text: {"type": "input_text", "text": text})]


class ClientTool(Record):
    name: str
    description: str = ""
    defer_loading: bool = False
    allowed_callers: Array[str] = ["direct"]
    runs_async: Hint = pydantic.Field(None, alias="async")


class FunctionTool(ClientTool):
    type: Literal["function"] = "function"
    parameters: JsonObject | None = None
    strict: bool = False
    output_schema: Hint = None


class CustomFormat(Record):
    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = None


class CustomTool(ClientTool):
    type: Literal["custom"]
    format: CustomFormat = pydantic.Field(default_factory=CustomFormat)


class Namespace(Record):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Array[Annotated[FunctionTool | CustomTool, one_of(FunctionTool, CustomTool, default="function")]]


class ToolSearch(Record):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str = ""
    parameters: JsonObject | None = None


class ServerTool(Record):
    """A tool that OpenAI's servers run."""

    type: Literal[
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
        "file_search",
        "code_interpreter",
        "image_generation",
        "mcp",
        "clock",
        "programmatic_tool_calling",
    ]


AnyTool = FunctionTool | CustomTool | Namespace | ToolSearch | ServerTool
_Tool = Annotated[
    AnyTool,
    one_of(FunctionTool, CustomTool, Namespace, ToolSearch, ServerTool, default="function", otherwise=_NO_DEFINITION),
]
Tools = Annotated[list[_Tool], pydantic.Field(max_length=MAX_TOOLS, fail_fast=True)]


class Item(Record):
    id: Hint = None
    status: Hint = None


class Message(Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content = []
    phase: Hint = None


class Reasoning(Item):
    type: Literal["reasoning"]
    content: Content = []
    summary: Content = []
    encrypted_content: str = ""


class CallItem(Item):
    call_id: str = ""
    name: str
    namespace: str | None = None
    caller: Hint = None
    runs_async: Hint = pydantic.Field(None, alias="async")


class FunctionCall(CallItem):
    type: Literal["function_call"]
    arguments: Annotated[Any, pydantic.WithJsonSchema({"type": ["string", "object"]})] = ""


class CustomCall(CallItem):
    type: Literal["custom_tool_call"]
    input: str = ""


class CallOutput(Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Content = []
    name: Hint = None
    namespace: Hint = None
    caller: Hint = None


class ToolSearchCall(Item):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: Any = ""
    execution: Hint = None


class ToolSearchOutput(Item):
    type: Literal["tool_search_output"]
    call_id: str | None = None
    tools: Tools = []
    execution: Hint = None


class AdditionalTools(Item):
    type: Literal["additional_tools"]
    tools: Tools
    role: Hint = None


class TimeReminder(Item):
    type: Literal["current_time_reminder"]
    current_time: str


class ItemReference(Record):
    type: Literal["item_reference"] = "item_reference"
    id: str


class Trace(Item):
    """A note of what another server did. It holds no result; the message that followed it does."""

    type: Literal["web_search_call", "mcp_list_tools", "reasoning_deadline"]


AnyItem = (
    Message
    | Reasoning
    | FunctionCall
    | CustomCall
    | CallOutput
    | ToolSearchCall
    | ToolSearchOutput
    | AdditionalTools
    | TimeReminder
    | ItemReference
    | Trace
)


def _untyped_item(item: dict[str, Any]) -> str:
    return "item_reference" if item.keys() <= {"id", "type"} and "id" in item else "message"


InputItem = Annotated[AnyItem, one_of(*AnyItem.__args__, default=_untyped_item, otherwise=_NOT_READABLE)]
_Input = Annotated[list[InputItem], pydantic.Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]


class ChoiceMode(Options):
    type: Literal["auto", "none", "required"]


class NamedChoice(Record):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedChoice(Options):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Array[Annotated[NamedChoice | ServerTool, one_of(NamedChoice, ServerTool, default="function")]]


Choice = Annotated[
    ChoiceMode | NamedChoice | AllowedChoice,
    one_of(
        ChoiceMode,
        NamedChoice,
        AllowedChoice,
        from_string="type",
        otherwise="only a function or a custom tool can be forced",
    ),
]


class ReasoningOptions(Options):
    effort: Effort | None = None
    summary: Hint = None  # the reasoning itself is returned
    generate_summary: Hint = None
    context: Hint = None
    mode: Hint = None
    experimental: Hint = None


class TextOptions(Options):
    format: ResponseFormat | None = None
    verbosity: Hint = None


class ResponsesRequest(TurnOptions, SamplingOptions):
    """The body of /v1/responses."""

    input: Annotated[_Input, or_string(_Input, lambda text: {"role": "user", "content": text})]
    instructions: str | None = None
    max_output_tokens: pydantic.PositiveInt | None = None
    stop: StopStrings = []
    tools: Tools = []
    tool_choice: Choice | None = None
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = pydantic.Field(default_factory=ReasoningOptions)
    text: TextOptions = pydantic.Field(default_factory=TextOptions)
    top_logprobs: TopCount = 0
    include: Array[str] = []  # all but two of its values are about tools that only a server could run
    store: bool = True  # whether a later request may name this reply's items
    background: Literal[False] = False

    access_programs: Hint = None
    background_options: Hint = None
    client_metadata: Hint = None
    context_management: Hint = None  # without this or `truncation`, a prompt that is too long is refused
    truncation: Hint = None
    image: Hint = None
    max_tool_calls: Hint = None  # counts only the tools that a server runs
    storage_routing: Hint = None
    stream_options: Hint = None

    previous_response_id: Annotated[None, refused(NOT_STORED)] = None
    conversation: Annotated[None, refused(NOT_STORED)] = None
    prompt: Annotated[None, refused("this server holds no prompt templates")] = None
    moderation: Annotated[None, refused("this server has no moderation model")] = None
