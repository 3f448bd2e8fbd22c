"""The base of our modules, and how they are shown, copied and stored."""

from .carry import like
from .functions import BareFunction, as_function
from .hints import MaybeNone
from .module import Module
from .stored import STORED_NAMES, stored_as
from .subclassing import default, hook, overrides
from .summaries import brief, outline, summary
