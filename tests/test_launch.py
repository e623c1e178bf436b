"""The launch scripts, with stand-ins for Slurm and Python that print what they are given."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
STAND_INS = {
    "python": 'echo "$@"',
    "scontrol": "echo node7; echo node8",
    "srun": 'shift; for i in 0 1; do SLURM_PROCID=$i "$@"; done',
}


@pytest.fixture
def run(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run(script, **variables):
        variables |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "MODEL": "pro"}
        command = ["bash", ROOT / "launch" / script, "--max_context", "99"]
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    return run


def test_one_node_is_checked_and_then_served(run):
    check, serve = run("node.sh", DSV4JAX_API_KEY="key").stdout.splitlines()
    assert check.startswith("-m dsv4jax.check --model pro --mesh 8")
    assert serve == "-m dsv4jax.serve --model pro --mesh 8 --host 0.0.0.0 --max_context 99"


def test_each_slurm_task_is_a_host(run):
    job = {"SLURM_JOB_NODELIST": "node[7-8]", "SLURM_JOB_NUM_NODES": "2", "DSV4JAX_API_KEY": "key"}
    shared = "--model pro --mesh 2x8 --hosts 2 --coordinator node7:8476 --host 0.0.0.0 --max_context 99"
    expected = [f"-m dsv4jax.serve --host_index {index} {shared}" for index in range(2)]
    assert run("slurm.sbatch", **job).stdout.splitlines()[1:] == expected


@pytest.mark.parametrize("script", ["node.sh", "slurm.sbatch"])
def test_neither_listens_without_a_key(run, script):
    done = run(script)
    assert done.returncode and not done.stdout and "DSV4JAX_API_KEY" in done.stderr


def test_the_image_copies_files_that_exist():
    lines = re.findall(r"(?m)^COPY (.*) \S+$", (ROOT / "launch/Dockerfile").read_text())
    assert lines and all((ROOT / name).exists() for line in lines for name in line.split())


def test_containers_are_given_longer_to_stop_than_the_server_drains():
    default_drain_s = re.search(r'"drain_timeout_s", (\d+)', (ROOT / "dsv4jax/serve.py").read_text())[1]
    docker_s = re.search(r"docker run .*--stop-timeout (\d+)", (ROOT / "launch/Dockerfile").read_text())[1]
    assert int(docker_s) >= int(default_drain_s) + 10
    manifest = (ROOT / "launch/kubernetes.yaml").read_text()
    grace_s = re.search(r"terminationGracePeriodSeconds: (\d+)", manifest)[1]
    assert int(grace_s) >= int(re.search(r'"--drain_timeout_s", "(\d+)"', manifest)[1]) + 10
