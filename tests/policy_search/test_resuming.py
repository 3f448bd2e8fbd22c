"""Evaluations during training, and runs that pause and go on."""

import functools

import jax
import numpy as np
import optax
import pytest

import admjax as adm
from admjax import policy_search as ps

thorough = pytest.mark.thorough
pytestmark = pytest.mark.usefixtures("float32")
DRONE = functools.partial(adm.problems.delivery_drone, gamma=0.5)
REGULATOR = adm.problems.simple_regulator


def assert_identical(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for pair in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        np.testing.assert_array_equal(*pair)


def reloaded(run, folder):
    adm.save(folder / "run.adm", run)
    return adm.load(folder / "run.adm")


def test_a_saved_run_resumes_exactly_on_a_schedule(key, tmp_path):
    rule, first = optax.adam(optax.cosine_decay_schedule(0.5, 6)), ps.LinearGaussian(0.0)
    options = {"optimizer": rule, "record": True}
    sizes = {"episodes": 2, "steps": 2, "estimator": ps.pathwise}
    train = functools.partial(ps.policy_gradient, REGULATOR(), first, key=key, **sizes)
    whole, half = train(iterations=6, **options), train(iterations=3, **options)
    assert_identical(train(iterations=6, resume=reloaded(half, tmp_path), **options), whole)
    assert whole.policy.gain != half.policy.gain

    with pytest.raises(ValueError, match="already has 6 iterations"):
        train(iterations=6, resume=whole, **options)
    with pytest.raises(ValueError, match="another optimiser"):
        train(optimizer=ps.plain_step(1), resume=half, record=True)
    with pytest.raises(ValueError, match="had record=True"):
        train(optimizer=rule, resume=half)
    with pytest.raises(TypeError, match="whole Training, not LinearGaussian"):
        train(optimizer=rule, resume=half.policy)


@thorough
def test_recurrent_ppo_resumes_exactly_after_each_iteration(key, tmp_path):
    """Episodes are under way at each pause, with memories that are not blank."""
    options = {"episodes": 4, "steps": 8, "episode_steps": 13, "epochs": 1, "minibatches": 2}
    train = functools.partial(ps.ppo, adm.problems.tiger(), key=key, recurrent=True, **options)
    run = None
    for pause in range(1, 4):
        run = reloaded(train(iterations=3, pause_after=pause, resume=run), tmp_path)
    assert_identical(run, train(iterations=3))


@thorough
def test_a_method_that_plans_for_all_its_iterations_can_pause(key):
    options = {"key": key, "iterations": 4, "episodes": 2, "steps": 3, "updates": 2}
    train = functools.partial(adm.imitation.smile, DRONE(), [0, 1], **options)
    assert_identical(train(resume=train(pause_after=2)), train())


@thorough
def test_an_evaluated_sweep_resumes_and_a_run_that_failed_stays_so(key):
    def train(rate, resume=None, **options):
        options = {"episodes": 4, "estimator": ps.pathwise, "throw": False} | options
        options |= {"evaluate_every": 3, "evaluation_episodes": 2000, "record": True}
        first, rule = ps.LinearGaussian(-0.5, 0.5), ps.plain_step(rate)
        return ps.policy_gradient(
            REGULATOR(), first, key=key, optimizer=rule, resume=resume, **options
        )

    rates = np.float32([0.05, 1e3])
    half = jax.vmap(functools.partial(train, iterations=5))(rates)
    assert half.failed.tolist() == [False, True]
    rest = jax.vmap(functools.partial(train, iterations=10))(rates, half)
    whole = jax.vmap(functools.partial(train, iterations=10))(rates)
    assert_identical(rest, whole)
    tests, policies = jax.device_get((whole.evaluations, whole.history.policy))
    assert tests.iteration[0].tolist() == [3, 6, 9] and np.isnan(tests.value[1, -1])
    exact = jax.vmap(REGULATOR().exact_value)(np.c_[policies.gain[0], policies.sd[0]][3::3])
    assert (abs(tests.value[0] - exact) < 4 * tests.standard_error[0]).all()
    with pytest.raises(ValueError, match="stack of runs"):
        train(0.05, half, iterations=10)
    with pytest.raises(RuntimeError, match="to resume had failed"):
        jax.vmap(functools.partial(train, iterations=10, throw=True))(rates, half)


def test_options_that_a_method_cannot_honour_are_refused(key):
    with pytest.raises(TypeError, match="does not take evaluate_every="):
        ps.hooke_jeeves(DRONE(), key=key, evaluate_every=1)
    with pytest.raises(ValueError, match="evaluate_every must be from 1"):
        ps.ppo(DRONE(), key=key, evaluate_every=0)
