"""Every reference figure of the catalogue, through the public solvers."""

import functools

import jax
import numpy as np
import pytest
from figures import assert_figure, names
from sweeps import thorough_but

import admjax as adm
from admjax import problems as P
from tests.problems.catalogue import COMMON_SHAPE, SIZES, padded, padding


def values(mdp, solver=adm.solve, **options):
    return np.asarray(solver(padded(mdp), **options).U)[: mdp.n_states]


def value(mdp, **options):
    return np.asarray(mdp.start) @ values(mdp, **options)


def policy(mdp):
    return np.asarray(adm.solve(padded(mdp)).policy)[: mdp.n_states]


def gain(mdp):
    return adm.solve(padded(adm.replace(mdp, gamma=1.0)), average=True).gain


def sweeps(mdp):
    return adm.mdps.value_iteration(padded(mdp), residual_tol=1e-6).iterations


def evaluations(mdp):
    first_action = np.zeros(COMMON_SHAPE[0], int)
    return adm.mdps.policy_iteration(padded(mdp), initial_policy=first_action).iterations


def table(mdp, actions=None):
    """Probabilities for the padded model, from one action or one for each state; else uniform."""
    choices = np.eye(COMMON_SHAPE[1])[: mdp.n_actions]
    rows = choices.mean(0) if actions is None else choices[actions]
    rows = np.broadcast_to(rows, (mdp.n_states, COMMON_SHAPE[1]))
    return rows[padding(mdp.n_states, COMMON_SHAPE[0])]


def following(mdp, actions=None, **options):
    return values(mdp, adm.evaluate, policy=table(mdp, actions), **options)


def total_2000(mdp, actions=None):
    return following(adm.replace(mdp, gamma=1.0), actions, horizon=2000)[0]


def features(park, actions=None):
    visits = adm.mdps.occupancy(padded(park), table(park, actions))
    return np.einsum("sa,saf->f", np.asarray(visits)[:, : park.n_actions], park.beta)


def trail_policy(bonus):
    """The best policy when each step from `s` to `t` also pays `bonus(s, t)`."""
    trail = P.mountain_trail()
    paid = np.asarray(trail.R)[..., None] + bonus(*np.indices((6, 6)))[:, None]
    return policy(adm.replace(trail, rewards=paid))


def naive_bonus(state, reached):
    return 5.0 * (reached > state)


def potential_bonus(state, reached):
    return 0.95 * reached - state


def hex_gradient():
    def mean_value(p_intended, gamma, bump_cost):
        return adm.solve(P.hex_world(p_intended=p_intended, bump_cost=bump_cost, gamma=gamma)).value

    return jax.jit(jax.grad(mean_value, (0, 1, 2)))(0.7, 0.9, 1.0)


def hex_sweeps():
    in_place = adm.mdps.gauss_seidel_value_iteration(P.hex_world(), residual_tol=1e-6)
    return sweeps(P.hex_world()), in_place.iterations


def taxi_values(read):
    lenient, strict = (
        [read(P.taxi(strict, gamma=gamma)) for gamma in (1.0, 0.99)] for strict in (False, True)
    )
    np.testing.assert_allclose(strict, lenient, rtol=0, atol=1e-6)
    return lenient


@functools.cache
def random_mdps():
    # Ten times the figure's runs, so that nearly all of its tolerance is margin.
    keys = jax.random.split(jax.random.key(0), 4000)
    return jax.jit(jax.vmap(lambda key: P.random_mdp(key, **SIZES["random_mdp"])))(keys)


