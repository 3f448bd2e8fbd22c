"""The `.dpomdp` format of the MADP toolbox: Cassandra's, by lines and for many agents."""

import bisect
import functools
import itertools
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from ...models import DecPOMDP
from ...models._game import player_axes
from ...models._labels import Axes
from .._pomdp.rules import ALL, EACH, SAME
from .._pomdp.statements import FIELDS, MOST_ENTRIES, Statements
from .._pomdp.tables import in_full, read_tables
from .._pomdp.writer import declare, statements
from .._text.notes import Notes, NoteWriter
from .._text.words import is_integer
from .._text.writing import decimals, require_at_most, require_kind, require_valid

MOST_AGENTS = 12


def read_dpomdp(text: str, keywords: dict[str, Any]) -> DecPOMDP:
    """The team in a file. A reward that depends on the outcome becomes its mean."""
    if "terminal" in keywords:
        raise ValueError("A DecPOMDP has no terminal states.")
    file, notes = _TeamStatements(text), Notes(text, "#")
    states = notes.labels(["state"], file.labels["state"])
    given = {"gamma": file.gamma, "start": file.start, "horizon": notes.horizon()} | keywords
    given |= {"states": states, "players": notes.labels(["agent"], file.agents)}
    for kind, lines in file.own.items():
        pairs = zip(file.agents, lines, strict=True)
        given[f"{kind}s"] = [notes.labels([kind, str(agent)], names) for agent, names in pairs]
    notes.finish()

    entries, sensor = read_tables(file)
    rows = (len(states), *file.tables["T"].shape[:-2])
    T, R = in_full(entries, entries.probs, rows[0], math.prod(rows[1:])), entries.rewards
    if R.ndim == 1:
        pairs = entries.states * T.shape[1] + entries.actions
        # Rows may miss 1 by their rounding.
        R = np.bincount(pairs, R * (entries.probs / np.bincount(pairs, entries.probs)[pairs]))
    O = np.asarray(sensor).reshape(file.tables["O"].shape)
    return DecPOMDP(T.reshape(*rows, -1), R.reshape(rows), O, **given)


def dpomdp_lines(team: Any) -> Iterator[str]:
    """The file of a team, in the order that MADP needs and with no empty line."""
    require_kind(".dpomdp", team, isinstance(team, DecPOMDP), "a DecPOMDP")
    require_at_most(MOST_AGENTS, team.n_players, "agents")
    size = max(team.n_states**2 * math.prod(team.n_actions), team.O.size)
    require_at_most(MOST_ENTRIES, size, "entries in the whole of T or O")
    require_valid(team)
    notes = NoteWriter()
    if team.horizon is not None:
        notes.add("horizon", team.horizon)
    agents, players = declare(notes, ["agent"], team.players)
    states_line, states = declare(notes, ["state"], team.states)
    own = {
        kind: [declare(notes, [kind, name], x) for name, x in zip(players, labels, strict=True)]
        for kind, labels in (("action", team.actions), ("observation", team.observations))
    }

    yield from notes.lines("# ")
    yield from (f"agents: {agents}", f"discount: {decimals([team.gamma])[0]}", "values: reward")
    yield from (f"states: {states_line}", "start:", " ".join(decimals(team.start)))
    for kind, declared in own.items():
        yield from (f"{kind}s:", *(declaration for declaration, _ in declared))
    actions, observations = ([names for _, names in declared] for declared in own.values())
    joint = " ".join(["{}"] * team.n_players)
    T, R = (np.moveaxis(x, 0, team.n_players) for x in (np.asarray(team.T), np.asarray(team.R)[0]))
    yield from statements(f"T: {joint} : {{}} : {{}} : {{}}", [*actions, states, states], T)
    seen = [*actions, states, *observations]
    yield from statements(f"O: {joint} : {{}} : {joint} : {{}}", seen, team.O)
    yield from statements(f"R: {joint} : {{}} : * : * : {{}}", [*actions, states], R)


