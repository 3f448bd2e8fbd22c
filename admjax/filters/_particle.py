"""The particle filter that weighs each particle by the observation."""

import dataclasses
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from ..core import Discrete
from ..core._errors import ROW_TOLERANCE, suggestion
from ._interface.filter import Corrector, Update, draw_indices, split
from ._interface.inputs import sensing_action
from ._interface.particles import Particles, SampledFilter, equal_weights, take_states

_RESAMPLING = "systematic", "multinomial"


class Particle(SampledFilter):
    """Move each particle, weigh it by the observation, and resample (book, section 19.6).

    A belief is `Particles`. The exponential of the log-likelihood is an unbiased estimate. The
    derivative is consistent where the model's steps are differentiable, or it lists its outcomes.

    Args:
        model: Any problem with `observation_log_prob(state, action, observation)`.
        particles: How many states a belief holds.
        resampling: `"multinomial"` draws each particle on its own. `"systematic"` gives each its
            share of the draws, up to rounding, which adds less noise.
    """

    _: dataclasses.KW_ONLY
    resampling: Literal["systematic", "multinomial"] = eqx.field(static=True, default="systematic")

    def __check_init__(self) -> None:
        if not callable(getattr(self.model, "observation_log_prob", None)):
            raise TypeError(
                f"{type(self).__name__} needs observation_log_prob(state, action, observation), "
                f"which {type(self.model).__name__} lacks. Rejection needs only observe."
            )
        if self.resampling not in _RESAMPLING:
            hint = suggestion(str(self.resampling), _RESAMPLING)
            raise ValueError(f"There is no resampling {self.resampling!r}. {hint}")

    def _stepper(self, *, moves: bool) -> Corrector:
        def update(key: PRNGKeyArray, belief: Particles, action: Any, observation: Array) -> Update:
            first, second = split(key, 2)
            return self._correct(second, self._predict(first, belief, action), action, observation)

        return update if moves else self._correct

    def _correct(
        self, key: PRNGKeyArray, belief: Particles, action: Any, observation: Array
    ) -> Update:
        model: Any = self.model
        action, dtype = sensing_action(model, action), belief.log_weights.dtype
        fits = jax.vmap(lambda s: model.observation_log_prob(s, action, observation))(belief.states)
        if fits.ndim != 1:
            raise ValueError(f"observation_log_prob must be one number, not {fits.shape[1:]}.")
        if isinstance(model.observation_space, Discrete):
            # Most likely a probability in place of its logarithm, which would blur the belief.
            fits = jnp.where(fits > ROW_TOLERANCE, jnp.nan, fits)
        logits = belief.log_weights + fits.astype(dtype)
        impossible = (logits == -jnp.inf).all()
        logits = jnp.where(impossible, belief.log_weights, logits)
        log_likelihood = jnp.where(impossible, -jnp.inf, jax.nn.logsumexp(logits))
        weighted = dataclasses.replace(belief, log_weights=logits)
        resampled = self._next_particles(key, weighted, log_likelihood, observation)
        return Update(resampled, log_likelihood)

    def _next_particles(
        self, key: PRNGKeyArray, weighted: Particles, log_likelihood: Array, observation: Array
    ) -> Particles:
        """Particles of equal weight."""
        return self._resampled(split(key, 2)[0], weighted, len(weighted.log_weights))

    def _resampled(self, key: PRNGKeyArray, weighted: Particles, used: Any) -> Particles:
        """Draw by weight. Only the first `used` of the draws need be a fair sample."""
        count, systematic = len(weighted.log_weights), self.resampling == "systematic"
        parents = draw_indices(key, weighted.weights, count, systematic, used)
        states = take_states(weighted.states, parents)
        log_weights = equal_weights(weighted.log_weights[parents])
        return dataclasses.replace(weighted, states=states, log_weights=log_weights)
