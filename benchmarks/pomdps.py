"""`solve` against SARSOP on public `.pomdp` files, at default settings and from a fresh process.

`ADMJAX_SARSOP` is the path of SARSOP's `pomdpsol`. Without it the bounds recorded in
`expected.json` stand in, and the row says so. admjax's time includes starting Python, the imports
and reading the file; SARSOP's limit is on its search alone.
"""

import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ._race import Row, Timing, models_folder

HARD = ("hallway", "tag_avoid")
LONG, SHORT, MARGIN = 60, 10, 1e-3

_SOLVE = """
import json, sys, time
import admjax as adm

path, launched, limit = sys.argv[1], *map(float, sys.argv[2:])
model = adm.load(path)
history = adm.solve(model, max_seconds=launched + limit - time.time()).history
ended = time.time() - launched
print(json.dumps([ended, history.seconds.tolist(), history.lower.tolist(), history.upper.tolist()]))
"""


class Peer(NamedTuple):
    name: str
    lower: float
    upper: float


class Run(NamedTuple):
    """The bounds after each round, and when the process could have returned with them."""

    seconds: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def lower_hallway() -> Row:
    return _passing("hallway", both=False)


def lower_tag_avoid() -> Row:
    return _passing("tag_avoid", both=False)


def both_hallway() -> Row:
    return _passing("hallway", both=True)


def both_tag_avoid() -> Row:
    return _passing("tag_avoid", both=True)


def others() -> Row:
    """Every other discounted file. The time is that of the slowest to come within the margin."""
    names = [name for name in _recorded() if name not in HARD]
    seconds, leads, sources = {}, {}, set()
    for name in names:
        run, peer = _ours(name, SHORT), _peer(name, SHORT)
        _check(name, run, peer)
        lead = (run.lower - peer.lower) / abs(peer.lower)
        seconds[name], leads[name] = run.seconds[lead >= -MARGIN].min(initial=np.inf), lead[-1]
        sources.add(peer.name)
    slowest = max(names, key=seconds.__getitem__)
    worst, *_, best = sorted(names, key=leads.__getitem__)
    note = (
        f"slowest {slowest}; lower bound against SARSOP's from {leads[worst]:+.3%} ({worst}) "
        f"to {leads[best]:+.3%} ({best})"
    )
    workload = f"{len(names)} other files, within 0.1% of the lower bound at {SHORT} s"
    ours, theirs = Timing(seconds[slowest], 0, None), Timing(SHORT, 0, None)
    return Row(workload, ours, " and ".join(sorted(sources)), theirs, 5, note)


def _passing(name: str, *, both: bool) -> Row:
    peer = _peer(name, LONG)
    for limit in (SHORT, LONG):
        run = _ours(name, limit)
        _check(name, run, peer)
        passed = (run.lower >= peer.lower) & ((run.upper <= peer.upper) | (not both))
        if passed.any():
            break
    seconds = run.seconds[passed].min(initial=np.inf)
    note = (
        f"[{run.lower[-1]:.4g}, {run.upper[-1]:.4g}] at {limit} s "
        f"against [{peer.lower:.4g}, {peer.upper:.4g}]"
    )
    workload = f"{name}, {'both bounds' if both else 'the lower bound'} of SARSOP at {LONG} s"
    ours, theirs = Timing(seconds, 0, None), Timing(LONG, 0, None)
    return Row(workload, ours, peer.name, theirs, 3 if both else 8, note)


def _check(name: str, run: Run, peer: Peer) -> None:
    """SARSOP prints six digits, and does not renormalise rounded rows."""
    slack = 1e-5 * abs(peer.upper)
    if run.lower[-1] > peer.upper + slack or run.upper[-1] < peer.lower - slack:
        raise SystemExit(f"On {name}, [{run.lower[-1]}, {run.upper[-1]}] does not meet {peer}.")


@functools.cache
def _recorded() -> dict[str, list[dict]]:
    files = json.loads((models_folder() / "expected.json").read_text())["files"]
    return {Path(name).stem: known["sarsop"] for name, known in files.items() if "sarsop" in known}


@functools.cache
def _ours(name: str, limit: int) -> Run:
    arguments = models_folder() / "pomdp" / f"{name}.pomdp", time.time(), limit
    output = subprocess.check_output([sys.executable, "-c", _SOLVE, *map(str, arguments)])
    ended, seconds, lower, upper = json.loads(output)
    # The last entry is taken once the policy is built, so each round is charged for that too.
    building = ended - limit if ended > limit else seconds[-1] - seconds[-2]
    seconds = np.array(seconds) + ended - seconds[-1] + building
    return Run(np.minimum(seconds, ended), np.array(lower), np.array(upper))


@functools.cache
def _peer(name: str, limit: int) -> Peer:
    recorded = next(run for run in _recorded()[name] if run["limit_s"] == limit)
    # SARSOP cannot read a file whose record names another input.
    if "ADMJAX_SARSOP" not in os.environ or "input" in recorded:
        return Peer("SARSOP, recorded on another machine", recorded["lower"], recorded["upper"])
    with tempfile.TemporaryDirectory() as scratch:
        command = [os.environ["ADMJAX_SARSOP"], models_folder() / "pomdp" / f"{name}.pomdp"]
        command += ["--timeout", str(limit), "--precision", "1e-5", "-o", Path(scratch, "policy")]
        output = subprocess.check_output(command, text=True)
    # Its table's columns are time, trials, backups, the bounds, the gap, vectors and beliefs.
    last = re.findall(r"(?m)^(?: +[-+.\de]+){8} *$", output)[-1].split()
    return Peer("SARSOP", float(last[3]), float(last[4]))
