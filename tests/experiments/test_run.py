import contextlib
import csv
import os
import shutil
import signal
import tomllib
from pathlib import Path

import chex
import equinox as eqx
import jax
import numpy as np
import pytest

import admjax as adm
from admjax.cli import main
from admjax.experiments import _config, _folder, _jobs, _run, _trial, run
from admjax.experiments._config import read_config
from admjax.experiments._jobs import Trial, jobs_of
from admjax.experiments._report import Record

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("*.toml"))
DRONE = '[problem]\nname = "delivery_drone"\n'
EXACT = '[methods.exact]\nsolver = "solve"\n'
# It runs on the host, so each point is a trial of its own.
HOST = f"""[problem]
name = "crying_baby"
{EXACT}horizon = 2
[sweep]
problem.gamma = [0.5, 0.7, 0.9]
"""
LEARNING = f"""seeds = [3, 5]
{DRONE}
[methods.q]
agent = "rl.QLearning"
epsilon = {{ make = "rl.LinearSchedule", start = 1.0, end = 0.1, duration = 20 }}
[sweep]
"q.alpha" = {{ from = 0.1, to = 0.5, count = 2 }}
[learn]
steps = 40
checkpoints = 2
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if "figures" not in request.node.name:
        monkeypatch.setattr(_run, "write_figures", lambda *_: None)


def rows(text, out="out", **wanted):
    Path("config.toml").write_text(text)
    with run("config.toml", out=out).open(newline="") as file:
        return [row for row in csv.DictReader(file) if wanted.items() <= row.items()]


def words(text):
    return [line.split() for line in text.splitlines()]


def test_a_batch_gives_the_numbers_of_plain_calls_and_draws_figures(monkeypatch):
    monkeypatch.setattr(_run, "run_one", pytest.fail)
    found = rows(LEARNING, metric="total_reward", step="40")
    assert [(row["q.alpha"], row["seed"]) for row in found] == [
        (alpha, seed) for alpha in ("0.1", "0.5") for seed in "35"
    ]
    agent = adm.rl.QLearning(alpha=0.5, epsilon=adm.rl.LinearSchedule(1.0, 0.1, 20))
    options = {"key": jax.random.key(5), "steps": 40, "checkpoints": 2}
    result = adm.learn(adm.problems.delivery_drone(), agent, **options)
    assert float(found[-1]["value"]) == result.total_reward.item()
    saved = adm.load("out/policies/q.point1.seed5.adm")
    chex.assert_trees_all_close(saved, jax.tree.map(lambda runs: runs[0], result.policy))
    assert os.listdir("out/figures") == ["total_reward.png"]
    assert read_config(Path("out/config.toml")) == read_config(Path("config.toml"))
    assert tomllib.loads(Path("out/versions.toml").read_text())["jax"] == jax.__version__


def test_a_cut_run_resumes_and_a_finished_one_is_left_alone(monkeypatch, capsys):
    expected, real, done = rows(HOST, "whole"), _run.run_one, []
    values = [float(row["value"]) for row in expected if row["metric"] == "value"]
    exact = [adm.solve(adm.problems.crying_baby(gamma=g), horizon=2).value for g in (0.5, 0.7, 0.9)]
    np.testing.assert_allclose(values, exact)

    def twice(config, label, trial):
        done.append(trial.point)
        if len(done) == 3:
            raise KeyboardInterrupt
        return real(config, label, trial)

    monkeypatch.setattr(_run, "run_one", twice)
    with pytest.raises(KeyboardInterrupt):
        rows(HOST)
    versions = Path("out/versions.toml").read_text()
    Path("out/versions.toml").write_text(versions.replace(jax.__version__, "0.1"))
    with pytest.raises(ValueError, match=r"started with jax 0\.1"):
        rows(HOST)
    Path("out/versions.toml").write_text(versions)
    assert (rows(HOST), done) == (expected, [0, 1, 2, 2])

    assert main(["run", "config.toml", "--out", "out"]) == 0
    printed = capsys.readouterr().out
    assert "Nothing was run" in printed and len(done) == 4
    for gamma, value in zip((0.5, 0.7, 0.9), values, strict=True):
        assert ["exact", str(gamma), f"{value:.6g}"] in [row[:3] for row in words(printed)]
    with pytest.raises(ValueError, match="results of another config"):
        rows(HOST.replace("0.7", "0.8"))
    with pytest.raises(ValueError, match="holds other files"):
        rows(HOST, "out/policies")


def test_a_file_lies_beside_its_config_and_its_labels_stay_text():
    Path("study").mkdir()
    Path("study/m.csv").write_text("=a,stay,=a,1,1\n=a,go,b,1,0\nb,go,=a,1,0.5\n")
    text = f'[problem]\nfile = "m.csv"\ngamma = 0.5\n{EXACT}[sweep]\nproblem.start = ["=a", "b"]'
    Path("study/c.toml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    with run("study/c.toml", out="out").open(newline="") as file:
        found = [row for row in csv.DictReader(file) if row["metric"] == "value"]
    assert [row["problem.start"] for row in found] == ["'=a", "b"]
    np.testing.assert_allclose([float(row["value"]) for row in found], [2, 1.5])
    assert tomllib.loads(Path("out/config.toml").read_text())["problem"]["file"] == "../study/m.csv"
    Path("study").rename("moved")
    assert run("moved/c.toml", out="out").exists()
    Path("moved/m.csv").write_text("=a,stay,=a,1,9\nb,go,=a,1,0.5\n")
    with pytest.raises(ValueError, match="model_sha256"):
        run("moved/c.toml", out="out")


def test_a_mended_config_keeps_the_work_that_it_still_asks_for(monkeypatch):
    broken = HOST + '[methods.other]\nsolver = "solve"\nhorizon = 0'
    with pytest.raises(RuntimeError, match=r"methods.other failed at problem.gamma = 0.5: horizon"):
        rows(broken)
    with pytest.raises(ValueError, match="finished work that this config does not ask for"):
        rows(HOST.replace("0.7", "0.8"))
    Path("out/work/.draft-killed").mkdir()
    real, done = _run.run_one, []
    monkeypatch.setattr(_run, "run_one", lambda *given: done.append(given[2]) or real(*given))
    mended = HOST.replace("[0.5", "[0.1, 0.5")
    found = rows(mended)
    assert [trial.settings for trial in done] == [{"problem.gamma": 0.1}]
    assert found == rows(mended, "afresh")
    assert sorted(os.listdir("out")) == ["config.toml", "policies", "results.csv", "versions.toml"]
    assert len(os.listdir("out/policies")) == 4


def test_a_search_that_ctrl_c_cut_short_is_not_stored(monkeypatch):
    real, before = _jobs.trial, signal.signal(signal.SIGINT, signal.default_int_handler)

    def anytime(*given):
        with contextlib.suppress(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        return real(*given)

    monkeypatch.setattr(_jobs, "trial", anytime)
    with pytest.raises(KeyboardInterrupt):
        rows(DRONE.replace("delivery_drone", "crying_baby") + EXACT + "horizon = 2")
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert not os.listdir("out/work")


def test_nothing_of_the_users_is_removed_or_replaced():
    Path("out").mkdir()
    Path("out/.gitkeep").touch()
    rows(HOST)
    for folder in "out", "project":
        Path(folder, "work").mkdir(parents=True)
        Path(folder, "work/notes.adm").write_text("mine")
    shutil.copy("out/config.toml", "project")
    with pytest.raises(ValueError, match="holds other files"):
        run("project/config.toml", out="project")
    with pytest.raises(ValueError, match="is a file"):
        run("config.toml", out="config.toml")
    rows(HOST)
    assert [path.read_text() for path in Path().glob("*/work/*")] == ["mine"] * 2
    kept = Path("out/config.toml")
    kept.write_text(kept.read_text().replace("0.7", "0.8"))
    with pytest.raises(ValueError, match="edited since it was run"):
        run(kept, out="out")


def test_a_folder_that_another_run_has_taken_gets_no_table(monkeypatch):
    Path("rival.toml").write_text(HOST.replace("horizon = 2", "horizon = 3"))
    real = _run._run_job

    def overtaken(*given):
        _run.claim(Path("out"), read_config(Path("rival.toml")), set())
        real(*given)

    monkeypatch.setattr(_run, "_run_job", overtaken)
    with pytest.raises(ValueError, match="Another config is being run"):
        rows(HOST)
    assert not Path("out/results.csv").exists()


def test_a_later_release_knows_the_folder_and_an_earlier_one_says_so(monkeypatch):
    expected, real = rows(HOST), _config.model_parameters
    monkeypatch.setattr(_config, "model_parameters", lambda model: real(model) | {"new": 1})
    monkeypatch.setattr(_run, "_check_constructors", lambda *_: None)
    assert rows(HOST) == expected
    monkeypatch.setattr(_folder, "FORMAT", 0)
    with pytest.raises(ValueError, match="in a later format"):
        rows(HOST)


def test_figures_show_a_title_as_typed_and_survive_an_endless_setting():
    rows(r"title = '$\nope$ and more words'" + f"\n{HOST}exact.max_seconds = [50, 60, 70, inf]")
    assert "value.png" in os.listdir("out/figures")


def test_figures_keep_a_solvers_regret_apart_from_a_learners():
    trial, config = Trial(0, {}, None), {"title": "", "methods": "ab", "learn": {"steps": 2}}
    measures = _trial.Series(0.5), _trial.Series(np.ones(2), np.arange(2))
    records = [Record(name, trial, {"regret": m}) for name, m in zip("ab", measures, strict=True)]
    _run.write_figures(Path("figures"), config | {"sweep": {}}, records)
    assert os.listdir("figures") == ["regret.png"]


def test_figures_say_what_they_show_when_that_is_a_part_of_the_experiment(monkeypatch):
    from matplotlib.figure import Figure

    drawn = []
    monkeypatch.setattr(Figure, "savefig", lambda f, path, dpi: (drawn.append(f), path.touch()))
    value, curve = _trial.Series(0.5), _trial.Series(np.ones(2), np.arange(2))
    measures = {"exact": {"value": value, "history_lower": curve}, "blind": {"value": value}}
    records = [Record(label, Trial(0, {}, None), each) for label, each in measures.items()]
    config = {"title": "Two bounds", "methods": measures, "sweep": {}}
    _run.write_figures(Path("figures"), config, records)
    titles = [figure.axes[0].get_title() for figure in drawn]
    assert titles == ["Value", "Lower bound by iteration, for exact only"]
    assert {figure.get_suptitle() for figure in drawn} == {"Experiment: Two bounds"}


def test_the_command_prints_means_over_seeds_and_what_did_not_converge(monkeypatch, capsys):
    def outcome(config, label, trial):
        if label == "q":
            curve = np.array([-1.0, trial.seed * trial.settings["q.alpha"]])
            return _trial.Outcome({"total_reward": _trial.Series(curve, np.array([20, 40]))}, None)
        numbers = {"value": trial.point, "error_bound": 0.25, "converged": trial.point > 1}
        numbers = numbers if label == "exact" else {"score": -np.inf}
        return _trial.Outcome({name: _trial.Series(each) for name, each in numbers.items()}, None)

    monkeypatch.setattr(_run, "run_one", outcome)
    monkeypatch.setattr(_run, "as_batch", lambda *_: None)
    text = LEARNING.replace("[sweep]", "[sweep]\nexact.tol = { from = 1, to = 21, count = 21 }")
    title = 'title = "[red]=1 :smile: \\u001b[2J"\n'
    Path("config.toml").write_text(title + text + EXACT + EXACT.replace("exact", "other"))
    assert main(["run", "config.toml", "--out", "out"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("[red]=1 :smile: \\x1b[2J\n")
    for line in (
        "Total reward at the last step",
        "q 0.5 2 2 0.5",  # the mean and the standard error of 1.5 and 2.5
        "exact 1 0 0.25",
        "(11 more)",
        "exact 21 20 0.25",
        "other -inf",
        "2 trials of exact did NOT converge.",
    ):
        assert line.split() in words(printed)


def test_a_policy_that_needs_like_does_not_stop_the_table(monkeypatch):
    own = eqx.nn.Identity()
    outcome = _trial.Outcome({"value": _trial.Series(1.5)}, own)
    monkeypatch.setattr(_run, "run_one", lambda *_: outcome)
    assert [row["value"] for row in rows(DRONE + EXACT)] == ["1.5"]
    assert adm.load("out/policies/exact.adm", like=own) == own


def test_a_config_in_another_encoding_is_refused():
    Path("config.toml").write_text(DRONE + EXACT, "utf-16")
    with pytest.raises(ValueError, match=r"Save the file as UTF-8\.$"):
        run("config.toml", out="out")


def test_a_failure_names_its_method():
    with pytest.raises(RuntimeError, match=r"methods.exact failed: .*average=True"):
        rows(DRONE + "gamma = 1\n" + EXACT)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed = 3\n" + DRONE + EXACT, "no key 'seed'. Did you mean 'seeds'"),
        (DRONE + "gama = 0.5\n" + EXACT, "problem has no key 'gama'. Did you mean 'gamma'"),
        (DRONE + EXACT + "tole = 1", "methods.exact has no key 'tole'. Did you mean 'tol'"),
        (DRONE + EXACT + "[rollout]\nstep = 1", "Did you mean 'steps'"),
        (DRONE + EXACT + "[sweep]\nexact.tole = [1]", "Did you mean 'tol'"),
        (DRONE + EXACT + "[sweep]\nexat.tol = [1]", "Did you mean 'exact'"),
        (DRONE + EXACT + "[sweep]\nproblem.gamma = [0.5, 1.5]", "gamma must be in"),
        (DRONE + EXACT + "[sweep]\nproblem.gamma = 0.5", "must be a list"),
        (DRONE + EXACT + "[sweep]\nexact.tol = {from=0, to=1, count=1e12}", "count"),
        (DRONE + EXACT.replace("solver", "solvr"), "Is 'solvr' misspelt"),
        (DRONE + EXACT.replace('"solve"', '"rl.qlerning"'), "Did you mean 'rl.QLearning'"),
        (DRONE + EXACT.replace('"solve"', '"Did"'), "Names look like"),
        (DRONE + EXACT.replace("exact", '"../x"'), "cannot be called '../x'"),
        (DRONE + EXACT.replace('"solve"', '"mdps.value_iter"'), "'mdps.value_iteration'"),
        (DRONE + EXACT.replace('"solve"', '"builtins.print"'), "no 'builtins.print' to use"),
        (DRONE + EXACT + 'tol = { make = "io.save" }', "no 'io.save' to use"),
        (DRONE + '[methods.q]\nagent = "rl.QLearning"', r"needs \[learn\]"),
        ('[problem]\nname = "garnet"\n' + EXACT, "problem needs n_states"),
        (f"seeds = {10**9}\n" + DRONE + EXACT, "past the limit"),
        (DRONE, r"needs a table \[methods\]"),
        (DRONE + "gamma 0.5", "line 3"),
        ("seeds = " + "[" * 5000, "nested too deeply"),
        ("a" + ".a" * 200 + " = 1", "nested too deeply"),
        (DRONE + "seeds = 3\n" + EXACT, "seeds must come before the first"),
        (DRONE + '[methods]\nsolver = "solve"', "a table with a label"),
        (DRONE + EXACT + 'average = "false"', "average must be true or false"),
        (DRONE + "gamma = true\n" + EXACT, "gamma must be a number"),
        (DRONE + EXACT.replace('solve"', 'rl.Sarsa"'), "write agent ="),
        (DRONE + EXACT.replace("solver", "agent") + "[evaluate]", "write solver ="),
        (DRONE + EXACT + "[learn]\nsteps = 5", "is for agents"),
        (DRONE + EXACT + "[learn]", "either steps or episodes"),
        (DRONE + EXACT + "[sweep]\nproblem.gamma = [0.5, 0.5]", "a value twice"),
        (DRONE + EXACT + "[sweep]\nproblem.gamma = [0.5, nan]", "has a nan"),
        ('[problem]\nfile = "C:\\Users\\m.csv"\n' + EXACT, "line 2.*backslash"),
        ('[problem]\nfile = "models\\new.csv"\n' + EXACT, "backslash"),
    ],
    ids=range(35),
)
def test_a_bad_config_is_refused_before_anything_is_written(text, message):
    with pytest.raises(ValueError, match=f"config.toml: .*{message}"):
        rows(text)
    assert not Path("out").exists()


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_every_shipped_config_is_valid(path):
    assert jobs_of(read_config(path))


@pytest.mark.thorough
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_every_shipped_config_gives_numbers_and_figures(path):
    with run(path, out="out").open(newline="") as file:
        assert not np.isnan([float(row["value"]) for row in csv.DictReader(file)]).any()
    assert os.listdir("out/figures")


def test_the_intersections_title_is_true_since_its_drivers_share_a_signal():
    text = (CONFIGS[0].parent / "intersection_stakes.toml").read_text("utf-8")
    found = rows(text.partition("[methods.quantal_response]")[0], metric="value")
    # With no signal, one of the two gets at most 0. A fair coin gives each half of 3.
    assert [float(row["value"]) for row in found] == pytest.approx([1.5, 1.5])


def test_a_random_policy_draws_from_the_actions():
    text = '[problem]\nname = "mountain_trail"\n[methods.r]\nagent = "RandomPolicy"\n[evaluate]\n'
    trail = adm.problems.mountain_trail()
    T, R = np.mean(trail.T, 1), np.mean(trail.R, 1)
    expected = np.asarray(trail.start) @ np.linalg.solve(np.eye(6) - 0.95 * T, R)
    assert float(rows(text)[0]["value"]) == pytest.approx(expected)


def test_a_folder_of_release_0_1_is_known_as_finished_and_its_policies_act(capsys):
    shutil.copytree(Path(__file__).parent / "released", ".", dirs_exist_ok=True)

    def contents():
        return {path: path.read_bytes() for path in Path("results").rglob("*") if path.is_file()}

    before = contents()
    with run("drone.toml", out="results").open(newline="") as file:
        exact = [row for row in csv.DictReader(file) if row["metric"] == "exact_value"]
    assert main(["run", "drone.toml", "--out", "results"]) == 0
    assert ["q", "172"] in words(capsys.readouterr().out)
    assert contents() == before
    for row, name in zip(exact, ["exact.adm", "q.seed3.adm"], strict=True):
        value = adm.evaluate(adm.problems.delivery_drone(), adm.load(f"results/policies/{name}"))
        np.testing.assert_allclose(value.value, float(row["value"]))
    with pytest.raises(ValueError, match="results of another config"):
        rows(DRONE + EXACT, out="results")
    Path("results/results.csv").write_text("method;value\nq;1,5\n")
    assert main(["run", "drone.toml", "--out", "results"]) == 0
    assert "cannot be summarised" in capsys.readouterr().out
