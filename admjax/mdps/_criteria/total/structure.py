"""Where episodes can end or rest, and where they cannot, found before any sweep."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from ...._numerics.arrays import stop_gradients
from ...._numerics.control import run_if
from ...._numerics.ties import best_index, near_best
from ...._numerics.xla.barriers import prevent_hoisting
from ....core._iteration import Status
from ....models._operators import Actions, Pairs, States, Table, Values, chosen
from ..._backups.base import Backup
from ..._model.failures import Code
from ..._model.graph import absorbing_states, can_enter, reaching, resting_states, sure_route
from ..._model.model import PolicyTable
from ..base import Settings


class Structure(NamedTuple):
    """A model's graph, as far as total reward depends on it.

    Attributes:
        backup: That of the model without the actions that may lead to a lost state.
        resting: The states that may stop and take 0, the lost ones included.
        idle: The actions that they then take.
        policy, stopped: A policy that ends with probability 1, and where it does.
    """

    backup: Backup
    resting: States
    idle: Actions
    lost: States
    policy: Actions
    stopped: States


def analyse(
    backup: Backup, settings: Settings, U: Values, Q: Table, status: Status
) -> tuple[Structure, Status]:
    """The policy keeps to the user's initial one, or to the best of `Q`, wherever that ends."""
    model = backup.model
    resting, idle = resting_states(model)
    if not backup.greedy:
        # Where there is a choice, lingering in a free cycle earns the bonus without limit.
        resting, _ = resting_states(model, (model.available.sum(1) > 1) & ~model.terminal)
        lingering, _ = resting_states(model, avoiding=resting)
        status = status.unless_decided(lingering.any(), Code.UNBOUNDED, state=jnp.argmax(lingering))

    stages = [(model.available, resting)]
    if settings.initial_policy is not None:
        stages.insert(0, (chosen(settings.initial_policy, model.n_actions), resting))
    elif settings.initial is not None:
        stages.insert(0, (near_best(Q), resting & (U <= 0)))
    policy, can_end, stopped = sure_route(model, stages, best_index(Q))
    lost, at_risk = ~can_end, ~can_end & (model.start > 0)
    status = status.unless_decided(at_risk.any(), Code.ENDLESS, state=jnp.argmax(at_risk))

    barred = can_enter(model, lost) & can_end[:, None]
    if not backup.affine:
        status = _check_barred(backup, barred & model.available, lost, status)
    backup = backup.changed(lambda model: model.without(barred).stopping(lost))
    idle, stopped = jnp.where(lost, best_index(backup.model.R), idle), stopped | lost
    policy = jnp.where(stopped, idle, policy)
    return Structure(backup, resting | lost, idle, lost, policy, stopped), status


def _check_barred(backup: Backup, barred: Pairs, lost: States, status: Status) -> Status:
    """Refuse a backup that would not mind a dead end, since the risk of one is left out."""

    def check(status: Status) -> Status:
        far = jnp.array([1, 2], backup.model.R.dtype) * jnp.finfo(backup.model.R.dtype).max ** 0.5
        lookahead = prevent_hoisting(backup, status).lookahead
        bad, worse = lax.map(lambda loss: lookahead(jnp.where(lost, -loss, 0)), far)
        ignores = (barred & (worse >= bad)).any(1)
        return status.unless_decided(
            ignores.any(), Code.IGNORED_DEAD_END, state=jnp.argmax(ignores)
        )

    return run_if(status.running & barred.any(), check, status)


def as_solved(backup: Backup, known: tuple[PolicyTable, States, Pairs]) -> tuple[Backup, States]:
    """The backup without the actions that were barred, and where its derivative stops."""
    policy, stopped, barred = known
    model = stop_gradients(backup.model)

    def drop_transient_stops(stopped: States) -> States:
        """A state that rests only because it leads to an absorbing one still has a derivative."""
        chain = model.without(barred).under(policy)
        absorbing = stopped & absorbing_states(chain)
        return stopped & (absorbing | ~reaching(chain, chain.available, absorbing))

    stopped = run_if((stopped & ~model.terminal).any(), drop_transient_stops, stopped)
    return backup.changed(lambda model: model.without(barred)), stopped
