import collections
import csv
import dataclasses
import re
import types

import numpy as np
import pytest

import admjax as adm
from admjax.models import Records, from_frame, to_frame
from tests.models.test_records import STATES, Shop, shop_rules

pytestmark = pytest.mark.usefixtures("float32")

Cell = collections.namedtuple("Cell", "cost done")
FORMULAS = ["=1+1", "+x", "-2", "@SUM(A1)", " =x", "\t=x", "a;=1", "\N{FULLWIDTH EQUALS SIGN}1"]
LABELS = {
    "indices": None,
    "unsorted integers": [3, -1, 0, 10**20],
    "floats": [0.3, 0.1 + 0.2, -1e-30, 2.0],
    "numbers as text": ["1", "1.0", "007", "1e5"],
    "lookalikes": ["a", "A", "a ", "e\N{COMBINING ACUTE ACCENT}"],
    "other meanings": ["TRUE", "null", "Mar-1", ""],
    "table words": ["# note", "Total", "state", "#N/A"],
    "quotes": ["'a", '"b"', "c,d", "line\r\nbreak"],
    "formulas": FORMULAS[:4],
    "hidden formulas": FORMULAS[4:],
    "mixed": ["1", 1, None, (0, ("x;=", 2.5))],
    "tuples and sets": [(0, 1), (1, 0), frozenset([1]), "[0, 1]"],
    "named tuples": [Cell(2, "=b"), Cell(1, "a"), Cell(2, "a"), Cell(7, "1")],
    "records": Records(id=[True, False], wear=["worn", "-new"]),
}


def model(labels, seed=0, **keywords):
    """Action 1 is offered nowhere, action 0 not at first, and state 2 is never reached."""
    rng = np.random.default_rng(seed)
    T = rng.dirichlet(np.ones(4), (4, 4)) * (rng.random((4, 4, 4)) < 0.6) * [1, 1, 0, 1]
    T[..., 3] += 1 - T.sum(-1)
    mask = np.array([[0, 0, 1, 1], [1, 0, 1, 0], [1, 0, 0, 1], [1, 0, 1, 1]], bool)
    rewards = rng.normal(size=(4, 4, 4)[: 2 + seed % 2]) * 10.0 ** rng.integers(-9, 9)
    ends = {"terminal": [0, 1, 0, 0], "start": [0.25, 0, 0, 0.75]}
    named = {"states": labels, "actions": labels, "mask": mask}
    return adm.DiscreteMDP(T, rewards, 0.875, **ends | named | keywords)


def assert_equal_models(found, given):
    assert (found.states, found.actions) == (given.states, given.actions)
    assert (found.gamma, found.horizon) == (given.gamma, given.horizon)
    for name in "mask", "terminal", "start", "_final":
        np.testing.assert_array_equal(getattr(found, name), getattr(given, name), name)
    mask, ours, theirs = np.asarray(given.mask), np.asarray(found.T), np.asarray(given.T)
    np.testing.assert_allclose(ours[mask], theirs[mask], 3e-7)
    live = mask & ~np.asarray(given.terminal)[:, None]

    def expected(mdp):
        paid = np.asarray(mdp.rewards, float)
        probs = np.asarray(mdp.T if isinstance(mdp, adm.DiscreteMDP) else mdp.probs)
        return (paid if paid.ndim == 2 else (probs * paid).sum(-1))[live]

    np.testing.assert_allclose(expected(found), expected(given), 1e-5)


def through(way, mdp, folder):
    if way.startswith("."):
        adm.save(folder / f"m{way}", mdp)
        return adm.load(folder / f"m{way}")
    return from_frame(to_frame(mdp, library=way), mdp.gamma)


@pytest.mark.parametrize("way", ["pandas", "polars", "dict", ".csv", ".tsv.gz"])
def test_a_model_comes_back_whole(way, tmp_path):
    for seed, labels in enumerate(LABELS.values()):
        timed = {"horizon": 3, "final_reward": [1.5, 0, -2, 0]} if seed % 3 else {}
        mdp = model(labels, seed, **timed)
        found = through(way, mdp, tmp_path)
        assert_equal_models(found, mdp)
        assert isinstance(found.states, Records) == isinstance(labels, Records)
        if not isinstance(labels, Records | None) and labels is not LABELS["named tuples"]:
            assert list(map(type, found.states)) == list(map(type, labels))
    assert through(way, model(LABELS["named tuples"]), tmp_path).states[3].cost == 7
    for mdp in shop_rules(), adm.problems.hex_world(), adm.problems.taxi():
        assert_equal_models(through(way, mdp, tmp_path), mdp)


def test_rows_may_be_shuffled_and_wide_rows_are_whole():
    rooms = adm.problems.two_room(25, 27, start="uniform")
    assert rooms.overflow is not None
    found = from_frame(to_frame(rooms).sample(frac=1, random_state=0), rooms.gamma)
    assert found.states == rooms.states
    np.testing.assert_allclose(found.T, rooms.T, 1e-5)


def test_a_frame_has_a_row_for_each_outcome():
    frame = to_frame(Shop())
    fields = [f"{side}.{name}" for side in ("state", "next_state") for name in STATES.fields]
    assert list(frame)[:9] == [*fields[:3], "action", *fields[3:], "probability", "reward"]
    assert len(frame) == 24 * 2 * 2
    assert frame.iloc[0, :8].tolist() == [2, "low", 0.3, 0, 2, "low", 0.1, 0.75]
    plain = from_frame(frame.drop(columns=["state_order", "action_order"]), 0.9)
    assert plain.states == Records(**STATES.fields | {"price": [0.1, 0.2, 0.3]})
    assert plain.states[int(np.argmax(plain.start))] == (4, "high", 0.2)


