"""Random POMDPs, and plain NumPy answers to compare with."""

import numpy as np

import admjax as adm
from admjax.models._mdp.entries import Entries, from_entries


def random_pomdp(seed, shape=(2, 3, 2), gamma=0.9, scale=1.0):
    rng, (s, a, o) = np.random.default_rng(seed), shape
    T, O = rng.dirichlet(np.full(s, 0.5), (s, a)), rng.dirichlet(np.full(o, 0.5), (a, s))
    start = rng.dirichlet(np.ones(s))
    return adm.DiscretePOMDP(T, scale * rng.normal(size=(s, a)), O, gamma, start=start)


def wide_pomdp(n=200):
    """A sparse ring with one row that reaches every state, and so overflows."""
    rng = np.random.default_rng(0)
    states, actions = np.indices((n, 2)).reshape(2, -1)[:, :-1]
    columns = (
        np.append(states, np.full(n, n - 1)),
        np.append(actions, np.ones(n, int)),
        np.append((states + actions + 1) % n, np.arange(n)),
        np.append(np.ones(len(states)), rng.dirichlet(np.ones(n))),
    )
    mdp = from_entries(Entries(*columns, rng.normal(size=len(columns[0]))), (n, 2), 0.9)
    assert mdp.overflow is not None
    return adm.DiscretePOMDP(mdp=mdp, O=rng.dirichlet(np.ones(2), (2, n)))


def kernel(pomdp):
    """`K[a, o, s, s']`."""
    return np.einsum("sat,ato->aost", pomdp.T, pomdp.O)


def tree_q(pomdp, belief, horizon):
    """The value of each first action, by expanding every history."""
    K, R, gamma = kernel(pomdp), np.asarray(pomdp.R, float), float(pomdp.gamma)

    def q(weights, steps):
        later = q(np.tensordot(weights, K, (-1, 2)), steps - 1).max(-1).sum(-1) if steps > 1 else 0
        return weights @ R + gamma * later

    return q(np.asarray(belief, float), horizon)


def controller_alphas(pomdp, actions, successors, horizon=None):
    """The values of a controller, from its full linear system."""
    psi, eta = np.asarray(actions), np.asarray(successors)
    psi = psi.astype(float) if psi.ndim == 2 else np.eye(pomdp.n_actions)[psi]
    eta = eta if eta.ndim == 4 else np.eye(len(eta))[eta][:, None].repeat(pomdp.n_actions, 1)
    K = np.einsum("sat,ato->aost", np.asarray(pomdp.T, float), np.asarray(pomdp.O, float))
    rewards = (psi @ np.asarray(pomdp.R, float).T).ravel()
    chain = np.einsum("xa,xaoy,aost->xsyt", psi, eta, K).reshape(len(rewards), -1)
    chain *= float(pomdp.gamma)
    if horizon is None:
        values = np.linalg.solve(np.eye(len(chain)) - chain, rewards)
    else:
        values = sum(np.linalg.matrix_power(chain, step) @ rewards for step in range(horizon))
    return values.reshape(len(psi), -1)
