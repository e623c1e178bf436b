"""Takes a server from its flags to a warm engine."""

import gc
import logging
from collections.abc import Sequence
from typing import Any

import jax.monitoring

import dsv4jax
from dsv4jax.cli import flags as engine_flags
from dsv4jax.server.metrics import Metrics
from dsv4jax.server.service import Service

logger = logging.getLogger(__name__)


def start_engine(
    metrics: Metrics, names: Sequence[str] = (), *, record_experts: bool = False
) -> tuple[Service, "dsv4jax.Engine"]:
    """Loads the model, compiles every program and starts the engine, all as the shared flags say.

    Args:
        metrics: Reports on the engine from now on.
        names: The model's names in requests. The default is `--model`.
        record_experts: Whether replies give the experts that their tokens chose.
    """
    encoder = engine_flags.chat_encoder_from_flags()  # first, since it can fail and loading takes minutes
    engine = engine_flags.engine_from_flags(record_experts=record_experts)
    engine_flags.warm_up_from_flags(engine)
    _count_compilations(metrics)
    metrics.watch_devices(engine.device_loads)
    engine.start()
    name, *aliases = names or [engine_flags.MODEL.value]
    service = Service(
        engine, name, chat_encoder=encoder, metrics=metrics, aliases=aliases, max_queue=engine_flags.MAX_QUEUE.value
    )
    # Tracing leaves a great many objects; a full collection that walked them would pause every stream.
    gc.collect()
    gc.freeze()
    return service, engine


def _count_compilations(metrics: Metrics) -> None:
    def on_event(event: str, duration_secs: float, **details: Any) -> None:
        if event == "/jax/core/compile/backend_compile_duration":
            metrics.compilations.inc()
            logger.warning("Compiled %s after warm-up, in %.1f s", details.get("fun_name"), duration_secs)

    jax.monitoring.register_event_duration_secs_listener(on_event)
