"""PSRL: posterior sampling for the most reward per step."""

from jaxtyping import PRNGKeyArray

from .._schedules import Scalar
from .average_reward import Doubling, Memory
from .base import sampled_model


class PSRL(Doubling):
    """Posterior sampling for reinforcement learning (Osband, Russo and Van Roy, 2013).

    It draws a model from the posterior of `memory.model`, and follows that model's gain-optimal
    policy until the visits of a pair have doubled. It assumes rewards in [0, 1].
    """

    def _planned(self, key: PRNGKeyArray, memory: Memory, time: Scalar) -> Memory:
        T, R = memory.restarting(sampled_model(memory.model, key))
        return memory.solved(lambda _: T, R, 1 / time)
