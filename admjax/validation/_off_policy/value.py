"""A policy's value from episodes that another policy played."""

from typing import Any, Literal

import numpy as np
from jaxtyping import ArrayLike

from ..._numerics.arrays import float_dtype, is_traced, to_device
from ...core import FiniteProblem
from ...core._errors import as_count, as_real, suggestion
from ...models._mdp import require_finite
from ...models._records import read_steps
from .._monte_carlo import Estimate, as_confidence
from .evidence import Evidence
from .maximum_likelihood import maximum_likelihood
from .support import visits_of
from .target import TWO_READINGS, as_target
from .weighting import doubly_robust, importance_sampling

_METHODS = {
    "doubly_robust": doubly_robust,
    "importance_sampling": importance_sampling,
    "maximum_likelihood": maximum_likelihood,
}
Method = Literal["doubly_robust", "importance_sampling", "maximum_likelihood"]


def off_policy_value(
    log: Any,
    policy: Any,
    *,
    gamma: ArrayLike,
    horizon: int | None = None,
    model: FiniteProblem | None = None,
    method: Method = "doubly_robust",
    confidence: ArrayLike = 0.95,
    encoding: str = "utf-8-sig",
) -> Estimate:
    """What `policy` would earn from the starts of a log's episodes. Runs on the host.

    The estimate is the mean over the episodes of `X_0`, where `X_horizon = 0` and

        X_t = U_t(s) + policy(a | s) / propensity * (r + gamma X_{t+1} - Q_t(s, a))

    `U` and `Q` are the policy's values on a model that is fitted to other episodes. The mean is
    right if either that model or the propensities are (Jiang and Li, 2016). The standard error
    allows for heavy weights that no episode happened to carry.

    Args:
        log: As for `models.from_log`, with its episodes marked. With no column `propensity`, an
            action's chance is its share of the steps from its state.
        policy: `{state: action}`, `{state: {action: probability}}` or a solution's frame from
            `models.to_frame`, by label. Or a table of actions or probabilities, or a `TimedPolicy`,
            by index. It must not have been chosen by this log, or the estimate flatters it.
        gamma: The discount, from 0 to 1.
        horizon: The number of steps to count. If every episode ends, it may be left out.
        model: The MDP whose indices the policy uses, unless the log holds those indices. Only its
            labels and terminal states are read. With it, `policy` is any that `evaluate` takes.
        method: `"importance_sampling"` has 0 for `U` and `Q`. `"maximum_likelihood"` is the value
            on the fitted model, which is far more precise over long horizons, but right only if the
            logged state is all that the future depends on.
        confidence: The share of such intervals that should hold the true value.
        encoding: The encoding of a file.

    Raises:
        ValueError: If the policy takes actions that the log never shows, which names the states.
            Or if a row is not valid, which names it.

    Example:
        >>> import admjax as adm
        >>> log = {
        ...     "episode": range(400),
        ...     "state": ["new"] * 400,
        ...     "action": ["run", "fix", "run", "run"] * 100,
        ...     "reward": [4, -3, 5, 3] * 100,
        ...     "next_state": ["new"] * 400,
        ... }
        >>> estimate = adm.validation.off_policy_value(log, {"new": "run"}, gamma=0.9, horizon=1)
        >>> round(float(estimate.value), 2), round(float(estimate.standard_error), 2)
        (4.0, 0.05)
    """
    from scipy.special import stdtrit

    if is_traced(policy, gamma, confidence):
        raise ValueError(
            "off_policy_value runs on the host, so call it outside jit, vmap and grad."
        )
    if method not in _METHODS:
        raise ValueError(f"There is no method {method!r}. {suggestion(str(method), _METHODS)}")
    as_real("gamma", gamma, least=0, most=1)
    tail = (1 - float(as_confidence(confidence))) / 2
    if model is not None:
        require_finite(model)
    given = None if horizon is None else as_count("horizon", horizon)
    steps = read_steps(log, encoding, model, given)
    target = as_target(policy, steps, model)
    evidence = Evidence(steps, target, float(np.asarray(gamma)))
    visits = visits_of(evidence)
    if target.in_doubt:
        raise ValueError(TWO_READINGS)

    # Weights that overflow give an infinite error, which is the truth about them.
    with np.errstate(over="ignore", invalid="ignore"):
        value, variance = _METHODS[method](evidence, visits)
        error, count = np.sqrt(np.nan_to_num(variance, nan=np.inf, posinf=np.inf)), steps.n_episodes
        if error <= 1e-7 * abs(value) / count:
            # As in `rollout`: where all agree, what one more episode could change.
            error = (max(abs(value), abs(steps.rewards).max(initial=0)) or np.inf) / count
        may_be_zero = method == "importance_sampling" or steps.ends.any()
        span = np.ptp(np.append(steps.rewards, [0.0] * bool(may_be_zero)))
        margin = -stdtrit(count - 1, tail) * error + span * visits.unsupported_steps
        ends = value + np.array([-margin, margin])
        numbers = value, error, ends, 0.0 if steps.is_limited else visits.unfinished
        return Estimate(*(to_device(number, float_dtype()) for number in numbers))
