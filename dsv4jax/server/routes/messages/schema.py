"""The bodies of /v1/messages and /v1/messages/count_tokens."""

# pydantic copies a mutable default for each instance.
# ruff: noqa: RUF012

import re
from typing import Annotated, Any, Literal

import pydantic

from dsv4jax.server.chat_format.turn import Effort, TurnOptions
from dsv4jax.server.wire.constraints import ResponseFormat
from dsv4jax.server.wire.limits import MAX_MESSAGES, MAX_TOOLS
from dsv4jax.server.wire.options import SamplingOptions, StopStrings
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

_DATE_SUFFIX = re.compile(r"_\d{8}$")
_NOT_TEXT = dict.fromkeys(("image", "container_upload", "browser_state"), TEXT_ONLY)
_FROM_ANOTHER_SERVER = "only the server that made it can read it"


class Block(Record):
    cache_control: Hint = None  # every prefix is cached


class Text(Block):
    type: Literal["text"]
    text: str
    citations: Hint = None


def _text_block(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


_Texts = Array[Annotated[Text, one_of(Text, otherwise=TEXT_ONLY)]]
Texts = Annotated[_Texts, or_string(_Texts, _text_block)]


class TextSource(Record):
    type: Literal["text"]
    data: str
    media_type: Hint = None


class ContentSource(Record):
    type: Literal["content"]
    content: Texts


class Document(Block):
    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, one_of(TextSource, ContentSource, otherwise=TEXT_ONLY)]
    title: str = ""
    context: str = ""
    citations: Hint = None


class SearchResult(Block):
    type: Literal["search_result"]
    content: Texts
    source: str = ""
    title: str = ""
    citations: Hint = None


class ToolReference(Block):
    """What a tool search that the client ran has found."""

    type: Literal["tool_reference"]
    tool_name: str


class Thinking(Block):
    type: Literal["thinking"]
    thinking: str
    signature: Hint = None


class ToolUse(Block):
    type: Literal["tool_use"]
    id: str = ""
    name: str
    input: JsonObject = {}
    caller: Hint = None
    toolset_name: Hint = None


Readable = Text | Document | SearchResult | ToolReference
_ResultBlocks = Array[Annotated[Readable, one_of(Text, Document, SearchResult, ToolReference, otherwise=TEXT_ONLY)]]


class ToolResult(Block):
    type: Literal["tool_result"]
    tool_use_id: str | None = None
    content: Annotated[_ResultBlocks, or_string(_ResultBlocks, _text_block)] = []
    is_error: bool = False
    status: str | None = None
    toolset_name: Hint = None


class Opaque(Block):
    """Another server's encrypted reasoning or web search. The text that followed it has what it found."""

    type: Literal["redacted_thinking", "server_tool_use", "web_search_tool_result"]


_Blocks = Array[
    Annotated[
        Text | Document | SearchResult | Thinking | ToolUse | ToolResult | Opaque,
        one_of(
            Text,
            Document,
            SearchResult,
            Thinking,
            ToolUse,
            ToolResult,
            Opaque,
            refusals=_NOT_TEXT,
            otherwise=_FROM_ANOTHER_SERVER,
        ),
    ]
]


class Message(Record):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, or_string(_Blocks, _text_block)] = []
    clear_at: Hint = None
    output_config: Hint = None


class CustomTool(Block):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: JsonObject | None = None
    input_examples: Array[JsonObject] = []
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: Array[str] = ["direct"]
    eager_input_streaming: Hint = None


class ServerTool(Record):
    """A tool that Anthropic's servers run. Its type may end in a date."""

    type: Literal[
        "web_search",
        "web_fetch",
        "code_execution",
        "tool_search_tool_bm25",
        "tool_search_tool_regex",
        "advisor",
        "mcp_toolset",
        "wait",
    ]


def _undated(tag: str) -> str:
    return _DATE_SUFFIX.sub("", tag)


Tool = Annotated[
    CustomTool | ServerTool,
    one_of(
        CustomTool,
        ServerTool,
        default="custom",
        normalize=_undated,
        otherwise="this model was not trained on its built-in definition; give it a name and an input_schema",
    ),
]


class ToolChoice(Options):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputConfig(Options):
    effort: Effort | None = None
    format: ResponseFormat | None = None
    task_budget: Hint = None


class CountTokensRequest(TurnOptions):
    """The fields that shape the prompt, which are the body of /v1/messages/count_tokens."""

    model: str | None = None
    messages: Annotated[list[Message], pydantic.Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: Texts = []
    tools: Annotated[list[Tool], pydantic.Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: ToolChoice = pydantic.Field(default_factory=ToolChoice)
    output_config: OutputConfig = pydantic.Field(default_factory=OutputConfig)
    output_format: ResponseFormat | None = None  # the earlier name of `output_config.format`
    stop_sequences: StopStrings = []
    mcp_servers: Array[Any] = []  # tools that only a server could run

    metadata: Hint = None
    cache_control: Hint = None
    context_management: Hint = None  # without it the prompt keeps more; one that is too long is still refused
    speed: Hint = None
    user_profile_id: Hint = None
    workspace_id: Hint = None
    compaction: Annotated[None, refused("this server writes no summaries")] = None
    thread: Annotated[None, refused(NOT_STORED)] = None


class MessagesRequest(CountTokensRequest, SamplingOptions):
    """The body of /v1/messages."""

    max_tokens: pydantic.PositiveInt

    billing_policy: Hint = None
    diagnostics: Hint = None
    fallback_credit_token: Hint = None
    fallbacks: Hint = None
    inference_geo: Hint = None
    server_timeout_minutes: Hint = None
    container: Annotated[None, refused("this server runs no code")] = None
    resumption: Annotated[None, refused(NOT_STORED)] = None
