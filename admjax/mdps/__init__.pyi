from ._approximate.approximator import Approximator as Approximator
from ._approximate.discretize import discretize as discretize
from ._approximate.features import FourierFeatures as FourierFeatures
from ._approximate.features import PolynomialFeatures as PolynomialFeatures
from ._approximate.local import KernelSmoothing as KernelSmoothing
from ._approximate.local import MultilinearInterpolation as MultilinearInterpolation
from ._approximate.local import NearestNeighbors as NearestNeighbors
from ._approximate.local import SimplexInterpolation as SimplexInterpolation
from ._approximate.regression import LinearRegression as LinearRegression
from ._approximate.regression import NeuralRegression as NeuralRegression
from ._approximate.value_iteration import ApproximateSolution as ApproximateSolution
from ._approximate.value_iteration import approximate_value_iteration as approximate_value_iteration
from ._methods.backward_induction import backward_induction as backward_induction
from ._methods.entropic_value_iteration import entropic_value_iteration as entropic_value_iteration
from ._methods.gauss_seidel import gauss_seidel_value_iteration as gauss_seidel_value_iteration
from ._methods.linear_program import linear_program as linear_program
from ._methods.lookahead import advantage as advantage
from ._methods.lookahead import greedy_policy as greedy_policy
from ._methods.lookahead import lookahead as lookahead
from ._methods.modified_policy_iteration import (
    modified_policy_iteration as modified_policy_iteration,
)
from ._methods.policy_evaluation import iterative_policy_evaluation as iterative_policy_evaluation
from ._methods.policy_evaluation import occupancy as occupancy
from ._methods.policy_evaluation import policy_evaluation as policy_evaluation
from ._methods.policy_iteration import policy_iteration as policy_iteration
from ._methods.relative_value_iteration import relative_value_iteration as relative_value_iteration
from ._methods.soft_value_iteration import soft_value_iteration as soft_value_iteration
from ._methods.value_iteration import value_iteration as value_iteration
from ._quadratic.lqr import LinearPolicy as LinearPolicy
from ._quadratic.lqr import QuadraticSolution as QuadraticSolution
from ._quadratic.lqr import lqr as lqr
from ._solution import AverageSolution as AverageSolution
from ._solution import Solution as Solution
from ._solution import Trace as Trace
from ._solve.options import Options as Options
