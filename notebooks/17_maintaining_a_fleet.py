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
# # Maintaining a fleet: from a log to a policy
#
# Each quarter, a van is run, serviced or overhauled. We have ten years of records, and the workshop
# has only so many hours. What should the rule be, and what can we promise of it, given that the
# records show the chances of wear only roughly?

# %%
import tempfile
from pathlib import Path
from typing import Any

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import admjax as adm
from admjax.mdps import return_distribution, robust_value_iteration, solve_constrained, trade_off

key = jax.random.key(0)
BLUE, RED, GREY = "#0072B2", "#D55E00", "#999999"
folder = tempfile.TemporaryDirectory()

# %% [markdown]
# ## The log
#
# You would have a log already. We simulate one, so that we can check the answer against the truth.
# A van's age counts the quarters since its last overhaul. An older van wears faster and earns less,
# and a worn van that is run may break down. The mechanics had habits, but no fixed rule.

# %%
GAMMA, VANS, QUARTERS = 0.95, 3000, 40
states = adm.models.Records(age=range(8), wear=["sound", "worn", "broken"])
actions = "run", "service", "overhaul"
labels, wear = pd.DataFrame(list(states)), np.arange(len(states)) % 3
hours = np.array([[0, 6, 20], [0, 8, 20], [0, 16, 28]])[wear]
habit = np.array([[0.7, 0.2, 0.1], [0.6, 0.25, 0.15], [0, 0.6, 0.4]])[wear]


def transitions(van: Any, action: str) -> dict[tuple[int, str], float]:
    age = 0 if action == "overhaul" else min(van.age + 1, 7)
    now, then = ("worn", "broken") if (van.wear, action) == ("worn", "run") else ("sound", "worn")
    risk = (0.15 + 0.04 * age) * (1 if action == "run" else 0.5)
    return {(age, now): 1 - risk, (age, then): risk}


def profit(van: Any, action: str, then: Any) -> float:
    pay = {"sound": (30, 22, 0), "worn": (22, 20, 0), "broken": (-40, -5, -15)}
    return pay[van.wear][actions.index(action)] - van.age


world = adm.models.from_rules(states, actions, transitions, profit, GAMMA, start=(0, "sound"))
runs = adm.rollout(world, habit, key=key, steps=QUARTERS, episodes=VANS, record=True)
visited, taken = np.asarray(runs.states), np.ravel(runs.actions)
now, then = visited[:, :-1].ravel(), visited[:, 1:].ravel()
columns: dict[str, Any] = {"episode": np.arange(VANS).repeat(QUARTERS)}
columns |= {f"state.{field}": labels[field].to_numpy()[now] for field in labels}
columns |= {"action": np.array(actions)[taken], "reward": np.ravel(runs.rewards)}
columns |= {f"next_state.{field}": labels[field].to_numpy()[then] for field in labels}
path = Path(folder.name, "fleet.csv")
pd.DataFrame(columns | {"hours": hours[now, taken]}).to_csv(path, index=False)

records = pd.read_csv(path)
print(records.head().to_string(index=False))

# %% [markdown]
# ## A model, and how far to doubt it
#
# We keep 500 vans apart for a test, and fit a model to the rest. Fitting again, with minus the
# hours as the reward, gives the same model in hours. Nobody ran a broken van, so neither offers
# that.
#
# Each row of probabilities gets a ball of rows around it, which is smaller the more often the row
# was seen. For rows of two outcomes, Hoeffding's inequality puts every true row in its ball with
# chance 95%, if the counts are taken as fixed.

# %%
log, kept_apart = records[records["episode"] >= 500], records[records["episode"] < 500]
fitted, workshop = (
    adm.models.from_log(each, GAMMA, states=states, actions=actions)
    for each in (log, log.assign(reward=-log["hours"]))
)
counts, costs = np.asarray(fitted.counts), -np.asarray(workshop.R)
radius = np.sqrt(2 * np.log(2 * (counts > 0).sum() / 0.05) / np.maximum(counts, 1))
T, true_T = np.asarray(fitted.T), np.asarray(world.T)
assert (abs(true_T - T).sum(-1) <= radius)[counts > 0].all()
print(fitted)

