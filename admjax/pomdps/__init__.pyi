from ._bounds.action_vectors import best_action_worst_state as best_action_worst_state
from ._bounds.action_vectors import blind_bound as blind_bound
from ._bounds.action_vectors import fast_informed_bound as fast_informed_bound
from ._bounds.action_vectors import qmdp as qmdp
from ._bounds.sawtooth import Sawtooth as Sawtooth
from ._bounds.sawtooth import sawtooth_iteration as sawtooth_iteration
from ._bounds.triangulation import freudenthal as freudenthal
from ._bounds.triangulation import triangulated_value_iteration as triangulated_value_iteration
from ._compiled.search import compiled_search as compiled_search
from ._controllers.enumeration import controller_enumeration as controller_enumeration
from ._controllers.evaluation import Evaluation as Evaluation
from ._controllers.evaluation import policy_evaluation as policy_evaluation
from ._controllers.gradient_ascent import controller_gradient_ascent as controller_gradient_ascent
from ._controllers.nonlinear_program import (
    controller_nonlinear_program as controller_nonlinear_program,
)
from ._controllers.policy_iteration import (
    controller_policy_iteration as controller_policy_iteration,
)
from ._exact.pruning import MaximalBelief as MaximalBelief
from ._exact.pruning import maximal_belief as maximal_belief
from ._exact.pruning import prune as prune
from ._exact.value_iteration import value_iteration as value_iteration
from ._lqg import lqg as lqg
from ._point_based.expansion import exploratory_belief_expansion as exploratory_belief_expansion
from ._point_based.expansion import random_belief_expansion as random_belief_expansion
from ._point_based.perseus import perseus as perseus
from ._point_based.value_iteration import point_based_value_iteration as point_based_value_iteration
from ._policies.belief_policies import AlphaVectorPolicy as AlphaVectorPolicy
from ._policies.belief_policies import LookaheadPolicy as LookaheadPolicy
from ._policies.belief_policies import lookahead as lookahead
from ._policies.plans import ConditionalPlan as ConditionalPlan
from ._policies.plans import Controller as Controller
from ._policies.solution import Bound as Bound
from ._policies.solution import History as History
from ._policies.solution import InterpolatedBound as InterpolatedBound
from ._policies.solution import Solution as Solution
from ._policies.vector_controller import AlphaVectorController as AlphaVectorController
from ._search.anytime import anytime_search as anytime_search
from ._search.sawtooth_search import sawtooth_heuristic_search as sawtooth_heuristic_search
