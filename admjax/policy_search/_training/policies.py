"""Stochastic policies with parameters to learn."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype, to_device
from ..._numerics.xla.programs import filter_jit
from ...core import Agent, Box, Discrete, Network, Normal, Problem, Spec, Uniform
from ...core._interfaces import (
    Available,
    Key,
    centre_and_radius,
    check_table_fits,
    choice_noise,
    from_key,
    require_one_agent,
)
from ...core._pytrees import stored_as
from ...models._checks import Table, as_array
from .distributions import Categorical, DiagonalGaussian, Distribution

# Keeps a linear Gaussian policy's density finite where its parameter is 0.
_SD_FLOOR = 1e-5


class StochasticPolicy(Agent):
    """A policy given by one method, `distribution`. Its floating arrays are its parameters.

    Example:
        >>> import jax, admjax as adm
        >>> class Threshold(adm.policy_search.StochasticPolicy):
        ...     slope: jax.Array
        ...     def distribution(self, observation, available=None):
        ...         logits = jax.numpy.stack([self.slope * observation[2], 0])
        ...         return adm.policy_search.Categorical(logits, available)
        >>> round(float(Threshold(0.0).entropy([0.0, 0.0, 0.1, 0.0])), 3)
        0.693
    """

    @abc.abstractmethod
    def distribution(self, observation: Any, available: Available = None) -> Distribution:
        """The `Categorical` or `DiagonalGaussian` distribution of the action."""

    def sample(self, key: PRNGKeyArray, observation: Any, available: Available = None) -> Array:
        """Draw an action."""
        distribution = self.distribution(observation, available)
        dtype = float_dtype(*vars(distribution).values())
        return distribution._from_noise(from_key(distribution._noise(), key, dtype))

    def log_prob(
        self, observation: Any, action: ArrayLike, available: Available = None
    ) -> Float[Array, ""]:
        """The log-probability, or log-density, of `action`."""
        return self.distribution(observation, available).log_prob(action)

    def entropy(self, observation: Any, available: Available = None) -> Float[Array, ""]:
        """The entropy of the action, in nats."""
        return self.distribution(observation, available).entropy()

    def kl(
        self, other: "StochasticPolicy", observation: Any, available: Available = None
    ) -> Float[Array, ""]:
        """The Kullback-Leibler divergence of `other`'s action from this policy's."""
        theirs: Any = other.distribution(observation, available)
        return self.distribution(observation, available).kl(theirs)

    def greedy(self) -> Agent:
        """The policy that always takes this one's likeliest action."""
        return Greedy(self)

    def init(self, key: PRNGKeyArray, spec: Spec) -> PyTree:
        """The memory is the kind of noise that the action space needs."""
        space = spec.action_space
        return Normal(space.shape) if isinstance(space, Box) else choice_noise(space.n)

    def noise(self, memory: PyTree) -> PyTree:
        return Key() if memory is None else memory

    def choose(
        self, memory: PyTree, observation: Any, available: Available, noise: Array
    ) -> tuple[Array, PyTree]:
        if memory is None:
            return self.sample(noise, observation, available), memory
        distribution = self.distribution(observation, available)
        own = distribution._noise()
        if own != memory and Normal in (type(own), type(memory)):
            wanted = "Discrete" if isinstance(memory, Uniform) else f"a Box of shape {memory.shape}"
            raise ValueError(
                f"{type(self).__name__} gives {type(distribution).__name__} actions of shape "
                f"{distribution.mode.shape}, but the action space is {wanted}."
            )
        return distribution._from_noise(noise), memory


@stored_as("policy_search.Greedy")
class Greedy(Agent):
    """The likeliest action of a stochastic policy."""

    stochastic: StochasticPolicy

    def choose(
        self, memory: PyTree, observation: Any, available: Available, noise: PyTree
    ) -> tuple[Array, PyTree]:
        return self.stochastic.distribution(observation, available).mode, memory


def _as_parameter(name: str, value: Table) -> Array:
    return to_device(as_array(name, value), float_dtype(value))


