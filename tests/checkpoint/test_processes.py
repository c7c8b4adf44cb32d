import os
import pathlib
import socket
import subprocess
import sys

import pytest

import jaxlowp as lp

pytestmark = pytest.mark.slow

SCRIPT = pathlib.Path(__file__).with_name("two_processes.py")


def test_arrays_that_span_two_processes(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    own = {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu", "PYTHONPATH": f"{lp.__path__[0]}/.."}
    env = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()} | own
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    workers = []
    for rank, log in enumerate(logs):
        with log.open("w") as file:
            command = [sys.executable, SCRIPT, str(rank), str(port), tmp_path]
            workers.append(subprocess.Popen(command, env=env, stderr=file))
    try:
        statuses = [worker.wait(300) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert statuses == [0, 0], "\n".join(log.read_text() for log in logs)
