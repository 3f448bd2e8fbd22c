"""The choices made for an accelerator give the CPU's answers, wherever the tests run."""

import jax
import numpy as np
import pytest
from reference import optimal_values, random_case

import admjax as adm
from admjax._numerics.xla.backend import backend_of

CASE = random_case(4, terminal=1)


@pytest.mark.parametrize("form", ["dense", "sparse"])
def test_both_backends_solve_and_sample_alike(monkeypatch, key, form):
    returns = []
    for backend in "cpu", "gpu":
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        # Labels are static, so these keep one backend's program from serving the other.
        model = adm.replace(getattr(CASE, form)(0.9), actions=[backend, 1, 2])
        returns.append(
            adm.rollout(model, adm.RandomPolicy(), key=key, steps=20, episodes=99).returns
        )
    np.testing.assert_array_equal(*returns)
    solution = adm.solve(model)
    assert abs(np.asarray(solution.U) - optimal_values(CASE, 0.9)).max() <= float(
        solution.error_bound
    )


@pytest.mark.parametrize("checkpoints", [[300, 600], [301, 308, 700]])
def test_both_backends_learn_alike(monkeypatch, key, checkpoints):
    results = []
    for backend in "cpu", "gpu":
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        model = adm.replace(CASE.sparse(0.9), actions=[backend, 1, 2])
        budget = {"steps": checkpoints[-1], "checkpoints": checkpoints, "runs": 2}
        results.append(adm.learn(model, adm.RandomPolicy(), key=key, **budget).history)
    for ours, theirs in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)
    assert results[1].steps[0].tolist() == checkpoints


def test_the_default_device_decides_the_choices(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not backend_of().whole_loop
    for device in "cpu", jax.devices("cpu")[0]:
        with jax.default_device(device):
            assert backend_of().whole_loop
