"""Turns generated tokens into text as they come, up to a stop string."""

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from dsv4jax.engine.request import SamplingParams


class Detokenizer:
    """Gives out only text that is certain: whole characters, and nothing that may yet become a stop string.

    Attributes:
        stopped: Whether a stop string has been found. No more tokens may be pushed then.
    """

    def __init__(self, tokenizer: Tokenizer, params: SamplingParams):
        self.stopped = False
        self._tokenizer = tokenizer
        self._params = params
        self._stops = params.stop
        self._stream = DecodeStream(skip_special_tokens=params.skip_special_tokens)
        self._num_tokens = 0
        self._undecoded: list[int] = []  # tokens that end inside a character
        self._held = ""  # text that may be the start of a stop string

    def push(self, token: int) -> str:
        """Takes the next token, and returns the text that has become certain."""
        self._num_tokens += 1
        text = self._stream.step(self._tokenizer, token)
        if text is None:
            self._undecoded.append(token)
            return ""
        self._undecoded.clear()
        return self._release(text) if self._stops else text

    def flush(self) -> str:
        """Returns what was held back, once no more tokens follow."""
        if self.stopped:
            return ""
        rest = self._tokenizer.decode(self._undecoded, skip_special_tokens=self._params.skip_special_tokens)
        text = self._release(rest)
        return text + self._held

    def _release(self, new_text: str) -> str:
        text = self._held + new_text
        end = self._find_stop(text)
        if end is not None:
            self.stopped = True
            self._held = ""
            return text[:end]
        certain = 0
        while certain < len(text) and not any(stop.startswith(text[certain:]) for stop in self._stops):
            certain += 1
        self._held = text[certain:]
        return text[:certain]

    def _find_stop(self, text: str) -> int | None:
        """Returns where the output ends in `text`, which begins with what was held, if it has a stop string."""
        if self._num_tokens <= self._params.min_tokens:
            return None
        matches = []
        for stop in self._stops:
            # A match that lies wholly in the held text was made within `min_tokens`, and does not count.
            start = text.find(stop, max(len(self._held) - len(stop) + 1, 0))
            if start >= 0:
                matches.append((start, start + len(stop)))
        if not matches:
            return None
        start, end = min(matches)
        return end if self._params.include_stop_str_in_output else start
