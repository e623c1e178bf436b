"""Runs lines of requests through a `Service`, with enough of them open to keep the engine's batch full."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from dsv4jax.engine.request import EngineFailed
from dsv4jax.offline import requests
from dsv4jax.offline.requests import Line
from dsv4jax.offline.results import Record
from dsv4jax.server.errors import ApiError
from dsv4jax.server.service import Service

logger = logging.getLogger(__name__)


async def run(service: Service, lines: Sequence[Line], on_record: Callable[[Record], None]) -> None:
    """Answers every line.

    Args:
        service: A service whose engine has been started.
        lines: The requests.
        on_record: Gets each line's result or failure as it finishes. If it raises, the run ends with that error.

    Raises:
        EngineFailed: If the engine fails. The lines that were open or waiting then get no record.
    """
    remaining = iter(lines)

    async def work() -> None:
        for line in remaining:
            record = await _answer(service, line)
            if record["error"] and service.engine.failure:
                raise EngineFailed(service.engine.failure)
            on_record(record)

    # Twice the batch, so that a request is ready whenever a slot is.
    limits = service.engine.limits
    workers = [asyncio.create_task(work()) for _ in range(2 * limits.slots * limits.dp_size)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


async def _answer(service: Service, line: Line) -> Record:
    record: Record = {"id": line.id, "line": line.number, "custom_id": None, "response": None, "error": None}
    try:
        record["custom_id"], request = requests.parse(line)
        path, body = requests.route(request)
        record["response"] = {"status_code": 200, "body": await service.respond(path, body)}
    except ApiError as error:
        record["error"] = {"code": error.status, "message": error.message}
    except Exception as error:
        logger.exception("Line %d failed", line.number)
        record["error"] = {"code": 500, "message": f"{type(error).__name__}: {error}"}
    return record
