"""Questions about the present trace, and about that of a function."""

import jax
from jax.extend.core import Jaxpr, find_top_trace

from ..arrays import is_traced


def is_outermost() -> bool:
    """Whether this code runs outside every JAX transformation."""
    return type(find_top_trace(())).__name__ == "EvalTrace"


def under_jit() -> bool:
    """Whether operations on concrete arrays are traced too, as they are under `jit` or `scan`.

    Under `grad` or `vmap` alone they run at once, and the host can read their results.
    """
    return is_traced(jax.device_put(0))


def opened(jaxpr: Jaxpr) -> Jaxpr:
    """With its constants as its last inputs. From JAX 0.12 it would hold their values itself."""
    variables, names = [*jaxpr.invars, *jaxpr.constvars], jaxpr.debug_info.with_unknown_names()
    return Jaxpr([], variables, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names)
