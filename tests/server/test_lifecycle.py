"""How the command starts and stops, with a stand-in for the model."""

import http.client
import json
import os
import shutil
import signal
import ssl
import subprocess
from pathlib import Path

import pytest

from dsv4jax.server import access
from tests.server.harness import events, wait_until
from tests.server.process import STAND_IN, Process

NEW_PID_NAMESPACE = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child")


def test_sigterm_stops_a_server_that_is_loading_as_process_1(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*NEW_PID_NAMESPACE, "true"], capture_output=True).returncode:
        pytest.skip("this system makes no PID namespaces")
    (tmp_path / "loading").touch()
    with Process(tmp_path, command=(*NEW_PID_NAMESPACE, *STAND_IN)) as server:
        assert server.get("/health")[0] == 503
        parent = server.process.pid
        (child,) = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
        os.kill(int(child), signal.SIGTERM)
        assert server.exit_status() == 128 + signal.SIGTERM


@pytest.mark.parametrize(
    ("environment", "keys"),
    [
        ({}, []),
        ({"VLLM_API_KEY": ""}, []),
        ({"VLLM_API_KEY": "theirs"}, ["theirs"]),
        ({"VLLM_API_KEY": "theirs", "DSV4JAX_API_KEY": "ours"}, ["ours"]),
    ],
)
def test_the_key_comes_from_our_variable_or_from_vllms(environment, keys):
    assert access.keys_from(environment) == keys


def test_https_with_two_keys_and_names_a_json_log_and_a_drain_that_outwaits_no_abandoned_work(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make a certificate")
    certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout key.pem -out cert.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*certify.split(), *subject], cwd=tmp_path, check=True, capture_output=True)
    trust = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    flags = "nano --ssl-certfile cert.pem --ssl-keyfile key.pem --api-key one two --served-model-name main other"
    with Process(tmp_path, *flags.split(), "--request-log=json", command=STAND_IN) as server:

        def post(key, **body):
            connection = http.client.HTTPSConnection("127.0.0.1", server.port, context=trust, timeout=300)
            server.callback(connection.close)
            connection.request("POST", "/v1/completions", json.dumps(body), {"x-api-key": key})
            return connection

        server.await_log("Ready: serving 'main' on https://")
        assert post("three", prompt=[5]).getresponse().status == 401
        assert json.load(post("two", prompt=[5], model="other").getresponse())["model"] == "main"
        abandoned = post("one", prompt=[13])
        wait_until((tmp_path / "preparing").exists)
        abandoned.close()
        wait_until(lambda: '"status": 499' in (tmp_path / "output").read_text())

        (tmp_path / "stalled").touch()
        stream = post("one", prompt=[5], max_tokens=9, ignore_eos=True, stream=True).getresponse()
        server.process.send_signal(signal.SIGTERM)
        server.await_log("Draining")
        (tmp_path / "stalled").unlink()
        assert events(stream.read().decode())[-1]["choices"][0]["finish_reason"] == "length"
        stream.close()
        assert server.exit_status() == 0
    lines = [json.loads(line) for line in (tmp_path / "output").read_text().splitlines()]
    assert [line["status"] for line in lines] == [401, 200, 499, 200] and lines[-1]["output_tokens"] == 9


def test_a_bad_model_is_refused_without_a_stack_trace(tmp_path):
    with Process(tmp_path, f"--model={tmp_path}") as server:
        assert server.exit_status() == 1 and "config.json" in server.log and "Traceback" not in server.log