COMPUTE = {
    "hex_world.values": lambda: values(P.hex_world()),
    "hex_world.policy": lambda: policy(P.hex_world()),
    "hex_world.best_value": lambda: values(P.hex_world())[23],
    "hex_world.reward_east_top_left": lambda: np.asarray(P.hex_world().R)[0, 0],
    "hex_world.mean_value": lambda: value(P.hex_world()),
    "hex_world.sweeps": hex_sweeps,
    "hex_world.mean_value_gradient": hex_gradient,
    "hex_world.depth_values": lambda: [values(P.hex_world(), horizon=h)[8] for h in (1, 2, 3, 4)],
    "hex_world.q_state_5": lambda: np.asarray(adm.solve(padded(P.hex_world())).Q)[5],
    "straight_line_hex_world.values": lambda: values(P.straight_line_hex_world()),
    "straight_line_hex_world.sweeps": lambda: sweeps(P.straight_line_hex_world()),
    "rover_grid.top_row_values": lambda: values(P.rover_grid())[:5],
    "rover_grid.policy": lambda: policy(P.rover_grid()),
    "rover_grid.value_gamma_half": lambda: values(P.rover_grid(gamma=0.5))[0],
    "rover_grid.sweeps": lambda: sweeps(P.rover_grid()),
    "rover_grid.improvements": lambda: int(evaluations(P.rover_grid())) - 1,
    "delivery_drone.values": lambda: values(P.delivery_drone()),
    "delivery_drone.sweeps": lambda: sweeps(P.delivery_drone()),
    "delivery_drone.sweep_3": lambda: values(P.delivery_drone(), horizon=3),
    "delivery_drone.always_deliver": lambda: following(P.delivery_drone(), 0),
    "delivery_drone.evaluations": lambda: evaluations(P.delivery_drone()),
    "factory_machine.values": lambda: values(P.factory_machine()),
    "factory_machine.sweep_3": lambda: values(P.factory_machine(), horizon=3),
    "lake_single_owner.values": lambda: values(P.lake_single_owner()),
    "lake_single_owner.policy": lambda: policy(P.lake_single_owner()),
    "slip_grid.row_start_right": lambda: np.asarray(P.slip_grid().T)[0, 3, [0, 2]],
    "slip_grid.row_start_up": lambda: np.asarray(P.slip_grid().T)[0, 0, 0],
    "slip_grid.values": lambda: values(P.slip_grid()),
    "slip_grid.values_p07": lambda: values(P.slip_grid(p_intended=0.7)),
    "slip_grid.start_value_one_wall": lambda: value(P.slip_grid([(0, 1)])),
    "mountain_trail.start_value": lambda: value(P.mountain_trail()),
    "mountain_trail.rest_value": lambda: following(P.mountain_trail(), 0)[0],
    "mountain_trail.gain": lambda: gain(P.mountain_trail()),
    "mountain_trail.total_2000": lambda: total_2000(P.mountain_trail(), 1),
    "mountain_trail.start_value_gradient": lambda: jax.jit(
        jax.grad(lambda p_up: adm.solve(P.mountain_trail(p_up=p_up)).value)
    )(0.35),
    "mountain_trail.naive_bonus_policy": lambda: trail_policy(naive_bonus),
    "mountain_trail.shaped_true_values": lambda: [
        following(P.mountain_trail(), trail_policy(bonus))[0]
        for bonus in (potential_bonus, naive_bonus)
    ],
    "park.expert_value": lambda: [value(P.park(layout)) for layout in "AB"],
    "park.random_value": lambda: [
        np.asarray(park.start) @ following(park) for park in map(P.park, "AB")
    ],
    "park.expert_features": lambda: features(P.park(), policy(P.park())),
    "park.random_features": lambda: features(P.park()),
    # Copies of an action would add to the entropy, so this model is not padded.
    "park.soft_value": lambda: adm.mdps.soft_value_iteration(P.park()).value,
    "grid_world.return": lambda: value(P.grid_world(gamma=1)),
    "grid_world.start_value": lambda: value(P.grid_world()),
    "frozen_lake.start_value": lambda: [value(P.frozen_lake(gamma=g)) for g in (0.99, 0.9)],
    "frozen_lake.success": lambda: [value(P.frozen_lake(gamma=1), horizon=h) for h in (None, 100)],
    "cliff_walking.start_value": lambda: [value(P.cliff_walking(gamma=g)) for g in (1, 0.99)],
    "towpath.start_value": lambda: value(P.towpath()),
    "taxi.mean_start_value": lambda: taxi_values(value),
    "taxi.value_241": lambda: taxi_values(lambda taxi: values(taxi)[241]),
    "taxi.reward_sum": lambda: np.asarray(P.taxi().R).sum(),
    "taxi.reward_sum_strict": lambda: np.asarray(P.taxi(strict_dropoff=True).R).sum(),
    "river_swim.gain": lambda: gain(P.river_swim()),
    "river_swim.total_2000": lambda: [total_2000(P.river_swim(), a) for a in (0, None)],
    "river_swim.gain_n5": lambda: gain(P.river_swim(5)),
    "river_swim.discounted_start_value": lambda: value(P.river_swim(gamma=0.95)),
    "ergodic_river_swim.gain": lambda: gain(P.ergodic_river_swim()),
    "ergodic_river_swim.total_2000": lambda: [
        total_2000(P.ergodic_river_swim(), action) for action in (0, None)
    ],
    "two_room.n_states": lambda: P.two_room().n_states,
    "two_room.gain": lambda: [gain(P.two_room(start=start)) for start in [(1, 1), "uniform"]],
    "four_room.n_states": lambda: P.four_room().n_states,
    "four_room.gain": lambda: [gain(P.four_room(start=start)) for start in [(1, 1), "uniform"]],
    "random_mdp.support": lambda: np.count_nonzero(np.asarray(random_mdps().T), -1).mean(),
    "random_mdp.mean_reward": lambda: np.asarray(random_mdps().rewards).mean(),
}


def test_every_figure_is_computed():
    assert sorted(COMPUTE) == names("tabular")


# The tour solves, differentiates and evaluates these problems too.
IN_THE_TOUR = {"hex_world.mean_value_gradient", "hex_world.depth_values", "river_swim.gain_n5"}
IN_THE_TOUR |= {"taxi.mean_start_value", "taxi.value_241"}


@pytest.mark.parametrize("name", thorough_but(COMPUTE, COMPUTE.keys() - IN_THE_TOUR))
def test_figure(name):
    assert_figure(name, COMPUTE[name]())


def test_random_mdps_keep_their_floors():
    models = random_mdps()
    T, start, R = map(np.asarray, (models.T, models.start, models.rewards))
    for rows in (T, start):
        np.testing.assert_allclose(rows.sum(-1), 1, rtol=1e-14)
        assert rows[rows != 0].min() >= 0.2 - 1e-12
    assert R.any((1, 2)).all()
    assert R[R != 0].min() >= 0.3 and R.max() <= 0.99
