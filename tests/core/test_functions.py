"""One rule for every argument that takes a function: a bare one is traced on every call."""

import dataclasses
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import admjax as adm
from admjax._numerics.xla.captures import holds_bare_function

pytestmark = pytest.mark.usefixtures("float32")

captured = {"dial": 0.25}
ONES = np.ones(1, np.float32)


def dial():
    """As an array, whose new value needs no new compilation."""
    return jnp.asarray(captured["dial"] * ONES)[0]


def scaled(x):
    return captured["dial"] * x


@dataclasses.dataclass
class Scaler:
    """It has equality and so no hash."""

    def __call__(self, x):
        return scaled(x)


class Holder(eqx.Module):
    function: object = eqx.field(static=True)

    def __call__(self, x):
        return self.function(x)


class Pure(eqx.Module):
    def __call__(self, x):
        return scaled(x)

    def method(self, x):
        return scaled(x)


BARE = {
    "def": scaled,
    "object": Scaler(),
    "method": Scaler().__call__,
    "partial": functools.partial(scaled),
    "transformed": jax.named_call(scaled),
    "in a module": Holder(scaled),
    "given to a Partial": Partial(lambda function, x: function(x), scaled),
}
ONCE = {
    "Partial": Partial(scaled),
    "equinox Partial": eqx.Partial(scaled),
    "module": Pure(),
    "module's method": Pure().method,
    "jit": jax.jit(scaled),
    "filter_jit": eqx.filter_jit(scaled),
}


@pytest.mark.parametrize("form", [*BARE, *ONCE])
def test_which_forms_are_traced_afresh(form, monkeypatch):
    mapped = adm.batch((BARE | ONCE)[form])
    assert mapped(ONES) == 0.25
    monkeypatch.setitem(captured, "dial", 0.5)
    assert mapped(ONES) == (0.25 if form in ONCE else 0.5)


def test_a_library_function_is_bare_only_if_what_it_captures_can_change():
    fixed = jax.nn.relu, jnp.add, optax.adam(optax.cosine_decay_schedule(1.0, 9))
    assert not holds_bare_function(fixed)
    assert holds_bare_function(optax.adam(scaled))


def test_an_unchanged_trace_and_a_changed_array_compile_nothing(compilations):
    table = np.array([1, 2], np.float32)
    assert adm.batch(lambda x: x * table)(ONES).tolist() == [[1, 2]]
    compilations.clear()
    table[0] = 3
    assert adm.batch(lambda x: x * table)(ONES).tolist() == [[3, 2]]
    assert not compilations


def test_each_trace_calls_its_own_callback():
    def heard():
        log = []
        adm.batch(lambda x: jax.debug.callback(log.append, x))(ONES)
        return log

    assert heard() == heard() == [1]


def test_a_fresh_trace_can_be_differentiated(monkeypatch):
    slope = jax.grad(lambda x: adm.batch(scaled)(x).sum())
    assert slope(ONES) == 0.25
    monkeypatch.setitem(captured, "dial", 0.5)
    assert slope(ONES) == 0.5


def calls(key):
    """For each way in which a function reaches a program, the maker of a call to repeat."""
    rl, planning, validation, call = adm.rl, adm.planning, adm.validation, functools.partial
    mdp, line = adm.problems.delivery_drone(), adm.problems.simple_regulator()

    def number(*_):
        return dial()

    def vector(x, *_):
        return dial() * (1 + jnp.ravel(x))

    def steer(key, state):
        return -dial() * state

    def choose(key, state):
        return (dial() > 0.4).astype(int)

    def learned(agent, problem=mdp):
        return lambda: adm.learn(problem, agent, key=key, steps=3).memory

    def played(problem):
        return lambda: adm.rollout(problem, adm.RandomPolicy(), key=key, steps=2, record=True)

    def planned(planner, state=0):
        return call(planner.plan, key, state)

    def filtered(kind, **options):
        model = adm.models.GaussianPOMDP(vector, vector, 1.0, 1.0, start_mean=[1.0])
        return call(adm.filters.run, kind(model, **options), observations=ONES[None], key=key)

    def fitted():
        U = adm.mdps.LinearRegression(adm.Box(0.0, 2.0), 3, vector)
        return lambda: U.fit([0, 1, 4])

    sampling = {"key": key, "steps": 2, "episodes": 4}
    return {
        "rate": lambda: learned(rl.QLearning(alpha=number)),
        "policy": lambda: call(adm.rollout, line, steer, **sampling),
        "features": lambda: learned(rl.GradientQLearning(vector, max_norm=1e9)),
        "potential": lambda: played(rl.Shaped(line, number)),
        "update": lambda: learned(
            rl.QLearning(), rl.Augmented(mdp, lambda *_: choose(0, 0), size=2)
        ),
        "metric": lambda: played(validation.with_metric(mdp, step=number)),
        "dynamics": lambda: filtered(adm.filters.Extended),
        "regression": fitted,
        "leaf_value": lambda: planned(planning.ForwardSearch(mdp, depth=1, leaf_value=number)),
        "rollout_policy": lambda: planned(
            planning.RolloutLookahead(mdp, depth=3, samples=2, rollout_policy=choose)
        ),
        "upper_bound": lambda: planned(
            planning.HeuristicSearch(mdp, depth=1, upper_bound=lambda _: 99 + dial(), simulations=1)
        ),
        "optimizer": lambda: planned(
            planning.MPC(line, depth=2, iterations=1, optimizer=optax.sgd(number)), 0.5
        ),
        "training": lambda: call(
            adm.policy_search.policy_gradient,
            mdp,
            iterations=1,
            optimizer=optax.sgd(number),
            **sampling,
        ),
        "expert": lambda: call(
            adm.imitation.dagger, mdp, lambda *given: choose(0, 0), iterations=1, **sampling
        ),
        "variants": lambda: call(validation.evaluate_variants, [line, line], steer, **sampling),
        "adversary": lambda: call(
            validation.adversarial_search, line, steer, key=key, steps=2, samples=4, iterations=1
        ),
    }


ARGUMENTS = """features potential update metric dynamics regression leaf_value rollout_policy
upper_bound optimizer training expert variants adversary policy""".split()  # noqa: SIM905


@pytest.mark.parametrize(
    "argument", ["rate", *(pytest.param(name, marks=pytest.mark.thorough) for name in ARGUMENTS)]
)
def test_what_was_built_earlier_sees_the_present_value(argument, key, monkeypatch):
    call = calls(key)[argument]()

    def numbers():
        leaves = filter(eqx.is_inexact_array, jax.tree.leaves(call()))
        return np.concatenate([np.ravel(leaf) for leaf in leaves])

    first = numbers()
    monkeypatch.setitem(captured, "dial", 0.5)
    assert not np.array_equal(numbers(), first, equal_nan=True)
