import collections
import json
import os
import stat

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial

import admjax as adm
from admjax.io._adm import file as _adm
from tests.io.sameness import assert_same, forged
from tests.problems.catalogue import constructor

Cell = collections.namedtuple("Cell", "row column")


class Own(adm.Problem):
    drift: jax.Array
    shape: object = eqx.field(static=True)
    gamma = 0.9
    action_space = observation_space = adm.Discrete(2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "work.adm"


def restored(path, value, **options):
    adm.save(path, value)
    return adm.load(path, **options)


@pytest.mark.parametrize("name", adm.problems.__all__)
def test_every_problem_comes_back(path, name):
    model = constructor(name)()
    assert_same(restored(path, model), model)


def test_plain_values_come_back(path):
    value = {
        "numbers": [1, 2**70, 0.1, -np.inf, True, None],
        "text": ("=1+1", "é\ud800", ""),
        "other": (range(1, 9, 2), frozenset({1}), np.dtype("int8"), {(0, 1): np.float32(2)}),
        "arrays": [np.arange(6).reshape(2, 3).T, np.zeros((0, 2)), jax.device_put(np.bool_(1))],
        "weak": jax.device_put(0.5),
        "narrow": jax.device_put(np.ones(2, jnp.bfloat16)),
    }
    assert_same(restored(path, value), value)
    assert restored(path, np.arange(3, dtype=">f8")).tolist() == [0, 1, 2]
    with pytest.raises(TypeError, match="is masked"):
        adm.save(path, np.ma.masked_less([0, 1], 1))
    with pytest.raises(TypeError, match="holds float8_e5m2"):
        adm.save(path, np.zeros(1, jnp.float8_e5m2))
    assert np.isnan(restored(path, np.nan))
    assert restored(path, jax.random.key(7)) == jax.random.key(7)


def test_a_loaded_learner_goes_on_as_the_saved_one_would(path, key, compilations):
    def learned(mdp, agent, memory=None):
        return adm.learn(mdp, agent, key=key, steps=50, runs=2, checkpoints=1, memory=memory)

    mdp, agent = adm.problems.delivery_drone(), adm.rl.QLearning()
    result = learned(mdp, agent)
    expected = learned(mdp, agent, result.memory)
    loaded = restored(path, (mdp, agent, result.memory))
    compilations.clear()
    assert_same(learned(*loaded), expected)
    assert not compilations
    assert_same(restored(path, result), result)
    assert_same(restored(path, result.policy), result.policy)


def test_a_network_and_an_optimisers_state_need_no_like(path, key):
    network = adm.Network(adm.Discrete(2), 2, hidden=(3,), key=key, activation=jax.nn.relu)
    value = adm.policy_search.CategoricalNetwork(network), optax.adam(0.1).init(np.ones(2))
    assert_same(restored(path, value), value)


def test_like_supplies_types_and_functions_but_no_number(path):
    def build(number):
        array = jax.device_put(np.float64(number))
        return {"own": Own(array, abs), "rule": Partial(max, array), "cell": Cell(number, 0)}

    assert_same(restored(path, build(1), like=build(2)), build(1))
    with pytest.raises(ValueError, match=r"work.adm: \['own'\] is a \S*Own.* Pass like="):
        adm.load(path)
    with pytest.raises(ValueError, match=r"\['rule'\] is a jax.Partial"):
        adm.load(path, like=build(2) | {"rule": max})
    with pytest.raises(ValueError, match=r"saved with the fields \['column', 'row'\]"):
        adm.load(path, like=build(2) | {"cell": collections.namedtuple("Cell", "x")(0)})


def test_float32_rounds_a_model_and_keeps_a_result_whole(path):
    mdp = adm.problems.delivery_drone()
    solution = adm.solve(mdp)
    adm.save(path, (mdp, solution))
    with jax.enable_x64(False):
        narrow, whole = adm.load(path)
        assert_same(narrow, adm.problems.delivery_drone())
    np.testing.assert_array_equal(whole.U, solution.U, strict=True)
    adm.save(path, adm.replace(mdp, rewards=np.full((2, 2), 1e60)))
    with jax.enable_x64(False), pytest.raises(ValueError, match="rewards does not fit in float32"):
        adm.load(path)


def test_keywords_change_a_problem_and_nothing_else(path):
    assert restored(path, adm.problems.delivery_drone(), gamma=0.5).gamma.item() == 0.5
    with pytest.raises(ValueError, match="holds a list, which has no gamma"):
        restored(path, [], gamma=0.5)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    adm.save(path, "old")
    with pytest.raises(TypeError, match=r"\['x'\]\[0\] is a builtins.bytes"):
        adm.save(path, {"x": [b""]})
    with pytest.raises(ValueError, match="is traced"):
        jax.eval_shape(lambda x: adm.save(path, x), 1.0)
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="nested over 100 deep"):
        adm.save(path, loop)

    def full_disk(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError("No space left")

    monkeypatch.setattr(_adm, "save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        adm.save(path, "new")
    assert (adm.load(path), os.listdir(path.parent)) == ("old", [path.name])


def test_the_file_has_the_usual_permissions(path):
    adm.save(path, 1)
    (plain := path.with_suffix(".txt")).touch()
    assert stat.S_IMODE(path.stat().st_mode) == stat.S_IMODE(plain.stat().st_mode)
    path.chmod(0o600)
    private = path.stat().st_mode
    adm.save(path, 2)
    assert path.stat().st_mode == private


def test_any_damage_is_reported(path):
    value = {"a": np.arange(3.0)}
    adm.save(path, value)
    whole = path.read_bytes()
    for at in range(len(whole)):
        for content in whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]:
            path.write_bytes(content)
            with pytest.raises(ValueError, match="damaged"):
                adm.load(path)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (json.dumps({"type": "pathlib.Path", "fields": {}}), "not part of admjax"),
        (json.dumps({"type": "admjax.io.Path", "fields": {}}), "a later release wrote it"),
        (json.dumps({"function": "print"}), "does not follow the format"),
        (json.dumps({"array": 3}), "does not follow the format"),
        (json.dumps({"what": 3}), "not in the format"),
        (json.dumps({"key": 0, "impl": "dice"}), "no random key of a kind that JAX has: 'dice'"),
        (json.dumps({"dtype": ","}), "not in the format"),
        (json.dumps({"range": [0, 1, 0]}), "not in the format"),
        ("{", "does not follow the format"),
        ("[" * 200 + "]" * 200, "nested over 100 deep"),
        ("[" * 10**5, "does not follow the format"),
    ],
    ids=range(11),
)
def test_a_file_names_only_what_the_format_allows(path, tree, message):
    forged(path, tree, [np.zeros(2, np.uint32)])
    with pytest.raises(ValueError, match=message):
        adm.load(path)


