"""The policy that is judged, lined up with the states and actions of a log."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ...core import FiniteProblem, TablePolicy, TimedPolicy
from ...core._errors import is_distribution
from ...core._interfaces import as_agent
from ...mdps._model import as_table
from ...models._mdp import refuse_huge_sparse
from ...models._records import Steps, finder, quoted

_BY_LABEL = "Pass model=, the MDP whose indices it uses, or give the policy as {state: action}."


@dataclasses.dataclass(frozen=True)
class Target:
    """A policy's tables by step; just one if it does not change.

    Attributes:
        rows, columns: The policy's index of each state and action of the log.
        actions: The labels of the policy's actions.
        in_doubt: Whether its indices may be those of the log's fitted model, which are others.
    """

    tables: Int[np.ndarray, "t s"] | Float[np.ndarray, "t s a"]
    rows: Int[np.ndarray, " logged"]
    columns: Int[np.ndarray, " logged"]
    actions: Sequence[Hashable]
    in_doubt: bool = False

    def at(self, step: int) -> Float[np.ndarray, "logged a"]:
        """The chance of each of its actions in each state of the log; all 0 if it gives none."""
        table = self.tables[step][self.rows]
        if table.ndim == 1:
            return 1.0 * np.equal.outer(table, np.arange(len(self.actions)))
        table = table.astype(float)
        return table / np.maximum(table.sum(1, keepdims=True), 0.5)

    def refuse_two_readings(self) -> None:
        if self.in_doubt:
            raise ValueError(
                "The log's numbers do not run 0, 1, 2, ..., so the policy could go by them "
                f"or by the indices of the log's fitted model. {_BY_LABEL}"
            )


def as_target(policy: Any, steps: Steps, model: FiniteProblem | None) -> Target:
    """A mapping goes by label, and a table by the model's indices or else by the log's numbers."""
    own = np.arange(len(steps.states)), np.arange(len(steps.actions))
    if hasattr(policy, "columns"):
        raise TypeError("The policy is a data frame. Zip two of its columns into {state: action}.")
    # A pandas Series is a mapping too.
    if hasattr(policy, "items"):
        table, actions = _tabulated(policy, steps)
        return Target(table[None], *own, actions)
    if model is not None:
        policy = as_table(model, policy)
    elif not isinstance(policy := as_agent(policy), TablePolicy | TimedPolicy):
        raise ValueError(f"A policy that is no table must be listed state by state. {_BY_LABEL}")
    timed = isinstance(policy, TimedPolicy)
    tables = np.asarray(getattr(policy, "table", policy))
    tables = tables[: steps.horizon] if timed else tables[None]
    if timed and len(tables) < steps.horizon:
        raise ValueError(f"The policy covers {len(tables)} steps, but {steps.horizon} are counted.")
    if model is not None:
        return Target(tables, *own, steps.actions)

    random = tables.ndim == 3
    rows = _as_indices("state", steps.states, tables.shape[1])
    columns = _as_indices("action", steps.actions, tables.shape[2] if random else 2**31)
    count = tables.shape[2] if random else int(max(tables.max(), columns.max())) + 1
    refuse_huge_sparse(len(rows), count)
    # The fitted model has a further state if an episode ends where others go on.
    last = steps.successors[steps.ends]
    fitted = len(rows) + bool(np.isin(last, [-1, *np.unique(steps.origins)]).any())
    fits = count == len(columns) if random else tables.max() < len(columns)
    differs = (rows != own[0]).any() or (columns != own[1])[
        : tables.max() + 1 if not random else None
    ].any()
    return Target(
        tables, rows, columns, range(count), tables.shape[1] == fitted and fits and differs
    )


def _as_indices(kind: str, labels: Sequence[Any], count: int) -> Int[np.ndarray, " n"]:
    for label in labels:
        if not (isinstance(label, int) and 0 <= label < count):
            raise ValueError(
                f"The log has the {kind} {quoted(label)}, which is no index of the policy's table. "
                + _BY_LABEL
            )
    return np.array(labels, int)


def _tabulated(policy: Any, steps: Steps) -> tuple[np.ndarray, list[Hashable]]:
    """The table of a mapping, and the log's actions followed by any others that it takes."""
    state_of, action_of = finder(steps.states), finder(steps.actions)
    others: dict[Hashable, int] = {}
    chances: dict[tuple[int, int], float] = {}
    for state, choice in policy.items():
        shares = choice if isinstance(choice, Mapping) else {choice: 1.0}
        if not shares or not is_distribution(np.array(list(shares.values()), float)):
            raise ValueError(
                f"The policy's probabilities at state {quoted(state)} must be non-negative and sum "
                f"to 1, but they are {quoted(choice)}."
            )
        if (row := state_of(state)) is None:
            continue
        for action, share in shares.items():
            if (column := action_of(action)) is None:
                column = others.setdefault(action, len(steps.actions) + len(others))
            chances[row, column] = chances.get((row, column), 0) + share
    actions = [*steps.actions, *others]
    refuse_huge_sparse(len(steps.states), len(actions))
    table = np.zeros((len(steps.states), len(actions)))
    for at, share in chances.items():
        table[at] = share
    return table, actions
