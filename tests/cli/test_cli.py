import io
import json
import os
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from examples import ROOT, agrees

import admjax as adm
from admjax.cli import _commands, _games, _mdps, main
from admjax.cli._arguments import Check
from admjax.experiments._models import build

# Two states and two actions, like `delivery_drone`. Staying in `a` earns 1 / (1 - gamma).
TABLE = "a,stay,a,1,1\na,go,b,1,0\nb,go,a,1,0.5\n"


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.fixture
def run(capsys):
    def run(*argv, status=0):
        returned = main([str(argument) for argument in argv])
        out, err = capsys.readouterr()
        assert (returned, err) == (status, "")
        return out

    return run


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "m.csv"
    path.write_text(TABLE)
    return path


@pytest.fixture
def on_terminal(monkeypatch):
    def on_terminal(*argv, columns=80, encoding="utf-8"):
        screen = Terminal(io.BytesIO(), encoding)
        monkeypatch.setenv("COLUMNS", str(columns))
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("TTY_COMPATIBLE", "0")  # no colours
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", screen)
            assert main([str(argument) for argument in argv]) == 0
            screen.flush()
        return screen.buffer.getvalue().decode(encoding)

    return on_terminal


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def words(text):
    return [line.split() for line in text.splitlines()]


def test_list_describes_every_problem(run):
    rows = words(run("list"))
    assert [row[0] for row in rows] == sorted(adm.problems.__all__)
    assert all(len(row) > 2 for row in rows)


def test_solve_prints_a_summary_and_a_table(run, table):
    rows = words(run("solve", table, "--set", "gamma=1/2", "--set", "start=b"))
    assert rows[0][1:] == ["2", "states,", "2", "actions,", "gamma", "0.5"]
    assert rows[1][:2] == ["value", "1.5"]
    assert ["converged", "yes"] in rows
    assert rows[-2:] == [["a", "2.00000", "stay"], ["b", "1.50000", "go"]]


def test_json_has_the_fields_of_the_result(run, table):
    result = strict(run("solve", table, "--set", "gamma=0.5", "--tol", "1e-12", "--json"))
    assert result["U"] == pytest.approx([2, 1.5], abs=1e-12)
    assert result["Q"][1][0] is None
    assert (result["policy"], result["converged"]) == ([0, 1], True)
    assert (result["states"], result["actions"]) == (["a", "b"], ["stay", "go"])
    assert result["error_bound"] <= 1e-12


def test_horizon(run, table):
    result = strict(run("solve", table, "--horizon", 3, "--json"))
    assert (result["U"], result["policy"]) == ([3, 2.5], [[0, 1]] * 3)
    assert "gamma 1, horizon 3" in run("solve", table, "--horizon", 3)


def test_average(run, table):
    assert strict(run("solve", table, "--average", "--json"))["gain"] == pytest.approx(1)
    gain = words(run("solve", table, "--average"))[1]
    assert (gain[0], float(gain[1])) == ("gain", pytest.approx(1))


def test_a_linear_quadratic_problem(run):
    settings = [f"--set={each}" for each in ("Ts=1", "Ta=1", "Rs=-1", "Ra=-1")]
    result = strict(run("solve", "linear_quadratic", *settings, "--json"))
    golden = (1 + 5**0.5) / 2
    np.testing.assert_allclose([result["L"], result["V"]], [[[1 - golden]], [[-golden]]])
    assert words(run("solve", "linear_quadratic", *settings))[-1] == ["-1.61803"]


@pytest.mark.thorough
def test_a_linear_gaussian_pomdp(run):
    result = strict(run("solve", "kayak", "--average", "--json"))
    np.testing.assert_allclose(result["policy"], [[(1 - 5**0.5) / 2]])


