"""The interfaces that every problem and agent shares, and the loop that runs them."""

from ._agent import Agent, Spec, Transition
from ._batch import batch
from ._contract import check_contract
from ._finite import FiniteProblem
from ._learn import Checkpoints, Learning, learn
from ._network import Network
from ._noise import Normal, Uniform
from ._policies import RandomPolicy, TablePolicy, TimedPolicy
from ._problem import Problem, Step
from ._replace import replace
from ._rollout import Rollouts, rollout
from ._spaces import Box, Discrete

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