@pytest.mark.parametrize(
    "make", [collections.OrderedDict, lambda items: collections.defaultdict(float, items)]
)
def test_other_dicts_take_their_keys_from_the_file(tmp_path, make):
    saved, like = make({"b": 1.0, "a": 2.0}), make({"a": 0.0, "c": 0.0})
    adm.save(path := tmp_path / "table.adm", saved)
    assert_same(adm.load(path, like=like), saved)
    assert_same(adm.load(path, like=make({})), saved)
    assert like == {"a": 0.0, "c": 0.0}
    with pytest.raises(ValueError, match="Pass like="):
        adm.load(path)


def test_a_callable_object_is_refused_if_its_arrays_would_be_lost(tmp_path):
    class Policy:
        def __init__(self, table):
            self.layers = [table]

        def __call__(self, key, state):
            return self.layers[0][state]

    with pytest.raises(TypeError, match="Policy, which cannot be saved"):
        adm.save(tmp_path / "policy.adm", Policy(np.arange(3)))


@pytest.mark.parametrize("name", ["m.adm", "m.mdp", "m.mdp.gz"])
def test_a_write_that_runs_out_of_room_leaves_the_old_file(name, tmp_path):
    resource, path = pytest.importorskip("resource"), tmp_path / name
    path.write_text("old")
    model, limits = adm.problems.rover_grid(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as raised:
            adm.save(path, model)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.filename == str(path)
    assert os.listdir(tmp_path) == [name] and path.read_text() == "old"
