"""Writing Gambit's format for games in normal form."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..models import SimpleGame
from ._nfg import MOST_PLAYERS
from ._notes import NoteWriter
from ._text import decimals
from ._writable import require_at_most, require_kind, require_valid

# Gambit takes printable ASCII with single spaces inside, and misreads backslashes.
_NAME = re.compile(r"[!-\[\]-~]+(?: [!-\[\]-~]+)*")
_ESCAPES = {r"\\": r"\u005c", r"\"": r"\u0022"}


def nfg_lines(game: Any) -> Iterator[str]:
    """A game with named actions as a list of outcomes, and any other as a list of payoffs."""
    require_kind(".nfg", game, isinstance(game, SimpleGame), "a SimpleGame")
    require_at_most(MOST_PLAYERS, game.n_players, "players")
    require_valid(game)
    notes = NoteWriter()
    if game.gamma != 1:
        notes.add("gamma", float(decimals([game.gamma])[0]))
    if game.horizon is not None:
        notes.add("horizon", game.horizon)
    players = notes.names(["player"], game.players, _NAME.fullmatch)
    yield f'NFG 1 R "" {_braced(map(_string, players))}'
    named = not all(isinstance(own, range) for own in game.actions)
    if named:
        yield _braced(
            _braced(map(_string, notes.names(["action", player], own, _NAME.fullmatch)))
            for player, own in zip(players, game.actions, strict=True)
        )
    else:
        yield _braced(map(str, game.n_actions))
    # The notes are the game's comment. JSON can spell them with no backslash before another.
    comment = re.sub(r'\\[\\"]', lambda match: _ESCAPES[match[0]], "\n".join(notes.lines("")))
    yield from (_string(comment), "")

    rows = decimals(np.asarray(game.R).T.reshape(-1, game.n_players))
    rows = ([payoff.removesuffix(".0") for payoff in row] for row in rows)
    if not named:
        yield from map(" ".join, rows)
        return
    yield from ("{", *(f'{{ "" {", ".join(row)} }}' for row in rows), "}")
    yield " ".join(map(str, range(1, math.prod(game.n_actions) + 1)))


def _string(text: str) -> str:
    return '"{}"'.format(text.replace('"', r"\""))


def _braced(items: Iterable[str]) -> str:
    return f"{{ {' '.join(items)} }}"
