"""What the sample files hold, and how each thing in them is put to work, by public calls alone.

A sample keeps each thing beside the numbers that it gave in the release that wrote it. To write a
new one, of some cases or else of all:

    python -m tests.io.cases tests/io/samples/cases-N.adm [CASE ...]
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

import admjax as adm
from admjax import bandits, filters, games, mdps, networks, planning, pomdps, problems, rl
from admjax import policy_search as search
from admjax.validation import with_metric


class Case(NamedTuple):
    build: Callable[[], Any]
    use: Callable[[Any], Any]
    needs_like: bool


CASES: dict[str, Case] = {}


def add(use, needs_like=False, **builders):
    assert not CASES.keys() & builders.keys()
    CASES.update({name: Case(build, use, needs_like) for name, build in builders.items()})


def numbers(value, place=""):
    """Each number by its path of public fields, so that no type or order of fields matters."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    elif isinstance(value, tuple | list):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        parts = (numbers(v, f"{place}.{k}") for k, v in value.items() if str(k)[0] != "_")
        return {path: array for part in parts for path, array in part.items()}
    is_number = eqx.is_array(value) or isinstance(value, int | float)
    return {place: np.asarray(value)} if is_number else {}


def key():
    return jax.random.key(0)


drone, tiger, kayak = problems.delivery_drone, problems.tiger, problems.kayak
regulator, dilemma = problems.simple_regulator, problems.prisoners_dilemma
commute, hiker = problems.commute_network, problems.lost_hiker


def line():
    return adm.LinearQuadratic([[1.0]], 1.0, -1.0, -1.0, 0.1, 0.9)


def box():
    return adm.Box(-1.0, 1.0, shape=regulator().observation_space.shape)


def points():
    return np.linspace(-1, 1, 3).reshape(3, *box().shape)


def network(space, outputs):
    return adm.Network(space, outputs, hidden=(2,), key=key())


def hidden_drone():
    class HiddenDrone(adm.FiniteProblem):
        drone: adm.DiscreteMDP
        n_states = n_actions = 2
        gamma, observation_space = 0.9, adm.Discrete(1)

        def outcomes(self, state, action):
            return self.drone.outcomes(state, action)

        def observe(self, key, state, action=None):
            return jnp.zeros_like(state)

    return HiddenDrone(drone())


# Problems take a step.


@eqx.filter_jit
def step(problem):
    spaces, state = problem.action_space, problem.reset(key())
    if isinstance(spaces, tuple):
        action = tuple(jnp.int32(space.n - 1) for space in spaces)
    else:
        action = (
            jnp.int32(spaces.n - 1) if isinstance(spaces, adm.Discrete) else jnp.ones(spaces.shape)
        )
    state, reward, terminated = problem.step(key(), state, action)
    return reward, terminated, problem.observe(key(), state, action)


def remember(field, state, action, reached):
    return 1 - field


def uneven():
    """Only large models have an overflow, so a small one borrows the type."""
    kind = type(problems.two_room(25, 27, start="uniform").overflow)
    more = kind(np.array([0]), np.array([1]), np.array([0.5]), None, 1)
    return adm.SparseMDP([[[0]], [[1]]], [[[0.5]], [[1]]], [[1], [2]], 0.9, start=0, overflow=more)


class Countdown:
    """gymnax's interface."""

    default_params = 2.0

    def action_space(self, params):
        return adm.Discrete(2)

    def observation_space(self, params):
        return adm.Discrete(4)

    def reset_env(self, key, params):
        return 3, 3

    def step_env(self, key, state, action, params):
        return state - action, state - action, params, state == action, {}


