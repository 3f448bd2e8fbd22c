"""Reference figures, by `problem.figure`.

Each comes from an independent float64 NumPy implementation. Where the problem's source gives the
figure too, that is `problem.figure_published`. Tolerances are absolute, for each element.
"""

import json
from pathlib import Path

import numpy as np

FIGURES = json.loads(Path(__file__).with_suffix(".json").read_text())
NAMES = sorted({name.removesuffix("_published") for name in FIGURES})


def assert_figure(name, actual):
    """Compare with a figure, and with its published value if it has one."""
    for figure in filter(None, [FIGURES[name], FIGURES.get(f"{name}_published")]):
        assert np.shape(actual) == np.shape(figure["value"])
        np.testing.assert_allclose(actual, figure["value"], rtol=0, atol=figure["tol"])
