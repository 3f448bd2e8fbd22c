"""The picture that suits each kind of solution."""

import itertools
import math
from typing import Any

import numpy as np

from .. import games, mdps, networks
from ..core import FiniteProblem
from ..models import (
    POMG,
    DecisionNetwork,
    DiscreteMDP,
    DiscretePOMDP,
    MarkovGame,
    Records,
    SimpleGame,
    SparseMDP,
)
from ..pomdps._policies import PolicyGraph
from ..problems._collision import CollisionAvoidance
from ..problems._episodic import is_taxi
from ..problems._stocks.savings import Savings
from . import _checks as checks
from . import _style as style
from ._board import grid_of
from ._fields import fields
from ._graphs import controller
from ._pomdps import alpha_vectors, bounds
from ._records import fields_of
from ._style import Axes
from ._surfaces import advisories
from ._values import policy_table, state_axes, values

_MOST_ROWS = 30


def solution(model: Any, solution: Any, *, ax: Axes | None = None) -> Axes:
    """The picture that suits what `admjax.solve` returned for this model."""
    match model, solution:
        case DecisionNetwork(), networks.Decision():
            return _utilities(ax, model, solution)
        case DiscretePOMDP(), _ if isinstance(checks.policy_of(solution), PolicyGraph):
            return controller(model, solution, ax=ax)
        case DiscretePOMDP(n_states=2), _:
            return alpha_vectors(model, solution, ax=ax)
        case DiscretePOMDP(), _:
            return bounds(solution, ax=ax)
        case SimpleGame(), games.Solution():
            return _strategies(ax, model, solution)
        case MarkovGame(), games.TabularSolution():
            return _player_values(ax, model, solution)
        case POMG(), games.Solution() | games.TeamSolution():
            return controller(model, solution, ax=ax)
        case CollisionAvoidance(), mdps.Solution():
            return advisories(model, solution, ax=ax)
        case Savings(), mdps.Solution():
            return _saving(ax, model, solution)
        case DiscreteMDP(n_states=1) | SparseMDP(n_states=1), mdps.Solution():
            return _arms(ax, model)
        case FiniteProblem(), mdps.Solution() if _reads_by_field(model):
            return fields(model, solution, ax=ax)
        case FiniteProblem(), mdps.Solution():
            return values(model, solution, ax=ax)
        case _, mdps.QuadraticSolution():
            return _gains(ax, solution)
    raise TypeError(
        f"There is no standard picture of a {type(solution).__name__} for a {type(model).__name__}."
    )


def _reads_by_field(model: Any) -> bool:
    """Whether a slice through the states says more than a map or a chart of them all."""
    if grid_of(model) or is_taxi(model):
        return False
    if len(model.states) <= _MOST_ROWS and not isinstance(model.states, Records):
        return False
    sizes = [len(own) for own, _ in fields_of(model).values()]
    # If few combinations are states, a slice is mostly gaps.
    return len(sizes) > 1 and math.prod(sizes) <= 10 * len(model.states)


def _require_sizes(found: list[int], wanted: list[int], kind: str) -> None:
    if found != wanted:
        raise ValueError(f"The solution is for {found} {kind}, but the game has {wanted}.")


def _utilities(ax: Axes | None, network: DecisionNetwork, solution: Any) -> Axes:
    labels = [network._structure.labels[at] for at in network._decisions]
    table = checks.finite("expected_utilities", solution.expected_utilities, len(labels))
    utilities = table.ravel()
    choices = [", ".join(map(str, choice)) for choice in itertools.product(*labels)]
    names = ", ".join(str(network.variables[at]) for at in network._decisions)
    return _ranked(ax, choices, utilities, "Expected utility", names)


def _arms(ax: Axes | None, mdp: Any) -> Axes:
    """With one state, the actions differ only in what they pay."""
    checks.require_one(mdp)
    offered = np.flatnonzero(np.asarray(mdp.available(np.int32(0)))).tolist()
    rewards = checks.finite("R", np.asarray(mdp.R)[0, offered], 1)
    return _ranked(ax, [mdp.actions[at] for at in offered], rewards, "Expected reward", "Action")


def _ranked(ax: Axes | None, choices: list, utilities: np.ndarray, xlabel: str, names: str) -> Axes:
    """A bar for each choice, or for the best of many."""
    shown = np.sort(np.argsort(-utilities, kind="stable")[:_MOST_ROWS])
    part = f" (the best {len(shown)})" if len(shown) < len(choices) else ""
    ax = style.rows(ax, [choices[at] for at in shown], xlabel, names + part)
    shades = [style.GREY] * len(shown)
    shades[utilities[shown].argmax()] = style.BLUE
    ax.bar_label(ax.barh(range(len(shown)), utilities[shown], 0.6, color=shades), fmt=" %.4g ")
    ax.margins(x=0.15)
    style.legend(ax, [(style.swatch(style.BLUE), "Best")], beside=True)
    return ax


