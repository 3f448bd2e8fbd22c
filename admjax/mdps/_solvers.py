"""The exact solvers of the book's chapter 7, and their relatives.

Each takes a `DiscreteMDP`, a `SparseMDP` or any `FiniteProblem`, works under `jit` and `vmap`,
and is differentiable in the model. Ties go to the lowest action; at `gamma=1`, first to actions
that lead to termination. The derivative at a tie is that of the chosen action.
"""

from typing import TypedDict, Unpack

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float

from ..core import FiniteProblem
from ..core._errors import as_count, check_keywords
from ..core._interfaces import Policy
from ._methods import Exact, GaussSeidel, Method, Modified, Soft
from ._policy_tables import as_table
from ._run import positive, run
from ._solution import AverageSolution, Solution


class Options(TypedDict, total=False):
    """The keywords that every iterative solver takes.

    Attributes:
        tol: The bound on `max|U - U*|` to reach. By default the bound comes to about 1e-8 of the
            largest value, or the tightest that the precision can certify, and each state settles
            on its own scale too. Where no bound is known, as may be at `gamma=1`, it bounds the
            residual.
        initial: Values to start from.
        max_iterations: A cap on iterations.
        max_seconds: A cap on running time, compilation apart. With it, falling short of the
            tolerance is no error: read `.converged`.
        trace: Whether to keep every iterate. Unless `max_iterations` is given, this caps the
            iterations at 10,000, and fewer on large models.
        progress: Whether to show a progress bar.
        throw: Whether a failure raises a `RuntimeError`. If not, `.converged` is false and
            derivatives are NaN.
        mesh: Devices to share the states of a sparse or table-free model among.
    """

    tol: ArrayLike | None
    initial: Float[Array | np.ndarray, " s"] | None
    max_iterations: int | None
    max_seconds: float | None
    trace: bool
    progress: bool
    throw: bool
    mesh: Mesh | None


def checked(options: Options) -> Options:
    """Refuse a keyword that is not an option, as Python would."""
    check_keywords(options, Options.__annotations__)
    return options


def value_iteration(
    mdp: FiniteProblem, *, residual_tol: ArrayLike | None = None, **options: Unpack[Options]
) -> Solution:
    """Repeat the backup `U = max_a (R + gamma T U)`, from zero (book, section 7.5).

    It stops as soon as the changes of one sweep pin the optimum down to `tol`, and returns that
    estimate. With `residual_tol`, or when it is cut short, it returns the last sweep as it is.

    Args:
        residual_tol: The book's rule, in place of `tol`: stop once no value changes this much.
        options: See `Options`.

    Example:
        >>> import admjax as adm
        >>> drone = adm.problems.delivery_drone()
        >>> sweeps = adm.mdps.value_iteration(drone, residual_tol=1e-3, trace=True).trace.U
        >>> [round(float(u), 3) for u in sweeps[2]]
        [20.908, 12.384]
    """
    return run(mdp, Method(), residual_tol=residual_tol, **checked(options))


def gauss_seidel_value_iteration(
    mdp: FiniteProblem, *, residual_tol: ArrayLike | None = None, **options: Unpack[Options]
) -> Solution:
    """`value_iteration` that updates states in order and in place (book, section 7.6).

    It takes fewer sweeps, but they cannot be vectorised, so it is for teaching and not for speed.
    """
    return run(mdp, GaussSeidel(), residual_tol=residual_tol, **checked(options))


def policy_iteration(
    mdp: FiniteProblem, *, initial_policy: Policy | None = None, **options: Unpack[Options]
) -> Solution:
    """Evaluate a policy in full, act greedily on its values, and repeat (book, section 7.4).

    `.iterations` counts evaluations. They are linear solves for a dense model, and sweeps for a
    sparse one.

    Args:
        initial_policy: The deterministic policy to start from; by default the greedy one. At
            `gamma=1` it is first changed wherever it would never end.
        options: See `Options`.

    Example:
        >>> import admjax as adm
        >>> drone = adm.problems.delivery_drone()
        >>> solution = adm.mdps.policy_iteration(drone, initial_policy=[0, 0], trace=True)
        >>> solution.trace.policy.tolist()
        [[0, 0], [1, 1], [0, 1]]
    """
    actions = None if initial_policy is None else as_table(mdp, initial_policy)
    if actions is not None and getattr(actions, "ndim", None) != 1:
        raise ValueError("initial_policy must give one action for each state.")
    return run(mdp, Exact(), initial_policy=actions, **checked(options))  # pyright: ignore[reportArgumentType]


