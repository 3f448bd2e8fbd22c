"""Storm's .drn files."""

import gzip
import itertools
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest

import admjax as adm
from admjax.cli import main
from admjax.io._drn import body

PUBLIC = Path(os.environ.get("ADMJAX_MODELS", Path(__file__).parents[3] / "shared" / "models"))
LINK = """// Exported by storm
@type: MDP
@value_type: rational
@parameters

@reward_models
tries time 
@nr_states
3
@nr_choices
5
@model
state 0 [0, 1] init "not sent"
//[x=0]
\taction __NOLABEL__ [1, 2]
\t\t0 : 1/3
\t\t1 : 2/3
\taction __NOLABEL__ [1, 0]
\t\t1 : 1/2
\t\t2 : 1/2
state 1 [0, 7] done sent
\taction 0 [0, 0]
\t\t0 : 1
state 2 [0, 0] done
\taction retry [0, 5]
\t\t0 : 1
\taction stay [0, 0]
\t\t2 : 1
"""  # noqa: W291
HIDDEN = """@type: POMDP
@nr_states
5
@model
state 0 {3} init
action 0
1 : 0.25
2 : 0.75
state 1 {0}
action left
3 : 1
action right
4 : 1
state 2 {0}
action left
4 : 1
action right
3 : 1
state 3 {1} goal
action 0
3 : 1
state 4 {1}
action 0
4 : 1
"""


@pytest.fixture
def load(tmp_path):
    def load(text, name="m.drn", **keywords):
        content = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name[-3:] == ".gz" else content)
        return adm.load(tmp_path / name, **keywords)

    return load


def best_values(mdp):
    """The solvers' meaning of total reward in NumPy, in which a free loop is worth 0."""
    T, R = np.asarray(mdp.T), np.where(mdp.mask, mdp.rewards, -np.inf)
    U = np.zeros(len(T))
    for _ in range(2000):
        before, U = U, np.where(mdp.terminal, 0, (R + T @ U).max(1))
    return np.where(abs(U - before) > 1e-6, -np.inf, U)


def test_the_tables_are_the_files(load):
    mdp = load(LINK, target="sent", reward="time", gamma=0.5)
    np.testing.assert_allclose(mdp.T[0], [[1 / 3, 2 / 3, 0], [0, 0.5, 0.5]])
    assert np.asarray(mdp.rewards).tolist() == [[3, 1], [0, 0], [5, 0]]
    assert (mdp.terminal.tolist(), mdp.start.tolist()) == ([False, True, False], [1, 0, 0])
    assert load(LINK, reward="tries", gamma=1).mask.tolist()[1] == [True, False]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " \n\n").replace("\t", "    "),
        lambda text: text.replace("\n", "\n // a note\n").rstrip(),
        lambda text: text.replace("\n", " // goal\n"),
        lambda text: text.replace(" : ", ":").replace(", ", ","),
        lambda text: re.sub(r"@(value_type.*|parameters|nr_choices\n5)\n", "", text),
        lambda text: text.replace("1/3", "0.3333333333").replace("2/3", "6.666666667e-1"),
        lambda text: text.replace("1/3", f"{10**400}/{3 * 10**400}").replace(" [0, 0]", ""),
        lambda text: text.replace("\t\t1 : 1/2", "1 : 1/4\n0 : 0\n1 : 1/4"),
    ],
)
def test_other_spellings_give_the_same_model(load, change, monkeypatch):
    question = {"target": "sent", "reward": "time", "minimize": True}
    plain = load(LINK, **question)
    monkeypatch.setattr(body, "_BLOCK_CHARACTERS", 20)
    other = load(change(LINK), "m.DRN.gz", **question)
    for name in "T", "rewards", "mask", "start", "terminal":
        np.testing.assert_allclose(getattr(other, name), getattr(plain, name), atol=1e-10)


def test_a_reward_model_may_have_no_name(load):
    for names, paid in (" time ", 1), ("time  ", 3):
        assert load(LINK.replace("tries time ", names), reward="", gamma=1).rewards[0, 0] == paid


