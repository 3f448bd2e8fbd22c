"""What is drawn for each problem."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import drawings
import jax
import numpy as np
from drawings import CENTRED, heat
from matplotlib.axes import Axes

import admjax as adm
from admjax import plot
from admjax.plot._style import BLUE, GREEN, INK, PALE, RED, colour, name_axes

Draw = Callable[[Axes, Any], object]
KEY = np.zeros(2, np.uint32)
WIDE, TALL = (6.0, 3.0), (4.8, 3.8)


class Picture(NamedTuple):
    draw: Draw
    caption: str
    size: tuple[float, float] = (4.8, 3.2)
    arguments: dict[str, Any] = {}  # noqa: RUF012


def solved(**options: Any) -> Draw:
    return lambda ax, model: plot.solution(model, adm.solve(model, **options), ax=ax)


def at(state: Any) -> Draw:
    return lambda ax, problem: plot.state(problem, np.array(state), ax=ax)


def graph(ax: Axes, network: Any) -> None:
    plot.network(network, ax=ax)


def tracked(kind: Any, action: Any, steps: int) -> Draw:
    def draw(ax: Axes, model: Any) -> None:
        policy = lambda key, observation: action  # noqa: E731
        runs = adm.rollout(model, policy, key=KEY, steps=steps, record=True)
        track = adm.filters.run(
            kind(model), actions=runs.actions[0], observations=runs.observations[0]
        )
        plot.beliefs(model, track, truth=runs.states[0], ax=ax)

    return draw


def ring(ax: Axes, rover: Any) -> None:
    particles = adm.filters.Particle(rover, particles=5000)
    track = adm.filters.run(particles, observations=[5.0], key=KEY, record=False)
    plot.beliefs(rover, track, truth=[-4, 3], ax=ax).set(
        aspect="equal", xlim=(-10, 18), ylim=(-10, 10)
    )


def orders(ax: Axes, problem: Any) -> None:
    states = np.asarray(problem.encode(np.moveaxis(np.indices((10, 10)), 0, -1)))
    policy = np.asarray(adm.solve(problem).policy)
    heat(ax, policy[states], "Older stock", "Fresh stock", "Best order", origin="lower")


def wear(ax: Axes, problem: Any) -> None:
    pay = np.asarray(problem.payoff - problem.cost)
    for index, p in enumerate(problem.deterioration.tolist()):
        ages = np.array([[1 - p, p, 0], [0, 1 - p, p], [0, 0, 1]])
        means = [np.linalg.matrix_power(ages, delay)[0] @ pay for delay in range(13)]
        ax.plot(means, color=colour(index), label=str(index))
    name_axes(ax, "Delay since the last visit", "Mean reward of a visit")
    ax.legend(title="Subscriber", frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def swing(ax: Axes, pendulum: Any) -> None:
    def pump(key: Any, seen: Any) -> Any:
        """Push along the swing until it has the energy to reach the top, then balance."""
        cos, sin, speed = seen
        lacking = 15 * (1 - cos) - speed**2 / 2
        return jax.numpy.where(cos > 0.95, -10 * sin - 2 * speed, lacking * speed)[None]

    angles = adm.rollout(pendulum, pump, key=KEY, episodes=4, record=True).states[:, :121, 0]
    for index, heights in enumerate(np.cos(angles)):
        ax.plot(heights, color=colour(index))
    name_axes(ax, "Step", "Height of the tip")


def corridor(ax: Axes, maze: Any) -> None:
    length = (maze.n_states - 1) // 2 - 2
    cells = [(x, 0, PALE) for x in range(length + 1)] + [(length, 1, GREEN), (length, -1, RED)]
    for x, y, fill in cells:
        ax.fill(x + np.r_[-1, 1, 1, -1] / 2, y + np.r_[-1, -1, 1, 1] / 2, fc=fill, ec=INK)
    ax.text(0, 0, "↑", color=BLUE, **CENTRED)
    ax.set_aspect("equal")
    ax.set_axis_off()


def regulator(ax: Axes, problem: Any) -> None:
    gains = np.linspace(-1.8, -0.2, 81)
    value = jax.jit(jax.vmap(problem.exact_value))
    for index, sd in enumerate((0, 0.1, 0.2)):
        ax.plot(
            gains,
            value(np.stack([gains, 0 * gains + sd], 1)),
            color=colour(index),
            label=f"sd {sd}",
        )
    name_axes(ax, "Gain", "Value").legend(frameon=False)


def slider(ax: Axes, model: Any) -> None:
    loop = np.asarray(model.Ts + model.Ta @ adm.solve(model).L)
    for turn in np.linspace(0, 2 * np.pi, 10, endpoint=False):
        path = [np.linalg.matrix_power(loop, t) @ (np.cos(turn), np.sin(turn)) for t in range(60)]
        ax.plot(*np.transpose(path), "o-", color=BLUE, lw=1, ms=4, markevery=[0])
    name_axes(ax, "Position", "Velocity")


def throws(ax: Axes, pomdp: Any) -> None:
    for index, skill in enumerate(THROWS["proficiencies"]):
        look = {"color": colour(index), "label": str(skill)}
        ax.plot(THROWS["distances"], pomdp.R[index], "o-", ms=4, **look)
    name_axes(ax, "Distance", "Mean reward").legend(title="Proficiency", frameon=False, fontsize=8)


def cliff(ax: Axes, mdp: Any) -> None:
    solved()(ax, mdp)
    row, column = mdp.states[-1]
    ax.fill_between([0.5, column - 0.5], row - 0.5, row + 0.5, color=INK, lw=0, zorder=5)
    ax.text(column / 2, row, "Falls back to the start", color="white", zorder=6, **CENTRED)


def costs(ax: Axes, mdp: Any) -> None:
    side = math.isqrt(mdp.n_states)
    heat(ax, np.reshape(adm.solve(mdp).U, (side, side)), "Column", "Row", "Value")


def rocks(ax: Axes, problem: Any) -> None:
    n = problem.n
    ax.pcolormesh(
        *[np.arange(n + 1) - 0.5] * 2,
        np.zeros((n, n)),
        cmap="Greys",
        vmin=-1,
        vmax=6,
        edgecolors="white",
    )
    ax.fill_between([n - 0.5, n + 0.5], -0.5, n - 0.5, color=GREEN, alpha=0.3, lw=0)
    ax.text(n, n // 2, "Exit", rotation=90, **CENTRED)
    ax.plot(*np.transpose(problem.rocks), "p", color=RED, ms=13, label="Rock")
    ax.plot(0, n // 2, "o", color=BLUE, ms=13, label="Rover")
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), markerscale=0.7)
    name_axes(ax, "x", "y").set_aspect("equal")


def claims(ax: Axes, game: Any) -> None:
    span = game.actions[0][0] - 0.5, game.actions[0][-1] + 0.5
    heat(
        ax,
        game.R[0],
        "The other's claim",
        "Own claim",
        "Own reward",
        origin="lower",
        extent=2 * span,
    )


def commutes(ax: Axes, times: Any) -> None:
    ax.plot(*np.transpose(times.sample(KEY, 1500)), ".", color=BLUE, alpha=0.4, ms=4)
    name_axes(ax, "Morning, in minutes", "Evening, in minutes").grid(color=PALE)


def readings(ax: Axes, dark: Any) -> None:
    positions = np.arange(-30, 31).repeat(20)
    keys = jax.random.split(KEY, len(positions))
    seen = jax.vmap(dark.observe, (0, 0, None))(keys, positions, 0)
    ax.plot(positions, seen, ".", color=BLUE, alpha=0.4, ms=4)
    name_axes(ax, "Position", "Reading").grid(color=PALE)


VALUES = "optimal values and actions."
MAP, WIDE_MAP = Picture(solved(), VALUES), Picture(solved(), VALUES, WIDE)
ROOMS = Picture(solved(average=True), "relative values and optimal actions.", TALL)
CHAINS = "each action's reward, and its chances of leaving the state."
CHAIN, LONG_CHAIN = (
    Picture(drawings.transitions, CHAINS),
    Picture(drawings.transitions, CHAINS, WIDE),
)
ALPHAS = Picture(solved(), "the optimal value of each belief.")
PAYOFFS = Picture(drawings.payoffs, "the first and the second player's rewards.")
PLANS = Picture(solved(horizon=3), "the players' plans for three steps.", (6.0, 4.0))
DRAWN = {"key": KEY, "n_states": 20, "n_actions": 2}
SLIDER = {"Ts": [[1, 0.2], [0, 1]], "Ta": [[0.02], [0.2]], "Rs": -1, "Ra": -1}
THROWS = {"proficiencies": (20, 40, 60, 80), "distances": tuple(range(10, 101, 10))}
BOARD = [[1, 0, 0, 1], [2, 1, 0, 0], [3, 4, 2, 0], [9, 7, 6, 3]]

PICTURES = {
    **dict.fromkeys(("rover_grid", "slip_grid", "grid_world", "frozen_lake"), MAP),
    **dict.fromkeys(("hex_world", "straight_line_hex_world"), WIDE_MAP),
    **dict.fromkeys(("cliff_walking", "towpath"), Picture(cliff, VALUES, WIDE)),
    **dict.fromkeys(("two_room", "four_room"), ROOMS),
    **dict.fromkeys(("delivery_drone", "factory_machine"), CHAIN),
    **dict.fromkeys(("mountain_trail", "river_swim", "ergodic_river_swim"), LONG_CHAIN),
    **dict.fromkeys(("crying_baby", "tiger", "fork"), ALPHAS),
    **dict.fromkeys(("prisoners_dilemma", "rock_paper_scissors", "intersection"), PAYOFFS),
    **dict.fromkeys(("multicaregiver", "lost_hiker"), PLANS),
    "park": Picture(solved(), VALUES, TALL),
    "lake_single_owner": Picture(drawings.transitions, CHAINS, TALL),
    "taxi": Picture(solved(), "optimal values and actions for one fare.", (7.5, 3.8)),
    "random_mdp": Picture(drawings.matrix, "one action's transitions.", arguments=DRAWN),
    "garnet": Picture(drawings.matrix, "one action's transitions.", arguments=DRAWN),
    "large_grid": Picture(
        costs, "optimal values at `size=40`.", arguments={"key": KEY, "size": 40}
    ),
    "perishable_inventory": Picture(
        orders,
        "optimal orders at `lifetime=2, lead_time=1`.",
        arguments={"lifetime": 2, "lead_time": 1},
    ),
    "savings": Picture(solved(), "optimal saving."),
    "collision_avoidance": Picture(solved(), "optimal advisories in level flight."),
    "mountain_car": Picture(at([-0.5, 0.0]), "the start."),
    "cart_pole": Picture(
        at([0.5, 0.0, 0.25, 0.0]),
        "a state near a fall, at `x_limit=2`.",
        arguments={"x_limit": 2.0},
    ),
    "pendulum": Picture(swing, "four swings up, by a rule that pumps in energy."),
    "t_maze": Picture(corridor, "the maze when the sign points left.", (6.0, 1.4)),
    "game_2048": Picture(at(BOARD), "a board."),
    "simple_regulator": Picture(regulator, "the exact values of linear Gaussian policies."),
    "linear_quadratic": Picture(slider, "optimal paths of a sliding mass.", arguments=SLIDER),
    "field_visit": Picture(wear, "what waiting does to a visit's reward."),
    "bernoulli_bandit": Picture(
        drawings.arms, "five arms.", arguments={"theta": [0.2, 0.5, 0.35, 0.8, 0.65]}
    ),
    "headline_bandit": Picture(drawings.arms, "its arms."),
    "machine_replacement": Picture(
        lambda ax, pomdp: drawings.transitions(ax, pomdp.mdp), CHAINS, (5.4, 5.0)
    ),
    "catch": Picture(throws, "what each throw pays.", arguments=THROWS),
    "rock_sample": Picture(rocks, "the start.", arguments={"tabular": False}),
    "light_dark": Picture(readings, "20 readings at each position, with the light at 10."),
    "tram_loop": Picture(tracked(adm.filters.Discrete, 0, 30), "beliefs along one ride."),
    "kayak": Picture(tracked(adm.filters.Kalman, np.ones(1), 20), "a Kalman filter's beliefs."),
    "drifting_buoy": Picture(
        tracked(adm.filters.Kalman, np.zeros(2), 20), "a Kalman filter's beliefs."
    ),
    "range_only_rover": Picture(ring, "particles after one reading."),
    "travelers_dilemma": Picture(claims, "one player's rewards."),
    "lake": Picture(
        drawings.joint_transitions,
        "each joint action's rewards, and its chances of changing the stock.",
        TALL,
    ),
    "predator_prey": Picture(lambda ax, game: drawings.hunt(ax, [3], 11), "one state."),
    "collaborative_predator_prey": Picture(
        lambda ax, game: drawings.hunt(ax, [3, 6], 9), "one state."
    ),
    "commute_network": Picture(graph, "storm, roadwork, alert, jam and lateness."),
    "commute_decision": Picture(graph, "the same, with the decision D."),
    "coffee_machine": Picture(graph, "the condition, and flow, noise and weak taste."),
    "commute_times": Picture(commutes, "1500 draws."),
}
