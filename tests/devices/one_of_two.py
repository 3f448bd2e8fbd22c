"""One of the two processes that `test_devices.py` starts: `PORT INDEX [thorough]`."""

import functools
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src.lib import _jax

import admjax as adm
from admjax.cli import main
from admjax.experiments import _run


def take_part(port, index, thorough=False):
    # Gloo would listen on the address of the host's name.
    gloo = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    _jax.make_gloo_tcp_collectives = gloo
    _run.write_figures = lambda *_: None
    flags = ["--coordinator", f"127.0.0.1:{port}", "--processes", "2", "--process-id", index]
    assert main(["run", "config.toml", "--out", "out", *flags]) == 0
    assert (jax.process_count(), jax.device_count()) == (2, 4)

    jax.config.update("jax_enable_x64", True)
    mesh = jax.make_mesh((4,), ("devices",))
    with pytest.raises((ValueError, RuntimeError), match="holds other files"):
        adm.experiments.run("config.toml", out=".", mesh=mesh)
    Path("other.toml").write_text(f"title = '{index}'\n{Path('config.toml').read_text()}")
    with pytest.raises((ValueError, RuntimeError), match="Process 1 was given another config"):
        adm.experiments.run("other.toml", out="other", mesh=mesh)
    if thorough:
        use_the_library(mesh)


def use_the_library(mesh):
    key = jax.random.key(0)
    for n_states in 21, 24:
        model = adm.problems.garnet(key, n_states, 3, 4, 0.9)
        shared = adm.solve(model, mesh=mesh, max_seconds=60)
        alone = adm.mdps.modified_policy_iteration(model)
        np.testing.assert_allclose(shared.U, alone.U, 1e-12)
        np.testing.assert_allclose(shared.error_bound, alone.error_bound, 1e-3)

    tied = jax.device_put(key, jax.local_devices()[1])
    for count in 7, 8:
        np.testing.assert_allclose(
            adm.rollout(model, shared.policy, key=tied, steps=9, episodes=count, mesh=mesh).returns,
            adm.rollout(model, alone.policy, key=key, steps=9, episodes=count).returns,
        )
    runs = [
        adm.learn(model, adm.rl.QLearning(), key=key, steps=50, runs=3, mesh=each).total_reward
        for each in (mesh, None)
    ]
    np.testing.assert_allclose(*runs)

    with pytest.raises(RuntimeError, match="action 7 in state"):
        adm.rollout(model, np.full(24, 7), key=key, steps=9, episodes=8, mesh=mesh)
    values = adm.batch(lambda gamma: adm.solve(adm.problems.delivery_drone(gamma)).value, mesh=mesh)
    with pytest.raises(RuntimeError, match=r"not 1\.5"):
        values(np.array([0.5, 0.5, 1.5]))
    assert round(float(values(np.array([0.5, 0.5, 0.9]))[2]), 1) == 69.5

    # Each of these trials runs on the host, in the first process.
    Path("host.toml").write_text(
        '[problem]\nname = "crying_baby"\n[methods.exact]\nsolver = "solve"\nhorizon = 2\n'
        "[sweep]\nproblem.gamma = [0.5, 0.9]"
    )
    table = adm.experiments.run("host.toml", out="host", mesh=mesh)
    assert table.exists() == (jax.process_index() == 0)


if __name__ == "__main__":
    take_part(*sys.argv[1:])
