"""What the replies of /v1/messages and /v1/responses share."""

from dsv4jax.server.chat_format.parser import ReplyParser


class OneChoiceReply:
    """Part of a `Reply` that has one sequence, and whose stream ends with that sequence's own events."""

    def __init__(self, parser: ReplyParser) -> None:
        self._parser = parser
        self._started = False
        self._unsent: list[str] = []

    def finished(self, index: int) -> bool:
        return self._parser.finished

    def last_events(self) -> str:
        return ""

    def _take_unsent(self) -> str:
        text = "".join(self._unsent)
        self._unsent.clear()
        return text