class LinearGaussian(StochasticPolicy):
    """`a ~ N(gain s, (|sd| + 1e-5)**2)`.

    Args:
        gain: The action's shape followed by the observation's. A number, if both are numbers.
        sd: One standard deviation, or one for each part of the action.

    Example:
        >>> import admjax as adm
        >>> float(adm.policy_search.LinearGaussian(-0.5, 0.1).distribution(2.0).mean)
        -1.0
    """

    gain: Float[Array, "..."]
    sd: Float[Array, "..."]

    def __init__(self, gain: Table, sd: Table = 1.0) -> None:
        self.gain, self.sd = _as_parameter("gain", gain), _as_parameter("sd", sd)

    def distribution(self, observation: Any, available: Available = None) -> DiagonalGaussian:
        observation = jnp.asarray(observation)
        axes = observation.ndim
        if axes and self.gain.shape[-axes:] != observation.shape:
            raise ValueError(
                f"The shape of gain must end with the observation's, {observation.shape}, "
                f"but it is {self.gain.shape}."
            )
        if axes:
            mean = jnp.tensordot(self.gain, observation, axes, precision="highest")
        else:
            mean = self.gain * observation
        if self.sd.ndim and self.sd.shape != mean.shape:
            raise ValueError(
                f"sd must be a number or have the action's shape, {mean.shape}, "
                f"not {self.sd.shape}."
            )
        return DiagonalGaussian(mean, abs(self.sd) + _SD_FLOOR)

    def _gain_and_sd(self) -> tuple[Array, Array]:
        """What the exact value of a linear-quadratic problem depends on."""
        return self.gain, abs(self.sd) + _SD_FLOOR


class TabularSoftmax(StochasticPolicy):
    """The softmax of `logits[observation]` over the available actions.

    Example:
        >>> import admjax as adm
        >>> policy = adm.policy_search.TabularSoftmax([[0, 0, 0]])
        >>> policy.distribution(0, [True, False, True]).probs.tolist()
        [0.5, 0.0, 0.5]
    """

    logits: Float[Array, "s a"]

    def __init__(self, logits: Table) -> None:
        self.logits = _as_parameter("logits", logits)
        if self.logits.ndim != 2:
            raise ValueError(f"logits must be [state, action], not of shape {self.logits.shape}.")

    def init(self, key: PRNGKeyArray, spec: Spec) -> PyTree:
        check_table_fits(self.logits.shape, spec)
        return choice_noise(self.logits.shape[1])

    def distribution(self, observation: Any, available: Available = None) -> Categorical:
        row = self.logits.at[observation].get(mode="fill", wrap_negative_indices=False)
        return Categorical(row, available)


class CategoricalNetwork(StochasticPolicy):
    """The softmax of `network(observation)` over the available actions. Any module will do."""

    network: Callable[[Any], Float[Array, " a"]]

    def distribution(self, observation: Any, available: Available = None) -> Categorical:
        return Categorical(self.network(observation), available)


class GaussianNetwork(StochasticPolicy):
    """Normal actions around `network(observation)`, with a learned standard deviation.

    Args:
        network: Any module that gives one number for each part of the action.
        space: The actions. Along an axis with both bounds, -1 and 1 stand for the bounds and the
            unit of `log_sd` is half the width. Actions are not clipped to them.
        log_sd: The logarithm of the first standard deviation.
    """

    network: Callable[[Any], Array]
    space: Box
    log_sd: Float[Array, "*shape"]

    def __init__(self, network: Callable[[Any], Array], space: Box, log_sd: Table = 0.0) -> None:
        if not isinstance(space, Box):
            raise TypeError(f"space must be the Box of actions, not {type(space).__name__}.")
        self.network, self.space = network, space
        log_sd = jnp.broadcast_to(_as_parameter("log_sd", log_sd), space.shape)
        self.log_sd = log_sd.astype(space.low.dtype)

    def distribution(self, observation: Any, available: Available = None) -> DiagonalGaussian:
        centre, radius = centre_and_radius(self.space)
        outputs = self.network(observation)
        if outputs.size != centre.size:
            raise ValueError(
                f"The network gives {outputs.size} numbers, but an action has {centre.size}."
            )
        mean = centre + radius * outputs.reshape(centre.shape)
        return DiagonalGaussian(mean, radius * jnp.exp(self.log_sd))


@filter_jit
def default_policy(
    problem: Problem | Spec, *, key: PRNGKeyArray, hidden: Sequence[int] = (64, 64)
) -> StochasticPolicy:
    """A policy that suits the problem's spaces, and starts out close to uniform or centred.

    It is a `TabularSoftmax` if observations and actions are both discrete, and otherwise a
    `CategoricalNetwork` or a `GaussianNetwork` with these `hidden` widths.

    Example:
        >>> import jax, admjax as adm
        >>> pole, key = adm.problems.cart_pole(), jax.random.key(0)
        >>> type(adm.policy_search.default_policy(pole, key=key)).__name__
        'CategoricalNetwork'
    """
    if not isinstance(problem, Spec):
        require_one_agent(problem)
    observations, actions = problem.observation_space, problem.action_space
    if isinstance(observations, Discrete) and isinstance(actions, Discrete):
        return TabularSoftmax(jnp.zeros((observations.n, actions.n), float_dtype(problem.gamma)))
    outputs = actions.n if isinstance(actions, Discrete) else math.prod(actions.shape)
    network = Network(observations, outputs, hidden=hidden, key=key, output_scale=0.01)
    if isinstance(actions, Discrete):
        return CategoricalNetwork(network)
    return GaussianNetwork(network, actions, log_sd=-0.5)
