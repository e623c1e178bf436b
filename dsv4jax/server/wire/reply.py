"""What a protocol makes of a request: sequences for the engine, and a reply that their results fill in."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

from dsv4jax.engine.request import Result, SamplingParams
from dsv4jax.server.wire.fields import Fields


class Reply(Protocol):
    def feed(self, index: int, result: Result) -> str:
        """Takes what sequence `index` has gained. Returns the events to send, or "" if the reply is not streamed."""
        ...

    def finished(self, index: int) -> bool:
        """May be true before the engine is done with the sequence, when the reply has met a stop string."""
        ...

    def last_events(self) -> str: ...

    def body(self) -> dict[str, Any]: ...


@dataclasses.dataclass(frozen=True)
class PreparedRequest:
    sequences: Sequence[tuple[Sequence[int], SamplingParams]]
    reply: Reply
    stream: bool
    watch: bool = False  # the reply must see each token as it comes, even if it is not streamed


@dataclasses.dataclass(frozen=True)
class Streaming:
    """`stream` and `stream_options` of the two completion protocols."""

    on: bool
    final_usage: bool
    running_usage: bool

    @classmethod
    def read(cls, fields: Fields) -> "Streaming":
        options = fields.child("stream_options")
        final = options.take("include_usage", bool, default=False)
        running = options.take("continuous_usage_stats", bool, default=False)
        options.only(include_obfuscation=[False])
        options.finish()
        return cls(fields.take("stream", bool, default=False), final, final and running)


def usage(prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
