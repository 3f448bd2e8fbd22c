"""Actor-critic with Monte Carlo tree search (book, section 13.4)."""

from typing import Any, NamedTuple, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.random import sampling
from ..._numerics.random.threefry import key_words
from ..._numerics.xla.batching import in_turn
from ...core import Discrete, FiniteProblem, Problem, Uniform
from ...core._errors import as_count, as_real
from ...core._interfaces import from_key
from ...core._simulation import StepsLeft, first_failure, run_episodes, steps_until
from ...models._checks import refuse
from ...planning import MCTS
from ...planning._planner import Root, SearchDynamics
from ...planning._tree import Simulations
from .._training import critic as _critic
from .._training.experience import Scalar, score_of
from .._training.results import Options, Training
from .._training.training import Outcome, State, episode_sizes, train
from .._training.updates import Optimizer, ascend_in_turn, chosen_optimizer
from .actor_critic import WithCritic

# The search is only as good as its leaves, so the critic has to learn faster than the policy.
_CRITIC_RATE = 1e-2


def tree_search_actor_critic(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 100,
    episodes: int = 16,
    steps: int | None = None,
    searches: int = 64,
    states: PyTree = None,
    depth: int = 10,
    simulations: int = 32,
    exploration: ArrayLike | None = None,
    epochs: int = 10,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    critic: Any = True,
    critic_learning_rate: ArrayLike | None = None,
    critic_optimizer: Optimizer | None = None,
    gamma: ArrayLike | None = None,
    **options: Unpack[Options],
) -> Training:
    """Teach a policy and a critic what a tree search that they guide finds (book, section 13.4).

    Each iteration runs `planning.MCTS` from some states, with the policy as its prior and the
    critic at its leaves. The policy then descends its cross entropy with each root's shares of
    visits, and the critic half its squared error against the best `Q` tried there. Both losses are
    summed over the roots. Actions must be discrete. The search stops trying an action once the
    policy has ruled it out, so the optimum is local; a larger `exploration` delays that.

    The search uses the problem as its model, and the policy and critic see its observations.
    Arguments that are not listed here are those of `actor_critic`.

    Args:
        episodes: How many the policy plays in each iteration, for `history` and for the roots.
        searches: How many roots to draw from the steps of those episodes.
        states: Roots to search in every iteration instead, along a first axis.
        depth: The most steps in a simulation.
        simulations: How many each search runs.
        exploration: As for `planning.MCTS`.
        epochs: How many gradient steps the policy and the critic take in each iteration.
        critic_learning_rate: Adam's rate for the critic; by default 0.01.
    """
    sizes = episode_sizes(problem, episodes, steps)
    if not isinstance(problem.action_space, Discrete):
        raise TypeError("tree_search_actor_critic needs Discrete actions.")
    planner = MCTS(problem, depth=depth, simulations=simulations, exploration=exploration)
    if critic_optimizer is None and critic_learning_rate is None:
        critic_learning_rate = _CRITIC_RATE
    method = _TreeSearch(
        *sizes,
        chosen_optimizer(optimizer, learning_rate),
        critic,
        as_count("epochs", epochs),
        chosen_optimizer(critic_optimizer, critic_learning_rate, prefix="critic_"),
        _critic.critic_gamma(problem, gamma),
        as_count("searches", searches),
        planner.depth,
        planner.simulations,
        None if states is None else _as_states(problem, states),
        None if exploration is None else as_real("exploration", exploration),
    )
    return train(method, problem, policy, key, iterations, options)


class _Target(NamedTuple):
    """What a search found at its root. One from a terminal state is not `taken`."""

    observation: PyTree
    available: Bool[Array, "*root a"]
    shares: Float[Array, "*root a"]
    value: Float[Array, "*root"]
    taken: Bool[Array, "*root"]