def modified_policy_iteration(
    mdp: FiniteProblem, *, sweeps: int | None = None, **options: Unpack[Options]
) -> Solution:
    """Policy iteration that evaluates only in part (Puterman, section 6.5). `solve` uses it.

    Args:
        sweeps: Evaluation sweeps after each improvement. By default they go on until their
            changes have shrunk tenfold and are extrapolated, and a dense model takes a linear
            solve where that is faster.
        options: See `Options`.
    """
    count = None if sweeps is None else np.asarray(as_count("sweeps", sweeps, least=0), np.int32)
    return run(mdp, Modified(count), **checked(options))  # pyright: ignore[reportArgumentType]


def backward_induction(
    mdp: FiniteProblem,
    *,
    horizon: int | None = None,
    tol: ArrayLike | None = None,
    max_seconds: float | None = None,
    trace: bool = False,
    progress: bool = False,
    throw: bool = True,
    mesh: Mesh | None = None,
) -> Solution:
    """The best values and `TimedPolicy` for a fixed number of steps.

    Args:
        horizon: The number of steps; by default the problem's own.
        tol: Fail if rounding may have cost more than this.
        trace: Whether to keep the values with 1, 2, ... steps left.
        max_seconds, progress, throw, mesh: As in `Options`.

    Example:
        >>> import admjax as adm
        >>> plan = adm.mdps.backward_induction(adm.problems.factory_machine(), horizon=3)
        >>> plan.policy.table.tolist()  # repair only while three steps are left
        [[0, 1], [0, 0], [0, 0]]
    """
    horizon = horizon_of(mdp, horizon)
    if horizon is None:
        raise ValueError("backward_induction needs horizon=, because the problem has none.")
    options = Options(
        tol=tol, max_seconds=max_seconds, trace=trace, progress=progress, throw=throw, mesh=mesh
    )
    return run(mdp, Method(), horizon=horizon, **options)


def relative_value_iteration(mdp: FiniteProblem, **options: Unpack[Options]) -> AverageSolution:
    """The best long-run reward per step: `gain + U = max_a (R + T U)` (Puterman, section 8.5).

    `gamma` is ignored and `tol` bounds the gain's error. Periodic chains converge, and so do
    models whose gain depends on the state. Where sweeps are slow or inaccurate, policy iteration on
    the host finishes the solve of a concrete model.

    Example:
        >>> import admjax as adm
        >>> round(float(adm.mdps.relative_value_iteration(adm.problems.river_swim()).gain), 4)
        0.9075
    """
    return run(mdp, Method(), average=True, **checked(options))


def soft_value_iteration(
    mdp: FiniteProblem,
    *,
    temperature: ArrayLike = 1.0,
    horizon: int | None = None,
    **options: Unpack[Options],
) -> Solution:
    """Entropy-regularised values, `U = temperature * logsumexp(Q / temperature)` (section 18.5).

    `.policy` is `softmax(Q / temperature)`, and is differentiable, in `temperature` too. Terminal
    states are worth 0.

    Args:
        temperature: The weight of the policy's entropy.
        horizon: The number of steps; by default the problem's own, or unlimited.
        options: See `Options`.
    """
    method = Soft(positive("temperature", temperature))
    return run(mdp, method, horizon=horizon_of(mdp, horizon), **checked(options))


def horizon_of(mdp: FiniteProblem, horizon: int | None) -> int | None:
    """The horizon asked for, or else the problem's own."""
    limits = [
        as_count("horizon", h) for h in (horizon, getattr(mdp, "horizon", None)) if h is not None
    ]
    return limits[0] if limits else None
