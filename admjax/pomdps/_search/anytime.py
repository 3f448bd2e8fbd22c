"""The anytime solver behind `admjax.solve` for a `DiscretePOMDP`."""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from ..._numerics.arrays import is_traced, stop_gradients, to_device, unit_roundoff
from ..._numerics.warn import warn
from ...core import Agent
from ...core._errors import as_count, check_keywords
from ...core._iteration import Budget
from ...models import DiscretePOMDP
from .._checks import as_positive
from .._controllers.slopes import with_host_slopes
from .._policies.belief_policies import AlphaVectorPolicy, require_pomdp
from .._policies.plans import ConditionalPlan
from .._policies.solution import History, Solution
from .._rounding import rounded
from . import policy
from .meter import Meter, Stopped
from .rounds import Bounds, first_bounds, rounds
from .tables import SearchTables

# The default tolerances, as shares of the value, without and with a horizon.
_DEFAULT_TOL, _EXACT_TOL = 1e-4, 1e-9
DEFAULT_SECONDS = 60
_QUIET_SECONDS = 0.5


def anytime_search(
    pomdp: DiscretePOMDP,
    *,
    horizon: int | None = None,
    tol: float | None = None,
    max_iterations: int | None = None,
    max_seconds: float | None = None,
    progress: bool = False,
    throw: bool = True,
) -> Solution:
    """Tighten a lower and an upper bound at the start belief. It is the method of `admjax.solve`.

    It runs on the host. Whenever it stops, the optimum lies in `[value, value + error_bound]`, and
    the policy earns at least `value`, up to ties within rounding. Ctrl-C returns the answer so far.

    It works under `grad`, but not under `jit` or `vmap`. The derivative is that of the exact value
    of the controller that the search has built, whose nodes the alpha vectors belong to.

    Args:
        pomdp: The model.
        horizon: The number of steps; by default the model's own, or unlimited.
        tol: The `error_bound` to reach. By default 1e-4 of the value or, with a horizon, 1e-9.
            It is less where choices change only a small part of the value.
        max_iterations: A cap on rounds. Unlike one on time, it gives the same answer every time.
        max_seconds: A cap on running time. With it, falling short of `tol` is no error: read
            `.converged`. With none of `tol`, `max_seconds` and `max_iterations`, it stops after
            a minute with a warning.
        progress: Whether to show both bounds as they tighten.
        throw: Whether falling short of `tol` raises a `RuntimeError`. Ctrl-C never does.

    Example:
        >>> import admjax as adm
        >>> round(float(anytime_search(adm.problems.tiger(), tol=1e-3).value), 2)
        19.37
    """
    caps = {"tol": tol, "max_iterations": max_iterations, "max_seconds": max_seconds}
    return solve_anytime(pomdp, horizon=horizon, progress=progress, throw=throw, **caps)


def solve_anytime(
    pomdp: DiscretePOMDP, stop: threading.Event | None = None, /, **options: Any
) -> Solution:
    """`anytime_search`, which also ends once `stop` is set."""
    require_pomdp(pomdp)
    check_keywords(options, anytime_search.__kwdefaults__ or {})
    horizon, most = (
        None if options.get(name) is None else as_count(name, options[name])
        for name in ("horizon", "max_iterations")
    )
    tol, seconds = (as_positive(name, options.get(name)) for name in ("tol", "max_seconds"))
    budget = Budget(tol, most, seconds, bool(options.get("progress")))
    unlimited = tol is None and most is None and seconds is None
    meter = Meter(DEFAULT_SECONDS if unlimited else seconds, stop)
    model, dtype = stop_gradients(pomdp), np.dtype(pomdp.gamma.dtype)
    tables = host_tables(model, meter, horizon or pomdp.horizon)
    known, history = _tighten(tables, budget, dtype)

    gap, done = _gap(known[:2], dtype), len(history)
    converged = gap <= _goal(tables, known, tol, dtype)
    if not (converged or meter.stop.is_set()) and options.get("throw", True):
        bounds = f"The optimum is between {known.lower:.7g} and {known.upper:.7g}"
        if unlimited:
            warn(f"{bounds} after {meter.seconds:.0f} s. Pass max_seconds= or tol= to go on.")
        elif seconds is None:
            raise RuntimeError(f"{bounds}, {gap:.2g} apart. {_remedy(known, dtype, done == most)}")

    alphas, actions, nodes = policy.alpha_vectors(tables, known, dtype)
    vectors = AlphaVectorPolicy(model, alphas, actions)
    agent = ConditionalPlan(*policy.plan(tables, known)) if tables.horizon else vectors
    history.append((meter.seconds, known.lower, known.upper))
    solution = as_solution(agent, vectors, history, done, converged)
    if not is_traced(pomdp):
        return solution
    values, graph = (solution.value, solution.alphas), policy.controller(tables, known)
    value, alphas = with_host_slopes(pomdp, values, *graph, nodes, tables.horizon)
    agent = agent if tables.horizon else AlphaVectorPolicy(pomdp, alphas, actions)
    return dataclasses.replace(solution, value=value, alphas=alphas, policy=agent)


