"""Files of every released version of the .adm format open for ever.

The samples are never changed. If a renamed type or field fails a test here, add its stored form to
`FORMER` in `admjax/io/_adm/names.py`. A new type, or a new form of one, gets a new line in `forms.txt`.
"""

import collections
import importlib
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import admjax as adm
from admjax.io._adm import names as _names
from admjax.io._adm.encoding import encode
from tests.io.sameness import assert_same, forged
from tests.problems.catalogue import constructor

SAMPLES = Path(__file__).parent / "samples"
LINES = (SAMPLES / "forms.txt").read_text().splitlines()
FORMS = {(name, frozenset(fields)) for name, *fields in map(str.split, LINES) if name != "#"}


def form(kind):
    return _names.type_name(kind), frozenset(_names.field_names(kind))


def forms_in(node):
    """The forms of our own types in the JSON of a file."""
    if isinstance(node, dict):
        own = "fields" in node and "type" in node and _names.is_ours(node["type"])
        found = {(node["type"], frozenset(node["fields"]))} if own else set()
        return found | forms_in(list(node.values()))
    return set().union(*map(forms_in, node)) if isinstance(node, list) else set()


def record_types():
    found = {
        kind for name in _names._SAVED_PACKAGES for kind in _names._record_types(f"admjax.{name}")
    }
    return [kind for kind in found if _names.is_ours(_names.type_name(kind))]


def is_public(kind):
    package, _, name = _names.type_name(kind).rpartition(".")
    return name in getattr(importlib.import_module(package), "__all__", ())


def test_every_form_that_was_ever_stored_still_has_its_type():
    lost = [name for name, fields in FORMS if not _names.known_type(name, dict.fromkeys(fields))]
    assert not lost


def test_every_public_type_and_all_that_the_catalogue_holds_is_listed():
    public = {form(kind) for kind in record_types() if is_public(kind)}
    catalogue = [constructor(name)() for name in adm.problems.__all__]
    assert not (public | forms_in(encode(catalogue)[0])) - FORMS


def test_the_memory_of_every_public_agent_is_listed():
    kinds = record_types()
    agents = [kind for kind in kinds if is_public(kind) and issubclass(kind, adm.Agent)]
    memories = {agent.init.__annotations__.get("return") for agent in agents}
    forms = {form(kind) for kind in kinds if kind in memories}
    assert len(forms) > 5 and not forms - FORMS


def test_no_two_types_are_stored_alike():
    counts = collections.Counter(map(form, record_types()))
    assert [each for each, count in counts.items() if count > 1] == []


def test_a_type_may_move_and_rename_its_fields(tmp_path, monkeypatch):
    old = {"type": "admjax.spaces.Counting", "fields": {"_size": 3}}
    forged(path := tmp_path / "old.adm", json.dumps([old]))
    with pytest.raises(ValueError, match=r"\[0\] is a 'admjax.spaces.Counting' .* Upgrade admjax"):
        adm.load(path)
    present = "admjax.core.Discrete", lambda fields: {"n": fields["_size"]}
    monkeypatch.setitem(_names.FORMER, (old["type"], frozenset(old["fields"])), present)
    assert adm.load(path) == [adm.Discrete(3)]


def test_a_newer_version_or_a_newer_field_is_refused(tmp_path):
    forged(path := tmp_path / "new.adm", "1", version="2")
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade admjax"):
        adm.load(path)
    forged(path, json.dumps({"type": "admjax.core.Discrete", "fields": {"n": 3, "first": 1}}))
    with pytest.raises(ValueError, match=r"a later release wrote it\. Upgrade admjax"):
        adm.load(path)


def test_a_file_of_version_1_still_opens_and_works(key):
    work = adm.load(SAMPLES / "version-1.adm")
    assert not forms_in(encode(work)[0]) - FORMS
    for name, model in work["catalogue"].items():
        assert_same(model, getattr(adm.problems, name)())
    assert_same(work["ring"], adm.SparseMDP([[[1]], [[0]]], np.ones((2, 1, 1)), [[1], [1]], 0.9))
    plain = [None, True, 2**70, 0.1, -np.inf, "é", (1,), frozenset([2]), range(1, 9, 2), {(0,): []}]
    plain += [np.dtype("int8"), np.float32(2), np.arange(2), jax.device_put(0.5), jax.nn.relu]
    assert_same(work["plain"], [*plain, jax.tree.structure({"a": (1, None)})])
    drone, tiger = work["catalogue"]["delivery_drone"], work["catalogue"]["tiger"]
    np.testing.assert_allclose(work["solution"].value, 69.4915254)
    assert work["optimiser"][0].count == 0 and work["key"] == jax.random.key(7)
    np.testing.assert_allclose(jax.jit(work["network"].log_prob)(1, 0), np.log(0.5))
    sizes = {"key": key, "steps": 50, "runs": 2, "checkpoints": 1}
    resumed = adm.learn(drone, work["agent"], memory=work["memory"], **sizes)
    assert np.isfinite(resumed.total_reward).all()
    runs = jax.eval_shape(lambda: adm.rollout(tiger, work["belief_policy"], key=key, steps=2))
    assert runs.returns.shape == (1,)


def test_a_metric_of_version_1_opens_without_the_field_that_was_dropped():
    measured = adm.load(SAMPLES / "version-1-metric.adm")
    T = np.asarray(adm.problems.delivery_drone().T[:, 1])
    expected = np.linalg.solve(np.eye(2) - 0.5 * T, [2, 4])
    np.testing.assert_allclose(adm.evaluate(measured, [1, 1]).U, expected)
