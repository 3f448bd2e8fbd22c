"""The policy under which demonstrations are likeliest (book, section 18.1)."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from .._numerics.xla.programs import filter_jit
from ..core import Discrete, Problem, Spec
from ..core._errors import as_count, raise_if
from ..core._interfaces import split_parameters
from ..policy_search import TabularSoftmax, default_policy
from ..policy_search._training import (
    Optimizer,
    ascend_in_turn,
    chosen_optimizer,
    first_state,
    log_probs,
    trainable,
)
from ..rl._analysis import Logs
from ._demonstrations import Examples, read
from ._result import History, Imitation

# Gives probability 0, yet leaves a distribution where a mask removes all that was demonstrated.
_NEVER = -1e4


def behavioral_cloning(
    problem: Problem,
    demonstrations: Logs,
    policy: Any = None,
    *,
    key: PRNGKeyArray | None = None,
    iterations: int = 1000,
    batch_size: int = 256,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    progress: bool = False,
) -> Imitation:
    """Maximise the mean of `log policy(a | s)` over the demonstrated steps (book, section 18.1).

    A `TabularSoftmax` is fitted exactly, by counting, and is uniform over the available actions
    where nothing was demonstrated. Any other policy takes gradient steps.

    Args:
        problem: Gives the spaces and the masks. It is never run.
        demonstrations: Recorded `Rollouts`, `(observations, actions)`, or a list with that pair
            for each episode. In the first pair, each is one episode, an `[episode, step]` array, or
            a list of episodes of any lengths. An episode may include its last observation. Text
            stands for the problem's labels.
        policy: An `Agent` with `log_prob` to start from; by default `default_policy`'s.
        key: Draws the first weights and the batches. A table needs none.
        iterations: The number of gradient steps.
        batch_size: The number of demonstrated steps in each.
        learning_rate: Adam's rate: by default 2e-3 for a network, and else 3e-2.
        optimizer: Any optax optimiser, in place of Adam.
        progress: Whether to show a progress bar.

    Example:
        >>> import admjax as adm
        >>> walks = [[0, 0, 1], [0, 0]], [[0, 0, 1], [0, 1]]
        >>> cloned = adm.imitation.behavioral_cloning(adm.problems.delivery_drone(), walks)
        >>> round(float(cloned.policy.distribution(0).probs[0]), 2)
        0.75
    """
    cloner = Cloner(iterations, batch_size, learning_rate, optimizer)
    examples = read(problem, demonstrations).examples
    if policy is not None:
        policy = trainable(policy, needs_log_prob=True)
    spaces = problem.observation_space, problem.action_space
    tabular = all(isinstance(space, Discrete) for space in spaces)
    if key is None and not (tabular if policy is None else type(policy) is TabularSoftmax):
        raise ValueError("Cloning by gradient steps needs key=.")
    key = jax.random.key(0) if key is None else key
    policy, scores, broke = _clone(problem, cloner, policy, examples, key, bool(progress))
    raise_if(broke, lambda: "The policy's likelihood is not finite. Take smaller steps.")
    return Imitation(policy, History(log_likelihood=scores))


@filter_jit
def _clone(
    problem: Problem, cloner: "Cloner", policy: Any, examples: Examples, key: Array, progress: bool
) -> tuple[Any, Array, Array]:
    policy_key, key = jax.random.split(key)
    policy = default_policy(problem, key=policy_key) if policy is None else policy
    policy.init(key, Spec(problem.action_space, problem.observation_space, problem.gamma))
    policy, scores = cloner.fit(policy, examples, key, progress)
    unsound = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(split_parameters(policy)[0])]
    return policy, scores, jnp.array(unsound).any() | ~jnp.isfinite(scores[-1])


class Cloner(eqx.Module):
    """The settings of a maximum-likelihood fit."""

    updates: int = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    optimizer: Optimizer

    def __init__(
        self,
        updates: int,
        batch_size: int,
        learning_rate: ArrayLike | None,
        optimizer: Optimizer | None,
    ) -> None:
        self.updates = as_count("The number of gradient steps", updates)
        self.batch_size = as_count("batch_size", batch_size)
        self.optimizer = chosen_optimizer(optimizer, learning_rate)

    def fit(
        self, policy: Any, examples: Examples, key: PRNGKeyArray, progress: bool = False
    ) -> tuple[Any, Float[Array, " update"]]:
        """The fitted policy, and the mean log-likelihood of each batch."""
        if type(policy) is TabularSoftmax:
            at = examples.observation, examples.action
            counts = jnp.zeros(policy.logits.shape, jnp.int32).at[at].add(examples.taken)
            logits = jnp.where(counts > 0, jnp.log(counts.astype(policy.logits.dtype)), _NEVER)
            policy = TabularSoftmax(jnp.where(counts.any(1, keepdims=True), logits, 0))
            return policy, _log_likelihood(policy, examples)[None]

        batch = batches(examples, self.batch_size)
        policy, _, scores = ascend_in_turn(
            self.optimizer,
            policy,
            first_state(self.optimizer, policy),
            lambda policy, key: _log_likelihood(policy, batch(key)),
            jax.random.split(key, self.updates),
            progress,
        )
        return policy, scores


def batches(examples: Examples, size: int) -> Callable[[PRNGKeyArray], Examples]:
    """The way to draw `size` of the steps that were taken, or to get all if there are no more."""
    length = len(examples.taken)
    (order,), count = jnp.nonzero(examples.taken, size=length), examples.taken.sum()

    def rows(at: Array) -> Examples:
        picked = order[at]
        return jax.tree.map(lambda leaf: leaf[picked], examples)._replace(taken=at < count)

    if length <= size:
        # The padding repeats a real step, which cannot put NaN in a gradient.
        whole = rows(jnp.minimum(jnp.arange(length), count - 1).clip(0))
        return lambda key: whole._replace(taken=jnp.arange(length) < count)
    return lambda key: rows(jax.random.randint(key, (size,), 0, count))


def _log_likelihood(policy: Any, batch: Examples) -> Float[Array, ""]:
    each = log_probs(policy, batch)
    return jnp.where(batch.taken, each, 0).sum() / jnp.maximum(batch.taken.sum(), 1)
