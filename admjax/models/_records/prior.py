"""A Dirichlet prior on each row, as steps imagined beside those of a log (section 16.3)."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from .._mdp.dense import DiscreteMDP
from .._mdp.sparse import SparseMDP
from .moves import Moves
from .tables import offered_outcomes, plain_tables

# A prior that is a number gives every pair an outcome for each state.
_MOST_IMAGINED = 2 * 10**7


class Prior(NamedTuple):
    """`weight` steps from each pair as `model` has them or, with no model, to every state."""

    weight: float
    model: DiscreteMDP | SparseMDP | None = None
    offer_untried: bool = False

    def added_to(
        self, moves: Moves, counts: Float[np.ndarray, " n"], tries: Float[np.ndarray, "s a"]
    ) -> tuple[Moves, Float[np.ndarray, " m"]]:
        """The logged and the imagined steps, and how many each row stands for."""
        if not self.weight:
            return moves, counts
        if self.model is None:
            *rows, shares, rewards = _to_every_state(moves, counts, tries)
        else:
            entries = offered_outcomes(self.model)
            kept = self.offer_untried | (tries[entries.states, entries.actions] > 0)
            *rows, shares, rewards = (part[kept] for part in entries)
        imagined = *rows, rewards, moves.declared[rows[2]]
        return moves.with_rows(np.append, imagined), np.append(counts, self.weight * shares)


NO_PRIOR = Prior(0.0)


def as_prior(prior: Any, weight: Any, offer_untried: bool) -> Prior:
    """What the keywords of `from_log` ask for."""
    if prior is None or np.isscalar(prior) or getattr(prior, "shape", None) == ():
        if weight is not None or offer_untried:
            raise ValueError("prior_weight and offer_untried need a prior that is a finite MDP.")
        return NO_PRIOR if prior is None else Prior(_as_steps("prior", prior))
    model = plain_tables(prior, "A prior")
    weight = 1.0 if weight is None else _as_steps("prior_weight", weight)
    if offer_untried and not weight:
        raise ValueError("offer_untried needs a prior_weight above 0.")
    return Prior(weight, model, bool(offer_untried))


def _as_steps(name: str, given: Any) -> float:
    value: Any = given.item() if hasattr(given, "item") else given
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
        raise ValueError(f"{name} must be a number of steps from 0 up, not {given!r}.")
    return float(value)


def _to_every_state(moves: Moves, counts: np.ndarray, tries: np.ndarray) -> tuple[np.ndarray, ...]:
    tried, n_states = np.flatnonzero(tries), len(tries)
    if (size := len(tried) * n_states) > _MOST_IMAGINED:
        raise ValueError(
            f"A prior that is a number would give {size:.3g} outcomes, past the limit of "
            f"{_MOST_IMAGINED:.0e}. Give a sparse model as the prior."
        )
    means = np.bincount(moves.pairs, counts * moves.rewards)[tried] / tries.flat[tried]
    pairs = np.divmod(tried.repeat(n_states), tries.shape[1])
    return *pairs, np.tile(np.arange(n_states), len(tried)), np.ones(size), means.repeat(n_states)
