"""A mesh's gradients against one device's reference, from ranks that share one GPU and talk through real NCCL."""

import contextlib
import math
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from bench import ranks
from tests.support.gradients import assert_close, exact, one_layer_gradients

PATIENCE_S = 900


@pytest.mark.xdist_group("eight ranks")
@pytest.mark.parametrize(
    "mesh",
    [
        pytest.param("4x2", marks=pytest.mark.gpu),
        pytest.param("2x1", marks=pytest.mark.extra),  # the same on CPUs, as two hosts
    ],
)
def test_gradients(mesh, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    count = math.prod(map(int, mesh.split("x")))
    file = tmp_path / "gradients.npz"
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(count):
            command = [sys.executable, "-m", "tests.support.gradients", mesh, coordinator, str(rank), str(file)]
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=ranks.environment(rank, count, coordinator)))
            )
            stack.callback(processes[-1].kill)
        expected = one_layer_gradients(exact)  # on the CPU, while the ranks compile
        deadline = time.monotonic() + PATIENCE_S
        while (statuses := [process.poll() for process in processes]) != [0] * count:
            assert not any(statuses) and time.monotonic() < deadline, f"the ranks' exit statuses are {statuses}"
            time.sleep(0.1)
    with np.load(file) as got:
        assert_close(got, expected)
