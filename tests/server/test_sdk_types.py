"""Walks the request types of the installed OpenAI and Anthropic SDKs, so that no field or block is overlooked.

Every field and every member of a union is sent once. It must be declared in the published schema, as honoured or as
a hint, and be served; or it must be listed here, and be refused by name. A newer SDK fails this until someone decides.
"""

import functools
import types
import typing

import pydantic
import pytest
import typing_extensions
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from dsv4jax.server.errors import ApiError
from dsv4jax.server.routes import request_schemas
from tests.server.by_hand import CHAT, MESSAGES, RESPONSES, TEXT, prepare
from tests.server.harness import HI, tool

LEFT_OUT = {"ServerTool", "Trace", "Opaque"}  # these never reach the prompt, so their fields do not matter
ANTHROPIC = {"messages": HI, "tools": [{"name": "x"}]}
ANTHROPIC_REFUSED = """
    image base64 url file container_upload browser_state
    web_fetch_tool_result code_execution_tool_result bash_code_execution_tool_result
    text_editor_code_execution_tool_result tool_search_tool_result
    bash memory text_editor browser_toolset computer_toolset
    user:thinking user:tool_use
"""
CASES = {
    "completions": (TEXT, completion_create_params.CompletionCreateParamsStreaming, {"prompt": "x"}, "suffix"),
    "chat": (
        CHAT,
        chat_create_params.CompletionCreateParamsStreaming,
        {"messages": HI, "tools": [tool("x")], "logprobs": True},
        "audio functions function_call moderation image_url input_audio file",
    ),
    "responses": (
        RESPONSES,
        response_create_params.ResponseCreateParamsStreaming,
        {"input": "x", "instructions": "x", "tools": [{"type": "function", "name": "x"}]},
        """
        background conversation previous_response_id prompt moderation
        input_image input_audio input_file input_video_reference
        apply_patch computer computer_use_preview local_shell shell video_read
        file_search mcp programmatic_tool_calling
        apply_patch_call apply_patch_call_output computer_call computer_call_output local_shell_call
        local_shell_call_output shell_call shell_call_output clock_call clock_call_output code_interpreter_call
        file_search_call image_generation_call mcp_call mcp_approval_request mcp_approval_response program
        program_output video_metadata_call video_metadata_call_output video_read_call video_read_call_output
        compaction compaction_trigger configuration_update item_reference
        """,
    ),
    "messages": (
        MESSAGES,
        message_create_params.MessageCreateParamsStreaming,
        ANTHROPIC | {"max_tokens": 1},
        ANTHROPIC_REFUSED + "container",
    ),
    "count_tokens": (
        f"{MESSAGES}/count_tokens",
        message_count_tokens_params.MessageCountTokensParams,
        ANTHROPIC,
        ANTHROPIC_REFUSED,
    ),
    "beta messages": (
        MESSAGES,
        beta_message_create_params.MessageCreateParamsStreaming,
        ANTHROPIC | {"max_tokens": 1},
        ANTHROPIC_REFUSED
        + """
        container compaction resumption thread computer
        advisor_tool_result fallback mcp_tool_listing mcp_tool_result mcp_tool_use tool_addition tool_removal
        """,
    ),
}
# Where a type says less than a valid request must.
SAMPLES = {"schema": {}, "tools": {"type": "function", "name": "x"}}

hints_of = functools.cache(functools.partial(typing_extensions.get_type_hints, include_extras=True))