def test_play_reads_standard_input(run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert run("play", "cliff_walking", "--seed", 3).endswith("You stopped after 0 steps.\n")


def test_unconverged_answer_is_marked(run, table, monkeypatch):
    def one_sweep(problem, *, max_seconds, **_):
        assert max_seconds == 0.5
        return adm.mdps.value_iteration(problem, max_iterations=1, throw=False)

    monkeypatch.setattr(_mdps, "solve", one_sweep)
    out = run("solve", "hex_world", "--max-seconds", 0.5)
    assert "converged    NO" in out


def test_float64_is_switched_on_only_for_the_command(run, table):
    jax.config.update("jax_enable_x64", False)
    try:
        result = strict(run("solve", table, "--set", "gamma=0.3", "--json"))
        assert not jax.enable_x64.value
    finally:
        jax.config.update("jax_enable_x64", True)
    assert abs(result["U"][0] - 1 / 0.7) <= result["error_bound"] + 1e-15 < 1e-7


def test_hexagonal_drawing(on_terminal):
    values, top, _, _, middle, *_ = on_terminal("solve", "hex_world").splitlines()[-10:]
    assert (values.split()[:2], top.split()[:2]) == (["4.1", "4.3"], ["↘", "↙"])
    assert middle.index("·") == (top.index("↘") + top.index("↙")) / 2


@pytest.mark.parametrize("columns", [40, 25, 8])
def test_narrow_ascii_terminal(on_terminal, columns):
    lines = on_terminal("solve", "hex_world", columns=columns, encoding="ascii").splitlines()
    assert max(map(len, lines)) <= columns
    assert any(line.split()[:4] == ["SE", "SW", "SW", "<"] for line in lines) == (columns == 40)


def test_large_square_grid(run):
    out = run("solve", "grid_world", "--set", "width=11", "--horizon", 1)
    assert "and 35 more states" in out
    assert [len(row) for row in words(out)[-16:-1]] == [11, 11, 0] * 5


def test_ties_keep_their_arrows_without_a_discount(run):
    out = run("solve", "hex_world", "--set", "gamma=1", "--horizon", 1)
    assert "→" in out
    assert "·" not in out


def test_labels_stay_text(on_terminal, table):
    labelled = TABLE.replace("stay", "[bold]:smile:").replace("b,", "é\x1b[2J,")
    table.write_text(labelled, "utf-8")
    out = on_terminal("solve", table, "--set", "gamma=0.5", encoding="ascii")
    assert "[bold]:smile:" in out
    assert "\\xe9\\x1b[2J" in out


def test_check_passes_with_warnings(run, table):
    assert "unreachable" in run("check", "slip_grid")
    assert "--average or --horizon" in run("check", table)
    report = strict(run("check", "slip_grid", "--json"))
    assert (report["ok"], report["errors"]) == (True, [])
    assert {"kind", "message", "states"} == report["warnings"][0].keys()


@pytest.mark.parametrize("name", ["tiger", "lake", "lost_hiker", "commute_network"])
def test_check_takes_every_kind_of_table(run, name):
    assert strict(run("check", name, "--json"))["ok"]


def test_check_fails_with_errors(run, monkeypatch):
    broken = jax.tree.map(
        lambda leaf: 2 * leaf if leaf.ndim == 3 and leaf.dtype == float else leaf,
        adm.problems.delivery_drone(),
    )
    monkeypatch.setattr(_commands, "build", lambda *_: broken)
    assert "do not sum to 1" in run("check", "any", status=1)
    assert strict(run("check", "any", "--json", status=1))["ok"] is False


def test_set_reads_literals_and_runs_nothing():
    given = "a=1", "a=-2", "b-c=TRUE", "d=1/4", "e=[(0, 1)]", "f=exit(1)", "g=x=y", "h=1/0"
    expected = {"a": -2, "b_c": True, "d": 0.25, "e": [(0, 1)], "f": "exit(1)", "g": "x=y"}
    assert Check("model", given).settings() == expected | {"h": "1/0"}


def test_seed_becomes_the_key():
    sizes = {"n_states": 3, "n_actions": 2}
    for seed, settings in ((0, sizes), (7, sizes | {"seed": 7})):
        expected = adm.problems.random_mdp(**sizes, key=jax.random.key(seed))
        np.testing.assert_array_equal(build("random_mdp", settings).R, expected.R)


@pytest.mark.parametrize(
    ("argv", "status", "message"),
    [
        ("solve hexworld", 1, "Did you mean 'hex_world'?"),
        ("solve hex_world --set gama=0.5", 1, "Did you mean 'gamma'?"),
        ("solve hex_world --set gamma=2", 1, "gamma must be in [0, 1]"),
        ("solve hex_world --set tiles=3", 1, "tiles"),
        ("solve garnet", 1, "--set n_states=VALUE"),
        ("solve cart_pole", 1, "cart_pole has no exact solution"),
        ("solve simple_regulator --tol 0.1", 1, "--tol does not apply"),
        ("check cart_pole", 1, "Use admjax.check_contract"),
        ("solve absent.csv", 1, "absent.csv: No such file"),
        ("check m.csv --set start=c", 1, "m.csv: start names 'c'"),
        ("check m.csv --set encoding=utf-32", 1, "--set encoding='cp1252'"),
        ("solve m.csv --json", 1, "--average"),
        ("solve m.csv", 1, "--set gamma=0.9"),
        ("solve m.csv --horizon 0", 1, "horizon"),
        ("solve m.csv --set gamma", 2, "NAME=VALUE"),
        ("solve m.csv --horizn 3", 2, "Did you mean --horizon?"),
        ("solve m.csv --tol x", 2, "--tol"),
        ("--json", 2, "See admjax --help"),
        ("solve", 2, "MODEL"),
        ("slove m.csv", 2, "Did you mean solve?"),
        ("solve m.csv --output=a.adm", 2, "Did you mean --out?"),
        ("solve m.csv --max-steps 3", 2, "See admjax --help"),
        ("solve m.csv --modle", 2, "See admjax --help"),
        ("solve m.csv --sed 3", 2, "See admjax --help"),
        ("play m.csv --sed 3", 2, "Did you mean --seed?"),
        ("solve cart_race", 1, "Choose from"),
    ],
)
def test_failures_are_one_line(capsys, monkeypatch, table, argv, status, message):
    monkeypatch.chdir(table.parent)
    assert main(argv.split()) == status
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), err.isascii()) == ("", 1, True)
    assert message in err


