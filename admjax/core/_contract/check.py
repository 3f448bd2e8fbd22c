"""One test of the rules that every problem keeps."""

import bisect
import contextlib
import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree, UInt32

from ..._numerics.arrays import float_dtype
from ..._numerics.random.threefry import key_words
from .._errors.arguments import as_count
from .._interfaces.finite import FiniteProblem
from .._interfaces.problem import Problem, Step, require_problem, reward_shape
from .._interfaces.spaces import Discrete, Space, per_player
from .._pytrees.carry import like
from .._pytrees.replace import replace
from .._pytrees.subclassing import overrides
from . import rules
from .finite import check_samples, checked_tables
from .rules import as_key, broken, compiled, place, random_words, require, require_each
from .sensor import check_sensor

# Plain calls compile each operation apart, so only the first steps of one episode are replayed.
_PLAIN_STEPS = 3


class _Chance(NamedTuple):
    """The keys of one move and its observation, and the noise that chooses the action."""

    words: UInt32[np.ndarray, "2 2"]
    choice: PyTree


class _Visit(NamedTuple):
    """One step of a random episode."""

    state: PyTree
    action: Any
    available: Any
    was_terminal: Any
    step: Step
    observation: PyTree
    is_terminal: Any


def check_contract(
    problem: Problem,
    *,
    key: PRNGKeyArray | None = None,
    episodes: int = 64,
    steps: int = 50,
    samples: int = 2**18,
) -> None:
    """Test a problem against the rules that solvers and loops rely on. It runs on the host.

    Random episodes, which carry on past their end, check that:

    - observations lie in their space, and each state that is not terminal offers an action;
    - `step` keeps the state's types, and gives one finite reward (in a game, a vector with one
      per player) and one termination flag;
    - a terminal state absorbs and pays 0, and `terminated` agrees with any `is_terminal`;
    - any `observation_log_prob` is finite for what `observe` gives and, for discrete
      observations, is the logarithm of a distribution that fits them;
    - the same key gives the same result, in plain calls and under `jit` and `vmap`;
    - the gradient of `step` is finite, in the problem's arrays, the state and the action;
    - a copy with new numbers would compile nothing.

    A `FiniteProblem` must also list valid outcomes, and draw its steps and starts from them. A
    large one is checked on a sample of its states. Chance alone fails a correct problem less
    than once in a million calls.

    Args:
        problem: The problem to test.
        key: Decides the episodes and the samples. The default is a fixed key.
        episodes: The number of random episodes.
        steps: Their length, unless the problem's `horizon` is shorter.
        samples: How many draws to compare with a `FiniteProblem`'s tables. More of them cover more
            states and find smaller errors.

    Raises:
        AssertionError: Naming the broken rule, where it broke, and the remedy.

    Example:
        >>> import admjax as adm
        >>> adm.check_contract(adm.problems.delivery_drone())
    """
    require_problem(problem, durations=True)
    episodes, samples = as_count("episodes", episodes), as_count("samples", samples)
    steps = min(as_count("steps", steps), problem.horizon or steps)
    rng = np.random.default_rng(0 if key is None else [int(word) for word in key_words(key)])

    _check_fields(problem)
    # A row that is not valid makes `step` pay NaN, so the tables have to speak first.
    tables = checked_tables(problem, rng) if isinstance(problem, FiniteProblem) else None

    def choices(space: Space) -> np.ndarray:
        shape = (space.n,) if isinstance(space, Discrete) else space.shape
        return rng.standard_normal((episodes, steps, *shape))

    starts = random_words(rng, episodes, 2)
    words = random_words(rng, episodes, steps, 2)
    chances = _Chance(words, per_player(choices, problem.action_space))
    first, visits, inside = compiled(rules.TRACES, _episodes)(problem, starts, chances)
    first, seen, inside = _to_host((first, visits, inside))
    _check_plain_calls(problem, starts[0], _at(chances, 0), _at((first, seen), 0))
    _check_visits(problem, first, seen, inside)
    check_sensor(problem, seen.step.state, seen.action, seen.observation)
    _check_gradients(problem, chances, visits, seen)
    if isinstance(problem, FiniteProblem) and tables is not None:
        check_samples(problem, tables, rng, samples)


