"""The exact filter of a finite model."""

from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._numerics.arrays import is_traced
from .._numerics.wide import Wide, packed, unpacked
from ..core._errors import is_distribution
from ..models import DiscretePOMDP
from ..models._checks import as_array
from ..models._pomdp import corrected, predicted
from ._interface.filter import Corrector, Filter, Predictor, Update, drawn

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

    def _is_sound(self, belief: Probabilities) -> Bool[Array, ""]:
        return is_distribution(belief)

    def _sample(
        self, key: PRNGKeyArray, belief: Probabilities, count: int, stratified: bool
    ) -> Int[Array, " n"]:
        return drawn(key, belief, count, stratified)

    def _predictor(self) -> Predictor:
        return lambda key, belief, action: self.model.predict(belief, action)

    def _corrector(self) -> Corrector:
        return self._on_beliefs(self._stepper(moves=False))

    def _updater(self) -> Corrector:
        return self._on_beliefs(self._stepper(moves=True))

    def _carried(self, belief: Probabilities) -> Wide:
        return unpacked(belief)

    def _shown(self, carried: Wide) -> Probabilities:
        return packed(carried)

    def _stepper(self, *, moves: bool) -> Corrector:
        def step(key: Any, belief: Wide, action: Any, observation: Array) -> Update:
            if moves:
                belief = predicted(self.model.mdp, belief, action)
            likelihoods = self.model._likelihoods(sensing_action(self.model, action), observation)
            belief, chance = corrected(belief, likelihoods)
            return Update(belief, chance.log())

        return step


def sensing_action(model: Any, action: Any) -> Any:
    """The action that a reading follows. A `DiscretePOMDP` has no sensor for the first state."""
    if action is not None or not isinstance(model, DiscretePOMDP):
        return action
    if model.n_actions > 1:
        raise ValueError("The model's observations depend on the action, so correct needs one.")
    return 0
