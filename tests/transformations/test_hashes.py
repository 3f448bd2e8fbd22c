"""Python's rule, for every type that can be saved: equal objects have one hash, or none."""

import contextlib
import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

import admjax as adm
from tests.io import cases


def records(value):
    """The object, and all that it holds."""
    if dataclasses.is_dataclass(value):
        yield value
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, dict | tuple | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from records(part)


@pytest.mark.thorough
def test_equal_objects_hash_alike():
    path = Path(cases.__file__).parent / "samples/cases-1.adm"
    like = {"things": {name: case.build() for name, case in cases.CASES.items() if case.needs_like}}
    hashed = set()
    for one, other in zip(*(records(adm.load(path, like=like)) for _ in range(2)), strict=True):
        with contextlib.suppress(TypeError):
            assert hash(one) == hash(other) or not one == other, type(one)  # noqa: SIM201
            hashed.add(type(one))
    assert len(hashed) > 80


def test_a_numpy_scalar_hashes_as_the_array_that_it_equals():
    agent = adm.bandits.UCB1()
    same = jax.tree.map(lambda leaf: np.asarray(leaf)[()], agent)
    assert agent == same and hash(agent) == hash(same)
