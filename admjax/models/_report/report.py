"""What `check` found, and how it reads."""

import dataclasses
from collections.abc import Iterable

# A message names this many places and counts the rest.
MOST_NAMED = 3


@dataclasses.dataclass(frozen=True)
class Finding:
    """One kind of fault, wherever it occurs in the model.

    Attributes:
        kind: For an error, "shape", "gamma", "start", "no action", "probability", "sum",
            "successor" or "reward". For a warning, "unreachable", "unreachable goal", "dead end",
            "cycle" or "unchecked".
        message: The fault and its first few places.
        states: The index of every state concerned, in order.
    """

    kind: str
    message: str
    states: tuple[int, ...] = dataclasses.field(default=(), repr=False)

    def __str__(self) -> str:
        return self.message


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `check`. Print it to read it.

    Attributes:
        errors: What makes the model invalid.
        warnings: What is valid but often a mistake.
    """

    errors: tuple[Finding, ...] = ()
    warnings: tuple[Finding, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there are no errors. There may still be warnings."""
        return not self.errors

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"The model is {'valid' if self.ok else 'not valid'}."]
        lines += [f"error: {finding}" for finding in self.errors]
        lines += [f"warning: {finding}" for finding in self.warnings]
        return "\n".join(lines)


def listing(first_few: Iterable[str], count: int) -> str:
    """The first `MOST_NAMED` of `count` places, then how many more there are."""
    more = f"; and {count - MOST_NAMED} more" if count > MOST_NAMED else ""
    return "; ".join(first_few) + more
