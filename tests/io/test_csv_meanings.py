"""Whatever a table states is honoured or refused."""

import numpy as np
import pytest

import admjax as adm
from tests.io.test_csv import HEADER, PLAIN, ROWS
from tests.io.test_csv import load as load
from tests.models.test_logs import values

pytestmark = pytest.mark.usefixtures("float32")


def with_column(heading, *cells):
    cells = heading, *(cells * 4)[:4]
    return "".join(f"{row},{c}\n" for row, c in zip(PLAIN.splitlines(), cells, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "discount,0.75\n" + PLAIN,
        "Fleet,,,,\nDiscount factor:,75%,,,\n" + PLAIN,
        "# gamma = 0.75\n" + ROWS,
        PLAIN + "# Discount (yearly): 3/4\n",
        "gamma;0,75\n" + PLAIN.replace(",", ";").replace(".", ","),
        PLAIN + "\ndiscount,0.75,,,\n",
        PLAIN.replace("reward", "reward,,gamma,0.75"),
        with_column("gamma", 0.75),
        with_column("Discount", 0.75, "", "", "0.750"),
    ],
)
def test_a_stated_discount_holds_unless_a_keyword_overrides_it(load, text):
    assert load(text).gamma == 0.75
    assert load(text, gamma=0.5).gamma == 0.5


def test_titles_give_the_other_keywords(load):
    mdp = load("horizon,4,gamma,0.5\nStart state: low\nterminal,high,épave\n" + PLAIN)
    assert (mdp.horizon, mdp.gamma, mdp.start.tolist()) == (4, 0.5, [0, 1, 0])
    assert mdp.terminal.tolist() == [True, False, True]
    plain = load("Discount store, 2024\nStart date,1 May\nhorizon,infinite\n" + PLAIN)
    assert (plain.gamma, plain.horizon) == (1, None)


@pytest.mark.parametrize(
    "heading", ["done", "Terminal", "is_terminal", "terminated", "episode_done", "ends_episode"]
)
def test_a_row_can_end_the_episode(load, heading):
    text = f"s,a,sp,p,r,{heading}\nup,run,up,0.5,4,no\nup,run,up,0.5,2,TRUE\n"
    mdp = load(text, gamma=0.5)
    assert values(mdp) == pytest.approx({"up": 3 / (1 - 0.25), "end": 0})
    assert mdp.start.tolist() == [1, 0]


def test_costs_are_taken_off_and_unavailable_rows_left_out(load):
    np.testing.assert_allclose(load(with_column("Cost ($)", 2)).R[0], [8, -2])
    np.testing.assert_allclose(load(PLAIN.replace("reward", "cost")).R[:2, 0], [-10, 2.5])
    for cells in (1, 1, 0, 1), ("", "", "no", ""), ("x", "x", "", "x"):
        assert load(with_column("available", *cells)).actions == ("go",)


@pytest.mark.parametrize(
    "text",
    [
        "idstatefrom,idaction,idstateto,probability,reward\n" + ROWS,
        "state_id,action_id,next_state_id,p,r\n" + ROWS,
        "State (from),Action,State (to),P(s'|s a),R\n" + ROWS,
        "s1,a,s2,chance,payoff\n" + ROWS,
        PLAIN.replace("probability", "Prob (%)").replace("0.", "").replace(",1,", ",100,"),
        PLAIN.replace(",", "|"),
        PLAIN.replace(",", "  "),
        "# r p sp a s\n" + "\n".join(" ".join(row.split(",")[::-1]) for row in ROWS.split()),
        "".join(f"{at or ''},{row}\n" for at, row in enumerate(PLAIN.splitlines())),
        with_column("expected reward", 7),
        with_column("cost centre", "north"),
        *(with_column(name, 7) for name in ("n", "end_time", "goal_id", "valid from", "timestamp")),
        PLAIN.replace("low,go,épave,1,-2.5", "r,p,sp,a,s\n-2.5,1,épave,go,low"),
    ],
)
def test_other_layouts(load, text):
    mdp = load(text)
    assert mdp.states == ("high", "low", "épave")
    np.testing.assert_allclose(mdp.T[0, 0], [0.75, 0.25, 0])
    np.testing.assert_allclose(mdp.R, [[10, 0], [-2.5, 0], [0, 0]])


def test_a_number_is_one_label_however_it_is_spelt(load):
    mdp = load("2.5,0.1,0.30000000000000004,1,5\n0.3,.10,2.50,1,1\n", start=0.3)
    assert (mdp.n_states, mdp.n_actions, mdp.start.tolist()) == (2, 1, [0, 1])
    assert load("1,go,2.0,1,5\n2,go,end,1,1").n_states == 3
    assert load("1.000000000000000000e+00,go,2,1,5").states == (1, 2)
    assert load("1.1,go,1.10,1,5\n1.10,go,1.1,1,1").states == ("1.1", "1.10")
    assert load("1.1,go,1.10,1,5", terminal="1.10").states == ("1.1", "1.10")


def test_keywords_are_not_taken_for_what_they_are_not(load):
    ring = "0,go,1,1,1\n1,go,2,1,1\n2,go,0,1,1\n"
    assert load(ring, terminal=[0, 0, 1]).terminal.tolist() == [False, False, True]
    cells = '"(0, 1)",go,"(1, 0)",1,1\n"(1, 0)",go,"(0, 1)",1,1\n'
    assert load(cells, start=(0, 1)).start.tolist() == [1, 0]


