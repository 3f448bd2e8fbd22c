"""Letting the players learn together, and measuring what they end with."""

from typing import Any

import jax
from jaxtyping import ArrayLike, PRNGKeyArray

from ..._numerics.arrays import is_traced
from ..._numerics.xla.batching import in_turn
from ...core import Agent, learn
from ...core._interfaces import Policy
from .._common.arguments import checked_tol, horizon_of, profile_of, tables_of
from .._common.evaluation import checked_solution
from .._common.solution import TabularSolution
from .._common.tables import Game


def self_play(
    game: Game,
    agent: Policy,
    *,
    key: PRNGKeyArray,
    steps: int,
    episode_steps: int | None = None,
    tol: ArrayLike | None = None,
) -> TabularSolution:
    """Let the players learn together for one run, and measure the policies that they end with.

    Learning need not settle, which is no error: `.converged` tells whether the result is an
    equilibrium. For many runs, `vmap` over `key`.

    Args:
        agent: One agent, of which every player gets a copy, or a tuple with one per player.
        key, steps, episode_steps: As for `admjax.learn`.
        tol: As for `nash_equilibrium`.

    Example:
        >>> import jax, admjax as adm
        >>> game = adm.problems.rock_paper_scissors()
        >>> agent = adm.games.FictitiousPlay(game)
        >>> result = adm.games.self_play(game, agent, key=jax.random.key(0), steps=2000)
        >>> float(result.regret) < 0.02
        True
    """
    horizon, tol = horizon_of(game, None), checked_tol(tol)
    tables = tables_of(game, horizon)
    agents: Any = (agent,) * game.n_players if isinstance(agent, Agent) else agent

    def learned() -> Any:
        sizes: Any = {"steps": steps, "episode_steps": episode_steps, "checkpoints": 1}
        policy = learn(game, agents, key=key, **sizes).policy
        return jax.tree.map(lambda leaf: leaf[0] if hasattr(leaf, "ndim") else leaf, policy)

    bulky = isinstance(agents, tuple) and all(getattr(a, "_is_bulky", False) for a in agents)
    policy = in_turn(learned) if bulky and is_traced(game, agents, key) else learned()
    profile = profile_of(game, policy, horizon)
    return checked_solution(tables, profile, tol, horizon=horizon, throw=True, iterations=steps)
