"""Bayesian networks: `.bif`."""
