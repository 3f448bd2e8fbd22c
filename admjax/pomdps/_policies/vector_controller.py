"""A controller that knows the value of each of its nodes."""

from typing import Any

from ...models import DiscretePOMDP
from .belief_policies import AlphaVectorPolicy
from .plans import Controller


class AlphaVectorController(Controller, AlphaVectorPolicy):
    """A `Controller` with an alpha vector for each node. It is the policy of a traced `solve`.

    As an agent it follows its graph from node 0, so `evaluate` gives its exact value. As an
    `AlphaVectorPolicy` it also gives an `action` and a `utility` at any belief.

    Args:
        pomdp: The model.
        alphas: What each node earns from each state.
        actions: The action of each node.
        successors: The next node, by `[node, observation]`.

    Example:
        >>> import admjax as adm
        >>> baby, alphas = adm.problems.crying_baby(), [[-19.7, -29.7], [-16.3, -38.3]]
        >>> policy = AlphaVectorController(baby, alphas, [0, 2], [[1, 1], [0, 1]])
        >>> round(float(adm.evaluate(baby, policy).value), 1), int(policy.action([0.9, 0.1]))
        (-24.7, 2)
    """

    def __init__(self, pomdp: DiscretePOMDP, alphas: Any, actions: Any, successors: Any) -> None:
        vectors = AlphaVectorPolicy(pomdp, alphas, actions)
        graph = Controller(vectors.actions, successors)
        self.pomdp, self.alphas = pomdp, vectors.alphas
        self.actions, self.successors = graph.actions, graph.successors