add(
    step,
    dense=drone,
    sparse=uneven,
    grid=lambda: adm.models.from_grid("SG", 0.9),
    salvage=lambda: adm.replace(drone(), horizon=2, final_reward=[1.0, 2.0]),
    records=lambda: adm.replace(drone(), states=adm.models.Records(n=[7], charge=["high", "low"])),
    named_tuples=lambda: adm.replace(drone(), states=list(adm.models.Records(n=[7, 1]))),
    fitted=lambda: adm.models.from_log({"s": [0, 0], "a": [0, 1], "r": [1, 2], "sp": [0, 1]}, 0.9),
    pomdp=tiger,
    linear_quadratic=line,
    linear_gaussian=kayak,
    simple_game=dilemma,
    markov_game=problems.lake,
    pomg=problems.multicaregiver,
    team=hiker,
    cart_pole=problems.cart_pole,
    mountain_car=problems.mountain_car,
    pendulum=problems.pendulum,
    game_2048=problems.game_2048,
    inventory=problems.perishable_inventory,
    savings=lambda: problems.savings(2, 2, max_assets=0.1),
    post_decision=lambda: adm.models.PostDecisionMDP([[0, 0]], [[0]], [[1.0]], [[1.0, 2.0]], 0.5),
    rover=problems.range_only_rover,
    light_dark=problems.light_dark,
    rock_sample=lambda: problems.rock_sample(3, 1, tabular=False),
    regulator=regulator,
    park=lambda: problems.park(["PMX"]),
    field_visit=lambda: problems.field_visit((0.3, 0.1)),
    delay_visit=lambda: problems.field_visit((0.3, 0.1), view="delay", cap=2),
    level_visit=lambda: problems.field_visit((0.3,), view="level"),
    finite_shaped=lambda: rl.Shaped(drone(), [1.0, 2.0]),
    finite_metric=lambda: with_metric(drone(), step=[1.0, 2.0]),
)
add(
    step,
    needs_like=True,
    gaussian_pomdp=lambda: adm.models.GaussianPOMDP(
        lambda state, action: state + action,
        jnp.sin,
        0.1,
        0.2,
        start_mean=[0.5],
        action_space=adm.Box(-1.0, 1.0, shape=(1,)),
    ),
    shaped=lambda: rl.Shaped(regulator(), lambda state: jnp.sum(state)),
    hidden_shaped=lambda: rl.Shaped(hidden_drone(), [1.0, 2.0]),
    augmented=lambda: rl.Augmented(regulator(), remember, size=2),
    finite_augmented=lambda: rl.Augmented(drone(), remember, size=2),
    hidden_augmented=lambda: rl.Augmented(hidden_drone(), remember, size=2),
    metric=lambda: with_metric(regulator(), step=Partial(lambda _, action, __: jnp.sum(action))),
    hidden_metric=lambda: with_metric(tiger(), step=Partial(lambda state, *_: state + 1.0)),
)


def recorded(problem):
    return problem, adm.rollout(problem, adm.RandomPolicy(), key=key(), steps=2, record=True)


add(
    lambda saved: (adm.solve(saved[0]).U, saved[1].states.time),
    seasons=lambda: recorded(adm.models.TimeVaryingMDP([uneven()] * 2, final_reward=[1.0, 2.0])),
    durations=lambda: recorded(adm.models.SemiMarkovMDP(uneven(), [[1], [2]], [[2], [3]], 0.9)),
    rates=lambda: recorded(adm.models.from_rates([[[0, 2]], [[3, 0]]], [1.0, 0.0], 0.1)),
)
add(
    lambda planes: planes.outcomes(planes.encode(0, 40, -3), 2),
    collision=problems.collision_avoidance,
)


# States are stepped from.


def started(problem):
    return problem, problem.reset(key())


@eqx.filter_jit
def step_from(pair):
    problem, state = pair
    return problem.step(key(), state, jnp.zeros(problem.action_space.shape, int))[1:]


add(step_from, subscribers=lambda: started(problems.field_visit((0.3, 0.1))))
add(
    step_from,
    needs_like=True,
    wrapped_state=lambda: started(rl.Augmented(tiger(), remember, size=2)),
    gymnax=lambda: started(adm.interop.from_gymnax(Countdown())),
)


# Policies and planners play.


