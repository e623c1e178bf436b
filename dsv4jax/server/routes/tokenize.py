"""/tokenize and /detokenize, as vLLM serves them."""

from collections.abc import Callable
from typing import Annotated, Any

import pydantic

from dsv4jax.server.chat_format.prompt import ChatFormat
from dsv4jax.server.routes.chat.request import read_prompt
from dsv4jax.server.routes.chat.schema import ChatPrompt
from dsv4jax.server.wire.fields import Fields
from dsv4jax.server.wire.limits import MAX_TOKEN_IDS
from dsv4jax.server.wire.validation import Hint, Options
from dsv4jax.server.wire.vocabulary import Vocabulary


class TokenizePrompt(Options):
    """The body of /tokenize for plain text."""

    model: str | None = None
    prompt: str
    return_token_strs: bool = False
    add_special_tokens: Hint = None  # V4's tokenizer adds none either way


class TokenizeMessages(ChatPrompt):
    """The body of /tokenize for a conversation."""

    return_token_strs: bool = False


class DetokenizeRequest(Options):
    """The body of /detokenize."""

    model: str | None = None
    tokens: Annotated[list[int], pydantic.Field(max_length=MAX_TOKEN_IDS, fail_fast=True)]


def tokenize(fields: Fields, vocabulary: Vocabulary, chat: Callable[[], ChatFormat]) -> dict[str, Any]:
    """Returns the tokens of a text or a conversation. `chat` gives the chat format, or raises if there is none."""
    request: TokenizeMessages | TokenizePrompt
    if "messages" in fields.given:
        request = fields.validate(TokenizeMessages)
        ids = read_prompt(request, chat()).ids
    else:
        request = fields.validate(TokenizePrompt)
        vocabulary.check_texts("prompt", [request.prompt])
        ids = vocabulary.encode(request.prompt)
    return {
        "count": len(ids),
        "max_model_len": vocabulary.max_context,
        "tokens": ids,
        "token_strs": [vocabulary.tokenizer.id_to_token(token) for token in ids] if request.return_token_strs else None,
    }


def detokenize(fields: Fields, vocabulary: Vocabulary) -> dict[str, Any]:
    """Returns the text of token ids."""
    ids = fields.validate(DetokenizeRequest).tokens
    vocabulary.check_ids("tokens", ids)
    vocabulary.check_decodable("tokens", ids)
    return {"prompt": vocabulary.decode(ids)}
