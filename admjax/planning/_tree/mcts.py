"""Monte Carlo tree search."""

import dataclasses
import math
from typing import Any

import equinox as eqx
from jaxtyping import Array, ArrayLike

from ..._numerics.arrays import unit_roundoff
from ..._numerics.xla.batching import in_turn
from ...core import Discrete, RandomPolicy
from ...core._errors import as_count, as_real
from ...core._interfaces import Policy
from .._planner.dynamics import Dynamics, refuse_large
from .._planner.planner import Fault, LeafPlanner, Plan, Root
from .._planner.state_index import StateIndex
from .._planner.values import Values, as_policy, as_values
from .simulations import Simulations

_ACTION_WIDENING = 2.0, 0.5


class MCTS(LeafPlanner):
    """Monte Carlo tree search, with progressive widening (book, section 9.6).

    A simulation takes untried actions first, and then the one with the largest
    `Q(s, a) + c sqrt(ln N(s) / N(s, a))`. It ends at `depth`, or at a new state, which gives its
    leaf value. `Q` is the mean of the returns. Statistics are kept by state, however it was
    reached (and by time, before a horizon), and every visit draws its outcome afresh.

    Widening `(k, alpha)` allows `k n**alpha` choices at the `n`-th visit, rounded up.

    Args:
        model: Any problem.
        depth: The most steps in a simulation.
        simulations: How many to run.
        exploration: The constant `c`, in units of value. By default it is half the range of the
            returns so far. With no `rollout_policy`, that search also rules out the actions that
            meet a loss over a thousand times any other return, if the root can avoid them.
        leaf_value: A number, a table `U[s]` or a function `state -> value`.
        rollout_policy: If given, it goes on from a new state to `depth`, for the leaf value.
        prior: Action probabilities, as a table `[s, a]` or a function of the state. The search
            then goes by `Q + c prior sqrt(N(s)) / (1 + N(s, a))` (section 13.4), and takes an
            untried action to be worth its state's mean return.
        state_widening: Limits the outcomes drawn for an action, and revisits those, so that the
            tree deepens where no state would recur. The default is `(1, 0.25)` if a model has
            noise and real states, and lists no outcomes. Otherwise it is `(1, 1)`: no limit.
        action_widening: Limits the actions drawn from a `Box`; by default `(2, 0.5)`. The plan
            takes the most visited of these `candidates`.
        proposal: The policy that draws them; by default `RandomPolicy`.

    Example:
        >>> import jax, admjax as adm
        >>> search = adm.planning.MCTS(adm.problems.hex_world(), depth=10, simulations=500)
        >>> int(search.plan(jax.random.key(0), 15).action)
        5
    """

    _: dataclasses.KW_ONLY
    simulations: int = eqx.field(static=True)
    exploration: ArrayLike | None = None
    rollout_policy: Policy | None = None
    prior: Values | None = None
    state_widening: tuple[ArrayLike, ArrayLike] | None = None
    action_widening: tuple[float, float] | None = eqx.field(static=True, default=None)
    proposal: Policy | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.simulations = as_count("simulations", self.simulations)
        if self.exploration is not None:
            self.exploration = as_real("exploration", self.exploration, least=0)
        if self.rollout_policy is not None:
            self.rollout_policy = as_policy(
                "rollout_policy", self.rollout_policy, self.model.horizon
            )
        if self.state_widening is not None:
            self.state_widening = _as_widening("state_widening", self.state_widening)

        if isinstance(space := self.model.action_space, Discrete):
            if self.action_widening is not None or self.proposal is not None:
                raise ValueError("action_widening and proposal are for a Box of actions.")
            if self.prior is not None:
                self.prior = as_values("prior", self.prior, self.model, (space.n,))
        else:
            if self.prior is not None:
                raise ValueError("prior is for Discrete actions. For a Box, give a proposal.")
            given = _ACTION_WIDENING if self.action_widening is None else self.action_widening
            factor, power = map(float, _as_widening("action_widening", given))
            self.action_widening = factor, power
            proposal = RandomPolicy() if self.proposal is None else self.proposal
            self.proposal = as_policy("proposal", proposal)

        dynamics = Dynamics(self.model)
        index = StateIndex(dynamics, self.simulations + 1, self.model.horizon is not None)
        noise = self.simulations * self._levels * (dynamics.noise_bytes + 4)
        refuse_large(
            f"{self.simulations:,} simulations of depth {self._levels:,}",
            noise
            + index.size * (index.row_bytes + self._parts * self._width * dynamics.dtype.itemsize),
            "Lower simulations or depth.",
        )

    @property
    def _width(self) -> int:
        """The most actions that a node holds."""
        if self.action_widening is None:
            return Dynamics(self.model).space.n
        factor, power = self.action_widening
        return min(math.ceil(factor * self.simulations**power), self.simulations)

    @property
    def _parts(self) -> int:
        """The numbers that a node holds for an action: two more where its mean could stall."""
        dtype = Dynamics(self.model).dtype
        return 5 if self.simulations * self._levels * unit_roundoff(dtype) > 2**-9 else 3

    def _search(self, root: Root) -> tuple[Plan, Fault]:
        return in_turn(Simulations(self, root).run), Fault.NONE


def _as_widening(name: str, given: Any) -> tuple[Array, Array]:
    if not hasattr(given, "__len__") or len(given) != 2:
        raise ValueError(f"{name} must be a pair (k, alpha), not {given!r}.")
    factor = as_real(f"The k of {name}", given[0], above=0)
    return factor, as_real(f"The alpha of {name}", given[1], least=0, most=1)
