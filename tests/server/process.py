"""`python -m dsv4jax.serve` in a process of its own, outside the checkout."""

import contextlib
import functools
import http.client
import os
import re
import subprocess
import sys

import openai

from tests.server.harness import wait_until


class Process(contextlib.ExitStack):
    def __init__(self, folder, *flags):
        super().__init__()
        self.folder = folder
        python = os.environ.get("DSV4JAX_TEST_PYTHON", sys.executable)
        command = [python, "-m", "dsv4jax.serve", "--port=0", "--compilation_cache_dir=", *flags]
        # The command must arrange its own devices.
        environment = {key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES"}
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, env=environment | {"JAX_PLATFORMS": "cpu"}, stderr=log, cwd=folder)
        self.enter_context(self.process)
        self.callback(self.process.kill)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def await_log(self, pattern):
        wait_until(lambda: re.search(pattern, self.log) or self.process.poll() is not None, give_up_s=600)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    @functools.cached_property
    def port(self):
        return int(self.await_log(r"Listening on http://127.0.0.1:(\d+)")[1])

    def get(self, path):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET", path, headers={"Authorization": "Bearer sesame"})
            response = connection.getresponse()
            return response.status, response.read().decode()

    @functools.cached_property
    def client(self):
        url = f"http://127.0.0.1:{self.port}/v1"
        return self.enter_context(openai.OpenAI(base_url=url, api_key="sesame", max_retries=0))

    def chat(self, **options):
        defaults = {"model": "nano", "temperature": 0, "reasoning_effort": "none"}
        return self.client.chat.completions.create(**defaults | options)
