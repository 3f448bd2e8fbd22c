"""Input that could be read in two ways, or that conversion would quietly change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import admjax as adm

pytestmark = pytest.mark.usefixtures("float32")


def three(states=(1, 2, 3), rewards=((10,), (20,), (30,)), **keywords):
    return adm.DiscreteMDP(np.eye(3)[:, None], rewards, 0.5, states=states, **keywords)


def test_an_integer_start_has_one_reading_or_none():
    for start in 1, np.int64(2), np.array(1):
        with pytest.raises(ValueError, match="could be that label, or the index"):
            three(start=start)
    for start, index in ({1: 1}, 0), (jnp.int32(1), 1), (3, 2), (0, 0):
        assert np.argmax(three(start=start).start) == index
    assert np.argmax(three((10, 20, 30), start=1).start) == 1
    assert np.argmax(three((0.5, 1.5, 2.5), start=1.5).start) == 1


def test_a_tuple_that_could_be_a_label_or_probabilities_is_refused():
    states = (1, 0, 0), (0, 0, 1), (2, 2, 2)
    assert np.argmax(three(states, start=(2, 2, 2)).start) == 2
    with pytest.raises(ValueError, match="could be that label, or probabilities"):
        three(states, start=(0, 0, 1))


def test_a_series_is_matched_by_its_labels():
    start = pytest.importorskip("pandas").Series({"c": 0.5, "a": 0.25, "b": 0.25})
    assert three("abc", start=start).start.tolist() == [0.25, 0.25, 0.5]


def test_a_row_is_not_looked_up_by_labels_and_indices_in_turn():
    mdp = three()
    assert [next(iter(mdp.row(at, 0)))[2] for at in (1, jnp.int32(1))] == [10, 20]
    with pytest.raises(ValueError, match="an integer is a label"):
        mdp.row(0, 0)
    with pytest.raises(ValueError, match="could be that label"):
        mdp.row(np.int32(1), 0)


def test_a_pomdp_takes_integers_as_its_filter_does():
    pomdp = adm.DiscretePOMDP(mdp=three("abc"), O=[np.eye(3)], observations=[1, 2, 3])
    for seen in 1, np.int64(1):
        with pytest.raises(ValueError, match="1 could be the label"):
            pomdp.update(pomdp.start, 0, seen)
        with pytest.raises(ValueError, match="1 could be the label"):
            pomdp.observation_log_prob(0, 0, seen)
    exact = adm.filters.Discrete(pomdp)
    for seen, belief in (jnp.int32(1), [0, 1, 0]), (0, [1, 0, 0]):
        assert pomdp.update(pomdp.start, 0, seen).belief.tolist() == belief
        assert exact.update(None, pomdp.start, 0, seen).belief.tolist() == belief


@pytest.mark.parametrize("stored", [adm.models.to_dense, adm.models.to_sparse])
def test_a_wider_mask_offers_only_rows_that_were_given(stored):
    T = np.array([[[0, 1], [0, 0]], [[1, 0], [1, 0]]])
    mdp = stored(adm.DiscreteMDP(T, [[-1, 0], [-1, -2]], 0.5, mask=[[1, 0], [1, 1]]))
    for mask in None, np.ones((2, 2), bool):
        with pytest.raises(ValueError, match="state 0, action 1, which seems to have no row"):
            adm.replace(mdp, mask=mask)
    assert adm.replace(adm.replace(mdp, mask=[[1, 0], [1, 0]]), mask=mdp.mask).mask[1, 1]
    own = {"probs": mdp.probs} if hasattr(mdp, "probs") else {"T": mdp.T}
    assert adm.replace(mdp, mask=None, **own).mask.all()


def test_masked_entries_are_refused():
    hidden = np.ma.masked_equal([[1.0], [-999.0], [2.0]], -999)
    eye = np.ma.masked_equal(np.eye(3), 0)
    for build in (
        lambda: three(rewards=hidden),
        lambda: three(rewards=list(hidden)),
        lambda: three(start=eye[0]),
        lambda: adm.models.from_mdptoolbox([eye], np.ones(3), 0.5),
        lambda: adm.models.from_scipy([scipy.sparse.eye_array(3)], hidden, 0.5),
        lambda: adm.models.from_quantecon(hidden, np.eye(3)[:, None], 0.5),
        lambda: adm.SimpleGame([eye, eye]),
    ):
        with pytest.raises(ValueError, match="masked entries"):
            build()
    assert three(rewards=np.ma.array(np.ones((3, 1)))).R.sum() == 3


def test_rewards_that_float32_would_erase_are_refused():
    steps = np.arange(1.0, 4.0)[:, None]
    with pytest.raises(ValueError, match="rounds them by up to 3"):
        three(rewards=1e9 + steps)
    with pytest.raises(ValueError, match="0 in float32"):
        three(rewards=1e-50 * steps)
    with pytest.raises(ValueError, match="rounds them"):
        adm.SimpleGame(10**9 + np.array([[[1, 0], [0, 2]], [[2, 0], [0, 1]]]))
    for sound in 1e30 * steps / 7, 1e-30 * steps, 1 + 1e-9 * steps, [[1e-200], [1e12], [1]]:
        np.testing.assert_allclose(three(rewards=sound).R, sound, rtol=1e-7, atol=1e-100)


def test_narrow_integers_do_not_wrap():
    twice = np.array([100, 100], np.int8), ([0, 0], [0, 0])
    paid = scipy.sparse.coo_array(twice, shape=(1, 1))
    assert adm.models.from_scipy([scipy.sparse.eye_array(1)], [paid], 0.5).R[0, 0] == 200
    indices = np.array([0, 0], np.uint8), np.array([0, 255], np.uint64)
    assert adm.models.from_quantecon([1, 2], [[1], [1]], 0.5, *indices).R[0, 255] == 2
    with pytest.raises(ValueError, match="outside 0 to 0"):
        adm.SparseMDP([[[2**32]]], [[[1.0]]], [[0]], 0.5)


def test_a_start_symbol_that_the_map_lacks_is_refused():
    with pytest.raises(ValueError, match="no such cell"):
        adm.models.from_grid("..G", 0.5, start="A")


def test_a_nan_behind_the_mask_is_reported_where_it_would_spoil_a_gradient():
    def total(income):
        R = jnp.sqrt(income - jnp.array([[0.0, 5.0]]))
        return adm.DiscreteMDP(np.ones((1, 2, 1)), R, 0.5, mask=[[True, False]]).R[0, 0]

    for slope in jax.grad(total), jax.jit(jax.grad(total)):
        with pytest.raises(RuntimeError, match=r"state 0, action 1 is NaN.* mask"):
            slope(4.0).block_until_ready()
    assert jax.jit(jax.jacfwd(total))(4.0) == 0.25
    slopes = jax.jit(jax.vmap(jax.grad(total)))(jnp.array([16.0, 64.0]))
    np.testing.assert_allclose(slopes, [1 / 8, 1 / 16], rtol=1e-6)
    assert jax.jit(jax.grad(jax.grad(total)))(16.0) == pytest.approx(-1 / 256)
