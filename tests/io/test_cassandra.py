import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from pomdp_reference import tree_q, wide_pomdp

import admjax as adm

P = adm.problems
PUBLIC = Path(os.environ.get("ADMJAX_MODELS", Path(__file__).parents[3] / "shared" / "models"))
EXPECTED = json.loads((PUBLIC / "expected.json").read_text())["files"] if PUBLIC.is_dir() else {}

HEAD = "discount: 0.9\nvalues: reward\nstates: a b c\nactions: go stay\n"
SEEN = HEAD + "observations: dim lit\n"
PLAIN = "T: * identity\nO: * uniform\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **keywords):
        path = tmp_path / "model.pomdp"
        path.write_bytes(text.encode())
        return adm.load(path, **keywords)

    return read


def expected_rewards(model):
    mdp = getattr(model, "mdp", model)
    probs = np.asarray(mdp.T if isinstance(mdp, adm.DiscreteMDP) else mdp.probs)
    if mdp.rewards.ndim == 3 and getattr(mdp, "overflow", None) is None:
        return (probs * np.asarray(mdp.rewards)).sum(-1) * ~np.asarray(mdp.terminal)[:, None]
    return np.asarray(mdp.rewards if mdp.rewards.ndim == 2 else mdp.R)


def assert_same(one, other, rtol=0.0):
    for name in ("T", "O", "start", "gamma"):
        np.testing.assert_allclose(getattr(one, name, 0), getattr(other, name, 0), rtol, 0)
    np.testing.assert_allclose(expected_rewards(one), expected_rewards(other), rtol + 1e-13, 1e-13)


def random_file(rng, observed):
    """Statements of every form, and the tables that assigning them in order gives."""
    labels = {"s": ["a", "b", "c"], "a": ["go", "stay"], "o": ["dim", "lit"]}
    axes = {"T": "ass", "O": "aso", "R": "asso"} if observed else {"T": "ass", "R": "ass"}
    tables = {name: np.zeros([len(labels[axis]) for axis in axes[name]]) for name in axes}
    start, lines = np.array([0.25, 0, 0.75]), []

    def state(name, head, body, values):
        words = [
            "*" if i is None else rng.choice([str(i), labels[x][i]])
            for x, i in zip(axes[name], head, strict=False)
        ]
        lines.append(f"{name}: {' : '.join(words)}\n{body}")
        tables[name][tuple(slice(None) if i is None else i for i in head)] = values

    for _ in range(25):
        name, free = rng.choice(list(axes)), rng.integers(3)
        shape = tables[name].shape
        head = [rng.integers(n) if rng.random() < 0.7 else None for n in shape[: len(shape) - free]]
        values = rng.integers(3, size=shape[len(head) :]) / 4 * (1 if name != "R" else -7)
        words = {"uniform": 1 / shape[-1]} if free and name != "R" else {}
        words |= {"reset": start} if (name, free) == ("T", 1) else {}
        words |= {"identity": np.eye(3)} if (name, free) == ("T", 2) else {}
        words[" ".join(map(str, values.ravel()))] = values
        word = rng.choice(list(words))
        state(name, head, word, words[word])
    for name in sorted(set(axes) - {"R"}):
        for row in np.ndindex(2, 3):
            if (rest := 1 - tables[name][row][1:].sum()) != tables[name][row][0]:
                state(name, [*row, 0], str(rest), rest)
    return (SEEN if observed else HEAD) + "start: 0.25 0 0.75\n" + "\n".join(lines), tables


@pytest.mark.parametrize("observed", [True, False])
def test_any_mix_of_statements_is_read_in_order(read, observed):
    for seed in range(40):
        text, tables = random_file(np.random.default_rng(seed), observed)
        model, paid = read(text), tables["R"]
        np.testing.assert_allclose(model.T, tables["T"].swapaxes(0, 1), atol=1e-15)
        assert isinstance(model, adm.DiscretePOMDP if observed else adm.DiscreteMDP)
        if observed:
            np.testing.assert_allclose(model.O, tables["O"], atol=1e-15)
            paid = (paid * tables["O"][:, None]).sum(-1)
        R = (tables["T"] * paid).sum(-1).T
        np.testing.assert_allclose(expected_rewards(model), R, atol=1e-14)


@pytest.mark.parametrize(("values", "sign"), [("reward", 1), ("cost", -1)])
def test_rewards_are_overridden_before_they_are_averaged(read, values, sign):
    model = read(
        f"values: {values} states: 2 actions: 1 observations: 2 T: 0 uniform O: 0 uniform\n"
        "R: * : * : * : * 1\nR: 0 : 0 : 1 : 1 9"
    )
    assert expected_rewards(model).tolist() == [[3 * sign], [sign]]
    assert (model.gamma.item(), model.states) == (1, range(2))