class _TeamStatements(Statements):
    """What a file says. Its tables have an axis for each agent's action and observation."""

    def __init__(self, text: str) -> None:
        self.agents: Sequence[Hashable] = ()
        self.own: dict[str, list[Sequence[Hashable]]] = {}
        super().__init__(text)

    @functools.cached_property
    def _line_ends(self) -> list[int]:
        """How many tokens there are up to the end of each line."""
        starts = [match.start() for match in self.tokens.token.finditer(self.tokens.text)]
        breaks = [match.start() for match in re.finditer("\n", self.tokens.text)]
        return [*np.searchsorted(starts, breaks).tolist(), len(starts)]

    def _line_end(self, at: int) -> int:
        """The position just past the last token on the line of token `at`."""
        line = bisect.bisect_right(self._line_ends, at)
        return self._line_ends[min(line, len(self._line_ends) - 1)]

    def _setting(self) -> None:
        tokens = self.tokens
        if not tokens.skip("agents"):
            return super()._setting()
        tokens.expect("':' after 'agents'", ":")
        if self.agents:
            raise tokens.error("Declare the agents once.")
        names = slice(tokens.at, tokens.at + self._own_length())
        tokens.words[names] = [word.removesuffix(",") or word for word in tokens.words[names]]
        self.agents = tokens.labels("agents", names.stop - names.start)
        if len(self.agents) > MOST_AGENTS:
            raise tokens.error(f"{len(self.agents):,} agents are past the limit of {MOST_AGENTS}.")

    def _declare(self, keyword: str) -> None:
        tokens, kind = self.tokens, keyword.removesuffix("s")
        if kind == "state":
            super()._declare(keyword)
        elif kind in self.own:
            raise tokens.error(f"Declare the {keyword} once.")
        elif not self.agents:
            raise tokens.error("There is no 'agents:' line up to here.")
        else:
            end, lines = tokens.at + self._list_length(), []
            while tokens.at < end:
                count = min(self._line_end(tokens.at), end) - tokens.at
                lines.append(tokens.labels(keyword, count))
            if len(lines) != len(self.agents):
                raise tokens.error(
                    f"The {keyword} take one line for each of the {len(self.agents)} agents, "
                    f"not {len(lines)}."
                )
            self.own[kind] = lines
        states = len(self.labels.get("state", "?"))
        actions, seen = (
            math.prod(map(len, self.own.get(k, ()))) for k in ("action", "observation")
        )
        if (entries := actions * states * max(states, seen)) > MOST_ENTRIES:
            raise tokens.error(
                f"With these {keyword} a table has at least {entries:,} entries, past the limit "
                f"of {MOST_ENTRIES:,}."
            )

    def _fields(self) -> dict[str, Axes]:
        self._require("state")
        for kind in ("action", "observation"):
            if kind not in self.own:
                raise self.tokens.error(f"There is no '{kind}s:' line up to here.")
        fields = {kind: player_axes(kind, lines) for kind, lines in self.own.items()}
        return fields | {kind: [(kind, self.labels["state"])] for kind in ("state", "next state")}

    def _entries(self, name: str) -> None:
        """One entry, row or matrix. The first line holds the indices, each ended by a colon."""
        tokens, rules, kinds = self.tokens, self.tables[name], list(FIELDS[name])
        end, head = self._line_end(tokens.at - 1), []
        while kinds and tokens.at < end:
            # No field is longer than this, and a whole file may be on one line.
            rest = tokens.words[tokens.at : min(end, tokens.at + 4 * MOST_AGENTS)]
            if head and ":" not in rest and rest[0].lower() in ("uniform", "identity"):
                break
            head += self._field(name, kinds.pop(0), [*rest, ":"].index(":"))
            tokens.skip(":")
        at, free = tokens.at, len(rules.shape) - len(head)
        if len(kinds) > 2:
            raise tokens.error(f"Expected the {kinds[0]} on this line. {_form(name)}")
        if free and name != "R" and tokens.skip("uniform"):
            columns = math.prod(len(labels) for _, labels in self.fields[kinds[-1]])
            rules.add(head + [ALL] * free, [1 / columns], at)
        elif free == 2 and name == "T" and tokens.skip("identity"):
            rules.add([*head, ALL, ALL], [0], at)
            rules.add([*head, ALL, SAME], [1], at)
        else:
            rules.add(head + [EACH] * free, tokens.numbers(math.prod(rules.shape[len(head) :])), at)

    def _field(self, name: str, kind: str, width: int) -> list[int]:
        """An index for each agent, from one word each, a joint index, or one wildcard for all."""
        tokens, axes = self.tokens, self.fields[kind]
        if width == len(axes):
            return list(itertools.starmap(tokens.index, axes))
        if width == 1 and (tokens.peek() == "*" or is_integer(tokens.peek())):
            shape = [len(labels) for _, labels in axes]
            joint = tokens.index(f"joint {kind}", range(math.prod(shape)))
            if joint == ALL:
                return [ALL] * len(axes)
            return list(map(int, np.unravel_index(joint, shape)))
        wanted = f"one {kind}" + f" for each of the {len(axes)} agents" * (len(axes) > 1)
        raise tokens.error(
            f"Expected {wanted} and then ':', not {width} words. {_form(name)}", tokens.at
        )


def _form(name: str) -> str:
    return (
        f"The form is '{name}: {' : '.join(FIELDS[name])} : number', "
        "and a row or a matrix starts on a new line."
    )
