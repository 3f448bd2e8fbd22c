"""On a CPU, JAX 0.10 skips NaN in a float32 maximum of 32,768 numbers or more."""

import jax.numpy as jnp
import pytest

import admjax as adm
from admjax import planning as P

pytestmark = pytest.mark.usefixtures("float32")
thorough = pytest.mark.thorough


class Ring(adm.FiniteProblem):
    """Every action moves one state on. Action 1 pays NaN at state 2."""

    n_states, n_actions, gamma = 16384, 4, 0.9

    def outcomes(self, state, action):
        reward = jnp.where((state == 2) & (action == 1), jnp.nan, 1.0)
        return jnp.ones(1), (state[None] + 1) % self.n_states, reward[None]


def test_nan_in_a_sweep_of_many_states(key):
    with pytest.raises(RuntimeError, match="it met a reward"):
        P.ForwardSearch(Ring(), depth=12).plan(key, 0)


@thorough
def test_nan_in_the_bound_of_many_states():
    with pytest.raises(RuntimeError, match="not valid"):
        P.optimistic_bound(Ring())


@thorough
def test_nan_at_the_leaves_of_many_scenarios(key):
    def leaf(state):
        return jnp.zeros(16).at[5].set(jnp.nan)

    planner = P.DeterminizedSparseTreeSearch(
        adm.problems.crying_baby(), depth=2, scenarios=256, leaf_value=leaf
    )
    with pytest.raises(RuntimeError, match="it met a reward"):
        planner.plan(key, jnp.array([0.5, 0.5]))
