"""The mean of sampled returns, and a standard error that allows for what the sample missed."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._numerics.arrays import is_traced, stop_gradients
from ..._numerics.summation import accurate_sum
from ..._numerics.xla.dependence import depends_on_first
from ..._numerics.xla.programs import filter_jit, jit
from .._interfaces.agent import Agent
from .._interfaces.finite import FiniteProblem, settled_outcomes, start_distribution
from .._interfaces.problem import Problem
from .._pytrees.subclassing import overrides
from .interaction import Interaction
from .outcomes import is_listable

# A problem with no table is looked through if it has no more outcomes than this.
_MOST_LISTED = 2**16

_Players = Float[Array, "*player"]


def estimate(
    problem: Problem, agent: Agent, returns: Float[Array, "episode ..."]
) -> tuple[_Players, _Players]:
    """The mean return and its standard error."""
    mean, error, doubtful = _moments(returns)
    if is_traced(doubtful) or doubtful:
        problem, agent, fixed_mean = stop_gradients((problem, agent, mean))
        error = _with_unseen(problem, agent, fixed_mean, error, returns)
    return mean, error


@jit
def _moments(returns: Float[Array, "episode ..."]) -> tuple[_Players, _Players, Bool[Array, ""]]:
    """Also whether some player's returns were all alike."""
    count = len(returns)
    rough = lax.stop_gradient(accurate_sum(returns / count, 0))
    mean = rough + accurate_sum(returns - rough[None], 0) / count
    gaps = lax.stop_gradient(returns - mean[None])
    # Squares of tiny or huge returns would leave the range of a float.
    scale = abs(gaps).max(0)
    squares = accurate_sum((gaps / jnp.where(scale > 0, scale, 1)[None]) ** 2, 0)
    if count == 1:
        return mean, jnp.full_like(mean, jnp.inf), jnp.bool_(False)
    return mean, scale * jnp.sqrt(squares / (count - 1.0) / float(count)), _alike(returns).any()


def _alike(returns: Float[Array, "episode ..."]) -> Bool[Array, "*player"]:
    """Whether they differ by no more than rounding."""
    return jnp.ptp(returns, 0) <= 4 * jnp.finfo(returns.dtype).eps * abs(returns[0])


@filter_jit
def _with_unseen(
    problem: Problem, agent: Agent, mean: _Players, error: _Players, returns: Array
) -> _Players:
    """Where chance is at work and yet all returns agree, the error if one episode had differed.

    It differs by the mean or, if that is larger, by the largest reward that the problem lists.
    With neither to go by, the error is infinite.
    """
    loop = Interaction(problem, agent)
    by_agent, by_problem = (_draws(loop, own) for own in (False, True))
    step = jnp.where(mean == 0, jnp.inf, abs(mean))
    if isinstance(problem, FiniteProblem) and is_listable(problem, _MOST_LISTED):
        pairs = jnp.indices((problem.n_states, problem.n_actions), jnp.int32).reshape(2, -1)
        probs, _, rewards = jax.vmap(lambda *pair: settled_outcomes(problem, *pair))(*pairs)
        largest = jnp.where(probs > 0, abs(rewards), 0).max()
        if problem.horizon is not None and problem._has_final_reward():
            states = jnp.arange(problem.n_states, dtype=jnp.int32)
            largest = jnp.maximum(largest, abs(jax.vmap(problem.final_reward)(states)).max())
        if not overrides(problem, FiniteProblem, "step", "transition", "reset", "initial"):
            random_steps = ((probs > 0).sum(-1) > 1).any()
            by_problem = random_steps | ((start_distribution(problem) > 0).sum() > 1)
        step = jnp.maximum(abs(mean), largest)
    unseen = (by_agent | by_problem) & _alike(lax.stop_gradient(returns))
    return jnp.where(unseen, jnp.maximum(error, step / len(returns)), error).astype(error.dtype)


def _draws(loop: Interaction, of_problem: bool) -> bool:
    """Whether a step depends on the problem's noise, or else on the agent's and its sensor's."""

    def step(word: Array) -> Any:
        varied, fixed = (word, word), (jnp.uint32(0), jnp.uint32(0))
        streams = (varied, fixed) if of_problem else (fixed, varied)
        memory = loop.init(streams[1])
        moves, rest = (loop.noise(stream, 0, memory) for stream in streams)
        noise = rest._replace(reset=moves.reset, move=moves.move)
        episode, memory = loop.restart(noise, memory)
        episode, memory, transition, _ = loop.step(noise, episode, memory, jnp.bool_(False))
        return episode, memory, transition.reward, transition.terminated

    return depends_on_first(step, jnp.uint32(0))
