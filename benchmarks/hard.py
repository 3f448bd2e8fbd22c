"""Protocols, queues and long chains against Storm and policy iteration with SuperLU, in float64.

The protocols are the `.npz` files of `verification/` in the folder of public models. Each has a row
of a CSR matrix for each state and action, and `expected.json` has its published value. Both sides
build their model beforehand, and all their analysis counts in the time.
"""

import functools
import json
import os
import subprocess
import sys
import tracemalloc
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

import admjax as adm

from ._race import ACCURACY, Row, Timing, models_folder, race

_STORM_METHODS = "topological", "optimistic_value_iteration", "interval_iteration"
_FIRST_SOLVE = """
import time, admjax as adm
model, began = adm.problems.hex_world(), time.perf_counter()
adm.solve(model).value.block_until_ready()
print(time.perf_counter() - began)
"""


class Listed(NamedTuple):
    """A row of `P` for each state and action. `gamma` is `None` for the average reward.

    Attributes:
        goal: If the rewards are the chance of reaching some states, those states.
    """

    P: sparse.csr_array
    rewards: np.ndarray
    states: np.ndarray
    actions: np.ndarray
    terminal: np.ndarray
    start: int
    gamma: float | None = 1.0
    goal: np.ndarray | None = None

    def model(self) -> adm.SparseMDP:
        pairs = self.rewards, self.P, self.gamma or 1.0, self.states, self.actions
        return adm.models.from_quantecon(*pairs, terminal=self.terminal, start=self.start)


def consensus_2() -> Row:
    return _against_storm("consensus-2-16", *_public("consensus-2-16"))


def consensus_4() -> Row:
    return _against_storm("consensus-4-4", *_public("consensus-4-4"))


def csma() -> Row:
    return _against_storm("csma-3-2", *_public("csma-3-2"))


def firewire() -> Row:
    return _against_storm("firewire_dl", *_public("firewire_dl"))


def wlan() -> Row:
    return _against_storm("wlan-3", *_public("wlan-3"))


def zeroconf() -> Row:
    return _against_storm("zeroconf", *_public("zeroconf"))


def large_wlan() -> Row:
    return _in_series("wlan-3", 14)


def large_csma() -> Row:
    return _in_series("csma-3-2", 40)


def small_queue() -> Row:
    return _against_splu("Queue, 1e3 states, gamma 0.9999", _queue(1000, 0.9999))


def queue() -> Row:
    return _against_splu("Queue, 1e5 states, gamma 0.9999", _queue(10**5, 0.9999))


def small_average_queue() -> Row:
    return _against_splu("Queue, 1e3 states, average", _queue(1000, None))


def average_queue() -> Row:
    return _against_splu("Queue, 1e5 states, average", _queue(10**5, None))


def chain() -> Row:
    return _against_splu("Chain, 1e5 states", _chain(10**5))


def long_chain() -> Row:
    return _against_splu("Chain, 1e6 states", _chain(10**6), rounds=1)


def gradient() -> Row:
    """The value and its gradient in every probability and reward, outside `jit`."""
    model = _public("wlan-3")[0].model()
    both = eqx.filter_value_and_grad(lambda model: adm.solve(model).value)
    solve, ours = race({"solve": lambda: adm.solve(model), "both": lambda: both(model)}).values()
    value, slopes = ours.result
    # The value is linear in the rewards.
    if abs((slopes.rewards * model.rewards).sum() / value - 1) > ACCURACY:
        raise SystemExit("The gradient in the rewards does not add up to the value.")
    note = f"the gradient adds {ours.seconds / solve.seconds - 1:.1f} solves"
    return Row("wlan-3, value and gradient", ours, "one solve", solve, 1 / 3, note)


def first_solve() -> Row:
    """In a new process, with no cache of compiled programs. The first of three writes bytecode."""
    unset = "JAX_COMPILATION", "PYTHONDONTWRITEBYTECODE"
    kept = {name: x for name, x in os.environ.items() if not name.startswith(unset)}
    run = functools.partial(subprocess.check_output, [sys.executable, "-c", _FIRST_SOLVE], env=kept)
    ours, none = Timing(min(float(run()) for _ in range(3)), 0, None), Timing(0, 0, None)
    return Row(
        "First solve of `hex_world`", ours, "", none, 0, "0.2 s allowed", ours.seconds <= 0.2
    )


