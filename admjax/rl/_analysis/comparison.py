"""The regret of several agents side by side."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..._numerics.arrays import is_traced
from ...core import FiniteProblem, Problem, batch, learn
from ...core._errors import as_count, as_real, counted
from ...core._interfaces import Policy, as_agent, require_problem
from ...core._pytrees import summary
from .regret import baseline

_LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9)


class Comparison(eqx.Module):
    """The regret of several agents on common problem noise. It shows as a table.

    Attributes:
        regret: That of every run.
        optimal: The reward that the best policy expects, averaged over any draws of the problem.
        uniform: The same for the uniform policy, whose regret is `optimal - uniform`.
        checkpoints: The steps, or episodes, at each checkpoint.
        names: The agents' names, in order.
    """

    regret: Float[Array, "agent run checkpoint"]
    optimal: Float[Array, " checkpoint"]
    uniform: Float[Array, " checkpoint"]
    checkpoints: Int[Array, " checkpoint"]
    names: tuple[str, ...] = eqx.field(static=True)

    @property
    def mean(self) -> Float[Array, "agent checkpoint"]:
        """The mean regret over runs."""
        return self.regret.mean(-2)

    @property
    def standard_error(self) -> Float[Array, "agent checkpoint"]:
        """The standard error of `mean`; infinite for one run."""
        runs = self.regret.shape[-2]
        if runs == 1:
            return jnp.full_like(self.mean, jnp.inf)
        return self.regret.std(-2, ddof=1) / runs**0.5

    def interval(self, confidence: float = 0.95) -> Float[Array, "2 agent checkpoint"]:
        """The lower and upper ends of Student's interval for `mean`."""
        from scipy.special import stdtrit

        level = float(as_real("confidence", confidence, above=0, most=1))
        factor = float(stdtrit(max(self.regret.shape[-2] - 1, 1), (1 + level) / 2))
        reach = factor * self.standard_error
        return jnp.stack([self.mean - reach, self.mean + reach])

    def quantiles(
        self, levels: ArrayLike | Sequence[float] = _LEVELS
    ) -> Float[Array, "*level agent checkpoint"]:
        """Quantiles of the regret over runs; by default the 0.1, 0.25, 0.5, 0.75 and 0.9."""
        if not is_traced(levels) and not (abs(np.asarray(levels) - 0.5) <= 0.5).all():
            raise ValueError(f"levels must be from 0 to 1, not {levels}.")
        return jnp.quantile(self.regret, jnp.asarray(levels, self.regret.dtype), axis=-2)

    def __repr__(self) -> str:
        if is_traced(self) or self.regret.ndim != 3:
            return summary(self)
        numbers = self.mean[None], self.interval(), self.quantiles()
        last = np.concatenate([np.asarray(part)[..., -1] for part in numbers]).T
        rows = [["agent", "regret", "95% interval", *(f"{level:.0%}" for level in _LEVELS)]]
        for name, (mean, low, high, *rest) in zip(self.names, last, strict=True):
            interval = f"{_short(low)} to {_short(high)}"
            rows.append([name, _short(mean), interval, *map(_short, rest)])
        best, uniform = float(self.optimal[-1]), float(self.uniform[-1])
        rows.append(["uniform policy", _short(best - uniform), "exact"])
        runs = self.regret.shape[1]
        title = f"Regret over {counted(runs, 'run')}, where the best policy expects"
        return f"{title} {_short(best)}\n{_aligned(rows)}"


def compare(
    problem: FiniteProblem | Callable[[PRNGKeyArray], FiniteProblem],
    agents: Mapping[str, Policy] | Sequence[Policy],
    *,
    key: PRNGKeyArray,
    runs: int = 100,
    steps: int | None = None,
    episodes: int | None = None,
    episode_steps: int | None = None,
    checkpoints: int | Sequence[int] | None = None,
    progress: bool = False,
) -> Comparison:
    """Run each agent with `learn`, and gather their `regret` beside the exact baselines.

    Args:
        problem: A finite problem, or a function that draws one from a key. Each run then has a
            problem of its own, which is the same for all agents.
        agents: The agents by name, or a list of them to be named after their classes.
        key: The source of all randomness. The other arguments are `learn`'s too.

    Example:
        >>> import jax, admjax as adm
        >>> arms, key = adm.DiscreteMDP([[[1], [1]]], [[0.25, 1.0]], 1), jax.random.key(0)
        >>> print(adm.rl.compare(arms, {"first": [0], "second": [1]}, key=key, steps=8))
        Regret over 100 runs, where the best policy expects 8
        agent           regret  95% interval  10%  25%  50%  75%  90%
        first           6       6 to 6        6    6    6    6    6
        second          0       0 to 0        0    0    0    0    0
        uniform policy  3       exact
    """
    named, runs = _named(agents), as_count("runs", runs)
    marks: Any = checkpoints
    # A tuple of Python integers stays static under `batch`.
    marks = marks if np.ndim(marks) == 0 else tuple(np.asarray(marks).tolist())
    options = {
        "steps": steps,
        "episodes": episodes,
        "episode_steps": episode_steps,
        "checkpoints": marks,
    }
    if isinstance(problem, Problem) or not callable(problem):
        require_problem(problem, FiniteProblem)
        options |= {"runs": runs, "progress": progress}
        scores, optimal, uniform, marks = _scores(problem, named.values(), key, options)
        return Comparison(optimal[None, None] - scores, optimal, uniform, marks, tuple(named))

    if progress:
        raise ValueError("progress=True needs one problem, not a function that draws them.")
    problem_keys, run_keys = jax.random.split(key, (2, runs))
    problems = eqx.filter_vmap(problem)(problem_keys)
    require_problem(problems, FiniteProblem)
    arguments = problems, tuple(named.values()), run_keys, options
    scores, optimal, uniform, marks = batch(_scores, (0, None, 0, None))(*arguments)
    regret = (optimal[:, None] - scores[:, :, 0]).swapaxes(0, 1)
    return Comparison(regret, optimal.mean(0), uniform.mean(0), marks[0], tuple(named))


def _scores(
    problem: Any, agents: Any, key: PRNGKeyArray, options: dict[str, Any]
) -> tuple[Array, Array, Array, Array]:
    """Each agent's expected rewards, those of the two baselines, and the checkpoints."""
    scores, result = [], None
    for agent in agents:
        result = learn(problem, agent, key=key, **options)
        scores.append(result.history.expected_reward)
    assert result is not None
    marks = result.history.steps if options["episodes"] is None else result.history.episodes
    optimal, uniform = (baseline(problem, result, optimal=best) for best in (True, False))
    return jnp.stack(scores), optimal, uniform, marks[0]


def _named(agents: Mapping[str, Policy] | Sequence[Policy]) -> dict[str, Policy]:
    if not isinstance(agents, Mapping | Sequence) or not agents:
        raise ValueError("agents must be a dictionary or a list with at least one agent.")
    if isinstance(agents, Mapping):
        return {str(name): as_agent(agent) for name, agent in agents.items()}
    made = [as_agent(agent) for agent in agents]
    names = [type(agent).__name__ for agent in made]
    return {
        name if names.count(name) == 1 else f"{name} {place}": agent
        for place, (name, agent) in enumerate(zip(names, made, strict=True))
    }


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _short(number: float) -> str:
    """Four significant digits, and all those before the point."""
    return f"{number:.0f}" if abs(number) >= 1000 else f"{number:.4g}"
