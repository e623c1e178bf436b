"""A request's messages and tools, in a form that no protocol shapes.

No order of messages is refused. Agents trim and edit their histories, and the format can write any order.
"""

import dataclasses
import functools
import json
import logging
import re
import reprlib
from collections.abc import Iterable
from typing import Any, Literal

from dsv4jax.server.errors import invalid
from dsv4jax.server.wire.limits import MAX_TOOL_NAME_CHARS, MAX_TOOLS

logger = logging.getLogger(__name__)

type Role = Literal["system", "user", "assistant", "tool", "latest_reminder"]

FREEFORM_PARAMETER = "input"  # the format has only functions, so a tool that takes free text gets it as this argument
_TOOL_NAME = re.compile(rf'[^"<>\n\r]{{1,{MAX_TOOL_NAME_CHARS}}}')  # anything that fits in a tag
_NOTICES_REMEMBERED = 256


@dataclasses.dataclass(frozen=True)
class Tool:
    """A tool that the client runs.

    Attributes:
        name: The name that the model writes, which starts with the namespace if there is one.
        description: What the tool does.
        parameters: The JSON schema of its arguments.
        strict: Whether every call must fit the schema.
        deferred: Whether it is left out of the list at the top of the prompt, for a tool search to find.
        kind: How the protocol reports a call.
        namespace: The group that it belongs to and its name there, which a call reports instead of `name`.
    """

    name: str
    description: str = ""
    parameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    strict: bool = False
    deferred: bool = False
    kind: Literal["function", "custom", "tool_search"] = "function"
    namespace: tuple[str, str] | None = None

    @property
    def properties(self) -> dict[str, Any]:
        """The schema of each declared parameter."""
        properties = self.parameters.get("properties")
        return properties if isinstance(properties, dict) else {}

    @property
    def required(self) -> list[str]:
        """The names of the parameters that every call must give."""
        required = self.parameters.get("required")
        return [name for name in required if isinstance(name, str)] if isinstance(required, list) else []

    def definition(self) -> str:
        """Returns the line that describes the tool to the model."""
        return to_text({"name": self.name, "description": self.description, "parameters": self.parameters})


@dataclasses.dataclass(frozen=True)
class Call:
    """A call that the model made earlier. `arguments` is JSON text."""

    id: str
    name: str
    arguments: str


@dataclasses.dataclass
class Message:
    """One message. Its `texts` are joined as paragraphs, and so are its `thoughts`."""

    role: Role
    texts: list[str] = dataclasses.field(default_factory=list)
    thoughts: list[str] = dataclasses.field(default_factory=list)
    calls: list[Call] = dataclasses.field(default_factory=list)
    call_id: str | None = None  # the call that a tool message answers

    @property
    def content(self) -> str:
        return "\n\n".join(filter(None, self.texts))

    @property
    def reasoning(self) -> str:
        return "\n\n".join(filter(None, self.thoughts))


class Conversation:
    """The messages and the tools of a request. `param` is the field that holds the messages."""

    def __init__(self, param: str) -> None:
        self.param = param
        self.messages: list[Message] = []
        self.tools: dict[str, Tool] = {}
        self._revealed: set[str] = set()

    def add(self, role: Role, texts: Iterable[str] = (), call_id: str | None = None) -> Message:
        """Appends a message, and returns it."""
        self.messages.append(Message(role, list(texts), call_id=call_id))
        return self.messages[-1]

    def assistant_turn(self) -> Message:
        """Returns the assistant message that is being built, for protocols that send a turn in several pieces."""
        if self.messages and self.messages[-1].role == "assistant":
            return self.messages[-1]
        return self.add("assistant")

    def add_tool(self, param: str, tool: Tool, replaces: bool = False) -> None:
        """Offers a tool, which the field `param` defines. With `replaces`, it may differ from one of its name."""
        if not _TOOL_NAME.fullmatch(tool.name):
            problem = f"a name has 1 to {MAX_TOOL_NAME_CHARS} characters, and no quote, angle bracket or line break"
            raise invalid(param, f"has the name {reprlib.repr(tool.name)}; {problem}")
        known = self.tools.setdefault(tool.name, tool)
        if (known.kind, known.parameters) != (tool.kind, tool.parameters):
            if not replaces:
                raise invalid(param, f"defines {tool.name!r} a second time, with other parameters")
            self.tools[tool.name] = tool
            self._revealed.discard(tool.name)
        if len(self.tools) > MAX_TOOLS:
            raise invalid(param, f"passes the limit of {MAX_TOOLS} tools")

    def reveal_tool(self, name: str) -> str:
        """Returns what a search result says about a tool: its definition the first time, and then only its name."""
        if name in self._revealed or name not in self.tools:
            return to_text({"name": name})
        self._revealed.add(name)
        return self.tools[name].definition()

    def list_tools(self, names: Iterable[str]) -> None:
        """Moves deferred tools to the list at the top of the prompt, unless a search result has shown them."""
        for name in names:
            if name in self.tools and name not in self._revealed:
                self.tools[name] = dataclasses.replace(self.tools[name], deferred=False)


def object_schema(schema: dict[str, Any] | None) -> dict[str, Any]:
    """Returns a tool's parameters with the type that clients often leave out."""
    if schema is None:
        return {}
    return schema if "type" in schema else {"type": "object", "properties": {}} | schema


def freeform_tool(name: str, description: str, *, syntax: str | None, grammar: str | None) -> Tool:
    """Returns an OpenAI custom tool, which takes free text. Its grammar is shown to the model, and not enforced."""
    text: dict[str, Any] = {"type": "string"}
    if grammar is not None:
        text["description"] = f"Text that matches this {syntax} grammar:\n{grammar}"
    parameters = {"type": "object", "properties": {FREEFORM_PARAMETER: text}, "required": [FREEFORM_PARAMETER]}
    return Tool(name, description, parameters, kind="custom")


def freeform_input(arguments: str) -> str:
    """Returns the text in a whole call of a custom tool. If the model gave several arguments, that is their JSON."""
    values = list(json.loads(arguments).values())
    if not values:
        return ""
    return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments


def to_text(value: Any) -> str:
    """Returns the JSON of a value that a request holds. Unlike `json.dumps`, this lets other threads run."""
    return "".join(json.JSONEncoder(ensure_ascii=False).iterencode(value))


@functools.lru_cache(_NOTICES_REMEMBERED)
def log_once(notice: str) -> None:
    """Tells the operator of something that requests ask for and do not get. Agents repeat it in every request."""
    logger.warning("%s", notice)


def leave_out_tool(kind: str) -> None:
    """Notes a tool that only the provider's servers could run. The model answers without it."""
    log_once(f"Requests offer the tool {reprlib.repr(kind)}, which only a server could run. It is left out.")
