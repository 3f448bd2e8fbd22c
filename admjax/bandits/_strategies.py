"""Ways to choose an arm from its wins and losses (book, sections 15.3 and 15.4)."""

import abc
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from .._numerics.arrays import float_dtype, is_traced, to_device
from .._numerics.random import sampling
from .._numerics.random.gamma import standard_gamma
from .._numerics.ties import first_best
from .._numerics.xla.programs import jit
from ..core import Agent, Discrete, Spec, Transition, Uniform
from ..core._errors import as_count, as_factor, as_real, is_distribution, raise_if
from ..core._interfaces import NO_ACTION, Available, Key, choice_noise, from_key, require_one_run
from ..core._pytrees import overrides, stored_as
from . import _beta
from ._belief import MOST_COUNTED, Belief, as_level

Arms = Float[Array, " arm"]


class Strategy(Agent):
    """An agent that keeps a `Belief`, ignores observations, and is given by `probabilities`.

    Rewards must lie in [0, 1]. One between the two counts as a win with that probability.
    What it has learned, its `policy`, is to pull the available arm with the best mean.

    Example:
        >>> import admjax as adm
        >>> class InProportion(adm.bandits.Strategy):
        ...     def probabilities(self, belief, available=None):
        ...         return belief.mean / belief.mean.sum()
        >>> round(float(adm.bandits.policy_evaluation(2, InProportion(), horizon=2).value), 3)
        1.014
    """

    @abc.abstractmethod
    def probabilities(self, belief: Belief, available: Available = None) -> Arms:
        """The chance of pulling each arm next."""

    def init(self, key: PRNGKeyArray, spec: Spec) -> Belief:
        if not isinstance(spec.action_space, Discrete):
            raise ValueError(f"{type(self).__name__} needs a Discrete set of arms, not a Box.")
        return Belief([0] * spec.action_space.n, [0] * spec.action_space.n)

    def noise(self, memory: Belief) -> PyTree:
        return choice_noise(len(memory.wins))

    def choose(
        self, memory: Belief, observation: PyTree, available: Available, noise: PyTree
    ) -> tuple[Int[Array, ""], Belief]:
        probs = self.probabilities(memory, available)
        return jnp.where(is_distribution(probs), sampling.pick(probs, noise), NO_ACTION), memory

    def update(self, key: PRNGKeyArray, memory: Belief, transition: Transition) -> Belief:
        name, reward = type(self).__name__, jnp.asarray(transition.reward)
        raise_if(
            ~((reward >= 0) & (reward <= 1)),
            lambda arm, paid: f"{name} assumes rewards in [0, 1], but arm {arm} paid {paid:g}.",
            transition.action,
            reward,
        )
        return _counted(key, memory, transition)

    def policy(self, memory: Belief) -> Agent:
        return BestArm(memory.mean)

    def _reward_range(self) -> tuple[float, float]:
        return 0.0, 1.0

    def _update_in_loop(self, key: PRNGKeyArray, memory: Belief, transition: Transition) -> Belief:
        update = self.update if overrides(self, Strategy, "update") else _counted
        return update(key, memory, transition)

    def _probabilities_within(self, belief: Belief, mask: Array, most_pulls: int | None) -> Arms:
        """`probabilities`, where a bound on the total of pulls may save work."""
        return self.probabilities(belief, mask)


@stored_as("bandits.BestArm")
class BestArm(Agent):
    """Pull the first available arm with the highest `mean`."""

    mean: Arms

    def init(self, key: PRNGKeyArray, spec: Spec) -> None:
        require_one_run(self.mean.shape[:-1])
        if spec.action_space != Discrete(len(self.mean)):
            raise ValueError(f"The policy is for {len(self.mean)} arms, not {spec.action_space}.")

    def choose(
        self, memory: PyTree, observation: PyTree, available: Available, noise: PyTree
    ) -> tuple[Int[Array, ""], PyTree]:
        means = jnp.where(True if available is None else available, self.mean, -1)
        return first_best(means), memory


class Scored(Strategy):
    """A strategy that pulls the arm with the highest score. Ties split evenly."""

    @abc.abstractmethod
    def scores(self, belief: Belief) -> Arms:
        """The score of each arm."""

    def probabilities(self, belief: Belief, available: Available = None) -> Arms:
        return _among_best(self.scores(belief), mask_of(belief, available))


class Greedy(Scored):
    """Pull the arm with the highest mean."""

    def scores(self, belief: Belief) -> Arms:
        return belief.mean


class Quantile(Scored):
    """Pull the arm whose belief has the highest `alpha`-quantile."""

    alpha: Float[Array, ""]

    def __init__(self, alpha: ArrayLike = 0.9) -> None:
        self.alpha = as_level(alpha)

    def scores(self, belief: Belief) -> Arms:
        return belief.quantile(self.alpha)


class UCB1(Scored):
    """Pull the arm with the highest `mean + c * sqrt(ln N / N_a)`.

    `N_a` is the arm's pulls plus the prior's two pseudocounts, and `N` is their sum.
    """

    c: Float[Array, ""]

    def __init__(self, c: ArrayLike = 0.5) -> None:
        self.c = as_real("c", c, least=0)

    def scores(self, belief: Belief) -> Arms:
        counts = belief.pulls.astype(float_dtype()) + 2
        return belief.mean + self.c * jnp.sqrt(jnp.log(counts.sum()) / counts)


