"""A suggestion is made for a slip or a synonym, and never for an unrelated word."""

import pytest

import admjax as adm
from admjax._spelling import nearest, suggestion

OPTIONS = "gamma start horizon tol max_iterations max_seconds episodes n_states p_intended T"
SOLVERS = ["solve", "rl.QLearning", "rl.PSRL", "rl.UCRL2", "mdps.lqr", "pomdps.perseus"]
KNOWN = [*OPTIONS.split(), *SOLVERS, *adm.problems.__all__, "west", "maximize", "state 13"]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Gamma", "gamma"),
        ("maxIterations", "max_iterations"),
        ("FrozenLake-v1", "frozen_lake"),
        ("hexworld", "hex_world"),
        ("max_iter", "max_iterations"),
        ("iterations", "max_iterations"),
        ("num_episodes", "episodes"),
        ("intended", "p_intended"),
        ("discount_factor", "gamma"),
        ("tolerance", "tol"),
        ("timeout", "max_seconds"),
        ("P", "T"),
        ("q_learning", "rl.QLearning"),
        ("rl.UCRL", "rl.UCRL2"),
        ("mdps.perseus", "pomdps.perseus"),
        ("tixi", "taxi"),
        ("maze", "t_maze"),
        ("stat 13", "state 13"),
    ],
)
def test_another_spelling_of_a_name_finds_it(typed, meant):
    assert nearest(typed, KNOWN) == [meant]


def test_every_single_slip_in_a_problems_name_finds_it():
    for name in adm.problems.__all__:
        at = len(name) // 3
        head, letter, following, tail = name[:at], name[at], name[at + 1], name[at + 2 :]
        for slip in following, following + letter, "q" + following, 2 * letter + following:
            assert name in nearest(head + slip + tail, adm.problems.__all__)


def test_an_unrelated_word_finds_nothing():
    words = (
        "max_steps max_depth min_seconds n_steps n_agents p_slip top tool_box stop smart_grid "
        "sigma lambda verbose method epochs rl.DQN rl.PPO rl.SAC mdps.lp cart_race "
        "wumpus_world chess blackjack lunar_lander mountain_goat taxes tag work rest "
        "minimize Z"
    )
    offered = {word: nearest(word, KNOWN) for word in [*words.split(), "state 12", "", "-"]}
    assert not {word: near for word, near in offered.items() if near}


def test_names_that_are_as_likely_are_all_offered_unless_they_are_many():
    assert suggestion("polic", ["policy", "police"]) == "Did you mean 'policy' or 'police'?"
    rooms = [f"room {number}" for number in range(25)]
    assert suggestion("room", rooms, labels=True).endswith("room 19 and 5 more.")


def test_a_users_labels_have_no_synonyms():
    assert suggestion("P", ["T", "Q"], labels=True) == "Choose from: T, Q."
