"""The simple game whose actions are conditional plans (book, sections 26.3 and 26.4)."""

import copy
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from ..._numerics.arrays import to_device
from ..._numerics.ties import tie_share
from ...core._errors import ROW_TOLERANCE
from ...models import POMG, SimpleGame
from ...pomdps import ConditionalPlan
from ...pomdps._exact import Envelope
from .._common.solution import Solution
from .._common.tables import losses
from . import plan_sets as sets
from .host_game import MOST_NUMBERS, HostGame, plan_horizon
from .plan_sets import Plans


@dataclasses.dataclass(frozen=True, eq=False)
class PlanGame:
    """A `POMG` over a horizon, in normal form.

    Attributes:
        game: Each player's action is a plan, and the rewards are the values at the start.
        candidates: For each player, how many plans of each length from 1 were considered.
        survivors: How many of those were kept.
    """

    game: SimpleGame
    candidates: tuple[tuple[int, ...], ...]
    survivors: tuple[tuple[int, ...], ...]
    _plans: list[Plans] = dataclasses.field(repr=False)
    _tables: HostGame = dataclasses.field(repr=False)

    def plan(self, player: int, index: int) -> ConditionalPlan:
        """The plan behind one of a player's actions in `game`."""
        if not 0 <= player < len(self._plans) or not 0 <= index < self.game.n_actions[player]:
            raise ValueError(f"Player {player} has no plan {index}: the game is {self.game}.")
        return sets.as_plan(self._plans[player], int(index))

    def solution(self, strategies: Solution | Sequence[Any]) -> Solution:
        """An answer for `game`, or each player's probabilities of its plans, as one for the `POMG`.

        A player who mixes plans gets a `Controller` that behaves the same.
        """
        given = strategies.policy if isinstance(strategies, Solution) else strategies
        weights = [np.asarray(own, float) for own in given]
        if [own.shape for own in weights] != [(count,) for count in self.game.n_actions] or not all(
            own.min() >= 0 and abs(own.sum() - 1) <= ROW_TOLERANCE for own in weights
        ):
            raise ValueError(f"Give each player a distribution over its plans in {self.game}.")
        weights, R = [own / own.sum() for own in weights], np.asarray(self.game.R)
        value, best = plan_values(R, weights)
        regret, dtype = max((best - value).max(), 0), R.dtype
        policy = tuple(map(sets.as_agent, self._plans, weights, self._tables.n_actions))
        allowed = equilibrium_tolerance(self._tables, self._plans, R, weights)
        settled = to_device((best - value <= allowed).all(), bool)
        steps = to_device(getattr(strategies, "iterations", 0), np.int32)
        return Solution(policy, to_device(value, dtype), to_device(regret, dtype), steps, settled)


def plan_game(game: POMG, *, horizon: int | None = None, prune: bool = True) -> PlanGame:
    """Build plans one step at a time, and value every joint plan. It runs on the host.

    With `prune`, this is dynamic programming: after each step, a plan goes if it is worse than some
    other under every distribution over the state and the others' plans. Ties survive, and so does
    every equilibrium. Plans are in row-major order of (action, subplan for each observation).

    Raises:
        ValueError: If the joint plans would not fit, before their step is begun.

    Example:
        >>> import admjax as adm
        >>> plans = adm.games.plan_game(adm.problems.multicaregiver(), horizon=3)
        >>> plans.candidates[0], plans.survivors[0]
        ((3, 3, 12), (1, 2, 4))
    """
    horizon, tables = plan_horizon(game, horizon), HostGame(game)
    plans, payoffs, candidates = grow_plans(tables, horizon, prune)
    R = np.broadcast_to(payoffs, (game.n_players, *payoffs.shape[1:])).astype(tables.dtype)
    survivors = tuple(tuple(len(layer.actions) for layer in reversed(own)) for own in plans)
    simple = SimpleGame(R, tables.gamma**horizon, players=game.players)
    return PlanGame(simple, tuple(zip(*candidates, strict=True)), survivors, plans, tables)


def plan_values(
    R: Float[np.ndarray, "player ..."], weights: Sequence[Float[np.ndarray, " plan"]]
) -> Float[np.ndarray, "2 player"]:
    """Each player's value under mixed plans, and that of its best listed plan."""
    found = []
    for player, own in enumerate(weights):
        payoffs = np.moveaxis(R[player], player, 0)
        for other in reversed([*weights[:player], *weights[player + 1 :]]):
            payoffs = payoffs @ other
        found.append((payoffs @ own, payoffs.max()))
    return np.transpose(found)