@pytest.mark.parametrize(
    ("line", "start"),
    [
        ("", [1 / 3] * 3),
        ("start: uniform", [1 / 3] * 3),
        ("start:\n0 1 0", [0, 1, 0]),
        ("start: 0.333333 0.333333 0.333333", [1 / 3] * 3),
        ("start: c", [0, 0, 1]),
        ("start: 1", [0, 1, 0]),
        ("start: a c", [0.5, 0, 0.5]),
        ("start include: a 1 a", [0.5, 0.5, 0]),
        ("start include : *", [1 / 3] * 3),
        ("start exclude: b", [0.5, 0, 0.5]),
    ],
)
def test_every_form_of_start_is_read_and_reset_returns_to_it(read, line, start):
    model = read(f"{SEEN}{line}\n{PLAIN}T: go : c reset")
    assert model.observations == ("dim", "lit")
    np.testing.assert_allclose(model.start, start)
    np.testing.assert_allclose(np.asarray(model.T)[2, 0], start)


def test_files_as_people_type_them_read_like_the_clean_one(read):
    clean = read(SEEN + PLAIN + "T: go : a 0 0.5 0.5\nR: go : * : * : * -10")
    typed = read(
        "\ufeff# caf\xe9: T: 1\r\nObservations : dim\tlit ACTIONS:go\r\nstay\r\n\r\n"
        "states: a b c#d\r"
        "Discount: 9e-1 values: Rewards t:*IDENTITY o:* Uniform T:go:a 0. .5 +5E-1 R:0:*:*:*- 10"
    )
    assert_same(clean, typed)
    assert (typed.states, typed.actions) == (clean.states, clean.actions)


def test_names_may_look_like_keywords_and_one_state_is_enough(read):
    model = read(
        "states: start T actions: L R observations: O start: T "
        "T: * identity O: R uniform O: L : * : O 1"
    )
    assert (model.states, model.actions, model.start.tolist()) == (
        ("start", "T"),
        ("L", "R"),
        [0, 1],
    )
    for start in ("0", "1", "1.0"):
        assert read(f"states: 1 actions: 1 start: {start} T: 0 1").start.tolist() == [1]


