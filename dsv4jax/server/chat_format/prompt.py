"""From a chat request in any protocol to a prompt, a grammar and a reply parser.

deepseek-recipe reads the messages and tools and writes the prompt. It mirrors DeepSeek's hosted API, which overrides
or refuses much that other servers honour, so thinking, effort, tool choice and the answer's form are decided here.
"""

import dataclasses
import json
import reprlib
from collections.abc import Collection, Sequence
from typing import Any, Literal

import deepseek_recipe as recipe

from dsv4jax.server.chat_format.tool_grammar import Markers, ToolRule, reply_grammar
from dsv4jax.server.errors import ApiError, invalid
from dsv4jax.server.wire.constraints import Constraint
from dsv4jax.server.wire.fields import Fields
from dsv4jax.server.wire.vocabulary import Vocabulary

type Request = recipe.ChatCompletionRequest | recipe.ResponsesRequest | recipe.MessagesRequest

# For each name: the package's level for the first release, and for 0731. The package's "low" adds nothing to the
# prompt, its "high" is what the first release called "max", and its "max" exists only in 0731.
_EFFORTS: dict[str, tuple[Any, Any]] = {
    "minimal": ("low", "low"),
    "low": ("low", "low"),
    "medium": ("low", "high"),
    "high": ("low", "high"),
    "xhigh": ("high", "high"),
    "max": ("high", "max"),
}
EFFORT_NAMES = ("none", *_EFFORTS)


@dataclasses.dataclass
class Turn:
    """What a request asks of the next assistant turn."""

    thinking: bool | None = None  # None if the client did not say
    effort: str | None = None
    thinking_budget: int | None = None
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one tool that "required" allows
    parallel_calls: bool = True
    strict_tools: set[str] = dataclasses.field(default_factory=set)
    constraint: Constraint | None = None
    continues: bool = False  # the last message is the start of the reply
    stop: Sequence[str] = ()

    def read_thinking(self, fields: Fields) -> None:
        """Takes the switches that the protocols share: DeepSeek's and Anthropic's `thinking`, and vLLM's."""
        thinking, template = fields.child("thinking"), fields.child("chat_template_kwargs")
        kind = thinking.choice("type", ("enabled", "adaptive", "disabled"))
        switches = {template.take("thinking", bool), template.take("enable_thinking", bool)}
        switches = (switches | {None if kind is None else kind != "disabled"}) - {None}
        if len(switches) > 1:
            raise invalid("chat_template_kwargs", "turns thinking both on and off")
        self.thinking = switches.pop() if switches else None
        self.effort = template.choice("reasoning_effort", EFFORT_NAMES, self.effort)
        budget = fields.integer("thinking_token_budget", 1)
        self.thinking_budget = thinking.integer("budget_tokens", 1, default=budget)
        thinking.only(display=["summarized"])
        thinking.finish()
        template.finish()

    def read_openai_tool_choice(self, fields: Fields) -> None:
        self.parallel_calls = fields.take("parallel_tool_calls", bool, default=True)
        if not isinstance(fields.given.get("tool_choice"), dict):
            self.tool_choice = fields.choice("tool_choice", ("auto", "none", "required"), "auto")
            return
        named = fields.child("tool_choice")
        named.choice("type", ("function", "custom"))
        holder = named.child("function") if "function" in named.given else named
        self.tool_choice, self.tool_name = "required", holder.require("name", str)
        holder.finish()
        named.finish()

    def take_strict(self, tools: Sequence[Any], namespace: str = "") -> list[Any]:
        """Returns the tools without `strict`, under which the package allows only what the hosted API can enforce."""
        plain = []
        for tool in tools:
            match tool:
                case {"function": dict(function)}:
                    tool = tool | {"function": self.take_strict([function])[0]}
                case {"type": "namespace", "name": str(name), "tools": list(members)}:
                    tool = tool | {"tools": self.take_strict(members, f"{name}__")}
                case {"strict": bool(strict), "name": str(name)}:
                    self.strict_tools |= {namespace + name} if strict else set()
                    tool = {key: value for key, value in tool.items() if key != "strict"}
            plain.append(tool)
        return plain

    @property
    def thinks(self) -> bool:
        if self.thinking is not None:
            return self.thinking
        return self.tool_choice != "required" if self.effort is None else self.effort != "none"


@dataclasses.dataclass(frozen=True)
class Prompt:
    ids: list[int]
    request: recipe.ConversationRequest
    parsing: recipe.ParsingOptions
    tools: Sequence[recipe.ToolDefinition]


