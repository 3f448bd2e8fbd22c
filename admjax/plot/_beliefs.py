"""Beliefs of every form, at one time or over many."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ..core import Problem
from ..filters import Particles, Track
from ..models._labels import position, refuse_two_readings
from . import _checks as checks
from . import _style as style
from ._board import Board, grid_of
from ._style import Axes
from ._surfaces import coordinate_name

# The standard deviations that hold 95% of a Gaussian, on a line and in a plane.
_REACH, _RADIUS = 1.959964, (-2 * np.log(0.05)) ** 0.5
_MOST_ELLIPSES, _MOST_BARS, _MOST_DOTS = 20, 200, 5000
_LINES = style.BLUE, style.ORANGE, style.INK
_TRUE: dict[str, Any] = {"color": style.RED, "marker": "x", "zorder": 4}
Named = list[tuple[Any, object]]


def beliefs(
    problem: Problem,
    belief: Any,
    *,
    truth: Any = None,
    coordinates: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """A belief, or a sequence of them along a first axis.

    Args:
        problem: That whose states the belief is about.
        belief: Probabilities by state, a Gaussian belief, `Particles`, or a filter's `Track`.
        truth: The true state, or one for each belief. It may start with one more, as the states
            of a `rollout` do. Text is a state's label.
        coordinates: Which one or two parts of a continuous state to draw; by default the first.
            A state that is a pytree has the numbers of its leaves, in order.
    """
    checks.require_one(problem)
    if isinstance(belief, Track):
        belief = belief.belief if belief.beliefs is None else belief.beliefs
    cloud = weights = None
    if isinstance(belief, Particles):
        if hasattr(problem, "n_states"):
            return _discrete(ax, problem, belief.histogram(problem.n_states), truth)  # pyright: ignore
        weights = checks.finite("The weights", belief.weights, 1, 2)
        cloud = checks.finite("The particles", _joined(belief.states, weights.ndim), 2, 3)
        if truth is not None and not jax.tree_util.all_leaves([belief.states]):
            truth = _joined_like(truth, belief.states, weights.ndim)
        mean = np.einsum("...p,...pi->...i", weights, cloud)
        offsets = cloud - mean[..., None, :]
        cov = np.einsum("...p,...pi,...pj->...ij", weights, offsets, offsets)
    elif hasattr(belief, "cov"):
        mean, cov = checks.finite("mean", belief.mean, 1, 2), checks.finite("cov", belief.cov, 2, 3)
    else:
        return _discrete(ax, problem, belief, truth)

    size, timed = mean.shape[-1], mean.ndim == 2
    kept = list(range(min(size, 2)) if coordinates is None else np.ravel(coordinates))
    if len(kept) not in (1, 2) or not set(kept) <= set(range(size)):
        raise ValueError(f"coordinates takes one or two of 0 to {size - 1}, not {coordinates}.")
    mean, cov = np.atleast_2d(mean)[:, kept], cov.reshape(-1, size, size)[:, kept][:, :, kept]
    if truth is not None:
        truth = _aligned(truth, len(mean), size)[:, kept]
    if cloud is not None and weights is not None:
        weights = np.atleast_2d(weights)
        cloud = cloud.reshape(*weights.shape, size)[..., kept]
    ax, names = style.axes(ax), [coordinate_name(problem, int(at), size) for at in kept]
    if len(kept) == 2:
        named = _plane(ax, mean, cov, cloud, weights, truth)
    elif timed:
        named = _band(ax, mean[:, 0], cov[:, 0, 0], cloud, weights, truth)
        names.insert(0, "Reading")
    else:
        named = _density(ax, mean.item(), cov.item(), cloud, weights, truth)
        names.append("Density")
    style.legend(ax, named)
    return style.name_axes(ax, *names)


def _joined(states: Any, axes: int) -> np.ndarray:
    """The numbers of each state along a last axis. A pytree gives those of its leaves in turn."""
    checks.require_concrete(states)
    leaves = map(np.asarray, jax.tree.leaves(states))
    return np.concatenate([leaf.reshape(*leaf.shape[:axes], -1) for leaf in leaves], -1)


def _joined_like(truth: Any, particles: Any, axes: int) -> Any:
    """True states that are pytrees like the particles, with or without an axis of time."""
    if jax.tree.structure(truth) != jax.tree.structure(particles):
        return truth
    true, sampled = (np.ndim(jax.tree.leaves(tree)[0]) for tree in (truth, particles))
    return _joined(truth, true - (sampled - axes))


def _aligned(truth: Any, count: int, size: int) -> np.ndarray:
    states = checks.numbers("truth", truth, 0, 1, 2)
    if states.size not in (count * size, (count + 1) * size):
        raise ValueError(
            f"truth must hold a state for each of the {count} beliefs, not shape {states.shape}."
        )
    return states.reshape(-1, size)[-count:]


def _true_indices(problem: Any, truth: Any, count: int) -> np.ndarray:
    """The index of the true state at each of `count` beliefs."""
    checks.require_concrete(truth)
    given, states = np.ravel(truth), getattr(problem, "states", ())
    if given.dtype.kind == "U":
        truth = [position("state", states, name) for name in given.tolist()]
    elif given.dtype.kind == "i" and isinstance(jax.tree.leaves(truth)[0], int):
        for number in set(given.tolist()):
            refuse_two_readings("state", states, number, "jnp.int32(states.index(label))")
    truth = _aligned(truth, count, 1)[:, 0]
    if not np.isin(truth, np.arange(problem.n_states)).all():
        raise ValueError(f"truth has a state outside 0 to {problem.n_states - 1}.")
    return truth.astype(int)


def _discrete(ax: Axes | None, problem: Any, belief: Any, truth: Any) -> Axes:
    probs = checks.numbers("belief", belief, 1, 2)
    rows, count = np.atleast_2d(probs), getattr(problem, "n_states", None)
    if rows.shape[1] != count:
        raise ValueError(f"The belief is over {rows.shape[1]} states, but the problem has {count}.")
    checks.distributions("belief", rows)
    truth = None if truth is None else _true_indices(problem, truth, len(rows))
    if probs.ndim == 1 and (grid := grid_of(problem)):
        board = Board(grid)
        ax = style.axes(ax, board.figure_size())
        cells = board.paint(ax, probs[board.states], cmap=style.SCALE, clim=(0, probs.max()))
        style.colour_bar(ax, cells, "Probability")
        if truth is not None:
            ax.plot(*board.centres[board.states == truth].T, ms=10, mew=2, **_TRUE)
        return ax

    ax, times, named = style.axes(ax), np.arange(1, len(rows) + 1), []
    states = np.arange(rows.shape[1])
    marks: Any
    if probs.ndim == 1:
        held = states[probs > 0]
        if len(states) <= _MOST_BARS:
            ax.bar(held, probs[held], color=style.BLUE)
        else:
            ax.vlines(held, 0, probs[held], color=style.BLUE, lw=1, rasterized=True)
            ax.set_ylim(bottom=0)
        ax.set_xlim(-0.6, len(states) - 0.4)
        style.name_ticks(ax.xaxis, problem.states, most=16)
        if sum(len(tick.get_text()) for tick in ax.get_xticklabels()) > 50:
            ax.tick_params("x", labelrotation=90)
        marks, names = (truth, probs[truth]), ("State", "Probability")
    elif len(states) <= len(_LINES):
        for state in states.tolist():
            (line,) = ax.plot(times, probs[:, state], color=_LINES[state])
            named.append((line, problem.states[state]))
        ax.set_ylim(-0.03, 1.03)
        marks, names = (times, probs[times - 1, truth]), ("Reading", "Probability")
    else:
        edges = 0.5, len(rows) + 0.5, len(states) - 0.5, -0.5
        image = ax.imshow(probs.T, cmap="Blues", vmin=0, aspect="auto", extent=edges)
        style.colour_bar(ax, image, "Probability")
        style.name_ticks(ax.yaxis, problem.states, most=20)
        marks, names = (times, truth), ("Reading", "State")
    if probs.ndim == 2:
        style.whole_ticks(ax.xaxis)
    if truth is not None:
        named.append((ax.plot(*marks, linestyle="", clip_on=False, **_TRUE)[0], "True state"))
    style.legend(ax, named, above=True)
    return style.name_axes(ax, *names)


def _plane(ax: Axes, mean: Any, cov: Any, cloud: Any, weights: Any, truth: Any) -> Named:
    """The path of the mean with ellipses along it, and the last particles."""
    named: Named = []
    if cloud is not None:
        dots = _thinned(cloud[-1], weights[-1], _MOST_DOTS)
        (line,) = ax.plot(*dots.T, ".", color=style.BLUE, alpha=0.35, ms=3, rasterized=True)
        named.append((line, "Particles" if len(mean) == 1 else "Last particles"))
    else:
        turns = np.linspace(0, 2 * np.pi, 73)
        circle, ring = _RADIUS * np.stack([np.cos(turns), np.sin(turns)]), None
        for at in range(len(mean) - 1, -1, -(1 + (len(mean) - 1) // _MOST_ELLIPSES)):
            variances, turned = np.linalg.eigh(cov[at])
            outline = mean[at, :, None] + (turned * np.sqrt(variances.clip(0))) @ circle
            (ring,) = ax.fill(*outline, facecolor=(style.BLUE, 0.08), edgecolor=(style.BLUE, 0.5))
        named.append((ring, "95% region"))
    dashes = "-" * (len(mean) > 1)
    (line,) = ax.plot(*mean.T, "o" + dashes, color=style.INK, lw=1.2, ms=5, markevery=[-1])
    named.append((line, "Mean"))
    if truth is not None:
        (line,) = ax.plot(*truth.T, linestyle=2 * dashes, lw=1.2, markevery=[-1], **_TRUE)
        named.append((line, "True state"))
    return named


def _band(ax: Axes, mean: Any, variance: Any, cloud: Any, weights: Any, truth: Any) -> Named:
    times, reach = np.arange(1, len(mean) + 1), _REACH * np.sqrt(variance)
    if cloud is None:
        band = ax.fill_between(times, mean - reach, mean + reach, color=style.BLUE, alpha=0.2, lw=0)
        named: Named = [(band, "95% region")]
    else:
        each = max(_MOST_DOTS // len(mean), 10)
        dots = np.array([_thinned(*pair, each) for pair in zip(cloud, weights, strict=True)])
        look: Any = {"color": style.BLUE, "alpha": 0.2, "ms": 3, "rasterized": True}
        named = [(ax.plot(times.repeat(dots.shape[1]), dots.ravel(), ".", **look)[0], "Particles")]
    named.append((ax.plot(times, mean, color=style.INK)[0], "Mean"))
    if truth is not None:
        named.append((ax.plot(times, truth, linestyle="", **_TRUE)[0], "True state"))
    style.whole_ticks(ax.xaxis)
    return named


def _density(ax: Axes, mean: float, variance: float, cloud: Any, weights: Any, truth: Any) -> Named:
    if cloud is not None:
        heights, edges = np.histogram(cloud.ravel(), 40, weights=weights[0], density=True)
        named: Named = [(ax.stairs(heights, edges, fill=True, color=style.BLUE), "Particles")]
    elif variance > 0:
        z, deviation = np.linspace(-4, 4, 201), variance**0.5
        heights = np.exp(-(z**2) / 2) / (deviation * (2 * np.pi) ** 0.5)
        named = [(ax.plot(mean + deviation * z, heights, color=style.BLUE)[0], "Belief")]
    else:
        named = [(ax.axvline(mean, color=style.BLUE), "Belief")]
    if truth is not None:
        named.append((ax.axvline(truth.item(), color=style.RED, linestyle="--"), "True state"))
    return named


def _thinned(states: np.ndarray, weights: np.ndarray, most: int) -> np.ndarray:
    """Equally weighted dots that stand for the particles, by systematic resampling."""
    count = min(len(states), most)
    return states[np.searchsorted(np.cumsum(weights), (np.arange(count) + 0.5) / count)]
