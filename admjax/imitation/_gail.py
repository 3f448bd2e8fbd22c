"""Generative adversarial imitation learning (book, section 18.6)."""

import functools
from typing import Any, Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..core import Box, Discrete, Network, Problem
from ..core._errors import as_count, as_real
from ..core._interfaces import Space, split_parameters
from ..policy_search import Options, Training
from ..policy_search._ascent import PPO
from ..policy_search._training import (
    Bonus,
    Experience,
    Optimizer,
    Outcome,
    Passes,
    Sampler,
    Scalar,
    State,
    adam,
    ascend_in_turn,
    chosen_optimizer,
    first_state,
    joined,
    joined_space,
    traceable,
    train,
)
from ..rl._analysis import Logs
from ._behavioral_cloning import batches, behavioral_cloning
from ._demonstrations import Demonstrations, Examples, read

# The discriminator's steps in each iteration, and the steps of each side that one of them sees.
_UPDATES, _BATCH_SIZE = 8, 256
# A slower discriminator lets the policy escape to where it has seen no data.
_DISCRIMINATOR_RATE = 1e-2
# A cloned policy has little noise, so the usual steps would throw it off.
_CLONE_RATE = 3e-5


def gail(
    problem: Problem,
    demonstrations: Logs,
    policy: Any = None,
    *,
    key: PRNGKeyArray,
    iterations: int = 100,
    episodes: int = 32,
    steps: int | None = None,
    episode_steps: int | None = None,
    epochs: int = 4,
    minibatches: int = 8,
    clip: ArrayLike = 0.2,
    entropy_weight: ArrayLike = 0.0,
    learning_rate: ArrayLike | None = None,
    optimizer: Optimizer | None = None,
    discriminator: Any = None,
    discriminator_learning_rate: ArrayLike | None = None,
    discriminator_optimizer: Optimizer | None = None,
    gamma: ArrayLike | None = None,
    lam: ArrayLike = 0.95,
    **options: Unpack[Options],
) -> Training:
    """Train a policy by `ppo` on `-ln C`, while `C` learns to tell its steps from the expert's.

    `C(s, a)` is the chance that a step is the learner's. Since `-ln C` is positive, it would pay
    never to finish. So the end counts as one more state, whose `C` comes from how often each side
    reaches it (after Kostrikov et al., 2019).

    Args:
        problem: Any problem. Its rewards serve only to fill `history`.
        demonstrations: As in `behavioral_cloning`. In plain arrays, include each episode's last
            observation. Where the problem cannot tell, all but the longest count as terminated.
        policy: An `Agent` with `log_prob` to start from; by default `default_policy`'s, which
            for real actions is first fitted by `behavioral_cloning`.
        learning_rate: Adam's first rate, as in `ppo`, or 3e-5 after cloning. It falls to 0, so
            that the contest settles.
        discriminator: A module `(observation, action) -> logit of C`. By default it is a table if
            both are discrete, and otherwise a network.
        discriminator_learning_rate: Adam's rate, by default 1e-2.
        discriminator_optimizer: Any optax optimiser, in place of Adam.
        options: See `policy_search.Options`. The other arguments are those of `policy_search.ppo`.
    """
    if discriminator is not None and not jax.tree.leaves(split_parameters(discriminator)[0]):
        raise TypeError("discriminator must be a module whose floating arrays are its parameters.")
    if discriminator_optimizer is None and discriminator_learning_rate is None:
        discriminator_learning_rate = _DISCRIMINATOR_RATE
    if policy is None and isinstance(problem.action_space, Box):
        # Real actions can carry a policy far from the data, where `C` gives it no direction.
        policy = behavioral_cloning(problem, demonstrations, key=jax.random.fold_in(key, 1)).policy
        if optimizer is None and learning_rate is None:
            learning_rate = _CLONE_RATE
    expert, passes = read(problem, demonstrations), Passes(epochs, minibatches)
    last = as_real("steps", as_count("iterations", iterations) * passes.epochs * passes.minibatches)
    method = _GAIL(
        Sampler(problem, True, episodes, steps, episode_steps, gamma, lam),
        passes,
        chosen_optimizer(
            optimizer, learning_rate, default=functools.partial(traceable, _fading, last)
        ),
        chosen_optimizer(None, None),
        Bonus(problem, entropy_weight),
        as_real("clip", clip, above=0),
        max_kl=None,
        expert=expert,
        discriminator=discriminator,
        discriminator_optimizer=chosen_optimizer(
            discriminator_optimizer, discriminator_learning_rate, prefix="discriminator_"
        ),
    )
    return train(method, problem, policy, key, iterations, options)


