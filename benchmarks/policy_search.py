"""The time that PPO takes to balance Gymnasium's cart-pole, against rejax, in float32.

Both sides have two hidden layers of 64 units and the same batches. Each takes the best of the same
settings on some seeds. On other seeds it then counts the iterations until its policy first earns
`GOAL` on fresh episodes, and a run of the mean count is timed, with no tests in it.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

import admjax as adm
from admjax import policy_search as ps

from ._race import Row, race
from .rollouts import gymnasium_cart_pole

GOAL = 475
TUNING_SEEDS, SEEDS = range(3), range(10, 20)
# The learning rate, the clip and lambda.
SETTINGS = list(itertools.product((1.5e-3, 3e-3, 6e-3), (0.2, 0.4), (0.9, 0.97)))
_EPISODES, _STEPS, _EPOCHS, _MINIBATCHES = 32, 32, 4, 4
_MOST, _EVERY, _TEST_EPISODES = 48, 2, 16

# From a key and a setting, to a run's tests or to its policy.
Run = Callable[[jax.Array, Any], Any]


def ppo(together: int = 0) -> Row:
    """The time of one seed, or of so many `together`."""
    with jax.enable_x64(False):
        key, calls, notes, reached = jax.random.key(0), {}, [], {}
        for name, side in {"admjax": _ours, "rejax": _theirs}.items():
            tested = side(_MOST, tests=True)
            best = min(SETTINGS, key=lambda it, run=tested: _counts(run, it, TUNING_SEEDS)[0].sum())
            counts, reached[name] = _counts(tested, best, SEEDS)
            run, keys = side(round(counts.mean()), tests=False), key
            if together:
                run = (
                    functools.partial(_for_each, run)
                    if name == "admjax"
                    else jax.vmap(run, (0, None))
                )
                keys = jax.random.split(key, together)
            calls[name] = functools.partial(run, keys, best)
            notes.append(
                f"{name} {counts.mean():.1f} iterations, {reached[name]} of {len(SEEDS)} seeds"
            )
            print(f"{name}: setting {best}, iterations {counts.tolist()}", file=sys.stderr)
        timings = race(calls)
    workload = f"PPO to a return of {GOAL}" + f", {together} seeds" * bool(together)
    fits = reached["admjax"] >= reached["rejax"]
    return Row(workload, timings["admjax"], "rejax", timings["rejax"], 2, "; ".join(notes), fits)


def _counts(run: Run, setting: Any, seeds: range) -> tuple[np.ndarray, int]:
    """Each seed's iterations to the goal, or `_MOST` if it falls short, and how many reach it."""
    met = np.array([run(jax.random.key(seed), setting) for seed in seeds]) >= GOAL
    return np.where(met.any(1), _EVERY * (met.argmax(1) + 1), _MOST), int(met.any(1).sum())


def _for_each(run: Run, keys: jax.Array, setting: Any) -> Any:
    return adm.batch(Partial(run, setting=setting))(keys)


def _ours(iterations: int, tests: bool) -> Run:
    pole = gymnasium_cart_pole()

    def run(key: jax.Array, setting: Any) -> Any:
        trained: Any = ps.ppo(
            pole,
            key=key,
            iterations=iterations,
            episodes=_EPISODES,
            steps=_STEPS,
            epochs=_EPOCHS,
            minibatches=_MINIBATCHES,
            learning_rate=setting[0],
            clip=setting[1],
            lam=setting[2],
            evaluate_every=_EVERY if tests else None,
            evaluation_episodes=_TEST_EPISODES,
        )
        return trained.evaluations.value if tests else trained.policy

    return run


def _theirs(iterations: int, tests: bool) -> Run:
    import rejax
    from rejax.evaluate import evaluate

    def test(algorithm: Any, state: Any, key: jax.Array) -> Any:
        playing = algorithm.make_act(state), key, algorithm.env, algorithm.env_params
        return evaluate(*playing, _TEST_EPISODES, 500)[1].mean() if tests else ()

    # It learns sooner with its normalisation on.
    peer = rejax.PPO.create(
        env="CartPole-v1",
        num_envs=_EPISODES,
        num_steps=_STEPS,
        num_epochs=_EPOCHS,
        num_minibatches=_MINIBATCHES,
        total_timesteps=iterations * _EPISODES * _STEPS,
        eval_freq=(_EVERY if tests else iterations) * _EPISODES * _STEPS,
        skip_initial_evaluation=True,
        normalize_observations=True,
        normalize_rewards=True,
    ).replace(eval_callback=test)

    @jax.jit
    def run(key: jax.Array, setting: Any) -> Any:
        own = peer.replace(learning_rate=setting[0], clip_eps=setting[1], gae_lambda=setting[2])
        state, values = own.train(key)
        return values if tests else state.actor_ts.params

    return run
