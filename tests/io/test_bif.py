import gzip
import json
import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import admjax as adm
from admjax.models._records import text as _text

PUBLIC = Path(os.environ.get("ADMJAX_MODELS", Path(__file__).parents[3] / "shared" / "models"))

HEAD = """network demo {
}
variable A { type discrete [ 2 ] { a0, a1 }; }
variable B { type discrete [ 2 ] { b0, b1 }; }
variable C { type discrete [ 2 ] { yes, no }; }
probability ( A ) { table 0.8, 0.2; }
probability ( B ) { table 0.5, 0.5; }
"""
ROWS = """probability ( C | A, B ) {
  (a1, b1) 0.9, 0.1;
  (a0, b0) 0.1, 0.9;
  (a1, b0) 0.6, 0.4;
  (a0, b1) 0.3, 0.7;
}
"""
TEXT = HEAD + ROWS
DIALECTS = {
    "rows in any order": TEXT,
    "flat table": HEAD + "probability(C|A,B){table .1 .3 .6 9e-1 .9 .7 .4 1E-1;}",
    "default last": TEXT.replace("(a0, b0) 0.1, 0.9;", "").replace("0.7;", "0.7; default .1 .9;"),
    "default for a root": TEXT.replace("table", "default"),
    "no separators": TEXT.replace(",", " ").replace("|", " "),
    "quotes": TEXT.replace(" A", ' "A"').replace("a1", '"a1"').replace("demo", '"a {demo}"'),
    "comments": TEXT.replace(";", "; // (a0) }\n").replace("{", "{ /* variable X {\n */"),
    "properties": TEXT.replace("{\n", '{ property "a; b" ; property at = (1, 2) http://x ;\n'),
    "text between blocks": 'A 5" variable of probability 1.\n' + TEXT + "notes { any }",
    "tables first": ROWS + HEAD,
    "windows": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "spaces in labels": TEXT.replace("a0", "a 0"),
    "rounded rows": TEXT.replace("0.5, 0.5", "0.4999, 0.4999"),
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="net.bif", **keywords):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return adm.load(tmp_path / name, **keywords)

    return read


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects(read, dialect):
    net = read(DIALECTS[dialect])
    assert net.parents == {"A": (), "B": (), "C": ("A", "B")}
    assert net.labels["C"] == ("yes", "no")
    assert_allclose(np.asarray(net.cpt["C"])[..., 0], [[0.1, 0.3], [0.6, 0.9]])
    assert_allclose(adm.networks.infer(net, "C").probs, [0.31, 0.69])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("  (a1, b0) 0.6, 0.4;\n", "", "line 8: There is no row for 'C' given 'a1, b0', and no"),
        ("(a1, b0)", "(a1, b1)", "line 11: This entry of 'C' contradicts"),
        ("(a1, b0)", "(a1, b2)", "line 11: 'B' has no label 'b2'"),
        ("(a1, b0)", "(a1)", "line 11: This row needs 2 labels"),
        ("0.6, 0.4", "0.6, 0.3", "line 11: .* given 'a1, b0' sum to 0.9"),
        ("0.6, 0.4", "1.6, -0.6", "line 11: .* not all 0 or more"),
        ("0.6, 0.4", "0,6 0,4", "line 11: 'C' needs 2 numbers here, not 4"),
        ("0.6, 0.4", "nan, 0.4", "line 11: Expected a number or ';', but found 'nan'"),
        ("0.4;", "0.4", r"line 12: Expected a number or ';', but found '\('"),
        ("0.7;\n}\n", "0.7;", "line 12: Expected '}', but the file ends"),
        ("C | A", "C | a", "line 8: No variable 'a' is declared. Did you mean 'A'"),
        ("C | A, B", "C | A, A", "line 8: .* twice"),
        ("probability ( B )", "probabilty ( B )", "line 4: 'B' has no probability block"),
        ("probability ( B )", "probability ( A )", "line 7: 'A' has a second"),
        ("( B ) { table", "( B | C ) { default", "line 8: The network has a cycle: C -> B -> C"),
        ("variable B", "variable A", "line 4: .* declared twice"),
        ("b0, b1 }", "b0, b0 }", "line 4: 'B' needs 2 different labels"),
        ("b0, b1 }", "b0, b1, b2 }", "line 4: 'B' needs 2 different labels"),
        ("discrete", "continuous", "line 3: Expected 'discrete'"),
        ("variable C", "/* variable C", "line 5: This comment is never closed"),
        (TEXT, "<BIF VERSION='0.3'/>", "line 1: .* not BIF"),
    ],
)
def test_errors_give_the_line(read, old, new, message):
    with pytest.raises(ValueError, match=rf"net\.bif: {message}"):
        read(TEXT.replace(old, new))