def test_no_cell_is_a_formula_a_number_or_a_date_unless_its_label_is(tmp_path):
    for labels in FORMULAS[:4], FORMULAS[4:], LABELS["numbers as text"], LABELS["other meanings"]:
        mdp = model(labels)
        mixed = types.SimpleNamespace(policy=np.full((4, 4), 0.25), U=np.zeros(4))
        for value in mdp, to_frame(mdp, mixed), {"state": labels, "=x": labels}:
            adm.save(path := tmp_path / "m.csv", value)
            with path.open(encoding="utf-8", newline="") as file:
                rows = list(csv.DictReader(file))
            assert all(row["state"][0] in "'\"" for row in rows)
            assert not any(
                re.search(r"(^|;)\s*[=+@]", x) for row in rows for x in (*row, *row.values())
            )


def test_a_file_that_a_spreadsheet_saved_again_gives_the_same_model(tmp_path):
    mdp = model(Records(open=[False, True], price=[0.5, 2.25]), actions=["=a", "1", "b", 4])
    adm.save(path := tmp_path / "m.csv", mdp)
    text = path.read_text().replace(",", ";").replace("true", "TRUE").replace("\n", "\r\n")
    path.write_text("Fleet\n" + re.sub(r"(?<=\d)\.", ",", text), "utf-8-sig")
    assert_equal_models(adm.load(path), mdp)


def test_a_solution_comes_by_field(tmp_path):
    mdp = shop_rules()
    solution = adm.solve(mdp)
    for library in "pandas", "polars":
        frame = to_frame(mdp, solution, library=library)
        assert list(frame.columns) == ["stock", "season", "price", "U", "action"]
        assert list(zip(*(frame[name] for name in STATES.fields), strict=True)) == list(STATES)
        assert frame["U"].to_list() == solution.U.tolist()
        assert frame["action"].to_list() == solution.policy.tolist()
        adm.save(path := tmp_path / "policy.csv", frame)
        first = f"2,low,0.3,{np.asarray(solution.U)[0]!s},{solution.policy.tolist()[0]}"
        assert path.read_text().splitlines()[:2] == ["stock,season,price,U,action", first]


def test_other_labels_and_policies_lose_nothing():
    Site = dataclasses.make_dataclass("Site", ["U", "town"], frozen=True)
    mdp = model([Site(1, "a"), "end", Site(2, "a"), Site(2, "b")], actions=list("wxyz"))
    timed = types.SimpleNamespace(
        policy=adm.TimedPolicy([[2, 0, 0, 3], [3, 0, 3, 0]]), U=np.ones(4)
    )
    table = {name: x.tolist() for name, x in to_frame(mdp, timed, library="dict").items()}
    assert list(table) == ["state", "state.U", "town", "U", "action", "action_1", "terminal"]
    assert (table["town"], table["action_1"]) == (["a", None, "a", "b"], list("zwzw"))
    mixed = types.SimpleNamespace(policy=np.tile([0.25, 0, 0.75, 0], (4, 1)))
    row = to_frame(mdp, mixed).iloc[0]
    assert (row["action"], row["probability.w"]) == ("y", 0.25)
    assert from_frame(to_frame(mdp), 0.5).states == mdp.states


def test_what_a_table_cannot_hold_is_refused(tmp_path):
    mdp = model(None)
    seasons = adm.models.TimeVaryingMDP([mdp, mdp])
    for call in to_frame, lambda value: adm.save(tmp_path / "m.csv", value):
        with pytest.raises(TypeError, match="no place for the steps or durations"):
            call(seasons)
        with pytest.raises(TypeError, match=r"DiscretePOMDP"):
            call(adm.problems.tiger())
    plan = types.SimpleNamespace(policy=adm.TimedPolicy([[2, 0, 0, 3]] * 2))
    assert "action_1" in to_frame(seasons, plan)
    with pytest.raises(ValueError, match="not one of this model"):
        to_frame(shop_rules(), plan)
    with pytest.raises(ValueError, match="would not read back"):
        adm.save(tmp_path / "m.csv", model([1j, 2j, 3j, 4j]))
    with pytest.raises(ValueError, match="Did you mean 'polars'"):
        to_frame(mdp, library="polar")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("probability", 0.0, r"rows? [\d, ]+: The probabilities of state 'a', action 'c' sum"),
        ("reward", np.nan, "row 1: The reward is missing"),
        ("next_state", "e", "row 1: The next state 'e' has no row"),
        ("next_state", None, "row 1: The next_state is missing"),
        ("state", "aa", "row 1: The state 'aa' has 0 .* 'a' has 0"),
        ("action_order", 7, "row 1: The action 'c' has 7 .* 'c' has 2"),
        ("start", 0.5, "row 1: The column 'start' has 0.5 here, but 0.25"),
    ],
)
def test_a_bad_cell_is_named(column, cell, message):
    T = np.tile([0.5, 0, 0, 0.5], (4, 4, 1))
    frame = to_frame(adm.replace(model(list("abcd")), T=T))
    frame.loc[1, column] = cell
    with pytest.raises(ValueError, match=message):
        from_frame(frame, 0.9)


def test_a_frame_of_another_kind_is_named():
    frame = to_frame(shop_rules())
    with pytest.raises(ValueError, match="from_log"):
        from_frame(frame.drop(columns="probability"), 0.9)
    with pytest.raises(ValueError, match="Give each field one column in both"):
        from_frame(frame.drop(columns="next_state.price"), 0.9)
