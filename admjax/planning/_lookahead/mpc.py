"""Open-loop planning: choose a sequence of actions, take the first, and plan again."""

import dataclasses
import functools
import math
from typing import Any, Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, PyTree

from ..._numerics.arrays import largest
from ..._numerics.control import select
from ..._numerics.optimizers import descend
from ..._numerics.random import sampling
from ..._numerics.xla.batching import in_turn
from ..._numerics.xla.programs import jit
from ...core import Box, Discrete, Normal, Uniform
from ...core._errors import as_count, refuse_large, suggestion
from ...core._interfaces import centre_and_radius, draw
from ...core._iteration import Status
from ...core._simulation import substreams
from .._planner.dynamics import SearchDynamics, after, entry, repeated
from .._planner.planner import LeafPlanner, Plan, Root, greedy

Form = Literal["deterministic", "robust", "multi_forecast", "hindsight"]
Method = Literal["gradient", "cross_entropy"]

_SCENARIOS = 32
_ITERATIONS = {"gradient": 100, "cross_entropy": 20}
# The share of a discrete distribution that each refit keeps, so that no action vanishes at once.
_SMOOTHING = 0.3


class MPC(LeafPlanner):
    """Model-predictive control (book, section 9.9).

    It looks for the sequence of `depth` actions with the best return over some scenarios, each a
    draw of all the noise. The optimum is local, and every plan starts afresh.

    Args:
        model: Any problem.
        depth: The length of the sequence.
        form: `"deterministic"` has one scenario, with each declared noise at its median; a model
            that has only `step` draws it. `"robust"` takes the worst return of the scenarios, and
            `"multi_forecast"` their mean. `"hindsight"` takes the mean too, but lets every
            scenario choose its own actions after the first.
        scenarios: How many those three forms draw; 32 by default.
        method: `"gradient"`, the default for a `Box`, differentiates the model. It keeps to the
            bounds by a change of variables. `"cross_entropy"` refits a distribution to the best
            of its samples, and so takes discrete actions and rewards that are not smooth.
        iterations: The most steps of the method; by default 100 and 20.
        optimizer: The optax optimiser of the gradient method; by default L-BFGS.
        samples: How many sequences each round of cross entropy draws.
        elites: To how many it refits; by default an eighth.
        leaf_value: What the last state is worth: a number, a table `U[s]` or a function
            `state -> value`.

    Example:
        >>> import jax, admjax as adm
        >>> control = adm.planning.MPC(adm.problems.simple_regulator(), depth=3)
        >>> round(float(control.plan(jax.random.key(0), 0.5).action), 2)
        -0.5
    """

    _: dataclasses.KW_ONLY
    form: Form = eqx.field(static=True, default="deterministic")
    scenarios: int | None = eqx.field(static=True, default=None)
    method: Method | None = eqx.field(static=True, default=None)
    iterations: int | None = eqx.field(static=True, default=None)
    optimizer: optax.GradientTransformation | None = eqx.field(static=True, default=None)
    samples: int = eqx.field(static=True, default=256)
    elites: int | None = eqx.field(static=True, default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, known in ("form", get_args(Form)), ("method", get_args(Method)):
            given = getattr(self, name)
            if given not in known and (name, given) != ("method", None):
                raise ValueError(f"There is no {name} {given!r}. {suggestion(str(given), known)}")
        for name in "scenarios", "iterations", "samples", "elites":
            if name == "samples" or getattr(self, name) is not None:
                setattr(self, name, as_count(name, getattr(self, name)))

        dynamics = SearchDynamics(self.model)
        if self.form == "deterministic" and self.scenarios is not None:
            raise ValueError("scenarios needs a form that draws them, such as 'multi_forecast'.")
        if self._method == "gradient" and isinstance(dynamics.space, Discrete):
            raise ValueError("Discrete actions have no gradient; use method='cross_entropy'.")
        if self._method != "gradient" and self.optimizer is not None:
            raise ValueError("optimizer is for method='gradient'.")
        if self._method == "gradient" and self.elites is not None:
            raise ValueError("elites is for method='cross_entropy'.")
        if (self.elites or 0) > self.samples:
            raise ValueError(f"elites must be at most samples, {self.samples}, not {self.elites}.")
        sequences = 1 if self._method == "gradient" else self.samples
        step = dynamics.state_bytes + dynamics.noise_bytes + 8 * math.prod(dynamics.space.shape)
        refuse_large(
            f"{sequences:,} sequences of {self._levels:,} steps in {self._scenarios:,} scenarios",
            sequences * self._scenarios * self._levels * step,
            "Lower samples, scenarios or depth.",
        )

    @property
    def _method(self) -> Method:
        discrete = isinstance(self.model.action_space, Discrete)
        return self.method or ("cross_entropy" if discrete else "gradient")

    @property
    def _scenarios(self) -> int:
        return 1 if self.form == "deterministic" else self.scenarios or _SCENARIOS

    def _search(self, root: Root) -> tuple[Plan, Status]:
        search = _Search(self, root)
        run = search.gradient_ascent if self._method == "gradient" else search.cross_entropy
        return in_turn(run), Status.start()


class _Search:
    """One search, while it is traced. Sequences are held as `[scenario or 1, step, ...]`."""

    def __init__(self, planner: MPC, root: Root) -> None:
        self.planner, self.root = planner, root
        self.iterations = planner.iterations or _ITERATIONS[planner._method]
        steps = planner._scenarios, planner._levels
        draws = self.iterations * planner.samples * math.prod(steps)
        self.dynamics = dynamics = SearchDynamics(planner.model).prepared_for(draws)
        self.space = dynamics.space
        self.shape = steps[0] if planner.form == "hindsight" else 1, steps[1], *self.space.shape
        self.noise = dynamics.draw(root.stream, *steps)
        if planner.form == "deterministic" and not dynamics.is_keyed:
            self.noise = jax.tree.map(
                lambda kind, drawn: jnp.full_like(drawn, 0.5 * isinstance(kind, Uniform)),
                dynamics.noise,
                self.noise,
                is_leaf=lambda node: isinstance(node, Uniform | Normal),
            )

    def score(self, sequences: Array) -> tuple[Float[Array, ""], Array]:
        """The objective, and the actions taken in the first scenario."""
        sequences = sequences.at[:, 0].set(repeated(sequences[0, 0], len(sequences)))
        sequences = jnp.broadcast_to(sequences, (self.planner._scenarios, *self.shape[1:]))
        returns, taken = jax.vmap(self._return)(sequences, self.noise)
        return -largest(-returns) if self.planner.form == "robust" else returns.mean(), taken[0]

    def _return(self, sequence: Array, noise: PyTree) -> tuple[Float[Array, ""], Array]:
        dynamics, root, levels = self.dynamics, self.root, self.planner._levels

        def step(carry: Any, inputs: Any) -> tuple[Any, tuple[Array, Array]]:
            (state, over), (level, action, noise) = carry, inputs
            stuck = False
            if root.allowed is not None:
                # A later state may not offer the action planned. Its lowest one stands in.
                mask = jnp.where(level == 0, root.allowed, dynamics.available(state))
                action = jnp.where(mask[action], action, mask.argmax().astype(action.dtype))
                stuck = ~mask.any()
            moved, reward, ended = dynamics.step(state, action, noise, after(root.left, level))
            reward = jnp.where(stuck, jnp.nan, reward)
            return select(over, carry, (moved, ended)), (jnp.where(over, 0, reward), action)

        inputs = jnp.arange(levels), sequence, noise
        (state, over), (rewards, taken) = lax.scan(step, (root.state, jnp.bool_(False)), inputs)
        last = jnp.where(over, 0, self.planner._leaf(state))
        return (dynamics.gamma ** jnp.arange(levels + 1) * jnp.append(rewards, last)).sum(), taken

    def gradient_ascent(self) -> Plan:
        """Follow the gradient until nothing moves, and keep the best sequence seen."""
        optimizer = self.planner.optimizer or optax.lbfgs()
        bounded = jax.vmap(jax.vmap(functools.partial(_into_box, self.space)))

        @jit
        def cost(free: Array) -> Array:
            return -self.score(bounded(free))[0]

        free, unit = jnp.zeros(self.shape, self.dynamics.dtype), 1
        if self.planner.optimizer is None:
            # The first step and the line search of L-BFGS are in absolute units.
            steepest = abs(jax.grad(cost)(free)).max()
            unit = jnp.where((steepest > 0) & (steepest < 1), steepest, 1)

        def loss(free: Array) -> Array:
            return cost(free) / unit

        def step(carry: Any) -> Any:
            count, _, free, state, best = carry
            value, slope = jax.value_and_grad(loss)(free)
            # A derivative that fails at the start would leave the first guess as the answer.
            value = jnp.where((count > 0) | jnp.isfinite(slope).all(), value, jnp.nan)
            best = select((count == 0) | (value < best[0]), (value, free), best)
            moved, state = descend(optimizer, free, state, value, slope, loss)
            moving = (moved != free).any() | (self.planner.optimizer is not None)
            return count + 1, moving & jnp.isfinite(moved).all(), moved, state, best

        first = 0, True, free, optimizer.init(free), (jnp.zeros((), free.dtype), free)
        value, free = lax.while_loop(lambda c: c[1] & (c[0] <= self.iterations), step, first)[-1]
        sequence = bounded(free)[0]
        return Plan(sequence[0], -value * unit, None, sequence=sequence)

    def cross_entropy(self) -> Plan:
        """The cross-entropy method. It keeps the best sequence seen for each first action."""
        planner, dtype, discrete = self.planner, self.dynamics.dtype, self.root.allowed is not None
        family, count = (_Categoricals(self), self.space.n) if discrete else (_Gaussians(self), 1)
        stream = entry(substreams(self.root.stream, 1), 0)

        def improve(number: Array, carry: Any) -> Any:
            parameters, (values, sequences) = carry
            noise = draw(family.noise((planner.samples, *self.shape)), stream, number, dtype)
            drawn = jax.vmap(family.sample, (None, 0))(parameters, noise)
            scores, taken = jax.vmap(self.score)(drawn)
            elites = drawn[lax.top_k(scores, planner.elites or max(planner.samples // 8, 1))[1]]
            begins = jax.nn.one_hot(taken[:, 0], count, dtype=bool) if discrete else True
            by_action = jnp.where(begins, scores[:, None], -jnp.inf)
            found = largest(by_action, 0), taken[by_action.argmax(0)]
            sequences = jax.vmap(jnp.where)(found[0] > values, found[1], sequences)
            return family.fit(parameters, elites), (jnp.maximum(values, found[0]), sequences)

        none = jnp.full(count, -jnp.inf, dtype), jnp.zeros((count, *self.shape[1:]), family.dtype)
        Q, sequences = lax.fori_loop(0, self.iterations, improve, (family.first, none))[1]
        best = greedy(Q)
        sequence = sequences[best.action]
        return Plan(sequence[0], best.value, Q if discrete else None, sequence=sequence)


class _Gaussians:
    """Independent normal actions, clipped to the box."""

    noise = Normal

    def __init__(self, search: _Search) -> None:
        self.dtype, box = search.dynamics.dtype, search.space
        centre, radius = _into_box(box, jnp.zeros_like(box.low)), centre_and_radius(box)[1]
        self.low, self.high, centre, radius = (
            jnp.broadcast_to(part, search.shape).astype(self.dtype)
            for part in (box.low, box.high, centre, radius)
        )
        self.first = centre, radius

    def sample(self, parameters: tuple[Array, Array], noise: Array) -> Array:
        return jnp.clip(parameters[0] + parameters[1] * noise, self.low, self.high)

    def fit(self, parameters: tuple[Array, Array], elites: Array) -> tuple[Array, Array]:
        # Spread about the old mean grows while the mean is on the move, so it does not stop short.
        return elites.mean(0), jnp.sqrt(((elites - parameters[0][None]) ** 2).mean(0))


class _Categoricals:
    """Independent discrete actions."""

    noise, dtype = Uniform, jnp.int32

    def __init__(self, search: _Search) -> None:
        self.count, allowed = search.space.n, search.root.allowed
        weights = jnp.ones((*search.shape, self.count), search.dynamics.dtype)
        weights = weights.at[:, 0].multiply(allowed[None])
        self.first = weights / weights.sum(-1, keepdims=True)

    def sample(self, probs: Array, noise: Array) -> Array:
        return jax.vmap(jax.vmap(sampling.pick))(probs, noise)

    def fit(self, probs: Array, elites: Array) -> Array:
        shares = jax.nn.one_hot(elites, self.count, dtype=probs.dtype).mean(0)
        return _SMOOTHING * probs + (1 - _SMOOTHING) * shares


def _into_box(box: Box, free: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A smooth map onto the box that reaches its bounds. 0 maps to a point well inside."""
    has_low, has_high = box.low > -1e30, box.high < 1e30
    low, high = jnp.where(has_low, box.low, 0), jnp.where(has_high, box.high, 0)
    between = jnp.clip(low + (high - low) * (1 + jnp.sin(free)) / 2, low, high)
    away = jnp.hypot(free + 1, 1) - 1
    choices = [between, low + away, high - away]
    return jnp.select([has_low & has_high, has_low, has_high], choices, free).astype(free.dtype)
