"""Reads the settings to compare and the text to compare them on."""

import inspect
import itertools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from dsv4jax.checkpoint.load import load

logger = logging.getLogger(__name__)

type Document = str | list[int]  # text, or token ids


def parse_setting(text: str) -> dict[str, Any]:
    """Parses a JSON object of `load`'s arguments."""
    try:
        setting = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the setting {text} is not valid JSON: {error}") from None
    known = inspect.signature(load).parameters
    if not isinstance(setting, dict) or setting.keys() - known.keys():
        raise ValueError(f"a setting is a JSON object with keys from {', '.join(known)}, not {text}")
    for key in ("quantize_cache", "random_weights"):  # the string "false" would count as true
        if not isinstance(setting.get(key, False), bool):
            raise ValueError(f"{key} must be true or false, not {setting[key]!r}")
    return setting


def read_text(file: Path) -> str:
    """Reads a UTF-8 file, without its byte order mark if it has one."""
    try:
        text = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8: {error}") from None
    if not text.strip():  # among other files, it would go unnoticed
        raise ValueError(f"{file} is empty")
    return text


def read_prompts(file: Path) -> list[Document]:
    """Reads a JSON Lines file in which each line is a string or a list of token ids."""
    prompts = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if line.strip():
            prompts.append(_parse_prompt(line, where=f"{file}, line {number}"))
    return prompts


def cut(documents: Sequence[Document], tokenizer: Tokenizer | None, *, length: int, max_tokens: int) -> list[list[int]]:
    """Tokenises the documents, and cuts them into sequences of two tokens or more.

    Args:
        documents: The input. No sequence spans two of them.
        tokenizer: The baseline's, which documents of text need.
        length: The most tokens of one sequence.
        max_tokens: How many tokens to take in all, from the start.
    """
    sequences = []
    total = 0
    for document in documents:
        if isinstance(document, str):
            if tokenizer is None:
                raise ValueError("the baseline has no tokenizer, so the input must be lists of token ids")
            document = tokenizer.encode(document).ids
        kept = document[: max(max_tokens - total, 0)]
        sequences += [list(piece) for piece in itertools.batched(kept, length) if len(piece) > 1]
        total += len(document)
    if not sequences:
        raise ValueError("the input has no sequence of two tokens or more")
    if total > max_tokens:
        logger.warning("Using the first %d of the input's %d tokens; --max_tokens sets that", max_tokens, total)
    return sequences


def _parse_prompt(line: str, where: str) -> Document:
    try:
        prompt = json.loads(line)
        if isinstance(prompt, str):
            prompt.encode()  # JSON can spell half of a surrogate pair, which a tokenizer cannot take
            return prompt
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
        raise ValueError(f"{where} is not valid JSON ({problem}); write one whole prompt on each line") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where} cannot be read: {error}") from None
    if not isinstance(prompt, list) or not all(type(token) is int and 0 <= token < 2**31 for token in prompt):
        raise ValueError(f"{where} must be a string or a list of token ids")
    return prompt
