"""PPO against rejax, at rejax's default settings, in float32."""

import functools

import jax
import numpy as np
from jax.tree_util import Partial

import admjax as adm
from admjax import policy_search as ps

from ._race import Row, race
from .rollouts import gymnasium_cart_pole

SEEDS = 5


def ppo(together: int = 0) -> Row:
    """The time of one seed, or of so many `together`."""
    with jax.enable_x64(False):
        import rejax

        peer = rejax.PPO.create(env="CartPole-v1", eval_freq=2**17, skip_initial_evaluation=True)
        theirs = jax.jit(peer.replace(eval_callback=lambda *_: ()).train)
        pole, first = gymnasium_cart_pole(), jax.jit(_first_networks)
        settings = {
            "iterations": peer.total_timesteps // peer.iteration_size,
            "episodes": peer.num_envs,
            "steps": peer.num_steps,
            "epochs": peer.num_epochs,
            "minibatches": peer.num_minibatches,
            "clip": peer.clip_eps,
            "max_kl": None,
            "entropy_weight": peer.ent_coef,
            "learning_rate": peer.learning_rate,
            "critic_learning_rate": peer.learning_rate,
            "gamma": peer.gamma,
            "lam": peer.gae_lambda,
        }

        def ours(key: jax.Array) -> ps.Training:
            policy, critic = first(pole, key)
            return ps.ppo(pole, policy, critic=critic, key=key, **settings)

        keys = jax.random.split(jax.random.key(0), SEEDS)
        timed_keys = jax.random.split(keys[0], together) if together else keys[0]
        sides = {"admjax": ours, "rejax": theirs}
        if together:
            sides = {"admjax": adm.batch(Partial(ours)), "rejax": jax.jit(jax.vmap(theirs))}
        timings = race({name: functools.partial(side, timed_keys) for name, side in sides.items()})
        returns = np.mean(
            [
                (
                    adm.rollout(pole, ours(key).policy, key=key, steps=500, episodes=128).value,
                    peer.eval_callback(peer, theirs(key)[0], key)[1].mean(),
                )
                for key in keys
            ],
            axis=0,
        )
    note = f"returns {returns[0]:.0f} and {returns[1]:.0f}"
    fits = returns[0] >= 0.98 * returns[1]
    workload, target = (f"{together} PPO seeds", 2) if together else ("PPO, 131,072 steps", 1.5)
    return Row(workload, timings["admjax"], "rejax", timings["rejax"], target, note, fits)


def _first_networks(pole: adm.Problem, key: jax.Array) -> tuple[ps.CategoricalNetwork, ps.Critic]:
    """Two hidden layers of 64 swish units each, as rejax has."""
    keys, swish = jax.random.split(key), jax.nn.swish
    actor = adm.Network(pole.observation_space, 2, key=keys[0], activation=swish)
    return ps.CategoricalNetwork(actor), ps.Critic(pole, key=keys[1], activation=swish)
