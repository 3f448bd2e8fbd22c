"""Storm's rule that a policy which may miss the target has an infinite total.

To the solvers, a loop that pays nothing is a fine place to stay. So the rule is built into the
model. A state whose optimum is infinite becomes a dead end. When the total is minimised, the
other states lose their free loops, but keep all that those lead to.
"""

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse

from ...models._host import end_component_labels, reached_from
from .body import Choices

_States = Bool[np.ndarray, " s"]


def without_missing(
    choices: Choices, ends: _States, minimize: bool, n_actions: int
) -> tuple[Choices, _States]:
    """Choices whose best total is Storm's, and the states for which that is infinite.

    Args:
        choices: Those of the states that are not `ends`. The result may have further states.
    """
    repeatable = end_component_labels(choices.states, choices.P) >= 0
    if not repeatable.any():
        return choices, np.zeros_like(ends)
    lost = _never_sure(choices, ends) if minimize else _may_miss(choices, repeatable)
    doomed = lost[choices.states]
    choices = _redirected(choices, doomed, choices.states[doomed])
    choices = choices._replace(rewards=np.where(doomed, -1, choices.rewards))
    free, loops = repeatable & (choices.rewards == 0), np.full(len(doomed), -1)
    loops[free] = end_component_labels(choices.states[free], choices.P[free])
    return _without_loops(choices, loops, n_actions) if (loops >= 0).any() else choices, lost


def _may_miss(choices: Choices, repeatable: Bool[np.ndarray, " n"]) -> _States:
    """The states from which some policy may go on for ever."""
    (rows, successors), count = choices.P.tocoo().coords, choices.P.shape[1]
    backward = np.ones(len(rows)), (successors, choices.states[rows])
    looping = np.bincount(choices.states[repeatable], minlength=count) > 0
    return reached_from(sparse.csr_array(backward, (count, count)), looping)


def _never_sure(choices: Choices, ends: _States) -> _States:
    """The states from which no policy is sure to end.

    Let every end lead to a hub, which may lead anywhere. The other states share its end component.
    """
    hub, exits = len(ends), np.flatnonzero(ends)
    states = np.concatenate([choices.states, exits, np.full(hub, hub)])
    added = _certain(np.append(np.full(len(exits), hub), np.arange(hub)), hub + 1)
    labels = end_component_labels(states, sparse.vstack([_widened(choices.P, hub + 1), added]))
    sure = states[(labels >= 0) & (labels == labels[-hub:].max())]
    return np.bincount(sure, minlength=hub + 1)[:hub] == 0


def _without_loops(choices: Choices, loops: Int[np.ndarray, " n"], n_actions: int) -> Choices:
    """A policy can go anywhere in a free loop, so it may as well pick a way out at once.

    The loop's own actions lead to added states, which form a tree whose leaves offer each way out.
    A loop of one state needs only to lose those actions. `loops` labels them, and is else -1.
    """
    count, inside = choices.P.shape[1], loops >= 0
    loop_of = np.full(count, -1)
    loop_of[choices.states[inside]] = np.unique(loops[inside], return_inverse=True)[1]
    sizes, own = np.bincount(loop_of[loop_of >= 0]), loop_of[choices.states]
    shared = (own >= 0) & (sizes[own] > 1)
    exits = np.flatnonzero(shared & ~inside)
    exits = exits[np.argsort(own[exits], kind="stable")]

    level, owners, levels, roots = choices.where(exits), own[exits], [], np.zeros(len(sizes), int)
    while len(owners):
        actions = (np.arange(len(owners)) - np.searchsorted(owners, owners)) % n_actions
        nodes = count + np.cumsum(actions == 0) - 1
        levels.append(level._replace(states=nodes, actions=actions))
        count, nodes, owners = nodes[-1] + 1, nodes[actions == 0], owners[actions == 0]
        roots[owners] = nodes
        several = np.bincount(owners)[owners] > 1
        nodes, owners = nodes[several], owners[several]
        level = Choices(nodes, nodes, _certain(nodes, count), np.zeros(len(nodes)))

    parts = [part._replace(P=_widened(part.P, count)) for part in (choices, *levels)]
    parts[0] = _redirected(parts[0], inside, roots[own[inside]]).where(shared | ~inside)
    states, actions, P, rewards = zip(*parts, strict=True)
    return Choices(np.hstack(states), np.hstack(actions), sparse.vstack(P), np.hstack(rewards))


def _redirected(choices: Choices, which: Bool[np.ndarray, " n"], to: np.ndarray) -> Choices:
    """With these choices leading for certain `to` other states."""
    moves = sparse.csr_array((np.ones(len(to)), (np.flatnonzero(which), to)), choices.P.shape)
    return choices._replace(P=sparse.diags_array(1.0 * ~which).tocsr() @ choices.P + moves)


def _certain(successors: np.ndarray, n_states: int) -> sparse.csr_array:
    count = len(successors)
    return sparse.csr_array((np.ones(count), successors, np.arange(count + 1)), (count, n_states))


def _widened(P: sparse.csr_array, n_states: int) -> sparse.csr_array:
    return sparse.csr_array((P.data, P.indices, P.indptr), (len(P.indptr) - 1, n_states))
