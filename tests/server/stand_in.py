"""The serve command over a fake runner, for tests of the process's life that need no model.

Files in the working folder steer it. It loads for as long as `loading` exists, and then fails if `broken` does. Its
steps wait for as long as `stalled` exists. Preparing the prompt [13] takes for ever. If `doomed` exists, it is killed
once the first row of a KV cache has arrived.
"""

import os
import signal
import threading
import time
from pathlib import Path

from dsv4jax import serve
from dsv4jax.cli import flags as engine_flags
from dsv4jax.cli import startup
from dsv4jax.cli.command import run
from dsv4jax.engine.core import EngineCore
from tests.support import fake_runner
from tests.support.fake_runner import EOS, FakeRunner, make_limits


def wait_while(name):
    while Path(name).exists():
        time.sleep(0.05)


class Gate:
    def wait(self):
        wait_while("stalled")


class Engine(EngineCore):
    def submit(self, prompt, *args, **options):
        if list(prompt) == [13]:
            Path("preparing").touch()
            threading.Event().wait()
        return super().submit(prompt, *args, **options)

    def warm_up(self, **options):
        pass

    def device_loads(self):
        return []

    def follow(self, load_weights):
        threading.Event().wait()


def prepare_for_transfers():
    from dsv4jax.engine.kv_transfer import arrays
    from tests.server.large_blocks import LargeCacheIO

    arrival = arrays._arrival

    async def die_after_one_row(array):
        await arrival(array)
        os.kill(os.getpid(), signal.SIGKILL)

    fake_runner.FakeCacheIO = LargeCacheIO
    if Path("doomed").exists():
        arrays._arrival = die_after_one_row


def engine_from_flags(kv_transfer, **options):
    if engine_flags.HOSTS.value > 1:
        engine_flags.start_from_flags()
    wait_while("loading")
    if Path("broken").exists():
        raise ValueError("the weights are broken")
    if kv_transfer:
        prepare_for_transfers()
    runner = FakeRunner(make_limits(moves_cache=kv_transfer))
    runner.gate = Gate()
    return Engine(runner, tokenizer=None, eos_token_id=EOS, kv_transfer=kv_transfer)


if __name__ == "__main__":
    startup.engine_flags.engine_from_flags = engine_from_flags
    run(serve.main)
