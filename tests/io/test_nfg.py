import json
import os
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import admjax as adm
from admjax.cli import main

PUBLIC = Path(os.environ.get("ADMJAX_MODELS", Path(__file__).parents[3] / "shared" / "models"))
FILES = sorted(path.name for path in PUBLIC.glob("nfg/*.nfg"))

PAYOFFS = (
    'NFG 1 D "A \\"fair\\" {game}" { "Ann" "Bo" } { 3 2 }\n\n1 -1 .5 2e1 -1/4 +3\n0 0 1. -1 0 0\n'
)
OUTCOMES = """NFG 1 R "" { "Ann" "Bo" }
{ { "up" "mid" "down" } { "x" "x" } }
"a comment
on two lines"
{ { "win" 1, -1 } {"" 0.5 20} { "" -0.25,3, } }
1 2 3 0 1 0"""
R = [[[1, 0], [0.5, 1], [-0.25, 0]], [[-1, 0], [20, -1], [3, 0]]]


@pytest.fixture
def loaded(tmp_path):
    def loaded(text, **keywords):
        (tmp_path / "game.nfg").write_bytes(text.encode())
        return adm.load(tmp_path / "game.nfg", **keywords)

    return loaded


@pytest.mark.parametrize("text", [PAYOFFS, OUTCOMES, "\ufeff" + OUTCOMES.replace("\n", "\r\n")])
def test_both_forms_give_the_same_game(loaded, text):
    game = loaded(text, gamma=0.5)
    assert (game.R.tolist(), game.players, game.gamma) == (R, ("Ann", "Bo"), 0.5)
    assert game.actions in [(range(3), range(2)), (("up", "mid", "down"), ("x_1", "x_2"))]


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "line 1: Expected 'NFG 1 R'"),
        (PAYOFFS.replace("NFG 1", "NFG 2"), "line 1: Expected the version"),
        (PAYOFFS.replace("3 2 }", "3 0 }"), "line 1: Expected the number of actions of 'Bo'"),
        (PAYOFFS.replace("3 2 }", "1000000000 2 }"), "line 4: .* needs 4,000,000,000 payoffs"),
        (PAYOFFS.replace("1/4", "1/0"), "line 3: The payoff '-1/0' is not finite"),
        (PAYOFFS.replace(".5", "nan"), "line 3: Expected a payoff"),
        (PAYOFFS.replace(".5", "0,5"), "line 3: Expected a payoff .* found ','"),
        (PAYOFFS + "7", "line 5: Expected the end of the file after 12 payoffs"),
        (OUTCOMES.replace("0.5 20", "0,5 20"), "line 5: .* decimal mark"),
        (OUTCOMES.replace("2 3 0", "2 4 0"), "line 6: .* from 0 to 3, but found '4'"),
        ('NFG 1 R "title { Ann }', "line 1: .* never closed"),
    ],
)
def test_errors_give_the_line(loaded, text, message):
    with pytest.raises(ValueError, match=message):
        loaded(text)


@pytest.mark.parametrize("actions", [None, [['a "b"', "c\\"], ["{", "é", ""], ["1"]]])
def test_saving_keeps_every_digit(tmp_path, actions):
    rng = np.random.default_rng(0)
    payoffs = rng.normal(size=(3, 2, 3, 1)) * 10.0 ** rng.integers(-30, 30, (3, 2, 3, 1))
    game = adm.SimpleGame(payoffs, actions=actions)
    for name in ("game.nfg", "game.adm"):
        adm.save(tmp_path / name, game)
        again = adm.load(tmp_path / name)
        assert (again.R.tolist(), again.actions) == (payoffs.tolist(), game.actions)


def test_the_command_line_solves_games(tmp_path, capsys):
    adm.save(tmp_path / "hands.nfg", adm.problems.rock_paper_scissors())
    assert main(["solve", str(tmp_path / "hands.nfg")]) == 0
    assert "rock: 0.333333, paper: 0.333333" in capsys.readouterr().out
    assert main(["solve", "prisoners_dilemma", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["policy"], result["value"], result["regret"]) == ([[0, 1]] * 2, [-3, -3], 0)


@pytest.mark.parametrize("name", FILES)
def test_public_files(name):
    entry = json.loads((PUBLIC / "expected.json").read_text())["files"][f"nfg/{name}"]
    game, gambit = adm.load(PUBLIC / "nfg" / name), entry["pygambit"]
    payoffs, n = np.asarray(game.R), entry["players"]
    assert list(game.n_actions) == entry["actions"]
    np.testing.assert_array_equal(payoffs, gambit.get("payoffs", payoffs))
    np.testing.assert_allclose(payoffs.reshape(n, -1).sum(1), gambit["payoff_sum"])
    assert payoffs[:, 1, *[0] * (n - 1)].tolist() == gambit["payoffs_at_second_action_of_player_1"]
    assert len(adm.games.pure_equilibria(game)) == gambit["pure_equilibria"]
    welfare = np.sum(np.asarray(adm.games.correlated_equilibrium(game).value))
    assert welfare == pytest.approx(entry["scipy"]["max_welfare_correlated"], abs=1e-8)
    if n == 2:
        listed = [np.hstack(each.policy).tolist() for each in adm.games.nash_equilibria(game)]
        exact = [[float(Fraction(p)) for p in x + y] for x, y in gambit["extreme_equilibria"]]
        np.testing.assert_allclose(sorted(listed), sorted(exact), atol=1e-14)


@pytest.mark.thorough
@pytest.mark.parametrize("name", FILES)
def test_public_files_in_both_precisions(name, precision):
    entry = json.loads((PUBLIC / "expected.json").read_text())["files"][f"nfg/{name}"]
    game = adm.load(PUBLIC / "nfg" / name)
    assert adm.solve(game).regret < 1e-5
    if entry["players"] == 2:
        assert len(adm.games.nash_equilibria(game)) == entry["pygambit"]["extreme_equilibria_count"]
