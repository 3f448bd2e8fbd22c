"""One small call of every solver, planner, filter and learner that can be traced.

Each is a function of one positive number, which scales the rewards or sets a probability.
"""

import jax
import jax.numpy as jnp
import numpy as np

import admjax as adm
from admjax import (
    bandits,
    filters,
    games,
    imitation,
    mdps,
    networks,
    planning,
    pomdps,
    problems,
    rl,
    validation,
)
from admjax import policy_search as search

CALLS = {}


def add(package, call, names="", **options):
    """`call(member, x, **own_options)`, for these members of the package."""
    for name, own in (dict.fromkeys(names.split(), {}) | options).items():  # noqa: RUF024
        member = getattr(package, name)
        CALLS[f"{package.__name__}.{name}"[len("admjax.") :]] = bound(call, member, own)


def bound(call, member, options):
    return lambda x: call(member, x, **options)


def key():
    return jax.random.key(0)


T = np.array([[[0.9, 0.1], [1, 0]], [[0, 1], [1, 0]]], np.float32)
R = np.array([[2, -1], [0, -3]], np.float32)
PAYOFF = np.array([[3, -1], [-2, 1]], np.float32)
POLICY, EVEN = np.array([0, 1], np.int32), np.array([0.5, 0.5], np.float32)
FEW = {"episodes": 2, "steps": 3}


def machine(x, rewards=R, gamma=0.9):
    return adm.DiscreteMDP(T, x * rewards, gamma, start=0)


def flat(x):
    return machine(x, np.ones_like(R))


def tiger(x):
    return problems.tiger(r_listen=-x)


def line(x, horizon=None):
    return adm.LinearQuadratic([[1.0]], 1.0, -x, -x, 0.1, 0.9, horizon)


def game(x):
    return adm.SimpleGame(x * np.stack([PAYOFF, -PAYOFF]))


def repeated(x):
    return adm.MarkovGame(np.ones((1, 2, 2, 1)), x * np.stack([PAYOFF, -PAYOFF])[:, None], 0.5)


def team(x):
    rewards = x * np.array([[[1, 0], [0, 3]]], np.float32)
    return adm.DecPOMDP(np.ones((1, 2, 2, 1)), rewards, np.ones((2, 2, 1, 1, 1)), 0.9)


def pair(x):
    p = 1 / (1 + x)
    tables = {"A": jnp.stack([p, 1 - p]), "B": [[0.9, 0.1], [0.2, 0.8]]}
    return adm.BayesNet({"A": [], "B": ["A"]}, tables)


def softmax():
    return search.TabularSoftmax(np.zeros((2, 2)))


def grid():
    return mdps.MultilinearInterpolation(adm.Box(-1.0, 1.0, (1,)), 3)


def shown(x):
    return adm.rollout(machine(x), POLICY, key=key(), record=True, **FEW)


add(adm, lambda f, x: f(machine(x)), "solve")
add(adm, lambda f, x: f(machine(x), POLICY), "evaluate")
add(adm, lambda f, x: f(flat(x), POLICY, key=key(), steps=10, episodes=4), "rollout")
add(adm, lambda f, x: f(flat(x), POLICY, key=key(), steps=20), "learn")
add(adm, lambda f, x: f(lambda y: adm.solve(machine(y), horizon=2))(x * EVEN), "batch")
add(adm.models, lambda f, x: adm.solve(f([machine(x), flat(x)], x * EVEN)), "TimeVaryingMDP")
add(adm.models, lambda f, x: adm.solve(f(T, x * R, 1 + abs(R), 0.9)), "SemiMarkovMDP")
add(problems, lambda f, x: adm.solve(f(assets=3, incomes=2, gamma=0.9 / x)), "savings")

add(
    mdps,
    lambda f, x, **own: f(machine(x), **own),
    """value_iteration policy_iteration modified_policy_iteration gauss_seidel_value_iteration
    linear_program relative_value_iteration soft_value_iteration""",
    backward_induction={"horizon": 3},
    entropic_value_iteration={"aversion": 0.1},
    stationary_distribution={"policy": POLICY},
)
add(mdps, lambda f, x: f(machine(x), POLICY), "iterative_policy_evaluation occupancy")
add(mdps, lambda f, x: f(machine(x), EVEN), "lookahead greedy_policy advantage")
add(mdps, lambda f, x: f(line(x)), "lqr")
add(
    mdps,
    lambda f, x, **own: f(machine(x), **own),
    robust_value_iteration={"radius": 0.2},
    return_distribution={"policy": POLICY, "horizon": 2, "atoms": 8},
    solve_constrained={"costs": np.eye(2, dtype=np.float32), "limits": 5.0},
)
add(
    mdps,
    lambda f, x, **own: f(line(x), grid(), key=key(), samples=2, actions=[[-1.0], [1.0]], **own),
    "discretize",
    approximate_value_iteration={"iterations": 2},
)

