"""The ways in which users spell their own problems."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm


class Stay(adm.FiniteProblem):
    """State 1 pays 1 for ever, and state 0 nothing."""

    n_states, n_actions, gamma = 2, 1, 0.5

    def outcomes(self, state, action):
        return [1.0], [state], [1.0 * state]


class WithClashingFields(adm.FiniteProblem):
    initial: int
    transition: jax.Array
    n_states: int
    action_space: adm.Discrete
    noise: float = 0.2
    n_actions, gamma = 1, 0.5

    @property
    def start(self):
        return self.initial

    def outcomes(self, state, action):
        return self.transition, [state], [1.0 * state]


class WithOwnReset(Stay):
    def reset(self, key):
        return 1


@pytest.mark.parametrize(
    "make", [lambda: WithClashingFields(1, jnp.ones(1), np.int64(2), adm.Discrete(1)), WithOwnReset]
)
def test_solvers_and_samplers_agree_on_the_start(key, make):
    problem = make()
    assert adm.solve(problem).value == pytest.approx(2)
    assert adm.rollout(problem, [0, 0], key=key, steps=60).value == pytest.approx(2)
    assert problem.step(key, problem.reset(key), 0).reward == 1
    assert adm.check(problem).ok


def test_a_random_reset_needs_its_start_for_exact_values(key):
    class Random(Stay):
        def reset(self, key):
            return jax.random.randint(key, (), 0, 2)

    assert adm.rollout(Random(), [0, 0], key=key, steps=1).value in (0, 1)
    with pytest.raises(ValueError, match="must define start"):
        adm.solve(Random())


def test_a_traced_size_names_the_remedy():
    problem = WithClashingFields(1, jnp.ones(1), 2, adm.Discrete(1))
    with pytest.raises(ValueError, match=r"n_states .*static=True"):
        jax.jit(adm.solve)(problem)


def test_a_constructor_is_not_a_problem(key):
    with pytest.raises(TypeError, match="Call it"):
        adm.rollout(adm.problems.hex_world, adm.RandomPolicy(), key=key)
