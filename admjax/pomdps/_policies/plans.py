"""Policies that follow a graph of actions and need no model (book, sections 20.2 and 23.1)."""

import functools
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from ..._numerics.arrays import float_dtype, is_traced, to_device
from ..._numerics.random import sampling
from ...core import Agent, Discrete, Spec, Transition, Uniform
from ...core._errors import is_distribution
from ...core._interfaces import NO_ACTION, Available, from_key
from ...core._pytrees import stored_as
from ...models._checks import Table, as_array, checked_rows, refuse

# The successor with which a plan ends.
END = -1

Node = Int[Array, ""]


@stored_as("pomdps.PolicyGraph")
class PolicyGraph(Agent):
    """Nodes that each choose an action, and a successor for each observation.

    The memory is the node, which is 0 at the start of an episode.
    """

    actions: Int[Array, " x"] | Float[Array, "x a"]
    successors: Int[Array, "x o"] | Float[Array, "x a o x"]

    @property
    def n_nodes(self) -> int:
        """The number of nodes."""
        return self.successors.shape[-1 if is_random(self.successors) else -2]

    def init(self, key: PRNGKeyArray, spec: Spec) -> Node:
        actions, observations = spec.action_space, spec.observation_space
        if not isinstance(actions, Discrete) or not isinstance(observations, Discrete):
            raise ValueError(f"A {type(self).__name__} needs discrete actions and observations.")
        self._check_fits(actions.n, observations.n, spec.horizon)
        return jnp.int32(0)

    def begin(self, key: PRNGKeyArray, memory: Node, observation: PyTree) -> Node:
        return jnp.int32(0)

    def noise(self, memory: PyTree) -> PyTree:
        return Uniform()

    def choose(
        self, memory: Node, observation: PyTree, available: Available, noise: Array
    ) -> tuple[Int[Array, ""], Node]:
        action = _drawn(self.actions[memory], noise)
        return jnp.where(Discrete(self.n_nodes).contains(memory), action, NO_ACTION), memory

    def update(self, key: PRNGKeyArray, memory: Node, transition: Transition) -> Node:
        taken = (transition.action,) * is_random(self.successors)
        noise = from_key(Uniform(), key, float_dtype(self.successors))
        node = _drawn(self.successors[memory, *taken, transition.next_observation], noise)
        return jnp.where(memory == END, END, node)

    def policy(self, memory: PyTree) -> Agent:
        return self

    def _check_fits(self, n_actions: int, n_observations: int, horizon: int | None) -> None:
        """Refuse a problem of other sizes."""
        own = {"observations": self.successors.shape[2 if is_random(self.successors) else 1]}
        for table in filter(is_random, (self.actions, self.successors)):
            own["actions"] = table.shape[1]
        for name, count in (("actions", n_actions), ("observations", n_observations)):
            if own.get(name, count) != count:
                raise ValueError(
                    f"The {type(self).__name__} is for {own[name]} {name}, but the problem has "
                    f"{count}."
                )
        if not is_random(self.actions) and not is_traced(self.actions):
            _as_indices("action", np.asarray(self.actions), 0, n_actions)

    def _is_valid(self, n_actions: int) -> Bool[Array, ""]:
        """The constructor's checks, on the device, for tables that were traced."""

        def holds(table: Array, least: int, count: int) -> Bool[Array, ""]:
            if is_random(table):
                return is_distribution(table).all()
            return ((table >= least) & (table < count)).all()

        least = END if isinstance(self, ConditionalPlan) else 0
        return holds(self.actions, 0, n_actions) & holds(self.successors, least, self.n_nodes)