def test_keywords_override_the_file(read):
    model = read(SEEN + PLAIN, gamma=0.5, start="b", horizon=4, terminal=[0, 0, 1])
    assert (model.gamma.item(), model.horizon) == (0.5, 4)
    assert (model.start.tolist(), model.terminal.tolist()) == ([0, 1, 0], [False, False, True])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("T: go : a\n0.5 0.4 0", r"line 9: .* T at action 0 \('go'\), state 0 \('a'\) sum to 0.9,"),
        ("O: * : c : lit 1", r"line 8: .* O at action 0 \('go'\), next state 2 \('c'\) sum to 1.5"),
        ("T: go\n1 0 0\n0 1.5 -0.5\n0 0 1", "line 10: T has the probability 1.5"),
        ("T: go : a\n1 0\nR: * : * : * : * 1", "line 10: Expected number 3 of 3, but found 'R'"),
        ("T: go : a\n1 0", "line 9: Expected number 3 of 3, but the file ends"),
        ("T: go : a\n1 0 0 0", "line 9: .* too many numbers"),
        ("T: go : a : a 0,5", "line 8: .* found '0,5'. Write numbers like 0.25"),
        ("T: go : a : a nan", "line 8: Expected a number, but found 'nan'"),
        ("R: go : a : a : * 1_0", "line 8: Expected a number"),
        ("R: go : a : a : * 1e999", "line 8: The number '1e999' is too large"),
        ("T: Go identity", "line 8: There is no action 'Go'. Did you mean 'go'"),
        ("T: go : 3 uniform", "line 8: There is no state 3: they run from 0 to 2"),
        ("T: go : a identity", "line 8: Expected 'uniform', 'reset' or 3 numbers"),
        ("O: go identity", "line 8: Expected 'uniform' or 6 numbers"),
        ("T: go : a : a : * 1", "line 8: .* the form is T: action : state : next state"),
        ("start: a\nfluent 0: 1", "line 9: Expected a keyword, but found 'fluent'"),
        ("start: 1\nstray words\nT: go identity", "line 9: .* found 'stray'"),
        ("R: go 1", "line 8: Expected ':' and a state"),
        ("T go identity", "line 8: Expected ':' after 'T'"),
        ("discont: 1", "line 8: .* Did you mean 'discount'"),
        ("discount: 1.5", r"line 8: The discount must be in \[0, 1\]"),
        ("values: utility", "line 8: Expected 'reward' or 'cost'"),
        ("states: 3", "line 8: Declare the states once"),
        ("start: 0 0 0", "line 8: The probabilities in start sum to 0,"),
        ("start: 1.5\n-0.5 0", "line 9: start has the probability -0.5"),
        ("start exclude: a b c", "line 8: start excludes every state"),
        ("start: a\nstart: b", "line 9: The start is given twice"),
        ("start include:", "line 8: Expected the states"),
    ],
)
def test_a_bad_statement_is_named_with_its_line(read, body, message):
    with pytest.raises(ValueError, match=r"model\.pomdp: " + message):
        read(SEEN + PLAIN + body)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: There is no 'states:' line"),
        (HEAD + PLAIN, "line 6: There is no 'observations:' line"),
        (HEAD + "T: go identity", r"line 5: .* action 1 \('stay'\), .* No statement"),
        ("states: a b\na", "line 2: The states include 'a' twice"),
        ("states: a, b", "line 1: 'a,' cannot name one of the states"),
        ("states: 1 2 3", "line 1: '1' cannot name"),
        ("states: 0", "line 1: There cannot be '0' states"),
        ("states:\nactions: 2", "line 1: Expected the number of states"),
        ("states: 1000000000", "line 1: .* past the limit"),
        ("states: 20000\nactions: 1\nobservations: 20000", "line 3: .* past the limit"),
        ("states: 40000000 actions: 1", "line 1: .* state 0 sum to 0"),
        ("states: 40000000 actions: 1\nT: 0 uniform", "line 2: .* past the limit"),
        ("states: 40000000 actions: 1 observations: 1\nT: 0 identity", "line 2: .* in O at"),
        ("states: 40000000 actions: 1\nT: 0\n1 0", "line 3: Expected number 3 of"),
    ],
)
def test_a_bad_preamble_is_refused_before_anything_large_is_made(read, text, message):
    read(HEAD + "T: * identity")  # imports are not the file's doing
    tracemalloc.start()
    with pytest.raises(ValueError, match=message):
        read(text)
    assert tracemalloc.get_traced_memory()[1] < 10**7
    tracemalloc.stop()


def test_a_large_sparse_file_stays_sparse(read):
    model = read(
        "states: 30000 actions: 2 observations: 2 T: * : * : * 0 T: * identity T: 1 : 7 uniform\n"
        "O: * uniform R: * : * : 9 : 1 6"
    )
    assert model.mdp.probs.shape == (30000, 2, 1)
    assert model.mdp.overflow.width == 29999
    assert np.asarray(model.mdp.rewards)[9].tolist() == [[3], [3]]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("baby.pomdp", P.crying_baby),
        ("machine.pomdp.gz", P.machine_replacement),
        ("rocks.pomdp", lambda: P.rock_sample(2, 2)),
        ("wide.pomdp", wide_pomdp),
        ("hex.mdp", P.hex_world),
        ("drone.mdp", P.delivery_drone),
        ("twice.mdp", lambda: adm.SparseMDP([[[0, 0]]], [[[0.25, 0.75]]], [[[1e-30, 1e-30]]], 0.5)),
    ],
)
def test_what_is_written_reads_back(tmp_path, name, make):
    model = make()
    adm.save(tmp_path / name, model)
    again = adm.load(tmp_path / name)
    assert_same(model, again)
    assert (again.states, again.actions) == (model.states, model.actions)


def test_float32_is_written_with_its_own_digits(tmp_path, float32):
    adm.save(path := tmp_path / "tiger.pomdp", P.tiger())
    assert "O: listen : tiger-left : left 0.85\n" in path.read_text()
    assert_same(adm.load(path), P.tiger())


