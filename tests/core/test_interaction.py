"""`rollout` and `learn`, against closed forms and exact values."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import A, S, policy_values, random_case
from sweeps import thorough_but

import admjax as adm
from admjax.core._iteration import progress as _progress

CASE = random_case(4, terminal=1)
MODEL = CASE.sparse(0.9)
UNIFORM = CASE.mask / CASE.mask.sum(1, keepdims=True)


class Drift(adm.Problem):
    """Written as a newcomer would: with keys, and Python numbers of mixed types."""

    gamma = 0.9
    action_space = observation_space = adm.Box(-jnp.inf, jnp.inf)

    def reset(self, key):
        return 1

    def step(self, key, state, action):
        return state + action, -(state**2), False


class Counter(adm.Problem):
    """Counts up for a reward of 1, and ends at `end`."""

    end: int
    horizon: int | None = eqx.field(static=True, default=None)
    gamma = 0.9
    action_space, observation_space = adm.Discrete(1), adm.Discrete(100)

    def initial(self, noise):
        return 0

    def transition(self, state, action, noise):
        return state + 1, 1.0, state + 1 >= self.end


class Targets(adm.Agent):
    """Keeps the last bootstrapped target, valuing state 0 at 0 and the others at 10."""

    def init(self, key, spec):
        return {"gamma": spec.gamma, "target": 0, "begun": 0}

    def begin(self, key, memory, observation):
        return memory | {"begun": memory["begun"] + 1}

    def act(self, key, memory, observation, available):
        return 0, memory

    def update(self, key, memory, transition):
        later = jnp.where(transition.terminated | (transition.next_observation == 0), 0, 10)
        return memory | {"target": transition.reward + memory["gamma"] * later}


@pytest.mark.parametrize("form", thorough_but(["dense", "sparse", "table_free"], ["sparse"]))
def test_the_estimate_agrees_with_the_exact_value(key, form):
    model = getattr(CASE, form)(0.9)
    runs = adm.rollout(model, adm.RandomPolicy(), key=key, steps=300, episodes=20_000)
    assert (
        abs(runs.value - float(policy_values(CASE, 0.9, UNIFORM).mean())) < 5 * runs.standard_error
    )
    assert runs.standard_error == pytest.approx(np.std(runs.returns, ddof=1) / 20_000**0.5)
    assert (runs.lengths == 0).mean() == pytest.approx(1 / S, abs=0.015)


def test_a_record_explains_its_summary_and_does_not_depend_on_the_batch(key):
    runs = adm.rollout(MODEL, UNIFORM, key=key, steps=13, episodes=50, record=True)
    np.testing.assert_allclose(runs.returns, runs.rewards @ 0.9 ** np.arange(13))
    states, actions = np.asarray(runs.states), np.asarray(runs.actions)
    live = np.arange(13) < np.asarray(runs.lengths)[:, None]
    assert (CASE.T[states[:, :-1], actions, states[:, 1:]][live] > 0).all()
    assert not runs.rewards[~live].any()
    np.testing.assert_array_equal(runs.terminated, CASE.terminal[states[:, -1]])
    np.testing.assert_array_equal(runs.truncated, ~runs.terminated)
    few = adm.rollout(MODEL, UNIFORM, key=key, steps=13, episodes=3)
    np.testing.assert_allclose(few.returns, runs.returns[:3])
    assert few.rewards is None


def test_returns_are_differentiable_along_the_path(key):
    def value(action):
        return adm.rollout(Drift(), lambda key, state: action, key=key, steps=2).value

    assert jax.grad(value)(0.5) == pytest.approx(-2.7)


@pytest.mark.parametrize(
    ("problem", "cap", "target"), [(Counter(50), 3, 10), (Counter(3), 3, 1), (Counter(50, 3), 9, 1)]
)
def test_a_cut_episode_bootstraps_and_an_ended_one_does_not(key, problem, cap, target):
    result = adm.learn(problem, Targets(), key=key, steps=6, episode_steps=cap)
    assert result.memory["target"] == pytest.approx([target])
    assert (result.episodes[0], result.memory["begun"][0]) == (2, 2)


def test_the_trajectory_keeps_the_state_reached(key):
    runs = adm.rollout(Counter(50), [0] * 100, key=key, steps=3, record=True)
    assert runs.states.tolist() == [[0, 1, 2, 3]]
    assert runs.truncated.all()
    runs = adm.rollout(Counter(50, 4), [0] * 100, key=key)
    assert (runs.lengths[0], runs.terminated[0], runs.standard_error) == (4, True, np.inf)


def test_checkpoints_by_episode_and_resuming(key):
    options = {"key": key, "episodes": 5, "episode_steps": 9, "runs": 2, "checkpoints": [1, 3]}
    result = adm.learn(Counter(4), Targets(), **options)
    assert result.history.episodes.tolist() == [[1, 3, 5]] * 2
    assert (
        result.history.steps.tolist() == result.history.total_reward.tolist() == [[4, 12, 20]] * 2
    )
    resumed = adm.learn(Counter(4), Targets(), memory=result.memory, **options)
    assert resumed.memory["begun"].tolist() == [10, 10]
    frozen = jax.vmap(lambda policy: adm.learn(Counter(4), policy, key=key, steps=1).memory)
    assert frozen(result.policy)["target"].tolist() == [[1], [1]]


def test_a_long_float32_run_loses_no_reward(key, float32):
    model = adm.DiscreteMDP([[[1]]], [[0.1]], 1)
    assert adm.learn(model, [0], key=key, steps=10**6).total_reward[0] == pytest.approx(
        1e5, rel=1e-5
    )


def test_memory_does_not_grow_with_steps(key):
    def scratch(steps):
        run = jax.jit(
            lambda key: (
                adm.rollout(Drift(), adm.RandomPolicy(), key=key, steps=steps, episodes=64).value
            )
        )
        return run.lower(key).compile().memory_analysis().temp_size_in_bytes

    assert scratch(2**20) < 1.5 * scratch(2**10)


def test_a_bare_function_never_goes_stale_and_a_partial_compiles_once(key, compilations):
    def policy(key, state):
        return push

    for push in 0.0, 1.0:
        assert adm.rollout(Drift(), policy, key=key, steps=2).value == pytest.approx(
            -1 - 0.9 * (1 + push) ** 2
        )

    def scaled(gain, key, state):
        return gain * state

    adm.rollout(Drift(), jax.tree_util.Partial(scaled, 1.0), key=key, steps=2)
    compilations.clear()
    runs = adm.rollout(Drift(), jax.tree_util.Partial(scaled, -1.0), key=key, steps=2)
    assert not compilations
    assert runs.value == -1


def test_an_overridden_step_is_not_bypassed(key):
    class Doubled(adm.DiscreteMDP):
        def step(self, key, state, action):
            state, reward, terminated = super().step(key, state, action)
            return state, 2 * reward, terminated

    assert adm.rollout(Doubled([[[1]]], [[1]], 1), [0], key=key, steps=3).value == 6


def test_a_timed_policy_counts_from_each_start(key):
    model = adm.DiscreteMDP([[[1], [1]]], [[1, 10]], 1, horizon=2)
    policy = adm.TimedPolicy([[1], [0]])
    assert adm.learn(model, policy, key=key, steps=5).total_reward[0] == 32
    with pytest.raises(ValueError, match="covers 2 steps"):
        adm.rollout(adm.replace(model, horizon=None), policy, key=key, steps=3)


@pytest.mark.parametrize("action", [-1, A, int(np.argwhere(~CASE.mask)[0, 1])])
def test_an_action_that_is_not_available_is_named(key, action):
    state = int(np.argwhere(~CASE.mask)[0, 0])
    model, policy = adm.replace(MODEL, start=state), np.full(S, action)
    for loop in adm.rollout, adm.learn:
        with pytest.raises(RuntimeError, match=f"action {action} in state {state}"):
            loop(model, policy, key=key, steps=4)


def test_a_traced_model_that_is_not_valid_is_an_error(key):
    def value(p):
        model = adm.DiscreteMDP(jnp.array([[[p, 1 - p]], [[0, 1]]]), [[1], [0]], 0.9, start=0)
        return adm.rollout(model, [0, 0], key=key, steps=3).value

    with pytest.raises(RuntimeError, match="from state 0 with action 0"):
        jax.vmap(value)(jnp.array([0.5, 1.5]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: adm.rollout(MODEL, UNIFORM, key=key), "needs steps="),
        (lambda key: adm.rollout(MODEL, UNIFORM, key=0, steps=1), "must be a JAX key"),
        (lambda key: adm.rollout(MODEL, [0, 1], key=key, steps=1), "has 6 observations"),
        (lambda key: adm.rollout(MODEL, np.zeros(S), key=key, steps=1), "integer actions"),
        (lambda key: adm.rollout(MODEL, UNIFORM / 2, key=key, steps=1), "at state 0 must be"),
        (lambda key: adm.rollout(MODEL, adm.RandomPolicy, key=key, steps=1), "make an instance"),
        (lambda key: adm.rollout(MODEL, lambda k, s: 0.5, key=key, steps=1), "must be an integer"),
        (lambda key: adm.learn(MODEL, UNIFORM, key=key), "either steps= or episodes="),
        (lambda key: adm.learn(MODEL, UNIFORM, key=key, episodes=1), "needs episode_steps="),
        (lambda key: adm.learn(MODEL, UNIFORM, key=key, steps=5, checkpoints=[9]), "within"),
        (lambda key: MODEL.step(key, 0, A), "action 3 is outside"),
    ],
)
def test_bad_arguments(key, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(key)


def test_progress_shows_on_standard_error_and_survives_vmap(key, monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TTY_INTERACTIVE", "1")
    result = adm.learn(Counter(4), [0] * 100, key=key, steps=2000, runs=3, progress=True)
    jax.effects_barrier()
    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert not printed.out
    assert result.total_reward.tolist() == [2000] * 3


@pytest.mark.parametrize(
    "space", [adm.Discrete(3), adm.Box([-1, 0, -np.inf, -np.inf], [2, np.inf, 5, np.inf])]
)
def test_a_space_contains_its_samples(key, space):
    samples = jax.vmap(space.sample)(jax.random.split(key, 500))
    assert jax.vmap(space.contains)(samples).all()
    assert (samples.std(0) > 0.5).all()
    assert not space.contains(samples[0] - 9)


class Tank(Drift):
    def reset(self, key):
        return 256.5

    def step(self, key, state, action):
        return state - action, jnp.sqrt(state * action), False


def test_steps_that_never_happen_stay_out_of_the_gradient(key):
    slope = jax.grad(lambda a: adm.rollout(Tank(), lambda k, s: a, key=key, steps=257).value)(1.0)
    times = np.arange(257)
    assert slope == pytest.approx(
        (0.9**times * (256.5 - 2 * times) / (2 * np.sqrt(256.5 - times))).sum()
    )


class Tally(adm.Agent):
    """Has a Python float, a bulky memory, and no `policy` of its own."""

    step_size: float = 0.5

    def init(self, key, spec):
        return jnp.zeros((S, 1000))

    def act(self, key, memory, observation, available):
        return jnp.where(available, memory[observation, :A], jnp.inf).argmin(), memory

    def update(self, key, memory, transition):
        return memory.at[transition.observation, transition.action].add(self.step_size)


@pytest.mark.thorough
def test_the_default_learned_policy_can_be_mapped_and_evaluated(key):
    result = adm.learn(MODEL, Tally(), key=key, episodes=7, episode_steps=5, runs=3)
    np.testing.assert_array_equal(result.memory.sum((1, 2)), 0.5 * result.steps)
    values = jax.vmap(lambda policy: adm.evaluate(MODEL, policy).U)(result.policy)
    for U, memory in zip(values, result.memory, strict=True):
        greedy = np.where(CASE.mask, memory[:, :A], np.inf).argmin(1)
        np.testing.assert_allclose(U, policy_values(CASE, 0.9, greedy).astype(float))


def test_a_table_has_no_action_for_an_observation_outside_it(key):
    with pytest.raises(RuntimeError, match=r"in state 100.*no row"):
        adm.rollout(Counter(200), [0] * 100, key=key, steps=101)


def test_log_probabilities():
    available = jnp.array([True, False, True])
    chances = [jnp.exp(adm.RandomPolicy().log_prob(0, action, available)) for action in (0, 1, 7)]
    np.testing.assert_allclose(chances, [0.5, 0, 0])
    assert adm.TablePolicy([[0.25, 0.75]]).log_prob(0, 1, None) == np.log(0.75)
    assert adm.TimedPolicy([[0], [1]]).log_prob(0, 1, None, time=1) == 0
