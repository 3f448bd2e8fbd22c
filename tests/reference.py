"""Random MDPs and their answers in plain NumPy, sharing no code with the solvers."""

import itertools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import admjax as adm

S, A, K = 6, 3, 3


class Case(NamedTuple):
    successors: np.ndarray
    probs: np.ndarray
    rewards: np.ndarray
    terminal: np.ndarray
    mask: np.ndarray

    @property
    def T(self):
        T = (self.probs[..., None] * (self.successors[..., None] == np.arange(S))).sum(2)
        return np.where(self.terminal[:, None, None], 0, T)

    @property
    def R(self):
        return np.where(self.terminal[:, None], 0, (self.probs * self.rewards).sum(-1))

    def sparse(self, gamma):
        tables = self.successors, self.probs, self.rewards
        return adm.SparseMDP(*tables, gamma, terminal=self.terminal, mask=self.mask)

    def dense(self, gamma):
        return adm.DiscreteMDP(self.T, self.R, gamma, terminal=self.terminal, mask=self.mask)

    def table_free(self, gamma):
        return Lookup(*map(jnp.asarray, self), jnp.asarray(gamma, float))


class Lookup(adm.FiniteProblem):
    successors: jax.Array
    probs: jax.Array
    rewards: jax.Array
    terminal: jax.Array
    mask: jax.Array
    gamma: jax.Array
    n_states: int = eqx.field(static=True, default=S)
    n_actions: int = eqx.field(static=True, default=A)

    def is_terminal(self, state):
        return self.terminal[state]

    def available(self, state):
        return self.mask[state]

    def outcomes(self, state, action):
        at = state, action
        return self.probs[at], self.successors[at], self.rewards[at]


def random_case(seed, *, terminal=None, rewards=None):
    """Mixes the awkward kinds: deterministic rows, periodic chains, ties and odd scales."""
    rng = np.random.default_rng(seed)
    probs = rng.dirichlet(np.full(K, rng.choice([0.3, 3])), (S, A))
    probs = np.where(probs < 0.02, 0, probs)
    certain = rng.random((S, A, 1)) < rng.choice([0, 0.5, 1])
    probs = np.where(certain, np.arange(K) == 0, probs / probs.sum(-1, keepdims=True))
    paid = rng.normal(rng.choice([0, 3, -3]), 1, (S, A, K))
    paid = np.round(paid) if rng.random() < 0.3 else paid * 10.0 ** rng.integers(-3, 4)
    mask = rng.random((S, A)) < 0.8
    mask[np.arange(S), rng.integers(0, A, S)] = True
    ends = np.arange(S) >= S - (rng.choice([0, 0, 1, 2]) if terminal is None else terminal)
    successors = rng.integers(0, S, (S, A, K), dtype=np.int32)
    return Case(successors, probs, paid if rewards is None else rewards(rng), ends, mask)


def savings(n=300):
    """The state is `2 * asset + income`, and the action is the next asset. Utility is -c^-4 / 4."""
    assets, incomes = 20 * np.linspace(0, 1, n) ** 2, np.array([0.01, 1])
    spent = (1.03 * assets.repeat(2) + np.tile(incomes, n))[:, None] - assets
    rewards = np.where(spent > 0, -0.25 / np.maximum(spent, 1e-9) ** 4, 0)
    successors = np.broadcast_to(np.arange(2 * n).reshape(n, 2), (2 * n, n, 2))
    probs = np.broadcast_to(np.tile([[0.5, 0.5], [0.05, 0.95]], (n, 1))[:, None], (2 * n, n, 2))
    return successors, probs, rewards, spent > 0


def solve_exactly(matrix, right):
    """A linear solve, refined in extended precision."""
    x = np.linalg.solve(matrix.astype(float), right.astype(float)).astype(np.longdouble)
    for _ in range(2):
        x += np.linalg.solve(matrix.astype(float), (right - matrix @ x).astype(float))
    return x


def policy_values(case, gamma, policy):
    weights = np.eye(A)[policy] if np.ndim(policy) == 1 else np.asarray(policy)
    T = np.einsum("sa,sat->st", weights.astype(np.longdouble), case.T)
    return solve_exactly(np.eye(S) - gamma * T, (weights * case.R).sum(1))


def all_policies(case):
    """Every deterministic policy, with its chain and rewards."""
    policies = np.array(list(itertools.product(*map(np.flatnonzero, case.mask))))
    return policies, case.T[np.arange(S), policies], case.R[np.arange(S), policies]


def optimal_values(case, gamma):
    """By brute force, then policy improvement in extended precision to settle near ties."""
    policies, T, R = all_policies(case)
    values = np.linalg.solve(np.eye(S) - gamma * T, R[..., None])[..., 0]
    U = policy_values(case, gamma, policies[values.sum(1).argmax()])
    for _ in range(3):
        Q = np.where(case.mask, case.R + gamma * case.T @ U, -np.inf)
        U = policy_values(case, gamma, Q.argmax(1))
    return U


def gains_of(T, R):
    stay = np.eye(S) * (T.sum(-1, keepdims=True) == 0)
    power = (T + stay + np.eye(S)) / 2
    for _ in range(40):
        power = power @ power
        power /= power.sum(-1, keepdims=True)
    return (power @ R[..., None])[..., 0]


def totals_of(T, R):
    """Undiscounted sums over 2**30 steps."""
    total, power = R[..., None], T
    for _ in range(30):
        total, power = total + power @ total, power @ power
    return total[..., 0]


def central_difference(function, x, direction, h=1e-5):
    ahead, behind = (
        function(jax.tree.map(lambda a, d, sign=sign: a + sign * h * d, x, direction))
        for sign in (1, -1)
    )
    return jax.tree.map(lambda a, b: (a - b) / (2 * h), ahead, behind)