worn = np.flatnonzero(wear == 1)
chance, true_chance = (each[worn, 0][:, wear == 2].sum(1) for each in (T, true_T))
_, ax = plt.subplots(figsize=(6.5, 3.4), layout="compressed")
ax.errorbar(
    range(8), chance, radius[worn, 0] / 2, fmt="o", color=BLUE, label="Fitted, with its ball"
)
ax.plot(true_chance, "--", color="black", label="True")
ax.set(xlabel="Age in quarters", ylabel="Chance of a breakdown", title="Running a worn van")
ax.legend()
plt.show()

# %% [markdown]
# ## What an hour is worth
#
# Profit and hours are expected sums for a new van, discounted by 0.95 a quarter. `trade_off` gives
# the most profit for every number of hours. We draw that for the fitted model, and for the model in
# the balls that is worst for profit. There, vans wear faster, so they earn less and take longer.

# %%
BUDGET = 60.0
worst_model = robust_value_iteration(fitted, radius=radius).worst_model

_, ax = plt.subplots(figsize=(6.5, 3.8), layout="compressed")
for model, colour, name in (fitted, BLUE, "Fitted model"), (worst_model, RED, "Worst model"):
    earned, spared = np.asarray(trade_off(model, -costs).values).T
    ax.plot(-spared, earned, "o-", color=colour, markersize=4, label=name)
ax.axvline(BUDGET, color=GREY, linestyle=":", label="Budget")
ax.set(xlabel="Workshop hours", ylabel="Most profit")
ax.legend()
plt.show()

# %% [markdown]
# ## Two plans
#
# The trusting plan spends the budget on the fitted model. The careful one spends a little less than
# the budget on the worst model. Each draws its action in one state, so as to use up its hours.

# %%
plans = {
    "Trusting": solve_constrained(fitted, costs=costs, limits=BUDGET),
    "Careful": solve_constrained(worst_model, costs=costs, limits=BUDGET - 0.1),
}
careful = plans["Careful"]

_, axes = plt.subplots(2, figsize=(7, 4.6), layout="constrained")
for ax, (name, plan) in zip(axes, plans.items(), strict=True):
    adm.plot.fields(fitted, plan, x="age", y="wear", ax=ax).set_title(name)
plt.show()

# %% [markdown]
# No van of age 0 was ever broken, so the action in that corner means nothing.
#
# ## What we can promise
#
# A constrained solve speaks of one model only. To cover them all, we ask for each plan's worst
# case, once in profit and once in hours. **On every model in the balls, the expected profit is at
# least the first, and the expected hours are at most the second.**


# %%
def worst(model: Any, policy: Any) -> float:
    found = robust_value_iteration(model, radius=radius, policy=policy)
    return float(found.value) - float(found.error_bound)


def outcome(T: np.ndarray, policy: Any) -> np.ndarray:
    """The hours and the profit of a new van, by plain linear algebra."""
    chain = np.einsum("sa,sat->st", np.asarray(policy), T)
    paid = np.einsum("sa,csa->sc", np.asarray(policy), np.array([costs, fitted.R]))
    return np.linalg.solve(np.eye(len(states)) - GAMMA * chain, paid)[0]


promises = {
    name: (-worst(workshop, x.policy), worst(fitted, x.policy)) for name, x in plans.items()
}
for name, (most, least) in promises.items():
    used, earned = outcome(true_T, plans[name].policy)
    assert used <= most and earned >= least
    print(f"{name:8}  hours: at most {most:.1f}, truly {used:.1f}", end="  ")
    print(f"profit: at least {least:.1f}, truly {earned:.1f}")
assert promises["Careful"][0] <= BUDGET  # If not, lower the limit and plan again.

