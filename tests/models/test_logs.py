import datetime
import itertools

import numpy as np
import pytest

import admjax as adm
from admjax.models import from_log

NAMES = "episode", "state", "action", "reward", "next_state", "terminated"


def log_of(*rows, names=NAMES):
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=False))


def values(mdp):
    """The optimal value of each label, by sweeps in float64."""
    T, U = np.asarray(mdp.T, float), np.zeros(mdp.n_states)
    R = (np.asarray(mdp.probs, float) * np.asarray(mdp.rewards)).sum(-1)
    for _ in range(300):
        U = np.where(mdp.mask, R + float(mdp.gamma) * T @ U, -np.inf).max(1)
    return dict(zip(mdp.states, U, strict=True))


def as_file(log, path):
    rows = [list(log), *zip(*log.values(), strict=True)]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


FORMS = {
    "lists": lambda log, path: from_log({k: v.tolist() for k, v in log.items()}, 0.5),
    "arrays": lambda log, path: from_log(log, 0.5),
    "pandas": lambda log, path: from_log(pytest.importorskip("pandas").DataFrame(log), 0.5),
    "pandas with an index": lambda log, path: from_log(
        pytest.importorskip("pandas").DataFrame(log).set_index("episode"), 0.5
    ),
    "polars": lambda log, path: from_log(pytest.importorskip("polars").DataFrame(log), 0.5),
    "file": lambda log, path: from_log(as_file(log, path), 0.5),
    "load": lambda log, path: adm.load(as_file(log, path), gamma=0.5),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_model_is_that_of_counting(form, tmp_path, float32):
    rng, n = np.random.default_rng(0), 300
    s, a, reached = rng.integers(6, size=n), rng.integers(9, size=n), rng.integers(6, size=n)
    r = rng.uniform(1, 2, n) * 10.0 ** (4 * s - 12)
    episode = rng.integers(40, size=n)
    log = {"episode": episode, "s": s + 1, "a": a, "r": r, "sp": reached + 1}
    mdp = FORMS[form](log | {"propensity": np.full(n, 1 / 9)}, tmp_path / "log.csv")

    counts, paid = np.zeros((6, 9, 6)), np.zeros((6, 9))
    np.add.at(counts, (s, a, reached), 1)
    np.add.at(paid, (s, a), r)
    tries = counts.sum(-1)
    tried = tries > 0
    assert mdp.states == (1, 2, 3, 4, 5, 6)
    np.testing.assert_array_equal(mdp.mask, tried)
    np.testing.assert_allclose(np.asarray(mdp.T)[tried], counts[tried] / tries[tried, None], 1e-6)
    np.testing.assert_allclose(np.asarray(mdp.R)[tried], paid[tried] / tries[tried], 1e-6)
    firsts = [s[episode == each][0] for each in set(episode)]
    np.testing.assert_allclose(mdp.start, np.bincount(firsts, minlength=6) / len(firsts), 1e-6)


def test_what_was_never_tried_or_left_does_not_look_attractive(float32):
    log = log_of(
        (1, "a", "stay", -1, "a", False),
        (1, "a", "jump", -1, "far", False),
        (2, "b", "walk", -3, "a", False),
    )
    assert values(from_log(log, 0.5)) == pytest.approx({"a": -2, "far": -6, "b": -4})
    assert values(from_log(log, 0.5, terminal="far"))["a"] == pytest.approx(-1)
    stay, jump = ("a", "stay", -1, "a"), ("a", "jump", -1, "far")
    run = log_of(stay, stay, jump, names=("s", "a", "r", "sp"))
    two_steps_each = log_of((1, *stay), (1, *stay), (2, *stay), (2, *jump))
    for unflagged in run, two_steps_each:
        assert values(from_log(unflagged, 0.5))["far"] == pytest.approx(-2)


def test_without_flags_episodes_end_where_no_row_goes_on(float32):
    mdp = from_log(log_of((1, "a", "go", -1, "b"), (1, "b", "go", -1, "goal")), 0.5)
    assert mdp.terminal.tolist() == [False, False, True]


@pytest.mark.parametrize("last", ["a", "goal", None, float("nan")])
def test_an_ending_stops_the_rewards_wherever_it_leads(last, float32):
    mdp = from_log(log_of((1, "a", "go", 1, "a", False), (1, "a", "go", 3, last, True)), 0.5)
    assert values(mdp)["a"] == pytest.approx(2 / (1 - 0.25))
    assert mdp.start.tolist() == [1, 0]


def test_a_time_limit_is_no_ending(float32):
    names = "state", "action", "reward", "next_state", "done", "truncated"
    log = log_of(("a", "go", 1, "a", False, False), ("a", "go", 1, "a", True, True), names=names)
    assert values(from_log(log, 0.5)) == pytest.approx({"a": 2})


def test_counts_costs_steps_and_zero_discounts_are_read(float32):
    names = "episode", "step", "state", "action", "cost", "next_state", "count", "gamma"
    rows = (7, 1, "b", "go", 4, "b", 1, 0), (7, 0, "a", "go", 1, "b", 3, 1)
    mdp = from_log(log_of(*rows, (7, 2, "a", "go", 5, "b", 1, 1), names=names), 0.5)
    assert values(mdp)["a"] == pytest.approx(-2 - 0.5 * 4)
    assert mdp.start[mdp.states.index("a")] == 1


def test_dates_put_an_episode_in_order():
    log = log_of((1, "b", "go", 0, "a"), (1, "a", "go", 0, "b"))
    assert from_log(log | {"time": ["2024-02-01", "2024-01-31"]}, 0.5).start.tolist() == [0, 1]


@pytest.mark.parametrize(
    "times",
    [
        ["09:59", "10:00"],
        ["9:59:58.5", "10:00:00"],
        ["12:30 PM", "1:05 PM"],
        ["0 days 23:00:00", "1 days 22:00:00"],
        [datetime.timedelta(hours=2), datetime.timedelta(hours=20)],
        [datetime.time(9), datetime.time(10)],
        ["2024-10-27T02:50+02:00", "2024-10-27T02:10+01:00"],
        ["2023-12", "2024-01"],
    ],
)
def test_times_put_an_episode_in_order(times):
    log = log_of((1, "b", "go", 0, "a"), (1, "a", "go", 0, "b"))
    assert from_log(log | {"time": times[::-1]}, 0.5).start.tolist() == [0, 1]


@pytest.mark.parametrize("times", [["23:59", "00:01"], ["1/2/24", "2/2/24"]])
def test_unclear_times_need_rows_that_follow_on(times):
    rows = (1, "a", "go", 0, "b"), (1, "b", "go", 0, "c")
    assert from_log(log_of(*rows) | {"time": times}, 0.5).start.tolist() == [1, 0, 0]
    with pytest.raises(ValueError, match=r"row \d: The rows are not in order.*'time'"):
        from_log(log_of(*rows[::-1]) | {"time": times[::-1]}, 0.5)


@pytest.mark.thorough
def test_the_order_of_numbered_steps_does_not_matter(float32):
    there, back, away = ("a", "go", -1, "b"), ("b", "go", -2, "a"), ("b", "go", -2, "c")
    episodes = (1, 0, *there), (1, 1, *back), (2, 0, *there), (2, 1, *away)
    run = (0, *there), (1, *back), (2, *there), (3, *away)
    for rows, names in (episodes, ("episode", "step")), (run, ("step",)):
        for shuffled in itertools.permutations(rows):
            mdp = from_log(log_of(*shuffled, names=names + NAMES[1:5]), 0.5)
            assert values(mdp) == pytest.approx({"a": -20 / 7, "b": -26 / 7, "c": -4})


@pytest.mark.parametrize(
    ("headings", "value"),
    [
        (["episode_done"], 1),
        (["termination"], 1),
        (["done", "TimeLimit.truncated"], 2),
        (["episode_end", "truncation"], 2),
        (["running_reward", "episode_reward", "step_count", "end_time", "goal_id"], 2),
    ],
)
def test_endings_under_other_headings(headings, value):
    log = log_of(("a", "go", 1, "a"), names=NAMES[1:5]) | {name: [1] for name in headings}
    assert values(from_log(log, 0.5))["a"] == pytest.approx(value)


def test_counts_under_other_headings():
    log = log_of(("a", 0, 0, "a"), ("a", 0, 0, "b"), names=NAMES[1:5])
    assert from_log(log | {"transition_count": [3, 1]}, 0.5).T[0, 0].tolist() == [0.75, 0.25]
    for heading in "n", "N", "visits", "visit_count", "n_obs", "running_cost":
        with pytest.raises(ValueError, match=f"'{heading}' seems to bear"):
            from_log(log | {heading: [3, 1]}, 0.5)


def test_endings_show_the_starts_unless_the_rows_are_shuffled():
    rows = ("a", 0, 0, "b", 0), ("b", 0, 1, "z", 1), ("c", 0, 0, "b", 0), ("b", 0, 1, "z", 1)
    assert from_log(log_of(*rows, names=NAMES[1:]), 0.5).start.tolist() == [0.5, 0, 0, 0.5]
    shuffled = log_of(*(rows[at] for at in (0, 2, 1, 3)), names=NAMES[1:])
    assert from_log(shuffled, 0.5).start.tolist() == [0.25] * 4


def test_labels_may_be_tuples_or_numbers_of_mixed_types():
    cells = {"s": np.array([[0, 1], [1, 1]]), "a": [0, 0], "r": [1, 1], "sp": [(1, 1), (0, 1)]}
    assert from_log(cells, 0.5, start=(1, 1)).start.tolist() == [0, 1]
    mixed = {"s": [0.3, 2], "a": [0, 0], "r": [1, 1], "sp": ["2", 0.1 + 0.2]}
    assert not from_log(mixed, 0.5).terminal.any()
    assert from_log(mixed | {"s": np.float32([0.3, 2])}, 0.5).n_states == 2


GOOD = log_of((1, "a", "go", 1, "b", False), (1, "b", "go", 2, "a", False))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reward": [1, np.nan]}, "row 1: The reward is missing"),
        ({"reward": np.ma.masked_equal([1, -999], -999)}, "row 1: The reward is missing"),
        ({"reward": [1, 1e300]}, "row 1: The reward 1e.300 is not a finite"),
        ({"next_state": [None, "a"]}, "row 0: The next_state is missing"),
        ({"episode": [1, None]}, "row 1: The episode is missing"),
        ({"terminated": [0, 2]}, "row 1: The column 'terminated' takes true or false"),
        ({"action": ["go"]}, "'action' has 1 rows, not 2"),
        ({"probability": [1, 1]}, "table of outcomes"),
        ({"mask": [1, 0]}, "row 1: .*'mask' is false"),
        ({"fuel_cost": [1, 0]}, "'fuel_cost' seems to bear on the model"),
        ({"discount": [0.1, 0.2]}, "row 1: The discount is 0.2 here"),
    ],
)
def test_faults_name_the_row(change, message, float32):
    with pytest.raises(ValueError, match=message):
        from_log(GOOD | change, 0.5)


