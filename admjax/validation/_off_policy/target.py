"""The policy that is judged, lined up with the states and actions of a log."""

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ...core import FiniteProblem, TablePolicy, TimedPolicy
from ...core._errors import is_distribution
from ...core._interfaces import as_agent
from ...mdps._model import as_table
from ...models._labels import by_field
from ...models._mdp import refuse_huge_sparse
from ...models._records import Steps, finder, listed_columns, quoted

_BY_LABEL = (
    "Pass model=, the MDP whose indices it uses, such as the one that from_log gave. Or give the "
    "policy by label, as {state: action} or to_frame(mdp, solution)."
)
TWO_READINGS = (
    "The log's numbers do not run 0, 1, 2, ..., so the policy could go by them or by the indices "
    f"of the log's fitted model. {_BY_LABEL}"
)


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


def as_target(policy: Any, steps: Steps, model: FiniteProblem | None) -> Target:
    """A mapping or a frame goes by label, and a table by the model's indices or the log's."""
    own = np.arange(len(steps.states)), np.arange(len(steps.actions))
    # A pandas Series is a mapping too.
    if _is_frame(policy) or hasattr(policy, "items"):
        rules = _rules(listed_columns(policy), steps) if _is_frame(policy) else [policy]
        tables, actions = _tabulated(rules, steps)
        return Target(tables, *own, actions)
    if model is not None:
        policy = as_table(model, policy)
    elif not isinstance(policy := as_agent(policy), TablePolicy | TimedPolicy):
        raise ValueError(f"A policy that is no table must be listed state by state. {_BY_LABEL}")
    timed = isinstance(policy, TimedPolicy)
    tables = np.asarray(getattr(policy, "table", policy))
    tables = _counted(tables, steps) if timed else tables[None]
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


def _is_frame(policy: Any) -> bool:
    """A dict of columns has a list under "action", where a policy would have one action."""
    if isinstance(policy, Mapping):
        return isinstance(policy.get("action"), np.ndarray | list)
    return hasattr(policy, "columns")


def _as_indices(kind: str, labels: Sequence[Any], count: int) -> Int[np.ndarray, " n"]:
    for label in labels:
        if not (isinstance(label, int) and 0 <= label < count):
            raise ValueError(
                f"The log has the {kind} {quoted(label)}, which is no index of the policy's table. "
                + _BY_LABEL
            )
    return np.array(labels, int)


def _counted(by_step: Any, steps: Steps) -> Any:
    if len(by_step) < steps.horizon:
        raise ValueError(
            f"The policy covers {len(by_step)} steps, but {steps.horizon} are counted."
        )
    return by_step[: steps.horizon]


def _states(columns: dict[Any, list[Any]], steps: Steps) -> list[Any]:
    """The state of each row. A column holds the whole labels if some are not records."""
    fields = [f"state.{x}" if f"state.{x}" in columns else x for x in by_field(steps.states)]
    whole = "label" if "state" in fields else "state"
    for name in (*(fields or [whole]), "action"):
        if name not in columns:
            hint = " If the log holds indices, pass model=." * (name == "state")
            raise ValueError(f"The policy has no column named {name}, only {list(columns)}.{hint}")
    states = [*zip(*(columns[x] for x in fields), strict=True)] if fields else columns[whole]
    if fields and whole in columns:
        states = [
            x if None in parts else parts for parts, x in zip(states, columns[whole], strict=True)
        ]
    if len(set(states)) < len(states):
        twice = collections.Counter(states).most_common(1)[0][0]
        raise ValueError(f"The policy has more than one row for the state {quoted(twice)}.")
    return states


def _rules(columns: dict[Any, list[Any]], steps: Steps) -> list[dict[Any, Any]]:
    """A mapping for each step, from the columns that `to_frame` gives a solution."""
    states, rules = _states(columns, steps), []
    while f"action{(suffix := f'_{len(rules)}' * bool(rules))}" in columns:
        prefix, choices = f"probability{suffix}.", columns[f"action{suffix}"]
        shares = {x[len(prefix) :]: at for x, at in columns.items() if str(x).startswith(prefix)}
        if shares:
            choices = [
                dict(zip(shares, row, strict=True)) for row in zip(*shares.values(), strict=True)
            ]
        rules.append(dict(zip(states, choices, strict=True)))
    return _counted(rules, steps) if len(rules) > 1 else rules


def _tabulated(rules: list[Any], steps: Steps) -> tuple[np.ndarray, list[Hashable]]:
    """A table for each mapping, and the log's actions followed by any others that they take."""
    state_of, action_of = finder(steps.states), finder(steps.actions)
    others: dict[Hashable, int] = {}
    chances: dict[tuple[int, int, int], float] = collections.defaultdict(float)
    for step, (state, choice) in ((t, x) for t, rule in enumerate(rules) for x in rule.items()):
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
            chances[step, row, column] += share
    actions = [*steps.actions, *others]
    refuse_huge_sparse(len(rules) * len(steps.states), len(actions))
    table = np.zeros((len(rules), len(steps.states), len(actions)))
    for at, share in chances.items():
        table[at] = share
    return table, actions
