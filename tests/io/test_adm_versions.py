"""Files of every released version of the .adm format open for ever.

The samples are never changed. If a renamed type or field fails a test here, add its stored form to
`admjax/io/_adm/migrations.py`. A new type, or a new form of one, gets a new line in `forms.txt`,
and a case in `cases.py` that is written to a new sample.
"""

import collections
import functools
import importlib
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors

import admjax as adm
from admjax.core._iteration.budget import Budget
from admjax.core._pytrees.stored import STORED_NAMES
from admjax.io._adm import migrations, names
from admjax.io._adm.encoding import encode
from tests.io import cases
from tests.io.sameness import assert_same, forged
from tests.problems.catalogue import constructor

SAMPLES = Path(__file__).parent / "samples"
LINES = (SAMPLES / "forms.txt").read_text().splitlines()
FORMS = {(name, frozenset(fields)) for name, *fields in map(str.split, LINES) if name != "#"}
UNSAMPLED = {
    "Only its subclasses are made": "bandits.Strategy core.Agent core.FiniteProblem core.Problem "
    "filters.Filter mdps.Approximator models.StateSpace planning.Planner planning.View "
    "policy_search.StochasticPolicy pomdps.PolicyGraph rl.Schedule",
    "No public call returns it": "core.Spacing filters.Factors filters.Tracker models.Graph "
    "pomdps.Pruned",
    "A PlanGame cannot be saved": "games.Layer games.PlanGame",
}
NEVER_STORED = {f"admjax.{name}" for each in UNSAMPLED.values() for name in each.split()}
# Loading skips these, since the only field that held one has been dropped.
SKIPPED = {"admjax.core.Mishap"}
# Release 0.1.0 wrote the first. The others hold the forms that came after it.
CASE_FILES = sorted(SAMPLES.glob("cases-*.adm"))
# A key draws other replays than in that release (see the changelog). A later sample has it too.
REDRAWN = {("cases-1.adm", "prioritized_replay")}


def form(kind):
    return names.type_name(kind), frozenset(names.field_names(kind))


def present_form(name, fields):
    name, fields = migrations.migrated(name, dict.fromkeys(fields))
    return name, frozenset(fields)


def forms_in(node):
    """The forms of our own types in the JSON of a file."""
    if isinstance(node, dict):
        own = "fields" in node and "type" in node and names.is_ours(node["type"])
        found = {(node["type"], frozenset(node["fields"]))} if own else set()
        return found | forms_in(list(node.values()))
    return set().union(*map(forms_in, node)) if isinstance(node, list) else set()


def tree_of(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.get_tensor("tree").tobytes())


@functools.cache
def storable_types():
    """The public types and the marked ones."""
    packages = [importlib.import_module(f"admjax.{name}") for name in names._PACKAGES]
    members = [getattr(package, name) for package in packages for name in package.__all__]
    members += map(names.find_type, names.marked_modules())
    return {
        kind for kind in members if isinstance(kind, type) and names.field_names(kind) is not None
    }


@functools.cache
def opened(path):
    return cases.load(path)


def test_every_form_that_was_ever_stored_still_has_its_type():
    stored = {present_form(*each) for each in FORMS if each[0] not in NEVER_STORED | SKIPPED}
    assert not stored - set(map(form, storable_types()))


def test_every_type_that_can_be_stored_is_listed_and_has_a_name_of_its_own():
    assert not set(map(form, storable_types())) - FORMS
    counts = collections.Counter(map(names.type_name, storable_types()))
    assert [name for name, count in counts.items() if count > 1] == []
    assert not any(map(names.is_internal, storable_types()))
    marks = {name: kind.__module__ for kind, name in STORED_NAMES.items()}
    assert names.marked_modules() == marks


def test_the_catalogue_and_the_memory_of_every_public_agent_can_be_stored():
    assert forms_in(encode([constructor(name)() for name in adm.problems.__all__])[0]) <= FORMS
    agents = [kind for kind in storable_types() if issubclass(kind, adm.Agent)]
    memories = {agent.init.__annotations__.get("return") for agent in agents}
    records = {kind for kind in memories if isinstance(kind, type) and names.field_names(kind)}
    assert len(records) > 5 and records <= storable_types()


def test_every_listed_form_is_in_a_sample():
    sampled = forms_in([tree_of(path) for path in SAMPLES.glob("*.adm")])
    assert sampled <= FORMS
    assert {name for name, _ in FORMS - sampled} == NEVER_STORED


def case_names(path):
    return tree_of(path)["values"][0]["keys"]


@pytest.mark.parametrize("path", CASE_FILES, ids=lambda path: path.stem)
def test_a_sample_opens_and_can_be_saved_again(path):
    assert forms_in(encode(opened(path))[0]) <= FORMS


def test_every_case_is_in_a_sample():
    assert {name for path in CASE_FILES for name in case_names(path)} == set(cases.CASES)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("file", "name"), [(path.name, name) for path in CASE_FILES for name in case_names(path)]
)
def test_a_saved_thing_gives_what_it_gave_when_it_was_saved(file, name):
    sample = opened(SAMPLES / file)
    gives, gave = cases.numbers(cases.CASES[name].use(sample["things"][name])), sample["gave"][name]
    assert gave
    for place, expected in gave.items():
        if (file, name) in REDRAWN:
            assert np.shape(expected) == gives[place].shape and np.isfinite(gives[place]).all()
        else:
            np.testing.assert_allclose(gives[place], expected, 1e-7, 1e-12, err_msg=place)


def test_a_private_type_with_no_stored_name_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"\[0\] is a admjax.core.Budget, .* private to admjax"):
        adm.save(tmp_path / "work.adm", [object.__new__(Budget)])
    forged(path := tmp_path / "work.adm", json.dumps({"type": "admjax.core.Budget", "fields": {}}))
    with pytest.raises(ValueError, match="a later release wrote it"):
        adm.load(path)


@pytest.mark.thorough
def test_a_marked_type_is_found_without_importing_the_rest(tmp_path):
    forged(
        path := tmp_path / "work.adm", json.dumps({"type": "admjax.problems.Drive", "fields": {}})
    )
    script = f"""
import sys, admjax as adm
home = type(adm.load({str(path)!r})).__module__
assert home in sys.modules and "admjax.problems._inventory" not in sys.modules
assert not sys.modules.keys() & {{"optax", "admjax.rl", "admjax.games"}}
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_type_may_move_and_change_its_fields_more_than_once(tmp_path, monkeypatch):
    old = {"type": "admjax.spaces.Counting", "fields": {"_size": 3}}
    forged(path := tmp_path / "old.adm", json.dumps([old]))
    with pytest.raises(ValueError, match=r"\[0\] is a 'admjax.spaces.Counting' .* Upgrade admjax"):
        adm.load(path)
    monkeypatch.setitem(migrations.RENAMED, "spaces.Counting", "core.Counting")
    first = migrations.Migration("core.Discrete", lambda fields: {"size": fields["_size"]})
    second = migrations.Migration("core.Discrete", lambda fields: {"n": fields["size"]})
    monkeypatch.setitem(migrations.FORMER, "core.Counting _size", first)
    monkeypatch.setitem(migrations.FORMER, "core.Discrete size", second)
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
