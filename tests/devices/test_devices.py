"""JAX fixes its devices as it starts, so these tests start processes that have several."""

import contextlib
import csv
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import admjax as adm
from admjax.cli import main

HERE = Path(__file__).parent
WIDER = pytest.param(True, marks=pytest.mark.slow)
GAMMAS = [0.1, 0.3, 0.5, 0.7, 0.9]
CONFIG = f"""[problem]
name = "delivery_drone"
[methods.exact]
solver = "solve"
horizon = 2
[sweep]
problem.gamma = {GAMMAS}
"""
OUTPUT = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def environment(devices, **more):
    """A proxy would be asked for the connection between the processes."""
    kept = {name: value for name, value in os.environ.items() if "_proxy" not in name.lower()}
    return kept | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)} | more


@pytest.mark.thorough
@pytest.mark.parametrize("wider", [False, WIDER])
def test_four_devices(wider):
    command = [sys.executable, "-m", "pytest", "-n0", "-q", "-p", "no:cacheprovider"]
    command += ["-m", "thorough" if wider else "not thorough", HERE / "on_four_devices.py"]
    done = subprocess.run(command, env=environment(4), timeout=3000, check=False, **OUTPUT)
    assert done.returncode == 0, done.stdout


@pytest.mark.thorough
@pytest.mark.parametrize("wider", [False, WIDER])
def test_two_processes_run_one_experiment_into_one_folder(tmp_path, wider):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = environment(2, JAX_COORDINATOR_BIND_ADDRESS=f"127.0.0.1:{port}")
    with contextlib.ExitStack() as stack:
        processes = []
        for index in "01":
            (tmp_path / index).mkdir()
            (tmp_path / index / "config.toml").write_text(CONFIG)
            command = [sys.executable, HERE / "one_of_two.py", str(port), index]
            command += ["thorough"] * wider
            started = subprocess.Popen(command, cwd=tmp_path / index, env=env, **OUTPUT)
            processes.append(stack.enter_context(started))
            stack.callback(started.kill)
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], "\n".join(outputs)
    assert ["The results are in" in output for output in outputs] == [True, False]
    assert not (tmp_path / "1/out").exists()

    with (tmp_path / "0/out/results.csv").open(newline="") as file:
        values = [float(row["value"]) for row in csv.DictReader(file) if row["metric"] == "value"]
    drone = adm.problems.delivery_drone()
    T, R, start = map(np.asarray, (drone.T, drone.R, drone.start))
    np.testing.assert_allclose(values, [start @ (R + g * T @ R.max(1)).max(1) for g in GAMMAS])


@pytest.mark.parametrize(
    ("flags", "call", "status", "message"),
    [
        ("--distributed", mock.call(None, None, None), 1, "No cluster was detected"),
        ("--distributed --processes 2", mock.call(None, 2, None), 1, "No cluster was detected"),
        ("--processes 2 --process-id 0", None, 2, "Give all of"),
        ("--coordinator 127.0.0.1 --processes 2 --process-id 0", None, 2, "HOST:PORT"),
        ("--coordinator 127.0.0.1:1 --processes 2 --process-id 2", None, 2, "not 2"),
    ],
)
def test_the_flags_of_a_cluster(monkeypatch, capsys, flags, call, status, message):
    initialize = mock.Mock(side_effect=ValueError("coordinator_address should be defined."))
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    assert main(["run", "config.toml", "--out", "out", *flags.split()]) == status
    assert message in capsys.readouterr().err
    assert initialize.call_args == call
