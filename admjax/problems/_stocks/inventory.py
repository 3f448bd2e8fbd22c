"""Ordering a product that spoils: a large finite problem with no stored table."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from ..._numerics.arrays import array_module, to_device
from ...core import FiniteProblem
from ...core._errors import as_count
from ...core._interfaces import Outcomes
from ...core._pytrees import stored_as
from ...models import Records
from .._build import Number, as_indices, require_range, store_numbers


@stored_as("problems.PerishableInventory")
class PerishableInventory(FiniteProblem):
    """The problem that `perishable_inventory` describes, with its arguments as fields."""

    lifetime: int = eqx.field(static=True)
    lead_time: int = eqx.field(static=True)
    max_order: int = eqx.field(static=True)
    max_demand: int = eqx.field(static=True)
    mean_demand: Float[Array, ""]
    order_cost: Float[Array, ""]
    shortage_cost: Float[Array, ""]
    waste_cost: Float[Array, ""]
    holding_cost: Float[Array, ""]
    gamma: Float[Array, ""]

    def __post_init__(self) -> None:
        for name in "lifetime", "lead_time", "max_order", "max_demand":
            setattr(self, name, as_count(name, getattr(self, name)))
        if self._n_digits * math.log2(self.n_actions) >= 31:
            raise ValueError(
                f"lifetime, lead_time and max_order give {self.n_actions}**{self._n_digits} "
                "states, past the limit of 2**31 - 1."
            )
        store_numbers(self)
        require_range("mean_demand", self.mean_demand, math.inf)

    @property
    def n_states(self) -> int:
        return self.n_actions**self._n_digits

    @property
    def n_actions(self) -> int:
        return self.max_order + 1

    @property
    def start(self) -> Float[Array, " s"]:
        """An empty shelf, and nothing on order."""
        return (jnp.arange(self.n_states) == 0).astype(self.gamma.dtype)

    def initial(self, noise: Float[Array, ""]) -> Int[Array, ""]:
        # Drawing from `start` would build a table with an entry for every state.
        return jnp.int32(0)

    def outcomes(self, state: Int[Array, ""], action: Int[Array, ""]) -> Outcomes:
        """One outcome for each demand, in elementwise arithmetic that fuses into a backup."""
        base, demand = np.int32(self.n_actions), jnp.arange(self.max_demand + 1, dtype=jnp.int32)
        # `lax.div` and `lax.rem` skip the sign corrections of `//` and `%`.
        rest, stock = jnp.asarray(state, jnp.int32), []
        for _ in range(self.lifetime):
            stock.append(lax.rem(rest, base))
            rest = lax.div(rest, base)

        # Ageing moves every digit down a place: the oldest drops out, and the due order arrives.
        oldest = on_hand = stock[0]
        aged = jnp.broadcast_to(rest * base ** (self.lifetime - 1), demand.shape)
        for place, units in enumerate(stock[1:]):
            on_hand += units
            aged += jnp.clip(on_hand - demand, 0, units) * base**place
        cost = (
            self.shortage_cost * jnp.maximum(demand - on_hand, 0)
            + self.waste_cost * jnp.maximum(oldest - demand, 0)
            + self.holding_cost * jnp.maximum(on_hand - jnp.maximum(demand, oldest), 0)
        )

        # The action comes last, so a `vmap` over actions shares all of the above.
        order = jnp.asarray(action, jnp.int32)
        reached = aged + order * base ** (self._n_digits - 1)
        return self._demand_probs(), reached, -(cost + self.order_cost * order)

    def encode(self, digits: Int[ArrayLike, "*batch d"] | Sequence[Any]) -> Int[Array, "*batch"]:
        """The state with these digits: orders in transit, newest first, then stock by age."""
        counts = as_indices("digits", digits, 0, self.max_order)
        if counts.shape[-1:] != (self._n_digits,):
            raise ValueError(f"digits must have {self._n_digits} columns: {counts.shape}.")
        places = np.broadcast_to(self._places(), counts.shape)
        return to_device((counts * places).sum(-1), jnp.int32)

    def decode(self, state: Int[ArrayLike, "*batch"] | Sequence[Any]) -> Int[Array, "*batch d"]:
        """The digits of a state; the inverse of `encode`."""
        index = as_indices("state", state, 0, self.n_states - 1)
        digits = [index // place % self.n_actions for place in self._places()]
        return to_device(array_module(index).stack(digits, -1), jnp.int32)

    @property
    def _n_digits(self) -> int:
        return self.lifetime + self.lead_time - 1

    @property
    def _records(self) -> Records:
        """The digits by name, for pictures."""
        names = [f"due_in_{steps}" for steps in range(self.lead_time - 1, 0, -1)]
        names += [f"aged_{steps}" for steps in range(self.lifetime)]
        return Records(**dict.fromkeys(names, range(self.n_actions)))

    def _places(self) -> Int[np.ndarray, " d"]:
        return self.n_actions ** np.arange(self._n_digits)[::-1]

    def _demand_probs(self) -> Float[Array, " k"]:
        mean, dtype = self.mean_demand, self.mean_demand.dtype
        demand = np.arange(self.max_demand, dtype=dtype)
        log_factorials = np.array([math.lgamma(count + 1) for count in demand], dtype)
        safe = jnp.where(mean == 0, 1, mean)
        head = jnp.exp(jnp.log(safe) * demand - safe - log_factorials)
        # A mean of 0 has no logarithm. First-order terms give its value and its derivative.
        head = jnp.where(mean == 0, (1 - mean) * (demand == 0) + mean * (demand == 1), head)
        probs = jnp.append(head, jnp.where(head.sum() > 1, 0, 1 - head.sum()))
        return probs / probs.sum()


def perishable_inventory(
    lifetime: int = 5,
    lead_time: int = 2,
    max_order: int = 9,
    max_demand: int = 20,
    mean_demand: Number = 4.0,
    order_cost: Number = 3.0,
    shortage_cost: Number = 5.0,
    waste_cost: Number = 7.0,
    holding_cost: Number = 1.0,
    gamma: Number = 0.99,
) -> PerishableInventory:
    """Order a product that spoils, against random demand: a million states and no table.

    Each step places an order and meets demand from the oldest stock first. What is left of the
    oldest stock is wasted. Then the rest ages, and the order that is due arrives. The model is
    that of De Moor et al. (2022), with Poisson demand.

    A state is a number in base `max_order + 1`. Its digits are the `lead_time - 1` orders in
    transit, newest first, then the stock of each age, youngest first. `encode` and `decode`
    convert. The start is state 0, which has nothing on the shelf or on order.

    Args:
        lifetime: The number of steps in which a unit can be sold.
        lead_time: The number of steps from an order to the first in which it can be sold.
        max_order: The largest order. The action is the number of units.
        max_demand: The largest demand, which takes the whole tail of the distribution.
        mean_demand: The mean of the Poisson distribution.
        order_cost: The cost of each unit ordered.
        shortage_cost: The cost of each unit of demand that is not met.
        waste_cost: The cost of each unit that expires.
        holding_cost: The cost of each unit kept for the next step.
        gamma: The discount.

    Example:
        >>> import admjax as adm
        >>> shop = adm.problems.perishable_inventory()
        >>> _, reached, rewards = shop.outcomes(shop.encode([6, 4, 0, 0, 2, 1]), 5)
        >>> shop.decode(reached[2]).tolist(), rewards[2].item()  # after a demand of 2
        ([5, 6, 4, 0, 0, 1], -20.0)
    """
    sizes: Any = lifetime, lead_time, max_order, max_demand
    numbers: Any = mean_demand, order_cost, shortage_cost, waste_cost, holding_cost, gamma
    return PerishableInventory(*sizes, *numbers)