def _saving(ax: Axes | None, household: Savings, solution: Any) -> Axes:
    """What the household adds to its assets, on its highest, middle and lowest income."""
    checks.require_one(household)
    assets, incomes = np.asarray(household.assets), np.asarray(household.incomes)
    table = policy_table(household, solution)
    kept = (assets[table] if table.ndim == 1 else table @ assets).reshape(len(assets), -1)
    ax, named = style.axes(ax), []
    ax.axhline(0, color=style.GREY, lw=0.8)
    for index, at in enumerate(dict.fromkeys((len(incomes) - 1, len(incomes) // 2, 0))):
        (line,) = ax.plot(assets, kept[:, at] - assets, color=style.colour(index))
        named.append((line, f"{incomes[at]:.3g}"))
    style.legend(ax, named, beside=True, title="Income")
    return style.name_axes(ax, "Assets", "Change in assets")


def _strategies(ax: Axes | None, game: SimpleGame, solution: Any) -> Axes:
    """Bars side by side for the actions that players share. Of many, those that are used."""
    policy = [checks.finite("policy", own, 1) for own in solution.policy]
    _require_sizes([*map(len, policy)], [*map(len, game.actions)], "actions")
    mixtures = [dict(zip(*own, strict=True)) for own in zip(game.actions, policy, strict=True)]
    actions = list(dict.fromkeys(itertools.chain(*mixtures)))
    if many := len(actions) > 12:
        actions = [action for action in actions if any(own.get(action) for own in mixtures)]
    ylabel = "Action (of those used)" if many else "Action"
    ax, named = style.rows(ax, actions, "Probability", ylabel, 0.25 * len(mixtures)), []
    # Digits below the rounding of the rewards would show a zero as 1e-16.
    rewards = np.asarray(game.R)
    noise = 100 * np.finfo(rewards.dtype).eps * abs(rewards).max()
    worth = [0 if abs(value) < noise else value for value in np.asarray(solution.value).tolist()]
    thickness = 0.8 / len(mixtures)
    for at, own in enumerate(mixtures):
        rows = [row for row, action in enumerate(actions) if action in own]
        places = np.array(rows) - 0.4 + (at + 0.5) * thickness
        chances = [own[actions[row]] for row in rows]
        bars = ax.barh(places, chances, thickness, color=style.colour(at))
        ax.bar_label(bars, fmt=" %.3g", size=8)
        named.append((bars[0], f"{game.players[at]}: value {worth[at]:z.4g}"))
    ax.set_xlim(0, 1.08)
    style.legend(ax, named, beside=True, title="Player")
    return ax


def _player_values(ax: Axes | None, game: MarkovGame, solution: Any) -> Axes:
    U, states = checks.numbers("U", solution.U, 2), np.arange(len(game.states))
    _require_sizes([*U.shape], [len(game.players), len(states)], "players and states")
    if len(states) > _MOST_ROWS and _reads_by_field(game):
        return fields(game, U[0], label=f"Value to {game.players[0]}", ax=ax)
    (ax, few), named = state_axes(ax, game, style.with_gaps("Value", U)), []
    for at, (player, own) in enumerate(zip(game.players, U, strict=True)):
        # Hollow marks of different shapes stay visible where players' values are equal.
        look: Any = {"color": style.colour(at), "marker": style.marker(at), "fillstyle": "none"}
        points = (own, states) if few else (states, own)
        named.append((ax.plot(*points, linestyle="", ms=7 if few else 4, **look)[0], player))
    style.legend(ax, named, beside=True, title="Player")
    return ax


def _gains(ax: Axes | None, solution: "mdps.QuadraticSolution") -> Axes:
    """The first action `L s`: a line for one state and one action, and else the entries of `L`."""
    L, ax = checks.finite("L", solution.L, 2), style.axes(ax)
    if L.shape == (1, 1):
        ax.plot([-1, 1], [-L.item(), L.item()], color=style.BLUE)
        ax.set_title(f"action = {L.item():z.4g} \N{MULTIPLICATION SIGN} state", size="medium")
        ax.grid(color=style.PALE)
        return style.name_axes(ax, "State", "First action")
    reach = abs(L).max() or 1
    style.colour_bar(ax, ax.imshow(L, cmap="RdBu", vmin=-reach, vmax=reach), "Gain L")
    from ._artists import ScaledText

    for (row, column), gain in np.ndenumerate(L) if max(L.shape) <= 12 else ():
        ink = "white" if abs(gain) > 0.6 * reach else "black"
        ScaledText(ax, (column, row), f"{gain:z.3g}", 0.2, color=ink)
    style.whole_ticks(ax.xaxis)
    style.whole_ticks(ax.yaxis)
    return style.name_axes(ax, "State coordinate", "Action coordinate")
