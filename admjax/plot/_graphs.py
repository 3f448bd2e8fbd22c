"""Networks, controllers and plans as graphs."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .. import networks
from ..models import POMG, BayesNet, DecisionNetwork, DiscretePOMDP
from ..models._network import Graph, listed
from ..pomdps._policies import END, PolicyGraph, is_random
from . import _checks as checks
from . import _style as style
from ._diagram import Arrow, Node, diagram
from ._style import Axes

_MOST_VARIABLES, _MOST_ARCS = 250, 500
_MOST_NODES, _MOST_LINKS, _MOST_OBSERVATIONS = 40, 160, 16
_LEAST_CHANCE = 0.01


def network(network: Any, *, ax: Axes | None = None) -> Axes:
    """A network's graph, with parents above. A decision is a box, and a utility a diamond.

    Args:
        network: A `BayesNet`, a `DecisionNetwork`, an `EquivalenceClass`, or `{child: parents}`.
    """
    plain: list[Any] = []
    if isinstance(network, BayesNet):
        parents = network.parents
    elif isinstance(network, Mapping):
        names = [*network, *(parent for own in network.values() for parent in listed(own))]
        parents = Graph.of(network, list(dict.fromkeys(names))).named_parents()
    elif isinstance(network, networks.EquivalenceClass):
        parents, plain = next(network.members()), list(network.undirected)
    else:
        raise TypeError(
            f"network draws a BayesNet or a dict of parents, not {type(network).__name__}."
        )
    index = {name: at for at, name in enumerate(parents)}
    nodes = [Node(style.wrapped(name, 24, 3), style.tint(style.BLUE, 0.18)) for name in parents]
    arrows = [
        Arrow(index[parent], index[child], directed={parent, child} not in plain)
        for child, own in parents.items()
        for parent in own
    ]
    if not 0 < len(nodes) <= _MOST_VARIABLES or len(arrows) > _MOST_ARCS:
        raise ValueError(
            f"A picture holds 1 to {_MOST_VARIABLES} variables and at most {_MOST_ARCS} arcs, but "
            f"the network has {len(nodes)} and {len(arrows)}. Pass a part of its parents."
        )
    order = [index[name] for name in graphlib.TopologicalSorter(parents).static_order()]
    if isinstance(network, DecisionNetwork):
        for at in network._decisions:
            nodes[at] = Node(nodes[at].text, style.tint(style.ORANGE, 0.4), "box")
        for scope in network._scopes:
            arrows += [Arrow(at, len(nodes)) for at in scope]
            order.append(len(nodes))
            nodes.append(Node("utility", style.tint(style.GREEN, 0.3), "diamond"))
    return diagram(ax, nodes, arrows, order)


def controller(problem: DiscretePOMDP | POMG, policy: Any, *, ax: Axes | None = None) -> Axes:
    """A controller or a plan: nodes hold actions, and each observation has a style of arrow.

    Of a large graph the first nodes are drawn, and those that lead further have a dashed outline.
    Chances below 1% are left out.

    Args:
        problem: The POMDP or game that names the actions and observations.
        policy: A `Controller` or a `ConditionalPlan`; in a game, one for each player. A solution
            stands for its policy.
    """
    players, policy = _players(problem, checks.policy_of(policy))
    nodes, arrows, looks, fills, cut = [], [], {}, {}, False
    for (player, actions, observations), own in zip(players, policy, strict=True):
        for name in map(str, observations[:_MOST_OBSERVATIONS]):
            looks.setdefault(name, _look(len(looks)))
        graph = _reached(own, len(actions), len(players))
        arrows.append(Arrow(len(nodes), len(nodes) + 1))
        entry = "start" if player is None else style.wrapped(f"player {player}")
        nodes.append(Node(entry, outline=""))
        index = {node: len(nodes) + at for at, node in enumerate(graph)}
        for node, (chances, links) in graph.items():
            likeliest = fills.setdefault(actions[int(chances.argmax())], len(fills))
            taken = np.flatnonzero(chances >= min(_LEAST_CHANCE, chances.max())).tolist()
            text = "\n".join(
                style.wrapped(f"{actions[a]} {_chance(chances[a])}".strip()) for a in taken
            )
            whole = links.keys() <= index.keys()
            cut |= not whole
            fill = style.tint(style.colour(likeliest + 2), 0.22)
            nodes.append(Node(text, fill, outline="-" if whole else "--"))
            default = _default(links)
            for target in (target for target in links if target in index):
                others = [(None, 1.0)] * (target == default)
                for name, p in others or _reasons(links[target], observations):
                    arrows.append(Arrow(index[node], index[target], looks.get(name), _chance(p)))
    ax = diagram(ax, nodes, arrows, range(len(nodes)))
    from matplotlib.lines import Line2D

    used = [arrow.look for arrow in arrows]
    named = [(Line2D([], [], **look), name) for name, look in looks.items() if look in used]
    if used.count(None) > len(players):
        most = max(len(observations) for *_, observations in players)
        rest = "(some)" if most > _MOST_OBSERVATIONS else "(any other)" if most > 2 else "(any)"
        named.append((Line2D([], [], color="#555555", lw=1.1), rest))
    style.legend(ax, named, beside=True, title="Observation")
    if cut:
        ax.set_title("The first nodes; the dashed ones lead on", size="medium")
    return ax


def _players(problem: Any, policy: Any) -> tuple[list[Any], Sequence[PolicyGraph]]:
    """Each player's name, actions and observations, and their checked graphs."""
    if isinstance(problem, POMG):
        players = list(zip(problem.players, problem.actions, problem.observations, strict=True))
        if not isinstance(policy, tuple | list) or len(policy) != len(players):
            raise ValueError(f"The game needs a policy for each of its {len(players)} players.")
    elif isinstance(problem, DiscretePOMDP):
        players, policy = [(None, problem.actions, problem.observations)], [policy]
    else:
        raise TypeError(
            f"controller needs a DiscretePOMDP or a POMG, not {type(problem).__name__}."
        )
    for (_, actions, observations), own in zip(players, policy, strict=True):
        if not isinstance(own, PolicyGraph):
            raise TypeError(f"Only a Controller or a plan is a graph, not {type(own).__name__}.")
        if own.actions.ndim > 1 + is_random(own.actions):
            raise ValueError(
                f"The policy is a stack of {len(own.actions)}. {checks.ONE_OF_A_BATCH}"
            )
        own._check_fits(len(actions), len(observations), None)
    return players, policy


