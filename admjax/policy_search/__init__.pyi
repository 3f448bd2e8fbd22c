from ._ascent.actor_critic import actor_critic as actor_critic
from ._ascent.deterministic_policy_gradient import (
    deterministic_policy_gradient as deterministic_policy_gradient,
)
from ._ascent.exact import exact_gradient as exact_gradient
from ._ascent.exact import exact_natural_gradient as exact_natural_gradient
from ._ascent.exact import exact_policy_gradient as exact_policy_gradient
from ._ascent.natural_gradient import natural_gradient as natural_gradient
from ._ascent.policy_gradient import policy_gradient as policy_gradient
from ._ascent.ppo import ppo as ppo
from ._ascent.tree_search_actor_critic import tree_search_actor_critic as tree_search_actor_critic
from ._ascent.trpo import trpo as trpo
from ._gradients.estimate import GradientEstimate as GradientEstimate
from ._gradients.finite_difference import finite_difference as finite_difference
from ._gradients.finite_difference import regression_gradient as regression_gradient
from ._gradients.likelihood_ratio import baseline_subtraction as baseline_subtraction
from ._gradients.likelihood_ratio import likelihood_ratio as likelihood_ratio
from ._gradients.likelihood_ratio import reward_to_go as reward_to_go
from ._gradients.pathwise import pathwise as pathwise
from ._measuring import Accuracy as Accuracy
from ._measuring import PairedValues as PairedValues
from ._measuring import bias_and_variance as bias_and_variance
from ._measuring import monte_carlo_evaluation as monte_carlo_evaluation
from ._search.cross_entropy import cross_entropy as cross_entropy
from ._search.evolution_strategies import evolution_strategies as evolution_strategies
from ._search.evolution_strategies import (
    isotropic_evolution_strategies as isotropic_evolution_strategies,
)
from ._search.genetic import genetic_search as genetic_search
from ._search.hooke_jeeves import hooke_jeeves as hooke_jeeves
from ._training.beliefs import BeliefPolicy as BeliefPolicy
from ._training.critic import Critic as Critic
from ._training.distributions import Categorical as Categorical
from ._training.distributions import DiagonalGaussian as DiagonalGaussian
from ._training.policies import CategoricalNetwork as CategoricalNetwork
from ._training.policies import GaussianNetwork as GaussianNetwork
from ._training.policies import LinearGaussian as LinearGaussian
from ._training.policies import StochasticPolicy as StochasticPolicy
from ._training.policies import TabularSoftmax as TabularSoftmax
from ._training.policies import default_policy as default_policy
from ._training.recurrent import RecurrentPolicy as RecurrentPolicy
from ._training.results import Evaluations as Evaluations
from ._training.results import History as History
from ._training.results import Options as Options
from ._training.results import Training as Training
from ._training.updates import clipped_step as clipped_step
from ._training.updates import plain_step as plain_step
from ._training.updates import restricted_step as restricted_step
from ._training.updates import scaled_step as scaled_step
