"""What a line of a `.drn` file's body says, apart from the index that it starts with."""

import math
import re

from ...core._errors import ROW_TOLERANCE, counted
from ...models._records import quoted
from .._text.words import expected
from .header import INTERVALS, RATES, Header

_OBSERVATION, _REWARDS = r"(?:\s*+\{\s*+([0-9]{1,9})\s*+\})?", r"(?:\s*+\[([^\]]*+)\])?"
_STATE = re.compile(rf"{_OBSERVATION}{_REWARDS}{_OBSERVATION}(.*)")
_ACTION = re.compile(rf'action(?:\s++(?:"[^"]*+"|[^\s\[]++))?{_REWARDS}\s*+')
_LABEL = re.compile(r'(?<=\s)(?:"([^"]*+)"|([^\s"\[\]{}!,][^\s"\[\]{},]*+))')
_BEFORE_COMMENT = re.compile(r'(?:"[^"]*+"|[^/]|/(?!/))*+')


class Lines:
    """Parses single lines, and raises a `ValueError` that lacks only the line's number.

    Args:
        column: Which reward model to keep, if any.

    Attributes:
        label_sets: A number for each set of labels that has been met.
    """

    def __init__(self, header: Header, column: int | None) -> None:
        self._header, self._column = header, column
        self.label_sets: dict[tuple[str, ...], int] = {}

    def state(self, rest: str) -> tuple[float, int, int]:
        """The reward, the observation and the number of the set of labels."""
        early, rewards, late, words = _STATE.match(_bare(rest)).groups()  # pyright: ignore[reportOptionalMemberAccess]
        reward, observation = self._reward(rewards), early or late
        if unknown := _LABEL.sub("", words).strip():
            raise ValueError(RATES if unknown[0] == "!" else expected("a label", unknown))
        if observation is None and self._header.kind == "POMDP":
            raise ValueError("A state of a POMDP needs an observation, such as {0}.")
        if observation is not None and self._header.kind != "POMDP":
            raise ValueError(f"The state has an observation, but the type is {self._header.kind}.")
        labels = tuple(spaced or plain for spaced, plain in _LABEL.findall(words))
        known = self.label_sets
        return reward, int(observation or 0), known.setdefault(labels, len(known))

    def action(self, line: str) -> float:
        """The reward."""
        if not (match := _ACTION.fullmatch(_bare(line))):
            wanted = "a line such as 'state 0', 'action 0 [1]' or '1 : 0.5'"
            raise ValueError(INTERVALS if "[[" in line else expected(wanted, line.strip()))
        return self._reward(match[1])

    def outcome(self, rest: str) -> float:
        """The probability."""
        before, colon, word = _bare(rest).partition(":")
        if not colon or before.strip():
            raise ValueError("An outcome is a state, a colon and a probability, as in '1 : 0.5'.")
        if not 0 <= (probability := _number(word)) <= 1 + ROW_TOLERANCE:
            raise ValueError(f"The probability {quoted(word.strip())} is not between 0 and 1.")
        return probability

    def _reward(self, bracket: str | None) -> float:
        if bracket is None or not bracket.strip():
            return 0.0
        rewards = list(map(_number, bracket.split(",")))
        if len(rewards) != (count := len(self._header.rewards)):
            raise ValueError(
                f"The brackets hold {counted(len(rewards), 'reward')}, but the file declares "
                f"{counted(count, 'reward model')}."
            )
        return 0.0 if self._column is None else rewards[self._column]


def _bare(text: str) -> str:
    """Without a comment at the end."""
    return _BEFORE_COMMENT.match(text)[0] if "//" in text else text  # pyright: ignore[reportOptionalSubscript]


def _number(word: str) -> float:
    above, slash, below = word.partition("/")
    try:
        # The two sides of an exact fraction may each be too large for a float.
        value = int(above) / int(below) if slash else float(word)
    except (ValueError, ArithmeticError):
        value = math.nan
    if math.isfinite(value) and "_" not in word:
        return value
    if word.lstrip().startswith("["):
        raise ValueError(INTERVALS)
    raise ValueError(f"Expected a number such as 0.25 or 1/4, but found {quoted(word.strip())}.")
