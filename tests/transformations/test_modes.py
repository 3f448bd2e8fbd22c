"""The calls of the table can be traced in each of JAX's modes. Tracing finds most faults.

The suite has time for a third of the calls, in one mode each. To take all, or those that match a
pattern, in every mode:

    PYTHONPATH=tests python tests/transformations/test_modes.py [PATTERN]
"""

import contextlib
import gc
import inspect
import re
import sys
import zlib

import equinox as eqx
import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from sweeps import thorough_but
from transformations.calls import CALLS

import admjax as adm

ONE = np.float32(1)


def under_shard_map(call):
    mesh = AbstractMesh((2,), ("d",), (AxisType.Auto,))
    mapped = jax.shard_map(jax.vmap(call), mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    jax.eval_shape(mapped, np.ones(2, np.float32))


def along_an_explicit_axis(call):
    mesh = AbstractMesh((2,), ("d",), (AxisType.Explicit,))
    split = jax.ShapeDtypeStruct((2,), np.float32, sharding=NamedSharding(mesh, P("d")))
    with jax.sharding.use_abstract_mesh(mesh):
        jax.jit(jax.vmap(call)).trace(split)


def exported(call):
    jax.export.export(jax.jit(call))(ONE)


def checking_leaks(call):
    gc.freeze()  # The checker collects garbage after every trace.
    try:
        with jax.checking_leaks(), pytest.MonkeyPatch.context() as patch:
            # JAX's account of what holds a tracer may never end.
            patch.setattr("jax._src.core._why_alive", lambda *_: "", raising=False)
            jax.jit(call).trace(ONE)
    finally:
        gc.unfreeze()


MODES = under_shard_map, along_an_explicit_axis, exported, checking_leaks


# These call the host while they run, so their export is refused.
ON_THE_HOST = {"mdps.solve_constrained", "mdps.stationary_distribution", "models.SemiMarkovMDP"}


def trace(name, mode):
    outcome = contextlib.nullcontext()
    if mode is exported and name in ON_THE_HOST:
        outcome = pytest.raises(NotImplementedError, match=name.partition(".")[2])
    with jax.numpy_dtype_promotion("strict"), outcome:
        mode(lambda x: jax.tree.leaves(eqx.filter(CALLS[name](x), eqx.is_array)))


def lot(name):
    """A number from 0 to 8 that stays as the table grows."""
    return zlib.crc32(name.encode()) % 9


QUICK = ["solve", "rollout", "filters.Kalman"]
SAMPLE = [name for name in CALLS if name in QUICK or lot(name) < 3]


@pytest.mark.parametrize("name", thorough_but(SAMPLE, QUICK))
def test_a_call_in_one_mode(name, float32):
    trace(name, MODES[lot(name) % 3])


LEAKY = ["rl.QLearning", "planning.BranchAndBound", "mdps.discretize", "imitation.gail"]


@pytest.mark.parametrize("name", thorough_but(LEAKY, LEAKY[:1]))
def test_rules_and_messages_hold_no_tracers(name, float32):
    trace(name, checking_leaks)


def test_the_table_has_every_planner_filter_and_learner():
    kinds = {
        f"{package}.{name}"
        for package in ("planning", "filters", "rl", "bandits", "games")
        for name, kind in inspect.getmembers(getattr(adm, package), inspect.isclass)
        if issubclass(kind, adm.Agent | adm.filters.Filter)
    }
    assert kinds - CALLS.keys() == {
        "planning.Planner",
        "filters.Filter",
        "bandits.Strategy",
        "rl.Human",
    }


if __name__ == "__main__":
    for name in filter(re.compile("".join(sys.argv[1:])).search, CALLS):
        for mode in MODES:
            print(name, mode.__name__, flush=True)
            trace(name, mode)
