"""The words of formats in which a line break is only a space."""

import contextlib
import itertools
import math
import re
from collections.abc import Hashable, Sequence

from ..models._labels import Labels
from ..models._records import line_error, quoted
from ._rules import ALL
from ._text import expected, is_integer, nearest

_COMMENT = re.compile(r"#.*")
# The grammar lets a sign stand apart from its number.
_TOKEN = re.compile(r"[:*]|(?:[+-]\s++(?=[\d.]))?[^\s:*]+")
_NUMBER = re.compile(r"[+-]?\s*+(\d++(\.\d*+)?|\.\d++)(e[+-]?\d++)?", re.IGNORECASE)


class Cursor:
    """A place among a text's tokens. Positions count tokens, and become lines only on request."""

    def __init__(self, text: str, token: re.Pattern[str]) -> None:
        self.text, self.token = text, token
        self.words: list[str] = token.findall(text)
        self.at = 0

    def peek(self, ahead: int = 0) -> str:
        """A token still to come, or nothing past the end."""
        at = self.at + ahead
        return self.words[at] if at < len(self.words) else ""

    def take(self) -> str:
        """The next token, or nothing past the end."""
        word = self.peek()
        self.at += 1
        return word

    def skip(self, *words: str) -> bool:
        """Take the next token if it is one of these in any letter case."""
        found = self.peek().lower() in words
        self.at += found
        return found

    def line(self, at: int) -> int:
        """The line of a token, or of the last one if `at` is past the end."""
        skipped = max(min(at, len(self.words) - 1), 0)
        match = next(itertools.islice(self.token.finditer(self.text), skipped, None), None)
        return self.text.count("\n", 0, match.start() if match else 0) + 1

    def error(self, message: str, at: int | None = None) -> ValueError:
        """An error at a token, by default the one last taken."""
        return line_error(self.line(self.at - 1 if at is None else at), message)

    def unexpected(self, wanted: str, hint: str = "") -> ValueError:
        """An error about the next token."""
        return self.error(expected(wanted, self.peek()) + hint, self.at)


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
