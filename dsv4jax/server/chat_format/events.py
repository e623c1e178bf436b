"""What the parser finds in a reply, in the order that the model wrote it."""

import dataclasses


@dataclasses.dataclass(frozen=True, slots=True)
class Reasoning:
    """More of the reasoning."""

    text: str


@dataclasses.dataclass(frozen=True, slots=True)
class Content:
    """More of the answer."""

    text: str


@dataclasses.dataclass(frozen=True, slots=True)
class CallStart:
    """The start of a tool call."""

    name: str


@dataclasses.dataclass(frozen=True, slots=True)
class Arguments:
    """More of the JSON object that holds the open call's arguments."""

    text: str


@dataclasses.dataclass(frozen=True, slots=True)
class CallEnd:
    """The end of a call, whose arguments are now valid JSON. A call that was cut off has none."""


type Event = Reasoning | Content | CallStart | Arguments | CallEnd
