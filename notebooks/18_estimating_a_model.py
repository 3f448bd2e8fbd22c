# ---
# jupyter:
#   jupytext:
#     text_representation:
#       extension: .py
#       format_name: percent
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Estimating a model from choices: Rust's bus engines
#
# Each month, the manager of a bus fleet keeps each engine or replaces it. Upkeep rises with the
# mileage, and a new engine costs a lump sum. We see the mileages and his choices, but not the
# costs. John Rust's method of 1987 finds them: solve the manager's problem for a guess at the
# costs, and move the guess until the choices that we saw are likeliest. That needs the derivative
# of the solution, which `soft_value_iteration` has.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.typing import ArrayLike

import admjax as adm
from admjax.mdps import soft_value_iteration, stationary_distribution

key = jax.random.key(0)
BLUE, RED, GREY = "#0072B2", "#D55E00", "#999999"

# %% [markdown]
# ## The manager's problem
#
# Mileage comes in 90 bins of 5,000 miles, and a bus moves on by 0, 1 or 2 bins in a month. There
# are two costs: a new engine, and a month's upkeep at the top of the range.
#
# The manager also knows things that we do not, such as a rattle or an idle mechanic. If they add
# independent Gumbel noise to the worth of each action, his values obey the soft Bellman equation,
# and he picks an action with probability `exp(Q - U)`. The noise sets the unit of cost.

# %%
BINS, GAMMA = 90, 0.99
names = "New engine", "Upkeep"
true_costs, true_jumps = np.array([10.0, 0.4]), np.array([0.35, 0.6, 0.05])
driven = np.arange(BINS)[:, None] * [1, 0]  # the mileage after keeping, and after replacing
successors = np.minimum(driven[..., None] + np.arange(3), BINS - 1)


def garage(costs: ArrayLike, jumps: ArrayLike) -> adm.SparseMDP:
    rewards = -costs[1] * driven / BINS - costs[0] * np.array([[0, 1]])
    probs = jnp.broadcast_to(jumps, successors.shape)
    return adm.SparseMDP(successors, probs, rewards, GAMMA, start=0, actions=["keep", "replace"])


