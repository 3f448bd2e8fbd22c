import os
import subprocess
import sys
import warnings

import pytest

import admjax as adm
from admjax.cli import _cache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's cache folder")

# The command as a person at a terminal runs it, and the slow imports that it then holds.
# The horizon makes the solve compile.
# JAX needs scipy.linalg, which in SciPy 1.15 imports scipy.sparse.
SOLVE = """
import sys, scipy.linalg
needed = set(sys.modules)
import admjax.cli
sys.stderr.isatty = lambda: True
sys.argv[1:] = "solve", "delivery_drone", "--horizon", "500", *sys.argv[1:]
status = admjax.cli.main()
print({"optax", "highspy", "scipy.sparse", "matplotlib"} & (sys.modules.keys() - needed))
sys.exit(status)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The cache's place, in an environment with none of JAX's settings."""
    kept = {name: text for name, text in os.environ.items() if not name.startswith(("JAX_", "TF_"))}
    monkeypatch.setattr(os, "environ", kept | {"XDG_CACHE_HOME": str(tmp_path)})
    return tmp_path / "admjax"


def solve(*flags, **variables):
    command = [sys.executable, "-c", SOLVE, *flags]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def folder_in_use():
    with _cache.compilation_cache():
        return os.environ.get("JAX_COMPILATION_CACHE_DIR")


@pytest.mark.thorough
def test_a_second_run_compiles_nothing_and_imports_little(folder):
    out, err = solve()
    assert "69.49" in out and out.endswith("set()\n") and not err
    assert folder.stat().st_mode & 0o777 == 0o700
    entries = set(folder.iterdir())
    _, log = solve("--set", "gamma=0.5", JAX_LOG_COMPILES="1", TF_CPP_MIN_LOG_LEVEL="1")
    assert log.count("cache hit for") == log.count("Finished XLA compilation") > 0
    assert "cpu_aot_loader" not in log
    assert set(folder.iterdir()) == entries


@pytest.mark.thorough
def test_a_damaged_or_unwritable_cache_changes_no_output(folder, tmp_path):
    expected = solve()
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:100])
    assert solve(PYTHONWARNINGS="error") == expected
    assert not any(folder.iterdir())
    (tmp_path / "file").touch()
    assert solve(JAX_COMPILATION_CACHE_DIR=str(tmp_path / "file" / "below")) == expected


def test_the_environment_moves_or_disables_the_cache(folder):
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "False"
    assert folder_in_use() is None
    os.environ |= {"JAX_ENABLE_COMPILATION_CACHE": "1", "JAX_COMPILATION_CACHE_DIR": "other"}
    assert folder_in_use() == "other"
    assert not folder.exists()


def test_a_folder_that_is_blocked_or_open_to_others_is_not_used(folder, monkeypatch):
    folder.touch()
    assert folder_in_use() is None
    folder.unlink()
    folder.mkdir()
    folder.chmod(0o777)
    assert folder_in_use() is None
    folder.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: folder.stat().st_uid + 1)
        assert folder_in_use() is None
    assert folder_in_use() == str(folder)


@pytest.mark.parametrize(("limit", "value"), [("_MOST_BYTES", 25), ("_MOST_FILES", 2)])
def test_the_oldest_entries_go(folder, monkeypatch, limit, value):
    folder.mkdir(0o700)
    for second, name in enumerate(["notes", "b-cache", "c-cache", "a-cache"]):
        (folder / name).write_bytes(bytes(10))
        os.utime(folder / name, (second, second))
    monkeypatch.setattr(_cache, limit, value)
    folder_in_use()
    assert {path.name for path in folder.iterdir()} == {"notes", "c-cache", "a-cache"}


def test_other_warnings_are_still_shown(folder):
    with pytest.warns(UserWarning) as shown, _cache.compilation_cache():
        for message in "Error writing persistent compilation cache entry", "Another":
            warnings.warn(message, stacklevel=1)
    assert [str(each.message) for each in shown] == ["Another"]


def test_a_name_from_a_package_is_pointed_to():
    with pytest.raises(AttributeError, match=r"no attribute 'ppo'. Use admjax.policy_search.ppo.$"):
        adm.ppo  # noqa: B018
    assert not hasattr(adm, "nothing")
