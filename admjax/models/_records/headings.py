"""What the headings of a table mean."""

import re
from collections.abc import Sequence
from typing import Any

# The headings of each column, best first, without case, spaces or punctuation.
_HEADINGS = {
    "state": "state currentstate fromstate statefrom startstate sourcestate states from source src "
    "s statet st s0 s1 observation observations obs",
    "action": "action actions act a actiont at decision",
    "next_state": "nextstate tostate stateto newstate statenext nextstates endstate targetstate "
    "successorstate successor next to destination dest dst target state' s' stateprime sprime "
    "snext nexts sp ns statet1 st1 stp1 state2 s2 s1 nextobservation nextobservations nextobs "
    "obsnext newobs",
    "probability": "probability transitionprobability transitionprob probabilities probs prob "
    "proba pr p chance likelihood",
    "reward": "reward rewards immediatereward payoff rew r rewardt rt rt1",
    "cost": "cost costs immediatecost",
    "terminated": "terminated isterminated terminations terminal isterminal terminals done isdone "
    "dones episodeend ended terminalstate gameover",
    "truncated": "truncated istruncated truncations timeout timeouts",
    "available": "available isavailable allowed feasible legal valid mask",
    "gamma": "gamma discountfactor discount discounts \N{GREEK SMALL LETTER GAMMA}",
    "horizon": "horizon timelimit maxsteps",
    "start": "start isstart startprobability startprob initial isinitial initialstate "
    "initialprobability",
    "episode": "episode episodes ep trajectory traj",
    "step": "step timestep t time timestamp",
    "count": "count counts frequency freq",
    "propensity": "propensity actionprobability actionprob behaviorprob behaviourprob",
}
_NUMBERED = "state", "action", "next_state", "episode"
_PLAIN = {role: headings.split() for role, headings in _HEADINGS.items()}
_WITH_IDS = _PLAIN | {
    role: [form.format(name) for form in ("id{}", "{}id", "{}index", "{}") for name in _PLAIN[role]]
    for role in _NUMBERED
}
_KNOWN = {name for names in _WITH_IDS.values() for name in names}
_PUNCTUATION = re.compile(r"[^\w']|_")
_PRIMES = re.compile("[\N{RIGHT SINGLE QUOTATION MARK}\N{PRIME}]")
# Brackets hold units, as in "Reward (EUR)".
_UNITS = re.compile(r"\(.{0,40}?\)|\[.{0,40}?\]")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# A column of numbers or flags with one of these words in its heading would change the model...
_WEIGHTY = re.compile(
    r"(reward|payoff|cost|penalty|penaltie|bonus|fee|profit|revenue|weight|discount|gamma|beta"
    r"|horizon|done|terminal|terminated|terminate|absorbing|end|final|mask|available|unavailable"
    r"|allowed|feasible|infeasible|forbidden|illegal|enabled|disabled|finished|stop|over|goal)s?"
)
# A log often records these beside its reward, but a table of outcomes has no reason to.
_WEIGHTY_IN_TABLES = re.compile(r"(duration|price|loss|gain|utility|income|expense)s?")
# ...unless one of these says that it only sums up other columns, or dates a row.
_DERIVED = re.compile(r"cum|cumulative|running|episode|expected|weighted|discounted|sum|time|date")


def roles_of(headings: Sequence[Any]) -> dict[str, int]:
    """The position of each column that these headings name."""
    names = list(map(_name, headings))
    plain = _matched(names, _PLAIN)
    # A table may have both `state` and `state_id`. Its two columns of states must be of one kind.
    labelled = {role: _PLAIN[role] for role in _NUMBERED[:3] if role in plain}
    return _matched(names, _WITH_IDS | (labelled if len(labelled) == 3 else {}))


def missing_roles(roles: dict[str, int]) -> list[str]:
    """Which of the columns that every table needs are not there."""
    needed = "state", "action", "next_state", "cost" if "cost" in roles else "reward"
    return [role for role in needed if role not in roles]


def repeated(headings: Sequence[Any], roles: dict[str, int]) -> list[Any]:
    """The headings in use that another column has too."""
    names = list(map(_name, headings))
    return [headings[at] for at in roles.values() if names.count(names[at]) > 1]


def is_weighty(heading: Any, in_log: bool) -> bool:
    """Whether a heading that is not known suggests that its column bears on the model."""
    words = [word.lower() for word in _WORD.findall(_UNITS.sub("", str(heading)))]
    patterns = [_WEIGHTY] if in_log else [_WEIGHTY, _WEIGHTY_IN_TABLES]
    found = any(pattern.fullmatch(word) for pattern in patterns for word in words)
    return found and not any(map(_DERIVED.fullmatch, words))


def _name(heading: Any) -> str:
    text = _PRIMES.sub("'", str(heading)).casefold()
    whole = _PUNCTUATION.sub("", text)
    return whole if whole in _KNOWN else _PUNCTUATION.sub("", _UNITS.sub("", text))


def _matched(names: list[str], headings: dict[str, list[str]]) -> dict[str, int]:
    free = {name: at for at, name in reversed(list(enumerate(names)))}
    roles = {}
    for role, spellings in headings.items():
        if best := next(filter(free.__contains__, spellings), None):
            roles[role] = free.pop(best)
    return roles
