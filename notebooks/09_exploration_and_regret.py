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
# # Exploration and regret
#
# An agent that does not know its world must choose between what looks best and what it has not
# tried. *Regret* is the bill: the reward that the best policy expects, less the agent's own.
# admjax solves the problem exactly to find the first term, so regret has a true zero.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np

import admjax as adm
from admjax import bandits

key = jax.random.key(0)

# %% [markdown]
# ## Three headlines
#
# An editor shows each reader one of three headlines, and sees only whether they click. Four
# strategies each get 200 runs of 3,000 readers.

# %%
headlines = adm.problems.headline_bandit()
print("Chance of a click:", headlines.R[0])

strategies = {
    "Greedy": bandits.Greedy(),
    "Epsilon-greedy": bandits.EpsilonGreedy(0.1),
    "UCB1": bandits.UCB1(c=0.5),
    "Thompson": bandits.Thompson(),
}
comparison = adm.rl.compare(headlines, strategies, key=key, steps=3000, runs=200)
print(comparison)
adm.plot.regret(comparison, xlabel="Readers").set_title("Clicks lost, with 95% bands")
plt.show()

# %% [markdown]
# Greedy's regret is nearly a straight line: it goes on paying for its first mistakes. The other
# curves bend as they learn. Epsilon-greedy can never flatten, since it shows a tenth of its readers
# a random headline for ever.
#
# A mean hides how a strategy fails, so look at the runs one by one.

# %%
final = np.asarray(comparison.regret[:, :, -1])
_, axes = plt.subplots(1, 4, figsize=(11, 2.8), sharex=True, sharey=True, layout="compressed")
for ax, name, runs in zip(axes, comparison.names, final, strict=True):
    ax.hist(runs, np.linspace(final.min(), final.max(), 30), color="#0072B2")
    ax.set(title=name, xlabel="Regret of a run")
axes[0].set_ylabel("Runs")
plt.show()

# %% [markdown]
# Greedy has three clumps, one for each headline that it can settle on. It is either nearly perfect
# or wrong for good. Exploring is insurance against the second.
#
# ## How much to explore
#
# For short horizons there is no need to sample. `bandits.policy_evaluation` sums over every
# possible count of wins and losses, and `vmap` sweeps a setting. Take two arms whose chances are
# drawn uniformly, and 50 pulls. `BayesOptimal` is the best that any strategy can do there.

# %%
PULLS = 50
settings = np.linspace(0, 0.6, 25)


def exact_regret(strategy: bandits.Strategy) -> jax.Array:
    return bandits.policy_evaluation(2, strategy, horizon=PULLS).regret


sweeps = {
    "Epsilon-greedy, by epsilon": jax.vmap(lambda x: exact_regret(bandits.EpsilonGreedy(x))),
    "UCB1, by c": jax.vmap(lambda x: exact_regret(bandits.UCB1(c=x))),
}
regrets = {name: np.asarray(sweep(settings)) for name, sweep in sweeps.items()}
least = float(exact_regret(bandits.BayesOptimal(2, horizon=PULLS)))
for name, regret in regrets.items():
    print(f"{name}: {regret.min():.3f} at {settings[regret.argmin()]:.3f}")
print(f"Bayes-optimal: {least:.3f}")

series = {name: (settings, regret) for name, regret in regrets.items()}
series["Bayes-optimal"] = settings, np.full_like(settings, least)
ax = adm.plot.curves(series, xlabel="Setting (0 is greedy)", ylabel="Exact regret")
ax.set_title(f"Two unknown arms, {PULLS} pulls")
plt.show()

# %% [markdown]
# Over so few pulls, exploring at random does not pay at all. Exploring where the doubt is, as UCB1
# does, closes most of the gap to the optimum.
#
# ## When the reward is several steps away
#
# In the river swim, a small reward lies at the start and a large one at the far end, against the
# current. Random moves seldom get there, so an agent has to *plan* to explore. PSRL draws a
# plausible river and acts as if it were true. Q-learning only adds random moves.

# %%
river = adm.problems.river_swim()
agents = {
    "Q-learning": adm.rl.QLearning(epsilon=0.1, gamma=0.95),
    "PSRL": adm.rl.PSRL(),
}
swims = adm.rl.compare(river, agents, key=key, steps=2000, runs=20)
print(swims)
adm.plot.regret(swims).set_title("River swim")
plt.show()

# %% [markdown]
# Q-learning settles for the small reward. PSRL soon finds the large one, and then its regret
# hardly grows.
#
# `docs/bandits.md` and `docs/learning.md` list the other strategies and agents.
