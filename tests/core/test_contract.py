"""`check_contract` passes sound problems, and names the rule that each broken one breaks.

Most faults are switched on by an array, so that the broken problems share their programs.
"""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax.core._contract.finite import _compare

FAULTS = [
    *("none", "leaves the space", "starts outside", "no action", "infinite reward", "wrong flag"),
    *("pays at the end", "moves at the end", "kink in a field", "kink in the state"),
    *("sum", "negative", "successor", "start", "biased step", "stray step", "wrong pay"),
    *("biased loop", "biased reset", "biased loop reset"),
]


class Faulty(eqx.Module):
    fault: jax.Array = eqx.field(converter=lambda name: jnp.asarray(FAULTS.index(name)))

    def has(self, fault):
        return self.fault == FAULTS.index(fault)


class Tank(NamedTuple):
    level: jax.Array
    spills: jax.Array


class Reservoir(Faulty, adm.Problem):
    """Partially observed, with a pytree for a state, and only `reset` and `step`."""

    inflow: jax.Array = eqx.field(converter=jnp.asarray, default=1.0)
    gamma = 0.9
    action_space = adm.Discrete(2)

    @property
    def observation_space(self):
        return adm.Box(0.0, 4.0, (1,))

    def reset(self, key):
        return Tank(1.0, jnp.int32(0))

    def observe(self, key, state, action=None):
        error = self.has("starts outside" if action is None else "leaves the space") * 5
        return jnp.clip(state.level, 0, 4)[None] + error

    def available(self, state):
        return jnp.array([True, state.level > 1]) & ~(self.has("no action") & (state.spills == 1))

    def is_terminal(self, state):
        return state.spills >= 2

    def step(self, key, state, action):
        rain = jax.random.key_data(key)[0] % 4 / 4
        level = state.level + self.inflow * rain - action
        moved = Tank(jnp.minimum(level, 2), state.spills + (level > 2))
        ended, late = self.is_terminal(state), (state.spills == 1) & (action == 1)
        stays = ended & ~self.has("moves at the end")
        moved = jax.tree.map(lambda old, new: jnp.where(stays, old, new), state, moved)

        reward = jnp.where(ended & ~self.has("pays at the end"), 0, level)
        reward = jnp.where(self.has("infinite reward") & late, jnp.inf, reward)
        for fault, x in (("kink in a field", self.inflow), ("kink in the state", state.level)):
            kinked = self.has(fault) & late
            root = jnp.sqrt(jnp.where(kinked, x - jax.lax.stop_gradient(x), 1))
            reward += jnp.where(kinked, root, 0)
        return moved, reward, self.is_terminal(moved) & ~self.has("wrong flag")


class Walk(adm.Problem):
    """Explicit noise and a `Box` of actions."""

    gamma = 0.9
    action_space = observation_space = adm.Box(-np.inf, np.inf)
    noise = adm.Normal()

    def initial(self, noise):
        return 0

    def transition(self, state, action, noise):
        return state + action + noise, -(state**2), False


class Quiet(Walk):
    noise = None

    def transition(self, state, action, noise):
        return state + action, -(state**2), False


class Corridor(Faulty, adm.FiniteProblem):
    """Its samplers are written apart from its outcomes, so that they can disagree."""

    n_states, n_actions, gamma = 4, 2, 0.9
    actions = ("back", "on")

    @property
    def start(self):
        return jnp.array([0.5, 0.5, self.has("start"), 0])

    def is_terminal(self, state):
        return state == 3

    def available(self, state):
        return jnp.array([state > 0, ~(self.has("no action") & (state == 0))])

    def outcomes(self, state, action):
        here = (state == 2) & (action == 1)
        p = jnp.where(here & self.has("negative"), 1.2, 0.8)
        probs = jnp.array([p, 1 - p + 0.1 * (here & self.has("sum")), 0])
        # The row of the unavailable action leaves the corridor, which is no fault.
        reached = state + 2 * action - 1 + (here & self.has("successor"))
        paid = jnp.where(here & self.has("infinite reward"), jnp.inf, -1.0)
        # Nor is the reward of an outcome that cannot happen.
        return probs, jnp.array([reached, state, state]), jnp.array([paid, 0, jnp.nan])

    def initial(self, noise, fault="biased reset"):
        return jnp.int32(noise < 0.5 + 0.05 * self.has(fault))

    def transition(self, state, action, noise, fault="biased step"):
        here = (state == 2) & (action == 0)
        noise = noise * (1 - 0.05 * (here & self.has(fault)))
        reached, reward, terminated = super().transition(state, action, noise)
        rare = here & (noise > 0.995)
        reached = jnp.where(rare & self.has("stray step"), 0, reached)
        return reached, reward + (rare & self.has("wrong pay")), terminated

    def _prepared_initial(self):
        return lambda noise: self.initial(noise, "biased loop reset")

    def _prepared_transition(self):
        return lambda *arguments: self.transition(*arguments, "biased loop")