@pytest.mark.parametrize(
    ("target", "states"),
    [
        ("not sent", [0]),
        ('"done"&!"sent"', [2]),
        ("init | done & sent", [0, 1]),
        ('!("not sent" | sent)', [2]),
    ],
)
def test_a_target_may_be_a_formula(load, target, states):
    mdp = load(LINK, target=target, reward="time", gamma=0.5)
    assert np.flatnonzero(mdp.terminal).tolist() == states


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "target=.*'done', 'init', 'not sent', 'sent'.*'time', 'tries'"),
        ({"reward": "time"}, "target=.*'done', 'init'"),
        ({"target": "done & snet"}, "label 'snet'.*'done', 'init'"),
        ({"target": "done &"}, "not a label.*'done', 'init'"),
        ({"target": "(" * 5000}, "not a label"),
        ({"target": "done", "reward": "cost"}, "no reward model 'cost'.*'time', 'tries'"),
        ({"target": "sent", "reward": "time"}, "state 0, some policy may miss"),
        ({"target": "!init & !done", "reward": "time", "minimize": True}, "every policy may miss"),
    ],
)
def test_a_bad_question_is_explained(load, keywords, message):
    with pytest.raises(ValueError, match=message):
        load(LINK, **keywords)


def test_keywords_of_the_wrong_kind_or_format_are_refused(load):
    for keywords in {"target": ["done"]}, {"target": "done", "minimize": "no"}:
        with pytest.raises(TypeError, match="must be"):
            load(LINK, **keywords)
    with pytest.raises(ValueError, match=r"target applies only to \.drn"):
        load("a,go,a,1,0", "m.csv", target="a")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("MDP", "CTMC", "line 2: .* rates"),
        ("MDP", "DTMC", "line 18: .* only one action"),
        ("MDP", "POMDP", "line 13: .* needs an observation"),
        ("state 1 ", "state 1 !2.5 ", "line 21: .* rates"),
        ("rational", "double-interval", "line 3: .* intervals"),
        ("1/3", "[0.3, 0.4]", "line 16: .* intervals"),
        ("@parameters\n", "@parameters\np q", "line 5: .* parameters"),
        ("@nr_choices", "@nr_choice", "line 10: .* 'nr_choices'"),
        ("\n3\n", "\n1000000000\n", "line 9: .* past the limit"),
        ("\n3\n", "\n90000000\n", "declares 90,000,000 states, but lists 3"),
        ("\n5\n", "\n4\n", "declares 4 choices, but lists 5"),
        ("1/3", "1/0", "line 16: Expected a number"),
        ("1/3", "0,33", "line 16: Expected a number"),
        ("1/3", "-1/3", "line 16: .* between 0 and 1"),
        ("1/3", "1/4", "line 15: .* state 0, action 0 sum to 0.91"),
        ("2 : 1/2", "3 : 1/2", "line 20: There is no state 3"),
        ("state 2", "state 1", "line 24: Expected state 2"),
        ("[0, 7]", "[7]", "line 21: .* 1 reward, but .* 2 reward models"),
        ("\taction 0 [0, 0]\n", "", "line 21: The state has no action"),
        ("\t\t2 : 1\n", "", "line 27: The action has no outcome"),
        ("action stay", "choice stay", "line 27: Expected a line"),
        (" init", "", "start="),
        (LINK, "", "line 1: Expected @model"),
        (LINK.partition("@model")[2], "", "lists 0"),
    ],
)
def test_a_fault_is_named_with_its_line(load, old, new, message, monkeypatch):
    monkeypatch.setattr(body, "_BLOCK_CHARACTERS", 100)
    with pytest.raises(ValueError, match=message):
        load(LINK.replace(old, new), target="done")


def test_a_damaged_file_gives_a_model_or_a_value_error(load):
    rng, loaded = np.random.default_rng(0), 0
    junk = [
        *'[]{}":/!@,-\n\t\0é٣',
        "",
        "0",
        "2",
        "1e999",
        "nan",
        "9" * 5000,
        "state",
        "action",
        "//",
    ]
    for text, question in (LINK, {"reward": "time", "minimize": True}), (HIDDEN, {}):
        words = re.findall(r"\w+|\W", text)
        for _ in range(300):
            changed = list(words)
            changed[rng.integers(len(words))] = junk[rng.integers(len(junk))]
            try:
                load("".join(changed), target="goal" if text is HIDDEN else "sent", **question)
                loaded += 1
            except ValueError as error:
                assert re.search(
                    r"drn: (line \d+:|No state|There is no|From the|States)", str(error)
                )
    assert loaded > 20


