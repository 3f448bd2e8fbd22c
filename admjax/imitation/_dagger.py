"""Dataset aggregation, or DAgger (book, section 18.2)."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import ArrayLike, PRNGKeyArray

from ..core import Discrete, Problem
from ..core._interfaces import Policy
from ..core._pytrees import like
from ..core._simulation import Interaction
from ..policy_search import Options, Training
from ..policy_search._training import Method, Optimizer, Outcome, State, train
from ..rl._analysis import Logs
from ._behavioral_cloning import Cloner
from ._demonstrations import Examples, read
from ._expert import ExpertQueries


def dagger(
    problem: Problem,
    expert: Policy,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    demonstrations: Logs | None = None,
    iterations: int = 10,
    episodes: int = 10,
    steps: int | None = None,
    updates: int = 1000,
    batch_size: int = 256,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    **options: Unpack[Options],
) -> Training:
    """Run the learner, let the expert label its states, and clone all labels so far (18.2).

    Args:
        problem: Any problem. Its rewards serve only to fill `history`.
        expert: Any policy that `rollout` takes.
        policy: An `Agent` with `log_prob` to start from; by default `default_policy`'s.
        key: The source of all randomness.
        demonstrations: Steps to clone first. Without them the expert acts in the first round.
        iterations: The number of rounds.
        episodes: The episodes in each.
        steps: The cap on an episode's length: by default the horizon, or 500.
        updates: The gradient steps in each round. A table is fitted exactly.
        batch_size: As in `behavioral_cloning`, like `learning_rate` and `optimizer`.
        options: See `policy_search.Options`.

    Example:
        >>> import jax, admjax as adm
        >>> drone, key = adm.problems.delivery_drone(), jax.random.key(0)
        >>> policy = adm.imitation.dagger(drone, [0, 1], key=key, steps=20).policy
        >>> policy.logits.argmax(1).tolist()
        [0, 1]
    """
    queries = ExpertQueries(problem, expert, iterations, episodes, steps)
    given = None if demonstrations is None else read(problem, demonstrations).examples
    method = _Dagger(queries, Cloner(updates, batch_size, learning_rate, optimizer), given)
    return train(method, problem, policy, key, iterations, options)


class _Dagger(Method):
    queries: ExpertQueries
    cloner: Cloner
    given: Examples | None

    refuses = ("filter",)

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        actions, size = problem.action_space, self.queries.episodes * self.queries.steps
        rows, dtype = self.queries.rounds * size, Interaction(problem, policy).dtype
        observations, labels = (
            jnp.zeros((rows, *space.shape), jnp.int32 if isinstance(space, Discrete) else dtype)
            for space in (problem.observation_space, actions)
        )
        masks = jnp.ones((rows, actions.n), bool) if isinstance(actions, Discrete) else None
        kept = Examples(observations, labels, masks, jnp.zeros(rows, bool))
        if self.given is not None:
            kept = jax.tree.map(lambda *parts: jnp.concatenate(parts), kept, self.given)
            policy, _ = self.cloner.fit(policy, self.given, key)
        return State(policy, None, (kept, jnp.int32(0)))

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        (kept, done), (key, fit_key) = state.memory, jax.random.split(key)
        share = ((done == 0) & (self.given is None)).astype(float)
        new, score, status = self.queries.gather(problem, state.policy, share, key)
        kept = jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, done * len(new), 0),
            kept,
            like(new, kept),
        )
        policy, _ = self.cloner.fit(state.policy, kept, fit_key)
        return State(policy, None, (kept, done + 1)), score, status
