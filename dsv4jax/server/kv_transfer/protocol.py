"""What the two servers say to each other on the side channel, and what both need of their surroundings.

For each prompt the decode server connects and sends a `Claim`. It gets a `Grant`, pulls the rows, and disconnects.
The side channel lets a pull of something that is gone fail at once, and tells each end when the other has died.
"""

import asyncio
import hashlib
import json
from array import array
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pydantic

from dsv4jax.config.units import PAGE_TOKENS
from dsv4jax.engine.contract import Pool
from dsv4jax.engine.core import EngineCore
from dsv4jax.server.wire.kv_transfer import KVTransferParams, Role
from dsv4jax.server.wire.reply import PreparedRequest

VERSION = 2
MAX_MESSAGE_BYTES = 2**22  # a grant for a million tokens takes 0.3 MB
# Each pool of a `CachedPrefix`, and the key under which `describe_cache` gives the length of its rows.
ROW_WORDS: dict[Pool, str] = {"pages": "page_words", "window_blocks": "window_block_words", "slots": "slot_words"}

# Gives a request's sequences to the engine, each with these further arguments of `EngineCore.submit`.
type Submit = Callable[[Sequence[Mapping[str, Any]]], Awaitable[None]]
# Turns a request's whole reply into the one that is sent.
type Finish = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]


class Side(Protocol):
    """A server's side of disaggregation."""

    role: Role

    async def submit(self, request: PreparedRequest, params: KVTransferParams, submit: Submit) -> Finish | None:
        """Submits a request that has `params`. Raises `ApiError`."""
        ...

    async def close(self) -> None: ...


class Sender(Protocol):
    """As `dsv4jax.engine.kv_transfer.arrays.Sender`, which needs JAX."""

    port: int

    def offer(self, rows: Sequence[np.ndarray]) -> int: ...

    def withdraw(self, ticket: int) -> None: ...


class Receiver(Protocol):
    """As `dsv4jax.engine.kv_transfer.arrays.Receiver`, which needs JAX."""

    async def pull(
        self, peer: tuple[str, int], ticket: int, *, words: Sequence[int], local_host: str
    ) -> list[np.ndarray]: ...


class Message(pydantic.BaseModel):
    """A line of JSON, with bytes in hexadecimal."""

    model_config = pydantic.ConfigDict(ser_json_bytes="hex", val_json_bytes="hex", defer_build=True)

    def send(self, writer: asyncio.StreamWriter) -> None:
        writer.write(self.model_dump_json().encode() + b"\n")


class Claim(Message):
    """Asks for one prompt of a request. An offer can be claimed once."""

    request_id: str
    prompt: str  # from `name_prompts`
    cache: dict[str, Any]  # from `describe_cache`; the request's own copy has passed through clients' hands


class Grant(Message):
    """Says where the rows are, and gives the engine's key for each. Without a ticket, the offer is gone."""

    ticket: int | None = None
    port: int = 0
    tokens: pydantic.NonNegativeInt = 0
    keys: dict[Pool, list[bytes]] = pydantic.Field(default_factory=dict)  # the rows follow `ROW_WORDS`, then these


def adapter_of(request: PreparedRequest) -> str | None:
    _, params = request.sequences[0]
    return params.adapter


def describe_cache(engine: EngineCore, adapter: str | None) -> dict[str, Any]:
    """Returns all that two servers must have in common for the KV cache of one to be right in the other."""
    assert engine.cache_format is not None
    return {"protocol": VERSION, **engine.cache_format, **engine.model_identities.get(adapter, {})}


def name_prompts(request: PreparedRequest) -> list[str | None]:
    """Returns a digest of each sequence's prompt, salt and adapter, or None where a transfer cannot help."""
    names: dict[int, str] = {}
    for prompt, params in request.sequences:
        # A prompt of one page is computed about as soon as it is moved, and prompt logprobs need every token computed.
        if id(prompt) not in names and len(prompt) > PAGE_TOKENS and params.prompt_logprobs is None:
            salt = json.dumps([params.cache_salt, params.adapter]).encode()
            names[id(prompt)] = hashlib.sha256(salt + array("i", prompt).tobytes()).hexdigest()
    return [names.get(id(prompt)) for prompt, _ in request.sequences]
