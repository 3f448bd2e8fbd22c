"""The package's `jit`: what it keeps, and what it lets go."""

import gc
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.extend.backend import get_backend

import admjax as adm
from admjax._numerics.xla import cache_limits, programs


def executables():
    gc.collect()
    return len(get_backend().live_executables())


def test_static_arguments_may_be_given_by_place_or_by_name():
    power = programs.jit(lambda x, n, m=1: x ** len(range(n * m)), static_argnames=("n", "m"))
    assert power(2, 3) == power(2, n=3) == power(x=2, n=1, m=3) == 8
    kind = programs.filter_jit(lambda x: type(x).__name__)
    assert [kind(1), kind(True), kind(1.0)] == ["int", "bool", "float"]


@pytest.mark.thorough
@pytest.mark.parametrize("fresh", [False, True])
def test_the_least_recently_used_programs_are_dropped(fresh, monkeypatch, compilations):
    monkeypatch.setattr(programs, "MOST_OPERATIONS", 450)
    users, ours = jax.jit(lambda x: x + 1), programs.filter_jit(lambda f, x: f(x))

    def meet(numbers):
        for n in numbers:
            ours(*((lambda x, n=n: n * x, np.ones(1)) if fresh else (jax.numpy.sin, np.ones(n))))
            users(ours(jax.numpy.cos, np.ones(1)))

    meet(range(2, 7))
    before = executables()
    compilations.clear()
    meet(range(7, 17))
    assert executables() <= before
    assert len(compilations) == 10


@pytest.mark.thorough
def test_all_caches_are_cleared_only_when_maps_run_short(monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(share))
    monkeypatch.setattr(cache_limits, "_share_of_maps", lambda: share)
    monkeypatch.setattr(cache_limits, "_COMPILATIONS_PER_COUNT", 0)
    for share in 0.3, 0.9:  # noqa: B007
        programs.jit(lambda x: x)(1)
    assert cleared == [0.9]


@pytest.mark.thorough
@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lists memory maps.")
def test_a_solve_of_a_new_shape_leaves_one_program_and_few_maps(float32, compilations):
    def maps_after(n):
        model = adm.DiscreteMDP(np.full((n, 2, n), 1 / n), np.ones((n, 2)), 0.9)
        adm.mdps.modified_policy_iteration(model)
        return Path("/proc/self/maps").read_text().count("\n")

    before = maps_after(41)
    compilations.clear()
    assert maps_after(42) - before < 200
    assert len(compilations) == 1
