import itertools
import pickle
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import admjax as adm
from admjax.models import Records, from_rules

pytestmark = pytest.mark.usefixtures("float32")

STATES = Records(stock=range(2, 9, 2), season=["low", "high"], price=[0.3, 0.1, 0.2])
EVERY = list(itertools.product(*STATES.fields.values()))


def shop_rules(states=STATES):
    def transitions(s, order):
        stock, other = min(s.stock + 2 * order, 8), "high" if s.season == "low" else "low"
        sold = s._replace(stock=max(stock - 2, 2), price=0.3 if order else 0.1)
        return [(sold, 0.75), ((stock, other, s.price), 0.25)]

    def reward(s, order, then):
        return s.price * s.stock * (1 + (s.season == "high")) - order

    return from_rules(states, [0, 1], transitions, reward, 0.9, start=(4, "high", 0.2))


class Shop(adm.FiniteProblem):
    states, actions, gamma = STATES, (0, 1), 0.9
    start = STATES.encode(stock=4, season="high", price=0.2)
    most: int = eqx.field(static=True, default=8)

    def outcomes(self, state, order):
        s = self.states.decode(state)
        stock = jnp.minimum(s.stock + 2 * order, self.most)
        reached = self.states.encode(
            stock=[jnp.maximum(stock - 2, 2), stock],
            season=[s.season, jnp.where(s.season == "low", 1, 0)],
            price=[0.1 + 0.2 * order, s.price],
        )
        paid = s.price * s.stock * (1 + (s.season != "low")) - order
        return jnp.array([0.75, 0.25]), reached, paid


def test_records_are_the_product_in_order():
    assert list(STATES) == [STATES[at] for at in range(len(STATES))] == EVERY
    assert [STATES.index(each) for each in EVERY] == list(range(24))
    assert [STATES.encode(each) for each in EVERY] == list(range(24))
    assert STATES[-1].price == 0.2 and STATES[:2] == tuple(EVERY[:2])
    assert (np.int64(4), "low", 0.1) in STATES and (4.0, "low", 0.1) in STATES
    for other in (3, "low", 0.1), (4.5, "low", 0.1), ("4", "low", 0.1), (4, "low"), [4], None:
        assert other not in STATES
    assert pickle.loads(pickle.dumps((STATES, STATES[5]))) == (STATES, STATES[5])
    assert Records(n=[1, 2, 3]) == Records(n=range(1, 4)) != Records(m=range(1, 4))


def test_decoding_and_encoding_undo_each_other_also_when_traced():
    states = Records(a=range(5, -4, -3), b=[False, True], c=[1, 2, 50], d=[None, (0, 1)])
    indices = np.arange(len(states))
    record = jax.jit(states.decode)(indices)
    for name in "abc":
        assert getattr(record, name).tolist() == [getattr(each, name) for each in states]
    assert (record.d == (0, 1)).tolist() == [each.d is not None for each in states]
    np.testing.assert_array_equal(jax.jit(states.encode)(record), indices)
    np.testing.assert_array_equal(states.encode(states.decode(indices)), indices)
    moved = jax.jit(lambda a, c: states.encode(states[0], a=a, c=c))
    assert moved(np.array([8, 4, -4, 5, 5]), np.array([1, 1, 1, 3, 2])).tolist() == [-1] * 4 + [2]


def test_rules_and_a_problem_with_no_table_agree_with_plain_sweeps():
    U = dict.fromkeys(EVERY, 0.0)
    for _ in range(200):
        U = {
            (n, season, price): max(
                price * n * (2 if season == "high" else 1)
                - a
                + 0.9 * 0.75 * U[max(min(n + 2 * a, 8) - 2, 2), season, [0.1, 0.3][a]]
                + 0.9 * 0.25 * U[min(n + 2 * a, 8), {"low": "high", "high": "low"}[season], price]
                for a in (0, 1)
            )
            for n, season, price in EVERY
        }
    for mdp in shop_rules(), Shop():
        solution = adm.solve(mdp)
        np.testing.assert_allclose(solution.U, list(U.values()), 1e-4)
        by_field = np.reshape(solution.U, mdp.states.shape)
        assert by_field[1, 1, 2] == pytest.approx(U[4, "high", 0.2], 1e-4)
        assert float(solution.value) == pytest.approx(U[4, "high", 0.2], 1e-4)
    assert adm.models.to_sparse(Shop()).states is STATES


def test_a_field_that_leaves_its_range_is_reported_and_does_not_wrap():
    with pytest.raises(RuntimeError, match=r"stock=8, season='low'"):
        adm.solve(Shop(most=10))
    with pytest.raises(ValueError, match=r"unknown state \(n=2\) at state 1 \(n=1\)"):
        from_rules(
            Records(n=range(2)), [0], lambda s, a: {s._replace(n=s.n + 1): 1}, lambda *_: 0, 1
        )


def test_a_huge_product_takes_no_memory(tmp_path):
    tracemalloc.start()
    states = Records(a=range(1000), b=range(1000), c=range(2000))
    assert states[states.index((999, 5, 7))] == (999, 5, 7) and hash(states)
    adm.save(tmp_path / "states.adm", states)
    assert adm.load(tmp_path / "states.adm") == states
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7
    with pytest.raises(ValueError, match="past the limit"):
        from_rules(states, [0], max, max, 0.9)


def test_saved_models_keep_their_fields(tmp_path):
    whole = shop_rules()
    listed = adm.replace(whole, states=list(STATES)[::-1])
    adm.save(path := tmp_path / "work.adm", [whole, listed, Shop(), STATES[1]])
    loaded = adm.load(path, like=[None, None, Shop(), None])
    assert isinstance(loaded[0].states, Records) and loaded[0].states == STATES
    assert loaded[1].states[0].season == "high" and loaded[3] == STATES[1]
    assert adm.replace(loaded[0], start=(2, "low", 0.1)).start[1] == 1
    assert loaded[0].row((2, "low", 0.3), 0)[0].next_state == (2, "low", 0.1)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: Records(), ValueError, "needs a field"),
        (lambda: Records(n=5), TypeError, r"range\(5\)"),
        (lambda: Records(n="abc"), TypeError, "in a sequence"),
        (lambda: Records(n=[]), ValueError, "n has no values"),
        (lambda: Records(n=[1, 1]), ValueError, "label 1 twice"),
        (lambda: Records(**{"a b": [1]}), ValueError, "'a b'"),
        (lambda: Records(a=range(10**5), b=range(10**5)), ValueError, "past the limit"),
        (lambda: STATES.encode(stock=2), TypeError, "needs season, price"),
        (lambda: STATES.encode(STATES[0], stok=2), TypeError, "Did you mean 'stock'"),
        (lambda: STATES.encode(STATES[0], stock=3), ValueError, "stock has no value 3"),
        (lambda: STATES.encode(STATES[0], price=0.15), ValueError, "price has no value 0.15"),
        (lambda: STATES.decode(0).season == "lwo", ValueError, "Did you mean 'low'"),
        (lambda: STATES.decode(24), ValueError, "no record 24"),
    ],
)
def test_misuse_is_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
