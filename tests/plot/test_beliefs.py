import collections

import numpy as np
import pytest

import admjax as adm
from admjax import plot, problems
from admjax.filters import Particles

BABY = problems.crying_baby()


def test_the_bold_line_is_the_best_vector(ax, shown):
    alphas = np.array([[-16.3, -38.3], [-19.7, -29.7]])
    plot.alpha_vectors(BABY, adm.pomdps.AlphaVectorPolicy(BABY, alphas, [2, 0]), ax=ax)
    feed, ignore = (line.get_xydata() for line in ax.lines if line.get_linewidth() > 2)
    for (p, value), alpha in ((feed[-1], alphas[1]), (ignore[0], alphas[0])):
        assert value == alpha @ (1 - p, p)
    assert feed[np.isfinite(feed[:, 1]), 0].min() == pytest.approx(3.4 / 12, abs=2e-3)
    assert {"feed", "ignore", "Probability of hungry"} <= set(shown(ax))


def test_more_states_need_a_pair(ax):
    catch = problems.catch()
    policy = adm.pomdps.AlphaVectorPolicy(catch, [[1, 2, 3, 4]], [0])
    with pytest.raises(ValueError, match="between="):
        plot.alpha_vectors(catch, policy)
    plot.alpha_vectors(catch, policy, between=(3, 1), ax=ax)
    assert ax.lines[0].get_ydata().tolist() == [4, 2]


def test_bounds_name_their_last_values(ax, shown):
    plot.bounds(adm.pomdps.History(*np.array([[1, 2], [0, 3], [9, 4.5]])), ax=ax)
    assert {"Upper bound: 4.5", "Lower bound: 3"} <= set(shown(ax))


def test_an_ellipse_holds_95_percent(ax):
    mean, cov = np.array([1.0, 2]), np.array([[4, 1.5], [1.5, 1]])
    plot.beliefs(problems.range_only_rover(), adm.models.Gaussian(mean, cov), ax=ax)
    offsets = ax.patches[0].get_xy() - mean
    distances = (offsets @ np.linalg.inv(cov) * offsets).sum(1)
    np.testing.assert_allclose(1 - np.exp(-distances / 2), 0.95)


def test_a_band_follows_the_belief_and_truth_may_start_earlier(ax):
    ones = np.ones((2, 1))
    belief = adm.filters.GaussianBelief(np.array([[0.0], [5]]), ones[..., None], 4 * ones)
    plot.beliefs(problems.kayak(), belief, truth=[[9], [1], [6]], ax=ax)
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(8.92, abs=1e-3)
    assert ax.lines[-1].get_xydata().tolist() == [[1, 1], [2, 6]]


def test_particles_count_by_their_weights(ax):
    cloud = Particles(np.arange(8.0).reshape(4, 2), np.array([0, 0, -np.inf, np.log(2)]))
    dots, mean = plot.beliefs(problems.range_only_rover(), cloud, ax=ax).lines
    assert dots.get_xdata().tolist() == [0, 2, 6, 6]
    np.testing.assert_allclose(mean.get_xydata(), [[3.5, 4.5]])


def test_probabilities_are_bars_lines_or_an_image(ax):
    assert [bar.get_height() for bar in plot.beliefs(BABY, [0.2, 0.8], ax=ax).patches] == [0.2, 0.8]
    plot.beliefs(BABY, [[0.2, 0.8], [1, 0]], truth=[1, 0], ax=ax)
    assert ax.lines[-1].get_ydata().tolist() == [0.8, 1]
    image = plot.beliefs(problems.catch(), np.eye(4)[1:], ax=ax).images[0]
    np.testing.assert_array_equal(image.get_array(), np.eye(4)[1:].T)


@pytest.mark.parametrize(
    ("belief", "truth", "message"),
    [
        ([1, 0, 0], None, "over 3 states"),
        ([1, 1], None, "not a distribution"),
        ([1, 0], 2, "outside 0 to 1"),
        ([1, 0], [0, 0, 0], "each of the 1 beliefs"),
    ],
)
def test_bad_beliefs_are_named(belief, truth, message):
    with pytest.raises(ValueError, match=message):
        plot.beliefs(BABY, belief, truth=truth)


Spot = collections.namedtuple("Spot", "east north")


@pytest.mark.parametrize("kind", [Spot, lambda east, north: {"a": east, "b": north}])
def test_particles_that_are_pytrees_have_a_coordinate_for_each_number(ax, kind):
    east, north = np.array([1.0, 2.0, 3.0]), np.array([50.0, 60.0, 70.0])
    belief = Particles(kind(east, north))
    plot.beliefs(problems.kayak(), belief, truth=kind(1.5, 55.0), ax=ax)
    dots, mean, true = (line.get_xydata() for line in ax.lines)
    np.testing.assert_allclose(dots, np.stack([east, north], 1))
    np.testing.assert_allclose([mean[0], true[0]], [[2, 60], [1.5, 55]])


def test_masked_numbers_leave_a_gap(ax):
    plot.curves(
        {"a": ([1, 2, 3], np.ma.masked_equal([4, -999, 6], -999))}, xlabel="", ylabel="", ax=ax
    )
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), [4, np.nan, 6])