def _check_fields(problem: Problem) -> None:
    for name in ("action_space", "observation_space"):
        space = getattr(problem, name)
        shape, spaces = ((len(space),), space) if isinstance(space, tuple) else ((), (space,))
        fits = shape == reward_shape(problem) and all(isinstance(own, Space) for own in spaces)
        require(spaces and fits, rules.FIELDS, f"{name} is {space!r}")
    gamma = np.asarray(problem.gamma)
    require(gamma.shape == () and 0 <= gamma <= 1, rules.FIELDS, f"gamma is {gamma}")

    for path, leaf in jax.tree.leaves_with_path(problem):
        baked_in = isinstance(leaf, float) and not eqx.is_array(leaf)
        name = f"problem{jax.tree_util.keystr(path)}"
        require(not baked_in, rules.COMPILES_ONCE, f"{name} is the Python float {leaf!r}")
    # A problem that does not keep its arguments cannot be built again.
    with contextlib.suppress(TypeError, ValueError):
        one, other = (eqx.filter(replace(problem), eqx.is_array, inverse=True) for _ in range(2))
        require(
            jax.tree.flatten(one) == jax.tree.flatten(other),
            rules.COMPILES_ONCE,
            "two problems built from the same arguments differ in a field that is not an array",
        )


def _begin(problem: Problem, words: UInt32[Any, "2 2"]) -> tuple[PyTree, PyTree]:
    state = jax.tree.map(jnp.asarray, problem.reset(as_key(words[0])))
    return state, jax.tree.map(jnp.asarray, problem.observe(as_key(words[1]), state, None))


def _mask(space: Space, available: Any) -> Array | None:
    if not isinstance(space, Discrete):
        return require(available is None, rules.MASKS, "it is not None, but the actions are a Box")
    mask = jnp.ones(space.n, bool) if available is None else jnp.asarray(available)
    require((mask.dtype, mask.shape) == (bool, (space.n,)), rules.MASKS, f"it is {_types(mask)}")
    return mask


def _action(space: Space, mask: Any, choice: Any) -> Array:
    if isinstance(space, Discrete):
        return jnp.where(mask, choice, -jnp.inf).argmax().astype(jnp.int32)
    return space._from_normal(jnp.asarray(choice, space.low.dtype))


def _visit(problem: Problem, chance: _Chance, state: PyTree) -> _Visit:
    """Take a random available action."""
    mask = per_player(_mask, problem.action_space, problem.available(state))
    action = per_player(_action, problem.action_space, mask, chance.choice)
    step = problem.step(as_key(chance.words[0]), state, action)
    require(isinstance(step, tuple) and len(step) == 3, rules.STEPS, f"it returns {step!r}")
    step = jax.tree.map(jnp.asarray, Step(*step))
    require(
        jax.tree.map(jnp.shape, step[1:]) == (reward_shape(problem), ())
        and step.terminated.dtype == bool,
        rules.STEPS,
        f"the reward is {_types(step.reward)} and the flag is {_types(step.terminated)}",
    )
    _require_same_types("state", state, step.state)
    observation = problem.observe(as_key(chance.words[1]), step.state, action)
    before, after = problem.is_terminal(state), problem.is_terminal(step.state)
    return jax.tree.map(jnp.asarray, _Visit(state, action, mask, before, step, observation, after))


def _episodes(problem: Problem, starts: Array, chances: _Chance) -> tuple[Any, _Visit, Any]:
    """Each episode's start, its visits, and whether the observations of both are in the space."""

    def advance(state: PyTree, chance: _Chance) -> tuple[PyTree, _Visit]:
        visit = _visit(problem, chance, state)
        return visit.step.state, visit

    def is_inside(observation: PyTree) -> Bool[Array, ""]:
        try:
            spaces = problem.observation_space
            return jnp.all(jnp.array(per_player(lambda s, o: s.contains(o), spaces, observation)))
        except (TypeError, ValueError):
            return jnp.bool_(False)

    def episode(words: Array, chances: _Chance) -> tuple[Any, _Visit, Any]:
        state, observation = _begin(problem, words)
        trial = jax.eval_shape(functools.partial(_visit, problem), _at(chances, 0), state)
        _require_same_types("observation", observation, trial.observation)
        _, visits = jax.lax.scan(advance, like(state, trial.step.state), chances)
        inside = is_inside(observation), jax.vmap(is_inside)(visits.observation)
        return (state, observation), visits, inside

    return jax.vmap(episode)(starts, chances)


def _check_plain_calls(problem: Problem, start: Any, chances: _Chance, traced: Any) -> None:
    def replay() -> list[tuple[str, PyTree]]:
        state, observation = _begin(problem, start)
        calls: list[tuple[str, PyTree]] = [("at the start", _to_host((state, observation)))]
        for time in range(min(_PLAIN_STEPS, len(chances.words))):
            visit = _visit(problem, _at(chances, time), state)
            state, visit = visit.step.state, _to_host(visit)
            calls.append((f"at {place(problem, visit.state, visit.action)}", visit))
        return calls

    first, visits = traced
    for time, ((where, once), (_, again)) in enumerate(zip(replay(), replay(), strict=True)):
        _require_close(rules.PURE, where, once, again)
        _require_close(rules.AGREES, where, once, _at(visits, time - 1) if time else first)


