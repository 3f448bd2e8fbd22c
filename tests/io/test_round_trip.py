"""What is written reads back equal, and stays inside the grammars of the other programs."""

import collections
import csv
import enum
import re

import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import admjax as adm
from admjax.experiments._jobs import Trial
from admjax.experiments._report import Record, write_table
from admjax.experiments._trial import Series
from admjax.models._labels.labels import Grid
from admjax.models._records import text as _text
from tests.io.sameness import assert_same

WORDS = "T t R O start Start uniform Uniform reset agents include table table1 variable type s0 x0"
AWKWARD = [
    *WORDS.split(),
    *[
        "0",
        "1",
        "01",
        "1.0",
        "-1",
        "1e5",
        "nan",
        "a",
        "A",
        "a_",
        "a-b",
        "*",
        ":",
        "#",
        ",",
        ";",
        "|",
        "{",
        "}",
        "(",
        ")",
        "//",
        "/*",
        "*/",
    ],
]
AWKWARD += ["", " ", "a b", "a  b", " a", "a\n", "\r", "\t", "\0", '"', "\\", '\\"', "\\\\", "\\n"]
AWKWARD += ["=1+1", "+x", "-x", "@x", "'=x", "é", "e\u0301", "日本", "\u2028", "\ufeff", "\ud800"]
AWKWARD += ['\n# admjax: ["horizon", 3]', "<5", "5-12", "x" * 300]
TEXT = st.sampled_from(AWKWARD) | st.text(max_size=4)
ATOM = TEXT | st.integers(-1, 2) | st.booleans() | st.none() | st.floats(allow_nan=False)
LABEL = TEXT | ATOM | st.tuples(ATOM, st.tuples(ATOM)) | st.frozensets(ATOM, max_size=2)
HORIZON = st.none() | st.integers(1, 9)

NAME = r"(?!(?:[TOR]|agents|start|uniform|reset|include)(?![\w-]))[A-Za-z][\w-]*"
ITEM, NUMBER = rf"(?:{NAME}|\d+|\*)", r"-?\d+\.\d+"
SET, LIST = rf"(?:\d+|{NAME}(?: {NAME})*)", r"\d\.\d+(?: \d\.\d+)*"
WORD, STRING = r"(?:[A-Za-z][\w-]*|\d+)", r'"(?:[!#-\[\]-~]|\\")+(?: (?:[!#-\[\]-~]|\\")+)*"'
HEAD = rf"discount: {NUMBER}\nvalues: reward\nstates: {SET}\n"
# What pomdp-solve, MADP, Gambit and aGrUM take, cut down to the statements that are written.
GRAMMARS = {
    ".pomdp": rf"(#.*\n)*{HEAD}actions: {SET}\nobservations: {SET}\nstart: {LIST}\n"
    rf"(\n|[TOR]: {ITEM}( : {ITEM})+ {NUMBER}\n)+",
    ".mdp": rf"(#.*\n)*{HEAD}actions: {SET}\n(start: {ITEM}\n)?"
    rf"(\n|[TR]: {ITEM} : {ITEM} : {ITEM} {NUMBER}\n)+",
    ".dpomdp": rf"(#.*\n)*agents: {SET}\n{HEAD}start:\n{LIST}\nactions:\n({SET}\n)+"
    rf"observations:\n({SET}\n)+([TOR]:(( {ITEM})+ :)+ {NUMBER}\n)+",
    ".nfg": rf'NFG 1 R "" {{( {STRING})+ }}\n{{( \d+| {{( {STRING})+ }})+ }}\n'
    r'"([^"\\]|\\[^\\])*"\n[-\d.,{}"\s]+',
    ".bif": rf"network unknown {{\n}}\n(//.*\n)*(variable {WORD} {{\n"
    rf"  type discrete \[ \d \] {{ {WORD}(, {WORD})* }};\n}}\n)+"
    rf"(probability \( {WORD}( \| {WORD}(, {WORD})*)? \) {{\n"
    rf"(  (table|\({WORD}(, {WORD})*\)) {NUMBER}(, {NUMBER})*;\n)+}}\n)+",
}


def labels(count):
    return st.none() | st.lists(LABEL, min_size=count, max_size=count, unique=True)


def rows(rng, *shape):
    """Distributions with some zeros."""
    table = rng.random(shape) * (rng.random(shape) < 0.7)
    table[..., 0] += 0.01
    return table / table.sum(-1, keepdims=True)


def payoffs(rng, *shape):
    return rng.normal(size=shape) * 10.0 ** rng.integers(-30, 30, shape)


def mdp(draw, rng):
    T = rows(rng, 3, 2, 3)
    terminal = np.array([False, *(rng.random(2) < 0.5)])
    rewards = payoffs(rng, 3, 2, 3) * (T > 0) if rng.random() < 0.5 else payoffs(rng, 3, 2)
    rewards[terminal] = 0
    grid = Grid([(0, 1), None, (2, 0)], draw(st.tuples(TEXT, TEXT)), bool(rng.integers(2)))
    model = adm.DiscreteMDP(
        T,
        rewards,
        rng.random(),
        start=[None, [0, 0, 1], rows(rng, 3)][rng.integers(3)],
        terminal=terminal,
        states=draw(labels(3)),
        actions=draw(labels(2)),
        horizon=draw(HORIZON),
        grid=grid if rng.random() < 0.3 else None,
    )
    return adm.models.to_sparse(model) if rng.random() < 0.5 else model


