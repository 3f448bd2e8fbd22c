"""Offline bounds on the optimal values."""
