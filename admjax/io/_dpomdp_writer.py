"""Writing the `.dpomdp` format."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..models import DecPOMDP
from ._dpomdp import MOST_AGENTS
from ._notes import NoteWriter
from ._pomdp_syntax import MOST_ENTRIES
from ._pomdp_writer import declare, statements
from ._text import decimals
from ._writable import require_at_most, require_kind, require_valid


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