def play(pair):
    runs = adm.rollout(*pair, key=key(), steps=3, episodes=2, record=True)
    return runs.returns, runs.actions


def with_policy(problem, make):
    return lambda: (model := problem(), make(model))


def play_result(pair):
    problem, result = pair
    return play((problem, result.policy)), result.value


def approximated(problem, **options):
    def solved(model):
        grid = mdps.MultilinearInterpolation(adm.Box(-1.0, 1.0, model.observation_space.shape), 3)
        actions = np.linspace(-1, 1, 3).reshape(3, *model.action_space.shape)
        return mdps.approximate_value_iteration(
            model, grid, key=key(), actions=actions, samples=2, **options
        )

    return with_policy(problem, solved)


add(
    play,
    table_policy=lambda: (drone(), adm.TablePolicy([[0.5, 0.5], [0.1, 0.9]])),
    timed_policy=lambda: (drone(), adm.TimedPolicy(np.array([[0, 1], [1, 0], [1, 1]]))),
    random_policy=lambda: (drone(), adm.RandomPolicy()),
    switching_rule=with_policy(problems.mountain_car, lambda car: car.switching_rule()),
    controller=lambda: (tiger(), pomdps.Controller([0, 1], [[1, 0], [0, 0]])),
    conditional_plan=lambda: (tiger(), pomdps.value_iteration(tiger(), horizon=3).policy),
    belief_agent=with_policy(
        tiger, lambda m: filters.BeliefAgent(filters.Discrete(m), pomdps.qmdp(m).policy)
    ),
    tabular_softmax=lambda: (drone(), search.TabularSoftmax([[0.0, 1.0], [2.0, 0.0]]).greedy()),
    categorical_network=lambda: (drone(), search.CategoricalNetwork(network(adm.Discrete(2), 2))),
    gaussian_network=with_policy(
        line, lambda m: search.GaussianNetwork(network(m.observation_space, 1), m.action_space)
    ),
    recurrent_policy=with_policy(
        tiger, lambda m: search.RecurrentPolicy(m, key=key(), width=2, hidden=())
    ),
    belief_policy=with_policy(
        tiger,
        lambda m: search.BeliefPolicy(
            filters.Discrete(m), search.CategoricalNetwork(network(adm.Box(0.0, 1.0, (2,)), 3))
        ),
    ),
    linear_gaussian_policy=lambda: (line(), search.LinearGaussian([[-0.5]])),
    mixture=with_policy(
        drone,
        lambda m: (
            adm.imitation.smile(
                m, [0, 1], key=key(), iterations=2, episodes=2, steps=3, updates=2
            ).policy
        ),
    ),
)
add(
    play_result,
    lqr=with_policy(line, mdps.lqr),
    lqg=with_policy(lambda: adm.replace(kayak(), Rs=-1.0, Ra=-1.0, gamma=0.9), pomdps.lqg),
    approximate=approximated(line, iterations=2),
    timed_approximate=approximated(lambda: regulator(horizon=3)),
    anytime=with_policy(tiger, lambda m: pomdps.anytime_search(m, tol=1.0)),
    compiled_search=with_policy(tiger, lambda m: pomdps.compiled_search(m, max_beliefs=16)),
    sawtooth=with_policy(tiger, lambda m: pomdps.sawtooth_iteration(m, [[0.5, 0.5]], iterations=3)),
    triangulated=with_policy(
        tiger, lambda m: pomdps.triangulated_value_iteration(m, granularity=2, iterations=3)
    ),
    team_solution=with_policy(hiker, lambda m: games.multiagent_a_star(m, horizon=3)),
)


@eqx.filter_jit
def plan(pair):
    planner, state = pair
    found = planner.plan(key(), state)
    return found.action, found.value


def planner(kind, problem=drone, state=0, **options):
    return lambda: (kind(problem(), depth=2, **options), np.asarray(state))


