"""When the process exits, the stepping thread is out of its step before JAX and the interpreter are torn down."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

# The handler registered first runs last, as JAX's own does. The step goes on only once the exit has begun.
PROGRAM = """
import atexit, sys, threading, time
atexit.register(lambda: print("threads:", [t.name for t in threading.enumerate() if t.name == "dsv4jax-engine"]))

from dsv4jax.engine import step_thread
from dsv4jax.engine.core import EngineCore
from dsv4jax.engine.request import SamplingParams
from tests.support.fake_runner import FakeRunner, make_limits

case = sys.argv[1]
step_thread._EXIT_GRACE_S = 600 if case == "failed" else 0
runner = FakeRunner(make_limits(max_context=2**20))
runner.compiling = case == "compiling"
runner.gate.clear()
engine = EngineCore(runner, tokenizer=None, eos_token_id=1, step_timeout_s=600 if case == "open" else 0.02)
atexit.register(engine.close)
engine.submit([2], SamplingParams(None, ignore_eos=True), lambda r: r.finish_reason and print(r.finish_reason))
engine.start()
while not runner.steps or (case in ("failed", "hung") and not engine.failure):
    time.sleep(0.01)

def finish_step():
    while not engine._exiting:
        time.sleep(0.01)
    time.sleep(0.3)
    runner.gate.set()

if case != "hung":
    threading.Thread(target=finish_step, daemon=True).start()
sys.exit(7)
"""


@pytest.mark.parametrize(
    ("case", "output"),
    [
        ("open", "abort\nthreads: []\n"),
        ("compiling", "abort\nthreads: []\n"),
        ("failed", "error\nthreads: []\n"),
        ("hung", "error\nthreads: ['dsv4jax-engine']\n"),
    ],
    ids=lambda value: value.split()[0],
)
def test_the_exit_waits_for_a_step_unless_it_has_hung(case, output):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, "-c", PROGRAM, case], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, output), done.stderr
    assert "Traceback" not in done.stderr