def variant(base=Quiet, **members):
    return type("Variant", (base,), members)


def stepping(transition):
    return variant(transition=lambda self, state, action, noise: transition(state, action))()


class Tuned(Quiet):
    gain: float = 0.5


class Closure(Quiet):
    scale: Callable

    def __init__(self):
        self.scale = lambda x: 2 * x


def halve_until_small(state, action):
    return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, state + action), 0.0, False


def assert_breaks(problem, pattern):
    with pytest.raises(AssertionError) as caught:
        adm.check_contract(problem)
    assert re.search(pattern, str(caught.value), re.DOTALL), caught.value


@pytest.mark.parametrize("build", [Walk, lambda: Reservoir("none"), lambda: Corridor("none")])
def test_a_sound_problem_passes_with_any_key_and_compiles_once(build, compilations):
    assert adm.check_contract(build()) is None
    keys = list(map(jax.random.key, range(1, 4)))
    compilations.clear()
    for key in keys:
        adm.check_contract(build(), key=key)
    assert not compilations


@pytest.mark.thorough
def test_a_catalogue_problem_passes_in_float32(float32):
    assert adm.check_contract(adm.problems.slip_grid()) is None


def test_a_first_observation_may_be_a_placeholder():
    blind = variant(
        observes_start=False,
        observe=lambda self, key, state, action=None: jnp.nan if action is None else state,
    )
    assert adm.check_contract(blind()) is None


def test_episodes_stop_at_the_horizon():
    clock = variant(
        horizon=5,
        observation_space=adm.Box(0, 5),
        transition=lambda self, state, action, noise: (state + 1.0, 0.0, False),
    )
    assert adm.check_contract(clock()) is None


def test_a_state_may_hold_a_key():
    keyed = variant(
        reset=lambda self, key: {"key": key, "x": 0.0},
        observe=lambda self, key, state, action=None: state["x"],
        step=lambda self, key, state, action: ({"key": key, "x": action}, action, False),
    )
    assert adm.check_contract(keyed()) is None


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("starts outside", r"observation_space, but the first, \[6.\], is outside Box"),
        ("leaves the space", r"at state Tank\(level=1.0, spills=0\), action 0, the observation"),
        ("no action", r"spills=1\).*no action is available"),
        ("infinite reward", r"spills=1\), action 1, the reward is inf"),
        ("wrong flag", r"terminated is False, but is_terminal\(Tank.*spills=2\)\) is True"),
        ("pays at the end", r"absorb and pay 0, but at .*spills=2.*with jnp.where"),
        ("moves at the end", r"absorb and pay 0, but at .*spills=2"),
        ("kink in a field", r"gradient.*spills=1\), action 1, it is not finite in problem.inflow"),
        ("kink in the state", r"gradient.*spills=1\), action 1, it is not finite in state.level"),
    ],
)
def test_faults_that_episodes_meet(fault, pattern):
    assert_breaks(Reservoir(fault), pattern)


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("start", "start must be a distribution.*sum 2"),
        ("no action", "state 0 has no action"),
        ("sum", r"at state 2, action 1 \('on'\), the probs are"),
        ("negative", r"at state 2, action 1 \('on'\), the probs are"),
        ("successor", r"at state 2, action 1 \('on'\), the successors are \[4 2 2\]"),
        ("infinite reward", r"at state 2, action 1 \('on'\), the rewards are"),
        ("biased step", r"action 0 \('back'\), step gives state 1 with reward -1 in .* not 80.00%"),
        ("biased loop", r"at state 2, action 0 \('back'\), the loop's step gives state 1"),
        ("stray step", "step gives state 0 with reward 0, of probability 0"),
        ("wrong pay", "step gives state 2 with reward 1, of probability 0"),
        ("biased reset", "but reset gives state 0 in .* not 50.00%"),
        ("biased loop reset", "but the loop's reset gives state 0"),
    ],
)
def test_faults_in_tables_and_samples(fault, pattern):
    assert_breaks(Corridor(fault), pattern)


