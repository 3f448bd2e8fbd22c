from collections import namedtuple
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import admjax as adm
from admjax.validation import off_policy_value

pytestmark = pytest.mark.usefixtures("float32")

METHODS = "doubly_robust", "importance_sampling", "maximum_likelihood"
GAMMA, S, A = 0.9, 4, 2


class World(NamedTuple):
    """A random MDP, a logger and a policy that it follows with chance `overlap`."""

    seed: int = 0
    episodes: int = 200
    horizon: int = 8
    overlap: float = 0.5
    ending: float = 0.0
    dropout: float = 0.0

    def tables(self):
        rng = np.random.default_rng(self.seed)
        T, R = rng.dirichlet(np.full(S, 2.0), (S, A)), rng.normal(1, 1, (S, A, S))
        return T, R, rng.integers(A, size=S)

    def truth(self, plan=None):
        T, R, policy = self.tables()
        U = np.zeros(S)
        for table in reversed([np.eye(A)[policy]] * self.horizon if plan is None else plan):
            U = (table * (T * (R + GAMMA * (1 - self.ending) * U)).sum(-1)).sum(1)
        return U.mean()

    def log(self, seed, propensities=True):
        (T, R, policy), rng = self.tables(), np.random.default_rng([seed, self.seed])
        episodes, s, rows = np.arange(self.episodes), rng.integers(S, size=self.episodes), []
        for _ in range(self.horizon):
            agrees, ends, leaves = rng.random((3, len(s))) < [
                [self.overlap],
                [self.ending],
                [self.dropout],
            ]
            a, chance = policy[s] ^ ~agrees, np.where(agrees, self.overlap, 1 - self.overlap)
            reached = (T[s, a].cumsum(1)[:, :-1] < rng.random((len(s), 1))).sum(1)
            paid = R[s, a, reached] + 0.5 * rng.normal(size=len(s))
            rows.append((episodes, s, a, paid, reached, ends, chance))
            episodes, s = episodes[~ends & ~leaves], reached[~ends & ~leaves]
        names = "episode", "state", "action", "reward", "next_state", "terminated", "propensity"
        columns = map(np.concatenate, zip(*rows, strict=True))
        return dict(zip(names[: 6 + propensities], columns, strict=False))

    def estimate(self, log, policy=None, **keywords):
        policy = self.tables()[2] if policy is None else policy
        return off_policy_value(log, policy, gamma=GAMMA, **{"horizon": self.horizon} | keywords)


def coverage(world, logs, method="doubly_robust", propensities=True):
    """The share of intervals that hold the truth, and the mean error over the claimed one."""
    found, truth = [], world.truth()
    for seed in range(logs):
        try:
            estimate = world.estimate(world.log(seed, propensities), method=method)
        except ValueError as error:
            assert "cannot support" in str(error)
            continue
        found.append(np.r_[estimate.value, estimate.standard_error, estimate.interval])
    values, errors, low, high = np.transpose(found)
    assert len(found) > logs / 2
    ratio = np.sqrt(np.mean((values - truth) ** 2) / np.mean(errors**2))
    return np.mean((low <= truth) & (truth <= high)), ratio


@pytest.mark.parametrize("method", METHODS)
def test_intervals_cover_and_are_not_idly_wide(method):
    covered, ratio = coverage(World(horizon=4, episodes=100, overlap=0.7), 60, method)
    assert covered >= 0.88 and 0.7 < ratio < 1.25


WORLDS = {
    "short log": World(1, episodes=12, horizon=4),
    "uneven weights": World(2, episodes=100, overlap=0.2),
    "endings and dropouts": World(3, episodes=100, overlap=0.7, ending=0.15, dropout=0.15),
}


@pytest.mark.thorough
@pytest.mark.parametrize("propensities", [True, False])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", WORLDS)
@pytest.mark.sweep
def test_intervals_cover_on_hard_logs(name, method, propensities):
    # Two and a half standard errors below 0.95.
    assert coverage(WORLDS[name], 120, method, propensities)[0] >= 0.9


def test_importance_sampling_is_the_weighted_sum_of_rewards():
    world = World(episodes=30, horizon=3)
    log, table = world.log(0), np.random.default_rng(0).dirichlet([3, 3], S)
    ratios = (table[log["state"], log["action"]] / log["propensity"]).reshape(3, -1).cumprod(0)
    expected = (GAMMA ** np.arange(3) @ (ratios * log["reward"].reshape(3, -1))).mean()
    found = world.estimate(log, table, method="importance_sampling")
    assert float(found.value) == pytest.approx(expected, 1e-5)