def equilibrium_tolerance(
    tables: HostGame,
    plans: Sequence[Plans],
    R: Float[np.ndarray, "player ..."],
    weights: Sequence[Float[np.ndarray, " plan"]],
) -> Float[np.ndarray, " player"]:
    """The regret that counts as none for each player, when `weights` mix plans that pay `R`.

    It follows what the player has at stake in play, and the rounding of the rewards met there. So
    no offset, unpaid penalty or other player's scale can hide a real gain.
    """
    unsigned, supports = copy.copy(tables), list(map(np.flatnonzero, weights))
    unsigned.R = abs(tables.R)
    met = sets.payoffs(unsigned, list(map(sets.selected, plans, supports)))
    met = np.broadcast_to(met, (len(R), *met.shape[1:]))
    sizes = plan_values(met, list(map(np.take, weights, supports)))[0]
    ties = np.array([tables.tie(size, player) for player, size in enumerate(sizes)])
    # A best response may settle a tie for the lower action at every step.
    ties += len(plans[0]) * tie_share(float) * sizes / 2
    return max(1e-8, 100 * np.finfo(R.dtype).eps) * plan_values(losses(R), weights)[0] + 2 * ties


def grow_plans(
    tables: HostGame, horizon: int, prune: bool
) -> tuple[list[Plans], Float[np.ndarray, "payee ..."], list[list[int]]]:
    """Each player's plans, their joint values at the start, and the candidates at each length."""
    sizes = list(zip(tables.n_actions, tables.n_observations, strict=True))

    def extended(counts: Sequence[int], steps: int) -> list[int]:
        # A count past the limit is refused, so capping the exponent only keeps its digits few.
        counts = [a * n ** min(o, 10**4) for (a, o), n in zip(sizes, counts, strict=False)]
        states = tables.n_states if prune or steps < horizon else 1
        sets.require_joint_plans(counts, len(tables.R) * states)
        return counts

    if not prune:
        counts = [1] * len(sizes)
        for steps in range(1, min(horizon, MOST_NUMBERS.bit_length()) + 1):
            counts = extended(counts, steps)

    values, grown, candidates = sets.no_steps(tables), [], []
    for steps in range(1, horizon + 1):
        candidates.append(extended(values.shape, steps))
        layers = [sets.candidates(*size, n) for size, n in zip(sizes, values.shape, strict=False)]
        at_start = steps == horizon and not prune
        values = sets.backup(tables, layers, values, tables.start if at_start else None)
        if prune:
            kept = _survivors(values, tables.tie(tables.scale(steps)))
            layers, values = list(map(sets.chosen, layers, kept)), values[np.ix_(*kept)]
        grown.append(layers)
    payoffs = values @ tables.start if prune else values[..., 0]
    plans = [list(own) for own in zip(*reversed(grown), strict=True)]
    return plans, np.moveaxis(payoffs, -1, 0), candidates


def _survivors(values: sets.Values, tie: float) -> list[np.ndarray]:
    """The plans left when the players drop dominated ones in turn, until none can."""
    *counts, payees, _ = values.shape
    kept = list(map(np.arange, counts))
    waiting = set(range(len(kept)))
    while waiting:
        waiting.remove(player := min(waiting))
        own = np.moveaxis(values[..., player % payees, :][np.ix_(*kept)], player, 0)
        stays = _undominated(own.reshape(len(own), math.prod(own.shape[1:])), tie)
        if not stays.all():
            kept[player], waiting = kept[player][stays], set(range(len(kept))) - {player}
    return kept


def _undominated(vectors: Float[np.ndarray, "plan k"], tie: float) -> Bool[np.ndarray, " plan"]:
    """Which rows are within `tie` of the best under some distribution over the columns."""
    stays = (vectors >= vectors.max(0) - tie).any(1)
    if stays.all():
        return stays
    # The program holds only the rivals that have proved to matter.
    envelope, rivals = Envelope(vectors), {int(vectors.sum(1).argmax())}
    envelope.add(vectors[min(rivals)])
    for plan, vector in enumerate(vectors):
        while not stays[plan] and (lead := envelope.lead(vector)).most >= -tie:
            heights = vectors @ lead.belief
            stays |= heights >= heights.max() - tie
            if (best := int(heights.argmax())) in rivals:
                stays[plan] = True
            elif not stays[plan]:
                rivals.add(best)
                envelope.add(vectors[best])
    return stays