class ConditionalPlan(PolicyGraph):
    """A plan for a fixed number of steps: an action, then a subplan for each observation.

    Node 0 is the root. Subplans may be shared, so a long plan need not be a tree.

    Args:
        actions: The action of each node.
        successors: By `[node, observation]`, a later node, or -1 where the plan ends.

    Example:
        >>> ConditionalPlan([2, 0, 2], [[1, 2], [-1, -1], [-1, -1]]).depth
        2
    """

    depth: int = eqx.field(static=True)

    def __init__(self, actions: Table, successors: Table) -> None:
        if is_traced(actions, successors):
            raise ValueError("A ConditionalPlan is built on the host, outside jit and vmap.")
        acts, links = as_array("actions", actions), as_array("successors", successors)
        if (acts.ndim, links.ndim) != (1, 2) or len(acts) != len(links) or not links.size:
            raise ValueError(
                "A plan needs actions[node] and successors[node, observation], "
                f"not shapes {acts.shape} and {links.shape}."
            )
        self.actions = _as_indices("action", acts, 0, 2**31)
        self.successors = _as_indices("successor", links, END, len(acts))
        refuse(
            (links != END) & (links <= np.arange(len(links))[:, None]),
            lambda *at: (
                f"The successor at {_place(*at)} is {links[at]}, but it must be a later node or "
                "-1. For a graph with loops, use Controller."
            ),
        )
        depth, level = 0, np.zeros(1, int)
        while len(level):
            depth, level = depth + 1, np.setdiff1d(links[level], END)
        self.depth = depth

    def _check_fits(self, n_actions: int, n_observations: int, horizon: int | None) -> None:
        super()._check_fits(n_actions, n_observations, horizon)
        if horizon is not None and horizon > self.depth:
            raise ValueError(f"The plan covers {self.depth} steps, but the horizon is {horizon}.")


class Controller(PolicyGraph):
    """A finite-state controller, which starts in node 0. Either table may be random.

    Args:
        actions: The action of each node, or the probabilities `psi[node, action]`.
        successors: The next node by `[node, observation]`, or the probabilities
            `eta[node, action, observation, next node]`.

    Example:
        >>> import admjax as adm
        >>> baby, feed_on_crying = adm.problems.crying_baby(), Controller([0, 2], [[1, 1], [0, 1]])
        >>> round(float(adm.pomdps.policy_evaluation(baby, feed_on_crying).value), 2)
        -24.67
    """

    def __init__(self, actions: Table, successors: Table) -> None:
        acts, links = as_array("actions", actions), as_array("successors", successors)
        fits = acts.ndim in (1, 2) and links.ndim in (2, 4) and len(acts) == len(links)
        if fits and links.ndim == 4:
            fits = links.shape[3] == len(links) and acts.shape[1:] in ((), links.shape[1:2])
        if not (fits and acts.size and links.size):
            raise ValueError(
                "A controller needs actions[node] or [node, action], and successors[node, "
                "observation] or [node, action, observation, next node], "
                f"not shapes {acts.shape} and {links.shape}."
            )
        dtype = float_dtype(actions, successors)
        if acts.ndim == 1:
            self.actions = _as_indices("action", acts, 0, 2**31)
        else:
            self.actions = _as_probabilities("actions", acts, dtype)
        if links.ndim == 2:
            self.successors = _as_indices("successor", links, 0, len(links))
        else:
            self.successors = _as_probabilities("successors", links, dtype)


def is_random(table: Any) -> bool:
    """Whether a table holds probabilities, and not indices."""
    return bool(jnp.issubdtype(table.dtype, jnp.floating))


def _drawn(entry: Array, noise: Float[Array, ""]) -> Int[Array, ""]:
    """An index as it is, or one drawn from a row; -1 if that is no distribution."""
    if entry.ndim == 0:
        return entry
    return jnp.where(is_distribution(entry), sampling.pick(entry, noise), NO_ACTION)


def _place(*at: Any, axes: tuple[str, ...] = ("node", "observation")) -> str:
    return ", ".join(f"{axis} {index}" for axis, index in zip(axes, at, strict=False))


def _as_indices(kind: str, table: Any, least: int, count: int) -> Array:
    if table.dtype.kind not in "iu":
        raise ValueError(f"{kind}s of shape {table.shape} must be integers, not {table.dtype}.")
    allowed = f"outside {least} to {count - 1}" if count < 2**31 else "which is no index"
    refuse(
        (table < least) | (table > count - 1),
        lambda *at: f"The {kind} at {_place(*at)} is {table[at]}, {allowed}.",
    )
    return to_device(table, jnp.int32)


def _as_probabilities(name: str, table: Any, dtype: Any) -> Array:
    place = functools.partial(_place, axes=("node", "action", "observation", "next node"))
    return to_device(checked_rows(name, table, dtype, place), dtype)