def _check_visits(problem: Problem, first: Any, visits: _Visit, inside: Any) -> None:
    def require_always(holds: Any, rule: rules.Rule, fault: str) -> None:
        def describe(*index: int) -> str:
            visit = _at(visits, index)
            shown = jax.tree.map(lambda leaf: leaf.tolist(), visit)._asdict()
            return f"at {place(problem, visit.state, visit.action)}, {fault.format(**shown)}"

        require_each(holds, rule, describe)

    outside = f"is outside {eqx.tree_pformat(problem.observation_space, short_arrays=False)}"
    if problem.observes_start:
        require_each(inside[0], rules.SPACES, lambda i: f"the first, {_at(first[1], i)}, {outside}")
    require_always(inside[1], rules.SPACES, "the observation {observation} " + outside)

    next_state, reward, terminated = visits.step
    ended = visits.was_terminal.astype(bool) | (terminated.cumsum(1) > terminated)
    for mask in jax.tree.leaves(visits.available):
        require_always(ended | mask.any(-1), rules.MASKS, "no action is available")
    reward = reward.reshape(*terminated.shape, -1)
    require_always(np.isfinite(reward).all(-1), rules.STEPS, "the reward is {step.reward}")
    if isinstance(problem, FiniteProblem) or overrides(problem, Problem, "is_terminal"):
        fault = "terminated is {step.terminated}, but is_terminal({step.state}) is {is_terminal}"
        require_always(terminated == visits.is_terminal, rules.TERMINATED, fault)

    absorbs = terminated & (reward == 0).all(-1)
    for before, after in zip(*map(jax.tree.leaves, (visits.state, next_state)), strict=True):
        absorbs &= (before == after).all(tuple(range(2, before.ndim)))
    require_always(absorbs | ~ended, rules.ABSORBS, "step gives {step}")


def _check_gradients(problem: Problem, chances: _Chance, visits: _Visit, seen: _Visit) -> None:
    shape, run = seen.step.terminated.shape, compiled(rules.GRADIENTS, _finite_gradients)

    def faults(last: int) -> list[str]:
        """The gradients that are not finite, over the visits up to `last`."""
        index = np.unravel_index(np.minimum(np.arange(np.prod(shape)), last), shape)
        finite = run(problem, (chances.words[:, :, 0], visits.state, visits.action), index)
        return [name for name, holds in finite.items() if not holds]

    # The problem's arrays are shared, so a fault in their gradient does not show its visit.
    if faults(count := seen.step.terminated.size):
        culprit = bisect.bisect(range(count), False, key=lambda i: bool(faults(i)))
        visit = _at(seen, np.unravel_index(culprit, shape))
        where = place(problem, visit.state, visit.action)
        raise broken(rules.GRADIENTS, f"at {where}, it is not finite in {faults(culprit)[0]}")


def _finite_gradients(problem: Problem, inputs: PyTree, index: Any) -> dict[str, Bool[Array, ""]]:
    words, states, actions = _at(inputs, index)

    def total(arguments: dict[str, Any]) -> Float[Array, ""]:
        steps = jax.vmap(arguments["problem"].step)(
            as_key(words), arguments["state"], arguments["action"]
        )
        outputs = jax.tree.leaves(eqx.filter(steps, eqx.is_inexact_array))
        return sum((leaf.sum() for leaf in outputs), jnp.zeros(()))

    gradients = eqx.filter_grad(total)({"problem": problem, "state": states, "action": actions})
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): jnp.isfinite(leaf).all()
        for path, leaf in jax.tree.leaves_with_path(gradients)
    }


def _require_same_types(name: str, before: PyTree, after: PyTree) -> None:
    def fits(old: Any, new: Any) -> bool:
        # A Python number takes the type that steps give it.
        dtype = jnp.result_type(old, new.dtype) if jax.typeof(old).weak_type else old.dtype
        return (old.shape, dtype) == (new.shape, new.dtype)

    (olds, structure), (news, new_structure) = jax.tree.flatten(before), jax.tree.flatten(after)
    require(
        structure == new_structure and all(map(fits, olds, news)),
        rules.TYPES,
        f"a step changes the {name} from {_types(before)} to {_types(after)}",
    )


def _require_close(rule: rules.Rule, where: str, one: PyTree, other: PyTree) -> None:
    for (path, a), b in zip(jax.tree.leaves_with_path(one), jax.tree.leaves(other), strict=True):
        # Compiled code may round differently.
        slack = np.finfo(float_dtype(a)).eps ** 0.5 if jnp.issubdtype(a.dtype, jnp.floating) else 0
        field = jax.tree_util.keystr(path).removeprefix(".")
        name = field if isinstance(one, _Visit) else "a result"
        close = np.allclose(a, b, slack, slack, equal_nan=True)
        require(close, rule, f"{where}, {name} is {a} in one call and {b} in another")


def _types(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", tree)


def _at(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _to_host(tree: PyTree) -> PyTree:
    def convert(leaf: Array) -> np.ndarray:
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return jax.tree.map(convert, tree)
