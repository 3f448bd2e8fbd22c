"""Dropping the alpha vectors that are best nowhere (book, section 20.5). It runs on the host."""

import math
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ..._numerics.arrays import is_traced
from ..._numerics.ties import first_true, least_tied, near_best
from ...core._errors import as_real
from ...core._pytrees import stored_as
from ...models._checks import Table, as_array, refuse
from .envelope import Envelope, Vector, Vectors
from .limits import check_time

Indices = Int[np.ndarray, " n"]

LEAST_LEAD = 1e-9
# Vectors count as of mixed size once they span this many times a typical value of their surface.
_MIXED = 1e3
# One linear program takes as long as NumPy does for about this many entries of a batch.
_ENTRIES_PER_PROGRAM = 5000


class MaximalBelief(NamedTuple):
    """Where a vector most exceeds a set of others.

    Attributes:
        belief: The belief at which it does.
        margin: By how much; negative if it never does.
    """

    belief: Vector
    margin: float


@stored_as("pomdps.Pruned")
class Pruned(NamedTuple):
    """The vectors kept, in order, and the most that dropping the others costs at any belief."""

    kept: Indices
    loss: float


def maximal_belief(alpha: Table, others: Table) -> MaximalBelief:
    """The belief that maximises `alpha @ b - max(others @ b)`. It runs on the host.

    Example:
        >>> belief, margin = maximal_belief([1, 1], [[2, -1], [-1, 2]])
        >>> belief.round(9).tolist(), round(margin, 9)
        ([0.5, 0.5], 0.5)
    """
    vector, members = _as_vectors("alpha", alpha, 1), _as_vectors("others", others, 2)
    if vector.shape != members.shape[1:]:
        raise ValueError(
            f"alpha has {len(vector)} entries, but the others have {members.shape[1]}."
        )
    lead = _envelope_of(members, vector[None]).lead(vector)
    return MaximalBelief(lead.belief, float(lead.least))


def prune(alphas: Table, *, tol: float | None = None, pointwise: bool = False) -> Indices:
    """The indices, in order, of a minimal set with the same upper surface. It runs on the host.

    Each vector kept leads all the others kept by more than `tol` at some belief. Of equal vectors,
    the first stays.

    Args:
        alphas: One vector in each row.
        tol: The lead that a vector needs. By default about 1e-9 of each state's range.
        pointwise: Drop only a vector that one other matches in every state.

    Example:
        >>> alphas = [[2, -1], [0.4, 0.4], [-1, 2], [-1, 1]]
        >>> prune(alphas).tolist(), prune(alphas, pointwise=True).tolist()
        ([0, 2], [0, 1, 2])
    """
    vectors = _as_vectors("alphas", alphas, 2)
    if tol is None:
        # Counting each state in its own unit changes which beliefs a vector leads at, not whether.
        rivals = vectors[undominated(vectors, 0).kept]
        sizes = np.maximum(np.ptp(rivals, 0), 1e-6 * abs(rivals).max(0))
        steps = np.round(np.log2(np.where(sizes > 0, sizes, 1)) / 20)
        vectors, tol = vectors / 2 ** (20 * steps), LEAST_LEAD
    as_real("tol", tol, least=0)
    return (undominated if pointwise else minimal)(vectors, tol).kept


def undominated(alphas: Vectors, tol: float, deadline: float = math.inf) -> Pruned:
    """Keep the vectors that no single other one matches within `tol` in every state."""
    # Only a vector with a larger sum can dominate.
    rest, kept, loss = np.argsort(-(alphas - alphas.max(0)).sum(1), kind="stable"), [], 0.0
    while len(rest):
        check_time(deadline)
        top = alphas[rest[0]]
        excess = (alphas[rest] - top).max(1)
        # Of the vectors that tie with it in every state, the first stands for all.
        matched = rest[excess <= tol]
        tied = (alphas[matched] >= np.maximum(least_tied(top), top - tol)).all(1)
        kept.append(matched[tied].min())
        if kept[-1] != rest[0]:
            excess = (alphas[rest] - alphas[kept[-1]]).max(1)
        rest, loss = rest[excess > tol], max(loss, excess[excess <= tol].max())
    return Pruned(np.sort(kept), loss)


