"""Wording and text that suit a terminal."""

import re

_FLAGS = {
    r"average=True": "--average",
    r"(horizon|tol|max_seconds)=([\w.+-]*\w)?": lambda match: (
        f"--{match[1].replace('_', '-')} {match[2] or ''}".strip()
    ),
    r"gamma < 1|lower gamma": "a discount such as --set gamma=0.9",
    r"Raise max_iterations, or pass throw=False and read \.converged": (
        "Loosen --tol, or pass --max-seconds for the answer so far"
    ),
    r"encoding=": "--set encoding=",
    r"(?<=with )(target|reward)=(?=[,.] |\.$)": lambda match: f"--set {match[1]}=NAME",
}


def in_flags(message: str) -> str:
    """A message of the library, with the Python keywords that it suggests reworded as flags.

    Example:
        >>> in_flags("Pass average=True or `horizon=`.")
        'Pass --average or --horizon.'
    """
    for keyword, flag in _FLAGS.items():
        message = re.sub(rf"(?<![\w'/])(?<!--set )`?{keyword}`?", flag, message)
    return message


def printable(value: object, encoding: str | None) -> str:
    """`str(value)`, with escapes for control characters and for what `encoding` lacks."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))
    return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")
