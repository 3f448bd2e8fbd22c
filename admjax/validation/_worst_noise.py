"""The adversary's best episode in any problem that declares its noise, by an evolution strategy.

The search is over standard normal numbers, of which a uniform one is the distribution function.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._numerics.arrays import float_dtype
from .._numerics.control import select
from .._numerics.xla.programs import filter_jit
from ..core import Agent, Problem, Rollouts, Step, Uniform, rollout
from ..core._interfaces import Key, declared_parts, noise_size
from ..core._simulation import Dynamics, Wrapper
from ..mdps._approximate import refuse_huge
from ._scenario import Objective, Scenario

_ELITE_SHARE = 1 / 8
# The spread falls to this share of itself over the search, and grows while nothing has failed.
_LAST_SPREAD, _GROWTH, _WIDEST = 0.02, 1.25, 8.0


class _Timed(NamedTuple):
    state: PyTree
    time: Int[Array, ""]


class _Scripted(Wrapper):
    """A problem whose noise is read from standard normal numbers: the start's, then each step's."""

    problem: Problem
    normals: Float[Array, " n"]

    noise, reset_noise = None, Key()

    def initial(self, noise: PRNGKeyArray) -> _Timed:
        dynamics = Dynamics(self.problem)
        if not isinstance(dynamics.reset_noise, Key):
            noise = _filled(dynamics.reset_noise, self.normals)
        return _Timed(dynamics.reset(noise), jnp.int32(0))

    def transition(self, state: _Timed, action: Any, noise: PyTree) -> Step:
        (first, each), dynamics = _sizes(self.problem), Dynamics(self.problem)
        normals = lax.dynamic_slice_in_dim(self.normals, first + each * state.time, each)
        step = Step(*dynamics.transition(state.state, action, _filled(dynamics.noise, normals)))
        return step._replace(state=_Timed(step.state, state.time + 1))

    def _inner(self, state: _Timed) -> PyTree:
        return state.state


@filter_jit
def worst_noise(
    problem: Problem,
    agent: Agent,
    objective: Objective,
    key: PRNGKeyArray,
    steps: int,
    samples: int,
    iterations: int,
) -> Scenario:
    """The best episode that `iterations` rounds of `samples` candidates come upon."""
    (first, each), dtype = _sizes(problem), float_dtype(problem.gamma)
    refuse_huge("The candidates", samples * max(first + each * steps, steps))
    episode_key, search_key = jax.random.split(key)
    # The step, counted from 1, that each number drives; 0 for the start.
    drives = jnp.concatenate([jnp.zeros(first, int), jnp.arange(1, steps + 1).repeat(each)])

    def play(normals: Array) -> Scenario:
        scripted = _Scripted(problem, normals)  # pyright: ignore[reportCallIssue]
        runs = rollout(scripted, agent, key=episode_key, steps=steps, record=True)
        run = jax.tree.map(lambda x: x[0] if x.ndim else x, runs)
        return _scenario(run, normals, drives, objective)

    def search(carry: tuple[Array, Array, Scenario], key: PRNGKeyArray) -> tuple[Any, None]:
        mean, spread, best = carry
        normals = mean[None] + spread * jax.random.normal(key, (samples, len(mean)), dtype)
        normals = normals.at[0].set(mean)
        scenarios = jax.vmap(play)(normals)
        values, ranks = lax.top_k(scenarios.value, max(int(samples * _ELITE_SHARE), 1))
        leader, elite = jax.tree.map(lambda x: x[ranks[0]], scenarios), values > -jnp.inf
        centre = (normals[ranks] * elite[:, None]).sum(0) / jnp.maximum(elite.sum(), 1)
        # A number that drives no step of any elite episode would otherwise wander.
        centre *= drives <= jnp.where(elite, scenarios.length[ranks], 0).max()
        best = select(leader.value > best.value, leader, best)
        narrower = spread * _LAST_SPREAD ** (1 / iterations)
        spread = jnp.where(best.found, narrower, jnp.minimum(_GROWTH * spread, _WIDEST))
        return (jnp.where(leader.found, centre, mean), spread, best), None

    mean = jnp.zeros(len(drives), dtype)
    nothing = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(play, mean))
    never = jnp.asarray(-jnp.inf, dtype)
    nothing = Scenario(**vars(nothing) | {"value": never, "log_prob": never})
    carry = mean, jnp.ones((), dtype), nothing
    return lax.scan(search, carry, jax.random.split(search_key, iterations))[0][2]


def _scenario(run: Rollouts, normals: Array, drives: Array, objective: Objective) -> Scenario:
    """One recorded episode as the objective judges it. A failure ends it."""
    rewards, actions, length = jnp.asarray(run.rewards), jnp.asarray(run.actions), run.lengths
    found = (rewards > 0).any() | (not objective.seeks_failure)
    if objective.seeks_failure:
        length = jnp.argmax(rewards > 0).astype(length.dtype) + 1
    times = jnp.arange(len(rewards) + 1)
    likelihood = jnp.where(found, -jnp.where(drives <= length, normals**2, 0).sum() / 2, -jnp.inf)
    weight = objective.weight.astype(likelihood.dtype)
    value = weight * likelihood + (objective.sign or 0) * run.returns
    states = jax.tree.map(lambda x: x[jnp.minimum(times, length)], run.states.state)
    until_then = jax.vmap(lambda time, x: jnp.where(time < length, x, 0))
    actions, rewards = until_then(times[:-1], actions), until_then(times[:-1], rewards)
    return Scenario(found, value, likelihood, length, states, actions, rewards, None)


def _sizes(problem: Problem) -> tuple[int, int]:
    """The declared numbers behind the start, and behind each step."""
    dynamics = Dynamics(problem)
    first, each = dynamics.reset_noise, dynamics.noise
    return 0 if isinstance(first, Key) else noise_size(first), noise_size(each)


def _filled(declaration: PyTree, normals: Float[Array, " n"]) -> PyTree:
    leaves, structure = declared_parts(declaration)
    filled, used = [], 0
    for leaf in leaves:
        part = normals[used : used + math.prod(leaf.shape)].reshape(leaf.shape)
        below_one = 1 - jnp.finfo(part.dtype).epsneg
        uniform = jnp.minimum(jax.scipy.special.ndtr(part), below_one)
        filled.append(uniform if isinstance(leaf, Uniform) else part)
        used += part.size
    return jax.tree.unflatten(structure, filled)