def _fading(steps: Scalar, rate: Scalar | None) -> Optimizer:
    """Adam, at a rate that falls to 0 over this many steps."""
    return optax.chain(adam(rate), optax.scale_by_schedule(lambda step: 1 - step / steps))


class _Discriminator(eqx.Module):
    network: Network
    spaces: tuple[Space, Space]

    def __init__(self, problem: Problem, key: PRNGKeyArray) -> None:
        self.spaces = inputs, actions = problem.observation_space, problem.action_space
        if isinstance(actions, Box):
            inputs = joined_space(problem)
        hidden = () if isinstance(inputs, Discrete) else (64, 64)
        outputs = actions.n if isinstance(actions, Discrete) else 1
        self.network = Network(inputs, outputs, hidden=hidden, key=key, output_scale=0.01)

    def __call__(self, observation: Array, action: Array) -> Scalar:
        if isinstance(self.spaces[1], Discrete):
            return self.network(observation)[action]
        return self.network(joined(self.spaces, observation, action))[0]


class _GAIL(PPO):
    expert: Demonstrations
    discriminator: Any
    discriminator_optimizer: Optimizer

    refuses = ("filter",)

    def start(self, problem: Problem, policy: Any, key: PRNGKeyArray) -> State:
        key, own_key = jax.random.split(key)
        state, judge = super().start(problem, policy, key), self.discriminator
        judge = _Discriminator(problem, own_key) if judge is None else judge
        judge_moments = first_state(self.discriminator_optimizer, judge)
        return state._replace(memory=(*state.memory, judge, judge_moments))

    def step(self, problem: Problem, state: State, key: PRNGKeyArray) -> Outcome:
        (moments, streams, judge, judge_moments), keys = state.memory, jax.random.split(key, 3)
        seen, streams, score, status = self.sampler.gather(problem, state.policy, streams, keys[0])
        seen = seen._replace(reward=self._rewards(judge, seen))
        policy, critic, moments = self.learn(state.policy, state.critic, moments, seen, keys[1])

        learner = Examples(seen.observation, seen.action, None, seen.taken)
        learner = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), learner)
        sides = batches(learner, _BATCH_SIZE), batches(self.expert.examples, _BATCH_SIZE)

        def objective(judge: Any, key: PRNGKeyArray) -> Scalar:
            total = 0
            for sign, side, own_key in zip((1, -1), sides, jax.random.split(key), strict=True):
                part = side(own_key)
                logits = sign * _logits(judge, part.observation, part.action)
                total += jax.nn.log_sigmoid(logits).mean(where=part.taken)
            return jnp.asarray(total)

        rule, batch_keys = self.discriminator_optimizer, jax.random.split(keys[2], _UPDATES)
        judge, judge_moments, _ = ascend_in_turn(rule, judge, judge_moments, objective, batch_keys)
        return State(policy, critic, (moments, streams, judge, judge_moments)), score, status

    def _rewards(self, judge: Any, seen: Experience) -> Float[Array, "episode step"]:
        """`-ln C` for each step, in place of the problem's reward."""
        logits = jax.vmap(lambda *step: _logits(judge, *step))(seen.observation, seen.action)
        rarest = 1 / seen.terminated.size
        expert_ends = self.expert.ended.sum() / self.expert.examples.taken.sum()
        learner_ends = seen.terminated.mean(dtype=logits.dtype)
        at_end = jnp.log1p((expert_ends + rarest) / (learner_ends + rarest))
        # Paying `at_end` for ever after the end is the same as charging it for every step before.
        return (jax.nn.softplus(-logits) - at_end).astype(seen.reward.dtype)


def _logits(discriminator: Any, observations: Array, actions: Array) -> Float[Array, " step"]:
    logits = jax.vmap(discriminator)(observations, actions)
    if logits.size != len(actions):
        raise ValueError(f"The discriminator must give one number, not shape {logits.shape[1:]}.")
    return logits.ravel()
