"""Questions about which states can reach which, answered by sweeps on the device."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from ..._numerics.ties import best_index, first_true, near_best
from ...models._operators import Actions, Pairs, States, Table, Values
from .model import Model

_EPISODE_SLACK = 256


def can_enter(model: Model, states: States) -> Pairs:
    """The actions that may lead into `states` in one step."""
    return model.expect(states.astype(model.R.dtype)) > 0


def reaching(model: Model, allowed: Pairs, targets: States) -> States:
    """The states from which allowed actions may reach `targets`."""
    return settled(lambda found: found | (allowed & can_enter(model, found)).any(1), targets)


def resting_states(model: Model, avoiding: States | None = None) -> tuple[States, Actions]:
    """The states that can go on for ever with no reward, and the actions that do so."""
    free = model.R == 0
    if avoiding is not None:
        free &= ~avoiding[:, None]

    def staying(states: States) -> Pairs:
        return free & ~can_enter(model, ~states)

    states = settled(lambda states: staying(states).any(1), free.any(1))
    return states, first_true(staying(states))


def absorbing_states(chain: Model) -> States:
    """The states that a chain never leaves: no step changes any bit of their index."""
    index = jnp.arange(len(chain.R))

    def keeps(bit: Array, absorbing: States) -> States:
        is_set = (index >> bit) & 1 == 1
        falls, rises = can_enter(chain, ~is_set)[:, 0], can_enter(chain, is_set)[:, 0]
        return absorbing & ~jnp.where(is_set, falls, rises)

    return lax.fori_loop(0, len(index).bit_length(), keeps, jnp.ones(len(index), bool))


def route(
    model: Model, stages: list[tuple[Pairs, States]], actions: Actions
) -> tuple[Actions, States, States]:
    """Actions that lead to a target, so that following them ends with probability 1.

    Each stage gives allowed actions and targets for the states that earlier stages left. A state
    takes the action most likely to get nearer. Returns the actions, which states have a route,
    and which of those are targets.
    """

    def stage(carry: tuple[Actions, States, States], inputs: tuple[Pairs, States]) -> tuple:
        (actions, found, ends), (allowed, targets) = carry, inputs

        def grow(carry: tuple[Actions, States, Array]) -> tuple[Actions, States, Array]:
            actions, found, _ = carry
            chances = jnp.where(allowed, model.expect(found.astype(model.R.dtype)), 0)
            new = ~found & (chances.max(1) > 0)
            return jnp.where(new, best_index(chances), actions), found | new, new.any()

        ends |= targets & ~found
        carry = actions, found | targets, jnp.bool_(True)
        actions, found, _ = lax.while_loop(lambda carry: carry[2], grow, carry)
        return (actions, found, ends), None

    nowhere = jnp.zeros_like(model.terminal)
    allowed, targets = (jnp.stack(parts) for parts in zip(*stages, strict=True))
    return lax.scan(stage, (actions, nowhere, nowhere), (allowed, targets))[0]


def sure_route(
    model: Model, stages: list[tuple[Pairs, States]], actions: Actions
) -> tuple[Actions, States, States]:
    """`route`, by actions that run no risk of a state from which there is none."""

    def doom(lost: States) -> States:
        return lost | ~(model.available & ~can_enter(model, lost)).any(1)

    def attempt(carry: tuple[tuple[Actions, States, States], Array]) -> tuple:
        lost = settled(doom, ~carry[0][1])
        safe = ~can_enter(model, lost) & ~lost[:, None]
        found = route(model, [(allowed & safe, ends) for allowed, ends in stages], actions)
        return found, (found[1] == lost).any()

    everywhere = jnp.ones_like(model.terminal)
    first = (actions, everywhere, ~everywhere), jnp.bool_(True)
    return lax.while_loop(lambda carry: carry[1], attempt, first)[0]


def recurring(model: Model, allowed: Pairs, wanted: Pairs) -> Pairs:
    """The allowed actions among the states that can take `wanted` ones again and again for ever."""

    def staying(states: States) -> Pairs:
        return allowed & states[:, None] & ~can_enter(model, ~states)

    def keep(states: States) -> States:
        pairs = staying(states)
        return reaching(model, pairs, (pairs & wanted).any(1))

    return staying(settled(keep, ~model.terminal))


def with_dead_ends(model: Model, Q: Table, lost: States) -> Table:
    """`Q`, with minus infinity for the actions that may lead to a `lost` state."""
    return jnp.where(can_enter(model, lost), -jnp.inf, Q)


def route_to_an_end(
    model: Model,
    Q: Table,
    U: Values,
    slack: Values,
    rest: tuple[States, Actions],
    trusted: Pairs | bool = False,
) -> tuple[Actions, States, States]:
    """`route` to an end by the best actions, else by the nearly best, else to rest.

    Args:
        slack: How far an action may be behind the best, and a resting state's `U` from 0.
        rest: From `resting_states`.
        trusted: Actions that count as nearly best in any case.
    """
    tied, (resting, idle_actions) = near_best(Q), rest
    nearly, at_rest = near_best(Q, slack) | trusted, resting & (abs(U) <= slack)
    stages = [(tied, model.terminal), (nearly, model.terminal), (nearly, at_rest)]
    # A cycle whose costs vanish in rounding holds its values up by the error of a whole episode.
    loosely = near_best(Q, _EPISODE_SLACK * slack) | trusted
    stages += [(loosely, model.terminal | at_rest)]
    actions, found, stopped = route(model, stages, first_true(tied))
    return jnp.where(stopped, idle_actions, actions), found, stopped


def settled(change: Callable[[States], States], states: States) -> States:
    """Apply `change` until it changes nothing."""

    def step(carry: tuple[States, Array]) -> tuple[States, Array]:
        new = change(carry[0])
        return new, (new != carry[0]).any()

    return lax.while_loop(lambda carry: carry[1], step, (states, jnp.bool_(True)))[0]