class _TreeSearch(WithCritic):
    searches: int = eqx.field(static=True)
    depth: int = eqx.field(static=True)
    simulations: int = eqx.field(static=True)
    states: PyTree
    exploration: Scalar | None

    refuses = ("filter",)

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        play_key, root_key, search_key = jax.random.split(key, 3)
        members = jnp.arange(self.episodes, dtype=jnp.int32)
        (returns, lengths, _, visited, *_), statuses = run_episodes(
            members, problem, state.policy, play_key, self.steps, True, False
        )
        roots, times = self._roots(visited, lengths, root_key)
        keys = jax.random.split(search_key, len(times))
        targets = jax.vmap(lambda *root: self._target(problem, state, *root))(keys, roots, times)

        def likelihood(policy: Any, _: Array) -> Scalar:
            logs = jax.vmap(lambda it: _log_probs(policy, it.observation, it.available))(targets)
            return (targets.shares * jnp.where(targets.shares > 0, logs, 0)).sum()

        def fit(critic: Any, _: Array) -> Scalar:
            errors = _critic.values(critic, times, targets.observation) - targets.value
            return -_critic.half_squares(critic, jnp.where(targets.taken, errors, 0)).sum()

        critic = _critic.rescaled(state.critic, targets.value, targets)  # pyright: ignore[reportArgumentType]
        (moments, fitted), epochs = state.memory, jnp.arange(self.critic_steps)
        policy, moments, _ = ascend_in_turn(
            self.optimizer, state.policy, moments, likelihood, epochs
        )
        critic, fitted, _ = ascend_in_turn(self.critic_optimizer, critic, fitted, fit, epochs)
        score = score_of(returns, lengths)
        return State(policy, critic, (moments, fitted)), score, first_failure(statuses)

    def _roots(
        self, visited: PyTree, lengths: Int[Array, " episode"], key: PRNGKeyArray
    ) -> tuple[PyTree, Int[Array, " root"]]:
        """The states to search from, and their times."""
        if self.states is not None:
            return self.states, jnp.zeros(len(jax.tree.leaves(self.states)[0]), jnp.int32)
        noise = from_key(Uniform((2, self.searches)), key, self.gamma.dtype)
        episodes = jax.vmap(sampling.pick, (None, 0))(lengths.astype(noise.dtype), noise[0])
        times = jax.vmap(sampling.below)(lengths[episodes], noise[1])
        return jax.tree.map(lambda part: part[episodes, times], visited), times

    def _target(
        self, problem: Problem, state: State, key: PRNGKeyArray, root: PyTree, time: Array
    ) -> _Target:
        dynamics, horizon = SearchDynamics(problem), problem.horizon
        root, (seeing_key, search_key) = dynamics.typed(root), jax.random.split(key)

        def observe(at: PyTree) -> PyTree:
            return problem.observe(seeing_key, at, None)

        def prior(at: PyTree) -> Array:
            return jnp.exp(_log_probs(state.policy, observe(at), dynamics.available(at)))

        def leaf(at: PyTree, left: StepsLeft) -> Scalar:
            time = jnp.int32(0) if left is None or horizon is None else horizon - left
            return _critic.values(state.critic, time, jax.tree.map(jnp.asarray, observe(at)))

        planner = MCTS(
            problem,
            depth=self.depth,
            simulations=self.simulations,
            exploration=self.exploration,
            prior=Partial(prior),
        )
        allowed, taken = dynamics.available(root), ~dynamics.is_terminal(root)
        start = Root(key_words(search_key), root, allowed, steps_until(horizon, time))
        plan: Any = in_turn(lambda: Simulations(planner, start, gamma=self.gamma, leaf=leaf).run())
        shares = jnp.where(taken, plan.visits / plan.visits.sum(), 0).astype(dynamics.dtype)
        return _Target(observe(root), allowed, shares, jnp.where(taken, plan.value, 0), taken)


def _log_probs(policy: Any, observation: PyTree, available: Array) -> Float[Array, " a"]:
    actions = jnp.arange(len(available), dtype=jnp.int32)
    return jax.vmap(policy.log_prob, (None, 0, None))(observation, actions, available)


def _as_states(problem: Problem, states: PyTree) -> PyTree:
    """`states` as arrays of the problem's states, along a first axis."""
    dynamics = SearchDynamics(problem)
    states = jax.tree.map(lambda _, part: jnp.asarray(part), dynamics.state_type, states)
    if not all(part.ndim and len(part) for part in jax.tree.leaves(states)):
        raise ValueError("states must hold at least one state, along a first axis.")
    states = jax.vmap(dynamics.as_state)(states)
    if isinstance(problem, FiniteProblem):
        outside = (states < 0) | (states >= problem.n_states)
        refuse(outside, lambda at: f"states[{at}] is outside 0 to {problem.n_states - 1}.")
    return states