def minimal(alphas: Vectors, tol: float, deadline: float = math.inf) -> Pruned:
    """Grow the set from witnesses, then drop what later members have made needless."""
    if len(alphas) == 1:
        return Pruned(np.zeros(1, int), 0.0)
    if np.ptp(alphas) > _MIXED * np.median(abs(alphas.max(0))) > 0:
        # Dominated vectors of huge penalties would use up the digits of the linear program.
        rest = undominated(alphas, 0, deadline).kept
        kept, loss = _by_witnesses(alphas[rest], tol, deadline)
        return Pruned(rest[kept], loss)
    return _by_witnesses(alphas, tol, deadline)


def _by_witnesses(alphas: Vectors, tol: float, deadline: float) -> Pruned:
    envelope, dust = Envelope(alphas), 8 * np.finfo(float).eps * abs(alphas).max()
    pending, kept, witnesses = _Pending(alphas, max(tol, dust)), [], []

    def keep(belief: Vector, at: int | None = None) -> None:
        if at is None:
            values = pending.alphas @ belief
            at = int(first_true(near_best(values, dust) & (values >= values.max() - pending.tol)))
        kept.append(pending.indices[at])
        witnesses.append(belief)
        envelope.add(pending.alphas[at])
        pending.drop((pending.alphas - pending.alphas[at]).max(1))

    keep(np.full(alphas.shape[1], 1 / alphas.shape[1]))
    while len(pending.indices):
        check_time(deadline)
        lead = envelope.lead(pending.alphas[-1])
        if lead.least > pending.tol:
            keep(lead.belief)
        elif lead.most > 2 * pending.tol + 1e3 * dust:
            # The program went wrong. Keeping a vector is always safe.
            keep(lead.belief, -1)
        else:
            pending.drop_last(lead.most, envelope)

    members, present, loss = alphas[kept], np.ones(len(kept), bool), pending.loss
    for member in np.argsort(kept)[::-1]:
        present[member], values = False, members @ witnesses[member]
        if values[member] - values[present].max(initial=-np.inf) > pending.tol:
            present[member] = True
            continue
        envelope.switch(member, False)
        if (most := envelope.lead(members[member]).most) > pending.tol:
            present[member] = True
            envelope.switch(member, True)
        else:
            loss += max(most, 0)
    return Pruned(np.sort(np.array(kept)[present]), loss)


def largest_lead(alphas: Vectors, others: Vectors) -> float:
    """A true upper bound on `max(alphas @ b) - max(others @ b)` over all beliefs, and tight."""
    bounds = np.array([(alpha - others).max(1).min() for alpha in alphas])
    envelope, found = _envelope_of(others, alphas), -math.inf
    for at in np.argsort(-bounds):
        if bounds[at] > found:
            found = max(found, min(envelope.lead(alphas[at]).most, bounds[at]))
    return float(found)


class _Pending:
    """The vectors not yet decided, and the largest lead of any that was dropped."""

    def __init__(self, alphas: Vectors, tol: float) -> None:
        self.alphas, self.indices, self.tol, self.loss = alphas, np.arange(len(alphas)), tol, 0.0
        self._pause = self._wait = 0

    def drop(self, leads: Float[np.ndarray, " n"]) -> None:
        stays = leads > self.tol
        self.loss = max(self.loss, leads[~stays].max(initial=0))
        self.alphas, self.indices = self.alphas[stays], self.indices[stays]

    def drop_last(self, lead: float, envelope: Envelope) -> None:
        """Drop the last vector, and try its proof on all others for as long as that pays."""
        self.alphas, self.indices = self.alphas[:-1], self.indices[:-1]
        self.loss, self._wait, before = max(self.loss, lead), self._wait - 1, self.alphas
        if self._wait < 0 and len(before):
            self.drop(envelope.leads_at_most(before))
            paid = len(before) - len(self.alphas) > before.size / _ENTRIES_PER_PROGRAM
            self._wait = self._pause = 0 if paid else 2 * self._pause + 1


def _envelope_of(members: Vectors, queries: Vectors) -> Envelope:
    envelope = Envelope(np.vstack([members, queries]))
    for member in members:
        envelope.add(member)
    return envelope


def _as_vectors(name: str, given: Any, ndim: int) -> np.ndarray:
    if is_traced(given):
        raise ValueError("Pruning runs on the host, so call it outside jit, vmap and grad.")
    array = as_array(name, given).astype(float)
    if array.ndim != ndim or not array.size:
        wanted = "one vector" if ndim == 1 else "a vector in each row, and at least one"
        raise ValueError(f"{name} must hold {wanted}, but its shape is {array.shape}.")
    refuse(~np.isfinite(array), lambda *at: f"{name}{list(map(int, at))} is {array[at]}.")
    return array
