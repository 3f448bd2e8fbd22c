"""The one way in which the library warns."""

import inspect
import warnings

# These stand between the user's line and a warning, as `jax.grad` and Equinox's methods do.
_LIBRARIES = {__name__.partition(".")[0], "jax", "equinox", "contextlib", "functools"}


def warn(message: str) -> None:
    """Issue a `RuntimeWarning` at the user's line that led to it, however deep the call is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            break
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)  # noqa: TID251