def pomdp(draw, rng):
    return adm.DiscretePOMDP(mdp=mdp(draw, rng), O=rows(rng, 2, 3, 2), observations=draw(labels(2)))


def team(draw, rng):
    return adm.DecPOMDP(
        rows(rng, 2, 2, 3, 2),
        payoffs(rng, 2, 2, 3),
        rows(rng, 2, 3, 2, 2).reshape(2, 3, 2, 2, 1),
        rng.random(),
        start=rows(rng, 2),
        states=draw(labels(2)),
        players=draw(labels(2)),
        actions=[draw(labels(2)), draw(labels(3))],
        observations=[draw(labels(2)), draw(labels(1))],
        horizon=draw(HORIZON),
    )


def game(draw, rng):
    return adm.SimpleGame(
        payoffs(rng, 2, 2, 3),
        rng.choice([1, rng.random()]),
        players=draw(labels(2)),
        actions=[draw(labels(2)), draw(labels(3))],
        horizon=draw(HORIZON),
    )


def network(draw, rng):
    names = [st.lists(kind, min_size=3, max_size=3, unique=True) for kind in (TEXT, st.integers())]
    a, b, c = draw(st.one_of(names))
    cpt = {c: rows(rng, 3, 2, 2), a: rows(rng, 2), b: rows(rng, 2, 3)}
    named = {a: draw(labels(2)) or 2, b: draw(labels(3)) or 3}
    return adm.BayesNet({c: [b, a], b: [a]}, cpt, named)


MODELS = {".mdp": mdp, ".pomdp": pomdp, ".dpomdp": team, ".nfg": game, ".bif": network}


@pytest.mark.parametrize("examples", [25, pytest.param(600, marks=pytest.mark.slow)])
@pytest.mark.parametrize("suffix", MODELS)
def test_any_model_reads_back_equal(tmp_path, suffix, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.data(), st.integers(0, 2**32))
    def run(data, seed):
        model = MODELS[suffix](data.draw, np.random.default_rng(seed))
        for path in tmp_path / "model.adm", tmp_path / f"model{suffix}":
            adm.save(path, model)
            assert_same(adm.load(path), model)
        assert re.fullmatch(GRAMMARS[suffix], path.read_text("ascii"), re.ASCII)

    run()


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("m.mdp.gz", "hex_world"),
        ("m.pomdp", "crying_baby"),
        ("m.dpomdp", "lost_hiker"),
        ("m.nfg.gz", "rock_paper_scissors"),
        ("m.bif.gz", "commute_network"),
    ],
)
def test_the_catalogue_reads_back_in_both_precisions(tmp_path, name, problem, precision):
    model = getattr(adm.problems, problem)()
    adm.save(tmp_path / name, model)
    assert_same(adm.load(tmp_path / name), model)


@pytest.mark.parametrize("name", ["m.mdp", "m.adm"])
def test_labels_of_other_types_come_back_as_equal_plain_ones(tmp_path, name):
    Cell, Side = collections.namedtuple("Cell", "row rest"), enum.IntEnum("Side", "left")
    states = [Cell(np.int64(1), Cell(np.str_("a"), np.float32(0.5))), Side.left]
    adm.save(tmp_path / name, adm.replace(adm.problems.delivery_drone(), states=states))
    assert_same(list(adm.load(tmp_path / name).states), [(1, ("a", 0.5)), 1])


@pytest.mark.parametrize("suffix", MODELS)
def test_a_stack_of_models_is_refused(tmp_path, suffix):
    problems = ["delivery_drone", "tiger", "lost_hiker", "prisoners_dilemma", "commute_network"]
    model = getattr(adm.problems, dict(zip(MODELS, problems, strict=True))[suffix])()
    with pytest.raises(ValueError, match="stack of models"):
        adm.save(tmp_path / f"m{suffix}", jax.tree.map(lambda x: np.stack([x, x]), model))


def test_nothing_is_written_that_would_be_too_large_to_read(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="31 players, past the format's limit of 30"):
        adm.save(tmp_path / "m.nfg", adm.SimpleGame(np.zeros((31, *[1] * 31))))
    monkeypatch.setattr(_text, "MOST_UNPACKED_BYTES", 10)
    with pytest.raises(ValueError, match=r"without \.gz"):
        adm.save(tmp_path / "m.mdp.gz", adm.problems.delivery_drone())
    monkeypatch.setattr(_text, "MOST_TEXT_BYTES", 10)
    with pytest.raises(
        ValueError, match=r"past the limit of 10 for text\. Save the model as \.adm"
    ):
        adm.save(tmp_path / "m.mdp", adm.problems.delivery_drone())
    assert not list(tmp_path.iterdir())