def test_load_does_not_count_rows_whose_probabilities_it_has_missed(tmp_path):
    path = as_file(GOOD | {"odds": [1, 1]}, tmp_path / "log.csv")
    with pytest.raises(ValueError, match=r"'odds'.*from_log"):
        adm.load(path)
    assert from_log(path, 0.5).n_states == 2


RUNS = log_of(
    (1, "new", "run", 4, "new", False),
    (1, "new", "run", 2, "worn", False),
    (1, "worn", "fix", -3, "new", False),
    (2, "new", "run", 3, "new", False),
)


def guess():
    """It thinks highly of what the log never tried."""
    T = [[[1, 0, 0], [1, 0, 0]], [[0, 0.5, 0.5], [0, 1, 0]], [[1, 0, 0]] * 2]
    names = {"states": ["worn", "new", "gone"], "actions": ["run", "fix"]}
    return adm.DiscreteMDP(T, [[99, -5], [7, 99], [0, 0]], 0.9, terminal=[0, 0, 1], **names)


def test_counts_and_untried_pairs_are_reported_and_kept(tmp_path):
    mdp = from_log(RUNS, 0.5)
    adm.save(tmp_path / "m.adm", mdp)
    for each in mdp, adm.replace(mdp, gamma=0.9), adm.load(tmp_path / "m.adm"):
        assert each.counts.tolist() == [[3, 0], [0, 1]]
        assert each.untried == [("new", "fix"), ("worn", "run")]
    assert "2 untried pairs" in repr(mdp)
    ended = from_log(RUNS | {"terminated": [0, 0, 0, 1]}, 0.5)
    assert ended.counts.tolist() == [[3, 0], [0, 1], [0, 0]] and ended.untried == mdp.untried


