"""Searches that grow a tree from simulations."""

from .mcts import Simulations
