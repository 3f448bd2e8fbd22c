"""Comments that hold what a text format cannot, such as labels that it cannot spell.

A note is a line such as `# admjax: ["state", "on_top", "on top"]`: what it is about, then a value.
It refers to the body by name, so it stays true when the body is edited, or else it is refused.
"""

import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from ...core._errors import as_count
from ...models._labels import Labels
from ...models._records import line_error, quoted
from .._adm.encoding import is_from_pandas, plain_label
from .words import is_integer

_EXPLANATION = "The admjax lines hold what this format cannot. Other programs skip them."
_MOST_DEPTH = 20
_LONGEST_MADE_NAME = 40
_SIGNS = str.maketrans({"<": "lt", ">": "gt", "=": "eq", "+": "plus"})

# Whether a format can hold a text as a name.
Spellable = Callable[[str], Any]


class NoteWriter:
    """Collects the notes of one file."""

    def __init__(self) -> None:
        self._notes: list[tuple[Any, ...]] = []

    def add(self, *note: Any) -> None:
        """Texts that say what the note is about, then its value."""
        self._notes.append(note)

    def names(
        self,
        subject: Sequence[str],
        labels: Sequence[Hashable],
        spellable: Spellable,
        *,
        fold: Callable[[str], str] = str,
    ) -> list[str]:
        """A distinct name for each label, and a note for each that is not the label itself."""
        if isinstance(labels, range):
            self.add("numbered", *subject, True)
            return list(map(str, labels))
        # A label that can stand as it is has the first claim to its name.
        taken = {fold(x): x for x in reversed(labels) if isinstance(x, str) and spellable(x)}
        names = []
        for index, label in enumerate(labels):
            if isinstance(label, str) and taken.get(fold(label)) is label:
                names.append(str.__str__(label))
                continue
            label = restorable(subject[0], label)
            spellings = _spellings(label, subject[0][0], index)
            name = next(each for each in spellings if spellable(each) and fold(each) not in taken)
            taken[fold(name)] = name
            names.append(name)
            self.add(*subject, name, label)
        return names

    def lines(self, mark: str) -> Iterator[str]:
        """The notes in ASCII, each after the format's comment mark."""
        if self._notes:
            yield f"{mark}{_EXPLANATION}"
        for note in self._notes:
            yield f"{mark}admjax: {to_json(note)}"


class Notes:
    """The notes of one file. Take all that apply, then call `finish`."""

    def __init__(self, text: str, mark: str, first_line: int = 1) -> None:
        self._notes: dict[tuple[str, ...], dict[str, tuple[int, Any]]] = {}
        line, at = first_line, 0
        pattern = rf"(?im)^[^\S\n]*+{mark}[^\S\n]*+admjax:[^\S\n]*+(\[.*)"
        for match in re.finditer(pattern, text):
            line, at = line + text.count("\n", at, match.start()), match.start()
            try:
                *subject, name, value = from_json(json.loads(match[1]))
                if not all(isinstance(part, str) for part in (*subject, name)):
                    raise ValueError
            except (ValueError, RecursionError):
                raise _error(line, "The note is damaged.") from None
            earlier, _ = self._notes.setdefault(tuple(subject), {}).setdefault(name, (line, value))
            if earlier != line:
                raise _error(line, f"Line {earlier} has a note on the same thing.")

    def take(self, *about: str, check: Callable[[Any], Any]) -> Any:
        """What `check` makes of one note's value; `None` if there is no such note."""
        note = self._notes.get(about[:-1], {}).pop(about[-1], None)
        return note and _checked(note[0], check, note[1])

    def each(
        self, subject: Sequence[str], names: Sequence[Hashable], check: Callable[[int, Any], Any]
    ) -> dict[int, Any]:
        """What `check` makes of the index and value of each note on one of `names`."""
        found = {}
        for name, (line, value) in self._notes.pop(tuple(subject), {}).items():
            index = _checked(line, declared, name, names)
            found[index] = _checked(line, check, index, value)
        return found

    def labels(
        self, subject: Sequence[str], names: Sequence[Hashable], *, alike: bool = False
    ) -> Sequence[Hashable]:
        """The labels for which the body's names stand: all text or all integers if `alike`."""

        def numbered(flag: Any) -> range:
            if flag is not True or any(name != str(at) for at, name in enumerate(names)):
                raise ValueError("The names are no longer 0, 1, ...")
            return range(len(names))

        if isinstance(names, range):
            return names
        if indices := self.take("numbered", *subject, check=numbered):
            return indices
        if not (renamed := self._notes.get(tuple(subject))):
            return names
        taken = {name for name in names if name not in renamed}
        example = next(iter(taken), next(iter(renamed.values()))[1])

        def label(_: int, value: Any) -> Hashable:
            if value in taken:
                raise ValueError(f"The label {quoted(value)} is in use already.")
            if alike and not isinstance(value, str if isinstance(example, str) else int):
                raise ValueError("These names must be all text or all integers.")
            taken.add(value)
            return value

        restored = self.each(subject, names, label)
        return Labels(restored.get(index, name) for index, name in enumerate(names))

    def horizon(self) -> int | None:
        """The horizon, which none of the formats has."""
        return self.take("horizon", check=lambda steps: as_count("horizon", steps))

    def finish(self) -> None:
        """Refuse any note that was not taken."""
        for subject, notes in self._notes.items():
            for name, (line, _) in notes.items():
                about = quoted(" ".join((*subject, name)))
                raise _error(line, f"The note on {about} applies to nothing in this file.")


