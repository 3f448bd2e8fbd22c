"""Reading a `.drn` file as the model whose best value answers a question about it."""

import itertools
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from ..._numerics.arrays import float_dtype
from ...models import DiscretePOMDP, SparseMDP
from ...models._checks import as_flags, checked_discount, checked_start, refuse
from ...models._mdp import MOST_PAIRS, Entries, from_entries, refuse_huge_sparse
from ...models._records import quoted
from .body import Body, Choices, read_body
from .header import read_header
from .missing import without_missing
from .targets import as_name, listing, target_states

_States = Bool[np.ndarray, " s"]


def read_drn(
    text: str,
    *,
    target: Any = None,
    reward: Any = None,
    minimize: Any = False,
    start: Any = None,
    terminal: Any = None,
    **limits: Any,
) -> SparseMDP | DiscretePOMDP:
    """The model, for the keywords of `load`. `limits` are `gamma` and `horizon`."""
    target, reward = as_name("target", target), as_name("reward", reward)
    if not isinstance(minimize, bool | np.bool_):
        raise TypeError(f"minimize must be True or False, not {quoted(minimize)}.")
    header = read_header(text)
    rewards = listing("reward models", header.rewards)
    if reward not in (None, *header.rewards):
        raise ValueError(f"There is no reward model {quoted(reward)}. {rewards}")
    body = read_body(text, header, None if reward is None else header.rewards.index(reward))
    if target is None and (reward is None or not (limits or terminal is not None)):
        raise ValueError(
            "Name the states to reach with target=, and to add up a reward on the way, name it "
            f"with reward=. {listing('labels', itertools.chain(*body.label_sets))} {rewards}"
        )

    hidden, n_states = header.kind == "POMDP", header.n_states
    n_actions = int(body.choices.actions.max()) + 1
    refuse_huge_sparse(n_states, n_actions)
    goal = np.zeros(n_states, bool) if target is None else target_states(body, target)
    ends = goal if terminal is None else goal | as_flags("terminal", terminal, goal.shape)
    first = _start(body, start, hidden)
    choices = _with_every_action(body, ends, n_actions) if hidden else body.choices
    sign, gamma = -1.0 if minimize else 1.0, checked_discount(limits.pop("gamma", 1.0))
    choices = choices.where(~ends[choices.states])
    choices = choices._replace(rewards=0.0 + sign * choices.rewards)
    if reward is not None and target is not None and gamma == 1 and not (limits or hidden):
        choices, lost = without_missing(choices, ends, bool(minimize), n_actions)
        refuse(lost & (first > 0), lambda state: _infinite(state, reward, bool(minimize)))

    entries, mask = _entries(choices, n_actions)
    first, ends = (np.pad(each, (0, len(mask) - n_states)) for each in (first, ends))
    observations = body.observations
    if reward is None:
        if (arrived := goal & (first > 0)).any():
            entries, mask, first, ends = _with_arrival(entries, mask, first, ends, arrived)
            observations = np.append(observations, observations[arrived.argmax()])
        entries = entries._replace(rewards=np.where(goal[entries.successors], sign, 0))
    offered = None if (mask | ends[:, None]).all() else mask
    mdp = from_entries(
        entries, mask.shape, gamma, start=first, terminal=ends, mask=offered, **limits
    )
    return _observed(mdp, observations) if hidden else mdp


def _start(body: Body, start: Any, hidden: bool) -> Float[np.ndarray, " s"]:
    if start is not None:
        return np.asarray(checked_start(start, range(len(body.labels)), float), float)
    if not (initial := body.labelled("init")).any():
        raise ValueError("No state has the label init. Give the first state with start=.")
    if hidden and np.ptp(body.observations[initial]):
        raise ValueError(
            "The initial states differ in their observations, but a DiscretePOMDP has no reading "
            "before its first action. Choose among them with start=."
        )
    return initial / initial.sum()


def _infinite(state: int, reward: str, minimize: bool) -> str:
    which = "every" if minimize else "some"
    return (
        f"From the initial state {state}, {which} policy may miss the target, so the "
        f"{'least' if minimize else 'greatest'} total of {quoted(reward)} is infinite. Leave out "
        "the reward for the chance of reaching the target, or limit the total with horizon= or "
        "gamma < 1."
    )


def _entries(choices: Choices, n_actions: int) -> tuple[Entries, Bool[np.ndarray, "s a"]]:
    """The outcomes, with rewards by state and action, and which actions there are."""
    states, actions, P, rewards = choices
    refuse_huge_sparse(*(shape := (P.shape[1], n_actions)))
    mask, paid, widths = np.zeros(shape, bool), np.zeros(shape), np.diff(P.indptr)
    mask[states, actions], paid[states, actions] = True, rewards
    return Entries(states.repeat(widths), actions.repeat(widths), P.indices, P.data, paid), mask


def _with_arrival(
    entries: Entries, mask: np.ndarray, first: np.ndarray, ends: _States, arrived: _States
) -> tuple[Entries, np.ndarray, np.ndarray, _States]:
    """A terminal state earns nothing, so a start in the target moves to a state just before it."""
    added = np.broadcast_arrays(len(mask), np.arange(mask.shape[1]), arrived.argmax(), 1.0)
    entries = Entries(*map(np.append, entries, added), entries.rewards)  # pyright: ignore[reportCallIssue]
    first = np.append(np.where(arrived, 0, first), first[arrived].sum())
    return (
        entries,
        np.pad(mask, ((0, 1), (0, 0)), constant_values=True),
        first,
        np.append(ends, False),
    )


def _with_every_action(body: Body, ends: _States, n_actions: int) -> Choices:
    """A POMDP offers all its actions everywhere, so a state with fewer repeats its last."""
    counts, live = np.bincount(body.choices.states), np.flatnonzero(~ends)
    _, firsts, groups = np.unique(body.observations[live], return_index=True, return_inverse=True)
    alike = live[firsts[groups]]
    refuse(
        counts[live] != counts[alike],
        lambda at: (
            f"States {alike[at]} and {live[at]} have the same observation, but {counts[alike[at]]} "
            f"and {counts[live[at]]} actions."
        ),
    )
    states, actions = np.divmod(np.arange(len(counts) * n_actions), n_actions)
    rows = (np.cumsum(counts) - counts)[states] + np.minimum(actions, counts[states] - 1)
    if np.diff(body.choices.P.indptr)[rows].sum() > MOST_PAIRS:
        raise ValueError(f"With every action, the outcomes are past the limit of {MOST_PAIRS:.0e}.")
    return body.choices.where(rows)._replace(actions=actions)


def _observed(mdp: SparseMDP, observations: Int[np.ndarray, " s"]) -> DiscretePOMDP:
    seen, index = np.unique(observations, return_inverse=True)
    shape = mdp.n_actions, mdp.n_states, len(seen)
    if np.prod(shape, dtype=float) > MOST_PAIRS:
        raise ValueError(
            f"{shape[1]} states, {shape[0]} actions and {shape[2]} observations are past the limit "
            f"of {MOST_PAIRS:.0e} for their product."
        )
    sensor = (index[:, None] == np.arange(len(seen))).astype(float_dtype())
    labels = range(len(seen)) if seen[-1] < len(seen) else seen
    return DiscretePOMDP(mdp=mdp, O=np.broadcast_to(sensor, shape), observations=labels)