def _public(name: str) -> tuple[Listed, float]:
    """A protocol, and its published value."""
    folder = models_folder() / "verification"
    path = next(folder.glob(f"{name}-*.npz"))
    file = dict(np.load(path))
    shape = len(file["state"]), len(file["terminal"])
    P = sparse.csr_array((file["probabilities"], file["columns"], file["row_starts"]), shape)
    tables = (file[key] for key in ("reward", "state", "action", "terminal"))
    value = json.loads((folder / "expected.json").read_text())["files"][path.name]["value"]
    return Listed(P, *tables, int(file["start"]), goal=file.get("goal")), value


def _in_series(name: str, copies: int) -> Row:
    """A protocol that is run again and again has over 1e6 states, and so many times its value."""
    one, value = _public(name)
    n, P = len(one.terminal), sparse.block_diag([one.P] * copies, "csr")
    copy, state = np.divmod(P.indices, n)
    again = one.terminal[state] & (copy < copies - 1)
    P = sparse.csr_array((P.data, np.where(again, (copy + 1) * n + one.start, P.indices), P.indptr))
    P.resize(P.shape[0], copies * n)
    P.sum_duplicates()
    states = (one.states + n * np.arange(copies)[:, None]).ravel()
    terminal = np.append(np.zeros((copies - 1) * n, bool), one.terminal)
    rewards, actions = (np.tile(x, copies) for x in (one.rewards, one.actions))
    listed = Listed(P, rewards, states, actions, terminal, one.start)
    title = f"{copies} of {name} in series"
    return _against_storm(title, listed, copies * value, _STORM_METHODS[:1], 0.5)


def _line(probs: np.ndarray, costs: np.ndarray, gamma: float | None, ends: bool) -> Listed:
    """Each action steps up, steps down or stays, with its own row of `probs`."""
    states, actions = np.indices(costs.shape).reshape(2, -1)
    reached = np.clip(states[:, None] + [1, -1, 0], 0, len(costs) - 1)
    P = sparse.csr_array(
        (probs[actions].ravel(), (np.arange(len(states)).repeat(3), reached.ravel()))
    )
    P.eliminate_zeros()
    terminal = ends & (np.arange(len(costs)) == len(costs) - 1)
    return Listed(
        P, -costs.ravel(), states, actions, terminal, 0 if ends else len(costs) // 2, gamma
    )


def _queue(n: int, gamma: float | None) -> Listed:
    """In heavy traffic, with three speeds at rising prices."""
    probs = np.array([[0.3, down, 0.7 - down] for down in (0.3, 0.31, 0.35)])
    return _line(probs, np.arange(n)[:, None] / n + [0, 0.02, 0.3], gamma, ends=False)


def _chain(n: int) -> Listed:
    """Walk to the end, or run at a cost that varies."""
    costs = np.column_stack([np.ones(n), 1.6 + 0.5 * np.sin(np.arange(n) / 50)])
    return _line(np.array([[0.6, 0.1, 0.3], [0.9, 0.1, 0]]), costs, 1.0, ends=True)


def _ours(listed: Listed, truth: float) -> Callable[[], adm.mdps.Solution]:
    how = {"tol": ACCURACY * abs(truth), "average": listed.gamma is None}
    return functools.partial(adm.solve, listed.model(), **how)


def _checked(truth: float, ours: adm.mdps.Solution, theirs: float) -> str:
    """Stops the run if either answer is wrong, or the bound is. The truth has rounding too."""
    error, bound = abs(float(ours.value) / truth - 1), float(ours.error_bound) / abs(truth)
    if not (error <= bound + 1e-11 and bound <= ACCURACY and abs(theirs / truth - 1) <= ACCURACY):
        raise SystemExit(f"The value is {truth}, but admjax gives {ours} and the peer {theirs}.")
    return f"error {error:.0e}, bound {bound:.0e}"


