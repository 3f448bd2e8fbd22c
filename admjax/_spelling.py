"""Which known name a mistyped one stands for. Importing this does not import JAX."""

import math
import re
from collections.abc import Iterable

# Each name, and what the book, other model types and other libraries call the same thing.
_SYNONYMS = {
    "rewards": "R",
    "R": "reward rewards",
    "T": "P transition transitions",
    "gamma": "beta discount discount_factor",
    "discount": "gamma",
    "start": "b0 initial_state start_state",
    "alpha": "learning_rate lr step_size",
    "learning_rate": "alpha lr step_size",
    "epsilon": "eps exploration_rate",
    "lam": "lambda gae_lambda",
    "tol": "atol eps epsilon tolerance",
    "key": "random_state rng seed",
    "seed": "key random_state rng",
    "max_seconds": "max_time time_limit timeout",
    "out": "output",
}
# What is often added or left out: a package, a prefix such as `n_`, or Gymnasium's version.
_TRIMMINGS = re.compile(r"^(?:[a-z_]+\.(?=[A-Za-z])|(?:n|num|max|p)_)|-v\d$")
_BREAKS = re.compile(r"[\s_.-]+|(?<=[a-z])(?=[A-Z])")
_NUMBERS = re.compile(r"(?:\B-)?\d+")
# A lost, extra or swapped letter costs 1. A wrong letter more often makes another word, as from
# `west` to `rest`, and most of all at the start.
_WRONG_LETTER, _AT_THE_START = 1.25, 0.5
# Two wrong letters turn `maximize` into `minimize`.
_MOST_SLIPS = 1 + _WRONG_LETTER
# How these rank among the slips: `reward` is nearer to `rewards` than to `R`.
_TRIMMED, _SYNONYM, _SHORTENED = 0.5, 1.1, 3
_MOST_OFFERED, _MOST_LABELS = 3, 20


def suggestion(name: str, known: Iterable[str], *, labels: bool = False) -> str:
    """A sentence that offers the nearest known names or, if none is near, lists them.

    `labels` are a user's own names: they have no synonyms, and may be too many to list.

    Example:
        >>> suggestion("gama", ["gamma", "start"]), suggestion("smart_grid", ["gamma", "start"])
        ("Did you mean 'gamma'?", 'Choose from: gamma, start.')
    """
    known = list(dict.fromkeys(known))
    if near := nearest(name, known, labels=labels):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    shown = known[: _MOST_LABELS if labels else None]
    more = f" and {len(known) - len(shown):,} more" * (len(shown) < len(known))
    return f"Choose from: {', '.join(shown)}{more}." if shown else "There are none."


def nearest(name: str, known: Iterable[str], *, labels: bool = False) -> list[str]:
    """The known names that `name` most likely stands for: none, or a few that are as likely."""
    numbers, folded = _NUMBERS.findall(_TRIMMINGS.sub("", name)), "".join(_words(name))
    meant = {
        own
        for own, others in _SYNONYMS.items()
        if not labels and folded in others.replace("_", "").lower().split()
    }
    distances = {
        each: min(_distance(name, each), _SYNONYM if each in meant else math.inf)
        for each in known
        # `state 12` is no misspelling of `state 13`.
        if not numbers or _NUMBERS.findall(each) == numbers
    }
    least = min(distances.values(), default=math.inf)
    near = [each for each, distance in distances.items() if distance == least < math.inf]
    return near if len(near) <= _MOST_OFFERED else []


def _distance(typed: str, known: str) -> float:
    """0 if only case and separators differ, and infinity if the names are unrelated."""
    whole = _words(typed), _words(known)
    bare = _words(_TRIMMINGS.sub("", typed)), _words(_TRIMMINGS.sub("", known))
    trimmed = _TRIMMED + _mistyping(*bare) if bare != whole else math.inf
    shortened = _shortens(*whole) or _shortens(whole[0], bare[1])
    return min(_mistyping(*whole), trimmed, _SHORTENED if shortened else math.inf)


def _words(name: str) -> list[str]:
    return [word.casefold() for word in _BREAKS.split(name) if word] or [name]


def _mistyping(typed: list[str], known: list[str]) -> float:
    """The cost of the slips. Words that both names share do not make the others more alike."""
    n_words = len(known)
    for end in 0, -1:
        # A lone letter, as in `t_maze`, is too little to count as a word.
        while min(len(typed), len(known), len(known[end])) > 1 and typed[end] == known[end]:
            rest = slice(1, None) if end == 0 else slice(-1)
            typed, known = typed[rest], known[rest]
    first, second = "".join(typed), "".join(known)
    # A slip for every three letters. Beside a shared word, three may hold a wrong one.
    letters = max(len(first), len(second))
    allowed = min((letters + (letters == 3 and len(known) < n_words)) / 3, _MOST_SLIPS)
    starts_alike = first[:1] == second[:1] or first[:2] == second[1::-1]
    cost = _slips(first, second, allowed) + _AT_THE_START * (not starts_alike)
    return cost if cost <= allowed else math.inf


def _slips(first: str, second: str, allowed: float) -> float:
    """The edit distance, or some number above `allowed` if it is more."""
    if first == second:
        return 0
    if max(abs(len(first) - len(second)), 1) > allowed:
        return math.inf
    shared = _shared_start(first, second)
    first, second = first[shared:], second[shared:]
    mends = [(1, 1, 0), (1, 0, 1), (_WRONG_LETTER, 1, 1)]
    mends += [(1, 2, 2)] * (first[:2] == second[1::-1])
    return min(cost + _slips(first[i:], second[j:], allowed - cost) for cost, i, j in mends)


def _shortens(typed: list[str], known: list[str]) -> bool:
    """Whether it is the start of the known name, or has its stem, as `replace` and `replacing`."""
    text = "".join(typed)
    shared = _shared_start(text, "".join(known))
    least = 3 if typed == known[: len(typed)] else 4
    return shared >= max(len(text), least) or shared >= max(len(text) - 1, 6)


def _shared_start(first: str, second: str) -> int:
    differing = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
