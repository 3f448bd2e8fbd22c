"""Reading a text word by word."""

import itertools
import re
from collections.abc import Hashable, Sequence

from ...models._labels import offer
from ...models._records import LONGEST_QUOTE, line_error, quoted

_MOST_DIGITS = 18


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

    def expect(self, wanted: str, *words: str) -> None:
        """Take the next token, which must be one of these."""
        if not self.skip(*words):
            raise self.unexpected(wanted)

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


def is_integer(word: str) -> bool:
    """Whether a word could be a count or an index."""
    return word.isdecimal() and len(word) <= _MOST_DIGITS


def expected(wanted: str, token: str) -> str:
    """The message for a token that the grammar does not allow; nothing stands for the end."""
    return f"Expected {wanted}, but {f'found {quoted(token)}' if token else 'the file ends'}."


def nearest(name: str, names: Sequence[Hashable]) -> str:
    """A hint for an unknown name. Comparing long texts takes quadratic time, so they are cut."""
    return offer(name[:LONGEST_QUOTE], [str(each)[:LONGEST_QUOTE] for each in names[:10_000]])
