"""Monte Carlo tree search: descend, expand, value the leaf, and back up.

On a CPU, the whole search is one kernel if the model allows it. If not, XLA still compiles a small
loop into one, and runs a body of at most eight operations without its scheduler. So the work is
shared evenly between a descent and a backup that are both small, and as little as possible happens
between them: the backup makes each state's next choice, and readies the next simulation.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from ..._numerics.arrays import unit_roundoff
from ..._numerics.control import run_if, select
from ..._numerics.xla.batching import in_turn
from ..._numerics.xla.one_kernel import as_one_kernel
from ...core import Discrete, RandomPolicy, Step, Uniform
from ...core._errors import as_count, as_real, refuse_large
from ...core._interfaces import Policy, draw
from ...core._iteration import Status
from ...core._simulation import StepsLeft, has_outcomes, substreams
from .._lookahead.rollout_lookahead import rollout_value
from .._planner.dynamics import SearchDynamics, after, entry, with_entry
from .._planner.planner import LeafPlanner, Plan, Root, greedy
from .._planner.state_index import StateIndex
from .._planner.values import Values, as_policy, as_values, value_of
from .tree import COUNT, DEAD, UNSEEN, VALUE, Path, Place, Progress, Tree, without_huge_losses
from .widening import allowed_choices, as_widening, proposal_key, proposed_action, widened_draw

_STATE_WIDENING, _ACTION_WIDENING = (1.0, 0.25), (2.0, 0.5)
_FEW_ACTIONS = 8
# By default, the root's actions share this part of its visits evenly, however badly they begin.
_EVEN_SHARE = 0.1


class MCTS(LeafPlanner):
    """Monte Carlo tree search, with progressive widening (book, section 9.6).

    A simulation takes untried actions first, and then the one with the largest
    `Q(s, a) + c sqrt(ln N(s) / N(s, a))`. It ends at `depth`, or at a new state, which gives its
    leaf value. `Q` is the mean of the returns. Statistics are kept by state, however it was
    reached (and by time, before a horizon), and every visit draws its outcome afresh.

    If it meets a loss over a thousand times any other return, it searches again and rules out the
    actions that lead there. That search is kept if the root, and any rollouts, then avoid the loss.

    Widening `(k, alpha)` allows `k n**alpha` choices at the `n`-th visit, rounded up.

    Args:
        model: Any problem.
        depth: The most steps in a simulation.
        simulations: How many to run.
        exploration: The constant `c`, in units of value. By default it is half the range of the
            returns so far and, unless there is a `prior`, each first action is sure of an even
            part of a tenth of the visits.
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
        if (policy := self.rollout_policy) is not None:
            self.rollout_policy = as_policy("rollout_policy", policy, self.model.horizon)
        if self.state_widening is not None:
            self.state_widening = as_widening("state_widening", self.state_widening)

        if isinstance(space := self.model.action_space, Discrete):
            if self.action_widening is not None or self.proposal is not None:
                raise ValueError("action_widening and proposal are for a Box of actions.")
            if self.prior is not None:
                self.prior = as_values("prior", self.prior, self.model, (space.n,))
        else:
            if self.prior is not None:
                raise ValueError("prior is for Discrete actions. For a Box, give a proposal.")
            given = _ACTION_WIDENING if self.action_widening is None else self.action_widening
            factor, power = map(float, as_widening("action_widening", given))
            self.action_widening = factor, power
            proposal = RandomPolicy() if self.proposal is None else self.proposal
            self.proposal = as_policy("proposal", proposal)

        dynamics = SearchDynamics(self.model)
        index = StateIndex(dynamics, self.simulations + 1, self.model.horizon is not None)
        noise = self.simulations * self._levels * (dynamics.noise_bytes + 4)
        row = index.row_bytes + self._parts * self._width * dynamics.dtype.itemsize
        what = f"{self.simulations:,} simulations of depth {self._levels:,}"
        refuse_large(what, noise + index.size * row, "Lower simulations or depth.")

    @property
    def _width(self) -> int:
        """The most actions that a node holds."""
        if self.action_widening is None:
            return SearchDynamics(self.model).space.n
        factor, power = self.action_widening
        return min(math.ceil(factor * self.simulations**power), self.simulations)

    @property
    def _parts(self) -> int:
        """The numbers that a node holds for an action: two more where its mean could stall."""
        dtype = SearchDynamics(self.model).dtype
        return 5 if self.simulations * self._levels * unit_roundoff(dtype) > 2**-9 else 3

    def _search(self, root: Root) -> tuple[Plan, Status]:
        return in_turn(lambda: Simulations(self, root).run()), Status.start()


