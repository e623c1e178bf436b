"""Engram's token classes. Tokens that are spelt alike share a class, and no checkpoint stores the map."""

import numpy as np
from jaxtyping import Int64
from tokenizers import Regex, Tokenizer, normalizers

from dsv4jax.config import Config


def token_classes(config: Config, tokenizer: Tokenizer) -> Int64[np.ndarray, "vocabulary"]:
    """Returns each token's class. Classes are numbered in the order of their first token.

    Raises:
        ValueError: The tokenizer is not the one that the model was trained with.
    """
    fold = normalizers.Sequence(
        [
            normalizers.NFKD(),
            normalizers.StripAccents(),  # This deletes every kind of mark.
            normalizers.Lowercase(),
            normalizers.Replace(Regex(r"[ \t\r\n]+"), " "),
        ]
    )
    strip = normalizers.Strip()

    def spelling(token: int) -> str:
        text = tokenizer.decode([token], skip_special_tokens=False)
        if "\ufffd" in text:  # The token is part of a character.
            return tokenizer.id_to_token(token) or text
        folded = fold.normalize_str(text)
        return folded if folded == " " else strip.normalize_str(folded) or text

    numbers: dict[str, int] = {}
    classes = [numbers.setdefault(spelling(token), len(numbers)) for token in range(tokenizer.get_vocab_size())]
    if (len(classes), len(numbers)) != (config.vocab_size, config.engram_compressed_vocab_size):
        raise ValueError(
            f"the tokenizer has {len(classes)} tokens in {len(numbers)} classes, but the model has a vocab_size of "
            f"{config.vocab_size} and an engram_compressed_vocab_size of {config.engram_compressed_vocab_size}: "
            "Engram needs the tokenizer.json that the model was trained with"
        )
    return np.array(classes, np.int64)