def test_every_method_finds_a_timed_random_policy_s_value():
    world = World(4, episodes=6000, horizon=3, ending=0.2, dropout=0.3)
    log, plan = world.log(0), np.random.default_rng(0).dirichlet([1, 1], (3, S))
    found = [world.estimate(log, adm.TimedPolicy(plan), method=method) for method in METHODS]
    for each in found:
        assert abs(each.value - world.truth(plan)) < 3.5 * each.standard_error < 0.2
    assert found[2].standard_error < found[0].standard_error < found[1].standard_error


def test_one_of_the_model_and_the_propensities_may_be_wrong():
    world = World(episodes=4000, horizon=3, overlap=0.7)
    log = world.log(0)
    log["propensity"] = np.full(len(log["state"]), 0.5)
    assert abs(world.estimate(log).value - world.truth()) < 0.15
    assert abs(world.estimate(log, method="importance_sampling").value - world.truth()) > 1

    # The logger sees the weather, which pays, and the log does not show it.
    rng = np.random.default_rng(0)
    sunny = rng.random(4000) < 0.5
    acts = rng.random(4000) < np.where(sunny, 0.8, 0.2)
    log = {"episode": np.arange(4000), "s": 0 * acts, "a": 1 * acts, "r": 1 * sunny, "sp": 0 * acts}
    log["propensity"] = np.where(acts == sunny, 0.8, 0.2)
    found = off_policy_value(log, [1], gamma=1, horizon=1)
    assert abs(found.value - 0.5) < 3.5 * found.standard_error < 0.1


def test_a_long_horizon_is_honest_and_the_fitted_model_stays_precise():
    world = World(episodes=50, horizon=60)
    log = world.log(0)
    robust, fitted = (world.estimate(log, method=method) for method in METHODS[::2])
    for each in robust, fitted:
        assert abs(each.value - world.truth()) < 3.5 * each.standard_error
    assert fitted.standard_error < 0.5


def test_labels_files_and_frames_give_one_answer(tmp_path):
    import pandas as pd
    import polars as pl

    world = World(episodes=40, horizon=3)
    log, (T, R, policy) = world.log(0), world.tables()
    states, actions = np.array(list("dcba")), np.array(["wait", "go"])
    named = log | {"action": actions[log["action"]]}
    named |= {name: states[log[name]] for name in ("state", "next_state")}
    named["step"] = np.arange(3).repeat(40)
    pd.DataFrame(named).sample(frac=1, random_state=0).to_csv(path := tmp_path / "log.csv")
    mdp = adm.DiscreteMDP(T, R, GAMMA, states=states, actions=actions)
    rule = dict(zip(states.tolist(), actions[policy].tolist(), strict=True))
    expected = world.estimate(log, method="maximum_likelihood").interval
    for arguments, model in [
        ((pd.DataFrame(named), rule), None),
        ((pl.DataFrame(named), {state: {action: 1} for state, action in rule.items()}), None),
        ((path, policy), mdp),
        ((log, np.eye(2)[policy]), mdp),
    ]:
        found = world.estimate(*arguments, model=model, method="maximum_likelihood")
        np.testing.assert_allclose(found.interval, expected, 1e-5)
    with pytest.raises(ValueError, match=r"no index of the policy's table\. Pass model="):
        world.estimate(named)


