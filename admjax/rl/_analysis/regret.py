"""What a learner loses against the best policy, whose expected reward is computed exactly."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ..._numerics.arrays import stop_gradients
from ..._numerics.summation import accurate_dot, accurate_sum
from ..._numerics.ties import best_index
from ..._numerics.xla.programs import filter_jit
from ...core import FiniteProblem, Learning
from ...core._interfaces import require_problem
from ...core._iteration import Status
from ...mdps._backups import ExpectedBackup
from ...mdps._criteria import Average, Settings
from ...mdps._methods import ValueIteration
from ...mdps._model import Model, final_values, raise_failure, read_problem
from ...mdps._solve import solve_with
from ...models._operators import Actions, Scalar, States, Table, TransitionOperator, Values
from .totals import Marks, Totals, running_totals

# The best policy of capped episodes has an action for each step and state.
_MOST_ACTIONS = 2 * 10**8


def regret(problem: FiniteProblem, result: Learning) -> Float[Array, "run checkpoint"]:
    """The reward that the best policy expects by each checkpoint, less what each run collected.

    Rewards are undiscounted, and a run's are replaced by their means `R[s, a]`, so the luck of
    the draw counts only through the states that it reaches. One run's regret can be negative.

    The best policy sees the state, and restarts where the learner did. On a budget of steps it is
    the one with the most reward per step in the long run, and on a budget of episodes the one
    with the most per episode. On a bandit this gives the sum of `max(theta) - theta[a]`.

    Args:
        problem: The finite problem that the agent ran on.
        result: What `learn` returned.

    Example:
        >>> import jax, admjax as adm
        >>> arms = adm.DiscreteMDP([[[1], [1]]], [[0.25, 1.0]], 1)
        >>> result = adm.learn(arms, [0], key=jax.random.key(0), steps=8, checkpoints=2)
        >>> adm.rl.regret(arms, result).tolist()
        [[3.0, 6.0]]
    """
    best = baseline(problem, result, optimal=True)
    return best[None] - jnp.asarray(result.history.expected_reward)


def baseline(problem: FiniteProblem, result: Learning, *, optimal: bool) -> Totals:
    """The reward that the best, or the uniform, policy expects by the result's checkpoints."""
    require_problem(problem, FiniteProblem)
    if not isinstance(result, Learning):
        raise TypeError(f"Expected the result of learn, not {type(result).__name__}.")
    if result.expected_reward is None:
        raise ValueError("This result is not from a finite problem, so it has no mean rewards.")
    if result._sizes != (sizes := (problem.n_states, problem.n_actions)):
        raise ValueError(
            "This result is from another problem: its numbers of states and actions are "
            f"{result._sizes}, not {sizes}."
        )
    if result.steps.ndim > 1:
        raise ValueError("This result holds several calls of learn. Map over it with jax.vmap.")
    caps = [cap for cap in (problem.horizon, result._episode_steps) if cap is not None]
    cap = min(caps, default=None)
    if cap is not None and cap * problem.n_states > _MOST_ACTIONS:
        raise ValueError(
            f"The best policy for episodes of up to {cap} steps in {problem.n_states} states is "
            f"past the limit of {_MOST_ACTIONS:.0e} entries. Use a lower episode_steps, or none."
        )
    totals, status = _baseline(problem, result.history, cap, result._by_episode, optimal)
    raise_failure(problem, status, totals.dtype)
    return totals


@filter_jit
def _baseline(
    problem: FiniteProblem, history: Any, cap: int | None, by_episode: bool, optimal: bool
) -> tuple[Totals, Status]:
    model, status = read_problem(stop_gradients(problem))
    discount, model = model.gamma, model.changed(gamma=jnp.ones_like(model.gamma))
    if not optimal:
        offered = model.available.astype(model.R.dtype)
        model = model.under(offered / offered.sum(1, keepdims=True))
    if cap is not None:
        final = (discount * final_values(problem) * (cap == problem.horizon)).astype(discount.dtype)
        episodes = _Capped(model, cap, final)
        if by_episode:
            return history.episodes[0] * episodes.best(0)[0], status
        return episodes.totals(history.steps[0]), status

    operator, ends = _Restarting(model.operator, model.terminal, model.start), model.terminal
    model = model.changed(operator=operator, terminal=jnp.zeros_like(model.terminal))
    if optimal:
        terms = model.rounding.terms + jnp.where(ends.any(), (model.start > 0).sum(), 0)
        backup = ExpectedBackup(model=model.changed(rounding=model.rounding._replace(terms=terms)))
        answer = solve_with(backup, ValueIteration(), Average, Settings(), status)
        model, status = model.under(answer.policy), answer.status

    def expect(U: Values) -> Values:
        return model.expect(U)[:, 0]

    return running_totals(expect, model.start, model.R[:, 0], history.steps[0]), status


