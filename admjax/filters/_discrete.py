"""The exact filter of a finite model."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._numerics import sampling
from .._numerics.arrays import is_traced, to_device
from ..core._errors import is_distribution
from ..models._pomdp import DiscretePOMDP, _corrected
from ..models._validation import as_array
from ._filter import Corrector, Filter, Predictor, Update, positions

Probabilities = Float[Array, " s"]


class Discrete(Filter):
    """Bayes' rule on a `DiscretePOMDP` (book, section 19.2). A belief is a vector of probabilities.

    `b'(s')` is in proportion to `O[a, s', o] sum_s b(s) T[s, a, s']`. A sparse model stays sparse.
    """

    model: DiscretePOMDP

    def __check_init__(self) -> None:
        if not isinstance(self.model, DiscretePOMDP):
            raise TypeError(
                f"The Discrete filter needs a DiscretePOMDP, not {type(self.model).__name__}. "
                "Particle and Rejection take other models."
            )

    def _start(self, key: Any) -> Probabilities:
        return self.model.start

    def _as_belief(self, given: Any) -> Probabilities:
        belief, count = as_array("belief", given), self.model.n_states
        if belief.shape != (count,):
            raise ValueError(f"A belief holds {count} probabilities, not shape {belief.shape}.")
        if not is_traced(belief) and not is_distribution(belief):
            shown = np.array2string(belief, threshold=8)
            raise ValueError(f"A belief must be non-negative and sum to 1, but it is {shown}.")
        return to_device(given if isinstance(given, Array) else belief, self.model.gamma.dtype)

    def _is_sound(self, belief: Probabilities) -> Bool[Array, ""]:
        return is_distribution(belief)

    def _sample(
        self, key: PRNGKeyArray, belief: Probabilities, count: int, stratified: bool
    ) -> Int[Array, " n"]:
        return jax.vmap(sampling.sampler(belief))(positions(key, count, belief.dtype, stratified))

    def _predictor(self) -> Predictor:
        return lambda key, belief, action: self.model.predict(belief, action)

    def _corrector(self) -> Corrector:
        def correct(key: Any, belief: Probabilities, action: Any, observation: Array) -> Update:
            action = sensing_action(self.model, action)
            belief, chance = _corrected(belief, self.model._likelihoods(action, observation))
            safe = jnp.where(chance == 0, 1, chance)
            return Update(belief, jnp.where(chance == 0, -jnp.inf, jnp.log(safe)))

        return correct


def sensing_action(model: Any, action: Any) -> Any:
    """The action that a reading follows. A `DiscretePOMDP` has no sensor for the first state."""
    if action is not None or not isinstance(model, DiscretePOMDP):
        return action
    if model.n_actions > 1:
        raise ValueError("The model's observations depend on the action, so correct needs one.")
    return 0