add(
    lambda planner: (planner.simulations, planner.exploration, *planner.observation_widening),
    pomcpow=lambda: planning.POMCPOW(problems.light_dark(), depth=2, simulations=4, exploration=1),
    particle_filter_tree=lambda: planning.ParticleFilterTree(
        kayak(), depth=2, simulations=4, exploration=1
    ),
)

EVEN = [0.5, 0.5]
add(
    plan,
    forward_search=planner(planning.ForwardSearch, tiger, EVEN),
    branch_and_bound=planner(planning.BranchAndBound, upper_bound=1000.0),
    sparse_sampling=planner(planning.SparseSampling, samples=2),
    rollout_lookahead=planner(planning.RolloutLookahead, samples=2),
    heuristic_search=planner(planning.HeuristicSearch, upper_bound=100.0, simulations=2),
    labeled_search=planner(
        planning.LabeledHeuristicSearch, upper_bound=100.0, residual_tol=0.1, max_states=4
    ),
    mcts=planner(planning.MCTS, simulations=4, exploration=1.0),
    pomcp=planner(planning.POMCP, tiger, EVEN, simulations=4, exploration=1.0),
    determinized=planner(planning.DeterminizedSparseTreeSearch, tiger, EVEN, scenarios=2),
    gap_search=planner(
        planning.GapHeuristicSearch,
        tiger,
        EVEN,
        lower_bound=-20.0,
        upper_bound=200.0,
        simulations=2,
    ),
    mpc=planner(planning.MPC, line, [1.0], iterations=2),
)


# Learners go on from their memory.


def learned(problem, agent, memory=None):
    return adm.learn(problem, agent, key=key(), steps=12, checkpoints=1, memory=memory)


def learner(agent, problem=drone):
    def build():
        pair = problem(), agent()
        return *pair, learned(*pair)

    return build


def resume(saved):
    problem, agent, result = saved
    later = learned(problem, agent, result.memory)
    return later.total_reward, getattr(later.memory, "Q", None)


@eqx.filter_jit
def take_in(saved):
    """Two steps by hand, which compile sooner than `learn`."""
    _, agent, result = saved
    memory = jax.tree.map(lambda runs: runs[0], result.memory)
    available, no = jnp.ones(2, bool), jnp.bool_(False)
    move = adm.Transition(*jnp.int32([1, 0]), jnp.array(0.5), jnp.int32(0), available, no, no)
    memory = jax.lax.fori_loop(0, 2, lambda _, old: agent.update(key(), old, move), memory)
    return agent.act(key(), memory, jnp.int32(0), available)[0], getattr(memory, "Q", None)


def swim():
    return problems.river_swim(2)


def features(state):
    return jnp.stack([1.0, state])


REPLAY = {"capacity": 8, "batch_size": 2, "warmup": 2}
add(
    resume,
    q_learning=learner(lambda: rl.QLearning(epsilon=rl.LinearSchedule(1.0, 0.1, 20))),
    deep_q=learner(
        lambda: rl.GradientQLearning(network=network(adm.Discrete(2), 2), capacity=4, batch_size=2)
    ),
    r_max=learner(lambda: rl.RMax(m=2, max_reward=10.0)),
    ucrl2=learner(rl.UCRL2, swim),
    thompson=learner(bandits.Thompson, problems.headline_bandit),
    fictitious_play=learner(
        lambda: (games.FictitiousPlay(dilemma()), games.GradientAscent(dilemma())), dilemma
    ),
    nash_q=learner(lambda: (games.NashQLearning(), games.RegretMatching(dilemma())), dilemma),
    tracking_planner=learner(
        lambda: planning.ForwardSearch(tiger(), depth=1), lambda: adm.replace(tiger(), horizon=5)
    ),
)
add(
    take_in,
    sarsa=learner(lambda: rl.Sarsa(alpha=rl.HarmonicSchedule())),
    expected_sarsa=learner(lambda: rl.ExpectedSarsa(epsilon=rl.ExponentialSchedule(1.0, 0.9))),
    double_q=learner(rl.DoubleQLearning),
    sarsa_lambda=learner(rl.SarsaLambda),
    n_step_sarsa=learner(rl.NStepSarsa),
    monte_carlo=learner(rl.MonteCarloControl, lambda: adm.replace(drone(), horizon=5)),
    dyna=learner(rl.DynaQ),
    sweeping=learner(rl.PrioritizedSweeping),
    replay=learner(lambda: rl.ReplayQLearning(**REPLAY)),
    prioritized_replay=learner(lambda: rl.PrioritizedReplayQLearning(**REPLAY)),
    maximum_likelihood=learner(rl.MaximumLikelihood),
    posterior_sampling=learner(lambda: rl.PosteriorSampling(gamma=0.9), swim),
    bayes_adaptive=learner(lambda: rl.BayesAdaptive(depth=1), problems.mountain_trail),
    psrl=learner(rl.PSRL, swim),
    imed=learner(rl.IMEDRL, swim),
)