def random_file(rng, n=6):
    """Few outcomes and few costs make free loops and traps common. The last state is the target."""
    T, costs = np.zeros((n, 2, n)), rng.integers(1, 5, (n, 2)) * (rng.random((n, 2)) < 0.3)
    lines = [f"@type: MDP\n@reward_models\ncost\n@nr_states\n{n}\n@model"]
    for state in range(n):
        lines.append(f"state {state} [0]" + " goal init" * (state == n - 1))
        for action in range(2):
            reached = rng.integers(n, size=rng.choice([1, 1, 2]))
            np.add.at(T[state, action], reached, 1 / len(reached))
            lines.append(f"action a [{costs[state, action]}]")
            lines += [f"{each} : 1/{len(reached)}" for each in reached]
    return "\n".join(lines), T, costs


def totals_of_every_policy(T, costs):
    states = np.arange(len(T) - 1)
    for policy in itertools.product(range(2), repeat=len(states)):
        P, paid = T[states, policy, :-1], costs[states, policy]
        sure = np.linalg.matrix_power(P, 2**14).sum(1) < 1e-9
        totals = np.full(len(states), np.inf)
        totals[sure] = np.linalg.solve(np.eye(sure.sum()) - P[sure][:, sure], paid[sure])
        yield totals


@pytest.mark.parametrize("minimize", [True, False])
def test_a_policy_that_may_miss_has_an_infinite_total(load, minimize):
    rng, added, finite = np.random.default_rng(1), 0, 0
    for _ in range(40):
        text, T, costs = random_file(rng)
        totals = np.array(list(totals_of_every_policy(T, costs)))
        truth = -totals.min(0) if minimize else totals.max(0)
        mdp = load(text, target="goal", reward="cost", minimize=minimize)
        expected = np.where(np.isinf(truth), -np.inf, truth)
        np.testing.assert_allclose(best_values(mdp)[:5], expected, atol=1e-6)
        added, finite = added + (mdp.n_states > 6), finite + np.isfinite(truth).sum()
    assert finite > 10 and (added > 10 if minimize else not added)


def test_a_start_in_the_target_has_reached_it(load, float32):
    mdp = load(LINK.replace("done sent", "done sent init"), target="sent", minimize=True)
    # From state 0 the least chance is a half: try once, and then stay in state 2.
    assert adm.solve(mdp).value == pytest.approx(-(0.5 + 1) / 2)


def test_a_pomdp_hides_the_state(load):
    pomdp = load(HIDDEN, target="goal", horizon=3)
    assert pomdp.observations == (0, 1, 3)
    assert adm.solve(pomdp).value == pytest.approx(0.75)
    with pytest.raises(ValueError, match="States 0 and 1 have the same observation"):
        load(HIDDEN.replace("{3}", "{0}"), target="goal")
    with pytest.raises(ValueError, match="initial states differ"):
        load(HIDDEN.replace("1 {0}", "1 {0} init"), target="goal")


@pytest.mark.thorough
def test_the_command_line_asks_the_question(tmp_path, capsys):
    (path := tmp_path / "m.drn").write_text(LINK)
    settings = ["--set", "target=done & sent", "--set", "reward=time", "--set", "minimize=true"]
    assert main(["solve", str(path), "--json", *settings]) == 0
    assert json.loads(capsys.readouterr().out)["value"] == pytest.approx(-4.5)
    assert main(["solve", str(path)]) == 1
    assert re.search("--set target=.*--set reward=.*'sent'", capsys.readouterr().err)


@pytest.mark.thorough
@pytest.mark.skipif(not (PUBLIC / "verification").is_dir(), reason="set ADMJAX_MODELS")
@pytest.mark.parametrize("name", ["consensus-2-2.drn", "firewire_abst-3-rational.drn"])
def test_public_files_have_their_published_values(name):
    folder = PUBLIC / "verification"
    for each in json.loads((folder / "expected.json").read_text())["files"][name]["queries"]:
        asked = re.fullmatch(r'(?:P|R\{"(\w+)"\})(min|max)=\? \[ F (.*) \]', each["query"])
        minimize = asked[2] == "min"
        mdp = adm.load(folder / name, target=asked[3], reward=asked[1], minimize=minimize)
        assert adm.solve(mdp).value == pytest.approx((-1) ** minimize * each["value"], rel=1e-7)