def declared(name: str, names: Sequence[Hashable]) -> int:
    """The index of the item that a note names."""
    if isinstance(names, Labels) and name in names:
        return names.index(name)
    if isinstance(names, range) and is_integer(name) and int(name) < len(names):
        return int(name)
    raise ValueError(f"The note is on {quoted(name)}, which the file does not declare.")


def _error(line: int, message: str) -> ValueError:
    return line_error(line, f"{message} Correct or delete this admjax line.")


def _checked(line: int, check: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return check(*arguments)
    except ValueError as error:
        raise _error(line, str(error)) from None


def _spellings(label: Hashable, prefix: str, index: int) -> Iterator[str]:
    """Names for a label, the most alike first."""
    text = " ".join(sorted(map(str, label))) if isinstance(label, frozenset) else str(label)
    yield text
    text = unicodedata.normalize("NFKD", text).translate(_SIGNS).encode("ascii", "ignore").decode()
    if text := re.sub(r"[^\w-]+", "_", text).strip("_")[:_LONGEST_MADE_NAME]:
        yield from (text, f"{text}_", prefix + text, f"{prefix}{text}_{index}")
    yield f"{prefix}{index}"
    yield from (f"{prefix}{index}_{attempt}" for attempt in itertools.count(2))


def restorable(kind: str, label: Hashable) -> Hashable:
    """The label as it will be read back, which must equal it."""
    if is_from_pandas(label):
        return plain_label(label)
    try:
        if (restored := from_json(json.loads(to_json(plain_label(label))))) == label:
            return restored
    except (TypeError, ValueError):
        pass
    raise ValueError(
        f"The {kind} {quoted(label)} would not read back from text. Use labels made of text, "
        "numbers, None, tuples and frozensets."
    )


def to_json(value: Any) -> str:
    """A label, or a note, in ASCII."""

    def as_set(items: Any) -> Any:
        if not isinstance(items, frozenset):
            raise TypeError
        return {"set": sorted(items, key=repr)}

    return json.dumps(value, default=as_set)


def from_json(value: Any, depth: int = 0) -> Any:
    """A hashable value."""
    if not isinstance(value, list | dict):
        return value
    match value:
        case list() if depth < _MOST_DEPTH:
            return tuple(from_json(item, depth + 1) for item in value)
        case {"set": list(items)}:
            return frozenset(from_json(items, depth))
    raise ValueError