def frozen(agent, problem=drone):
    def build():
        model, _, result = learner(agent, problem)()
        return model, jax.tree.map(lambda x: x[0] if eqx.is_array(x) else x, result.policy)

    return build


add(
    play,
    greedy_table=frozen(lambda: rl.QLearning(epsilon=rl.LinearSchedule(1.0, 0.1, 20))),
    best_arm=frozen(bandits.Thompson, problems.headline_bandit),
)


def linear_q():
    agent = rl.GradientQLearning(features)
    memory = agent.init(key(), adm.Spec(adm.Discrete(2), adm.Discrete(2), 0.9))
    return drone(), agent.policy(memory)


class Counting(adm.Agent):
    def init(self, key, spec):
        return 0

    def act(self, key, memory, observation, available):
        return memory % 2, memory

    def update(self, key, memory, transition):
        return memory + 1


add(
    play,
    needs_like=True,
    linear_q=linear_q,
    frozen=lambda: (drone(), Counting().policy(jnp.int32(1))),
    function_policy=with_policy(
        tiger,
        lambda m: filters.BeliefAgent(filters.Discrete(m), lambda _, belief: belief.argmax()),
    ),
)
add(
    lambda agent: agent.alpha(jnp.int32(3)),
    needs_like=True,
    rate_of_steps=lambda: rl.QLearning(alpha=lambda steps: 1 / (1 + steps)),
)


# Filters update a belief.


def filtering(kind, problem, **options):
    def build():
        made = kind(problem(), **options)
        return made, made.init(key())

    return build


@eqx.filter_jit
def update(pair):
    filter, belief = pair
    spaces = filter.model.action_space, filter.model.observation_space
    action, observation = (
        jnp.int32(0) if isinstance(space, adm.Discrete) else jnp.ones(space.shape)
        for space in spaces
    )
    return filter.update(key(), belief, action, observation)


add(
    update,
    kalman=filtering(filters.Kalman, kayak),
    extended=filtering(filters.Extended, kayak),
    unscented=filtering(filters.Unscented, kayak),
    particle=filtering(filters.Particle, tiger, particles=4),
    rejection=filtering(filters.Rejection, tiger, particles=4),
    injection=filtering(filters.Injection, tiger, particles=4, injected=1),
    adaptive_injection=filtering(filters.AdaptiveInjection, tiger, particles=4),
)


# Other things that compute.


def fitted(kind, *arguments, **options):
    return lambda: kind(box(), *(each() for each in arguments), **options).fit(jnp.arange(3.0))