add(
    pomdps,
    lambda f, x, **own: f(tiger(x), **own),
    "qmdp fast_informed_bound blind_bound best_action_worst_state",
    triangulated_value_iteration={"granularity": 2},
    point_based_value_iteration={"beliefs": EVEN[None]},
    sawtooth_iteration={"beliefs": EVEN[None]},
    compiled_search={"max_beliefs": 16},
    policy_evaluation={"policy": pomdps.Controller([0], [[0, 0]])},
)
add(
    pomdps,
    lambda f, x, **own: f(tiger(x), key=key(), **own),
    perseus={"beliefs": EVEN[None]},
    random_belief_expansion={"beliefs": EVEN[None]},
    exploratory_belief_expansion={"beliefs": EVEN[None]},
    controller_gradient_ascent={"nodes": 1, "iterations": 2},
)
add(pomdps, lambda f, x: f(adm.replace(problems.kayak(), Rs=-x, Ra=-1.0, gamma=0.9)), "lqg")

add(
    planning,
    lambda kind, x, **own: kind(machine(x), depth=2, **own).plan(key(), 0),
    "ForwardSearch",
    BranchAndBound={"upper_bound": 100.0},
    SparseSampling={"samples": 2},
    RolloutLookahead={"samples": 2},
    HeuristicSearch={"upper_bound": 100.0, "simulations": 2},
    LabeledHeuristicSearch={"upper_bound": 100.0, "residual_tol": 0.1, "max_states": 4},
    MCTS={"simulations": 4},
)
add(
    planning,
    lambda kind, x, **own: kind(tiger(x), depth=2, **own).plan(key(), EVEN),
    POMCP={"simulations": 4},
    POMCPOW={"simulations": 4, "observation_widening": (1, 0.5)},
    ParticleFilterTree={"simulations": 4, "particles": 2},
    DeterminizedSparseTreeSearch={"scenarios": 2},
    GapHeuristicSearch={"lower_bound": -200.0, "upper_bound": 200.0, "simulations": 2},
)
add(planning, lambda kind, x: kind(line(x), depth=2, iterations=2).plan(key(), EVEN[:1]), "MPC")

add(
    filters,
    lambda kind, x: filters.run(
        kind(problems.kayak(obs_var=x)), actions=np.ones((2, 1)), observations=np.ones((2, 1))
    ),
    "Kalman Extended Unscented",
)
add(
    filters,
    lambda kind, x, **own: filters.run(
        kind(problems.tiger(1 / (1 + x)), **own), actions=[0, 0], observations=[0, 1], key=key()
    ),
    "Discrete",
    Particle={"particles": 8},
    Rejection={"particles": 8},
    Injection={"particles": 8, "injected": 1},
    AdaptiveInjection={"particles": 8},
)
add(
    filters,
    lambda kind, x: adm.rollout(
        tiger(x), kind(filters.Discrete(tiger(x)), adm.RandomPolicy()), key=key(), **FEW
    ),
    "BeliefAgent",
)
add(
    filters,
    lambda call, x: [
        call(model, actions=[0, 0], observations=[0, 1])
        for model in (problems.tiger(1 / (1 + x)), problems.kayak(obs_var=x))
    ],
    "fit smooth most_likely_path",
)


def learned(problem, agent):
    return adm.learn(problem, agent, key=key(), steps=20, episode_steps=5, checkpoints=1)


REPLAY = {"capacity": 8, "batch_size": 2, "warmup": 2}
add(
    rl,
    lambda kind, x, **own: learned(flat(x), kind(**own)),
    """QLearning Sarsa ExpectedSarsa DoubleQLearning SarsaLambda NStepSarsa DynaQ
    PrioritizedSweeping MaximumLikelihood""",
    ReplayQLearning=REPLAY,
    PrioritizedReplayQLearning=REPLAY,
    GradientQLearning={"features": lambda state: jnp.stack([1.0, state])},
    RMax={"max_reward": 10.0},
)
add(
    rl,
    lambda kind, x: learned(adm.replace(flat(x), horizon=5), kind()),
    "MonteCarloControl",
)
add(
    rl,
    lambda kind, x, **own: learned(
        problems.river_swim(2, left_reward=x / 10, gamma=0.9), kind(**own)
    ),
    "PSRL UCRL2 IMEDRL PosteriorSampling",
    BayesAdaptive={"depth": 1},
)


def arms(x):
    return problems.bernoulli_bandit(EVEN / x)


