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
    "terminated": "terminated isterminated termination terminations terminates episodeterminated "
    "terminal isterminal terminals done isdone dones episodedone episodeend endsepisode "
    "endofepisode episodeended ended terminalstate gameover",
    "truncated": "truncated istruncated truncation truncations timelimittruncated "
    "episodetruncated timeout timeouts",
    "available": "available isavailable allowed isallowed feasible isfeasible legal islegal valid "
    "isvalid mask",
    "gamma": "gamma discountfactor discount discounts \N{GREEK SMALL LETTER GAMMA}",
    "horizon": "horizon timehorizon timelimit maxsteps maxepisodesteps",
    "start": "start isstart startprobability startprob initial isinitial initialstate "
    "initialprobability",
    "episode": "episode episodes ep trajectory traj",
    "step": "step timestep t time timestamp",
    "count": "count counts transitioncount transitioncounts frequency freq",
    "propensity": "propensity actionprobability actionprob behaviorprob behaviourprob",
    "final_reward": "finalreward",
    "state_order": "stateorder",
    "action_order": "actionorder",
}
_NUMBERED = "state", "action", "next_state", "episode"
_PLAIN = {role: headings.split() for role, headings in _HEADINGS.items()}
_WITH_IDS = _PLAIN | {
    role: [form.format(name) for form in ("id{}", "{}id", "{}index", "{}") for name in _PLAIN[role]]
    for role in _NUMBERED
}
_KNOWN = {name for names in _WITH_IDS.values() for name in names}
_FIELD = re.compile(r"(next[_ ]?)?state\.([^\W\d_]\w*)", re.IGNORECASE)
_PUNCTUATION = re.compile(r"[^\w']|_")
_PRIMES = re.compile("[\N{RIGHT SINGLE QUOTATION MARK}\N{PRIME}]")
# Brackets hold units, as in "Reward (EUR)".
_UNITS = re.compile(r"\(.{0,40}?\)|\[.{0,40}?\]")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# A column of numbers or flags with one of these words in its heading would change the model.
_MODEL_WORDS = (
    "reward|payoff|cost|penalty|penaltie|bonus|fee|profit|revenue|weight|discount|gamma|beta"
    r"|horizon|done|terminal|terminat\w+|absorbing|end|ended|final|mask|available|unavailable"
    "|allowed|feasible|infeasible|forbidden|illegal|legal|valid|invalid|enabled|disabled|finished"
    r"|stop|over|goal|truncat\w+|trunc|timeout|(time|step|episode) limit|max( \w+)? (step|length)"
)
# A log often records these beside its reward, but a table of outcomes has no reason to.
_MODEL_WORDS_IN_TABLES = "duration|price|loss|gain|utility|income|expense|episode length"
# These may say how many steps a row stands for. A table has its probabilities for that.
_MODEL_WORDS_IN_LOGS = (
    "^(n|num|times|count)$|visit(?=s)|freq|frequency|occurrence|multiplicity|repeat|times seen"
    "|(visit|transition|obs|observation|observed|sample|row|pair|total) count"
    "|(n|num|count|number of) (obs|observation|transition|sample|time)"
)
# These headings identify or date a row, whatever their other words.
_ID_OR_DATE = re.compile(
    r".* (id|code|no|ref|number|centre|center)|(.* )?(date|datetime|timestamp)( .*)?"
    r"|(\w+ )?(end|ended|stop|finished|done) (time|at)|time (end|ended|stop|finished|done)"
    "|valid (from|to|until)"
)
# These words make a summary of another column. Only a log has totals so far, or by episode.
_SUMMARIES = {"expected", "weighted", "discounted", "sum"}
_SUMMARIES_IN_LOGS = {"running", "episode", "total"}


def roles_of(headings: Sequence[Any]) -> dict[str, int]:
    """The position of each column that these headings name."""
    names = list(map(_name, headings))
    for role, fields in zip(("state", "nextstate"), field_columns(headings), strict=True):
        for rank, (_, at) in enumerate(fields):
            names[at] = "" if rank else role
    plain = _matched(names, _PLAIN)
    # A table may have both `state` and `state_id`. Its two columns of states must be of one kind.
    labelled = {role: _PLAIN[role] for role in _NUMBERED[:3] if role in plain}
    return _matched(names, _WITH_IDS | (labelled if len(labelled) == 3 else {}))


def field_columns(headings: Sequence[Any]) -> tuple[list[tuple[str, int]], ...]:
    """The name and position of each column such as `state.age`, and of each `next_state.age`."""
    matches = [(_FIELD.fullmatch(str(heading).strip()), at) for at, heading in enumerate(headings)]
    now, then = ([(m[2], at) for m, at in matches if m and bool(m[1]) == x] for x in (False, True))
    if not (now and then) or "state" in (names := list(map(_name, headings))):
        return [], []
    # A lone `state.id` is how R spells `state_id`.
    is_id = len(now) == 1 and now[0][0].lower() in ("id", "index") and "stateorder" not in names
    return ([], []) if is_id else (now, then)


def missing_roles(roles: dict[str, int]) -> list[str]:
    """Which of the columns that every table needs are not there."""
    needed = "state", "action", "next_state", "cost" if "cost" in roles else "reward"
    return [role for role in needed if role not in roles]


def repeated(headings: Sequence[Any], roles: dict[str, int]) -> list[Any]:
    """The headings in use that another column has too."""
    names = list(map(_name, headings))
    return [headings[at] for at in roles.values() if names.count(names[at]) > 1]


def may_affect_model(heading: Any, roles: dict[str, int]) -> bool:
    """Whether a heading that is not known suggests that its column bears on the model."""
    words = [word.lower() for word in _WORD.findall(_UNITS.sub("", str(heading)))]
    in_log = "probability" not in roles
    if _ID_OR_DATE.fullmatch(" ".join(words)) or {"cum", "cumulative"}.intersection(words):
        return False
    if (_SUMMARIES | _SUMMARIES_IN_LOGS if in_log else _SUMMARIES).intersection(words):
        summed = {name for role in roles.keys() & {"reward", "cost"} for name in _PLAIN[role]}
        words = [word for word in words if word not in summed]
    further = _MODEL_WORDS_IN_LOGS if in_log else _MODEL_WORDS_IN_TABLES
    return bool(re.search(rf"\b({_MODEL_WORDS}|{further})s?\b", " ".join(words)))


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