class ChatFormat:
    def __init__(self, model: str, vocabulary: Vocabulary, markers: Markers, is_0731: bool) -> None:
        self.model, self.vocabulary, self.markers = model, vocabulary, markers
        self.options = recipe.ConversionOptions().with_model_alias(model, recipe.ModelVersion.DeepseekV4Pro)
        self._is_0731 = is_0731
        tokenizer = vocabulary.tokenizer
        self.tokenizer = recipe.Tokenizer.from_str(tokenizer.to_str())
        self.special_ids = {token for token, added in tokenizer.get_added_tokens_decoder().items() if added.special}
        self.partial_ids = {token for token, piece in enumerate(vocabulary.pieces) if not piece or "\ufffd" in piece}
        self._encoding = recipe.DeepseekV4Encoding().with_tokenizer(self.tokenizer)

    @classmethod
    def of(cls, model: str, vocabulary: Vocabulary, is_0731: bool) -> "ChatFormat | None":
        """None unless the model has a tokenizer with the format's markers."""
        if not vocabulary.pieces:
            return None
        think_end, dsml = map(vocabulary.tokenizer.token_to_id, ("</think>", "｜DSML｜"))
        return None if think_end is None or dsml is None else cls(model, vocabulary, Markers(think_end, dsml), is_0731)

    def prompt(self, protocol: type[Request], body: dict[str, Any], turn: Turn, param: str = "messages") -> Prompt:
        """`body` holds only the fields that the package is to read. `param` names its messages."""
        try:
            options = self.options.with_default_thinking_mode(turn.thinks)
            request = protocol(body | {"model": self.model}).convert(options)
        except (recipe.ConversionError, ValueError) as error:
            raise refusal(error) from None
        source = request.conversation
        messages, tools = source.messages, [] if turn.tool_choice == "none" else source.tools
        if turn.tool_choice == "required" and not tools:
            raise invalid("tool_choice", "forces a call, but there are no tools")
        if turn.tool_name is not None and all(tool.name != turn.tool_name for tool in tools):
            raise invalid("tool_choice", f"names {reprlib.repr(turn.tool_name)}, which is not among the tools")

        parsing = request.parsing_options
        parsing.parse_tool_calls, parsing.stop_sequences = bool(tools), turn.stop
        turn.continues |= messages[-1].prefix
        if turn.continues:
            last = messages[-1]
            if last.role != "assistant" or last.tool_calls:
                raise invalid(param, "must end with an assistant message without tool calls, to be continued")
            messages[-1] = recipe.AssistantMessage(last.content, last.reasoning_content, prefix=True)
            if turn.thinks:
                stages = recipe.ThinkingInitialStage
                stage = stages.ContentContinuation if last.content else stages.ReasoningContinuation
                parsing.thinking_initial_stage = stage

        self.vocabulary.check_characters(param, sum(len(message.content) for message in messages))
        effort = _EFFORTS.get(turn.effort or "high", _EFFORTS["high"])[self._is_0731]
        conversation = recipe.Conversation(
            messages,
            thinking_mode=turn.thinks,
            tools=tools,
            reasoning_effort=effort if turn.thinks else None,
            response_schema=turn.constraint.schema if turn.constraint else None,
        )
        return Prompt(self._encoding.encode(conversation), request, parsing, tools)

    def grammar(self, prompt: Prompt, turn: Turn, max_tokens: int | None) -> str | None:
        """None if the reply is free, which spares the engine a mask for every token."""
        stage = prompt.parsing.thinking_initial_stage
        thinking = stage is not None and stage.starts_in_reasoning()
        budget = turn.thinking_budget if thinking else None
        if budget is not None and budget >= (max_tokens or self.vocabulary.max_context) - 1:
            budget = None
        forced = turn.tool_choice == "required"
        tools = [
            ToolRule(tool.name, tool.parameters if forced or tool.name in turn.strict_tools else None)
            for tool in prompt.tools
            if turn.tool_name in (None, tool.name)
        ]
        binds_calls = forced or (tools and not turn.parallel_calls) or any(tool.schema is not None for tool in tools)
        if not (turn.constraint or binds_calls or budget):
            return None
        if turn.constraint and turn.continues and not thinking:
            raise invalid(turn.constraint.param, "cannot be enforced on an answer that the request has begun")
        return reply_grammar(
            self.markers,
            thinking=thinking,
            budget=budget,
            answer=turn.constraint.grammar if turn.constraint else None,
            tools=tools,
            forced=forced,
            parallel=turn.parallel_calls,
        )


def refusal(error: recipe.ConversionError | ValueError) -> ApiError:
    message = json.loads(error.body)["error"]["message"] if isinstance(error, recipe.ConversionError) else str(error)
    return ApiError(400, message[:1000])


def check_parts(param: str, content: Any, allowed: Collection[str]) -> None:
    """The package would put a placeholder in the prompt for an image or a file, or drop the part."""
    for index, part in enumerate(content if isinstance(content, list) else ()):
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str) or kind not in allowed:
            raise invalid(f"{param}[{index}]", f"has the type {reprlib.repr(kind)}; this model reads text only")
        check_parts(f"{param}[{index}].content", part.get("content"), allowed)