@pytest.mark.parametrize("form", ["actions", "random", "timed"])
@pytest.mark.parametrize("records", [False, True])
def test_a_solution_s_frame_is_a_policy_for_any_log(form, records, tmp_path):
    import pandas as pd

    world, rng = (
        World(episodes=200, horizon=3, ending=0.1 * (form == "random")),
        np.random.default_rng(0),
    )
    log = world.log(0)
    named = {name: x for name, x in log.items() if "state" not in name}
    named["action"] = np.array(["wait", "go"])[log["action"]]
    for name in "state", "next_state":
        fields = {f"{name}.U": log[name] // 2, f"{name}.wear": np.array(["y", "x"])[log[name] % 2]}
        named |= fields if records else {name: np.array(list("dcba"))[log[name]]}
    states = [(0, "x"), (1, "x"), (1, "y"), (0, "y")] if records else list("cabd")
    labels = list(map(namedtuple("State", "U wear")._make, states)) if records else states
    fitted = adm.models.from_log(named, GAMMA, states=labels, actions=["go", "wait"])
    tables = rng.integers(A, size=(3, fitted.n_states))
    if form != "timed":
        tables = rng.dirichlet([1, 1], fitted.n_states) if form == "random" else tables[0]
    solution = SimpleNamespace(policy=adm.TimedPolicy(tables) if form == "timed" else tables)

    # The same policy in the numbers of the first log.
    rows = [3, 0, 2, 1]
    plain = adm.TimedPolicy(1 - tables[:, rows]) if form == "timed" else 1 - tables[rows]
    expected = world.estimate(log, plain, method="maximum_likelihood").interval
    frames = [
        adm.models.to_frame(fitted, solution, library=x) for x in ("pandas", "polars", "dict")
    ]
    adm.save(path := tmp_path / "policy.csv", frames[0])
    for frame in (*frames, pd.read_csv(path)[::-1]):
        found = world.estimate(named, frame, method="maximum_likelihood")
        np.testing.assert_allclose(found.interval, expected, 1e-5)
    with pytest.raises(ValueError, match="more than one row for the state"):
        world.estimate(named, pd.concat(frames[:1] * 2))
    with pytest.raises(ValueError, match="no column named action"):
        world.estimate(named, frames[0].drop(columns="action"))


def chain(copies=30, **changes):
    """Two episodes from 0, repeated. State 2 is never met, and state 3 has only action 0."""
    rows = {"s": [0, 1, 0, 3], "a": [0, 1, 1, 0], "r": [1, 2, 3, 4], "sp": [1, 1, 3, 3]} | changes
    log = {name: cells * copies for name, cells in rows.items()}
    return log | {"episode": np.arange(4 * copies) // 2}


def test_only_what_the_policy_reaches_needs_support():
    assert off_policy_value(chain(), [0, 1, 1, 1], gamma=0.5, horizon=2).value == pytest.approx(2)
    assert off_policy_value(chain(), [1, 0, 1, 1], gamma=0.5, horizon=1).value == pytest.approx(3)
    with pytest.raises(ValueError, match=r"state 1 \(action 0\), state 3 \(action 7\)"):
        off_policy_value(chain(), {0: {0: 0.6, 1: 0.4}, 1: 0, 3: 7}, gamma=0.5, horizon=2)
    with pytest.raises(ValueError, match=r"state 1 \(it gives no action\)"):
        off_policy_value(chain(), {0: 0}, gamma=0.5, horizon=2)


def test_a_rare_state_with_no_support_widens_the_interval():
    rare = {"s": [0, 2], "a": [0, 0], "r": [1, -100], "sp": [2, 2], "episode": [-1, -1]}
    log = {name: [*cells, *rare[name]] for name, cells in chain(200).items()}
    found = off_policy_value(log, [0, 1, 1, 1], gamma=1, horizon=2)
    # One episode in 201 goes there, for one step, which may pay anything from -100 to 4.
    widening = found.value - found.interval[0] - 1.9659 * found.standard_error
    assert widening == pytest.approx(104 / 201, 1e-2)


def test_agreeing_episodes_do_not_claim_certainty():
    assert off_policy_value(chain(), [0, 1, 1, 1], gamma=0.5, horizon=2).standard_error > 0
    nothing = off_policy_value(chain(r=[0] * 4), [0, 1, 1, 1], gamma=0.5, horizon=2)
    assert nothing.standard_error == np.inf


def test_episodes_that_end_need_no_horizon():
    found = off_policy_value(chain(done=[0, 1, 0, 1]), {0: 1, 3: 0}, gamma=0.5)
    assert (found.value, found.truncated) == (5, 0)


@pytest.mark.parametrize(
    ("log", "keywords", "message"),
    [
        (chain(propensity=[1, 1, 0, 1]), {}, "row 2: The propensity 0 is not a probability"),
        (chain(propensity=[1, 25, 1, 1]), {}, "row 1: The propensity 25"),
        (chain(sp=[1, 1, 1, 3]), {}, "row 3: The state is 3, but the step before it led to 1"),
        (chain(done=[1, 0, 0, 0]), {}, "row 1: This step comes after its episode has ended"),
        (chain(count=[1, 2, 1, 1]), {}, "row 1: The count 2"),
        (chain(), {"horizon": 3}, "row 1: The longest episode stops here. Pass horizon=2"),
        (chain(), {"horizon": None}, "row 1: The episode breaks off"),
        (chain(1) | {"episode": [0, 0, 1, 2]}, {}, "row 2: The episode stops after 1 of 2"),
        (chain(1) | {"episode": [0] * 4}, {}, "two episodes or more"),
        (chain(done=[0, 1, 0, 0]), {}, "by the indices of the log's fitted model"),
        (chain(a=[1, 2, 2, 1], s=[0, 1, 0, 2], sp=[1, 1, 2, 3]), {}, "cannot support.*Pass model="),
        (chain(), {"method": "doubly robust"}, "Did you mean 'doubly_robust'"),
        (chain(), {"gamma": 2}, "gamma must be"),
    ],
)
def test_faults_are_named(log, keywords, message):
    with pytest.raises(ValueError, match=message):
        off_policy_value(log, [0, 1, 1, 1], **{"gamma": 0.5, "horizon": 2} | keywords)
