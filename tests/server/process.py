"""`python -m dsv4jax.serve` in a process of its own, outside the checkout."""

import contextlib
import functools
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import openai

import dsv4jax
from dsv4jax.checkpoint.safetensors import read_headers
from tests.server.harness import wait_until

ROOT = Path(__file__).parents[2]
PYTHON = os.environ.get("DSV4JAX_TEST_PYTHON", sys.executable)
SERVE = (PYTHON, "-m", "dsv4jax.serve")
STAND_IN = ("env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "tests.server.stand_in")
PATIENT = ("--step_timeout_s=3600", "--drain_timeout_s=600")  # so that a slow machine fails no test


def copy_of_nano(folder, zeroed=None, **config):
    """Copies the checkpoint, with zeros for the tensors whose names start with `zeroed`, and changes to its config."""
    shutil.copytree(Path(dsv4jax.__file__).parent / "nano", folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    for name, tensor in read_headers(folder).items():
        if zeroed and name.startswith(zeroed):
            with tensor.file.open("r+b") as file:
                file.seek(tensor.offset)
                file.write(bytes(tensor.nbytes))
    return folder


class Process(contextlib.ExitStack):
    """It keeps no programs of its own, and so shares JAX's compilation cache with the rest of the suite."""

    def __init__(self, folder, *flags, command=SERVE):
        super().__init__()
        folder.mkdir(exist_ok=True)
        self.folder = folder
        # The command must arrange its own devices.
        environment = {key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES"}
        with (folder / "log").open("w") as log, (folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                [*command, "--port=0", "--compilation_cache_dir=", *PATIENT, *flags],
                env=environment | {"JAX_PLATFORMS": "cpu"},
                stdout=output,
                stderr=log,
                cwd=folder,
            )
        self.enter_context(self.process)
        self.callback(self.process.kill)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def await_log(self, pattern):
        wait_until(lambda: re.search(pattern, self.log) or self.process.poll() is not None, give_up_s=3600, every_s=0.1)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def exit_status(self):
        return self.process.wait(300)  # the limit is only so that a failure ends

    @functools.cached_property
    def port(self):
        return int(self.await_log(r"Listening on https?://127.0.0.1:(\d+)")[1])

    def get(self, path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            connection.request("GET", path, headers={"Authorization": "Bearer sesame"})
            response = connection.getresponse()
            return response.status, response.read().decode()

    def administer(self, path, **body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=3600)) as connection:
            connection.request("POST", path, json.dumps(body), {"Authorization": "Bearer root"})
            response = connection.getresponse()
            return response.status, response.read().decode()

    @functools.cached_property
    def client(self):
        url = f"http://127.0.0.1:{self.port}/v1"
        return self.enter_context(openai.OpenAI(base_url=url, api_key="sesame", max_retries=0))

    def chat(self, **options):
        defaults = {"model": "nano", "temperature": 0, "reasoning_effort": "none"}
        return self.client.chat.completions.create(**defaults | options)

    def send_tokens_until(self, condition):
        """Sends prompts of one token repeated, which loads a few experts heavily, until `condition` holds."""
        for _ in range(100):
            if condition():
                return
            body = {"prompt": [70] * 64, "n": 4, "max_tokens": 1}
            self.client.post("/completions", body=body, cast_to=object)
            time.sleep(1)  # gives the rebalancing its turn, rather than compute more than it needs
        assert condition(), self.log