def _reached(
    policy: PolicyGraph, n_actions: int, players: int
) -> dict[int, tuple[np.ndarray, dict[int, np.ndarray]]]:
    """By node, breadth first: each action's chance, and each successor's by observation."""
    actions, successors = np.asarray(policy.actions), np.asarray(policy.successors)
    graph, level, arrows = {}, [0], 0
    while level and (
        not graph or (len(graph) + len(level) <= _MOST_NODES // players and arrows <= _MOST_LINKS)
    ):
        for node in level:
            chances = actions[node]
            chances = chances if actions.ndim == 2 else 1.0 * (np.arange(n_actions) == chances)
            if successors.ndim == 2:
                targets = np.setdiff1d(successors[node], END).tolist()
                links = {target: 1.0 * (successors[node] == target) for target in targets}
            else:
                mixed = np.einsum("a,aox->xo", chances, successors[node])
                links = {at: row for at, row in enumerate(mixed) if row.max() >= _LEAST_CHANCE}
            graph[node], arrows = (chances, links), arrows + len(links)
        met = (target for node in level for target in graph[node][1])
        level = [node for node in dict.fromkeys(met) if node not in graph]
    return graph


def _default(links: dict[int, np.ndarray]) -> int | None:
    """The successor that several observations share, if one arrow can stand for "any other"."""
    rows = np.array(list(links.values()))
    if not links or not (rows.max(0) == 1).all() or rows.sum(1).max() < 2:
        return None
    return list(links)[rows.sum(1).argmax()]


def _reasons(chances: np.ndarray, observations: Sequence[Any]) -> Iterator[tuple[Any, float]]:
    """The arrows of one link: one for each observation, or one with no name for them all."""
    if len(observations) > _MOST_OBSERVATIONS:
        yield None, 1.0
    elif np.ptp(chances) < _LEAST_CHANCE / 2:
        yield None, chances.mean()
    else:
        for at in np.flatnonzero(chances >= _LEAST_CHANCE).tolist():
            yield str(observations[at]), chances[at]


def _look(index: int) -> dict[str, Any]:
    dashes = style.DASHES[(index + index // len(style.COLOURS)) % len(style.DASHES)]
    return {"color": style.colour(index), "linestyle": dashes, "lw": 1.3}


def _chance(p: float) -> str:
    return "" if p > 0.995 else f"{p:.0%}"
