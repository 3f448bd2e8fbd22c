"""The exact filter of a finite model."""

from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._numerics.arrays import float_dtype, is_traced
from .._numerics.wide import Wide, packed, unpacked
from ..core import Box
from ..core._errors import is_distribution
from ..models import DiscretePOMDP
from ..models._checks import as_array
from ..models._pomdp import corrected, predicted
from ._interface.filter import Corrector, Filter, Update, draw_indices
from ._interface.inputs import sensing_action

Probabilities = Float[Array, " s"]


class Discrete(Filter):
    """Bayes' rule on a `DiscretePOMDP` (book, section 19.2). A belief is a vector of probabilities.

    `b'(s')` is in proportion to `O[a, s', o] sum_s b(s) T[s, a, s']`. A sparse model stays sparse.
    No state that is possible falls to 0: see `DiscretePOMDP.update`.
    """

    model: DiscretePOMDP

    def __check_init__(self) -> None:
        if not isinstance(self.model, DiscretePOMDP):
            raise TypeError(
                f"The Discrete filter needs a DiscretePOMDP, not {type(self.model).__name__}. "
                "Particle and Rejection take other models."
            )

    def _start(self, key: Any) -> Probabilities:
        return self.model._first_belief()

    def _as_belief(self, given: Any) -> Probabilities:
        belief, count = as_array("belief", given), self.model.n_states
        if belief.shape != (count,):
            raise ValueError(f"A belief holds {count} probabilities, not shape {belief.shape}.")
        if not is_traced(belief) and not is_distribution(belief):
            shown = np.array2string(belief, threshold=8)
            raise ValueError(f"A belief must be non-negative and sum to 1, but it is {shown}.")
        return self.model._as_belief(given if isinstance(given, Array) else belief)

    def _is_valid_belief(self, belief: Probabilities) -> Bool[Array, ""]:
        return is_distribution(belief)

    def _sample(
        self, key: PRNGKeyArray, belief: Probabilities, count: int, stratified: bool
    ) -> Int[Array, " n"]:
        return draw_indices(key, belief, count, stratified)

    def _predict(self, key: Any, belief: Probabilities, action: Array) -> Probabilities:
        return self.model.predict(belief, action)

    def _belief_space(self) -> Box:
        return Box(*np.array([0, 1], float_dtype(self.model.gamma)), shape=(self.model.n_states,))

    def _to_carried(self, belief: Probabilities) -> Wide:
        return unpacked(belief)

    def _from_carried(self, carried: Wide) -> Probabilities:
        return packed(carried)

    def _stepper(self, *, moves: bool) -> Corrector:
        def step(key: Any, belief: Wide, action: Any, observation: Array) -> Update:
            if moves:
                belief = predicted(self.model.mdp, belief, action)
            likelihoods = self.model._likelihoods(sensing_action(self.model, action), observation)
            belief, chance = corrected(belief, likelihoods)
            return Update(belief, chance.log())

        return step