def _against_storm(
    name: str,
    listed: Listed,
    truth: float,
    methods: tuple[str, ...] = _STORM_METHODS,
    target: float = 1,
) -> Row:
    """Storm gets the fastest of its sound methods."""
    solve, storm, is_large = _ours(listed, truth), _storm(listed), len(listed.terminal) > 10**6
    contenders = {method: functools.partial(storm, method) for method in methods}
    timings = race({"admjax": solve} | contenders, rounds=2 if is_large else 5)
    ours, (method, peer) = timings.pop("admjax"), min(timings.items(), key=lambda t: t[1].seconds)
    note, peak = _checked(truth, ours.result, peer.result), 0
    if is_large:
        tracemalloc.start()
        jax.block_until_ready(solve())
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        note += f", {peak / 1e9:.1f} GB"
    workload, peer_name = (
        f"{name}, {len(listed.terminal):,} states",
        f"Storm, {method.split('_')[0]}",
    )
    return Row(workload, ours, peer_name, peer, target, note, peak < 2e9)


def _against_splu(name: str, listed: Listed, rounds: int = 5) -> Row:
    peer = functools.partial(_policy_iteration, listed)
    ours, theirs = race({"admjax": _ours(listed, truth := peer()), "splu": peer}, rounds).values()
    # The peer's own answer stands in for the truth, and has no certificate.
    bound = float(ours.result.error_bound)
    if abs(float(ours.result.value) - truth) > 2 * ACCURACY * abs(truth):
        raise SystemExit(f"admjax gives {ours.result}, but the peer {truth}.")
    return Row(
        name, ours, "Policy iteration, `splu`", theirs, 0.5, f"bound {bound / abs(truth):.0e}"
    )


def _storm(listed: Listed) -> Callable[[str], float]:
    """From a method's name to the start's value. Storm takes rewards of one sign, as magnitudes."""
    import stormpy
    from stormpy import datastructures, environments, models

    P, n, sign = listed.P.tocoo(), len(listed.terminal), 1 if listed.rewards.min() >= 0 else -1
    sizes = {"rows": P.shape[0], "columns": n, "entries": P.nnz, "row_groups": n}
    builder = datastructures.SparseMatrixBuilder[float](has_custom_row_grouping=True, **sizes)
    firsts = np.searchsorted(listed.states, np.arange(n))
    builder.add_next_values(*(x.tolist() for x in (P.row, P.col, P.data, firsts)))
    labels, ends = models.StateLabeling(n), listed.terminal if listed.goal is None else listed.goal
    for label, members in {"init": [listed.start], "end": np.flatnonzero(ends).tolist()}.items():
        labels.add_label(label)
        labels.set_states(label, datastructures.BitVector(n, members))
    paid = {"optional_state_action_reward_vector": abs(listed.rewards).tolist()}
    parts = builder.build(), labels, {"paid": models.SparseRewardModel[float](**paid)}
    model = models.SparseMdp[float](models.SparseModelComponents[float](*parts))
    asked = ("R" if listed.goal is None else "P") + ("max" if sign > 0 else "min")
    query = stormpy.parse_property(f'{asked}=? [F "end"]')

    def solve(method: str) -> float:
        sound = environments.sound()
        sound.solver().min_max().method = getattr(environments.MinMaxMethod, method.upper())
        return sign * stormpy.model_checking(model, query, environment=sound)[listed.start].value

    return solve


def _policy_iteration(listed: Listed) -> float:
    """Howard's method, where every policy ends or, for the average, has one closed class."""
    P, R, n, gamma = listed.P, listed.rewards, len(listed.terminal), listed.gamma
    index, live = np.arange(n), ~listed.terminal
    policy = R.reshape(n, -1).argmax(1) + index * (len(R) // n)
    while True:
        system = sparse.eye_array(n) - sparse.diags_array((gamma or 1.0) * live) @ P[policy]
        if gamma is None:  # The gain takes the place of the first state's bias.
            system = sparse.hstack([sparse.csc_array(np.ones((n, 1))), system.tocsc()[:, 1:]])
        U = splu(system.tocsc()).solve(R[policy] * live)
        value = U[listed.start if gamma else 0]
        U[0] *= gamma is not None
        Q = R + (gamma or 1.0) * (P @ U)
        greedy = Q.reshape(n, -1).argmax(1) + index * (len(R) // n)
        better = live & (Q[greedy] > Q[policy] + 1e-12 * abs(Q[policy]) + 1e-15 * abs(U).max())
        if not better.any():
            return value
        policy = np.where(better, greedy, policy)
