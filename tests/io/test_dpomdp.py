import json
import os
from pathlib import Path

import numpy as np
import pytest

import admjax as adm
from admjax.cli import main
from tests.games.teams import random_game

PUBLIC = Path(os.environ.get("ADMJAX_MODELS", Path(__file__).parents[3] / "shared" / "models"))
INDEX = PUBLIC / "expected.json"
FILES = json.loads(INDEX.read_text())["files"] if INDEX.exists() else {}

TEXT = """\
# Every form of statement, with names that are keywords too.
agents: scout, porter
discount: 0.5
values: cost
states: dry T
start exclude: dry
actions:
wait walk
3
observations:
L R
2
T: * :
uniform
T: wait *
identity
T: 5 :
0.2 0.8
0.6 0.4
T: walk 0 : T :
0.3 0.7
T: walk 1 : * : dry : 1
T: walk 1 : * : T : 0
O: * * : uniform
O: wait 0 :
0.1 0.2 0.3 0.4
0.4 0.3 0.2 0.1
O: wait 1 : dry :
0 0 1 0
O: walk * : T : * : 0
O: walk * : T : R * : 0.5
O: walk 2 : T : 2 : 0.75
O: walk 2 : T : R 1 : 0.25
R: * : * : * : * : +1
R: wait 0 : dry :
1 2 3 4
5 6 7 8
R: walk 0 : T : T :
10 20 30 40
R: walk 2 : dry : T : R 1 : -4
"""


@pytest.fixture
def load(tmp_path):
    def load(text, **keywords):
        (path := tmp_path / "team.dpomdp").write_bytes(text.encode())
        return adm.load(path, **keywords)

    return load


def assert_same(one, other):
    for name in ("T", "O", "R", "start", "gamma"):
        np.testing.assert_array_equal(getattr(one, name), getattr(other, name))


def test_every_form(load):
    team = load(TEXT)
    T, O, R = np.asarray(team.T), np.asarray(team.O).reshape(2, 3, 2, 4), np.asarray(team.R)[0]
    assert (team.players, team.states) == (("scout", "porter"), ("dry", "T"))
    assert (team.actions, team.observations) == (
        (("wait", "walk"), range(3)),
        (("L", "R"), range(2)),
    )
    assert (team.gamma, team.start.tolist()) == (0.5, [0, 1])
    assert T[:, 0].tolist() == [[[1, 0]] * 3, [[0, 1]] * 3]
    assert T[:, 1].tolist() == [[[0.5, 0.5], [1, 0], [0.2, 0.8]], [[0.3, 0.7], [1, 0], [0.6, 0.4]]]
    assert O[0, :, 0].tolist() == [[0.1, 0.2, 0.3, 0.4], [0, 0, 1, 0], [0.25] * 4]
    assert O[1, :, 1].tolist() == [[0, 0, 0.5, 0.5]] * 2 + [[0, 0, 0.75, 0.25]]
    costs = np.ones((2, 2, 3))
    costs[0, 0, 0], costs[1, 1, 0], costs[0, 1, 2] = 3, 0.3 + 0.7 * 35, 0.8 - 0.2 * 4
    np.testing.assert_allclose(R, -costs, atol=1e-14)


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("start:\n0.25 0.75", [0.25, 0.75]),
        ("start:\nuniform", [0.5, 0.5]),
        ("start: dry", [1, 0]),
        ("start: 1", [0, 1]),
        ("start include: 0 T", [0.5, 0.5]),
    ],
)
def test_starts(load, line, start):
    assert load(TEXT.replace("start exclude: dry", line)).start.tolist() == start


def test_keywords_override_the_file(load):
    team = load(TEXT, gamma=1, start="dry", horizon=4)
    assert (team.gamma, team.start.tolist(), team.horizon) == (1, [1, 0], 4)
    with pytest.raises(ValueError, match="no terminal states"):
        load(TEXT, terminal=[True, False])


