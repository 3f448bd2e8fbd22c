"""Small files that ask for much are refused before anything large is made."""

import gzip
import json
import tracemalloc
import zipfile

import numpy as np
import pytest

import admjax as adm
from admjax.io._adm.encoding import encode
from tests.io.sameness import forged

BILLION = 10**9
TEAM = "agents: {} discount: 1 states: {}\nactions:\n{}\n1\nobservations:\n{}\n1\n"
GAME = 'NFG 1 R "" {{ {} }} {{ {} }} 1 2'


def family(parents, labels="a b", size=2):
    names = [f"v{index}" for index in range(parents + 1)]
    kind = f"type discrete [{size}] {{ {labels} }};"
    variables = "".join(f"variable {name} {{ {kind} }}\n" for name in names)
    return f"{variables}probability ({' '.join(names)}) {{ default 1 0; }}"


def text(content):
    return lambda path: path.write_text(content)


def archive(key, shape=None, content=b"", compression=zipfile.ZIP_DEFLATED):
    """A valid model, but for one member."""

    def write(path):
        arrays = {"T": np.ones((1, 1, 1)), "R": np.ones((1, 1))}
        np.savez(path, **{name: array for name, array in arrays.items() if name != key})
        with zipfile.ZipFile(path, "a", compression) as file, file.open(f"{key}.npy", "w") as out:
            if shape is not None:
                header = {"descr": "|u1", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(out, header)
            out.write(content)

    return write


def header(entry, length=None):
    metadata = {"format": "admjax", "version": "1", "sha256": ""}
    content = json.dumps({"__metadata__": metadata, "tree": entry}).encode()
    return lambda path: path.write_bytes((length or len(content)).to_bytes(8, "little") + content)


def tensor(dtype, shape, size):
    return {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}


def more_states(path):
    tree, arrays = encode(adm.problems.delivery_drone())
    tree["fields"]["states"] = {"range": [0, BILLION, 1]}
    forged(path, json.dumps(tree), arrays)


LONG, LIMIT = 10**5, "past the limit"
CASES = {
    "states.mdp": (text(f"states: {BILLION}"), LIMIT),
    "actions.mdp": (text(f"states: 1 actions: {BILLION}"), LIMIT),
    "observations.pomdp": (text(f"states: 1 actions: 1 observations: {BILLION}"), LIMIT),
    "wildcards.mdp": (text("states: 7000 actions: 1 T: * : * : * 1"), "sum to 7000"),
    "one row.mdp": (text("states: 49000000 actions: 1 T: 0 : 0 uniform"), "sum to 0"),
    "dense.mdp": (text('# admjax: ["dense", true]\nstates: 9999 actions: 1 T: 0 identity'), LIMIT),
    "agents.dpomdp": (text(TEAM.format(BILLION, 1, 1, 1)), LIMIT),
    "states.dpomdp": (text(TEAM.format(2, BILLION, 1, 1)), LIMIT),
    "actions.dpomdp": (text(TEAM.format(2, 1, BILLION, 1)), LIMIT),
    "observations.dpomdp": (text(TEAM.format(2, 1, 1, BILLION)), LIMIT),
    "no tables.dpomdp": (text(TEAM.format(2, 7000, 1, 1)), "sum to 0"),
    "no sensor.dpomdp": (text(TEAM.format(2, 7000, 1, 1) + "T: * : uniform"), "in O .* sum to 0"),
    "actions.nfg": (text(GAME.format('"a" "b"', f"{BILLION} {BILLION}")), "the file has 2"),
    "players.nfg": (text(GAME.format('"a" ' * 10**4, 1)), LIMIT),
    "values.bif": (text(family(0, size=BILLION)), "needs 1000000000 different labels"),
    "parents.bif": (text(family(29)), LIMIT),
    "axes.bif": (text(family(99, "a", 1)), "99 parents are past the limit"),
    "no roots.bif": (text(family(25)), "'v1' has no probability block"),
    "pairs.csv": (text("".join(f"{i},{i},0,1,0\n" for i in range(10_001))), LIMIT),
    "states.npz": (archive("T", (BILLION, 1, BILLION)), LIMIT),
    "labels.npz": (archive("states", (2 * 10**8,)), "must be a list of 1 labels"),
    "parts.npz": (archive("states", (1, 2 * 10**8)), "must be a list of 1 labels"),
    "start.npz": (archive("start", (2 * 10**8,)), "start must have shape"),
    "header.npz": (archive("T", None, b"\x93NUMPY\2\0\0\0\0\x7f" + bytes(2**25)), "damaged"),
    "bzip2.npz": (archive("T", (1, 1, 1), bytes(99), zipfile.ZIP_BZIP2), "not compressed as"),
    "header.adm": (header({}, 2**62), "damaged"),
    "offsets.adm": (header(tensor("F64", [BILLION], 8 * BILLION)), "damaged"),
    "shape.adm": (header(tensor("F64", [2**62, 2**62], 0)), "damaged"),
    "type.adm": (header(tensor("F8_E5M2", [0], 0)), "damaged"),
    "states.adm": (more_states, "more states than its arrays hold"),
    "nesting.adm": (lambda path: forged(path, "[" * LONG), "does not follow the format"),
    "nesting.mdp": (text("# admjax: " + "[" * LONG + "\nstates: 1 actions: 1"), "damaged"),
    "nesting.nfg": (text('NFG 1 R "" { "a" } ' + "{" * LONG), "names of the actions"),
    # Patterns that retry would take minutes over each of these.
    "quotes.nfg": (text('NFG 1 R "' + '\\"' * LONG), "never closed"),
    "quotes.bif": (text('"' + '\\"' * (LONG // 4)), "not BIF"),
    "words.bif": (text("network " * (LONG // 10)), "not BIF"),
    "digits.bif": (text(family(0).replace("1 0", "1" * LONG + "x")), "Expected a number"),
    "digits.csv": (text("0" * LONG + "x,go,b,0.5,0"), "sum to 0.5"),
    "name.mdp": (text(f"states: {'ab' * LONG} actions: 1 start: {'ba' * LONG}"), "no state"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_small_file_is_refused_in_little_memory(tmp_path, name):
    (write, message), load = CASES[name], adm.load
    write(tmp_path / name)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            load(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 2 * 10**7
    finally:
        tracemalloc.stop()


def test_a_gzip_bomb_is_not_unpacked_past_the_limit(tmp_path):
    (path := tmp_path / "m.mdp.gz").write_bytes(gzip.compress(bytes(10**6)) * 10**4)
    with pytest.raises(ValueError, match="unpacks past the limit of 100,000,000 bytes"):
        adm.load(path)


def test_an_array_is_made_once_however_often_it_is_named(tmp_path):
    forged(path := tmp_path / "m.adm", json.dumps([{"array": 0}] * 100), [np.ones(3)])
    assert len(set(map(id, adm.load(path)))) == 1
