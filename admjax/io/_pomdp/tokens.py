"""The tokens of Cassandra's format, in which a line break is only a space."""

import contextlib
import math
import re
from collections.abc import Hashable, Sequence

from ...models._labels import Labels
from ...models._records import quoted
from .._text.words import Cursor, is_integer, nearest
from .rules import ALL

_COMMENT = re.compile(r"#.*")
# The grammar lets a sign stand apart from its number.
_TOKEN = re.compile(r"[:*]|(?:[+-]\s++(?=[\d.]))?[^\s:*]+")
_NUMBER = re.compile(r"[+-]?\s*+(\d++(\.\d*+)?|\.\d++)(e[+-]?\d++)?", re.IGNORECASE)


class Tokens(Cursor):
    """The tokens of Cassandra's format and its kin."""

    def __init__(self, text: str) -> None:
        super().__init__(_COMMENT.sub("", text), _TOKEN)

    def numbers(self, count: int) -> list[float]:
        """Exactly `count` finite numbers."""
        words = self.words[self.at : self.at + count]
        with contextlib.suppress(ValueError):
            values = list(map(float, words))
            # Python alone reads "1_0", "inf" and "nan" as numbers.
            if len(values) == count and math.isfinite(sum(values)) and "_" not in "".join(words):
                self.at += count
                return values
        return [self._number(done, count) for done in range(count)]

    def index(self, kind: str, labels: Sequence[Hashable]) -> int:
        """An item by name or by number, or `ALL` for the wildcard."""
        word = self.peek()
        if word == "*":
            index = ALL
        elif is_integer(word):
            if (index := int(word)) >= len(labels):
                message = f"There is no {kind} {word}: they run from 0 to {len(labels) - 1}."
                raise self.error(message, self.at)
        elif isinstance(labels, Labels) and word in labels:
            index = labels.index(word)
        elif word in ("", ":") or isinstance(labels, range):
            raise self.unexpected(f"the {kind}'s {'name or ' * isinstance(labels, Labels)}number")
        else:
            message = f"There is no {kind} {quoted(word)}. {nearest(word, labels)}"
            raise self.error(message, self.at)
        self.at += 1
        return index

    def labels(self, kind: str, count: int) -> Sequence[Hashable]:
        """What the next `count` tokens declare: how many items there are, or their names."""
        first, words = self.at, self.words[self.at : self.at + count]
        self.at += count
        if count == 1 and words[0].isdecimal():
            if not is_integer(words[0]) or int(words[0]) == 0:
                raise self.error(f"There cannot be {quoted(words[0])} {kind}.")
            return range(int(words[0]))
        if not words:
            raise self.error(f"Expected the number of {kind}, or their names.")
        if all(word == str(index) for index, word in enumerate(words)):
            return range(count)
        seen: set[str] = set()
        for at, word in enumerate(words, first):
            if is_number(word) or word in ("*", ":") or word.endswith((",", ";")):
                raise self.error(
                    f"{quoted(word)} cannot name one of the {kind}. Give one whole number, or "
                    "names that are not numbers with only spaces between them.",
                    at,
                )
            if word in seen:
                raise self.error(f"The {kind} include {quoted(word)} twice.", at)
            seen.add(word)
        return Labels(words)

    def _number(self, done: int, count: int) -> float:
        word = self.peek()
        if not is_number(word):
            wanted = "a number" if count == 1 else f"number {done + 1} of {count}"
            plain = " Write numbers like 0.25, with only spaces between them."
            raise self.unexpected(wanted, plain * any(map(str.isdigit, word)))
        if not math.isfinite(value := float("".join(self.take().split()))):
            raise self.error(f"The number {quoted(word)} is too large.")
        return value


def is_number(word: str) -> bool:
    """Whether a token is a decimal number."""
    return _NUMBER.fullmatch(word) is not None
