"""The choices made for an accelerator give the CPU's answers, wherever the tests run."""

import jax
import numpy as np
import pytest
from reference import optimal_values, random_case

import admjax as adm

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
