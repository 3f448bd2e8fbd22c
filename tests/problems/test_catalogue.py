"""What holds for every constructor."""

import inspect
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sweeps import thorough_but

import admjax as adm
from admjax import problems as P
from tests.problems.catalogue import SIZES, constructor, padded

# A point on the edge of each constructor's domain. The defaults lie inside it.
EDGES = {
    "hex_world": {"p_intended": 1.0},
    "straight_line_hex_world": {"p_intended": 0.0},
    "rover_grid": {"slip": 0.0},
    "slip_grid": {"p_intended": 1.0},
    "park": {"p_intended": 1.0},
    "frozen_lake": {"p_intended": 1.0},
    "large_grid": {"p_intended": 1.0},
    "mountain_trail": {"p_up": 0.9, "p_slip": 0.1},
    "river_swim": {"p_right": 1.0, "p_back": 0.0},
    "ergodic_river_swim": {"leak": 0.0},
    "two_room": {"slip": 1 / 3},
    "four_room": {"slip": 0.0},
    "random_mdp": {"ergodic": 1.0},
    "perishable_inventory": {"mean_demand": 0.0},
}
CONTAINERS = {
    "hex_world": {"rewards": {(1, 0): 5.0, (2, 9): 10.0}},
    "park": {"weights": [-1.0, -2.0, -6.0, 10.0]},
}
VARIANTS = {
    "two_room": {"start": "uniform"},
    "perishable_inventory": {"max_demand": 6},
    "savings": {"assets": 4, "incomes": 3},
}


def continuous_defaults(name):
    parameters = inspect.signature(getattr(P, name)).parameters.values()
    floats = {each.name: each.default for each in parameters if isinstance(each.default, float)}
    return floats | CONTAINERS.get(name, {})


def tables(model):
    """Every number that a solver reads."""
    if isinstance(model, adm.DiscreteMDP):
        return model.T, model.rewards, model.start, model.gamma
    if isinstance(model, adm.SparseMDP | adm.models.PostDecisionMDP):
        return model.probs, model.rewards, model.start, model.gamma
    if isinstance(model, adm.FiniteProblem):
        return *model.outcomes(140021, 1)[::2], model.gamma
    leaves = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, adm.Box))
    return [leaf for leaf in leaves if eqx.is_inexact_array(leaf)]


# Small dense models share one program. Any other compiles for seconds, so few run by default.
QUICK = {"cart_pole", "tiger", "lake", "rover_grid", "hex_world", "park", "river_swim", "two_room"}


@pytest.mark.parametrize("name", thorough_but(P.__all__, QUICK))
@pytest.mark.sweep
def test_contract(name):
    model = constructor(name)()
    if not isinstance(model, adm.Problem):
        assert adm.check(model).ok
        return
    if isinstance(model, adm.DiscreteMDP):
        model = padded(model)
    elif isinstance(model, adm.SparseMDP):
        model = adm.replace(model, actions=None)
    adm.check_contract(model, samples=2**16)


