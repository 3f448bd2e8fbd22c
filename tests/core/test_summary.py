import equinox as eqx
import jax
import numpy as np
import pytest

import admjax as adm
from admjax.core._pytrees.summaries import brief, summary


class Result(eqx.Module):
    U: jax.Array
    value: jax.Array
    trace: None = None
    _hidden: int = 3

    __repr__ = summary


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.float32(0.9), "0.9"),
        (np.array([[1.23456, -0.0], [np.inf, 2]]), "[[1.235, 0], [inf, 2]]"),
        (np.arange(9.0), "f64[9] from 0 to 8"),
        (np.full(9, 7, np.int32), "i32[9] all 7"),
        (np.arange(9) < 2, "bool[9] 2 true"),
        (np.r_[np.zeros(9), np.nan], "f64[10] with NaN"),
        (np.zeros((3, 3)), "f64[3,3]"),
        (np.zeros(0), "f64[0]"),
        (jax.ShapeDtypeStruct((2,), np.float32), "f32[2]"),
        ({"<b>": np.ones(1), "$x": 0.5}, "{'<b>': [1], '$x': 0.5}"),
        (list(range(100)), "(0, 1, 2, 3, 4, 5, ...)"),
        (np.sum, "sum"),
    ],
)
def test_a_value_takes_one_short_line(value, text):
    assert brief(value) == text


def test_single_numbers_come_first_and_nothing_is_compiled(compilations):
    result = jax.device_put(Result(np.arange(20.0), np.float64(1 / 3)))
    assert repr(result) == "Result(value=0.333333, U=f64[20] from 0 to 19)"
    assert compilations == []


def test_what_cannot_be_read_shows_its_shape(key):
    seen, gone = [], jax.device_put(np.ones(2))
    jax.eval_shape(jax.vmap(lambda U: seen.append(repr(Result(U, U[0])))), np.ones((4, 2)))
    gone.delete()
    assert seen == ["Result(value=f64[], U=f64[2])"]
    assert (brief(gone), brief(key)) == ("f64[2]", "key<fry>[]")


def test_models_show_their_numbers():
    car = repr(adm.problems.mountain_car())
    assert "force=0.001, gravity=0.0025" in car and "start=[-0.5, 0]" in car
    assert max(map(len, repr(adm.problems.cart_pole()).splitlines())) <= 88
    assert repr(adm.problems.commute_network()) == (
        "BayesNet(5 variables, 4 arcs, 10 parameters, variables=('S', 'R', 'J', 'L', 'A'))"
    )


def test_a_solution_shows_its_value():
    text = repr(adm.solve(adm.problems.hex_world()))
    assert "value=4.52" in text and "converged=True" in text and "f64[25] from -10 to 10" in text
