"""The standard picture of a finite problem shows its structure, and not a cloud by state index."""

import itertools

import numpy as np
import pytest
from matplotlib.quiver import Quiver

import admjax as adm
from admjax import plot, problems


def given(U, policy):
    return adm.mdps.Solution(U, np.add.outer(U, [0, 1]), policy, *[None] * 6)


@pytest.mark.parametrize(
    ("start", "source", "goal"), [("uniform", (0, 0), (0, 4)), (14, (4, 3), (4, 0))]
)
def test_the_taxis_arrows_lead_round_the_walls_to_each_stop(ax, shown, start, source, goal):
    taxi = problems.taxi(start=start, gamma=1.0)
    plot.solution(taxi, adm.solve(taxi), ax=ax)
    assert {f"Fetching from {source}", f"Delivering to {goal}", "20.0"} <= set(shown(ax))
    quivers = [artist for artist in ax.collections if isinstance(artist, Quiver)]
    steps = {
        complex(round(x), round(y)): complex(*np.sign(np.round([u, v], 6)))
        for q in quivers
        for x, y, u, v in zip(q.X, q.Y, q.U, q.V, strict=True)
    }
    walls = {
        complex(*wall.mean(0)) for lines in ax.collections[-2:] for wall in lines.get_segments()
    }
    words = {text.get_text(): complex(*np.round(text.get_position())) for text in ax.texts}
    assert len(steps) == 48 and len(walls) == 12
    assert (words["pick"], words["drop"]) == (complex(*source[::-1]), complex(*goal[::-1]) + 6)
    for here in steps:
        end = words["pick" if here.real < 5 else "drop"]
        for _ in range(8):
            assert here + steps.get(here, 0) / 2 not in walls
            here += steps.get(here, 0)
        assert here == end


@pytest.mark.parametrize(("passenger", "place"), [(3, (3, 4)), (4, (1, 2))])
def test_a_taxis_state_shows_where_everyone_is(ax, passenger, place):
    car, rider, goal = plot.state(problems.taxi(), (2, 1, passenger, 1), ax=ax).patches
    assert (car.center, rider.center, tuple(goal.get_center())) == ((1, 2), place, (4, 0))


def test_any_fare_is_a_slice_by_named_fields(ax):
    at = {"passenger": 2, "destination": 3}
    image = plot.fields(problems.taxi(), np.arange(500), x="column", at=at, ax=ax).images[0]
    np.testing.assert_array_equal(image.get_array(), np.arange(500).reshape(5, 5, 5, 4)[..., 2, 3])


def test_a_shelf_is_drawn_by_its_digits_with_orders_as_numbers(ax, shown):
    shop = problems.perishable_inventory(lifetime=2, lead_time=2)
    plot.solution(shop, given(np.arange(1000.0), np.full(1000, 7)), ax=ax)
    assert ax.images[0].get_array()[3, 5] == shop.encode([5, 3, 0])
    assert {"due_in_1", "aged_0", "aged_1 = 0"} <= set(shown(ax))
    assert [text.get_text() for text in ax.texts] == ["7"] * 100


@pytest.mark.parametrize(("view", "base"), [("delay", 4), ("level", 3)])
def test_visits_are_drawn_by_subscriber(ax, view, base):
    visits = problems.field_visit([0.1] * 4, view=view, cap=3)
    plot.solution(visits, given(np.arange(base**4.0), np.zeros(base**4, int)), ax=ax)
    assert ax.images[0].get_array()[1, 2] == 2 * base**3 + base**2
    assert (ax.get_xlabel(), ax.get_ylabel()) == (f"{view}_0", f"{view}_1")


def test_many_tuples_are_sliced_unless_the_slice_is_mostly_gaps(ax):
    def drawn(states):
        tables = np.zeros((50, 1, 1), int), np.ones((50, 1, 1)), np.zeros((50, 1)), 0.9
        ax.clear()
        mdp = adm.SparseMDP(*tables, states=states)
        return plot.solution(mdp, given(np.arange(50.0), np.zeros(50, int)), ax=ax)

    # No state has the first value of both of the fields that are held.
    states = [(a, b, c, 1 - c) for a, b, c in itertools.product(range(5), range(5), range(2))]
    assert drawn(states).get_title() == "part_2 = 0, part_3 = 1"
    np.testing.assert_array_equal(ax.images[0].get_array().T.ravel(), np.arange(0, 50, 2))
    assert drawn([(at, at) for at in range(50)]).get_xlabel() == "State index"


def test_a_household_is_drawn_by_what_it_saves(ax):
    household = problems.savings(assets=3, incomes=3, max_assets=4.0)
    plot.solution(household, given(np.zeros(9), np.array([0, 0, 1, 0, 1, 2, 1, 2, 2])), ax=ax)
    saved = [line.get_ydata().tolist() for line in ax.lines[1:]]
    assert saved == [[2, 2, 0], [0, 0, 0], [0, -2, -2]]


def test_a_bandit_is_drawn_by_its_arms(ax):
    plot.solution(problems.headline_bandit(), given(np.zeros(1), np.array([2])), ax=ax)
    assert [bar.get_width() for bar in ax.patches] == pytest.approx([0.35, 0.5, 0.55])
