"""Which of its arguments a function's result is computed from."""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from .backend import beside


def depends_on_first(function: Callable[..., Any], *arguments: Any) -> bool:
    """Whether the result is computed from the first argument, which is one array."""
    # With no device settled, a program's placeholder for another one would seem to read everything.
    with beside():
        jaxpr = jax.make_jaxpr(lambda *arguments: function(*arguments))(*arguments).jaxpr
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][0]
