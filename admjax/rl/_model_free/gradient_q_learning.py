"""Q-learning on the parameters of a function (book, sections 17.6 and 17.7)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ..._numerics.control import select
from ..._numerics.optimizers import descend
from ..._numerics.ties import first_best
from ...core import Agent, Discrete, Network, Spec, Transition, Uniform
from ...core._errors import as_count, as_real, raise_if
from ...core._interfaces import Available, choice_noise, from_key, require_one_run, split_parameters
from ...core._pytrees import as_function, stored_as, summary
from .._exploration import Row, best_value, epsilon_greedy, masked
from .._schedules import Clock, Rate, RateLike, Scalar, as_rate, check_rates, rate_at
from .._tabular import discount
from .buffer import Buffer


@stored_as("rl.LinearQ")
class LinearQ(eqx.Module):
    """`weights @ features(observation)`, with one row of weights for each action."""

    features: Callable[[Any], Array]
    weights: Float[Array, "a feature"]

    def __call__(self, observation: Any) -> Row:
        return (self.weights * jnp.ravel(self.features(observation))[None]).sum(1)


@stored_as("rl.GreedyOn")
class GreedyOn(Agent):
    """The available action with the largest `Q(observation)`; the lowest on ties."""

    Q: Callable[[Any], Row]
    # It gains an axis for each `vmap`, which the arrays of an arbitrary module do not show.
    gamma: Scalar

    def init(self, key: PRNGKeyArray, spec: Spec) -> None:
        require_one_run(self.gamma.shape)

    def choose(
        self, memory: PyTree, observation: PyTree, available: Available, noise: None
    ) -> tuple[Int[Array, ""], PyTree]:
        return first_best(masked(jnp.asarray(self.Q(observation)), available)), memory


@stored_as("rl.GradientMemory")
class Memory(NamedTuple):
    """The parameters of Q, a lagging copy of them, and what else learning needs."""

    parameters: PyTree
    target: PyTree
    moments: PyTree
    buffer: Buffer | None
    clock: Clock
    gamma: Scalar
    # The arrays of Q that are not learned.
    fixed: PyTree

    __repr__ = summary


class GradientQLearning(Agent):
    """Step along `(r + gamma max Q(s', a') - Q(s, a)) grad Q(s, a)`, scaled to `max_norm` at most.

    With replay, that is averaged over a batch of past steps. Unlike a table, a function need not
    converge. `result.policy` is greedy, and its `Q` is the function that was learned.

    Args:
        features: A function from an observation to a vector. Q is then linear in it, from 0.
        network: In place of `features`, a module from an observation to a value for each action.
            With neither, each run starts from a new `Network`.
        alpha: The step size: a number or a schedule.
        epsilon: The chance of a uniform action: a number or a schedule.
        capacity: How many steps to keep for replay. By default there is no replay.
        batch_size: How many of them each update draws.
        target_steps: Bootstrap from a copy of Q that is renewed this often.
        optimizer: Any optax optimiser, in place of steps of `alpha`.
        max_norm: The limit on the gradient's length.
        gamma: The discount in the targets, by default the problem's.

    Example:
        >>> import jax, admjax as adm
        >>> car = adm.problems.mountain_car(start_spread=0.1)
        >>> waves = adm.mdps.FourierFeatures(car.observation_space, 3)
        >>> agent = adm.rl.GradientQLearning(waves, alpha=0.3, epsilon=0.0)
        >>> result = adm.learn(car, agent, key=jax.random.key(0), steps=20_000)
        >>> bool(result.episodes[0] > 20)
        True
    """

    features: Callable[[Any], Array] | None
    network: Callable[[Any], Row] | None
    alpha: Rate
    epsilon: Rate
    capacity: int | None = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    target_steps: int | None = eqx.field(static=True)
    optimizer: optax.GradientTransformation | None
    max_norm: Scalar
    gamma: Scalar | None

    def __init__(
        self,
        features: Callable[[Any], Array] | None = None,
        *,
        network: Callable[[Any], Row] | None = None,
        alpha: RateLike = 0.1,
        epsilon: RateLike = 0.1,
        capacity: int | None = None,
        batch_size: int = 32,
        target_steps: int | None = None,
        optimizer: optax.GradientTransformation | None = None,
        max_norm: ArrayLike = 1.0,
        gamma: ArrayLike | None = None,
    ) -> None:
        if features is not None and network is not None:
            raise ValueError("Give features or network, not both.")
        if network is not None and not jax.tree.leaves(split_parameters(network)[0]):
            raise TypeError("network must be a module whose floating arrays are its parameters.")
        if optimizer is not None and not hasattr(optimizer, "update"):
            raise TypeError(f"optimizer must be such as optax.adam(1e-3), not {optimizer!r}.")
        self.features = None if features is None else as_function("features", features)
        self.network, self.optimizer = network, optimizer
        self.alpha, self.epsilon = as_rate("alpha", alpha), as_rate("epsilon", epsilon)
        self.capacity = None if capacity is None else as_count("capacity", capacity)
        self.batch_size = as_count("batch_size", batch_size)
        self.target_steps = None if target_steps is None else as_count("target_steps", target_steps)
        self.max_norm = as_real("max_norm", max_norm, above=0)
        self.gamma = None if gamma is None else as_real("gamma", gamma, least=0, most=1)

    def init(self, key: PRNGKeyArray, spec: Spec) -> Memory:
        if not isinstance(spec.action_space, Discrete):
            raise ValueError("GradientQLearning needs Discrete actions, not a Box.")
        check_rates(alpha=self.alpha, epsilon=self.epsilon)
        space, actions, dtype = spec.observation_space, spec.action_space.n, float_dtype(spec.gamma)
        seen = jnp.zeros(space.shape, jnp.int32 if isinstance(space, Discrete) else dtype)
        parameters: PyTree
        if self.features is not None:
            size = jax.eval_shape(lambda seen: jnp.ravel(self.features(seen)), seen).size  # pyright: ignore[reportOptionalCall]
            parameters, fixed = jnp.zeros((actions, size), dtype), None
        elif self.network is not None:
            parameters, fixed = split_parameters(self.network)[0], None
        else:
            network = Network(space, actions, key=key, activation=jax.nn.relu)
            parameters, rebuild = split_parameters(network)
            fixed = rebuild(jax.tree.map(lambda _: None, parameters))

        flag, mask = jnp.bool_(False), jnp.ones(actions, bool)
        example = Transition(seen, jnp.int32(0), jnp.zeros((), dtype), seen, mask, flag, flag)
        memory = Memory(
            parameters,
            None if self.target_steps is None else parameters,
            None if self.optimizer is None else self.optimizer.init(parameters),
            None if self.capacity is None else Buffer.empty(example, self.capacity),
            Clock.zero(),
            discount(self.gamma, spec),
            fixed,
        )
        shape = jax.eval_shape(lambda seen: self._Q(memory, parameters)(seen), seen).shape
        if shape != (actions,):
            raise ValueError(f"network must give {actions} values, one for each action: {shape}.")
        return memory

    def noise(self, memory: Memory) -> PyTree:
        return Uniform(2)

    def choose(
        self, memory: Memory, observation: PyTree, available: Available, noise: Array
    ) -> tuple[Int[Array, ""], Memory]:
        values = self._Q(memory, memory.parameters)(observation)
        return epsilon_greedy(values, available, rate_at(self.epsilon, memory.clock), noise), memory

    def update(self, key: PRNGKeyArray, memory: Memory, transition: Transition) -> Memory:
        parameters, moments, buffer = memory.parameters, memory.moments, memory.buffer
        if buffer is None:
            batch = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], transition)
        else:
            buffer = buffer.add(transition)
            declared = choice_noise(buffer.capacity, self.batch_size)
            batch = jax.vmap(buffer.sample)(from_key(declared, key, memory.gamma.dtype))

        def loss(parameters: PyTree) -> Scalar:
            return self._loss(parameters, memory, batch)

        value, slope = jax.value_and_grad(loss)(parameters)
        norm = optax.tree.norm(slope)
        raise_if(
            ~jnp.isfinite(norm) & jnp.isfinite(batch.reward).all(),
            lambda step: f"GradientQLearning's Q is not finite at step {step}. Take smaller steps.",
            memory.clock.steps,
        )
        gradient = optax.tree.scale(1 / jnp.maximum(norm / self.max_norm, 1), slope)
        if self.optimizer is None:
            step = optax.tree.scale(-rate_at(self.alpha, memory.clock), gradient)
            parameters = optax.apply_updates(parameters, step)
        else:
            parameters, moments = descend(
                self.optimizer, parameters, moments, value, slope, loss, gradient
            )
        target = memory.target
        clock = memory.clock.tick(transition.terminated | transition.truncated)
        if self.target_steps is not None:
            target = select(clock.steps % self.target_steps == 0, parameters, target)
        return Memory(parameters, target, moments, buffer, clock, memory.gamma, memory.fixed)

    def policy(self, memory: Memory) -> Agent:
        return GreedyOn(self._Q(memory, memory.parameters), memory.gamma)

    def _Q(self, memory: Memory, parameters: PyTree) -> Callable[[Any], Row]:
        if self.features is not None:
            return LinearQ(self.features, parameters)
        return eqx.combine(parameters, memory.fixed if self.network is None else self.network)

    def _loss(self, parameters: PyTree, memory: Memory, batch: Transition) -> Scalar:
        Q = self._Q(memory, parameters)
        lagging = self._Q(memory, memory.parameters if memory.target is None else memory.target)

        def error(step: Transition) -> Scalar:
            later = best_value(lagging(step.next_observation), step.next_available)
            target = step.reward + memory.gamma * jnp.where(step.terminated, 0, later)
            values = Q(step.observation)
            return target - jnp.where(jnp.arange(len(values)) == step.action, values, 0).sum()

        return (jax.vmap(error)(batch) ** 2).mean() / 2