@pytest.mark.parametrize(
    "title",
    [
        "# gamma=0.75, start=low, terminal=high",
        "# start: low; terminal: high; discount: 0.75",
        "# terminal=high gamma=0.75 and start=low",
        "Fleet,Discount,0.75,Start,low,Terminal,high",
        "terminal,high,épave,start,low,gamma,0.75",
    ],
)
@pytest.mark.parametrize("separator", [",", "|"])
def test_settings_may_share_a_line(load, title, separator):
    title = title if title[0] == "#" else title.replace(",", separator)
    mdp = load(f"{title}\n{PLAIN.replace(',', separator)}")
    assert (mdp.gamma, mdp.start.tolist()) == (0.75, [0, 1, 0])
    assert mdp.terminal.tolist() == [True, False, True]


@pytest.mark.parametrize(
    "title",
    [
        "Start: 1 Jan 2024",
        "Author,Ann,Start,2024-01-31",
        "Terminal: Rotterdam container port",
        "# Horizon 2020 project",
        "Funded by Horizon 2020",
        "Beta 2 draft",
    ],
)
def test_prose_states_nothing(load, title):
    mdp = load(f"{title}\n1,go,2,1,5\n2,go,1,1,7\n".replace("\n", "\n" + HEADER, 1))
    assert (mdp.gamma, mdp.horizon, mdp.start.tolist()) == (1, None, [0.5, 0.5])
    assert not mdp.terminal.any()


def test_limits_and_validity_under_other_headings(load):
    for heading in "max_episode_steps", "time_horizon":
        assert load(with_column(heading, 5)).horizon == 5
    assert load(with_column("is_valid", 1, 1, 0, 1)).actions == ("go",)


@pytest.mark.parametrize("keywords", [{}, {"gamma": 0.9}])
def test_money_off_is_not_taken_for_an_ending(load, keywords):
    with pytest.raises(ValueError, match=r"line \d: .*the column 'discount'"):
        load(with_column("discount", 0, 0.5), **keywords)


def test_amounts_off_are_a_note_beside_the_keyword(load):
    assert load(with_column("discount", 0, 5, 10), gamma=0.5).states == ("high", "low", "épave")


REFUSED = {
    with_column("running_cost", 3): "line 2: The column 'running_cost' seems to bear",
    with_column("time_penalty", 3): "line 2: The column 'time_penalty' seems to bear",
    with_column("expected cost", 3): "line 2: The column 'expected cost' seems to bear",
    with_column("step limit", 3): "line 2: The column 'step limit' seems to bear",
    with_column("discount", 0.1): "line 2: This seems to state the discount",
    "Fleet\nstart,lwo\n" + PLAIN: "line 2: start names 'lwo'",
    "terminal: high and low\n" + PLAIN: "line 1: terminal names",
    "# horizon 2000 steps\n" + PLAIN: "line 1: This seems to state the horizon",
    "# discount 90 percent\n" + PLAIN: "line 1: This seems to state the discount",
    "discount rate,0.05\n" + PLAIN: "line 1: This seems to state the discount",
    "discount,5%\n" + PLAIN: "line 1: This seems to state the discount",
    "Fleet\nA drone (gamma = 0.9)\n" + PLAIN: "line 2: This seems to state the discount",
    "objective,minimise\n" + PLAIN: "line 1: Rewards are maximised",
    with_column("duration", 2): "line 2: The column 'duration' seems to bear",
    "gamma,0,9\n" + PLAIN: "line 1: This seems to state the discount",
    "gamma,horizon\n0.9,5\n" + PLAIN: "line 1: This seems to state the discount",
    with_column("gamma", 0.9, 0.9, 0.8): "line 4: The discount is 0.8 here, but 0.9 in line 2",
    "gamma,0.5\n" + with_column("gamma", 0.9): "line 3: The discount is 0.9 here",
    with_column("done", 0, "maybe"): "line 3: The column 'done' takes true or false",
    with_column("penalty", "", 3): "line 3: The column 'penalty' seems to bear",
    with_column("HoldingCost", 3): "line 2: The column 'HoldingCost' seems to bear",
    with_column("start", 1, 0): "line 3: The column 'start' has 0 here, but 1 in an earlier row",
    with_column("start", 1): "line 1: The column 'start' sums to 2",
    with_column("initial state", "low"): "line 2: The start 'low' is not a probability",
    with_column("", "", "", "500", ""): "line 4: The row has 6 cells, but the header names 5",
    with_column(",note", ",", "500,"): "line 3: The cell '500' is in a column with no heading",
    with_column("note", "", "500"): "line 3: '10,500' may be one number",
    HEADER + "b,go,b,0.5,0\na,go,b,0.5,0\n": "line 2: The probabilities of state 'b'",
    PLAIN + HEADER.replace("reward", "cost") + ROWS: "line 6: This header has other columns",
    PLAIN.replace("épave", "#REF!"): "line 5: The next_state is missing",
    "1,go,2,1,0\n2,go,NaN,1,0": "line 2: The next_state is missing",
    "1,5;go;1,50;1;0": "line 1: The states .* typo",
}


@pytest.mark.parametrize(("text", "message"), REFUSED.items(), ids=REFUSED.values())
def test_what_cannot_be_honoured_is_refused_at_its_line(load, text, message):
    with pytest.raises(ValueError, match=r"m\.csv: " + message):
        load(text)


def test_a_model_numbered_from_1_does_not_mix_labels_and_indices(load):
    mdp = load("1,1,2,1,5\n2,1,1,1,7\n", start=1)
    assert mdp.start.tolist() == [1, 0]
    with pytest.raises(ValueError, match="could be that label, or the index of 2"):
        adm.replace(mdp, start=1)
