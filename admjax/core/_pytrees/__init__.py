"""The base of our modules, and how they are shown, copied and stored."""

from .carry import as_arrays, like, promoted
from .functions import BareFunction, as_function
from .module import Module
from .stored import STORED_NAMES, stored_as
from .subclassing import default, method, overrides
from .summaries import brief, outline, summary

__all__ = [
    "STORED_NAMES",
    "BareFunction",
    "Module",
    "as_arrays",
    "as_function",
    "brief",
    "default",
    "like",
    "method",
    "outline",
    "overrides",
    "promoted",
    "stored_as",
    "summary",
]