def test_what_the_formats_cannot_hold_is_refused(tmp_path):
    class Generous(adm.DiscreteMDP):
        def final_reward(self, state):
            return 1.0

    class Endless(adm.DiscreteMDP):
        def is_terminal(self, state):
            return False

    drone, gamble = P.delivery_drone(), adm.SparseMDP([[[0, 0]]], [[[0.5, 0.5]]], [[[0, 4]]], 0.5)
    for name, value, error, message in [
        ("x.pomdp", drone, TypeError, "use .mdp"),
        ("x.mdp", P.tiger(), TypeError, "Use .pomdp"),
        ("x.alpha", P.tiger(), TypeError, "Solution, Bound or AlphaVectorPolicy"),
        ("x.mdp", gamble, ValueError, "one reward for each next state.* state 0, action 0"),
        ("x.mdp", Generous([[[1.0]]], [[0]], 0.5, horizon=2), ValueError, "no final_reward"),
        ("x.mdp", Endless([[[1.0]]], [[0]], 0.5), ValueError, "rules of its own"),
        ("x.mdp", adm.replace(drone, states=[b"a", "b"]), ValueError, "b'a' would not read back"),
        ("x.mdp", adm.replace(drone, states=[np.nan, 1]), ValueError, "nan would not read back"),
        ("x.txt", drone, ValueError, "does not write .txt files, only .adm, .csv"),
        ("x.npz", drone, ValueError, "does not write .npz"),
        ("x.adm.gz", drone, ValueError, "Only a text format"),
        ("x.mdp", adm.replace(drone, mask=[[1, 1], [0, 1]]), ValueError, r"state 1 \('low'\)"),
    ]:
        with pytest.raises(error, match=message):
            adm.save(tmp_path / name, value)
    assert not list(tmp_path.iterdir())


def test_alpha_vectors_are_written_with_their_actions(tmp_path):
    policy = adm.pomdps.AlphaVectorPolicy(P.tiger(), [[1, -2.5], [1e-7, 0]], [2, 0])
    adm.save(tmp_path / "tiger.alpha", policy)
    assert (tmp_path / "tiger.alpha").read_text() == "2\n1.0 -2.5\n\n0\n0.0000001 0.0\n\n"


@pytest.mark.parametrize("name", [name for name in EXPECTED if name.startswith("pomdp/")])
def test_public_files_match_their_reference_values(name, tmp_path):
    if "invalid" in name:
        with pytest.raises(ValueError, match=r"line 80: .* \('paint'\), .* \('TERM'\) sum to 2"):
            adm.load(PUBLIC / name)
        return
    model, expected = adm.load(PUBLIC / name), EXPECTED[name]
    R, is_pomdp = expected_rewards(model), isinstance(model, adm.DiscretePOMDP)
    found = {
        "states": model.n_states,
        "actions": model.n_actions,
        "observations": model.n_observations if is_pomdp else None,
        "discount": model.gamma.item(),
        "T_nonzeros": np.count_nonzero(model.T),
        "O_nonzeros": np.count_nonzero(model.O) if is_pomdp else None,
        "start_support": np.count_nonzero(model.start),
        "R_sum": R.sum(),
        "R_min": R.min(),
        "R_max": R.max(),
    }
    assert found == pytest.approx({key: (expected | expected["parse_check"])[key] for key in found})
    if is_pomdp and model.n_states < 100:
        dense = adm.replace(model, R=R)
        for horizon, value in list(expected["numpy"]["finite_horizon"].items())[:3]:
            assert tree_q(dense, model.start, int(horizon)).max() == pytest.approx(value, abs=1e-8)
    adm.save(path := tmp_path / Path(name).name, model)
    assert_same(adm.load(path), model)


@pytest.mark.parametrize(
    "row",
    ["T: go : a : b : 0.5\nT: go : a : a : 0.5", "T: go : a :\n0.5 0.5 0", "T: go : a : .5 .5 0"],
)
def test_a_colon_may_come_before_the_numbers(read, row):
    model = read(SEEN + f"T: * : identity\nO: * : uniform\n{row}\nR: go : b : * : * : 3")
    np.testing.assert_allclose(model.T[0, 0], [0.5, 0.5, 0])
    assert model.R[:, 0].tolist() == [0, 3, 0]
    whole = read(HEAD + "T: * identity\nT: go : a :\n0 0 1")
    assert whole.T[0, 0].tolist() == [0, 0, 1]


def test_an_mdp_may_keep_a_wildcard_for_the_observation(read):
    model = read(HEAD + "T: * identity\nR: go : b : * : * 3\nR: stay : c : c : * : -1")
    assert model.R.tolist() == [[0, 0], [3, 0], [0, -1]]
    with pytest.raises(ValueError, match=r"line 6: .* the form is R"):
        read(HEAD + "T: * identity\nR: go : b : * : 0 3")


@pytest.mark.parametrize("declared", ["2", "dim lit"])
def test_an_unknown_statement_is_no_part_of_the_list_above_it(read, declared):
    with pytest.raises(ValueError, match="line 6: Expected a keyword, but found 'fluent'"):
        read(HEAD + f"observations: {declared}\nfluent 0: 1\n" + PLAIN)