def test_layout_does_not_matter(load):
    for text in (
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", " # note: here\n\n").replace(" ", "\t"),
        TEXT.replace(" : ", ":").replace("agents", "Agents").replace("\nO:", "\no :").rstrip(),
    ):
        assert_same(load(text), load(TEXT))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.3 0.7", "0.3 0.8", r"line 21: .*T at player 0's action 1 \('walk'\), .* sum to 1.1,"),
        ("0.3 0.7", "-0.3 1", "line 21: T has the probability -0.3"),
        ("0.3 0.7", "0.3", "line 22: Expected number 2 of 2"),
        ("0.3 0.7", "0.3 0.7 0", "line 21: .* too many numbers"),
        ("T: walk 0", "T: wlak 0", "line 20: There is no player 0's action 'wlak'. Did you mean"),
        ("T: walk 0", "T: walk 3", "line 20: There is no player 1's action 3"),
        ("T: walk 0", "T: walk", "line 20: Expected one action for each of the 2 agents"),
        ("T: 5", "T: 6", "line 17: There is no joint action 6"),
        ("* : dry : 1", "* : 0 1", "line 22: Expected one next state and then ':'"),
        ("R: wait 0 : dry :", "R: wait 0 :", "line 35: Expected the state on this line"),
        ("O: * * : uniform\n", "", "No statement up to the end of the file gives them"),
        ("walk\n3", "walk 3", "line 8: '3' cannot name"),
        ("walk\n3", "walk", "line 8: The actions take one line for each of the 2 agents, not 1"),
        ("agents: scout, porter", "", "line 7: There is no 'agents:' line"),
        ("scout, porter", "1000000000", "line 2: .* past the limit of 12"),
        ("dry T\n", "1000000000\n", "line 5: .* past the limit"),
        ("dry T\n", "100000\n", "line 5: .* past the limit"),
        ("R\n2", "R\n999999999999", "line 12: .* past the limit"),
        (TEXT, "", "line 1: There is no 'states:' line"),
    ],
)
def test_errors_give_the_line(load, old, new, message):
    with pytest.raises(ValueError, match=message):
        load(TEXT.replace(old, new))


@pytest.mark.parametrize("suffix", [".dpomdp", ".dpomdp.gz"])
def test_saving_keeps_every_digit(tmp_path, suffix, precision):
    path = tmp_path / f"team{suffix}"
    for team in (
        random_game(1, (2, 3, 1), (2, 1, 3)),
        random_game(0, (2,), (1,), states=1),
        adm.problems.collaborative_predator_prey("triangle"),
        adm.problems.lost_hiker(),
    ):
        adm.save(path, team)
        loaded, rounding = adm.load(path), 2 * np.finfo(precision).eps
        for name in ("T", "O", "R", "start", "gamma"):
            np.testing.assert_allclose(getattr(loaded, name), getattr(team, name), rounding)
    assert loaded.actions[1] == ("listen", "search left", "search right")
    with pytest.raises(TypeError, match="not a POMG"):
        adm.save(path, adm.problems.multicaregiver())


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith(".dpomdp")])
def test_public_files(name):
    expected, team = FILES[name], adm.load(PUBLIC / name)
    sizes = (
        team.n_players,
        team.n_states,
        list(team.n_actions),
        list(team.n_observations),
        team.gamma,
    )
    assert sizes == tuple(
        expected[k] for k in ("agents", "states", "actions", "observations", "discount")
    )
    R = np.asarray(team.R)[0]
    counts = map(np.count_nonzero, map(np.asarray, (team.T, team.O, team.start)))
    found = [*counts, R.sum(), R.min(), R.max()]
    assert found == pytest.approx(list(expected["parse_check"].values()))
    models = {"discount_1": adm.replace(team, gamma=1), "file_discount": team}
    for source in (expected["numpy"], expected.get("published", {})):
        for criterion, model in models.items():
            for horizon, optimum in source.get(f"optimal_value_{criterion}", {}).items():
                solution = adm.solve(model, horizon=int(horizon))
                assert float(solution.value) == pytest.approx(optimum, abs=1e-6)


def test_the_command_line(tmp_path, capsys):
    def run(*argv):
        return main(["solve", *map(str, argv)]), *capsys.readouterr()

    adm.save(path := tmp_path / "hiker.dpomdp", adm.problems.lost_hiker())
    rows = [line.split() for line in run(path, "--horizon", 2)[1].splitlines()]
    assert ["value", "7.36", "at", "the", "start"] in rows
    node = next(row for row in rows if row[:2] == ["0", "listen"])[2]
    assert [node, "search", "left"] in rows
    result = json.loads(run(path, "--horizon", 2, "--set", "gamma=1", "--json")[1])
    assert result["value"] == pytest.approx(8.4) and result["policy"][1]["actions"][0] == 0
    assert json.loads(run("multicaregiver", "--horizon", 2, "--json")[1])["regret"] < 1e-9
    status, _, error = run(path)
    assert status and "Pass --horizon" in error


def test_the_command_line_shows_a_mixed_equilibrium(tmp_path, capsys):
    pennies, sides = np.array([[[3, -1], [-1, 1]]]), [("heads", "tails")] * 2
    T, O = np.ones((1, 2, 2, 1)), np.ones((2, 2, 1, 1, 1))
    adm.save(path := tmp_path / "game.adm", adm.POMG(T, [pennies, -pennies], O, 1, actions=sides))
    assert main(["solve", str(path), "--horizon", "1"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows.count(["0", "heads", "(0.3333)"]) == rows.count(["0", "tails", "(0.6667)"]) == 2
