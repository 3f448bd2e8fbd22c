"""The statements of Cassandra's `.pomdp` and `.mdp` formats."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Float

from ...core._errors import ROW_TOLERANCE, suggestion
from ...models._labels import Axes, Labels
from ...models._records import quoted
from .._text.words import is_integer
from .rules import ALL, EACH, RESET, SAME, Rules
from .tokens import Tokens, is_number

# Reading takes about a hundred bytes for each entry that a table's statements cover.
MOST_ENTRIES = 5 * 10**7
# `O` is stored in full.
MOST_SENSOR_ENTRIES = 10**8

_SETS = ("states", "actions", "observations")
_KEYWORDS = ("discount", "values", *_SETS, "start", "T", "O", "R")
FIELDS = {
    "T": ("action", "state", "next state"),
    "O": ("action", "next state", "observation"),
    "R": ("action", "state", "next state", "observation"),
}


def _is_keyword(word: str) -> bool:
    return word.lower() in ("agents", *map(str.lower, _KEYWORDS))


class Statements:
    """What a file says. With no observations it is an MDP, whose `R` has one axis fewer."""

    def __init__(self, text: str) -> None:
        self.tokens = tokens = Tokens(text)
        self.gamma, self.sign = 1.0, 1
        self.start: Float[np.ndarray, " s"] | None = None
        self.has_start = self._excludes = False
        self.labels: dict[str, Sequence[Hashable]] = {}
        self.tables: dict[str, Rules] = {}
        self.fields: dict[str, Axes] = {}
        self.axes: dict[str, Axes] = {}
        while word := tokens.peek():
            if word.upper() in FIELDS and tokens.peek(1) == ":":
                tokens.at += 2
                if not self.tables:
                    self._open_tables()
                self._entries(word.upper())
            else:
                self._setting()
        if not self.tables:
            self._open_tables()
        if self._excludes and self.start is not None and self.tables["T"].values.any():
            self.start = (others := self.start == 0) / np.count_nonzero(others)

    def _setting(self) -> None:
        tokens, keyword = self.tokens, self.tokens.peek().lower()
        if is_number(keyword):
            raise tokens.unexpected("a keyword", " The statement before it has too many numbers.")
        if keyword not in map(str.lower, _KEYWORDS):
            raise tokens.unexpected("a keyword", f" {suggestion(keyword[:60], _KEYWORDS)}")
        tokens.take()
        included = keyword == "start" and tokens.skip("include")
        excluded = keyword == "start" and not included and tokens.skip("exclude")
        tokens.expect(f"':' after {quoted(tokens.peek(-1))}", ":")
        if keyword == "discount":
            (self.gamma,) = tokens.numbers(1)
            if not 0 <= self.gamma <= 1:
                raise tokens.error(f"The discount must be in [0, 1], not {self.gamma:g}.")
        elif keyword == "values":
            tokens.expect("'reward' or 'cost'", "reward", "rewards", "cost", "costs")
            self.sign = -1 if tokens.peek(-1).lower().startswith("cost") else 1
        elif keyword == "start":
            self._require("state")
            if self.has_start:
                raise tokens.error("The start is given twice.")
            self.has_start = True
            self.start = self._among(included) if included or excluded else self._start()
        else:
            self._declare(keyword)

    def _declare(self, keyword: str) -> None:
        tokens, kind = self.tokens, keyword.removesuffix("s")
        if kind in self.labels or self.tables:
            raise tokens.error(f"Declare the {keyword} once, before any T, O or R.")
        self.labels[kind] = tokens.labels(keyword, self._own_length())
        sizes = {kind: len(labels) for kind, labels in self.labels.items()}
        limit = MOST_SENSOR_ENTRIES if "observation" in sizes else MOST_ENTRIES
        if (product := math.prod(sizes.values())) > limit:
            factors = " x ".join(f"{size:,} {kind}s" for kind, size in sizes.items())
            raise tokens.error(
                f"{factors} make {product:.3g} entries, past the limit of {limit:.0e}."
            )

    def _start(self) -> Float[np.ndarray, " s"] | None:
        tokens, states = self.tokens, self.labels["state"]
        if tokens.skip("uniform"):
            return None
        word, n_states = tokens.peek(), len(states)
        one_index = is_integer(word) and self._own_length() == 1 and (n_states, word) != (1, "1")
        if one_index or word[:1].isalpha() or (isinstance(states, Labels) and word in states):
            return self._among(True)
        first, start = tokens.at, np.array(tokens.numbers(n_states))
        if start.min() < 0:
            message = f"start has the probability {start.min():g}."
            raise tokens.error(message, first + int(start.argmin()))
        if abs(start.sum() - 1) > ROW_TOLERANCE:
            raise tokens.error(f"The probabilities in start sum to {start.sum():.6g}, not 1.")
        return start

    def _among(self, included: bool) -> Float[np.ndarray, " s"] | None:
        """Uniform over the states that follow, or over all the others. `None` is over all."""
        tokens, states = self.tokens, self.labels["state"]
        if not (count := self._own_length()):
            raise tokens.error("Expected the states or the probabilities to start with.")
        listed = {tokens.index("state", states) for _ in range(count)}
        if not included and (ALL in listed or len(listed) == len(states)):
            raise tokens.error("start excludes every state.")
        if ALL in listed:
            return None
        # The file may yet prove to have no tables. Zeros take no memory until they are read.
        start = np.zeros(len(states))
        start[list(listed)] = 1 / len(listed)
        self._excludes = not included
        return start

    def _list_length(self) -> int:
        """How many tokens come before the next statement."""
        words, first = self.tokens.words, self.tokens.at
        try:
            end = words.index(":", first) - 1
        except ValueError:
            return len(words) - first
        two_words = words[end].lower() in ("include", "exclude")
        return max(end - (two_words and words[end - 1].lower() == "start") - first, 0)

    def _own_length(self) -> int:
        """`_list_length`, less a later line that is no part of the list, which is then blamed."""
        tokens, count = self.tokens, self._list_length()
        first, end = tokens.at, tokens.at + count
        if count > 1 and tokens.peek(count + 1) == ":" and not _is_keyword(tokens.peek(count)):
            # The next statement's keyword is not the word before its colon.
            line = tokens.line(end)
            while count > max(1, end - first - 8) and tokens.line(first + count - 1) == line:
                count -= 1
        counted = count > 1 and is_integer(tokens.peek()) and not is_number(tokens.peek(1))
        return 1 if counted and tokens.line(first) < tokens.line(first + 1) else count

    def _require(self, *kinds: str) -> None:
        for kind in kinds:
            if kind not in self.labels:
                raise self.tokens.error(f"There is no '{kind}s:' line up to here.")

    def _fields(self) -> dict[str, Axes]:
        """The axes for which each field of a statement stands."""
        self._require("state", "action")
        labels = self.labels | {"next state": self.labels["state"]}
        return {kind: [(kind, own)] for kind, own in labels.items()}

    def _open_tables(self) -> None:
        self.fields = self._fields()
        for name, kinds in FIELDS.items():
            if name != "O" or "observation" in self.fields:
                self.axes[name] = [axis for kind in kinds for axis in self.fields.get(kind, ())]
                self.tables[name] = Rules([len(labels) for _, labels in self.axes[name]])

    def _entries(self, name: str) -> None:
        """One entry, row or matrix of a table."""
        if name == "O":
            self._require("observation")
        tokens, axes, rules = self.tokens, self.axes[name], self.tables[name]
        head = [tokens.index(*axes[0])]
        # Some programs put a colon before the numbers too, as in a `.dpomdp` file.
        while tokens.skip(":") and len(head) < len(axes) and not self._at_values(rules, len(head)):
            head.append(tokens.index(*axes[len(head)]))
        if len(head) == len(axes) and tokens.peek(-1) == ":":
            # An MDP's rewards may keep the place of a POMDP's observation.
            if name == "R" and "observation" not in self.fields and tokens.skip("*"):
                tokens.skip(":")
            elif not is_number(tokens.peek()) or is_number(tokens.peek(1)):
                form = " : ".join(kind for kind, _ in axes)
                raise tokens.unexpected("one number", f" In this file the form is {name}: {form}.")
        position, free = tokens.at, len(axes) - len(head)
        if free > 2:
            raise tokens.unexpected("':' and a state")
        if free and name != "R" and tokens.peek().isalpha():
            self._shorthand(name, head, free)
        else:
            count = math.prod(rules.shape[len(head) :])
            rules.add(head + [EACH] * free, tokens.numbers(count), position)

    def _at_values(self, rules: Rules, given: int) -> bool:
        """Whether a row or a matrix comes next, in a form that could not be an index."""
        word = self.tokens.peek()
        if is_integer(word):
            if not is_number(self.tokens.peek(2)) or not is_number(self.tokens.peek(1)):
                return False
            return self._list_length() == math.prod(rules.shape[given:]) != rules.shape[-1] + 1
        if word.lower() in ("uniform", "identity", "reset"):
            return not any(isinstance(own, Labels) and word in own for own in self.labels.values())
        return is_number(word) and self._list_length() == math.prod(rules.shape[given:])

    def _shorthand(self, name: str, head: list[int], free: int) -> None:
        tokens, rules, position = self.tokens, self.tables[name], self.tokens.at
        whole, (*_, rows, columns) = head + [ALL] * free, rules.shape
        if tokens.skip("uniform"):
            rules.add(whole, [1 / columns], position)
        elif free == 2 and rows == columns and tokens.skip("identity"):
            rules.add(whole, [0], position)
            rules.add([*head, ALL, SAME], [1], position)
        elif name == "T" and tokens.skip("reset"):
            rules.add([*whole[:-1], RESET], [1], position)
        else:
            words = ["'uniform'", *["'identity'"] * (free == 2 and rows == columns)]
            words += ["'reset'"] * (name == "T")
            raise tokens.unexpected(f"{', '.join(words)} or {columns * rows ** (free - 1)} numbers")
