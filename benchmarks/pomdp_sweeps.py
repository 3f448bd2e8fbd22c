"""A sweep of 1000 small POMDPs on the device, against a loop over the host search.

Both build each model, work in float32 and must reach the same `tol`. The loop is timed on evenly
spaced members, and its time is scaled up.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

import admjax as adm

from ._race import Row, race

MEMBERS, SAMPLED, TOL, TARGET = 1000, 20, 2e-3, 20


def tigers() -> Row:
    return _sweep("tigers", lambda p: adm.problems.tiger(accuracy=p), 0.6, 0.99)


def crying_babies() -> Row:
    return _sweep("crying babies", lambda p: adm.problems.crying_baby(p_become_hungry=p), 0.01, 0.5)


def _sweep(name: str, model: Callable[..., adm.DiscretePOMDP], first: float, last: float) -> Row:
    def bounds(parameter: jax.Array) -> tuple[jax.Array, jax.Array]:
        solution = adm.solve(model(parameter), tol=TOL)
        return solution.value, solution.value + solution.error_bound

    parameters, stride = np.linspace(first, last, MEMBERS, dtype=np.float32), MEMBERS // SAMPLED
    sample, each = slice(stride // 2, None, stride), jax.jit(bounds)
    batched, mapped = adm.batch(each), jax.jit(jax.vmap(each))
    contenders: dict[Hashable, Callable[[], Any]] = {
        "batch": lambda: batched(parameters),
        "vmap": lambda: mapped(parameters),
        "loop": lambda: [bounds(parameter) for parameter in parameters[sample]],
    }
    with jax.enable_x64(False):
        ours, plain, loop = race(contenders, rounds=2).values()
    (lower, upper), host = np.array(ours.result)[:, sample], np.array(loop.result).T
    if not ((lower <= host[1]) & (host[0] <= upper)).all():
        raise SystemExit("An answer is wrong: the two searches' bounds do not overlap.")
    loop = loop._replace(seconds=loop.seconds * stride)
    note = f"all within {TOL:g}; {loop.seconds / plain.seconds:.3g}x by jit and vmap, on one core"
    return Row(f"{MEMBERS} {name}", ours, "a loop over the host search", loop, TARGET, note)
