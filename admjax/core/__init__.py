"""The interfaces that every problem and agent shares, and the loop that runs them."""

from ._contract.check import check_contract
from ._devices.batch import batch
from ._interfaces.agent import Agent, Spec, Transition
from ._interfaces.finite import FiniteProblem
from ._interfaces.network import Network
from ._interfaces.noise import Normal, Uniform
from ._interfaces.policies import RandomPolicy, TablePolicy, TimedPolicy
from ._interfaces.problem import Problem, Step
from ._interfaces.spaces import Box, Discrete
from ._pytrees.replace import replace
from ._simulation.learn import Learning, learn
from ._simulation.rollout import Rollouts, rollout
from ._simulation.runs import Checkpoints

__all__ = [
    "Agent",
    "Box",
    "Checkpoints",
    "Discrete",
    "FiniteProblem",
    "Learning",
    "Network",
    "Normal",
    "Problem",
    "RandomPolicy",
    "Rollouts",
    "Spec",
    "Step",
    "TablePolicy",
    "TimedPolicy",
    "Transition",
    "Uniform",
    "batch",
    "check_contract",
    "learn",
    "replace",
    "rollout",
]
