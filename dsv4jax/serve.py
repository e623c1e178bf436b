"""Serves DeepSeek-V4 over the OpenAI and Anthropic protocols.

dsv4jax serve nano --mesh 8
"""

import asyncio
import functools
import logging
import os
import sys
from pathlib import Path

from absl import flags
from etils import epy

from dsv4jax.cli import flags as engine_flags
from dsv4jax.cli import kv_transfer, signals
from dsv4jax.cli.command import command, run
from dsv4jax.server import access, request_log
from dsv4jax.server.wire.limits import MAX_BODY_BYTES

# These take seconds to import, and a signal must already stop the process by then.
with epy.lazy_imports():
    from dsv4jax.cli import lifecycle, startup
    from dsv4jax.server import http, metrics

flags.adopt_module_key_flags(engine_flags)
flags.adopt_module_key_flags(kv_transfer)

_HOST = flags.DEFINE_string("host", "127.0.0.1", "The address to listen on.")
_PORT = flags.DEFINE_integer("port", 8000, "The port; 0 picks a free one.", lower_bound=0, upper_bound=65535)
_NAMES = flags.DEFINE_multi_string(
    "served_model_name", None, "A name for requests to use; replies carry the first. The default is --model."
)
_API_KEYS = flags.DEFINE_multi_string("api_key", None, "A key for all but /health. The default is $DSV4JAX_API_KEY.")
_ADMIN_KEYS = flags.DEFINE_multi_string(
    "admin_key", None, "A key that turns on, and guards, the trainer's routes. The default is $DSV4JAX_ADMIN_KEY."
)
_WEIGHTS_DIR = flags.DEFINE_string("weights_dir", None, "The folder below which those routes may read new weights.")
_LORA_MODULES = flags.DEFINE_multi_string(
    "lora_modules", None, "name=folder: an adapter in PEFT's files, for requests whose model is that name. Repeat it."
)
_MAX_LORAS = flags.DEFINE_integer(
    "max_loras", None, "How many such adapters to leave room for. The default is those given.", lower_bound=1
)
_RECORD_EXPERTS = flags.DEFINE_bool("record_experts", False, "Give each choice the experts that its tokens chose.")
_RECORD_SELECTIONS = flags.DEFINE_bool("record_selections", False, "Give it its indexers' selections as well.")
_SLEEP_MODE = flags.DEFINE_bool("enable_sleep_mode", False, "Let /sleep hand the GPUs' memory to other processes.")
_PUBLIC_METRICS = flags.DEFINE_bool("public_metrics", False, "Serve /metrics without a key.")
_SSL_CERTFILE = flags.DEFINE_string("ssl_certfile", None, "A PEM certificate chain, to serve HTTPS.")
_SSL_KEYFILE = flags.DEFINE_string("ssl_keyfile", None, "The certificate's key, unless it is in the same file.")
_ALLOWED_ORIGINS = flags.DEFINE_multi_string("allowed_origins", None, "An origin that CORS admits, or * for all.")
_MAX_BODY_BYTES = flags.DEFINE_integer("max_body_bytes", MAX_BODY_BYTES, "The largest request body.", lower_bound=1)
_REQUEST_LOG = flags.DEFINE_enum(
    "request_log", "text", ["text", "json", "off"], "A line for each request: text in the log, or JSON on stdout."
)
_LOG_PROMPT_CHARS = flags.DEFINE_integer(
    "log_prompt_chars", 0, "Log this much of each prompt, and errors that may quote one.", lower_bound=0
)
_DRAIN_TIMEOUT_S = flags.DEFINE_float("drain_timeout_s", 30, "Time for open requests after SIGTERM.", lower_bound=0)
_REBALANCE_EVERY_S = flags.DEFINE_float(
    "rebalance_every_s", None, "How often to plan a placement of the experts, and move them.", lower_bound=0.1
)
_SAVE_PLACEMENT = flags.DEFINE_string("save_placement", None, "A file that gets each plan, for --placement.")


