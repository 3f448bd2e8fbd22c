"""The part of a `.drn` file before `@model`."""

import re
from typing import NamedTuple

from ...core._errors import suggestion
from ...models._mdp import MOST_PAIRS
from ...models._records import LONGEST_QUOTE, line_error, quoted
from .._text.words import expected, is_integer

RATES = "The model has rates, and only a DTMC, an MDP or a POMDP is read."
INTERVALS = "The model has intervals, and only plain numbers are read."
PARAMETERS = "The model has parameters, and only plain numbers are read. Give them values in Storm."

_KEYS = "type value_type parameters placeholders reward_models nr_states nr_choices model".split()  # noqa: SIM905
_KINDS = "DTMC", "MDP", "POMDP"
_LINE = re.compile(r".*\n?")
_KEY = re.compile(r"\s*@(\w*)[ \t]*:?(.*)")
_FIRST_REWARDS = re.compile(r'\n[ \t]*+(?:state|action)[^\n\["/]*+\[([^\]\n]*+)\]')


class Header(NamedTuple):
    """What the file declares.

    Attributes:
        rewards: The names of the reward models. One that has no name is `""`.
        line, end: The line of `@model`, and where in the text it ends.
    """

    kind: str
    rewards: list[str]
    n_states: int
    n_choices: int | None
    line: int
    end: int


class _Section(NamedTuple):
    line: int
    text: str


def read_header(text: str) -> Header:
    """The header, which is refused unless it is that of a finite model with plain numbers."""
    sections, end = _sections(text)
    for key in "type", "nr_states":
        if key not in sections:
            raise line_error(sections["model"].line, f"There is no @{key} before @model.")
    line, kind = sections["type"].line, sections["type"].text.strip()
    if kind.upper() not in _KINDS:
        timed = kind.upper() in ("CTMC", "MA", "MARKOV AUTOMATON")
        raise line_error(line, RATES if timed else expected("DTMC, MDP or POMDP", kind))
    for key in sections.keys() & {"parameters", "placeholders"}:
        if sections[key].text.strip():
            raise line_error(sections[key].line, PARAMETERS)
    line, numbers = sections.get("value_type", (0, "double"))
    if (numbers := numbers.strip().lower()) not in ("double", "rational", "exact"):
        unknown = expected("double or rational", numbers)
        other = PARAMETERS if re.search("param|function", numbers) else unknown
        raise line_error(line, INTERVALS if "interval" in numbers else other)
    n_states = _count("states", sections["nr_states"])
    n_choices = _count("choices", sections["nr_choices"]) if "nr_choices" in sections else None
    first = _FIRST_REWARDS.search(text, end, end + 2**16)
    rewards = _reward_names(sections.get("reward_models"), first[1].count(",") + 1 if first else 0)
    return Header(kind.upper(), rewards, n_states, n_choices, sections["model"].line, end)


def _sections(text: str) -> tuple[dict[str, _Section], int]:
    """Each key's value, which is on its line or a later one, and where `@model` ends."""
    sections: dict[str, _Section] = {}
    key, number = None, 1
    for number, match in enumerate(_LINE.finditer(text), 1):
        whole = match[0].removesuffix("\n")
        line = whole.partition("//")[0]
        if found := _KEY.match(line):
            key, value = found[1].lower(), found[2].strip()
            if key not in _KEYS:
                hint = suggestion(key[:LONGEST_QUOTE], _KEYS)
                raise line_error(number, f"There is no section {quoted('@' + key)}. {hint}")
            if key in sections:
                raise line_error(number, f"The file has @{key} twice.")
            sections[key] = _Section(number, value)
            if key == "model":
                if value:
                    raise line_error(number, expected("a new line after @model", value))
                return sections, match.start() + len(whole)
        elif line.strip() and key != "placeholders":
            if key is None or sections[key].text:
                wanted = "a section such as @model" if key else "@type"
                raise line_error(number, expected(wanted, line.strip()))
            sections[key] = _Section(number, line)
        elif line.strip():
            raise line_error(number, PARAMETERS)
    raise line_error(max(number - 1, 1), expected("@model", ""))


def _count(kind: str, section: _Section) -> int:
    word = section.text.strip()
    if not is_integer(word) or int(word) == 0:
        raise line_error(section.line, f"The number of {kind} cannot be {quoted(word)}.")
    if int(word) > MOST_PAIRS:
        message = f"The file declares {int(word):,} {kind}, past the limit of {MOST_PAIRS:.0e}."
        raise line_error(section.line, message)
    return int(word)


def _reward_names(section: _Section | None, in_brackets: int) -> list[str]:
    """Storm puts a space after each name, so a model with no name shows only as a further space."""
    line, text = section or (0, "")
    names, spaced = text.split(), text.removesuffix(" ").split(" ")
    if in_brackets == len(names) + 1 and "" in spaced:
        names.insert(spaced.index(""), "")
    if len(set(names)) < len(names):
        raise line_error(line, "Two reward models have the same name.")
    return names
