import jax
import numpy as np
import pytest

import admjax as adm


def test_nan_among_many_particles_is_not_called_impossible(key, float32):
    """On a CPU, JAX 0.10 skips NaN in a float32 maximum of 32,768 numbers or more."""

    class Unreadable(adm.Problem):
        gamma, action_space, observation_space = 0.9, adm.Discrete(1), adm.Box(0, 1)

        def reset(self, key):
            return jax.random.uniform(key)

        def step(self, key, state, action):
            return state, 0.0, False

        def observation_log_prob(self, state, action, observation):
            return np.nan * state

    filter = adm.filters.Particle(Unreadable(), particles=2**16)
    with pytest.raises(RuntimeError, match="not valid"):
        adm.filters.run(filter, actions=[0], observations=[0.5], key=key)
