"""Expectation-maximisation: single steps against enumeration, and summits against the slope."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import admjax as adm
from admjax.filters import fit, smooth
from tests.filters.hindsight import expected_counts, linear_logs, linear_model, paths, random_pomdp

ACTIONS = [[0, 1, 1, 0, 1], [1], [], [0, 0, 1]]
READINGS = [[2, None, 0, 1, 1], [0], [], [None, 2, 2]]
LOGS = {"actions": ACTIONS, "observations": READINGS}
ONE_STEP = {"max_iterations": 1, "throw": False}
CYCLE = {"actions": [[0] * 60] * 3, "observations": [[0, 0, 1] * 20] * 3}


def normalized(counts, unused):
    counts = np.where(counts.any(-1, keepdims=True), counts, unused)
    return counts / counts.sum(-1, keepdims=True)


def assert_one_step(guess, found, pseudocount=0, tolerance=1e-12, terminated=(False,) * 4):
    counts = expected_counts(guess, ACTIONS, READINGS, terminated)
    for name, count in zip(("T", "O", "start"), counts, strict=True):
        expected = normalized(count + pseudocount, getattr(guess, name))
        assert_allclose(getattr(found.model, name), expected, 0, tolerance)
    for model, value in zip((guess, found.model), found.history, strict=True):
        chances = [
            paths(model, *log).sum() for log in zip(ACTIONS, READINGS, terminated, strict=True)
        ]
        assert_allclose(value, np.log(chances).sum(), 10 * tolerance)


@pytest.mark.parametrize("pseudocount", [0, 0.5])
def test_an_iteration_normalises_the_expected_counts(pseudocount):
    guess = random_pomdp(0)
    found = fit(guess, **LOGS, **ONE_STEP, pseudocount=pseudocount)
    assert_one_step(guess, found, pseudocount)
    assert found.iterations == 1 and not found.converged


ENDS = [True, True, False, False]


def test_an_iteration_counts_how_each_log_ended():
    guess = random_pomdp(0, terminal=[False, False, True])
    found = fit(guess, **LOGS, terminated=ENDS, **ONE_STEP)
    assert_one_step(guess, found, terminated=ENDS)
    padded = {name: [(row + [0] * 5)[:5] for row in rows] for name, rows in LOGS.items()}
    same = fit(guess, **padded, lengths=[5, 1, 0, 3], terminated=ENDS, **ONE_STEP)
    assert_array_equal(same.history, found.history)
    with pytest.raises(ValueError, match="needs terminated="):
        fit(guess, **padded)
    with pytest.raises(ValueError, match=r"padding.*lengths=logs\.lengths"):
        fit(guess, **padded, terminated=ENDS)
    with pytest.raises(ValueError, match="padding"):
        fit(random_pomdp(0, horizon=3), **padded)


@pytest.mark.thorough
def test_a_hidden_chance_of_ending_is_learned_from_padded_rollouts(key):
    def pump(wear, failure):
        T = [
            [[1 - wear, wear, 0], [1, 0, 0]],
            [[0, 1 - failure, failure], [1, 0, 0]],
            np.eye(3)[[2, 2]],
        ]
        O, ends = [[[0.85, 0.15], [0.2, 0.8], [0.2, 0.8]]] * 2, [False, False, True]
        return adm.DiscretePOMDP(
            T, np.eye(3, 2), O, 0.9, start=[0.9, 0, 0.1], terminal=ends, horizon=12
        )

    logs = adm.rollout(
        pump(0.1, 0.2), adm.RandomPolicy(), key=key, steps=20, episodes=4000, record=True
    )
    given = {name: getattr(logs, name) for name in (*LOGS, "lengths", "terminated")}
    found = fit(pump(0.3, 0.5), **given).model
    assert_allclose(found.T, pump(0.1, 0.2).T, atol=0.03)
    assert_allclose(found.start, [0.9, 0, 0.1], atol=0.02)


def test_logs_may_hold_labels_arrays_gaps_and_placeholders():
    guess = random_pomdp(0, actions=["wait", "go"], observations=["a", "b", ("c", 1)])
    expected = fit(guess, **LOGS, **ONE_STEP).history
    gaps = [np.array([-1 if o is None else o for o in each], int) for each in READINGS]
    forms = [
        [[o if o is None else guess.observations[o] for o in each] for each in READINGS],
        [np.array(each, float) for each in READINGS],
        [np.ma.masked_less(each, 0) for each in gaps],
        [np.append(1, each) for each in gaps],
        gaps,
    ]
    actions = [[guess.actions[a] for a in each] for each in ACTIONS]
    for form in forms:
        assert_allclose(
            fit(guess, actions=actions, observations=form, **ONE_STEP).history, expected
        )
    alone = fit(guess, actions=actions[0], observations=forms[0][0], **ONE_STEP)
    row = fit(guess, actions=np.array(ACTIONS[:1]), observations=gaps[0][None], **ONE_STEP)
    assert_array_equal(alone.history, row.history)


def test_fixed_entries_zeros_and_unused_rows_stay_from_every_start(key):
    T = np.array(random_pomdp(1).T)
    T[0, 0] = 0.5, 0.5, 0
    guess, known = adm.replace(random_pomdp(1), T=T), np.zeros(T.shape, bool)
    known[1, 0, 2] = True
    found = fit(guess, **CYCLE, fixed={"T": known, "start": True}, starts=5, key=key)
    assert found.model.T[0, 0, 2] == 0 and found.log_likelihood > np.max(found.by_start) - 0.1
    assert_allclose(found.model.T[1, 0, 2], T[1, 0, 2])
    assert_allclose(found.model.T[:, 1], T[:, 1])
    assert_array_equal(found.model.O[1], guess.O[1])
    assert_array_equal(found.model.start, guess.start)
    assert np.diff(found.history).min() > -1e-9 and np.ptp(found.by_start) > 0


def test_a_symmetric_guess_is_left():
    even = adm.DiscretePOMDP(np.ones((3, 2, 3)) / 3, np.eye(3, 2), np.ones((2, 3, 3)) / 3, 0.9)
    found = fit(even, **CYCLE)
    # Three states in a ring explain the readings with certainty.
    assert found.by_start[0] < -100 and found.log_likelihood > -1e-2


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"observations": [[2] * 5, [0], [], [0, "x", 0]]}, ValueError, "sequence 3.*'x'"),
        ({"observations": [[2] * 5, [0] * 3, [], [0] * 3]}, ValueError, "sequence 1, 1 actions"),
        ({"observations": READINGS[:2]}, ValueError, "2 sequences of observations, but 4"),
        ({"actions": [*ACTIONS[:3], [0, None, 0]]}, ValueError, "before reading 1 of sequence 3"),
        ({"actions": None}, ValueError, "needs actions="),
        ({"actions": [], "observations": []}, ValueError, "no observations"),
        ({"lengths": [5, 2, 0, 3]}, ValueError, "sequence 1 must be from 0 to its 1 actions"),
        ({"lengths": [5, 1]}, ValueError, "an integer for each sequence"),
        ({"terminated": [False]}, ValueError, r"Boolean array of shape \(4,\)"),
        ({"terminated": ENDS}, ValueError, "sequence 0 ended, but the model has no terminal"),
        ({"fixed": "Start"}, ValueError, "'start'"),
        ({"fixed": {"T": np.eye(3)}}, ValueError, "Boolean array of shape"),
        ({"starts": 2}, TypeError, "needs a key"),
        ({"max_iterations": 2}, RuntimeError, "still rising after 2"),
    ],
)
def test_a_mistake_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        fit(random_pomdp(0), **LOGS | changes)


def test_a_model_that_actions_move_needs_them():
    for call in fit, smooth:
        with pytest.raises(ValueError, match="Ta is not 0, so it needs actions="):
            call(linear_model(), observations=np.ones((3, 2)))


@pytest.mark.thorough
def test_data_that_the_guess_rules_out_is_named():
    O = np.array(random_pomdp(0).O)
    O[1] = 0.5, 0.5, 0
    with pytest.raises(RuntimeError, match="guess, reading 2 of sequence 3 is impossible"):
        fit(adm.replace(random_pomdp(0), O=O), **LOGS, throw=False)


@pytest.mark.thorough
def test_a_state_that_underflows_and_comes_back_is_counted():
    O = [[[1 - 1e-9, 1e-9, 0], [1e-9, 1 - 1e-9, 0], [0, 0, 1]]] * 2
    coins = adm.replace(random_pomdp(0), T=np.eye(3)[:, None].repeat(2, 1), O=O, start=None)
    tosses = np.repeat([0, 1, 0], [50, 101, 50])
    found = fit(coins, actions=0 * tosses, observations=tosses, fixed="O", **ONE_STEP)
    assert_allclose(found.model.start, [1e-9, 1 - 1e-9, 0], 1e-6)


@pytest.mark.thorough
def test_a_sparse_model_stays_sparse():
    dense = random_pomdp(2)
    # Each row lists its last state twice.
    reached, probs = np.tile([2, 0, 1, 2], (3, 2, 1)), np.array(dense.T)[..., [2, 0, 1, 2]]
    probs *= np.array([0.4, 1, 1, 0.6])
    mdp = adm.SparseMDP(reached, probs, dense.R, 0.9, start=dense.start)
    sparse = adm.DiscretePOMDP(mdp=mdp, O=dense.O)
    found = fit(sparse, **LOGS, **ONE_STEP)
    assert isinstance(found.model.mdp, adm.SparseMDP)
    assert_one_step(dense, found)
    log = {"actions": ACTIONS[0], "observations": READINGS[0]}
    assert_array_equal(*(adm.filters.most_likely_path(each, **log) for each in (sparse, dense)))


def log_likelihood(model, logs):
    pairs = zip(logs["actions"], logs["observations"], strict=True)
    return sum(float(smooth(model, actions=a, observations=o).log_likelihood) for a, o in pairs)


def slopes(model, logs, name, step=1e-4):
    """Of the log-likelihood in each entry, by central differences."""
    part = np.asarray(getattr(model, name))
    changes = np.eye(part.size).reshape(-1, *part.shape) * step
    changes = (changes + changes.mT) / 2 if name.endswith("cov") else changes
    ends = [adm.replace(model, **{name: part + sign * c}) for c in changes for sign in (1, -1)]
    values = np.array([log_likelihood(each, logs) for each in ends])
    return ((values[::2] - values[1::2]) / (2 * step)).reshape(part.shape)


LENGTHS = [90, 1, 0, 40, *[8] * 12]
ROUGH = {"Ts": 0.5, "Os": 1, "noise_cov": 1, "observation_cov": 1, "start_mean": 0, "start_cov": 1}
ROUGH["Ta"] = [[0], [0]]


@pytest.mark.thorough
def test_a_linear_fit_ends_where_the_likelihood_is_level(tmp_path):
    logs = linear_logs(linear_model(), LENGTHS)
    found = fit(linear_model(**ROUGH), **logs, tol=1e-12)
    assert np.diff(found.history).min() > -1e-8
    assert_allclose(found.log_likelihood, log_likelihood(found.model, logs))
    assert found.log_likelihood > log_likelihood(linear_model(), logs)
    for name in ROUGH:
        assert_allclose(slopes(found.model, logs, name), 0, atol=2e-2, err_msg=name)
    adm.save(tmp_path / "fit.adm", found)
    assert_array_equal(adm.load(tmp_path / "fit.adm").model.Ts, found.model.Ts)


@pytest.mark.thorough
def test_a_linear_fit_is_level_in_the_entries_that_are_free():
    logs, guess = linear_logs(linear_model(), LENGTHS), linear_model(observation_cov=1)
    fixed = {"Ts": np.tri(2, k=-1, dtype=bool), "observation_cov": ~np.eye(2, dtype=bool)}
    found = fit(guess, **logs, fixed=fixed | {"Os": True, "start_cov": True}, tol=1e-12)
    assert np.diff(found.history).min() > -1e-8
    assert_array_equal(found.model.Os, guess.Os)
    for name, mask in fixed.items():
        assert_array_equal(getattr(found.model, name)[mask], getattr(guess, name)[mask])
        assert_allclose(slopes(found.model, logs, name)[~mask], 0, atol=2e-2)
    with pytest.raises(ValueError, match="whole blocks"):
        fit(linear_model(), **logs, fixed=fixed)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("units", "fixed"),
    [
        ((1e-6, 1e-6), "Os"),
        ((1e7, 1e7), "Os"),
        ((1e-5, 1e4), "Os"),
        ((1e-3, 1e4), ()),
        ((1e-4, 1e-4), "noise_cov"),
    ],
)
def test_the_units_of_the_readings_do_not_matter(units, fixed):
    logs, guess = linear_logs(linear_model(), LENGTHS), linear_model(**ROUGH | {"Ta": [[1], [1]]})
    expected = fit(guess, **logs, fixed=fixed).log_likelihood
    expected -= (~np.isnan(np.vstack(logs["observations"])) @ np.log(units)).sum()
    logs["observations"] = [each * units for each in logs["observations"]]
    found = fit(guess, **logs, fixed=fixed)
    assert_allclose([found.log_likelihood, found.by_start[0]], expected, atol=0.1)


@pytest.mark.thorough
def test_readings_far_from_the_origin_and_from_the_guess():
    walk = linear_model(Ts=1, Os=1)
    logs, fixed = linear_logs(walk, [200]), ["Ts", "Os"]
    near = fit(walk, **logs, fixed=fixed)
    far = fit(walk, **logs | {"observations": logs["observations"][0][None] + 1e7}, fixed=fixed)
    assert_allclose(far.log_likelihood, near.log_likelihood, atol=0.02)
    assert_allclose(far.model.noise_cov, near.model.noise_cov, atol=0.01)


@pytest.mark.thorough
def test_a_state_that_the_guess_never_shows_is_brought_in():
    logs = linear_logs(linear_model(), LENGTHS) | {"actions": None}
    found = fit(linear_model(**ROUGH | {"Os": [[1, 0], [1, 0]]}), **logs)
    assert found.by_start[0] < found.log_likelihood - 10
    still = linear_model(Ta=ROUGH["Ta"])
    assert_allclose(found.log_likelihood, fit(still, **logs).log_likelihood, atol=0.1)


@pytest.mark.thorough
@pytest.mark.parametrize("second", [lambda o: o, lambda o: 0 * o + 3, lambda o: 0 * o])
def test_a_collapsing_sensor_is_named(second):
    [actions], [seen] = linear_logs(linear_model(), [200], missing=0).values()
    logs = {"actions": actions, "observations": np.c_[seen[:, 0], second(seen[:, 0])]}
    with pytest.raises(RuntimeError, match="observation_cov collapses at entry 1"):
        fit(linear_model(), **logs)
    assert not fit(linear_model(), **logs, throw=False).converged


@pytest.mark.thorough
def test_one_sequence_with_exact_sensors_and_a_first_reading_has_a_summit():
    truth = linear_model(observation_cov=1e-6, observes_start=True)
    [actions], [seen] = linear_logs(truth, [200]).values()
    logs = {"actions": [actions[1:]], "observations": [seen]}
    found = fit(linear_model(**ROUGH, observes_start=True), **logs)
    assert found.log_likelihood > log_likelihood(truth, logs)
    assert_array_equal(found.model.start_cov, found.model.noise_cov)


@pytest.mark.thorough
def test_a_traced_fit_in_float32_makes_the_same_step(float32):
    guess = random_pomdp(0)
    found = jax.jit(lambda guess: fit(guess, **LOGS, **ONE_STEP))(guess)
    assert found.model.T.dtype == jnp.float32
    assert_one_step(guess, found, tolerance=1e-6)
