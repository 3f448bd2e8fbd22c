"""Policies that remember what they have done and seen."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype
from ...core import Agent, Box, Discrete, Network, Problem, Spec
from ...core._errors import as_count
from ...core._interfaces import Available, Space, require_one_agent
from ...core._pytrees import stored_as
from ...filters._interface import outline
from .beliefs import BeliefPolicy
from .critic import encoded, encoded_size
from .experience import Experience
from .policies import default_policy
from .results import Options, Training

Hidden = Float[Array, " width"]

# The gates' first biases. A unit with the bias `b` keeps what it holds for `1 + exp(b)` steps.
_BIASES = -2.0, 5.0
# Adam moves every weight about as far. A change in the weights on `h` is summed over its units and
# compounds over the steps, so they are divided by the width, while the inputs' are multiplied.
_GAIN = 2.0


@stored_as("policy_search.Recall")
class Recall(NamedTuple):
    """What a `RecurrentPolicy` carries from one step to the next.

    Attributes:
        action: The last action, encoded.
        acted: Whether there has been one in this episode. If not, `hidden` and `action` are 0.
        inner: The memory of the head.
    """

    hidden: Hidden
    action: Float[Array, " a"]
    acted: Bool[Array, ""]
    inner: PyTree


class RecurrentPolicy(Agent):
    """A policy that acts on a summary `h` of the episode so far, which it learns to keep.

    At each step `h` becomes `g h + (1 - g) tanh(c)`, where the gate `g = sigmoid(f)`, and both `c`
    and `f` are linear in `h`, the last action and the new observation. An episode starts from
    `h = 0`. The first gates hold what they see for anything from one step to over a hundred, so a
    distant cue has a gradient from the start.

    Args:
        problem: Gives the spaces.
        key: Draws the first weights.
        width: The length of `h`.
        hidden: The hidden widths of the head.

    Attributes:
        head: The `StochasticPolicy` whose observation is `h`.

    Example:
        >>> import jax, admjax as adm
        >>> policy = adm.policy_search.RecurrentPolicy(adm.problems.tiger(), key=jax.random.key(0))
        >>> policy.summaries(observations=[0, 1, 1], actions=[0, 0]).shape
        (3, 32)
    """

    head: Any
    _of_observation: Network
    _of_action: Float[Array, "a 2*width"]
    _of_hidden: Float[Array, "width 2*width"]
    _bias: Float[Array, " 2*width"]
    _action_space: Space
    _observes_start: bool = eqx.field(static=True)

    def __init__(
        self,
        problem: Problem,
        *,
        key: PRNGKeyArray,
        width: int = 32,
        hidden: Sequence[int] = (64,),
    ) -> None:
        require_one_agent(problem)
        width, keys = as_count("width", width), jax.random.split(key, 3)
        actions, dtype = problem.action_space, float_dtype(problem.gamma)
        self._action_space, self._observes_start = actions, problem.observes_start
        self._of_observation = Network(
            problem.observation_space, 2 * width, hidden=(), key=keys[0], output_scale=1 / _GAIN
        )
        size = encoded_size(actions)
        spread = 0.5 / _GAIN / math.sqrt(1 if isinstance(actions, Discrete) else size)
        self._of_action = spread * jax.random.normal(keys[1], (size, 2 * width), dtype)
        self._of_hidden = jnp.zeros((width, 2 * width), dtype)
        self._bias = jnp.pad(jnp.linspace(*_BIASES, width, dtype=dtype), (width, 0))
        shown = Spec(actions, self.summary_space, problem.gamma)
        self.head = default_policy(shown, key=keys[2], hidden=hidden)

    @property
    def summary_space(self) -> Box:
        """The space of `h`, for a head or a critic of your own."""
        ones = jnp.ones(len(self._of_hidden), self._of_hidden.dtype)
        return Box(-ones, ones)

    def greedy(self) -> Self:
        """The policy that always takes this one's likeliest action."""
        return eqx.tree_at(lambda policy: policy.head, self, self.head.greedy())

    def summaries(self, observations: Any, actions: Any) -> Float[Array, "step width"]:
        """`h` after each observation of one episode. `actions` are those taken between them."""
        observations, actions = jnp.asarray(observations), jnp.asarray(actions)
        if not observations.ndim or actions.shape[:1] != (len(observations) - 1,):
            raise ValueError(
                "There must be one action fewer than observations, along the first axis, but "
                f"their shapes are {actions.shape} and {observations.shape}."
            )
        actions = actions.reshape(len(actions), *self._action_space.shape)
        acted = jnp.arange(len(observations)) > 0
        return self._replayed(self._blank(None), observations, actions, acted)

    def init(self, key: PRNGKeyArray, spec: Spec) -> Recall:
        own = self._action_space, self._of_observation.space
        for name, space in zip(("action", "observation"), own, strict=True):
            takes, met = outline(space, name), outline(getattr(spec, f"{name}_space"), name)
            if takes != met:
                raise ValueError(f"The policy was made for {takes}, but the problem has {met}.")
        shown = dataclasses.replace(spec, observation_space=self.summary_space)
        return self._blank(self.head.init(key, shown))

    def begin(self, key: PRNGKeyArray, memory: Recall, observation: PyTree) -> Recall:
        return self._blank(memory.inner)

    def noise(self, memory: Recall) -> PyTree:
        return self.head.noise(memory.inner)

    def choose(
        self, memory: Recall, observation: PyTree, available: Available, noise: PyTree
    ) -> tuple[Array, Recall]:
        hidden = self._advanced(
            memory.hidden, self._drive(memory.action, observation, memory.acted)
        )
        action, inner = self.head.choose(memory.inner, hidden, available, noise)
        return action, Recall(hidden, self._encoded(action), jnp.bool_(True), inner)

    def _along(self, first: Recall, steps: Any) -> Float[Array, "step width"]:
        """`h` at each of one stream's steps, which have an `observation`, `action` and `time`."""
        return self._replayed(first, steps.observation, steps.action[:-1], steps.time > 0)

    def _summarised(self, first: Recall, seen: Experience) -> Experience:
        """One stream's steps as the head saw them, with `h` for each observation."""
        now, actions = self._along(first, seen), jax.vmap(self._encoded)(seen.action)
        drives = jax.vmap(self._drive, (0, 0, None))(actions, seen.next_observation, True)
        return seen._replace(
            observation=now, next_observation=jax.vmap(self._advanced)(now, drives)
        )

    def _replayed(
        self, first: Recall, observations: Array, actions: Array, acted: Bool[Array, " step"]
    ) -> Float[Array, "step width"]:
        """`h` after each observation. A new episode begins wherever the policy has not `acted`."""
        before = jnp.concatenate([first.action[None], jax.vmap(self._encoded)(actions)])
        drives = jax.vmap(self._drive)(jnp.where(acted[:, None], before, 0), observations, acted)

        def step(hidden: Hidden, inputs: tuple[Array, Array]) -> tuple[Hidden, Hidden]:
            hidden = self._advanced(jnp.where(inputs[0], hidden, 0), inputs[1])
            return hidden, hidden

        return lax.scan(step, first.hidden, (acted, drives))[1]

    def _drive(self, action: Array, observation: Any, acted: ArrayLike) -> Array:
        """The terms of `c` and `f` that are free of `h`, which a replay finds all at once."""
        seen = self._of_observation(observation).astype(self._bias.dtype)
        seen = seen if self._observes_start else jnp.where(acted, seen, 0)
        return _GAIN * (seen + action @ self._of_action) + self._bias

    def _advanced(self, hidden: Hidden, drive: Array) -> Hidden:
        candidate, gate = jnp.split(drive + _GAIN / len(hidden) * (hidden @ self._of_hidden), 2)
        return hidden + jax.nn.sigmoid(-gate) * (jnp.tanh(candidate) - hidden)

    def _encoded(self, action: Array) -> Float[Array, " a"]:
        return encoded(self._action_space, action).astype(self._bias.dtype)

    def _blank(self, inner: PyTree) -> Recall:
        hidden, action = (jnp.zeros_like(x[:, 0]) for x in (self._of_hidden, self._of_action))
        return Recall(hidden, action, jnp.bool_(False), inner)


def recurrent_and_hidden(policy: Any, recurrent: bool, options: Options) -> tuple[bool, bool]:
    """Whether a call trains a `RecurrentPolicy`, and whether it trains that or one on beliefs."""
    believes = isinstance(policy, BeliefPolicy)
    given = isinstance(policy.agent if believes else policy, RecurrentPolicy)
    # `trainable` has better words for a class, or for a whole run.
    if recurrent and not given and not isinstance(policy, type | Training | None):
        raise TypeError(
            f"recurrent=True trains a RecurrentPolicy, which {type(policy).__name__} is not. Give "
            "one, or leave the policy out."
        )
    recurrent = bool(recurrent) or given
    return recurrent, recurrent or believes or options.get("filter") is not None
