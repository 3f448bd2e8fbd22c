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
# # Savings and equilibrium
#
# A household earns a wage that rises and falls by chance. It cannot borrow, so it saves for bad
# years. Firms rent those savings as capital. **What interest rate makes households save just what
# firms want to rent?** This is the economy of Aiyagari (1994), and it takes two calls: `solve` says
# what one household does, and `stationary_distribution` says where a whole population of them ends
# up.
#
# A firm makes `K ** 0.36 * L ** 0.64` from capital and labour, and 8% of its capital wears out each
# year. So an interest rate fixes how much capital it wants for each worker, and the wage that it
# pays.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import admjax as adm

jax.config.update("jax_enable_x64", True)

SHARE, WEAR, GAMMA, RISK = 0.36, 0.08, 0.96, 0.15
ASSETS, INCOMES = 100, 5


def capital_per_worker(rate: jax.Array) -> jax.Array:
    return (SHARE / (rate + WEAR)) ** (1 / (1 - SHARE))


def wage(rate: jax.Array) -> jax.Array:
    return (1 - SHARE) * capital_per_worker(rate) ** SHARE


def household(rate: jax.Array, risk: jax.Array = RISK) -> adm.models.PostDecisionMDP:
    return adm.problems.savings(
        ASSETS, INCOMES, rate, wage(rate), volatility=risk, max_assets=27.0, gamma=GAMMA
    )


# %% [markdown]
# ## One household, and all of them
#
# The state is a level of assets and a level of income, and the action is next year's assets. Under
# the best policy a household wanders through these states for ever. The share of its years that it
# spends in each is also the share of the population that is there in any one year.

# %%
model = household(0.025)
policy = adm.solve(model, tol=1e-6).policy
shares = adm.mdps.stationary_distribution(model, policy).reshape(ASSETS, INCOMES)

assets = np.asarray(model.assets)
saved = assets[np.asarray(policy).reshape(ASSETS, INCOMES)] - assets[:, None]
_, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="compressed")
left.axhline(0, color="lightgrey")
for level in 4, 2, 0:
    left.plot(assets, saved[:, level], label=f"Income {model.incomes[level]:.2f}")
left.set(xlabel="Assets", ylabel="Change in assets", title="What to do: solve")
left.legend(loc="center left", bbox_to_anchor=(0.05, 0.6))
right.bar(assets, shares.sum(1), width=assets[1])
right.set(xlabel="Assets", ylabel="Share of households", title="Where that leads")
plt.show()

# %% [markdown]
# Households save in good years and spend in bad ones. After a run of bad years they have nothing
# left, which is the spike at zero. The steps, and the smaller spikes, come from the grid of assets.
#
# ## The market for capital
#
# Supply is the mean of assets over that distribution. Demand is the capital that firms want for the
# labour on offer. The first rises with the rate and the second falls, so bisection finds where they
# meet.


# %%
def market(rate: jax.Array, model: adm.models.PostDecisionMDP, policy: jax.Array) -> jax.Array:
    """The supply of capital and the demand for it."""
    shares = adm.mdps.stationary_distribution(model, policy).reshape(ASSETS, INCOMES)
    labour = shares.sum(0) @ model.incomes / wage(rate)
    return jnp.stack([shares.sum(1) @ model.assets, labour * capital_per_worker(rate)])


def best_market(rate: jax.Array, risk: jax.Array = RISK) -> jax.Array:
    model = household(rate, risk)
    return market(rate, model, adm.solve(model, tol=1e-6).policy)


def equilibrium(risk: float) -> float:
    low, high = 0.0, 1 / GAMMA - 1
    for _ in range(12):
        supply, demand = best_market(middle := (low + high) / 2, risk)
        low, high = (middle, high) if supply < demand else (low, middle)
    return (low + high) / 2


rate = equilibrium(RISK)
print(f"The market clears at {rate:.2%}. With no risk it would clear at {1 / GAMMA - 1:.2%}.")

rates = np.linspace(0.01, 0.04, 11)
supply, demand = np.array([best_market(each) for each in rates]).T
_, ax = plt.subplots(figsize=(6, 4), layout="compressed")
ax.plot(supply, 100 * rates, label="Households' supply")
ax.plot(demand, 100 * rates, label="Firms' demand")
ax.plot(best_market(rate)[1], 100 * rate, "ko", label="Equilibrium")
ax.axhline(100 * (1 / GAMMA - 1), color="grey", linestyle=":", label="The rate with no risk")
ax.set(xlabel="Capital", ylabel="Interest rate (%)")
ax.legend(loc="lower right")
plt.show()

