"""Serves DeepSeek-V4 over the OpenAI and Anthropic protocols.

python -m dsv4jax.serve --model nano --mesh 8
"""

import asyncio
import gc
import logging
import os
import signal
from pathlib import Path
from typing import Any

import jax.monitoring
from absl import app, flags

import dsv4jax
from dsv4jax.cli import flags as engine_flags
from dsv4jax.cli.command import command
from dsv4jax.parallel import hosts
from dsv4jax.server.http import Server
from dsv4jax.server.metrics import Metrics
from dsv4jax.server.service import Service
from dsv4jax.server.wire.limits import MAX_BODY_BYTES

_log = logging.getLogger("dsv4jax.serve")

flags.adopt_module_key_flags(engine_flags)
_HOST = flags.DEFINE_string("host", "127.0.0.1", "Address to listen on.")
_PORT = flags.DEFINE_integer("port", 8000, "Port to listen on; 0 picks a free one.", lower_bound=0, upper_bound=65535)
_NAME = flags.DEFINE_string("served_model_name", None, "The name that requests use. The default is --model.")
_API_KEY = flags.DEFINE_string("api_key", None, "Guards everything but /health. The default is $DSV4JAX_API_KEY.")
_MAX_BODY_BYTES = flags.DEFINE_integer("max_body_bytes", MAX_BODY_BYTES, "Largest request body.", lower_bound=1)
_DRAIN_TIMEOUT_S = flags.DEFINE_float("drain_timeout_s", 30, "Time for open requests after SIGTERM.", lower_bound=0)
_REBALANCE_EVERY_S = flags.DEFINE_float(
    "rebalance_every_s", None, "How often to plan a placement of the experts, and move them.", lower_bound=0.1
)
_SAVE_PLACEMENT = flags.DEFINE_string("save_placement", None, "A file that gets each plan, for --placement.")

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def _load(metrics: Metrics) -> tuple[Service, "dsv4jax.Engine"]:
    model = engine_flags.model_from_flags()
    engine = engine_flags.engine_from_flags(model)
    engine_flags.warm_up_from_flags(engine)

    def count(event: str, duration_secs: float, **details: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            metrics.compilations.inc()
            _log.warning("Compiled %s after warm-up, in %.1f s", details.get("fun_name"), duration_secs)

    jax.monitoring.register_event_duration_secs_listener(count)
    metrics.watch_devices(engine.device_loads)
    engine.start()
    name = _NAME.value or engine_flags.MODEL.value
    service = Service(engine, name, is_0731=model.config.dspark_block_size is not None, metrics=metrics)
    # Tracing leaves a great many objects; a full collection that walked them would pause every stream.
    gc.collect()
    gc.freeze()
    return service, engine


async def _rebalance(engine: "dsv4jax.Engine") -> None:
    while _REBALANCE_EVERY_S.value:
        await asyncio.sleep(_REBALANCE_EVERY_S.value)
        try:
            if (placement := await asyncio.to_thread(engine.rebalance)) and _SAVE_PLACEMENT.value:
                await asyncio.to_thread(placement.save, _SAVE_PLACEMENT.value)
        except Exception:
            _log.exception("Rebalancing failed")


async def _lost_host() -> str:
    """Returns, with the reason, once another host has been silent for too long."""
    if (count := engine_flags.HOSTS.value) == 1:
        await asyncio.Event().wait()
    beats, silent_s = [0] * count, [0] * count
    while max(silent_s) < engine_flags.HOST_TIMEOUT_S.value:
        await asyncio.sleep(1)
        try:
            before, beats = beats, await asyncio.to_thread(hosts.beat)
        except RuntimeError as error:
            return f"host 0 does not answer: {error}"
        silent_s = [(seconds + 1) * (old == new) for seconds, old, new in zip(silent_s, before, beats, strict=True)]
    return f"host {silent_s.index(max(silent_s))} has been silent for {max(silent_s)} s"


async def _serve() -> None:
    api_key = os.environ.get("DSV4JAX_API_KEY") if _API_KEY.value is None else _API_KEY.value
    if api_key == "":
        raise ValueError("The API key is empty; leave it unset to serve without one")
    if _SAVE_PLACEMENT.value and not _REBALANCE_EVERY_S.value:
        raise ValueError("--save_placement needs --rebalance_every_s")
    if _SAVE_PLACEMENT.value and not (folder := Path(_SAVE_PLACEMENT.value).parent).is_dir():
        raise ValueError(f"--save_placement: {folder} is not a folder")
    if _REBALANCE_EVERY_S.value and engine_flags.HOSTS.value > 1:
        raise ValueError("--rebalance_every_s needs a single host; with several, load a --placement")
    metrics = Metrics()
    server = Server(metrics, api_key=api_key, max_body_bytes=_MAX_BODY_BYTES.value)
    url = f"http://{_HOST.value}:{await server.start(_HOST.value, _PORT.value)}"
    _log.info("Listening on %s; /health is 503 until warm-up is over", url)
    service, engine = await asyncio.to_thread(_load, metrics)
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, stop.set)
    if engine_flags.HOST_INDEX.value:
        # A signal does not end this: host 0 needs every device while it drains.
        server.follows, work = True, asyncio.create_task(asyncio.to_thread(engine.follow))
        _log.info("Ready: following host 0")
    else:
        server.service, work = service, asyncio.create_task(_lead(server, engine, stop))
        _log.info("Ready: serving %r on %s", service.model, url)
    lost = asyncio.create_task(_lost_host())
    await asyncio.wait((work, lost), return_when=asyncio.FIRST_COMPLETED)
    if not work.done() or work.exception():
        _log.error("Stopping: %s", work.exception() if work.done() else lost.result())
        await server.drain(0)
        os._exit(1)  # an orderly exit would wait for the lost host
    service.close()


async def _lead(server: Server, engine: "dsv4jax.Engine", stop: asyncio.Event) -> None:
    rebalancing = asyncio.create_task(_rebalance(engine))
    await stop.wait()
    rebalancing.cancel()
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    _log.info("Draining for up to %g s; a second signal stops at once", _DRAIN_TIMEOUT_S.value)
    await server.drain(_DRAIN_TIMEOUT_S.value)
    await asyncio.to_thread(engine.close)


@command
def main() -> None:
    # Loading cannot be interrupted and leaves nothing to drain, so until it is over a signal just ends the process.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    asyncio.run(_serve())


if __name__ == "__main__":
    app.run(main)
