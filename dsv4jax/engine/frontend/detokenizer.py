"""Turns generated tokens into text as they come, up to a stop string."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class TextStream:
    """Gives out only text that is certain: whole characters, and nothing that may yet become a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]):
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
        self._stops = stops
        self._undecoded: list[int] = []  # tokens that end inside a character
        self._held = ""
        self.stopped = False

    def push(self, token: int) -> str:
        text = self._stream.step(self._tokenizer, token)
        if text is None:
            self._undecoded.append(token)
            return ""
        self._undecoded.clear()
        return self._release(text) if self._stops else text

    def flush(self) -> str:
        """What was held back, once no more tokens follow."""
        if self.stopped:
            return ""
        text = self._release(self._tokenizer.decode(self._undecoded, skip_special_tokens=True))
        return text + self._held

    def _release(self, new: str) -> str:
        text = self._held + new
        if matches := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(matches)]
        certain = 0
        while not any(stop.startswith(text[certain:]) for stop in self._stops) and certain < len(text):
            certain += 1
        self._held = text[certain:]
        return text[:certain]