add(
    bandits,
    lambda kind, x: learned(arms(x), kind()),
    "Greedy EpsilonGreedy ExploreThenCommit Softmax Quantile UCB1 Thompson",
)
add(bandits, lambda kind, x: learned(arms(x), kind(2, horizon=20)), "BayesOptimal")
add(bandits, lambda f, x: f(arms(x), bandits.Greedy(), horizon=2), "policy_evaluation")

add(
    games,
    lambda f, x, **own: f(game(x), **own),
    "nash_equilibrium lemke_howson",
    policy_evaluation={"policy": [EVEN, EVEN]},
    best_response={"policy": [EVEN, EVEN], "player": 0},
    softmax_response={"policy": [EVEN, EVEN], "player": 0, "precision": 1.0},
    hierarchical_softmax={"precision": 1.0, "level": 2},
    iterated_best_response={"iterations": 2, "throw": False},
    quantal_response_equilibrium={"precision": 0.1},
)
add(games, lambda f, x: f(repeated(x)), "shapley_value_iteration")
add(games, lambda f, x: f(team(x), key=key(), nodes=1, starts=16), "controller_gradient_ascent")
add(
    games,
    lambda kind, x: games.self_play(game(x), kind(game(x)), key=key(), steps=4),
    "FictitiousPlay GradientAscent RegretMatching",
)
add(games, lambda kind, x: games.self_play(game(x), kind(), key=key(), steps=4), "NashQLearning")

add(
    networks,
    lambda f, x, **own: f(pair(x), evidence={"B": 1}, **own),
    "marginals belief_propagation most_probable_explanation",
    infer={"query": "A"},
)
add(
    networks,
    lambda f, x: f(pair(x), "A", {"B": 1}, key=key(), samples=100),
    "likelihood_weighting rejection_sampling gibbs_sampling",
)
add(networks, lambda f, x: f(pair(x), key=key(), samples=4), "direct_sampling")
add(networks, lambda f, x: f(problems.commute_decision(p_storm=x / 10)), "best_decision")
add(
    networks,
    lambda f, x: f(pair(x), {"A": [0, -1, 1], "B": [0, 1, 1]}),
    "expectation_maximization log_likelihood",
)

add(
    search,
    lambda f, x, **own: f(machine(x), softmax(), key=key(), iterations=2, **FEW, **own),
    "policy_gradient natural_gradient",
    actor_critic={},
    ppo={"minibatches": 1},
    trpo={"critic_minibatches": 1},
    tree_search_actor_critic={"searches": 2, "depth": 2, "simulations": 2},
    cross_entropy={"samples": 10},
    genetic_search={"samples": 10},
    evolution_strategies={"samples": 4},
    isotropic_evolution_strategies={"samples": 4},
)
add(
    search,
    lambda f, x: f(machine(x), softmax(), key=key(), **FEW),
    """hooke_jeeves likelihood_ratio reward_to_go baseline_subtraction finite_difference
    regression_gradient""",
)
add(
    search,
    lambda f, x, **own: f(machine(x), softmax(), **own),
    "exact_gradient",
    exact_policy_gradient={"iterations": 2},
    exact_natural_gradient={"iterations": 2},
)
add(
    search,
    lambda f, x: search.ppo(
        machine(x),
        f(machine(x), key=key(), width=2),
        key=key(),
        iterations=2,
        minibatches=1,
        evaluate_every=2,
        **FEW,
    ),
    "RecurrentPolicy",
)
add(search, lambda f, x: f(line(x), search.LinearGaussian([[-0.5]]), key=key(), **FEW), "pathwise")
add(
    search, lambda f, x: f(line(x), key=key(), iterations=2, **FEW), "deterministic_policy_gradient"
)

add(imitation, lambda f, x: f(machine(x), shown(x), softmax(), iterations=2), "behavioral_cloning")
add(
    imitation,
    lambda f, x: f(machine(x), shown(x), features=np.eye(2), horizon=3, iterations=2),
    "maximum_entropy_irl",
)
add(
    imitation,
    lambda f, x: f(machine(x), shown(x), key=key(), iterations=2, minibatches=1, **FEW),
    "gail",
)
add(
    imitation,
    lambda f, x: f(machine(x), POLICY, key=key(), iterations=2, updates=2, **FEW),
    "dagger smile",
)

add(
    validation,
    lambda f, x: f(machine(x), POLICY, key=key(), **FEW),
    "monte_carlo importance_sampling",
)
add(validation, lambda f, x: f(machine(x), POLICY, steps=2), "adversarial_search")
add(validation, lambda f, x: f([machine(x), flat(x), machine(x)]), "robust_dynamic_programming")
