"""The folder of one experiment. Nothing in it is replaced or removed unless a run made it."""

import contextlib
import hashlib
import importlib.metadata
import json
import os
import platform
import shutil
import tomllib
from pathlib import Path
from typing import Any

import jax
import tomli_w

from ..io._atomic import DRAFT_PREFIX, draft_of
from ._config import Config, read_config

# The version of the folder's layout and of the table's columns.
FORMAT = 1
WORK = "work"
_CONFIG, _RECORD = "config.toml", "versions.toml"
_LIBRARIES = "admjax equinox highspy jax jaxlib numpy optax scipy"
_ELSEWHERE = "Choose a new folder."


def claim(out: Path, config: Config, pieces: set[str]) -> None:
    """Start the folder, or make sure that all that it holds is of use to this config.

    `pieces` names the files that the config's work may leave in `WORK`.
    """
    if out.is_file():
        raise ValueError(f"{out} is a file. Choose a new or empty folder.")
    out.mkdir(parents=True, exist_ok=True)
    text, model, record = _as_text(config, out), _model(config), _record(out)
    now = {"format": FORMAT} | _conditions() | model | {"config_sha256": _checksum(text)}
    results, stored = _listed(out) - {_CONFIG, _RECORD, WORK}, _listed(out / WORK)
    if record is None:
        if _listed(out):
            raise ValueError(f"{out} holds other files. Choose a new or empty folder.")
    elif results or stored:
        if results and not _holds_config(out, config, text):
            raise ValueError(f"{out} holds the results of another config. {_ELSEWHERE}")
        for name in model if is_finished(out) else [*_conditions(), *model]:
            if record.get(name) != now[name]:
                raise ValueError(
                    f"{out} was started with {name} {record.get(name)}, but it is now "
                    f"{now[name]}. {_ELSEWHERE}"
                )
        if is_finished(out):
            return
        if unwanted := stored - pieces:
            raise ValueError(
                f"{out / WORK} holds finished work that this config does not ask for, such as "
                f"{min(unwanted)}. Delete that, or choose a new folder."
            )
    # The record comes first, since it marks the folder as a run's.
    for name, content in (_RECORD, tomli_w.dumps(now)), (_CONFIG, text):
        with draft_of(out / name) as draft:
            draft.write_text(content, "utf-8")
    (out / WORK).mkdir(exist_ok=True)


def require_claim(out: Path, config: Config) -> None:
    """Another run may have taken the folder while it held no work."""
    if not _holds_config(out, config, _as_text(config, out)):
        raise ValueError(f"Another config is being run into {out}. {_ELSEWHERE}")


def is_finished(out: Path) -> bool:
    """The table is the last thing to be written."""
    return (out / "results.csv").exists()


def clear_work(out: Path, pieces: set[str]) -> None:
    """Remove the pieces, and their folder if nothing else is in it."""
    for name in _listed(out / WORK) & pieces:
        (out / WORK / name).unlink()
    for draft in (out / WORK).glob(f"{DRAFT_PREFIX}*"):  # left by a run that was killed
        shutil.rmtree(draft, ignore_errors=True)
    with contextlib.suppress(OSError):
        (out / WORK).rmdir()


def _listed(folder: Path) -> set[str]:
    """Hidden files are left out: drafts, and those of git and of file browsers."""
    return {path.name for path in folder.glob("[!.]*")}


def _record(out: Path) -> dict[str, Any] | None:
    """What a run recorded in the folder, if one did."""
    try:
        record = tomllib.loads((out / _RECORD).read_text("utf-8"))
    except (FileNotFoundError, ValueError):
        return None
    if not record.keys() >= {"format", "admjax"}:
        return None
    if record["format"] != FORMAT:
        raise ValueError(f"{out} was written by admjax {record['admjax']}, in a later format.")
    kept, written = out / _CONFIG, record.get("config_sha256")
    if kept.exists() and _checksum(kept.read_text("utf-8", "replace")) != written:
        raise ValueError(f"{kept} has been edited since it was run. {_ELSEWHERE}")
    return record


def _holds_config(out: Path, config: Config, text: str) -> bool:
    if not (kept := out / _CONFIG).exists():
        return False
    # Reading it afresh fills in any default that is newer than the folder.
    return kept.read_text("utf-8") == text or _canonical(read_config(kept)) == _canonical(config)


def _canonical(config: Config) -> str:
    """As text, since NaN does not equal itself. A model file counts by checksum, not by path."""
    problem = config["problem"] | {"file": None}
    return json.dumps(config | {"problem": problem}, sort_keys=True, default=str)


def _as_text(config: Config, out: Path) -> str:
    """A relative path lets the results move together with the model."""
    problem = dict(config["problem"])
    if "file" in problem:
        with contextlib.suppress(ValueError):  # On Windows it may be on another drive.
            problem["file"] = Path(os.path.relpath(problem["file"], out.resolve())).as_posix()
    return tomli_w.dumps(config | {"problem": problem})


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _conditions() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES.split()}
    precision = "float64" if jax.enable_x64.value else "float32"
    machine = {"device": jax.local_devices()[0].device_kind, "precision": precision}
    return {"python": platform.python_version()} | versions | machine


def _model(config: Config) -> dict[str, str]:
    if "file" not in config["problem"]:
        return {}
    with open(config["problem"]["file"], "rb") as file:
        return {"model_sha256": hashlib.file_digest(file, "sha256").hexdigest()}
