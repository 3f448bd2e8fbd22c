"""Libraries that are installed only on request."""

import importlib.util


def require_extra(library: str, extra: str) -> None:
    """Name the install command, if a library is missing."""
    if importlib.util.find_spec(library) is None:
        raise ModuleNotFoundError(
            f"This needs {library}. Install it with: pip install 'admjax[{extra}]'", name=library
        )