# %% [markdown]
# Fear of a bad year makes people save even at a rate that does not repay their impatience. The
# extra capital pushes the rate below what it would be in a world with no risk.
#
# ## Why the derivative is zero
#
# Supply plainly rises with the rate. Let us ask for the slope. A policy is a table of whole
# numbers, which JAX holds fixed, so solving inside `grad` gives the same as solving before it.

# %%
policy, nudged = (adm.solve(household(rate + step), tol=1e-6).policy for step in (0, 1e-8))
print(
    f"A nudge to the rate changes {np.not_equal(policy, nudged).sum()} of the {policy.size} actions"
)
slope = jax.jit(jax.grad(lambda rate: market(rate, household(rate), policy)[0]))(rate)
print(f"The derivative of supply in the rate is {slope:g}")

# %% [markdown]
# That is the true derivative. The rate changes only the rewards, and the rewards move the
# population only through the policy. A small enough change in the rate changes none of its
# actions. So supply is a staircase: flat almost everywhere, with a
# jump wherever some household switches to the next level of assets. All of its rise is in the
# jumps, which a derivative does not see.
#
# The *value* has a useful derivative all the same, because at a switch the two actions are worth
# the same. Nothing like that protects an average of assets.
#
# ## A soft policy has a useful one
#
# `soft_value_iteration` takes each action with a probability in proportion to
# `exp(Q / temperature)`. Those probabilities move smoothly with the rate, and
# `stationary_distribution` is differentiable in them. The temperature should be just high enough to
# spread a choice over neighbouring levels.

# %%
TEMPERATURE = 0.003


def soft_market(rate: jax.Array, risk: jax.Array) -> tuple[jax.Array, jax.Array]:
    model = household(rate, risk)
    soft = adm.mdps.soft_value_iteration(model, temperature=TEMPERATURE, tol=1e-3)
    return (both := market(rate, model, soft.policy)), both


# The slopes of supply and demand in the rate and in the risk, and then their levels.
slopes_and_levels = jax.jit(jax.jacfwd(soft_market, (0, 1), has_aux=True))
(by_rate, _), levels = slopes_and_levels(rate, RISK)
below, above = (best_market(rate + step)[0] for step in (-0.002, 0.002))
print(f"The soft slope is {by_rate[0]:.0f}. The staircase rises at {(above - below) / 0.004:.0f}.")

near = rate + np.linspace(-0.0002, 0.0002, 21)
_, ax = plt.subplots(figsize=(6, 4), layout="compressed")
ax.step(100 * near, [best_market(each)[0] for each in near], where="mid", label="Best policy")
ax.plot(100 * near, levels[0] + by_rate[0] * (near - rate), label="Soft policy's tangent")
ax.set(xlabel="Interest rate (%)", ylabel="Supply of capital")
ax.legend()
plt.show()

# %% [markdown]
# The soft policy is a slightly different household, so its supply is not quite the same. But its
# slope follows the trend of the staircase.
#
# ## What does more risk do to the rate?
#
# With a slope, one step of Newton's method all but clears the market. And since supply must go on
# meeting demand, the slopes there say how the equilibrium moves, with no further search.

# %%
print(f"At {rate:.4%}, soft supply exceeds demand by {levels[0] - levels[1]:+.4f}")
soft_rate = rate - float(np.diff(levels)[0] / np.diff(by_rate)[0])
(by_rate, by_risk), levels = slopes_and_levels(soft_rate, RISK)
print(f"At {soft_rate:.4%}, soft supply exceeds demand by {levels[0] - levels[1]:+.4f}")

response = -np.diff(by_risk)[0] / np.diff(by_rate)[0]
searched = (equilibrium(RISK + 0.02) - equilibrium(RISK - 0.02)) / 0.04
print(f"A point more of volatility moves the rate by {response:.2f} points")
print(f"Two more bisections with the best policy give {searched:.2f}")

# %% [markdown]
# More risk means more saving, and so a lower rate.
#
# ## On your own model
#
# | You want | Use |
# |---|---|
# | A model in which many actions lead to one distribution | `adm.models.PostDecisionMDP` |
# | A long-run average under a policy | `stationary_distribution(model, policy) @ quantity` |
# | Its slope in the probabilities, with the policy fixed | `jax.grad` of that |
# | Its slope when the agents respond | The same, with the policy of `soft_value_iteration` |
#
# Check a soft answer against a second temperature. Too low a one brings the staircase back, and too
# high a one describes agents who choose at random.
