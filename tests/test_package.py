import inspect
import subprocess
import sys
from pathlib import Path

import public_api

import admjax as adm


def test_every_public_name_loads_and_is_documented():
    packages = [each for name in adm.__all__ if inspect.ismodule(each := getattr(adm, name))]
    for package in adm, *packages:
        for name in package.__all__:
            assert getattr(package, name).__doc__, name


def test_importing_is_light_and_leaves_precision_alone():
    script = (
        "import sys, admjax; assert 'jax' not in sys.modules\n"
        "import jax; admjax.solve, admjax.load, admjax.problems\n"
        "assert not jax.enable_x64.value\n"
        "assert not {'highspy', 'rich', 'scipy.sparse'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_public_names_and_signatures_are_those_recorded():
    recorded = set(Path(public_api.__file__).with_suffix(".txt").read_text().splitlines())
    present = set(public_api.lines())
    assert not recorded - present, "Programs that use these must keep working."
    assert not present - recorded, "Record these as tests/public_api.py says, or make them private."
