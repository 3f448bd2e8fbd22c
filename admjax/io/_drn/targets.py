"""Choosing a file's labels and reward model by name."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool

from ...models._records import quoted
from .body import Body

_MOST_SHOWN, _MOST_DEPTH = 50, 50
_TOKEN = re.compile(r'"[^"]*"|[^\s&|!()"]+|\S')


def as_name(keyword: str, value: Any) -> str | None:
    """The name as text. The command line reads one such as `1` as a number."""
    if value is None or isinstance(value, str) or type(value) is int:
        return None if value is None else str(value)
    hint = " Join labels with & or |." * (keyword == "target")
    raise TypeError(f"{keyword} must be text, not {quoted(value)}.{hint}")


def listing(kind: str, names: Iterable[str]) -> str:
    """A sentence with the file's own names."""
    names = sorted(set(names))
    if not names:
        return f"The file has no {kind}."
    more = f" and {len(names) - _MOST_SHOWN:,} more" * (len(names) > _MOST_SHOWN)
    return f"The file's {kind} are {', '.join(map(quoted, names[:_MOST_SHOWN]))}{more}."


def target_states(body: Body, target: str) -> Bool[np.ndarray, " s"]:
    """The states with a label, or those that meet a formula of labels, `!`, `&`, `|` and `()`."""
    known = set().union(*body.label_sets)
    if target in known:
        return body.labelled(target)
    tokens = _TOKEN.findall(target)[::-1]

    def fail(reason: str) -> ValueError:
        return ValueError(f"{reason} {listing('labels', known)}")

    def take(token: str) -> bool:
        return tokens[-1:] == [token] and bool(tokens.pop())

    def joined(operator: str, depth: int) -> np.ndarray:
        part = functools.partial(joined, "&") if operator == "|" else single
        states = part(depth)
        while take(operator):
            states = states | part(depth) if operator == "|" else states & part(depth)
        return states

    def single(depth: int) -> np.ndarray:
        if depth > _MOST_DEPTH or not tokens or tokens[-1] in '&|)"':
            raise malformed
        if take("!"):
            return ~single(depth + 1)
        if take("("):
            states = joined("|", depth + 1)
            if not take(")"):
                raise malformed
            return states
        if (label := tokens.pop().strip('"')) not in known:
            raise fail(f"No state has the label {quoted(label)}.")
        return body.labelled(label)

    malformed = fail(f"The target {quoted(target)} is not a label, or labels joined by !, & and |.")
    states = joined("|", 0)
    if tokens:
        raise malformed
    return states
