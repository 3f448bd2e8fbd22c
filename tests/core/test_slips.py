"""What a newcomer gets wrong is refused with the remedy, before anything compiles."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax import problems as P
from admjax.core._errors.raising import message_of, raise_if

DRONE, TIGER = P.delivery_drone(), P.tiger()


def subclass(base, **members):
    return type(base)("Mine", (base,), members)


class Coin(adm.Problem):
    gamma = 0.9
    action_space = observation_space = adm.Discrete(2)

    def reset(self, key):
        return 0

    def step(self, key, state, action):
        return action, 1.0, False


class Ring(adm.FiniteProblem):
    size: int = 3
    n_actions, gamma = 1, 0.9

    @property
    def n_states(self):
        return self.size

    def outcomes(self, state, action):
        return 1.0, (state + 1) % self.size, 0.0


class Counter(adm.Agent):
    def init(self, key, spec):
        return 0

    def act(self, key, memory, observation, available):
        return memory % 2, memory

    def update(self, key, memory, transition):
        return memory + 1


def run(problem=None, policy=(0, 0)):
    return adm.rollout(problem or Coin(), policy, key=jax.random.key(0), steps=2)


def changed(base, **members):
    return subclass(base, **members)()


def rules(**changes):
    given = {"states": range(2), "actions": ["go"], "transitions": lambda s, a: {s: 1}}
    return adm.models.from_rules(**given | {"reward": lambda s, a, t: 0, "gamma": 0.9} | changes)


SLIPS = {
    "DiscreteMDP has no argument 'R'. Did you mean 'rewards'": lambda: adm.DiscreteMDP(R=0),
    "no argument 'rewards'. Did you mean 'R'": lambda: adm.DiscretePOMDP(rewards=0),
    "no argument 'discount'. Did you mean 'gamma'": lambda: adm.SimpleGame(0, discount=1),
    "'learning_rate'. Did you mean 'alpha'": lambda: adm.rl.QLearning(learning_rate=0.1),
    "for Particle(model, *, particles, resampling)": lambda: adm.filters.Particle(TIGER, 10),
    "for Normal(shape)": lambda: adm.Normal(0, 1),
    "Noise takes only a shape": lambda: adm.Normal(0.5),
    "no argument 'R'. Did you mean 'rewards'": lambda: adm.replace(DRONE, R=DRONE.R),
    "Convert it with to_dense": lambda: adm.replace(rules(), T=0),
    "Annotate it to make it a field": lambda: adm.replace(Coin(), gamma=0.5),
    "Pass admjax.replace(model, gamma=...)": lambda: adm.solve(DRONE, gamma=0.5),
    "Pass admjax.replace(model, start=...)": lambda: adm.evaluate(DRONE, [0, 0], start=0),
    "np.isin(np.arange(2), indices)": lambda: adm.replace(DRONE, terminal=[1]),
    "There is no state 'lost'": lambda: adm.replace(DRONE, start="lost"),
    "such as range(6)": lambda: rules(states=6),
    "sum to 0.5, not 1. A dict keeps": lambda: rules(transitions=lambda s, a: {s: 0.5, 0: 0.5}),
    "sum to 0, not 1. Pairs are": lambda: rules(transitions=lambda s, a: [(1.0, s)]),
    "reward(state, action, next_state)": lambda: rules(reward=lambda s, a: 0),
    "not the class Coin": lambda: adm.solve(Coin),
    "step must take (self, key, state, action)": lambda: subclass(Coin, step=lambda _, s, a: 0),
    "observe must take": lambda: subclass(Coin, observe=lambda _, key, state: 0),
    "outcomes must take": lambda: subclass(Ring, outcomes=lambda _, state: 0),
    "act must take": lambda: subclass(Counter, act=lambda _, key, memory, seen: 0),
    "defines mask, but solvers call available": lambda: subclass(Ring, mask=lambda _, s: 0),
    "solvers call is_terminal": lambda: subclass(Ring, terminal=lambda _, state: 0),
    "field or a property": lambda: run(changed(Ring, start=lambda _: 0), [0] * 3),
    "or the field that it comes from": lambda: jax.jit(adm.solve)(Ring()),
    "action_space must be admjax.Discrete(n)": lambda: run(changed(Coin, action_space=2)),
    "terminated), not 5 values": lambda: run(changed(Coin, step=lambda *_: (0,) * 5)),
    "called with action=None": lambda: run(changed(Coin, observe=lambda _, k, s, a: 1 - a)),
    "The observation must keep": lambda: run(
        changed(Coin, observe=lambda _, k, s, a: jnp.zeros(2) if a is not None else 0)
    ),
    "Pass its .policy": lambda: run(policy=changed(object, policy=None)),
    "use filters.BeliefAgent": lambda: run(policy=adm.filters.Discrete(TIGER)),
    "subclass of admjax.Agent": lambda: run(policy=changed(object, act=None)),
    "mdp.actions.index(label)": lambda: run(policy=["heads", "tails"]),
    "Give the label's index": lambda: run(policy=lambda key, state: "heads"),
    "takes (key, observation)": lambda: run(policy=lambda state: 0),
    "update and act must return it": lambda: run(policy=changed(Counter, update=lambda *_: None)),
    "but it holds 'x'": lambda: run(policy=changed(Counter, init=lambda *_: {"name": "x"})),
    "stack of policies of shape (3,)": lambda: run(policy=jax.vmap(Counter().policy)(np.arange(3))),
    "The policy draws from Discrete(n=3)": lambda: run(policy=adm.RandomPolicy(adm.Discrete(3))),
    "RandomPolicy(problem.action_space)": lambda: adm.RandomPolicy().log_prob(0, 0.5, None),
    "Pass its .belief": lambda: adm.filters.Discrete(TIGER).update(
        None, adm.filters.Update(TIGER.start, 0.0), 0, 0
    ),
    "For several sequences": lambda: adm.filters.run(
        adm.filters.Discrete(TIGER), actions=[[0]], observations=[[0]]
    ),
    "For one part of a state": lambda: adm.filters.Particles({"x": jnp.zeros(2)}).histogram(2),
}


@pytest.mark.parametrize("remedy", SLIPS)
def test_a_slip_is_refused_with_its_remedy(remedy):
    with pytest.raises((TypeError, ValueError), match=re.escape(remedy)):
        SLIPS[remedy]()


def test_a_helper_may_share_a_name_with_a_slip():
    ring = changed(Ring, mask=lambda _, state: [True], available=lambda it, state: it.mask(state))
    assert ring.available(0) == [True]


def test_a_start_may_be_a_label():
    room = adm.models.from_grid("S.G", 0.9)
    assert adm.replace(room, start=(0, 1)).start.tolist() == [0, 1, 0]
    assert adm.replace(DRONE, start=DRONE.states[1]).start.tolist() == [0, 1]


def test_regret_refuses_the_result_of_another_problem(key):
    result = eqx.filter_eval_shape(adm.learn, DRONE, adm.RandomPolicy(), key=key, steps=2)
    with pytest.raises(ValueError, match=re.escape("are (2, 2), not (6, 2)")):
        adm.rl.regret(P.river_swim(), result)


def test_a_random_policy_keeps_to_its_own_box(key):
    policy, wide = adm.RandomPolicy(adm.Box(1.0, 5.0)), adm.Box(-np.inf, np.inf)
    memory = policy.init(key, adm.Spec(wide, wide, 0.9))
    assert policy.choose(memory, 0.0, None, 0.0)[0] == 3
    assert policy.log_prob(0.0, 2.0, None) == pytest.approx(-np.log(4))


def test_a_wrapper_traces_a_bare_function_anew():
    scale, potential = 1.0, lambda state: scale * state[0]
    first = jax.jit(lambda problem: problem.final_reward(jnp.ones(2)))
    assert first(adm.rl.Shaped(P.mountain_car(), potential)) == -1
    scale = 2.0
    assert first(adm.rl.Shaped(P.mountain_car(), potential)) == -2


def test_an_error_on_the_device_keeps_its_message():
    with pytest.raises(RuntimeError) as caught:
        jax.jit(lambda x: raise_if(x, lambda: "Too deep.") or x)(True).block_until_ready()
    assert message_of(caught.value) == "Too deep."


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (P.headline_bandit(), "SparseMDP(1 state, 3 actions, gamma=1)"),
        (P.tram_loop(), "DiscretePOMDP(12 states, 1 action, 2 observations, gamma=1)"),
        (adm.bandits.EpsilonGreedy(0.1), "EpsilonGreedy(epsilon=0.1, decay=1)"),
        (adm.filters.Update(np.ones(1), 0.5), "Update(log_likelihood=0.5, belief=[1])"),
        (Counter().policy(np.int32(3)), "Frozen(Counter, memory=3)"),
    ],
    ids=lambda value: "" if isinstance(value, str) else type(value).__name__,
)
def test_a_repr_shows_the_numbers(value, text):
    assert repr(value) == text


def test_one_of_the_policies_made_from_stacked_memories_is_accepted():
    one = jax.tree.map(lambda leaf: leaf[0], Counter().policy(np.zeros((3, 2, 2))))
    assert one.init(None, None).shape == (2, 2)
