"""The part of `check_contract` that holds a `FiniteProblem` to its tables."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float, Int

from ..._numerics.arrays import float_dtype
from .._errors.arguments import is_distribution, name_of
from .._interfaces.finite import FiniteProblem, action_mask, given_start, settled_outcomes
from .._interfaces.noise import from_key
from .._interfaces.problem import Step
from .._simulation.dynamics import Dynamics
from . import rules
from .rules import as_key, broken, compiled, place, random_words, require, require_each

_MOST_OUTCOMES = 2**21
_LEAST_DRAWS_PER_ROW = 2**10


class Tables(NamedTuple):
    """The outcomes of some states and the actions that they offer, one row for each pair."""

    states: Int[np.ndarray, " n"]
    actions: Int[np.ndarray, " n"]
    probs: Float[np.ndarray, "n k"]
    successors: Int[np.ndarray, "n k"]
    rewards: Float[np.ndarray, "n k"]


def checked_tables(problem: FiniteProblem, rng: np.random.Generator) -> Tables:
    """The rows of every state, or of a sample if there are many, once they have proved valid."""
    start = given_start(problem)
    fault = f"it has shape {start.shape}, sum {start.sum():g} and least entry {start.min():g}"
    require(start.shape == (problem.n_states,) and is_distribution(start), rules.START, fault)

    row_size = compiled(rules.TRACES, _row_size)(problem)
    count = min(problem.n_states, max(_MOST_OUTCOMES // row_size, 2))
    # Mistakes gather at the ends, so a sample keeps the first state and the last.
    states = np.sort(rng.choice(problem.n_states, count, replace=False)).astype(np.int32)
    states[[0, -1]] = 0, problem.n_states - 1
    outcomes, offered = jax.device_get(compiled(rules.TRACES, _rows)(problem, states))
    require_each(
        offered.any(1),
        rules.MASKS,
        lambda i: f"{name_of('state', problem.states, states[i])} has no action",
    )

    rows, actions = np.nonzero(offered)
    tables = Tables(states[rows], actions.astype(np.int32), *(table[offered] for table in outcomes))
    in_range = (tables.successors >= 0) & (tables.successors < problem.n_states)

    def describe(name: str, row: int) -> str:
        where = place(problem, tables.states[row], tables.actions[row])
        return f"at {where}, the {name} are {getattr(tables, name)[row]}"

    for name, holds in (
        ("probs", is_distribution(tables.probs)),
        ("successors", in_range.all(1)),
        ("rewards", (np.isfinite(tables.rewards) | (tables.probs == 0)).all(1)),
    ):
        require_each(holds, rules.OUTCOMES, functools.partial(describe, name))
    return tables


def check_samples(
    problem: FiniteProblem, tables: Tables, rng: np.random.Generator, samples: int
) -> None:
    """Compare draws with the tables, for the public methods and for the path that loops take."""
    count = min(len(tables.states), max(samples // _LEAST_DRAWS_PER_ROW, 1))
    chosen = np.sort(rng.choice(len(tables.states), count, replace=False))
    tables = Tables(*(column[chosen] for column in tables))
    # The rows share their keys: a union bound needs no independence between them.
    words = random_words(rng, samples // count)
    starts, steps = jax.device_get(
        compiled(rules.TRACES, _draws)(problem, words, tables.states, tables.actions)
    )

    def where(method: str, row: int) -> str:
        return f"at {place(problem, tables.states[row], tables.actions[row])}, {method}"

    for method, ((reached, paid, terminated), is_terminal) in steps.items():
        at = functools.partial(where, method)
        for holds, rule, fault in (
            (np.isfinite(paid), rules.SAMPLES, "pays a reward that is not finite"),
            (terminated == is_terminal, rules.TERMINATED, "disagrees with it"),
        ):
            require_each(holds.all(1), rule, lambda row, at=at, fault=fault: f"{at(row)} {fault}")
        rewards = np.where(tables.probs > 0, tables.rewards, 0)
        _compare(tables.probs, tables.successors + 1j * rewards, reached + 1j * paid, at)
    start, states = given_start(problem)[None], np.arange(problem.n_states)[None]
    for method, drawn in starts.items():
        _compare(start, states + 0j, drawn[None] + 0j, lambda _, method=method: method)


def _row_size(problem: FiniteProblem) -> int:
    return problem.n_actions * len(settled_outcomes(problem, jnp.int32(0), jnp.int32(0))[0])


def _rows(problem: FiniteProblem, states: Int[Array, " n"]) -> tuple[Any, Bool[Array, "n a"]]:
    def row(state: Int[Array, ""]) -> tuple[Any, Bool[Array, " a"]]:
        actions = jnp.arange(problem.n_actions, dtype=jnp.int32)
        outcomes = jax.vmap(functools.partial(settled_outcomes, problem, state))(actions)
        return outcomes, action_mask(problem, state) | problem.is_terminal(state)

    return jax.vmap(row)(states)


def _draws(problem: FiniteProblem, words: Array, states: Array, actions: Array) -> tuple[Any, Any]:
    """Starts and steps by each method. Steps come with `is_terminal` of the states they reach."""
    loop = Dynamics(problem).prepared()
    resets: dict[str, Callable[..., Array]] = {"reset": problem.reset}
    steps: dict[str, Callable[..., Step]] = {"step": problem.step}
    if not loop.resets_by_key:
        resets["the loop's reset"] = lambda key: loop.reset(
            from_key(loop.reset_noise, key, loop.dtype)
        )
    if not loop.is_keyed:
        steps["the loop's step"] = lambda key, state, action: loop.transition(
            state, action, from_key(loop.noise, key, loop.dtype)
        )

    def sampled(method: Callable[..., Step]) -> Any:
        def one(key: Array, state: Array, action: Array) -> tuple[Step, Array]:
            step = Step(*method(key, state, action))
            return step, problem.is_terminal(step.state)

        return jax.vmap(jax.vmap(one, (0, None, None)), (None, 0, 0))(keys, states, actions)

    keys = as_key(words)
    return (
        {name: jax.vmap(method)(keys) for name, method in resets.items()},
        {name: sampled(method) for name, method in steps.items()},
    )


def _compare(
    probs: Float[np.ndarray, "n k"],
    listed: Complex[np.ndarray, "n k"],
    drawn: Complex[np.ndarray, "n m"],
    where: Callable[[int], str],
) -> None:
    """Require that each row of `drawn` could be a sample of the outcomes `listed`.

    An outcome is `state + reward * 1j`, since NumPy orders complex numbers by one part and then
    the other. The events are each listed outcome, and all of those up to it, which finds a small
    bias spread over many. By Chernoff's bound, the share `f` of an event of probability `p` has
    `m * KL(f, p) > x` with probability at most `2 * exp(-x)`.
    """
    from scipy.special import rel_entr

    eps, n_draws = float(np.finfo(float_dtype(probs)).eps), drawn.shape[1]
    threshold = np.log(2 * 2 * np.count_nonzero(probs) / rules.FALSE_ALARM)

    def name(outcome: complex) -> str:
        paid = f" with reward {outcome.imag:g}" if np.imag(listed).any() or outcome.imag else ""
        return f"state {outcome.real:.0f}{paid}"

    for row, (weights, outcomes, draws) in enumerate(zip(probs, listed, drawn, strict=True)):
        possible = np.flatnonzero(weights)
        possible = possible[np.argsort(outcomes[possible])]
        outcomes, draws = outcomes[possible], np.sort(draws)
        mass = np.append(0, np.cumsum(weights[possible], dtype=float))
        # Compiled code may round a reward differently.
        near = 1j * eps**0.5 * (1 + abs(outcomes.imag).max())

        first, last = _window(outcomes, draws, near)
        if len(strays := draws[first == last]):
            raise broken(rules.SAMPLES, f"{where(row)} gives {name(strays[0])}, of probability 0")

        p_below, p_upto = mass[_window(outcomes, outcomes, near)] / mass[-1]
        f_below, f_upto = _window(draws, outcomes, near) / n_draws
        p, f = np.stack([p_upto - p_below, p_upto]), np.stack([f_upto - f_below, f_upto])
        # A sampler resolves probabilities only to a few roundings.
        nearest = np.clip(f, p - 16 * eps, p + 16 * eps)
        surprise = n_draws * (rel_entr(f, nearest) + rel_entr(1 - f, 1 - nearest))
        for kind, index in np.argwhere(surprise > threshold).tolist():
            raise broken(
                rules.SAMPLES,
                f"{where(row)} gives {'outcomes up to ' * kind}{name(outcomes[index])} in "
                f"{f[kind, index]:.2%} of {n_draws} draws, not {p[kind, index]:.2%}",
            )


def _window(ordered: np.ndarray, centres: np.ndarray, near: complex) -> Int[np.ndarray, "2 n"]:
    """Where the entries that are near each centre begin and end."""
    begins = np.searchsorted(ordered, centres - near)
    return np.stack([begins, np.searchsorted(ordered, centres + near, "right")])
