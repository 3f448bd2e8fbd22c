import equinox as eqx
import numpy as np
import pytest

import admjax as adm
from admjax.models._host import HostTables, read_rows, repeatable


def rows(rng, *shape):
    return rng.dirichlet(np.ones(shape[-1]), shape[:-1])


def test_a_pomdp_is_a_game_of_one_player_and_its_mdp_has_the_same_moves():
    rng = np.random.default_rng(0)
    T, R, O = rows(rng, 3, 2, 3), rng.normal(size=(3, 2, 3)), rows(rng, 2, 3, 4)
    pomdp, expected = adm.DiscretePOMDP(T, R, O, 0.9), (T * R).sum(-1)
    game = adm.POMG(T, expected[None], O, 0.9)
    for model in (pomdp, game, pomdp.mdp, adm.models.to_sparse(pomdp.mdp)):
        tables = HostTables(model)
        assert tables.valid and tables.n_actions == (2,)
        np.testing.assert_allclose(tables.T, T.swapaxes(0, 1))
        np.testing.assert_allclose(tables.R[0], expected)
    tables, mass = HostTables(pomdp), rows(rng, 5, 3)
    spread = np.einsum("ns,st,to->not", mass, T[:, 1], O[1])
    np.testing.assert_allclose(tables.forward(1, mass), spread)
    np.testing.assert_allclose(tables.reward_sizes[0], (T * abs(R)).sum(-1))


def test_the_factors_of_a_game_are_multiplied_out():
    rng = np.random.default_rng(0)
    first, second = rows(rng, 6, 2, 1, 2), rows(rng, 6, 1, 3, 3)
    O = np.ones((2, 3, 6, 1, 1))
    tables = HostTables(adm.DecPOMDP({"x": first, "y": second}, np.zeros((6, 2, 3)), O, 0.9))
    product = np.einsum("sax,sby->absxy", first[:, :, 0], second[:, 0])
    np.testing.assert_allclose(tables.T, product.reshape(6, 6, 6))


def test_rows_stay_as_stored_or_regain_their_decimals():
    T = np.array([[[0.1, 0.9]]] * 2, np.float32)
    mdp = adm.DiscreteMDP(T, np.zeros((2, 1), np.float32), 0.9)
    stored, decimal = HostTables(mdp, rows="stored"), HostTables(mdp, rows="decimal")
    assert stored.T[0][0].tolist() == np.asarray(mdp.T)[0, 0].tolist()
    assert decimal.T[0][0].tolist() == [0.1, 0.9]
    assert stored.drift == 0 < decimal.drift < 1e-7


@pytest.mark.parametrize("row", [[0.5, 0.4], [0, 0], [1.5, -0.5], [np.nan, 1]])
def test_a_row_that_the_constructor_never_saw_is_not_valid(row):
    mdp = adm.DiscreteMDP(np.full((2, 1, 2), 0.5), np.zeros((2, 1)), 0.9)
    assert not HostTables(eqx.tree_at(lambda mdp: mdp.T, mdp, np.array([[row], [[0, 1]]]))).valid


def test_reachable_states_and_repeatable_actions():
    # States 0 and 1 swap by action 0, and leave for 2 by action 1. Nothing leads to state 3.
    T = np.eye(4)[[[1, 2], [0, 2], [2, 2], [0, 3]]]
    mask = np.array([[1, 1], [1, 1], [1, 0], [1, 1]], bool)
    mdp = adm.DiscreteMDP(T, np.zeros((4, 2)), 1, start=0, mask=mask)
    tables, model = HostTables(mdp), read_rows(mdp)
    assert tables.valid and tables.reachable().tolist() == [True, True, True, False]
    inside, _ = repeatable(model.rows, np.ones(7, bool))
    assert model.table(inside, False).tolist() == [[1, 0], [1, 0], [1, 0], [0, 1]]
