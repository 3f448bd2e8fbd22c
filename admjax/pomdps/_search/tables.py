"""A POMDP as sparse float64 tables."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ...models import DiscretePOMDP
from ...models._host import HostTables, reached_from
from .._policies.belief_policies import INVALID_MODEL
from .._stakes import Stakes
from .meter import Meter
from .rows import Indices, Numbers, Rows, lengths, normalised, row_numbers, rows_of, spread, stack

# Probabilities this small, far below rounding, are dropped, so that no product underflows.
_NEGLIGIBLE = 1e-30
_FEW_STATES, _MOST_ENTRIES = 32, 10**8
# Posteriors are found in parts of this size, which stay in the cache of a core.
_PART_ENTRIES = 2**17
ROUNDOFF = 2.0**-53
# A reward that cannot be reached is cut to this many times the largest reward that can.
_MOST_UNREACHABLE = 1e3
# Rewards count as of mixed size once they differ by this factor.
_UNEVEN = 1e6


class Branches(NamedTuple):
    """The possible observations after each action: one row for each."""

    pairs: Indices  # belief * n_actions + action, in order
    observations: Indices
    chances: Numbers


class SearchTables:
    """The model with its rows renormalised. With a horizon, a state is `step * n + state`.

    Attributes:
        model: The tables of one step.
        small: Whether a step has so few states that the first rounds usually solve it.
        T: Next states, by `action * n_states + state`. The rows of the last step are empty.
        emit: Observations, by `action * n_states + next_state`.
        reachable: The states that the start leads to. At the others, `R` may be below the model's.
        span: The most that the discounts of an episode's steps add up to.
        small_value: A value that is small beside the rewards.
        uneven: Whether some rewards are huge beside others.
        stakes: How much choices can matter.
    """

    def __init__(self, pomdp: DiscretePOMDP, meter: Meter, horizon: int | None = None) -> None:
        self.model = model = HostTables(pomdp, negligible=_NEGLIGIBLE)
        if not model.valid:
            raise RuntimeError(INVALID_MODEL)
        self.meter, self.horizon, self.gamma, self.O = meter, horizon, model.gamma, model.O
        self.n_actions, n, self.n_observations = model.O.shape
        self.n_states, self.small = n * (horizon or 1), n <= _FEW_STATES
        self.T: Rows = _unrolled(model, horizon) if horizon else model.transitions
        self.untimed = np.arange(self.n_states) % n
        self.R = model.R[0][self.untimed]
        emit: Rows = sparse.csr_array(self.O.reshape(-1, self.n_observations))
        self.emit: Rows = emit[(n * np.arange(self.n_actions)[:, None] + self.untimed).ravel()]
        start = np.pad(model.start, (0, self.n_states - n))
        self.start: Rows = sparse.csr_array(start[None])
        self.reachable = reached_from(self.T, start > 0)
        self.R = np.minimum(self.R, _MOST_UNREACHABLE * abs(self.R[self.reachable]).max())

        self.span = min(horizon or np.inf, 1 / (1 - self.gamma) if self.gamma < 1 else np.inf)
        self.total_discount = math.fsum(self.gamma ** np.arange(horizon)) if horizon else self.span
        # The least reward counts too, or a huge penalty that is never paid would set the scale.
        paid = abs(self.R[self.reachable[:, None] & (self.R != 0)])
        self.small_value = float(paid.min(initial=1e-4 * paid.max(initial=0)))
        self.stakes = Stakes.of(self.R[self.reachable], self.span)
        self.uneven = paid.max(initial=0) > _UNEVEN * self.small_value
        self.terms = int(lengths(self.T).max() + lengths(self.emit).max()) + 8
        # The dot product with this tells beliefs apart.
        self.hash_weights = np.random.default_rng(0).uniform(1, 2, self.n_states)

    def rounding(self, results: Any, *inputs: Numbers, terms: int = 0) -> Any:
        """The most that rounding adds to each result of a backup, which has `terms` more terms."""
        return 2 * (self.terms + terms) * ROUNDOFF * sizes(results, *inputs)

    def up(self, results: Any, *inputs: Numbers, terms: int = 0) -> Any:
        """The most that the results of such a backup may be in exact arithmetic."""
        return results + self.rounding(results, *inputs, terms=terms)

    def down(self, results: Any, *inputs: Numbers, terms: int = 0) -> Any:
        """The least that they may be."""
        return results - self.rounding(results, *inputs, terms=terms)

    def predict(self, beliefs: Rows, actions: Indices) -> Rows:
        """The distribution of the next state, for each belief and its action."""
        predicted = self._by_action(beliefs, actions) @ self.T
        self.meter.spend(1e5 + 20 * (beliefs.nnz + predicted.nnz))
        return predicted

    def branch(self, beliefs: Rows) -> tuple[Rows, Branches]:
        """`predict` for every action at each belief, and what can be observed then."""
        parents, actions = np.divmod(np.arange(beliefs.shape[0] * self.n_actions), self.n_actions)
        predicted = self.predict(beliefs[parents], actions)
        chances = self._by_action(predicted, actions) @ self.emit
        return predicted, Branches(row_numbers(chances), chances.indices, chances.data)

    def correct(self, predicted: Rows, actions: Indices, observations: Indices) -> Rows:
        """Each prediction after its observation, which must be possible."""
        self.meter.spend(1e5 + 25 * predicted.nnz)
        return self._correct(predicted, actions, observations)

    def posteriors(self, predicted: Rows, pairs: Indices, observations: Indices) -> Rows:
        """The belief that each branch leads to."""
        entries = int(lengths(predicted)[pairs].sum())
        parts: list[Rows] = [None] * (count := 1 + entries // _PART_ENTRIES)

        def fill(part: int) -> None:
            at = slice(part * len(pairs) // count, (part + 1) * len(pairs) // count)
            actions = pairs[at] % self.n_actions
            parts[part] = self._correct(predicted[pairs[at]], actions, observations[at])

        with self.meter.sharing() as do:
            for part in range(count):
                do(1e5 + 25 * entries / count, fill, part)
        return stack(*parts) if count > 1 else parts[0]

    def keys(self, beliefs: Rows) -> Indices:
        """A number for each belief. Beliefs that differ by rounding alone usually share it."""
        if self.uneven:
            # Beside a huge penalty, beliefs that differ only in their tiny shares differ in value.
            beliefs = rows_of(beliefs.data**0.25, beliefs.indices, beliefs.indptr, self.n_states)
        return np.rint((beliefs @ self.hash_weights) * 2.0**44).astype(np.int64)

    def _correct(self, predicted: Rows, actions: Indices, observations: Indices) -> Rows:
        at = spread(actions * self.O[0].size + observations, predicted)
        at += self.n_observations * self.untimed[predicted.indices]
        weights = predicted.data * self.O.ravel()[at]
        joint = rows_of(weights, predicted.indices, predicted.indptr, self.n_states)
        return normalised(joint, _NEGLIGIBLE)

    def _by_action(self, beliefs: Rows, actions: Indices) -> Rows:
        shift = spread((actions * self.n_states).astype(beliefs.indices.dtype), beliefs)
        return rows_of(beliefs.data, beliefs.indices + shift, beliefs.indptr, self.T.shape[0])


def sizes(results: Any, *inputs: Numbers) -> Any:
    """A bound on the total size of the terms in each result, a sum of means of the `inputs`.

    That total is twice the positive terms less the result. So a huge penalty counts only where it
    is paid.
    """
    return abs(2 * sum(each.max(initial=0) for each in inputs) - results)


def _unrolled(model: HostTables, horizon: int) -> Rows:
    """The transitions among the states of all steps."""
    if horizon * (size := model.transitions.nnz + np.count_nonzero(model.O)) > _MOST_ENTRIES:
        raise ValueError(
            f"{horizon} steps of a model with {size} nonzero probabilities are past the limit "
            f"of {_MOST_ENTRIES:.0e} in all. Leave horizon= out, with gamma < 1."
        )
    next_step = sparse.eye_array(horizon, k=1)
    T = stack(*(sparse.kron(next_step, T, "csr") for T in model.sparse_T))
    return rows_of(T.data.astype(float, copy=False), T.indices, T.indptr, T.shape[1])
