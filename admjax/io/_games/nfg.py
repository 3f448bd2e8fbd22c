"""Gambit's format for games in normal form. The first player's action varies fastest."""

import contextlib
import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..._numerics.arrays import float_dtype
from ...models import SimpleGame
from ...models._checks import checked_discount
from ...models._labels import Labels
from ...models._records import quoted
from .._text.notes import Notes, NoteWriter
from .._text.words import Cursor
from .._text.writing import decimals, require_at_most, require_kind, require_valid

# An array has at most 32 axes in some of NumPy's functions.
MOST_PLAYERS = 30

_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"', re.DOTALL)
# A quote that is never closed takes the rest of the text, which is then not searched again.
_TOKEN = re.compile(_STRING.pattern + r'|".*|[{},]|[^\s"{},]+', re.DOTALL)
_NUMBER = re.compile(r"[+-]?(?:\d++/\d++|(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?)")
_COUNT = re.compile(r"\+?\d{1,18}")
# Gambit takes printable ASCII with single spaces inside, and misreads backslashes.
_NAME = re.compile(r"[!-\[\]-~]+(?: [!-\[\]-~]+)*")
_ESCAPES = {r"\\": r"\u005c", r"\"": r"\u0022"}


class _Tokens(Cursor):
    def __init__(self, text: str) -> None:
        super().__init__(text, _TOKEN)
        self.largest = float(np.finfo(float_dtype()).max)

    def string(self) -> str | None:
        """The next token's text, if it is in quotes."""
        if not self.peek().startswith('"'):
            return None
        if not _STRING.fullmatch(token := self.take()):
            raise self.error("This quote is never closed.")
        return re.sub(r'\\(["\\])', r"\1", token[1:-1])

    def names(self, of: str) -> Labels:
        self.expect(f"'{{' and the names of {of}", "{")
        names = list(iter(self.string, None))
        if not names:
            raise self.unexpected(f"the names of {of}, in quotes")
        self.expect("a name in quotes or '}'", "}")
        return Labels(_distinct(names))

    def whole(self, wanted: str, least: int, most: float = math.inf) -> int:
        if not _COUNT.fullmatch(self.peek()) or not least <= (number := int(self.peek())) <= most:
            raise self.unexpected(wanted)
        self.at += 1
        return number

    def payoff(self) -> float:
        if not _NUMBER.fullmatch(token := self.peek()):
            raise self.unexpected("a payoff such as 3, -0.25 or 1/3")
        top, _, bottom = token.partition("/")
        with contextlib.suppress(ArithmeticError, ValueError):
            if abs(number := int(top) / int(bottom) if bottom else float(top)) <= self.largest:
                self.at += 1
                return number
        raise self.error(f"The payoff {quoted(token)} is not finite in {float_dtype()}.", self.at)

    def rest(self, read: Any, count: int, what: str) -> list[Any]:
        """Exactly `count` more items, and then the end."""
        items = [read() for _ in range(min(count, len(self.words) - self.at))]
        if len(items) < count:
            raise self.error(f"The game needs {count:,} {what}, but the file has {len(items):,}.")
        self.expect(f"the end of the file after {count:,} {what}", "")
        return items


def read_nfg(text: str, keywords: dict[str, Any]) -> SimpleGame:
    """A game from a list of payoffs, or from a list of outcomes."""
    for name in keywords.keys() - {"gamma", "horizon"}:
        raise ValueError(f"A game in normal form has no states, so it takes no {name}.")
    tokens = _Tokens(text)
    tokens.expect("'NFG 1 R' to open the file", "nfg")
    tokens.expect("the version 1", "1")
    tokens.expect("'R' or 'D'", "r", "d")
    if tokens.string() is None:
        raise tokens.unexpected("a title in quotes")
    players = tokens.names("the players")
    if len(players) > MOST_PLAYERS:
        raise tokens.error(f"There are {len(players)} players, past the limit of {MOST_PLAYERS}.")
    actions = _actions(tokens, players)
    line = tokens.line(tokens.at)
    notes = Notes(tokens.string() or "", "", line)  # The comment is optional.

    counts = [len(own) for own in actions]
    if tokens.skip("{"):
        outcomes = _outcomes(tokens, len(players))
        wanted = f"an outcome's number from 0 to {len(outcomes) - 1}"
        number = functools.partial(tokens.whole, wanted, 0, len(outcomes) - 1)
        payoffs = outcomes[tokens.rest(number, math.prod(counts), "outcome numbers")]
    else:
        payoffs = tokens.rest(tokens.payoff, len(players) * math.prod(counts), "payoffs")
    R = np.reshape(payoffs, (*counts[::-1], len(players))).T
    gamma = notes.take("gamma", check=checked_discount)
    given = {"gamma": 1.0 if gamma is None else float(gamma), "horizon": notes.horizon()}
    pairs = zip(players, actions, strict=True)
    given["actions"] = [notes.labels(["action", str(player)], names) for player, names in pairs]
    given["players"] = notes.labels(["player"], players)
    notes.finish()
    return SimpleGame(R, **given | keywords)


def _actions(tokens: _Tokens, players: Labels) -> list[Sequence[Hashable]]:
    tokens.expect("'{' and each player's actions, or their number", "{")
    named, actions = tokens.peek() == "{", []
    for player in map(quoted, players):
        if named:
            actions.append(tokens.names(f"the actions of {player}"))
        else:
            actions.append(range(tokens.whole(f"the number of actions of {player}", 1)))
    tokens.expect(f"'}}' after the actions of {len(players)} players", "}")
    return actions


def _outcomes(tokens: _Tokens, n_players: int) -> np.ndarray:
    """Each outcome's payoffs by its number. Outcome 0 pays nothing."""
    payoffs = [0.0] * n_players
    while not tokens.skip("}"):
        tokens.expect("'{' and an outcome, or '}'", "{")
        if tokens.string() is None:
            raise tokens.unexpected("the outcome's name in quotes")
        for _ in range(n_players):
            payoffs.append(tokens.payoff())
            tokens.skip(",")
        tokens.expect(f"'}}' after {n_players} payoffs, with a point as the decimal mark", "}")
    return np.reshape(payoffs, (-1, n_players))


def _distinct(names: list[str]) -> list[str]:
    """The format allows a name twice. Each such name gets `_1`, `_2`, ... as it does in Gambit."""
    uses, numbers = Counter(names), {name: itertools.count(1) for name in names}

    def numbered(name: str) -> str:
        return next(new for k in numbers[name] if (new := f"{name}_{k}") not in uses)

    return [name if uses[name] == 1 else numbered(name) for name in names]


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
