"""The particle filter that needs no likelihood."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int, PRNGKeyArray, PyTree

from .._numerics.arrays import stop_gradients
from .._numerics.control import select
from .._numerics.random import sampling
from .._numerics.random.threefry import key_words
from ..core._errors import as_count
from ..core._interfaces import Key, choice_noise, draw
from ._interface.filter import Corrector, Update
from ._interface.inputs import sensing_action
from ._interface.particles import (
    Particles,
    SampledFilter,
    equal_weights,
    only_derivative,
    take_states,
)


class Rejection(SampledFilter):
    """Keep the simulated successors that give the very same observation (book, section 19.6).

    It needs only `step` and `observe`, and observations that recur. The likelihood is the share
    that matched. Its derivative covers the sensor only if the model has `observation_log_prob`.

    Args:
        model: Any problem whose observations are discrete.
        particles: How many states a belief holds.
        max_rounds: How many times to simulate that many. If too few have matched by then, they
            are repeated; if none has, the observation counts as impossible.
    """

    _: dataclasses.KW_ONLY
    max_rounds: int = eqx.field(static=True, default=100)

    _remedy = (
        " If the model allows it, raise particles or max_rounds; for real readings, use Particle."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.max_rounds = as_count("max_rounds", self.max_rounds)
        as_count("particles times max_rounds", self.particles * self.max_rounds)

    def _stepper(self, *, moves: bool) -> Corrector:
        return functools.partial(self._step, moves=moves)

    def _step(
        self, key: PRNGKeyArray, belief: Particles, action: Any, observation: Array, *, moves: bool
    ) -> Update:
        """Find the trials that match, then repeat just those, which gives them derivatives."""
        model: Any = self.model
        action, count = sensing_action(model, action), len(belief.log_weights)
        fixed, fixed_belief, fixed_action = stop_gradients((self, belief, action))

        def matches(trials: Int[Array, " n"]) -> Bool[Array, " n"]:
            states, scores, keys = fixed._trials(key, fixed_belief, fixed_action, trials, moves)
            seen = jax.vmap(lambda key, s: fixed.model.observe(key, s, fixed_action))(keys, states)
            same = (seen.reshape(count, -1) == stop_gradients(observation).reshape(1, -1)).all(1)
            # A step that is not valid is kept, so that it is reported.
            return same | jnp.isnan(scores)

        def simulate(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            kept, found, rounds = carry
            trials = rounds * count + jnp.arange(count, dtype=jnp.int32)
            matched = matches(trials)
            places = found + jnp.cumsum(matched, dtype=jnp.int32)
            kept = kept.at[jnp.where(matched, places - 1, count)].set(trials, mode="drop")
            return kept, places[-1], rounds + 1

        # Where nothing matches, the first round is left: it is the prediction.
        first = jnp.arange(count, dtype=jnp.int32), jnp.int32(0), jnp.int32(0)
        kept, found, rounds = lax.while_loop(
            lambda carry: (carry[1] < count) & (carry[2] < self.max_rounds), simulate, first
        )
        trials = select(found > 0, kept[jnp.arange(count) % jnp.maximum(found, 1)], kept)
        states, scores, _ = self._trials(key, belief, action, trials, moves)
        if callable(getattr(model, "observation_log_prob", None)):
            fits = jax.vmap(lambda state: model.observation_log_prob(state, action, observation))
            scores += only_derivative(fits(states)).astype(scores.dtype)
        share = found.astype(scores.dtype) / (rounds * count)
        belief = dataclasses.replace(belief, states=states, log_weights=equal_weights(scores))
        return Update(belief, jnp.log(share) + scores.mean())

    def _trials(
        self, key: PRNGKeyArray, belief: Particles, action: Any, trials: Array, moves: bool
    ) -> tuple[PyTree, Array, PRNGKeyArray]:
        """The state of each numbered trial, its score, and the key of its observation."""
        declared = choice_noise(len(belief.log_weights)), Key(), Key()
        dtype = belief.log_weights.dtype
        picks, moving, observing = jax.vmap(
            lambda trial: draw(declared, key_words(key), trial, dtype)
        )(trials)
        parents = jax.vmap(sampling.sampler(belief.weights))(picks)
        states = take_states(belief.states, parents)
        scores = only_derivative(belief.log_weights[parents])
        if moves:
            states, gained = jax.vmap(self._move, (0, 0, None))(moving, states, action)
            scores += gained
        return states, scores, observing