class _Restarting(TransitionOperator):
    """An operator in which reaching a terminal state, or starting in one, leads to a new start."""

    operator: TransitionOperator
    terminal: States
    start: Values

    def expect(self, U: Values) -> Table:
        anew = accurate_dot(self.start, U)
        expected = self.operator.expect(jnp.where(self.terminal, anew, U))
        return jnp.where(self.terminal[:, None], anew, expected)

    def follow(self, actions: Actions) -> TransitionOperator:
        return _Restarting(self.operator.follow(actions), self.terminal, self.start)


class _Episode(NamedTuple):
    """At each step of an episode: the expected reward, and the chance that it is the last."""

    rewards: Float[Array, " step"]
    ends: Float[Array, " step"]

    @property
    def alive(self) -> Float[Array, " step"]:
        """The chance that each step is taken at all."""
        return lax.cumsum(self.ends, reverse=True)

    @property
    def gain(self) -> Scalar:
        return accurate_sum(self.rewards) / accurate_sum(self.alive)


class _Capped(NamedTuple):
    """Episodes of at most `cap` steps. One that lasts them all is then paid `final`."""

    model: Model
    cap: int
    final: Values

    def best(self, toll: Any) -> tuple[Scalar, Int[Array, "step s"]]:
        """The most that an episode can earn if each step costs `toll`, and the actions that do."""

        def back_up(U: Values, _: None) -> tuple[Values, Actions]:
            Q = self.model.lookahead(jnp.where(self.model.terminal, 0, U)) - toll
            return Q.max(1), best_index(Q)

        U, actions = lax.scan(back_up, self.final, length=self.cap, reverse=True)
        return accurate_dot(self.model.start, U), actions

    def best_episode(self, toll: Any) -> _Episode:
        terminal = self.model.terminal

        def forward(shares: Values, actions: Actions) -> tuple[Values, _Episode]:
            chain, moving = self.model.under(actions), jnp.where(terminal, 0, shares)
            # Pushing a distribution forward is the transpose of taking an expectation.
            (reached,) = jax.vjp(lambda U: chain.expect(U)[:, 0], shares)[1](moving)
            now = _Episode(
                accurate_dot(moving, chain.R[:, 0]), (shares + reached).sum(where=terminal)
            )
            return jnp.where(terminal, 0, reached), now

        last, (rewards, ends) = lax.scan(forward, self.model.start, self.best(toll)[1])
        return _Episode(
            rewards.at[-1].add(accurate_dot(last, self.final)), ends.at[-1].add(last.sum())
        )

    def totals(self, marks: Marks) -> Totals:
        """Dinkelbach's method finds the best gain. The step within the episode is then a chain."""
        first = self.best_episode(0)
        best, _ = lax.while_loop(
            lambda pair: pair[0].gain > pair[1],
            lambda pair: (self.best_episode(pair[0].gain), pair[0].gain),
            (first, jnp.full_like(first.gain, -jnp.inf)),
        )
        alive = jnp.where(best.alive > 0, best.alive, 1)
        rewards, ends = best.rewards / alive, jnp.where(best.alive > 0, best.ends / alive, 1)
        goes_on = jnp.append(best.alive[1:], 0) / alive

        def expect(U: Array) -> Array:
            return ends * U[0] + goes_on * jnp.roll(U, -1)

        return running_totals(expect, jnp.zeros_like(ends).at[0].set(1), rewards, marks)