def test_given_labels_fix_the_order_and_what_was_not_seen_is_worth_least(float32):
    mdp = from_log(RUNS, 0.5, states=["idle", "worn", "new"], actions=["sell", "fix", "run"])
    assert mdp.counts.tolist() == [[0, 0, 0], [0, 1, 0], [0, 0, 3]]
    assert values(mdp) == pytest.approx(values(from_log(RUNS, 0.5)) | {"idle": -6})
    assert mdp.start.tolist() == [0, 0, 1] and len(mdp.untried) == 7
    with pytest.raises(ValueError, match=r"row 1: The state 'worn' is not among .* 'worm'"):
        from_log(RUNS, 0.5, states=["new", "worm"])
    by_index = {"s": [1], "a": [0], "r": [1], "sp": [1]}
    assert from_log(by_index, 0.5, states="ab").counts.tolist() == [[0], [1]]
    assert from_log(by_index, 0.5, states=["1", "0"]).counts.tolist() == [[1], [0]]


def test_a_number_as_prior_adds_steps_to_every_state(float32):
    mdp = from_log(RUNS, 0.5, prior=0.5)
    np.testing.assert_allclose(mdp.T[0, 0], [2.5 / 4, 1.5 / 4])
    np.testing.assert_allclose(mdp.T[1, 1], [1.5 / 2, 0.5 / 2])
    np.testing.assert_allclose(np.diag(mdp.R), [3, -3], 1e-6)
    assert mdp.mask.tolist() == [[True, False], [False, True]] and mdp.counts.sum() == 4


