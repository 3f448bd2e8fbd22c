"""What a log shows of each state and action that it tried, and a policy's values by that."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ...models._records import Steps
from .target import Target

ByState = Float[np.ndarray, " s"]
ByPair = Float[np.ndarray, " pair"]


class Evidence:
    """A log beside the policy that is judged. A pair is a state and an action that it tried.

    Attributes:
        pairs: The pair of each step.
        origins, choices: The state and the action of each pair.
        start: The share of the episodes that start in each state.
        model: The maximum-likelihood model of all the steps.
    """

    def __init__(self, steps: Steps, target: Target, gamma: float) -> None:
        self.steps, self.target, self.gamma = steps, target, gamma
        self.n_states, width = len(steps.states), len(steps.actions)
        keys = steps.origins.astype(np.int64) * width + steps.choices
        tried, self.pairs = np.unique(keys, return_inverse=True)
        self.origins, self.choices = np.divmod(tried, width)
        self.firsts = np.flatnonzero(steps.times == 0)
        starts = np.bincount(steps.origins[self.firsts], minlength=self.n_states)
        self.start = starts / steps.n_episodes
        self.model = Model(self, np.ones(len(keys), bool))
        self._policy = functools.lru_cache(1)(self._split)

    def policy(self, step: int) -> tuple[ByPair, ByState]:
        """The chance of each pair in its state, and of anything else in each state."""
        return self._policy(min(step, len(self.target.tables) - 1))

    def untried(self, step: int) -> Float[np.ndarray, "s a"]:
        """The chance of each of the policy's actions that the log never shows in that state."""
        table = self.target.at(min(step, len(self.target.tables) - 1))
        table[self.origins, self.target.columns[self.choices]] = 0
        return table

    def by_state(self, values: ByPair) -> ByState:
        """The sum over each state's pairs."""
        return np.bincount(self.origins, values, self.n_states)

    def _split(self, step: int) -> tuple[ByPair, ByState]:
        table = self.target.at(step)
        elsewhere = np.where(table.any(1), self.untried(step).sum(1), 1)
        return table[self.origins, self.target.columns[self.choices]], elsewhere


class Values(NamedTuple):
    """A policy's values at one step, and those by state at the next."""

    step: int
    Q: ByPair
    U: ByState
    later: ByState


class Model:
    """The maximum-likelihood model of some of the steps. `P` leaves out those that end."""

    def __init__(self, evidence: Evidence, kept: Bool[np.ndarray, " n"]) -> None:
        self._evidence, self._kept = evidence, kept
        pairs, count = evidence.pairs[kept], len(evidence.origins)
        self.counts = np.bincount(pairs, minlength=count)
        self._shares = 1 / np.maximum(self.counts, 1)
        self.R = np.bincount(pairs, evidence.steps.rewards[kept], count) * self._shares
        self.P = self._mean_by_successor(np.ones(len(kept)))

    def values(self) -> Iterator[Values]:
        """From the last step to the first.

        What the model has not seen is worth the mean of what it has, in that state or else in all.
        """
        evidence, counts = self._evidence, self.counts
        U, visits = np.zeros(evidence.n_states), evidence.by_state(counts)
        for step in reversed(range(evidence.steps.horizon)):
            Q, later = self.R + evidence.gamma * (self.P @ U), U
            totals = evidence.by_state(counts * Q)
            usual = totals.sum() / max(visits.sum(), 1)
            usual = np.where(visits > 0, totals / np.maximum(visits, 1), usual)
            Q = np.where(counts > 0, Q, usual[evidence.origins])
            chances, elsewhere = evidence.policy(step)
            U = evidence.by_state(chances * Q) + elsewhere * usual
            yield Values(step, Q, U, later)

    def spreads(self, later: ByState, weights: ByPair) -> tuple[ByPair, float]:
        """The variance of `r + gamma U(s')` at each pair, and its mean by `weights`.

        A pair with few steps can show none by luck, so each counts one more step with the mean.
        """
        (of_rewards, joint), gamma = self._reward_moments, self._evidence.gamma
        of_values = self.P @ later**2 - (self.P @ later) ** 2
        seen = np.maximum(of_rewards + 2 * gamma * (joint @ later) + gamma**2 * of_values, 0)
        if (freedom := weights @ (1 - self._shares)) > 0:
            usual = weights @ seen / freedom
        else:
            usual = np.var(self.R + gamma * (self.P @ later))
        return seen + usual * self._shares, float(usual)

    @functools.cached_property
    def _reward_moments(self) -> tuple[ByPair, Any]:
        pairs = self._evidence.pairs
        gaps = self._kept * (self._evidence.steps.rewards - self.R[pairs])
        return np.bincount(pairs, gaps**2) * self._shares, self._mean_by_successor(gaps)

    def _mean_by_successor(self, values: Float[np.ndarray, " n"]) -> Any:
        from scipy.sparse import csr_array

        evidence = self._evidence
        rows = self._kept & ~evidence.steps.ends
        at = evidence.pairs[rows], evidence.steps.successors[rows]
        shape = len(evidence.origins), evidence.n_states
        return csr_array((values[rows] * self._shares[at[0]], at), shape)