def _check_flags() -> None:
    if "" in _api_keys():
        raise ValueError("The API key is empty; leave it unset to serve without one")
    if "" in _admin_keys():
        raise ValueError("The admin key is empty; leave it unset to serve without the trainer's routes")
    if set(_admin_keys()) & set(_api_keys()):
        raise ValueError("The admin key must differ from every API key")
    if _WEIGHTS_DIR.value is not None:
        if not _admin_keys() and not engine_flags.HOST_INDEX.value:
            raise ValueError("--weights_dir needs an admin key")
        if not os.path.isdir(_WEIGHTS_DIR.value):
            raise ValueError(f"--weights_dir: {_WEIGHTS_DIR.value!r} is not a folder")
    if _SLEEP_MODE.value and not _admin_keys() and not engine_flags.HOST_INDEX.value:
        raise ValueError("--enable_sleep_mode needs an admin key")
    if "" in (_NAMES.value or ()):
        raise ValueError("--served_model_name is empty")
    if _SSL_KEYFILE.value is not None and not _SSL_CERTFILE.value:
        raise ValueError("--ssl_keyfile needs --ssl_certfile")
    if _SAVE_PLACEMENT.value and not _REBALANCE_EVERY_S.value:
        raise ValueError("--save_placement needs --rebalance_every_s")
    if _SAVE_PLACEMENT.value and not Path(_SAVE_PLACEMENT.value).parent.is_dir():
        raise ValueError(f"--save_placement: {Path(_SAVE_PLACEMENT.value).parent} is not a folder")


def _api_keys() -> list[str]:
    return access.keys_from(os.environ) if _API_KEYS.value is None else _API_KEYS.value


def _admin_keys() -> list[str]:
    if _ADMIN_KEYS.value is not None:
        return _ADMIN_KEYS.value
    return [os.environ["DSV4JAX_ADMIN_KEY"]] if "DSV4JAX_ADMIN_KEY" in os.environ else []


def _adapters() -> dict[str, Path]:
    """Returns the folder of each named adapter."""
    taken = _NAMES.value or [engine_flags.MODEL.value]
    adapters: dict[str, Path] = {}
    for module in _LORA_MODULES.value or ():
        name, _, folder = module.partition("=")
        if not (name and folder):
            raise ValueError(f"--lora_modules takes name=folder, not {module!r}")
        if name in adapters or name in taken:
            raise ValueError(f"--lora_modules: the name {name!r} is already the model's or another adapter's")
        adapters[name] = Path(folder).expanduser()
    if adapters and engine_flags.ADAPTER.value is not None:
        raise ValueError("--adapter cannot be used with --lora_modules; give that adapter a name too")
    if _MAX_LORAS.value is not None and not 0 < len(adapters) <= _MAX_LORAS.value:
        raise ValueError(f"--max_loras={_MAX_LORAS.value} needs from 1 to {_MAX_LORAS.value} --lora_modules")
    return adapters


def _request_log() -> request_log.RequestLog:
    if _REQUEST_LOG.value == "json":
        # The lines go out bare, and apart from the rest of the log, so that each is a JSON document.
        request_log.logger.addHandler(logging.StreamHandler(sys.stdout))
        request_log.logger.setLevel(logging.INFO)
        request_log.logger.propagate = False
    return request_log.RequestLog(_REQUEST_LOG.value, _LOG_PROMPT_CHARS.value)  # type: ignore[arg-type]


@command
def main() -> None:
    _check_flags()
    records = _RECORD_EXPERTS.value or _RECORD_SELECTIONS.value
    kv_transfer.check_flags(records=records)
    if records and engine_flags.ACTIVATIONS.value == "auto":
        # A trainer will replay the choices, and the FP8 kernels have no gradients.
        flags.FLAGS["activations"].value = "bf16"
    adapters = _adapters()
    if _SLEEP_MODE.value:  # JAX's default allocator never returns memory to the driver
        os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "cuda_async"
    tls = None if _SSL_CERTFILE.value is None else access.tls_context(_SSL_CERTFILE.value, _SSL_KEYFILE.value)
    signals.exit_on_signal()  # until the server is ready, there is nothing to drain
    registry = metrics.Metrics()
    server = http.Server(
        registry,
        api_key=_api_keys(),
        admin_keys=_admin_keys(),
        max_body_bytes=_MAX_BODY_BYTES.value,
        public_metrics=_PUBLIC_METRICS.value,
        allowed_origins=_ALLOWED_ORIGINS.value or (),
        request_log=_request_log(),
    )
    settings = lifecycle.Settings(
        host=_HOST.value,
        port=_PORT.value,
        tls=tls,
        host_index=engine_flags.HOST_INDEX.value or 0,
        drain_timeout_s=_DRAIN_TIMEOUT_S.value,
        rebalance_every_s=_REBALANCE_EVERY_S.value,
        save_placement=_SAVE_PLACEMENT.value,
        weights_dir=_WEIGHTS_DIR.value,
        enable_sleep_mode=_SLEEP_MODE.value,
    )
    start = functools.partial(
        startup.start_engine,
        registry,
        _NAMES.value or (),
        adapters,
        record_experts=_RECORD_EXPERTS.value,
        record_selections=_RECORD_SELECTIONS.value,
        kv_transfer=kv_transfer.ROLE.value is not None,
        max_adapters=_MAX_LORAS.value,
    )
    asyncio.run(lifecycle.serve(server, start, settings))


if __name__ == "__main__":
    run(main)