def test_a_sum_that_rounds_past_1_is_written_as_1(tmp_path):
    model = adm.SparseMDP([[[0, 0]]], [[[0.5, 0.5]]], [[1]], 0.5)
    model = eqx.tree_at(lambda m: m.probs, model, np.array([[[0.5, 0.5 + 2e-16]]]))
    adm.save(path := tmp_path / "m.mdp", model)
    assert "T: 0 : 0 : 0 1.0\n" in path.read_text()


NOTED = """\
# The admjax lines hold what this format cannot. Other programs skip them.
# admjax: ["state", "on_top", "on top"]
# admjax: ["state", "s1_2", [1, 2]]
# admjax: ["start", [["on_top", 0.25], ["end", 0.75]]]
# admjax: ["horizon", 4]
# admjax: ["terminal", "end", true]
discount: 0.5
values: reward
states: on_top s1_2 end
actions: go

T: go : on_top : s1_2 1.0
T: go : s1_2 : end 1.0
T: go : end : end 1.0

R: go : on_top : * 3.0
"""


@pytest.fixture
def edited(tmp_path):
    def edited(old, new, **keywords):
        (path := tmp_path / "m.mdp").write_text(NOTED.replace(old, new))
        return adm.load(path, **keywords)

    return edited


def test_the_notes_are_written_as_the_manual_says(tmp_path, edited):
    model = edited("", "")
    assert (model.states, model.horizon) == (("on top", (1, 2), "end"), 4)
    assert (model.start.tolist(), model.terminal.tolist()) == ([0.25, 0, 0.75], [0, 0, 1])
    adm.save(path := tmp_path / "again.mdp", model)
    assert path.read_text() == NOTED


def test_notes_follow_an_edited_body_and_keywords_override_them(edited):
    assert edited("* 3.0", "* 7").rewards.tolist() == [[7], [0], [0]]
    model = edited("on_top s1_2 end\nactions: go", "end new s1_2 on_top actions: go T: 0:1:1 1")
    assert model.states == ("end", "new", (1, 2), "on top")
    assert (model.start.tolist(), model.terminal.tolist()) == ([0.75, 0, 0, 0.25], [1, 0, 0, 0])
    model = edited("", "", horizon=2, start="on top", terminal=[0, 0, 0])
    assert (model.horizon, model.start[0], any(model.terminal.tolist())) == (2, 1, False)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" s1_2 ", " middle ", "line 3: The note is on 's1_2', which the file does not declare"),
        ("end : end", "end : on_top", "line 6: A terminal state loops and pays nothing"),
        ("on_top : *", "* : *", "line 6: A terminal state loops and pays nothing"),
        ("actions: go", "actions: go start: uniform", "line 4: The file has a start too"),
        ("0.25", "0.5", "line 4: The start is not a distribution"),
        ('"on top"', '"end"', "line 2: The label 'end' is in use already"),
        ('"s1_2", [', '"on_top", [', "line 3: Line 2 has a note on the same thing"),
        ("4]", "4", "line 5: The note is damaged"),
        ("4]", "0]", "line 5: horizon must be from 1"),
        ("horizon", "horizn", "line 5: The note on 'horizn' applies to nothing"),
        ("[1, 2]", "[" * 10**5, "line 3: The note is damaged"),
    ],
    ids=range(11),
)
def test_a_note_that_is_no_longer_true_is_refused(edited, old, new, message):
    with pytest.raises(ValueError, match=message + ".* Correct or delete this admjax line"):
        edited(old, new)


def test_numbered_labels_that_were_renamed_are_refused(tmp_path):
    adm.save(path := tmp_path / "m.bif", adm.BayesNet({}, {"A": [0.5, 0.5]}))
    path.write_text(path.read_text().replace("{ 0, 1 }", "{ 1, 0 }"))
    with pytest.raises(ValueError, match="line 4: The names are no longer 0, 1"):
        adm.load(path)


def test_text_in_the_results_is_no_formula_and_can_be_restored(tmp_path):
    texts = [text for text in AWKWARD if text != "\ud800"]
    texts += [" =x", "\t@x", "\r-x", "''", "\N{FULLWIDTH EQUALS SIGN}x"]
    records = (Record(x, Trial(0, {"=a": x}, 0), {x: Series(np.ones(()), None)}) for x in texts)
    write_table(path := tmp_path / "results.csv", ["=a"], records)
    with path.open(encoding="utf-8", newline="") as file:
        table = [[row["method"], row["'=a"], row["metric"]] for row in csv.DictReader(file)]
    for text, row in zip(texts, table, strict=True):
        assert not any(re.match(r"\s*[-+@=\uff1d]", cell) for cell in row)
        assert [cell.removeprefix("'") for cell in row] == [text] * 3


def test_a_start_edited_by_hand_may_hold_whole_numbers(tmp_path):
    note = '# admjax: ["start", [["a", 0], ["b", 1]]]'
    (path := tmp_path / "edited.mdp").write_text(f"{note}\nstates: a b\nactions: x\nT: x identity")
    assert adm.load(path).start.tolist() == [0, 1]
