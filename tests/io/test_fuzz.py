"""Whatever a file holds, reading gives a valid model or our own error with its place."""

import io
import json
import os
import random
import re
import traceback
from pathlib import Path

import numpy as np
import pytest

import admjax as adm
from admjax.io._adm.encoding import encode
from tests.io import test_bif, test_csv, test_dpomdp, test_nfg
from tests.io.sameness import forged
from tests.io.test_cassandra import random_file
from tests.io.test_round_trip import NOTED

# FUZZ_SEED gives another campaign.
SEED = int(os.environ.get("FUZZ_SEED", 0))
ROUNDS = pytest.mark.parametrize("rounds", [250, pytest.param(5000, marks=pytest.mark.slow)])

NUMBERS = (
    "0 1 2 3 -1 -0 0.5 .5 1. 1e-400 1e39 1e308 -1e308 1e999 1000000000 nan inf 1_0 0x1 ² ٣ 1/0"
)
ANY = [*NUMBERS.split(), "9" * 19, "9" * 5000, "0" * 5000 + "2", "", "\n", " ", "\0", "\ufeff", "é"]
ANY += [*"\"'\\#:*,;|{}()[]+-\r\t\x0c\x85\u2028", "true", "null", "[]", '{"set": []}', '"a"', "NaN"]
CASSANDRA = (
    "discount: values: cost states: actions: observations: start: start include exclude: T: "
)
CASSANDRA += (
    'O: R: uniform identity reset agents: a go "terminal" "dense" "state" "cell" "numbered"'
)
WORDS = {
    ".pomdp": CASSANDRA,
    ".mdp": CASSANDRA,
    ".dpomdp": CASSANDRA,
    ".nfg": r'NFG R D "" \" \"gamma\" \"horizon\" \"player\" 1/3',
    ".bif": 'network variable type discrete probability table default property /* */ // A "value"',
    ".csv": "state action next_state probability reward sep= Total % $ high 1,234 1.234 (3) 1/4",
}
TOKEN = re.compile(r"[\w.-]+|\s+|.")


def valid_texts(suffix, folder):
    """Files that use every part of a grammar, and one with notes."""
    P, rng = adm.problems, np.random.default_rng(0)
    maze = adm.models.from_grid("S.G", 0.9)
    texts, model = {
        ".pomdp": lambda: ([random_file(rng, True)[0]], adm.replace(P.tiger(), states=[1, "a b"])),
        ".mdp": lambda: ([random_file(rng, False)[0], NOTED], adm.models.to_sparse(maze)),
        ".dpomdp": lambda: ([test_dpomdp.TEXT] * 3, adm.replace(P.lost_hiker(), horizon=2)),
        ".nfg": lambda: (
            [test_nfg.PAYOFFS, test_nfg.OUTCOMES],
            adm.SimpleGame(np.ones((2, 1, 2)), actions=[None, [(), "é"]], horizon=2),
        ),
        ".bif": lambda: (
            list(test_bif.DIALECTS.values())[:8:2],
            adm.BayesNet({1: [0]}, {0: [0.5, 0.5], 1: np.eye(2)}, {0: ["<", 2]}),
        ),
        ".csv": lambda: (list(test_csv.SAME_MODEL.values()), None),
    }[suffix]()
    if model is None:
        return texts
    adm.save(path := folder / f"seed{suffix}", model)
    return [*texts, path.read_text()]


def mutated(rng, text, words):
    """A few edits by character, token or line; or else the start of the file and then junk."""
    if rng.random() < 0.1:
        junk = rng.choices([*words, *TOKEN.findall(text)], k=rng.randrange(30))
        return text[: rng.randrange(len(text))] + " ".join(junk)
    for _ in range(rng.choice([1, 1, 2, 4])):
        parts = rng.choice([list, TOKEN.findall, TOKEN.findall, re.compile(".*\n?").findall])(text)
        if not parts:
            break
        at, other = rng.randrange(len(parts)), rng.randrange(len(parts))
        numbers = [index for index, part in enumerate(parts) if part[:1].isdigit()]
        match rng.randrange(6):
            case 0:
                del parts[at]
            case 1:
                parts.insert(at, parts[other])
            case 2:
                parts[at], parts[other] = parts[other], parts[at]
            case 3:
                parts.insert(at, rng.choice(words) + rng.choice(["", " "]))
            case 4 if numbers:
                parts[rng.choice(numbers)] = rng.choice(NUMBERS.split())
            case _:
                parts[at] = rng.choice(words)
        text = "".join(parts)
    return text


def outcome(path):
    """The value in a file, or its error once that has proved to be one that admjax raised."""
    try:
        return adm.load(path)
    except ValueError as error:
        origin = traceback.extract_tb(error.__context__.__traceback__)[-1]
        assert Path(adm.__file__).parent in Path(origin.filename).parents, error
        assert origin.line.startswith("raise"), error
        assert str(error).startswith(f"{path}: ")
        return error


