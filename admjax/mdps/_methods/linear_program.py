"""The optimal values as the solution of a linear program."""

from typing import Literal, overload

import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ..._numerics.arrays import is_traced, stop_gradients
from ..._numerics.control import run_if
from ..._numerics.linear_program import minimize, minimize_with_prices
from ..._numerics.xla.barriers import prevent_hoisting
from ..._numerics.xla.callbacks import ask_host
from ..._numerics.xla.programs import filter_jit
from ...core import FiniteProblem
from ...models import DiscreteMDP, SparseMDP, to_sparse
from ...models._host import Choice, Rows
from ...models._mdp import to_entries
from .._model.graph import resting_states
from .._model.reading import read_problem
from .._solution import AverageSolution, Solution
from .._solve.options import is_average
from .._solve.running import run
from .average_policy_iteration import iterate_for_average
from .policy_iteration import PolicyIteration


@overload
def linear_program(
    mdp: FiniteProblem, *, average: Literal[True], tol: ArrayLike | None = None, throw: bool = True
) -> AverageSolution: ...
@overload
def linear_program(
    mdp: FiniteProblem, *, average: bool = False, tol: ArrayLike | None = None, throw: bool = True
) -> Solution: ...
def linear_program(
    mdp: FiniteProblem, *, average: bool = False, tol: ArrayLike | None = None, throw: bool = True
) -> Solution:
    """Minimise `sum(U)` subject to `U >= R + gamma T U` (book, section 7.7).

    HiGHS solves it on the host, by a callback under `jit`. Its policy is then evaluated exactly,
    which certifies the values and makes them differentiable. `.iterations` counts those
    evaluations: one, unless the program's own tolerance hid a better action.

    With `average=True` it minimises `sum(g)` subject to `g >= T g` and `g + U >= R + T U`, which
    gives each state's best gain `g` (Puterman, section 9.3). Further evaluations may then be
    needed, since the program is content with any way to the best gain.

    Example:
        >>> import admjax as adm
        >>> adm.mdps.linear_program(adm.problems.delivery_drone()).policy.tolist()
        [0, 1]
    """
    if is_average(average):
        return iterate_for_average(mdp, _best_for_average, tol=tol, throw=throw)
    model = stop_gradients(mdp if isinstance(mdp, DiscreteMDP) else to_sparse(mdp))
    inputs = model, *_rewards_and_resting(model)
    if is_traced(inputs):
        # An exported program has no HiGHS, and its policy iteration starts from 0.
        U = ask_host(
            _optimum, np.zeros(model.start.shape, model.start.dtype), *inputs, optional=True
        )
    else:
        U = _optimum(*inputs)
    return run(mdp, PolicyIteration(), initial=U, tol=tol, throw=throw)


@filter_jit
def _rewards_and_resting(model: DiscreteMDP | SparseMDP) -> tuple[Array, Array, Array]:
    read, status = read_problem(model)
    resting = run_if(
        read.gamma == 1, lambda ends: resting_states(prevent_hoisting(read, ends))[0], read.terminal
    )
    return read.R, resting, status.running


def _optimum(
    model: DiscreteMDP | SparseMDP, R: Array, resting: Array, valid: Array
) -> Float[np.ndarray, " s"]:
    """The program's solution. Zeros if it has none: the evaluation then says why."""
    from scipy import sparse

    (n_states, n_actions), U = R.shape, None
    if valid:
        entries, rewards = to_entries(model), np.asarray(R, float).ravel()
        terminal, gamma = np.asarray(model.terminal), float(model.gamma)
        at = entries.states * n_actions + entries.actions, entries.successors
        T = sparse.csr_array((entries.probs.astype(float), at), (rewards.size, n_states))
        own = sparse.kron(sparse.eye_array(n_states), np.ones((n_actions, 1)), format="csr")
        used = np.isfinite(rewards) & ~terminal.repeat(n_actions)
        scale = _typical(rewards[used])
        low, high = np.where(resting, 0, -np.inf), np.where(terminal, 0, np.inf)
        rows = sparse.csr_array(own - gamma * T)[used]
        U = minimize(np.ones(n_states), rows, rewards[used] / scale, low, high)
        U = None if U is None else U * scale
    return np.zeros(n_states, R.dtype) if U is None else U.astype(R.dtype)


def _best_for_average(rows: Rows) -> Choice | None:
    """The policy of the program's prices, if it has a solution."""
    from scipy import sparse

    count, n_states = len(rows.states), rows.n_states
    own = sparse.csr_array((np.ones(count), (np.arange(count), rows.states)), (count, n_states))
    moves = sparse.csr_array((rows.weights, (rows.owners, rows.columns)), own.shape)
    leaving = sparse.diags_array(rows.rates) @ own - moves
    matrix = sparse.block_array([[own, leaving], [leaving, None]])
    sides, free = (
        np.pad(rows.rewards / _typical(rows.rewards), (0, count)),
        np.full(2 * n_states, np.inf),
    )
    found = minimize_with_prices(np.repeat([1.0, 0.0], n_states), matrix, sides, -free, free)
    if found is None:
        return None
    # These say how often each action is taken in the long run, and on the way there.
    lasting, passing = found[1].reshape(2, count)
    return np.where(rows.best(lasting) > 0, rows.greedy(lasting), rows.greedy(passing))


def _typical(rewards: Float[np.ndarray, " n"]) -> float:
    """HiGHS has absolute tolerances, so it is given rewards of about 1."""
    paid = abs(rewards[rewards != 0])
    return float(np.median(paid)) if paid.size else 1.0