def members(kind):
    """The alternatives of a type, without aliases and annotations."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if hasattr(kind, "__value__"):
        return members(kind.__value__)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return members(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [member for argument in arguments for member in members(argument)]
    if origin is typing.Literal:
        return [typing.Literal[value] for value in arguments]
    is_reply_object = isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)
    return [] if kind is type(None) or is_reply_object else [kind]


def item_type(kind):
    origin = typing.get_origin(kind)
    return None if origin in (None, dict, typing.Literal) else typing.get_args(kind)[0]


def sample(kind, name):
    """The smallest value of a type."""
    if typing_extensions.is_typeddict(kind):
        hints = hints_of(kind).items()
        needed = [(key, hint) for key, hint in hints if key in ("type", *SAMPLES) or "Required[" in str(hint)[:30]]
        return {key: plainest(hint, key) for key, hint in needed if members(hint)}
    if typing.get_origin(kind) is typing.Literal:
        return typing.get_args(kind)[0]
    if item_type(kind) is not None:
        return [sample(members(item_type(kind))[0], name)]
    return {str: "x", int: 1, float: 1.0, bool: True}.get(kind, SAMPLES.get(name, {}))


def plainest(kind, name):
    """A sample of a union's first member, or of its text member if it has one."""
    samples = [sample(member, name) for member in members(kind)[:2]]
    return next((one for one in samples if isinstance(one, dict) and one.get("type") == "text"), samples[0])


def alternatives(schema):
    return [one for member in schema["anyOf"] for one in alternatives(member)] if "anyOf" in schema else [schema]


def declared(schema, value):
    """The published schemas of objects that `value` could be one of."""
    objects = [one for one in alternatives(schema) if "properties" in one]
    for key in ("type", "role"):
        tags = [one["properties"].get(key, {}) for one in objects]
        named = [[tag for one in alternatives(tag) for tag in one.get("enum", [one.get("const")])] for tag in tags]
        matching = [one for one, names in zip(objects, named, strict=True) if undated(value.get(key, "")) in names]
        objects = matching or objects
    return objects


def undated(tag):
    stem, _, date = str(tag).rpartition("_")
    return stem if date.isdecimal() and len(date) == 8 else tag


class Walk:
    def __init__(self, path):
        self.path = path
        self.refused = set()
        self.undeclared = set()
        self.served = 0

    def visit(self, kind, name, schema, embed):
        for member in members(kind):
            if item_type(member) is not None:
                items = {"anyOf": [one["items"] for one in alternatives(schema) if "items" in one]}
                self.visit(item_type(member), name, items, lambda value: embed([value]))
                continue
            value = sample(member, name)
            if self.send(embed(value), name, value) and typing_extensions.is_typeddict(member):
                self.visit_fields(member, value, declared(schema, value), embed)

    def visit_fields(self, kind, value, objects, embed):
        if not objects or objects[0].get("title") in LEFT_OUT:  # a hint, or free-form JSON
            return
        for name, hint in hints_of(kind).items():
            schemas = [one["properties"][name] for one in objects if name in one["properties"]]
            if not schemas and name != "betas":  # the SDK sends that as a header
                self.undeclared.add(f"{kind.__name__}.{name}")
            elif schemas:
                self.visit(hint, name, {"anyOf": schemas}, lambda field, name=name: embed(value | {name: field}))

    def send(self, body, name, value):
        try:
            prepare(self.path, body)
        except ApiError as error:
            tag = value.get("type") if isinstance(value, dict) else value
            named_tag = isinstance(tag, str) and tag != "x" and tag[:12] in error.message
            assert error.status == 400 and (named_tag or name in error.message), (body, error.message)
            misplaced = "outside an assistant message" in error.message
            self.refused.add(f"user:{tag}" if misplaced else undated(tag) if named_tag else name)
            return False
        self.served += 1
        return True


@pytest.fixture(scope="module")
def schemas():
    return request_schemas()


@pytest.mark.parametrize(("path", "kind", "body", "refused"), CASES.values(), ids=CASES)
def test_each_field_is_served_or_refused_by_name(schemas, path, kind, body, refused):
    walk = Walk(path)
    walk.visit_fields(kind, body, [schemas[path]], lambda body: body)
    assert (walk.undeclared, walk.refused) == (set(), set(refused.split()))
    assert walk.served > len(hints_of(kind))