def test_a_prior_model_is_worth_some_steps_but_opens_no_untried_pair(float32):
    mdp = from_log(RUNS, 0.5, prior=guess(), prior_weight=2)
    assert mdp.states == guess().states and mdp.terminal.tolist() == [False, False, True]
    np.testing.assert_allclose(mdp.T[1, 0], [1 / 5, 3 / 5, 1 / 5], 1e-6)
    np.testing.assert_allclose([mdp.R[1, 0], mdp.R[0, 1]], [(9 + 14) / 5, (-3 - 10) / 3], 1e-6)
    assert max(values(mdp).values()) < 10
    trusting = from_log(RUNS, 0.5, prior=guess(), offer_untried=True)
    assert values(trusting)["new"] == pytest.approx(198) and trusting.untried == mdp.untried


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"prior": -1}, "prior must be a number of steps"),
        ({"prior": "flat"}, "prior must be a number of steps"),
        ({"prior": 1, "offer_untried": True}, "need a prior that is a finite MDP"),
        ({"prior": guess, "prior_weight": np.nan}, "prior_weight must be"),
        ({"prior": guess, "states": ["a"]}, "leave those out"),
    ],
)
def test_a_bad_prior_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        from_log(RUNS, 0.5, **{k: v() if v is guess else v for k, v in keywords.items()})


def test_columns_of_fields_make_records(tmp_path):
    names = "state.cost", "state.on", "action", "reward", "Next State.On", "next_state.cost"
    log = log_of((1.5, True, 0, 1, False, 0.5), (0.5, False, 0, 2, True, 1.5), names=names)
    every = adm.models.Records(on=[False, True], cost=[0.5, 1.5])
    for form in log, as_file(log, tmp_path / "log.csv"):
        assert [(s.cost, s.on) for s in from_log(form, 0.5).states] == [(0.5, False), (1.5, True)]
        mdp = from_log(form, 0.5, states=every)
        assert mdp.states is every and mdp.counts.ravel().tolist() == [1, 0, 0, 1]
    with pytest.raises(ValueError, match="row 1: The state is missing"):
        from_log(log | {"state.on": [True, None]}, 0.5)


@pytest.mark.thorough
def test_a_million_rows_stay_sparse(float32):
    rng, n = np.random.default_rng(0), 10**6
    s, a = rng.integers(200_000, size=n), rng.integers(3, size=n)
    mdp = from_log({"s": s, "a": a, "r": np.full(n, 0.1), "sp": rng.permutation(s)}, 0.5)
    assert mdp.probs.size < 5 * n
    np.testing.assert_allclose(np.asarray(mdp.R)[np.asarray(mdp.mask)], 0.1, rtol=1e-6)
