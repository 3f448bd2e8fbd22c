"""The finite POMDP."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from ..._numerics.arrays import array_module, float_dtype, is_traced, to_device
from ..._numerics.random import sampling
from ...core import Discrete, FiniteProblem, Problem, Step, Uniform, replace
from ...core._errors import counted, is_distribution, raise_if
from ...core._interfaces import choice_noise, from_key
from ...core._pytrees import default, outline, overrides
from .._checks import validation
from .._checks.validation import Start, Table
from .._labels.labels import as_labels, place
from .._labels.values import refuse_misread
from .._mdp.convert import final_table, require_finite, to_dense, to_sparse
from .._mdp.dense import DiscreteMDP
from .._mdp.sparse import SparseMDP
from . import bayes_rule, products
from .bayes_rule import Index, Posterior, as_belief


class DiscretePOMDP(Problem):
    """A finite MDP whose state is seen only through `O[a, s', o]` (book, chapter 19).

    The reward belongs to the state before the move, and the observation to the state after it.
    There is no reading before the first action. Concrete input is checked as in `DiscreteMDP`.

    Args:
        T: Transition probabilities, by `[s, a, s']`.
        R: Rewards by `[s, a]`, or by outcome. `.R` is the expected `[s, a]` table.
        O: The probability of each observation, by `[a, s', o]`.
        gamma: The discount, from 0 to 1.
        mdp: A finite MDP that gives `T`, `R`, `gamma` and the keywords, except those passed too.
            A sparse one stays sparse. It must offer every action in every state.
        start: The first belief, or one state's index or label. Uniform by default.
        terminal: Which states end the episode.
        states: A label for each state.
        actions: A label for each action.
        observations: A label for each observation.
        horizon: The number of steps after which every episode ends.

    Example:
        >>> import admjax as adm
        >>> stay, hear = [[[1, 0]], [[0, 1]]], [[[0.75, 0.25], [0.25, 0.75]]]
        >>> coin = adm.DiscretePOMDP(stay, [[1], [0]], hear, 0.9)
        >>> belief, probability = coin.update(coin.start, 0, 1)
        >>> belief.tolist(), probability.item()
        ([0.25, 0.75], 0.5)
    """

    mdp: DiscreteMDP | SparseMDP
    O: Float[Array, "a s o"]
    observations: Sequence[Hashable] = eqx.field(static=True)

    observes_start = default(lambda self: False)
    noise = default(lambda self: Uniform())
    reset_noise = default(lambda self: choice_noise(self.n_states))

    def __init__(
        self,
        T: Table | None = None,
        R: Table | None = None,
        O: Table | None = None,
        gamma: Table | None = None,
        *,
        mdp: FiniteProblem | None = None,
        start: Start = None,
        terminal: Table | None = None,
        states: Iterable[Hashable] | None = None,
        actions: Iterable[Hashable] | None = None,
        observations: Iterable[Hashable] | None = None,
        horizon: int | None = None,
    ) -> None:
        given: dict[str, Any] = {"T": T, "rewards": R, "gamma": gamma, "start": start}
        given |= {"terminal": terminal, "states": states, "actions": actions, "horizon": horizon}
        given = {name: value for name, value in given.items() if value is not None}
        if O is None or (mdp is None and not given.keys() >= {"T", "rewards", "gamma"}):
            raise TypeError("DiscretePOMDP needs T, R, O and gamma, or else mdp= and O=.")
        self.mdp = DiscreteMDP(**given) if mdp is None else _changed(_stored(mdp), given)

        sensor = validation.as_array("O", O)
        if sensor.shape[:-1] != (self.n_actions, self.n_states) or not sensor.size:
            raise ValueError(
                "O must have shape [action, next state, observation], which is "
                f"({self.n_actions}, {self.n_states}, at least 1), not {sensor.shape}."
            )
        self.observations = as_labels("observations", observations, sensor.shape[-1])
        dtype = self.gamma.dtype
        self.O = to_device(validation.checked_rows("O", sensor, dtype, self._place), dtype)

    @property
    def T(self) -> Float[Array, "s a s"]:
        """The dense table. A sparse model builds it on request."""
        return self.mdp.T

    @property
    def R(self) -> Float[Array, "s a"]:
        """The expected reward of each action; 0 at terminal states."""
        return self.mdp.R

    @property
    def gamma(self) -> Float[Array, ""]:
        return self.mdp.gamma

    @property
    def start(self) -> Float[Array, " s"]:
        """The belief before the first action."""
        return self.mdp.start

    @property
    def terminal(self) -> Bool[Array, " s"]:
        return self.mdp.terminal

    @property
    def horizon(self) -> int | None:
        return self.mdp.horizon

    @property
    def states(self) -> Sequence[Hashable]:
        return self.mdp.states

    @property
    def actions(self) -> Sequence[Hashable]:
        return self.mdp.actions

    @property
    def n_states(self) -> int:
        return self.mdp.n_states

    @property
    def n_actions(self) -> int:
        return self.mdp.n_actions

    @property
    def n_observations(self) -> int:
        return len(self.observations)

    @property
    def action_space(self) -> Discrete:
        return Discrete(self.n_actions)

    @property
    def observation_space(self) -> Discrete:
        return Discrete(self.n_observations)

    def initial(self, noise: Float[Array, ""]) -> Int[Array, ""]:
        return self.mdp.initial(noise)

    def transition(self, state: Index, action: Index, noise: Float[Array, ""]) -> Step:
        step = self.mdp.transition(state, action, noise)
        valid = is_distribution(self.O[action, step.state])
        return step._replace(reward=jnp.where(valid, step.reward, jnp.nan))

    def is_terminal(self, state: Int[Array, ""]) -> Bool[Array, ""]:
        return self.mdp.is_terminal(state)

    def observe(
        self, key: PRNGKeyArray, state: Index, action: Index | None = None
    ) -> Int[Array, ""]:
        """Draw from `O[action, state]`. At the start it is the placeholder 0."""
        if action is None:
            return jnp.int32(0)
        self._check_range(state=state, action=action)
        noise = from_key(Uniform(), key, float_dtype(self.gamma))
        return sampling.pick(self.O[action, state], noise)

    def observation_log_prob(
        self, state: Index, action: Index, observation: Index
    ) -> Float[Array, ""]:
        """`log O[action, state, observation]`, where `state` is the one reached."""
        self._check_range(state=state)
        chance = self._likelihoods(action, observation)[state]
        return jnp.where(chance > 0, jnp.log(jnp.where(chance > 0, chance, 1)), -jnp.inf)

    def predict(self, belief: Float[ArrayLike, " s"], action: Index) -> Float[Array, " s"]:
        """The distribution of the next state, before any observation."""
        self._check_range(action=action)
        return bayes_rule.predict(self.mdp, self._as_belief(belief), action)

    def update(
        self, belief: Float[ArrayLike, " s"], action: Index, observation: Index
    ) -> Posterior:
        """Bayes' rule. An impossible observation has probability 0 and leaves the prediction.

        A state that is possible never falls to 0. In float32, entries below 1.2e-32 hold smaller
        probabilities on a logarithmic scale, from which later evidence can bring them back.
        """
        likelihoods = self._likelihoods(action, observation)
        return bayes_rule.update(self.mdp, self._as_belief(belief), action, likelihoods)

    def posteriors(self, belief: Float[ArrayLike, " s"], action: Index) -> Posterior:
        """`update` for every observation, along the first axis."""
        self._check_range(action=action)
        update = jax.vmap(bayes_rule.update, (None, None, None, 1))
        return update(self.mdp, self._as_belief(belief), action, self.O[action])

    def backup(self, action: Index, alphas: Float[ArrayLike, "o s"]) -> Float[Array, " s"]:
        """The alpha vector of taking `action`, then following `alphas[o]` on observing `o`."""
        self._check_range(action=action)
        later = (self.O[action] * self._over_states("alphas", alphas, 2).T).sum(-1)
        return self.R[:, action] + self.gamma * products.backward(self.mdp, later, action)

    def back_project(self, action: Index, alphas: Float[ArrayLike, "n s"]) -> Float[Array, "o n s"]:
        """`sum over s' of T[s, action, s'] O[action, s', o] alphas[n, s']`, not discounted."""
        self._check_range(action=action)
        seen = self.O[action][:, :, None] * self._over_states("alphas", alphas, 2).T[:, None]
        return jnp.moveaxis(products.backward(self.mdp, seen, action), 0, -1)

    def __repr__(self) -> str:
        counts = self.n_states, self.n_actions, self.n_observations
        return outline(self, *map(counted, counts, ("state", "action", "observation")))

    def _is_valid(self) -> Bool[Array, ""]:
        """The constructor's checks, on the device, for a model whose numbers were traced."""
        rows = is_distribution(self.O).all() & products.has_valid_rows(self.mdp)
        numbers = jnp.isfinite(self.R).all() & (self.gamma >= 0) & (self.gamma <= 1)
        return rows & numbers & is_distribution(self.start)

    def _prepared_initial(self) -> Callable[[Any], Any]:
        if overrides(self, DiscretePOMDP, "initial"):
            return super()._prepared_initial()
        return self.mdp._prepared_initial()

    def _prepared_transition(self) -> Callable[[Any, Any, Any], Step]:
        if overrides(self, DiscretePOMDP, "transition"):
            return super()._prepared_transition()
        valid = is_distribution(self.O).all() & is_distribution(self.start)
        rewards = jnp.where(valid, self.mdp.rewards, jnp.nan)
        return eqx.tree_at(lambda mdp: mdp.rewards, self.mdp, rewards)._prepared_transition()

    def _arguments(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The constructor's arguments, for `replace` to update with `changes`."""
        # To the constructor, None means "as in mdp"; to `replace`, it means the default.
        keywords = ("start", "terminal", "states", "actions", "horizon")
        cleared = {name: None for name in keywords if changes.get(name, True) is None}
        kept = {"mdp": _changed(self.mdp, cleared), "O": self.O, "observations": self.observations}
        return dict.fromkeys(("T", "R", "gamma", *keywords)) | kept

    def _first_belief(self) -> Float[Array, " s"]:
        """`start` as `update` reads it, which differs only in entries that must be packed."""
        return bayes_rule.repacked(self.start)

    def _as_belief(self, given: Any) -> Float[Array, " s"]:
        return self._over_states("belief", as_belief(given, self.gamma.dtype), 1)

    def _lookahead(self, belief: Float[Array, " s"], action: Index) -> Posterior:
        """A quicker `posteriors` for a few steps of search, where what underflows has no weight."""
        moved = products.forward(self.mdp, belief, action)
        return jax.vmap(bayes_rule.plain_update, (None, 1))(moved, self.O[action])

    def _likelihoods(self, action: Index, observation: Index) -> Float[Array, " s"]:
        """`O[action, :, observation]`. A traced observation out of range is impossible."""
        self._check_range(action=action, observation=observation)
        known = self.observation_space.contains(observation)
        return jnp.where(known, self.O[action, :, observation], 0)

    def _check_range(self, **indices: Any) -> None:
        for name, index in indices.items():
            if is_traced(index):
                continue
            labels, given = getattr(self, f"{name}s"), np.asarray(index)
            if not (given.dtype.kind in "iu" and 0 <= given < len(labels)):
                last = len(labels) - 1
                raise ValueError(f"{name} must be an index from 0 to {last}, not {index!r}.")
            if not isinstance(index, jax.Array):
                refuse_misread(name, given, labels)

    def _over_states(self, name: str, values: Any, ndim: int) -> Array:
        values = jnp.asarray(values, self.gamma.dtype)
        if values.ndim != ndim or values.shape[-1] != self.n_states:
            wanted = f"({'n, ' * (ndim - 1)}{self.n_states}{',' * (ndim == 1)})"
            raise ValueError(f"{name} must have shape {wanted}, not {values.shape}.")
        return values

    def _place(self, *at: Any) -> str:
        axes = [("action", self.actions), ("next state", self.states)]
        return place([*axes, ("observation", self.observations)], *at)


def _stored(problem: FiniteProblem) -> DiscreteMDP | SparseMDP:
    require_finite(problem)
    mdp = problem if isinstance(problem, DiscreteMDP) else to_sparse(problem)
    if (final := final_table(mdp)) is not None:
        advice = "A DiscretePOMDP has no final_reward, so its mdp cannot have one."
        validation.refuse(array_module(final).any(final), lambda: advice)
        raise_if(final.any(), lambda: advice)
    mdp = mdp if mdp._final is None else replace(mdp, final_reward=None)
    if mdp._mask is None:
        return mdp
    if is_traced(mdp._mask):
        raise ValueError("A DiscretePOMDP offers every action, so its mdp cannot have a mask.")
    validation.refuse(
        ~np.asarray(mdp._mask) & ~np.asarray(mdp.terminal)[:, None],
        lambda *at: (
            f"There is no row at {mdp._pair(*at)}. A DiscretePOMDP offers every action in every "
            "state, since a mask would reveal the state. Give the action a cost instead."
        ),
    )
    return replace(mdp, mask=None)


def _changed(mdp: DiscreteMDP | SparseMDP, changes: dict[str, Any]) -> DiscreteMDP | SparseMDP:
    if not changes:
        return mdp
    return replace(to_dense(mdp) if "T" in changes else mdp, **changes)