def _tighten(tables: SearchTables, budget: Budget, dtype: np.dtype) -> tuple[Bounds, list[Any]]:
    """The last bounds, and the seconds and both bounds after each round."""
    known, history = first_bounds(tables), []
    try:
        with (
            # The products are small. BLAS threads gain little, and on a busy machine their waits
            # for each other make the search ten times slower.
            threadpool_limits(1, "blas"),
            contextlib.closing(tables.meter),
            _display() as show,
            contextlib.suppress(Stopped),
        ):
            for known in itertools.islice(rounds(tables), budget.max_iterations):
                history.append((tables.meter.seconds, known.lower, known.upper))
                if budget.progress:
                    show(*history[-1])
                # Small stakes still decide the policy where `dtype` cannot show them in the value.
                gap, most = known.upper - known.lower, budget.tol or _widest(tables, known)
                if gap <= most and _gap(known[:2], dtype) <= _goal(
                    tables, known, budget.tol, dtype
                ):
                    break
                if gap <= _rounding(known, dtype, 0.1):
                    break
    except KeyboardInterrupt:
        tables.meter.stop.set()
    return known, history


@contextlib.contextmanager
def _display() -> Iterator[Callable[[float, float, float], None]]:
    """A line on standard error that a terminal or a notebook rewrites. A log gets ever fewer."""
    live, due = None, 0.0

    def show(seconds: float, lower: float, upper: float) -> None:
        from rich.console import Console
        from rich.live import Live

        nonlocal live, due
        line = f"{seconds:7.1f} s  lower {lower:.7g}  upper {upper:.7g}  gap {upper - lower:.3g}"
        if live is not None:
            live.update(line, refresh=True)
        elif seconds >= due:
            console = Console(stderr=True, highlight=False)
            if not (console.is_terminal or console.is_jupyter):
                console.print(line)
                due = max(1.5 * seconds, seconds + _QUIET_SECONDS)
            elif seconds > _QUIET_SECONDS:
                live = Live(
                    line, console=console, auto_refresh=False, transient=True, redirect_stdout=False
                )
                cleanup.callback(live.stop)
                live.start(refresh=True)

    with contextlib.ExitStack() as cleanup:
        yield show


def host_tables(pomdp: DiscretePOMDP, meter: Meter, horizon: int | None) -> SearchTables:
    """The tables of a model that a search can take."""
    require_pomdp(pomdp)
    if is_traced(pomdp) or np.ndim(pomdp.gamma):
        raise ValueError(
            "This search runs on the host, so it takes one concrete POMDP. Under jit or vmap, "
            "solve takes small models, and gives derivatives too."
        )
    if horizon is None and np.asarray(pomdp.gamma) == 1:
        raise ValueError("A POMDP needs gamma < 1 or horizon=.")
    tables = SearchTables(pomdp, meter, horizon)
    if float(abs(tables.R).max()) * tables.span > float(np.finfo(pomdp.gamma.dtype).max) / 8:
        raise ValueError(f"The values may not fit in {pomdp.gamma.dtype}. Scale the rewards down.")
    return tables


def as_solution(
    agent: Agent, vectors: AlphaVectorPolicy, history: list[Any], iterations: int, converged: bool
) -> Solution:
    """The result in the model's type. `history` holds seconds and both bounds, the best last."""
    dtype = np.dtype(vectors.alphas.dtype)
    seconds, lower, upper = np.array(history).T
    columns = seconds, rounded(lower, dtype, -1), rounded(upper, dtype, 1)
    return Solution(
        value=to_device(columns[1][-1], dtype),
        error_bound=to_device(_gap(history[-1][1:], dtype), dtype),
        policy=agent,
        alphas=vectors.alphas,
        actions=vectors.actions,
        iterations=to_device(iterations, np.int32),
        converged=to_device(converged, bool),
        history=History(*(to_device(column, dtype) for column in columns)),
    )


def value_size(tables: SearchTables, lower: float, upper: float) -> float:
    """The size of a value between these bounds, which a default tolerance is a share of.

    Near zero it counts as a small share of a reward, and an offset in the rewards does not count.
    """
    return max(min(abs(lower), abs(upper), float(tables.stakes.spread)), tables.small_value)


def _goal(tables: SearchTables, known: Bounds, tol: float | None, dtype: np.dtype) -> float:
    """`tol`, or a share of the value, or of the stakes where those are far smaller."""
    size = value_size(tables, known.lower, known.upper)
    share = _EXACT_TOL if tables.horizon else _DEFAULT_TOL
    return tol or max(min(size * share, _widest(tables, known)), _rounding(known, dtype))


def _widest(tables: SearchTables, known: Bounds) -> float:
    """The widest default gap that the stakes allow."""
    return _DEFAULT_TOL * float(tables.stakes.cap(known.seen - known.lower))


def _rounding(known: Bounds, dtype: np.dtype, roundings: float = 6) -> float:
    """A gap this narrow may be due to the search's rounding, and so many more in `dtype`."""
    size = min(abs(known.lower), abs(known.upper))
    return known.rounding + roundings * unit_roundoff(dtype) * size


def _gap(bounds: Sequence[Any], dtype: np.dtype) -> float:
    """The gap between two bounds, as the model's type can hold them."""
    lower, upper = rounded(bounds[0], dtype, -1), rounded(bounds[1], dtype, 1)
    return float(rounded(float(upper) - float(lower), dtype, 1))


def _remedy(known: Bounds, dtype: np.dtype, capped: bool) -> str:
    if capped:
        return "Raise max_iterations, or pass throw=False and read .converged."
    if _gap(known[:2], dtype) <= _rounding(known, dtype):
        return f"Rounding in {dtype} leaves that much: loosen tol=."
    return "The search gains no more: loosen tol=, or pass max_seconds= for the answer so far."