ceiling = solve_constrained(worst_model, costs=costs, limits=BUDGET)
print(f"No policy can promise over {ceiling.value + ceiling.error_bound:.1f} within the budget.")
print(f"One more hour is worth {ceiling.multipliers:.2f}.")

# %% [markdown]
# The careful plan is only a candidate for the best promise. But the worst model is one of those in
# the balls, so its optimum is a ceiling, and here little lies between the two.
#
# To test the promises, we draw 500 models with every row at one end of its ball, and work out both
# plans on each without the solvers.

# %%
rng, possible = np.random.default_rng(0), T > 0
shift = np.where(possible.cumsum(-1) == 1, 1, -1) * possible * (possible.sum(-1) == 2)[..., None]
leanings = rng.random((500, 1, 1, 1))
signs = np.where(rng.random((500, *radius.shape, 1)) < leanings, 1, -1)
models = (T + signs * shift * radius[..., None] / 2).clip(0, 1)

_, ax = plt.subplots(figsize=(7, 4.2), layout="compressed")
for (name, plan), colour in zip(plans.items(), (BLUE, RED), strict=True):
    used, earned = np.array([outcome(each, plan.policy) for each in models]).T
    most, least = promises[name]
    assert used.max() <= most and earned.min() >= least
    ax.plot(used, earned, ".", color=colour, alpha=0.3, markersize=4)
    ax.plot(
        [most - 3, most, most], [least, least, least + 4], color=colour, label=f"{name}: promise"
    )
    ax.plot(*outcome(true_T, plan.policy), "*", color="black", markersize=11)
ax.axvline(BUDGET, color=GREY, linestyle=":", label="Budget")
ax.set(xlabel="Workshop hours", ylabel="Profit", title="Models in the balls, and the truth (stars)")
ax.legend()
plt.show()

# %% [markdown]
# ## What we cannot promise
#
# The budget holds for the mean. A single van may well take more, as the distribution of its hours
# on the fitted model shows.

# %%
spread = return_distribution(workshop, careful.policy)
needed, shares = -np.asarray(spread.returns), np.asarray(spread.probs)
print(f"{shares[needed > BUDGET].sum():.0%} of vans take over {BUDGET:g} hours.")
print(f"The worst 5% take {-spread.cvar(0.05):.0f} on average.")

_, ax = plt.subplots(figsize=(6.5, 3), layout="compressed")
ax.hist(needed, np.arange(20, 102, 2), weights=shares, color=RED)
ax.axvline(BUDGET, color="black", linestyle=":", label="Budget")
ax.set(xlabel="Workshop hours of one van", ylabel="Share of vans")
ax.legend()
plt.show()

# %% [markdown]
# Nor do the balls cover an outcome that the log never showed, an error in an outcome's profit or
# hours, or a cause of wear that the state leaves out.
#
# ## The table, and a last test
#
# The table is what the workshop gets. `off_policy_value` judges it on the vans that we kept apart,
# by reweighting what happened to them. Its error grows quickly with the horizon, so we ask about
# the first two years.

# %%
table = adm.models.to_frame(fitted, careful)[counts.any(1)]
adm.save(Path(folder.name, "policy.csv"), table)
print(table.pivot(index="age", columns="wear", values="action")[list(states.fields["wear"])])

estimate = adm.validation.off_policy_value(kept_apart, table, gamma=GAMMA, horizon=8)
low, high = np.asarray(estimate.interval)
truth = adm.evaluate(world, careful.policy, horizon=8).value
before = np.asarray(runs.rewards)[:500, :8].mean(0) @ GAMMA ** np.arange(8)
print(f"Two years' profit: {low:.1f} to {high:.1f}, truly {truth:.1f}. Habit earned {before:.1f}.")
folder.cleanup()

# %% [markdown]
# `docs/fleet.md` is the short form of this notebook. `docs/data.md` covers logs and tables, and
# `docs/risk.md` the solvers. For seasons and repair times, see `docs/time.md`.
