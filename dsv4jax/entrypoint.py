"""`dsv4jax.Engine`: the engine, joined to the server's chat format, which lies above it in the order of imports."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from dsv4jax.engine import engine
from dsv4jax.engine.request import SamplingParams
from dsv4jax.server.in_process import Chat, ChatResult, Message


class Engine(engine.Engine):
    __doc__ = engine.Engine.__doc__

    def chat(
        self,
        conversations: Iterable[list[Message]],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        tools: list[dict[str, Any]] | None = None,
        **fields: Any,
    ) -> list[ChatResult]:
        """Answers the conversations as /v1/chat/completions would, and returns the replies in order.

        Args:
            conversations: Each is a list of messages, as in Chat Completions.
            params: One for all conversations, or one for each. By default a reply may fill the context.
            tools: The tools that the model may call, as in Chat Completions.
            **fields: Further fields of that protocol which shape the prompt or constrain the reply, such as
                `reasoning_effort`, `tool_choice` and `response_format`.

        Returns:
            The `n` replies to the first conversation, then those to the second, and so on.

        Raises:
            InvalidRequest: Some request is invalid, and none has run.
            EngineFailed: A step raised or hung.
        """
        return self._chat.run(self, conversations, params, fields | {"tools": tools})

    @functools.cached_property
    def _chat(self) -> Chat:
        return Chat(self)