@pytest.mark.parametrize(
    ("build", "pattern"),
    [
        (variant(gamma=1.5), "gamma is 1.5"),
        (variant(action_space=3), "action_space is 3"),
        (Tuned, r"problem.gain is the Python float 0.5.*converter=jnp.asarray"),
        (Closure, "must not compile again, but two problems"),
        (variant(available=lambda self, state: jnp.ones(2, bool)), "the actions are a Box"),
        (variant(action_space=adm.Discrete(3), available=lambda *_: jnp.ones(2)), r"float64\[2\]"),
        (variant(initial=lambda self, noise: jnp.int32(0)), r"state from int32\[\] to float64\[\]"),
        (variant(observe=lambda self, key, state, action: [state, action]), "the observation from"),
        (variant(observe=lambda self, key, state, action: {"x": state}), "is outside Box"),
        (variant(step=lambda self, key, state, action: state), "step must return.*it returns"),
    ],
)
def test_faults_in_declarations(build, pattern):
    assert_breaks(build(), pattern)


@pytest.mark.parametrize(
    ("transition", "pattern"),
    [
        (lambda s, a: (s + a, jnp.zeros(2), False), r"the reward is float64\[2\]"),
        (lambda s, a: (s + a, 0.0, 0), r"the flag is int64\[\]"),
        (lambda s, a: (jnp.append(s, a), 0.0, False), r"state from int64\[\] to float64\[2\]"),
        (lambda s, a: (a if a > 0 else -a, 0.0, False), "jit and vmap.*TracerBoolConversionError"),
        (lambda s, a, calls=itertools.count(): (a, next(calls), False), "same key.*step.reward"),  # noqa: B008
        (lambda s, a: (a, 1.0 * isinstance(a, jax.core.Tracer), False), "agree with plain calls"),
        (lambda s, a: (a, 0.0, a > 1), "A terminal state must absorb"),
        (halve_until_small, "gradient.*Reverse-mode.*use scan"),
    ],
)
def test_faults_in_a_step(transition, pattern):
    assert_breaks(stepping(transition), pattern)


def test_only_a_problem_is_accepted():
    with pytest.raises(TypeError, match="Expected a Problem, not function"):
        adm.check_contract(adm.problems.hex_world)


def test_the_comparison_passes_true_samples_and_finds_a_bias_spread_thin():
    rng, states = np.random.default_rng(0), np.arange(50)
    probs = rng.dirichlet(np.full(50, 0.2), size=2000)
    drawn = np.array([np.repeat(states, counts) for counts in rng.multinomial(64, probs)])
    _compare(probs, np.broadcast_to(states + 0j, probs.shape), drawn + 0j, str)

    states = np.arange(10**5)[None] + 0j
    with pytest.raises(AssertionError, match="outcomes up to state"):
        _compare(
            np.full(states.shape, 1e-5), states, rng.integers(90_000, size=(1, 4096)) + 0j, str
        )


class Sensed(adm.Problem):
    """Each state mostly shows itself. `claimed` is what `observation_log_prob` says of that."""

    claimed: jax.Array = eqx.field(converter=jnp.asarray)
    gamma = 0.9
    action_space = observation_space = adm.Discrete(2)

    def reset(self, key):
        return jnp.int32(0)

    def step(self, key, state, action):
        return action, 0.0, False

    def observe(self, key, state, action=None):
        return jnp.where(jax.random.key_data(key)[0] % 4 == 0, 1 - state, state)

    def observation_log_prob(self, state, action, observation):
        return self.claimed[abs(state - observation)]


def test_a_likelihood_must_be_that_of_the_observations(key):
    adm.check_contract(Sensed(np.log([0.75, 0.25])))
    for claimed, fault in (
        ([0.75, 0.25], "its exponentials sum to 3.4"),
        (np.log([0.25, 0.75]), r"a mean chance of 0.3\d+, not 0.625"),
        ([0, -np.inf], "it is -inf for the observation"),
    ):
        with pytest.raises(AssertionError, match=fault):
            adm.check_contract(Sensed(np.array(claimed)))
    particles = adm.filters.Particle(Sensed(np.array([0.75, 0.25])), particles=4)
    with pytest.raises(RuntimeError, match="no logarithm"):
        particles.correct(key, adm.filters.Particles(np.arange(2)), 0, 0)