def test_gzip_and_limits(read, monkeypatch):
    packed = gzip.compress(TEXT.encode("utf-16"))
    assert read(packed, "v1.2.BIF.GZ", encoding="utf-16").variables == ("A", "B", "C")
    for damaged in packed[:-9], TEXT:
        with pytest.raises(ValueError, match="not a whole gzip file"):
            read(damaged, "net.bif.gz")
    with pytest.raises(ValueError, match="has no gamma"):
        read(TEXT, gamma=0.9)
    names = [f"v{i}" for i in range(40)]
    huge = "".join(f"variable {name} {{ type discrete [2] {{ a b }}; }}\n" for name in names)
    with pytest.raises(ValueError, match=r"line 41: .* 2,147,483,648 entries"):
        read(huge + f"probability ({' '.join(names[:31])}) {{ default 1 0; }}")
    each = (
        f"probability ({name} {' '.join(names[:24])}) {{ default 1 0; }}\n" for name in names[24:]
    )
    with pytest.raises(ValueError, match=r"line 43: With the table of 'v26', the network has 100,"):
        read(huge + "".join(each))
    monkeypatch.setattr(_text, "MOST_UNPACKED_BYTES", len(packed))
    with pytest.raises(ValueError, match="unpacks past the limit"):
        read(packed, "net.bif.gz")


def test_quoted_names_may_hold_anything_but_a_line_break(read):
    labels = r'"", "a \"b\" \\", "(0, 5]", "x//y", é, table, <=7.5, 1'
    net = read(
        f'variable "odd name" {{ type discrete [8] {{ {labels} }}; }}\n'
        'probability ("odd name") { table 1 0 0 0 0 0 0 0; }'
    )
    assert net.labels == {
        "odd name": ("", 'a "b" \\', "(0, 5]", "x//y", "é", "table", "<=7.5", "1")
    }


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(path, content):
        path.write_text("half")
        raise OSError("full")

    path = tmp_path / "net.bif"
    path.write_text(TEXT)
    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="full"):
        adm.save(path, adm.problems.commute_network())
    with pytest.raises(TypeError, match="not a DecisionNetwork"):
        adm.save(path, adm.problems.commute_decision())
    assert (path.read_text(), list(tmp_path.iterdir())) == (TEXT, [path])


@pytest.mark.skipif(not (PUBLIC / "bif").is_dir(), reason="set ADMJAX_MODELS to the public files")
def test_public_files_match_their_reference_values():
    files = json.loads((PUBLIC / "expected.json").read_text())["files"]
    paths = sorted((PUBLIC / "bif").glob("*.bif"))
    assert paths
    for path in paths:
        net, facts = adm.load(path), files[f"bif/{path.name}"]
        sizes = len(net.variables), sum(map(len, net.parents.values())), net.n_parameters
        assert sizes == (facts["variables"], facts["arcs"], facts["free_parameters"])
        known = facts["pgmpy"]
        for evidence, answers in ({}, known["prior"]), (known["evidence"], known["posterior"]):
            each = adm.networks.marginals(net, evidence)
            for name, probs in answers.items():
                expected = [probs[label] for label in net.labels[name]]
                assert_allclose(adm.networks.infer(net, name, evidence).probs, expected, atol=1e-9)
                assert_allclose(each.probs[name], expected, atol=1e-9)
        assert_allclose(each.log_evidence, known["log_probability_of_evidence"], atol=1e-9)


@pytest.mark.parametrize(
    "labels", [("[1_5]", "(5_9]"), ("(0, 1]", "[1,2)"), ("a|b", "c"), ("f(x)", "v[0]")]
)
def test_bare_labels_may_hold_brackets_and_bars(labels, tmp_path):
    text = TEXT.replace("a0", labels[0]).replace("a1", labels[1]).replace("B", "B[1]")
    (tmp_path / "m.bif").write_text(text)
    network = adm.load(tmp_path / "m.bif")
    assert network.labels["A"] == labels and tuple(network.parents["C"]) == ("A", "B[1]")
    assert_allclose(network.cpt["C"][..., 0], [[0.1, 0.3], [0.6, 0.9]])


@pytest.mark.parametrize("name", ["m.bif", "m.adm"])
def test_bins_are_saved_as_their_text(name, tmp_path):
    bins = pytest.importorskip("pandas").cut([1, 2, 7], [0, 5, 9]).categories
    adm.save(tmp_path / name, adm.BayesNet({"size": []}, {"size": [0.75, 0.25]}, {"size": bins}))
    assert adm.load(tmp_path / name).labels["size"] == ("(0, 5]", "(5, 9]")