add(
    eqx.filter_jit(lambda function: function(jnp.full(box().shape, 0.3))),
    simplex=fitted(mdps.SimplexInterpolation, lambda: 3),
    neighbors=fitted(mdps.NearestNeighbors, points),
    kernel=fitted(mdps.KernelSmoothing, points, bandwidth=0.5),
    polynomial=fitted(mdps.LinearRegression, points, lambda: mdps.PolynomialFeatures(box(), 1)),
    fourier=fitted(mdps.LinearRegression, points, lambda: mdps.FourierFeatures(box(), 1)),
    neural=lambda: mdps.NeuralRegression(box(), points(), key=key(), hidden=(2,), steps=2),
    critic=lambda: search.Critic(regulator(), key=key(), hidden=(2,)),
)
add(
    eqx.filter_jit(
        lambda strategies: [
            each.probabilities(bandits.Belief([1, 0], [1, 1])) for each in strategies
        ]
    ),
    strategies=lambda: [
        bandits.BayesOptimal(2, horizon=4),
        bandits.EpsilonGreedy(),
        bandits.ExploreThenCommit(2),
        bandits.Greedy(),
        bandits.Quantile(),
        bandits.Softmax(),
        bandits.UCB1(),
    ],
)
add(lambda net: networks.marginals(net), bayes_net=commute)
add(networks.best_decision, decision_network=problems.commute_decision)
add(lambda gaussian: gaussian.log_prob(np.array([30.0, 40.0])), gaussian=problems.commute_times)
add(lambda factor: factor.normalize().table, factor=lambda: adm.models.Factor(["A"], [1.0, 3.0]))
add(
    lambda found: len(list(found.members())),
    equivalence_class=lambda: networks.equivalence_class({"A": [], "B": ["A"]}),
)
add(
    lambda each: [each[0].entropy(), each[1].entropy()],
    distributions=lambda: (
        search.Categorical(jnp.arange(2.0)),
        search.DiagonalGaussian(jnp.zeros(1), jnp.ones(1)),
    ),
)


# Results are read.


def read(result):
    assert repr(result)
    return result


def demonstrations():
    return adm.rollout(drone(), [0, 1], key=key(), steps=3, episodes=2, record=True)


def softmax():
    return search.TabularSoftmax(np.zeros((2, 2)))


def cases():
    return {"A": [0, 1, 1, 0], "B": [0, 1, 1, 1]}


