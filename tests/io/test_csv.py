import numpy as np
import pytest

import admjax as adm

HEADER = "state,action,next_state,probability,reward\n"
ROWS = "high,go,high,0.75,10\nhigh,go,low,0.25,10\nhigh,rest,high,1,0\nlow,go,épave,1,-2.5\n"
PLAIN = HEADER + ROWS


@pytest.fixture
def load(tmp_path):
    def load(text, name="m.csv", **keywords):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return adm.load(path, **keywords)

    return load


def each_row(change, text=PLAIN):
    return "".join(",".join(change(line.split(","))) + "\n" for line in text.splitlines())


SAME_MODEL = {
    "plain": PLAIN,
    "bom and crlf": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r").strip(),
    "tabs": PLAIN.replace(",", "\t"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": each_row(lambda row: [f'"{c.replace(".", ",")}"' for c in row]),
    "sep line": "sep=|\n" + PLAIN.replace(",", "|"),
    "padding": each_row(lambda row: [f'  "{cell}" ' for cell in row]),
    "percent and fraction": PLAIN.replace("0.75", "75 %").replace("0.25", "1/4"),
    "unicode minus": PLAIN.replace("-", "\N{MINUS SIGN}"),
    "accounting": PLAIN.replace("-2.5", "($2.50)"),
    "decomposed accent": PLAIN.replace("é", "e\N{COMBINING ACUTE ACCENT}"),
    "worded header": "State,ACTION,Next State,Prob.,Reward (€)\n" + ROWS,
    "short header": "s,a,s',p,r\n" + ROWS,
    "column order": each_row(lambda row: row[::-1]),
    "no header": "# a model, by hand\nTitle,,,,\n" + ROWS,
    "extra columns": each_row(lambda row: ["source", *row, "", '"a, b"']),
    "trailing separators": HEADER + ROWS.replace("\n", ",,\n"),
    "titles": "Fleet; 2024\nAuthor,Ann\n\n" + PLAIN,
    "blanks and comments": PLAIN.replace("\nlow", "\n,,,,\n  \n#note\n# a,b,c,1,1\nlow"),
    "repeated header": PLAIN.replace("\nlow", f"\n{HEADER}low"),
    "total": PLAIN + "Total,,,3,17.5\n",
    "repeated outcome": PLAIN.replace("0.75,10", "0.5,15\nhigh,go,high,0.25,0"),
}


@pytest.mark.parametrize("text", SAME_MODEL.values(), ids=SAME_MODEL)
def test_every_spelling_gives_the_same_model(load, text):
    mdp = load(text)
    assert (mdp.states, mdp.actions) == (("high", "low", "épave"), ("go", "rest"))
    assert mdp.terminal.tolist() == [False, False, True]
    assert mdp.mask[:2].tolist() == [[True, True], [True, False]]
    np.testing.assert_allclose(mdp.T[:, 0], [[0.75, 0.25, 0], [0, 0, 1], [0, 0, 1]])
    np.testing.assert_allclose(mdp.R, [[10, 0], [-2.5, 0], [0, 0]])
    assert mdp.gamma == 1


BAD = {
    "": "line 1: Expected a header",
    HEADER: "line 1: No rows follow",
    PLAIN.replace("next_state", "where"): "line 1: .* no column named next_state",
    PLAIN.replace("reward", "reward,Reward"): "line 1: Two columns",
    "x,y,z,chance,cost\n" + ROWS: "line 1: Expected a header",
    ROWS.replace("0.75", "O.75"): "line 1: ",
    PLAIN.replace("0.25", "0.15"): "lines 2, 3: .* state 'high', action 'go' sum to 0.9,",
    PLAIN.replace("0.25", "25"): "line 3: The probability '25'",
    PLAIN.replace("0.25", "-0.25"): "line 3: The probability '-0.25'",
    PLAIN.replace("0.25", "1/0"): "line 3: The probability '1/0'",
    PLAIN.replace("-2.5", '"1/1,000"'): "line 5: The reward '1/1,000'",
    PLAIN.replace("-2.5", "nan"): "line 5: The reward 'nan'",
    PLAIN.replace("-2.5", "1e999"): "line 5: The reward '1e999'",
    PLAIN.replace("-2.5", "1_0"): "line 5: The reward '1_0'",
    PLAIN.replace(",-2.5", ""): "line 5: The reward is missing",
    PLAIN.replace("-2.5", "-2,5"): "line 5: The row has 6 cells",
    PLAIN.replace("-2.5", '"1,234"'): "line 5: .* '1,234' is ambiguous.* 1234 or 1,2340",
    SAME_MODEL["decimal commas"].replace("-2,5", "1.234"): "line 5: .* '1.234' is ambiguous",
    "a;go;b;1;1,234": "line 1: .* ambiguous",
    PLAIN.replace("go,low", "go,Low"): r"line 5: The states 'low' and 'Low' \(line 3\) .* typo",
    PLAIN.replace("high,rest", "hi gh,rest"): "line 4: The states 'hi gh' and 'high'",
    PLAIN.replace("high,rest", "#high,rest"): "line 4: The states '#high' and 'high'",
    PLAIN.replace("go,low", "go,\uff4cow"): "line 5: The states 'low' and .* typo",
    PLAIN.replace("low,go", "low,Go"): "line 5: The actions 'Go' and 'go'",
    HEADER.replace("\n", ",note\n") + ROWS.replace(",0\n", ',0,"oops\n'): "line 4: A quote opens",
    'x,"two\nlines"\n' + PLAIN.replace("-2.5", "?"): "line 7: The reward",
}


@pytest.mark.parametrize(("text", "message"), BAD.items(), ids=BAD.values())
def test_errors_name_the_file_and_line(load, text, message):
    with pytest.raises(ValueError, match=r"m\.csv: " + message):
        load(text)


@pytest.mark.parametrize(
    ("half", "cell", "value"),
    [
        ("0,5", "1,234", 1.234),
        ("0.5", "1.234", 1.234),
        ("0.5", "1,234.5", 1234.5),
        ("0,5", "-1.234,5", -1234.5),
        ("0,5", "1\N{NO-BREAK SPACE}234,567", 1234.567),
        ("0.5", "1,234,567", 1234567),
        ("1/2", "0,125", 0.125),
        ("50%", "1,5E+03", 1500),
    ],
)
def test_marks_in_numbers(load, half, cell, value):
    mdp = load(f"a;go;b;{half};{cell}\na;go;c;{half};{cell}")
    assert mdp.R[0, 0] == pytest.approx(value)


def test_rounded_row_is_renormalised(load):
    mdp = load("".join(f"a,go,{state},0.333333,3\n" for state in "abc"))
    np.testing.assert_allclose(mdp.probs[0, 0], 1 / 3, rtol=1e-12)


def test_integer_labels_are_sorted_and_not_indices(load):
    mdp = load("10,1,9000000000000,1,0\n-2,0,10.0,1,0\n", start=10)
    assert (mdp.states, mdp.actions) == ((-2, 10, 9 * 10**12), (0, 1))
    assert mdp.start.tolist() == [0, 1, 0]
    assert load("10,go,007,1,0").states == ("10", "007")


def test_labels_that_differ_by_case_on_purpose(load):
    assert load("Aa,mate,AA,1,0\nAA,mate,Aa,1,1").states == ("Aa", "AA")
    assert load("a,go,A,1,0\na,stay,a,1,0", terminal="A").states == ("a", "A")


def test_keywords_take_labels(load):
    mdp = load(PLAIN, "M.TXT", gamma=0.5, start={"low": 0.25, "high": 0.75}, horizon=3)
    assert (mdp.gamma, mdp.start.tolist(), mdp.horizon) == (0.5, [0.75, 0.25, 0], 3)
    assert load(PLAIN, start=[0, 1, 0]).start.tolist() == [0, 1, 0]
    for terminal in ("low", ["low"], {"low", "épave"}, [False, True, False]):
        assert load(PLAIN, terminal=terminal).terminal.tolist() == [False, True, True]
    with pytest.raises(ValueError, match=r"start names 'hihg'.* Did you mean 'high'"):
        load(PLAIN, start="hihg")


def test_declared_terminal_state_pays_nothing(load):
    mdp = load("0,a,1,1,1\n1,a,1,1,5", terminal=[1])
    assert mdp.R.tolist() == [[1], [0]]


def test_other_encodings_are_named_not_guessed(load):
    with pytest.raises(ValueError, match=r"line 5: .*encoding='cp1252'"):
        load(PLAIN.encode("cp1252"))
    for encoding in ("cp1252", "utf-16"):
        assert load(PLAIN.encode(encoding), encoding=encoding).states[2] == "épave"
    with pytest.raises(ValueError, match="no text encoding 'morse'"):
        load(PLAIN, encoding="morse")


def test_unknown_suffix_and_missing_file(load, tmp_path):
    with pytest.raises(ValueError, match=r"Did you mean '\.csv'"):
        load(PLAIN, "m.cvs")
    with pytest.raises(FileNotFoundError):
        adm.load(tmp_path / "absent.csv")


def test_limits(load, tmp_path):
    with pytest.raises(ValueError, match="pairs, past the limit"):
        load("".join(f"{i},{i},0,1,0\n" for i in range(15_000)))
    with (tmp_path / "vast.csv").open("wb") as file:
        file.truncate(10**9)
    with pytest.raises(ValueError, match="bytes, past the limit"):
        adm.load(tmp_path / "vast.csv")


def test_one_wide_row_does_not_widen_the_others(load):
    n = 20_000
    ring = "".join(f"{s},go,{(s + 1) % n},1,0\n" for s in range(1, n))
    mdp = load(ring + "".join(f"0,go,{s},1/{n},1\n" for s in range(n)))
    assert mdp.probs.size + mdp.overflow.probs.size < 3 * n
    assert mdp.R[0, 0] == pytest.approx(1)