@jax.jit
def choices(costs: ArrayLike, jumps: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """The log-probability of each action at each mileage, and its derivative in the costs."""

    def log_chances(costs: jax.Array) -> tuple[jax.Array, ...]:
        solution = soft_value_iteration(garage(costs, jumps))
        return (jax.nn.log_softmax(solution.Q),) * 2

    return jax.jacfwd(log_chances, has_aux=True)(costs)[::-1]


# %% [markdown]
# ## The data
#
# A fleet is 100 buses over 20 years. We simulate 100 such fleets. The first is our data, and the
# others will test the standard errors. The likelihood needs only counts: of each choice at each
# mileage, and of each jump.

# %%
FLEETS, BUSES, MONTHS = 100, 100, 240
manager = np.exp(choices(true_costs, true_jumps)[0])
world = garage(true_costs, true_jumps)
runs = adm.rollout(world, manager, key=key, steps=MONTHS, episodes=FLEETS * BUSES, record=True)
mileages = np.reshape(runs.states, (FLEETS, BUSES, -1))
actions = np.reshape(runs.actions, (FLEETS, BUSES, -1))


def counts_of(fleet: int) -> tuple[np.ndarray, np.ndarray]:
    before, after, chosen = mileages[fleet, :, :-1], mileages[fleet, :, 1:], actions[fleet]
    counts = np.bincount((2 * before + chosen).ravel(), minlength=2 * BINS).reshape(BINS, 2)
    setting_out = driven[before, chosen]
    jumps = np.bincount((after - setting_out)[setting_out < BINS - 2], minlength=3)
    return counts, jumps / jumps.sum()


counts, jumps = counts_of(0)
print(f"{counts.sum():,} bus-months, {counts[:, 1].sum()} new engines, jumps {jumps.round(3)}")

_, ax = plt.subplots(figsize=(8, 3), layout="compressed")
for bus, colour in enumerate((BLUE, RED, GREY)):
    ax.plot(np.arange(MONTHS + 1) / 12, 5 * mileages[0, bus], color=colour)
ax.set(xlabel="Year", ylabel="Thousand miles on the engine", title="Three of the buses")
plt.show()

# %% [markdown]
# ## Maximum likelihood
#
# The jumps are estimated by their shares. For the costs we use Fisher's scoring, which is Newton's
# method with the expected information in place of the Hessian. It needs only first derivatives.
# Those come from the Bellman equation at its solution, and not from unrolling the solver. The
# inverse of the information is the estimate's covariance.


# %%
def estimate(counts: np.ndarray, jumps: np.ndarray, costs: ArrayLike) -> tuple[np.ndarray, ...]:
    """From a first guess to the likeliest costs, their covariance, and the path to them."""
    costs, path = np.array(costs), []
    for _ in range(30):
        log_chances, scores = (np.asarray(part, float) for part in choices(costs, jumps))
        path.append([*costs, (counts * log_chances).sum()])
        expected = counts.sum(1, keepdims=True) * np.exp(log_chances)
        covariance = np.linalg.inv(np.einsum("sa,sai,saj->ij", expected, scores, scores))
        step = covariance @ np.einsum("sa,sai->i", counts, scores)
        if (abs(step) < 0.01 * np.sqrt(covariance.diagonal())).all():
            return costs, covariance, np.array(path)
        costs = costs + step
    raise RuntimeError("Fisher's scoring did not converge.")


costs, covariance, path = estimate(counts, jumps, np.array([5.0, 0.1]))
errors = np.sqrt(covariance.diagonal())
print(f"Log-likelihood {path[0, 2]:.1f} at first, and {path[-1, 2]:.1f} after {len(path)} solves")
for name, found, error, truth in zip(names, costs, errors, true_costs, strict=True):
    print(f"{name:11} {found:6.3f}, standard error {error:.3f}; truth {truth:g}")

# %% [markdown]
# The same derivatives carry the uncertainty over to the fitted chance of a replacement.

# %%
log_chances, scores = (np.asarray(part)[:, 1] for part in choices(costs, jumps))
margin = 1.96 * np.sqrt(np.einsum("si,ij,sj->s", scores, covariance, scores))
miles, groups = 5 * np.arange(BINS), counts.reshape(-1, 5, 2).sum(1)
enough = groups.sum(1) >= 100

_, ax = plt.subplots(figsize=(7, 3.8), layout="compressed")
band = np.exp(log_chances - margin), np.exp(log_chances + margin)
ax.fill_between(miles, *band, color=BLUE, alpha=0.2, linewidth=0, label="95% band")
ax.plot(miles, np.exp(log_chances), color=BLUE, label="Fitted")
ax.plot(miles, manager[:, 1], "--", color="black", label="True")
shares = groups[enough, 1] / groups[enough].sum(1)
ax.plot(miles[2::5][enough], shares, "o", color=RED, label="Share in the data")
ax.set(xlabel="Thousand miles on the engine", ylabel="Chance of replacing it this month")
ax.legend()
plt.show()

# %% [markdown]
# ## Are the standard errors right?
#
# They rest on a large-sample argument, and take the jumps as known. Since we made the world, we
# can check them: estimate again on each fleet. New numbers compile nothing, so this is quick. With
# 100 fleets, the actual error is itself known only to within about 15%.

# %%
fits = [estimate(*counts_of(fleet), costs) for fleet in range(FLEETS)]
found = np.array([fit[0] for fit in fits])
claimed = np.sqrt([fit[1].diagonal() for fit in fits])
covered = (abs(found - true_costs) <= 1.96 * claimed).mean(0)
for name, *figures in zip(names, claimed.mean(0), found.std(0, ddof=1), covered, strict=True):
    print(
        "{:11} claimed error {:.3f}, actual {:.3f}; {:.0%} of intervals hold".format(name, *figures)
    )

turns = np.linspace(0, 2 * np.pi, 200)
circle = np.sqrt(-2 * np.log(0.05)) * np.stack([np.cos(turns), np.sin(turns)])
_, ax = plt.subplots(figsize=(6, 4.2), layout="compressed")
ax.plot(*found[1:].T, ".", color=GREY, label="Other fleets")
ax.plot(*costs, "o", color=BLUE, label="Our fleet")
ellipse = costs[:, None] + np.linalg.cholesky(covariance) @ circle
ax.plot(*ellipse, color=BLUE, label="Its 95% region")
ax.plot(*true_costs, "*", color=RED, markersize=14, label="Truth")
ax.set(xlabel="Cost of a new engine", ylabel="Cost of upkeep")
ax.legend()
plt.show()

# %% [markdown]
# The two costs err together. Their ratio sets the mileage at which engines go, which the data show
# well. Their size shows only in how much that mileage varies.
#
# ## What if engines were cheaper?
#
# A curve fitted to the choices could not say, since the manager would change his rule. With his
# costs in hand, we solve his problem again at each price, and count the engines that the new rule
# buys in the long run.

# %%
prices = np.linspace(0.4, 1.6, 13)


def demand(costs: np.ndarray, jumps: np.ndarray, price: float) -> float:
    costs = costs * [price, 1]
    rule = np.exp(choices(costs, jumps)[0])
    shares = stationary_distribution(garage(costs, jumps), rule)
    return 12 * BUSES * np.asarray(shares) @ rule[:, 1]


_, ax = plt.subplots(figsize=(6, 3.6), layout="compressed")
ax.plot(100 * prices, [demand(costs, jumps, p) for p in prices], color=BLUE, label="Estimated")
truth = [demand(true_costs, true_jumps, p) for p in prices]
ax.plot(100 * prices, truth, "--", color="black", label="True")
ax.set(xlabel="Price of an engine, % of today's", ylabel="Engines a year, for 100 buses")
ax.set_ylim(0)
ax.legend()
plt.show()

# %% [markdown]
# The data held one price, and the model predicts the demand at all of them. That rests on its
# form: the discount, the linear upkeep and the Gumbel noise were assumed, and not estimated.
#
# `docs/data.md` covers fitting transitions to a log, and judging a policy by one.
# `docs/imitation.md` covers learning rewards with many features.