PAIR = {"A": [], "B": ["A"]}
FEW = {"episodes": 2, "steps": 3}
add(
    read,
    parts=lambda: [
        adm.Spec(adm.Discrete(2), adm.Box(0.0, 1.0), 0.9),
        adm.Transition(0, 1, 0.5, 1, None, False, False),
        adm.Step(0, 0.5, False),
        adm.Normal(),
        adm.Uniform((2,)),
        bandits.Thompson().noise(bandits.Belief([0], [0])),
        adm.check(adm.DiscreteMDP(np.eye(2)[:, None], [[0], [1]], 0.9, start=0)),
        tiger().posteriors(np.array(EVEN), 0),
        drone().row(0, 0)[0],
    ],
    rollouts=demonstrations,
    solution=lambda: mdps.value_iteration(drone(), trace=True, max_iterations=3, throw=False),
    average_solution=lambda: adm.solve(swim(), average=True),
    bandit_evaluation=lambda: bandits.policy_evaluation(
        problems.bernoulli_bandit([0.2, 0.7]), bandits.Greedy(), horizon=2
    ),
    filtered=lambda: [
        filters.run(filters.Discrete(tiger()), observations=[0], actions=[0]),
        filters.Discrete(tiger()).update(key(), np.array(EVEN), 0, 0),
    ],
    plan=lambda: planning.ForwardSearch(drone(), depth=1).plan(key(), 0),
    belief_planner=lambda: planning.MCTS(
        filters.Particle(tiger(), particles=2), depth=1, simulations=1
    ),
    pomdp_results=lambda: [
        pomdps.qmdp(tiger()),
        pomdps.policy_evaluation(tiger(), pomdps.Controller([0], [[0, 0]])),
        pomdps.maximal_belief([1.0, 0.0], [[0.0, 1.0]]),
    ],
    game_results=lambda: [
        games.nash_equilibrium(dilemma()),
        games.correlated_equilibrium(dilemma()),
        games.policy_evaluation(dilemma(), [EVEN, EVEN]),
        games.policy_evaluation(hiker(), [pomdps.Controller([0], [[0, 0]])] * 2),
        games.fit_hierarchical_softmax(dilemma(), [[0, 1], [1, 1]], max_level=1),
        games.plan_equilibrium(problems.multicaregiver(), horizon=1),
        games.plan_response(
            hiker(), games.multiagent_a_star(hiker(), horizon=1).policy, player=0, horizon=1
        ),
    ],
    inferences=lambda: [
        networks.infer(pair := adm.BayesNet(PAIR, {"A": EVEN, "B": [[0.9, 0.1], [0.2, 0.8]]}), "A"),
        networks.marginals(pair),
        networks.belief_propagation(pair),
        networks.most_probable_explanation(pair),
        networks.likelihood_weighting(pair, "A", key=key(), samples=4),
        networks.best_decision(problems.commute_decision()),
        networks.infer(times := problems.commute_times(), times.variables[0]),
    ],
    network_fits=lambda: [
        networks.dirichlet_posterior(PAIR, cases()),
        networks.expectation_maximization(PAIR, cases()),
        networks.k2_search(cases(), ["A", "B"]),
    ],
    estimates=lambda: [
        search.likelihood_ratio(drone(), softmax(), key=key(), **FEW),
        search.monte_carlo_evaluation(drone(), [softmax(), softmax()], key=key(), **FEW),
        search.bias_and_variance(
            adm.replace(drone(), horizon=3),
            softmax(),
            estimator=search.likelihood_ratio,
            key=key(),
            episodes=2,
            runs=2,
        ),
    ],
    training=lambda: search.policy_gradient(drone(), softmax(), key=key(), iterations=2, **FEW),
    evaluated_training=lambda: search.policy_gradient(
        drone(), softmax(), key=key(), iterations=2, evaluate_every=1, evaluation_steps=3, **FEW
    ),
    recall=lambda: search.RecurrentPolicy(drone(), key=key(), width=2, hidden=()).init(
        key(), adm.Spec(adm.Discrete(2), adm.Discrete(2), drone().gamma)
    ),
    cloning=lambda: adm.imitation.behavioral_cloning(drone(), demonstrations()),
    comparison=lambda: rl.compare(
        swim(), {"random": adm.RandomPolicy()}, key=key(), runs=2, steps=4
    ),
    history_split=lambda: rl.history_split(
        ([0] * 4, [0] * 4, [1.0, 2.0, 5.0, 6.0]), [0, 0, 1, 1], min_count=2
    ),
    human=lambda: (
        human := rl.Human(drone()),
        human.init(key(), adm.Spec(adm.Discrete(2), adm.Discrete(2), 0.9)),
    ),
    hindsight=lambda: [
        filters.fit(
            adm.models.HiddenMarkovModel([[1.0]], [EVEN]), observations=[0, 1, 1], max_iterations=3
        ),
        filters.smooth(tiger(), observations=[0], actions=[0]),
    ],
    risks=lambda: [
        mdps.robust_value_iteration(drone(), radius=0.2),
        mdps.return_distribution(drone(), [0, 1], horizon=2, atoms=8),
    ],
    constraints=lambda: [
        mdps.solve_constrained(drone(), costs=np.eye(2), limits=5.0),
        mdps.trade_off(drone(), -np.eye(2)),
    ],
    validated=lambda: [
        adm.validation.monte_carlo(drone(), [0, 1], key=key(), **FEW),
        adm.validation.adversarial_search(drone(), [0, 1], steps=2),
    ],
)


def write(path, names):
    things = {name: CASES[name].build() for name in names}
    gave = {name: numbers(CASES[name].use(thing)) for name, thing in things.items()}
    lists = jax.tree.map(lambda array: array.tolist(), gave)
    adm.save(path, {"things": things, "gave": lists})


def load(path):
    like = {name: case.build() for name, case in CASES.items() if case.needs_like}
    return adm.load(path, like={"things": like})


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    write(sys.argv[1], sys.argv[2:] or CASES)
