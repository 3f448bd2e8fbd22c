"""The backup of a whole set of alpha vectors, by incremental pruning. It runs on the host.

The sets change size at every step, so the arithmetic is NumPy's, in float64.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from .envelope import Vectors
from .limits import TOO_MANY_VECTORS, LimitReached
from .model import ScaledModel
from .pruning import Pruned

Pruner = Callable[[Vectors], Pruned]

# The most numbers that the candidates of one pruning may hold.
MOST_CANDIDATE_ENTRIES = 2**26


class Layer(NamedTuple):
    """Vectors, how each is earned from the layer before, and what pruning may have cost."""

    alphas: Vectors
    actions: Int[np.ndarray, " n"]
    successors: Int[np.ndarray, "n o"]
    loss: float


def backup(model: ScaledModel, alphas: Vectors, prune: Pruner) -> Layer:
    """Every action, followed by every choice of a vector for each observation, pruned."""
    layers = [_action_backup(model, action, alphas, prune) for action in model.useful_actions]
    *tables, losses = zip(*layers, strict=True)
    return _pruned(Layer(*map(np.concatenate, tables), max(losses)), prune)  # pyright: ignore[reportCallIssue]


def _action_backup(model: ScaledModel, action: int, alphas: Vectors, prune: Pruner) -> Layer:
    n_states, n_observations = model.O.shape[1:]
    first = np.zeros((1, n_observations), int)
    total = Layer(model.R[None, :, action], np.array([action]), first, 0.0)
    for observation in np.flatnonzero(model.O[action].any(0)):
        seen = model.O[action, :, observation, None] * alphas.T
        projected = model.gamma * (model.T[action] @ seen).T
        chosen, loss = prune(projected)
        if (count := len(total.alphas) * len(chosen)) * n_states > MOST_CANDIDATE_ENTRIES:
            raise LimitReached(TOO_MANY_VECTORS, count=count, n_states=n_states)
        old, new = np.indices((len(total.alphas), len(chosen))).reshape(2, -1)
        successors = total.successors[old]
        successors[:, observation] = chosen[new]
        sums = total.alphas[old] + projected[chosen[new]]
        # Adding one vector to each of a pruned set leaves it pruned.
        mixes = min(len(total.alphas), len(chosen)) > 1
        total = Layer(sums, total.actions[old], successors, total.loss + loss)
        total = _pruned(total, prune) if mixes else total
    return total


def _pruned(layer: Layer, prune: Pruner) -> Layer:
    kept, loss = prune(layer.alphas)
    return Layer(layer.alphas[kept], layer.actions[kept], layer.successors[kept], layer.loss + loss)