@pytest.mark.thorough
def test_the_manuals_commands_print_what_is_shown(capsys):
    page = (ROOT / "docs/command-line.md").read_text("utf-8")
    shown = re.findall(r"```console\n\$ admjax (.*?)\n(.*?)```", page, re.DOTALL)
    assert len(shown) > 5
    for command, output in shown:
        main(command.split())
        printed = "".join(capsys.readouterr())
        assert agrees(output, printed), f"{output}\n!=\n{printed}"


def test_a_fair_game_is_worth_0_and_a_tiny_value_is_kept():
    game = adm.SimpleGame([[[1e9, 1e-20]], [[0, -1e-20]]])
    assert _games._values(game, [-3e-40, 5e-21]) == ["0", "5e-21"]


def test_help_on_an_ascii_terminal(on_terminal):
    assert "catalogue" in on_terminal(encoding="ascii")


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "admjax", "--help"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)
    assert "solve" in done.stdout
    imported = {row[-1] for row in words(done.stderr)}
    assert "tyro" in imported
    assert "jax" not in imported


ENDLESS = """
import jax, admjax.cli, admjax.cli._commands as commands

def endless(command):
    loop = jax.jit(lambda x: jax.lax.while_loop(lambda x: x < 2, jax.numpy.cos, x))
    loop(2.0)
    print("compiled", flush=True)
    return float(loop(0.0))

commands.run = endless
admjax.cli.main(["list"])
"""


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_ctrl_c_ends_a_compiled_loop():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", ENDLESS], text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "compiled\n"
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=10) == -signal.SIGINT
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