class EpsilonGreedy(Strategy):
    """After `t` pulls, take a uniform arm with probability `epsilon * decay**t`, else the best."""

    epsilon: Float[Array, ""]
    decay: Float[Array, ""]

    def __init__(self, epsilon: ArrayLike = 0.1, *, decay: ArrayLike = 1.0) -> None:
        self.epsilon = as_real("epsilon", epsilon, least=0, most=1)
        self.decay = as_factor("decay", decay, least=0, most=1)

    def probabilities(self, belief: Belief, available: Available = None) -> Arms:
        return _exploring(belief, available, self.epsilon * self.decay ** _total(belief))


class ExploreThenCommit(Strategy):
    """Take uniform arms for the first `k` pulls, and from then on the best mean so far."""

    k: Int[Array, ""]

    def __init__(self, k: ArrayLike = 30) -> None:
        self.k = to_device(k if is_traced(k) else as_count("k", k, least=0), jnp.int32)

    def probabilities(self, belief: Belief, available: Available = None) -> Arms:
        return _exploring(belief, available, (_total(belief) < self.k).astype(float_dtype()))


class Softmax(Strategy):
    """After `t` pulls, choose in proportion to `exp(precision * factor**t * mean)`."""

    precision: Float[Array, ""]
    factor: Float[Array, ""]

    def __init__(self, precision: ArrayLike = 5.0, *, factor: ArrayLike = 1.0) -> None:
        self.precision = as_real("precision", precision, least=0)
        self.factor = as_factor("factor", factor, above=0)

    def probabilities(self, belief: Belief, available: Available = None) -> Arms:
        mean, mask = belief.mean, mask_of(belief, available)
        # Past this the choice is greedy, and further growth would only overflow.
        most = jnp.log(jnp.finfo(mean.dtype).max) / 4
        growth = jnp.exp(jnp.minimum(_total(belief) * jnp.log(self.factor), most))
        gaps = mean - jnp.where(mask, mean, 0).max()
        return jax.nn.softmax(self.precision * growth * gaps, where=mask)


class Thompson(Strategy):
    """Draw each arm's chance of paying from its belief, and pull the largest.

    Example:
        >>> import admjax as adm
        >>> belief = adm.bandits.Belief(wins=[5, 1], losses=[3, 1])
        >>> round(float(adm.bandits.Thompson().probabilities(belief)[0]), 3)
        0.636
    """

    # Runs that step together would all wait for each rejected draw.
    _runs_in_turn: ClassVar[bool] = True

    def probabilities(self, belief: Belief, available: Available = None) -> Arms:
        return _maximum(*belief._reals, mask_of(belief, available))[0]

    def noise(self, memory: Belief) -> PyTree:
        return Key()

    def choose(
        self, memory: Belief, observation: PyTree, available: Available, noise: PyTree
    ) -> tuple[Int[Array, ""], Belief]:
        for_win, for_loss = standard_gamma(noise, jnp.concatenate(memory._reals) + 1).reshape(2, -1)
        return jnp.where(mask_of(memory, available), for_win / for_loss, -1).argmax(), memory

    def _probabilities_within(self, belief: Belief, mask: Array, most_pulls: int | None) -> Arms:
        return _beta.maximum(*belief._reals, mask, most_pulls)[0]


_maximum = jit(_beta.maximum)


def mask_of(belief: Belief, available: Available) -> Bool[Array, " arm"]:
    """The arms to choose among: all, if none is given."""
    mask = jnp.ones(belief.wins.shape, bool) if available is None else jnp.asarray(available, bool)
    return mask | ~mask.any()


def _total(belief: Belief) -> Float[Array, ""]:
    """The pulls of all arms, which could pass the largest int32."""
    return belief.pulls.sum(dtype=float_dtype())


def _counted(key: PRNGKeyArray, memory: Belief, transition: Transition) -> Belief:
    won = from_key(Uniform(), key, float_dtype(transition.reward)) < transition.reward
    # An arm whose counts are full keeps its belief, where one more could wrap them.
    room = jnp.maximum(memory.wins, memory.losses) < MOST_COUNTED
    pulled = (jnp.arange(len(memory.wins)) == transition.action) & room
    return Belief(memory.wins + (pulled & won), memory.losses + (pulled & ~won))


def _among_best(scores: Arms, mask: Bool[Array, " arm"]) -> Arms:
    best = jnp.where(mask, scores, -jnp.inf).max()
    tied = mask & (scores >= best - 2 * jnp.finfo(scores.dtype).eps * abs(best))
    return tied / tied.sum(dtype=scores.dtype)


def _exploring(belief: Belief, available: Available, share: Float[Array, ""]) -> Arms:
    mask = mask_of(belief, available)
    greedy = _among_best(belief.mean, mask)
    return (1 - share) * greedy + share * mask / mask.sum(dtype=greedy.dtype)
