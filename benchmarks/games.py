"""Many small games against QuantEcon."""

from collections.abc import Callable

import jax
import numpy as np

import admjax as adm

from ._race import Row, race

GAMES, ACTIONS, BLOCKS = 10_000, 5, 16


def small_games() -> Row:
    """`solve`, which takes a pure equilibrium where there is one."""
    return _small("solve", adm.solve)


def small_games_pivoting() -> Row:
    """The same Lemke-Howson path as the peer's, in every game."""
    return _small("lemke_howson", adm.games.lemke_howson)


def _small(name: str, solver: Callable[[adm.SimpleGame], adm.games.Solution]) -> Row:
    from quantecon import game_theory

    R = np.random.default_rng(0).random((GAMES, 2, ACTIONS, ACTIONS))
    built = [game_theory.NormalFormGame(np.moveaxis(payoffs, 0, -1)) for payoffs in R]
    solve = jax.jit(jax.vmap(lambda R: solver(adm.SimpleGame(R))))
    shared = adm.batch(solve)
    whole, blocks = jax.device_put((R, R.reshape(BLOCKS, -1, *R.shape[1:])))
    times = race(
        {
            "ours": lambda: solve(whole),
            "shared": lambda: shared(blocks),
            "peer": lambda: [game_theory.lemke_howson(game) for game in built],
        }
    )
    ours, peer = times["ours"].result.policy, np.swapaxes(times["peer"].result, 0, 1)
    regrets = [_regret(R, *map(np.asarray, policy)) for policy in (ours, peer)]
    return Row(
        f"{GAMES:,} random {ACTIONS} x {ACTIONS} games, vmap of {name}",
        times["ours"],
        "QuantEcon",
        times["peer"],
        target=8,
        note=f"largest regrets {regrets[0]:.0e} and {regrets[1]:.0e}; "
        f"{times['shared'].seconds * 1e3:.2g} ms with batch over {BLOCKS} blocks",
        fits=max(regrets) < 1e-9,
    )


def _regret(R: np.ndarray, x: np.ndarray, y: np.ndarray) -> float:
    earned = np.einsum("gij,gj->gi", R[:, 0], y), np.einsum("gij,gi->gj", R[:, 1], x)
    return max((Q.max(1) - (Q * own).sum(1)).max() for Q, own in zip(earned, (x, y), strict=True))
