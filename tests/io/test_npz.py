import random
import zipfile

import numpy as np
import pytest

import admjax as adm

T, R = np.array([[[0.6, 0.4]], [[0.4, 0.6]]]), np.array([[1.0], [3.0]])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.npz"


def test_dense_with_every_key(path):
    keys = {"start": 1, "terminal": [True, False], "mask": [[True], [True]], "horizon": 4}
    np.savez(path, T=T, R=R, gamma=0.5, states=[(0, 0), (0, 1)], actions=[b"go"], **keys)
    mdp = adm.load(path)
    assert isinstance(mdp, adm.DiscreteMDP)
    assert (mdp.states, mdp.actions) == (((0, 0), (0, 1)), ("go",))
    assert (mdp.gamma, mdp.horizon, mdp.start.tolist()) == (0.5, 4, [0, 1])
    assert mdp.R.tolist() == [[0], [3]]
    changed = adm.load(path, gamma=0, start=0, horizon=2)
    assert (changed.gamma, changed.horizon, changed.start.tolist()) == (0, 2, [1, 0])


def test_sparse_with_no_discount(path):
    np.savez_compressed(path, successors=[[[0, 1]], [[0, 1]]], probs=T, rewards=R)
    mdp = adm.load(str(path))
    assert isinstance(mdp, adm.SparseMDP)
    assert mdp.gamma == 1
    np.testing.assert_allclose(mdp.T, T)


@pytest.mark.parametrize("dtype", [np.float16, np.longdouble, ">f8"])
def test_floats_that_jax_does_not_have(path, dtype):
    np.savez(path, T=np.full((2, 1, 2), 0.5, dtype), R=R.astype(dtype))
    assert adm.load(path).rewards.tolist() == R.tolist()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"T": T, "reward": R}, "'reward' is not known. Did you mean 'rewards'"),
        ({}, "has none"),
        ({"T": T}, "either 'rewards' or 'R'. Of these the file has 'T'"),
        ({"T": T, "R": R, "rewards": R}, "has 'T', 'rewards', 'R'"),
        ({"probs": T, "R": R}, "both 'successors' and 'probs'"),
        ({"T": T.transpose(1, 0, 2), "R": R}, r"T must have shape \[state, action, next state\]"),
        ({"T": 0.9 * T, "R": R}, "state 0, action 0 sum to 0.9"),
        ({"T": T, "R": R, "start": [0.0, 0.0]}, "start sum to 0"),
        ({"T": T, "R": R, "horizon": None}, "'horizon' holds pickled"),
        ({"T": T, "R": R, "states": 2}, "states must be a list of 2 labels"),
    ],
)
def test_errors_name_the_file_and_the_array(path, arrays, message):
    np.savez(path, **arrays)
    with pytest.raises(ValueError, match=r"m\.npz: .*" + message):
        adm.load(path)


@pytest.mark.parametrize(
    ("shape", "message"), [((10**6, 9, 10**6), "past the limit"), ((2, 1, 2), "'T' is damaged")]
)
def test_array_that_is_only_a_header(path, shape, message):
    np.savez(path, R=R)
    with zipfile.ZipFile(path, "a") as archive, archive.open("T.npy", "w") as stream:
        header = {"descr": "<f8", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(stream, header)
    with pytest.raises(ValueError, match=message):
        adm.load(path)


def test_damaged_files_load_unchanged_or_are_refused(path):
    np.savez_compressed(path, T=T, R=R)
    whole, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        data = bytearray(whole[: rng.randrange(1, 5 * len(whole))])
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data)
        try:
            np.testing.assert_array_equal(adm.load(path).T, T)
        except ValueError as error:
            assert str(error).startswith(f"{path}: ")
            refused += 1
    assert 100 < refused < 300
