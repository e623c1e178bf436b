"""/tokenize and /detokenize, as vLLM serves them."""

from collections.abc import Callable
from typing import Any

from dsv4jax.server.chat_format.prompt import ChatFormat
from dsv4jax.server.routes.chat import read_prompt
from dsv4jax.server.wire.fields import Fields
from dsv4jax.server.wire.vocabulary import Vocabulary


def tokenize(fields: Fields, vocabulary: Vocabulary, chat: Callable[[], ChatFormat]) -> dict[str, Any]:
    spelled = fields.take("return_token_strs", bool)
    if "messages" in fields.given:
        ids = read_prompt(fields, chat(), {})[0].ids
    else:
        text = fields.require("prompt", str)
        fields.take("add_special_tokens", bool)  # V4's tokenizer adds none either way
        fields.finish()
        ids = vocabulary.encode(text)
    return {
        "count": len(ids),
        "max_model_len": vocabulary.max_context,
        "tokens": ids,
        "token_strs": [vocabulary.tokenizer.id_to_token(token) for token in ids] if spelled else None,
    }


def detokenize(fields: Fields, vocabulary: Vocabulary) -> dict[str, Any]:
    ids = fields.require("tokens", list)
    fields.finish()
    vocabulary.check_ids("tokens", ids)
    return {"prompt": vocabulary.decode(ids)}
