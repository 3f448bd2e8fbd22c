import json
import sys

import numpy as np
import pytest
from reference import savings

import admjax as adm
from admjax.cli import _commands, main

DRONE = "delivery_drone"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (DRONE, ["Value", "high"]),
        ("crying_baby", ["Probability of hungry", "feed"]),
        ("rock_paper_scissors", ["scissors", "0.333", "0: value 0 "]),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ("hex_world", ["Column", "10.0"]),
                ("taxi", ["Fetching from (0, 0)", "drop", "20.0"]),
                ("collision_avoidance --set h_max=80 --set horizon=12", ["climb"]),
                ("tiger --horizon 3", ["Observation", "open-left"]),
                ("machine_replacement --horizon 3", ["manufacture"]),
                ("catch", ["Upper bound"]),
                ("simple_regulator", ["First action"]),
                ("lake", ["Player", "medium"]),
                ("lake --horizon 3", ["Player", "medium"]),
                ("lost_hiker --horizon 2", ["player"]),
                ("multicaregiver --horizon 2", ["player"]),
                ("commute_decision --given A=yes", ["Expected utility", "stay home"]),
            ]
        ),
    ],
)
def test_the_solution_is_drawn_and_saved(model, words, folder, capsys):
    assert main(["solve", *model.split(), "--json", "--plot", "a.SVG", "--out", "a.adm"]) == 0
    printed = json.loads(capsys.readouterr().out)
    np.testing.assert_array_equal(adm.load("a.adm").value, printed["value"])
    picture = (folder / "a.SVG").read_text()
    assert [word for word in [model.split()[0], *words] if word not in picture] == []
    assert sorted(path.name for path in folder.iterdir()) == ["a.SVG", "a.adm"]


def test_alpha_vectors_are_written_as_text(folder):
    assert main(["solve", "crying_baby", "--out", "a.alpha"]) == 0
    rows = [block.split()[1:] for block in (folder / "a.alpha").read_text().strip().split("\n\n")]
    assert np.array(rows, float).mean(1).max() == pytest.approx(-24.67, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([DRONE, "--plot", "a.txt"], "--plot takes a file ending in .png or .pdf or .svg"),
        ([DRONE, "--plot", ""], "--plot takes a file"),
        ([DRONE, "--out", "a.alpha"], "--out takes a file ending in .adm, not 'a.alpha'"),
        ([DRONE, "--out", "nowhere/a.adm"], "nowhere: No such folder"),
        ([DRONE, "--plot", "folder.png"], "folder.png: Is a folder"),
        (["model.adm", "--out", "./model.adm"], "would overwrite the model"),
        ([DRONE, "--plot", "a.png"], "pip install 'admjax[plot]'"),
    ],
)
def test_a_file_that_cannot_be_written_is_refused_before_solving(
    arguments, message, folder, monkeypatch, capsys
):
    (folder / "folder.png").mkdir()
    adm.save("model.adm", adm.problems.delivery_drone())
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setattr(_commands, "_solver", None)
    assert main(["solve", *arguments]) == 1
    output = capsys.readouterr()
    assert message in output.err and not output.out


@pytest.mark.thorough
def test_a_savings_model_in_a_csv_gets_the_best_action_in_every_state(capsys):
    successors, probs, rewards, mask = savings(80)
    lines = [
        f"{s},{a},{successors[s, a, k]},{probs[s, a, k]},{rewards[s, a]}"
        for s, a, k in zip(*np.nonzero(mask[..., None] * probs), strict=True)
    ]
    with open("savings.csv", "w") as file:
        file.write("\n".join(["state,action,next_state,probability,reward", *lines]))
    assert main(["solve", "savings.csv", "--set", "gamma=0.96", "--json"]) == 0
    U = np.zeros(len(mask))
    for _ in range(1500):
        Q = np.where(mask, rewards + 0.96 * (probs * U[successors]).sum(-1), -np.inf)
        U = Q.max(1)
    assert json.loads(capsys.readouterr().out)["policy"] == Q.argmax(1).tolist()
