"""Proximal policy optimisation."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import take
from ..._numerics.control import scan_modules, select
from ...core import Problem, Uniform
from ...core._errors import as_count, as_real
from ...core._interfaces import from_key
from ...core._iteration import Status
from . import critic as _critic
from .experience import Scalar, Score
from .surrogate import Batch, Sampler, ratios_and_entropies
from .training import Method, Options, State, Training, train
from .updates import Optimizer, ascend, chosen_optimizer, first_state

_Module = TypeVar("_Module")


def ppo(
    problem: Problem,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 64,
    episodes: int = 32,
    steps: int | None = None,
    episode_steps: int | None = None,
    epochs: int = 4,
    minibatches: int = 8,
    clip: ArrayLike = 0.2,
    max_kl: ArrayLike | None = 0.03,
    entropy_weight: ArrayLike = 0.0,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    critic: Any = True,
    critic_learning_rate: ArrayLike | None = None,
    critic_optimizer: Optimizer | None = None,
    gamma: ArrayLike | None = None,
    lam: ArrayLike = 0.95,
    **options: Unpack[Options],
) -> Training:
    """Ascend the mean of `min(r A, clip(r) A)` on each batch (book, section 12.5).

    `r` is an action's probability over what it was when the batch was gathered, and `A` its
    advantage. With a critic, `episodes` streams each run on for `steps` in every iteration, and
    `A` is the standardised generalised advantage. With `critic=False` it is the book's method:
    fresh episodes, and `A = gamma**t G_t` less its mean at that step.

    Args:
        problem: Any problem.
        policy: An `Agent` with `log_prob`, by default from `default_policy`.
        key: The source of all randomness.
        iterations: How many batches to gather.
        episodes: How many episodes run side by side.
        steps: How far each goes in an iteration: by default 64 or, with no critic, to its end.
        episode_steps: The cap on an episode's length: by default the horizon, or 500.
        epochs: The passes over each batch.
        minibatches: The steps in each pass.
        clip: `r` is clipped to within this of 1.
        max_kl: A step is skipped once the policy has diverged this far from the one that gathered
            the batch. Clipping alone does not hold a narrow Gaussian. `None` skips nothing.
        entropy_weight: The weight of the policy's entropy in the objective.
        learning_rate: Adam's rate: by default 2e-3 for a network (1e-2 for its `log_sd`), and
            else 3e-2.
        optimizer: Any optax optimiser, in place of Adam.
        critic: A module `observation -> value`, `True` for a `Critic`, or `False` for none.
        critic_learning_rate: As `learning_rate`.
        critic_optimizer: As `optimizer`.
        gamma: The discount in the advantages. By default it is the problem's, but a critic on a
            problem with `gamma=1` and no horizon uses 0.99.
        lam: From 0, which trusts the critic, to 1, which uses it only as a baseline.
        options: See `Options`.

    Raises:
        RuntimeError: If a parameter becomes NaN or a step goes wrong. It names the iteration.

    Example:
        >>> import jax, admjax as adm
        >>> trained = adm.policy_search.ppo(adm.problems.cart_pole(), key=jax.random.key(0))
        >>> bool(trained.history.value[-1] > 5 * trained.history.value[0])
        True
    """
    method = Proximal(
        Sampler(problem, critic, episodes, steps, episode_steps, gamma, lam),
        Passes(epochs, minibatches),
        as_real("clip", clip, above=0),
        as_real("entropy_weight", entropy_weight),
        chosen_optimizer(optimizer, learning_rate),
        chosen_optimizer(critic_optimizer, critic_learning_rate, prefix="critic_"),
        None if max_kl is None else as_real("max_kl", max_kl, above=0),
    )
    return train(method, problem, policy, key, iterations, options)


class Passes(eqx.Module):
    """Several passes over a batch, each in shuffled minibatches."""

    epochs: int = eqx.field(static=True)
    minibatches: int = eqx.field(static=True)

    def __init__(self, epochs: int, minibatches: int) -> None:
        self.epochs = as_count("epochs", epochs)
        self.minibatches = as_count("minibatches", minibatches)

    def run(
        self,
        step: Callable[[_Module, Batch], _Module],
        learners: _Module,
        batch: Batch,
        key: PRNGKeyArray,
    ) -> _Module:
        """Apply `step` to each minibatch in turn."""
        size = len(batch.weight)
        if self.minibatches > size:
            raise ValueError(f"minibatches is {self.minibatches}, but a batch has {size} steps.")

        if self.minibatches == 1:
            return scan_modules(
                lambda old, _: (step(old, batch), None), learners, None, self.epochs
            )[0]

        def take_step(learners: _Module, rows: Int[Array, " sample"]) -> tuple[_Module, None]:
            return step(learners, jax.tree.map(lambda leaf: take(leaf, rows), batch)), None

        # Where the sizes do not divide, a few steps are used twice.
        grid = self.minibatches, math.ceil(size / self.minibatches)
        orders = jax.vmap(lambda key: _shuffled(key, *grid))(jax.random.split(key, self.epochs))
        return scan_modules(take_step, learners, orders.reshape(-1, grid[1]) % size)[0]


class Proximal(Method):
    """What `ppo` runs."""

    sampler: Sampler
    passes: Passes
    clip: Scalar
    entropy_weight: Scalar
    optimizer: Optimizer
    critic_optimizer: Optimizer
    max_kl: Scalar | None = None

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        critic, streams = self.sampler.start(problem, policy, key)
        return State(policy, critic, (self.first_moments(policy, critic), streams))

    def step(
        self, problem: Problem, state: State, key: PRNGKeyArray
    ) -> tuple[State, Score, Status]:
        (moments, streams), (key, order_key) = state.memory, jax.random.split(key)
        batch, critic, streams, score, status = self.sampler.gather(
            problem, state.policy, state.critic, streams, key
        )
        policy, critic, moments = self.improve(state.policy, critic, moments, batch, order_key)
        return State(policy, critic, (moments, streams)), score, status

    def first_moments(self, policy: Any, critic: Any) -> PyTree:
        """The state of both optimisers."""
        fitted = None if critic is None else first_state(self.critic_optimizer, critic)
        return first_state(self.optimizer, policy), fitted

    def improve(
        self, policy: Any, critic: Any, moments: PyTree, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Any, Any, PyTree]:
        """The policy, critic and optimisers' state after all passes over one batch."""
        # One loop for both is slower on a CPU, where XLA then hands each step between threads.
        policy, moved = self.passes.run(self._step_policy, (policy, moments[0]), batch, key)
        fitted = moments[1]
        if critic is not None:
            fit = functools.partial(fit_critic, self.critic_optimizer)
            critic, fitted = self.passes.run(fit, (critic, fitted), batch, key)
        return policy, critic, (moved, fitted)

    def _step_policy(self, actor: tuple[Any, PyTree], part: Batch) -> tuple[Any, PyTree]:
        new = ascend(self.optimizer, *actor, lambda policy: self._objective(policy, part))
        if self.max_kl is None:
            return new
        ratio, _ = ratios_and_entropies(actor[0], part)
        too_far = (part.weight * (ratio - 1 - jnp.log(ratio))).mean() > self.max_kl
        arrays, rest = eqx.partition((actor, new), eqx.is_array)
        return eqx.combine(select(too_far, *arrays), rest[0])

    def _objective(self, policy: Any, part: Batch) -> Scalar:
        ratio, entropy = ratios_and_entropies(policy, part)
        clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
        gains = jnp.minimum(ratio * part.advantage, clipped * part.advantage)
        return (part.weight * (gains + self.entropy_weight * entropy)).mean()


def fit_critic(optimizer: Optimizer, fitted: tuple[Any, PyTree], part: Batch) -> tuple[Any, PyTree]:
    """A critic and its optimiser's state, after one step towards a batch's targets."""

    def objective(critic: Any) -> Scalar:
        errors = _critic.values(critic, part.time, part.observation) - jnp.asarray(part.target)
        return -(part.weight * _critic.half_squares(critic, errors)).mean()

    return ascend(optimizer, *fitted, objective)


def _shuffled(key: PRNGKeyArray, rows: int, columns: int) -> Int[Array, "rows columns"]:
    """A random permutation, by shifting each row and each column of a grid a few times.

    Sorting random numbers would take a sixth of PPO's time on a CPU.
    """
    declared = [(Uniform(rows), Uniform(columns))] * 3
    row, column = jnp.indices((rows, columns), jnp.int32)
    for along, down in from_key(declared, key, jnp.float32):
        column = (column + take((along * columns).astype(jnp.int32), row)) % columns
        row = (row + take((down * rows).astype(jnp.int32), column)) % rows
    return row * columns + column