class Simulations:
    """One search, while it is traced.

    A learner may give its own discount, and a `leaf` value that takes the steps left as well.
    """

    # The size of the values, where the returns do not show it.
    ordinary: ArrayLike = 0

    def __init__(
        self,
        planner: MCTS,
        root: Root,
        *,
        gamma: Array | None = None,
        leaf: Callable[[PyTree, StepsLeft], Array] | None = None,
    ) -> None:
        self.planner, self.root, self.width = planner, root, planner._width
        self.levels, self.draws = planner._levels, planner.simulations * planner._levels
        self.dynamics = dynamics = SearchDynamics(planner.model).prepared_for(self.draws)
        self.index = StateIndex(dynamics, planner.simulations + 1, root.left is not None)
        if gamma is not None:
            dynamics.gamma = gamma.astype(dynamics.dtype)
        self.leaf = leaf or (lambda state, left: planner._leaf(state))
        real = any(jnp.issubdtype(p.dtype, jnp.floating) for p in jax.tree.leaves(root.state))
        never_recurs = real and dynamics.noise_bytes > 0 and not has_outcomes(planner.model)
        self.state_widening = planner.state_widening or (_STATE_WIDENING if never_recurs else None)

    def run(self) -> Plan:
        """Run every simulation, and read the plan from the root."""
        return self.plan(self.grow_tree())

    def grow_tree(self) -> Tree:
        """The tree after every simulation."""
        root, dtype, size = self.root, self.dynamics.dtype, self.index.size
        self.noise = self.dynamics.draw(root.stream, self.draws)
        streams = substreams(root.stream, 3)
        if self.state_widening is not None:
            self.picks = draw(Uniform(self.draws), entry(streams, 0), 0, dtype)
        if self.planner.proposal is not None:
            self.proposal_streams = substreams(entry(streams, 1), self.planner.simulations)
        if self.planner.rollout_policy is not None:
            self.rollout_streams = substreams(entry(streams, 2), self.planner.simulations)

        nodes = jnp.zeros((size, self.planner._parts, self.width), dtype)
        choices = jnp.full(size, UNSEEN, jnp.int32)
        extremes = jnp.full(2, -jnp.inf, dtype)
        tree = Tree(self.index.empty(), nodes, choices, extremes, self._empty_store())
        row = self.index.find(tree.keys, root.state, root.left)
        self.start = Place(jnp.int32(0), root.state, row, jnp.bool_(False))
        path = Path(jnp.zeros(self.levels, jnp.int32), jnp.zeros(self.levels, dtype))
        tree = self._expand(tree, self.start, root.allowed, jnp.zeros((), dtype))
        first = Progress(tree, self.start, path, jnp.int32(0))

        def grow(floor: Array) -> Tree:
            def simulate_all(first: Progress) -> Progress:
                simulate = functools.partial(self._simulate, floor)
                return lax.while_loop(lambda now: now.first_draw < self.draws, simulate, first)

            return as_one_kernel(simulate_all, first).tree

        return without_huge_losses(grow, tree, row, self.ordinary)

    def plan(self, tree: Tree) -> Plan:
        """What the root of a grown tree says."""
        node, visits = entry((tree.nodes, tree.visits), self.start.row)
        Q = jnp.where(visits > 0, node[VALUE], -jnp.inf)
        if self.planner.proposal is None:
            plan = greedy(Q, visits=visits)
        else:
            choices = jnp.arange(self.width, dtype=jnp.int32)
            actions = jax.vmap(self._candidate)(choices)
            # A late candidate may lead on one lucky return.
            best = greedy(jnp.where(visits == visits.max(), Q, -jnp.inf))
            plan = Plan(actions[best.action], best.value, Q, visits=visits, candidates=actions)
        value = jnp.where((tree.extremes < jnp.inf).all(), plan.value, jnp.nan)
        return dataclasses.replace(plan, value=value)

    def _simulate(self, floor: Array, now: Progress) -> Progress:
        """One simulation. A reward or leaf value below `floor` is a dead end."""
        now = self._descend(now, floor)
        end, path = now.place, now.path
        lost = entry(path.rewards, end.level - 1) < floor
        dead = jnp.where(end.ended, lost, entry(now.tree.choices, end.row) == DEAD)
        if self.planner.rollout_policy is None:
            value = jnp.where(end.ended, 0, self._leaf(now.tree, end)).astype(self.dynamics.dtype)
            dead, strayed = dead | (value <= floor), False
        else:
            stream = entry(self.rollout_streams, now.first_draw // self.levels)
            start = end.state, end.ended, end.level, self.root.left
            value = rollout_value(self.planner, self.dynamics, stream, *start)
            # A rollout may meet a loss that the tree will learn to avoid, so at first it is left
            # out. One that still does so in the second half counts, and spoils this search.
            strayed = (value < floor) & (now.first_draw < self.draws // 2)

        def add(carry: tuple[Tree, Array]) -> tuple[Tree, Array]:
            masked = self.root.allowed is not None
            allowed = self.dynamics.available(end.state) if masked else None
            return self._expand(carry[0], end, allowed, value), jnp.bool_(False)

        # Passing `dead` through keeps its read of the tree before the write, and so spares a copy.
        grows = ~(end.ended | dead) & (end.level < self.levels)
        tree, dead = run_if(grows, add, (now.tree, dead))
        tree = tree.ruled_out(path.edges, end.level, dead, self.start.row, self._choose)
        # The states further up can avoid a dead end, so their means do not change.
        dropped = dead | strayed
        end, first_draw = select(dropped, self.start, end), now.first_draw + dropped * self.levels
        return self._backup(Progress(tree, end, path, first_draw), value)

    def _descend(self, now: Progress, floor: Array) -> Progress:
        """Follow the choices to a new state, the episode's end, a huge loss or the full depth."""
        tree = now.tree

        def goes_on(carry: tuple[Place, Path]) -> Array:
            at = carry[0]
            return ~at.ended & (at.level < self.levels) & (entry(tree.choices, at.row) >= 0)

        def step(carry: tuple[Place, Path]) -> tuple[Place, Path]:
            at, path = carry
            choice = entry(tree.choices, at.row)
            edge = tree.edge(at.row, choice)
            (state, reward, ended), row = self._successor(now, at, choice, edge)
            path = with_entry(path, at.level, Path(edge, reward))
            return Place(at.level + 1, state, row, ended | (reward < floor)), path

        return Progress(tree, *lax.while_loop(goes_on, step, (now.place, now.path)), now.first_draw)

    def _successor(
        self, now: Progress, at: Place, choice: Array, edge: Array
    ) -> tuple[Step, Array]:
        """One step of a descent, and the row that it reaches."""
        tree, draw = now.tree, now.first_draw + at.level
        if self.state_widening is not None:
            visits, pick = entry(entry(tree.nodes, at.row)[COUNT], choice), entry(self.picks, draw)
            draw = widened_draw(self.state_widening, edge, visits, pick, self.draws)
        action, left = self._action(at, choice), after(self.root.left, at.level)
        step = self.dynamics.step(at.state, action, entry(self.noise, draw), left)
        return step, self.index.find(tree.keys, step.state, after(left))

    def _backup(self, now: Progress, value: Array) -> Progress:
        """Add the return to each edge of the path, from the last, and end up at the root."""

        def step(carry: tuple[Tree, Place, Array, Array]) -> tuple[Tree, Place, Array, Array]:
            tree, place, first_draw, value = carry
            level = place.level - 1
            edge, reward = entry(now.path, level)
            value = reward + self.dynamics.gamma * value
            row, choice = tree.row_and_choice(edge)
            nodes = tree.nodes_after(row, choice, value, self.planner.prior is not None)
            tree, value, met = self._passed_up(tree._replace(nodes=nodes), row, choice, value)
            extremes = jnp.maximum(tree.extremes, jnp.stack([-met, met]))
            chosen = self._choose(entry(nodes, row), extremes, at_root=level == 0)
            choices = with_entry(tree.choices, row, chosen)
            first_draw = jnp.where(level == 0, first_draw + self.levels, first_draw)
            tree = tree._replace(choices=choices, extremes=extremes)
            return tree, self.start._replace(level=level), first_draw, value

        first = now.tree, now.place, now.first_draw, value
        tree, place, first_draw, _ = lax.while_loop(lambda carry: carry[1].level > 0, step, first)
        return Progress(tree, place, now.path, first_draw)

    def _passed_up(
        self, tree: Tree, row: Array, choice: Array, value: Array
    ) -> tuple[Tree, Array, Array]:
        """Once a node has a return: the tree, what its parent gets, and what `extremes` gets."""
        return tree, value, value

    def _empty_store(self) -> PyTree:
        return None

    def _leaf(self, tree: Tree, at: Place) -> Array:
        return self.leaf(at.state, after(self.root.left, at.level))

    def _expand(self, tree: Tree, at: Place, allowed: Array | None, value: Array) -> Tree:
        """The tree with a node for a new state, whose leaf had this `value`."""
        weights = zeros = jnp.zeros(self.width, self.dynamics.dtype)
        allowed = jnp.ones(self.width, bool) if allowed is None else allowed
        valid, first = allowed.any(), allowed
        if self.planner.prior is not None:
            prior = value_of("prior", self.planner.prior, at.state, zeros.dtype, zeros.shape)
            prior = jnp.where(allowed, prior, 0)
            valid &= ((prior >= 0) & (prior < jnp.inf)).all()
            prior = jnp.where(prior.sum() > 0, prior, allowed)
            first = weights = prior / prior.sum()
        values = jnp.where(allowed, zeros + jnp.inf, -jnp.inf)
        node = jnp.stack([zeros, values, weights, zeros, zeros][: tree.nodes.shape[1]])
        left = after(self.root.left, at.level)
        keys = self.index.take(tree.keys, at.row, at.state, left)
        nodes, choices = with_entry((tree.nodes, tree.choices), at.row, (node, first.argmax()))
        return Tree(keys, nodes, choices, jnp.where(valid, tree.extremes, jnp.nan), tree.store)

    def _choose(
        self, node: Float[Array, "part action"], extremes: Array, at_root: ArrayLike = False
    ) -> Int[Array, ""]:
        """The next action of a node that has been visited."""
        scores = self._scores(node, extremes)
        if self.planner.exploration is None and self.planner.prior is None:
            # The default bonus follows the returns so far, so it is too small to bring back an
            # action whose first few missed a prize. Further down, such bad luck averages out.
            starved = node[COUNT] < _EVEN_SHARE / self.width * node[COUNT].sum()
            scores = jnp.where(at_root & starved & (scores > -jnp.inf), jnp.inf, scores)
        if self.planner.action_widening is not None:
            offered = allowed_choices(self.planner.action_widening, node[COUNT].sum() + 1)
            scores = jnp.where(jnp.arange(self.width) < offered, scores, -jnp.inf)
        return _first_largest(scores)

    def _scores(self, node: Float[Array, "part action"], extremes: Array) -> Float[Array, " a"]:
        """Each action's value with its bonus for exploration."""
        (counts, Q, weights, *_), exploration = node, self.planner.exploration
        if exploration is None:
            spread = extremes[0] + extremes[1]
            exploration = jnp.where(spread > 0, spread / 2, 1)
        total = counts.sum()
        if self.planner.prior is None:
            return Q + exploration * jnp.sqrt(jnp.log(total)) * weights
        tried = jnp.where(jnp.isfinite(Q), counts, 0)
        mean = jnp.where(tried > 0, tried * Q, 0).sum() / jnp.maximum(tried.sum(), 1)
        return jnp.where(jnp.isposinf(Q), mean, Q) + exploration * jnp.sqrt(total) * weights

    def _candidate(self, choice: Array) -> Array:
        """The action that one of the root's choices stands for."""
        return self._action(self.start, choice)

    def _action(self, at: Place, choice: Array) -> Array:
        if (proposal := self.planner.proposal) is None:
            return choice
        key = proposal_key(self.proposal_streams, at.row, choice)
        return proposed_action(self.dynamics, proposal, key, at.state)


def _first_largest(scores: Float[Array, " a"]) -> Int[Array, ""]:
    """`argmax`. For a few scores, comparing them in line makes the whole search a fifth faster."""
    if len(scores) > _FEW_ACTIONS:
        return lax.argmax(scores, 0, jnp.int32)
    best, index = scores[0], jnp.int32(0)
    for action in range(1, len(scores)):
        better = scores[action] > best
        best, index = jnp.where(better, scores[action], best), jnp.where(better, action, index)
    return index
