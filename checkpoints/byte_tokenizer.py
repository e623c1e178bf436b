"""A tokenizer that needs no file: one token per byte, and the markers of V4's chat format."""

import json

import tokenizers

_SPECIAL = ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>")
# As in the release, these are added but not special, so decoding keeps them for the reply parser.
_MARKERS = ("<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜", "<｜latest_reminder｜>")


def _byte_alphabet() -> list[str]:
    """Returns the character that a byte-level vocabulary writes for each byte.

    A printable byte stands for itself, and the others take the characters from U+0100 on.
    """
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


def byte_tokenizer() -> tokenizers.Tokenizer:
    """Returns the tokenizer. As in the release, ids 0 and 1 begin and end a sequence. Byte b is id b + 2."""
    vocab = {token: index for index, token in enumerate([*_SPECIAL, *_byte_alphabet(), *_MARKERS])}
    added = [
        {"id": vocab[token], "content": token, "special": token in _SPECIAL}
        | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        for token in (*_SPECIAL, *_MARKERS)
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    spec = {"version": "1.0", "added_tokens": added, "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}
    return tokenizers.Tokenizer.from_str(json.dumps(spec))