@ROUNDS
@pytest.mark.parametrize("suffix", WORDS)
def test_text(tmp_path, suffix, rounds):
    rng, path, loaded = random.Random(SEED), tmp_path / f"m{suffix}", 0
    texts, words = valid_texts(suffix, tmp_path), WORDS[suffix].split() * 3 + ANY
    for _ in range(rounds):
        content = mutated(rng, rng.choice(texts), words).encode()
        path.write_bytes(content.replace(b"e", b"\xe9", rng.random() < 0.01))
        if isinstance(found := outcome(path), ValueError):
            line = re.match(r"lines? (\d+)", str(found).removeprefix(f"{path}: "))
            assert line and 1 <= int(line[1]) <= len(content.splitlines()) + 1, found
        else:
            loaded += 1
            assert not adm.check(found).errors
    assert 0.03 < loaded / rounds < 0.7


def odd_array(rng, array):
    """An array of another type, shape or content."""
    array = np.array(array)
    match rng.randrange(4):
        case 0:
            dtype = rng.choice(
                [
                    "?",
                    "i1",
                    "u1",
                    "u8",
                    ">i4",
                    "f2",
                    "f4",
                    ">f8",
                    "g",
                    "c8",
                    "U3",
                    "S3",
                    "V8",
                    "M8[s]",
                    "m8[s]",
                    "i4,i4",
                ]
            )
            return np.ones(array.shape, "u1").astype(dtype)
        case 1:
            return np.resize(array, [rng.randrange(4) for _ in range(rng.randrange(5))])
        case 2 if array.size:
            array = np.ones(array.shape) if array.dtype.kind not in "biuf" else array.astype(float)
            array.flat[rng.randrange(array.size)] = rng.choice([np.nan, np.inf, -1, 0.5, 1e308, 9])
            return array
    return array.T


@ROUNDS
def test_archives(tmp_path, rounds):
    rng, path, loaded = random.Random(SEED), tmp_path / "m.npz", 0
    shared = {"gamma": 0.5, "start": [1, 0], "terminal": [0, 1], "mask": [[1], [1]], "horizon": 3}
    shared |= {"states": ["a", "b"], "actions": [(0, 1)], "R": [[1.0], [2.0]]}
    probs = [[[0.5, 0.5]], [[0, 1]]]
    for _ in range(rounds):
        arrays = shared | rng.choice([{"T": probs}, {"probs": probs, "successors": [[[0, 1]]] * 2}])
        for key in rng.sample(list(arrays), rng.choice([0, 1, 1, 2])):
            arrays[key] = odd_array(rng, arrays[key])
        rng.choice([np.savez, np.savez_compressed])(buffer := io.BytesIO(), **arrays)
        content = bytearray(buffer.getvalue())
        if rng.random() < 0.3:
            content[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(content)
        if not isinstance(found := outcome(path), ValueError):
            loaded += 1
            assert not adm.check(found).errors
    assert 0.1 < loaded / rounds < 0.8


@ROUNDS
def test_saved_work_whose_checksum_matches(tmp_path, rounds, key):
    rng, path, loaded = random.Random(SEED), tmp_path / "m.adm", 0
    plain = {
        1: (np.inf, frozenset([2]), np.dtype("int8"), np.float32(1), np.ones(2), key, range(2))
    }
    trees = [encode(value) for value in (plain, adm.problems.tiger(), adm.rl.QLearning())]
    tags = "float array numpy scalar key impl tuple frozenset labels range keys values dtype "
    tags += "structure function type fields children weak admjax.core.Step admjax.rl.x optax.x O ,"
    atoms = [*tags.split(), None, True, 0, 1, -1, 10**30, 0.5, [], {}, [0, 1, 0], [[]]]

    def changed(node):
        if isinstance(node, list | dict) and node and rng.random() < 0.85:
            at = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            node = node.copy()
            node[at] = changed(node[at])
            return node
        return rng.choice(
            [rng.choice(atoms), {rng.choice(tags.split()): rng.choice([node, *atoms])}]
        )

    for _ in range(rounds):
        tree, arrays = rng.choice(trees)
        forged(path, json.dumps(changed(tree)), rng.choice([arrays, arrays[::-1]]))
        if rng.random() < 0.3:  # the header, which the checksum does not protect from parsing
            content = path.read_bytes()
            end = 8 + int.from_bytes(content[:8], "little")
            words = [
                "F8_E5M2",
                "F8_E4M3",
                "BF16",
                "BOOL",
                "C64",
                "F4",
                "U8",
                "0",
                "[0,9999999999999999999]",
            ]
            header = mutated(rng, content[8:end].decode(), words).encode()
            path.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])
        loaded += not isinstance(outcome(path), ValueError)
    assert 0.03 < loaded / rounds < 0.7
