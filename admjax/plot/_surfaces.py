"""Values and actions over a plane of states."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._numerics.xla.programs import jit
from ..core import Box, Discrete, Problem, Spec, TimedPolicy
from ..core._errors import as_count
from ..core._interfaces import as_agent
from ..mdps import ApproximateSolution
from ..models._labels import Labels, position
from ..problems._collision import CollisionAvoidance
from ..problems._control import CartPole, MountainCar
from . import _checks as checks
from . import _style as style
from ._style import Axes
from ._values import policy_table

_COORDINATES = {
    MountainCar: ("Position", "Speed"),
    CartPole: ("Position", "Speed", "Angle (rad)", "Spin (rad/s)"),
}
# In an order that sets light beside dark, since these fill whole areas.
_REGIONS = [style.COLOURS[at] for at in (0, 6, 3, 2, 5, 1, 4, 7)]
_BATCH, _FINEST = 1024, 2048


def surface(
    problem: Problem,
    U: Any,
    *,
    low: Any = None,
    high: Any = None,
    resolution: int = 101,
    label: str = "Value",
    ax: Axes | None = None,
) -> Axes:
    """A function of a continuous state: contours over two coordinates, or a curve over one.

    On 3D axes the contours become a surface.

    Args:
        problem: A problem whose observations lie in a `Box`.
        U: A JAX function of one state, or an `ApproximateSolution`.
        low, high: The corners of the region; by default those of the `Box`. A coordinate with
            the same value in both is held there, which gives a slice of a larger state.
        resolution: The points along each axis.
        label: What the function gives.
    """
    function: Any = U.U if isinstance(U, ApproximateSolution) else U
    if not callable(function):
        raise TypeError(f"U must be a function of a state, not {type(U).__name__}.")
    return _heights(ax, *_sampled(problem, function, low, high, resolution), label)


def actions(
    problem: Problem,
    policy: Any,
    *,
    low: Any = None,
    high: Any = None,
    resolution: int = 101,
    ax: Axes | None = None,
) -> Axes:
    """The first action of a policy at each continuous state. The region is as in `surface`.

    A random policy draws its action afresh at each point, so doubt shows as speckle.
    """
    checks.require_one(problem)
    agent, key = as_agent(checks.policy_of(policy)), jax.random.key(0)
    spec = Spec(problem.action_space, problem.observation_space, problem.gamma, problem.horizon)

    def act(state: Any, key: Any) -> Any:
        memory = agent.begin(key, agent.init(key, spec), state)
        return agent.act(key, memory, state, problem.available(state))[0]

    ticks, names, taken = _sampled(problem, act, low, high, resolution, key)
    space = problem.action_space
    if isinstance(space, Discrete) and not np.isin(taken, np.arange(space.n)).all():
        raise ValueError(f"policy has an action outside 0 to {space.n - 1}.")
    if not isinstance(space, Discrete) or space.n > len(_REGIONS):
        return _heights(ax, ticks, names, taken, "Action")
    labels = getattr(problem, "actions", range(space.n))
    if len(ticks) == 1:
        ax = _heights(ax, ticks, names, taken, "Action")
        style.name_ticks(ax.yaxis, labels)
        return ax
    shades = [style.BLUE, style.ORANGE] if space.n == 2 else _REGIONS
    ax = _regions(ax, ticks[0], ticks[1], taken, labels, shades)
    return style.name_axes(ax, *names)


def advisories(
    problem: CollisionAvoidance,
    policy: Any,
    *,
    rate: int = 0,
    previous: str | int = "none",
    ax: Axes | None = None,
) -> Axes:
    """A slice of a collision-avoidance policy: its advisory by time left and relative altitude.

    A problem with no horizon has no time, so its slice is by vertical rate.

    Args:
        problem: What `collision_avoidance` returned.
        policy: A `Solution`, a `TimedPolicy` or a table.
        rate: The vertical rate, in m/s.
        previous: The previous advisory.
    """
    if not isinstance(problem, CollisionAvoidance):
        raise TypeError(f"advisories draws collision_avoidance, not {type(problem).__name__}.")
    checks.require_one(problem)
    if rate not in range(-problem.rate_max, problem.rate_max + 1):
        limit = problem.rate_max
        raise ValueError(f"rate must be a whole number from {-limit} to {limit}, not {rate!r}.")
    policy = checks.policy_of(policy)
    before = position("advisory", Labels(problem.actions), previous)
    heights = np.arange(-problem.h_max, problem.h_max + 1)
    states = np.asarray(problem.encode(before, heights, rate))
    title = f"Previous advisory: {problem.actions[before]}"
    if isinstance(policy, TimedPolicy):
        policy_table(problem, policy)
        table = np.asarray(policy.table)[:, states]
        x, xlabel = np.arange(len(table), 0, -1), "Time to closest approach (s)"
        title += f"; rate: {rate} m/s"
    else:
        x, xlabel = np.arange(-problem.rate_max, problem.rate_max + 1), "Vertical rate (m/s)"
        table = policy_table(problem, policy, problem.encode(before, heights[None], x[:, None]))
    table = table if table.ndim == 2 else table.argmax(-1)
    ax = _regions(ax, x, heights, table.T, problem.actions, [style.PALE, style.RED, style.BLUE])
    # Far from the other aircraft nothing is advised, so the picture closes in on the rest.
    if (advised := abs(heights[table.any(0)])).size:
        reach = min(1.3 * advised.max() + 10, problem.h_max)
        ax.set_ylim(-reach, reach)
    ax.set_title(title, size="medium")
    return style.name_axes(ax, xlabel, "Relative altitude (m)")


def coordinate_name(problem: Any, index: int, count: int) -> str:
    """An axis label for one part of a state."""
    for kind, names in _COORDINATES.items():
        if isinstance(problem, kind):
            return names[index]
    return "State" if count == 1 else f"State[{index}]"


def _sampled(
    problem: Problem, function: Callable, low: Any, high: Any, resolution: int, key: Any = None
) -> tuple[list[np.ndarray], list[str], np.ndarray]:
    """The points along each free coordinate, their names, and the function by `[y, x]`."""
    checks.require_one(problem)
    if not isinstance(space := problem.observation_space, Box):
        raise TypeError("This draws continuous states. For a finite problem, use plot.values.")
    corners = []
    for name, given, own in (("low", low, space.low), ("high", high, space.high)):
        corner = checks.numbers(name, own if given is None else given, 0, len(space.shape) or 1)
        if corner.ndim and corner.size != np.size(own):
            raise ValueError(f"{name} must have shape {space.shape}, not {corner.shape}.")
        corners.append(np.resize(corner, np.size(own)))
    low, high = corners
    free = np.flatnonzero(low != high)
    if not (np.isfinite(corners).all() and (low <= high).all() and len(free) in (1, 2)):
        raise ValueError(
            "Give finite corners low= and high=, with low below high in one or two coordinates "
            f"and equal to it in the rest, not {low.tolist()} and {high.tolist()}."
        )
    if (count := as_count("resolution", resolution, least=2)) ** len(free) > _FINEST**2:
        raise ValueError(f"resolution={count} gives more than the limit of {_FINEST**2:,} points.")
    ticks = [np.linspace(low[axis], high[axis], count) for axis in free]
    points = np.tile(low, (count ** len(free), 1)).astype(np.asarray(space.low).dtype)
    points[:, free] = np.stack(np.meshgrid(*ticks), -1).reshape(len(points), -1)

    @jit
    def evaluate(states: Any) -> Any:
        keys = () if key is None else (jax.random.split(key, len(states)),)
        return jax.lax.map(lambda args: function(*args), (states, *keys), batch_size=_BATCH)

    # Whole batches spare the remainder a compilation of its own.
    padded = np.resize(points, (-(-len(points) // _BATCH) * _BATCH, *space.shape))
    results = np.asarray(evaluate(padded))[: len(points)]
    if results.size != len(points):
        raise ValueError(f"Only one number per state can be drawn, not shape {results.shape[1:]}.")
    names = [coordinate_name(problem, axis, len(low)) for axis in free.tolist()]
    return ticks, names, results.reshape((count,) * len(free))


def _heights(
    ax: Axes | None, ticks: list[np.ndarray], names: list[str], values: np.ndarray, label: str
) -> Axes:
    if not np.isfinite(values).any():
        raise ValueError(f"{label} is not finite anywhere in the region.")
    ax, label = style.axes(ax), style.with_gaps(label, values)
    if len(ticks) == 1:
        ax.plot(ticks[0], values, color=style.colour(len(ax.lines)))
        ax.grid(color=style.PALE)
        return style.name_axes(ax, names[0], label)
    if ax.name == "3d":
        solid: Any = ax
        solid.plot_surface(*np.meshgrid(*ticks), values, cmap=style.SCALE)
        solid.locator_params(nbins=5)
        solid.set_zlabel(style.wrapped(label), **style.LITERAL)
    else:
        known = values[np.isfinite(values)].astype(float)
        levels = 20 if np.ptp(known) else known[0] + np.array([-0.5, 0.5]) * max(abs(known[0]), 1)
        style.colour_bar(ax, ax.contourf(*ticks, values, levels=levels, cmap=style.SCALE), label)
    return style.name_axes(ax, *names)


def _regions(
    ax: Axes | None, x: Any, y: Any, chosen: np.ndarray, labels: Sequence[Any], shades: list[str]
) -> Axes:
    ax = style.axes(ax)
    from matplotlib.colors import ListedColormap

    scale: Any = {"cmap": ListedColormap(shades), "vmin": -0.5, "vmax": len(shades) - 0.5}
    ax.pcolormesh(x, y, chosen, shading="nearest", rasterized=True, **scale)
    used = np.unique(chosen).astype(int).tolist()
    style.legend(ax, [(style.swatch(shades[a]), labels[a]) for a in used], beside=True)
    return ax
