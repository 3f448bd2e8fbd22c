"""What takes a process of its own: two devices, the persistent cache, and a trial of XLA."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from admjax._numerics.xla import kernel_sample, kernel_trial, one_kernel

HERE = Path(__file__).parent


def python(*arguments, **settings):
    paths = os.pathsep.join(map(str, HERE.parents[:2]))
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": paths} | settings
    done = subprocess.run(
        [sys.executable, *arguments], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.thorough
def test_two_devices():
    options = "-n0", "-q", "-p", "no:cacheprovider", "--tb=short"
    python("-m", "pytest", *options, HERE / "on_two_devices.py", JAX_NUM_CPU_DEVICES="2")


COUNT_MISSES = """
import collections, jax
from transformations.calls import CALLS
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.split("/")[-1]]))
for name in "solve", "rollout", "rl.QLearning", "games.lemke_howson":
    CALLS[name](1.0)
print(events["compile_requests_use_cache"] - events["cache_hits"])
"""


@pytest.mark.thorough
def test_a_second_process_compiles_nothing(tmp_path):
    settings = {
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (int(python("-c", COUNT_MISSES, **settings)) for _ in range(2))
    assert first >= 4 and second == 0


@pytest.fixture
def untested(monkeypatch, tmp_path):
    """A JAX that is newer than any tested, with its persistent cache in `tmp_path`."""
    monkeypatch.setattr(kernel_trial, "_NEWEST_TESTED", (0, 0))
    monkeypatch.setattr(type(jax.config), "jax_compilation_cache_dir", str(tmp_path))
    kernel_trial.kernels_work.cache_clear()
    yield
    kernel_trial.kernels_work.cache_clear()


def is_marked():
    table = np.ones((512, 8), np.float32)
    program = jax.jit(lambda table: one_kernel.as_one_kernel(kernel_sample.sample, table))
    with jax.default_device(jax.devices("cpu")[0]):
        return "xla_cpu_small_call" in program.lower(table).as_text()


@pytest.mark.thorough
def test_a_new_jax_that_passes_its_trial_keeps_the_fast_path(untested, monkeypatch, float32):
    assert is_marked()
    # The next process finds the note.
    monkeypatch.setattr(kernel_trial, "_TRIAL", "raise SystemExit(1)")
    kernel_trial.kernels_work.cache_clear()
    assert kernel_trial.kernels_work()


def test_a_new_jax_that_dies_in_its_trial_loses_it_with_a_warning(untested, monkeypatch, float32):
    monkeypatch.setattr(kernel_trial, "_TRIAL", "import os; os._exit(134)")
    with pytest.warns(RuntimeWarning, match=r"failed its trial .* \(exit status 134\)"):
        assert not is_marked()
