import gc
import os
import signal
import zlib

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Tracing makes many small objects, and records where each came from. These save a tenth.
gc.set_threshold(200_000, 20, 50)
jax.config.update("jax_traceback_in_locations_limit", 0)

# A background job starts with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--as-users",
        action="store_true",
        help="run only the float32 tests, compiled with XLA's default optimisations",
    )


def pytest_configure(config):
    if config.getoption("--as-users"):
        return
    # Nearly all of the suite's time is compilation, of programs too small to gain from tuning.
    # XLA reads this when it first starts, which importing JAX does not do.
    flags = "--xla_backend_optimization_level=0"
    if jax.__version_info__ < (0, 11):
        # The older code generator compiles twice as fast. Later versions refuse the flag.
        flags += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)


def pytest_collection_modifyitems(config, items):
    def in_float32(item):
        chosen = item.callspec.params.get("precision") if hasattr(item, "callspec") else None
        return chosen == "float32" or "float32" in getattr(item, "fixturenames", ())

    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if {"thorough", "sweep"} <= marks and zlib.crc32(item.name.encode()) % 3:
            item.add_marker("slow")
        if "slow" in marks:
            item.add_marker("thorough")
    if config.getoption("--as-users"):
        items[:] = filter(in_float32, items)


@pytest.fixture(autouse=True, scope="session")
def no_command_cache():
    """Commands that tests start keep no compiled programs in the user's folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")
        yield


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def float32():
    """JAX's default precision. Tests run in float64 unless they ask for this."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(params=[pytest.param("float64", marks=pytest.mark.thorough), "float32"])
def precision(request):
    with jax.enable_x64(request.param == "float64"):
        yield request.param


@pytest.fixture
def compilations():
    """A list that grows by one with every compilation."""
    events = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