@pytest.mark.parametrize("name", [name for name in P.__all__ if continuous_defaults(name)])
@pytest.mark.thorough
@pytest.mark.sweep
def test_traced_parameters_give_the_same_tables_and_their_derivatives(name):
    def build(arguments):
        return tables(constructor(name)(**VARIANTS.get(name, {}), **arguments))

    inside = continuous_defaults(name)
    inside |= {"gamma": 0.9} if "gamma" in inside else {}
    edge = jax.tree.map(lambda x: 0.9 * x, inside) | EDGES.get(name, {})
    inside |= {"random_mdp": {"ergodic": 0.1}, "collision_avoidance": {"compliance": 0.8}}.get(
        name, {}
    )
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(table.shape) for table in build(inside)]

    def score(arguments, xp=np):
        return sum(
            (xp.asarray(t) * w).sum() for t, w in zip(build(arguments), weights, strict=True)
        )

    points = jax.tree.map(lambda *both: np.array(both), inside, edge)
    traced = jax.jit(jax.vmap(jax.value_and_grad(lambda point: score(point, jnp))))(points)
    scores, gradients = jax.device_get(traced)
    np.testing.assert_allclose(scores, [score(inside), score(edge)], rtol=1e-10)

    def slope(point, direction, step=1e-7):
        moved = jax.tree.map(lambda x, d: x + step * d, point, direction)
        return (score(moved) - score(point)) / step

    leaves, structure = jax.tree.flatten(inside)
    at_inside, at_edge = np.array(jax.tree.leaves(gradients)).T
    slopes = [slope(inside, structure.unflatten(unit)) for unit in np.eye(len(leaves))]
    np.testing.assert_allclose(at_inside, slopes, rtol=1e-4, atol=1e-4)
    inwards = jax.tree.map(np.subtract, inside, edge)
    expected = slope(edge, inwards)
    np.testing.assert_allclose(at_edge @ jax.tree.leaves(inwards), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", sorted(set(P.__all__) - set(SIZES)))
def test_concrete_input_compiles_nothing_and_sets_the_precision(name, precision, compilations):
    def dtypes(model):
        return {leaf.dtype.name for leaf in jax.tree.leaves(model) if leaf.dtype.kind == "f"}

    assert dtypes(constructor(name)()) == {precision}
    for parameter, default in continuous_defaults(name).items():
        single = jax.tree.map(lambda x: jax.device_put(np.float32(x)), default)
        assert dtypes(constructor(name)(**{parameter: single})) == {"float32"}
    assert not compilations


@pytest.mark.parametrize("name", SIZES)
def test_a_random_problem_compiles_once_and_follows_its_key(name, compilations):
    one, keys = constructor(name)(), [jax.random.key(0), jax.random.key(1)]
    compilations.clear()
    same, other = (getattr(P, name)(key, **SIZES[name], gamma=0.5) for key in keys)
    assert not compilations
    np.testing.assert_array_equal(one.rewards, same.rewards)
    assert not np.array_equal(one.rewards, other.rewards)


@pytest.mark.parametrize("name", P.__all__)
def test_every_continuous_parameter_is_checked(name):
    for parameter, default in continuous_defaults(name).items():
        for bad in (np.nan, "high", [0.5, 0.5]):
            with pytest.raises(ValueError, match=r"\b" + parameter):
                constructor(name)(**{parameter: jax.tree.map(lambda _, bad=bad: bad, default)})
        if re.search(r"^p_|slip|leak|density|^min_|ergodic|gamma", parameter):
            for bad in (-0.1, 1.1):
                with pytest.raises(ValueError, match=f"{parameter} must be in"):
                    constructor(name)(**{parameter: bad})


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("hex_world", {"tiles": [(0, 0), (0, 0)]}, r"tiles has the cell \(0, 0\) twice"),
        ("hex_world", {"tiles": [(0, 0.5)]}, "tiles has .* whole numbers"),
        ("hex_world", {"tiles": [], "rewards": {}}, "tiles must include"),
        ("hex_world", {"rewards": {(1, 3): 1}}, r"rewards has the cell \(1, 3\)"),
        ("hex_world", {"rewards": [5, 10]}, "rewards must map"),
        ("straight_line_hex_world", {"n": 1}, "n must be from 2"),
        ("slip_grid", {"walls": [(3, 0)]}, r"walls has the cell \(3, 0\)"),
        ("slip_grid", {"walls": (0, 1)}, "walls takes cells"),
        ("slip_grid", {"walls": [(0, 2)]}, "walls may not cover"),
        ("mountain_trail", {"p_up": 0.7, "p_slip": 0.4}, r"p_up \+ p_slip must be at most 1"),
        ("river_swim", {"n": 2.5}, "n must be a whole number"),
        ("park", {"layout": "C"}, "layout has 'C'"),
        ("park", {"weights": [1, 2]}, r"weights must have shape \(4,\)"),
        ("frozen_lake", {"layout": ["SF", "G"]}, "Row 1 of layout has 1 letters"),
        ("frozen_lake", {"layout": ["FG"]}, "layout has no start"),
        ("frozen_lake", {"layout": []}, "layout must be rows"),
        ("grid_world", {"width": 1, "height": 1}, "width or height"),
        ("cliff_walking", {"cols": 1}, "cols must be from 2"),
        ("taxi", {"start": 500}, "start is state 500"),
        ("taxi", {"start": "random"}, "start must be 'uniform'"),
        ("taxi", {"strict_dropoff": "false"}, "strict_dropoff"),
        ("two_room", {"slip": 0.34}, "slip must be in"),
        ("two_room", {"goal": (4, 1)}, r"goal has the cell \(4, 1\)"),
        ("two_room", {"start": (0, 0), "keep_walls": True}, r"start has the cell \(0, 0\)"),
        ("four_room", {"rows": 4}, "rows must be from 5"),
        ("savings", {"persistence": 1}, "persistence must be between"),
        ("savings", {"interest": -1}, "interest must be above -1"),
        ("savings", {"assets": 10**5}, "past the limit"),
        ("garnet", {"n_successors": 0}, "n_successors must be from 1"),
        ("large_grid", {"size": 1}, "size must be from 2"),
        ("perishable_inventory", {"mean_demand": -1}, "mean_demand must be in"),
        ("perishable_inventory", {"lifetime": 9}, r"10\*\*10 states"),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        constructor(name)(**arguments)


def test_a_problem_is_traced_in_one_precision_after_the_other():
    traces = []
    for dtype in np.float32, np.float64:
        with jax.enable_x64(dtype is np.float64):
            traces.append(jax.jit(lambda accuracy: P.fork(accuracy).O).trace(0.85))
            assert traces[-1].lower().out_info.dtype == dtype
