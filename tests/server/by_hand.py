"""A chat format with no engine behind it, for tests that prepare requests and feed replies by hand."""

import functools

from checkpoints.byte_tokenizer import byte_tokenizer
from dsv4jax.server.chat_format.prompt import ChatFormat
from dsv4jax.server.routes import chat, completions, messages, responses
from dsv4jax.server.wire.fields import parse_body
from dsv4jax.server.wire.vocabulary import Vocabulary
from tests.server.harness import v41_tokenizer

TEXT, CHAT, RESPONSES, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"


@functools.cache
def chat_format(max_context=50_000, encoder="first"):
    tokenizer = v41_tokenizer() if encoder == "v41" else byte_tokenizer()
    return ChatFormat.of("test-model", Vocabulary(tokenizer, 384, max_context), encoder)


def prepare(path, body, max_context=50_000, encoder="first"):
    form = chat_format(max_context, encoder)
    if path == TEXT:
        return completions.prepare(parse_body(body), form.model, form.vocabulary)
    if path == f"{MESSAGES}/count_tokens":
        return messages.count_tokens(parse_body(body), form)
    return {CHAT: chat, RESPONSES: responses, MESSAGES: messages}[path].prepare(parse_body(body), form)


def prompt_of(path, body):
    """The prompt's text, with the markers of turns shortened and the description of the tool format left out."""
    text = chat_format().vocabulary.decode(prepare(path, body).sequences[0][0])
    head, found, rest = text.partition("\n\n## Tools")
    text = head + (f"[tools]{rest.partition('Tool Schemas')[2]}" if found else "")
    for marker, short in [
        ("begin▁of▁sentence", ""),
        ("end▁of▁sentence", "[end]"),
        ("User", "[U]"),
        ("Assistant", "[A]"),
    ]:
        text = text.replace(f"<｜{marker}｜>", short)
    return text
